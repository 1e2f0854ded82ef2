// Backpropagation through time. The letters are those of fastlm/spec.py.
#include "cell_rows.h"
#include "sums.h"
#include "teams.h"

namespace fastlm::FASTLM_ISA {
namespace {

struct Layer {
  const Walk& walk;
  In gates, grad_h, grad_c, grad_outputs;
  const Tape& tape;
  const StepGradients& grads;
  int64_t units;
};

template <class R>
class Backpropagator {
 public:
  Backpropagator(const Layer& layer, const Member& member)
      : layer_(layer),
        tape_(layer.tape),
        grads_(layer.grads),
        me_(member),
        d_(member.direction),
        w_(layer.walk.weights[d_]),
        units_(member.slice<R>(layer.units)),
        outputs_(member.slice<R>(w_.hh.size[1])),
        cell_(with_cell(layer.walk.kind, [](auto cell) { return &backward_row<R, decltype(cell)>; })),
        recurrence_(w_.hh.matrix().take_cols(outputs_), me_.tokens, scratch_),
        spare_stride_(round_up(std::max(layer.units, w_.hh.size[1]), 32) + 16) {
    if (w_.hr) projection_ = Operand<R>(w_.hr.matrix().take_cols(units_), me_.tokens, scratch_);
    if (w_.gain) gain_ = as_real<R>(w_.gain.data, w_.hh.size[0], scratch_.take<R>(w_.hh.size[0]));
    spare_ = scratch_.take<R>(me_.rows.size() * spare_stride_);
  }

  void run() {
    me_.schedule.walk(true, [&](int64_t position) {
      const Step step = me_.schedule.at(position, me_.reverse);
      const Range rows = me_.active(step), tokens{step.first_token + rows.begin, step.first_token + rows.end};
      if (rows.size() == 0) return;
      const auto each_row = [&](void (Backpropagator::*visit)(int64_t, int64_t)) {
        for (int64_t row = rows.begin; row < rows.end; ++row) (this->*visit)(step.first_token + row, row);
      };
      ahead_ = me_.ahead(position, position - 1);
      each_row(&Backpropagator::collect);
      if (w_.hr) {
        me_.meet();
        projection_.multiply(grads_.projected.matrix(d_).take_rows(tokens),
                             {spare_ + units_.begin, spare_stride_});
      }
      each_row(&Backpropagator::through_cell);
      if (gain_) {
        me_.meet();
        each_row(&Backpropagator::through_norm);
      }
      me_.meet();
      recurrence_.multiply(grads_.product.matrix(d_).take_rows(tokens),
                           {spare_ + outputs_.begin, spare_stride_});
      each_row(&Backpropagator::leave);
    });
  }

 private:
  R* grad_h(int64_t row) const { return layer_.grad_h.at(d_, row).template as<R>(); }
  R* grad_c(int64_t row) const { return layer_.grad_c.at(d_, row).template as<R>(); }
  R* spare(int64_t row) const { return spare_ + (row - me_.rows.begin) * spare_stride_; }

  // Adds the output's gradient to the state's. With a projection, the sum moves on through its clip.
  void collect(int64_t token, int64_t row) {
    R* state = grad_h(row);
    const R clip = static_cast<R>(layer_.walk.proj_clip);
    const Span output = layer_.grad_outputs.at(token, d_), projected = grads_.projected.at(d_, token);
    prefetch(layer_.grad_outputs.at(token + ahead_, d_), outputs_);
    const Span unclipped = tape_.unclipped.at(d_, token);
    each_vector<R>(outputs_, [=](Lanes<R> at) {
      Vec<R> total = load(state, at) + load(output, at);
      if (unclipped) total = abs(load(unclipped, at)) > clip ? 0 : total;
      if (projected) store(projected, at, std::exchange(total, Vec<R>{}));
      store(state, at, total);
    });
  }

  void through_cell(int64_t token, int64_t row) {
    cell_({layer_.units, ahead_, static_cast<R>(layer_.walk.cell_clip), layer_.gates.at(d_, token),
           grads_.gates.at(d_, token), grads_.recurrent.at(d_, token),
           tape_.kept.at(d_, token).template as<R>(), w_.hr ? spare(row) : grad_h(row), grad_c(row)},
          units_);
  }

  void through_norm(int64_t token, int64_t) {
    const Span upstream = grads_.recurrent.at(d_, token), to = grads_.product.at(d_, token);
    const auto grad = [upstream, gain = gain_](Lanes<R> at) { return load(upstream, at) * load(gain, at); };
    const auto normed = [saved = tape_.normed.at(d_, token).template as<R>()](Lanes<R> at) {
      return load(saved, at);
    };
    const NormGradient<R> gradient(w_.hh.size[0], *tape_.rstd.at(d_, token).template as<R>(), grad, normed);
    for (int64_t first = 0; first < w_.hh.size[0]; first += layer_.units) {
      each_vector<R>({first + units_.begin, first + units_.end},
                     [=](Lanes<R> at) { store(to, at, gradient(grad(at), normed(at))); });
    }
  }

  // Adds what came back through the recurrent product, unless a restart cuts the path here.
  void leave(int64_t token, int64_t row) {
    R* state = grad_h(row);
    if (layer_.walk.restart && *layer_.walk.restart.at(d_, token).template as<bool>()) {
      std::fill(state + outputs_.begin, state + outputs_.end, 0);
      if (layer_.grad_c) std::fill(grad_c(row) + units_.begin, grad_c(row) + units_.end, 0);
      return;
    }
    each_vector<R>(
        outputs_, [state, grad = spare(row), mask = layer_.walk.state_mask.at(d_, row)](Lanes<R> at) {
          store(state, at, load(state, at) + (mask ? load(grad, at) * load(mask, at) : load(grad, at)));
        });
  }

  const Layer& layer_;
  const Tape& tape_;
  const StepGradients& grads_;
  const Member& me_;
  const int d_;
  const Weights& w_;
  const Range units_, outputs_;  // this member's slices of H and of P
  void (*const cell_)(const BackwardRow<R>&, Range);
  int64_t ahead_ = 0;
  Scratch scratch_;
  Operand<R> recurrence_, projection_;
  const R* gain_ = nullptr;
  const int64_t spare_stride_;
  R* spare_;  // the result of the last product, for each of the job's rows
};

}  // namespace

void recurrent_backward(int threads, const Walk& walk, In gates, In grad_h, In grad_c, In grad_outputs,
                        const Tape& tape, const StepGradients& grads) {
  const Layer layer{walk,         gates, grad_h, grad_c,
                    grad_outputs, tape,  grads,  (grad_c ? grad_c : grad_h).size[2]};
  with_real(grad_h.data.dtype, [&](auto real) {
    using R = decltype(real);
    each_member<R>(threads, walk, grad_h.size[1], layer.units,
                   [&](const Member& member) { Backpropagator<R>(layer, member).run(); });
  });
}

}  // namespace fastlm::FASTLM_ISA
