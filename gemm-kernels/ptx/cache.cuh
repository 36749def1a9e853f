// Loads from global memory, and hints to the caches.
#pragma once

#include "core/common.h"

namespace gk::ptx {

GK_DEVICE uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

GK_DEVICE uint64_t evict_normal_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

GK_DEVICE uint4 load_past_l1(const void* address, uint64_t policy) {
  uint4 value;
  asm volatile(
      "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
      : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
      : "l"(address), "l"(policy));
  return value;
}

// Of constant data. Unlike `__ldg`, it stays where it is written.
GK_DEVICE uint4 load_vector(const void* address) {
  uint4 value;
  asm volatile("ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address));
  return value;
}

// With no instruction to widen it.
template <class Bits>
GK_DEVICE uint32_t load_as_word(const void* address) {
  uint32_t bits;
  asm volatile("ld.global.u%2 %0, [%1];" : "=r"(bits) : "l"(address), "n"(8 * sizeof(Bits)));
  return bits;
}

// Without a branch, and without waiting for what was loaded before.
template <class Bits>
GK_DEVICE uint32_t load_or_zero(const void* address, bool wanted) {
  uint32_t bits = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u%3 %0, [%1]; }"
               : "+r"(bits)
               : "l"(address), "r"(int{wanted}), "n"(8 * sizeof(Bits)));
  return bits;
}

// For words that blocks pass to each other while they run. These order no other access.
GK_DEVICE void store_relaxed(float* address, float value) {
  asm volatile("st.relaxed.gpu.global.f32 [%0], %1;" ::"l"(address), "f"(value));
}

GK_DEVICE uint32_t load_relaxed_or_zero(const void* address, bool wanted) {
  uint32_t bits = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.relaxed.gpu.global.b32 %0, [%1]; }"
               : "+r"(bits)
               : "l"(address), "r"(int{wanted}));
  return bits;
}

// A kernel's argument is cold in the constant cache, and code that branches on it would take its
// misses one after the other. Here each of the first `kWarps` warps touches other lines. The result
// must seem to be needed.
template <int kBytes, int kWarps>
GK_DEVICE bool touch_argument(const void* argument, int warp) {
  constexpr int kLineWords = 16, kLines = kBytes / 4 / kLineWords;
  uint32_t any = 0;
#pragma unroll
  for (int first = 0; first < kLines; first += kWarps)
    any |= static_cast<const uint32_t*>(argument)[smaller(first + warp, kLines - 1) * kLineWords];
  return any;
}

GK_DEVICE void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

GK_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

GK_DEVICE void prefetch_to_l2_if(const void* address, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(address),
               "r"(int{wanted}));
}

// Both are multiples of 16. Does nothing before Hopper.
GK_DEVICE void prefetch_bytes(const void* address, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
#endif
}

}  // namespace gk::ptx
