// Attention a block of queries and a block of keys at a time, with an online softmax.
#include <vector>

#include "dropout.h"
#include "math.h"
#include "product.h"
#include "sums.h"

namespace fastlm::FASTLM_ISA {
namespace {

// A block's scores stay near the first-level cache. The stride keeps its columns in different cache sets.
constexpr int64_t kKeyBlock = 256, kScoreStride = kKeyBlock + 16;
constexpr int64_t kGrain = 1 << 17, kSoftmaxCost = 16;  // in multiplications

// A causal block computes half a square of hidden scores, so short sequences take thin blocks.
int64_t query_block(bool causal, int64_t keys) {
  return kTileRows * (!causal || keys > 512 ? 8 : keys > 128 ? 4 : 2);
}

int64_t count_heads(const AttentionInputs& in) {
  return (in.offsets ? in.offsets.size[0] - 1 : in.q.size[0]) * in.q.size[1];
}

int useful_threads(int threads, const AttentionInputs& in) {
  const int64_t sequences = in.offsets ? std::max<int64_t>(in.offsets.size[0] - 1, 1) : 1;
  const int64_t scores = in.q.size[0] * in.q.size[1] * (in.q.size[2] + 4) * ceil_div(in.k.size[2], sequences);
  return threads_for(threads, scores * (in.q.size[3] + kSoftmaxCost), kGrain);
}

// A head's rows are usually short pieces of long ones.
template <bool kToWrite = false>
void prefetch_rows(const Matrix& m, int64_t first, int64_t count) {
  for (int64_t row = first; row < std::min(first + count, m.rows); ++row)
    prefetch<kToWrite>(m.row(row), {0, m.cols});
}

// One head of one sequence. Its keys and values are only the real ones, so a masked one is never read.
template <class R>
class Head {
 public:
  Head(const AttentionInputs& in, int64_t index, Scratch& scratch) : in_(in), head_(index % in.q.size[1]) {
    const int64_t sequence = index / in.q.size[1];
    batch_ = in.offsets ? 0 : sequence;
    query_span_ = {0, in.q.size[2]}, key_span_ = {0, in.k.size[2]};
    if (in.offsets) {
      const int64_t* bounds = in.offsets.at(sequence).template as<int64_t>();
      query_span_ = key_span_ = {bounds[0], bounds[1]};
    }
    const bool* real = in.key_mask.at(batch_).template as<bool>();
    positions_ = scratch.take<uint32_t>(key_span_.size() + kLanes<R>);
    for (int64_t key = 0; key < key_span_.size(); ++key) {
      if (!real || real[key]) positions_[count_++] = static_cast<uint32_t>(key);
    }
    std::fill_n(positions_ + count_, kLanes<R>, 0);
    q = by_query(in.q), k = gather(by_key(in.k), scratch), v = gather(by_key(in.v), scratch);
    log_sums = in.log_sums.at(batch_, head_, query_span_.begin).template as<R>();
  }

  Matrix by_query(In x) const { return x.matrix(batch_, head_).take_rows(query_span_); }
  Matrix by_key(In x) const { return x.matrix(batch_, head_).take_rows(key_span_); }

  // How many of the real keys a query sees.
  int64_t visible(int64_t query) const {
    if (!in_.causal) return count_;
    const int64_t end = std::max<int64_t>(query + 1 + key_span_.size() - query_span_.size(), 0);
    return count_ == key_span_.size() ? end
                                      : std::lower_bound(positions_, positions_ + count_, end) - positions_;
  }

  RowDropout<R> dropout(int64_t query) const {
    return {in_.dropout,
            uint64_t((batch_ * in_.q.size[1] + head_) * in_.q.size[2] + query_span_.begin + query)};
  }
  // Where each real key stands in its sequence.
  const uint32_t* positions() const { return positions_; }

  // Stores the gradients of the real keys or values, and zeros for the masked ones.
  void scatter(const R* grads, int64_t stride, In to) const {
    const Matrix rows = by_key(to);
    for (int64_t key = 0, real = 0; key < rows.rows; ++key) {
      prefetch_rows<true>(rows, key + 8, 1);
      if (real < count_ && positions_[real] == key) {
        copy<R>(Span(grads + real++ * stride), rows.row(key), {0, rows.cols});
      } else {
        std::memset(rows.row(key).data, 0, rows.cols * size_of(rows.data.dtype));
      }
    }
  }

