// The forward walk of a recurrent layer. The letters are those of fastlm/spec.py.
#include "cell_rows.h"
#include "sums.h"
#include "teams.h"

namespace fastlm::FASTLM_ISA {
namespace {

constexpr double kNormEps = 1e-5;

struct Layer {
  const Walk& walk;
  In gates, h, c, outputs;
  const Tape& tape;
  int64_t units;
  // Shared by a team, with a row for each direction and batch row. The last two stand in for the tape's
  // in inference; `previous` alternates between two copies, as one is read while the next is written.
  Matrix products, previous, hidden;
};

template <class R>
class Walker {
 public:
  Walker(const Layer& layer, const Member& member)
      : layer_(layer),
        tape_(layer.tape),
        me_(member),
        d_(member.direction),
        w_(layer.walk.weights[d_]),
        gate_width_(w_.hh.size[0]),
        units_(member.slice<R>(layer.units)),
        outputs_(member.slice<R>(w_.hh.size[1])),
        cell_(with_cell(layer.walk.kind, [](auto cell) { return &forward_row<R, decltype(cell)>; })) {
    for (int64_t first = 0; first < gate_width_; first += me_.count == 1 ? gate_width_ : layer.units) {
      const Range cols =
          me_.count == 1 ? Range{0, gate_width_} : Range{first + units_.begin, first + units_.end};
      blocks_.emplace_back(cols, Operand<R>(w_.hh.matrix().take_rows(cols).transposed(), me_.tokens,
                                            me_.rows.size(), scratch_));
    }
    if (w_.hr)
      projection_ =
          Operand<R>(w_.hr.matrix().take_rows(outputs_).transposed(), me_.tokens, me_.rows.size(), scratch_);
    bias_ = as_real<R>(w_.bias_hh.data, gate_width_, scratch_.take<R>(gate_width_));
    if (w_.gain) gain_ = as_real<R>(w_.gain.data, gate_width_, scratch_.take<R>(gate_width_));
    normalised_ = scratch_.take<R>(gate_width_);
    unprojected_ = scratch_.take<R>(layer.units);
  }

  void run() {
    me_.schedule.walk(false, [&](int64_t position) {
      const Step step = me_.schedule.at(position, me_.reverse);
      const Range rows = me_.active(step);
      if (rows.size() == 0) return;
      const Matrix previous =
          tape_.previous ? by_row(tape_.previous, step) : mine(layer_.previous, 2 * d_ + position % 2);
      ahead_ = me_.ahead(position, position + 1);
      enter(step, rows, previous);
      me_.meet();
      recur(previous.take_rows(rows), rows);
      if (gain_) me_.meet();
      const Matrix hidden = tape_.hidden ? by_row(tape_.hidden, step) : mine(layer_.hidden, d_);
      for (int64_t row = rows.begin; row < rows.end; ++row)
        activate(step.first_token + row, row, hidden.row(row));
      if (w_.hr) project(step, rows, hidden);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        copy<R>(Span(h(row)), layer_.outputs.at(step.first_token + row, d_), outputs_);
      }
    });
  }

 private:
  Matrix by_row(In tokens, const Step& step) const {
    return tokens.matrix(d_).take_rows({step.first_token, step.first_token + step.rows});
  }
  Matrix mine(const Matrix& shared, int64_t copy) const {
    return shared.take_rows({copy * layer_.h.size[1], (copy + 1) * layer_.h.size[1]});
  }
  R* h(int64_t row) const { return layer_.h.at(d_, row).template as<R>(); }
  R* c(int64_t row) const { return layer_.c.at(d_, row).template as<R>(); }
  R* product(int64_t row) const { return mine(layer_.products, d_).row(row).template as<R>(); }

  // Applies restarts, and hands this member's slice of h to the team.
  void enter(const Step& step, Range rows, const Matrix& previous) {
    const bool* restart = layer_.walk.restart.at(d_, step.first_token).template as<bool>();
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      prefetch<true>(layer_.outputs.at(step.first_token + row, d_), outputs_);
      prefetch<true>(tape_.previous.at(d_, step.first_token + ahead_ + row), outputs_);
      R* state = h(row);
      if (restart && restart[row]) {
        std::fill(state + outputs_.begin, state + outputs_.end, 0);
        if (layer_.c) std::fill(c(row) + units_.begin, c(row) + units_.end, 0);
      }
      const Span mask = layer_.walk.state_mask.at(d_, row), to = previous.row(row);
      each_vector<R>(outputs_, [=](Lanes<R> at) {
        store(to, at, mask ? load(state, at) * load(mask, at) : load(state, at));
      });
    }
  }

