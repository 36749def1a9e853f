// The main loop for many rows. All threads load a ring of stages, and each warp multiplies its part
// of the tile. Every instance sums in the same order, so this loop is batch-invariant.
#pragma once

#include "portable/parts.cuh"
#include "ptx/barrier.cuh"
#include "ptx/cache.cuh"
#include "ptx/order.cuh"

namespace gk::portable {

inline constexpr int kStages = plan::PortableInstance::kStages, kRowBytes = plan::kStageBytesOfK;

// Any eight rows have each of their 16-byte pieces in a different bank.
GK_DEVICE uint32_t swizzled(int row, int piece) { return row * kRowBytes + 16 * (piece ^ row % 8); }

// Copies one operand's part of each stage, with zeros past the end of K. In place of rows that do
// not exist it takes the last one, which spares each copy a test.
template <class T, int kRows>
struct StageLoader {
  static constexpr int kRowsAtOnce = T::kThreads / 8, kCopies = kRows / kRowsAtOnce;

  const char* sources[kCopies];

  GK_DEVICE StageLoader(const Rows& rows, int group, int first, int end) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      sources[i] = rows.at(group, smaller<int>(first + threadIdx.x / 8 + i * kRowsAtOnce, end - 1));
  }

  GK_DEVICE void load(uint32_t stage, int k_block, int end_byte) const {
    const uint32_t first = stage + swizzled(threadIdx.x / 8, threadIdx.x % 8);
    const uint32_t byte = k_block * kRowBytes + threadIdx.x % 8 * 16;
    const int bytes = min(max(end_byte - int(byte), 0), 16);
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      ptx::copy_vector_async(first + i * kRowsAtOnce * kRowBytes, sources[i] + byte, bytes);
  }
};

// For 16-bit weights that lie as [K, N]: squares of 64 by 64, one after the other.
template <class T>
struct SquareLoader {
  const Rows& rows;
  const char* source;
  int bytes_left;  // of a row, from this thread's first piece on

  GK_DEVICE SquareLoader(const Rows& all, int group, int first, int) : rows(all) {
    const int byte = 2 * first + threadIdx.x % 8 * 16;
    source = rows.at(group, 0) + byte;
    bytes_left = rows.bytes - byte;
  }

  GK_DEVICE void load(uint32_t stage, int k_block, int end_byte) const {
    const uint32_t first = stage + swizzled(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
    for (int row = 0; row < T::kWeights; row += T::kThreads / 8) {
      const int k = 64 * k_block + threadIdx.x / 8 + row % 64, across = row / 64 * kRowBytes;
      ptx::copy_vector_async(first + row * kRowBytes, source + k * rows.row_bytes + across,
                             2 * k < end_byte ? min(max(bytes_left - across, 0), 16) : 0);
    }
  }
};

GK_DEVICE float select(bool first, float one, float other) { return first ? one : other; }

// A thread brings one row's scales, a stage ahead. The tokens' come first in each set. There is no
// branch on their type, so that all this can go between the products.
template <class T>
struct ScaleLoader {
  static constexpr int kSetBytes = 4 * T::kThreads, kBytes = T::kScaleSets * kSetBytes;

  const char* first;
  int64_t block_bytes;
  DType type;
  int shift;
  uint32_t bytes[T::kScaleSets], halves[T::kScaleSets], words[T::kScaleSets];

