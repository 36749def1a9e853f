// Picks the sparse product's tile, and how many blocks share each sum.
#include <algorithm>

#include "device/copy.h"
#include "device/facts.h"
#include "ops/gemm/integers.h"
#include "ops/sparse/cuda/params.h"

namespace gk::cuda {
namespace {

using namespace sparse;

constexpr int64_t kMostFewRows = 64;
constexpr int64_t kMostSplits = 16, kLeastStagesPerSplit = 4;
constexpr int64_t kMostJobs = 2'000'000'000;
constexpr int kLargestBlockShift = 7;

Matrix readable(const Matrix& matrix, Call& call) {
  return has_aligned_rows(matrix, 16) ? matrix : packed_copy(matrix, call);
}

// They are read in whole words, for which a copy has room.
Matrix readable_indices(const Matrix& indices, Call& call) {
  const bool has_words = indices.cols % 4 == 0 && has_aligned_rows(indices, 4);
  return has_words ? indices : packed_copy(indices, call);
}

// The blocks that can run at once.
int64_t room_for_blocks(int in_registers, int shared_bytes, const Call& call) {
  const DeviceFacts& facts = device_facts(call.device);
  if (call.options.max_sms > 0) return smaller(call.options.max_sms, facts.sms);
  const int in_shared = facts.shared_bytes_per_sm / (shared_bytes + kReservedSharedBytes);
  return facts.sms * smaller(in_registers, in_shared);
}

}  // namespace

void sparse_gemm(const SparseProblem& problem, Call& call) {
  const GemmProblem& product = problem.product;
  const int64_t m = product.out.rows, n = product.out.cols, k = product.a.values.cols;
  const bool is_few = m <= kMostFewRows, in_loop = scales_in_loop(product);
  const bool is_exact = sums_in_integers(product);
  const Tile tile = is_few ? kFewRows : kManyRows;
  const int bytes = size_of(product.a.values.type), depth = tile.depth(bytes);
  const int64_t weight_tiles = ceil_div<int64_t>(n, tile.weights);
  const int64_t token_tiles = ceil_div<int64_t>(m, tile.tokens), tiles = weight_tiles * token_tiles;
  const int64_t stages = ceil_div<int64_t>(k, depth);

  // Both tiles add along K in the same order, so only a split changes a row's bits.
  const int shared_bytes = tile.stages * StageLayout(tile, bytes, in_loop).bytes;
  const int64_t room = room_for_blocks(blocks_in_registers(is_few, in_loop), shared_bytes, call);
  const int64_t wanted =
      call.options.batch_invariant && !is_exact
          ? 1
          : std::clamp<int64_t>(smaller(room / tiles, stages / kLeastStagesPerSplit), 1,
                                kMostSplits);
  int64_t stages_per_split = larger<int64_t>(ceil_div(stages, wanted), 1);
  if (is_exact) {  // half of the columns add nothing
    stages_per_split =
        smaller(stages_per_split, 2 * longest_int32_sum(DType::i8, DType::i8) / depth);
  }
  const int64_t splits = larger<int64_t>(ceil_div(stages, stages_per_split), 1);
  if (larger(tiles, stages) > kMostJobs / splits)
    throw Error(Fault::unsupported, "this product is too large for one launch; split the call");

  Params params = {.product = product,
                   .indices = readable_indices(problem.indices, call),
                   .parts = {},
                   .scales_in_loop = in_loop,
                   .stores_fours = has_aligned_fours(product.out),
                   .scale_shift = std::min({product.a.scales.col_shift, product.b.scales.col_shift,
                                            kLargestBlockShift}),
                   .weight_tiles = uint32_t(weight_tiles),
                   .token_tiles = uint32_t(token_tiles),
                   .splits = uint32_t(splits),
                   .stages = int32_t(stages),
                   .stages_per_split = int32_t(stages_per_split)};
  params.product.a.values = readable(product.a.values, call);
  params.product.b.values = readable(product.b.values, call);
  // An int32 result is finished in fp64, which the tiles leave to the second kernel.
  if (splits > 1 || product.out.type == DType::i32)
    params.parts = take_matrix(is_exact ? DType::i32 : DType::f32, splits, m, n, call);

  for (std::string* lines : {call.report, call.candidates}) {
    if (lines == nullptr) continue;
    *lines += "sparse " + std::to_string(tile.tokens) + "x" + std::to_string(tile.weights) +
              " split " + std::to_string(splits) + "\n";
  }
  const int64_t blocks = call.options.max_sms > 0 ? smaller(tiles * splits, room) : tiles * splits;
  (is_few ? multiply_tiles<true> : multiply_tiles<false>)(params, blocks, call);
  if (params.parts.present()) finish_parts(params, call);
}

}  // namespace gk::cuda
