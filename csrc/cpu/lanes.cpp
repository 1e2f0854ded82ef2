// The loads and stores that are too rare to inline: the ends of arrays, float16, and mixed widths.
#include "lanes.h"

namespace fastlm::FASTLM_ISA {
namespace {

// float16 has 5 exponent bits against float32's 8, and 10 fraction bits against 23.
constexpr uint32_t kRebias = (127 - 15) << 23;
constexpr int kExtraBits = 13;

Floats from_float16(Halves halves) {
  const Words words = widen(halves), magnitude = words & 0x7FFF, shifted = magnitude << kExtraBits;
  const Floats denormal = __builtin_convertvector(bit_cast<Index<float>>(magnitude), Floats) * 0x1p-24f;
  const Words normal = magnitude >= 0x7C00 ? shifted | 0x7F800000 : shifted + kRebias;
  return bit_cast<Floats>((magnitude < 0x400 ? bit_cast<Words>(denormal) : normal) | (words & 0x8000) << 16);
}

Words to_float16(Floats x) {
  const Floats size = abs(x);
  const Words bits = bit_cast<Words>(size);
  const Words normal = (bits - kRebias + 0xFFF + ((bits >> kExtraBits) & 1)) >> kExtraBits;
  // Next to 0.5, float32's spacing is that of float16's denormals, so the addition does the rounding.
  const Words denormal = bit_cast<Words>(size + 0.5f) - bit_cast<Words>(splat(0.5f));
  const Words special = size == size ? Words{} + 0x7C00 : Words{} + 0x7E00;
  const Words magnitude = size < 0x1p-14f ? denormal : size < 65520.0f ? normal : special;
  return magnitude | ((bit_cast<Words>(x) >> 16) & 0x8000);
}

template <class V>
V read_some(const char* from, int count) {
  V values{};
  count * sizeof(Element<V>) == sizeof(V) ? std::memcpy(&values, from, sizeof(V))
                                          : std::memcpy(&values, from, count * sizeof(Element<V>));
  return values;
}

template <class V>
void write_some(char* to, int count, V values) {
  count * sizeof(Element<V>) == sizeof(V) ? std::memcpy(to, &values, sizeof(V))
                                          : std::memcpy(to, &values, count * sizeof(Element<V>));
}

template <class To, class From>
To convert(From from) {
  if constexpr (std::is_same_v<To, From>) return from;
  To to{};
  for (int i = 0; i < std::min(kLanes<Element<To>>, kLanes<Element<From>>); ++i) to[i] = from[i];
  return to;
}

}  // namespace

template <class R>
Vec<R> load_any(Span from, int64_t index, int count) {
  if (count == 0) return Vec<R>{};
  const char* data = (from + index).data;
  switch (from.dtype) {
    case DType::kFloat64:
      return __builtin_convertvector(read_some<Like<double, R>>(data, count), Vec<R>);
    case DType::kBFloat16:
      return convert<Vec<R>>(from_bfloat16(read_some<Halves>(data, count)));
    case DType::kFloat16:
      return convert<Vec<R>>(from_float16(read_some<Halves>(data, count)));
    default:
      return __builtin_convertvector(read_some<Like<float, R>>(data, count), Vec<R>);
  }
}

template <class R>
void store_any(Span to, int64_t index, int count, const Vec<R>& values) {
  char* data = (to + index).data;
  switch (to.dtype) {
    case DType::kFloat64:
      return write_some(data, count, __builtin_convertvector(values, Like<double, R>));
    case DType::kBFloat16:
      return write_some(data, count, __builtin_convertvector(to_bfloat16(convert<Floats>(values)), Halves));
    case DType::kFloat16:
      return write_some(data, count, __builtin_convertvector(to_float16(convert<Floats>(values)), Halves));
    default:
      return write_some(data, count, __builtin_convertvector(values, Like<float, R>));
  }
}

template Vec<float> load_any<float>(Span, int64_t, int);
template Vec<double> load_any<double>(Span, int64_t, int);
template void store_any<float>(Span, int64_t, int, const Vec<float>&);
template void store_any<double>(Span, int64_t, int, const Vec<double>&);

}  // namespace fastlm::FASTLM_ISA
