#pragma once

#include "fragments.h"

namespace gk::ptx {

#define GK_HAS_FP8_MMA 0

using emulator::transpose_fragment;

template <DType kA, DType kB>
void multiply_fragments(float (&d)[4], uint4 a, uint2 b) {
  emulator::multiply_fragments(d, kA, a, kB, b);
}

}  // namespace gk::ptx
