#pragma once

#include "ptx/wgmma.cuh"

namespace gk::ptx {

template <DType kA, DType kB, int kPair, class Sum, int kSums>
void multiply_sparse(Sum (&d)[kSums], uint64_t a, uint64_t b, uint32_t places, int accumulate) {
  emulator::start_product(
      {d, 2 * kSums, kA, kB, false, false, accumulate != 0, a, b, {}, {{places, kPair}}});
}

}  // namespace gk::ptx
