// The kernel for few rows, whose work is one read of the weights. A block takes 16 tokens by 32
// weights, and its warps take the slices of K in turn, so that even a small N keeps many loads in
// flight.
#include "portable/epilogue.cuh"
#include "portable/four_bit.cuh"
#include "portable/instances.h"
#include "ptx/grid.cuh"

namespace gk::portable {
namespace {

constexpr int kMostThreads = 32 * plan::PortableInstance::kMostWarps;

template <class T>
constexpr bool kHasTable = T::kOperands == Operands::four_bit;

// Where the warps' own memory begins.
template <class T>
GK_DEVICE uint32_t warp_memory() {
  return shared_memory() + (kHasTable<T> ? plan::PortableInstance::kLevelBytes : 0);
}

template <class T, int kOctets>
GK_DEVICE auto slices_of(const Params& p, const Tile& tile, Seat seat, uint32_t memory) {
  if constexpr (T::kFourBit) {
    using Decoder =
        std::conditional_t<kHasTable<T>, TableDecoder<T::kTokenType>, WholeDecoder<T::kTokenType>>;
    return FourBitSlices<T, kOctets, Decoder>(p, tile, seat, memory);
  } else {
    return PlainSlices<T, kOctets>(p, tile, seat);
  }
}

// Runs while the predecessor does. L2 is coherent, so this is safe even if that writes the weights.
template <class T>
GK_DEVICE void prefetch_weights(const Params& p, const Tile& tile) {
  const int rows = smaller(p.weights.count - tile.col, T::kWeights), warps = blockDim.x / 32;
  const int bytes = smaller(p.weights.bytes, p.prefetch_slices * warps * kSliceBytes);
  if (p.flags & 4) {
    const int row = threadIdx.x % 32;
    for (int byte = threadIdx.x / 32 * 64; byte < bytes && row < rows; byte += warps * 64)
      ptx::prefetch_to_l2(p.weights.at(tile.group, tile.col + row) + byte);
  } else if (threadIdx.x < rows && bytes > 0)
    ptx::prefetch_bytes(p.weights.at(tile.group, tile.col + threadIdx.x), bytes);
  const ScaleRows& scales = p.weight_scale_rows;
  if (T::kFourBit && p.flags & 8 && scales.data) {
    const uint32_t own[1] = {
        uint32_t(smaller<int>(tile.col + threadIdx.x % 32, p.weights.count - 1))};
    for (int k = threadIdx.x / 32 * 2048; k < p.k; k += warps * 2048)
      ptx::prefetch_to_l2(scales_at(scales, tile.group, own, k)(0));
  }
}

// Leaves the warp's share of the sums in its own memory.
template <class T, int kOctets>
GK_DEVICE void multiply_streamed(const Params& p, const Tile& tile, bool is_first) {
  const Seat seat;
  const uint32_t memory = warp_memory<T>() + seat.warp * T::kWarpBytes;
  const auto slices = slices_of<T, kOctets>(p, tile, seat, memory);
  const int count = ceil_div(p.weights.bytes, kSliceBytes), warps = blockDim.x / 32;
  const uint64_t policy = p.weights_read_once && !(p.flags & 2) ? ptx::evict_first_policy()
                                                                : ptx::evict_normal_policy();
  SliceSums<T, kOctets> sums = {};
  typename decltype(slices)::Fetched even = {}, odd = {};
  if (is_first) {
    ptx::wait_for_predecessor();
    if (!(p.flags & 1)) ptx::admit_successor();
  }

  // A warp cannot wait for some of its loads and not for later ones, so it must wait for a slice
  // before it asks for the next. A test that seems to need the slice holds the compiler to that.
  const uint32_t zero = uint32_t(p.k) >> 31;
  const char* ahead = p.weights.at(tile.group, smaller(tile.col + seat.lane, p.weights.count - 1));
  const auto step = [&](int slice, const auto& own, auto& next, int buffer) {
    if constexpr (T::kFourBit) ptx::wait_for_copies(), __syncwarp();
    if (slice + warps < count + int(own.weights[0].x & zero))
      slices.fetch(next, slice + warps, 1 - buffer, policy);
    const int far = slice + (p.flags >> 4) * warps;
    if (p.flags >> 4 && far < count) ptx::prefetch_to_l2(ahead + far * kSliceBytes);
    slices.add(own, buffer, sums);
  };
  if (seat.warp < count) slices.fetch(even, seat.warp, 0, policy);
#pragma unroll 1
  for (int slice = seat.warp; slice < count; slice += 2 * warps) {
    step(slice, even, odd, 0);
    if (slice + warps >= count) break;
    step(slice + warps, odd, even, 1);
  }
  if (p.flags & 1) ptx::admit_successor();

  __syncwarp();
  const uint32_t first = memory + 2 * seat.quarter * T::kStagedRowBytes + 4 * seat.row;
#pragma unroll
  for (int row = 0; row < kLaneWeights; ++row) {
#pragma unroll
    for (int col = 0; col < 2 * kOctets; ++col) {
      ptx::shared_at<typename T::Sum>(first + (col / 2 * 8 + col % 2) * T::kStagedRowBytes +
                                      32 * row) = sums[row / 2][col / 2][row % 2 * 2 + col % 2];
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kMostThreads) streamed_product(const __grid_constant__ Params p) {
  static_assert(T::kTokens == 16 && T::kWeights == 8 * kLaneWeights);
  if constexpr (kHasTable<T>) TableDecoder<T::kTokenType>::write_table(p);
  if (!p.schedule_is_early) ptx::wait_for_predecessor();
  Tile tile;
  for (uint32_t item = blockIdx.x; p.schedule.find(item, 0, tile); item += gridDim.x) {
    const bool is_first = item == blockIdx.x;
    if (is_first) prefetch_weights<T>(p, tile);
    __syncthreads();
    tile.rows <= 8 ? multiply_streamed<T, 1>(p, tile, is_first)
                   : multiply_streamed<T, 2>(p, tile, is_first);
    __syncthreads();
    finish_tile<T>(p, tile, warp_memory<T>(), blockDim.x / 32);
  }
  ptx::wait_for_predecessor();
}

template <int kIndex = 0>
const void* find(int index) {
  if constexpr (kIndex < plan::kPortableCount) {
    if constexpr (Traits<kIndex>::kStreamed) {
      if (index == kIndex) return reinterpret_cast<const void*>(streamed_product<Traits<kIndex>>);
    }
    return find<kIndex + 1>(index);
  }
  return nullptr;
}

}  // namespace

const void* streamed_kernel_of(int index) { return find(index); }

}  // namespace gk::portable
