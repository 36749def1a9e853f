// A few plain rows, quantised inside the product. While the first weights are on their way, the
// warps that multiply quantise the block's whole range of K into shared memory, where it stays.
//
// A norm's weight is applied then. Its factor for each row only scales the sums, so the two loaders
// that have no tokens to load work it out meanwhile.
#pragma once

#include "device/chunk.cuh"
#include "device/collective.cuh"
#include "ops/gemm/hopper/stages.cuh"
#include "ptx/shared.cuh"
#include "ptx/tma.cuh"

namespace gk::hopper {

template <class T>
struct WithResidentTokens : T {
  static constexpr bool kResident = true;
};

template <class T>
class ResidentTokens {
 public:
  GK_DEVICE explicit ResidentTokens(const Params& params)
      : input_(params.load.plain_input),
        layout_(params.shared.tokens),
        memory_(Stages<T>(params.shared).operands) {}

  // By all warps that multiply. It waits for the predecessor, after a first round without loads
  // that brings its code into the cache.
  GK_DEVICE void quantize(const Tile& tile) const {
    const int pieces = (tile.k_end - tile.k_begin) * 8 << layout_.row_shift;
    const int own = threadIdx.x;
    if (has_norm() && 128 * tile.k_begin + 64 * own < cols())
      ptx::prefetch_to_l2(Packed::at(input_.norm.weight, {0, 0, 128 * tile.k_begin + 64 * own}));
#pragma unroll 1
    for (int first = -kRound; first < pieces; first += kRound) {
      if (first == 0) ptx::wait_for_predecessor(), ptx::admit_successor();
      Piece round[plan::kPiecesInFlight];
#pragma unroll
      for (int i = 0; i < plan::kPiecesInFlight; ++i)
        round[i] = fetch(tile, first + i * kThreads + own, pieces);
      input_.x.type == DType::bf16 ? store<DType::bf16>(round) : store<DType::f16>(round);
    }
    ptx::order_before_copy_engine();
    ptx::sync_some<kThreads>();
  }

  // By two warps, which take every other row.
  GK_DEVICE void measure(int first_row, int lane) const {
    ptx::wait_for_predecessor();
    if (!has_norm()) return;
#pragma unroll 1
    for (int row = first_row; row < int(input_.x.rows); row += 2) {
      const float mean = __fdividef(sum_of_squares(row, lane), cols());
      ptx::shared_at<float>(memory_ + layout_.factors + 4 * row) = rsqrtf(mean + input_.norm.eps);
    }
    ptx::tell_some<kFactorBarrier, kThreads + 64>();
  }

  GK_DEVICE void apply_factors(Sums<T>& sums, int lane, bool is_first) const {
    if (!has_norm()) return;
    if (is_first) ptx::sync_some<kThreads + 64, kFactorBarrier>();
    const float2 factors = ptx::shared_at<float2>(memory_ + layout_.factors + 8 * (lane % 4));
#pragma unroll
    for (auto& part : sums) {
#pragma unroll
      for (int i = 0; i < 4; ++i) part[i] *= i % 2 ? factors.y : factors.x;
    }
  }

 private:
  static constexpr int kThreads = 32 * T::kWarps, kRound = kThreads * plan::kPiecesInFlight;
  static constexpr int kFactorBarrier = 2;
  using Packed = cuda::PackedChunk<2>;

  // Sixteen elements. Eight neighbouring lanes have those that share a scale.
  struct Piece {
    Packed given[2], weights[2];
    int k_block, row;  // the former is negative if there is no such piece
  };

  GK_DEVICE bool has_norm() const { return input_.norm.weight.present(); }
  GK_DEVICE int cols() const { return input_.x.cols; }

  GK_DEVICE Piece fetch(const Tile& tile, int index, int pieces) const {
    Piece piece = {{},
                   {},
                   index < pieces ? index >> 3 >> layout_.row_shift : -1,
                   index >> 3 & (1 << layout_.row_shift) - 1};
    const int col = 128 * (tile.k_begin + piece.k_block) + 16 * (index & 7);
    const bool exists = piece.k_block >= 0 && piece.row < int(input_.x.rows) && col < cols();
    const Packed* given = Packed::at(input_.x, {0, piece.row, col});
    const Packed* weights = static_cast<const Packed*>(input_.norm.weight.data) + col / 8;
    if (exists) piece.given[0] = given[0], piece.given[1] = given[1];
    if (exists && has_norm()) piece.weights[0] = weights[0], piece.weights[1] = weights[1];
    return piece;
  }

  // To the bits of `quantize`, unless there is a norm.
  template <DType kType>
  GK_DEVICE void store(const Piece (&round)[plan::kPiecesInFlight]) const {
    const float offset = has_norm() ? input_.norm.weight_offset : 1.0f;
#pragma unroll
    for (const Piece& piece : round) {
      cuda::Chunk chunks[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        chunks[half] = piece.given[half].unpack(kType);
        const cuda::Chunk weights = piece.weights[half].unpack(kType);
#pragma unroll
        for (int j = 0; j < cuda::kChunk; ++j) chunks[half].values[j] *= weights.values[j] + offset;
      }
      uint32_t amax = larger(chunks[0].amax_bits(), chunks[1].amax_bits());
#pragma unroll
      for (int distance = 1; distance < 8; distance *= 2)
        amax = larger(amax, __shfl_xor_sync(cuda::kAllLanes, amax, distance));
      const float scale = scale_for(amax, DType::e4m3), inverse = 1.0f / scale;
      const auto low = cuda::PackedChunk<1>::pack(DType::e4m3, chunks[0].times(inverse));
      const auto high = cuda::PackedChunk<1>::pack(DType::e4m3, chunks[1].times(inverse));
      if (piece.k_block < 0) continue;
      const int place = (8 * piece.k_block + threadIdx.x % 8 << layout_.row_shift) + piece.row;
      ptx::shared_at<uint4>(memory_ + layout_.codes + 16 * place) = {low.words[0], low.words[1],
                                                                     high.words[0], high.words[1]};
      ptx::shared_at<float>(memory_ + layout_.scales + plan::kResidentScaleBytes * piece.k_block +
                            4 * piece.row) = scale;
    }
  }

  GK_DEVICE float sum_of_squares(int row, int lane) const {
    constexpr int kBatch = 8;
    float sum = 0.0f;
#pragma unroll 1
    for (int first = 8 * lane; first < cols(); first += 256 * kBatch) {
      const Packed* given = Packed::at(input_.x, {0, row, first});
      Packed fetched[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + 256 * i < cols()) fetched[i] = given[32 * i];
      }
      const auto add_as = [&](DType type) {
#pragma unroll
        for (const Packed& packed : fetched) {
          float own = 0.0f;
#pragma unroll
          for (const float value : packed.unpack(type).values) own = fmaf(value, value, own);
          sum += own;
        }
      };
      input_.x.type == DType::bf16 ? add_as(DType::bf16) : add_as(DType::f16);
    }
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(cuda::kAllLanes, sum, distance);
    return sum;
  }

  const PlainInput& input_;
  const plan::TokenLayout& layout_;
  const uint32_t memory_;
};

}  // namespace gk::hopper
