// Consumers that are single warps. They share out a block's rows and each stage's tiles, and at a
// job's end join their results through shared memory.
#pragma once

#include "ops/attention/cuda/decode.cuh"
#include "ops/attention/cuda/warp_attention.cuh"

namespace gk::cuda {

template <class T>
class WarpConsumer {
 public:
  GK_DEVICE explicit WarpConsumer(const DecodeParams& p) : p_(p) {
    if (ptx::lane_index() == 0) factors() = Factors(p);
    __syncwarp();
  }

  GK_DEVICE void attend(const JobSlot& slot, KeyRing<T>& ring) const {
    const Job& job = slot.job();
    const int unit = threadIdx.x / 32 / T::kHalves, key_units = 1 << p_.key_shift;
    const int first_row = (unit >> p_.key_shift) * T::kUnitRows;
    WarpAttention<T> attention(p_, job, first_row, factors().logits);
    attention.read_queries(slot.operands() + first_row * kLineBytes, p_.block_rows * kLineBytes,
                           p_.problem.q.first.type);
    const bool overlaps = p_.memory.queries == p_.memory.results;
    if (!overlaps) release(slot);

#pragma unroll 1
    for (int key = job.first_key; key < job.end_key; key += T::kStageKeys, ring.advance()) {
      ptx::wait(ring.filled(), ring.phase);
#pragma unroll 1
      for (int tile = unit & (key_units - 1); tile < T::kTiles; tile += key_units) {
        const uint32_t mask = ptx::shared_at<uint16_t>(ring.scales() + 2 * tile);
        if (mask != 0)
          attention.attend(ring.operands() + tile * kTileKeys * kLineBytes, key + tile * kTileKeys,
                           mask, p_.softcap);
      }
      release(ring);
    }
    meet();  // all are done with the queries, and with the results of the job before
    attention.write(result_at(unit, 0), p_.result_rows);
    meet();
    finish(job);
    if (overlaps) release(slot);
  }

 private:
  static constexpr int kQuads = T::kValueSize / 4;

  // In shared memory, for want of registers.
  GK_DEVICE Factors& factors() const {
    return ptx::shared_at<Factors>(ptx::dynamic_shared() + p_.memory.factors +
                                   threadIdx.x / 32 * sizeof(Factors));
  }
  GK_DEVICE void meet() const { ptx::sync_first(32 * p_.consumers); }
  GK_DEVICE uint32_t result_at(int unit, int row) const {
    return ptx::dynamic_shared() + p_.memory.results +
           (unit * p_.result_rows + row) * T::kResultPitch;
  }

  GK_DEVICE void finish(const Job job) const {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < job.rows.count * kQuads; i += 32 * p_.consumers) {
      const int row = i / kQuads, quad = i % kQuads;
      if (quad >= p_.value_quads) continue;
      const uint32_t first =
          result_at(uint32_t(row) / T::kUnitRows << p_.key_shift, uint32_t(row) % T::kUnitRows);
      const float sink = sink_of(p_, job, row);
      QuadMean result, parts[T::kTiles];
#pragma unroll
      for (int unit = 0; unit < T::kTiles; ++unit) {
        if (unit >> p_.key_shift > 0) continue;
        const uint32_t from = first + unit * p_.result_rows * T::kResultPitch;
        const float2 weights = ptx::shared_at<float2>(from + 16 * kQuads);
        parts[unit] = {weights.x, weights.y, ptx::shared_at<float4>(from + 16 * quad)};
      }
      result.largest = fmaxf(result.largest, sink);
#pragma unroll
      for (const QuadMean& part : parts) result.largest = fmaxf(result.largest, part.largest);
      result.total = two_to_the(sink - result.largest + T::kLift);
#pragma unroll
      for (const QuadMean& part : parts) result.add(part);

      const float4 mean = result.mean(factors().values);
      const float lse = result.lse() - T::kLift;
      if (job.part_row >= 0) {
        p_.part_values[uint32_t(job.part_row + row) * p_.value_quads + quad] = mean;
        if (quad == 0) p_.part_lses[job.part_row + row] = lse;
      } else {
        write_quad(p_, job.rows.offset_in(p_.problem.out, p_, row), quad, mean);
        if (quad == 0) write_lse(p_, job.rows, row, lse);
      }
    }
  }

  const DecodeParams& p_;
};

template <DType kCache>
DecodeKernel warp_kernel(int shape) {
  return decode_kernel<WarpConsumer, kCache, kWarpShapes>(shape);
}

}  // namespace gk::cuda
