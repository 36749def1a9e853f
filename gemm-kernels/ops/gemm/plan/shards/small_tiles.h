#pragma once

#include "ops/gemm/plan/instance.h"

namespace gk::plan {

// e4m3, for products with few tokens or few tiles.
struct SmallTiles {
  // clang-format off
  static constexpr Instance kInstances[] = {
    {.scaling = Scaling::rows, .swapped = true,
     .warpgroups = 1, .width = 8, .in_flight = 4, .unroll = 4, .blocks_per_sm = 3},
    {.scaling = Scaling::rows, .swapped = true,
     .warpgroups = 1, .width = 16, .in_flight = 2, .unroll = 2, .blocks_per_sm = 3},
    {.scaling = Scaling::rows, .swapped = true,
     .warpgroups = 1, .width = 32, .in_flight = 2, .unroll = 2, .blocks_per_sm = 2},
    {.scaling = Scaling::rows, .swapped = true,
     .warpgroups = 1, .width = 64, .in_flight = 2, .unroll = 4, .blocks_per_sm = 2},
    {.scaling = Scaling::rows, .swapped = true, .relays = true,
     .warpgroups = 1, .width = 8, .in_flight = 4, .unroll = 4, .blocks_per_sm = 2},
    {.scaling = Scaling::rows, .swapped = true, .relays = true,
     .warpgroups = 1, .width = 16, .in_flight = 2, .unroll = 2, .blocks_per_sm = 2},

    {.warpgroups = 1, .width = 32, .in_flight = 2, .unroll = 4, .blocks_per_sm = 2},
    {.warpgroups = 1, .width = 64, .in_flight = 2, .unroll = 4, .blocks_per_sm = 2},
    {.warpgroups = 2, .width = 64, .blocks_per_sm = 2},
    {.warpgroups = 2, .width = 64, .in_flight = 2, .unroll = 4},
    {.warpgroups = 2, .width = 80, .in_flight = 2, .unroll = 4},
    {.warpgroups = 2, .width = 96, .in_flight = 2, .unroll = 4},
    {.warpgroups = 2, .width = 112, .in_flight = 2, .unroll = 4},
  };
  // clang-format on
};

}  // namespace gk::plan
