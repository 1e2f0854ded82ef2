// Long sums whose error does not grow with their length, and whose order depends only on the thread count.
#pragma once

#include "../memory.h"
#include "../threads.h"
#include "lanes.h"

namespace fastlm::FASTLM_ISA {

// The sum of term(at) over [0, size). Lanes past the end count for nothing.
template <class R, class Term>
[[gnu::flatten]] inline R sum_over(int64_t size, Term term) {
  constexpr int64_t kStep = 4 * kLanes<R>, kRun = 32 * kStep;
  double total = 0;
  for (int64_t i = 0; i < size;) {
    const int64_t end = std::min(size, i + kRun);
    Vec<R> sums[4] = {};
    for (; i + kStep <= end; i += kStep) {
      FASTLM_UNROLL
      for (int s = 0; s < 4; ++s) sums[s] += term(Lanes<R>{i + s * kLanes<R>});
    }
    each_vector<R>({i, end}, [&sums, term](Lanes<R> at) { sums[0] += at.only(term(at)); });
    total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    i = end;
  }
  return static_cast<R>(total);
}

// Calls add_row(row, sums, spare) for every row of `matrix`, and stores in `totals` what it has added to the
// `count` sums. `spare` is room for two rows.
template <class R, class AddRow>
void sum_over_rows(int threads, const Array& matrix, Span totals, int64_t count, AddRow add_row) {
  constexpr int64_t kRun = 16;
  threads = threads_for_rows(threads, matrix);
  Scratch shared;
  double* partial = shared.take<double>(threads * count);
  std::fill_n(partial, threads * count, 0);
  parallel(threads, [&](int index, int members) {
    Scratch scratch;
    R *sums = scratch.take<R>(count), *spare = scratch.take<R>(2 * matrix.size[1]);
    each_block(share(matrix.size[0], index, members), kRun, 1, [&](Range rows) {
      std::fill_n(sums, count, 0);
      for (int64_t row = rows.begin; row < rows.end; ++row) add_row(row, sums, spare);
      for (int64_t i = 0; i < count; ++i) partial[index * count + i] += sums[i];
    });
  });
  for (int64_t i = threads * count - 1; i >= count; --i) partial[i - count] += partial[i];
  copy<double>(Span(partial), totals, {0, count});
}

// What layer normalisation subtracts from a row, and then multiplies it by.
template <class R>
struct Moments {
  R mean, rstd;

  Moments() = default;
  Moments(const R* row, int64_t size, double eps) { of_rows(&row, 1, size, eps, this); }

  FASTLM_INLINE static void of_rows(const R* const* rows, int64_t count, int64_t size, double eps,
                                    Moments* to) {
    for (int64_t i = 0; i < count; ++i)
      to[i].mean = sum_over<R>(size, [row = rows[i]](Lanes<R> at) { return load(row, at); }) / size;
    for (int64_t i = 0; i < count; ++i) {
      to[i].rstd = sum_over<R>(size, [row = rows[i], mean = to[i].mean](Lanes<R> at) {
        const Vec<R> deviation = load(row, at) - mean;
        return deviation * deviation;
      });
    }
    for (int64_t i = 0; i < count; ++i)
      to[i].rstd = static_cast<R>(1 / __builtin_sqrt(static_cast<double>(to[i].rstd) / size + eps));
  }

  FASTLM_INLINE Vec<R> normalise(Vec<R> x) const { return (x - mean) * rstd; }
};

// Takes the gradient of a normalised row to that of the row itself.
template <class R>
struct NormGradient {
  R mean, slope, rstd;

  // grad(at) and normed(at) give the row's lanes.
  template <class Grad, class Normed>
  NormGradient(int64_t size, R rstd, Grad grad, Normed normed)
      : mean(sum_over<R>(size, grad) / size),
        slope(sum_over<R>(size, [=](Lanes<R> at) { return grad(at) * normed(at); }) / size),
        rstd(rstd) {}

  FASTLM_INLINE Vec<R> operator()(Vec<R> grad, Vec<R> normed) const {
    return (grad - mean - normed * slope) * rstd;
  }
};

}  // namespace fastlm::FASTLM_ISA
