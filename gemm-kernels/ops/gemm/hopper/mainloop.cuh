// The main loops: they turn a tile's stages into fp32 sums.
#pragma once

#include "ops/gemm/hopper/integer_sums.cuh"
#include "ops/gemm/hopper/relay.cuh"
#include "ops/gemm/hopper/stages.cuh"
#include "ptx/shared.cuh"
#include "ptx/wgmma.cuh"

namespace gk::hopper {

inline constexpr int kRowLocations = plan::kStageBytesOfK / 16;

// Starts one part's product over the `step`th 32 bytes of K of the stage at `location`.
template <class T>
GK_DEVICE void start_step(typename T::Product (&sums)[T::kSums], uint32_t location, int warpgroup,
                          int part, int step, bool accumulate, uint64_t resident = 0) {
  const int first_weight =
      T::kSwapped ? (part * T::kWarpgroups + warpgroup) * 64 : part * T::kWidth;
  const int first_token = T::kSwapped ? 0 : warpgroup * 64;
  const uint64_t tokens =
      T::kResident ? resident
                   : ptx::describe_operand(location + (T::kWeights + first_token) * kRowLocations +
                                           2 * step);
  const uint64_t weights =
      T::kTransposed
          ? ptx::describe_transposed(location + (first_weight + 16 * step) * kRowLocations)
          : ptx::describe_operand(location + first_weight * kRowLocations + 2 * step);
  ptx::multiply<T::kTypeA, T::kTypeB, T::kTransposed && T::kSwapped,
                T::kTransposed && !T::kSwapped>(sums, T::kSwapped ? weights : tokens,
                                                T::kSwapped ? tokens : weights, accumulate);
}

// Where a thread finds its first scales of wgmma's rows and columns, within a set.
template <class T>
struct ScalePlaces {
  static constexpr bool kPerColumn = T::kWeightsPerScale == 1;
  uint32_t rows, columns;
  uint32_t early_bytes = 0;  // by which this stage's run of token scales begins before the tile's
  const int32_t* step = nullptr;
  // Of resident tokens: this stage's codes and scales.
  uint32_t codes_location = 0, resident_scales = 0;
  int resident_rows = 0;

  GK_DEVICE ScalePlaces(Seat seat, int lead) {
    rows = held(
        (T::kSwapped ? T::kWeightScaleOffset : 0) + 4 * (lead + 16 * seat.warp + seat.lane / 4),
        seat.lane);
    columns = T::kSwapped ? 0 : T::kWeightScaleOffset;
    // A scale known to be the same in all lanes would stall the warp on its way to a uniform
    // register.
    if constexpr (kPerColumn) columns += 8 * (seat.lane % 4) + opaque_zero(seat.lane);
  }

  GK_DEVICE ScalePlaces(const Params& params, const Tile& tile, Seat seat) : ScalePlaces(seat, 0) {
    step = &params.load.token_run_step;
    if constexpr (T::kStreamsScales) {
      const uint32_t batch_stride = params.load.token_scales.batch_stride;
      const uint32_t first =
          streams_scales<T, false>(params) ? tile.group * batch_stride + tile.row : 0;
      early_bytes = held((4 * first + tile.k_begin * *step) & 12);
    }
    if constexpr (T::kResident) {
      const plan::TokenLayout& layout = params.shared.tokens;
      const uint32_t memory = Stages<T>(params.shared).operands;
      codes_location = held(ptx::location_of(memory + layout.codes));
      resident_scales = memory + layout.scales;
      resident_rows = 1 << layout.row_shift;
    }
  }

  GK_DEVICE void advance() {
    if constexpr (T::kStreamsScales) early_bytes = (early_bytes + *step) & 12;
    if constexpr (T::kResident)
      codes_location += kRowLocations * resident_rows, resident_scales += plan::kResidentScaleBytes;
  }
};

// The scales that one thread needs for one product.
template <class T>
struct ProductScales {
  float rows[2];
  float2 columns[T::kWidth / 8];  // equal neighbours cost no register

