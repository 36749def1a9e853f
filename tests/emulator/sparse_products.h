// wgmma.sp with both operands in shared memory: m64nNk32 for 16-bit floats, and m64nNk64 for bytes.
#pragma once

#include <array>

#include "fragments.h"

namespace gk::emulator {

// The 16 rows that belong to the calling warp.
void carry_out_sparse(const std::array<Product, 32>& lanes);

}  // namespace gk::emulator
