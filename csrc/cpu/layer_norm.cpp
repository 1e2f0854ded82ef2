// Residual, dropout and layer normalisation, a row at a time while it is in the first-level cache.
#include "dropout.h"
#include "sums.h"

namespace fastlm::FASTLM_ISA {

void layer_norm_forward(int threads, In x, In residual, In weight, In bias, Out normed, Out summed,
                        double eps, const DropoutTerms& dropout) {
  const int64_t width = x.size[1];
  with_real(normed.data.dtype, [&](auto real) {
    using R = decltype(real);
    each_row_range(threads, x, [&](Range rows) {
      Scratch scratch;
      const R* gain = as_real<R>(weight.data, width, scratch.take<R>(width), 1);
      const R* shift = as_real<R>(bias.data, width, scratch.take<R>(width));
      R* spare = scratch.take<R>(width);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const Span input = x.at(row), skip = residual.at(row), sum = summed.at(row), out = normed.at(row);
        if (skip) {
          const RowDropout<R> drop(dropout, row);
          each_vector<R>(
              width, [=](Lanes<R> at) { store(sum, at, drop(load(input, at), at.index) + load(skip, at)); });
        }
        // Reading the sum back rounds it as backward will see it.
        const R* values = as_real<R>(skip ? sum : input, width, spare);
        const Moments<R> moments(values, width, eps);
        each_vector<R>(width, [=](Lanes<R> at) {
          store(out, at, moments.normalise(load(values, at)) * load(gain, at) + load(shift, at));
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
      each_vector<R>(width, [=](Lanes<R> at) {
        const Vec<R> from_above = load(upstream, at), unit = normed(at);
        Vec<R> total = through_norm(grad(at), unit);
        if (bypass) total += load(bypass, at);
        store(sums, at, load(sums, at) + from_above * unit);
        store(sums + width, at, load(sums + width, at) + from_above);
        store(to_sum, at, total);
        if (to_x) store(to_x, at, drop(total, at.index));
      });
    });
  });
}

}  // namespace fastlm::FASTLM_ISA