  Matrix q, k, v;
  R* log_sums;

 private:
  Matrix gather(const Matrix& all, Scratch& scratch) const {
    const int64_t first = positions_[0], bytes = all.cols * size_of(all.data.dtype);
    if (count_ == 0 || positions_[count_ - 1] - first == count_ - 1)
      return all.take_rows({first, first + count_});
    char* data = scratch.take<char>(count_ * bytes);
    for (int64_t i = 0; i < count_; ++i) std::memcpy(data + i * bytes, all.row(positions_[i]).data, bytes);
    return {{data, all.data.dtype}, count_, all.cols, all.cols, 1};
  }

  const AttentionInputs& in_;
  int64_t head_, batch_, count_ = 0;
  Range query_span_, key_span_;
  uint32_t* positions_;
};

// Rows of scores have room for whole vectors, so loops over them never need a partial load or store.
// body(whole, real): `real` says which lanes of the vector are among the first `seen`.
template <class R, class Body>
[[gnu::flatten]] void each_score_vector(int64_t seen, Body body) {
  each_vector<R>(seen, [=](Lanes<R> at) { body(Lanes<R>{at.index}, at); });
}

template <class R>
FASTLM_INLINE void clear_hidden(R* scores, int64_t seen, int64_t width) {
  for (int64_t i = round_up(seen, kLanes<R>); i < width; i += kLanes<R>) write<R>(scores + i, Vec<R>{});
}

template <class R>
void scale_row(const R* from, R factor, Span to, int64_t size) {
  each_vector<R>(size, [=](Lanes<R> at) { store(to, at, load(from, at) * factor); });
}

// Turns a row of scores into weights relative to the peak so far. Returns what earlier weights shrink by.
template <class R>
R softmax_step(R* scores, int64_t seen, R scale, R& peak, R& total, const RowDropout<R> drop,
               const uint32_t* positions) {
  Vec<R> highest = splat(peak), sum{};
  each_score_vector<R>(seen, [&highest, scores, scale](Lanes<R> whole, Lanes<R> real) {
    const Vec<R> scaled = real.only(load(scores, whole) * scale, -kInfinity<R>);
    store(scores, whole, scaled);
    highest = max(highest, scaled);
  });
  const R new_peak = max_lanes(highest);
  each_score_vector<R>(seen, [&sum, scores, new_peak, drop, positions](Lanes<R> whole, Lanes<R>) {
    const Vec<R> weights = exp_of_negative(load(scores, whole) - new_peak);
    sum += weights;
    store(scores, whole, drop ? drop.apply(weights, drop.keeps(read<R>(positions + whole.index))) : weights);
  });
  const R shrink = total == 0 || peak == new_peak ? 1 : std::exp(peak - new_peak);
  total = total * shrink + sum_lanes(sum);
  peak = new_peak;
  return shrink;
}

// Part `part` of `parts` takes every parts-th block of queries, which balances causal work.
template <class R>
void forward_head(const AttentionInputs& in, int64_t index, int64_t part, int64_t parts) {
  Scratch scratch;
  const Head<R> head(in, index, scratch);
  const Matrix out = head.by_query(in.out);
  const int64_t block = query_block(in.causal, head.k.rows), stride = round_up(out.cols, kLanes<R>);
  if (part * block >= out.rows) return;
  const Operand<R> keys(head.k.transposed(), out.rows, scratch), values(head.v, out.rows, scratch);
  R *scores = scratch.take<R>(block * kScoreStride), *sums = scratch.take<R>(block * stride);
  R *peaks = scratch.take<R>(block), *totals = scratch.take<R>(block);

  for (int64_t first = part * block; first < out.rows; first += parts * block) {
    const int64_t rows = std::min(block, out.rows - first), reach = head.visible(first + rows - 1);
    std::fill_n(peaks, rows, std::numeric_limits<R>::lowest());
    std::fill_n(totals, rows, 0);
    std::fill_n(sums, rows * stride, 0);
    for (int64_t key = 0; key < reach; key += kKeyBlock) {
      const int64_t width = std::min(kKeyBlock, reach - key);
      keys.multiply_block(head.q.take_rows({first, first + rows}), 0, {key, key + width},
                          {scores, kScoreStride});
      for (int64_t r = 0; r < rows; ++r) {
        if (key == 0)
          prefetch_rows<true>(out, first + r, 1), prefetch_rows(head.q, first + r + parts * block, 1);
        R* row = scores + r * kScoreStride;
        const int64_t seen = std::clamp<int64_t>(head.visible(first + r) - key, 0, width);
        const R shrink = softmax_step<R>(row, seen, in.scale, peaks[r], totals[r], head.dropout(first + r),
                                         head.positions() + key);
        if (shrink != 1) scale_row(sums + r * stride, shrink, Span(sums + r * stride), stride);
        clear_hidden(row, seen, width);
      }
      values.multiply_block(matrix_of(scores, rows, width, kScoreStride), key, {0, out.cols},
                            Target<R>::adding(sums, stride));
    }
    for (int64_t r = 0; r < rows; ++r) {
      scale_row<R>(sums + r * stride, totals[r] == 0 ? 0 : 1 / totals[r], out.row(first + r), out.cols);
      head.log_sums[first + r] = totals[r] == 0 ? 0 : peaks[r] + std::log(totals[r]);
    }
  }
}

// Turns a row of scores into its weights after dropout, and their gradients into the scores' gradients.
template <class R>
void softmax_gradient(R* scores, R* grads, int64_t seen, R scale, R log_sum, R mean_grad,
                      const RowDropout<R> drop, const uint32_t* positions) {
  each_score_vector<R>(seen, [=](Lanes<R> whole, Lanes<R> real) {
    const Vec<R> weights = exp_of_negative(min(load(scores, whole) * scale - log_sum, Vec<R>{}));
    Vec<R> kept = weights, grad = load(grads, whole);
    if (drop) {
      const Index<R> keeps = drop.keeps(read<R>(positions + whole.index));
      kept = drop.apply(weights, keeps), grad = drop.apply(grad, keeps);
    }
    store(scores, whole, real.only(kept));
    store(grads, whole, real.only(weights * (grad - mean_grad) * scale));
  });
}

// The room for the sums of `keys` keys' gradients, and then their values'.
template <class R>
int64_t key_sums_size(const AttentionInputs& in, int64_t keys) {
  return keys * (round_up(in.k.size[3], kLanes<R>) + round_up(in.v.size[3], kLanes<R>));
}

// Stores the gradients of every parts-th block of queries, and sets `k_sums` to their share of the
// keys' and values'.
template <class R>
void backward_part(const AttentionInputs& in, const Head<R>& head, int64_t part, int64_t parts, In grad,
                   In grad_q, R* k_sums) {
  Scratch scratch;
  const Matrix out = head.by_query(in.out), upstream = head.by_query(grad), to_q = head.by_query(grad_q);
  const int64_t count = head.k.rows, block = 2 * query_block(in.causal, count);
  const int64_t k_stride = round_up(head.k.cols, kLanes<R>), v_stride = round_up(head.v.cols, kLanes<R>);
  const Operand<R> keys_across(head.k.transposed(), out.rows, scratch), keys(head.k, out.rows, scratch);
  const Operand<R> values_across(head.v.transposed(), out.rows, scratch);
  R *scores = scratch.take<R>(block * kScoreStride), *grads = scratch.take<R>(block * kScoreStride);
  R *q_sums = scratch.take<R>(block * k_stride), *mean_grads = scratch.take<R>(block);
  R* v_sums = k_sums + count * k_stride;
  std::fill_n(k_sums, key_sums_size<R>(in, count), 0);

  for (int64_t first = part * block; first < out.rows; first += parts * block) {
    const int64_t rows = std::min(block, out.rows - first), reach = head.visible(first + rows - 1);
    const Matrix q = head.q.take_rows({first, first + rows}),
                 grad_out = upstream.take_rows({first, first + rows});
    Scratch block_scratch;
    const Operand<R> queries(q, reach, block_scratch), grad_outs(grad_out, reach, block_scratch);
    std::fill_n(q_sums, rows * k_stride, 0);
    for (int64_t r = 0; r < rows; ++r) {
      const Span a = out.row(first + r), b = grad_out.row(r);
      mean_grads[r] = sum_over<R>(out.cols, [=](Lanes<R> at) { return load(a, at) * load(b, at); });
    }
    for (int64_t key = 0; key < reach; key += kKeyBlock) {
      const int64_t width = std::min(kKeyBlock, reach - key);
      keys_across.multiply_block(q, 0, {key, key + width}, {scores, kScoreStride});
      values_across.multiply_block(grad_out, 0, {key, key + width}, {grads, kScoreStride});
      for (int64_t r = 0; r < rows; ++r) {
        if (key == 0) {
          prefetch_rows<true>(to_q, first + r, 1);
          for (const Matrix* next : {&head.q, &upstream, &out})
            prefetch_rows(*next, first + r + parts * block, 1);
        }
        R *score_row = scores + r * kScoreStride, *grad_row = grads + r * kScoreStride;
        const int64_t seen = std::clamp<int64_t>(head.visible(first + r) - key, 0, width);
        softmax_gradient<R>(score_row, grad_row, seen, in.scale, head.log_sums[first + r], mean_grads[r],
                            head.dropout(first + r), head.positions() + key);
        clear_hidden(score_row, seen, width);
        // A lone key's weight is 1 whatever its score; computing that gradient would leave only rounding.
        clear_hidden(grad_row, head.visible(first + r) == 1 ? 0 : seen, width);
      }
      const Matrix weights = matrix_of(scores, rows, width, kScoreStride),
                   slopes = matrix_of(grads, rows, width, kScoreStride);
      grad_outs.multiply_block(weights.transposed(), 0, {0, out.cols},
                               Target<R>::adding(v_sums + key * v_stride, v_stride));
      queries.multiply_block(slopes.transposed(), 0, {0, q.cols},
                             Target<R>::adding(k_sums + key * k_stride, k_stride));
      keys.multiply_block(slopes, key, {0, q.cols}, Target<R>::adding(q_sums, k_stride));
    }
    for (int64_t r = 0; r < rows; ++r) copy<R>(Span(q_sums + r * k_stride), to_q.row(first + r), {0, q.cols});
  }
}

// With fewer heads than threads, each head's queries are divided, and a second pass adds up the parts.
template <class R>
void backward_heads(int threads, const AttentionInputs& in, In grad, In grad_q, In grad_k, In grad_v) {
  const int64_t heads = count_heads(in), parts = std::max<int64_t>(threads / std::max<int64_t>(heads, 1), 1);
  const int64_t room = key_sums_size<R>(in, in.k.size[2]);
  Scratch shared;
  R* partial = parts > 1 ? shared.take<R>(heads * parts * room) : nullptr;
  if (parts > 1) {
    each_task(threads, heads * parts, [&](int64_t task) {
      Scratch scratch;
      backward_part(in, Head<R>(in, task / parts, scratch), task % parts, parts, grad, grad_q,
                    partial + task * room);
    });
  }
  each_task(threads, heads, [&](int64_t index) {
    Scratch scratch;
    const Head<R> head(in, index, scratch);
    const int64_t size = key_sums_size<R>(in, head.k.rows), k_stride = round_up(head.k.cols, kLanes<R>);
    R* sums = parts > 1 ? partial + index * parts * room : scratch.take<R>(size);
    if (parts == 1) backward_part(in, head, 0, 1, grad, grad_q, sums);
    for (int64_t part = 1; part < parts; ++part) {
      each_vector<R>(size, [sums, more = sums + part * room](Lanes<R> at) {
        store(sums, at, load(sums, at) + load(more, at));
      });
    }
    head.scatter(sums, k_stride, grad_k);
    head.scatter(sums + head.k.rows * k_stride, round_up(head.v.cols, kLanes<R>), grad_v);
  });
}

}  // namespace

void attention_forward(int threads, const AttentionInputs& in) {
  threads = useful_threads(threads, in);
  const int64_t heads = count_heads(in), parts = heads > 0 && heads < 2 * threads ? threads : 1;
  each_task(threads, heads * parts, [&](int64_t task) {
    with_real(in.q.data.dtype,
              [&](auto real) { forward_head<decltype(real)>(in, task / parts, task % parts, parts); });
  });
}

void attention_backward(int threads, const AttentionInputs& in, In grad, Out grad_q, Out grad_k, Out grad_v) {
  with_real(in.q.data.dtype, [&](auto real) {
    backward_heads<decltype(real)>(useful_threads(threads, in), in, grad, grad_q, grad_k, grad_v);
  });
}

}  // namespace fastlm::FASTLM_ISA
