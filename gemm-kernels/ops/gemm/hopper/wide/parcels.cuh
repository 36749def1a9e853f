// Plain 16-bit results leave in parcels: one part of one warpgroup. The warpgroup only packs its
// parcel into shared memory. A warp of its own does all that would keep the tensor cores waiting:
// the fence, the copy engine, and the columns' terms.
#pragma once

#include "ops/gemm/hopper/column_terms.cuh"
#include "ops/gemm/hopper/wide/tile_queue.cuh"

namespace gk::hopper {

// A warpgroup's place for a parcel: swizzled boxes of 64 by 64. While it is free, it holds the next
// parcel's column terms, once for each warp.
template <class T>
struct ParcelPlace {
  static constexpr int kBoxBytes = 64 * 128, kWarpBytes = 16 * 128;

  // The terms of eight columns lie where those columns' results of the warp's first four rows go.
  GK_DEVICE static uint32_t terms_of(uint32_t warp_rows, int eight, int within) {
    const int row = within / 2;
    return warp_rows + eight / 64 * kBoxBytes + 128 * row + (eight % 64 / 8 ^ row) * 16 +
           within % 2 * sizeof(ColumnTerms);
  }

  uint32_t boxes, free, packed;

  GK_DEVICE ParcelPlace(const Params& params, int warpgroup) {
    const uint32_t memory = Stages<T>(params.shared).operands;
    boxes = memory + params.shared.staging + warpgroup * T::kParcelBytes;
    free = memory + params.shared.queues + plan::kQueueBytes + 16 * warpgroup;
    packed = free + 8;
  }

  GK_DEVICE void init() const { ptx::init_barrier(free, 1), ptx::init_barrier(packed, 4); }
};

// By each warp that multiplies.
template <class T>
class ParcelPacker {
 public:
  GK_DEVICE ParcelPacker(const Params& params, int warp)
      : epilogue_(params.epilogue),
        place_(params, warp / 4),
        rows_(place_.boxes + warp % 4 * ParcelPlace<T>::kWarpBytes) {}

  GK_DEVICE void pack(const float (&sums)[T::kSums]) {
    const int lane = ptx::lane_index();
    const uint32_t first = rows_ + lane % 16 * 128 + (lane / 16 ^ lane % 8) * 16;
    const bool is_bf16 = epilogue_.out.type == DType::bf16;
    ptx::wait(place_.free, phase_);
    if (epilogue_.has_column_terms) {
      pack_with_terms(sums, first, lane);
    } else if (is_bf16) {
#pragma unroll
      for (int i = 0; i < T::kSums; i += 8) pack_eight(DType::bf16, sums + i, first, i);
    } else {
#pragma unroll
      for (int i = 0; i < T::kSums; i += 8) pack_eight(DType::f16, sums + i, first, i);
    }
    hand_over();
  }

  // For a parcel that has no row in use.
  GK_DEVICE void skip() {
    ptx::wait(place_.free, phase_);
    hand_over();
  }

 private:
  GK_DEVICE static void pack_eight(DType type, const float* values, uint32_t first, int index) {
    const auto pair = [&](int i) { return cuda::pack_16bit(type, values[i], values[i + 1]); };
    ptx::store_fragments((first ^ index % 32 * 4) + index / 32 * ParcelPlace<T>::kBoxBytes, pair(0),
                         pair(2), pair(4), pair(6));
  }

  GK_DEVICE void pack_with_terms(const float (&sums)[T::kSums], uint32_t first, int lane) const {
#pragma unroll
    for (int i = 0; i < T::kSums; i += 8) {
      float values[8];
#pragma unroll
      for (int j = 0; j < 8; j += 4) {
        apply_terms(ParcelPlace<T>::terms_of(rows_, 2 * (i + j), 2 * (lane % 4)), sums + i + j,
                    values + j);
      }
      __syncwarp();
      pack_eight(epilogue_.out.type, values, first, i);
    }
  }

  GK_DEVICE void hand_over() {
    __syncwarp();
    if (ptx::elect_one()) ptx::arrive(place_.packed);
    phase_ ^= 1;
  }

  const EpilogueParams& epilogue_;
  const ParcelPlace<T> place_;
  const uint32_t rows_;
  uint32_t phase_ = 0;
};

// One parcel of each warpgroup.
template <class T>
struct ParcelRound {
  int group, row, rows, col;  // the last is negative after the last tile
  bool is_last_of_tile;

  GK_DEVICE static ParcelRound first_of(const Tile& tile) {
    return {tile.group, tile.row, tile.rows, tile.col, T::kParts == 1 || is_half<T>(tile.rows)};
  }
  GK_DEVICE ParcelRound second() const { return {group, row, rows, col + T::kWidth, true}; }

