#pragma once

#include "copies.h"
#include "core/common.h"

namespace gk::ptx {

using emulator::init_barrier, emulator::wait;

inline void publish_barriers() {}
inline void arrive(uint32_t barrier) { emulator::arrive(barrier); }
inline void arrive_in_cluster(uint32_t barrier) { emulator::arrive(barrier); }
inline void arrive_expecting(uint32_t barrier, uint32_t bytes) { emulator::arrive(barrier, bytes); }
inline bool test(uint32_t barrier, uint32_t phase) { return emulator::is_over(barrier, phase); }

inline void sync_from_anywhere() { __syncthreads(); }
inline void sync_first(int threads) { emulator::meet_in_block(1, threads, true); }

template <int kThreads>
void sync_on(int barrier) {
  emulator::meet_in_block(barrier, kThreads, true);
}

template <int kThreads>
void tell_on(int barrier) {
  emulator::meet_in_block(barrier, kThreads, false);
}

template <int kThreads, int kBarrier = 1>
void sync_some() {
  sync_on<kThreads>(kBarrier);
}

template <int kBarrier, int kThreads>
void tell_some() {
  tell_on<kThreads>(kBarrier);
}

}  // namespace gk::ptx
