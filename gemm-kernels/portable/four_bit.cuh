// Slices of 4-bit weights, which are decoded in registers to the very bits that `dequantize` gives.
// A lane's 32 weights of a row share their scale, whatever the size of a group.
#pragma once

#include "portable/slices.cuh"

namespace gk::portable {

// Integer codes with scales of the tokens' type, two at a time in that type's own arithmetic.
template <DType kType, int kLaneWeights>
struct WholeDecoder {
  using LaneBits = RawScales<kLaneWeights>;
  // With its bits inverted and set into the mantissa of a negative power of two, a code reads as
  // code - kOffset. Then kOffset - zero point is exact in bf16 too, for any zero point.
  static constexpr uint32_t kPattern = kType == DType::bf16 ? 0xc30fc30f : 0xe40fe40f;
  static constexpr float kOffset = kType == DType::bf16 ? 143.0f : 1039.0f;
  using Pair = std::conditional_t<kType == DType::bf16, __nv_bfloat162, __half2>;

  uint32_t pattern, addends[kLaneWeights], scales[kLaneWeights];

  GK_DEVICE static void load(LaneBits& raw, DType, auto address_of) {
    raw.template load_as<uint16_t>(address_of);
  }

  GK_DEVICE WholeDecoder(const Params& p, const LaneBits& raw, const LaneBits& zero_points) {
    // Inverting its top bit makes int4 a uint4 whose zero point is 8.
    const bool is_signed = p.weights.type == DType::i4;
    pattern = kPattern ^ (is_signed ? 0x00080008 : 0);
    const float offset = 0x1p23f + kOffset - (is_signed ? 8 : 0);
#pragma unroll
    for (int i = 0; i < kLaneWeights; ++i) {
      const float addend = offset - __uint_as_float(zero_points.bits[i] | 0x4b000000);
      addends[i] = cuda::pack_16bit(kType, addend, addend);
      scales[i] = __byte_perm(raw.bits[i], 0, 0x1010);
    }
  }

  GK_DEVICE static Pair pair_of(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }

  // Pair j holds codes j and j + 4.
  GK_DEVICE void decode(uint32_t codes, int row, uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint32_t shifted;
      asm("lop3.b32 %0, %1, 0x000f000f, %2, 0x6a;"
          : "=r"(shifted)
          : "r"(codes >> 4 * j), "r"(pattern));
      const Pair value =
          __hmul2_rn(__hadd2_rn(pair_of(shifted), pair_of(addends[row])), pair_of(scales[row]));
      pairs[j] = reinterpret_cast<const uint32_t&>(value);
    }
  }

  // Eight tokens' elements, paired as the codes are.
  GK_DEVICE static uint4 arrange(uint4 x) {
    return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632),
            __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632)};
  }
};

// Any codes and scales, in fp32. The levels are a table in shared memory, and the whole numbers
// from -255 on come before them, so that a zero point only moves the table's start.
template <DType kType, int kLaneWeights>
struct TableDecoder {
  using LaneBits = RawScales<kLaneWeights>;
  static constexpr int kBefore = 255;
  static_assert(4 * (kBefore + 16) <= plan::PortableInstance::kLevelBytes);

  uint32_t tables[kLaneWeights];
  float scales[kLaneWeights];

  GK_DEVICE static void write_table(const Params& p) {
#pragma unroll 1
    for (int i = threadIdx.x; i < kBefore + 16; i += blockDim.x)
      ptx::shared_at<float>(shared_memory() + 4 * i) =
          i < kBefore ? i - kBefore : p.levels[i - kBefore];
  }

  GK_DEVICE static void load(LaneBits& raw, DType type, auto address_of) {
    raw.load(type, address_of);
  }

  GK_DEVICE TableDecoder(const Params& p, const LaneBits& raw, const LaneBits& zero_points) {
    raw.convert(p.weight_scales.type, scales);
#pragma unroll
    for (int i = 0; i < kLaneWeights; ++i)
      tables[i] = shared_memory() + 4 * (kBefore - zero_points.bits[i]);
  }

  GK_DEVICE void decode(uint32_t codes, int row, uint32_t (&pairs)[4]) const {
    // A dot product picks a byte, multiplies it by 4 and adds the table's address, all at once.
    const auto value = [&](uint32_t bytes, int j) {
      const uint32_t address = __dp4a(bytes & 0x0f0f0f0f, 4u << 8 * j, tables[row]);
      return __fmul_rn(ptx::shared_at<float>(address), scales[row]);
    };
#pragma unroll
    for (int j = 0; j < 4; ++j)
      pairs[j] = cuda::pack_16bit(kType, value(codes, j), value(codes >> 4, j));
  }

