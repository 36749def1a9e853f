// CUDA C++ for a host compiler: its keywords and intrinsics. Every emulated source starts with
// this.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>
#include <math.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cstring>
#include <string_view>
#include <utility>

#include "machine.h"

#undef __shared__
#undef __forceinline__
#undef __launch_bounds__
#undef __maxnreg__
#undef __grid_constant__
#define __shared__ static
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __grid_constant__
#define GK_DEVICE inline

// An empty statement only steers the compiler. Any other needs a stand-in under ptx/ here.
#define GK_NO_PTX(...) \
  static_assert(std::string_view(#__VA_ARGS__).starts_with("\"\""), "this PTX is not emulated")
#define asm(...) GK_NO_PTX(__VA_ARGS__)
#define volatile(...) \
  ("");               \
  GK_NO_PTX(__VA_ARGS__)

namespace gk::emulator {

// Each lane gives up to eight bytes, and gets those of lane `source`.
uint64_t shuffle_bits(uint32_t mask, uint64_t bits, int source);

template <class T>
T shuffle(uint32_t mask, T value, int source) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = shuffle_bits(mask, bits, source);
  memcpy(static_cast<void*>(&value), &bits, sizeof value);
  return value;
}

template <class T, class Join>
T reduce(uint32_t mask, T value, Join) {
  meet(mask, &value, [](void* const* lanes) {
    T* total = nullptr;
    for (int i = 0; i < 32; ++i) {
      T* own = static_cast<T*>(lanes[i]);
      if (own && total) *own = Join()(*total, *own);
      if (own) total = own;
    }
    for (int i = 0; i < 32; ++i) {
      if (lanes[i]) *static_cast<T*>(lanes[i]) = *total;
    }
  });
  return value;
}

}  // namespace gk::emulator

inline constexpr int warpSize = 32;

inline void __syncthreads() { gk::emulator::meet_in_block(0, 0, true); }
inline int __syncthreads_count(int vote) { return gk::emulator::meet_in_block(0, 0, true, vote); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __syncwarp(uint32_t mask = ~0u) {
  gk::emulator::meet(mask, nullptr, [](void* const*) {});
}
inline void __threadfence() {}
[[noreturn]] inline void __trap() { gk::emulator::fault("a trap"); }

template <class T>
T __shfl_sync(uint32_t mask, T value, int source, int width = 32) {
  const int first = gk::emulator::lane_number() & -width;
  return gk::emulator::shuffle(mask, value, first + (source & (width - 1)));
}
template <class T>
T __shfl_xor_sync(uint32_t mask, T value, int flipped, int width = 32) {
  const int lane = gk::emulator::lane_number(), source = lane ^ flipped;
  return gk::emulator::shuffle(mask, value, source / width > lane / width ? lane : source);
}
template <class T>
T __shfl_up_sync(uint32_t mask, T value, int distance, int width = 32) {
  const int lane = gk::emulator::lane_number();
  return gk::emulator::shuffle(mask, value, lane % width < distance ? lane : lane - distance);
}
template <class T>
T __shfl_down_sync(uint32_t mask, T value, int distance, int width = 32) {
  const int lane = gk::emulator::lane_number();
  return gk::emulator::shuffle(mask, value,
                               lane % width + distance < width ? lane + distance : lane);
}
template <class T>
T __reduce_add_sync(uint32_t mask, T value) {
  return gk::emulator::reduce(mask, value, std::plus<T>());
}
template <class T>
T __reduce_max_sync(uint32_t mask, T value) {
  return gk::emulator::reduce(mask, value, [](T a, T b) { return std::max(a, b); });
}
template <class T>
T __reduce_min_sync(uint32_t mask, T value) {
  return gk::emulator::reduce(mask, value, [](T a, T b) { return std::min(a, b); });
}
inline uint32_t __reduce_or_sync(uint32_t mask, uint32_t value) {
  return gk::emulator::reduce(mask, value, std::bit_or<uint32_t>());
}
inline uint32_t __ballot_sync(uint32_t mask, bool vote) {
  return __reduce_or_sync(mask, uint32_t{vote} << gk::emulator::lane_number());
}
inline bool __any_sync(uint32_t mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline bool __all_sync(uint32_t mask, bool vote) { return __ballot_sync(mask, !vote) == 0; }

// clang-format off
template <class T, class U> T atomicAdd(T* at, U value) { return std::exchange(*at, *at + T(value)); }
template <class T, class U> T atomicOr(T* at, U value) { return std::exchange(*at, *at | T(value)); }
template <class T, class U> T atomicMax(T* at, U value) { return std::exchange(*at, std::max(*at, T(value))); }
template <class T, class U> T atomicMin(T* at, U value) { return std::exchange(*at, std::min(*at, T(value))); }
template <class T> T __ldg(const T* at) { return *at; }
template <class T> T __ldcg(const T* at) { return *at; }
template <class T> T __ldcs(const T* at) { return *at; }
template <class T> void __stcs(T* at, T value) { *at = value; }
template <class T> void __stwb(T* at, T value) { *at = value; }
template <class A, class B> auto min(A a, B b) { return std::min<std::common_type_t<A, B>>(a, b); }
template <class A, class B> auto max(A a, B b) { return std::max<std::common_type_t<A, B>>(a, b); }
// clang-format on

inline size_t __cvta_generic_to_shared(const void* pointer) {
  return gk::emulator::shared_address_of(pointer);
}
inline void* __cvta_shared_to_generic(size_t address) {
  return gk::emulator::shared_bytes_at(address, 0, 1);
}

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline int __float2int_rn(float value) {
  return value == value ? std::clamp<double>(std::rint(value), INT32_MIN, INT32_MAX) : 0;
}
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float value) { return 1.0f / value; }
inline float rsqrtf(float value) { return 1.0f / sqrtf(value); }
inline double rsqrt(double value) { return 1.0 / sqrt(value); }
// glibc declares these names, and does not export them.
#define __expf expf
#define __logf logf
#define __log2f log2f

inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline int __clz(uint32_t bits) { return std::countl_zero(bits); }
inline int __ffs(uint32_t bits) { return bits ? std::countr_zero(bits) + 1 : 0; }
inline int __ffsll(uint64_t x) { return __builtin_ffsll(x); }
inline int __clzll(uint64_t x) { return x ? __builtin_clzll(x) : 64; }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return __uint128_t{a} * b >> 64; }
inline uint32_t __vmaxu2(uint32_t a, uint32_t b) {
  return std::max(a & 0xffff, b & 0xffff) | std::max(a & 0xffff0000, b & 0xffff0000);
}
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
