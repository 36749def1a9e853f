// With K split over a cluster, each warp's sums have one owner: the same warp of one of the blocks.
// The others send it their shares, which it adds in rank order, so the result never varies.
#pragma once

#include "ops/gemm/hopper/stages.cuh"
#include "ptx/shared.cuh"

namespace gk::hopper {

template <class T>
struct SplitOwner {
  static constexpr int kShareBytes = T::kParts * T::kSums * 32 * 4;

  bool is_here;
  int others;
  uint32_t area, barrier;  // in the owner's block; afterwards the area is the owner's staging slot
  uint32_t remote_share, remote_barrier;

  GK_DEVICE SplitOwner(const Params& params, Seat seat) {
    const Stages<T> stages(params.shared);
    const int rank = ptx::cluster_rank(), splits = T::kCanSplit ? params.schedule.splits : 1;
    const int index = T::kCanSplit && !T::kRelays ? params.schedule.by_splits.quotient(seat.warp)
                                                  : seat.warp,
              owner = seat.warp - index * splits;
    is_here = owner == rank;
    others = splits - 1;
    area = stages.operands + params.shared.staging + index * params.shared.staging_per_warp;
    barrier = stages.sums_arrived(index);
    remote_share =
        ptx::address_in(owner, area + (rank - (rank > owner)) * kShareBytes + 16 * seat.lane);
    remote_barrier = ptx::address_in(owner, barrier);
  }

  // Whether this warp now holds the whole sums.
  GK_DEVICE bool gather(Sums<T>& sums, const Tile& tile, Seat seat) const {
    // Four sums span 8 of wgmma's columns, which when swapped are tokens that may not be in use.
    constexpr int kQuads = T::kSums / 4;
    const int quads = T::kSwapped && kQuads > 2 ? ceil_div(tile.rows, 8) : kQuads;
    if (!T::kSwapped && 16 * seat.warp >= tile.rows) return false;
    const auto for_each_quad = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < T::kParts * kQuads; ++i) {
        if (i % kQuads < quads) visit(512 * i, &sums[i / kQuads][i % kQuads * 4]);
      }
    };
    if (!is_here) {
      const Unaligned<T> copy(seat.lane);
      for_each_quad([&](int byte, float* four) {
        const float copies[] = {copy(four[0]), copy(four[1]), copy(four[2]), copy(four[3])};
        ptx::send_four(remote_share + byte, remote_barrier, copies);
      });
      return false;
    }
    if (seat.lane == 0) ptx::arrive_expecting(barrier, others * T::kParts * quads * 512);
    ptx::wait(barrier, 0);
    constexpr int kUnroll = kShareBytes <= 1024 ? kMaxCluster - 1 : 1;
#pragma unroll 1
    for (int first = 0; first < others; first += kUnroll) {
#pragma unroll
      for (int other = first; other < first + kUnroll; ++other) {
        for_each_quad([&](int byte, float* four) {
          float4 share = {-0.0f, -0.0f, -0.0f, -0.0f};
          if (other < others)
            share = ptx::shared_at<float4>(area + other * kShareBytes + 16 * seat.lane + byte);
          four[0] += share.x, four[1] += share.y, four[2] += share.z, four[3] += share.w;
        });
      }
    }
    __syncwarp();
    return true;
  }
};

}  // namespace gk::hopper
