// How a warp of the tiled kernel multiplies its part of a stage.
#pragma once

#include "ops/gemm/portable/stage_loaders.cuh"
#include "ptx/order.cuh"

namespace gk::portable {

// Half the tile's tokens, by 32 weights.
template <class T>
struct WarpTile {
  static constexpr int kDown = T::kTokens / 2 / 16, kAcross = 4;  // in fragments

  const Seat seat;
  const int first_token = seat.warp / (T::kWeights / 32) * (T::kTokens / 2);
  const int first_weight = seat.warp % (T::kWeights / 32) * 32;
  typename T::Sum sums[kDown][kAcross][4] = {};

  // A step is 32 bytes of K.
  GK_DEVICE uint4 tokens(uint32_t stage, int step, int down) const {
    const uint32_t first = swizzled(first_token + seat.lane % 16, seat.lane / 16) ^ 32 * step;
    return ptx::load_fragments(stage + first + 16 * down * kRowBytes);
  }

  // With `kBytesByK`: the first of this lane's two weights in fragment `j`. The other is two on.
  GK_DEVICE int parted_weight(int j) const {
    return first_weight + j / 2 * 16 + 4 * seat.quarter + j % 2;
  }

  GK_DEVICE uint4 two_weights(uint32_t stage, int step, int pair) const {
    const int lane = seat.lane;
    stage += T::kTokens * kRowBytes;
    if constexpr (T::kBytesByK) {
      // Loads transpose pairs of bytes. So a lane gets two weights at two values of k from each
      // fragment, and parts them: the even weights make one fragment, and the odd ones the other.
      const int k = lane / 16 * 16 + lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2;
      const uint32_t first = in_panels(k, first_weight / 16) ^ 16 * pair;
      const uint4 f = ptx::load_fragments<true>(stage + first + 64 * 32 * step);
      return {__byte_perm(f.x, f.y, 0x6420), __byte_perm(f.z, f.w, 0x6420),
              __byte_perm(f.x, f.y, 0x7531), __byte_perm(f.z, f.w, 0x7531)};
    } else if constexpr (T::kTransposed) {
      const uint32_t first =
          swizzled(first_weight / 64 * 64 + lane % 16, first_weight % 64 / 8 + lane / 16);
      return ptx::load_fragments<true>(stage + (first ^ 32 * pair) + 16 * step * kRowBytes);
    } else {
      const uint32_t first = swizzled(first_weight + lane / 16 * 8 + lane % 8, lane / 8 % 2);
      return ptx::load_fragments(stage + (first ^ 32 * step) + 16 * pair * kRowBytes);
    }
  }

  template <DType kType>
  GK_DEVICE void load_weights(Word<kType> (&words)[2 * kAcross], uint32_t stage, int step) const {
#pragma unroll
    for (int i = 0; i < 2 * kAcross; i += 4) {
      const uint4 four = two_weights(stage, step, i / 4);
      words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
  }

  template <DType kTokens, DType kWeights>
  GK_DEVICE static void multiply_step(typename T::Product (&products)[kAcross][4], uint4 tokens,
                                      const Word<kWeights> (&weights)[2 * kAcross]) {
    const Word<kTokens> a[4] = {tokens.x, tokens.y, tokens.z, tokens.w};
#pragma unroll
    for (int j = 0; j < kAcross; ++j) multiply(products[j], a, weights + 2 * j);
  }

  // `meanwhile` is told how many quarters of the stage are under way.
  template <DType kTokens, DType kWeights>
  GK_DEVICE void multiply_stage(uint32_t stage, uint32_t scales, int zero, auto meanwhile) {
    if constexpr (T::kScaleSets == 0) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        Word<kWeights> weights[2 * kAcross];
        load_weights(weights, stage, step);
#pragma unroll
        for (int down = 0; down < kDown; ++down)
          multiply_step<kTokens, kWeights>(sums[down], tokens(stage, step, down), weights);
        meanwhile(step + 1);
      }
    } else {
#pragma unroll
      for (int set = 0; set < T::kScaleSets; ++set)
        multiply_set<kTokens, kWeights>(stage, set, scales + 4 * set * T::kThreads, zero,
                                        meanwhile);
    }
  }

  // FP8 tensor cores accumulate with few bits, so a scaled product starts from zero and is then
  // added in fp32. Each 16 tokens are loaded, multiplied and added in three turns, which overlap.
  template <DType kTokens, DType kWeights>
  GK_DEVICE void multiply_set(uint32_t stage, int set, uint32_t scales, int zero, auto meanwhile) {
    constexpr int kSteps = 4 / T::kScaleSets;
    Word<kWeights> weights[kSteps][2 * kAcross];
    uint4 fragments[kDown][kSteps];
    typename T::Product products[kDown][kAcross][4] = {};
    float2 rows[kDown], columns[kAcross];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      fragments[0][step] = tokens(stage, set + step, 0);
      load_weights(weights[step], stage, set + step);
    }
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      if constexpr (T::kBytesByK) {
        const uint32_t own = scales + 4 * (T::kTokens + parted_weight(j));
        columns[j] = {ptx::shared_at<float>(own), ptx::shared_at<float>(own + 8)};
      } else {
        const int weight = first_weight + 8 * j + 2 * seat.quarter;
        columns[j] = ptx::shared_at<float2>(scales + 4 * (T::kTokens + weight));
      }
      if constexpr (T::kLean) columns[j] = {columns[0].x, columns[0].x};
    }
