// Shared memory through 32-bit addresses.
#pragma once

#include "core/common.h"

namespace gk::ptx {

// Where the launch's `shared_bytes` begin, at a multiple of 1024.
GK_DEVICE uint32_t dynamic_shared() {
  extern __shared__ __align__(1024) char shared[];
  return __cvta_generic_to_shared(shared);
}

template <class T>
GK_DEVICE T& shared_at(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Stores a warp's four 8 x 8 fragments of 16-bit values. Each lane names one row of one fragment.
GK_DEVICE void store_fragments(uint32_t address, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(a), "r"(b), "r"(c), "r"(d)
               : "memory");
}

// Likewise, with each fragment transposed on its way; and for two fragments.
GK_DEVICE void store_transposed(uint32_t address, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(a), "r"(b), "r"(c), "r"(d)
      : "memory");
}

GK_DEVICE void store_transposed(uint32_t address, uint32_t a, uint32_t b) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address),
               "r"(a), "r"(b)
               : "memory");
}

// The reverse. With `kTransposed`, each fragment is transposed on its way.
template <bool kTransposed = false>
GK_DEVICE uint4 load_fragments(uint32_t address) {
  uint4 f;
#define GK_LOAD_FRAGMENTS(OPTION)                                                           \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" OPTION ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w)                                 \
               : "r"(address))
  if constexpr (kTransposed) GK_LOAD_FRAGMENTS(".trans");
  if constexpr (!kTransposed) GK_LOAD_FRAGMENTS("");
#undef GK_LOAD_FRAGMENTS
  return f;
}

// Writes 16 bytes: the source's first `bytes`, and zeros after them.
GK_DEVICE void copy_vector_async(uint32_t address, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
               "r"(bytes));
}

// Likewise, and L2 fetches the rest of the line as well.
GK_DEVICE void copy_vector_of_line(uint32_t address, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
               "r"(bytes));
}

// All 16 or none, which takes fewer instructions.
GK_DEVICE void copy_vector_or_zeros(uint32_t address, const void* source, bool zeros) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(
          address),
      "l"(source), "r"(int{zeros}));
}

GK_DEVICE void copy_half_vector_or_zeros(uint32_t address, const void* source, bool zeros) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 8, p; }" ::"r"(
          address),
      "l"(source), "r"(int{zeros}));
}

// For a row that is read from start to end: L2 fetches the rest of the line as well.
GK_DEVICE void stream_vector_async(uint32_t address, const void* source, uint64_t policy) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(address),
      "l"(source), "l"(policy)
      : "memory");
}

GK_DEVICE void stream_vector_or_zeros(uint32_t address, const void* source, bool zeros,
                                      uint64_t policy) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint.L2::128B "
      "[%0], [%1], 16, p, %3; }" ::"r"(address),
      "l"(source), "r"(int{zeros}), "l"(policy));
}

GK_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroups>
GK_DEVICE void wait_for_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroups) : "memory");
}

GK_DEVICE void copy_word_async(uint32_t address, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address), "l"(source) : "memory");
}

// One of the barrier's expected arrivals, made when this thread's copies have landed.
GK_DEVICE void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Keeps the barrier's phase open until this thread's copies have landed, and counts as no arrival.
GK_DEVICE void hold_until_copied(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

GK_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace gk::ptx
