// Tensors as the extension sees them: a pointer, a dtype, sizes and strides.
#pragma once

#include <cstdint>

namespace fastlm {

// 64 bits wide, so that a Span has no padding: copying one with padding stalls the loop that it is in.
enum class DType : int64_t { kFloat32, kFloat64, kBFloat16, kFloat16, kInt64, kInt8, kBool };

constexpr int64_t size_of(DType dtype) {
  return 0x1182284 >> 4 * static_cast<int>(dtype) & 15;  // a digit for each, the first on the right
}

template <class R>
constexpr DType kDTypeOf = sizeof(R) == 8 ? DType::kFloat64 : DType::kFloat32;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Consecutive elements of a dtype that is known only at run time. Null stands for an absent tensor.
struct Span {
  char* data = nullptr;
  DType dtype = DType::kFloat32;

  Span() = default;
  Span(void* data, DType dtype) : data(static_cast<char*>(data)), dtype(dtype) {}
  template <class R>
  explicit Span(const R* values) : Span(const_cast<R*>(values), kDTypeOf<R>) {}

  explicit operator bool() const { return data != nullptr; }
  Span operator+(int64_t elements) const {
    return {data ? data + elements * size_of(dtype) : nullptr, dtype};
  }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

struct Range {
  int64_t begin = 0, end = 0;
  int64_t size() const { return end - begin; }
};

// One of its strides is 1.
struct Matrix {
  Span data;
  int64_t rows = 0, cols = 0, row_stride = 0, col_stride = 1;

  Span row(int64_t i) const { return data + i * row_stride; }
  Matrix transposed() const { return {data, cols, rows, col_stride, row_stride}; }
  Matrix take_rows(Range r) const { return {row(r.begin), r.size(), cols, row_stride, col_stride}; }
  Matrix take_cols(Range c) const { return transposed().take_rows(c).transposed(); }
};

struct Array {
  static constexpr int kMaxAxes = 4;
  Span data;
  int axes = 0;
  int64_t size[kMaxAxes] = {}, stride[kMaxAxes] = {};

  explicit operator bool() const { return static_cast<bool>(data); }
  int64_t elements() const {
    int64_t count = 1;
    for (int axis = 0; axis < axes; ++axis) count *= size[axis];
    return count;
  }
  bool is_contiguous() const {
    int64_t expected = 1;
    for (int axis = axes - 1; axis >= 0; expected *= size[axis--]) {
      if (size[axis] > 1 && stride[axis] != expected) return false;
    }
    return true;
  }
  Span at(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return data + (i * stride[0] + j * stride[1] + k * stride[2]);
  }
  // The last two axes, at the given indices of those before them.
  Matrix matrix(int64_t i = 0, int64_t j = 0) const {
    const int first = axes < 2 ? 0 : axes - 2;
    return {at(i, j), size[first], size[first + 1], stride[first], stride[first + 1]};
  }
};

// A new buffer that a kernel is about to fill.
struct Fresh : Array {};

}  // namespace fastlm
