// Activations in fp32, for every back end. NaN passes through each of them.
#pragma once

#include <cmath>

#include <limits>

#include "core/common.h"

namespace gk {

enum class Activation : int32_t { none, relu, gelu, gelu_tanh, silu, relu2 };

// How `gated` in activation.h combines a gate and an up value.
struct Gate {
  static constexpr float kNoLimit = std::numeric_limits<float>::infinity();

  Activation activation = Activation::silu;
  float alpha = 1.0f;                    // silu is g * sigmoid(alpha * g)
  float gate_limit = kNoLimit;           // upper bound before the activation
  float activated_limit = kNoLimit;      // upper bound after it
  float up_limit = kNoLimit;             // bound on both sides
  float up_offset = 0.0f;                // added to the bounded up value
  float gate_cap = 0.0f, up_cap = 0.0f;  // soft caps, cap * tanh(x / cap); 0 for none
};

inline constexpr float kLog2E = 1.44269504f;

// On a GPU each of these four is one instruction. The first two are good to about 2^-22, and give
// zero in place of a subnormal result.
#ifdef __CUDA_ARCH__
GK_DEVICE float two_to_the(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
GK_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
GK_DEVICE float at_most(float x, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}
GK_DEVICE float at_least(float x, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}
#else
GK_HOST_DEVICE float two_to_the(float x) { return exp2f(x); }
GK_HOST_DEVICE float reciprocal(float x) { return 1.0f / x; }
GK_HOST_DEVICE float at_most(float x, float limit) { return x > limit ? limit : x; }
GK_HOST_DEVICE float at_least(float x, float limit) { return x < limit ? limit : x; }
#endif

GK_HOST_DEVICE float sigmoid(float x) { return reciprocal(1.0f + two_to_the(-kLog2E * x)); }

// The normal distribution function, to 2e-7, in under half the instructions of erff. The polynomial
// is a fit to log2 of the tail, and keeps falling past the range of that fit.
GK_HOST_DEVICE float normal_cdf(float x) {
  constexpr float kTerms[] = {-1.50471271e-6f, 2.42423412e-5f, -1.18356504e-4f,
                              -2.89982825e-4f, 7.24774785e-3f, -5.26115075e-2f,
                              -0.459174931f,   -1.15110838f,   -1.0f};
  float log_tail = kTerms[0];
  for (int i = 1; i < 9; ++i) log_tail = fmaf(log_tail, fabsf(x), kTerms[i]);
  const float tail = two_to_the(log_tail);
  return x < 0.0f ? tail : 1.0f - tail;
}

GK_HOST_DEVICE float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::relu:
      return at_least(x, 0.0f);
    case Activation::relu2:
      return at_least(x, 0.0f) * at_least(x, 0.0f);
    case Activation::gelu:
      return x * normal_cdf(x);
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
  if (activation == Activation::relu2) return body(Activation::relu2);
  if (activation == Activation::gelu) return body(Activation::gelu);
  if (activation == Activation::gelu_tanh) return body(Activation::gelu_tanh);
  body(Activation::silu);
}

// cap * tanh(x / cap), to 3e-6 of itself. Near zero the exponential would cancel, so a series
// serves.
GK_HOST_DEVICE float soft_cap(float x, float cap) {
  constexpr float kSquare = 1.0f / (4.0f * kLog2E * kLog2E);
  const float power = x * (2.0f * kLog2E * reciprocal(cap)), square = power * power;
  const float series = fmaf(square, fmaf(square, kSquare * kSquare * 2 / 15, -kSquare / 3), 1.0f);
  const float far = fmaf(reciprocal(1.0f + two_to_the(power)), -2.0f * cap, cap);
  return square < 0.2f ? x * series : far;
}

GK_HOST_DEVICE float capped(float x, float cap) { return cap > 0.0f ? soft_cap(x, cap) : x; }

GK_HOST_DEVICE float gated(const Gate& how, float gate, float up) {
  gate = at_most(gate, how.gate_limit);
  const float activated = how.activation == Activation::silu
                              ? capped(gate, how.gate_cap) * sigmoid(how.alpha * gate)
                              : activate(how.activation, gate);
  up = at_least(at_most(capped(up, how.up_cap), how.up_limit), -how.up_limit);
  return at_most(activated, how.activated_limit) * (up + how.up_offset);
}

GK_HOST_DEVICE bool is_uncapped_silu(const Gate& how) {
  return how.activation == Activation::silu && how.gate_cap == 0.0f && how.up_cap == 0.0f;
}

// The commonest gate, which `swiglu` computes in half the instructions of `gated`.
inline bool is_swiglu(const Gate& how) {
  return is_uncapped_silu(how) && how.alpha == 1.0f && how.up_offset == 0.0f &&
         how.gate_limit == Gate::kNoLimit && how.up_limit == Gate::kNoLimit &&
         how.activated_limit == Gate::kNoLimit;
}

GK_HOST_DEVICE float swiglu(float gate, float up) { return gate * sigmoid(gate) * up; }

}  // namespace gk
