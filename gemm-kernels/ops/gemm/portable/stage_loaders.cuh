// How the threads of the tiled kernel fill a stage: tokens first, then weights, and scales apart.
#pragma once

#include "ops/gemm/portable/parts.cuh"
#include "ptx/cache.cuh"

namespace gk::portable {

inline constexpr int kRowBytes = plan::kStageBytesOfK;

// Any eight rows have each of their 16-byte pieces in a different bank.
GK_DEVICE uint32_t swizzled(int row, int piece) { return row * kRowBytes + 16 * (piece ^ row % 8); }

// A thread's first 16 bytes in a stage, and in a row of the operand.
struct Piece {
  uint32_t place = ptx::held(swizzled(threadIdx.x / 8, threadIdx.x % 8), threadIdx.x);
  uint32_t byte = ptx::held(threadIdx.x % 8 * 16, threadIdx.x);
};

// Copies one operand's part of each stage, with zeros past the end of K. `row_of` gives the
// operand's row for each of the stage's, and one that exists, which spares each copy a test.
template <class T, int kRows>
struct StageLoader {
  static constexpr int kRowsAtOnce = T::kThreads / 8, kCopies = kRows / kRowsAtOnce;

  const char* sources[kCopies];

  GK_DEVICE StageLoader(const Rows& rows, int group, auto row_of) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      sources[i] = rows.at(group, row_of(threadIdx.x / 8 + i * kRowsAtOnce));
  }

  GK_DEVICE void load(uint32_t stage, Piece own, int k_block, int end_byte) const {
    const uint32_t first = stage + own.place;
    const uint32_t byte = k_block * kRowBytes + own.byte;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const uint32_t target = first + i * kRowsAtOnce * kRowBytes;
      if constexpr (T::kLean) {
        ptx::copy_vector_or_zeros(target, sources[i] + byte, byte >= end_byte);
      } else {
        ptx::copy_vector_async(target, sources[i] + byte, min(max(end_byte - int(byte), 0), 16));
      }
    }
  }
};

// For 16-bit weights that lie as [K, N]: squares of 64 by 64, one after the other.
template <class T>
struct SquareLoader {
  const Rows& rows;
  const char* source;
  int bytes_left;  // of a row, from this thread's first piece on

  GK_DEVICE SquareLoader(const Rows& all, int group, int first) : rows(all) {
    const int byte = 2 * first + threadIdx.x % 8 * 16;
    source = rows.at(group, 0) + byte;
    bytes_left = rows.bytes - byte;
  }

  GK_DEVICE void load(uint32_t stage, Piece own, int k_block, int end_byte) const {
    const uint32_t first = stage + own.place;
#pragma unroll
    for (int row = 0; row < T::kWeights; row += T::kThreads / 8) {
      const int k = 64 * k_block + threadIdx.x / 8 + row % 64, across = row / 64 * kRowBytes;
      ptx::copy_vector_async(first + row * kRowBytes, source + k * rows.row_bytes + across,
                             2 * k < end_byte ? min(max(bytes_left - across, 0), 16) : 0);
    }
  }
};

// 8-bit weights that lie as [K, N] are staged in panels of 128 by 64. `piece` counts 16 weights.
// The eight values of k that one fragment is loaded from, 0 1 4 5 8 9 12 13, meet in no bank.
GK_DEVICE uint32_t in_panels(int k, int piece) {
  return piece / 4 * 64 * kRowBytes + 64 * k + 16 * (piece % 4 ^ k / 4 % 4);
}

template <class T>
struct PanelLoader {
  static constexpr int kPieces = T::kWeights / 16, kRowsAtOnce = T::kThreads / kPieces;
  static_assert(kRowsAtOnce % 16 == 0, "a thread's pieces must be swizzled alike");

  const Rows& rows;
  const char* source;
  int bytes;  // of this thread's pieces

  GK_DEVICE PanelLoader(const Rows& all, int group, int first) : rows(all) {
    const int byte = first + threadIdx.x % kPieces * 16;
    source = rows.at(group, 0) + byte;
    bytes = min(max(rows.bytes - byte, 0), 16);
  }

  GK_DEVICE void load(uint32_t stage, Piece, int k_block, int end_byte) const {
    const uint32_t first = stage + in_panels(threadIdx.x / kPieces, threadIdx.x % kPieces);
#pragma unroll
    for (int row = 0; row < kRowBytes; row += kRowsAtOnce) {
      const int k = kRowBytes * k_block + threadIdx.x / kPieces + row;
      ptx::copy_vector_async(first + 64 * row, source + k * rows.row_bytes,
                             k < end_byte ? bytes : 0);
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
  const uint32_t place = ptx::held(4 * threadIdx.x, threadIdx.x);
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
      const int col = tile.col + own - T::kTokens;
      point_at(p.weight_scales,
               T::kTransposed ? smaller(col, p.weights.bytes - 1) : p.weight_row(col));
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
      ptx::shared_at<float>(sets + set * kSetBytes + place) =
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

}  // namespace gk::portable
