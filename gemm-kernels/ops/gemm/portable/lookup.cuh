// Decodes any 16 levels, as `decoders.cuh` describes. Shared memory is too slow to look up all of a
// lane's weights, and so are byte permutations, so each takes some of the rows.
#pragma once

#include "ops/gemm/portable/parts.cuh"

namespace gk::portable {

using ptx::permute;

// `?:` would choose between the addresses of constants, and load those one lane after the other.
GK_DEVICE float chosen(int is_first, float first, float second) {
  asm("slct.f32.s32 %0, %0, %1, %2;" : "+f"(second) : "f"(first), "r"(-is_first));
  return second;
}

// The finished 16-bit values of eight codes, with their low and high bytes apart.
struct EightValues {
  uint2 low, high;

  template <DType kType>
  GK_DEVICE static EightValues of(const float (&levels)[8], float scale) {
    const auto pair = [&](int i) {
      return cuda::pack_16bit(kType, __fmul_rn(levels[i], scale), __fmul_rn(levels[i + 1], scale));
    };
    const uint4 pairs = {pair(0), pair(2), pair(4), pair(6)};
    return {{permute(pairs.x, pairs.y, 0x6420), permute(pairs.z, pairs.w, 0x6420)},
            {permute(pairs.x, pairs.y, 0x7531), permute(pairs.z, pairs.w, 0x7531)}};
  }

  GK_DEVICE EightValues of_neighbour() const {
    const auto swap = [](uint32_t word) { return __shfl_xor_sync(~0u, word, 1); };
    return {{swap(low.x), swap(low.y)}, {swap(high.x), swap(high.y)}};
  }
};

template <class T>
struct LookupDecoder {
  static constexpr DType kType = T::kTokenType;
  static constexpr int kLaneWeights = T::kLaneWeights, kPermutedRows = kLaneWeights / 3;
  using LaneBits = RawScales<kLaneWeights>;
  static constexpr bool kHasZeroPoints = false;
  // The table has the two levels of each byte, 16 times over so that no lanes meet in a bank.
  static constexpr int kEntryBytes = 16 * sizeof(float2);
  static_assert(256 * kEntryBytes == plan::PortableInstance::kTableBytes);

  // A warp writes the 16 entries that share their second level.
  GK_DEVICE static void write_table(const Params& p, int warp) {
    const int lane = threadIdx.x % 32;
    float firsts[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* four = p.decoding.levels + 4 * i;
      firsts[i] =
          chosen(lane & 16, chosen(lane & 8, four[3], four[2]), chosen(lane & 8, four[1], four[0]));
    }
#pragma unroll 1
    for (int code = warp; code < 16; code += blockDim.x / 32) {
      const float second = p.decoding.levels[code];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::shared_at<float4>(shared_memory() + (16 * code + 4 * i) * kEntryBytes + 16 * lane) = {
            firsts[i], second, firsts[i], second};
      }
    }
  }

  // Even lanes work out the values of codes 0 to 7 and odd lanes the others, for both of them.
  struct Constants {
    uint32_t table, own_half_first;
    float levels[8];

    GK_DEVICE Constants(const Params& p, Seat seat)
        : table(ptx::held(shared_memory() + sizeof(float2) * (seat.lane % 16), seat.lane)),
          own_half_first(ptx::held(seat.lane % 2 ? 0x76547654 : 0x32103210, seat.lane)) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        levels[i] = ptx::held(chosen(seat.lane & 1, p.decoding.levels[8 + i], p.decoding.levels[i]),
                              seat.lane);
    }
  };

  const Constants& lane;
  float scales[kLaneWeights];
  EightValues own[kPermutedRows], others[kPermutedRows];

  GK_DEVICE LookupDecoder(const Params& p, const Constants& constants, const LaneBits& raw,
                          const LaneBits&)
      : lane(constants) {
    raw.convert(weight_scale_type<T>(p), scales);
#pragma unroll
    for (int i = 0; i < kPermutedRows; ++i) {
      own[i] = EightValues::of<kType>(lane.levels, scales[i]);
      others[i] = own[i].of_neighbour();
    }
    const bool neighbours_share_scales = p.weight_scale_rows.col_shift > 5;
    if (neighbours_share_scales) return;
#pragma unroll
    for (int i = 0; i < kPermutedRows; ++i)
      others[i] =
          EightValues::of<kType>(lane.levels, __shfl_xor_sync(~0u, scales[i], 1)).of_neighbour();
  }

  GK_DEVICE void look_up(uint32_t codes, int row, uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      // A dot product picks a byte, multiplies it and adds the table's address, all at once.
      const float2 levels =
          ptx::shared_at<float2>(__dp4a(codes, uint32_t{kEntryBytes} << 8 * j, lane.table));
      pairs[j] = cuda::pack_16bit(kType, __fmul_rn(levels.x, scales[row]),
                                  __fmul_rn(levels.y, scales[row]));
    }
  }

  // A code's low bits pick from both halves of the values, and its top bit between the two.
  GK_DEVICE void pick(uint32_t codes, int row, uint32_t (&pairs)[4]) const {
    const uint32_t places = codes & 0x77777777;
    const uint32_t halves = (codes >> 1 & 0x44444444) ^ lane.own_half_first;
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      const auto four_bytes = [&](uint2 one, uint2 other) {
        return permute(permute(one.x, one.y, places >> 8 * j),
                       permute(other.x, other.y, places >> 8 * j), halves >> 8 * j);
      };
      const uint32_t low = four_bytes(own[row].low, others[row].low);
      const uint32_t high = four_bytes(own[row].high, others[row].high);
      pairs[j] = permute(low, high, 0x5140), pairs[j + 1] = permute(low, high, 0x7362);
    }
  }

  GK_DEVICE void decode(uint32_t codes, int row, uint32_t (&pairs)[4]) const {
    row < kPermutedRows ? pick(codes, row, pairs) : look_up(codes, row, pairs);
  }

  GK_DEVICE static uint4 arrange(uint4 x) { return x; }
};

}  // namespace gk::portable
