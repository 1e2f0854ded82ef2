// A linear layer with int8 weights. Each row of the input is rounded to 15 bits, not 8: without VNNI that
// multiplies just as fast, and a transformer's few huge activations do not drown the rest.
#include "../kernels.h"
#include "pairs.h"
#include "swapped.h"

namespace fastlm::FASTLM_ISA {
namespace {

// 16383 * 127 * 1024 still fits 32 bits.
constexpr float kLargestInput = 16383;
constexpr int64_t kDepthLimit = 1024;
constexpr int64_t kStep = 2 * kLanes<float>;  // elements in a vector of pairs
constexpr int64_t kDotRows = 4, kRowLimit = 128;

struct Rounded {
  int16_t* data;  // rows are padded with zeros to whole vectors
  int64_t rows, stride;
  float* scales;

  const float* pairs(int64_t row, int64_t k) const {
    return reinterpret_cast<float*>(data + row * stride + k);
  }
};

Rounded round_rows(const Matrix& x, const float* factors, Scratch& scratch) {
  const int64_t stride = round_up(x.cols, kStep);
  const Rounded out{scratch.take<int16_t>(x.rows * stride), x.rows, stride, scratch.take<float>(x.rows)};
  for (int64_t r = 0; r < x.rows; ++r) {
    const auto input = [factors, row = x.row(r)](Lanes<float> at) {
      return load(row, at) * load(factors, at);
    };
    Ints bits{};  // ordered like the magnitudes, with NaN on top
    each_vector<float>(x.cols, [&bits, input](Lanes<float> at) { bits = max(bits, Ints(abs(input(at)))); });
    const float peak = Floats(Ints{max_lanes(bits)})[0], gain = peak > 1e-30f ? kLargestInput / peak : 0;
    out.scales[r] = peak / kLargestInput;
    uint16_t* to = reinterpret_cast<uint16_t*>(out.data + r * stride);
    std::fill(to + stride - kStep, to + stride, 0);
    each_vector<float>(x.cols, [=](Lanes<float> at) {
      // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
      const Floats shifted = (gain > 0 ? input(at) * gain : Floats{}) + 0x1.8p23f;
      write<float>(to + at.index, __builtin_convertvector(Words(shifted), Halves));
    });
  }
  return out;
}

FASTLM_INLINE Ints read_last_pairs(const int8_t* from, int64_t count) {
  int8_t padded[kStep] = {};
  std::memcpy(padded, from, count);
  return read_int8_pairs(padded);
}

// Adds the dot products of a row of x with kCols rows of the weights, `step` rows apart, to `totals`.
template <int kCols>
FASTLM_INLINE void add_dots(const Rounded& x, int64_t row, const int8_t* weights, int64_t step, Range depth,
                            float* totals) {
  Ints sums[kCols] = {};
  const auto add = [&](int64_t k, auto read_weights) {
    const Ints inputs = Ints(read<float>(x.pairs(row, k)));
    FASTLM_UNROLL
    for (int c = 0; c < kCols; ++c)
      sums[c] = add_int16_pairs(sums[c], inputs, read_weights(weights + c * step + k));
  };
  int64_t k = depth.begin;
  for (; k + kStep <= depth.end; k += kStep) {
    add(k, [](const int8_t* from) { return read_int8_pairs(from); });
  }
  if (k < depth.end) add(k, [&](const int8_t* from) { return read_last_pairs(from, depth.end - k); });
  FASTLM_UNROLL
  for (int c = 0; c < kCols; ++c) totals[c] += static_cast<float>(sum_lanes(sums[c]));
}

// The weights are read as kCols distant streams.
template <int kCols>
[[gnu::flatten]] void multiply_dots(const Rounded& x, const Matrix& weights, const float* scales,
                                    Target<float> out) {
  const int64_t apart = weights.rows / kCols, done = apart * kCols;
  for (int64_t first = 0; first < apart; ++first) {
    for (int64_t row = 0; row < x.rows; ++row) {
      float totals[kCols] = {};
      for (int64_t k = 0; k < weights.cols; k += kDepthLimit) {
        const Range depth{k, std::min(k + kDepthLimit, weights.cols)};
        add_dots<kCols>(x, row, weights.row(first).as<int8_t>(), apart * weights.row_stride, depth, totals);
      }
      for (int64_t c = 0, col = first; c < kCols; ++c, col += apart) {
        *out.at(row, col).data = totals[c] * x.scales[row] * scales[col] + (out.start ? out.start[col] : 0);
      }
    }
  }
  if constexpr (kCols > 1)
    multiply_dots<1>(x, weights.take_rows({done, weights.rows}), scales + done, out.at(0, done));
}

Tiles<float> widen_rows(const Matrix& weights, Scratch& scratch) {
  const int64_t words = round_up(weights.cols, kStep) / 2, row_step = words + 16;
  float* data = scratch.take<float>(weights.rows * row_step);
  for (int64_t r = 0; r < weights.rows; ++r) {
    const int8_t* from = weights.row(r).as<int8_t>();
    float* to = data + r * row_step;
    int64_t k = 0;
    for (; k + kStep <= weights.cols; k += kStep) {
      __builtin_prefetch(from + k + kTileRows * weights.row_stride);
      write<float>(to + k / 2, Floats(read_int8_pairs(from + k)));
    }
    if (k < weights.cols) write<float>(to + k / 2, Floats(read_last_pairs(from + k, weights.cols - k)));
  }
  return {data, weights.rows, kTileRows * row_step, row_step, 1};
}

void multiply_tiles(const Rounded& x, const Matrix& weights, const float* scales, Target<float> out) {
  each_block({0, weights.cols}, kDepthLimit - kStep, kStep, [&](Range depth) {
    Scratch scratch;
    const Matrix words = matrix_of(x.pairs(0, depth.begin), x.rows, ceil_div(depth.size(), 2), x.stride / 2);
    Panels<float> panels = pack_right<float>(words.transposed(), scratch);
    panels.word = Word::kInt16Pair;
    multiply_swapped(
        panels, weights.rows, out,
        [&](Range rows, Scratch& memory) {
          return widen_rows(weights.take_rows(rows).take_cols(depth), memory);
        },
        [scales, inputs = x.scales](Floats sums, int64_t row, Lanes<float> at) {
          return sums * inputs[row] * load(scales, at);
        });
    out = out.then();
  });
}

}  // namespace

void int8_linear(int threads, In x, In weights, In row_scales, In column_scales, In bias, Out out) {
  const Matrix result = out.matrix();
  each_rectangle<float>(threads, result, x.size[1], [&](Range my_rows, Range cols) {
    each_block(my_rows, kRowLimit, kPanel<float>, [&](Range rows) {
      Scratch scratch;
      const Rounded inputs = round_rows(x.matrix().take_rows(rows), column_scales.data.as<float>(), scratch);
      const Target<float> all{result.data.as<float>(), result.row_stride, bias.data.as<float>()};
      const auto multiply = rows.size() <= kDotRows ? multiply_dots<kStreams> : multiply_tiles;
      multiply(inputs, weights.matrix().take_rows(cols), row_scales.data.as<float>() + cols.begin,
               all.at(rows.begin, cols.begin));
    });
  });
}

}  // namespace fastlm::FASTLM_ISA
