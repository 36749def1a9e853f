// In place of the loaders of tokens and of their scales: two warps that norm and quantise a few
// plain rows into the stages. Each takes every other row. Eight lanes take a stage's part of a row,
// so a warp works on four stages at a time.
#pragma once

#include "device/chunk.cuh"
#include "device/collective.cuh"
#include "ops/gemm/hopper/stages.cuh"
#include "ptx/shared.cuh"
#include "ptx/tma.cuh"

namespace gk::hopper {

template <class T>
class QuantizingLoader {
 public:
  GK_DEVICE QuantizingLoader(const Params& params, int first_row, int lane)
      : input_(params.load.plain_input), first_row_(first_row), lane_(lane) {}

  GK_DEVICE void load(Ring<T>& ring, const Tile& tile, bool is_first) {
    if (is_first) start(tile);
    // The warps that multiply hold up to four stages, so a short ring cannot spare four more.
    const int together = ring.stages >= 7 ? kStagesAtOnce : 1;
#pragma unroll 1
    for (int first = tile.k_begin; first < tile.k_end; first += kStagesAtOnce) {
      const int col = 128 * first + 16 * lane_, count = smaller(tile.k_end - first, kStagesAtOnce);
      Codes codes[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (has_row(i)) codes[i] = quantized(i, col);
      }
      prefetch(col + 128 * kStagesAtOnce);
#pragma unroll 1
      for (int done = 0; done < count; done += together)
        publish(ring, codes, lane_ / 8 - done, smaller(together, count - done));
    }
  }

 private:
  static constexpr int kRows = plan::kMostRowsToQuantize / 2, kStagesAtOnce = 4;
  using Packed = cuda::PackedChunk<2>;

  struct Codes {
    uint4 bytes;
    float scale;
  };

  GK_DEVICE bool has_row(int i) const { return first_row_ + 2 * i < int(input_.x.rows); }
  GK_DEVICE bool has_norm() const { return input_.norm.weight.present(); }
  GK_DEVICE int cols() const { return input_.x.cols; }
  GK_DEVICE const Packed* in_row(int i, int col) const {
    return Packed::at(input_.x, {0, first_row_ + 2 * i, col});
  }
  GK_DEVICE const Packed* in_weight(int col) const {
    return Packed::at(input_.norm.weight, {0, 0, col});
  }

  GK_DEVICE void prefetch(int col) const {
    if (col >= cols() || !has_row(0)) return;
    if (has_norm()) ptx::prefetch_to_l1(in_weight(col));
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (has_row(i)) ptx::prefetch_to_l1(in_row(i, col));
    }
  }

  GK_DEVICE void start(const Tile& tile) {
    const int own_col = 128 * tile.k_begin + 16 * lane_;
    const int line = 128 * tile.k_begin + 64 * lane_;
    if (has_norm() && line < cols()) ptx::prefetch_to_l2(in_weight(line));
    ptx::wait_for_predecessor();
    prefetch(own_col);
    prefetch(own_col + 128 * kStagesAtOnce);
    if (!has_norm()) return;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll 1
      for (int col = 64 * lane_; col < cols() && has_row(i); col += 64 * 32)
        ptx::prefetch_to_l1(in_row(i, col));
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (has_row(i)) factors_[i] = rsqrtf(__fdividef(sum_of_squares(i), cols()) + input_.norm.eps);
    }
  }

  GK_DEVICE float sum_of_squares(int row) const {
    constexpr int kBatch = 8;
    float sums[cuda::kChunk] = {};
#pragma unroll 1
    for (int first = 8 * lane_; first < cols(); first += 256 * kBatch) {
      Packed fetched[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + 256 * i < cols()) fetched[i] = *in_row(row, first + 256 * i);
      }
      const auto add_as = [&](DType type) {
#pragma unroll
        for (const Packed& packed : fetched) {
          const cuda::Chunk chunk = packed.unpack(type);
#pragma unroll
          for (int j = 0; j < cuda::kChunk; ++j)
            sums[j] = fmaf(chunk.values[j], chunk.values[j], sums[j]);
        }
      };
      input_.x.type == DType::bf16 ? add_as(DType::bf16) : add_as(DType::f16);
    }
    float sum =
        (sums[0] + sums[1]) + (sums[2] + sums[3]) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(cuda::kAllLanes, sum, distance);
    return sum;
  }

  // To the bits of `quantize`, unless there is a norm.
  GK_DEVICE Codes quantized(int row, int col) const {
    Packed given[2] = {}, weights[2] = {};
    if (col < cols()) {
      given[0] = in_row(row, col)[0], given[1] = in_row(row, col)[1];
      if (has_norm()) weights[0] = in_weight(col)[0], weights[1] = in_weight(col)[1];
    }
    cuda::Chunk chunks[2];
    const auto unpack_as = [&](DType type) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        chunks[half] = given[half].unpack(type);
        if (!has_norm() || col >= cols()) continue;
        const cuda::Chunk terms = weights[half].unpack(type);
#pragma unroll
        for (int j = 0; j < cuda::kChunk; ++j) {
          float& value = chunks[half].values[j];
          value = value * factors_[row] * (terms.values[j] + input_.norm.weight_offset);
        }
      }
    };
    input_.x.type == DType::bf16 ? unpack_as(DType::bf16) : unpack_as(DType::f16);
    uint32_t amax = larger(chunks[0].amax_bits(), chunks[1].amax_bits());
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2)
      amax = larger(amax, __shfl_xor_sync(cuda::kAllLanes, amax, distance));
    const float scale = scale_for(amax, DType::e4m3), inverse = 1.0f / scale;
    const auto low = cuda::PackedChunk<1>::pack(DType::e4m3, chunks[0].times(inverse));
    const auto high = cuda::PackedChunk<1>::pack(DType::e4m3, chunks[1].times(inverse));
    return {{low.words[0], low.words[1], high.words[0], high.words[1]}, scale};
  }

  // Fills the next `count` stages, of which this lane has the codes for number `own`.
  GK_DEVICE void publish(Ring<T>& ring, const Codes (&codes)[kRows], int own, int count) const {
    uint32_t tokens = 0, scales = 0, filled = 0;
#pragma unroll 1
    for (int i = 0; i < count; ++i, ring.advance()) {
      ring.wait_until_empty();
      if (i == own)
        tokens = ring.operands() + T::kTokenOffset, scales = ring.scales(), filled = ring.filled();
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (!has_row(i) || filled == 0) continue;
      const int row = first_row_ + 2 * i;
      ptx::shared_at<uint4>(tokens + 128 * row + 16 * (lane_ % 8 ^ row)) = codes[i].bytes;
      if (lane_ % 8 == 0) ptx::shared_at<float>(scales + 4 * row) = codes[i].scale;
    }
    ptx::order_before_copy_engine();
    __syncwarp();
    if (filled != 0 && lane_ % 8 == 0) ptx::arrive(filled);
  }

  const PlainInput& input_;
  const int first_row_, lane_;
  float factors_[kRows] = {};
};

}  // namespace gk::hopper
