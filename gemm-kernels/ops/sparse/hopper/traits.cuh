// The sizes of one wgmma.sp kernel, and where its stages lie in shared memory.
#pragma once

#include <type_traits>

#include "device/ring.cuh"
#include "device/tensor_map.h"
#include "ops/sparse/cuda/params.h"
#include "ptx/shared.cuh"

namespace gk::cuda::sparse {

template <DType kOfWeights, DType kOfTokens, bool kHasScales>
struct WarpgroupTraits {
  static constexpr DType kWeightType = kOfWeights, kTokenType = kOfTokens;
  static constexpr bool kScalesInLoop = kHasScales;
  static constexpr int kBytes = size_of(kWeightType), kDepth = kWarpgroupTile.depth(kBytes);
  static constexpr int kWeights = kWarpgroupTile.weights, kTokens = kWarpgroupTile.tokens;
  static constexpr int kStages = kWarpgroupTile.stages;
  static constexpr int kThreads = kWarpgroupTile.threads();  // that multiply; the loaders follow
  static constexpr int kLoaders = 128;
  static constexpr int kTokensAtOnce = 8;  // in the epilogue, which nothing else works beside

  // A stage: a box of kept values, two of tokens, and one of indices. Scales lie apart.
  static_assert(kWarpgroupTile.value_bytes == kOperandRowBytes);
  static constexpr int kTokenBoxBytes = kTokens * kOperandRowBytes, kIndexPitch = kDepth / 8;
  static constexpr int kTokensAt = kWeights * kOperandRowBytes;
  static constexpr int kIndicesAt = kTokensAt + 2 * kTokenBoxBytes;
  static constexpr int kOperandBytes = kIndicesAt + kWeights * kIndexPitch;
  static constexpr int kScaleBlockBytes = 4 * (kWeights + kTokens);
  static constexpr int kScaleBytes = kHasScales * (kDepth >> kLargestBlockShift) * kScaleBlockBytes;
  static constexpr int kSharedBytes =
      kStages * (kOperandBytes + kScaleBytes + RingMemory::kStageBarrierBytes);
  static_assert(kSharedBytes <= 227 << 10);

  using Product = std::conditional_t<kWeightType == DType::i8, int32_t, float>;
  using Sum = std::conditional_t<kHasScales, float, Product>;

  GK_DEVICE static RingMemory ring_memory() {
    const uint32_t operands = ptx::dynamic_shared(), scales = operands + kStages * kOperandBytes;
    return {operands, scales, scales + kStages * kScaleBytes};
  }
};

}  // namespace gk::cuda::sparse