  GK_DEVICE int rows_before(int warpgroup) const { return is_half<T>(rows) ? 0 : 64 * warpgroup; }
  GK_DEVICE int col_of(int warpgroup) const {
    return is_half<T>(rows) ? col + T::kWidth * warpgroup : col;
  }
};

template <class T>
class ParcelSender {
 public:
  GK_DEVICE ParcelSender(const Params& params, int lane) : params_(params), lane_(lane) {}

  // A place is offered for its next parcel as soon as the one before has left.
  GK_DEVICE void run(TileQueue<T>& queue) {
    ptx::wait_for_predecessor();
    Round round = {.col = -1, .is_last_of_tile = true};
    for (uint32_t phase = 1;; phase ^= 1) {
      if (round.is_last_of_tile) queue.next();
      const Round next = round.is_last_of_tile ? Round::first_of(queue.tile) : round.second();
      const bool has_terms = params_.epilogue.has_column_terms && next.col >= 0;
      if (has_terms) fetch_terms(next.group, next.col);
#pragma unroll 1
      for (int warpgroup = 0; round.col >= 0 && warpgroup < T::kWarpgroups; ++warpgroup) {
        const ParcelPlace<T> place(params_, warpgroup);
        ptx::wait(place.packed, phase);
        send(place, round, warpgroup);
      }
#pragma unroll 1
      for (int warpgroup = 0; warpgroup < T::kWarpgroups; ++warpgroup) {
        const ParcelPlace<T> place(params_, warpgroup);
        if (has_terms && warpgroup > 0 && is_half<T>(next.rows))
          fetch_terms(next.group, next.col_of(warpgroup));
        ptx::wait_for_store_reads(T::kWarpgroups - 1 - warpgroup);
        __syncwarp();
        if (has_terms) stage_terms(place, next);
        __syncwarp();
        if (ptx::elect_one()) ptx::arrive(place.free);
      }
      if (next.col < 0) break;
      round = next;
    }
  }

 private:
  using Round = ParcelRound<T>;
  static constexpr int kTermsPerLane = ceil_div(T::kWidth, 32);
  // A second part follows so soon that its terms must be at hand.
  static constexpr bool kHoldsTerms = T::kParts > 1;

  GK_DEVICE ColumnTerms read_terms(int group, int first_col, int index) const {
    return column_terms(params_.epilogue, 0, group, first_col + 32 * index + lane_);
  }

  GK_DEVICE void fetch_terms(int group, int first_col) {
    if (8 * lane_ < T::kWidth)
      prefetch_column_terms(params_.epilogue, group, first_col + 8 * lane_);
#pragma unroll
    for (int i = 0; kHoldsTerms && i < kTermsPerLane; ++i)
      terms_[i] = read_terms(group, first_col, i);
  }

  GK_DEVICE void stage_terms(const ParcelPlace<T>& place, const Round& round) const {
    constexpr int kUnroll = kHoldsTerms ? kTermsPerLane : 1;
#pragma unroll kUnroll
    for (int i = 0; i < kTermsPerLane; ++i) {
      const ColumnTerms terms = kHoldsTerms ? terms_[i] : read_terms(round.group, round.col, i);
      const uint32_t first = place.terms_of(place.boxes, 32 * i + lane_ / 8 * 8, lane_ % 8);
#pragma unroll
      for (int warp = 0; warp < 4; ++warp)
        ptx::shared_at<ColumnTerms>(first + warp * place.kWarpBytes) = terms;
    }
  }

  GK_DEVICE void send(const ParcelPlace<T>& place, const Round& round, int warpgroup) const {
    const Matrix& out = params_.epilogue.out;
    const int before = round.rows_before(warpgroup), rows = smaller(round.rows - before, 64);
    const int first_col = round.col_of(warpgroup);
    const int cols = rows > 0 ? smaller(T::kWidth, int(out.cols) - first_col) : 0;
    ptx::order_before_copy_engine();
#pragma unroll 1
    for (int col = 0; col < cols; col += 64) {
      if (ptx::elect_one()) {
        ptx::store_corner(
            params_.out_map, place.boxes + col / 64 * ParcelPlace<T>::kBoxBytes,
            {2 * (first_col + col), round.row + before, out.batches > 1 ? round.group : 0},
            2 * smaller(cols - col, 64), rows);
      }
    }
    ptx::commit_stores();
  }

  const Params& params_;
  const int lane_;
  ColumnTerms terms_[kTermsPerLane];
};

}  // namespace gk::hopper