  GK_DEVICE ScaleLoader(const Params& p, const Tile& tile) {
    const auto point_at = [&](const Scales& scales, int row) {
      type = scales.type;
      const int size = size_of(type);
      first = static_cast<const char*>(scales.data) + scales.offset(tile.group, row, 0) * size;
      block_bytes = scales.col_stride * size;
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
#pragma unroll
    for (int set = 0; set < T::kScaleSets; ++set) {
      const uint32_t block = smaller(128 * k_block + 32 * set, k - 1) >> shift;
      const char* address = first + block * block_bytes;
      bytes[set] = ptx::load_or_zero<uint8_t>(address, type == DType::e8m0);
      halves[set] = ptx::load_or_zero<uint16_t>(address, type == DType::f16 || type == DType::bf16);
      words[set] = ptx::load_or_zero<uint32_t>(address, type == DType::f32);
    }
  }

  GK_DEVICE void store(uint32_t sets) const {
#pragma unroll
    for (int set = 0; set < T::kScaleSets; ++set) {
      using enum DType;
      const float narrow = select(type == e8m0, cuda::factor_of(e8m0, bytes[set]), 1.0f);
      const float half = select(type == f16, cuda::factor_of(f16, halves[set]),
                                float_of(halves[set] << 16 | words[set]));
      ptx::shared_at<float>(sets + set * kSetBytes + 4 * threadIdx.x) =
          select(type == e8m0 || type == none, narrow, half);
    }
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

  template <DType kType>
  GK_DEVICE void load_weights(Word<kType> (&words)[2 * kAcross], uint32_t stage, int step) const {
#pragma unroll
    for (int i = 0; i < 2 * kAcross; i += 4) {
      const uint4 four = two_weights(stage, step, i / 4);
      words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
  }

  template <DType kTokens, DType kWeights>
  GK_DEVICE static void multiply_step(typename T::Product (&products)[kAcross][4], uint4 tokens,
                                      const Word<kWeights> (&weights)[2 * kAcross]) {
    const Word<kTokens> a[4] = {tokens.x, tokens.y, tokens.z, tokens.w};
#pragma unroll
    for (int j = 0; j < kAcross; ++j) multiply(products[j], a, weights + 2 * j);
  }

  // `meanwhile` is told how many quarters of the stage are under way.
  template <DType kTokens, DType kWeights>
  GK_DEVICE void multiply_stage(uint32_t stage, uint32_t scales, int zero, auto meanwhile) {
    if constexpr (T::kScaleSets == 0) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        Word<kWeights> weights[2 * kAcross];
        load_weights(weights, stage, step);
#pragma unroll
        for (int down = 0; down < kDown; ++down)
          multiply_step<kTokens, kWeights>(sums[down], tokens(stage, step, down), weights);
        meanwhile(step + 1);
      }
    } else {
#pragma unroll
      for (int set = 0; set < T::kScaleSets; ++set)
        multiply_set<kTokens, kWeights>(stage, set, scales + 4 * set * T::kThreads, zero,
                                        meanwhile);
    }
  }

  // FP8 tensor cores accumulate with few bits, so a scaled product starts from zero and is then
  // added in fp32. Each 16 tokens are loaded, multiplied and added in three turns, which overlap.
  template <DType kTokens, DType kWeights>
  GK_DEVICE void multiply_set(uint32_t stage, int set, uint32_t scales, int zero, auto meanwhile) {
    constexpr int kSteps = 4 / T::kScaleSets;
    Word<kWeights> weights[kSteps][2 * kAcross];
    uint4 fragments[2][kSteps];
    typename T::Product products[2][kAcross][4];
    float2 columns[kAcross];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      fragments[0][step] = tokens(stage, set + step, 0);
      load_weights(weights[step], stage, set + step);
    }
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      const int weight = first_weight + 8 * j + 2 * seat.quarter;
      columns[j] = ptx::shared_at<float2>(scales + 4 * (T::kTokens + weight));
    }
#pragma unroll
    for (int down = 0; down < kDown; ++down) {
      if (down > 0) add_scaled(down - 1, products[1 - down % 2], scales, columns);
#pragma unroll
      for (int i = 0; i < 4 * kAcross; ++i) products[down % 2][i / 4][i % 4] = 0;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (down + 1 < kDown) fragments[1 - down % 2][step] = tokens(stage, set + step, down + 1);
        multiply_step<kTokens, kWeights>(products[down % 2], fragments[down % 2][step],
                                         weights[step]);
      }
      if (down + 1 == kDown) add_scaled(down, products[down % 2], scales, columns);
      const bool divides = kSteps > 1 && down + 1 < kDown;
      if (divides) {
        for (auto& four : products[down % 2]) ptx::pin(four);
        if (down > 0)
          for (auto& four : sums[down - 1]) ptx::pin(four);
      }
#pragma unroll
      for (int step = 1; step <= kSteps; ++step) {
        const int begun = set * kDown + down * kSteps + step;
        if (begun % kDown == 0) meanwhile(begun / kDown);
      }
      if (divides) {
        if (down < 2) ptx::divide_schedule(zero & 1 << down);
      }
    }
  }

  GK_DEVICE void add_scaled(int down, const typename T::Product (&products)[kAcross][4],
                            uint32_t scales, const float2 (&columns)[kAcross]) {
    const uint32_t first = scales + 4 * (first_token + 16 * down + seat.row);
    const float rows[2] = {ptx::shared_at<float>(first), ptx::shared_at<float>(first + 32)};
#pragma unroll
    for (int i = 0; i < 4 * kAcross; ++i) {
      const float scale = __fmul_rn(rows[i / 2 % 2], i % 2 ? columns[i / 4].y : columns[i / 4].x);
      float& sum = sums[down][i / 4][i % 4];
      sum = __fmaf_rn(float(products[i / 4][i % 4]), scale, sum);
    }
  }

  template <DType kOne, DType kOther>
  GK_DEVICE void multiply_either(const Params& p, auto... arguments) {
    const bool weights_are_one = p.weights.type == kOne;
    if (p.tokens.type == kOne) {
      weights_are_one ? multiply_stage<kOne, kOne>(arguments...)
                      : multiply_stage<kOne, kOther>(arguments...);
    } else {
      weights_are_one ? multiply_stage<kOther, kOne>(arguments...)
                      : multiply_stage<kOther, kOther>(arguments...);
    }
  }

  GK_DEVICE void multiply_any(const Params& p, auto... arguments) {
    using enum DType;
    if constexpr (T::kOperands == Operands::e4m3) {
      multiply_stage<e4m3, e4m3>(arguments...);
    } else if constexpr (T::kOperands == Operands::fine_fp8) {
      multiply_either<e4m3, e5m2>(p, arguments...);
    } else if constexpr (T::kOperands == Operands::integers) {
      multiply_either<i8, u8>(p, arguments...);
    } else if constexpr (T::kOperands == Operands::fine_integers) {
      multiply_stage<i8, i8>(arguments...);
    } else {
      p.tokens.type == bf16 ? multiply_stage<bf16, bf16>(arguments...)
                            : multiply_stage<f16, f16>(arguments...);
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
  using Weights =
      std::conditional_t<WarpTile<T>::kByK, SquareLoader<T>, StageLoader<T, T::kWeights>>;
  WarpTile<T> warp;
  const StageLoader<T, T::kTokens> tokens(p.tokens, tile.group, tile.row, tile.row + tile.rows);
  const Weights weights(p.weights, tile.group, tile.col, p.weights.count);
  Scales scales(p, tile);
  const int end_byte = smaller(tile.k_end * kRowBytes, p.tokens.bytes);
  const auto stage_at = [](int slot) { return shared_memory() + slot * T::kStageBytes; };
  const auto scales_at = [&](int slot) { return stage_at(kStages) + slot * Scales::kBytes; };
  const auto load_weights = [&](int slot, int k_block) {
    weights.load(stage_at(slot) + T::kTokens * kRowBytes, k_block, end_byte);
  };
  const auto load_tokens = [&](int slot, int k_block) {
    tokens.load(stage_at(slot), k_block, end_byte);
    ptx::commit_copies();
  };
  // Afterwards the next stage is whole, and no warp reads operands of the one before.
  const auto meet = [] {
    ptx::wait_for_copies_but<kStages - 2>();
    ptx::sync_from_anywhere();
  };
  // Two warps share a tensor core. In step, both would leave it idle while they begin a stage, so
  // one of them meets the others before its last quarter.
  const bool lags =
      T::kScaleSets == 1 && T::kThreads > 128 && warp.seat.warp >= 4 && !(p.flags & 1);

  scales.fetch(tile.k_begin, p.k);
#pragma unroll
  for (int slot = 0; slot < kStages - 1; ++slot)
    load_weights(slot, tile.k_begin + slot), load_tokens(slot, tile.k_begin + slot);
  scales.store(scales_at(0));
  scales.fetch(tile.k_begin + 1, p.k);
  if (lags) meet();

  int slot = 0, free_slot = kStages - 1;
#pragma unroll 1
  for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block) {
    const int next_slot = slot == kStages - 1 ? 0 : slot + 1;
    if (!lags) meet();
    const auto load_ahead = [&](int quarters) {
      if (quarters == 2) {
        load_weights(free_slot, k_block + kStages - 1);
      } else if (quarters == 3) {
        load_tokens(free_slot, k_block + kStages - 1);
        scales.store(scales_at(next_slot));
        if (lags) meet();
      } else if (quarters == 4) {
        scales.fetch(k_block + 2, p.k);
      }
    };
    if (warp.first_token < tile.rows) {
      warp.multiply_any(p, stage_at(slot), scales_at(slot), p.prefetch_slices, load_ahead);
    } else {
      load_ahead(2), load_ahead(3), load_ahead(4);
    }
    free_slot = slot, slot = next_slot;
  }
  if (!lags) meet();
  ptx::wait_for_copies();  // of zeros
  __syncthreads();
  warp.stage_sums(stage_at(0));
}

}  // namespace gk::portable
