#pragma once

#include "core/common.h"

namespace gk {

// Divides numbers below 2^31 with one multiplication.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(uint32_t value) : value_(value) {
    while (uint64_t{1} << shift_ < value) ++shift_;
    multiplier_ = ceil_div<uint64_t>(uint64_t{1} << (31 + shift_), value);
  }

  GK_HOST_DEVICE uint32_t quotient(uint32_t n) const {
#ifdef __CUDA_ARCH__
    return __umulhi(2 * n, multiplier_) >> shift_;
#else
    return uint64_t{n} * multiplier_ >> (31 + shift_);
#endif
  }
  GK_HOST_DEVICE uint32_t remainder(uint32_t n) const { return n - quotient(n) * value_; }

 private:
  uint32_t value_ = 1, multiplier_ = 1u << 31, shift_ = 0;
};

}  // namespace gk
