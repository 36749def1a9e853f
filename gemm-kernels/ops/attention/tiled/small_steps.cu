// The small kernels before and after a tiled pass.
#include "core/activation.h"
#include "device/chunk.cuh"
#include "device/collective.cuh"
#include "device/runtime.h"
#include "ops/attention/cuda/heads.cuh"
#include "ops/attention/tiled/params.h"
#include "ptx/grid.cuh"

namespace gk::cuda::tiled {
namespace {

constexpr int kThreads = 256, kLanesOfRow = 8, kRowsAtOnce = kThreads / kLanesOfRow;

template <int kBytes>
GK_DEVICE PackedChunk<kBytes>& chunk_of(const Matrix& head, int col) {
  return static_cast<PackedChunk<kBytes>*>(head.data)[col / kChunk];
}

struct CopyParams {
  Tokens from, to;
  Tiling tiling;      // of outer, tokens by heads, and one column
  bool widens_whole;  // FP8 to 16 bits, both in whole chunks
};

__global__ void __launch_bounds__(kThreads) copy_heads(const CopyParams p) {
  ptx::admit_successor();
  const Place at = p.tiling.place(blockIdx.x, threadIdx.x / kLanesOfRow, 0);
  ptx::wait_for_predecessor();
  const int64_t token = at.row / p.to.heads(), head = at.row % p.to.heads();
  if (token >= p.to.first.batches) return;
  const Matrix from = p.from.head_at(p.from.offset(at.batch, token, head));
  const Matrix to = p.to.head_at(p.to.offset(at.batch, token, head));
  const int lane = threadIdx.x % kLanesOfRow;
  if (p.widens_whole) {
    for (int col = lane * kChunk; col < to.cols; col += kLanesOfRow * kChunk)
      chunk_of<2>(to, col) =
          PackedChunk<2>::pack(to.type, chunk_of<1>(from, col).unpack(from.type));
  } else {
    for (int col = lane; col < to.cols; col += kLanesOfRow)
      set_element(to, col, col < from.cols ? element(from, col) : 0.0f);
  }
}

// A block has one tile of one head, and a thread 8 columns of 16 keys.
__global__ void __launch_bounds__(kThreads)
    write_value_tiles(const __grid_constant__ TileValuesParams p) {
  ptx::admit_successor();
  ptx::wait_for_predecessor();
  const ValueTiles& to = p.tiles;
  const int head = blockIdx.x % int(p.values.heads()), tile = blockIdx.x / int(p.values.heads());
  const Tiles tiles{p.problem, true, to.keys};
  const int sequence = tiles.sequence_of(tile), pieces = to.keys / 16;
  const TokenSpan span = p.problem.keys_of(sequence);
  const int piece = threadIdx.x % pieces, first_col = threadIdx.x / pieces * kChunk;
  const int64_t first = int64_t{tile - tiles.first_of(sequence)} * to.keys;
  if (first >= span.count) return;

  const int64_t own = first + 16 * piece;
  const int keys = first_col < p.values.size() ? smaller<int64_t>(span.count - own, 16) : 0;
  const char* from = static_cast<const char*>(p.values.first.data) +
                     p.values.offset(span.outer, span.first + own, head) + first_col;
  uint2 rows[16] = {};
#pragma unroll
  for (int key = 0; key < 16; ++key) {
    if (key < keys)
      rows[key] = *reinterpret_cast<const uint2*>(from + key * p.values.first.batch_stride);
  }
  const int first_line = first_col % to.lines(), place = first_col / to.lines() * pieces + piece;
  uint4* lines = reinterpret_cast<uint4*>(to.at(head, tile) + first_line * kLineBytes);
#pragma unroll
  for (int col = 0; col < kChunk; ++col) {
    const auto pair = [&](int key) {  // of this column and its neighbour
      const uint2 a = rows[key], b = rows[key + 1];
      return __byte_perm(col < 4 ? a.x : a.y, col < 4 ? b.x : b.y, col & 2 ? 0x7362 : 0x5140);
    };
    const auto four = [&](int key) {
      return __byte_perm(pair(key), pair(key + 8), col & 1 ? 0x7632 : 0x5410);
    };
    lines[8 * col + (place ^ col)] = {four(0), four(2), four(4), four(6)};
  }
}

__global__ void clear_counter(uint32_t* counter) {
  ptx::admit_successor();
  ptx::wait_for_predecessor();
  *counter = 0;
}

// A block has one tile of one head, and fills the rows that no query has too.
__global__ void __launch_bounds__(kThreads, 1) write_terms(const __grid_constant__ TermsParams p) {
  ptx::admit_successor();
  ptx::wait_for_predecessor();
  const AttentionProblem& problem = p.problem;
  const int head = blockIdx.x % int(problem.q.heads()), tile = blockIdx.x / int(problem.q.heads());
  const Tiles tiles{problem, false, kTermRows};
  const int sequence = tiles.sequence_of(tile), lane = threadIdx.x % kLanesOfRow;
  const TokenSpan span = problem.queries_of(sequence);
  const int64_t first = int64_t{tile - tiles.first_of(sequence)} * kTermRows;
#pragma unroll
  for (int down = 0; down < kTermRows; down += kRowsAtOnce) {
    const int row = down + threadIdx.x / kLanesOfRow;
    const auto head_of = [&](const Tokens& all) {
      return all.head_at(all.offset(span.outer, span.first + first + row, head));
    };
    const bool exists = first + row < span.count;
    float delta = 0.0f;
    for (int col = lane * kChunk; exists && col < p.out.size(); col += kLanesOfRow * kChunk) {
      const Chunk out = chunk_of<2>(head_of(p.out), col).unpack(p.out.first.type);
      const Chunk d_out = chunk_of<2>(head_of(p.d_out), col).unpack(p.out.first.type);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) delta = fmaf(out.values[i], d_out.values[i], delta);
    }
#pragma unroll
    for (int distance = 1; distance < kLanesOfRow; distance *= 2)
      delta += __shfl_xor_sync(kAllLanes, delta, distance);
    if (lane > 0) continue;
    const float lse = exists ? element(head_of(problem.lse), 0) : -INFINITY;
    if (exists && p.d_lse.present()) delta -= element(head_of(p.d_lse), 0);
    p.terms[head * p.terms_of_a_head + tile * kTermRows + row] =
        lse == -INFINITY ? Terms{INFINITY, 0.0f} : Terms{lse * kLog2E, delta};
  }
}

__global__ void __launch_bounds__(kThreads) sum_for_sinks(const __grid_constant__ TermsParams p) {
  __shared__ float of_warps[kThreads / 32];
  ptx::admit_successor();
  ptx::wait_for_predecessor();
  const float sink = kLog2E * element(p.problem.sinks, blockIdx.x);
  const Terms* terms = p.terms + blockIdx.x * p.terms_of_a_head;
  float sum = 0.0f;
  for (int64_t i = threadIdx.x; i < p.terms_of_a_head; i += kThreads)
    sum -= two_to_the(sink - terms[i].lse) * terms[i].delta;
  for (int distance = 1; distance < 32; distance *= 2)
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kThreads / 32; ++warp) sum += of_warps[warp];
  set_element(p.d_sinks, blockIdx.x, sum);
}

}  // namespace

