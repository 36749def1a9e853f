// The kernel of every reduction, softmax and norm: it folds lines, and may then map their elements.
// Lines that several blocks share take two launches, with each block's state in the workspace.
#pragma once

#include "ops/tensor/cuda/lanes.cuh"
#include "ops/tensor/cuda/patch.cuh"
#include "ops/tensor/reducers.h"

namespace gk::cuda::toolkit {

template <class Job>
struct SweepParams {
  Job job;
  typename Job::State* partials = nullptr;  // [groups, lines of a group, splits]
  bool writes_partials = false;
  Tiling tiling;

  GK_DEVICE auto* partials_of(const Place& place, int line) const {
    return partials + (place.group * tiling.lines_per_group() + line) * tiling.splits;
  }

  // This lane's share of the splits before `end`.
  GK_DEVICE auto merge_partials(const Place& place, int line, int64_t end) const {
    auto state = job.start();
    if (line >= place.lines) return state;
#pragma unroll 1
    for (int64_t split = place.lane; split < end; split += tiling.lanes()) {
      state = job.merge(state, partials_of(place, line)[split]);
    }
    return state;
  }
};

// A state for each element of a quad.
template <class Job>
struct States {
  typename Job::State of[kQuad];

  GK_DEVICE explicit States(const Job& job)
      : of{job.start(), job.start(), job.start(), job.start()} {}

  template <class Inputs>
  GK_DEVICE void take_in(const Job& job, const Tiling& tiling, const Patch& patch,
                         const Inputs& inputs) {
    inputs.for_each_quad(tiling, [&](const auto& quads) GK_INLINE {
      const int64_t position = quads.offset(tiling, patch, kPosition);
      job.with_step([&](auto step) GK_INLINE {
#pragma unroll
        for (int i = 0; i < kQuad; ++i) {
          if (i >= quads.count) continue;
          step(of[i], quads[i].of, position + i * tiling.slots[kPosition].element_stride);
        }
      });
    });
  }

  // Leaves one state for each line of the group.
  GK_DEVICE void merge_quad(const Job& job, const Tiling& tiling) {
    if (tiling.along) of[0] = job.merge(job.merge(of[0], of[1]), job.merge(of[2], of[3]));
  }
};

template <class Job, class T = typename Job::Value>
GK_DEVICE Summary<T> summarize(const SweepParams<Job>& params, const Place& place, int line,
                               typename Job::State state) {
  const Job& job = params.job;
  const Tiling& tiling = params.tiling;
  const Access &first = tiling.slots[kFirst], &second = tiling.slots[kSecond];
  const int64_t first_offset = place.at.of[kFirst] + line * first.element_stride;
  const int64_t second_offset = place.at.of[kSecond] + line * second.element_stride;
  const bool exists = line < place.lines, is_writer = exists && place.lane == 0;
  if constexpr (Job::kMayBeGiven) {
    if (job.given) {
      if (!exists) return {};
      return job.of_statistics(load_one<T>(first, first_offset),
                               load_one<T>(second, second_offset));
    }
  }
  if (params.partials && !params.writes_partials)
    state = params.merge_partials(place, line, tiling.splits);
  state = merge_lanes(job, tiling, state).total;
  if (params.writes_partials) {
    if (is_writer) params.partials_of(place, line)[place.split] = state;
    return {};
  }
  const Summary<T> summary = job.conclude(state);
  if (!is_writer || place.split != 0) return summary;
  if constexpr (Job::kHasPositions) {
    static_cast<int64_t*>(second.data)[second_offset] = summary.position;
  } else {
    store_one(first, first_offset, summary.first);
    store_one(second, second_offset, summary.second);
  }
  return summary;
}

template <class Job>
__global__ void __launch_bounds__(kBlockThreads, 1)
    sweep_lines(const __grid_constant__ SweepParams<Job> params) {
  using T = typename Job::Value;
  const Job& job = params.job;
  const Tiling& tiling = params.tiling;
  const Place place(tiling);
  ptx::wait_for_predecessor();
  ptx::admit_successor();

  States<Job> states(job);
  if (!job.given && (params.writes_partials || !params.partials)) {
    place.for_each_patch(tiling, [&](const Patch& patch) GK_INLINE {
      states.take_in(job, tiling, patch, Loaded<T, Job::kInputs>(tiling, patch));
    });
    states.merge_quad(job, tiling);
  }

  Summary<T> summaries[kQuad];
#pragma unroll 1
  for (int line = 0; line < tiling.lines_per_group(); ++line) {
    summaries[0] = summarize(params, place, line, states.of[0]);
    rotate(summaries);
    rotate(states.of);
  }

  if constexpr (Job::kMapInputs > 0) {
    if (params.writes_partials || !tiling.slots[kOut].present()) return;
    if (tiling.along) summaries[0] = summaries[1] = summaries[2] = summaries[3];
    // The block has just read these elements, so a cache usually holds them.
    place.for_each_patch(tiling, [&](const Patch& patch) GK_INLINE {
      Loaded<T, Job::kMapInputs>(tiling, patch)
          .for_each_quad(tiling, [&](const auto& quads) GK_INLINE {
            T results[kQuad];
#pragma unroll
            for (int i = 0; i < kQuad; ++i) results[i] = job.map(summaries[i], quads[i].of);
            store_quad<Reach::own>(tiling.slots[kOut], quads.offset(tiling, patch, kOut),
                                   quads.count, results);
          });
    });
  }
}

// Plans the call, and where lines are split, folds the splits.
template <class Job>
SweepParams<Job> begin_sweep(const Job& job, const LineProblem& problem, bool is_scan, Call& call) {
  const int sms = call.options.batch_invariant ? 0 : device_facts(call.device).sms;
  SweepParams<Job> params{job, nullptr, false, tile_lines(problem, sms, is_scan)};
  const Tiling& tiling = params.tiling;
  if (tiling.splits == 1 || job.given) return params;
  const int64_t states = tiling.groups * tiling.lines_per_group() * tiling.splits;
  params.partials = static_cast<typename Job::State*>(call.take(states * sizeof *params.partials));
  params.writes_partials = true;
  launch_tiled(sweep_lines<Job>, params, tiling.splits, call);
  params.writes_partials = false;
  return params;
}

template <class Job>
void sweep(const Job& job, const LineProblem& problem, Call& call) {
  const SweepParams<Job> params = begin_sweep(job, problem, false, call);
  launch_tiled(sweep_lines<Job>, params, problem.slots[kOut].present() ? params.tiling.splits : 1,
               call);
}

}  // namespace gk::cuda::toolkit
