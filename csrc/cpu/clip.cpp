// The norm of many tensors, and their rescaling.
#include <cmath>

#include "sums.h"
#include "tensor_list.h"

namespace fastlm::FASTLM_ISA {
namespace {

// Sums are kept in float over runs this short, and in double between them.
constexpr int64_t kRun = 1024;

template <class R>
double power_sum(Span x, int64_t size, bool squares) {
  if (squares) return sum_over<R>(size, [=](Lanes<R> at) { return load(x, at) * load(x, at); });
  return sum_over<R>(size, [=](Lanes<R> at) { return abs(load(x, at)); });
}

double power_sum(Span x, Range elements, bool squares) {
  double total = 0;
  for (int64_t begin = elements.begin; begin < elements.end; begin += kRun) {
    const int64_t size = std::min(kRun, elements.end - begin);
    const double sum = x.dtype == DType::kFloat64 ? 0 : power_sum<float>(x + begin, size, squares);
    // Outside these bounds float may have overflowed, or lost small terms to underflow.
    total += sum > 1e-30 && sum < 1e37 ? sum : power_sum<double>(x + begin, size, squares);
  }
  return total;
}

// The bits of non-negative floats are ordered like integers, with NaN on top.
template <class R>
double largest(Span x, Range elements) {
  Index<R> bits{};
  each_vector<R>(elements,
                 [&bits, x](Lanes<R> at) { bits = max(bits, bit_cast<Index<R>>(abs(load(x, at)))); });
  return bit_cast<Vec<R>>(Index<R>{max_lanes(bits)})[0];
}

}  // namespace

double gradient_norm(int threads, const Tensors& tensors, double norm_type) {
  const bool is_max = std::isinf(norm_type);
  const auto combine = [=](double a, double b) { return !is_max ? a + b : b > a || std::isnan(b) ? b : a; };
  std::vector<double> partial(threads);
  each_piece(threads, tensors, [&](int thread, size_t tensor, Range elements) {
    const Span x = tensors[tensor].data;
    const double value =
        is_max ? with_real(x.dtype, [&](auto real) { return largest<decltype(real)>(x, elements); })
               : power_sum(x, elements, norm_type == 2);
    partial[thread] = combine(partial[thread], value);
  });
  const double total = std::accumulate(partial.begin(), partial.end(), 0.0, combine);
  return norm_type == 2 ? std::sqrt(total) : total;
}

void scale_gradients(int threads, const Tensors& tensors, double factor) {
  const bool needs_double = factor < std::numeric_limits<float>::min();
  with_real(needs_double ? DType::kFloat64 : tensors[0].data.dtype, [&](auto real) {
    using R = decltype(real);
    each_piece(threads, tensors, [&](int, size_t tensor, Range elements) {
      const Span x = tensors[tensor].data;
      const R scale = static_cast<R>(factor);
      each_vector<R>(elements, [=](Lanes<R> at) { store(x, at, load(x, at) * scale); });
    });
  });
}

}  // namespace fastlm::FASTLM_ISA
