// A cell applied to some units of one row: the only part of the recurrent driver compiled for each cell.
#pragma once

#include "cells.h"
#include "lanes.h"

namespace fastlm::FASTLM_ISA {

// Gates and kept values lie in blocks of `units`. The row's next step is `ahead` tokens away; its lines are
// asked for now, as they may have to come from another core.
template <class R>
struct ForwardRow {
  int64_t units, ahead;
  R clip;
  bool record;
  Span gates;
  const R* recurrent;
  R *kept, *h, *c;
};

template <class R>
struct BackwardRow {
  int64_t units, ahead;
  R clip;
  Span gates, grad_gates, grad_recurrent;
  const R* kept;
  R *grad_h, *grad_c;
};

template <int kBlocks, bool kToWrite, class Row>
FASTLM_INLINE void prefetch_next(const Row& row, Span blocks, int64_t unit) {
  FASTLM_UNROLL
  for (int i = 0; i < kBlocks; ++i)
    __builtin_prefetch(blocks.data + (unit + (row.ahead * kBlocks + i) * row.units) * size_of(blocks.dtype),
                       kToWrite);
}

template <class R, class Cell>
void forward_row(const ForwardRow<R>& arguments, Range slice) {
  each_vector<R>(slice, [row = arguments](Lanes<R> at) {
    Unit<Vec<R>, Cell::kGates, Cell::kKept> unit;
    FASTLM_UNROLL
    for (int g = 0; g < Cell::kGates; ++g) {
      unit.gates[g] = load(row.gates, at + g * row.units);
      unit.recurrent[g] = load(row.recurrent, at + g * row.units);
    }
    if (Cell::kCarriesH) unit.h = load(row.h, at);
    if (Cell::kHasC) unit.c = load(row.c, at);
    prefetch_next<Cell::kGates, true>(row, row.gates, at.index);
    Cell::forward(unit, row.clip);
    store(row.h, at, unit.h);
    if (Cell::kHasC) store(row.c, at, unit.c);
    if (!row.record) return;
    prefetch_next<Cell::kKept, true>(row, Span(row.kept), at.index);
    FASTLM_UNROLL
    for (int g = 0; g < Cell::kGates; ++g) store(row.gates, at + g * row.units, unit.gates[g]);
    FASTLM_UNROLL
    for (int k = 0; k < Cell::kKept; ++k) store(row.kept, at + k * row.units, unit.kept[k]);
  });
}

template <class R, class Cell>
void backward_row(const BackwardRow<R>& arguments, Range slice) {
  each_vector<R>(slice, [row = arguments](Lanes<R> at) {
    Unit<Vec<R>, Cell::kGates, Cell::kKept> unit;
    FASTLM_UNROLL
    for (int g = 0; g < Cell::kGates; ++g) unit.gates[g] = load(row.gates, at + g * row.units);
    FASTLM_UNROLL
    for (int k = 0; k < Cell::kKept; ++k) unit.kept[k] = load(row.kept, at + k * row.units);
    unit.h = load(row.grad_h, at);
    if (Cell::kHasC) unit.c = load(row.grad_c, at);
    prefetch_next<Cell::kGates, false>(row, row.gates, at.index);
    prefetch_next<Cell::kKept, false>(row, Span(row.kept), at.index);
    prefetch_next<Cell::kGates, true>(row, row.grad_gates, at.index);
    if (!Cell::kAdditive) prefetch_next<Cell::kGates, true>(row, row.grad_recurrent, at.index);
    Cell::backward(unit, row.clip);
    store(row.grad_h, at, Cell::kCarriesH ? unit.h : Vec<R>{});
    if (Cell::kHasC) store(row.grad_c, at, unit.c);
    FASTLM_UNROLL
    for (int g = 0; g < Cell::kGates; ++g) {
      store(row.grad_gates, at + g * row.units, unit.gates[g]);
      if (!Cell::kAdditive) store(row.grad_recurrent, at + g * row.units, unit.recurrent[g]);
    }
  });
}

}  // namespace fastlm::FASTLM_ISA
