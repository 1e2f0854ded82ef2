// The CPU kernels' signatures. Everything in cpu/ is compiled once for each instruction set, and each set
// offers one table. Arguments mean what they do in the module of fastlm/native with the same name.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "array.h"

namespace fastlm {

using In = const Array&;
using Out = const Fresh&;

// A seed, the smallest 16-bit draw that keeps an element, and the factor on those kept.
using DropoutTerms = std::optional<std::tuple<uint64_t, uint32_t, double>>;

// Contiguous tensors of one dtype.
using Tensors = std::vector<Array>;

// The tuples of fastlm/spec.py.
struct Weights {
  Array hh, bias_hh, hr, gain;
  bool reverse;
};
struct Walk {
  std::string kind;
  double cell_clip, proj_clip;  // infinity for none
  std::vector<Weights> weights;
  int64_t steps;
  Array batch_sizes, restart, state_mask;
};
struct Tape {
  Fresh previous, kept, hidden, unclipped, normed, rstd;
};
struct StepGradients {
  Fresh gates, recurrent, product, projected;
};
struct AdamWSettings {
  double lr, beta1, beta2, eps, weight_decay;
};

// A layer's inputs, or their gradients.
struct PlainLayer {
  std::string kind;
  Array x, h, c, ih, hh, bias_ih, bias_hh;
};
struct PlainTape {
  Fresh gates, previous, kept;
};

struct AttentionInputs {
  Array q, k, v;
  Fresh out;
  Array log_sums, key_mask, offsets;
  bool causal;
  double scale;
  DropoutTerms dropout;
};

struct Dense {
  Matrix weight;
  Array bias, row_scales, column_scales;  // the scales of int8 weights
};
struct Norm {
  Array weight, bias;
  double eps;
};
struct Block {
  bool norm_first, causal, tanh;
  int64_t heads;
  double scale;
  Norm attention_norm, feed_forward_norm;
  Dense qkv, attention_out, up, down;
};
// What a block's tokens attend to: their packed sequences, or a cache whose last column is to be theirs.
struct Context {
  Array offsets, keys, values, key_mask;
};

// X(name, result, parameters after the number of threads)
#define FASTLM_KERNELS(X)                                                                                 \
  X(matmul, void, const Matrix& a, const Matrix& b, Out out, In bias, bool accumulate)                    \
  X(linear, void, const Matrix& x, const Matrix& weight, In bias, Out out)                                \
  X(int8_linear, void, In x, In weights, In row_scales, In column_scales, In bias, Out out)               \
  X(plain_layer_forward, void, const PlainLayer& in, Out outputs, Out last_h, Out last_c,                 \
    const PlainTape& saved)                                                                               \
  X(plain_layer_backward, void, const PlainLayer& in, const PlainTape& saved, In grad_outputs,            \
    In grad_last_h, In grad_last_c, const PlainLayer& grads)                                              \
  X(recurrent_forward, void, const Walk& walk, In gates, In h, In c, Out outputs, const Tape& tape)       \
  X(recurrent_backward, void, const Walk& walk, In gates, In grad_h, In grad_c, In grad_outputs,          \
    const Tape& tape, const StepGradients& grads)                                                         \
  X(attention_forward, void, const AttentionInputs& inputs)                                               \
  X(attention_backward, void, const AttentionInputs& inputs, In grad, Out grad_q, Out grad_k, Out grad_v) \
  X(block_forward, void, const Block& block, const Context& context, In x, In residual, Out out,          \
    Out out_residual)                                                                                     \
  X(layer_norm_forward, void, In x, In residual, In weight, In bias, Out normed, Out summed, double eps,  \
    const DropoutTerms& dropout)                                                                          \
  X(layer_norm_backward, void, In grad_normed, In grad_summed, In summed, In weight, Out grad_sum,        \
    Out grad_x, In grad_affine, double eps, const DropoutTerms& dropout)                                  \
  X(gelu_forward, void, In x, In bias, Out out, bool tanh)                                                \
  X(gelu_backward, void, In grad, In x, In bias, Out grad_x, In grad_bias, bool tanh)                     \
  X(dropout_forward, void, In x, Out out, const DropoutTerms& dropout)                                    \
  X(cross_entropy_rows, void, In logits, In labels, In losses, bool gradient)                             \
  X(gradient_norm, double, const Tensors& tensors, double norm_type)                                      \
  X(scale_gradients, void, const Tensors& tensors, double factor)                                         \
  X(adamw_step, void, const std::vector<Tensors>& slots, double grad_factor, const AdamWSettings& settings)

struct Kernels {
#define FASTLM_POINTER(name, result, ...) result (*name)(int threads, __VA_ARGS__);
  FASTLM_KERNELS(FASTLM_POINTER)
#undef FASTLM_POINTER
};

#ifdef FASTLM_ISA
namespace FASTLM_ISA {
#define FASTLM_DECLARE(name, result, ...) result name(int threads, __VA_ARGS__);
FASTLM_KERNELS(FASTLM_DECLARE)
#undef FASTLM_DECLARE
}  // namespace FASTLM_ISA
#endif

}  // namespace fastlm
