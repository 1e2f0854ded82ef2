// Matrix products, out = start + left @ right, for every kernel that needs one. Only `multiply` uses threads.
//
// The microkernel holds a tile of the result in registers and reads `right` from panels: kPanel columns
// wide, and contiguous down the shared axis. Where the processor has bf16 dot products, a bf16 operand is
// packed in pairs, two steps of the shared axis to a 32-bit word.
#pragma once

#include "../memory.h"
#include "../threads.h"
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

// What each element of a packed operand holds.
enum class Word { kReal, kBFloat16Pair, kInt16Pair };

// Where a product goes. Each row starts from the matching row of `start`, or without one from zero.
template <class R>
struct Target {
  R* data;
  int64_t stride;
  const R* start = nullptr;
  int64_t start_stride = 0;

  static Target adding(R* data, int64_t stride) { return {data, stride, data, stride}; }
  Target at(int64_t row, int64_t col) const {
    return {data + row * stride + col, stride, start ? start + row * start_stride + col : nullptr,
            start_stride};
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
  Word word;

  bool paired() const { return word != Word::kReal; }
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

template <class R>
Tiles<R> as_tiles(const Matrix& left, bool paired, Scratch& scratch);

// For a few rows of `left`, which cannot repay packing.
template <class R>
void multiply_in_place(const Matrix& left, const Matrix& right, Target<R> out);
bool repays_packing(const Matrix& right, int64_t left_rows, int64_t rows_a_call);

// A right operand that is used again and again: packed once if that pays, and otherwise read in place.
template <class R>
class Operand {
 public:
  Operand() = default;
  // `left_rows` is how many rows it will multiply in all.
  Operand(const Matrix& right, int64_t left_rows, int64_t rows_a_call, Scratch& scratch);
  Operand(const Matrix& right, int64_t left_rows, Scratch& scratch) : Operand(right, left_rows, 1, scratch) {}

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

// Sets `out` to a @ b + bias, or adds a @ b to it.
void multiply(int threads, const Matrix& a, const Matrix& b, const Matrix& out, Span bias, bool accumulate);

// Into how many bands of rows the threads divide a result.
int row_splits(int threads, int64_t rows, int64_t cols);

// Calls body(rows, cols) for each thread's part of a product's result.
template <class R, class Body>
void each_rectangle(int threads, const Matrix& out, int64_t depth, Body&& body) {
  constexpr int64_t kGrain = 1 << 17;
  // Reading the right operand costs about as much as multiplying it by four rows.
  parallel(threads_for(threads, (out.rows + 4) * depth * out.cols, kGrain), [&](int index, int count) {
    [[maybe_unused]] FlushDenormals flush;
    const int splits = row_splits(count, out.rows, out.cols);
    const Range rows = share(out.rows, index % splits, splits, kTileRows);
    const Range cols = share(out.cols, index / splits, count / splits, kPanel<R>);
    if (rows.size() && cols.size()) body(rows, cols);
  });
}

}  // namespace fastlm::FASTLM_ISA
