#pragma once

#include "fragments.h"
#include "ptx/descriptors.cuh"
#include "ptx/order.cuh"

namespace gk::ptx {

using emulator::commit_products;

inline void begin_products() {}
inline void wait_for_products(int left_in_flight) { emulator::finish_products(left_in_flight); }

template <int kRegisters>
void grow_registers() {}

template <int kRegisters>
void shrink_registers() {}

inline int lane_index() { return emulator::lane_number(); }
inline bool elect_one() { return __syncwarp(), lane_index() == 0; }

template <DType kA, DType kB, bool kTransposeA = false, bool kTransposeB = false, int kSums>
void multiply(float (&d)[kSums], uint64_t a, uint64_t b, int accumulate) {
  emulator::start_product({d, 2 * kSums, kA, kB, kTransposeA, kTransposeB, accumulate != 0, a, b});
}

template <DType kType, bool kTransposeB = false, int kSums>
void multiply_from_registers(float (&d)[kSums], uint4 a, uint64_t b, int accumulate = 1) {
  emulator::start_product(
      {d, 2 * kSums, kType, kType, false, kTransposeB, accumulate != 0, 0, b, a});
}

}  // namespace gk::ptx
