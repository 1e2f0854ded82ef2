// Bias and GELU. gelu(x) = x * gate(x), where the gate is the normal distribution or a tanh near it.
#include "../kernels.h"
#include "math.h"
#include "sums.h"

namespace fastlm::FASTLM_ISA {
namespace {

template <class V>
FASTLM_INLINE void gelu_gate(V x, bool tanh, V& gate, V& slope) {
  using R = Element<V>;
  if (!tanh) return normal_distribution(x, gate, slope);
  // (1 + tanh(u)) / 2 = sigmoid(2u), with u = sqrt(2 / pi) * (x + 0.044715 x^3)
  constexpr R kLinear = 1.5957691216057307117, kCubic = 1.5957691216057307117 * 0.044715;
  const V square = x * x;
  gate = sigmoid(x * (kLinear + kCubic * square));
  slope = gate * (1 - gate) * (kLinear + 3 * kCubic * square);
}

}  // namespace

void gelu_forward(int threads, In x, In bias, Out out, bool tanh) {
  with_real(x.data.dtype, [&](auto real) {
    using R = decltype(real);
    each_row_range(threads, x, [&](Range rows) {
      [[maybe_unused]] FlushDenormals flush;
      Scratch scratch;
      const R* shift = as_real<R>(bias.data, x.size[1], scratch.take<R>(x.size[1]));
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        with_dtype<R>(x.data.dtype, [&, from = x.at(row), to = out.at(row)](auto typed) {
          each_vector<R>(x.size[1], [=](Lanes<R> at) {
            Vec<R> input = load(typed(from), at) + load(shift, at), gate, slope;
            gelu_gate(input, tanh, gate, slope);
            store(typed(to), at, input * gate);
          });
        });
      }
    });
  });
}

void gelu_backward(int threads, In grad, In x, In bias, Out grad_x, In grad_bias, bool tanh) {
  with_real(x.data.dtype, [&](auto real) {
    using R = decltype(real);
    Scratch scratch;
    const R* shift = as_real<R>(bias.data, x.size[1], scratch.take<R>(x.size[1]));
    sum_over_rows<R>(threads, x, grad_bias.data, x.size[1], [&](int64_t row, R* sums, R*) {
      [[maybe_unused]] FlushDenormals flush;
      const Span upstream = grad.at(row), from = x.at(row), to = grad_x.at(row);
      with_dtype<R>(from.dtype, [&](auto typed) {
        each_vector<R>(x.size[1], [=](Lanes<R> at) {
          Vec<R> input = load(typed(from), at) + load(shift, at), gate, slope;
          gelu_gate(input, tanh, gate, slope);
          const Vec<R> result = load(typed(upstream), at) * (gate + input * slope);
          store(typed(to), at, result);
          store(sums, at, load(sums, at) + result);
        });
      });
    });
  });
}

}  // namespace fastlm::FASTLM_ISA
