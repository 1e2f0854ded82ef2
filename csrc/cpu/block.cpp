// A transformer block at inference: the kernels that fastlm/nn/transformer.py calls one by one, in one call.
// For a token or a short sentence, Python would take as long as they do.
#include <stdexcept>

#include "../kernels.h"
#include "../memory.h"
#include "lanes.h"

namespace fastlm::FASTLM_ISA {
namespace {

void require(bool condition) {
  if (!condition) throw std::invalid_argument("the tensors of a transformer block do not fit together");
}

void check_vector(In x, int64_t size) { require(x.axes == 0 ? !x : x.axes == 1 && x.size[0] == size); }

Fresh rows_like(In x, int64_t cols, Scratch& scratch) {
  const Span data(scratch.take<char>(x.size[0] * cols * size_of(x.data.dtype)), x.data.dtype);
  return {{data, 2, {x.size[0], cols}, {cols, 1}}};
}

void apply(int threads, const Dense& layer, In x, Out out) {
  const Matrix& weight = layer.weight;
  require(weight.cols == x.size[1] && weight.rows == out.size[1]);
  check_vector(layer.bias, weight.rows);
  if (weight.data.dtype == x.data.dtype) return linear(threads, x.matrix(), weight, layer.bias, out);
  require(weight.data.dtype == DType::kInt8 && weight.col_stride == 1);
  for (const Array* part : {&x, &layer.bias, &layer.row_scales, &layer.column_scales}) {
    require(*part && part->data.dtype == DType::kFloat32);
  }
  check_vector(layer.row_scales, weight.rows), check_vector(layer.column_scales, weight.cols);
  const Array levels{weight.data, 2, {weight.rows, weight.cols}, {weight.row_stride, 1}};
  int8_linear(threads, x, levels, layer.row_scales, layer.column_scales, layer.bias, out);
}

void apply(int threads, const Norm& norm, In x, In residual, Out normed, Out summed) {
  check_vector(norm.weight, x.size[1]), check_vector(norm.bias, x.size[1]);
  layer_norm_forward(threads, x, residual, norm.weight, norm.bias, normed, summed, norm.eps, {});
}

// Stores each row's new key or value as the last in the cache.
void append(In cached, In newest) {
  require(cached.axes == 4 && cached.size[0] == newest.size[0] && cached.size[1] == newest.size[1] &&
          cached.size[3] == newest.size[3] && cached.data.dtype == newest.data.dtype);
  for (int64_t row = 0; row < cached.size[0]; ++row) {
    for (int64_t head = 0; head < cached.size[1]; ++head) {
      std::memcpy(cached.at(row, head, cached.size[2] - 1).data, newest.at(row, head).data,
                  cached.size[3] * size_of(cached.data.dtype));
    }
  }
}

void attend(int threads, const Block& block, const Context& context, In x, Out out) {
  Scratch scratch;
  const int64_t tokens = x.size[0], width = x.size[1], dim = width / block.heads;
  const Fresh qkv = rows_like(x, 3 * width, scratch), mixed = rows_like(x, width, scratch);
  apply(threads, block.qkv, x, qkv);
  // Packed tokens are a batch of one; with a cache, each token is a row of the batch.
  const int64_t batch = context.keys ? tokens : 1, length = tokens / batch;
  const auto heads = [&](In rows, int part) {
    return Array{rows.data + part * width,
                 4,
                 {batch, block.heads, length, dim},
                 {rows.stride[0], dim, rows.stride[0], 1}};
  };
  const Array log_sums{{scratch.take<double>(tokens * block.heads),
                        x.data.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32},
                       3,
                       {batch, block.heads, length},
                       {block.heads * length, length, 1}};
  AttentionInputs inputs{heads(qkv, 0),    heads(qkv, 1),   heads(qkv, 2), {heads(mixed, 0)}, log_sums,
                         context.key_mask, context.offsets, block.causal,  block.scale};
  if (context.keys) {
    append(context.keys, std::exchange(inputs.k, context.keys));
    append(context.values, std::exchange(inputs.v, context.values));
  }
  attention_forward(threads, inputs);
  apply(threads, block.attention_out, mixed, out);
}

void feed_forward(int threads, const Block& block, In x, Out out) {
  Scratch scratch;
  const Fresh inner = rows_like(x, block.up.weight.rows, scratch);
  apply(threads, block.up, x, inner);
  gelu_forward(threads, inner, {}, inner, block.tanh);
  apply(threads, block.down, inner, out);
}

}  // namespace

// With `norm_first`, the result is out + out_residual, left for the next norm to add. Without, it is `out`.
void block_forward(int threads, const Block& block, const Context& context, In x, In residual, Out out,
                   Out out_residual) {
  require(x && x.axes == 2 && x.data.dtype <= DType::kFloat16 && x.size[1] % block.heads == 0);
  require(context.keys || *context.offsets.at(context.offsets.size[0] - 1).as<int64_t>() == x.size[0]);
  Scratch scratch;
  const Fresh normed = rows_like(x, x.size[1], scratch), summed = rows_like(x, x.size[1], scratch);
  if (block.norm_first) {
    apply(threads, block.attention_norm, x, residual, normed, summed);
    attend(threads, block, context, normed, out);
    apply(threads, block.feed_forward_norm, out, residual ? summed : x, normed, out_residual);
    feed_forward(threads, block, normed, out);
  } else {
    attend(threads, block, context, x, out);
    apply(threads, block.attention_norm, out, x, normed, summed);
    feed_forward(threads, block, normed, summed);
    apply(threads, block.feed_forward_norm, summed, normed, out, summed);
  }
}

}  // namespace fastlm::FASTLM_ISA
