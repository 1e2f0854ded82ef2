// The norm of many tensors, and their rescaling.
#include <cmath>

#include "sums.h"
#include "tensor_list.h"

namespace fastlm::FASTLM_ISA {
namespace {

// Sums are kept in float over runs this short, and in double between them.
constexpr int64_t kRun = 64 * kLanes<float>;

template <class V>
FASTLM_INLINE V power(V x, bool squares) {
  return squares ? x * x : abs(x);
}

// The bits of non-negative floats are ordered like integers, with NaN on top.
template <class R>
double largest(Span x, Range elements) {
  Index<R> bits{};
  each_vector<R>(elements,
                 [&bits, x](Lanes<R> at) { bits = max(bits, bit_cast<Index<R>>(abs(load(x, at)))); });
  return bit_cast<Vec<R>>(Index<R>{max_lanes(bits)})[0];
}

// The sum over `count` runs that lie `apart`, given `quick`, the same sum taken in float.
double checked_sum(double quick, Span x, int64_t size, int count, int64_t apart, bool squares) {
  // Outside these bounds float may have overflowed, or lost small terms to underflow.
  if (x.dtype != DType::kFloat64 && quick > 1e-30 && quick < 1e37) return quick;
  double total = 0;
  for (int i = 0; i < count; ++i) {
    // An embedding's gradient is mostly zeros, which need no slow sum.
    if (x.dtype != DType::kFloat64 && largest<float>(x + i * apart, {0, size}) == 0) continue;
    total +=
        sum_over<double>(size, [=](Lanes<double> at) { return power(load(x, at + i * apart), squares); });
  }
  return total;
}

double power_sum(Span x, int64_t size, bool squares) {
  const int64_t apart = size / (kStreams * kLanes<float>)*kLanes<float>;
  double total = 0;
  for (int64_t begin = 0; begin < apart; begin += kRun) {
    const int64_t end = std::min(apart, begin + kRun);
    const float quick = with_reader<float>(x.dtype, [=](auto whole) {
      Floats sums[kStreams] = {};
      for (int64_t i = begin; i < end; i += kLanes<float>) {
        FASTLM_UNROLL
        for (int s = 0; s < kStreams; ++s) sums[s] += power(whole(x, i + s * apart), squares);
      }
      return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    });
    total += checked_sum(quick, x + begin, end - begin, kStreams, apart, squares);
  }
  return total + checked_sum(0, x + kStreams * apart, size - kStreams * apart, 1, 0, squares);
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
               : power_sum(x + elements.begin, elements.size(), norm_type == 2);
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
      const auto rescale = [=](Lanes<R> at) { store(x, at, load(x, at) * scale); };
      const int64_t apart = elements.size() / (kStreams * kLanes<R>)*kLanes<R>;
      each_vector<R>({elements.begin, elements.begin + apart}, [=](Lanes<R> at) {
        FASTLM_UNROLL
        for (int s = 0; s < kStreams; ++s) rescale(at + s * apart);
      });
      each_vector<R>({elements.begin + kStreams * apart, elements.end}, rescale);
    });
  });
}

}  // namespace fastlm::FASTLM_ISA
