// The kernel for packed weights and many rows. All threads load a ring of stages. Each warp decodes
// 32 of the tile's weights, and multiplies them by all of its tokens.
#pragma once

#include "ops/gemm/decoding/fp8_feed.cuh"
#include "ops/gemm/portable/instances.h"
#include "ops/gemm/portable/split_k.cuh"
#include "ops/gemm/portable/stage_loaders.cuh"
#include "ptx/barrier.cuh"
#include "ptx/grid.cuh"
#include "ptx/order.cuh"

namespace gk::portable {

// Blackwell's instructions take no constants from memory, so the same code needs more registers.
#if __CUDA_ARCH__ >= 1000
inline constexpr bool kIsShortOfRegisters = true;
#else
inline constexpr bool kIsShortOfRegisters = false;
#endif

// Copies `kRows` rows of `kBytes` into a stage, with zeros past the end of each. `row_of` gets a
// copy's index and its row in the stage. Unlike a `StageLoader`, it keeps no addresses, for want of
// registers.
template <class T, int kRows, int kBytes>
struct RowCopies {
  static constexpr int kPieces = kBytes / 16, kRowsAtOnce = T::kThreads / kPieces,
                       kCount = kRows / kRowsAtOnce;
  static_assert(kRowsAtOnce % 8 == 0, "a thread's pieces must be swizzled alike");

  GK_DEVICE static void start(uint32_t target, const Rows& rows, int group, int first_byte,
                              auto row_of) {
    const uint32_t thread = ptx::thread_index(), row = thread / kPieces, piece = thread % kPieces;
    const int byte = first_byte + 16 * piece, bytes = min(max(rows.bytes - byte, 0), 16);
    const char* first = rows.at(group, 0) + uint32_t(byte);
    target += decoding::place_of<kBytes>(row, piece);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int source = row_of(i, row + i * kRowsAtOnce);
      ptx::copy_vector_of_line(target + i * kRowsAtOnce * kBytes,
                               ptx::step_from(first, source, rows.row_bytes),
                               T::kTransposed && source >= rows.count ? 0 : bytes);
    }
  }
};

// A stage holds the codes, then the tokens.
template <class T>
class CodeRing {
 public:
  GK_DEVICE CodeRing(const Params& p, const Tile& tile)
      : p_(p), tile_(tile), k_block_(tile.k_begin) {
#pragma unroll
    for (int i = 0; !T::kTransposed && i < Codes::kCount; ++i)
      weight_rows_[i] =
          p.weight_row(tile.col + ptx::thread_index() / Codes::kPieces + i * Codes::kRowsAtOnce);
#pragma unroll 1
    for (int slot = 0; slot < T::kStages - 1; ++slot) load(shared_memory() + slot * T::kStageBytes);
    ptx::wait_for_copies_but<T::kStages - 2>();
    __syncthreads();
  }

  GK_DEVICE uint32_t stage() const { return stage_; }

  // Once in each stage's turn. Afterwards the next stage is whole.
  GK_DEVICE void meet() {
    ptx::wait_for_copies_but<T::kStages - 3>();
    ptx::sync_from_anywhere();
    load(stage_ == shared_memory() ? last() : stage_ - T::kStageBytes);
  }

  GK_DEVICE void advance() {
    stage_ = stage_ == last() ? shared_memory() : stage_ + T::kStageBytes;
  }

 private:
  using Codes = RowCopies<T, T::kTransposed ? T::kStageCols : T::kWeights, T::kCodeRowBytes>;
  using Tokens = RowCopies<T, T::kTokens, kRowBytes>;

  GK_DEVICE static uint32_t last() { return shared_memory() + (T::kStages - 1) * T::kStageBytes; }

