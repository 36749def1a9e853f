// What a warp of the streamed kernel loads and multiplies at a time: 64 bytes of each of its
// weights' rows, of which a lane takes 16. Tensor cores sum over K in any order, so if the lane
// takes the same elements of its tokens, no data has to move between lanes.
#pragma once

#include "ops/gemm/portable/parts.cuh"
#include "ptx/cache.cuh"

namespace gk::portable {

using ptx::step_from;

inline constexpr int kSliceBytes = plan::PortableInstance::kSliceBytes;

// Weights take the 16-row side of a product, and each 8 tokens the other.
template <class T, int kOctets>
using SliceSums = typename T::Sum[T::kLaneWeights / 2][kOctets][4];

GK_DEVICE uint32_t word_of(const uint4& four, int index) {
  return index == 0 ? four.x : index == 1 ? four.y : index == 2 ? four.z : four.w;
}

// A lane's rows of an operand. In place of what lies outside, it takes the nearest that exists.
template <int kCount>
struct LaneRows {
  const Rows& operand;
  const char* first;
  int own_byte;
  uint32_t rows[kCount];

  GK_DEVICE LaneRows(const Rows& all, int group, Seat seat, auto row_of)
      : operand(all), first(ptx::held_address(all.at(group, 0))), own_byte(16 * seat.quarter) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) rows[i] = ptx::held(row_of(seat.row + 8 * i), seat.lane);
  }

  GK_DEVICE bool has(int slice) const { return slice * kSliceBytes + own_byte < operand.bytes; }
  GK_DEVICE int byte_of(int slice) const {
    return smaller(slice * kSliceBytes + own_byte, operand.bytes - 16);
  }
  GK_DEVICE const char* at(int slice, int i) const {
    return step_from(first + uint32_t(byte_of(slice)), rows[i], operand.row_bytes);
  }
};

// One group's scales, or zero points.
struct GroupScales {
  const ScaleRows& all;
  const char* first;

  GK_DEVICE GroupScales(const ScaleRows& scales, int group)
      : all(scales), first(ptx::held_address(all.data + group * all.batch_bytes)) {}

  // The addresses for element `k` of some rows.
  template <int kCount>
  GK_DEVICE auto at(const uint32_t (&rows)[kCount], int k) const {
    const char* block = step_from(first, k >> all.col_shift, all.col_bytes);
    return [&, block](int i) { return step_from(block, rows[i], all.row_bytes); };
  }
};

// For operands of one type, which both go straight to registers.
template <class T, int kOctets>
struct PlainSlices {
  static constexpr int kLaneWeights = T::kLaneWeights;
  static constexpr bool kScaled = T::kScaleSets > 0;

  struct Fetched {
    uint4 weights[kLaneWeights], tokens[kOctets];
    RawScales<1> weight_scales, token_scales;  // of the row that has this lane's number
  };

  const Params& p;
  const Seat seat;
  const LaneRows<kLaneWeights> weights;
  const LaneRows<kOctets> tokens;
  const GroupScales weight_scales, token_scales;
  uint32_t weight_blocks[1], token_blocks[1];

  GK_DEVICE PlainSlices(const Params& params, const Tile& tile, Seat own_seat)
      : p(params),
        seat(own_seat),
        weights(p.weights, tile.group, seat, [&](int row) { return p.weight_row(tile.col + row); }),
        tokens(p.tokens, tile.group, seat,
               [&](int row) { return tile.row + smaller(row, tile.rows - 1); }),
        weight_scales(p.weight_scale_rows, tile.group),
        token_scales(p.token_scale_rows, tile.group) {
    static_assert(T::kWeights == 32);
    weight_blocks[0] = p.weight_scales.block_of(p.weight_row(tile.col + seat.lane));
    token_blocks[0] = p.token_scales.block_of(tile.row + smaller(seat.lane, tile.rows - 1));
  }

