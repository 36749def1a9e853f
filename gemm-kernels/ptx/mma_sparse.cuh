// A warp's matrix multiplication with a 2:4 sparse first operand, from compute capability 8.0 on.
#pragma once

#include "core/common.h"

namespace gk::ptx {

// clang-format off
#define GK_SPARSE_MMA(FORM, SUM, SELECTOR)                                                    \
  asm volatile("mma.sp::ordered_metadata.sync.aligned." FORM " {%0, %1, %2, %3}, "            \
               "{%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"            \
               : SUM(d[0]), SUM(d[1]), SUM(d[2]), SUM(d[3])                                   \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w), \
                 "r"(places), "n"(SELECTOR))

// d += a @ b.T, for 16 rows of a, 8 of b, and 64 bytes of K, of which a keeps 32. With r = lane / 4
// and q = lane % 4, a lane has the kept words q and q + 4 of a's row r in x and z, those of its row
// r + 8 in y and w, and the words q, q + 4, q + 8 and q + 12 of b's row r. The sums lie as those of
// `multiply_fragments`. `places` has two bits for each kept element, which rise within a group.
//
// With 16 bits, only the lanes with q / 2 == kPair give places: those of the 16 columns from
// 16 * (q % 2) on, for row r in the low half and for row r + 8 in the high one.
template <DType kType, int kPair>
GK_DEVICE void multiply_sparse(float (&d)[4], uint4 a, uint4 b, uint32_t places) {
  static_assert(kType == DType::bf16 || kType == DType::f16, "no mma.sp here takes this type");
  if constexpr (kType == DType::bf16) GK_SPARSE_MMA("m16n8k32.row.col.f32.bf16.bf16.f32", "+f", kPair);
  else GK_SPARSE_MMA("m16n8k32.row.col.f32.f16.f16.f32", "+f", kPair);
}

// With int8, each lane gives those of the 32 columns from 32 * (q / 2) on, for row r + 8 * (q % 2).
GK_DEVICE void multiply_sparse(int32_t (&d)[4], uint4 a, uint4 b, uint32_t places) {
  GK_SPARSE_MMA("m16n8k64.row.col.s32.s8.s8.s32", "+r", 0);
}
#undef GK_SPARSE_MMA
// clang-format on

}  // namespace gk::ptx
