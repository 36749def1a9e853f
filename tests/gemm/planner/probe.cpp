// Lets the tests ask the planner and walk the schedule on the host, as the kernel's blocks would.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "ops/gemm/plan/catalog.h"
#include "ops/gemm/plan/plan.h"
#include "ops/gemm/plan/portable.h"

using namespace gk;

namespace {

DeviceFacts device;
plan::Request request;
std::vector<plan::Plan> plans;
std::vector<plan::PortablePlan> portable_plans;
std::string text;

std::vector<Band> bands_of(const TileTable& table, const int32_t* counts) {
  std::vector<Band> bands;
  int32_t first_row = 0;
  for (int group = 0; group < request.groups; ++group) {
    const int32_t first_tile = bands.size();
    for (int tile = 0; tile < table.tiles_of(counts[group]); ++tile) {
      bands.push_back(table.entry(group, first_row, counts[group], first_tile, tile));
    }
    if (!request.masked) first_row += counts[group];
  }
  return bands;
}

// Writes (block, group, row, rows, col, k begin, k end) for each tile that a block takes. Returns
// their number, or -1 if `room` or the plan's tile table is too small.
int64_t walk_schedule(Schedule schedule, int cluster, const int32_t* counts, int32_t* out,
                      int64_t room) {
  std::vector<Band> bands = bands_of(schedule.table, counts);
  if (request.groups) {
    if (int64_t(bands.size()) > schedule.table.capacity) return -1;
    bands.resize(schedule.table.capacity);
    schedule.table.bands = bands.data();
  }
  int64_t count = 0;
  for (int block = 0; block < schedule.clusters * cluster; ++block) {
    const int rank = block % cluster;
    Tile tile;
    for (uint32_t item = block / cluster; schedule.find(item, rank, tile);
         item += schedule.clusters) {
      if (count == room) return -1;
      schedule.set_k_range(tile, rank);
      const int32_t visit[] = {block,    tile.group,   tile.row,  tile.rows,
                               tile.col, tile.k_begin, tile.k_end};
      std::copy(std::begin(visit), std::end(visit), out + 7 * count++);
    }
  }
  return count;
}

void set_sizes(int m, int n, int k, int groups, int masked, int max_sms, int batch_invariant) {
  request = {};
  request.m = m, request.n = n, request.k = k;
  request.groups = groups, request.masked = masked, request.max_sms = max_sms;
  request.expected_rows = groups == 0 ? 0 : masked ? m : ceil_div(m, groups);
  request.batch_invariant = batch_invariant;
}

}  // namespace

