// Dot products of 16-bit pairs: each 32-bit lane of a result gains two products.
#pragma once

#include "lanes.h"

namespace fastlm::FASTLM_ISA {

using Ints = Index<float>;

FASTLM_INLINE Floats add_bfloat16_pairs(Floats sum, Floats a, Floats b) {
#if FASTLM_X86_BYTES && defined(FASTLM_BF16_PAIRS)
  return _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
#else
  const Words x = bit_cast<Words>(a), y = bit_cast<Words>(b);
  return sum + bit_cast<Floats>(x & 0xFFFF0000) * bit_cast<Floats>(y & 0xFFFF0000) +
         bit_cast<Floats>(x << 16) * bit_cast<Floats>(y << 16);
#endif
}

FASTLM_INLINE Ints add_int16_pairs(Ints sum, Ints a, Ints b) {
#if FASTLM_X86_BYTES == 64 && defined(__AVX512VNNI__)
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#elif FASTLM_X86_BYTES == 64
  return sum + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif FASTLM_X86_BYTES == 32
  // Left to itself, GCC does a tile's multiplications first and runs out of registers.
  Ints product;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(a), "x"(b));
  return sum;
#elif FASTLM_X86_BYTES == 16
  return sum + Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  return sum + (a >> 16) * (b >> 16) + (Ints(Words(a) << 16) >> 16) * (Ints(Words(b) << 16) >> 16);
#endif
}

// Twice kLanes<float> bytes, as pairs of int16.
FASTLM_INLINE Ints read_int8_pairs(const int8_t* from) {
#if FASTLM_X86_BYTES == 64
  return Ints(_mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))));
#elif FASTLM_X86_BYTES == 32
  return Ints(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
#else
  typename VectorOf<int16_t, 2 * kLanes<float> >::Type wide{};
  for (int i = 0; i < 2 * kLanes<float>; ++i) wide[i] = from[i];
  return Ints(wide);
#endif
}

}  // namespace fastlm::FASTLM_ISA
