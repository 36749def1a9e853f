// Tensor cores multiply bf16 pieces whose sum is each value, which is as accurate as fp32.
#include "ops/mhc/cuda/panels.cuh"
#include "ops/mhc/cuda/project.h"
#include "ptx/cache.cuh"
#include "ptx/mma.cuh"

namespace gk::cuda {
namespace {

constexpr int kTokens = 16;  // of a tile
// A warp has two strips of 32 columns. A lane has one chunk of a strip's row, which it feeds to two
// multiplications: any order of the columns serves, if both sides share it.
constexpr int kStrips = 2, kStripCols = 4 * kChunk;
constexpr int kMixTiles = kMixes / 8;
constexpr int kMostPieces = 3;
constexpr int kTileSums = kTokens * kSaved;
static_assert(kPanelWarps * kStrips * kStripCols == kPanelCols);

template <DType kType>
struct Layout {
  static constexpr int kBytes = size_of(kType);
  // The padding puts the chunks that two neighbouring rows give to 8 lanes in different banks.
  static constexpr int kRowBytes = kPanelCols * kBytes + (kBytes == 2 ? 64 : 16);
  static constexpr int kStages = kPanelStages<kBytes>, kStageBytes = kTokens * kRowBytes;
  static constexpr int kRingBytes = kStages * kStageBytes;
  static constexpr int kBlocksPerSm = kType == DType::bf16 ? 2 : 1;
};

// One is written while the other is added up.
using WarpSums = float[2][kPanelWarps][kTileSums];

struct ProjectParams {
  Matrix streams, fn;
  bool fn_has_whole_chunks;
  Panels panels;
  float* sums;
};

// A chunk as bf16 pieces, from the largest. Three hold any fp32 value, and two any fp16 value.
template <int kPieces>
struct Pieces {
  uint32_t words[kPieces][kChunk / 2];

  GK_DEVICE static Pieces of(Chunk rest) {
    Pieces pieces;
#pragma unroll
    for (auto& piece : pieces.words) {
#pragma unroll
      for (int i = 0; i < kChunk / 2; ++i) {
        piece[i] = pack_16bit(DType::bf16, rest.values[2 * i], rest.values[2 * i + 1]);
        rest.values[2 * i] -= __uint_as_float(piece[i] << 16);
        rest.values[2 * i + 1] -= __uint_as_float(piece[i] & 0xffff0000u);
      }
    }
    return pieces;
  }
};

using Weights = Pieces<kMostPieces>[kStrips][kMixTiles];

// This lane's row in a fragment, and the place of its first chunk in the panel.
GK_DEVICE int lane_row() { return threadIdx.x % 32 / 4; }
GK_DEVICE int lane_col() {
  return threadIdx.x / 32 * kStrips * kStripCols + threadIdx.x % 4 * kChunk;
}

GK_DEVICE Place weight_place(const Panels& panels, int strip, int tile) {
  return {panels.stream(), 8 * tile + lane_row(),
          panels.first_col() + lane_col() + strip * kStripCols};
}

template <class Source>
GK_DEVICE void load_weights(const Source& fn, const Panels& panels, Weights& weights) {
  typename Source::Fetched fetched[kStrips * kMixTiles];
#pragma unroll
  for (int i = 0; i < kStrips * kMixTiles; ++i)
    fetched[i] = fn.fetch(weight_place(panels, i / kMixTiles, i % kMixTiles));
#pragma unroll
  for (int i = 0; i < kStrips * kMixTiles; ++i)
    weights[i / kMixTiles][i % kMixTiles] = Pieces<kMostPieces>::of(fn.unpack(fetched[i]));
}

// With few tokens `fn` is nearly all that is read, and it can be on its way before they are ready.
GK_DEVICE void prefetch_weights(const Matrix& fn, const Panels& panels) {
#pragma unroll
  for (int i = 0; i < kStrips * kMixTiles; ++i) {
    const Place at = weight_place(panels, i / kMixTiles, i % kMixTiles);
    const int64_t bytes = fn.offset(at.batch, at.row, at.col) * size_of(fn.type);
    if (at.col < fn.cols) ptx::prefetch_to_l2(static_cast<const char*>(fn.data) + bytes);
  }
}

template <DType kType>
GK_DEVICE auto read_chunk(uint32_t address, float& squares) {
  const auto packed = ptx::shared_at<PackedChunk<Layout<kType>::kBytes>>(address);
  const Chunk chunk = packed.unpack(kType);
  add_products(squares, chunk, chunk);
  if constexpr (kType == DType::bf16) {
    return Pieces<1>{{{packed.words[0], packed.words[1], packed.words[2], packed.words[3]}}};
  } else {
    return Pieces < kType == DType::f16 ? 2 : kMostPieces > ::of(chunk);
  }
}

// Leaves out the products of pieces that lie below fp32's last bit, and starts with the smallest.
template <int kPieces>
GK_DEVICE void multiply(float (&products)[kMixTiles][4], const Pieces<kPieces>& upper,
                        const Pieces<kPieces>& lower,
                        const Pieces<kMostPieces> (&weights)[kMixTiles]) {
#pragma unroll
  for (int depth = kMostPieces - 1; depth >= 0; --depth) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (piece > depth) continue;
#pragma unroll
      for (int word = 0; word < kChunk / 2; word += 2) {
        const uint4 a = {upper.words[piece][word], lower.words[piece][word],
                         upper.words[piece][word + 1], lower.words[piece][word + 1]};
#pragma unroll
        for (int tile = 0; tile < kMixTiles; ++tile) {
          const auto& b = weights[tile].words[depth - piece];
          ptx::multiply_fragments<DType::bf16, DType::bf16>(products[tile], a,
                                                            uint2{b[word], b[word + 1]});
        }
      }
    }
  }
}

