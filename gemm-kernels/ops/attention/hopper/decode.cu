// Consumers that are warpgroups, for many rows. Each has 64 rows on wgmma's A side and all of a
// stage's keys. With r = lane / 4 and q = lane % 4, a thread has rows r and r + 8 of its warp's 16,
// and of every eight keys or columns those at 2q and 2q + 1.
//
// Two that share their rows have half of the values' columns each. The first works out the weights,
// and hands them to the other through shared memory.
#include "ops/attention/cuda/decode.cuh"

#include "ops/attention/cuda/results.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace gk::cuda {
namespace {

template <class T>
class WarpgroupConsumer {
 public:
  GK_DEVICE explicit WarpgroupConsumer(const DecodeParams& p) : p_(p), factors_(p) {}

  GK_DEVICE void attend(const JobSlot& slot, KeyRing<T>& ring) const {
    const Job& job = slot.job();
    Sums sums = {};
    Row rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const SeenKeys seen(p_, job.first_position + job.rows.token(p_, row_of(half)));
      rows[half] = {seen.first, seen.end};
    }
    const uint32_t queries = ptx::location_of(slot.operands() + first_row() * kLineBytes);
    const int end_key = job.end_key;
    if (first_col() > 0) ptx::tell_some<kTaken, 256>();
#pragma unroll 1
    for (int key = job.first_key; key < end_key; key += T::kStageKeys, ring.advance()) {
      ptx::wait(ring.filled(), ring.phase);
      ptx::order_before_copy_engine();  // wgmma reads as the copy engine does
      const uint32_t stage = ptx::location_of(ring.operands());
      Weights weights;
      if (first_col() == 0) {
        float logits[kLogits];
        multiply_keys(queries, stage, logits);
        to_weights(logits, ptx::shared_at<uint64_t>(ring.scales()), key, rows, sums);
#pragma unroll
        for (int i = 0; i < kLogits / 2; ++i)
          weights[i] = pack_16bit(T::kMath, logits[2 * i], logits[2 * i + 1]);
        if constexpr (T::kHalves == 2) hand_over(weights, rows);
      } else {
        take_over(weights, rows, sums);
      }
      add_values(weights, stage + (T::kValueOffset + first_col() / 64 * T::kLineStride) / 16, sums);
      release(ring);
    }
    if (T::kHalves == 2 && first_col() == 0) ptx::sync_some<256, kTaken>();
#pragma unroll
    for (int half = 0; half < 2; ++half) finish(job, half, rows[half], sums);
    release(slot);
  }

 private:
  static constexpr int kLogits = T::kStageKeys / 2, kCols = T::kValueSize / T::kHalves;
  static constexpr int kWidth = smaller(kCols, 128), kParts = kCols / kWidth;
  static_assert(T::kLineStride == ptx::kSquareBytes);
  using Sums = float[kParts][kWidth / 2];
  using Weights = uint32_t[kLogits / 2];
  static constexpr int kHanded = 1, kTaken = 2;  // barriers

  struct Row {
    int first_key, end_key;
    float largest = -FLT_MAX, total = 0.0f;  // the latter over this lane's keys
  };

  GK_DEVICE static int first_row() {
    return T::kHalves == 1 ? ptx::held(threadIdx.x / 128) * 64 : 0;
  }
  GK_DEVICE static int first_col() {
    return T::kHalves == 1 ? 0 : ptx::held(threadIdx.x / 128) * kCols;
  }
  GK_DEVICE static int row_of(int half) {
    return (T::kHalves == 1 ? threadIdx.x : threadIdx.x % 128) / 32 * 16 + threadIdx.x % 32 / 4 +
           8 * half;
  }

  GK_DEVICE void multiply_keys(uint32_t queries, uint32_t keys, float (&logits)[kLogits]) const {
    const int query_stride =
        T::kHalves == 1 ? p_.block_rows * kLineBytes / 16 : T::kLineStride / 16;
    ptx::begin_products();
#pragma unroll
    for (int step = 0; step < T::kSize / 16; ++step) {
      ptx::multiply<T::kMath, T::kMath>(
          logits, ptx::describe_operand(queries + step / 4 * query_stride + step % 4 * 2),
          ptx::describe_operand(keys + step / 4 * T::kLineStride / 16 + step % 4 * 2), step > 0);
    }
    ptx::commit_products();
    ptx::wait_for_products(0);
    ptx::pin(logits);
  }

