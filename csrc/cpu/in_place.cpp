// Products of some rows with a matrix that is read where it lies: one step of a stream, or one token.
#include "swapped.h"

namespace fastlm::FASTLM_ISA {
namespace {

// Dot products of kRows rows with kCols contiguous columns that lie `apart`. `whole` reads a whole vector.
template <class R, int kRows, int kCols, class ReadWhole>
FASTLM_INLINE void dot_tile(const R* left, int64_t row_step, const Matrix& columns, int64_t first,
                            int64_t apart, Target<R> out, ReadWhole whole) {
  const Span top = columns.row(first);
  const int64_t step = apart * columns.row_stride, depth = columns.cols,
                rounded = depth / kLanes<R> * kLanes<R>;
  Vec<R> sums[kRows][kCols] = {};
  // The partial vector goes first, so that no call finds the sums in registers.
  if (const Lanes<R> last = lanes_at<R>(rounded, depth); last.count) {
    Vec<R> ends[kCols], inputs[kRows];
    for (int c = 0; c < kCols; ++c) ends[c] = load(top, last + c * step);
    for (int r = 0; r < kRows; ++r) inputs[r] = load(left + r * row_step, last);
    FASTLM_UNROLL
    for (int i = 0; i < kRows * kCols; ++i) sums[i / kCols][i % kCols] = inputs[i / kCols] * ends[i % kCols];
  }
  for (int64_t k = 0; k < rounded; k += kLanes<R>) {
    FASTLM_UNROLL
    for (int c = 0; c < kCols; ++c) {
      const Vec<R> column = whole(top, k + c * step);
      FASTLM_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][c] += read<R>(left + r * row_step + k) * column;
    }
  }
  FASTLM_UNROLL
  for (int i = 0; i < kRows * kCols; ++i) {
    const Target<R> to = out.at(i / kCols, first + i % kCols * apart);
    *to.data = sum_lanes(sums[i / kCols][i % kCols]) + (to.start ? *to.start : 0);
  }
}

template <class R, int kCols, class ReadWhole>
[[gnu::noinline]] void dot_columns(const Tiles<R> left, const Matrix columns, const Target<R> out,
                                   ReadWhole whole) {
  const int64_t apart = columns.rows / kCols, done = apart * kCols;
  for (int64_t first = 0; first < apart; ++first) {
    int64_t row = 0;
    for (; row + 2 <= left.rows; row += 2) {
      dot_tile<R, 2, kCols>(left.data + row * left.row_step, left.row_step, columns, first, apart,
                            out.at(row, 0), whole);
    }
    if (row < left.rows)
      dot_tile<R, 1, kCols>(left.data + row * left.row_step, 0, columns, first, apart, out.at(row, 0), whole);
  }
  if constexpr (kCols > 1) {
    if (done < columns.rows)
      dot_columns<R, 1>(left, columns.take_rows({done, columns.rows}), out.at(0, done), whole);
  }
}

template <class R>
void multiply_columns(const Tiles<R>& left, const Matrix& columns, Target<R> out) {
  with_reader<R>(columns.data.dtype,
                 [&](auto whole) { dot_columns<R, kStreams>(left, columns, out, whole); });
}

// Adds multiples of kDepth rows of `right`, which lie `apart`, to every row of the result.
template <class R, int kDepth>
void add_rows(const Tiles<R>& left, const Matrix right, int64_t k, int64_t apart, Target<R> out) {
  for (int64_t r = 0; r < left.rows; ++r) {
    Vec<R> factors[kDepth];
    for (int i = 0; i < kDepth; ++i)
      factors[i] = splat(left.data[r * left.row_step + (k + i * apart) * left.word_step]);
    const Target<R> row = out.at(r, 0);
    const Span first = right.row(k);
    with_dtype<R>(first.dtype, [&](auto typed) {
      each_vector<R>(right.cols, [=](Lanes<R> at) {
        Vec<R> sum = factors[0] * load(typed(first), at);
        FASTLM_UNROLL
        for (int i = 1; i < kDepth; ++i)
          sum += factors[i] * load(typed(first), at + i * apart * right.row_stride);
        store(row.data, at, row.start ? sum + load(row.start, at) : sum);
      });
    });
  }
}

template <class R>
void multiply_rows(const Tiles<R>& left, const Matrix& right, Target<R> out) {
  constexpr int kDepth = 8;
  const int64_t apart = right.rows / kDepth;
  for (int64_t k = 0; k < apart; ++k, out = out.then()) add_rows<R, kDepth>(left, right, k, apart, out);
  for (int64_t k = apart * kDepth; k < right.rows; ++k, out = out.then())
    add_rows<R, 1>(left, right, k, 0, out);
}

template <class R>
void multiply_columns_swapped(const Matrix& left, const Matrix& columns, Target<R> out) {
  const int64_t depth_limit = kBlockBytes / (round_up(left.rows, kLanes<R>) * sizeof(R));
  each_block({0, left.cols}, depth_limit, 2 * kLanes<R>, [&](Range depth) {
    Scratch scratch;
    const Panels<R> panels = pack_right<R>(left.take_cols(depth).transposed(), scratch);
    const auto tiles = [&](Range rows, Scratch& memory) {
      return as_tiles<R>(columns.take_rows(rows).take_cols(depth), panels.paired(), memory);
    };
    multiply_swapped(panels, columns.rows, out, tiles, [](Vec<R> sums, int64_t, Lanes<R>) { return sums; });
    out = out.then();
  });
}

constexpr int64_t kDotRows = 4;

}  // namespace

bool repays_packing(const Matrix& right, int64_t left_rows, int64_t rows_a_call) {
  // Reading columns in place ends in sums across lanes or a transposition, which only long ones make up for.
  if (right.col_stride == 1 || right.rows < 256) return left_rows > kDotRows;
  return left_rows > (rows_a_call == left_rows ? std::min<int64_t>(right.rows / 4, 128) : 12);
}

template <class R>
void multiply_in_place(const Matrix& left, const Matrix& right, Target<R> out) {
  if (right.col_stride != 1 && left.rows > kDotRows)
    return multiply_columns_swapped(left, right.transposed(), out);
  Scratch scratch;
  Tiles<R> rows{left.data.as<R>(), left.rows, 0, left.row_stride, 1};
  if (left.col_stride != 1) {
    R* data = scratch.take<R>(left.rows * left.cols);
    for (int64_t i = 0; i < left.rows * left.cols; ++i) {
      data[i] = load(left.row(i / left.cols), Lanes<R>{i % left.cols * left.col_stride, 1})[0];
    }
    rows = {data, left.rows, 0, left.cols, 1};
  } else if (left.data.dtype != kDTypeOf<R>) {
    rows = pack_left<R>(left, false, scratch);
  }
  right.col_stride == 1 ? multiply_rows(rows, right, out) : multiply_columns(rows, right.transposed(), out);
}

template void multiply_in_place(const Matrix&, const Matrix&, Target<float>);
template void multiply_in_place(const Matrix&, const Matrix&, Target<double>);

}  // namespace fastlm::FASTLM_ISA
