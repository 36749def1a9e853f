// A split of K that gives the bits of an unsplit one. All blocks of the cluster multiply at once,
// and set their products aside. Only the sums then pass from block to block, in the order of K.
#pragma once

#include "ops/gemm/hopper/stages.cuh"
#include "ptx/shared.cuh"

namespace gk::hopper {

// A stage's products and their factors. The ring holds the block's whole range of K, so they can
// take the place of the warp's weights.
template <class T>
struct SetAside {
  static_assert(T::kSwapped && T::kParts == 1 && T::kWarpgroups == 1 && T::kSums <= 8);

  alignas(16) float products[T::kSums], factors[T::kSums];

  // Adding it changes no bit.
  GK_DEVICE static SetAside nothing() {
    SetAside empty = {};
#pragma unroll
    for (float& product : empty.products) product = -0.0f;
    return empty;
  }

  GK_DEVICE void store(uint32_t operands) const {
#pragma unroll
    for (int i = 0; i < T::kSums / 2; ++i)
      four(operands, i) = reinterpret_cast<const float4*>(this)[i];
  }

  GK_DEVICE void load(uint32_t operands) {
#pragma unroll
    for (int i = 0; i < T::kSums / 2; ++i) reinterpret_cast<float4*>(this)[i] = four(operands, i);
  }

  GK_DEVICE void add_to(Sums<T>& sums) const {
#pragma unroll
    for (int i = 0; i < T::kSums; ++i) sums[0][i] = __fmaf_rn(products[i], factors[i], sums[0][i]);
  }

 private:
  GK_DEVICE static float4& four(uint32_t operands, int index) {
    const uint32_t own = threadIdx.x / 32 * 16 * plan::kStageBytesOfK + threadIdx.x % 32 * 16;
    return ptx::shared_at<float4>(operands + own + 512 * index);
  }
};

// Whether this warp now holds the whole sums. `area` is its staging slot in every block.
template <class T>
GK_DEVICE bool relay_sums(const Params& params, Sums<T>& sums, const Tile& tile, Seat seat,
                          uint32_t area) {
  const Stages<T> stages(params.shared);
  const int rank = ptx::cluster_rank();
  const uint32_t barrier = stages.sums_arrived(seat.warp), own = area + 16 * seat.lane;
  // The blocks add one after the other, so each has its first stages at hand before its turn.
  constexpr int kAtHand = 72 / T::kSums;
  const int count = tile.k_end - tile.k_begin;
  SetAside<T> at_hand[kAtHand];
#pragma unroll
  for (int i = 0; i < kAtHand; ++i) {
    at_hand[i] = SetAside<T>::nothing();
    if (i < count) at_hand[i].load(stages.operands + i * T::kStageBytes);
  }
  if (rank > 0) {
    if (seat.lane == 0) ptx::arrive_expecting(barrier, 32 * sizeof(Sums<T>));
    ptx::wait(barrier, 0);
#pragma unroll
    for (int i = 0; i < T::kSums; i += 4) {
      const float4 four = ptx::shared_at<float4>(own + 128 * i);
      sums[0][i] = four.x, sums[0][i + 1] = four.y;
      sums[0][i + 2] = four.z, sums[0][i + 3] = four.w;
    }
    __syncwarp();
  }
#pragma unroll
  for (const SetAside<T>& stage : at_hand) stage.add_to(sums);
#pragma unroll 2
  for (int i = kAtHand; i < count; ++i) {
    SetAside<T> stage;
    stage.load(stages.operands + i * T::kStageBytes);
    stage.add_to(sums);
  }
  if (rank == params.schedule.splits - 1) return true;
#pragma unroll
  for (int i = 0; i < T::kSums; i += 4) {
    ptx::send_four(ptx::address_in(rank + 1, own + 128 * i), ptx::address_in(rank + 1, barrier),
                   sums[0] + i);
  }
  return false;
}

}  // namespace gk::hopper