  GK_DEVICE void read(uint32_t set, const ScalePlaces<T>& places, int part) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows[half] =
          ptx::shared_at<float>(set + places.early_bytes + places.rows +
                                4 * (8 * half + (T::kSwapped ? 64 * T::kWarpgroups * part : 0)));
    }
#pragma unroll
    for (int j = 0; j < T::kWidth / 8; ++j) {
      const int column = (T::kSwapped ? 0 : part * T::kWidth) + 8 * j;
      const uint32_t address = (T::kResident ? places.resident_scales : set) + places.columns +
                               4 * (column / T::kWeightsPerScale);
      if constexpr (ScalePlaces<T>::kPerColumn) {
        columns[j] = ptx::shared_at<float2>(address);
      } else {
        columns[j].x = columns[j].y = ptx::shared_at<float>(address);
      }
    }
  }

  GK_DEVICE float factor(int i) const {
    return __fmul_rn(rows[i / 2 % 2], i % 2 ? columns[i / 4].y : columns[i / 4].x);
  }

  // Every instance rounds in this order, which is what makes `batch_invariant` hold.
  GK_DEVICE void add(float (&sums)[T::kSums],
                     const typename T::Product (&product)[T::kSums]) const {
#pragma unroll
    for (int i = 0; i < T::kSums; ++i) sums[i] = __fmaf_rn(float(product[i]), factor(i), sums[i]);
  }

  GK_DEVICE void set_aside(uint32_t operands, const float (&product)[T::kSums]) const {
    SetAside<T> aside;
#pragma unroll
    for (int i = 0; i < T::kSums; ++i) aside.products[i] = product[i], aside.factors[i] = factor(i);
    aside.store(operands);
  }
};

// With one short product a stage, the loop's own branch counts. Unrolled, it also lets the compiler
// start each wait among the additions before it.
template <class T>
inline constexpr bool kIsTight =
    T::kInFlight == 1 && T::kParts == 1 && T::kScaleSets == 1 && T::kWeightsPerScale > 1;

// FP8 tensor cores accumulate with few bits, so each product starts from zero and is then added to
// the sums in fp32, with its scales. Up to kInFlight products run while an earlier one is added.
template <class T, int kStages>
GK_DEVICE void multiply_scaled_stages(Sums<T>& sums, MathRing<T>& ring, ScalePlaces<T>& places,
                                      int warpgroup) {
  constexpr int kPerStage = T::kScaleSets * T::kParts, kProducts = kStages * kPerStage;
  constexpr int kInFlight = smaller(T::kInFlight, kProducts), kSteps = 4 / T::kScaleSets;
  typename T::Product products[kInFlight][T::kSums];
  ProductScales<T> scales[kInFlight] = {};
  int stages[kStages] = {};

#pragma unroll
  for (int next = 0; next < kProducts + kInFlight; ++next) {
    const int oldest = next - kInFlight, set = next % kPerStage / T::kParts,
              part = next % T::kParts;
    auto& product = products[next % kInFlight];
    ProductScales<T>& own_scales = scales[next % kInFlight];
    if (oldest >= 0) {
      ptx::wait_for_products(smaller(kInFlight, kProducts - oldest) - 1);
      ptx::pin(product);
      if constexpr (T::kRelays) {
        own_scales.set_aside(ring.first.operands + stages[oldest] * T::kStageBytes, product);
      } else {
        if (oldest % kPerStage == kPerStage - 1) ring.release(stages[oldest / kPerStage]);
        own_scales.add(sums[oldest % T::kParts], product);
        ptx::pin(sums[oldest % T::kParts]);
      }
    }
    if (next >= kProducts) continue;

    if (next % kPerStage == 0 && (kIsTight<T> || !ring.seen_filled)) ring.wait_until_filled();
    const uint32_t location = ring.location(), codes = places.codes_location;
    const int rows = places.resident_rows;
    stages[next / kPerStage] = ring.stage;
    own_scales.read(ring.scales() + set * T::kScaleSetBytes, places, part);
    ptx::begin_products();
    // A step is issued only as the one before it ends, so all other work goes between them.
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      start_step<T>(product, location, warpgroup, part, set * kSteps + step, step > 0,
                    ptx::describe_interleaved(codes + 2 * step * rows, rows));
      if (step == kSteps - 1) ptx::commit_products();
      if (step == kSteps / 2 && next % kPerStage == kPerStage - 1) {
        ring.advance();
        places.advance();
        if constexpr (!kIsTight<T>) ring.peek();
      }
    }
  }
}

