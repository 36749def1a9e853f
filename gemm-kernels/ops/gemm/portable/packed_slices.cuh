// Slices of packed weights. A lane's 16 bytes of a row share their scale, unless they are two
// groups of 16.
#pragma once

#include "ops/gemm/portable/decoders.cuh"
#include "ops/gemm/portable/slices.cuh"

namespace gk::portable {

// Only 8-bit weights come here with blocks of several rows.
template <class T>
GK_DEVICE uint32_t block_of_row(const ScaleRows& scales, uint32_t row) {
  return T::kFourBit ? row : row >> scales.row_shift;
}

// A warp copies its slices to shared memory of its own, which holds two of tokens and one of
// weights. Loads straight to registers would take twice as many of L1's cycles, or more.
template <class T, int kOctets>
struct PackedSlices {
  using Decoder = DecoderOf<T>;
  static constexpr int kLaneWeights = T::kLaneWeights;
  static constexpr int kDepth = T::kSliceDepth, kTokenBytes = 2 * kDepth;
  static constexpr int kBufferBytes = T::kTokens * kTokenBytes;
  // A step is eight of a lane's weights in each row, and a piece as many elements of a token.
  static constexpr int kSteps = kDepth / 32, kPieces = kDepth / 8, kGroups = T::kGroupsOf16 ? 2 : 1;

  struct Terms {
    RawScales<kLaneWeights> scales[kGroups], zero_points[kGroups];
  };

  const Params& p;
  const Seat seat;
  const LaneRows<kLaneWeights> weights;
  const GroupScales scales, zero_points;
  const char* const tokens;
  const int token_rows;  // from this lane's first on
  const uint32_t buffers, token_target;
  const typename Decoder::Constants constants;

  GK_DEVICE PackedSlices(const Params& params, const Tile& tile, Seat own_seat, uint32_t memory)
      : p(params),
        seat(own_seat),
        weights(p.weights, tile.group, seat, [&](int row) { return p.weight_row(tile.col + row); }),
        scales(p.weight_scale_rows, tile.group),
        zero_points(p.decoding.zero_points, tile.group),
        tokens(p.tokens.at(tile.group, tile.row + seat.lane / kPieces) + seat.lane % kPieces * 16),
        token_rows(tile.rows - seat.lane / kPieces),
        buffers(memory),
        token_target(
            ptx::held(memory + place_of(seat.lane / kPieces, seat.lane % kPieces), seat.lane)),
        constants(p, seat) {}

  // Neither the lanes that write 16-byte pieces nor those that read them meet in a bank.
  GK_DEVICE static uint32_t place_of(int row, int piece) {
    return row * kTokenBytes + 16 * (piece ^ (piece / 8 * 2 + row % 2));
  }

  // A lane reads only the weights that it copied itself.
  GK_DEVICE uint32_t weights_at(int i) const {
    return buffers + 2 * kBufferBytes + 16 * (32 * i + seat.lane);
  }

  GK_DEVICE void fetch_terms(Terms& terms, int first_k) const {
    uint32_t rows[kLaneWeights];
#pragma unroll
    for (int i = 0; i < kLaneWeights; ++i)
      rows[i] = block_of_row<T>(p.weight_scale_rows, weights.rows[i]);
    if constexpr (T::kLean) {
      terms.scales[0].template load_as<uint16_t>(scales.at(rows, first_k));
    } else {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int k = first_k + 16 * group;
        if constexpr (T::kScaleType == DType::e4m3) {
          terms.scales[group].template load_as<uint8_t>(scales.at(rows, k));
        } else {
          terms.scales[group].load(weight_scale_type<T>(p), scales.at(rows, k));
        }
        if (Decoder::kHasZeroPoints && p.decoding.zero_points.data)
          terms.zero_points[group].template load_as<uint8_t>(zero_points.at(rows, k));
      }
    }
  }

  // A lean instance has both groups' scales in the first one's place.
  GK_DEVICE static RawScales<kLaneWeights> scales_of(const Terms& terms, int group) {
    RawScales<kLaneWeights> own = terms.scales[T::kLean ? 0 : group];
#pragma unroll
    for (uint32_t& bits : own.bits) bits >>= T::kLean ? 8 * group : 0;
    return own;
  }

  GK_DEVICE static auto codes_of(const uint4& codes, int step) {
    if constexpr (T::kFourBit) {
      return word_of(codes, step);
    } else {
      return uint2{word_of(codes, 2 * step), word_of(codes, 2 * step + 1)};
    }
  }

  GK_DEVICE void fetch(Terms& terms, int slice, int buffer, uint64_t policy) const {
#pragma unroll
    for (int i = 0; i < kLaneWeights; ++i)
      ptx::stream_vector_async(weights_at(i), weights.at(slice, i), policy);
    fetch_terms(terms, kDepth / kSliceBytes * weights.byte_of(slice));

    const bool is_past_end = slice * kDepth + seat.lane % kPieces * 8 >= p.k;
    const char* source = step_from(tokens, slice, kTokenBytes);
#pragma unroll
    for (int row = 0; row < 8 * kOctets; row += 32 / kPieces) {
      if (row < 8 * (kOctets - 1) || row < token_rows) {
        ptx::copy_vector_or_zeros(token_target + buffer * kBufferBytes + row * kTokenBytes,
                                  step_from(source, row, p.tokens.row_bytes), is_past_end);
      }
    }
  }

  GK_DEVICE void add(const uint4 (&codes)[kLaneWeights], const Terms& terms, int group, int buffer,
                     SliceSums<T, kOctets>& sums) const {
    const Decoder decoder(p, constants, scales_of(terms, group), terms.zero_points[group]);
#pragma unroll
    for (int own_step = 0; own_step < kSteps / kGroups; ++own_step) {
      const int step = group * kSteps / kGroups + own_step;
      const uint32_t first =
          buffers + buffer * kBufferBytes + (place_of(seat.row, kSteps * seat.quarter) ^ 16 * step);
      uint4 x[kOctets];
#pragma unroll
      for (int j = 0; j < kOctets; ++j)
        x[j] = Decoder::arrange(ptx::shared_at<uint4>(first + 8 * j * kTokenBytes));
#pragma unroll
      for (int i = 0; i < kLaneWeights; i += 2) {
        uint32_t upper[4], lower[4];
        decoder.decode(codes_of(codes[i], step), i, upper);
        decoder.decode(codes_of(codes[i + 1], step), i + 1, lower);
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
#pragma unroll
      for (int group = 0; group < kGroups; ++group) add(codes, terms, group, buffer, sums);
    }
  }
};

}  // namespace gk::portable
