// mma.sp: m16n8k32 for 16-bit floats, and m16n8k64 for int8.
#pragma once

#include "core/common.h"
#include "machine.h"

namespace gk::emulator {

struct SparseFragments {
  void* d;  // four floats, or four int32
  DType type;
  uint4 a, b;
  uint32_t metadata;
  int selector;
};

void multiply_sparse(SparseFragments own);

}  // namespace gk::emulator
