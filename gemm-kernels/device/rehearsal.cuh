// A short kernel spends much of its time on misses: of its code, its argument and its data. One
// that starts beside its predecessor can take them while it would otherwise wait.
#pragma once

#include "ptx/grid.cuh"

namespace gk::cuda {

// Runs `work(true)` once the predecessor has finished, and if it `rehearses`, `work(false)` before
// that, from the same code. The rehearsal may read any values, so it writes nothing to global
// memory.
template <class Work>
GK_DEVICE void after_predecessor(bool rehearses, Work work) {
#pragma unroll 1
  for (int turn = rehearses ? 0 : 1; turn < 2; ++turn) {
    if (turn == 1) ptx::wait_for_predecessor();
    asm volatile("" : "+r"(turn));  // or the compiler would make a copy for each turn
    work(turn == 1);
  }
}

}  // namespace gk::cuda
