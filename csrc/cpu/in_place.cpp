// Products of some rows with a matrix that is read where it lies: one step of a stream, or one token.
#include "swapped.h"

namespace fastlm::FASTLM_ISA {
namespace {

// Dot products of kRows rows with kCols contiguous columns.
template <class R, int kRows, int kCols>
[[gnu::noinline]] void dot_tile(const R* left, int64_t row_step, const Matrix columns, Target<R> out) {
  Vec<R> sums[kRows][kCols] = {};
  const auto accumulate = [&](const Span first) {
    each_vector<R>(columns.cols, [&sums, left, row_step, first, stride = columns.row_stride](Lanes<R> at) {
      FASTLM_UNROLL
      for (int c = 0; c < kCols; ++c) {
        const Vec<R> column = load(first, at + c * stride);
        FASTLM_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r][c] += load(left + r * row_step, at) * column;
      }
    });
  };
  // Naming the usual dtype takes its test out of the loop.
  columns.data.dtype == kDTypeOf<R> ? accumulate(Span(columns.data.as<R>())) : accumulate(columns.data);
  FASTLM_UNROLL
  for (int r = 0; r < kRows; ++r) {
    FASTLM_UNROLL
    for (int c = 0; c < kCols; ++c) {
      out.data[r * out.stride + c] =
          sum_lanes(sums[r][c]) + (out.start ? out.start[r * out.start_stride + c] : 0);
    }
  }
}

template <class R, int kCols, int kRows = 3>
void dot_column_of_tiles(const Tiles<R>& left, int64_t row, const Matrix& columns, Target<R> out) {
  for (; row + kRows <= left.rows; row += kRows) {
    dot_tile<R, kRows, kCols>(left.data + row * left.row_step, left.row_step, columns, out.at(row, 0));
  }
  if constexpr (kRows > 1) dot_column_of_tiles<R, kCols, kRows - 1>(left, row, columns, out);
}

template <class R>
void multiply_columns(const Tiles<R>& left, const Matrix& columns, Target<R> out) {
  constexpr int kCols = 4;
  int64_t c = 0;
  for (; c + kCols <= columns.rows; c += kCols) {
    dot_column_of_tiles<R, kCols>(left, 0, columns.take_rows({c, c + kCols}), out.at(0, c));
  }
  for (; c < columns.rows; ++c)
    dot_column_of_tiles<R, 1>(left, 0, columns.take_rows({c, c + 1}), out.at(0, c));
}

// Adds multiples of kDepth contiguous rows of `right` to every row of the result.
template <class R, int kDepth>
void add_rows(const Tiles<R>& left, const Matrix right, int64_t k, Target<R> out) {
  for (int64_t r = 0; r < left.rows; ++r) {
    Vec<R> factors[kDepth];
    for (int i = 0; i < kDepth; ++i)
      factors[i] = splat(left.data[r * left.row_step + (k + i) * left.word_step]);
    const Target<R> row = out.at(r, 0);
    const Span first = right.row(k);
    each_vector<R>(right.cols, [=](Lanes<R> at) {
      Vec<R> sum = factors[0] * load(first, at);
      FASTLM_UNROLL
      for (int i = 1; i < kDepth; ++i) sum += factors[i] * load(first, at + i * right.row_stride);
      store(row.data, at, row.start ? sum + load(row.start, at) : sum);
    });
  }
}

template <class R>
void multiply_rows(const Tiles<R>& left, const Matrix& right, Target<R> out) {
  constexpr int kDepth = 8;
  int64_t k = 0;
  for (; k + kDepth <= right.rows; k += kDepth, out = out.then()) add_rows<R, kDepth>(left, right, k, out);
  for (; k < right.rows; ++k, out = out.then()) add_rows<R, 1>(left, right, k, out);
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
