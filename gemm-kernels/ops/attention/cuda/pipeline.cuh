// What a block's producers and consumers share: a ring of stages with keys and values, and one slot
// for a job and its queries. In all of them a line's 16-byte pieces are swizzled by the row's
// number.
#pragma once

#include "device/ring.cuh"
#include "ops/attention/cuda/jobs.cuh"
#include "ptx/shared.cuh"

namespace gk::cuda {

template <DType kType, int... kSizes>
struct DecodeTraits {
  static constexpr DecodeShape kShape = {kSizes...};
  static constexpr DType kCache = kType, kMath = kType == DType::bf16 ? kType : DType::f16;
  static constexpr int kBytes = size_of(kType);
  static constexpr int kSize = kShape.size, kValueSize = kShape.value_size;
  static constexpr int kUnitRows = kShape.unit_rows, kHalves = kShape.halves;
  static constexpr bool kLatent = kShape.is_latent(), kUsesWgmma = kShape.uses_wgmma();
  static constexpr int kTiles = kShape.tiles(kBytes), kStageKeys = kTiles * kTileKeys;
  static constexpr int kLineStride = kStageKeys * kLineBytes,
                       kStageBytes = kShape.stage_bytes(kBytes);
  static constexpr int kValueOffset = kLatent ? 0 : kShape.key_lines(kBytes) * kLineStride;
  static constexpr int kResultPitch = kShape.result_pitch();
  static constexpr int kProducers = kShape.producers(kBytes);
  static constexpr int kMostWarps = kShape.most_units(kBytes) * kShape.unit_warps() + kProducers;
  // Small blocks leave registers for the next such kernel, and for the one that joins their parts.
  static constexpr int kRegisters = kShape.has_large_warps(kBytes) ? 255
                                    : kMostWarps <= 8              ? 112
                                                                   : 168;
  static constexpr bool kTradesRegisters = kUsesWgmma && kLatent;

  // Weights are this many powers of two too large, which keeps small ones within f16's range.
  static constexpr float kLift = kMath == DType::f16 ? 14.0f : 0.0f;
};

GK_DEVICE uint32_t swizzled(uint32_t row, uint32_t byte) { return byte ^ row % 8 * 16; }

// In the place of its scales, a stage has a bit for each key that exists.
inline constexpr int kMaskBytes = 16;

template <class T>
struct KeyRing : Ring<T::kStageBytes, kMaskBytes> {
  GK_DEVICE explicit KeyRing(const DecodeMemory& at)
      : Ring<T::kStageBytes, kMaskBytes>({ptx::dynamic_shared(), ptx::dynamic_shared() + at.masks,
                                          ptx::dynamic_shared() + at.barriers},
                                         at.stages) {}
};

// Its barriers follow the stages'.
struct JobSlot : Ring<0> {
  GK_DEVICE explicit JobSlot(const DecodeMemory& at)
      : Ring<0>({ptx::dynamic_shared() + at.queries, ptx::dynamic_shared() + at.job,
                 ptx::dynamic_shared() + at.barriers + RingMemory::kStageBarrierBytes * at.stages},
                1) {}

  // Two take turns, so a job's description lasts beyond its release.
  GK_DEVICE Job& job() const { return ptx::shared_at<Job>(scales() + phase * sizeof(Job)); }
};

// By every lane of a consumer.
template <class Slot>
GK_DEVICE void release(const Slot& slot) {
  __syncwarp();
  if (ptx::lane_index() == 0) ptx::arrive(slot.filled() + 8);
}

}  // namespace gk::cuda
