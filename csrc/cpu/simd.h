// The SIMD layer: the compiler's vector extensions, at the width of the instruction set being compiled.
// R is the type that arithmetic is done in, float or double; narrower dtypes exist only in memory.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "../array.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

// The width of the x86 intrinsics that may stand in where the compiler's own code is poor.
#if defined(FASTLM_EMULATE) && FASTLM_VECTOR_BYTES == 64 || !defined(__x86_64__)
#define FASTLM_X86_BYTES 0
#else
#define FASTLM_X86_BYTES FASTLM_VECTOR_BYTES
#endif

#define FASTLM_INLINE [[gnu::always_inline]] inline
#define FASTLM_UNROLL _Pragma("GCC unroll 32")

namespace fastlm::FASTLM_ISA {

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
  typedef T InMemory __attribute__((vector_size(kCount * sizeof(T)), aligned(sizeof(T))));
};

template <class R>
constexpr int kLanes = FASTLM_VECTOR_BYTES / sizeof(R);
// As many elements of T as a vector of R has.
template <class T, class R>
using Like = typename VectorOf<T, kLanes<R>>::Type;
template <class R>
using Vec = Like<R, R>;
template <class R>
using Index = Like<std::conditional_t<sizeof(R) == 8, int64_t, int32_t>, R>;
template <class V>
using Element = std::decay_t<decltype(std::declval<V>()[0])>;

template <class R>
constexpr R kInfinity = std::numeric_limits<R>::infinity();

// Calls body(R{}) with the type that arithmetic on `dtype` uses.
template <class Body>
auto with_real(DType dtype, Body&& body) {
  return dtype == DType::kFloat64 ? body(double{}) : body(float{});
}

template <class To, class From>
FASTLM_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return (To)from;
}

template <class R>
FASTLM_INLINE Vec<R> splat(R value) {
  return value - Vec<R>{};
}

// Both return `a` when it is NaN.
template <class V>
FASTLM_INLINE V max(V a, V b) {
  return b > a ? b : a;
}
template <class V>
FASTLM_INLINE V min(V a, V b) {
  return b < a ? b : a;
}

template <class V>
FASTLM_INLINE V abs(V x) {
  using R = Element<V>;
  return bit_cast<V>(bit_cast<Index<R>>(x) & std::numeric_limits<Element<Index<R>>>::max());
}

template <class V, int... kLane>
FASTLM_INLINE V iota(std::integer_sequence<int, kLane...>) {
  return V{kLane...};
}
template <class V>
FASTLM_INLINE V iota() {
  return iota<V>(std::make_integer_sequence<int, sizeof(V) / sizeof(Element<V>)>{});
}

// Lane i of the result is lane Pick::lane(i) of a and b laid end to end.
template <class Pick, class V, int... kLane>
FASTLM_INLINE V shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(kLane)...);
#else
  return __builtin_shuffle(a, b, Index<Element<V>>{Pick::lane(kLane)...});
#endif
}

// Deals runs of kRun lanes from two vectors: the even runs of both, or the odd ones.
template <int kWidth, int kRun, bool kOdd>
struct Runs {
  static constexpr int lane(int i) { return (i & kRun ? kWidth - kRun : 0) + i + (kOdd ? kRun : 0); }
};
template <int kRun, bool kOdd, class V>
FASTLM_INLINE V runs(V a, V b) {
  constexpr int kWidth = kLanes<Element<V>>;
  return shuffle<Runs<kWidth, kRun, kOdd>>(a, b, std::make_integer_sequence<int, kWidth>{});
}

template <class R, int kRun = kLanes<R> / 2>
FASTLM_INLINE void transpose(Vec<R> (&rows)[kLanes<R>]) {
  FASTLM_UNROLL
  for (int i = 0; i < kLanes<R>; ++i) {
    if (i & kRun) continue;
    const Vec<R> a = rows[i], b = rows[i | kRun];
    rows[i] = runs<kRun, false>(a, b);
    rows[i | kRun] = runs<kRun, true>(a, b);
  }
  if constexpr (kRun > 1) transpose<R, kRun / 2>(rows);
}

template <class V, class Combine, int kRun = kLanes<Element<V>> / 2>
FASTLM_INLINE Element<V> reduce(V x, Combine combine) {
  x = combine(x, runs<kRun, true>(x, x));
  if constexpr (kRun > 1) return reduce<V, Combine, kRun / 2>(x, combine);
  return x[0];
}
template <class V>
FASTLM_INLINE Element<V> sum_lanes(V x) {
  return reduce(x, [](V a, V b) { return a + b; });
}
template <class V>
FASTLM_INLINE Element<V> max_lanes(V x) {
  return reduce(x, [](V a, V b) { return max(a, b); });
}

template <class R, class T>
FASTLM_INLINE Like<T, R> read(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T, kLanes<R>>::InMemory*>(from);
}
template <class R, class T>
FASTLM_INLINE void write(T* to, Like<T, R> values) {
  *reinterpret_cast<typename VectorOf<T, kLanes<R>>::InMemory*>(to) = values;
}

}  // namespace fastlm::FASTLM_ISA
