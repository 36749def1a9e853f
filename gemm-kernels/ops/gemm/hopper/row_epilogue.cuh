// The general epilogue: a warp finishes rows of fp32 sums that it has staged in shared memory.
#pragma once

#include "core/activation.h"
#include "ops/gemm/hopper/column_terms.cuh"
#include "ptx/shared.cuh"

namespace gk::hopper {

// The rows that one warp finishes.
struct StagedRows {
  uint32_t address;
  int row_bytes;
  int count;
  int group, first_row, first_col;
  int shares = 1, share_bytes = 0;  // of a split K, added in rank order

  GK_DEVICE void four(int row, int col, float (&sums)[4]) const {
    const uint32_t first = address + row * row_bytes + 4 * col;
    float4 sum = ptx::shared_at<float4>(first);
    if (shares > 1) {
#pragma unroll
      for (int share = 1; share < kMaxCluster; ++share) {
        float4 next = {-0.0f, -0.0f, -0.0f, -0.0f};
        if (share < shares) next = ptx::shared_at<float4>(first + share * share_bytes);
        sum = {sum.x + next.x, sum.y + next.y, sum.z + next.z, sum.w + next.w};
      }
    }
    sums[0] = sum.x, sums[1] = sum.y, sums[2] = sum.z, sums[3] = sum.w;
  }
};

// Four elements as they lie in memory, so that several loads can be under way before any is used.
GK_DEVICE uint4 load_raw_four(const void* address, DType type) {
  if (type == DType::f32) return *static_cast<const uint4*>(address);
  const uint2 bits = *static_cast<const uint2*>(address);
  return {bits.x, bits.y, 0, 0};
}

GK_DEVICE float widen(const uint4& raw, DType type, int index) {
  const uint32_t words[4] = {raw.x, raw.y, raw.z, raw.w};
  const uint16_t bits = words[index / 2] >> 16 * (index % 2);
  if (type == DType::f32) return __uint_as_float(words[index]);
  return type == DType::bf16 ? __uint_as_float(uint32_t{bits} << 16)
                             : __half2float(__ushort_as_half(bits));
}

// For any strides and alignment: one element to a lane.
template <bool kIntegers>
GK_DEVICE void finish_by_elements(const EpilogueParams& params, const StagedRows& rows, int cols,
                                  int lane) {
#pragma unroll 1
  for (int col = lane; col < cols; col += 32) {
    const int out_col = rows.first_col + col;
    const ColumnTerms terms = column_terms(params, 0, rows.group, out_col);
#pragma unroll 1
    for (int row = 0; row < rows.count; ++row) {
      const int out_row = rows.first_row + row;
      float value =
          terms.apply(ptx::shared_at<float>(rows.address + row * rows.row_bytes + 4 * col));
      if (params.c.present()) {
        const float c = cuda::load_float(params.c.data, params.c.type,
                                         params.c.offset(rows.group, out_row, out_col));
        value = __fmaf_rn(params.beta, c, value);
      }
      cuda::store_float<kIntegers>(params.out.data, params.out.type,
                                   params.out.offset(rows.group, out_row, out_col),
                                   activate(params.activation, value));
    }
  }
}

// Four elements to a lane and kBatch rows at a time. With `in_place` the results replace the sums.
template <int kCols, int kBatch, bool kIntegers>
GK_DEVICE void finish_by_vectors(const EpilogueParams& params, const StagedRows& rows, int cols,
                                 int lane, bool in_place) {
  constexpr int kRowLanes = kCols <= 32   ? kCols / 4
                            : kCols <= 64 ? 16
                                          : 32,
                kRowsAtOnce = 32 / kRowLanes;
#pragma unroll 1
  for (int chunk = 0; chunk < kCols; chunk += 4 * kRowLanes) {
    const int col = chunk + lane % kRowLanes * 4, out_col = rows.first_col + col;
    ColumnTerms terms[4];
    if (params.has_column_terms) {
#pragma unroll
      for (int i = 0; i < 4; ++i) terms[i] = column_terms(params, 0, rows.group, out_col + i);
    }
#pragma unroll 1
    for (int first = 0; first < rows.count; first += kBatch * kRowsAtOnce) {
      const auto row_of = [&](int b) { return first + b * kRowsAtOnce + lane / kRowLanes; };
      const auto in_use = [&](int b) { return col < cols && row_of(b) < rows.count; };
      float values[kBatch][4];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        rows.four(smaller(row_of(b), rows.count - 1), smaller(col, kCols - 4), values[b]);
#pragma unroll
        for (int i = 0; i < 4; ++i) values[b][i] = terms[i].apply(values[b][i]);
      }
      if (params.c.present()) {
        uint4 c[kBatch] = {};
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          if (in_use(b))
            c[b] =
                load_raw_four(element_of(params.c, rows.group, rows.first_row + row_of(b), out_col),
                              params.c.type);
        }
#pragma unroll
        for (int i = 0; i < 4 * kBatch; ++i) {
          values[i / 4][i % 4] =
              __fmaf_rn(params.beta, widen(c[i / 4], params.c.type, i % 4), values[i / 4][i % 4]);
        }
      }
      with_activation(params.activation, [&](Activation activation) {
#pragma unroll
        for (int i = 0; i < 4 * kBatch; ++i)
          values[i / 4][i % 4] = activate(activation, values[i / 4][i % 4]);
      });
      __syncwarp();
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        void* target =
            in_place ? &ptx::shared_at<char>(rows.address + row_of(b) * rows.row_bytes +
                                             col * size_of(params.out.type))
                     : element_of(params.out, rows.group, rows.first_row + row_of(b), out_col);
        if (in_use(b)) cuda::store_four<kIntegers>(target, params.out.type, values[b]);
      }
    }
  }
}

