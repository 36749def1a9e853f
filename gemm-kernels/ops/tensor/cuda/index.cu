// Gathers and scatters slices, in units of up to 16 bytes.
#include "device/runtime.h"
#include "ops/tensor/plan/tiling.h"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

using namespace tensor;
constexpr int kDense = IndexProblem::kDense, kIndexed = IndexProblem::kIndexed;
constexpr int kUnitsPerThread = 2;

struct Slices {
  Matrix index;
  int64_t count;
  // For each slice that a scatter names, the last entry that does. Null where there is one entry.
  unsigned long long* last_entries;

  // -1 if there is no such slice.
  GK_DEVICE int64_t of(int64_t entry) const {
    const int64_t slice = load_index(index, 0, entry);
    return slice >= 0 && slice < count ? slice : -1;
  }
};

template <bool kClears>
__global__ void __launch_bounds__(kBlockThreads) note_entries(const Slices slices) {
  ptx::wait_for_predecessor();
  ptx::admit_successor();
  const int64_t entry = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  const int64_t slice = entry < slices.index.cols ? slices.of(entry) : -1;
  if (slice < 0) return;
  if (kClears) {
    slices.last_entries[slice] = 0;
  } else {
    atomicMax(slices.last_entries + slice, static_cast<unsigned long long>(entry));
  }
}

struct Params {
  bool scatters;
  void *dense, *indexed;
  int64_t units, slice_stride;
  Slices slices;
  Walk walk;
};

template <class Unit>
__global__ void __launch_bounds__(kBlockThreads) copy_units(const __grid_constant__ Params params) {
  ptx::wait_for_predecessor();
  ptx::admit_successor();
  Unit units[kUnitsPerThread] = {};
  Unit* targets[kUnitsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kUnitsPerThread; ++i) {
    const int64_t number =
        (int64_t{blockIdx.x} * kUnitsPerThread + i) * kBlockThreads + threadIdx.x;
    if (number >= params.units) continue;
    Offsets at;
    const int64_t first = params.walk.advance(number, at);
    at.advance(params.walk.space.axes[0].strides, first);
    const int64_t entry = at.of[kPosition], slice = params.slices.of(entry);
    Unit* const dense = static_cast<Unit*>(params.dense) + at.of[kDense];
    if (!params.scatters) targets[i] = dense;
    if (slice < 0) continue;
    Unit* const indexed =
        static_cast<Unit*>(params.indexed) + at.of[kIndexed] + slice * params.slice_stride;
    units[i] = *(params.scatters ? dense : indexed);
    const auto* last = params.slices.last_entries;
    if (params.scatters && (!last || int64_t(last[slice]) == entry)) targets[i] = indexed;
  }
#pragma unroll
  for (int i = 0; i < kUnitsPerThread; ++i) {
    if (targets[i]) *targets[i] = units[i];
  }
}

// Makes each two neighbouring elements one, if the layout allows.
bool join_pairs(IndexProblem& problem) {
  Axis* const axes = problem.space.axes;
  const auto addresses =
      reinterpret_cast<uintptr_t>(problem.dense) | reinterpret_cast<uintptr_t>(problem.indexed);
  int64_t steps = axes[0].size | problem.slice_stride;
  for (int axis = 1; axis < problem.space.rank; ++axis) {
    steps |= axes[axis].strides.of[kDense] | axes[axis].strides.of[kIndexed];
  }
  const bool is_contiguous = axes[0].strides.of[kDense] == 1 && axes[0].strides.of[kIndexed] == 1;
  if (!is_contiguous || steps % 2 != 0 || addresses % (2 * problem.bytes) != 0) return false;
  problem.bytes *= 2, problem.slice_stride /= 2, axes[0].size /= 2;
  for (int axis = 1; axis < problem.space.rank; ++axis) {
    axes[axis].strides.of[kDense] /= 2, axes[axis].strides.of[kIndexed] /= 2;
  }
  return true;
}

LaunchShape shape_for(int64_t count, int per_thread) {
  return {dim3(checked_blocks(ceil_div<int64_t>(count, per_thread * kBlockThreads))),
          dim3(kBlockThreads)};
}

}  // namespace

void copy_slices(const IndexProblem& given, Call& call) {
  IndexProblem problem = given;
  while (problem.bytes < int(sizeof(uint4)) && join_pairs(problem)) continue;
  Slices slices{problem.index, problem.slices, nullptr};
  if (problem.scatters && problem.index.cols > 1) {
    slices.last_entries =
        static_cast<unsigned long long*>(call.take(slices.count * sizeof(int64_t)));
    launch_kernel(note_entries<true>, shape_for(problem.index.cols, 1), slices, call);
    launch_kernel(note_entries<false>, shape_for(problem.index.cols, 1), slices, call);
  }
  const Params params{problem.scatters,      problem.dense,        problem.indexed,
                      problem.space.count(), problem.slice_stride, slices,
                      Walk(problem.space, 1)};
  const auto kernel = problem.bytes == 1   ? copy_units<uint8_t>
                      : problem.bytes == 2 ? copy_units<uint16_t>
                      : problem.bytes == 4 ? copy_units<uint32_t>
                      : problem.bytes == 8 ? copy_units<uint2>
                                           : copy_units<uint4>;
  launch_kernel(kernel, shape_for(params.units, kUnitsPerThread), params, call);
}

}  // namespace gk::cuda
