#pragma once

#include "core/common.h"

namespace gk::ptx {

inline uint64_t evict_first_policy() { return 0; }
inline uint64_t evict_normal_policy() { return 0; }
inline uint4 load_vector(const void* address) { return *static_cast<const uint4*>(address); }
inline uint4 load_past_l1(const void* address, uint64_t) { return load_vector(address); }

template <class Bits>
uint32_t load_as_word(const void* address) {
  return *static_cast<const Bits*>(address);
}

template <class Bits>
uint32_t load_or_zero(const void* address, bool wanted) {
  return wanted ? load_as_word<Bits>(address) : 0;
}

inline void store_relaxed(float* address, float value) { *address = value; }
inline uint32_t load_relaxed_or_zero(const void* address, bool wanted) {
  return load_or_zero<uint32_t>(address, wanted);
}

template <int kBytes, int kWarps>
bool touch_argument(const void*, int) {
  return true;
}

inline void prefetch_to_l1(const void*) {}
inline void prefetch_to_l2(const void*) {}
inline void prefetch_to_l2_if(const void*, bool) {}
inline void prefetch_bytes(const void*, uint32_t) {}

}  // namespace gk::ptx
