// The main loops: they turn a tile's stages into fp32 sums.
#pragma once

#include "hopper/ring.cuh"
#include "ptx/shared.cuh"
#include "ptx/wgmma.cuh"

namespace gk::hopper {

// Starts one part's product over `kSteps` runs of 32 bytes of K.
template <class T, int kSteps>
GK_DEVICE void start_product(float (&sums)[T::kSums], uint32_t stage, int warpgroup, int part,
                             int first_step, bool accumulate) {
  constexpr int kRow = plan::kStageBytesOfK / 16;  // descriptors count 16 bytes
  const uint32_t weights = ptx::location_of(stage) + 2 * first_step;
  const uint32_t tokens = weights + T::kWeights * kRow;
  const uint32_t a = T::kSwapped ? weights + (part * T::kWarpgroups + warpgroup) * 64 * kRow
                                 : tokens + warpgroup * 64 * kRow;
  const uint32_t b = T::kSwapped ? tokens : weights + part * T::kWidth * kRow;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    ptx::multiply<T::kTypeA, T::kTypeB>(sums, ptx::describe_operand(a + 2 * step),
                                        ptx::describe_operand(b + 2 * step),
                                        accumulate || step > 0);
  }
}

// The scales that one thread needs for one product.
template <class T>
struct ProductScales {
  static constexpr bool kPerColumn = T::kWeightsPerScale == 1;
  float rows[2];
  float2 columns[T::kWidth / 8];  // equal neighbours cost no register

  GK_DEVICE ProductScales(uint32_t set, Seat seat, int part) {
    const uint32_t of_tokens = set, of_weights = set + 4 * T::kTokens;
    const uint32_t of_rows = T::kSwapped ? of_weights + 4 * 64 * T::kWarpgroups * part : of_tokens;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows[half] = ptx::shared_at<float>(of_rows + 4 * (16 * seat.warp + seat.lane / 4 + 8 * half));
    }
#pragma unroll
    for (int j = 0; j < T::kWidth / 8; ++j) {
      const int column = (T::kSwapped ? 0 : part * T::kWidth) + 8 * j;
      if constexpr (kPerColumn) {
        columns[j] = ptx::shared_at<float2>((T::kSwapped ? of_tokens : of_weights) + 4 * column +
                                            8 * (seat.lane % 4));
      } else {
        const float scale = ptx::shared_at<float>(of_weights + 4 * (column / T::kWeightsPerScale));
        columns[j] = {scale, scale};
      }
    }
  }

  // Every instance rounds in this order, which is what makes `batch_invariant` hold.
  GK_DEVICE void add(float (&sums)[T::kSums], const float (&product)[T::kSums]) const {
#pragma unroll
    for (int i = 0; i < T::kSums; ++i) {
      const float column = i % 2 ? columns[i / 4].y : columns[i / 4].x;
      sums[i] = __fmaf_rn(product[i], __fmul_rn(rows[i / 2 % 2], column), sums[i]);
    }
  }
};

