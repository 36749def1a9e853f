// A warp's matrix multiplication, on any GPU from compute capability 8.0 on.
#pragma once

#include "core/common.h"

// Capabilities 9.0 to 11.0 accept the FP8 form too, but expand it with more instructions than we
// do.
#if __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200
#define GK_HAS_FP8_MMA 1
#else
#define GK_HAS_FP8_MMA 0
#endif

namespace gk::ptx {

// Transposes a warp's 8 x 8 fragment of 16-bit values.
GK_DEVICE uint32_t transpose_fragment(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// clang-format off
#define GK_MMA(FORM, SUM)                                                                  \
  asm("mma.sync.aligned." FORM " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : SUM(d[0]), SUM(d[1]), SUM(d[2]), SUM(d[3])                                         \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
#define GK_MMA_8BIT(SUMS, SUM, FIRST, ONE, SECOND, OTHER)                                  \
  static_assert((kA == FIRST || kA == SECOND) && (kB == FIRST || kB == SECOND),            \
                "no mma multiplies these types");                                          \
  if constexpr (kA == FIRST && kB == FIRST) GK_MMA("m16n8k32.row.col" SUMS ONE ONE SUMS, SUM); \
  else if constexpr (kA == FIRST) GK_MMA("m16n8k32.row.col" SUMS ONE OTHER SUMS, SUM);     \
  else if constexpr (kB == FIRST) GK_MMA("m16n8k32.row.col" SUMS OTHER ONE SUMS, SUM);     \
  else GK_MMA("m16n8k32.row.col" SUMS OTHER OTHER SUMS, SUM)

// d += a @ b.T, for 16 rows of a, 8 of b, and 32 bytes of K. With r = lane / 4, a lane has two
// words of a's row r in x and z, of its row r + 8 in y and w, and of b's row r. Sum i lies in row
// r + 8 * (i / 2) and column 2 * (lane % 4) + i % 2.
template <DType kA, DType kB>
GK_DEVICE void multiply_fragments(float (&d)[4], uint4 a, uint2 b) {
  if constexpr (kA == DType::bf16 && kB == kA) GK_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  else if constexpr (kA == DType::f16 && kB == kA) GK_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  else { GK_MMA_8BIT(".f32", "+f", DType::e4m3, ".e4m3", DType::e5m2, ".e5m2"); }
}

template <DType kA, DType kB>
GK_DEVICE void multiply_fragments(int32_t (&d)[4], uint4 a, uint2 b) {
  GK_MMA_8BIT(".s32", "+r", DType::i8, ".s8", DType::u8, ".u8");
}
#undef GK_MMA_8BIT
#undef GK_MMA
// clang-format on

}  // namespace gk::ptx
