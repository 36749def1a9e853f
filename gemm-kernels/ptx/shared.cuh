// Shared memory through 32-bit addresses.
#pragma once

#include "core/common.h"

namespace gk::ptx {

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
