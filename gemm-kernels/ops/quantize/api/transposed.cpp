// gk_quantize_transposed.
#include "abi/entry.h"
#include "abi/operand.h"
#include "abi/overlap.h"
#include "ops/quantize/problem.h"

namespace gk::api {
namespace {

constexpr int64_t kBlock = TransposeProblem::kBlock;
// Kernels count a grouped tensor's rows in 32 bits.
constexpr int64_t kMostGroupedRows = (int64_t{1} << 31) - (1 << 16);

// The block is 1 x 128, or 128 x 128 where `may_be_square` and the scale's sizes say so.
void require_block(OperandView& operand, bool may_be_square) {
  if (!operand.scale.present()) {
    bad_value(operand.scale.name, " is NULL, but the scales are written there");
  }
  operand.find_block();
  const Shape& data = operand.data.shape;
  Shape wanted = data.with_last(ceil_div(data.last(), kBlock));
  if (operand.scale.shape == wanted) return;
  if (may_be_square) wanted.sizes[wanted.rank - 2] = ceil_div(data.last(1), kBlock);
  require_shape(operand.scale, wanted,
                may_be_square ? "for blocks of 1 x 128, or of 128 x 128" : "for blocks of 1 x 128",
                {&operand.data});
}

class QuantizeTransposed final : public Operation {
 public:
  explicit QuantizeTransposed(const gk_quantize_transposed_args& args) {
    const View x = reader_.required("x", args.x, kPlainFloats);
    const View offsets = reader_.optional("offsets", args.offsets, kIndexTypes);
    const View ends = reader_.optional("block_ends", args.block_ends, DType::i32);
    OperandView transposed = read_operand(reader_, {"transposed", "transposed.scale"},
                                          args.transposed, kFp8, DType::f32);
    OperandView out;
    if (args.out) out = read_operand(reader_, {"out", "out.scale"}, args.out, kFp8, DType::f32);

    if (offsets.present() != ends.present()) {
      bad_value("only one of offsets and block_ends is given; pass both or neither");
    }
    if (offsets.present() || x.shape.rank != 3) {
      require_rank(x, 2, offsets.present() ? "[R, C] with offsets" : "[R, C] or [B, R, C]");
    }
    require_rank(offsets, 1, "[G]");
    require_shape(ends, offsets.shape, "[G]", {&offsets});
    const int64_t rows = x.shape.last(1), cols = x.shape.last();
    const int64_t blocks =
        offsets.present() ? rows / kBlock + offsets.elements + 1 : ceil_div(rows, kBlock);
    if (offsets.present() && blocks * kBlock > kMostGroupedRows) {
      bad_value("x has ", rows, " rows and offsets has ", offsets.elements,
                " groups, but with their padding the limit is ", kMostGroupedRows, " rows");
    }
    Shape padded = x.shape.with_last(blocks * kBlock);
    padded.sizes[padded.rank - 2] = cols;
    require_shape(transposed.data, padded, "[..., C, P]", {&x});
    require_shape(out.data, x.shape, "[..., R, C]", {&x});
    require_block(transposed, /*may_be_square=*/true);
    if (args.out) require_block(out, /*may_be_square=*/false);

    const View* written[] = {&transposed.data, &transposed.scale, &out.data, &out.scale, &ends};
    for (size_t i = 0; i < std::size(written); ++i) {
      if (!written[i]->present()) continue;
      require_writable(*written[i], {&x, &offsets});
      for (size_t j = 0; j < i; ++j) require_writable(*written[i], {written[j]});
    }

    problem_ = {x.matrix(), transposed.operand(), out.operand(), offsets.matrix(), ends.matrix()};
    // An axis with one block has no shift of its own, and back ends rely on these.
    Scales& scales = problem_.transposed.scales;
    scales.row_shift = transposed.scale.shape.last(1) == cols ? 0 : TransposeProblem::kShift;
    scales.col_shift = problem_.out.scales.col_shift = TransposeProblem::kShift;
    problem_.out.scales.row_shift = 0;
    has_work_ = transposed.data.elements > 0 || ends.elements > 0;
  }

  void solve(Call& call) const override {
    if (has_work_) GK_BACKEND(call, quantize_transposed)(problem_, call);
  }

 private:
  TransposeProblem problem_;
  bool has_work_;
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(quantize_transposed, gk::api::QuantizeTransposed)