  GK_DEVICE void load(uint32_t stage) {
    if (k_block_ < tile_.k_end) {
      Codes::start(stage, p_.weights, tile_.group,
                   T::kTransposed ? tile_.col / (8 / T::kCodeBits) : k_block_ * T::kCodeRowBytes,
                   [&](int i, int row) -> int {
                     if (T::kTransposed) return k_block_ * T::kStageCols + row;
                     return kIsShortOfRegisters ? p_.weight_row(tile_.col + row) : weight_rows_[i];
                   });
      Tokens::start(stage + T::kCodeBytes, p_.tokens, tile_.group, k_block_ * kRowBytes,
                    [&](int, int row) { return tile_.row + smaller(row, tile_.rows - 1); });
    }
    ptx::commit_copies();
    ++k_block_;
  }

  const Params& p_;
  const Tile& tile_;
  int k_block_, weight_rows_[Codes::kCount];
  uint32_t stage_ = shared_memory();
};

// Sum i of a fragment belongs to token 2 * (lane % 4) + i % 2 and weight lane / 4 + 8 * (i / 2).
template <class T>
struct WarpColumns {
  static constexpr int kOctets = T::kTokens / 8;
  static constexpr DType kType = T::kTokenType;

  const Seat seat;
  const uint32_t token_place = ptx::held(
      T::kCodeBytes + swizzled(seat.lane / 16 * 8 + seat.lane % 8, seat.lane / 8 % 2), seat.lane);
  float sums[kOctets][T::kParts][4] = {};

  template <int kCount>
  GK_DEVICE void multiply_step(float (&products)[kCount][T::kParts][4], uint32_t stage, int step,
                               int first_octet, const uint32_t (&weights)[T::kParts][4]) const {
#pragma unroll
    for (int octet = 0; octet < kCount; octet += 2) {
      const uint4 four = ptx::load_fragments(((stage + token_place) ^ 32 * step) +
                                             8 * (first_octet + octet) * kRowBytes);
      const Word<kType> b[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 2 * T::kParts; ++i) {
        const uint32_t* own = weights[i / 2];
        const Word<kType> a[4] = {own[0], own[1], own[2], own[3]};
        multiply(products[octet + i % 2][i / 2], a, b + i % 2 * 2);
      }
    }
  }

  // Two warps share a tensor core. In step, both would leave it idle while they decode, so one of
  // them meets the others only once it has decoded.
  GK_DEVICE void multiply_in_16_bits(auto& feed, CodeRing<T>& ring, int stages) {
    constexpr bool kLags = T::kThreads > 128 && !(kIsShortOfRegisters && T::kCodeBits == 8);
    // Hidden from the compiler, which would otherwise interleave the chunks and spill.
    const int lag = kLags ? ptx::held(seat.warp / plan::kSchedulersPerSm * 2) : 0;
    const auto multiply_stage = [&](int turn, bool) {
      if (lag == 0) ring.meet();
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk) {
        decoding::Fragments<T, 2> weights;
        feed.read(ring.stage(), chunk);
        feed.decode(turn, chunk, weights);
        if (lag == chunk + 1) ring.meet();
#pragma unroll
        for (int step = 0; step < 2; ++step)
          multiply_step(sums, ring.stage(), 2 * chunk + step, 0, weights[step]);
      }
      ring.advance();
    };
    feed.for_each_stage(stages, multiply_stage);
  }

  // FP8 tensor cores accumulate with few bits, so each stage's products start from zero.
  GK_DEVICE void multiply_in_fp8(auto& feed, CodeRing<T>& ring, int stages, int zero) {
    constexpr int kBatch = 4;
#pragma unroll 1
    for (; stages > 0; --stages, ring.advance()) {
      ring.meet();
      decoding::Fragments<T, 4> weights;
      float factors[2 * T::kParts];
      feed.prepare();
      feed.decode(ring.stage(), weights, factors);
#pragma unroll
      for (int first = 0; first < kOctets; first += kBatch) {
        ptx::divide_schedule(zero);
        float products[kBatch][T::kParts][4] = {};
#pragma unroll
        for (int step = 0; step < 4; ++step)
          multiply_step(products, ring.stage(), step, first, weights[step]);
#pragma unroll
        for (int j = 0; j < kBatch * T::kParts * 4; ++j) {
          const int octet = j / 4 / T::kParts, part = j / 4 % T::kParts, i = j % 4;
          float& sum = sums[first + octet][part][i];
          sum = __fmaf_rn(products[octet][part][i], factors[2 * part + i / 2], sum);
        }
      }
    }
  }

  GK_DEVICE void stage_sums(const Params& p, const Tile& tile, uint32_t staged, int pass) const {
    const uint32_t thread = ptx::thread_index(), first = thread % 4 * 2;
    staged += first * T::kStagedRowBytes + 4 * (thread / 32 * 32 + thread % 32 / 4);
#pragma unroll
    for (int j = 0; j < 2 * kOctets; ++j) {
      const int token = j / 2 * 8 + j % 2, row = token + first;
      if (token / T::kStagedTokens != pass) continue;
      const float scale = is_fp8(kType) ? scale_or_one(p.token_scales, tile.group,
                                                       tile.row + min(row, tile.rows - 1))
                                        : 1.0f;
#pragma unroll
      for (int i = 0; i < 2 * T::kParts; ++i) {
        ptx::shared_at<float>(staged + token % T::kStagedTokens * T::kStagedRowBytes + 32 * i) =
            sums[j / 2][i / 2][i % 2 * 2 + j % 2] * scale;
      }
    }
  }
};

