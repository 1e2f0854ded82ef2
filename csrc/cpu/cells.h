// Recurrent cells, on one vector of units. The driver does everything else, and loads and stores only the
// parts of a unit that a cell's constants name. To add a cell, write its struct and list it in with_cell.
#pragma once

#include <stdexcept>
#include <string>

#include "math.h"

namespace fastlm::FASTLM_ISA {

template <class V, int kGates, int kKept>
struct Unit {
  // Forward, the input part in and what backward needs out. Backward, that in and the gradient out.
  V gates[kGates];
  // Forward, the recurrent part. Backward, its gradient, unless the cell is additive.
  V recurrent[kGates];
  V kept[kKept + 1];
  // The state or its gradient, before and after. Backward leaves in h only what bypasses the product.
  V h, c;
};

struct Lstm {
  static constexpr int kGates = 4, kKept = 1;
  static constexpr bool kAdditive = true, kHasC = true, kCarriesH = false;

  template <class V>
  FASTLM_INLINE static void forward(Unit<V, kGates, kKept>& unit, Element<V> clip) {
    auto& [i, f, g, o] = unit.gates;
    i = sigmoid(i + unit.recurrent[0]);
    f = sigmoid(f + unit.recurrent[1]);
    g = tanh(g + unit.recurrent[2]);
    o = sigmoid(o + unit.recurrent[3]);
    unit.kept[0] = unit.c;
    unit.c = clamp(f * unit.c + i * g, clip);
    unit.h = o * tanh(unit.c);
  }

  template <class V>
  FASTLM_INLINE static void backward(Unit<V, kGates, kKept>& unit, Element<V> clip) {
    const V i = unit.gates[0], f = unit.gates[1], g = unit.gates[2], o = unit.gates[3], before = unit.kept[0];
    const V unclipped = f * before + i * g, squashed = tanh(clamp(unclipped, clip));
    const V grad_c = abs(unclipped) > clip ? 0 : unit.c + unit.h * o * (1 - squashed * squashed);
    unit.gates[0] = grad_c * g * i * (1 - i);
    unit.gates[1] = grad_c * before * f * (1 - f);
    unit.gates[2] = grad_c * i * (1 - g * g);
    unit.gates[3] = unit.h * squashed * o * (1 - o);
    unit.c = grad_c * f;
  }
};

struct Gru {
  static constexpr int kGates = 3, kKept = 2;
  static constexpr bool kAdditive = false, kHasC = false, kCarriesH = true;

  template <class V>
  FASTLM_INLINE static void forward(Unit<V, kGates, kKept>& unit, Element<V>) {
    auto& [r, z, n] = unit.gates;
    r = sigmoid(r + unit.recurrent[0]);
    z = sigmoid(z + unit.recurrent[1]);
    n = tanh(n + r * unit.recurrent[2]);
    unit.kept[0] = unit.h, unit.kept[1] = unit.recurrent[2];
    unit.h = n + z * (unit.h - n);
  }

  template <class V>
  FASTLM_INLINE static void backward(Unit<V, kGates, kKept>& unit, Element<V>) {
    const V r = unit.gates[0], z = unit.gates[1], n = unit.gates[2];
    const V grad_n = unit.h * (1 - z) * (1 - n * n);
    unit.recurrent[0] = unit.gates[0] = grad_n * unit.kept[1] * r * (1 - r);
    unit.recurrent[1] = unit.gates[1] = unit.h * (unit.kept[0] - n) * z * (1 - z);
    unit.gates[2] = grad_n;
    unit.recurrent[2] = grad_n * r;
    unit.h *= z;
  }
};

enum class Activation { kTanh, kRelu, kSigmoid };

template <Activation kActivation>
struct Plain {
  static constexpr int kGates = 1, kKept = 0;
  static constexpr bool kAdditive = true, kHasC = false, kCarriesH = false;

  template <class V>
  FASTLM_INLINE static void forward(Unit<V, kGates, kKept>& unit, Element<V>) {
    const V x = unit.gates[0] + unit.recurrent[0];
    unit.h = unit.gates[0] = kActivation == Activation::kTanh   ? tanh(x)
                             : kActivation == Activation::kRelu ? max(x, V{})
                                                                : sigmoid(x);
  }

  template <class V>
  FASTLM_INLINE static void backward(Unit<V, kGates, kKept>& unit, Element<V>) {
    const V y = unit.gates[0];
    if constexpr (kActivation == Activation::kRelu) {
      unit.gates[0] = y <= 0 ? 0 : unit.h;
    } else {
      unit.gates[0] = unit.h * (kActivation == Activation::kTanh ? 1 - y * y : y * (1 - y));
    }
  }
};

template <class Body>
auto with_cell(const std::string& kind, Body&& body) {
  if (kind == "lstm") return body(Lstm{});
  if (kind == "gru") return body(Gru{});
  if (kind == "tanh") return body(Plain<Activation::kTanh>{});
  if (kind == "relu") return body(Plain<Activation::kRelu>{});
  if (kind == "sigmoid") return body(Plain<Activation::kSigmoid>{});
  throw std::invalid_argument("there is no cell named " + kind);
}

}  // namespace fastlm::FASTLM_ISA
