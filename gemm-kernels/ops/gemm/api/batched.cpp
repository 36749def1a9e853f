// gk_batched_gemm.
#include "abi/entry.h"
#include "abi/operand.h"
#include "abi/overlap.h"
#include "ops/gemm/problem.h"

namespace gk::api {
namespace {

class BatchedGemm final : public Operation {
 public:
  explicit BatchedGemm(const gk_batched_gemm_args& args)
      : a_(read_operand(reader_, {"a", "a.scale"}, args.a)),
        b_(read_operand(reader_, {"b", "b.scale"}, args.b)),
        out_(reader_.required("out", args.out, kFloats)) {
    require_matching_types(b_.data, a_.data);
    require_rank(a_.data, 3, "[G, M, K]");
    require_rank(b_.data, 3, "[G, N, K]");
    const Shape& a = a_.data.shape;
    const int64_t n = b_.data.shape.sizes[1];
    require_shape(b_.data, {a.sizes[0], n, a.last()}, "[G, N, K]", {&a_.data});
    a_.find_block();
    b_.find_block();
    require_shape(out_, a.with_last(n), "[G, M, N]", {&a_.data, &b_.data});
    require_writable(out_, {&a_.data, &a_.scale, &b_.data, &b_.scale});
  }

  void solve(Call& call) const override {
    if (out_.elements == 0) return;
    GemmProblem problem;
    problem.a = a_.operand();
    problem.b = b_.operand();
    problem.out = out_.matrix();
    GK_BACKEND(call, gemm)(problem, call);
  }

 private:
  OperandView a_, b_;
  View out_;
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(batched_gemm, gk::api::BatchedGemm)
