// The main loop for many rows. All threads load a ring of stages, and each warp multiplies its part
// of the tile. Every instance sums in the same order, so this loop is batch-invariant.
#pragma once

#include "portable/parts.cuh"

namespace gk::portable {

inline constexpr int kStages = plan::PortableInstance::kStages, kRowBytes = plan::kStageBytesOfK;

// Any eight rows have each of their 16-byte pieces in a different bank.
GK_DEVICE uint32_t swizzled(int row, int piece) { return row * kRowBytes + 16 * (piece ^ row % 8); }

// Copies one operand's part of each stage, with zeros past the operand's ends. Weights that lie as
// [K, N] make squares of 64 by 64, one after the other.
template <class T, int kRows, bool kByK>
struct StageLoader {
  static constexpr int kRowsAtOnce = T::kThreads / 8;

  const char* source;
  const int64_t& row_bytes;
  int rows_left, bytes_left;  // from this thread's first piece on

  GK_DEVICE StageLoader(const Rows& rows, const Tile& tile, int first, int count)
      : row_bytes(rows.row_bytes) {
    const int row = (kByK ? 64 * tile.k_begin : first) + threadIdx.x / 8;
    const int byte = (kByK ? 2 * first : tile.k_begin * kRowBytes) + threadIdx.x % 8 * 16;
    source = rows.at(tile.group, row) + byte;
    rows_left = (kByK ? rows.count : first + count) - row;
    bytes_left = rows.bytes - byte;
  }

  GK_DEVICE void load_next(uint32_t stage) {
    const uint32_t first = stage + swizzled(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce) {
      const int down = kByK ? row % 64 : row, across = kByK ? row / 64 * kRowBytes : 0;
      const int bytes = down < rows_left ? min(max(bytes_left - across, 0), 16) : 0;
      ptx::copy_vector_async(first + row * kRowBytes, source + down * row_bytes + across, bytes);
    }
    source += kByK ? 64 * row_bytes : kRowBytes;
    kByK ? rows_left -= 64 : bytes_left -= kRowBytes;
  }
};

// A thread brings one row's scales, a stage ahead. The tokens' come first in each set.
template <class T>
struct ScaleLoader {
  static constexpr int kSetBytes = 4 * T::kThreads, kBytes = T::kScaleSets * kSetBytes;

  const char* first;
  int64_t block_bytes;
  DType type;
  int shift;
  RawScales<T::kScaleSets> raw;

  GK_DEVICE ScaleLoader(const Params& p, const Tile& tile) {
    const auto point_at = [&](const Scales& scales, int row) {
      type = scales.type;
      first =
          static_cast<const char*>(scales.data) + scales.offset(tile.group, row, 0) * size_of(type);
      block_bytes = scales.col_stride * size_of(type);
      shift = smaller(scales.col_shift, 31);
    };
    const int own = threadIdx.x;
    if (own < T::kTokens) {
      point_at(p.token_scales, tile.row + smaller(own, tile.rows - 1));
    } else {
      point_at(p.weight_scales, smaller(tile.col + own - T::kTokens, p.weights.count - 1));
    }
  }

  GK_DEVICE void fetch(int k_block, int k) {
    raw.load(type, [&](int set) {
      return first + (smaller(128 * k_block + 32 * set, k - 1) >> shift) * block_bytes;
    });
  }

  GK_DEVICE void store(uint32_t sets) const {
    float scales[T::kScaleSets];
    raw.convert(type, scales);
#pragma unroll
    for (int set = 0; set < T::kScaleSets; ++set)
      ptx::shared_at<float>(sets + set * kSetBytes + 4 * threadIdx.x) = scales[set];
  }
};

template <>
struct ScaleLoader<void> {
  static constexpr int kBytes = 0;

