// Barriers in shared memory, and named ones. Addresses are 32-bit shared-memory addresses.
#pragma once

#include "core/common.h"

namespace gk::ptx {

GK_DEVICE void init_barrier(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes fresh barriers visible to the copy engine and to the cluster.
GK_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

GK_DEVICE void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// `barrier` is an address in the cluster's shared memory.
GK_DEVICE void arrive_in_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

GK_DEVICE void arrive_expecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Whether the phase is over. Never blocks.
GK_DEVICE bool test(uint32_t barrier, uint32_t phase) {
  uint32_t over;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, "
      "p; }"
      : "=r"(over)
      : "r"(barrier), "r"(phase)
      : "memory");
  return over;
}

// Likewise, but sleeps for a while first if it is not.
GK_DEVICE bool try_wait(uint32_t barrier, uint32_t phase) {
#if __CUDA_ARCH__ < 900
  if (test(barrier, phase)) return true;
  __nanosleep(20);
  return false;
#else
  uint32_t over;
  asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; "
      "}"
      : "=r"(over)
      : "r"(barrier), "r"(phase)
      : "memory");
  return over;
#endif
}

GK_DEVICE void wait(uint32_t barrier, uint32_t phase) {
#ifdef GK_DEBUG
  // A hang becomes an error after about two seconds.
  const long long deadline = clock64() + 4000000000LL;
  while (!try_wait(barrier, phase)) {
    if (clock64() > deadline) __trap();
  }
#else
  while (!try_wait(barrier, phase)) {
  }
#endif
}

// Like `__syncthreads`, but the warps may be at different places in the code.
GK_DEVICE void sync_from_anywhere() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Among some of a block's warps; `__syncthreads` has barrier 0.
template <int kThreads, int kBarrier = 1>
GK_DEVICE void sync_some() {
  asm volatile("bar.sync %1, %0;" ::"n"(kThreads), "n"(kBarrier) : "memory");
}

// Among a block's first threads.
GK_DEVICE void sync_first(int threads) {
  asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
}

// Counts among the threads of that barrier, and does not wait.
template <int kBarrier, int kThreads>
GK_DEVICE void tell_some() {
  asm volatile("bar.arrive %1, %0;" ::"n"(kThreads), "n"(kBarrier) : "memory");
}

// These two take a barrier that is known only at run time.
template <int kThreads>
GK_DEVICE void sync_on(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

template <int kThreads>
GK_DEVICE void tell_on(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

}  // namespace gk::ptx
