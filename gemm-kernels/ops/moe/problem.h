// The checked calls of the router and the expert layer.
#pragma once

#include "core/activation.h"
#include "core/call.h"
#include "core/matrix.h"

namespace gk {

struct RouteProblem {
  enum class Scoring : int32_t { none, softmax, sigmoid, sqrt_softplus };

  Matrix logits;   // [1, T, E]
  Matrix bias;     // [1, 1, E]
  Matrix ids;      // [1, T, top_k], i32
  Matrix weights;  // [1, T, top_k], f32
  Scoring scoring = Scoring::softmax;
  int num_groups = 1, top_groups = 1;
  bool groups_by_max = false;  // otherwise the sum of its two largest values ranks a group
  bool normalize = true;
  float scale = 1.0f;
};

// The caller's own gated activation. It fills `out`, quantised if that is FP8, from fp32 values.
class CustomGate {
 public:
  // For a real run only.
  virtual void apply(const Matrix& gate, const Matrix& up, const Operand& out,
                     void* stream) const = 0;

 protected:
  ~CustomGate() = default;
};

// `gate` and `up` are views of one tensor, with equal types and blocks. A half of packed weights
// may begin within a byte, so those have only `gate_up`; and so do experts without a gate.
struct MoeProblem {
  Matrix x;                   // [1, T, H]
  Operand gate, up;           // [E, I, H]
  Operand down;               // [E, H, I]
  Matrix gate_bias, up_bias;  // [E, 1, I]
  Matrix down_bias;           // [E, 1, H]
  Matrix ids;                 // [1, T, top_k], i32 or i64
  Matrix weights;             // [1, T, top_k], any plain float type
  Matrix out;                 // [1, T, H], of x's type; or fp32 for fp16
  Gate gating;
  const CustomGate* custom_gate = nullptr;  // in place of `gating`
  // Both halves as one, unless they were quantised apart.
  Operand gate_up;           // [E, 2I, H]
  Matrix gate_up_bias;       // [E, 1, 2I]
  bool interleaved = false;  // the halves' rows alternate; otherwise the gate's come first
  // `gate_up` has I rows, whose results serve as both gate and up values. `gating` makes the up
  // factor 1.
  bool ungated = false;
  Packing gate_up_packing, down_packing;
};

namespace cpu {
void route(const RouteProblem& problem, Call& call);
void moe(const MoeProblem& problem, Call& call);
}  // namespace cpu

namespace cuda {
void route(const RouteProblem& problem, Call& call);
void moe(const MoeProblem& problem, Call& call);
}  // namespace cuda

}  // namespace gk
