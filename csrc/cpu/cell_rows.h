// A cell applied to some units of one row: the only part of the recurrent driver compiled for each cell.
#pragma once

#include "cells.h"
#include "lanes.h"

namespace fastlm::FASTLM_ISA {

// Gates and kept values lie in blocks of `units`.
template <class R>
struct ForwardRow {
  int64_t units;
  R clip;
  bool record;
  Span gates;
  const R* recurrent;
  R *kept, *h, *c;
};

template <class R>
struct BackwardRow {
  int64_t units;
  R clip;
  Span gates, grad_gates, grad_recurrent;
  const R* kept;
  R *grad_h, *grad_c;
};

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
    Cell::forward(unit, row.clip);
    store(row.h, at, unit.h);
    if (Cell::kHasC) store(row.c, at, unit.c);
    if (!row.record) return;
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
