#include "ops/gemm/plan/portable.h"

#include <algorithm>
#include <cmath>
#include <compare>

#include "core/formats.h"

namespace gk::plan {
namespace {

// Streaming reads the weights again for each 16 rows. Beyond these rows, a tile costs less.
constexpr int kMostStreamedRows = 32;
constexpr int kPrefetchSlices = 1, kFewestWarps = 4;
constexpr int kStaggerCycles = 500, kSlicesThatRepayStagger = 4;
constexpr int kBlocksPerSmForGroups = 32;

PortableOperands packed_operands_of(const Request& request) {
  using enum PortableOperands;
  const DType type = request.weight_type, scale_type = request.weight_scale_type;
  if (!is_four_bit(type)) return type == DType::packed_e4m3 ? e4m3_weights : int8_weights;
  if (is_e2m1(type) && scale_type == DType::e4m3) return nvfp4;
  if (request.groups_of_16) return is_integer(type) ? four_bit_in_f32 : four_bit_levels;
  if (is_e2m1(type) && scale_type == DType::e8m0 && request.token_type == DType::bf16) return mxfp4;
  if (!is_integer(type)) return four_bit_levels;
  if (scale_type == request.token_type) return four_bit_whole;
  return type == DType::u4 || scale_type == DType::f16 ? four_bit_in_f32 : four_bit_levels;
}

PortableOperands operands_of(const Request& request) {
  using enum PortableOperands;
  if (is_packed(request.weight_type)) return packed_operands_of(request);
  if (is_integer(request.token_type)) return request.fine_scales ? fine_integers : integers;
  if (!is_fp8(request.token_type)) return floats;
  const bool both_e4m3 = request.token_type == DType::e4m3 && request.weight_type == DType::e4m3;
  return both_e4m3 && !request.fine_scales ? e4m3 : fine_fp8;
}

int64_t slices_of(const Request& request) {
  const DType type = request.weight_type;
  const int64_t row_bytes = int64_t{request.k} * size_of(type) >> packing_shift(type);
  return ceil_div<int64_t>(row_bytes, PortableInstance::kSliceBytes);
}

bool has_whole_loads(const Request& request) {
  const int per_load = (16 << packing_shift(request.weight_type)) / size_of(request.weight_type);
  return request.k % per_load == 0;
}

// The order of the sums depends on the number of warps.
bool can_stream(const Request& request) {
  return has_whole_loads(request) && !request.k_groups && !request.long_strides &&
         !request.batch_invariant;
}

bool serves(const PortableInstance& instance, const Request& request) {
  if (request.gated || instance.transposed != request.transposed) return false;
  if (instance.decodes()) {
    return instance.token_type == request.token_type && is_packed(request.weight_type) &&
           instance.is_four_bit() == is_four_bit(request.weight_type);
  }
  if (instance.operands != operands_of(request) ||
      (instance.is_packed() && !streams_packed(request)))
    return false;
  if (instance.scale_type != DType::none && instance.scale_type != request.weight_scale_type)
    return false;
  if (instance.operands == PortableOperands::nvfp4) {
    if (instance.is_lean && !request.scales_in_pairs) return false;
  } else if (instance.groups_of_16 != request.groups_of_16) {
    return false;
  }
  if (instance.is_lean && !instance.streamed)
    return has_whole_loads(request) && request.weights_per_scale >= 32;
  return !instance.streamed ||
         (can_stream(request) && request.token_type == instance.token_type &&
          (instance.is_packed() || request.weight_type == instance.token_type));
}

double expected_tiles(const PortablePlan& plan, const Request& request) {
  if (!request.groups || request.batched) return plan.schedule.items;
  const int row_tiles = ceil_div(std::max(request.expected_rows, 1), plan.schedule.block_rows);
  return std::min<double>(plan.schedule.items,
                          1.0 * request.groups * row_tiles * plan.schedule.col_items);
}

// Each warp has a fixed cost for each tile. So where other tiles can fill the SM, a block gets a
// pair of warps only for each ten slices.
int most_useful_warps(const PortableInstance& instance, const Request& request,
                      double tiles_per_sm) {
  const bool is_deep = !request.groups && slices_of(request) >= 64;
  const int most = !instance.is_four_bit() ? 16 : instance.weights > 32 ? 8 : is_deep ? 16 : 12;
  if (2 * tiles_per_sm < instance.most_warps()) return most;
  return std::clamp<int64_t>(slices_of(request) / 10 * 2, 2, most);
}

// Only dense products have been timed with it.
bool gains_by_stagger(const PortableInstance& instance, const Request& request, int warps) {
  return instance.streamed && instance.is_four_bit() && !request.groups &&
         warps > kSchedulersPerSm && slices_of(request) >= kSlicesThatRepayStagger * warps;
}

bool can_split(const PortableInstance& instance, const Request& request, int splits) {
  constexpr int kFewestStages = 2, kMostResults = 1 << 22, kMostRows = 1 << 15;
  return !instance.streamed && !is_integer(request.token_type) && !request.groups &&
         !request.k_groups && !request.batch_invariant && request.max_sms == 0 &&
         splits <= std::min(kMostPortableSplits, k_blocks_of(request) / kFewestStages) &&
         request.m <= kMostRows && int64_t{request.m} * request.n <= kMostResults;
}

// Roughly, in an SM's cycles, for a kernel whose warps share out the tile.
double tiled_cycles(const PortablePlan& plan, const Request& request, int sms) {
  constexpr double kProductsPerCycle = 900, kSmallTileFactor = 1.2;
  constexpr double kCostOfEmptyPlace = 0.4;  // fewer blocks on an SM hide less latency
  constexpr double kTileCycles = 2500, kSecondKernelCycles = 4000, kPartsPerCycle = 3;
  const PortableInstance& instance = kPortableCatalog[plan.choice.instance];
  const int splits = plan.choice.splits;
  const double blocks = std::ceil(expected_tiles(plan, request) * splits / sms);
  const double depth = ceil_div(plan.schedule.k_blocks, splits) * double(kStageBytesOfK) /
                       size_of(request.token_type) / std::max(request.k_groups, 1);
  const double waves = std::ceil(blocks / instance.blocks_per_sm());
  const double load = blocks + kCostOfEmptyPlace * (waves * instance.blocks_per_sm() - blocks);
  double cycles = load * depth * instance.tokens * instance.weights / kProductsPerCycle;
  if (instance.tokens <= 64) cycles *= kSmallTileFactor;
  cycles += kTileCycles * waves;
  if (splits == 1) return cycles;
  return cycles + kSecondKernelCycles +
         splits * double(request.m) * request.n / sms / kPartsPerCycle;
}

// The least wins, by the first field that differs.
struct Rank {
  int kind;
  double busiest_sms_work = 0;
  bool is_general = false;  // another instance may take fewer instructions
  int narrowness = 0;
  int warps_out_of_range = 0;
  bool leaves_tiles_waiting = false;
  double idle_warps = 0;
  bool ends_with_short_wave = false;
  int warps = 0;