// FP8 tensor cores accumulate with few bits, so each product starts from zero and is then added to
// the sums in fp32, with its scales. Up to kInFlight products run while an earlier one is added.
template <class T, int kStages>
GK_DEVICE void multiply_scaled_stages(Sums<T>& sums, Ring<T>& ring, Seat seat) {
  constexpr int kPerStage = T::kScaleSets * T::kParts, kProducts = kStages * kPerStage;
  constexpr int kInFlight = smaller(T::kInFlight, kProducts), kSteps = 4 / T::kScaleSets;
  float products[kInFlight][T::kSums];
  uint32_t operands[kStages] = {}, scales[kStages] = {}, emptied[kStages] = {};

  static_for<kProducts + kInFlight>([&](auto turn) {
    constexpr int kNext = decltype(turn)::value, kOldest = kNext - kInFlight;
    float (&product)[T::kSums] = products[kNext % kInFlight];
    if constexpr (kOldest >= 0) {
      constexpr int kStage = kOldest / kPerStage, kSet = kOldest % kPerStage / T::kParts;
      constexpr int kPart = kOldest % T::kParts;
      const ProductScales<T> factors(scales[kStage] + kSet * T::kScaleSetBytes, seat, kPart);
      ptx::wait_for_products<smaller(kInFlight, kProducts - kOldest) - 1>();
      ptx::pin(product);
      if constexpr (kOldest % kPerStage == kPerStage - 1) ring.release(emptied[kStage], seat.lane);
      factors.add(sums[kPart], product);
      ptx::pin(sums[kPart]);
    }
    if constexpr (kNext < kProducts) {
      constexpr int kStage = kNext / kPerStage, kSet = kNext % kPerStage / T::kParts;
      if constexpr (kNext % kPerStage == 0) {
        ring.wait_until_filled();
        operands[kStage] = ring.operands;
        scales[kStage] = ring.scales;
        emptied[kStage] = ring.emptied();
      }
      constexpr bool kTurns =
          T::kWarpgroups == 2 && T::kInFlight == 1 && !T::kSwapped && T::kBlocksPerSm == 1;
      if (kTurns && (ring.params.knobs & 32)) ptx::sync_named<256>(2 + seat.warp / 4);
      ptx::begin_products();
      start_product<T, kSteps>(product, operands[kStage], seat.warp / 4, kNext % T::kParts,
                               kSet * kSteps, false);
      ptx::commit_products();
      if (kTurns && (ring.params.knobs & 32)) ptx::arrive_named<256>(3 - seat.warp / 4);
      if constexpr (kNext % kPerStage == kPerStage - 1) {
        ring.advance();
        ring.peek();
      }
    }
  });
}

// 16-bit products accumulate in fp32 by themselves.
template <class T>
GK_DEVICE void multiply_plain_stages(Sums<T>& sums, Ring<T>& ring, Seat seat, int stages) {
  uint32_t previous = 0;
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage, ring.advance()) {
    ring.wait_until_filled();
    for (auto& part : sums) ptx::pin(part);
    ptx::begin_products();
#pragma unroll
    for (int part = 0; part < T::kParts; ++part) {
      start_product<T, 4>(sums[part], ring.operands, seat.warp / 4, part, 0, true);
    }
    ptx::commit_products();
    ptx::wait_for_products<1>();
    if (stage > 0) ring.release(previous, seat.lane);
    previous = ring.emptied();
  }
  ptx::wait_for_products<0>();
  for (auto& part : sums) ptx::pin(part);
  ring.release(previous, seat.lane);
}

template <class T>
GK_DEVICE void multiply_tile(Sums<T>& sums, Ring<T>& ring, Seat seat, const Tile& tile,
                             int stages) {
#pragma unroll
  for (auto& part : sums) {
#pragma unroll
    for (float& sum : part) sum = 0.0f;
  }
  const int first_row = T::kSwapped ? 0 : seat.warp / 4 * 64;
  if (first_row >= __shfl_sync(~0u, tile.rows, 0)) {
    // None of this warpgroup's rows is in use, but the stages still need its release.
#pragma unroll 1
    for (; stages > 0; --stages, ring.advance()) {
      ring.wait_until_filled();
      __syncwarp();
      ring.release(ring.emptied(), seat.lane);
    }
  } else if constexpr (T::kScaleSets == 0) {
    multiply_plain_stages<T>(sums, ring, seat, stages);
  } else {
    if constexpr (T::kUnroll > 1) {
#pragma unroll 1
      for (; stages % T::kUnroll; --stages) multiply_scaled_stages<T, 1>(sums, ring, seat);
    }
#pragma unroll 1
    for (; stages > 0; stages -= T::kUnroll)
      multiply_scaled_stages<T, T::kUnroll>(sums, ring, seat);
  }
}

}  // namespace gk::hopper