  GK_DEVICE ScaleLoader(const Params&, const Tile&) {}
  GK_DEVICE void fetch(int, int) {}
  GK_DEVICE void store(uint32_t) const {}
};

// A warp's part of a tile: half the tokens, by 32 weights.
template <class T>
struct WarpTile {
  static constexpr int kDown = T::kTokens / 2 / 16, kAcross = 4;  // in fragments
  static constexpr bool kByK = T::kOperands == Operands::floats_by_k;

  const Seat seat;
  const int first_token = seat.warp / (T::kWeights / 32) * (T::kTokens / 2);
  const int first_weight = seat.warp % (T::kWeights / 32) * 32;
  typename T::Sum sums[kDown][kAcross][4] = {};

  // A step is 32 bytes of K.
  GK_DEVICE uint4 tokens(uint32_t stage, int step, int down) const {
    const uint32_t first = swizzled(first_token + seat.lane % 16, seat.lane / 16) ^ 32 * step;
    return ptx::load_fragments(stage + first + 16 * down * kRowBytes);
  }

  GK_DEVICE uint4 two_weights(uint32_t stage, int step, int pair) const {
    const int lane = seat.lane;
    stage += T::kTokens * kRowBytes;
    if constexpr (kByK) {
      const uint32_t first =
          swizzled(first_weight / 64 * 64 + lane % 16, first_weight % 64 / 8 + lane / 16);
      return ptx::load_fragments<true>(stage + (first ^ 32 * pair) + 16 * step * kRowBytes);
    } else {
      const uint32_t first = swizzled(first_weight + lane / 16 * 8 + lane % 8, lane / 8 % 2);
      return ptx::load_fragments(stage + (first ^ 32 * step) + 16 * pair * kRowBytes);
    }
  }

  // FP8 tensor cores accumulate with few bits, so a scaled product starts from zero and is then
  // added in fp32. Going down the tokens lets those additions overlap the next products.
  template <DType kTokens, DType kWeights>
  GK_DEVICE void multiply_stage(uint32_t stage, uint32_t scales) {
    constexpr int kSteps = T::kScaleSets == 1 ? 4 : 1;
#pragma unroll
    for (int first = 0; first < 4; first += kSteps, scales += 4 * T::kThreads) {
      uint4 weights[kSteps][kAcross / 2];
#pragma unroll
      for (int i = 0; i < kSteps * kAcross / 2; ++i)
        weights[i / 2][i % 2] = two_weights(stage, first + i / 2, i % 2);
      const auto accumulate = [&](int down, typename T::Product(&products)[kAcross][4]) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const uint4 a = tokens(stage, first + step, down);
#pragma unroll
          for (int j = 0; j < kAcross; ++j) {
            const uint4 b = weights[step][j / 2];
            multiply<kTokens, kWeights>(products[j], a, j % 2 ? uint2{b.z, b.w} : uint2{b.x, b.y});
          }
        }
      };
#pragma unroll
      for (int down = 0; down < kDown; ++down) {
        if constexpr (T::kScaleSets == 0) {
          accumulate(down, sums[down]);
        } else {
          typename T::Product products[kAcross][4] = {};
          accumulate(down, products);
          add_scaled(down, products, scales);
        }
      }
    }
  }

  GK_DEVICE void add_scaled(int down, const typename T::Product (&products)[kAcross][4],
                            uint32_t scales) {
    const uint32_t of_tokens = scales + 4 * (first_token + 16 * down + seat.row);
    const uint32_t of_weights = scales + 4 * (T::kTokens + first_weight + 2 * seat.quarter);
    const float rows[2] = {ptx::shared_at<float>(of_tokens), ptx::shared_at<float>(of_tokens + 32)};
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      const float2 columns = ptx::shared_at<float2>(of_weights + 32 * j);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = __fmul_rn(rows[i / 2], i % 2 ? columns.y : columns.x);
        sums[down][j][i] = __fmaf_rn(float(products[j][i]), scale, sums[down][j][i]);
      }
    }
  }

  template <DType kOne, DType kOther>
  GK_DEVICE void multiply_either(const Params& p, uint32_t stage, uint32_t scales) {
    const bool weights_are_one = p.weights.type == kOne;
    if (p.tokens.type == kOne) {
      weights_are_one ? multiply_stage<kOne, kOne>(stage, scales)
                      : multiply_stage<kOne, kOther>(stage, scales);
    } else {
      weights_are_one ? multiply_stage<kOther, kOne>(stage, scales)
                      : multiply_stage<kOther, kOther>(stage, scales);
    }
  }

  GK_DEVICE void multiply_any(const Params& p, uint32_t stage, uint32_t scales) {
    using enum DType;
    if constexpr (T::kOperands == Operands::e4m3) {
      multiply_stage<e4m3, e4m3>(stage, scales);
    } else if constexpr (T::kOperands == Operands::fine_fp8) {
      multiply_either<e4m3, e5m2>(p, stage, scales);
    } else if constexpr (T::kOperands == Operands::integers) {
      multiply_either<i8, u8>(p, stage, scales);
    } else if constexpr (T::kOperands == Operands::fine_integers) {
      multiply_stage<i8, i8>(stage, scales);
    } else {
      p.tokens.type == bf16 ? multiply_stage<bf16, bf16>(stage, scales)
                            : multiply_stage<f16, f16>(stage, scales);
    }
  }

  GK_DEVICE void stage_sums(uint32_t staged) const {
    using Two = std::conditional_t<std::is_integral_v<typename T::Sum>, int2, float2>;
    staged += (first_token + seat.row) * T::kStagedRowBytes + 4 * (first_weight + 2 * seat.quarter);
#pragma unroll
    for (int row = 0; row < 2 * kDown; ++row) {
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        const auto* two = sums[row / 2][j] + row % 2 * 2;
        ptx::shared_at<Two>(staged + 8 * row * T::kStagedRowBytes + 32 * j) = {two[0], two[1]};
      }
    }
  }
};

