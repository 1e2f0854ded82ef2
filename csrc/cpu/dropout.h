// The dropout mask of fastlm/reference/dropout.py.
#pragma once

#include "../kernels.h"
#include "simd.h"

namespace fastlm::FASTLM_ISA {

template <class R>
class RowDropout {
 public:
  using Columns = Like<uint32_t, R>;

  RowDropout(const DropoutTerms& terms, uint64_t row) : active_(terms.has_value()) {
    if (!active_) return;
    const auto [seed, threshold, factor] = *terms;
    key_ = mix(mix(static_cast<uint32_t>(seed ^ row)) ^ static_cast<uint32_t>((seed ^ row) >> 32));
    threshold_ = static_cast<int32_t>(threshold);
    factor_ = static_cast<R>(factor);
  }

  explicit operator bool() const { return active_; }

  FASTLM_INLINE Index<R> keeps(Columns columns) const {
    const Columns bits = mix(((columns >> 1) * 0x9E3779B9u) ^ key_);
    const auto draws = bit_cast<Like<int32_t, R>>((bits >> ((columns & 1) << 4)) & 0xFFFF);
    return __builtin_convertvector(draws >= threshold_, Index<R>);
  }
  FASTLM_INLINE Vec<R> apply(Vec<R> x, Index<R> kept) const { return kept ? x * factor_ : 0; }

  // For the consecutive columns from `first` on; without dropout, `x`.
  FASTLM_INLINE Vec<R> operator()(Vec<R> x, int64_t first) const {
    return active_ ? apply(x, keeps(iota<Columns>() + static_cast<uint32_t>(first))) : x;
  }

 private:
  template <class Word>
  FASTLM_INLINE static Word mix(Word x) {
    x = (x ^ (x >> 16)) * 0x7FEB352Du;
    x = (x ^ (x >> 15)) * 0x846CA68Bu;
    return x ^ (x >> 16);
  }

  bool active_;
  uint32_t key_ = 0;
  int32_t threshold_ = 0;
  R factor_ = 1;
};

}  // namespace fastlm::FASTLM_ISA
