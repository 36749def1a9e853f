// The loop of every tensor-core kernel, for contiguous and paged keys alike. A group's heads stay
// in shared memory while keys stream through registers, so no warp waits for another's loads, and
// the sum over heads is almost all within a thread.
//
// A `Scorer` multiplies. It is made from a warp's `Keys<kRows>`, and `kUnitWarps` warps act as one.
#pragma once

#include "device/convert.cuh"
#include "ops/indexer/cuda/keys.cuh"
#include "ops/indexer/cuda/shares.cuh"
#include "ptx/grid.cuh"
#include "ptx/shared.cuh"

namespace gk::cuda::indexer {

// Of each 16 heads, a lane's four weights lie side by side.
GK_DEVICE int place_of_weight(int row) {
  return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
}

// Adds 16 heads to the sums of two keys. `first` and `second` are fragments of eight heads each,
// and `weights` is the address of this lane's.
GK_DEVICE void add_weighted(const float* first, const float* second, uint32_t weights,
                            float* sums) {
  const float4 four = ptx::shared_at<float4>(weights);
  const auto relu = [](float value) { return larger_magnitude(value, 0.0f); };  // keeps NaN
#pragma unroll
  for (int key = 0; key < 2; ++key) {
    sums[key] = fmaf(four.x, relu(first[2 * key]), sums[key]);
    sums[key] = fmaf(four.y, relu(first[2 * key + 1]), sums[key]);
    sums[key] = fmaf(four.z, relu(second[2 * key]), sums[key]);
    sums[key] = fmaf(four.w, relu(second[2 * key + 1]), sums[key]);
  }
}

// Sums over the four lanes that share keys. Each gets the total of its own key.
template <int kRows>
GK_DEVICE float own_total(const float (&sums)[kRows]) {
  const auto trade = [](float even, float odd, int bit) {
    const bool is_odd = threadIdx.x & bit;
    return (is_odd ? odd : even) + __shfl_xor_sync(kAllLanes, is_odd ? even : odd, bit);
  };
  const float first = trade(sums[0], sums[1], 1);
  if constexpr (kRows == 2) {
    return trade(first, first, 2);
  } else {
    return trade(first, trade(sums[2], sums[3], 1), 2);
  }
}

template <class Scorer>
GK_DEVICE void stage_queries(const Params& p, const Group& group, uint32_t memory, Notes& notes) {
  constexpr int kPieces = kKeyBytes / 16;
  const IndexerProblem& problem = p.problem;
  const Matrix &q = problem.q, &weights = problem.weights;
  const int64_t first_token = group.sequence * problem.queries + group.first_query;
  const int thread = threadIdx.x, rows = group.queries * p.head_rows, piece = thread % kPieces;
  __syncthreads();  // the group before is done with the memory
#pragma unroll 4
  for (int row = thread / kPieces; row < rows; row += kThreads / kPieces) {
    const int query = p.by_head_rows.quotient(row), head = row - query * p.head_rows;
    uint4 values = {0, 0, 0, 0};
    if (head < q.rows && 16 * piece < q.cols) {
      values = *reinterpret_cast<const uint4*>(static_cast<const char*>(q.data) +
                                               q.offset(first_token + query, head, 16 * piece));
    }
    Scorer::store_piece(memory, row, piece, values);
  }
#pragma unroll 1
  for (int row = thread; row < rows; row += kThreads) {
    const int query = p.by_head_rows.quotient(row), head = row - query * p.head_rows;
    const int64_t offset = weights.offset(0, first_token + query, head);
    ptx::shared_at<float>(memory + p.weights_offset + 4 * place_of_weight(row)) =
        head < q.rows ? load_factor(weights.data, weights.type, offset) : 0.0f;
  }
  if (thread < group.queries) {
    const KeyRange range = problem.range_of(group.sequence, group.first_query + thread);
    notes.queries[thread] = {int(range.first), range.first < range.end ? int(range.end) : 0,
                             problem.out.offset(0, first_token + thread, -range.origin)};
  }
  Scorer::publish_heads();
  __syncthreads();
}

GK_DEVICE void store_logit(const Matrix& out, int64_t offset, float logit) {
  if (out.type == DType::f32) {
    static_cast<float*>(out.data)[offset] = logit;
  } else {
    static_cast<uint16_t*>(out.data)[offset] = pack_16bit(out.type, logit, 0.0f);
  }
}

template <class Scorer>
GK_DEVICE void score_group(const Params& p, const Group& group, uint32_t memory, Notes& notes) {
  constexpr int kRows = Scorer::kRows, kWarpKeys = 8 * kRows;
  constexpr int kUnitKeys = Scorer::kUnitWarps * kWarpKeys, kStride = kThreads / 32 * kWarpKeys;
  const int warp = threadIdx.x / 32;
  const int own = warp % Scorer::kUnitWarps * kWarpKeys + own_key_in_warp<kRows>();
  const uint32_t weights = memory + p.weights_offset + threadIdx.x % 4 * 16;
  const auto page_of = [&](int key) { return Page(p, group.sequence, key, key < group.end_key); };

  // Keys are loaded one turn ahead, and their pages two.
  int first = group.first_key + warp / Scorer::kUnitWarps * kUnitKeys;
  Page page = page_of(first + own + kStride);
  Keys<kRows> next;
  next.load(p, first + own, page_of(first + own), first + own < group.end_key);
  stage_queries<Scorer>(p, group, memory, notes);
#pragma unroll 1
  for (; first < group.end_key; first += kStride) {
    const int key = first + own;
    Scorer scorer(next);
    const float scale = float_of(next.scale);
    const bool exists = next.exists, writes = key < group.end_key && threadIdx.x % 4 < kRows;
    const int64_t column = key * p.problem.out.col_stride;
    next.load(p, key + kStride, page, key + kStride < group.end_key);
    page = page_of(key + 2 * kStride);
#pragma unroll 1
    for (int query = 0; query < group.queries; ++query) {
      const QuerySlot slot = notes.queries[query];
      if (first >= slot.end_key || first + kUnitKeys <= slot.first_key) continue;
      float sums[kRows] = {};
      int row = query * p.head_rows;
#pragma unroll 1
      for (const int end = row + p.head_rows; row < end; row += Scorer::kHeadStep)
        scorer.add_heads(memory + row * Scorer::kRowBytes, weights + 4 * row, sums);
      const float logit = own_total(sums) * scale;
      if (writes && key >= slot.first_key && key < slot.end_key)
        store_logit(p.problem.out, slot.out_offset + column, exists ? logit : -INFINITY);
    }
  }
}

template <class Scorer>
__global__ void __launch_bounds__(kThreads, Scorer::kBlocksPerSm)
    score_keys(const __grid_constant__ Params p) {
  const uint32_t memory = ptx::dynamic_shared();
  Notes& notes = ptx::shared_at<Notes>(memory + p.notes_offset);
  ptx::wait_for_predecessor();
  ptx::admit_successor();
  int64_t left = find_share(p, notes);
  if (left <= 0) return;
#pragma unroll 1
  for (Cursor cursor = notes.cursor; left > 0; cursor = {cursor.group + 1, 0}) {
    Group group(p, cursor.group);
    const int taken = smaller<int64_t>(group.cost() - cursor.offset, left);
    left -= taken;
    group.narrow(cursor.offset, cursor.offset + taken);
    if (group.first_key < group.end_key) score_group<Scorer>(p, group, memory, notes);
  }
}

}  // namespace gk::cuda::indexer
