// The module fastlm._C. Only fastlm/native calls it; tensors and structs arrive as plain tuples.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "dispatch.h"
#include "memory.h"

namespace py = pybind11;

namespace {

// Fills a struct's fields from a tuple that has them in the same order.
template <class... Field>
bool load_fields(py::handle source, Field&... fields) {
  if (!PyTuple_Check(source.ptr()) || PyTuple_GET_SIZE(source.ptr()) != sizeof...(fields)) return false;
  Py_ssize_t index = 0;
  ((fields = py::handle(PyTuple_GET_ITEM(source.ptr(), index++)).cast<Field>()), ...);
  return true;
}

}  // namespace

namespace pybind11::detail {

template <>
struct type_caster<fastlm::DType> {
  PYBIND11_TYPE_CASTER(fastlm::DType, const_name("int"));
  bool load(handle source, bool) {
    value = static_cast<fastlm::DType>(source.cast<int>());
    return true;
  }
};

// None, or (address, dtype, shape, strides, is about to be filled).
template <>
struct type_caster<fastlm::Array> {
  PYBIND11_TYPE_CASTER(fastlm::Array, const_name("tuple | None"));
  bool load(handle source, bool) {
    if (source.is_none()) return true;
    uintptr_t address;
    handle shape, strides;
    bool fresh;
    if (!load_fields(source, address, value.data.dtype, shape, strides, fresh)) return false;
    value.data.data = reinterpret_cast<char*>(address);
    value.axes = static_cast<int>(len(shape));
    if (value.axes > fastlm::Array::kMaxAxes) return false;
    int64_t elements = 1;
    for (int axis = 0; axis < value.axes; ++axis) {
      elements *= value.size[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape.ptr(), axis));
      value.stride[axis] = PyLong_AsLongLong(PyTuple_GetItem(strides.ptr(), axis));
    }
    if (fresh) fastlm::prefer_huge_pages(value.data.data, elements * size_of(value.data.dtype));
    return true;
  }
};

#define FASTLM_FROM_TUPLE(Struct, ...)                                  \
  template <>                                                           \
  struct type_caster<fastlm::Struct> {                                  \
    PYBIND11_TYPE_CASTER(fastlm::Struct, const_name("tuple"));          \
    bool load(handle source, bool) {                                    \
      auto& [__VA_ARGS__] = value;                                      \
      return load_fields(source, __VA_ARGS__);                          \
    }                                                                   \
  };
FASTLM_FROM_TUPLE(Weights, hh, bias_hh, hr, gain, reverse)
FASTLM_FROM_TUPLE(Walk, kind, cell_clip, proj_clip, weights, steps, batch_sizes, restart, state_mask)
FASTLM_FROM_TUPLE(Tape, previous, kept, hidden, unclipped, normed, rstd)
FASTLM_FROM_TUPLE(StepGradients, gates, recurrent, product, projected)
FASTLM_FROM_TUPLE(AdamWSettings, lr, beta1, beta2, eps, weight_decay)
FASTLM_FROM_TUPLE(AttentionInputs, q, k, v, out, log_sums, key_mask, offsets, causal, scale, dropout)

}  // namespace pybind11::detail

namespace {

template <class Result, class... Argument>
void define_kernel(py::module_& module, const char* name, Result (*fastlm::Kernels::*kernel)(Argument...)) {
  module.def(name, [kernel](Argument... arguments) { return (fastlm::kernels().*kernel)(arguments...); },
             py::call_guard<py::gil_scoped_release>());
}

}  // namespace

PYBIND11_MODULE(_C, module) {
#define FASTLM_DEFINE(name, ...) define_kernel(module, #name, &fastlm::Kernels::name);
  FASTLM_KERNELS(FASTLM_DEFINE)
  module.def("instruction_sets", &fastlm::instruction_sets);
  module.def("instruction_set", &fastlm::instruction_set);
  module.def("use_instruction_set", &fastlm::use_instruction_set);
  module.def("is_intel", &fastlm::is_intel);
}
