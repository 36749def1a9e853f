// Chooses a portable kernel and its launch, by rules that need no measurement of the GPU.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "device/facts.h"
#include "ops/gemm/plan/portable_catalog.h"

namespace gk::plan {

// Begins the name of each instance. As a forced plan by itself, it leaves the choice to the rules.
inline constexpr std::string_view kPortablePrefix = "portable";

struct PortableChoice {
  int instance = 0;
  int warps = 0;      // fixed in a tiled kernel
  int prefetch = -1;  // slices that each warp asks L2 for early; derived unless given
  int stagger = -1;   // cycles by which 4-bit warps follow each scheduler's first; likewise
  int splits = 1;     // of K, between blocks
};

struct PortablePlan {
  PortableChoice choice;
  Schedule schedule;  // whose clusters are single blocks
  int shared_bytes;
  bool weights_read_once;
};

// Whether the streamed kernel can take these packed weights.
bool streams_packed(const Request& request);

// These do what their likes in plan.h do.
std::optional<PortablePlan> complete(const PortableChoice& choice, const Request& request,
                                     const DeviceFacts& device);
std::vector<PortablePlan> portable_candidates(const Request& request, const DeviceFacts& device);
PortablePlan best_portable_plan(const Request& request, const DeviceFacts& device);
std::string describe(const PortablePlan& plan);
PortablePlan parse_portable_plan(const std::string& text, const Request& request,
                                 const DeviceFacts& device);

}  // namespace gk::plan
