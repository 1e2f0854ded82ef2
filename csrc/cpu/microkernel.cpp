// The microkernel, and the loop that covers a block of the result with its tiles.
#include "pairs.h"
#include "product.h"

namespace fastlm::FASTLM_ISA {
namespace {

template <Word kWord, class Sum, class V>
FASTLM_INLINE Sum multiply_add(Sum sum, V a, V b) {
  if constexpr (kWord == Word::kInt16Pair) {
    return add_int16_pairs(sum, Ints(a), Ints(b));
  } else if constexpr (kWord == Word::kBFloat16Pair) {
    return add_bfloat16_pairs(sum, a, b);
  } else {
    return sum + a * b;
  }
}

template <class R>
struct Tile {
  const R *left, *right;
  int64_t words, row_step, word_step, panel_step;
  int64_t ahead;  // from `left` to the next tile's
  Target<R> out;
};

template <class R, Word kWord, int kRows, int kVectors>
[[gnu::noinline]] void microkernel(const Tile<R>& tile) {
  const R *left = tile.left, *right = tile.right;
  const int64_t row_step = tile.row_step, word_step = tile.word_step, panel_step = tile.panel_step;
  const Target<R> out = tile.out;
  using Sum = std::conditional_t<kWord == Word::kInt16Pair, Ints, Vec<R>>;
  Sum sums[kRows][kVectors];
  FASTLM_UNROLL
  for (int r = 0; r < kRows; ++r) {
    FASTLM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = Sum{};
      if (v * FASTLM_VECTOR_BYTES % 64 == 0) __builtin_prefetch(out.data + r * out.stride + v * kLanes<R>, 1);
    }
  }
  const auto step = [&]() __attribute__((always_inline)) {
    Vec<R> columns[kVectors];
    FASTLM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      columns[v] = read<R>(right + v / kPanelVectors * panel_step + v % kPanelVectors * kLanes<R>);
    }
    FASTLM_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec<R> factor = splat(left[r * row_step]);
      FASTLM_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add<kWord>(sums[r][v], factor, columns[v]);
    }
    left += word_step, right += kPanel<R>;
  };
  constexpr int64_t kLineWords = 64 / sizeof(R);
  for (int64_t words = tile.words; words > 0; words -= kLineWords) {
    FASTLM_UNROLL
    for (int r = 0; r < kRows; ++r) __builtin_prefetch(left + tile.ahead + r * row_step, 0, 2);
#pragma GCC unroll 1
    for (int64_t k = std::min(words, kLineWords); k > 0; --k) step();
  }
  FASTLM_UNROLL
  for (int r = 0; r < kRows; ++r) {
    FASTLM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Vec<R> total = __builtin_convertvector(sums[r][v], Vec<R>);
      if (out.start) total += read<R>(out.start + r * out.start_stride + v * kLanes<R>);
      write<R>(out.data + r * out.stride + v * kLanes<R>, total);
    }
  }
}

// The last columns, fewer than a panel. If they end inside a vector they go through a buffer.
template <class R, Word kWord, int kRows, int kVectors = kPanelVectors>
void narrow_tile(Tile<R> tile, int64_t cols) {
  if constexpr (kVectors > 1) {
    if (cols <= (kVectors - 1) * kLanes<R>) return narrow_tile<R, kWord, kRows, kVectors - 1>(tile, cols);
  }
  constexpr int kWidth = kVectors * kLanes<R>;
  if (cols == kWidth) return microkernel<R, kWord, kRows, kVectors>(tile);
  alignas(64) R buffer[kRows * kWidth];
  const Target<R> out = std::exchange(tile.out, {buffer, kWidth});
  microkernel<R, kWord, kRows, kVectors>(tile);
  for (int r = 0; r < kRows; ++r) {
    const Target<R> row = out.at(r, 0);
    each_vector<R>(cols, [row, sums = buffer + r * kWidth](Lanes<R> at) {
      const Vec<R> sum = read<R>(sums + at.index);
      store(row.data, at, row.start ? sum + load(row.start, at) : sum);
    });
  }
}

// A tile of few rows spans several panels, to keep enough independent sums in flight.
template <class R, Word kWord, int kRows = kTileRows>
void row_of_tiles(Tile<R> tile, int64_t rows, int64_t cols) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return row_of_tiles<R, kWord, kRows - 1>(tile, rows, cols);
  }
  const auto sweep = [&](auto panels) {
    for (; cols >= panels * kPanel<R>; cols -= panels * kPanel<R>) {
      microkernel<R, kWord, kRows, panels * kPanelVectors>(tile);
      tile.right += panels * tile.panel_step;
      tile.out = tile.out.at(0, panels * kPanel<R>);
    }
  };
  if constexpr (kRows <= 2) sweep(std::integral_constant<int, 4 / kRows>{});
  sweep(std::integral_constant<int, 1>{});
  if (cols > 0) narrow_tile<R, kWord, kRows>(tile, cols);
}

}  // namespace

template <class R>
void multiply_packed(const Tiles<R>& left, const Panels<R>& right, Target<R> out) {
  const bool evenly_spaced = left.tile_step == kTileRows * left.row_step;
  const R* data = left.data;
  for (int64_t row = 0; row < left.rows;) {
    const int64_t remaining = left.rows - row;
    // 4 + 4 rows keep the multipliers busier than 6 + 2.
    const bool halve = evenly_spaced && remaining > kTileRows && remaining < 2 * kTileRows - 2;
    const int64_t rows = halve ? ceil_div(remaining, 2) : std::min<int64_t>(remaining, kTileRows);
    const Tile<R> tile{data,           right.data,       right.words,    left.row_step,
                       left.word_step, right.panel_step, left.tile_step, out.at(row, 0)};
    constexpr Word kInts = std::is_same_v<R, float> ? Word::kInt16Pair : Word::kReal;
    constexpr Word kHalves = kHasPairs && std::is_same_v<R, float> ? Word::kBFloat16Pair : Word::kReal;
    const auto sweep = !right.paired()       ? row_of_tiles<R, Word::kReal>
                       : right.word == kInts ? row_of_tiles<R, kInts>
                                             : row_of_tiles<R, kHalves>;
    sweep(tile, rows, right.cols);
    row += rows;
    data += halve ? rows * left.row_step : left.tile_step;
  }
}

template void multiply_packed(const Tiles<float>&, const Panels<float>&, Target<float>);
template void multiply_packed(const Tiles<double>&, const Panels<double>&, Target<double>);

}  // namespace fastlm::FASTLM_ISA
