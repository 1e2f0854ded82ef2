// Copies of a product's operands, in the order and type in which the microkernel reads them.
#include "product.h"

namespace fastlm::FASTLM_ISA {
namespace {

// Word `word` down the shared axis, for some columns of a matrix whose rows are contiguous.
template <class R>
FASTLM_INLINE Vec<R> words_across(const Matrix& m, bool paired, int64_t word, Lanes<R> cols) {
  if constexpr (kHasPairs && std::is_same_v<R, float>) {
    if (paired) {
      const Words low = to_bfloat16(load(m.row(2 * word), cols));
      const Words high = 2 * word + 1 < m.rows ? to_bfloat16(load(m.row(2 * word + 1), cols)) : Words{};
      return bit_cast<Floats>(low | high << 16);
    }
  }
  return load(m.row(word), cols);
}

// Writes strips `width` columns wide. A strip narrower than a vector spills into what is written next.
template <class R, int kWidth>
[[gnu::flatten]] void pack_strips(const Matrix m, bool paired, int64_t words, int64_t strip_step, R* to) {
  constexpr int64_t kBand = 8;  // rows read side by side, while the next band is asked for
  constexpr int kReach = round_up(kWidth, kLanes<R>);
  for (int64_t first = 0; first < words; first += kBand) {
    const int64_t last = std::min(words, first + kBand);
    R* strip = to;
    for (int64_t col = 0; col < m.cols; col += kWidth, strip += strip_step) {
      const auto copy_strip = [&](auto lanes) {
        for (int64_t k = first; k < last; ++k) {
          prefetch(m.row((k + kBand) << paired), {col, col + kWidth});
          FASTLM_UNROLL
          for (int c = 0; c < kWidth; c += kLanes<R>) {
            write<R>(strip + k * kWidth + c, words_across<R>(m, paired, k, lanes(col + c)));
          }
        }
      };
      if (col + kReach <= m.cols) {
        copy_strip([](int64_t c) { return Lanes<R>{c}; });
      } else {
        copy_strip([&](int64_t c) { return lanes_at<R>(c, m.cols); });
      }
    }
  }
}

// Some words down one column of a matrix whose columns are contiguous.
template <class R>
FASTLM_INLINE Vec<R> words_down(Span column, int64_t depth, bool paired, Lanes<R> words) {
  if (!kHasPairs || !paired) return load(column, words);
  Vec<R> pairs{};
  const char* from = (column + 2 * words.index).data;
  const int64_t bytes = 2 * (depth - 2 * words.index);
  bytes >= FASTLM_VECTOR_BYTES ? std::memcpy(&pairs, from, sizeof pairs) : std::memcpy(&pairs, from, bytes);
  return pairs;
}

template <class R>
void pack_transposing(const Matrix columns, bool paired, int64_t words, int64_t panel_step, R* to) {
  for (int64_t col = 0; col < columns.rows; col += kLanes<R>) {
    R* strip = to + col / kPanel<R> * panel_step + col % kPanel<R>;
    Span sources[kLanes<R>];
    for (int c = 0; c < kLanes<R>; ++c) sources[c] = columns.row(std::min(col + c, columns.rows - 1));
    const DType dtype = columns.data.dtype;
    each_vector<R>(words, [=, depth = columns.cols](Lanes<R> at) {
      Vec<R> block[kLanes<R>];
      FASTLM_UNROLL
      for (int c = 0; c < kLanes<R>; ++c)
        block[c] = words_down<R>({sources[c].data, dtype}, depth, paired, at);
      transpose<R>(block);
      FASTLM_UNROLL
      for (int k = 0; k < kLanes<R>; ++k) {
        if (k < at.count) write<R>(strip + (at.index + k) * kPanel<R>, block[k]);
      }
    });
  }
}

int64_t words_in(int64_t depth, bool paired) { return paired ? ceil_div(depth, 2) : depth; }

}  // namespace

template <class R>
Tiles<R> pack_left(const Matrix& left, bool paired, Scratch& scratch) {
  const int64_t words = words_in(left.cols, paired);
  if (left.col_stride != 1) {
    const int64_t tile_step = words * kTileRows + kLanes<R>;
    R* data = scratch.take<R>(ceil_div(left.rows, kTileRows) * tile_step);
    pack_strips<R, kTileRows>(left.transposed(), paired, words, tile_step, data);
    return {data, left.rows, tile_step, 1, kTileRows};
  }
  const int64_t row_step = round_up(words, kLanes<R>);
  R* data = scratch.take<R>(left.rows * row_step);
  for (int64_t r = 0; r < left.rows; ++r) {
    R* row = data + r * row_step;
    prefetch(left.row(r + 2), {0, std::min<int64_t>(left.cols, 512)});
    if (words > 0) row[words - 1] = 0;  // the second half of an odd pair
    copy<R>(left.row(r), Span(row, paired ? DType::kBFloat16 : kDTypeOf<R>), {0, left.cols});
  }
  return {data, left.rows, kTileRows * row_step, row_step, 1};
}

template <class R>
Panels<R> pack_right(const Matrix& right, Scratch& scratch) {
  const bool paired = is_paired(right.data.dtype);
  // The extra word keeps panels from sharing cache sets when their length is a power of two.
  const int64_t words = words_in(right.rows, paired), panel_step = (words | 1) * kPanel<R>;
  R* data = scratch.take<R>(ceil_div(right.cols, kPanel<R>) * panel_step);
  if (right.col_stride == 1) {
    pack_strips<R, kPanel<R>>(right, paired, words, panel_step, data);
  } else {
    pack_transposing<R>(right.transposed(), paired, words, panel_step, data);
  }
  return {data, words, right.cols, panel_step, paired ? Word::kBFloat16Pair : Word::kReal};
}

template <class R>
Tiles<R> as_tiles(const Matrix& left, bool paired, Scratch& scratch) {
  const bool whole_pairs =
      is_paired(left.data.dtype) && left.col_stride == 1 &&
      (left.cols | left.row_stride | reinterpret_cast<uintptr_t>(left.data.data) / 2) % 2 == 0;
  if (paired ? !whole_pairs : left.data.dtype != kDTypeOf<R>) return pack_left<R>(left, paired, scratch);
  const int64_t row_step = left.row_stride >> paired;
  return {left.data.as<R>(), left.rows, kTileRows * row_step, row_step, left.col_stride};
}

template Tiles<float> as_tiles(const Matrix&, bool, Scratch&);
template Tiles<double> as_tiles(const Matrix&, bool, Scratch&);
template Tiles<float> pack_left(const Matrix&, bool, Scratch&);
template Tiles<double> pack_left(const Matrix&, bool, Scratch&);
template Panels<float> pack_right(const Matrix&, Scratch&);
template Panels<double> pack_right(const Matrix&, Scratch&);

}  // namespace fastlm::FASTLM_ISA
