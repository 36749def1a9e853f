// Activations in fp32, for every back end. NaN passes through each of them.
#pragma once

#include <cmath>

#include "core/problem.h"

namespace gk {

GK_HOST_DEVICE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1.0f, 1.0f + __expf(-x));
#else
  return 1.0f / (1.0f + expf(-x));
#endif
}

GK_HOST_DEVICE float at_most(float x, float limit) { return x > limit ? limit : x; }
GK_HOST_DEVICE float at_least(float x, float limit) { return x < limit ? limit : x; }

GK_HOST_DEVICE float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::relu:
      return at_least(x, 0.0f);
    case Activation::gelu:
      return 0.5f * x * (1.0f + erff(x * 0.70710678f));
    case Activation::gelu_tanh:  // (1 + tanh(y)) / 2 is sigmoid(2 y)
      return x * sigmoid(x * fmaf(0.07135481627f, x * x, 1.5957691216f));
    case Activation::silu:
      return x * sigmoid(x);
    default:
      return x;
  }
}

// Runs `body` with a constant, which keeps the choice out of its loops. Skips it for `none`.
template <class Body>
GK_HOST_DEVICE void with_activation(Activation activation, Body&& body) {
  if (activation == Activation::none) return;
  if (activation == Activation::relu) return body(Activation::relu);
  if (activation == Activation::gelu) return body(Activation::gelu);
  if (activation == Activation::gelu_tanh) return body(Activation::gelu_tanh);
  body(Activation::silu);
}

GK_HOST_DEVICE float soft_cap(float x, float cap) { return cap > 0.0f ? cap * tanhf(x / cap) : x; }

GK_HOST_DEVICE float gated(const Gate& how, float gate, float up) {
  gate = at_most(gate, how.gate_limit);
  const float activated = how.activation == Activation::silu
                              ? soft_cap(gate, how.gate_cap) * sigmoid(how.alpha * gate)
                              : activate(how.activation, gate);
  up = at_least(at_most(soft_cap(up, how.up_cap), how.up_limit), -how.up_limit);
  return at_most(activated, how.activated_limit) * (up + how.up_offset);
}

}  // namespace gk
