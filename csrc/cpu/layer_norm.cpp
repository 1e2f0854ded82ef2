// Residual, dropout and layer normalisation, a row at a time while it is in the first-level cache.
#include "dropout.h"
#include "sums.h"

namespace fastlm::FASTLM_ISA {

void layer_norm_forward(int threads, In x, In residual, In weight, In bias, Out normed, Out summed,
                        double eps, const DropoutTerms& dropout) {
  // Short rows go in groups, so that one row's arithmetic fills the wait for another's sums and square root.
  constexpr int64_t kGroup = 8;
  const int64_t width = x.size[1], group = std::clamp<int64_t>(2048 / (width + 1), 1, kGroup);
  with_real(normed.data.dtype, [&](auto real) {
    using R = decltype(real);
    each_row_range(threads, x, [&](Range rows) {
      Scratch scratch;
      const R* gain = as_real<R>(weight.data, width, scratch.take<R>(width), 1);
      const R* shift = as_real<R>(bias.data, width, scratch.take<R>(width));
      R* spare = scratch.take<R>(group * width);
      for (int64_t first = rows.begin; first < rows.end; first += group) {
        const int64_t count = std::min(group, rows.end - first);
        const R* values[kGroup];
        Moments<R> moments[kGroup];
        for (int64_t i = 0; i < count; ++i) {
          const Span input = x.at(first + i), skip = residual.at(first + i), sum = summed.at(first + i);
          if (skip) {
            const RowDropout<R> drop(dropout, first + i);
            each_vector<R>(width, [=](Lanes<R> at) {
              store(sum, at, drop(load(input, at), at.index) + load(skip, at));
            });
          }
          // Reading the sum back rounds it as backward will see it.
          values[i] = as_real<R>(skip ? sum : input, width, spare + i * width);
        }
        Moments<R>::of_rows(values, count, width, eps, moments);
        with_dtype<R>(normed.data.dtype, [&](auto typed) {
          for (int64_t i = 0; i < count; ++i) {
            each_vector<R>(
                width, [=, row = values[i], m = moments[i], out = normed.at(first + i)](Lanes<R> at) {
                  store(typed(out), at, m.normalise(load(row, at)) * load(gain, at) + load(shift, at));
                });
          }
        });
      }
    });
  });
}

void layer_norm_backward(int threads, In grad_normed, In grad_summed, In summed, In weight, Out grad_sum,
                         Out grad_x, In grad_affine, double eps, const DropoutTerms& dropout) {
  const int64_t width = summed.size[1];
  with_real(summed.data.dtype, [&](auto real) {
    using R = decltype(real);
    Scratch scratch;
    const R* gain = as_real<R>(weight.data, width, scratch.take<R>(width), 1);
    sum_over_rows<R>(threads, summed, grad_affine.data, 2 * width, [&](int64_t row, R* sums, R* spare) {
      const R* values = as_real<R>(summed.at(row), width, spare);
      const R* upstream = as_real<R>(grad_normed.at(row), width, spare + width);
      const Moments<R> moments(values, width, eps);
      const auto grad = [=](Lanes<R> at) { return load(upstream, at) * load(gain, at); };
      const auto normed = [=](Lanes<R> at) { return moments.normalise(load(values, at)); };
      const NormGradient<R> through_norm(width, moments.rstd, grad, normed);
      const RowDropout<R> drop(dropout, row);
      const Span bypass = grad_summed.at(row), to_sum = grad_sum.at(row), to_x = grad_x.at(row);
      const Span next = summed.at(row + 1), next_upstream = grad_normed.at(row + 1);
      with_dtype<R>(to_sum.dtype, [&](auto typed) {
        each_vector<R>(width, [=](Lanes<R> at) {
          __builtin_prefetch((typed(next) + at.index).data),
              __builtin_prefetch((next_upstream + at.index).data);
          const Vec<R> from_above = load(upstream, at), unit = normed(at);
          Vec<R> total = through_norm(from_above * load(gain, at), unit);
          if (bypass) total += load(bypass, at);
          store(sums, at, load(sums, at) + from_above * unit);
          store(sums + width, at, load(sums + width, at) + from_above);
          store(typed(to_sum), at, total);
          if (to_x) store(to_x, at, drop(total, at.index));
        });
      });
    });
  });
}

}  // namespace fastlm::FASTLM_ISA