template <class T, class Feed>
GK_DEVICE void multiply_decoded(const Params& p, const Tile& tile, WarpColumns<T>& warp) {
  Feed feed(p.decoding, {tile.group, tile.k_begin * T::kStageCols, 32 * warp.seat.warp, 8},
            warp.seat.lane, [&](int row) {
              return T::kTransposed ? tile.col + row : p.weight_row(tile.col + row);
            });
  CodeRing<T> ring(p, tile);
  if constexpr (is_fp8(T::kTokenType)) {
    warp.multiply_in_fp8(feed, ring, tile.k_end - tile.k_begin, p.decoding.zero);
  } else {
    warp.multiply_in_16_bits(feed, ring, tile.k_end - tile.k_begin);
  }
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, kIsShortOfRegisters ? 1 : T::kBlocksPerSm)
    decoding_product(const __grid_constant__ Params p) {
  static_assert(T::kStagedTokens * T::kStagedRowBytes <= T::kStages * T::kStageBytes);
  ptx::wait_for_predecessor();
  ptx::admit_successor();
  Tile tile;
  for (uint32_t item = blockIdx.x; p.schedule.find(item, 0, tile); item += gridDim.x) {
    p.schedule.set_k_range(tile, blockIdx.y);
    // Known to be the same in all lanes, these stay in uniform registers.
    tile = {ptx::held(tile.group), ptx::held(tile.row),     ptx::held(tile.rows),
            ptx::held(tile.col),   ptx::held(tile.k_begin), ptx::held(tile.k_end)};
    WarpColumns<T> warp;
    const auto multiply = [&]<class Feed>() { multiply_decoded<T, Feed>(p, tile, warp); };
    if constexpr (is_fp8(T::kTokenType)) {
      decoding::with_fp8_feed<T>(p.decoding, multiply);
    } else {
      decoding::with_feed<T>(p.decoding, multiply);
    }
#pragma unroll
    for (int first = 0; first < T::kTokens; first += T::kStagedTokens) {
      if (first >= tile.rows) break;
      __syncthreads();
      warp.stage_sums(p, tile, shared_memory(), first / T::kStagedTokens);
      __syncthreads();
      const int rows = smaller(tile.rows - first, T::kStagedTokens);
      finish_part<T>(p, {tile.group, tile.row + first, rows, tile.col}, shared_memory());
    }
    __syncthreads();
  }
}

template <DType kType>
struct DecodingKernels {
  template <class T>
  static constexpr bool kHas = T::kDecodes && T::kTokenType == kType;
  template <class T>
  static constexpr auto of = decoding_product<T>;
};

template <DType kType>
const void* decoding_kernel_of(int index) {
  return find_kernel<DecodingKernels<kType>>(index);
}

}  // namespace gk::portable
