// The main loop for 4-bit weights. They are decoded on their way from a stage to registers, where
// wgmma takes them as its 64-row operand. Every instance sums in the same order.
#pragma once

#include "ops/gemm/hopper/decoders.cuh"
#include "ops/gemm/hopper/stages.cuh"
#include "ptx/cache.cuh"
#include "ptx/shared.cuh"
#include "ptx/wgmma.cuh"

namespace gk::hopper {

// Scales and zero points come straight from memory, whatever their strides. A set is `kSetCols`
// columns that share them. The four lanes that have the same rows each load another set's, a round
// of four sets ahead.
template <class T, class Decoder, int kSetCols>
class GroupScales {
 public:
  using Terms = typename Decoder::Terms;
  static constexpr int kRows = 2 * T::kParts;

  GK_DEVICE GroupScales(const Params& params, const Tile& tile, Seat seat)
      : params_(params.decoding),
        col_(tile.k_begin * T::kStageCols + seat.lane % 4 * kSetCols),
        group_(tile.group),
        first_row_(tile.col + 16 * seat.warp + seat.lane / 4) {
    fetch();
  }

  GK_DEVICE void begin_round(const Decoder& decoder) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Fetched& next = fetched_[i];
      own_[i] = decoder.terms_of(next.scale[0] | next.scale[1] | next.scale[2], next.zero_point);
    }
    col_ += 4 * kSetCols;
    fetch();
  }

  GK_DEVICE void take(int set_of_round, Terms (&terms)[kRows]) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int word = 0; word < sizeof(Terms) / 4; ++word)
        terms[i].words[word] = __shfl_sync(~0u, own_[i].words[word], set_of_round, 4);
    }
  }

 private:
  struct Fetched {
    uint32_t scale[3] = {}, zero_point = 0;  // a load for each size, so that none waits for another
  };

  GK_DEVICE const char* place_of(const GroupRows& all, uint32_t row, uint32_t col) const {
    return all.data + group_ * all.batch_stride + uint64_t{col >> all.col_shift} * all.col_stride +
           uint64_t{row >> all.row_shift} * all.row_stride;
  }

  template <class Bits>
  GK_DEVICE uint32_t load_scale(const char* place) const {
    if constexpr (Decoder::kScaleSizes == sizeof(Bits)) return ptx::load_as_word<Bits>(place);
    if constexpr (!(Decoder::kScaleSizes & sizeof(Bits))) return 0;
    return ptx::load_or_zero<Bits>(place, params_.scales.bytes == sizeof(Bits));
  }

  GK_DEVICE void fetch() {
    const int col = smaller(col_, params_.last_col);
    asm volatile("" : "+r"(first_row_));  // or each row's addresses would stay in registers
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = smaller(first_row_ + i / 2 * 128 + i % 2 * 8, params_.last_row);
      const char* scale = place_of(params_.scales, row, col);
      fetched_[i] = {
          {load_scale<uint8_t>(scale), load_scale<uint16_t>(scale), load_scale<uint32_t>(scale)}};
      if constexpr (Decoder::kHasZeroPoints) {
        fetched_[i].zero_point = ptx::load_or_zero<uint8_t>(place_of(params_.zero_points, row, col),
                                                            params_.zero_points.bytes > 0);
      }
    }
  }

  const DecodingParams& params_;
  int col_;
  const int group_;
  int first_row_;
  Fetched fetched_[kRows];
  Terms own_[kRows];
};

