// Holds the compiler to an order of instructions, and to keeping values.
#pragma once

#include <concepts>

#include "core/common.h"

namespace gk::ptx {

// Stops the compiler from moving uses of these registers across a fence or a wait.
template <int kCount>
GK_DEVICE void pin(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

template <std::integral Word, int kCount>
GK_DEVICE void pin(Word (&values)[kCount]) {
#pragma unroll
  for (Word& value : values) asm volatile("" : "+r"(value)::"memory");
}

// `value` as lane `source` has it. The compiler cannot see through this, so it keeps the result in
// a register; and it knows that the result from lane 0 is the same in all lanes.
template <class Value>
GK_DEVICE Value held(Value value, int source = 0) {
  return __shfl_sync(~0u, value, source);
}

GK_DEVICE const char* held_address(const char* address, int source = 0) {
  return reinterpret_cast<const char*>(held(reinterpret_cast<uintptr_t>(address), source));
}

// Read anew at each call, so that what follows from it is not kept in registers through a loop.
GK_DEVICE uint32_t thread_index() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread % 1024;
}

// A branch that is never taken. ptxas then schedules what comes before and after it apart.
GK_DEVICE void divide_schedule(int opaque_zero) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; AGAIN: @p nanosleep.u32 0; @p bra.uni AGAIN; }" ::"r"(
          opaque_zero)
      : "memory");
}

}  // namespace gk::ptx
