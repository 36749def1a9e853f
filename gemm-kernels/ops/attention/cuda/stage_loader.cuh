// Brings keys, values and queries to shared memory. Eight threads take a row, a line at a time, and
// a line's 16-byte pieces are swizzled by the row's number.
#pragma once

#include <type_traits>

#include "ops/attention/cuda/jobs.cuh"
#include "ptx/cache.cuh"
#include "ptx/shared.cuh"

namespace gk::cuda {

template <DType kType, int kIndex>
struct DecodeTraits {
  static constexpr DecodeShape kShape = kDecodeShapes[kIndex];
  static constexpr DType kCache = kType, kMath = kType == DType::bf16 ? kType : DType::f16;
  static constexpr int kBytes = size_of(kType);
  static constexpr int kSize = kShape.size, kValueSize = kShape.value_size, kOctets = kShape.octets;
  static constexpr int kColumnWarps = kShape.column_warps();
  static constexpr bool kLatent = kShape.is_latent();
  static constexpr int kPitch = kShape.pitch(kBytes), kQueryPitch = 2 * kSize;
  static constexpr int kValueOffset = kLatent ? 0 : kShape.key_pitch(kBytes);
  static constexpr int kTiles = kShape.tiles(kBytes), kStageKeys = kTiles * kTileKeys;
  static constexpr int kPositionOffset = kStageKeys * kPitch;
  static constexpr int kStageBytes = kShape.stage_bytes(kBytes);
  static constexpr int kResultPitch = kShape.result_pitch();

  static_assert(kStageBytes % kLineBytes == 0);
  static_assert(kShape.warps() * 8 * kOctets * kQueryPitch <= kStageBytes,
                "queries borrow a stage");
};

inline constexpr int kNoKey = -1;

GK_DEVICE uint32_t swizzled(int row, int byte) { return byte ^ row % 8 * 16; }

// What the row lacks becomes zeros, and so does a row that is not `wanted`: it may hold NaN. A
// rehearsal only asks L2 for it.
template <int kBytes, int kSize, bool kWhole>
GK_DEVICE void copy_row(uint32_t to, const Matrix& from, int64_t offset, bool wanted,
                        bool is_real) {
  using Bits = std::conditional_t<kBytes == 1, uint8_t, uint16_t>;
  const int row = threadIdx.x / 8, own = threadIdx.x % 8, size = wanted ? from.cols : 0;
  const Bits* first = static_cast<const Bits*>(from.data) + offset;
  if constexpr (kWhole) {
#pragma unroll
    for (int line = 0; line < kSize * kBytes; line += kLineBytes) {
      const int col = (line + 16 * own) / kBytes;
      if (line + kLineBytes > kSize * kBytes && col >= kSize) continue;
      ptx::copy_vector_or_zeros(to + line + swizzled(row, 16 * own), first + col,
                                col >= size || !is_real);
      ptx::prefetch_to_l2_if(first + col, col < size && !is_real);
    }
  } else {
#pragma unroll 1
    for (int col = own; col < kSize; col += 8) {
      ptx::shared_at<Bits>(to + swizzled(row, col * kBytes)) =
          col < size ? first[col * from.col_stride] : 0;
    }
  }
}

template <class T, bool kWhole>
GK_DEVICE void load_queries(const DecodeParams& p, const BlockRows& rows, uint32_t to,
                            bool is_real) {
#pragma unroll 1
  for (int row = threadIdx.x / 8; row < p.block_rows; row += kDecodeThreads / 8) {
    copy_row<2, T::kSize, kWhole>(to + row * T::kQueryPitch, p.q.first, rows.offset_in(p.q, p, row),
                                  row < rows.count, is_real);
  }
}

struct Keys {
  int sequence, kv_head;
  int first, end;
};

// The first of `keys`, as many as a stage holds. A thread has one key of each tile.
template <class T, bool kWhole>
GK_DEVICE void load_stage(const DecodeParams& p, const Keys& keys, uint32_t stage, bool is_real) {
  if (keys.first >= keys.end) return;
  constexpr int kBatch = kWhole ? T::kTiles : 1;
  const int row = threadIdx.x / 8;
  const Matrix& table = p.sequences.page_table;
  const auto entry_of = [&](int key) {
    return table.offset(0, keys.sequence, p.by_page_size.quotient(smaller(key, keys.end - 1)));
  };
#pragma unroll 1
  for (int first = 0; first < T::kTiles; first += kBatch) {
    const auto key_of = [&](int i) { return keys.first + (first + i) * kTileKeys + row; };
    int pages[kBatch];
    if (table.type == DType::i32) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        pages[i] = static_cast<const int32_t*>(table.data)[entry_of(key_of(i))];
    } else {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint64_t page = static_cast<const uint64_t*>(table.data)[entry_of(key_of(i))];
        pages[i] = smaller<uint64_t>(page, INT32_MAX);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int key = key_of(i), place = key - keys.first;
      if (key - row >= keys.end) break;
      const bool exists = key < keys.end && uint32_t(pages[i]) < uint32_t(p.sequences.pages);
      const uint32_t page = exists ? pages[i] : 0, slot = p.by_page_size.remainder(key);
      const uint32_t to = stage + place * T::kPitch;
      copy_row<T::kBytes, T::kSize, kWhole>(
          to, p.k.values.first, p.k.values.offset(page, slot, keys.kv_head), exists, is_real);
      if constexpr (!T::kLatent) {
        copy_row<T::kBytes, T::kSize, kWhole>(to + T::kValueOffset, p.v.values.first,
                                              p.v.values.offset(page, slot, keys.kv_head), exists,
                                              is_real);
      }
      if (threadIdx.x % 8 == 0)
        ptx::shared_at<int>(stage + T::kPositionOffset + 4 * place) = exists ? key : kNoKey;
    }
  }
  const int64_t next = entry_of(keys.first + T::kStageKeys + threadIdx.x);
  ptx::prefetch_to_l2(static_cast<const char*>(table.data) + next * size_of(table.type));
}

}  // namespace gk::cuda
