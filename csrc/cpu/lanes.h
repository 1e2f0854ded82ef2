// Loops over arrays a vector at a time, with loads and stores that convert dtypes and stop at the end.
#pragma once

#include "simd.h"

namespace fastlm::FASTLM_ISA {

// `count` elements from `index` on. Loads fill the other lanes with zero; stores leave them out.
template <class R>
struct Lanes {
  int64_t index;
  int count = kLanes<R>;

  Lanes operator+(int64_t offset) const { return {index + offset, count}; }
  FASTLM_INLINE Vec<R> only(Vec<R> values, R others = 0) const {
    return count == kLanes<R> ? values : iota<Index<R>>() < count ? values : splat(others);
  }
};

template <class R>
FASTLM_INLINE Lanes<R> lanes_at(int64_t index, int64_t end) {
  return {index, static_cast<int>(std::clamp<int64_t>(end - index, 0, kLanes<R>))};
}

// The body is inlined twice, so that the main loop knows its vectors to be whole.
template <class R, class Body>
[[gnu::flatten]] inline void each_vector(Range range, Body body) {
  int64_t i = range.begin;
  for (; i + kLanes<R> <= range.end; i += kLanes<R>) body(Lanes<R>{i});
  if (i < range.end) body(Lanes<R>{i, static_cast<int>(range.end - i)});
}
template <class R, class Body>
FASTLM_INLINE void each_vector(int64_t size, Body body) {
  each_vector<R>(Range{0, size}, body);
}

using Floats = Vec<float>;
using Words = Like<uint32_t, float>;
using Halves = Like<uint16_t, float>;

// GCC converts in two halves, or through memory.
FASTLM_INLINE Words widen(Halves halves) {
#if FASTLM_X86_BYTES == 64
  return Words(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(halves)));
#elif FASTLM_X86_BYTES == 32
  return Words(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

FASTLM_INLINE Floats from_bfloat16(Halves halves) { return bit_cast<Floats>(widen(halves) << 16); }

// Rounds to nearest even; the result is in the low half of each word.
FASTLM_INLINE Words to_bfloat16(Floats x) {
  const Words bits = bit_cast<Words>(x);
  return x == x ? (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 : Words{} + 0x7FC0;
}

// The first `count` floats of a vector, without touching the memory after them.
#if FASTLM_X86_BYTES == 64
constexpr bool kHasMasks = true;
FASTLM_INLINE Floats read_first(const float* from, int count) {
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
}
FASTLM_INLINE void write_first(float* to, int count, Floats x) {
  _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
}
#elif FASTLM_X86_BYTES == 32
constexpr bool kHasMasks = true;
FASTLM_INLINE Floats read_first(const float* from, int count) {
  return _mm256_maskload_ps(from, __m256i(iota<Index<float>>() < count));
}
FASTLM_INLINE void write_first(float* to, int count, Floats x) {
  _mm256_maskstore_ps(to, __m256i(iota<Index<float>>() < count), x);
}
#else
constexpr bool kHasMasks = false;
Floats read_first(const float* from, int count);
void write_first(float* to, int count, Floats x);
#endif

template <class R>
Vec<R> load_any(Span from, int64_t index, int count);
template <class R>
void store_any(Span to, int64_t index, int count, const Vec<R>& values);

template <class R>
FASTLM_INLINE Vec<R> load(Span from, Lanes<R> at) {
  if (at.count == kLanes<R>) {
    if (__builtin_expect(from.dtype == kDTypeOf<R>, 1)) return read<R>(from.as<R>() + at.index);
    if constexpr (std::is_same_v<R, float>) {
      if (__builtin_expect(from.dtype == DType::kBFloat16, 1)) {
        return from_bfloat16(read<R>(from.as<uint16_t>() + at.index));
      }
    }
  } else if constexpr (kHasMasks && std::is_same_v<R, float>) {
    if (from.dtype == DType::kFloat32) return read_first(from.as<R>() + at.index, at.count);
  }
  return load_any<R>(from, at.index, at.count);
}

template <class R>
FASTLM_INLINE void store(Span to, Lanes<R> at, Vec<R> values) {
  if (at.count == kLanes<R>) {
    if (__builtin_expect(to.dtype == kDTypeOf<R>, 1)) return write<R>(to.as<R>() + at.index, values);
    if constexpr (std::is_same_v<R, float>) {
      if (__builtin_expect(to.dtype == DType::kBFloat16, 1)) {
        return write<R>(to.as<uint16_t>() + at.index, __builtin_convertvector(to_bfloat16(values), Halves));
      }
    }
  } else if constexpr (kHasMasks && std::is_same_v<R, float>) {
    if (to.dtype == DType::kFloat32) return write_first(to.as<R>() + at.index, at.count, values);
  }
  store_any<R>(to, at.index, at.count, Vec<R>(values));  // a copy, so that only this path needs it in memory
}

template <class R>
FASTLM_INLINE Vec<R> load(const R* from, Lanes<R> at) {
  return load(Span(from), at);
}
template <class R>
FASTLM_INLINE void store(R* to, Lanes<R> at, Vec<R> values) {
  store(Span(to), at, values);
}

// Calls body(typed), where typed(span) is a span of `dtype` whose dtype the compiler knows, if it is a usual
// one. Loads and stores of whole vectors then neither branch nor make a call that would spill registers.
template <class R, class Body>
FASTLM_INLINE auto with_dtype(DType dtype, Body&& body) {
  if (dtype == kDTypeOf<R>) return body([](Span x) { return Span(x.data, kDTypeOf<R>); });
  if constexpr (std::is_same_v<R, float>) {
    if (dtype == DType::kBFloat16) return body([](Span x) { return Span(x.data, DType::kBFloat16); });
  }
  return body([](Span x) { return x; });
}

// Calls body(whole), where whole(span, index) loads a whole vector of `dtype`.
template <class R, class Body>
FASTLM_INLINE auto with_reader(DType dtype, Body&& body) {
  return with_dtype<R>(dtype, [&](auto typed) {
    return body([typed](Span from, int64_t i) { return load(typed(from), Lanes<R>{i}); });
  });
}

// Memory serves several distant streams about twice as fast as one.
constexpr int kStreams = 4;

// Asks for lines that a kernel will soon need, where they lie too scattered for the processor to foresee.
template <bool kToWrite = false>
FASTLM_INLINE void prefetch(Span from, Range elements) {
  const char *line = (from + elements.begin).data, *end = (from + elements.end).data;
  for (; line < end; line += 64) __builtin_prefetch(line, kToWrite);
  asm volatile("");  // or GCC drops calls of a function that only prefetches
}

template <class R>
void copy(Span from, Span to, Range range) {
  if (to.dtype != kDTypeOf<R>)
    return each_vector<R>(range, [=](Lanes<R> at) { store(to, at, load(from, at)); });
  with_dtype<R>(from.dtype, [=, to = to.as<R>()](auto typed) {
    each_vector<R>(range, [=](Lanes<R> at) { store(to, at, load(typed(from), at)); });
  });
}

// `from` as an array of R, converted into `spare` if it has another dtype. Absent, it is all `fill`.
template <class R>
const R* as_real(Span from, int64_t size, R* spare, R fill = 0) {
  if (from && from.dtype == kDTypeOf<R>) return from.as<R>();
  from ? copy<R>(from, Span(spare), {0, size}) : void(std::fill_n(spare, size, fill));
  return spare;
}

}  // namespace fastlm::FASTLM_ISA
