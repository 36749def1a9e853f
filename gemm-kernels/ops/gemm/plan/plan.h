// Chooses a Hopper kernel and its launch. Pure host code: it needs neither CUDA nor a GPU.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/call.h"
#include "device/facts.h"
#include "ops/gemm/plan/instance.h"
#include "ops/gemm/plan/request.h"

namespace gk::plan {

// Before the barriers of the stages come those that count the shares of a split K.
inline constexpr int kSplitBarriers = 4;
// Each warp keeps a queue of its next tiles. With wide tiles all share one, and the barriers of the
// parcels follow it.
inline constexpr int kQueueBytes = 128, kSharedQueueEntries = 4;

inline constexpr int kResidentScaleBytes = 32;  // for each 128 of K
inline constexpr int kPiecesInFlight = 2;       // of 16 elements, for each thread that quantises

// Where tokens that a product quantises itself stay in shared memory.
struct TokenLayout {
  int32_t codes = 0, scales = 0, factors = 0;
  int32_t row_shift = 0;  // of their number, rounded up to a power of two
};

// Byte offsets in a block's shared memory, which begins with the stages' operands.
struct SharedLayout {
  int32_t stages = 0;
  int32_t slots = 0, staging_per_warp = 0;
  int32_t staging = 0, scales = 0, barriers = 0, queues = 0, total = 0;
  TokenLayout tokens = {};
  bool has_parcels = false;  // in place of the warps' slots: see hopper/wide/parcels.cuh

  // A block with a single tile is done with its stages before it stages any result.
  GK_HOST_DEVICE bool staging_overlays_stages() const { return staging == 0; }
};

// What the planner decides. The rest of a plan follows from it.
struct Choice {
  int instance = 0;
  int splits = 1;
  Pairing pairing = Pairing::none;
  int share = 1;     // a block takes at most this fraction (1 / share) of an SM's shared memory
  int resident = 1;  // blocks of this launch per SM
  // The planner derives these unless they are given.
  int slots = -1, band_tiles = -1, prefetch_blocks = -1, max_stages = -1;
};

struct Plan {
  Choice choice;
  Schedule schedule = {};
  SharedLayout shared = {};
  bool weights_read_once = false;
  bool claims_tiles = false;

  int cluster() const { return choice.pairing == Pairing::none ? choice.splits : 2; }
  int blocks() const { return schedule.clusters * cluster(); }
};

// Nothing if the choice cannot serve the request or does not fit the device.
std::optional<Plan> complete(const Choice& choice, const Request& request,
                             const DeviceFacts& device);

// The same plan with room to quantise this many rows inside the product, if that pays.
std::optional<Plan> with_resident_tokens(Plan plan, int64_t rows, const DeviceFacts& device);

// Every plan that the planner weighs.
std::vector<Plan> candidates(const Request& request, const DeviceFacts& device);

// The candidate with the least estimated time. Throws if there is none.
Plan best_plan(const Request& request, const DeviceFacts& device);

// A line of text, and back. `text` may hold alternatives, parted by ';': the first that can serve
// the request counts, and "auto" stands for the best plan.
std::string describe(const Plan& plan);
Plan parse_plan(const std::string& text, const Request& request, const DeviceFacts& device);

}  // namespace gk::plan
