#include "ops/gemm/plan/plan.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "ops/gemm/integers.h"
#include "ops/gemm/plan/catalog.h"
#include "ops/gemm/plan/cost.h"

namespace gk::plan {
namespace {

constexpr int kMaxStages = 24;
constexpr int kPrefetchBlocks = 4;

bool serves(const Instance& instance, const Request& request) {
  if (instance.token_type != request.token_type ||
      instance.weight_type != family_of(request.weight_type) || instance.gated != request.gated ||
      instance.transposed != request.transposed || (request.needs_swapped && !instance.swapped)) {
    return false;
  }
  if (is_integer(instance.token_type)) return instance.sums_in_integers() != request.fine_scales;
  if (instance.scaling == Scaling::none) return true;
  // A scale for each weight slows large tiles, which have other instances for runs of them.
  if (instance.takes_group_maps() && request.weights_per_scale >= 32 && !request.k_groups)
    return false;
  // Finer steps round differently, so they serve coarse scales only where nothing else exists.
  const bool only_fine = request.token_type != DType::e4m3 || request.weight_type != DType::e4m3;
  return (instance.scaling == Scaling::fine) == (request.fine_scales || only_fine) &&
         instance.weights_per_scale() <= request.weights_per_scale;
}

int staging_per_warp(const Instance& instance, const Choice& choice) {
  if (instance.relays) return instance.slot_bytes();
  const int shares = (choice.splits - 1) * 16 * instance.parts * instance.width * 4;
  return std::max(instance.slot_bytes(), shares);
}

int staging_bytes(const Instance& instance, const Request& request, const Choice& choice) {
  if (instance.gated && instance.swapped) {
    return round_up(std::min(instance.tokens(), request.m), choice.splits) *
           instance.gated_row_bytes();
  }
  return ceil_div(4 * instance.warpgroups, instance.relays ? 1 : choice.splits) * choice.slots *
         staging_per_warp(instance, choice);
}

// Fits as many stages as are useful beside the staging memory, or beneath it if `overlay`.
SharedLayout lay_out(const Instance& instance, int budget, int staging, int useful_stages,
                     bool overlay) {
  const int scale_bytes = instance.scale_sets() * instance.scale_set_bytes();
  const int apart = overlay ? 0 : round_up(staging, 128);
  const int queue_bytes = (instance.is_wide() ? 2 : instance.threads() / 32) * kQueueBytes;
  SharedLayout layout;
  layout.stages = std::min((budget - apart - queue_bytes - 8 * kSplitBarriers) /
                               (instance.stage_bytes() + scale_bytes + 16),
                           useful_stages);
  const int operands = layout.stages * instance.stage_bytes();
  if (overlay && operands < staging) return {};
  layout.staging = overlay ? 0 : operands;
  layout.scales = operands + apart;
  layout.barriers = layout.scales + layout.stages * scale_bytes + 8 * kSplitBarriers;
  layout.queues = layout.barriers + 16 * layout.stages;
  layout.total = layout.queues + queue_bytes;
  return layout;
}

// Blocks that load the same tiles drift apart if they run far ahead, and then their requests no
// longer merge on the way to L2.
int most_stages(const Plan& plan) {
  const bool shares_tiles = !plan.weights_read_once && plan.choice.pairing == Pairing::none &&
                            kCatalog[plan.choice.instance].tokens() >= 128;
  return shares_tiles ? 6 : kMaxStages;
}

bool is_allowed(const Choice& choice, const Request& request) {
  const Instance& instance = kCatalog[choice.instance];
  const bool paired = choice.pairing != Pairing::none;
  if (choice.splits < 1 ||
      choice.splits > std::min(kMaxCluster, k_blocks_of(request, instance.depth())))
    return false;
  if (choice.splits > 1 && (paired || request.k_groups || !instance.can_split())) return false;
  if (instance.relays != (choice.splits > 1 && request.batch_invariant)) return false;
  if (choice.splits > 1 && ceil_div(4 * instance.warpgroups, choice.splits) > kSplitBarriers)
    return false;
  if (choice.pairing == Pairing::weights && (instance.transposed || instance.decodes()))
    return false;
  // Blocks that claim their tiles gain more by that than pairs would.
  if (paired && instance.is_wide() && request.groups && !request.batched) return false;
  // Half a tile must be whole swizzle atoms of 8 rows.
  if (choice.pairing == Pairing::tokens && instance.tokens() % 16 != 0) return false;
  return serves(instance, request) && choice.share >= 1 && choice.resident >= 1 &&
         choice.resident <= std::min(choice.share, instance.blocks_per_sm);
}

}  // namespace

std::optional<Plan> complete(const Choice& choice, const Request& request,
                             const DeviceFacts& device) {
  if (!is_allowed(choice, request)) return std::nullopt;
  const Instance& instance = kCatalog[choice.instance];
  const std::optional<Schedule> tiles =
      schedule_for(request, {instance.tokens(), instance.columns(), choice.band_tiles,
                             choice.splits, choice.pairing, instance.depth()});
  if (!tiles) return std::nullopt;
  Plan plan{choice, *tiles};
  Schedule& schedule = plan.schedule;
  const int64_t items = schedule.items;
  plan.choice.band_tiles = schedule.table.band_tiles;

  const bool capped = request.max_sms > 0 && request.max_sms < device.sms;
  int64_t room = device.cluster_sms[plan.cluster()] * choice.resident / plan.cluster();
  if (capped) room = std::min<int64_t>(room, request.max_sms / plan.cluster());
  if (room == 0 || (choice.splits > 1 && (capped || instance.is_wide()) && items > room))
    return std::nullopt;
  // A cluster that splits K takes one tile. Others share the items evenly, if their number is
  // known.
  const int64_t turns = choice.splits > 1 ? 1 : ceil_div(items, room);
  schedule.clusters = int32_t(request.groups && turns > 1 ? room : ceil_div(items, turns));

  if (choice.slots <= 0) plan.choice.slots = instance.columns() / instance.width;
  if (instance.swapped || choice.splits > 1) plan.choice.slots = 1;
  const int budget = device.shared_bytes_per_sm / choice.share - kReservedSharedBytes;
  const bool has_parcels = instance.is_wide() && request.has_plain_result && !request.gated &&
                           !request.k_groups && choice.splits == 1;
  const int staging = has_parcels ? instance.warpgroups * instance.parcel_bytes()
                                  : staging_bytes(instance, request, plan.choice);
  const int64_t loads = turns * ceil_div(schedule.k_blocks, choice.splits);
  const int least = std::max(2, instance.in_flight);
  plan.weights_read_once = request.rows_per_group() <= schedule.table.tile_rows;
  const int most =
      choice.max_stages > least ? std::min(choice.max_stages, kMaxStages) : most_stages(plan);
  const int useful = int(std::clamp<int64_t>(loads, least, most));
  plan.shared = lay_out(instance, budget, staging, useful, false);
  plan.shared.has_parcels = has_parcels;
  if (instance.relays && plan.shared.stages < loads) return std::nullopt;
  if (turns == 1 && !has_parcels && !instance.can_gather() &&
      plan.shared.stages < std::min(useful, 6)) {
    const SharedLayout overlaid = lay_out(instance, budget, staging, useful, true);
    if (overlaid.stages > plan.shared.stages) plan.shared = overlaid;
  }
  if (plan.shared.stages < std::min(useful, std::max(least, 3))) return std::nullopt;
  plan.shared.slots = plan.choice.slots;
  plan.shared.staging_per_warp = staging_per_warp(instance, plan.choice);

  plan.claims_tiles = instance.is_wide() && request.groups && !request.batched && turns > 1;

  // A large tile that cannot start beside its predecessor would only hold up its own first loads.
  const bool prefetches = plan.weights_read_once || choice.share > 1;
  if (choice.prefetch_blocks < 0) plan.choice.prefetch_blocks = prefetches ? kPrefetchBlocks : 0;
  return plan;
}

std::optional<Plan> with_resident_tokens(Plan plan, int64_t rows, const DeviceFacts& device) {
  constexpr int kMostRows = 4, kMostRounds = 2, kFewestStages = 4;
  const Instance& instance = kCatalog[plan.choice.instance];
  if (!instance.can_quantize() || plan.choice.pairing != Pairing::none || rows > kMostRows)
    return std::nullopt;
  const int shift = std::bit_width(uint32_t(rows - 1));
  const int k_blocks = ceil_div(plan.schedule.k_blocks, plan.choice.splits);
  const int rounds = ceil_div(k_blocks << shift, kPiecesInFlight * 16 * instance.warpgroups);
  if (rounds > kMostRounds + (rows == 1)) return std::nullopt;

  // A tile's unused rows are whatever follows. memcheck wants room for all of them.
  const int codes = k_blocks * kStageBytesOfK << shift, scales = k_blocks * kResidentScaleBytes;
  const int bytes = codes + scales + 32 * instance.width;
  SharedLayout& shared = plan.shared;
  int start = round_up(shared.total, 128);
  if (start + bytes <= device.shared_bytes_per_sm / plan.choice.share - kReservedSharedBytes) {
    shared.total = start + bytes;
  } else {
    shared.stages -= ceil_div(bytes, instance.stage_bytes());
    if (shared.stages < kFewestStages) return std::nullopt;
    start = shared.stages * instance.stage_bytes();
  }
  shared.tokens = {start, start + codes, start + codes + scales, shift};
  return plan;
}

std::vector<Plan> candidates(const Request& request, const DeviceFacts& device) {
  std::vector<Plan> plans;
  const auto offer = [&](const Choice& choice) {
    if (const auto plan = complete(choice, request, device)) plans.push_back(*plan);
  };
  for (int index = 0; index < kInstanceCount; ++index) {
    const Instance& instance = kCatalog[index];
    if (!serves(instance, request)) continue;
    for (int share = 1; share <= instance.blocks_per_sm; ++share) {
      for (int resident = 1; resident <= share; ++resident) {
        for (const Pairing pairing : {Pairing::none, Pairing::weights, Pairing::tokens}) {
          offer({index, 1, pairing, share, resident});
        }
      }
      for (int splits = 2; splits <= kMaxCluster; ++splits)
        offer({index, splits, Pairing::none, share, share});
    }
  }
  return plans;
}

Plan best_plan(const Request& request, const DeviceFacts& device) {
  const std::vector<Plan> plans = candidates(request, device);
  if (plans.empty())
    throw Error(Fault::unsupported, "no kernel can multiply operands of these types and sizes");
  const std::vector<double> times = estimate_microseconds(plans, request, device);
  return plans[std::ranges::min_element(times) - times.begin()];
}

}  // namespace gk::plan
