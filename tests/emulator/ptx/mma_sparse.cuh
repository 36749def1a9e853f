#pragma once

#include "sparse_fragments.h"

namespace gk::ptx {

template <DType kType, int kPair>
void multiply_sparse(float (&d)[4], uint4 a, uint4 b, uint32_t places) {
  emulator::multiply_sparse({d, kType, a, b, places, kPair});
}

inline void multiply_sparse(int32_t (&d)[4], uint4 a, uint4 b, uint32_t places) {
  emulator::multiply_sparse({d, DType::i8, a, b, places, 0});
}

}  // namespace gk::ptx
