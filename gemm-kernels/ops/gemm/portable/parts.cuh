// What the main loops share: constants, a lane's place, the product and the scales.
#pragma once

#include <type_traits>

#include "device/convert.cuh"
#include "ops/gemm/plan/portable_catalog.h"
#include "ops/gemm/portable/params.h"
#include "ptx/cache.cuh"
#include "ptx/integer.cuh"
#include "ptx/mma.cuh"
#include "ptx/order.cuh"
#include "ptx/shared.cuh"

namespace gk::portable {

using Operands = plan::PortableOperands;

// An entry of the catalog, as constants that device code can use.
template <int kIndex>
struct Traits {
  static constexpr plan::PortableInstance kInstance = plan::kPortableCatalog[kIndex];

  static constexpr Operands kOperands = kInstance.operands;
  static constexpr DType kTokenType = kInstance.token_type, kScaleType = kInstance.scale_type;
  static constexpr bool kStreamed = kInstance.streamed, kPacked = kInstance.is_packed();
  static constexpr bool kFourBit = kInstance.is_four_bit(), kGroupsOf16 = kInstance.groups_of_16;
  static constexpr int kSliceDepth = kInstance.slice_depth();
  static constexpr float kShortfall = kInstance.shortfall();
  static constexpr int kTokens = kInstance.tokens, kWeights = kInstance.weights;
  static constexpr int kThreads = kInstance.threads(), kStageBytes = kInstance.stage_bytes();
  static constexpr int kScaleSets = kInstance.scale_sets(), kWarpBytes = kInstance.warp_bytes();
  static constexpr int kLaneWeights = kWeights / 8;  // when streamed: rows that lie 8 apart
  static constexpr int kMostWarps = kInstance.most_warps();
  static constexpr int kTableBytes = kInstance.table_bytes();
  static constexpr bool kLean = kInstance.is_lean, kTransposed = kInstance.transposed;
  static constexpr int kStagedRowBytes = kInstance.staged_row_bytes();

  static constexpr int kStages = kInstance.stages(), kBlocksPerSm = kInstance.blocks_per_sm();

  // Of the decoding kernel.
  static constexpr bool kDecodes = kInstance.decodes();
  static constexpr int kParts = 2, kCodeBits = kFourBit ? 4 : 8, kStagedTokens = 64;
  static constexpr int kStageCols = plan::kStageBytesOfK / size_of(kTokenType);
  static constexpr int kCodeBytes = kWeights * kInstance.weight_row_bytes();
  static constexpr int kCodeRowBytes =
      kTransposed ? kWeights * kCodeBits / 8 : kInstance.weight_row_bytes();

  static constexpr bool kIntegers =
      kOperands == Operands::integers || kOperands == Operands::fine_integers;
  static constexpr bool kQuantized = kIntegers || kScaleSets > 0;
  static constexpr bool kBytesByK = kTransposed && kQuantized;
  using Product = std::conditional_t<kIntegers, int32_t, float>;
  using Sum = std::conditional_t<kOperands == Operands::integers, int32_t, float>;
};

// The kernel of the catalog's entry `index`, among those that `Kernels::of` compiles.
template <class Kernels, int kIndex = 0>
const void* find_kernel(int index) {
  if constexpr (kIndex < plan::kPortableCount) {
    if constexpr (Kernels::template kHas<Traits<kIndex>>) {
      if (index == kIndex)
        return reinterpret_cast<const void*>(Kernels::template of<Traits<kIndex>>);
    }
    return find_kernel<Kernels, kIndex + 1>(index);
  }
  return nullptr;
}

// In a fragment, four neighbouring lanes share a row.
struct Seat {
  int warp = ptx::held(threadIdx.x / 32), lane = ptx::held(threadIdx.x % 32, threadIdx.x);
  int row = lane / 4, quarter = lane % 4;
};

GK_DEVICE uint32_t shared_memory() {
  extern __shared__ __align__(1024) char shared[];
  return __cvta_generic_to_shared(shared);
}

// Four bytes of a fragment, as this GPU's tensor cores take them.
template <DType kType>
struct Word {
  static constexpr bool kAsF16 = is_fp8(kType) && !GK_HAS_FP8_MMA;

  uint32_t low, high;

  Word() = default;
  GK_DEVICE Word(uint32_t bits)
      : low(kAsF16 ? cuda::fp8_pair_to_f16(kType, bits, 0) : bits),
        high(kAsF16 ? cuda::fp8_pair_to_f16(kType, bits, 1) : 0) {}
};

// ptx::multiply_fragments, on every GPU.
template <DType kA, DType kB, class Sum>
GK_DEVICE void multiply(Sum (&d)[4], const Word<kA> (&a)[4], const Word<kB>* b) {
  if constexpr (Word<kA>::kAsF16) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Word<kA>&upper = a[2 * i], &lower = a[2 * i + 1];
      ptx::multiply_fragments<DType::f16, DType::f16>(
          d, {upper.low, lower.low, upper.high, lower.high}, {b[i].low, b[i].high});
    }
  } else {
    ptx::multiply_fragments<kA, kB>(d, {a[0].low, a[1].low, a[2].low, a[3].low},
                                    {b[0].low, b[1].low});
  }
}

template <class T>
GK_DEVICE DType weight_scale_type(const Params& p) {
  return T::kScaleType == DType::none ? p.weight_scales.type : T::kScaleType;
}

// Scales as they lie in memory. Converting one would wait for its load, so that is left for later.
template <int kCount>
struct RawScales {
  uint32_t bits[kCount] = {};

  template <class Bits, class Address>
  GK_DEVICE void load_as(Address address_of) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) bits[i] = ptx::load_as_word<Bits>(address_of(i));
  }

  template <class Address>
  GK_DEVICE void load(DType type, Address address_of) {
    if (type == DType::f32) {
      load_as<uint32_t>(address_of);
    } else if (type == DType::e8m0) {
      load_as<uint8_t>(address_of);
    } else if (type != DType::none) {
      load_as<uint16_t>(address_of);
    }
  }

  GK_DEVICE void convert(DType type, float (&scales)[kCount]) const {
    const auto as = [&](DType known) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        scales[i] = known == DType::none ? 1.0f : cuda::factor_of(known, bits[i]);
    };
    if (type == DType::f32) return as(DType::f32);
    if (type == DType::e8m0) return as(DType::e8m0);
    if (type == DType::bf16) return as(DType::bf16);
    type == DType::f16 ? as(DType::f16) : as(DType::none);
  }
};

}  // namespace gk::portable
