#pragma once

#include "ops/gemm/plan/instance.h"

namespace gk::plan {

// e4m3, in enough sizes that one usually fills the last wave.
struct LargeTiles {
  // clang-format off
  static constexpr Instance kInstances[] = {
    {.warpgroups = 2, .width = 128, .in_flight = 2, .unroll = 8},
    {.warpgroups = 2, .width = 144, .unroll = 4},
    {.warpgroups = 2, .width = 160, .unroll = 4},
    {.warpgroups = 2, .width = 176, .unroll = 4},
    {.warpgroups = 2, .width = 192, .unroll = 4},
    {.warpgroups = 2, .parts = 2, .width = 112, .unroll = 4},
    {.warpgroups = 2, .parts = 2, .width = 128, .unroll = 4},
    {.warpgroups = 3, .width = 64, .in_flight = 2, .unroll = 4},
    {.warpgroups = 3, .width = 96, .unroll = 4},
    {.warpgroups = 3, .width = 128, .unroll = 4},
  };
  // clang-format on
};

}  // namespace gk::plan
