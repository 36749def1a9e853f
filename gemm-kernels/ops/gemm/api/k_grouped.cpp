// gk_k_grouped_gemm.
#include "abi/entry.h"
#include "abi/operand.h"
#include "abi/overlap.h"
#include "ops/gemm/problem.h"

namespace gk::api {
namespace {

void require_series(const int64_t* sizes, int64_t groups, const View& a, const View& b) {
  int64_t left = a.shape.last();
  for (int64_t group = 0; group < groups; left -= sizes[group++]) {
    if (sizes[group] < 0 || sizes[group] % SeriesProblem::kBlock != 0 || sizes[group] > left) {
      bad_value("sizes[", group, "] is ", sizes[group],
                ", but must be a multiple of 128 from 0 to ", left, ", which is what is left of K");
    }
  }
  if (left > 0) bad_value("sizes add up to ", a.shape.last() - left, ", but K is ", a.shape.last());
  for (const View* operand : {&a, &b}) {
    const Matrix matrix = operand->matrix();
    const bool has_gaps =
        matrix.col_stride != 1 || (matrix.rows > 1 && matrix.row_stride != matrix.cols);
    if (operand->elements > 0 && has_gaps)
      bad_value(operand->name, " has gaps or is transposed, but with sizes it must be row-major");
  }
}

void advance(auto& view, int64_t elements) {
  if (view.present()) view.data = static_cast<char*>(view.data) + elements * size_of(view.type);
}

// The group that takes `size` of K from `first` on.
GemmProblem one_of_series(GemmProblem problem, int64_t group, int64_t first, int64_t size) {
  for (Operand* operand : {&problem.a, &problem.b}) {
    advance(operand->values, first * operand->values.rows);
    advance(operand->scales, operand->scales.offset(0, 0, first));
    operand->values.cols = operand->values.row_stride = size;
  }
  for (Matrix* matrix : {&problem.out, &problem.c}) {
    advance(*matrix, group * matrix->batch_stride);
    matrix->batches = 1, matrix->batch_stride = 0;
  }
  problem.groups = {};
  return problem;
}

class KGroupedGemm final : public Operation {
 public:
  explicit KGroupedGemm(const gk_k_grouped_gemm_args& args) : sizes_(args.sizes) {
    if (sizes_ && args.block_ends)
      bad_value("both block_ends and sizes are given; pass one of them");
    OperandView a = read_operand(reader_, {"a", "a.scale"}, args.a);
    OperandView b = read_operand(reader_, {"b", "b.scale"}, args.b);
    const View ends =
        sizes_ ? View() : reader_.required("block_ends", args.block_ends, kIndexTypes);
    const View c = reader_.optional("c", args.c, kPlainFloats);
    const View out = reader_.required("out", args.out, kPlainFloats);
    require_matching_types(b.data, a.data);
    require_rank(a.data, 2, "[M, K]");
    require_rank(b.data, 2, "[N, K]");
    sizes_ ? require_rank(out, 3, "[G, M, N]") : require_rank(ends, 1, "[G]");
    const int64_t groups = sizes_ ? out.shape.sizes[0] : ends.elements;
    const int64_t m = a.data.shape.sizes[0], n = b.data.shape.sizes[0];
    require_shape(b.data, {n, a.data.shape.last()}, "[N, K]", {&a.data});
    a.find_block();
    b.find_block();
    const View* with_groups = sizes_ ? &out : &ends;
    require_shape(out, {groups, m, n}, "[G, M, N]", {with_groups, &a.data, &b.data});
    require_shape(c, out.shape, "[G, M, N]", {with_groups, &a.data, &b.data});
    if (sizes_) require_series(sizes_, groups, a.data, b.data);
    require_writable(out, {&a.data, &a.scale, &b.data, &b.scale, &ends});
    if (c.present() && !same_view(c, out)) require_writable(out, {&c});

    problem_.a = a.operand();
    problem_.b = b.operand();
    problem_.out = out.matrix();
    problem_.c = c.matrix();
    problem_.groups = {Groups::Kind::along_k, ends.matrix()};
    has_work_ = out.elements > 0;
  }

  void solve(Call& call) const override {
    if (!has_work_) return;
    if (!sizes_) return GK_BACKEND(call, gemm)(problem_, call);
#ifdef CUDA_KERNEL
    if (call.on_gpu && cuda::gemm_in_series({problem_, sizes_}, call)) return;
#endif
    for (int64_t group = 0, first = 0; group < problem_.out.batches; first += sizes_[group++])
      GK_BACKEND(call, gemm)(one_of_series(problem_, group, first, sizes_[group]), call);
  }

 private:
  const int64_t* sizes_;
  GemmProblem problem_;
  bool has_work_;
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(k_grouped_gemm, gk::api::KGroupedGemm)