extern "C" {

int instance_count() { return plan::kInstanceCount; }

void set_sms(int sms) {
  device = {};
  if (sms == device.sms) return;
  device.sms = sms;
  for (int size = 1; size <= kMaxCluster; ++size) device.cluster_sms[size] = sms / size * size;
}

// Asks for the types and scales that instance `like` serves. The planner's pick comes first.
int ask(int like, int m, int n, int k, int groups, int masked, int max_sms, int batch_invariant) {
  const plan::Instance& instance = plan::kCatalog[like];
  set_sizes(m, n, k, groups, masked, max_sms, batch_invariant);
  request.token_type = instance.token_type, request.weight_type = instance.weight_type;
  request.gated = instance.gated, request.transposed = instance.transposed;
  request.batch_invariant |= instance.relays;
  request.has_plain_result = n % 2 == 0;
  request.fine_scales = instance.scaling == plan::Scaling::fine;
  request.weights_per_scale =
      instance.scaling == plan::Scaling::rows && !instance.swapped ? 1 : 128;
  plans = plan::candidates(request, device);
  plans.insert(plans.begin(), plan::best_plan(request, device));
  return plans.size();
}

const char* describe(int index) { return (text = plan::describe(plans[index])).c_str(); }

const char* describe_again(const char* line) {
  return (text = plan::describe(plan::parse_plan(line, request, device))).c_str();
}

// In the order of `Facts` in the tests.
void facts(int index, int64_t* out) {
  const plan::Plan& plan = plans[index];
  const plan::Instance& instance = plan::kCatalog[plan.choice.instance];
  const plan::SharedLayout& shared = plan.shared;
  for (const int64_t value :
       std::initializer_list<int64_t>{plan.choice.instance,
                                      plan.blocks(),
                                      plan.cluster(),
                                      plan.choice.splits,
                                      plan.choice.share,
                                      instance.swapped,
                                      instance.warpgroups,
                                      instance.width,
                                      instance.in_flight,
                                      instance.tokens(),
                                      instance.weights(),
                                      instance.columns(),
                                      instance.scale_sets() * instance.scale_set_bytes(),
                                      plan.schedule.k_blocks,
                                      shared.stages,
                                      shared.slots,
                                      shared.staging,
                                      shared.scales,
                                      shared.barriers,
                                      shared.total,
                                      instance.gated,
                                      shared.staging_per_warp,
                                      shared.queues,
                                      instance.decodes() ? instance.depth() : 0,
                                      instance.is_wide(),
                                      instance.relays,
                                      shared.has_parcels}) {
    *out++ = value;
  }
}

int64_t walk(int index, const int32_t* counts, int32_t* out, int64_t room) {
  return walk_schedule(plans[index].schedule, plans[index].cluster(), counts, out, room);
}

// The bytes from where resident tokens' codes end to where shared memory does, or -1.
int room_after_tokens(int index) {
  const auto plan = plan::with_resident_tokens(plans[index], request.m, device);
  return plan ? plan->shared.total - plan->shared.tokens.scales : -1;
}

int portable_count() { return plan::kPortableCount; }

// Like `ask`, for a GPU whose SMs have `shared_kb` of shared memory.
int ask_portable(int like, int m, int n, int k, int groups, int masked, int max_sms,
                 int batch_invariant, int shared_kb) {
  using enum plan::PortableOperands;
  const plan::PortableInstance& instance = plan::kPortableCatalog[like];
  const plan::PortableOperands operands = instance.operands;
  set_sizes(m, n, k, groups, masked, max_sms, batch_invariant);
  device.shared_bytes_per_sm = 1024 * shared_kb;
  request.token_type = instance.streamed || instance.decodes()             ? instance.token_type
                       : operands == floats                                ? DType::bf16
                       : operands == integers || operands == fine_integers ? DType::i8
                                                                           : DType::e4m3;
  request.weight_type = operands == four_bit_levels                             ? DType::nf4
                        : operands == mxfp4                                     ? DType::e2m1
                        : operands == nvfp4                                     ? DType::nvfp4
                        : operands == int8_weights || operands == any_eight_bit ? DType::packed_u8
                        : operands == e4m3_weights                              ? DType::packed_e4m3
                        : instance.is_four_bit() ? DType::u4
                                                 : request.token_type;
  request.weight_scale_type = instance.scale_type == DType::none ? DType::f32 : instance.scale_type;
  request.groups_of_16 = request.scales_in_pairs = instance.groups_of_16;
  request.transposed = instance.transposed;
  request.fine_scales = instance.scale_sets() > 1;
  portable_plans = plan::portable_candidates(request, device);
  portable_plans.insert(portable_plans.begin(), plan::best_portable_plan(request, device));
  return portable_plans.size();
}

// In the order of `PortableFacts` in the tests.
void portable_facts(int index, int64_t* out) {
  const plan::PortablePlan& plan = portable_plans[index];
  const plan::PortableInstance& instance = plan::kPortableCatalog[plan.choice.instance];
  for (const int value :
       {plan.choice.instance, plan.schedule.clusters * plan.choice.splits, int{instance.streamed},
        int{instance.is_four_bit()}, plan.choice.warps, instance.tokens, instance.weights,
        plan.schedule.k_blocks, plan.shared_bytes, plan.choice.splits}) {
    *out++ = value;
  }
}

int64_t walk_portable(int index, const int32_t* counts, int32_t* out, int64_t room) {
  return walk_schedule(portable_plans[index].schedule, portable_plans[index].choice.splits, counts,
                       out, room);
}

// Empty if the GPU will do.
const char* refusal_of(int major, int minor) {
  try {
    require_capability(0, major, minor);
    return "";
  } catch (const Error& error) {
    return (text = error.what()).c_str();
  }
}
}
