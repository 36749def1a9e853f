// The fast epilogue of the usual orientation. Each warp converts its 16 rows in registers, and
// hands them to the copy engine through a slot in shared memory.
#pragma once

#include "ops/gemm/hopper/row_epilogue.cuh"
#include "ops/gemm/hopper/stages.cuh"
#include "ptx/barrier.cuh"
#include "ptx/wgmma.cuh"

namespace gk::hopper {

// A warp's staging memory. A slot holds one part's 16 rows in 16 bits, or 8 of them in fp32, and
// the next warp's slot follows it.
template <class T>
struct Slots {
  uint32_t first;
  int count;
  int next = 0;

  GK_DEVICE bool must_wait() const { return next == 0; }
  GK_DEVICE uint32_t take() {
    const uint32_t slot = first + next * T::kWarps * T::kSlotBytes;
    next = next + 1 == count ? 0 : next + 1;
    return slot;
  }

  GK_DEVICE uint32_t acquire() {
    if (must_wait()) ptx::wait_for_store_reads();
    __syncwarp();
    return take();
  }
};

// The warp fetches each column's terms once, and shares them through the slot.
template <class T>
GK_DEVICE void apply_column_terms(const EpilogueParams& params, float (&sums)[T::kSums],
                                  uint32_t slot, int half, int group, int first_col, int lane) {
#pragma unroll 1
  for (int first = 0; first < T::kWidth; first += 32) {
    const int col = first + lane;
    ptx::shared_at<ColumnTerms>(slot + 8 * col) =
        column_terms(params, half, group, first_col + col);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < T::kSums; i += 4) apply_terms(slot + 16 * (i + lane % 4), sums + i, sums + i);
  __syncwarp();
}

template <class T, DType kType>
GK_DEVICE void stage_16bit(const float (&sums)[T::kSums], const StagedRows& rows, int lane) {
  const uint32_t address = rows.address + lane % 16 * rows.row_bytes + lane / 16 * 16;
  const auto pair = [&](int i) { return cuda::pack_16bit(kType, sums[i], sums[i + 1]); };
#pragma unroll
  for (int i = 0; i < T::kSums; i += 8) {
    ptx::store_fragments(address + 4 * i, pair(i), pair(i + 2), pair(i + 4), pair(i + 6));
  }
}

// The part is one block of 1 x 128 wide, and the four lanes of a quad hold one row of it.
template <class T>
GK_DEVICE void stage_quantized(const EpilogueParams& params, const float (&sums)[T::kSums],
                               const StagedRows& rows, int lane) {
  static_assert(T::kWidth == 128);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane / 4 + 8 * half;
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < T::kSums / 2; ++i)
      largest[i % 2] = cuda::larger_magnitude(largest[i % 2], sums[i / 2 * 4 + 2 * half + i % 2]);
    uint32_t amax = larger(bits_of(largest[0]), bits_of(largest[1]));
    amax = larger(amax, __shfl_xor_sync(~0u, amax, 1));
    amax = larger(amax, __shfl_xor_sync(~0u, amax, 2));
    const float scale = scale_for(amax, DType::e4m3), inverse = 1.0f / scale;
    if (lane % 4 == 0 && row < rows.count) {
      store_out_scale(params, rows.group, rows.first_row + row, rows.first_col, scale);
    }
#pragma unroll
    for (int j = 0; j < T::kWidth / 8; ++j) {
      const int i = 4 * j + 2 * half;
      ptx::shared_at<uint16_t>(rows.address + row * rows.row_bytes + 8 * j + 2 * (lane % 4)) =
          cuda::pack_fp8(DType::e4m3, sums[i] * inverse, sums[i + 1] * inverse);
    }
  }
}

// A box stops at the end of the output, but would run into the next group.
GK_DEVICE bool owns_box(const Params& params, bool has_all_rows) {
  return params.epilogue.has_out_map && (has_all_rows || !params.schedule.table.bands);
}

