// The module fastlm._C. Only fastlm/native calls it; structs arrive as plain tuples.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cuda_walk.h"
#include "dispatch.h"
#include "memory.h"
#include "tensors.h"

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
struct type_caster<fastlm::Array> {
  PYBIND11_TYPE_CASTER(fastlm::Array, const_name("Tensor | None"));
  bool load(handle source, bool) {
    value = fastlm::array_of(source);
    if (value.axes && value.stride[value.axes - 1] != 1) throw value_error("a tensor's last axis has gaps");
    return true;
  }
};

template <>
struct type_caster<fastlm::Fresh> {
  PYBIND11_TYPE_CASTER(fastlm::Fresh, const_name("Tensor | None"));
  bool load(handle source, bool) {
    value = {source.cast<fastlm::Array>()};
    fastlm::prefer_huge_pages(value.data.data, value.elements() * size_of(value.data.dtype));
    return true;
  }
};

template <>
struct type_caster<fastlm::Matrix> {
  PYBIND11_TYPE_CASTER(fastlm::Matrix, const_name("Tensor"));
  bool load(handle source, bool) {
    const fastlm::Array array = fastlm::array_of(source);
    value = array.matrix();
    if (array.axes == 2 && (value.row_stride == 1 || value.col_stride == 1)) return true;
    throw value_error("expected a matrix whose rows or columns are contiguous");
  }
};

#define FASTLM_FROM_TUPLE(Struct, ...)                         \
  template <>                                                  \
  struct type_caster<fastlm::Struct> {                         \
    PYBIND11_TYPE_CASTER(fastlm::Struct, const_name("tuple")); \
    bool load(handle source, bool) {                           \
      auto& [__VA_ARGS__] = value;                             \
      return load_fields(source, __VA_ARGS__);                 \
    }                                                          \
  };
FASTLM_FROM_TUPLE(Weights, hh, bias_hh, hr, gain, reverse)
FASTLM_FROM_TUPLE(Walk, kind, cell_clip, proj_clip, weights, steps, batch_sizes, restart, state_mask)
FASTLM_FROM_TUPLE(Tape, previous, kept, hidden, unclipped, normed, rstd)
FASTLM_FROM_TUPLE(StepGradients, gates, recurrent, product, projected)
FASTLM_FROM_TUPLE(PlainLayer, kind, x, h, c, ih, hh, bias_ih, bias_hh)
FASTLM_FROM_TUPLE(PlainTape, gates, previous, kept)
FASTLM_FROM_TUPLE(Dense, weight, bias, row_scales, column_scales)
FASTLM_FROM_TUPLE(Norm, weight, bias, eps)
FASTLM_FROM_TUPLE(Block, norm_first, causal, tanh, heads, scale, attention_norm, feed_forward_norm, qkv,
                  attention_out, up, down)
FASTLM_FROM_TUPLE(Context, offsets, keys, values, key_mask)
FASTLM_FROM_TUPLE(AdamWSettings, lr, beta1, beta2, eps, weight_decay)
FASTLM_FROM_TUPLE(AttentionInputs, q, k, v, out, log_sums, key_mask, offsets, causal, scale, dropout)

}  // namespace pybind11::detail

namespace {

template <class Result, class... Argument>
void define_kernel(py::module_& module, const char* name, Result (*fastlm::Kernels::*kernel)(Argument...)) {
  module.def(
      name, [kernel](Argument... arguments) { return (fastlm::kernels().*kernel)(arguments...); },
      py::call_guard<py::gil_scoped_release>());
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  fastlm::connect_to_pytorch();
#define FASTLM_DEFINE(name, ...) define_kernel(module, #name, &fastlm::Kernels::name);
  FASTLM_KERNELS(FASTLM_DEFINE)
  module.def("cuda_walk", &fastlm::cuda_walk, py::call_guard<py::gil_scoped_release>());
  module.def("instruction_sets", &fastlm::instruction_sets);
  module.def("instruction_set", &fastlm::instruction_set);
  module.def("use_instruction_set", &fastlm::use_instruction_set);
  module.def("is_intel", &fastlm::is_intel);
}
