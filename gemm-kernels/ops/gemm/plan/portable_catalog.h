// Every portable kernel that is compiled.
#pragma once

#include <iterator>

#include "ops/gemm/plan/request.h"

namespace gk::plan {

inline constexpr int kSchedulersPerSm = 4, kMostPortableSplits = 8;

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
  nvfp4,            // e2m1 weights with e4m3 scales
  int8_weights,     // packed int8 or uint8, beside 16-bit floats
  e4m3_weights,     // likewise
  any_four_bit,     // for many rows, with the decoder chosen at run time
  any_eight_bit,    // likewise
};

struct PortableInstance {
  PortableOperands operands;
  DType token_type = DType::none;  // where it is not chosen at run time
  DType scale_type = DType::none;  // likewise, of packed weights
  // Streamed, a block's warps share out K and load for themselves. Otherwise they share out the
  // tile, and load it together into a ring of stages.
  bool streamed = false;
  bool transposed = false;  // the weights lie as [K, N]
  // Takes fewer instructions, where K is a multiple of 16 and each 32 weights share their scales;
  // or for `nvfp4`, where one load gets two neighbouring scales.
  bool is_lean = false;
  bool groups_of_16 = false;  // a lane's 32 weights of 4 bits have two scales
  int tokens, weights;

  static constexpr int kSliceBytes = 64;     // of each weight's row, that a warp streams at a time
  static constexpr int kTableBytes = 32768;  // that `four_bit_levels` looks its codes up in

  constexpr bool is_packed() const { return operands >= PortableOperands::four_bit_levels; }
  constexpr bool is_four_bit() const {
    return (is_packed() && operands < PortableOperands::int8_weights) ||
           operands == PortableOperands::any_four_bit;
  }
  constexpr bool decodes() const { return is_packed() && !streamed; }
  // Of packed weights: how many a slice has of each row.
  constexpr int slice_depth() const { return is_four_bit() ? 2 * kSliceBytes : kSliceBytes; }
  // The decoder's weights are this much too small, which the epilogue makes good.
  constexpr float shortfall() const {
    if (operands == PortableOperands::four_bit_whole && token_type == DType::bf16) return 0x1p6f;
    if (operands != PortableOperands::nvfp4) return 1.0f;
    return token_type == DType::bf16 ? 0x1p8f : 0x1p7f;
  }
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
  constexpr int staged_row_bytes() const { return 4 * (weights + (streamed || decodes() ? 4 : 8)); }

  // A tiled kernel has a thread for each row of a stage, and a decoding one for each weight.
  constexpr int threads() const { return decodes() ? weights : tokens + weights; }
  constexpr int weight_row_bytes() const {
    return decodes() ? kStageBytesOfK / size_of(token_type) >> is_four_bit() : kStageBytesOfK;
  }
  constexpr int stage_bytes() const {
    return tokens * kStageBytesOfK + weights * weight_row_bytes();
  }
  constexpr int stages() const { return weight_row_bytes() < 64 ? 4 : 3; }
  constexpr int blocks_per_sm() const {
    return tokens > 64 ? 1 : scale_sets() > 0 || is_fp8(token_type) ? 2 : 3;
  }

  // For a streamed one. An SM has registers for this many warps.
  constexpr int most_warps() const { return weights <= 32 ? 16 : 12; }
  // Beside packed weights, two slices of tokens and one of weights come first, and the sums later.
  constexpr int warp_bytes() const {
    if (!is_packed()) return tokens * staged_row_bytes();
    return 2 * tokens * 2 * slice_depth() + weights * kSliceBytes;
  }

  constexpr int shared_bytes(int warps) const {
    if (!streamed) return stages() * (stage_bytes() + scale_sets() * 4 * threads());
    return warps * warp_bytes() + table_bytes();
  }
};

