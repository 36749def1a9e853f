// Every Hopper kernel that is compiled. The planner chooses among these and no others.
#pragma once

#include <iterator>

#include "ops/gemm/plan/instance.h"

namespace gk::plan {

constexpr Instance usual(int warpgroups, int parts, int width, int in_flight = 1, int unroll = 1,
                         int blocks_per_sm = 1) {
  return {false, warpgroups, parts, width, blocks_per_sm, in_flight, unroll};
}

constexpr Instance swapped(int warpgroups, int parts, int width, int in_flight, int unroll,
                           int blocks_per_sm) {
  return {true, warpgroups, parts, width, blocks_per_sm, in_flight, unroll, Scaling::rows};
}

constexpr Instance with(Instance instance, Scaling scaling, DType token_type = DType::e4m3,
                        DType weight_type = DType::e4m3) {
  instance.scaling = scaling;
  instance.token_type = token_type;
  instance.weight_type = weight_type;
  return instance;
}

constexpr Instance plain(Instance instance, DType type) {
  return with(instance, Scaling::none, type, type);
}

constexpr Instance gated(Instance instance) {
  instance.gated = true;
  return instance;
}

constexpr Instance transposed(Instance instance) {
  instance.transposed = true;
  return instance;
}

inline constexpr Instance kCatalog[] = {
    // Few tokens.
    swapped(1, 1, 8, 4, 4, 3),
    swapped(1, 1, 16, 2, 2, 3),
    swapped(1, 1, 32, 2, 2, 2),
    swapped(1, 1, 64, 2, 4, 2),
    // Some.
    usual(1, 1, 32, 2, 4, 2),
    usual(1, 1, 64, 2, 4, 2),
    usual(2, 1, 64, 1, 1, 2),
    usual(2, 1, 64, 2, 4),
    usual(2, 1, 80, 2, 4),
    usual(2, 1, 96, 2, 4),
    usual(2, 1, 112, 2, 2),
    // Many.
    usual(2, 1, 128),
    usual(2, 1, 144),
    usual(2, 1, 160),
    usual(2, 1, 176),
    usual(2, 1, 192),
    usual(2, 2, 112),
    usual(2, 2, 128),
    usual(3, 1, 64, 2, 4),
    usual(3, 1, 96),
    usual(3, 1, 128),
    // A scale for each weight, or for each 32 of K, and the other FP8 types.
    with(usual(2, 1, 128), Scaling::rows),
    with(usual(2, 1, 160), Scaling::rows),
    with(usual(2, 1, 128), Scaling::fine),
    with(usual(2, 1, 128), Scaling::fine, DType::e4m3, DType::e5m2),
    with(usual(2, 1, 128), Scaling::fine, DType::e5m2, DType::e4m3),
    with(usual(2, 1, 128), Scaling::fine, DType::e5m2, DType::e5m2),
    // The first product of an MoE layer.
    gated(swapped(2, 2, 16, 2, 1, 2)),
    gated(swapped(2, 2, 32, 2, 1, 1)),
    gated(swapped(2, 2, 64, 2, 2, 1)),
    gated(usual(2, 2, 128)),
    // 16-bit operands.
    plain(swapped(2, 1, 32, 1, 1, 2), DType::bf16),
    plain(usual(2, 2, 128), DType::bf16),
    plain(gated(swapped(2, 2, 32, 1, 1, 1)), DType::bf16),
    plain(gated(usual(2, 2, 128)), DType::bf16),
    plain(swapped(2, 1, 32, 1, 1, 2), DType::f16),
    plain(usual(2, 2, 128), DType::f16),
    plain(transposed(swapped(2, 1, 32, 1, 1, 2)), DType::bf16),
    plain(transposed(usual(2, 2, 128)), DType::bf16),
    plain(transposed(swapped(2, 1, 32, 1, 1, 2)), DType::f16),
    plain(transposed(usual(2, 2, 128)), DType::f16),
    // Integers.
    plain(usual(1, 1, 32, 1, 1, 2), DType::i8),
    plain(usual(2, 2, 128), DType::i8),
    plain(usual(2, 2, 128), DType::u8),
    with(usual(2, 2, 128), Scaling::none, DType::u8, DType::i8),
    with(usual(2, 2, 128), Scaling::none, DType::i8, DType::u8),
    with(usual(2, 1, 128), Scaling::fine, DType::i8, DType::i8),
};

inline constexpr int kInstanceCount = std::size(kCatalog);

}  // namespace gk::plan