// Leaves the tile's sums at the start of shared memory.
template <class T>
GK_DEVICE void multiply_tiled(const Params& p, const Tile& tile) {
  static_assert(T::kTokens * T::kStagedRowBytes <= kStages * T::kStageBytes);
  using Scales = ScaleLoader<std::conditional_t<T::kScaleSets == 0, void, T>>;
  WarpTile<T> warp;
  StageLoader<T, T::kTokens, false> tokens(p.tokens, tile, tile.row, tile.rows);
  StageLoader<T, T::kWeights, WarpTile<T>::kByK> weights(p.weights, tile, tile.col,
                                                         p.weights.count - tile.col);
  Scales scales(p, tile);
  const uint32_t ring = shared_memory(), scale_ring = ring + kStages * T::kStageBytes;
  const int count = tile.k_end - tile.k_begin;
  const auto load = [&](int index, int slot) {
    if (index < count) {
      tokens.load_next(ring + slot * T::kStageBytes);
      weights.load_next(ring + slot * T::kStageBytes + T::kTokens * kRowBytes);
    }
    ptx::commit_copies();
  };

  scales.fetch(tile.k_begin, p.k);
#pragma unroll 1
  for (int index = 0; index < kStages - 1; ++index) load(index, index);
#pragma unroll 1
  for (int index = 0, slot = 0; index < count; ++index, slot = slot == kStages - 1 ? 0 : slot + 1) {
    const uint32_t own_scales = scale_ring + index % 2 * Scales::kBytes;
    scales.store(own_scales);
    ptx::wait_for_copies_but<kStages - 2>();
    __syncthreads();  // this stage is whole, and every warp has left the one before
    scales.fetch(tile.k_begin + index + 1, p.k);
    load(index + kStages - 1, slot == 0 ? kStages - 1 : slot - 1);
    if (warp.first_token < tile.rows)
      warp.multiply_any(p, ring + slot * T::kStageBytes, own_scales);
  }
  __syncthreads();
  warp.stage_sums(ring);
}

}  // namespace gk::portable
