// The kernel for few rows, whose work is one read of the weights. A block takes 16 tokens by 32 or
// 48 weights, and its warps take the slices of K in turn, so that even a small N keeps many loads
// in flight.
#include "ops/gemm/portable/epilogue.cuh"
#include "ops/gemm/portable/instances.h"
#include "ops/gemm/portable/packed_slices.cuh"
#include "ptx/grid.cuh"
#include "ptx/order.cuh"

namespace gk::portable {
namespace {

constexpr int kLineBytes = 128;

// Where the warps' own memory begins.
template <class T>
GK_DEVICE uint32_t warp_memory() {
  return shared_memory() + T::kTableBytes;
}

template <class T, int kOctets>
GK_DEVICE auto slices_of(const Params& p, const Tile& tile, Seat seat, uint32_t memory) {
  if constexpr (T::kPacked) {
    return PackedSlices<T, kOctets>(p, tile, seat, memory);
  } else {
    return PlainSlices<T, kOctets>(p, tile, seat);
  }
}

// Asks L2 for a byte every `step` of the first `bytes` in each of a tile's rows of weights.
template <class T, class Address>
GK_DEVICE void prefetch_rows(const Params& p, const Tile& tile, int bytes, int step,
                             Address start_of) {
#pragma unroll 1
  for (uint32_t i = threadIdx.x;; i += blockDim.x) {
    const int row = i % T::kWeights, byte = i / T::kWeights * step;
    if (byte >= bytes) return;
    ptx::prefetch_to_l2(start_of(p.weight_row(tile.col + row)) + byte);
  }
}

// Runs while the predecessor does. L2 is coherent, so this is safe even if that writes the weights.
template <class T>
GK_DEVICE void prefetch_tile(const Params& p, const Tile& tile) {
  if (p.prefetch_slices == 0) return;
  const int bytes = p.prefetch_slices * (blockDim.x / 32) * kSliceBytes;
  prefetch_rows<T>(p, tile, smaller(p.weights.bytes, bytes), T::kPacked ? kLineBytes : kSliceBytes,
                   [&](int row) { return p.weights.at(tile.group, row); });
  // Row-major scales would otherwise come from memory a few bytes at a time.
  const auto whole_rows = [&](const ScaleRows& all) {
    if (!all.data || all.col_bytes > sizeof(float)) return;
    const char* first = all.data + tile.group * all.batch_bytes;
    prefetch_rows<T>(
        p, tile, ((p.k - 1) >> all.col_shift) * all.col_bytes + 1, kLineBytes,
        [&](int row) { return step_from(first, block_of_row<T>(all, row), all.row_bytes); });
  };
  if constexpr (T::kPacked) {
    whole_rows(p.weight_scale_rows);
    if (DecoderOf<T>::kHasZeroPoints) whole_rows(p.decoding.zero_points);
  }
}

// Warps that run in step all queue for L1 at once, and then all leave it idle.
GK_DEVICE void stagger(int warp, uint32_t cycles) {
  if (warp < plan::kSchedulersPerSm || cycles == 0) return;
  const uint32_t start = clock();
  while (uint32_t(clock()) - start < cycles) {
  }
}

// Leaves the warp's share of the sums in its own memory.
template <class T, int kOctets>
GK_DEVICE void multiply_streamed(const Params& p, const Tile& tile, bool is_first) {
  const Seat seat;
  const uint32_t memory = ptx::held(warp_memory<T>() + seat.warp * T::kWarpBytes);
  const auto slices = slices_of<T, kOctets>(p, tile, seat, memory);
  const int count = ceil_div(p.weights.bytes, kSliceBytes), warps = blockDim.x / 32;
  const uint64_t policy =
      p.weights_read_once ? ptx::evict_first_policy() : ptx::evict_normal_policy();
  SliceSums<T, kOctets> sums = {};
  if (is_first) {
    ptx::wait_for_predecessor();
    ptx::admit_successor();
    if (T::kPacked) stagger(seat.warp, p.stagger_cycles);
  }

  slices.sum(count, warps, policy, sums);

  __syncwarp();
  const uint32_t first = memory + 2 * seat.quarter * T::kStagedRowBytes + 4 * seat.row;
#pragma unroll
  for (int row = 0; row < T::kLaneWeights; ++row) {
#pragma unroll
    for (int col = 0; col < 2 * kOctets; ++col) {
      ptx::shared_at<typename T::Sum>(first + (col / 2 * 8 + col % 2) * T::kStagedRowBytes +
                                      32 * row) = sums[row / 2][col / 2][row % 2 * 2 + col % 2];
    }
  }
}

template <class T>
__global__ void __launch_bounds__(32 * T::kMostWarps, T::kPacked ? 1 : 0)
    streamed_product(const __grid_constant__ Params p) {
  static_assert(T::kTokens == 16);
  const int warp = Seat().warp;
  // The levels run on past the argument's last whole line.
  __syncthreads_or(ptx::touch_argument<sizeof p, 8>(&p, warp) |
                   (T::kTableBytes > 0 && p.decoding.levels[15] != 0));
  if (!p.schedule_is_early) ptx::wait_for_predecessor();
  Tile tile;
  for (uint32_t item = blockIdx.x; p.schedule.find(item, 0, tile); item += gridDim.x) {
    const bool is_first = item == blockIdx.x;
    if (is_first) prefetch_tile<T>(p, tile);
    if constexpr (T::kTableBytes > 0) {
      if (is_first) DecoderOf<T>::write_table(p, warp);
    }
    if (!is_first || T::kTableBytes > 0) __syncthreads();
    tile.rows <= 8 ? multiply_streamed<T, 1>(p, tile, is_first)
                   : multiply_streamed<T, 2>(p, tile, is_first);
    __syncthreads();
    finish_tile<T>(p, tile, StagedSums<T>{warp_memory<T>(), int(blockDim.x / 32)});
  }
  ptx::wait_for_predecessor();
}

struct Kernels {
  template <class T>
  static constexpr bool kHas = T::kStreamed;
  template <class T>
  static constexpr auto of = streamed_product<T>;
};

}  // namespace

const void* streamed_kernel_of(int index) { return find_kernel<Kernels>(index); }

}  // namespace gk::portable