// One bulk copy a row: it needs no tensor map, and cannot run into the next group's rows.
GK_DEVICE void store_rows(const EpilogueParams& params, const StagedRows& rows, int cols, int lane,
                          bool adds = false) {
  for (int row = lane; row < rows.count; row += 32) {
    char* target = element_of(params.out, rows.group, rows.first_row + row, rows.first_col);
    const uint32_t source = rows.address + row * rows.row_bytes,
                   bytes = cols * size_of(params.out.type);
    adds ? ptx::add_floats(target, source, bytes) : ptx::store_bytes(target, source, bytes);
  }
}

// The staged sums are the result, and the copy engine cannot write them.
GK_DEVICE void store_int32_rows(const EpilogueParams& params, const StagedRows& rows, int cols,
                                int lane) {
#pragma unroll 1
  for (int row = 0; row < rows.count; ++row) {
#pragma unroll 1
    for (int col = lane; col < cols; col += 32) {
      *reinterpret_cast<float*>(
          element_of(params.out, rows.group, rows.first_row + row, rows.first_col + col)) =
          ptx::shared_at<float>(rows.address + row * rows.row_bytes + 4 * col);
    }
  }
}

// Only a product of integers, `kIntegers`, can have an integer result.
template <int kCols, int kBatch, bool kIntegers = false>
GK_DEVICE void finish_rows(const EpilogueParams& params, const StagedRows& rows, int lane) {
  const int cols = smaller(kCols, int(params.out.cols) - rows.first_col);
  if (cols <= 0 || rows.count <= 0) return;
  if (kIntegers && params.out.type == DType::i32) return store_int32_rows(params, rows, cols, lane);
  if (!params.vectors) return finish_by_elements<kIntegers>(params, rows, cols, lane);
  finish_by_vectors<kCols, kBatch, kIntegers>(params, rows, cols, lane, params.bulk_rows);
  if (params.bulk_rows) {
    ptx::order_before_copy_engine();
    __syncwarp();
    store_rows(params, rows, cols, lane);
    ptx::commit_stores();
  }
}

}  // namespace gk::hopper