  GK_DEVICE static uint64_t bits_below(int count) {
    return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << larger(count, 0)) - 1;
  }

  GK_DEVICE void to_weights(float (&logits)[kLogits], uint64_t existing, int key, Row (&rows)[2],
                            Sums& sums) const {
#pragma unroll
    for (float& logit : logits) logit *= factors_.logits;
    if (p_.softcap > 0.0f) {
#pragma unroll
      for (float& logit : logits) logit = soft_cap(logit, p_.softcap);
    }
    const bool sees_all =
        existing == ~uint64_t{0} && key >= rows[1].first_key && key + 64 <= rows[0].end_key;
    if (!sees_all) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Row& row = rows[half];
        const uint64_t seen =
            (existing & bits_below(row.end_key - key) & ~bits_below(row.first_key - key)) >>
            threadIdx.x % 4 * 2;
#pragma unroll
        for (int i = 0; i < kLogits / 2; ++i) {
          if (!(seen >> (i / 2 * 8 + i % 2) & 1)) logits[i / 2 * 4 + 2 * half + i % 2] = -INFINITY;
        }
      }
    }
    float next[2] = {rows[0].largest, rows[1].largest};
#pragma unroll
    for (int i = 0; i < kLogits; ++i) next[i / 2 % 2] = fmaxf(next[i / 2 % 2], logits[i]);
    if (__any_sync(kAllLanes, next[0] > rows[0].largest || next[1] > rows[1].largest)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        next[half] = fmaxf(next[half], __shfl_xor_sync(kAllLanes, next[half], 1));
        next[half] = fmaxf(next[half], __shfl_xor_sync(kAllLanes, next[half], 2));
        raise_largest(rows[half], next[half], half, sums);
      }
    }