void copy_tokens(const Tokens& from, const Tokens& to, const Call& call) {
  if (to.count() == 0 || to.heads() == 0) return;
  const auto is_whole = [](const Tokens& all) {
    return has_whole_chunks(all.first) && all.outer_stride % kChunk == 0;
  };
  const Tiling tiling(to.outer, to.first.batches * to.heads(), 1, kRowsAtOnce, 1);
  const bool widens = is_fp8(from.first.type) && size_of(to.first.type) == 2 &&
                      from.size() == to.size() && is_whole(from) && is_whole(to);
  launch_kernel(copy_heads, {tiling.blocks(), kThreads}, CopyParams{from, to, tiling, widens},
                call);
}

void tile_values(const TileValuesParams& params, const Call& call) {
  const unsigned blocks = params.tiles.of_a_head * params.values.heads();
  const unsigned threads = params.tiles.bytes() / (16 * kChunk);
  if (blocks > 0) launch_kernel(write_value_tiles, {blocks, threads}, params, call);
}

void clear(uint32_t* counter, const Call& call) {
  launch_kernel(clear_counter, {1, 1, kRoomForSuccessor}, counter, call);
}

void compute_terms(const TermsParams& params, const Call& call) {
  const unsigned heads = params.problem.q.heads(), tiles = params.terms_of_a_head / kTermRows;
  if (heads == 0) return;
  if (tiles > 0) launch_kernel(write_terms, {heads * tiles, kThreads}, params, call);
  if (params.d_sinks.present()) launch_kernel(sum_for_sinks, {heads, kThreads}, params, call);
}

}  // namespace gk::cuda::tiled