// clang-format off
inline constexpr PortableInstance kPortableCatalog[] = {
    {.operands = PortableOperands::e4m3, .token_type = DType::e4m3,
     .streamed = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::floats, .token_type = DType::bf16,
     .streamed = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::floats, .token_type = DType::f16,
     .streamed = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::integers, .token_type = DType::i8,
     .streamed = true, .tokens = 16, .weights = 32},

    {.operands = PortableOperands::four_bit_whole, .token_type = DType::bf16,
     .scale_type = DType::bf16, .streamed = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::four_bit_whole, .token_type = DType::f16,
     .scale_type = DType::f16, .streamed = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::mxfp4, .token_type = DType::bf16, .scale_type = DType::e8m0,
     .streamed = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::four_bit_in_f32, .token_type = DType::bf16,
     .scale_type = DType::f16, .streamed = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::four_bit_in_f32, .token_type = DType::bf16,
     .scale_type = DType::f32, .streamed = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::four_bit_levels, .token_type = DType::bf16,
     .scale_type = DType::f32, .streamed = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::four_bit_levels, .token_type = DType::f16,
     .scale_type = DType::f32, .streamed = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::four_bit_whole, .token_type = DType::bf16,
     .scale_type = DType::bf16, .streamed = true, .tokens = 16, .weights = 48},
    {.operands = PortableOperands::four_bit_whole, .token_type = DType::f16,
     .scale_type = DType::f16, .streamed = true, .tokens = 16, .weights = 48},
    {.operands = PortableOperands::mxfp4, .token_type = DType::bf16, .scale_type = DType::e8m0,
     .streamed = true, .tokens = 16, .weights = 48},
    {.operands = PortableOperands::four_bit_in_f32, .token_type = DType::bf16,
     .scale_type = DType::f16, .streamed = true, .tokens = 16, .weights = 48},
    {.operands = PortableOperands::four_bit_in_f32, .token_type = DType::bf16,
     .scale_type = DType::f32, .streamed = true, .tokens = 16, .weights = 48},
    {.operands = PortableOperands::four_bit_levels, .token_type = DType::bf16,
     .scale_type = DType::f32, .streamed = true, .tokens = 16, .weights = 48},
    {.operands = PortableOperands::four_bit_levels, .token_type = DType::f16,
     .scale_type = DType::f32, .streamed = true, .tokens = 16, .weights = 48},

    // 4-bit weights with scales of any other type.
    {.operands = PortableOperands::four_bit_in_f32, .token_type = DType::bf16,
     .streamed = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::four_bit_in_f32, .token_type = DType::f16,
     .streamed = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::four_bit_levels, .token_type = DType::bf16,
     .streamed = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::four_bit_levels, .token_type = DType::f16,
     .streamed = true, .tokens = 16, .weights = 32},

    // 4-bit weights in groups of 16.
    {.operands = PortableOperands::nvfp4, .token_type = DType::bf16, .scale_type = DType::e4m3,
     .streamed = true, .is_lean = true, .groups_of_16 = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::nvfp4, .token_type = DType::f16, .scale_type = DType::e4m3,
     .streamed = true, .is_lean = true, .groups_of_16 = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::nvfp4, .token_type = DType::bf16, .scale_type = DType::e4m3,
     .streamed = true, .is_lean = true, .groups_of_16 = true, .tokens = 16, .weights = 48},
    {.operands = PortableOperands::nvfp4, .token_type = DType::f16, .scale_type = DType::e4m3,
     .streamed = true, .is_lean = true, .groups_of_16 = true, .tokens = 16, .weights = 48},
    {.operands = PortableOperands::nvfp4, .token_type = DType::bf16, .scale_type = DType::e4m3,
     .streamed = true, .groups_of_16 = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::nvfp4, .token_type = DType::f16, .scale_type = DType::e4m3,
     .streamed = true, .groups_of_16 = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::four_bit_in_f32, .token_type = DType::bf16,
     .streamed = true, .groups_of_16 = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::four_bit_in_f32, .token_type = DType::f16,
     .streamed = true, .groups_of_16 = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::four_bit_levels, .token_type = DType::bf16,
     .streamed = true, .groups_of_16 = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::four_bit_levels, .token_type = DType::f16,
     .streamed = true, .groups_of_16 = true, .tokens = 16, .weights = 32},

    // 8-bit weights.
    {.operands = PortableOperands::int8_weights, .token_type = DType::bf16,
     .streamed = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::int8_weights, .token_type = DType::f16,
     .streamed = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::e4m3_weights, .token_type = DType::bf16,
     .streamed = true, .tokens = 16, .weights = 32},
    {.operands = PortableOperands::e4m3_weights, .token_type = DType::f16,
     .streamed = true, .tokens = 16, .weights = 32},

    // These fit into 99 KB of shared memory, the least that any of these GPUs has.
    {.operands = PortableOperands::e4m3, .tokens = 64, .weights = 64},
    {.operands = PortableOperands::e4m3, .tokens = 128, .weights = 128},
    {.operands = PortableOperands::e4m3, .is_lean = true, .tokens = 128, .weights = 128},
    {.operands = PortableOperands::fine_fp8, .tokens = 64, .weights = 64},
    {.operands = PortableOperands::floats, .tokens = 64, .weights = 64},
    {.operands = PortableOperands::floats, .tokens = 128, .weights = 128},
    {.operands = PortableOperands::floats, .transposed = true, .tokens = 64, .weights = 64},
    {.operands = PortableOperands::floats, .transposed = true, .tokens = 128, .weights = 128},
    {.operands = PortableOperands::integers, .tokens = 64, .weights = 64},
    {.operands = PortableOperands::integers, .tokens = 128, .weights = 128},
    {.operands = PortableOperands::fine_integers, .tokens = 64, .weights = 64},
    {.operands = PortableOperands::e4m3, .transposed = true, .tokens = 64, .weights = 64},
    {.operands = PortableOperands::e4m3, .transposed = true, .tokens = 128, .weights = 128},
    {.operands = PortableOperands::fine_fp8, .transposed = true, .tokens = 64, .weights = 64},
    {.operands = PortableOperands::integers, .transposed = true, .tokens = 64, .weights = 64},
    {.operands = PortableOperands::fine_integers, .transposed = true, .tokens = 64, .weights = 64},

    // Packed weights with many rows.
    {.operands = PortableOperands::any_four_bit, .token_type = DType::bf16,
     .tokens = 64, .weights = 128},
    {.operands = PortableOperands::any_four_bit, .token_type = DType::bf16,
     .tokens = 128, .weights = 256},
    {.operands = PortableOperands::any_four_bit, .token_type = DType::bf16,
     .transposed = true, .tokens = 128, .weights = 256},
    {.operands = PortableOperands::any_eight_bit, .token_type = DType::bf16,
     .tokens = 64, .weights = 128},
    {.operands = PortableOperands::any_eight_bit, .token_type = DType::bf16,
     .tokens = 128, .weights = 256},
    {.operands = PortableOperands::any_eight_bit, .token_type = DType::bf16,
     .transposed = true, .tokens = 128, .weights = 256},
    {.operands = PortableOperands::any_four_bit, .token_type = DType::f16,
     .tokens = 64, .weights = 128},
    {.operands = PortableOperands::any_four_bit, .token_type = DType::f16,
     .tokens = 128, .weights = 256},
    {.operands = PortableOperands::any_four_bit, .token_type = DType::f16,
     .transposed = true, .tokens = 128, .weights = 256},
    {.operands = PortableOperands::any_eight_bit, .token_type = DType::f16,
     .tokens = 64, .weights = 128},
    {.operands = PortableOperands::any_eight_bit, .token_type = DType::f16,
     .tokens = 128, .weights = 256},
    {.operands = PortableOperands::any_eight_bit, .token_type = DType::f16,
     .transposed = true, .tokens = 128, .weights = 256},
    {.operands = PortableOperands::any_four_bit, .token_type = DType::e4m3,
     .tokens = 64, .weights = 128},
};
// clang-format on

inline constexpr int kPortableCount = std::size(kPortableCatalog);

}  // namespace gk::plan