#pragma unroll
    for (int i = 0; i < kLogits; ++i) {
      Row& row = rows[i / 2 % 2];
      const float below = logits[i] - row.largest;
      row.total += logits[i] = two_to_the(T::kLift == 0.0f ? below : below + T::kLift);
    }
  }

  GK_DEVICE static void raise_largest(Row& row, float next, int half, Sums& sums) {
    const float correction = two_to_the(row.largest - next);
    row.largest = next;
    row.total *= correction;
#pragma unroll
    for (int i = 0; i < kCols / 4; ++i) sum_at(sums, half, i) *= correction;
  }

  template <class Piece>
  GK_DEVICE Piece& handed(int index) const {
    return ptx::shared_at<Piece>(ptx::dynamic_shared() + p_.memory.results +
                                 16 * (128 * index + threadIdx.x % 128));
  }

  GK_DEVICE void hand_over(const Weights& weights, const Row (&rows)[2]) const {
    ptx::sync_some<256, kTaken>();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      handed<uint4>(i) = {weights[4 * i], weights[4 * i + 1], weights[4 * i + 2],
                          weights[4 * i + 3]};
    handed<float4>(4) = {rows[0].largest, rows[1].largest, rows[0].total, rows[1].total};
    ptx::tell_some<kHanded, 256>();
  }

  GK_DEVICE void take_over(Weights& weights, Row (&rows)[2], Sums& sums) const {
    ptx::sync_some<256, kHanded>();
    const float4 state = handed<float4>(4);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 four = handed<uint4>(i);
      weights[4 * i] = four.x, weights[4 * i + 1] = four.y;
      weights[4 * i + 2] = four.z, weights[4 * i + 3] = four.w;
    }
    ptx::tell_some<kTaken, 256>();
    if (__any_sync(kAllLanes, state.x > rows[0].largest || state.y > rows[1].largest)) {
      raise_largest(rows[0], state.x, 0, sums);
      raise_largest(rows[1], state.y, 1, sums);
    }
    rows[0].total = state.z, rows[1].total = state.w;
  }

  // The `i`th of this thread's columns.
  GK_DEVICE static float& sum_at(Sums& sums, int half, int i) {
    return sums[i / (kWidth / 4)][i % (kWidth / 4) / 2 * 4 + 2 * half + i % 2];
  }

  GK_DEVICE static void add_values(Weights& weights, uint32_t values, Sums& sums) {
    ptx::pin(weights);
    for (auto& part : sums) ptx::pin(part);
    ptx::begin_products();
#pragma unroll
    for (int i = 0; i < 4 * kParts; ++i) {
      const int step = i / kParts, part = i % kParts;
      const uint32_t* own = weights + 4 * step;
      ptx::multiply_from_registers<T::kMath, true>(
          sums[part], {own[0], own[1], own[2], own[3]},
          ptx::describe_transposed(values + (part * kWidth + 16 * step) * kLineBytes / 16));
    }
    ptx::commit_products();
    ptx::wait_for_products(0);
    for (auto& part : sums) ptx::pin(part);
  }

  GK_DEVICE void finish(const Job& job, int half, Row own, Sums& sums) const {
    const int row = row_of(half), q = threadIdx.x % 4;
    const bool exists = row < job.rows.count;
    own.total += __shfl_xor_sync(kAllLanes, own.total, 1);
    own.total += __shfl_xor_sync(kAllLanes, own.total, 2);
    const float sink = sink_of(p_, job, exists ? row : 0), largest = fmaxf(own.largest, sink);
    const float correction = two_to_the(own.largest - largest);
    const float total = fmaf(own.total, correction, two_to_the(sink - largest + T::kLift));
    const float factor = factors_.values * correction * inverse_of(total);
    const int part_row = job.part_row, first_quad = first_col() / 4 + q % 2 * 2 + q / 2;
    if (exists && q == 0 && first_quad == 0) {
      const float lse = largest + __log2f(total) - T::kLift;
      if (part_row >= 0) p_.part_lses[part_row + row] = lse;
      if (part_row < 0) write_lse(p_, job.rows, row, lse);
    }
    // Two neighbouring lanes trade pairs, so that each has four neighbouring columns of every 16.
    const auto for_each_quad = [&](auto write) {
#pragma unroll
      for (int i = 0; i < kCols / 4; i += 4) {
        float mine[2], theirs[2];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const float first = sum_at(sums, half, i + j) * factor,
                      second = sum_at(sums, half, i + 2 + j) * factor;
          mine[j] = q % 2 ? second : first;
          theirs[j] = __shfl_xor_sync(kAllLanes, q % 2 ? first : second, 1);
        }
        const float4 quad = q % 2 ? float4{theirs[0], theirs[1], mine[0], mine[1]}
                                  : float4{mine[0], mine[1], theirs[0], theirs[1]};
        if (exists && first_quad + i < p_.value_quads) write(first_quad + i, quad);
      }
    };
    if (part_row >= 0) {
      float4* values = p_.part_values + uint32_t(part_row + row) * p_.value_quads;
      for_each_quad([&](int quad, float4 mean) { values[quad] = mean; });
    } else {
      uint2* values = reinterpret_cast<uint2*>(static_cast<uint16_t*>(p_.problem.out.first.data) +
                                               job.rows.offset_in(p_.problem.out, p_, row));
      for_each_quad([&](int quad, float4 mean) {
        values[quad] = {pack_16bit(T::kMath, mean.x, mean.y), pack_16bit(T::kMath, mean.z, mean.w)};
      });
    }
  }

  const DecodeParams& p_;
  const Factors factors_;
};

}  // namespace

DecodeKernel warpgroup_kernel(DType cache, int shape) {
  return cache == DType::bf16
             ? decode_kernel<WarpgroupConsumer, DType::bf16, kWarpgroupShapes>(shape)
             : decode_kernel<WarpgroupConsumer, DType::f16, kWarpgroupShapes>(shape);
}

}  // namespace gk::cuda
