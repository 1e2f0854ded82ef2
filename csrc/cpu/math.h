// Elementary functions on vectors, to within a few ulps. NaN goes through all of them.
#pragma once

#include <cmath>

#include "simd.h"

namespace fastlm::FASTLM_ISA {

template <class V, class R, int kCount>
FASTLM_INLINE V polynomial(V x, const R (&rising_coefficients)[kCount]) {
  V sum = splat(rising_coefficients[kCount - 1]);
  FASTLM_UNROLL
  for (int i = kCount - 2; i >= 0; --i) sum = sum * x + rising_coefficients[i];
  return sum;
}

template <class R>
struct ExpConstants;
template <>
struct ExpConstants<float> {
  static constexpr float kLimit = 88, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  // (e^r - 1 - r) / r^2 for |r| <= ln 2 / 2: a minimax fit whose relative error in e^r - 1 is 1.3e-8.
  static constexpr float kSeries[] = {0.49999997f, 0.166665435f, 0.0416672006f, 0.00836652331f,
                                      0.00138825318f};
};
template <>
struct ExpConstants<double> {
  static constexpr double kLimit = 709, kLn2High = 0.693359375, kLn2Low = -2.1219444005469058277e-4;
  static constexpr double kSeries[] = {1 / 2.,       1 / 6.,        1 / 24.,        1 / 120.,
                                       1 / 720.,     1 / 5040.,     1 / 40320.,     1 / 362880.,
                                       1 / 3628800., 1 / 39916800., 1 / 479001600., 1 / 6227020800.};
};

// e^x = power * (1 + rest). At the lower limit `power` is exactly zero.
template <class V>
FASTLM_INLINE void exp_parts(V x, V& power, V& rest) {
  using R = Element<V>;
  using Constants = ExpConstants<R>;
  constexpr int kFractionBits = std::numeric_limits<R>::digits - 1;
  // Adding this rounds to an integer and leaves that integer, biased as an exponent, in the low bits.
  constexpr R kRounder = R(1.5) * (int64_t{1} << kFractionBits) + (std::numeric_limits<R>::max_exponent - 1);
  x = max(x, splat(-Constants::kLimit));
  const V biased = x * R(1.44269504088896340736) + kRounder, n = biased - kRounder;
  const V r = x - n * Constants::kLn2High - n * Constants::kLn2Low;
  using Bits = Like<std::make_unsigned_t<Element<Index<R>>>, R>;
  power = bit_cast<V>(bit_cast<Bits>(biased) << kFractionBits);
  rest = r * r * polynomial(r, Constants::kSeries) + r;
}

// For x <= 0, or not much more: there is no guard against overflow.
template <class V>
FASTLM_INLINE V exp_of_negative(V x) {
  V power, rest;
  exp_parts(x, power, rest);
  return power * rest + power;
}

template <class V>
FASTLM_INLINE V sigmoid(V x) {
  return 1 / (1 + exp_of_negative(min(-x, splat(ExpConstants<Element<V>>::kLimit))));
}

template <class V>
FASTLM_INLINE V tanh(V x) {
  V power, rest;
  exp_parts(min(x + x, splat<Element<V>>(40)), power, rest);
  const V expm1 = power * rest + (power - 1);
  return expm1 / (expm1 + 2);
}

template <class V>
FASTLM_INLINE V clamp(V x, Element<V> limit) {
  return min(max(x, splat(-limit)), splat(limit));
}

// The standard normal distribution function and density.
template <class V>
FASTLM_INLINE void normal_distribution(V x, V& cumulative, V& density) {
  using R = Element<V>;
  const V bell = exp_of_negative(x * x * R(-0.5));
  density = bell * R(0.39894228040143267794);
  if constexpr (std::is_same_v<R, float>) {
    // The upper tail over the bell, in t = 1 / (1 + 0.28 |x|): a minimax fit, good to 1.4e-8.
    constexpr float kTail[] = {0.116809742f,  0.0657439281f, 0.273133271f,
                               -0.242046795f, 0.392878096f,  -0.106518249f};
    const V t = 1 / (1 + 0.28f * abs(x)), tail = bell * t * polynomial(t, kTail);
    cumulative = x < 0 ? tail : 1 - tail;
  } else {
    for (int i = 0; i < kLanes<R>; ++i) cumulative[i] = 0.5 * std::erfc(x[i] * -0.70710678118654752440);
  }
}

}  // namespace fastlm::FASTLM_ISA
