#include "tensors.h"

#include <algorithm>

namespace py = pybind11;

namespace fastlm {
namespace {

// The layouts of DLTensor and DLPackExchangeAPI in DLPack 1.
struct Description {
  char* data;
  int32_t device_type, device_index, axes;
  uint8_t kind, bits;
  uint16_t lanes;
  const int64_t *sizes, *strides;
  uint64_t byte_offset;
};
struct Exchange {
  uint32_t major, minor;
  const Exchange* older;
  void *allocate, *to_owned, *from_owned;
  int (*describe)(PyObject* tensor, Description* description);
};
enum Device { kHost = 1, kPinnedHost = 3 };
enum Kind { kInt = 0, kFloat = 2, kBFloat = 4, kBool = 6 };

const Exchange* exchange = nullptr;
PyTypeObject* tensor_type = nullptr;

DType dtype_of(const Description& x) {
  if (x.kind == kFloat)
    return x.bits == 32 ? DType::kFloat32 : x.bits == 64 ? DType::kFloat64 : DType::kFloat16;
  if (x.kind == kBFloat) return DType::kBFloat16;
  if (x.kind == kBool) return DType::kBool;
  if (x.kind == kInt && (x.bits == 64 || x.bits == 8)) return x.bits == 64 ? DType::kInt64 : DType::kInt8;
  throw py::value_error("the C++ kernels do not take a tensor of this dtype");
}

Array flattened(Array array, const Description& x) {
  array.axes = 1, array.size[0] = array.stride[0] = 1;
  for (int axis = x.axes - 1; axis >= 0; array.size[0] *= x.sizes[axis--]) {
    if (x.sizes[axis] > 1 && x.strides[axis] != array.size[0]) array.stride[0] = 0;
  }
  if (array.size[0] == 0) array.stride[0] = 1;
  return array;
}

}  // namespace

void connect_to_pytorch() {
  py::object tensor = py::module_::import("torch").attr("Tensor");
  exchange = py::capsule(tensor.attr("__dlpack_c_exchange_api__")).get_pointer<const Exchange>();
  while (exchange && exchange->major != 1) exchange = exchange->older;
  if (!exchange || !exchange->describe) throw py::import_error("this PyTorch does not offer DLPack 1");
  tensor_type = reinterpret_cast<PyTypeObject*>(tensor.release().ptr());
}

Array array_of(py::handle tensor) {
  Array array;
  if (tensor.is_none()) return array;
  if (!PyObject_TypeCheck(tensor.ptr(), tensor_type)) throw py::value_error("expected a tensor");
  Description x;
  if (exchange->describe(tensor.ptr(), &x)) {
    py::raise_from(PyExc_ValueError, "the C++ kernels cannot read this tensor");
    throw py::error_already_set();
  }
  if (x.device_type != kHost && x.device_type != kPinnedHost) throw py::value_error("expected a CPU tensor");
  array.data = {x.data ? x.data + x.byte_offset : nullptr, dtype_of(x)};
  if (!x.data && std::count(x.sizes, x.sizes + x.axes, 0) == 0)
    throw py::value_error("a tensor has no storage");
  if (x.axes > Array::kMaxAxes) return flattened(array, x);
  array.axes = x.axes;
  std::copy_n(x.sizes, x.axes, array.size);
  std::copy_n(x.strides, x.axes, array.stride);
  if (x.axes && (x.sizes[x.axes - 1] == 1 || array.elements() == 0)) array.stride[x.axes - 1] = 1;
  return array;
}

}  // namespace fastlm
