// The decode kernel, for either kind of consumer.
#pragma once

#include <iterator>

#include "ops/attention/cuda/kernels.h"
#include "ops/attention/cuda/producer.cuh"
#include "ptx/grid.cuh"

namespace gk::cuda {

// A Consumer is made once its block may read memory. `attend(slot, ring)` releases the slot, and
// each of the job's stages.
template <class T, class Consumer>
GK_DEVICE void consume(const DecodeParams& p) {
  KeyRing<T> ring(p.memory);
  JobSlot slot(p.memory);
  ptx::wait_for_predecessor();
  const Consumer consumer(p);
#pragma unroll 1
  for (;; slot.advance()) {
    ptx::wait(slot.filled(), slot.phase);
    if (slot.job().rows.count == 0) return;
    consumer.attend(slot, ring);
  }
}

template <class T, class Consumer>
__global__ void __maxnreg__(T::kRegisters) attend_in_teams(const __grid_constant__ DecodeParams p) {
  ptx::admit_successor();
  const int warp = ptx::held(threadIdx.x / 32);
  const bool touched = ptx::touch_argument<sizeof p, 4>(&p, warp % 4);
  if (threadIdx.x < 2 * p.memory.stages + 2) {
    ptx::init_barrier(ptx::dynamic_shared() + p.memory.barriers + 8 * threadIdx.x,
                      threadIdx.x % 2 ? p.consumers : 33 * T::kProducers);
  }
  __syncthreads_or(touched);  // keeps the loads alive
  const bool consumes = warp < p.consumers;
  if constexpr (T::kTradesRegisters) {
    if (consumes) {
      ptx::grow_registers<208>();
      consume<T, Consumer>(p);
    } else {
      ptx::shrink_registers<88>();
      ptx::wait_for_predecessor();
      Producer<T>(p, warp - p.consumers, false).run();
    }
  } else {
    if (!consumes || (p.starts_early && warp < T::kProducers)) {
      Producer<T> producer(p, consumes ? warp : warp - p.consumers, consumes);
      if (!consumes) ptx::wait_for_predecessor();
      producer.run();
    }
    if (consumes) consume<T, Consumer>(p);
  }
}

template <template <class> class Consumer, DType kCache, const auto& kShapes, size_t kIndex = 0>
DecodeKernel decode_kernel(int shape) {
  if constexpr (kIndex + 1 < std::size(kShapes)) {
    if (shape != kIndex) return decode_kernel<Consumer, kCache, kShapes, kIndex + 1>(shape);
  }
  constexpr DecodeShape kShape = kShapes[kIndex];
  using T = DecodeTraits<kCache, kShape.size, kShape.value_size, kShape.unit_rows, kShape.halves>;
  return attend_in_teams<T, Consumer<T>>;
}

}  // namespace gk::cuda
