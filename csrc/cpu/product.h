// Single-threaded matrix products, out = start + left @ right, for every kernel that needs one.
//
// The microkernel holds a tile of the result in registers and reads `right` from panels: kPanel columns
// wide, and contiguous down the shared axis. Where the processor has bf16 dot products, a bf16 operand is
// packed in pairs, two steps of the shared axis to a 32-bit word.
#pragma once

#include "../memory.h"
#include "lanes.h"

namespace fastlm::FASTLM_ISA {

// 6 x 4 vectors of sums fill AVX-512's 32 registers, and 6 x 2 the others' 16.
constexpr int kTileRows = 6;
constexpr int kPanelVectors = FASTLM_VECTOR_BYTES == 64 ? 4 : 2;
template <class R>
constexpr int kPanel = kPanelVectors * kLanes<R>;

// A block of `right` is read once for each tile of rows, so it should stay in the second-level cache.
constexpr int64_t kBlockDepth = 384;
constexpr int64_t kBlockBytes = 192 << 10;

#ifdef FASTLM_BF16_PAIRS
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif
constexpr bool is_paired(DType dtype) { return kHasPairs && dtype == DType::kBFloat16; }

// Where a product goes. Each row starts from the matching row of `start`, or without one from zero.
template <class R>
struct Target {
  R* data;
  int64_t stride;
  const R* start = nullptr;
  int64_t start_stride = 0;

  static Target adding(R* data, int64_t stride) { return {data, stride, data, stride}; }
  Target at(int64_t row, int64_t col) const {
    return {data + row * stride + col, stride, start ? start + row * start_stride + col : nullptr, start_stride};
  }
  Target then() const { return adding(data, stride); }
};

// The left operand as the microkernel reads it: word k of row r of tile t.
template <class R>
struct Tiles {
  const R* data;
  int64_t rows, tile_step, row_step, word_step;
};

template <class R>
struct Panels {
  const R* data;
  int64_t words, cols, panel_step;
  bool paired;
};

template <class R>
Matrix matrix_of(const R* data, int64_t rows, int64_t cols, int64_t stride) {
  return {Span(data), rows, cols, stride, 1};
}

template <class R>
Tiles<R> pack_left(const Matrix& left, bool paired, Scratch& scratch);
template <class R>
Panels<R> pack_right(const Matrix& right, Scratch& scratch);
template <class R>
void multiply_packed(const Tiles<R>& left, const Panels<R>& right, Target<R> out);

// For a few rows of `left`, which cannot repay packing.
template <class R>
void multiply_in_place(const Matrix& left, const Matrix& right, Target<R> out);
bool repays_packing(const Matrix& right, int64_t left_rows);

// A right operand that is used again and again: packed once if that pays, and otherwise read in place.
template <class R>
class Operand {
 public:
  Operand() = default;
  // `left_rows` is how many rows it will multiply in all.
  Operand(const Matrix& right, int64_t left_rows, Scratch& scratch);

  void multiply(const Matrix& left, Target<R> out) const { multiply(left, 0, {0, right_.cols}, out); }
  // With the block whose rows start at first_row, which is even, and whose columns start on a panel.
  // Rows of `out` must have room for whole vectors, whose spare lanes may be written.
  void multiply_block(const Matrix& left, int64_t first_row, Range cols, Target<R> out) const {
    multiply(left, first_row, {cols.begin, panels_.data ? round_up(cols.end, kLanes<R>) : cols.end}, out);
  }

 private:
  void multiply(const Matrix& left, int64_t first_row, Range cols, Target<R> out) const;

  Matrix right_;
  Panels<R> panels_{};
};

}  // namespace fastlm::FASTLM_ISA
