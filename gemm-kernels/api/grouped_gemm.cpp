// gk_grouped_gemm.
#include "api/entry.h"
#include "api/operand.h"
#include "api/overlap.h"

namespace gk::api {
namespace {

class GroupedGemm final : public Operation {
 public:
  explicit GroupedGemm(const gk_grouped_gemm_args& args)
      : a_(read_operand(reader_, {"a", "a.scale"}, args.a)),
        b_(read_operand(reader_, {"b", "b.scale"}, args.b)),
        out_(reader_.required("out", args.out, kFloats)) {
    const bool masked = args.counts != nullptr;
    if (masked == (args.offsets != nullptr)) {
      bad_value(masked ? "both offsets and counts are" : "neither offsets nor counts is",
                " given; pass exactly one of them");
    }
    const View indices = masked ? reader_.required("counts", args.counts, kIndexTypes)
                                : reader_.required("offsets", args.offsets, kIndexTypes);
    require_matching_types(b_.data, a_.data);
    require_rank(a_.data, masked ? 3 : 2, masked ? "[G, M, K] with counts" : "[T, K] with offsets");
    require_rank(b_.data, 3, "[G, N, K]");
    const Shape& a = a_.data.shape;
    const int64_t groups = b_.data.shape.sizes[0], n = b_.data.shape.sizes[1];
    require_shape(b_.data, {groups, n, a.last()}, "[G, N, K]", {&a_.data});
    if (masked) require_shape(a_.data, {groups, a.last(1), a.last()}, "[G, M, K]", {&b_.data});
    require_shape(indices, {groups}, "[G]", {&b_.data});
    a_.find_block();
    b_.find_block();
    require_shape(out_, a.with_last(n), masked ? "[G, M, N]" : "[T, N]", {&a_.data, &b_.data});
    if (args.expected_rows < 0) {
      bad_value("expected_rows is ", args.expected_rows, ", but must be 0 or more");
    }
    require_writable(out_, {&a_.data, &a_.scale, &b_.data, &b_.scale, &indices});
    groups_ = {masked ? Groups::Kind::masked : Groups::Kind::offsets, indices.matrix(),
               args.zero_unused != 0, smaller(args.expected_rows, a.last(1))};
  }

  void solve(const Backend& backend, Call& call) const override {
    if (out_.elements == 0) return;
    GemmProblem problem;
    problem.a = a_.operand();
    problem.b = b_.operand();
    problem.out = out_.matrix();
    problem.groups = groups_;
    backend.gemm(problem, call);
  }

 private:
  OperandView a_, b_;
  View out_;
  Groups groups_;
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(grouped_gemm, gk::api::GroupedGemm)
