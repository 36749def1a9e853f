// Every Hopper kernel that is compiled. The planner chooses among these and no others.
// Device code includes one shard and never this file, so a changed instance recompiles one shard.
#pragma once

#include <array>
#include <iterator>

#include "ops/gemm/plan/shards/eight_bit.h"
#include "ops/gemm/plan/shards/four_bit_bf16.h"
#include "ops/gemm/plan/shards/four_bit_f16.h"
#include "ops/gemm/plan/shards/four_bit_in_fp8.h"
#include "ops/gemm/plan/shards/fp8_variants.h"
#include "ops/gemm/plan/shards/large_tiles.h"
#include "ops/gemm/plan/shards/other_types.h"
#include "ops/gemm/plan/shards/packed_transposed.h"
#include "ops/gemm/plan/shards/small_tiles.h"

namespace gk::plan {

template <class... Shard>
struct ShardList {};

// Of two plans with equal estimates, the planner takes the one whose instance comes first.
using Shards = ShardList<SmallTiles, LargeTiles, Fp8Variants, OtherTypes, FourBitBf16, FourBitF16,
                         EightBit, PackedTransposed, FourBitInFp8>;

template <class... Shard>
constexpr auto instances_of(ShardList<Shard...>) {
  std::array<Instance, (std::size(Shard::kInstances) + ...)> all;
  auto next = all.begin();
  const auto append = [&](const auto& instances) {
    for (const Instance& instance : instances) *next++ = instance;
  };
  (append(Shard::kInstances), ...);
  return all;
}

inline constexpr auto kCatalog = instances_of(Shards{});
inline constexpr int kInstanceCount = kCatalog.size();

}  // namespace gk::plan
