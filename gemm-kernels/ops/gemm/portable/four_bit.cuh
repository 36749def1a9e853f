// Slices of 4-bit weights. A lane's 32 weights of a row share their scale, whatever the size of a
// group.
#pragma once

#include "ops/gemm/portable/decoders.cuh"
#include "ops/gemm/portable/slices.cuh"

namespace gk::portable {

// A warp copies its slices to shared memory of its own, which holds two of tokens and one of
// weights. Loads straight to registers would take twice as many of L1's cycles, or more.
template <class T, int kOctets>
struct FourBitSlices {
  using Decoder = DecoderOf<T>;
  static constexpr int kLaneWeights = T::kLaneWeights;
  static constexpr int kDepth = 2 * kSliceBytes, kTokenBytes = 2 * kDepth;
  static constexpr int kBufferBytes = T::kTokens * kTokenBytes;

  struct Terms {
    RawScales<kLaneWeights> scales, zero_points;
  };

  const Params& p;
  const Seat seat;
  const LaneRows<kLaneWeights> weights;
  const GroupScales scales, zero_points;
  const char* const tokens;
  const int token_rows;  // from this lane's first on
  const uint32_t buffers, token_target;
  const typename Decoder::Constants constants;

  GK_DEVICE FourBitSlices(const Params& params, const Tile& tile, Seat own_seat, uint32_t memory)
      : p(params),
        seat(own_seat),
        weights(p.weights, tile.group, tile.col, p.weights.count, seat),
        scales(p.weight_scale_rows, tile.group),
        zero_points(p.zero_points, tile.group),
        tokens(p.tokens.at(tile.group, tile.row + seat.lane / 16) + seat.lane % 16 * 16),
        token_rows(tile.rows - seat.lane / 16),
        buffers(memory),
        token_target(ptx::held(memory + place_of(seat.lane / 16, seat.lane % 16), seat.lane)),
        constants(p, seat) {}

  // Neither the lanes that write 16-byte pieces nor those that read them meet in a bank.
  GK_DEVICE static uint32_t place_of(int row, int piece) {
    return row * kTokenBytes + 16 * (piece ^ (piece / 8 * 2 + row % 2));
  }

  // A lane reads only the weights that it copied itself.
  GK_DEVICE uint32_t weights_at(int i) const {
    return buffers + 2 * kBufferBytes + 16 * (32 * i + seat.lane);
  }

  GK_DEVICE void fetch(Terms& terms, int slice, int buffer, uint64_t policy) const {
#pragma unroll
    for (int i = 0; i < kLaneWeights; ++i)
      ptx::stream_vector_async(weights_at(i), weights.at(slice, i), policy);
    const int k = 2 * weights.byte_of(slice);
    terms.scales.load(weight_scale_type<T>(p), scales.at(weights.rows, k));
    if (Decoder::kHasZeroPoints && p.zero_points.data)
      terms.zero_points.template load_as<uint8_t>(zero_points.at(weights.rows, k));

    const bool is_past_end = slice * kDepth + seat.lane % 16 * 8 >= p.k;
    const char* source = step_from(tokens, slice, kTokenBytes);
#pragma unroll
    for (int row = 0; row < 8 * kOctets; row += 2) {
      if (row < 8 * (kOctets - 1) || row < token_rows) {
        ptx::copy_vector_or_zeros(token_target + buffer * kBufferBytes + row * kTokenBytes,
                                  step_from(source, row, p.tokens.row_bytes), is_past_end);
      }
    }
  }

  GK_DEVICE void add(const uint4 (&codes)[kLaneWeights], const Terms& terms, int buffer,
                     SliceSums<T, kOctets>& sums) const {
    const Decoder decoder(p, constants, terms.scales, terms.zero_points);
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
        decoder.decode(word_of(codes[i], step), i, upper);
        decoder.decode(word_of(codes[i + 1], step), i + 1, lower);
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

  // As in `PlainSlices`.
  GK_DEVICE void sum(int count, int warps, uint64_t policy, SliceSums<T, kOctets>& sums) const {
    Terms next;
    if (seat.warp < count) fetch(next, seat.warp, 0, policy);
#pragma unroll 1
    for (int slice = seat.warp, buffer = 0; slice < count; slice += warps, buffer ^= 1) {
      ptx::wait_for_copies();
      __syncwarp();
      const Terms terms = next;
      uint4 codes[kLaneWeights];
#pragma unroll
      for (int i = 0; i < kLaneWeights; ++i) codes[i] = ptx::shared_at<uint4>(weights_at(i));
      if (slice + warps < count) fetch(next, slice + warps, buffer ^ 1, policy);
      add(codes, terms, buffer, sums);
    }
  }
};

}  // namespace gk::portable
