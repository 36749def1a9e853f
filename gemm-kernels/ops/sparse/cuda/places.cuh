// From the stored indices to the word of places that a lane gives to mma.sp or wgmma.sp.
#pragma once

#include "ops/sparse/problem.h"
#include "ptx/shared.cuh"

namespace gk::cuda::sparse {

inline constexpr int kColumnsPerPlaces = 64;

// Of 16 rows of indices in shared memory, `kPitch` bytes apart, whose elements the tensor cores
// take as `kBytes` each.
template <int kBytes, int kPitch>
struct Places {
  // From the first row's first column.
  GK_DEVICE static uint32_t offset_of(int lane) {
    const int row = lane / 4, quarter = lane % 4;
    return kBytes == 1 ? (row + quarter % 2 * 8) * kPitch + quarter / 2 * 4
                       : row * kPitch + 2 * quarter;
  }

  GK_DEVICE static uint32_t load(uint32_t own) {
    if constexpr (kBytes == 1) {
      return rising_places(ptx::shared_at<uint32_t>(own));
    } else {
      const uint32_t upper = ptx::shared_at<uint16_t>(own);
      const uint32_t lower = ptx::shared_at<uint16_t>(own + 8 * kPitch);
      return rising_places(upper | lower << 16);
    }
  }
};

}  // namespace gk::cuda::sparse
