// Cache blocking around the microkernel: for an operand that is packed once, and for whole threaded products.
#include "product.h"

#include <stdexcept>

#include "../kernels.h"

namespace fastlm::FASTLM_ISA {
namespace {

template <class R>
int64_t block_cols(int64_t words) {
  return std::max<int64_t>(kBlockBytes / (words * sizeof(R)) / kPanel<R>, 1) * kPanel<R>;
}

// Both operands are packed a block at a time: `left` for the third-level cache, `right` for the second.
template <class R>
void multiply_blocks(const Matrix& left, const Matrix& right, Target<R> out) {
  const bool paired = is_paired(right.data.dtype);
  each_block({0, right.rows}, kBlockDepth << paired, kLanes<R>, [&](Range depth) {
    Scratch scratch;
    const Matrix slice = left.take_cols(depth);
    const int64_t width = block_cols<R>(ceil_div(depth.size(), 1 + paired));
    const bool copy_pays = left.col_stride != 1 || right.cols > 2 * width;
    const Tiles<R> tiles =
        copy_pays ? pack_left<R>(slice, paired, scratch) : as_tiles<R>(slice, paired, scratch);
    each_block({0, right.cols}, width, kPanel<R>, [&](Range cols) {
      Scratch block;
      multiply_packed(tiles, pack_right<R>(right.take_rows(depth).take_cols(cols), block),
                      out.at(0, cols.begin));
    });
    out = out.then();
  });
}

// One thread's rectangle. A result narrower than R is summed in a buffer and rounded once.
template <class R>
void multiply_rectangle(const Matrix& a, const Matrix& b, const Matrix& out, Span bias, bool accumulate) {
  Scratch scratch;
  const bool direct = out.data.dtype == kDTypeOf<R>;
  Target<R> target{out.data.as<R>(), out.row_stride};
  if (!direct) target = {scratch.take<R>(out.rows * (out.cols + kLanes<R>)), out.cols + kLanes<R>};
  const auto buffered = [&](int64_t r) { return Span(target.at(r, 0).data); };
  if (bias) target.start = as_real<R>(bias, out.cols, scratch.take<R>(out.cols));
  if (accumulate) target = target.then();
  for (int64_t r = 0; accumulate && !direct && r < out.rows; ++r)
    copy<R>(out.row(r), buffered(r), {0, out.cols});
  repays_packing(b, a.rows, a.rows) ? multiply_blocks(a, b, target) : multiply_in_place(a, b, target);
  for (int64_t r = 0; !direct && r < out.rows; ++r) copy<R>(buffered(r), out.row(r), {0, out.cols});
}

}  // namespace

// Each thread packs its own rows of a and columns of b, so the squarest rectangles copy the least.
int row_splits(int threads, int64_t rows, int64_t cols) {
  const auto copied = [&](int splits) { return ceil_div(rows, splits) + ceil_div(cols, threads / splits); };
  int best = 1;
  for (int splits = 2; splits <= threads; ++splits) {
    if (threads % splits == 0 && copied(splits) < copied(best)) best = splits;
  }
  return best;
}

template <class R>
Operand<R>::Operand(const Matrix& right, int64_t left_rows, int64_t rows_a_call, Scratch& scratch)
    : right_(right) {
  if (right.rows > 0 && repays_packing(right, left_rows, rows_a_call))
    panels_ = pack_right<R>(right, scratch);
}

template <class R>
void Operand<R>::multiply(const Matrix& left, int64_t first_row, Range cols, Target<R> out) const {
  if (cols.size() == 0) return;
  if (!panels_.data) {
    return multiply_in_place(left, right_.take_rows({first_row, first_row + left.cols}).take_cols(cols), out);
  }
  const int per_word = 1 + panels_.paired();
  each_block({0, left.cols}, 2 * kBlockDepth * per_word, kLanes<R>, [&](Range depth) {
    Scratch scratch;
    const Tiles<R> tiles = as_tiles<R>(left.take_cols(depth), panels_.paired(), scratch);
    Panels<R> block = panels_;
    block.words = ceil_div(depth.size(), per_word);
    const R* top = panels_.data + (first_row + depth.begin) / per_word * kPanel<R>;
    const int64_t width = left.rows > kTileRows ? block_cols<R>(block.words) : cols.size();
    each_block(cols, width, kPanel<R>, [&](Range part) {
      block.data = top + part.begin / kPanel<R> * block.panel_step;
      block.cols = part.size();
      multiply_packed(tiles, block, out.at(0, part.begin - cols.begin));
    });
    out = out.then();
  });
}

template class Operand<float>;
template class Operand<double>;

void multiply(int threads, const Matrix& a, const Matrix& b, const Matrix& out, Span bias, bool accumulate) {
  constexpr int64_t kRowLimit = 2048, kColLimit = 4096;
  with_real(a.data.dtype, [&](auto real) {
    using R = decltype(real);
    each_rectangle<R>(threads, out, a.cols, [&](Range my_rows, Range my_cols) {
      each_block(my_rows, kRowLimit, kTileRows, [&](Range rows) {
        each_block(my_cols, kColLimit, kPanel<R>, [&](Range cols) {
          multiply_rectangle<R>(a.take_rows(rows), b.take_cols(cols), out.take_rows(rows).take_cols(cols),
                                bias + cols.begin, accumulate);
        });
      });
    });
  });
}

void matmul(int threads, const Matrix& a, const Matrix& b, Out out, In bias, bool accumulate) {
  if (a.cols != b.rows || out.axes != 2 || out.size[0] != a.rows || out.size[1] != b.cols) {
    throw std::invalid_argument("the shapes of a product do not fit together");
  }
  multiply(threads, a, b, out.matrix(), bias.data, accumulate);
}

void linear(int threads, const Matrix& x, const Matrix& weight, In bias, Out out) {
  matmul(threads, x, weight.transposed(), out, bias, false);
}

}  // namespace fastlm::FASTLM_ISA
