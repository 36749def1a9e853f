// Takes a tile's sums to the output. A thread has four columns of some rows.
#pragma once

#include "core/formats.h"
#include "ops/gemm/cuda/epilogue.cuh"
#include "ops/gemm/integers.h"
#include "ops/gemm/portable/parts.cuh"

namespace gk::portable {

GK_DEVICE float scale_or_one(const Scales& scales, int group, int row) {
  if (!scales.present()) return 1.0f;
  return cuda::load_factor(scales.data, scales.type, scales.offset(group, row, 0));
}

// A tile's sums in shared memory. Any shares of K are added in the order of their warps.
template <class T>
struct StagedSums {
  uint32_t first;
  int shares;

  GK_DEVICE void operator()(int row, int col, typename T::Sum (&sums)[4]) const {
    constexpr bool kWraps = std::is_integral_v<typename T::Sum>;
    using Four = std::conditional_t<kWraps, uint4, float4>;
    const uint32_t address = first + row * T::kStagedRowBytes + 4 * col;
    Four total = ptx::shared_at<Four>(address);
#pragma unroll 4
    for (int share = 1; share < shares; ++share) {
      const Four next = ptx::shared_at<Four>(address + share * T::kWarpBytes);
      total = {total.x + next.x, total.y + next.y, total.z + next.z, total.w + next.w};
    }
    sums[0] = total.x, sums[1] = total.y, sums[2] = total.z, sums[3] = total.w;
  }
};

template <bool kIntegers>
GK_DEVICE void store_results(const Params& p, cuda::Place at, int cols, DType type,
                             float (&values)[4]) {
  const int64_t first = p.out.offset(at.batch, at.row, at.col);
  if (p.vectors && cols == 4) {
    return cuda::store_four<kIntegers>(static_cast<char*>(p.out.data) + first * size_of(type), type,
                                       values);
  }
#pragma unroll 1
  for (int i = 0; i < cols; ++i) {
    cuda::store_float<kIntegers>(p.out.data, type, first + i * p.out.col_stride, values[0]);
    values[0] = values[1], values[1] = values[2], values[2] = values[3];
  }
}

// Calls `value_of` for each of the first `cols` columns, without copies of its code.
template <class Value>
GK_DEVICE void for_columns(int cols, float (&values)[4], Value value_of) {
#pragma unroll 1
  for (int i = 0; i < 4; ++i) {
    values[0] = values[1], values[1] = values[2], values[2] = values[3];
    values[3] = i < cols ? value_of(i) : 0.0f;
  }
}

template <class T>
GK_DEVICE void finish_tile(const Params& p, const Tile& tile, auto read_sums) {
  constexpr bool kExact = T::kOperands == Operands::integers;
  constexpr int kRowThreads = T::kWeights / 4;
  const bool gates = !T::kIntegers && p.gate.present();
  const auto weight_of = [&](int col) { return gates ? p.weight_row(col) : col; };
  const uint32_t thread = ptx::thread_index();
  const int own_col = thread % kRowThreads * 4, col = tile.col + own_col;
  const int cols = smaller((int(p.out.cols) << gates) - col, 4);
  int row = thread / kRowThreads;
  const int rows_at_once = blockDim.x / kRowThreads;
  if (cols <= 0 || row >= smaller(tile.rows, rows_at_once)) return;

  float factors[4] = {p.alpha, p.alpha, p.alpha, p.alpha};
  float biases[4] = {-0.0f, -0.0f, -0.0f, -0.0f};  // which changes no bit
  if (p.column_scales.present()) {
    for_columns(cols, factors, [&](int i) {
      return __fmul_rn(p.alpha, scale_or_one(p.column_scales, tile.group, weight_of(col + i)));
    });
  }
  if (p.bias.present()) {
    for_columns(cols, biases, [&](int i) {
      return cuda::load_factor(p.bias.data, p.bias.type,
                               p.bias.offset(tile.group, 0, weight_of(col + i)));
    });
  }

#pragma unroll 1
  for (; gates && row < tile.rows; row += rows_at_once) {
    typename T::Sum sums[4];
    read_sums(row, own_col, sums);
    const auto result = [&](int i) {
      return gated(p.gate.how, __fmaf_rn(sums[i], factors[i], biases[i]),
                   __fmaf_rn(sums[i + 1], factors[i + 1], biases[i + 1]));
    };
    auto* out =
        static_cast<uint16_t*>(p.out.data) + p.out.offset(tile.group, tile.row + row, col / 2);
    *reinterpret_cast<uint32_t*>(out) = cuda::pack_16bit(p.out.type, result(0), result(2));
  }

  const bool is_plain = !kExact && p.vectors && cols == 4 && size_of(p.out.type) == 2 &&
                        !p.c.present() && p.activation == Activation::none;
  if (is_plain) {
    auto* out = static_cast<uint16_t*>(p.out.data) + p.out.offset(tile.group, tile.row + row, col);
#pragma unroll(T::kStreamed ? 1 : 4)
    for (; row < tile.rows; row += rows_at_once, out += rows_at_once * p.out.row_stride) {
      typename T::Sum sums[4];
      read_sums(row, own_col, sums);
      const auto pair = [&](int i) {
        return cuda::pack_16bit(p.out.type, __fmaf_rn(sums[i], factors[i], biases[i]),
                                __fmaf_rn(sums[i + 1], factors[i + 1], biases[i + 1]));
      };
      *reinterpret_cast<uint2*>(out) = {pair(0), pair(2)};
    }
  }
#pragma unroll 1
  for (; row < tile.rows; row += rows_at_once) {
    const cuda::Place at = {tile.group, tile.row + row, col};
    typename T::Sum sums[4];
    read_sums(row, own_col, sums);
    float values[4];
    const float token_scale = kExact ? scale_or_one(p.token_scales, tile.group, at.row) : 1.0f;
    const bool are_final = kExact && p.out.type == DType::i32;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (kExact && p.counts_bits) sums[i] = differing_bits(p.k, sums[i]);
      values[i] = are_final ? __int_as_float(sums[i])
                            : __fmaf_rn(__fmul_rn(sums[i], token_scale), factors[i], biases[i]);
    }
    if (p.c.present()) {
      float c[4] = {};
      for_columns(cols, c, [&](int i) {
        return cuda::load_float(p.c.data, p.c.type, p.c.offset(at.batch, at.row, col + i));
      });
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = __fmaf_rn(p.beta, c[i], values[i]);
    }
    with_activation(p.activation, [&](Activation activation) {
#pragma unroll
      for (float& value : values) value = activate(activation, value);
    });
    store_results<T::kIntegers>(p, at, cols, are_final ? DType::f32 : p.out.type, values);
  }
}

}  // namespace gk::portable