// 16-bit products accumulate in fp32 by themselves, and integers in int32.
template <class T>
GK_DEVICE void multiply_plain_stages(typename T::Product (&sums)[T::kParts][T::kSums],
                                     MathRing<T>& ring, int warpgroup, int stages) {
  int previous = 0;
#pragma unroll 1
  for (int done = 0; done < stages; ++done, ring.advance()) {
    ring.wait_until_filled();
    for (auto& part : sums) ptx::pin(part);
    ptx::begin_products();
#pragma unroll
    for (int i = 0; i < 4 * T::kParts; ++i)
      start_step<T>(sums[i / 4], ring.location(), warpgroup, i / 4, i % 4, true);
    ptx::commit_products();
    ptx::wait_for_products(1);
    if (done > 0) ring.release(previous);
    previous = ring.stage;
  }
  ptx::wait_for_products(0);
  for (auto& part : sums) ptx::pin(part);
  if (stages > 0) ring.release(previous);
}

template <int kCount>
GK_DEVICE void clear(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) sum = 0.0f;
}

template <class T>
GK_DEVICE void clear(Sums<T>& sums) {
#pragma unroll
  for (auto& part : sums) clear(part);
}

// Clears them here, and not before an earlier branch, as the compiler would.
template <int kCount>
GK_DEVICE void clear_here(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("mov.b32 %0, 0;" : "=f"(sum));
}

template <class T>
GK_DEVICE void multiply_scaled_tile(Sums<T>& sums, MathRing<T>& ring, ScalePlaces<T> places,
                                    int warpgroup, int stages) {
  ring.seen_filled = false;
  clear<T>(sums);
  if constexpr (T::kUnroll > 1) {
    constexpr int kShortTurn = T::kUnroll > 4 ? 2 : T::kUnroll;
#pragma unroll 1
    for (; stages % kShortTurn; --stages)
      multiply_scaled_stages<T, 1>(sums, ring, places, warpgroup);
#pragma unroll 1
    for (; kShortTurn < T::kUnroll && stages % T::kUnroll; stages -= kShortTurn)
      multiply_scaled_stages<T, kShortTurn>(sums, ring, places, warpgroup);
  } else if constexpr (T::kParts * T::kSums >= 64 && T::kScaleSets == 1) {
    // Apart from the loop, the first stage adds to constants, so no register has to be cleared.
    multiply_scaled_stages<T, 1>(sums, ring, places, warpgroup);
    --stages;
  }
  constexpr int kCopies = kIsTight<T> ? 8 : 1;
#pragma unroll kCopies
  for (; stages > 0; stages -= T::kUnroll)
    multiply_scaled_stages<T, T::kUnroll>(sums, ring, places, warpgroup);
}

// For a warpgroup with no row in use. The stages still need its release.
template <class Ring>
GK_DEVICE void skip_stages(Ring& ring, int stages) {
#pragma unroll 1
  for (; stages > 0; --stages, ring.advance()) {
    ring.wait_until_filled();
    __syncwarp();
    ring.release(ring.stage);
  }
}

template <class T>
GK_DEVICE void multiply_tile(const Params& params, Sums<T>& sums, MathRing<T>& ring, Seat seat,
                             const Tile& tile) {
  const int warpgroup = T::kWarpgroups == 1 ? 0 : seat.warp / 4;
  int stages = held(tile.k_end - tile.k_begin);
  if constexpr (T::kSwapped) ring.stage = held(ring.stage), ring.phase = held(ring.phase);
  if ((T::kSwapped ? 0 : 64 * warpgroup) >= held(tile.rows) || stages == 0) {
    skip_stages(ring, stages);
#pragma unroll
    for (auto& part : sums) clear_here(part);
  } else if constexpr (T::kScaleSets == 0 && T::kIntegers) {
    const TokenScales scales(params.load, tile, seat);
    int32_t integers[T::kParts][T::kSums] = {};
    multiply_plain_stages<T>(integers, ring, warpgroup, stages);
    convert_sums<T>(params, integers, scales, sums);
  } else if constexpr (T::kScaleSets == 0) {
    clear<T>(sums);
    multiply_plain_stages<T>(sums, ring, warpgroup, stages);
  } else {
    multiply_scaled_tile<T>(sums, ring, ScalePlaces<T>(params, tile, seat), warpgroup, stages);
  }
}

}  // namespace gk::hopper
