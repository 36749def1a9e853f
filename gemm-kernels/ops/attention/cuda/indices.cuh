// An index of either width, loaded without waiting for it.
#pragma once

#include "core/matrix.h"
#include "ptx/cache.cuh"

namespace gk::cuda {

struct FetchedIndex {
  uint32_t low, high;

  // Zero unless it is `wanted`.
  GK_DEVICE FetchedIndex(const Matrix& indices, int64_t offset, bool wanted) {
    const bool is_wide = indices.type == DType::i64;
    const uint32_t* words = static_cast<const uint32_t*>(indices.data) + (offset << is_wide);
    low = ptx::load_or_zero<uint32_t>(words, wanted);
    high = ptx::load_or_zero<uint32_t>(words + 1, wanted && is_wide);
  }

  GK_DEVICE int64_t value(const Matrix& indices) const {
    return indices.type == DType::i64 ? int64_t(uint64_t{high} << 32 | low) : int32_t(low);
  }
  GK_DEVICE bool is_below(uint32_t count) const { return high == 0 && low < count; }
  GK_DEVICE int clamped(const Matrix& indices, int most) const {
    return smaller<int64_t>(larger<int64_t>(value(indices), 0), most);
  }
};

}  // namespace gk::cuda
