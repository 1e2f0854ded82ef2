// x @ weights.T computed as (weights @ x.T).T. The weights are then the microkernel's left operand, which it
// reads row by row where they lie, and only x is packed: the way to multiply some rows by a large matrix.
#pragma once

#include "../threads.h"
#include "product.h"

namespace fastlm::FASTLM_ISA {

// Rows of the weights whose results are transposed at once: whole tiles, and whole vectors.
constexpr int64_t kSwappedRows = 48;

// `tiles(rows, scratch)` gives some rows of the weights. `scaled(sums, row, cols)` finishes a result.
template <class R, class MakeTiles, class Scaled>
void multiply_swapped(Panels<R> x, int64_t weight_rows, Target<R> out, MakeTiles tiles, Scaled scaled) {
  const int64_t rows = std::exchange(x.cols, round_up(x.cols, kLanes<R>)), stride = x.cols;
  Scratch scratch;
  R* buffer = scratch.take<R>(kSwappedRows * stride);
  for (int64_t first = 0; first < weight_rows; first += kSwappedRows) {
    const Range cols{first, std::min(first + kSwappedRows, weight_rows)};
    Scratch for_tiles;
    multiply_packed(tiles(cols, for_tiles), x, {buffer, stride});
    for (int64_t row = 0; row < rows; row += kLanes<R>) {
      each_vector<R>(cols, [=](Lanes<R> at) {
        Vec<R> block[kLanes<R>];
        FASTLM_UNROLL
        for (int i = 0; i < kLanes<R>; ++i)
          block[i] = read<R>(buffer + (at.index - first + i) * stride + row);
        transpose<R>(block);
        FASTLM_UNROLL
        for (int i = 0; i < kLanes<R>; ++i) {
          if (row + i >= rows) break;
          const Target<R> to = out.at(row + i, 0);
          const Vec<R> result = scaled(block[i], row + i, at);
          store(to.data, at, to.start ? result + load(to.start, at) : result);
        }
      });
    }
  }
}

}  // namespace fastlm::FASTLM_ISA
