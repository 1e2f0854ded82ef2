// A recurrent layer of one direction, with full rows and no options, in one call that includes its
// whole-sequence products. A single step takes less time than Python would need to arrange those.
#include <stdexcept>

#include "../kernels.h"
#include "cells.h"
#include "product.h"
#include "sums.h"

namespace fastlm::FASTLM_ISA {
namespace {

template <class R>
class Layer {
 public:
  Layer(const PlainLayer& in, Scratch& scratch) : in_(in), scratch_(scratch), dtype(in.x.data.dtype) {
    with_cell(in.kind, [&](auto cell) {
      gates = cell.kGates * units, kept = cell.kKept * units;
      has_c = cell.kHasC, additive = cell.kAdditive;
    });
    const auto is_weight = [&](In w, int64_t cols) {
      return w && w.axes == 2 && w.size[0] == gates && fits(w, gates * cols);
    };
    const bool fit = in.x && tokens > 0 && dtype <= DType::kFloat16 && fits(in.x, tokens * features) &&
                     is_weight(in.ih, features) && is_weight(in.hh, units) && in.bias_ih.axes < 2 &&
                     in.bias_hh.axes < 2 && fits(in.bias_ih, gates) && fits(in.bias_hh, gates) &&
                     fits(in.h, batch * units) && fits(in.c, batch * units);
    if (!fit) throw std::invalid_argument("the tensors of a recurrent layer do not fit together");
  }

  Walk walk() const {
    return {in_.kind, kInfinity<R>, kInfinity<R>, {{in_.hh, in_.bias_hh, {}, {}, false}}, steps};
  }

  // `data`, or new memory without it, as (1, rows, cols): a direction's part of a walk's buffer.
  Fresh buffer(Span data, int64_t rows, int64_t cols, DType type) const {
    if (!data && cols) data = {scratch_.take<char>(rows * cols * size_of(type)), type};
    return {{data, 3, {1, rows, cols}, {rows * cols, cols, 1}}};
  }
  Fresh by_token(Span data, int64_t cols) const { return buffer(data, tokens, cols, dtype); }
  Array outputs(Span data, int64_t stride) const { return {data, 3, {tokens, 1, units}, {stride, 0, 1}}; }
  Tape tape(const PlainTape& saved) const {
    return saved.gates ? Tape{by_token(saved.previous.data, units),
                              buffer(saved.kept.data, tokens, kept, kDTypeOf<R>)}
                       : Tape{};
  }

  // A wide copy of a state or its gradient; an absent one is zero.
  Array working_copy(In state) const {
    const Array wide = buffer({}, batch, units, kDTypeOf<R>);
    state ? copy<R>(state.data, wide.data, {0, batch * units})
          : void(std::fill_n(wide.data.as<R>(), batch * units, 0));
    return wide;
  }
  void copy_back(In wide, In state) const {
    if (state) copy<R>(wide.data, state.data, {0, batch * units});
  }

 private:
  bool fits(In x, int64_t elements) const {
    return (!x && x.axes == 0) || (x.data.dtype == dtype && x.elements() == elements && x.is_contiguous());
  }

  const PlainLayer& in_;
  Scratch& scratch_;

 public:
  const DType dtype;
  const int64_t steps = in_.x.axes == 3 ? in_.x.size[0] : 1, batch = in_.x.matrix().rows,
                tokens = steps * batch;
  const int64_t features = in_.x.matrix().cols, units = in_.hh.size[1];
  int64_t gates, kept;
  bool has_c, additive;
};

template <class R>
void sum_rows(int threads, const Matrix& m, Span totals) {
  if (m.rows == 1) return copy<R>(m.data, totals, {0, m.cols});
  sum_over_rows<R>(threads, {m.data, 2, {m.rows, m.cols}}, totals, m.cols, [&](int64_t row, R* sums, R*) {
    each_vector<R>(
        m.cols, [sums, from = m.row(row)](Lanes<R> at) { store(sums, at, load(sums, at) + load(from, at)); });
  });
}

}  // namespace

void plain_layer_forward(int threads, const PlainLayer& in, Out outputs, Out last_h, Out last_c,
                         const PlainTape& saved) {
  with_real(in.x.data.dtype, [&](auto real) {
    Scratch scratch;
    const Layer<decltype(real)> layer(in, scratch);
    const Array gates = layer.by_token(saved.gates.data, layer.gates);
    const Array h = layer.working_copy(in.h), c = layer.has_c ? layer.working_copy(in.c) : Array{};
    const Matrix x = layer.by_token(in.x.data, layer.features).matrix();
    multiply(threads, x, in.ih.matrix().transposed(), gates.matrix(), in.bias_ih.data, false);
    const Fresh by_token{layer.outputs(layer.by_token(outputs.data, layer.units).data, layer.units)};
    recurrent_forward(threads, layer.walk(), gates, h, c, by_token, layer.tape(saved));
    layer.copy_back(h, last_h), layer.copy_back(c, last_c);
  });
}

void plain_layer_backward(int threads, const PlainLayer& in, const PlainTape& saved, In grad_outputs,
                          In grad_last_h, In grad_last_c, const PlainLayer& grads) {
  with_real(in.x.data.dtype, [&](auto real) {
    using R = decltype(real);
    Scratch scratch;
    const Layer<R> layer(in, scratch);
    const Fresh input_part = layer.by_token({}, layer.gates);
    const Fresh recurrent_part = layer.additive ? input_part : layer.by_token({}, layer.gates);
    const Array h = layer.working_copy(grad_last_h),
                c = layer.has_c ? layer.working_copy(grad_last_c) : Array{};
    const Array upstream = grad_outputs ? layer.outputs(grad_outputs.data, layer.units)
                                        : layer.outputs(layer.working_copy({}).data, 0);
    const Tape tape = layer.tape(saved);
    recurrent_backward(threads, layer.walk(), layer.by_token(saved.gates.data, layer.gates), h, c, upstream,
                       tape, {input_part, recurrent_part, recurrent_part});
    layer.copy_back(h, grads.h), layer.copy_back(c, grads.c);

    const auto product = [&](const Matrix& left, const Matrix& right, In out) {
      if (!out) return;
      prefer_huge_pages(out.data.data, out.elements() * size_of(layer.dtype));
      multiply(threads, left, right, {out.data, left.rows, right.cols, right.cols}, {}, false);
    };
    product(input_part.matrix(), in.ih.matrix(), grads.x);
    product(input_part.matrix().transposed(), layer.by_token(in.x.data, layer.features).matrix(), grads.ih);
    product(recurrent_part.matrix().transposed(), tape.previous.matrix(), grads.hh);
    if (grads.bias_ih) sum_rows<R>(threads, input_part.matrix(), grads.bias_ih.data);
    if (grads.bias_hh && grads.bias_ih && layer.additive)
      return copy<R>(grads.bias_ih.data, grads.bias_hh.data, {0, layer.gates});
    if (grads.bias_hh) sum_rows<R>(threads, recurrent_part.matrix(), grads.bias_hh.data);
  });
}

}  // namespace fastlm::FASTLM_ISA