  auto operator<=>(const Rank&) const = default;
};

Rank rank_of(const PortablePlan& plan, const Request& request, const DeviceFacts& device) {
  const PortableInstance& instance = kPortableCatalog[plan.choice.instance];
  const int sms = request.max_sms > 0 ? std::min(request.max_sms, device.sms) : device.sms;
  const double tiles_per_sm = expected_tiles(plan, request) / sms;
  if (!instance.streamed) {
    return {.kind = 1,
            .busiest_sms_work = tiled_cycles(plan, request, sms),
            .is_general = !instance.is_lean};
  }
  const int warps = plan.choice.warps;
  const int room_for_blocks =
      std::min(instance.most_warps() / warps,
               device.shared_bytes_per_sm / (plan.shared_bytes + kReservedSharedBytes));
  const double tiles = std::ceil(tiles_per_sm), at_once = std::min<double>(room_for_blocks, tiles);
  const int most = most_useful_warps(instance, request, tiles);
  // MXFP4 takes so few registers that more blocks fit than an instance promises.
  const bool knows_waves = !request.groups && instance.operands != PortableOperands::mxfp4;
  return {
      .kind = request.rows_per_group() <= kMostStreamedRows ? 0 : 2,
      .busiest_sms_work = tiles * instance.weights,
      .is_general = instance.groups_of_16 ? !instance.is_lean : instance.scale_type == DType::none,
      .narrowness = -instance.weights,
      .warps_out_of_range = std::abs(warps - std::clamp(warps, std::min(kFewestWarps, most), most)),
      .leaves_tiles_waiting = at_once < tiles,
      .idle_warps = instance.most_warps() - at_once * warps,
      .ends_with_short_wave = knows_waves && std::fmod(tiles, at_once) > 0,
      .warps = warps};
}

}  // namespace

bool streams_packed(const Request& request) {
  const bool has_decoder = request.weight_scale_type != DType::e4m3 || is_e2m1(request.weight_type);
  return has_decoder && size_of(request.token_type) == 2 && can_stream(request) &&
         !request.transposed && !(request.has_row_blocks && is_four_bit(request.weight_type));
}

std::optional<PortablePlan> complete(const PortableChoice& choice, const Request& request,
                                     const DeviceFacts& device) {
  const PortableInstance& instance = kPortableCatalog[choice.instance];
  const int warps = instance.streamed ? choice.warps : instance.threads() / 32;
  if (!serves(instance, request) || warps < 1 || warps > instance.most_warps()) return std::nullopt;
  if (choice.splits != 1 && (choice.splits < 1 || !can_split(instance, request, choice.splits)))
    return std::nullopt;
  // If registers let a second block in, an early start puts two on some SMs and none on others.
  const bool wants_whole_sm =
      instance.streamed && instance.is_packed() && 2 * warps > instance.most_warps();
  const int shared_bytes =
      std::max(instance.shared_bytes(warps), wants_whole_sm ? device.shared_bytes_per_sm / 2 : 0);
  const std::optional<Schedule> tiles = schedule_for(
      request, {.tokens = instance.tokens, .columns = instance.weights, .splits = choice.splits});
  if (!tiles || shared_bytes > device.shared_bytes_per_sm - kReservedSharedBytes)
    return std::nullopt;

  PortablePlan plan{choice, *tiles, shared_bytes, request.rows_per_group() <= instance.tokens};
  plan.choice.warps = warps;
  if (choice.prefetch < 0) plan.choice.prefetch = instance.streamed ? kPrefetchSlices : 0;
  if (choice.stagger < 0)
    plan.choice.stagger = gains_by_stagger(instance, request, warps) ? kStaggerCycles : 0;
  // Most of a table's entries may be empty, and a block for each would take long to find that out.
  int blocks = tiles->items;
  if (request.groups) blocks = std::min(blocks, kBlocksPerSmForGroups * device.sms);
  if (request.max_sms > 0 && request.max_sms < device.sms)
    blocks = std::min(blocks, request.max_sms);
  plan.schedule.clusters = blocks;
  return plan;
}

std::vector<PortablePlan> portable_candidates(const Request& request, const DeviceFacts& device) {
  std::vector<PortablePlan> plans;
  for (int index = 0; index < kPortableCount; ++index) {
    const int64_t most = kPortableCatalog[index].streamed ? slices_of(request) : 1;
    for (const int warps : {1, 2, 4, 6, 8, 12, 16}) {
      if (warps > most) break;
      if (const auto plan = complete({index, warps}, request, device)) plans.push_back(*plan);
    }
    for (int splits = 2; splits <= kMostPortableSplits; ++splits) {
      if (const auto plan = complete({.instance = index, .splits = splits}, request, device))
        plans.push_back(*plan);
    }
  }
  return plans;
}

PortablePlan best_portable_plan(const Request& request, const DeviceFacts& device) {
  const std::vector<PortablePlan> plans = portable_candidates(request, device);
  if (plans.empty())
    throw Error(Fault::unsupported, "no kernel can multiply operands of these types and sizes");
  return *std::ranges::min_element(
      plans, {}, [&](const PortablePlan& plan) { return rank_of(plan, request, device); });
}

}  // namespace gk::plan