#pragma unroll
    for (int down = 0; down < kDown; ++down) {
      const uint32_t own_scales = scales + 4 * (first_token + 16 * down + seat.row);
      rows[down] = {ptx::shared_at<float>(own_scales), ptx::shared_at<float>(own_scales + 32)};
      if (down > 0) add_scaled(down - 1, products[down - 1], rows[down - 1], columns);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (down + 1 < kDown) fragments[down + 1][step] = tokens(stage, set + step, down + 1);
        multiply_step<kTokens, kWeights>(products[down], fragments[down][step], weights[step]);
      }
      if (down + 1 == kDown) add_scaled(down, products[down], rows[down], columns);

      // Left alone, ptxas would put all additions last, with the tensor cores idle.
      const bool divides = kSteps > 1 && down + 1 < kDown;
#pragma unroll
      for (int j = 0; divides && j < kAcross; ++j) {
        ptx::pin(products[down][j]);
        if (down > 0) ptx::pin(sums[down - 1][j]);
      }
#pragma unroll
      for (int step = 1; step <= kSteps; ++step) {
        const int begun = set * kDown + down * kSteps + step;
        if (begun % kDown == 0) meanwhile(begun / kDown);
      }
      if (divides && down < 2) ptx::divide_schedule(zero & 1 << down);  // the third has a barrier
    }
  }

  GK_DEVICE void add_scaled(int down, const typename T::Product (&products)[kAcross][4],
                            float2 rows, const float2 (&columns)[kAcross]) {
#pragma unroll
    for (int i = 0; i < 4 * kAcross; ++i) {
      const float scale =
          __fmul_rn(i / 2 % 2 ? rows.y : rows.x, i % 2 ? columns[i / 4].y : columns[i / 4].x);
      float& sum = sums[down][i / 4][i % 4];
      sum = __fmaf_rn(float(products[i / 4][i % 4]), scale, sum);
    }
  }

  template <DType kOne, DType kOther>
  GK_DEVICE void multiply_either(const Params& p, auto... arguments) {
    const bool weights_are_one = p.weights.type == kOne;
    if (p.tokens.type == kOne) {
      weights_are_one ? multiply_stage<kOne, kOne>(arguments...)
                      : multiply_stage<kOne, kOther>(arguments...);
    } else {
      weights_are_one ? multiply_stage<kOther, kOne>(arguments...)
                      : multiply_stage<kOther, kOther>(arguments...);
    }
  }

  GK_DEVICE void multiply_any(const Params& p, auto... arguments) {
    using enum DType;
    if constexpr (T::kOperands == Operands::e4m3) {
      multiply_stage<e4m3, e4m3>(arguments...);
    } else if constexpr (T::kOperands == Operands::fine_fp8) {
      multiply_either<e4m3, e5m2>(p, arguments...);
    } else if constexpr (T::kOperands == Operands::integers) {
      multiply_either<i8, u8>(p, arguments...);
    } else if constexpr (T::kOperands == Operands::fine_integers) {
      multiply_stage<i8, i8>(arguments...);
    } else {
      p.tokens.type == bf16 ? multiply_stage<bf16, bf16>(arguments...)
                            : multiply_stage<f16, f16>(arguments...);
    }
  }

  GK_DEVICE void stage_sums(uint32_t staged) const {
    using Two = std::conditional_t<std::is_integral_v<typename T::Sum>, int2, float2>;
    staged += (first_token + seat.row) * T::kStagedRowBytes;
    if constexpr (!T::kBytesByK) staged += 4 * (first_weight + 2 * seat.quarter);
#pragma unroll
    for (int row = 0; row < 2 * kDown; ++row) {
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        const auto* two = sums[row / 2][j] + row % 2 * 2;
        const uint32_t own_row = staged + 8 * row * T::kStagedRowBytes;
        if constexpr (T::kBytesByK) {
          ptx::shared_at<typename T::Sum>(own_row + 4 * parted_weight(j)) = two[0];
          ptx::shared_at<typename T::Sum>(own_row + 4 * parted_weight(j) + 8) = two[1];
        } else {
          ptx::shared_at<Two>(own_row + 32 * j) = {two[0], two[1]};
        }
      }
    }
  }
};

}  // namespace gk::portable
