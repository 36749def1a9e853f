// Warpgroup matrix multiplication, and the registers of warpgroups.
#pragma once

#include "ptx/descriptors.cuh"
#include "ptx/order.cuh"

namespace gk::ptx {

GK_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GK_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// The count, at most 3, must be a constant once loops are unrolled.
GK_DEVICE void wait_for_products(int left_in_flight) {
  if (left_in_flight == 0) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  if (left_in_flight == 1) asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
  if (left_in_flight == 2) asm volatile("wgmma.wait_group.sync.aligned 2;" ::: "memory");
  if (left_in_flight == 3) asm volatile("wgmma.wait_group.sync.aligned 3;" ::: "memory");
}

template <int kRegisters>
GK_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
GK_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Read anew at each call, so that it need not stay in a register across a change of their number.
GK_DEVICE int lane_index() {
  uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane % 32;
}

// True in one lane of a converged warp, and always in the same one.
GK_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Ends each chain of forms below, so that a type which none of them names does not compile.
template <DType kA, DType kB>
inline constexpr bool kIsAnotherForm = false;

// clang-format off
#define GK_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define GK_EIGHT(i) GK_FOUR(i), GK_FOUR(i + 4)
#define GK_REGS_8 GK_FOUR(0)
#define GK_REGS_16 GK_EIGHT(0)
#define GK_REGS_32 GK_REGS_16, GK_EIGHT(8)
#define GK_REGS_48 GK_REGS_32, GK_EIGHT(16)
#define GK_REGS_64 GK_REGS_48, GK_EIGHT(24)
#define GK_REGS_80 GK_REGS_64, GK_EIGHT(32)
#define GK_REGS_96 GK_REGS_80, GK_EIGHT(40)
#define GK_REGS_112 GK_REGS_96, GK_EIGHT(48)
#define GK_REGS_128 GK_REGS_112, GK_EIGHT(56)
#define GK_REGS_144 GK_REGS_128, GK_EIGHT(64)
#define GK_REGS_160 GK_REGS_144, GK_EIGHT(72)
#define GK_REGS_176 GK_REGS_160, GK_EIGHT(80)
#define GK_REGS_192 GK_REGS_176, GK_EIGHT(88)
#define GK_REGS_256 GK_REGS_192, GK_EIGHT(96), GK_EIGHT(104), GK_EIGHT(112), GK_EIGHT(120)
#define GK_NAMES_8 "%3, %4, %5, %6"
#define GK_NAMES_16 GK_NAMES_8 ", %7, %8, %9, %10"
#define GK_NAMES_32 GK_NAMES_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define GK_NAMES_48 GK_NAMES_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define GK_NAMES_64 GK_NAMES_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define GK_NAMES_80 GK_NAMES_64 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define GK_NAMES_96 GK_NAMES_80 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define GK_NAMES_112 GK_NAMES_96 ", %51, %52, %53, %54, %55, %56, %57, %58"
#define GK_NAMES_128 GK_NAMES_112 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define GK_NAMES_144 GK_NAMES_128 ", %67, %68, %69, %70, %71, %72, %73, %74"
#define GK_NAMES_160 GK_NAMES_144 ", %75, %76, %77, %78, %79, %80, %81, %82"
#define GK_NAMES_176 GK_NAMES_160 ", %83, %84, %85, %86, %87, %88, %89, %90"
#define GK_NAMES_192 GK_NAMES_176 ", %91, %92, %93, %94, %95, %96, %97, %98"
#define GK_NAMES_256 GK_NAMES_192 ", %99, %100, %101, %102, %103, %104, %105, %106" \
  ", %107, %108, %109, %110, %111, %112, %113, %114" \
  ", %115, %116, %117, %118, %119, %120, %121, %122" \
  ", %123, %124, %125, %126, %127, %128, %129, %130"

// The inputs pose as outputs, so that their operand numbers are the same for every width.
#define GK_WGMMA(N, TYPES, TAIL)                                                        \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" \
               #N TYPES " {" GK_NAMES_##N "}, %0, %1, p, 1, 1" TAIL "; }"               \
               : "+l"(a), "+l"(b), "+r"(accumulate), GK_REGS_##N)

#define GK_WGMMA_16BIT(N, TYPES)                                                        \
  if constexpr (kTransposeA && kTransposeB) GK_WGMMA(N, TYPES, ", 1, 1");               \
  else if constexpr (kTransposeA) GK_WGMMA(N, TYPES, ", 1, 0");                         \
  else if constexpr (kTransposeB) GK_WGMMA(N, TYPES, ", 0, 1");                         \
  else GK_WGMMA(N, TYPES, ", 0, 0")

// As `multiply` below, with `a` in registers as for mma.sync.
#define GK_WGMMA_FROM_REGISTERS(N, TYPES, A, TAIL)                                      \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" \
               #N TYPES " {" GK_NAMES_##N "}, {" A "}, %1, p, 1, 1" TAIL "; }"          \
               : "+l"(unused), "+l"(b), "+r"(accumulate), GK_REGS_##N                   \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "n"(int{kTransposeB}))
#define GK_DEFINE_FROM_REGISTERS(N, A, TRANSPOSE)                                       \
  template <DType kType, bool kTransposeB = false>                                      \
  GK_DEVICE void multiply_from_registers(float (&d)[N / 2], uint4 a, uint64_t b,        \
                                         int accumulate = 1) {                          \
    uint64_t unused = 0;                                                                \
    if constexpr (kType == DType::bf16)                                                 \
      GK_WGMMA_FROM_REGISTERS(N, "k16.f32.bf16.bf16", A, ", " TRANSPOSE);               \
    else if constexpr (kType == DType::f16)                                             \
      GK_WGMMA_FROM_REGISTERS(N, "k16.f32.f16.f16", A, ", " TRANSPOSE);                 \
    else if constexpr (kType == DType::e4m3 && !kTransposeB)                            \
      GK_WGMMA_FROM_REGISTERS(N, "k32.f32.e4m3.e4m3", A, "");                           \
    else static_assert(kIsAnotherForm<kType, kType>, "no wgmma takes this from registers"); \
  }
GK_DEFINE_FROM_REGISTERS(32, "%19, %20, %21, %22", "%23")
GK_DEFINE_FROM_REGISTERS(64, "%35, %36, %37, %38", "%39")
GK_DEFINE_FROM_REGISTERS(96, "%51, %52, %53, %54", "%55")
GK_DEFINE_FROM_REGISTERS(128, "%67, %68, %69, %70", "%71")
GK_DEFINE_FROM_REGISTERS(192, "%99, %100, %101, %102", "%103")
GK_DEFINE_FROM_REGISTERS(256, "%131, %132, %133, %134", "%135")

#define GK_TYPES_ARE(A, B) (kA == DType::A && kB == DType::B)
#define GK_CHECK_TRANSPOSES                                                             \
  static_assert(size_of(kA) == 2 || !(kTransposeA || kTransposeB),                      \
                "wgmma transposes 16-bit operands only")

// d = a @ b.T, plus d if `accumulate`, for 64 rows of a, N rows of b and 32 bytes of K.
#define GK_DEFINE_MULTIPLY(N)                                                           \
  template <DType kA, DType kB, bool kTransposeA = false, bool kTransposeB = false>     \
  GK_DEVICE void multiply(float (&d)[N / 2], uint64_t a, uint64_t b, int accumulate) {  \
    GK_CHECK_TRANSPOSES;                                                                \
    if constexpr (GK_TYPES_ARE(bf16, bf16)) GK_WGMMA_16BIT(N, "k16.f32.bf16.bf16");     \
    else if constexpr (GK_TYPES_ARE(f16, f16)) GK_WGMMA_16BIT(N, "k16.f32.f16.f16");    \
    else if constexpr (GK_TYPES_ARE(e4m3, e4m3)) GK_WGMMA(N, "k32.f32.e4m3.e4m3", "");  \
    else if constexpr (GK_TYPES_ARE(e4m3, e5m2)) GK_WGMMA(N, "k32.f32.e4m3.e5m2", "");  \
    else if constexpr (GK_TYPES_ARE(e5m2, e4m3)) GK_WGMMA(N, "k32.f32.e5m2.e4m3", "");  \
    else if constexpr (GK_TYPES_ARE(e5m2, e5m2)) GK_WGMMA(N, "k32.f32.e5m2.e5m2", "");  \
    else static_assert(kIsAnotherForm<kA, kB>, "no wgmma sums these types in fp32");    \
  }

GK_DEFINE_MULTIPLY(8)
GK_DEFINE_MULTIPLY(16)
GK_DEFINE_MULTIPLY(32)
GK_DEFINE_MULTIPLY(64)
GK_DEFINE_MULTIPLY(80)
GK_DEFINE_MULTIPLY(96)
GK_DEFINE_MULTIPLY(112)
GK_DEFINE_MULTIPLY(128)
GK_DEFINE_MULTIPLY(144)
GK_DEFINE_MULTIPLY(160)
GK_DEFINE_MULTIPLY(176)
GK_DEFINE_MULTIPLY(192)

// The same for int8 and uint8, whose sums are int32 and wrap.
#undef GK_FOUR
#define GK_FOUR(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define GK_WGMMA_INTEGERS(N, TYPES)                                                     \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" \
               #N "k32.s32" TYPES " {" GK_NAMES_##N "}, %0, %1, p; }"                   \
               : "+l"(a), "+l"(b), "+r"(accumulate), GK_REGS_##N)
#define GK_DEFINE_MULTIPLY_INTEGERS(N)                                                  \
  template <DType kA, DType kB, bool kTransposeA = false, bool kTransposeB = false>     \
  GK_DEVICE void multiply(int32_t (&d)[N / 2], uint64_t a, uint64_t b, int accumulate) { \
    GK_CHECK_TRANSPOSES;                                                                \
    if constexpr (GK_TYPES_ARE(i8, i8)) GK_WGMMA_INTEGERS(N, ".s8.s8");                 \
    else if constexpr (GK_TYPES_ARE(i8, u8)) GK_WGMMA_INTEGERS(N, ".s8.u8");            \
    else if constexpr (GK_TYPES_ARE(u8, i8)) GK_WGMMA_INTEGERS(N, ".u8.s8");            \
    else if constexpr (GK_TYPES_ARE(u8, u8)) GK_WGMMA_INTEGERS(N, ".u8.u8");            \
    else static_assert(kIsAnotherForm<kA, kB>, "no wgmma sums these types in int32");   \
  }

GK_DEFINE_MULTIPLY_INTEGERS(32)
GK_DEFINE_MULTIPLY_INTEGERS(128)
// clang-format on

}  // namespace gk::ptx