// A stage is four chunks of 32 columns. While one chunk's products run, the next is decoded.
template <class T, class Decoder, int kSetCols>
GK_DEVICE void decode_and_multiply(const Params& params, Sums<T>& sums, MathRing<T>& ring,
                                   Seat seat, const Tile& tile, int stages) {
  using Scales = GroupScales<T, Decoder, kSetCols>;
  constexpr int kRows = Scales::kRows, kSets = T::kStageCols / kSetCols;
  constexpr int kRoundStages = larger(4 / kSets, 1);
  static_assert(T::kWarpgroups == 2 && T::kWeightRowBytes == 64);
  Scales scales(params, tile, seat);
  const Decoder decoder(params.decoding, seat.lane);
  const uint32_t own_bytes = held(0x40 + seat.lane % 4 * 0x11, seat.lane);
  // With the 64-byte swizzle.
  const uint32_t own_row =
      held((16 * seat.warp + seat.lane / 4) * T::kWeightRowBytes + seat.lane / 8 * 16, seat.lane);

  uint4 codes[kRows];
  const auto read_codes = [&](int chunk) {
    const uint32_t first = (ring.operands() + own_row) ^ 16 * chunk;
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      codes[i] = ptx::shared_at<uint4>(first + (i / 2 * 128 + i % 2 * 8) * T::kWeightRowBytes);
  };

  const auto multiply_stage = [&](int turn) {
    typename Decoder::Terms terms[kRows];
    ring.wait_until_filled();
    read_codes(0);
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
      uint32_t weights[2][T::kParts][4];
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const int col = 32 * chunk + 16 * step, set = col / kSetCols;
        if (col % kSetCols == 0 && set == 4) scales.begin_round(decoder);
        if (col % kSetCols == 0) scales.take(turn * kSets + set % 4, terms);
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          const uint32_t bytes = step == 0 ? __byte_perm(codes[i].x, codes[i].y, own_bytes)
                                           : __byte_perm(codes[i].z, codes[i].w, own_bytes);
          weights[step][i / 2][i % 2] = decoder.decode(bytes, 0, terms[i]);
          weights[step][i / 2][i % 2 + 2] = decoder.decode(bytes, 1, terms[i]);
        }
      }
      if (chunk < 3) read_codes(chunk + 1);
#pragma unroll
      for (int i = 0; i < 2 * T::kParts; ++i) ptx::pin(weights[i % 2][i / 2]);
      for (auto& part : sums) ptx::pin(part);
      ptx::begin_products();
#pragma unroll
      for (int i = 0; i < 2 * T::kParts; ++i) {
        const int step = i / T::kParts, part = i % T::kParts;
        const int byte = T::kTokenOffset + chunk / 2 * T::kTokens * plan::kStageBytesOfK +
                         chunk % 2 * 64 + 32 * step;
        const uint32_t* own = weights[step][part];
        ptx::add_product<T::kTypeB, false>(sums[part], {own[0], own[1], own[2], own[3]},
                                           ptx::describe_operand(ring.location() + byte / 16));
      }
      ptx::commit_products();
      // ptxas would keep the registers of a product that outlasts a turn from all other code.
      ptx::wait_for_products(chunk < 3);
    }
    for (auto& part : sums) ptx::pin(part);
    ring.release(ring.stage);
    ring.advance();
  };

#pragma unroll 1
  for (; stages > 0; stages -= kRoundStages) {
    scales.begin_round(decoder);
#pragma unroll 1
    for (int turn = 0; turn < (kRoundStages == 1 ? 1 : smaller(stages, kRoundStages)); ++turn)
      multiply_stage(turn);
  }
}

template <class T>
GK_DEVICE void multiply_coded_stages(const Params& params, Sums<T>& sums, MathRing<T>& ring,
                                     Seat seat, const Tile& tile, int stages) {
  constexpr DType kType = T::kTypeB;
  seat = seat.anew();
  const auto run = [&]<class Decoder, int kLargeSet, int kSmallSet>() {
    if (params.decoding.group_cols >= kLargeSet) {
      decode_and_multiply<T, Decoder, kLargeSet>(params, sums, ring, seat, tile, stages);
    } else {
      decode_and_multiply<T, Decoder, kSmallSet>(params, sums, ring, seat, tile, stages);
    }
  };
  using plan::Decoding;
  const Decoding way = params.decoding.way;
  if (way == Decoding::whole) return run.template operator()<WholeDecoder<kType>, 128, 32>();
  if constexpr (kType == DType::bf16) {
    if (way == Decoding::fused) return run.template operator()<FusedDecoder<kType>, 128, 32>();
    if (way == Decoding::e2m1) return run.template operator()<E2m1Decoder, 32, 16>();
  }
  run.template operator()<LookupDecoder<kType>, 64, 16>();
}

}  // namespace gk::hopper