// The map's box is a little wider than a part. That pads the slot's rows against bank conflicts,
// and the copy engine drops the excess as out of bounds.
template <class T>
GK_DEVICE void store_slot(const Params& params, const StagedRows& rows, bool as_box, int lane,
                          bool adds = false) {
  const EpilogueParams& epilogue = params.epilogue;
  const int cols = smaller(T::kWidth, int(epilogue.out.cols) - rows.first_col);
  ptx::order_before_copy_engine();
  __syncwarp();
  if (!as_box || cols < T::kWidth) {
    store_rows(epilogue, rows, cols, lane, adds);
  } else if (ptx::elect_one()) {
    const int part = uint32_t(rows.first_col) / T::kWidth;
    const int batch = epilogue.out.batches > 1 ? rows.group : 0;
    adds ? ptx::add_box(params.out_map, rows.address, part, rows.first_row, batch)
         : ptx::store_box(params.out_map, rows.address, part, rows.first_row, batch);
  }
}

template <class T>
GK_DEVICE bool is_plain_swiglu(const EpilogueParams& epilogue) {
  return epilogue.is_swiglu && !epilogue.has_column_terms && epilogue.out.cols % T::kWidth == 0;
}

// What `finish_fragments` does for such a product with an FP8 result, in half the instructions.
template <class T>
GK_DEVICE void finish_plain_swiglu(const Params& params, const Sums<T>& sums, const Tile& tile,
                                   Seat seat) {
  const int count = smaller(tile.rows - 16 * seat.warp, 16);
  // The second block of a pair may lie past the last column.
  if (count <= 0 || tile.col >= int(params.epilogue.out.cols)) return;
  const uint32_t slot =
      Stages<T>(params.shared).operands + params.shared.staging + seat.warp * T::kSlotBytes;
  const StagedRows rows{slot,    T::kWidth + 16, count, tile.group, tile.row + 16 * seat.warp,
                        tile.col};
  ptx::wait_for_store_reads();
  __syncwarp();
  float values[T::kSums];
#pragma unroll
  for (int i = 0; i < T::kSums; ++i) values[i] = swiglu(sums[0][i], sums[1][i]);
  stage_quantized<T>(params.epilogue, values, rows, seat.lane);
  store_slot<T>(params, rows, owns_box(params, count == 16), seat.lane);
  ptx::commit_stores();
}

template <class T>
GK_DEVICE void finish_fragments(const Params& params, Sums<T>& sums, Slots<T>& slots,
                                const Tile& tile, Seat seat) {
  const EpilogueParams& epilogue = params.epilogue;
  constexpr bool kQuantizes = T::kGated && is_fp8(T::kTypeA);
  constexpr int kRowBytes = T::kWidth * (kQuantizes ? 1 : 2) + 16;
  const int count = smaller(tile.rows - 16 * seat.warp, 16);
  if (count <= 0) return;
  const bool as_box = owns_box(params, count == 16);

#pragma unroll
  for (int part = 0; part < T::kColumns / T::kWidth; ++part) {
    const int first_col = tile.col + part * T::kWidth;
    if (first_col >= epilogue.out.cols) break;
    if (slots.must_wait()) {
      if (part > 0) ptx::commit_stores();
      ptx::wait_for_store_reads();
      __syncwarp();
    }
    const StagedRows rows{slots.take(), kRowBytes, count, tile.group, tile.row + 16 * seat.warp,
                          first_col};
    if (epilogue.has_column_terms) {
#pragma unroll
      for (int half = 0; half < (T::kGated ? 2 : 1); ++half) {
        apply_column_terms<T>(epilogue, sums[part + half], rows.address, half, tile.group,
                              first_col, seat.lane);
      }
    }
    if constexpr (T::kGated) {
      with_gating(epilogue, [&](auto gate) {
#pragma unroll
        for (int i = 0; i < T::kSums; ++i) sums[0][i] = gate(sums[0][i], sums[1][i]);
      });
      // Columns past the end were never loaded, and must not reach the scale.
      const int cols = int(epilogue.out.cols) - first_col;
      if (cols < T::kWidth) {
#pragma unroll
        for (int i = 0; i < T::kSums; ++i) sums[0][i] = i / 4 * 8 < cols ? sums[0][i] : 0.0f;
      }
    }
    if constexpr (kQuantizes) {
      stage_quantized<T>(epilogue, sums[part], rows, seat.lane);
    } else if (epilogue.out.type == DType::bf16) {
      stage_16bit<T, DType::bf16>(sums[part], rows, seat.lane);
    } else {
      stage_16bit<T, DType::f16>(sums[part], rows, seat.lane);
    }
    store_slot<T>(params, rows, as_box, seat.lane);
  }
  ptx::commit_stores();
}

}  // namespace gk::hopper
