// Slices of 4-bit weights. A lane's 32 weights of a row share their scale, whatever the size of a
// group.
#pragma once

#include "portable/decoders.cuh"
#include "portable/slices.cuh"

namespace gk::portable {

// A lane needs 64 bytes of a token. Loading those itself would be slow, so its warp copies whole
// rows to shared memory of its own, which holds two slices.
template <class T, int kOctets>
struct FourBitSlices {
  using Decoder = DecoderOf<T>;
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
