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
void update(const Tensors& slot, Range elements, double grad_factor, const AdamWSettings& s) {
  const Span parameter = slot[kParameter].data, grads = slot[kGrad].data;
  const Span means = slot[kMean].data, squares = slot[kSquare].data;
  const Span peaks = slot.size() > kPeak ? slot[kPeak].data : Span();
  const double count = *slot[kCount].data.as<float>();
  const R factor = grad_factor, decay = 1 - s.lr * s.weight_decay, eps = s.eps;
  const R rate = s.lr / (1 - std::pow(s.beta1, count)), unbias = 1 / std::sqrt(1 - std::pow(s.beta2, count));
  const R beta2 = s.beta2, gain1 = 1 - s.beta1, gain2 = 1 - s.beta2;
  with_dtype<R>(parameter.dtype, [=](auto typed) {
    each_vector<R>(elements, [=](Lanes<R> at) {
      const Vec<R> grad = load(typed(grads), at) * factor, old_mean = load(typed(means), at);
      const Vec<R> mean = old_mean + gain1 * (grad - old_mean);
      Vec<R> square = beta2 * load(typed(squares), at) + gain2 * grad * grad;
      store(typed(means), at, mean);
      store(typed(squares), at, square);
      if (peaks) store(typed(peaks), at, square = max(square, load(typed(peaks), at)));
      store(typed(parameter), at,
            load(typed(parameter), at) * decay - rate * mean / (sqrt(square) * unbias + eps));
    });
  });
}

}  // namespace

void adamw_step(int threads, const std::vector<Tensors>& slots, double grad_factor,
                const AdamWSettings& settings) {
  if (std::isnan(grad_factor)) return;
  Tensors parameters;
  for (const Tensors& slot : slots) {
    ++*slot[kCount].data.as<float>();
    parameters.push_back(slot[kParameter]);
  }
  each_piece(threads, parameters, [&](int, size_t tensor, Range elements) {
    with_real(parameters[tensor].data.dtype,
              [&](auto real) { update<decltype(real)>(slots[tensor], elements, grad_factor, settings); });
  });
}

}  // namespace fastlm::FASTLM_ISA
