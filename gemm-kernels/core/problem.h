// Validated work, as `api/` hands it to a back end. Strides count elements and are not negative.
#pragma once

#include <limits>

#include "core/common.h"
#include "core/scaling.h"

namespace gk {

// A stack of matrices. An absent one has the type `none`.
struct Matrix {
  void* data = nullptr;
  DType type = DType::none;
  int64_t batches = 1, rows = 0, cols = 0;
  int64_t batch_stride = 0, row_stride = 0, col_stride = 0;

  bool operator==(const Matrix&) const = default;
  GK_HOST_DEVICE bool present() const { return type != DType::none; }
  GK_HOST_DEVICE int64_t offset(int64_t batch, int64_t row, int64_t col) const {
    return batch * batch_stride + row * row_stride + col * col_stride;
  }
};

// The shift of a scale that covers a whole axis. That axis' stride is 0.
inline constexpr int kWholeAxis = 62;

// Where each element of a Matrix finds its scale. Absent scales have the type `none`.
struct Scales {
  void* data = nullptr;
  DType type = DType::none;
  int row_shift = kWholeAxis, col_shift = kWholeAxis;  // log2 of the block: 0, 5, 6 or 7
  int64_t batch_stride = 0, row_stride = 0, col_stride = 0;
  // A gate or up view takes every `row_step`th row, from `first_row` on, of what was quantised.
  int64_t first_row = 0, row_step = 1;

  GK_HOST_DEVICE bool present() const { return type != DType::none; }
  GK_HOST_DEVICE int64_t block_of(int64_t row) const {
    return (first_row + row * row_step) >> row_shift;
  }
  GK_HOST_DEVICE int64_t offset(int64_t batch, int64_t row, int64_t col) const {
    return batch * batch_stride + block_of(row) * row_stride + (col >> col_shift) * col_stride;
  }
};

struct Operand {
  Matrix values;
  Scales scales;
};

// What 4-bit weights may have beside their scales. Both follow the data's columns.
struct Packing {
  Scales zero_points;  // u8, in the scales' blocks: subtracted before the scale is applied
  Matrix order;        // [G, 1, K], i32: the data's column for each of the matrix's; may be wrong
};

enum class Activation : int32_t { none, relu, gelu, gelu_tanh, silu };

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

// Fills `out.values` and, in fp32, `out.scales`, whose shifts give the block.
struct QuantizeProblem {
  Matrix x;
  Operand out;
  bool power_of_two = false;
  float amax_floor = kAmaxFloor;
  // One element, of any scale type, to use for all of x. FP8 data then has NaN where x is not
  // finite, and no scales are written. int8 has no NaN, so each row gets this scale, or NaN.
  Scales fixed_scale = {};
};

// Quantises x.T, and x too if `out` is present. Each group of x's rows is padded with zeros to
// whole blocks, and the rows after the last offset, or all of them, are one more group.
struct TransposeProblem {
  static constexpr int kShift = 7, kBlock = 1 << kShift;

  Matrix x;            // [B, R, C]
  Operand transposed;  // [B, C, P], in blocks of 1 x 128 or 128 x 128, with fp32 scales
  Operand out;         // [B, R, C], in blocks of 1 x 128
  Matrix offsets;      // [1, 1, G], as for Groups::Kind::offsets; B is then 1
  Matrix block_ends;   // [1, 1, G], i32: written as the indices of Groups::Kind::along_k
};

struct DequantizeProblem {
  Operand x;
  Matrix out;
  Packing packing = {};
};

// Which rows of `a` meet which batch of `b`. The indices are on the device and may be wrong.
struct Groups {
  enum class Kind : int32_t {
    none,     // a, b and out have the same number of batches, and each meets its like
    offsets,  // a is [1, T, K]; group g ends at clamp(max(indices[0..g]), 0, T)
    masked,   // a and out have a batch per group, with clamp(indices[g], 0, rows) rows in use
    // a and b have one batch, and out has one per group. Group g sums over the 128-element blocks
    // of K from indices[g - 1] (0 for the first) to indices[g], both clamped to the blocks that
    // exist. Where that is no block, the sum is zero.
    along_k,
  };
  Kind kind = Kind::none;
  Matrix indices;             // [1, 1, G], i32 or i64
  bool zero_unused = false;   // write zeros to the rows of `out` that no group holds
  int64_t expected_rows = 0;  // per group, a hint for the planner; 0 if unknown
  bool are_experts = false;   // `b` is too large to copy, even where that would be faster
};

// out = activation(alpha * a @ b.T + bias + beta * c)
// Beside plain floats, a 4-bit `b` is rounded to their type. Integers sum exactly.
struct GemmProblem {
  Operand a;    // [., M, K]
  Operand b;    // [G, N, K]
  Matrix out;   // [., M, N]
  Matrix c;     // like out, and may be out; absent if beta is 0
  Matrix bias;  // [G, 1, N]
  float alpha = 1.0f, beta = 1.0f;
  Activation activation = Activation::none;
  Groups groups;
  Packing b_packing = {};
  bool counts_bits = false;            // a and b are binary operands, widened to int8 signs
  double alpha64 = 1.0, beta64 = 1.0;  // unrounded, for an int32 result
};

// A grouped product whose rows come in runs, each of which names its group, in any order.
struct RunsProblem {
  GemmProblem product;  // with Groups::Kind::offsets, but no indices
  Matrix groups;        // [1, 1, runs], i32 or i64; a run with no valid group is skipped
  int64_t run_rows;     // the last run may be shorter
};

// Groups along K whose operands lie one after another, each as a matrix without gaps.
struct SeriesProblem {
  static constexpr int kBlock = 128;

  GemmProblem product;   // as if they lay side by side; with Groups::Kind::along_k, but no indices
  const int64_t* sizes;  // on the host: one for each batch of `out`, in whole blocks
};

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

// `gate` and `up` are views of one tensor, with equal types and blocks. A half of 4-bit weights
// may begin within a byte, so those have only `gate_up`.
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
  Packing gate_up_packing, down_packing;
};

}  // namespace gk
