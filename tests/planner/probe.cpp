// Lets the tests ask the planner and walk the schedule on the host, as the kernel's blocks would.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "plan/catalog.h"
#include "plan/plan.h"

using namespace gk;

namespace {

plan::DeviceFacts device;
plan::Request request;
std::vector<plan::Plan> plans;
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

}  // namespace

extern "C" {

int instance_count() { return plan::kInstanceCount; }

void set_sms(int sms) {
  device = {};
  if (sms == device.sms) return;
  device.sms = sms;
  for (int size = 1; size <= plan::kMaxCluster; ++size)
    device.cluster_sms[size] = sms / size * size;
}

// Asks for the types and scales that instance `like` serves. The planner's pick comes first.
int ask(int like, int m, int n, int k, int groups, int masked, int max_sms, int batch_invariant) {
  const plan::Instance& instance = plan::kCatalog[like];
  request = {};
  request.m = m, request.n = n, request.k = k;
  request.groups = groups, request.masked = masked, request.max_sms = max_sms;
  request.expected_rows = groups == 0 ? 0 : masked ? m : ceil_div(m, groups);
  request.batch_invariant = batch_invariant;
  request.token_type = instance.token_type, request.weight_type = instance.weight_type;
  request.gated = instance.gated, request.transposed = instance.transposed;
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
                                      shared.queues}) {
    *out++ = value;
  }
}

// Writes (block, group, row, rows, col, k begin, k end) for each tile that a block takes. Returns
// their number, or -1 if `room` or the plan's tile table is too small.
int64_t walk(int index, const int32_t* counts, int32_t* out, int64_t room) {
  const plan::Plan& plan = plans[index];
  Schedule schedule = plan.schedule;
  std::vector<Band> bands = bands_of(schedule.table, counts);
  if (request.groups) {
    if (int64_t(bands.size()) > schedule.table.capacity) return -1;
    bands.resize(schedule.table.capacity);
    schedule.table.bands = bands.data();
  }
  int64_t count = 0;
  for (int block = 0; block < plan.blocks(); ++block) {
    const int rank = block % plan.cluster();
    Tile tile;
    for (uint32_t item = block / plan.cluster(); schedule.find(item, rank, tile);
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
}
