// Every portable kernel that is compiled.
#pragma once

#include <iterator>

#include "ops/gemm/plan/request.h"

namespace gk::plan {

inline constexpr int kSchedulersPerSm = 4;

enum class PortableOperands {
  e4m3,             // with scales per 128 of K or coarser
  fine_fp8,         // either FP8 type on each side, with scales per 32 of K
  floats,           // bf16 or f16
  integers,         // int8 or uint8 on each side, with any scales applied after the sum
  fine_integers,    // int8 with scales per 32 of K
  four_bit_levels,  // 4-bit weights without zero points, looked up
  four_bit_whole,   // int4 or uint4 weights, decoded in `token_type`
  four_bit_in_f32,  // the same, decoded in fp32
  mxfp4,            // e2m1 weights with e8m0 scales, beside bf16
};

struct PortableInstance {
  PortableOperands operands;
  int tokens, weights;
  // Streamed, a block's warps share out K and load for themselves. Otherwise they share out the
  // tile, and load it together into a ring of stages.
  bool streamed = false;
  DType token_type = DType::none;  // where it is not chosen at run time
  DType scale_type = DType::none;  // likewise, of 4-bit weights
  // Takes fewer instructions, where K is a multiple of 16 and each 32 weights share their scales.
  bool is_lean = false;
  bool transposed = false;  // the weights lie as [K, N]

  static constexpr int kStages = 3;
  static constexpr int kSliceBytes = 64;     // of each weight's row, that a warp streams at a time
  static constexpr int kTableBytes = 32768;  // that `four_bit_levels` looks its codes up in

  constexpr bool is_four_bit() const { return operands >= PortableOperands::four_bit_levels; }
  constexpr int table_bytes() const {
    return operands == PortableOperands::four_bit_levels ? kTableBytes : 0;
  }
  constexpr int scale_sets() const {
    if (operands == PortableOperands::e4m3) return 1;
    const bool fine =
        operands == PortableOperands::fine_fp8 || operands == PortableOperands::fine_integers;
    return fine ? 4 : 0;
  }

  // Padded, so that the lanes that stage sums meet in no bank.
  constexpr int staged_row_bytes() const { return 4 * (weights + (streamed ? 4 : 8)); }

  // For a tiled kernel, which has a thread for each row of a stage.
  constexpr int threads() const { return tokens + weights; }
  constexpr int stage_bytes() const { return threads() * kStageBytesOfK; }

  // For a streamed one. An SM has registers for this many warps.
  constexpr int most_warps() const { return weights <= 32 ? 16 : 12; }
  // Beside 4-bit weights, two slices of tokens and one of weights come first, and the sums later.
  constexpr int warp_bytes() const {
    if (!is_four_bit()) return tokens * staged_row_bytes();
    return kSliceBytes * (2 * 4 * tokens + weights);
  }

  constexpr int shared_bytes(int warps) const {
    if (!streamed) return kStages * (stage_bytes() + scale_sets() * 4 * threads());
    return warps * warp_bytes() + table_bytes();
  }
};

constexpr PortableInstance by_k(PortableInstance instance) {
  instance.transposed = true;
  return instance;
}

// The tiled ones fit into 99 KB of shared memory, the least that any of these GPUs has.
inline constexpr PortableInstance kPortableCatalog[] = {
    {PortableOperands::e4m3, 16, 32, true, DType::e4m3},
    {PortableOperands::floats, 16, 32, true, DType::bf16},
    {PortableOperands::floats, 16, 32, true, DType::f16},
    {PortableOperands::integers, 16, 32, true, DType::i8},
    {PortableOperands::four_bit_whole, 16, 32, true, DType::bf16, DType::bf16},
    {PortableOperands::four_bit_whole, 16, 32, true, DType::f16, DType::f16},
    {PortableOperands::mxfp4, 16, 32, true, DType::bf16, DType::e8m0},
    {PortableOperands::four_bit_in_f32, 16, 32, true, DType::bf16, DType::f16},
    {PortableOperands::four_bit_in_f32, 16, 32, true, DType::bf16, DType::f32},
    {PortableOperands::four_bit_levels, 16, 32, true, DType::bf16, DType::f32},
    {PortableOperands::four_bit_levels, 16, 32, true, DType::f16, DType::f32},
    {PortableOperands::four_bit_whole, 16, 48, true, DType::bf16, DType::bf16},
    {PortableOperands::four_bit_whole, 16, 48, true, DType::f16, DType::f16},
    {PortableOperands::mxfp4, 16, 48, true, DType::bf16, DType::e8m0},
    {PortableOperands::four_bit_in_f32, 16, 48, true, DType::bf16, DType::f16},
    {PortableOperands::four_bit_in_f32, 16, 48, true, DType::bf16, DType::f32},
    {PortableOperands::four_bit_levels, 16, 48, true, DType::bf16, DType::f32},
    {PortableOperands::four_bit_levels, 16, 48, true, DType::f16, DType::f32},
    {PortableOperands::four_bit_in_f32, 16, 32, true, DType::bf16},
    {PortableOperands::four_bit_in_f32, 16, 32, true, DType::f16},
    {PortableOperands::four_bit_levels, 16, 32, true, DType::bf16},
    {PortableOperands::four_bit_levels, 16, 32, true, DType::f16},
    {PortableOperands::e4m3, 64, 64},
    {PortableOperands::e4m3, 128, 128},
    {PortableOperands::e4m3, 128, 128, false, DType::none, DType::none, true},
    {PortableOperands::fine_fp8, 64, 64},
    {PortableOperands::floats, 64, 64},
    {PortableOperands::floats, 128, 128},
    by_k({PortableOperands::floats, 64, 64}),
    by_k({PortableOperands::floats, 128, 128}),
    {PortableOperands::integers, 64, 64},
    {PortableOperands::integers, 128, 128},
    {PortableOperands::fine_integers, 64, 64},
    by_k({PortableOperands::e4m3, 64, 64}),
    by_k({PortableOperands::e4m3, 128, 128}),
    by_k({PortableOperands::fine_fp8, 64, 64}),
    by_k({PortableOperands::integers, 64, 64}),
    by_k({PortableOperands::fine_integers, 64, 64}),
};

inline constexpr int kPortableCount = std::size(kPortableCatalog);

}  // namespace gk::plan
