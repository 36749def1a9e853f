// gk_k_grouped_gemm.
#include "api/entry.h"
#include "api/operand.h"
#include "api/overlap.h"

namespace gk::api {
namespace {

class KGroupedGemm final : public Operation {
 public:
  explicit KGroupedGemm(const gk_k_grouped_gemm_args& args) {
    OperandView a = read_operand(reader_, {"a", "a.scale"}, args.a);
    OperandView b = read_operand(reader_, {"b", "b.scale"}, args.b);
    const View ends = reader_.required("block_ends", args.block_ends, kIndexTypes);
    const View c = reader_.optional("c", args.c, kPlainFloats);
    const View out = reader_.required("out", args.out, kPlainFloats);
    require_matching_types(b.data, a.data);
    require_rank(a.data, 2, "[M, K]");
    require_rank(b.data, 2, "[N, K]");
    require_rank(ends, 1, "[G]");
    const int64_t m = a.data.shape.sizes[0], n = b.data.shape.sizes[0];
    require_shape(b.data, {n, a.data.shape.last()}, "[N, K]", {&a.data});
    a.find_block();
    b.find_block();
    require_shape(out, {ends.elements, m, n}, "[G, M, N]", {&ends, &a.data, &b.data});
    require_shape(c, out.shape, "[G, M, N]", {&ends, &a.data, &b.data});
    require_writable(out, {&a.data, &a.scale, &b.data, &b.scale, &ends});
    if (c.present() && !same_view(c, out)) require_writable(out, {&c});

    problem_.a = a.operand();
    problem_.b = b.operand();
    problem_.out = out.matrix();
    problem_.c = c.matrix();
    problem_.groups = {Groups::Kind::along_k, ends.matrix()};
    has_work_ = out.elements > 0;
  }

  void solve(const Backend& backend, Call& call) const override {
    if (has_work_) backend.gemm(problem_, call);
  }

 private:
  GemmProblem problem_;
  bool has_work_;
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(k_grouped_gemm, gk::api::KGroupedGemm)
