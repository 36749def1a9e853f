#pragma once

#include "core/common.h"

namespace gk::ptx {

template <class Value, int kCount>
void pin(Value (&)[kCount]) {}

template <class Value>
Value held(Value value, int source = 0) {
  return __shfl_sync(~0u, value, source);
}

inline const char* held_address(const char* address, int source = 0) {
  return held(address, source);
}
inline uint32_t thread_index() { return threadIdx.x; }
inline void divide_schedule(int) {}

}  // namespace gk::ptx
