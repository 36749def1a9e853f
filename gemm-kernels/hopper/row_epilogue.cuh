// The general epilogue: a warp finishes rows of fp32 sums that lie in shared memory. It adds the
// shares of a split K in rank order, so the result is the same every time.
#pragma once

#include "core/activation.h"
#include "hopper/column_terms.cuh"
#include "ptx/shared.cuh"

namespace gk::hopper {

// The rows that one warp finishes.
struct StagedRows {
  uint32_t address;
  int row_bytes;
  int count;
  int group, first_row, first_col;
  int shares = 1, share_bytes = 0;

  GK_DEVICE float one(int row, int col) const {
    const uint32_t first = address + row * row_bytes + 4 * col;
    float sum = ptx::shared_at<float>(first);
#pragma unroll 1
    for (int share = 1; share < shares; ++share)
      sum += ptx::shared_at<float>(first + share * share_bytes);
    return sum;
  }

  GK_DEVICE void four(int row, int col, float (&sums)[4]) const {
    const uint32_t first = address + row * row_bytes + 4 * col;
    float4 sum = ptx::shared_at<float4>(first);
    if (shares > 1) {
#pragma unroll
      for (int share = 1; share < plan::kMaxCluster; ++share) {
        float4 next = {-0.0f, -0.0f, -0.0f, -0.0f};
        if (share < shares) next = ptx::shared_at<float4>(first + share * share_bytes);
        sum = {sum.x + next.x, sum.y + next.y, sum.z + next.z, sum.w + next.w};
      }
    }
    sums[0] = sum.x, sums[1] = sum.y, sums[2] = sum.z, sums[3] = sum.w;
  }
};

// Deals `all` rows out to kWarps warps.
template <int kWarps>
GK_DEVICE StagedRows rows_of_warp(StagedRows all, int warp) {
  const int each = ceil_div(all.count, kWarps), before = each * warp;
  all.address += before * all.row_bytes;
  all.first_row += before;
  all.count = smaller(each, all.count - before);
  return all;
}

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
GK_DEVICE void finish_by_elements(const EpilogueParams& params, const StagedRows& rows, int cols,
                                  int lane) {
#pragma unroll 1
  for (int col = lane; col < cols; col += 32) {
    const int out_col = rows.first_col + col;
    const ColumnTerms terms = column_terms(params, 0, rows.group, out_col);
#pragma unroll 1
    for (int row = 0; row < rows.count; ++row) {
      const int out_row = rows.first_row + row;
      float value = terms.apply(rows.one(row, col));
      if (params.c.present()) {
        const float c = cuda::load_float(params.c.data, params.c.type,
                                         params.c.offset(rows.group, out_row, out_col));
        value = __fmaf_rn(params.beta, c, value);
      }
      cuda::store_float(params.out.data, params.out.type,
                        params.out.offset(rows.group, out_row, out_col),
                        activate(params.activation, value));
    }
  }
}

// Four elements to a lane and kBatch rows at a time. With `in_place` the results replace the sums.
template <int kCols, int kBatch>
GK_DEVICE void finish_by_vectors(const EpilogueParams& params, const StagedRows& rows, int cols,
                                 int lane, bool in_place) {
  constexpr int kRowLanes = kCols <= 32 ? 8 : kCols <= 64 ? 16 : 32, kRowsAtOnce = 32 / kRowLanes;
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
        if (in_use(b)) cuda::store_four(target, params.out.type, values[b]);
      }
    }
  }
}

// One bulk copy a row: it needs no tensor map, and cannot run into the next group's rows.
GK_DEVICE void store_rows(const EpilogueParams& params, const StagedRows& rows, int cols,
                          int lane) {
  for (int row = lane; row < rows.count; row += 32) {
    ptx::store_bytes(element_of(params.out, rows.group, rows.first_row + row, rows.first_col),
                     rows.address + row * rows.row_bytes, cols * size_of(params.out.type));
  }
  ptx::commit_stores();
}

template <int kCols, int kBatch>
GK_DEVICE void finish_rows(const EpilogueParams& params, const StagedRows& rows, int lane) {
  const int cols = smaller(kCols, int(params.out.cols) - rows.first_col);
  if (cols <= 0 || rows.count <= 0) return;
  if (!params.vectors) return finish_by_elements(params, rows, cols, lane);
  finish_by_vectors<kCols, kBatch>(params, rows, cols, lane, params.bulk_rows);
  if (params.bulk_rows) {
    ptx::publish_to_copy_engine();
    __syncwarp();
    store_rows(params, rows, cols, lane);
  }
}

GK_DEVICE bool is_plain_silu(const Gate& gating) {
  return gating.activation == Activation::silu && gating.gate_cap == 0.0f && gating.up_cap == 0.0f;
}

// Runs `body` with a copy of `gating` whose commonest case is known when it is compiled.
template <class Body>
GK_DEVICE void with_gating(const Gate& gating, Body&& body) {
  if (is_plain_silu(gating)) {
    Gate known = gating;
    known.activation = Activation::silu;
    known.gate_cap = known.up_cap = 0.0f;
    body(known);
  } else {
    body(gating);
  }
}

GK_DEVICE void store_out_scale(const EpilogueParams& params, int group, int row, int col,
                               float scale) {
  static_cast<float*>(params.out_scales.data)[params.out_scales.offset(group, row, col)] = scale;
}

// A row holds 128 gate sums, then 128 up sums: one block of the quantised output.
template <int kBatch>
GK_DEVICE void finish_gated_rows(const EpilogueParams& params, const StagedRows& rows, int lane) {
  const int out_col = rows.first_col + 4 * lane;
  ColumnTerms terms[8];
  if (params.has_column_terms) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      terms[i] = column_terms(params, i / 4, rows.group, out_col + i % 4);
  }
#pragma unroll 1
  for (int first = 0; first < rows.count; first += kBatch) {
    float values[kBatch][4], up[kBatch][4];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      rows.four(smaller(first + b, rows.count - 1), 4 * lane, values[b]);
      rows.four(smaller(first + b, rows.count - 1), 128 + 4 * lane, up[b]);
    }
    with_gating(params.gating, [&](const Gate& gating) {
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) {
        float& value = values[i / 4][i % 4];
        value =
            gated(gating, terms[i % 4].apply(value), terms[4 + i % 4].apply(up[i / 4][i % 4]));
      }
    });
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const int row = rows.first_row + first + b;
      const bool in_use = first + b < rows.count && out_col < params.out.cols;
      if (is_fp8(params.out.type)) {
        uint32_t amax = 0;
        for (const float value : values[b]) amax = larger(amax, magnitude_bits(value));
        const float scale = scale_for(__reduce_max_sync(~0u, in_use ? amax : 0), params.out.type);
        const float inverse = 1.0f / scale;
        for (float& value : values[b]) value *= inverse;
        if (in_use && lane == 0) store_out_scale(params, rows.group, row, out_col, scale);
      }
      if (in_use)
        cuda::store_four(element_of(params.out, rows.group, row, out_col), params.out.type,
                         values[b]);
    }
  }
}

}  // namespace gk::hopper
