// A product on our own tensor-core kernels, in two steps, so that the caller can write the tile
// table of a grouped product in between.
#pragma once

#include <optional>
#include <variant>

#include "core/call.h"
#include "core/formats.h"
#include "ops/gemm/integers.h"
#include "ops/gemm/plan/plan.h"
#include "ops/gemm/plan/portable.h"

namespace gk::cuda {

// Makes a product gated: `b` and `bias` are the gate's, and out = gated(a @ b.T, a @ up.T), biases
// included. An FP8 `out` is quantised in blocks of 1 x 128, with its fp32 scales in `out_scales`.
struct GatedHalf {
  static constexpr int kBlockShift = 7;

  Operand up;
  Matrix up_bias;
  Gate gating;
  Scales out_scales;
  int64_t repeated_rows = 0;  // of `a`, if the caller would rather have the product gather it
};

// Of a SeriesProblem, on a kernel that takes group maps. `launch` writes them and the groups' ends.
struct Series {
  const int64_t* sizes = nullptr;
  void* maps = nullptr;
};

struct Product {
  GemmProblem problem;
  std::optional<GatedHalf> gated;
  std::variant<plan::Plan, plan::PortablePlan> plan;
  Schedule schedule =
      {};  // for row groups, the caller fills its table on the stream before `launch`
  // Set this if a kernel that waits for the table's writer runs between that writer and `launch`.
  bool table_is_early = false;
  Series series = {};
  PlainInput plain_input = {};             // if it has an `x`, the problem's `a` is not read
  const int32_t* token_sources = nullptr;  // if any: row r of `a` is its row token_sources[r]
  bool is_transposed = false;              // the kernel reads weights that lie as [K, N]

  // Whether the kernel may read its schedule before its predecessor has finished.
  bool schedule_is_early() const {
    return problem.groups.kind == Groups::Kind::none || table_is_early;
  }
};

// Scales that vary with the weight but not along K wait for the epilogue, where they cost less.
inline bool applies_in_epilogue(const Scales& weight_scales) {
  return weight_scales.present() && weight_scales.col_shift == kWholeAxis &&
         weight_scales.row_shift < 7;
}

// The kind of kernel, among whose instances a planner then chooses.
struct Kernel {
  bool is_portable;
  bool reads_transposed;  // weights that lie as [K, N], in place
};

// Plans, and takes the table's memory. Operations call `prepare`, which chooses `kernel`.
Product plan_product(const GemmProblem& problem, const std::optional<GatedHalf>& gated,
                     const Kernel& kernel, Call& call);

// Copies operands that the kernel cannot read, then multiplies. Call it in a dry run too.
void launch(const Product& product, Call& call);

}  // namespace gk::cuda