// A warp's sums for the tile at `address`.
template <DType kType>
GK_DEVICE void sum_tile(uint32_t address, const Weights& weights, float (&sums)[kTileSums]) {
  using L = Layout<kType>;
  float products[kMixTiles][4] = {}, squares[2] = {};
  address += lane_row() * L::kRowBytes + lane_col() * L::kBytes;
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip, address += kStripCols * L::kBytes) {
    const auto upper = read_chunk<kType>(address, squares[0]);
    const auto lower = read_chunk<kType>(address + 8 * L::kRowBytes, squares[1]);
    multiply(products, upper, lower, weights[strip]);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* of_token = sums + (lane_row() + 8 * half) * kSaved;
    squares[half] += __shfl_xor_sync(kAllLanes, squares[half], 1);
    squares[half] += __shfl_xor_sync(kAllLanes, squares[half], 2);
    if (threadIdx.x % 4 == 0) of_token[0] = squares[half];
#pragma unroll
    for (int i = 0; i < 2 * kMixTiles; ++i)
      of_token[1 + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2] = products[i / 2][2 * half + i % 2];
  }
}

GK_DEVICE void write_tile(const ProjectParams& p, int64_t tile,
                          const float (&of_warps)[kPanelWarps][kTileSums]) {
  const int64_t tokens = p.streams.batches, first = tile * kTokens;
  const int count = smaller<int64_t>(tokens - first, kTokens) * kSaved;
  float* sums = p.sums + (p.panels.panel() * tokens + first) * kSaved;
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += kPanelThreads) {
    float sum = 0.0f;
#pragma unroll
    for (int warp = 0; warp < kPanelWarps; ++warp) sum += of_warps[warp][i];
    sums[i] = sum;
  }
}

template <DType kType>
__global__ void __launch_bounds__(kPanelThreads, Layout<kType>::kBlocksPerSm)
    project_panels(const __grid_constant__ ProjectParams p) {
  using L = Layout<kType>;
  ptx::admit_successor();
  if (p.panels.walker() == 0) prefetch_weights(p.fn, p.panels);
  ptx::wait_for_predecessor();

  const PanelLoader<L::kBytes, kTokens, L::kRowBytes> loader(p.streams, p.panels.stream(),
                                                             p.panels.first_col());
  auto& warp_sums = ptx::shared_at<WarpSums>(ptx::dynamic_shared() + L::kRingBytes);
  Weights weights;
  int64_t last_tile = -1;
  int side = 0;
  walk_tiles<L::kStages, L::kStageBytes>(
      p.panels, [&](uint32_t address, int64_t tile) { loader.copy(address, tile); },
      [&] {
        if (!p.fn_has_whole_chunks) return load_weights(StridedSource{p.fn}, p.panels, weights);
        if (p.fn.type == DType::f32) return load_weights(WholeSource<4>{p.fn}, p.panels, weights);
        load_weights(WholeSource<2>{p.fn}, p.panels, weights);
      },
      [&](uint32_t address, int64_t tile) {
        // Writing a tile one turn late lets the ring's barrier serve for the warps' sums too.
        if (last_tile >= 0) write_tile(p, last_tile, warp_sums[side]);
        side ^= 1, last_tile = tile;
        sum_tile<kType>(address, weights, warp_sums[side][threadIdx.x / 32]);
      });
  __syncthreads();
  write_tile(p, last_tile, warp_sums[side]);
}

template <DType kType>
PanelSums project_as(const Matrix& streams, const Matrix& fn, Call& call) {
  constexpr size_t kSharedBytes = Layout<kType>::kRingBytes + sizeof(WarpSums);
  const Panels panels(streams, kTokens, kSharedBytes, Layout<kType>::kBlocksPerSm, call);
  float* sums = take_array<float>(call, panels.count * streams.batches * kSaved);
  launch_kernel(
      project_panels<kType>, {panels.blocks(), kPanelThreads, kSharedBytes},
      ProjectParams{with_aligned_rows(streams, call), fn, has_whole_chunks(fn), panels, sums},
      call);
  return {sums, panels.count};
}

}  // namespace

PanelSums project(const Matrix& streams, const Matrix& fn, Call& call) {
  if (streams.cols == 0) return {};
  if (streams.type == DType::bf16) return project_as<DType::bf16>(streams, fn, call);
  if (streams.type == DType::f16) return project_as<DType::f16>(streams, fn, call);
  return project_as<DType::f32>(streams, fn, call);
}

}  // namespace gk::cuda
