// Picks the kernel for `paged_attention`, from the sizes alone: the lengths are on the device.
#include <iterator>

#include "device/layout.h"
#include "device/runtime.h"
#include "ops/attention/cuda/kernels.h"

namespace gk::cuda {
namespace {

constexpr int64_t kLargestCount = 1 << 30;
constexpr int64_t kFewestKeysToCut = 256;
constexpr int kStaticSharedBytes = 256;

bool values_lie_in_keys(const PagedAttentionProblem& p) {
  Tokens keys = p.k.values;
  keys.first.cols = p.v.values.size();
  return keys == p.v.values && p.v.values.size() <= p.k.values.size();
}

// Packed sequences are taken to be alike. One with more rows only has more jobs.
int64_t usual_rows(const PagedAttentionProblem& p) {
  return ceil_div(p.q.count(), p.sequences.lengths.cols) * (p.q.heads() / p.k.values.heads());
}

bool has_tensor_core_types(const PagedAttentionProblem& p) {
  const DType q = p.q.first.type, cache = p.k.values.first.type;
  return q != DType::f32 && cache != DType::f32 && cache == p.v.values.first.type &&
         (cache != DType::bf16 || q == cache);
}

// The decode kernel counts in 32 bits, even if wrong starts give every sequence all tokens.
bool has_small_counts(const PagedAttentionProblem& p) {
  const Sequences& all = p.sequences;
  const double tokens = all.starts.present() ? p.q.count() : all.tokens_each;
  const double jobs = all.lengths.cols * (tokens * all.lengths.cols / p.q.count() + 1);
  return all.capacity() < kLargestCount && all.pages < kLargestCount &&
         all.page_size < kLargestCount && p.q.count() * p.q.heads() < kLargestCount &&
         jobs * (all.capacity() / kTileKeys + kSetUpTiles + 1) < 2 * kLargestCount - (1 << 20);
}

// An index of kDecodeShapes, or -1.
int shape_for(const PagedAttentionProblem& p) {
  if (p.sequences.lengths.cols == 0 || p.sequences.page_size == 0 || p.q.size() == 0 ||
      p.out.size() == 0 || !has_tensor_core_types(p) || !has_small_counts(p)) {
    return -1;
  }
  int best = -1;
  for (int i = 0; i < int(std::size(kDecodeShapes)); ++i) {
    const DecodeShape& shape = kDecodeShapes[i];
    if (p.q.size() > shape.size || p.out.size() > shape.value_size) continue;
    if (shape.is_latent() && !values_lie_in_keys(p)) continue;
    if (best < 0 || (shape.size == kDecodeShapes[best].size && usual_rows(p) > 8)) best = i;
  }
  return best;
}

bool has_pieces_of(const Tokens& tokens, int bytes) {
  return has_whole_pieces(tokens.first, bytes) &&
         tokens.outer_stride * size_of(tokens.first.type) % bytes == 0;
}

void share_out_rows(DecodeParams& p, const DecodeShape& shape) {
  const int rows = usual_rows(p), warp_rows = 8 * shape.octets;
  const int row_warps = rows <= warp_rows ? 1 : rows <= 2 * warp_rows ? 2 : shape.warps();
  p.group = p.q.heads() / p.k.values.heads();
  p.key_warps = shape.warps() / row_warps;
  p.block_rows = row_warps * warp_rows;
  p.team_rows = round_up(rows, p.block_rows);
  p.team_size = p.k.values.heads() * (p.team_rows / p.block_rows);
  p.by_group = Divisor(p.group);
  p.by_kv_heads = Divisor(p.k.values.heads());
  p.by_team_rows = Divisor(p.team_rows);
  p.by_team_size = Divisor(p.team_size);
}

bool is_worth_cutting(const PagedAttentionProblem& p) {
  const Sequences& all = p.sequences;
  const bool has_short_window = p.window > 0 && p.window < kFewestKeysToCut - all.tokens_each;
  return all.starts.present() || (all.capacity() >= kFewestKeysToCut && !has_short_window);
}

void decode(const PagedAttentionProblem& problem, int index, Call& call) {
  const DecodeShape& shape = kDecodeShapes[index];
  const DeviceFacts& facts = device_facts(call.device);
  const DType type = problem.k.values.first.type;
  DecodeParams p{};
  static_cast<PagedAttentionProblem&>(p) = problem;
  share_out_rows(p, shape);
  p.by_page_size = Divisor(p.sequences.page_size);
  p.value_quads = ceil_div<int>(p.out.size(), 4);
  p.by_value_quads = Divisor(p.value_quads);
  p.has_whole_vectors =
      has_pieces_of(p.q, 16) && has_pieces_of(p.k.values, 16) && has_pieces_of(p.v.values, 16);
  p.writes_quads = has_pieces_of(p.out, 4 * size_of(p.out.first.type));

  // Two blocks on an SM hide each other's starts and ends.
  const int stage_bytes = shape.stage_bytes(size_of(type));
  const auto room = [&](int blocks) {
    return facts.shared_bytes_per_sm / blocks - kReservedSharedBytes - kStaticSharedBytes;
  };
  const int blocks_per_sm = room(2) >= 2 * stage_bytes ? 2 : 1;
  p.stages = room(blocks_per_sm) >= 3 * stage_bytes ? 3 : 2;
  const size_t shared_bytes =
      larger(p.stages * stage_bytes, shape.warps() * 8 * shape.octets * shape.result_pitch());

  const bool cuts = is_worth_cutting(p);
  p.teams = cuts ? larger(facts.sms * blocks_per_sm / p.team_size, 1) : p.sequences.lengths.cols;
  p.by_teams = Divisor(p.teams);
  p.rehearses = may_start_early(call) && p.teams * p.team_size <= facts.sms * blocks_per_sm;
  if (cuts) {
    const int64_t rows = p.teams > 1 ? p.part_row(p.teams, false, 0, 0) : 0;
    p.cuts = static_cast<Cut*>(call.take(p.teams * sizeof(Cut)));
    p.part_lses = static_cast<float*>(call.take(rows * sizeof(float)));
    p.part_values = static_cast<float4*>(call.take(rows * p.value_quads * sizeof(float4)));
  }
  const auto find = is_fp8(type) ? decode_kernel_for_fp8 : decode_kernel_for_16_bits;
  launch_kernel(find(type, index), {unsigned(p.teams * p.team_size), kDecodeThreads, shared_bytes},
                p, call);
  if (cuts) join_parts(p, call);
}

}  // namespace

void paged_attention(const PagedAttentionProblem& problem, Call& call) {
  const int shape = shape_for(problem);
  shape < 0 ? attend_without_tensor_cores(problem, call) : decode(problem, shape, call);
}

}  // namespace gk::cuda