  GK_DEVICE void fetch(Fetched& fetched, int slice, uint64_t policy) const {
#pragma unroll
    for (int i = 0; i < kLaneWeights; ++i)
      fetched.weights[i] = ptx::load_past_l1(weights.at(slice, i), policy);
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      const auto* address = reinterpret_cast<const uint4*>(tokens.at(slice, i));
      __builtin_assume(__isGlobal(address));
      fetched.tokens[i] = {};
      if (tokens.has(slice)) fetched.tokens[i] = *address;
    }
    if constexpr (kScaled) {
      const int k = weights.byte_of(slice);
      fetched.weight_scales.load(p.weight_scales.type, weight_scales.at(weight_blocks, k));
      fetched.token_scales.load(p.token_scales.type, token_scales.at(token_blocks, k));
    }
  }

  GK_DEVICE static void accumulate(const Fetched& fetched, SliceSums<T, kOctets>& sums) {
#pragma unroll
    for (int step = 0; step < 4; step += 2) {
      Word<T::kTokenType> tokens[kOctets][2];
#pragma unroll
      for (int j = 0; j < 2 * kOctets; ++j)
        tokens[j / 2][j % 2] = word_of(fetched.tokens[j / 2], step + j % 2);
#pragma unroll
      for (int i = 0; i < kLaneWeights; i += 2) {
        const uint4 &upper = fetched.weights[i], &lower = fetched.weights[i + 1];
        const Word<T::kTokenType> weights[4] = {word_of(upper, step), word_of(lower, step),
                                                word_of(upper, step + 1), word_of(lower, step + 1)};
#pragma unroll
        for (int j = 0; j < kOctets; ++j) multiply(sums[i / 2][j], weights, tokens[j]);
      }
    }
  }

  GK_DEVICE void add(const Fetched& fetched, SliceSums<T, kOctets>& sums) const {
    if constexpr (kScaled) {
      SliceSums<T, kOctets> products = {};
      accumulate(fetched, products);
      float weight_scale[1], token_scale[1], rows[kLaneWeights], columns[2 * kOctets];
      fetched.weight_scales.convert(p.weight_scales.type, weight_scale);
      fetched.token_scales.convert(p.token_scales.type, token_scale);
#pragma unroll
      for (int i = 0; i < kLaneWeights; ++i)
        rows[i] = __shfl_sync(~0u, weight_scale[0], seat.row + 8 * i);
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i)
        columns[i] = __shfl_sync(~0u, token_scale[0], i / 2 * 8 + 2 * seat.quarter + i % 2);
#pragma unroll
      for (int row = 0; row < kLaneWeights; ++row) {
#pragma unroll
        for (int col = 0; col < 2 * kOctets; ++col) {
          const int i = row % 2 * 2 + col % 2;
          float& sum = sums[row / 2][col / 2][i];
          sum = __fmaf_rn(products[row / 2][col / 2][i], __fmul_rn(rows[row], columns[col]), sum);
        }
      }
    } else {
      accumulate(fetched, sums);
    }
  }

  // Takes every `warps`-th of `count` slices, and loads one while it multiplies another.
  GK_DEVICE void sum(int count, int warps, uint64_t policy, SliceSums<T, kOctets>& sums) const {
    // A warp cannot wait for some of its loads and not for later ones, so it must wait for a slice
    // before it asks for the next. Addresses that seem to need the slice hold the compiler to that.
    const auto step = [&](int slice, const Fetched& own, Fetched& next) {
      fetch(next, slice + warps + (own.weights[0].x & p.zero), policy);
      ptx::divide_schedule(p.zero);
      add(own, sums);
    };
    Fetched even = {}, odd = {};
    fetch(even, seat.warp, policy);
#pragma unroll 1
    for (int slice = seat.warp; slice < count; slice += 2 * warps) {
      step(slice, even, odd);
      if (slice + warps >= count) break;
      step(slice + warps, odd, even);
    }
  }
};

}  // namespace gk::portable
