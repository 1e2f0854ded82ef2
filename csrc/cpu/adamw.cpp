// The update of fastlm/reference/adamw.py, in one pass over memory.
#include <cmath>

#include "lanes.h"
#include "tensor_list.h"

namespace fastlm::FASTLM_ISA {
namespace {

enum Slot { kParameter, kGrad, kCount, kMean, kSquare, kPeak };

template <class V>
FASTLM_INLINE V sqrt(V x) {
  for (int i = 0; i < kLanes<Element<V>>; ++i) x[i] = std::sqrt(x[i]);  // compiles to one instruction
  return x;
}

template <class R>
void update(DType dtype, const Addresses& slot, Range elements, double grad_factor, const AdamWSettings& s) {
  const Span parameter = span_at(slot[kParameter], dtype), grads = span_at(slot[kGrad], dtype);
  const Span means = span_at(slot[kMean], dtype), squares = span_at(slot[kSquare], dtype);
  const Span peaks = span_at(slot.size() > kPeak ? slot[kPeak] : 0, dtype);
  const double count = *reinterpret_cast<float*>(slot[kCount]);
  const R factor = grad_factor, decay = 1 - s.lr * s.weight_decay, eps = s.eps;
  const R rate = s.lr / (1 - std::pow(s.beta1, count)), unbias = 1 / std::sqrt(1 - std::pow(s.beta2, count));
  const R beta2 = s.beta2, gain1 = 1 - s.beta1, gain2 = 1 - s.beta2;
  each_vector<R>(elements, [=](Lanes<R> at) {
    const Vec<R> grad = load(grads, at) * factor, old_mean = load(means, at);
    const Vec<R> mean = old_mean + gain1 * (grad - old_mean);
    Vec<R> square = beta2 * load(squares, at) + gain2 * grad * grad;
    store(means, at, mean);
    store(squares, at, square);
    if (peaks) store(peaks, at, square = max(square, load(peaks, at)));
    store(parameter, at, load(parameter, at) * decay - rate * mean / (sqrt(square) * unbias + eps));
  });
}

}  // namespace

void adamw_step(int threads, DType dtype, const Sizes& sizes, const std::vector<Addresses>& slots,
                double grad_factor, const AdamWSettings& settings) {
  if (std::isnan(grad_factor)) return;
  for (const Addresses& slot : slots) ++*reinterpret_cast<float*>(slot[kCount]);
  each_piece(threads, sizes, [&](int, size_t tensor, Range elements) {
    with_real(dtype, [&](auto real) { update<decltype(real)>(dtype, slots[tensor], elements, grad_factor, settings); });
  });
}

}  // namespace fastlm::FASTLM_ISA
