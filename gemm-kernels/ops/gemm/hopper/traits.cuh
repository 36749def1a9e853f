// An entry of the catalog, as constants that device code can use.
#pragma once

#include <type_traits>

#include "ops/gemm/plan/instance.h"
#include "ptx/order.cuh"

namespace gk::hopper {

template <class Shard, int kIndex>
struct Traits {
  static constexpr plan::Instance kInstance = Shard::kInstances[kIndex];

  static constexpr bool kSwapped = kInstance.swapped, kGated = kInstance.gated;
  static constexpr bool kCanSplit = kInstance.can_split(), kTransposed = kInstance.transposed;
  static constexpr bool kDecodes = kInstance.decodes(), kLendsStage = kInstance.lends_stage();
  static constexpr bool kWide = kInstance.is_wide(), kHalvesTiles = kInstance.halves_tiles();
  static constexpr bool kCanGather = kInstance.can_gather(), kRelays = kInstance.relays;
  static constexpr DType kTokenType = kInstance.token_type;
  static constexpr int kCodeBits = is_four_bit(kInstance.weight_type) ? 4 : 8;
  static constexpr int kCodeRowBytes = kInstance.code_row_bytes();
  static constexpr int kWarpgroups = kInstance.warpgroups, kWarps = 4 * kWarpgroups;
  static constexpr int kThreads = kInstance.threads(), kBlocksPerSm = kInstance.blocks_per_sm;
  static constexpr int kParts = kInstance.parts, kWidth = kInstance.width;
  static constexpr int kInFlight = kInstance.in_flight, kUnroll = kInstance.unroll;
  static constexpr int kTokens = kInstance.tokens(), kWeights = kInstance.weights();
  static constexpr int kColumns = kInstance.columns();

  // wgmma's operands: A has the 64-row side.
  static constexpr DType kTypeA =
      kSwapped && !kDecodes ? kInstance.weight_type : kInstance.token_type;
  static constexpr DType kTypeB = kSwapped ? kInstance.token_type : kInstance.weight_type;
  static constexpr bool kIntegers = is_integer(kTypeA);
  using Product = std::conditional_t<kIntegers, int32_t, float>;
  static_assert(size_of(kTypeA) == 1 || kInstance.scaling == plan::Scaling::none);

  // A stage holds the weights, then the tokens.
  static constexpr int kStageBytes = kInstance.stage_bytes();
  static constexpr int kDepth = kInstance.depth(), kWeightRowBytes = kInstance.weight_row_bytes();
  static constexpr int kStageCols = kInstance.stage_cols();
  static constexpr int kTokenOffset = kWeights * kWeightRowBytes;
  static constexpr int kScaleSets = kInstance.scale_sets();
  static constexpr int kScaleSetBytes = kInstance.scale_set_bytes();
  static constexpr int kWeightScaleOffset = kInstance.weight_scale_offset();
  static constexpr bool kTakesGroupMaps = kInstance.takes_group_maps();
  static constexpr bool kCanQuantize = kInstance.can_quantize();
  static constexpr bool kResident = false;  // see resident_tokens.cuh
  static constexpr bool kAddsInFragments = kInstance.adds_in_fragments();
  static constexpr bool kStreamsScales = kInstance.streams_scales();
  static constexpr int kWeightScales = kInstance.weight_scales();
  static constexpr int kWeightsPerScale = kInstance.weights_per_scale();
  static constexpr int kGatedRowBytes = kInstance.gated_row_bytes();
  static constexpr int kSlotBytes = kInstance.slot_bytes(), kParcelBytes = kInstance.parcel_bytes();

  // Loaders hand registers to the warpgroups that multiply, where those would run short.
  static constexpr int kSums = kWidth / 2;
  static constexpr int kLaunchRegisters = 512 / (kBlocksPerSm * (kWarpgroups + 1)) / 8 * 8;
  static constexpr bool kMovesRegisters =
      kRelays ||
      (kDecodes ? kSums * (is_fp8(kTokenType) ? 2 : 1) + 64 : (kParts + kInFlight) * kSums) + 44 >
          kLaunchRegisters;
  static constexpr int kLoaderRegisters =
      kDecodes && (is_fp8(kTokenType) && kWidth > 192)                ? 24
      : ((kDecodes || kWide) && kWarpgroups == 3) || kCanGather       ? 56
      : kWarpgroups * kBlocksPerSm > 2                                ? 32
      : kDecodes || ((kParts + kInFlight) * kSums > 160 && !kSwapped) ? 40
                                                                      : 56;
  static constexpr int kMathRegisters =
      (kLaunchRegisters * (kWarpgroups + 1) - kLoaderRegisters) / kWarpgroups / 8 * 8;
};

// A thread's share of a tile. Sum i of a part lies in wgmma's row `lane / 4 + 8 * (i / 2 % 2)` of
// the warp's 16, and in its column `8 * (i / 4) + 2 * (lane % 4) + i % 2`.
template <class T>
using Sums = float[T::kParts][T::kSums];

// The warp's index among those that multiply, and the thread's within the warp.
struct Seat {
  int warp, lane;

  // What follows from the result is worked out where it is used, and not kept from tile to tile.
  GK_DEVICE Seat anew() const {
    Seat same = *this;
    asm volatile("" : "+r"(same.warp), "+r"(same.lane));
    return same;
  }
};

using ptx::held;

// As far as the compiler knows, this differs from lane to lane.
GK_DEVICE int opaque_zero(int lane) { return held(lane, lane) - lane; }

// Sums that are stored as vectors get registers of the same banks as the products that are added
// to them, which slows the main loop by up to 8%. So vectors take copies.
template <class T>
struct Unaligned {
  static constexpr bool kCopies = T::kScaleSets > 0 && !T::kSwapped;
  const int zero;

  GK_DEVICE explicit Unaligned(int lane) : zero(kCopies ? opaque_zero(lane) : 0) {}
  GK_DEVICE float operator()(float sum) const { return __int_as_float(__float_as_int(sum) ^ zero); }
};

template <class T>
GK_DEVICE bool is_half(int rows_in_use) {
  return T::kHalvesTiles && rows_in_use <= 64;
}

}  // namespace gk::hopper