  GK_DEVICE static uint4 arrange(uint4 x) { return x; }
};

// A lane needs 64 bytes of a token. Loading those itself would be slow, so its warp copies whole
// rows to shared memory of its own, which holds two slices.
template <class T, int kOctets, class Decoder>
struct FourBitSlices {
  static constexpr int kLaneWeights = T::kLaneWeights;
  static constexpr int kDepth = 2 * kSliceBytes, kTokenBytes = 2 * kDepth;
  static constexpr int kBufferBytes = T::kTokens * kTokenBytes;

  struct Fetched {
    uint4 weights[kLaneWeights];
    RawScales<kLaneWeights> scales, zero_points;
  };

  const Params& p;
  const Seat seat;
  const int group;
  const LaneRows<kLaneWeights> weights;
  const char* const tokens;
  const int token_rows;  // from this lane's first on
  const uint32_t buffers;

  GK_DEVICE FourBitSlices(const Params& params, const Tile& tile, Seat own_seat, uint32_t memory)
      : p(params),
        seat(own_seat),
        group(tile.group),
        weights(p.weights, group, tile.col, p.weights.count, seat),
        tokens(p.tokens.at(tile.group, tile.row + seat.lane / 16) + seat.lane % 16 * 16),
        token_rows(tile.rows - seat.lane / 16),
        buffers(memory) {}

  // Neither the lanes that write 16-byte pieces nor those that read them meet in a bank.
  GK_DEVICE static uint32_t place_of(int row, int piece) {
    return row * kTokenBytes + 16 * (piece ^ (piece / 8 * 2 + row % 2));
  }

  GK_DEVICE void fetch(Fetched& fetched, int slice, int zero, int buffer, uint64_t policy) const {
    weights.stream(fetched.weights, slice + zero, policy);
    const int k = 2 * weights.byte_of(slice + zero);
    Decoder::load(fetched.scales, p.weight_scales.type,
                  scales_at(p.weight_scale_rows, group, weights.rows, k));
    if (p.zero_points.data)
      fetched.zero_points.template load_as<uint8_t>(
          scales_at(p.zero_points, group, weights.rows, k));

    const uint32_t target =
        buffers + buffer * kBufferBytes + place_of(seat.lane / 16, seat.lane % 16);
    const bool is_past_end = slice * kDepth + seat.lane % 16 * 8 >= p.k;
    const char* source = step_from(tokens, slice, kTokenBytes);
    const int rows = slice * kDepth < p.k ? token_rows : 0;
#pragma unroll
    for (int row = 0; row < 8 * kOctets; row += 2) {
      if (row < 8 * (kOctets - 1) ? rows > 0 : row < rows)
        ptx::copy_vector_or_zeros(target + row * kTokenBytes,
                                  step_from(source, row, p.tokens.row_bytes), is_past_end);
    }
  }

  GK_DEVICE void add(const Fetched& fetched, int buffer, SliceSums<T, kOctets>& sums) const {
    const Decoder decoder(p, fetched.scales, fetched.zero_points);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint32_t first =
          buffers + buffer * kBufferBytes + (place_of(seat.row, 4 * seat.quarter) ^ 16 * step);
      uint4 x[kOctets];
#pragma unroll
      for (int j = 0; j < kOctets; ++j)
        x[j] = Decoder::arrange(ptx::shared_at<uint4>(first + 8 * j * kTokenBytes));
#pragma unroll
      for (int i = 0; i < kLaneWeights; i += 2) {
        uint32_t upper[4], lower[4];
        decoder.decode(word_of(fetched.weights[i], step), i, upper);
        decoder.decode(word_of(fetched.weights[i + 1], step), i + 1, lower);
#pragma unroll
        for (int half = 0; half < 4; half += 2) {
#pragma unroll
          for (int j = 0; j < kOctets; ++j) {
            ptx::multiply_fragments<T::kTokenType, T::kTokenType>(
                sums[i / 2][j], {upper[half], lower[half], upper[half + 1], lower[half + 1]},
                {word_of(x[j], half), word_of(x[j], half + 1)});
          }
        }
      }
    }
  }
};

}  // namespace gk::portable