  void recur(const Matrix& previous, Range rows) {
    const Target<R> out{product(rows.begin), layer_.products.row_stride, gain_ ? nullptr : bias_};
    for (const auto& [cols, weights] : blocks_) weights.multiply(previous, out.at(0, cols.begin));
  }

  const R* normalise(int64_t token, const R* raw) {
    const Moments<R> moments(raw, gate_width_, kNormEps);
    const Span saved = tape_.normed.at(d_, token);
    if (saved && me_.index == 0) *tape_.rstd.at(d_, token).template as<R>() = moments.rstd;
    for (const auto& block : blocks_) {
      each_vector<R>(block.first, [=, gain = gain_, bias = bias_, out = normalised_](Lanes<R> at) {
        const Vec<R> normed = moments.normalise(load(raw, at));
        if (saved) store(saved, at, normed);
        store(out, at, normed * load(gain, at) + load(bias, at));
      });
    }
    return normalised_;
  }

  void activate(int64_t token, int64_t row, Span hidden) {
    const R* recurrent = gain_ ? normalise(token, product(row)) : product(row);
    cell_({layer_.units, ahead_, static_cast<R>(layer_.walk.cell_clip), static_cast<bool>(tape_.previous),
           layer_.gates.at(d_, token), recurrent, tape_.kept.at(d_, token).template as<R>(),
           w_.hr ? unprojected_ : h(row), c(row)},
          units_);
    if (w_.hr) copy<R>(Span(unprojected_), hidden, units_);
  }

  void project(const Step& step, Range rows, const Matrix& hidden) {
    me_.meet();
    projection_.multiply(hidden.take_rows(rows), {h(rows.begin) + outputs_.begin, layer_.h.stride[1]});
    const R clip = static_cast<R>(layer_.walk.proj_clip);
    for (int64_t row = rows.begin; clip < kInfinity<R> && row < rows.end; ++row) {
      each_vector<R>(outputs_, [clip, state = h(row),
                                saved = tape_.unclipped.at(d_, step.first_token + row)](Lanes<R> at) {
        if (saved) store(saved, at, load(state, at));
        store(state, at, clamp(load(state, at), clip));
      });
    }
  }

  const Layer& layer_;
  const Tape& tape_;
  const Member& me_;
  const int d_;
  const Weights& w_;
  const int64_t gate_width_;
  const Range units_, outputs_;  // this member's slices of H and of P
  void (*const cell_)(const ForwardRow<R>&, Range);
  int64_t ahead_ = 0;
  Scratch scratch_;
  std::vector<std::pair<Range, Operand<R>>> blocks_;  // its columns of the product: a block for each gate
  Operand<R> projection_;
  const R *bias_, *gain_ = nullptr;
  R *normalised_, *unprojected_;
};

}  // namespace

void recurrent_forward(int threads, const Walk& walk, In gates, In h, In c, Out outputs, const Tape& tape) {
  const int64_t rows = h.size[0] * h.size[1], width = h.size[2], units = c ? c.size[2] : width;
  Scratch scratch;
  const auto shared = [&](bool needed, int64_t count, int64_t cols, DType dtype) {
    const int64_t stride = round_up(cols, 32) + 32;  // whole cache lines, and never a power of two
    return Matrix{
        {needed ? scratch.take<char>(count * stride * size_of(dtype)) : nullptr, dtype}, count, cols, stride};
  };
  const Layer layer{walk,
                    gates,
                    h,
                    c,
                    outputs,
                    tape,
                    units,
                    shared(true, rows, gates.size[2], h.data.dtype),
                    shared(!tape.previous, 2 * rows, width, gates.data.dtype),
                    shared(!tape.previous && walk.weights[0].hr, rows, units, gates.data.dtype)};
  with_real(h.data.dtype, [&](auto real) {
    using R = decltype(real);
    each_member<R>(threads, walk, h.size[1], units,
                   [&](const Member& member) { Walker<R>(layer, member).run(); });
  });
}

}  // namespace fastlm::FASTLM_ISA
