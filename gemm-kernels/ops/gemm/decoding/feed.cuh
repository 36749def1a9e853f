// Takes a warp's codes from a stage to the register operand of its products, in 16 bits.
//
// `T` names the tokens' type `kTokenType`, `kCodeBits`, the warp's `kParts`, the `kStageCols`
// and `kCodeRowBytes` of a stage, and whether the codes are `kTransposed`: whether those rows run
// along K.
#pragma once

#include "ops/gemm/decoding/decoders.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace gk::decoding {

// A step along K is 32 bytes of a token.
template <class T, int kSteps>
using Fragments = uint32_t[kSteps][T::kParts][4];

// A chunk is two steps, and a set is `kSetCols` columns that share their terms. The four lanes that
// have the same rows each load another set's terms, a round of four sets ahead.
//
// Transposed codes are decoded as they lie, with a set for each step, and then turned.
template <class T, class Decoder, int kSetCols>
class Feed {
 public:
  using Chunk = Fragments<T, 2>;
  static constexpr int kChunks = T::kStageCols / 32;

  // `row_of` gives the matrix's row for one of the tile's.
  GK_DEVICE Feed(const Params& p, const WarpWeights& warp, int lane, auto row_of)
      : decoder_(p, lane),
        loader_(p, warp.group,
                [&](int i) { return row_of(warp.run(i) + (T::kTransposed ? 0 : lane / 4)); }),
        col_(warp.first_col + lane % 4 * kSetCols + (T::kTransposed ? lane / 4 : 0)),
        gap_bytes_(warp.gap * T::kCodeRowBytes) {
    loader_.fetch(col_);
    const int byte = warp.first * T::kCodeBits / 8;
    place_ = ptx::held(T::kTransposed ? place_of<T::kCodeRowBytes>(lane / 4, byte / 16) + byte % 16
                                      : place_of<T::kCodeRowBytes>(warp.first + lane / 4, 0),
                       lane);
  }

  // Calls `multiply(turn, is_last)` for each stage.
  GK_DEVICE void for_each_stage(int stages, auto multiply) {
#pragma unroll 1
    for (; stages > 0; stages -= kRoundStages) {
      begin_round();
      if constexpr (kRoundStages == 1) {
        multiply(0, stages == 1);
      } else {
#pragma unroll 1
        for (int turn = 0; turn < smaller(stages, kRoundStages); ++turn)
          multiply(turn, turn + 1 == stages);
      }
    }
  }

  GK_DEVICE void read(uint32_t stage, int index) {
#pragma unroll
    for (int j = 0; j < 2 * kRows; ++j) {
      const int step = j / kRows, i = j % kRows;
      const uint32_t address = T::kTransposed
                                   ? ((stage + place_) ^ i / 2 * kStepBytes) +
                                         (32 * index + 16 * step + i % 2 * 8) * T::kCodeRowBytes
                                   : ((stage + place_) ^ (2 * index + step) * kStepBytes) +
                                         i / 2 * 16 * T::kCodeRowBytes + i % 2 * gap_bytes_;
      if (T::kCodeBits == 8) {
        codes_[step][i] = ptx::shared_at<uint4>(address);
      } else if (T::kTransposed) {
        const uint2 two = ptx::shared_at<uint2>(address);
        codes_[step][i] = {two.x, two.y};
      } else if (step == 0) {
        const uint4 four = ptx::shared_at<uint4>(address);
        codes_[0][i] = {four.x, four.y}, codes_[1][i] = {four.z, four.w};
      }
    }
  }

  // The chunk that was read last.
  GK_DEVICE void decode(int turn, int index, Chunk& chunk) {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      if (const int col = 32 * index + 16 * step; col % kSetCols == 0) {
        if (col / kSetCols == 4) begin_round();
        share_terms(turn * kStageSets + col / kSetCols % 4);
      }
#pragma unroll
      for (int j = 0; j < 4 * T::kParts; ++j) {
        const int part = j / 4, i = j % 4;
        const int row = T::kTransposed ? i / 2 : i % 2, which = T::kTransposed ? i % 2 : i / 2;
        const uint32_t pair =
            decoder_.decode(codes_[step][2 * part + row], which, row, terms_[part]);
        chunk[step][part][i] = T::kTransposed ? ptx::transpose_fragment(pair) : pair;
      }
    }
  }

 private:
  using Terms = typename Decoder::Terms;
  static constexpr int kRows = 2 * T::kParts, kStepBytes = 2 * T::kCodeBits;
  static constexpr int kStageSets = T::kStageCols / kSetCols,
                       kRoundStages = larger(4 / kStageSets, 1);

  GK_DEVICE void begin_round() {
#pragma unroll
    for (int part = 0; part < T::kParts; ++part)
      own_[part] = decoder_.terms_of(loader_[2 * part], loader_[2 * part + 1]);
    loader_.fetch(col_ += 4 * kSetCols);
  }

  GK_DEVICE void share_terms(int set_of_round) {
#pragma unroll
    for (int i = 0; i < T::kParts * sizeof(Terms) / 4; ++i) {
      const int part = i % T::kParts, word = i / T::kParts;
      terms_[part].words[word] = __shfl_sync(~0u, own_[part].words[word], set_of_round, 4);
    }
  }

  const Decoder decoder_;
  TermLoader<kRows, Decoder::kScaleBytes, Decoder::kHasZeroPoints, T::kTransposed ? 8 : 0> loader_;
  int col_;
  const uint32_t gap_bytes_;
  uint32_t place_;
  Terms own_[T::kParts], terms_[T::kParts];
  uint4 codes_[2][kRows];
};

// Calls `use` with the type of the feed for `p.way`, whose sets are as long as the groups allow.
template <class T>
GK_DEVICE void with_feed(const Params& p, auto use) {
  using enum plan::Decoding;
  constexpr DType kType = T::kTokenType;
  constexpr int kBits = T::kCodeBits;
  const auto run = [&]<class Decoder, int kLongSet, int kShortSet>() {
    if constexpr (!T::kTransposed && kLongSet != kShortSet) {
      if (p.group_cols >= kLongSet) return use.template operator()<Feed<T, Decoder, kLongSet>>();
    }
    use.template operator()<Feed<T, Decoder, T::kTransposed ? 16 : kShortSet>>();
  };
  if (p.way == whole)
    return run.template operator()<WholeDecoder<kType, kBits>, T::kStageCols, 32>();
  if constexpr (kType == DType::bf16 && kBits == 4) {
    if (p.way == fused) return run.template operator()<FusedDecoder<kType>, T::kStageCols, 32>();
    if (p.way == mxfp4) return run.template operator()<E2m1Decoder<DType::e8m0>, 32, 32>();
    if (p.way == nvfp4) return run.template operator()<E2m1Decoder<DType::e4m3>, 16, 16>();
  }
  if (p.way == integers)
    return run
        .template operator()<InFloatDecoder<IntegerLevels<DType::f16, kBits>, kType>, 64, 16>();
  using Other =
      std::conditional_t<kBits == 4, LookupDecoder<kType>, InFloatDecoder<E4m3Levels, kType>>;
  run.template operator()<Other, 64, 16>();
}

}  // namespace gk::decoding
