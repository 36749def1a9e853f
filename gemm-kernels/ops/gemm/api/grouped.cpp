// gk_grouped_gemm.
#include <utility>

#include "abi/entry.h"
#include "abi/operand.h"
#include "abi/overlap.h"
#include "ops/gemm/problem.h"

namespace gk::api {
namespace {

int64_t read_run_rows(const gk_grouped_gemm_args& args) {
  if (args.run_rows < 0) bad_value("run_rows is ", args.run_rows, ", but must be 0 or more");
  return args.run_rows ? args.run_rows : 128;
}

class GroupedGemm final : public Operation {
 public:
  explicit GroupedGemm(const gk_grouped_gemm_args& args)
      : a_(read_operand(reader_, kANames, args.a, kATypes)),
        b_(read_operand(reader_, kBNames, args.b, kBTypes)),
        out_(reader_.required("out", args.out, result_types(a_.data))) {
    const bool masked = args.counts != nullptr;
    const View indices = read_indices(args);
    require_product_types(a_, b_, out_);
    require_rank(a_.data, masked ? 3 : 2, masked ? "[G, M, K] with counts" : "[T, K] with offsets");
    require_rank(b_.data, 3, "[G, N, K]");
    const Shape& a = a_.data.shape;
    const int64_t groups = b_.data.shape.sizes[0], n = b_.data.shape.sizes[1];
    require_shape(b_.data, {groups, n, a.last()}, "[G, N, K]", {&a_.data});
    if (masked) require_shape(a_.data, {groups, a.last(1), a.last()}, "[G, M, K]", {&b_.data});
    if (args.row_groups) {
      require_shape(indices, {a.sizes[0]}, "[T]", {&a_.data});
      run_rows_ = smaller(read_run_rows(args), larger<int64_t>(a.sizes[0], 1));
    } else {
      require_shape(indices, {groups}, "[G]", {&b_.data});
    }
    a_.find_block();
    b_.find_block();
    require_compute_type(b_, a_.data);
    require_shape(out_, a.with_last(n), masked ? "[G, M, N]" : "[T, N]", {&a_.data, &b_.data});
    if (args.expected_rows < 0) {
      bad_value("expected_rows is ", args.expected_rows, ", but must be 0 or more");
    }
    require_writable(out_, {&a_.data, &a_.scale, &b_.data, &b_.scale, &b_.zero_point, &b_.order,
                            &b_.global_scale, &indices});
    groups_ = {masked ? Groups::Kind::masked : Groups::Kind::offsets, indices.matrix(),
               args.zero_unused != 0, smaller(args.expected_rows, a.last(1))};
  }

  void solve(Call& call) const override {
    if (out_.elements == 0) return;
    GemmProblem problem;
    problem.a = a_.operand();
    problem.b = b_.operand();
    problem.b_packing = b_.packing();
    problem.out = out_.matrix();
    problem.groups = groups_;
    if (run_rows_ == 0) return GK_BACKEND(call, gemm)(problem, call);
    if (problem.b.values.batches == 0) return;
    Matrix firsts = std::exchange(problem.groups.indices, {});
    firsts.cols = ceil_div(firsts.cols, run_rows_);
    firsts.col_stride *= run_rows_;
    GK_BACKEND(call, gemm_in_runs)({problem, firsts, run_rows_}, call);
  }

 private:
  View read_indices(const gk_grouped_gemm_args& args) {
    if (args.row_groups) {
      if (args.offsets || args.counts || args.zero_unused) {
        bad_value("row_groups cannot go with offsets, counts or zero_unused");
      }
      return reader_.required("row_groups", args.row_groups, kIndexTypes);
    }
    if ((args.counts != nullptr) == (args.offsets != nullptr)) {
      bad_value(args.counts ? "both offsets and counts are" : "neither offsets nor counts is",
                " given; pass exactly one of them");
    }
    return args.counts ? reader_.required("counts", args.counts, kIndexTypes)
                       : reader_.required("offsets", args.offsets, kIndexTypes);
  }

  OperandView a_, b_;
  View out_;
  Groups groups_;
  int64_t run_rows_ = 0;  // without row_groups
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(grouped_gemm, gk::api::GroupedGemm)
