#include "device/runtime.h"
#include "device/tiling.cuh"
#include "ops/gemm/hopper/group_maps.h"
#include "ptx/grid.cuh"
#include "ptx/tma.cuh"

namespace gk::hopper {
namespace {

constexpr int kGroupsPerLaunch = 256;

struct MapParams {
  CUtensorMap models[2];
  const char* data[2];
  int64_t rows[2];
  CUtensorMap* maps;
  int32_t* block_ends;
  int32_t bounds[kGroupsPerLaunch + 1];  // along K
};

// A map begins as far before its matrix as the group is along K, so that a stage has the same
// coordinates as if the groups lay side by side.
__global__ void write_maps(const __grid_constant__ MapParams p) {
  ptx::admit_successor();
  ptx::wait_for_predecessor();
  const int group = threadIdx.x / 2, side = threadIdx.x % 2;
  const int first = p.bounds[group], end = p.bounds[group + 1];
  p.block_ends[group] = end / SeriesProblem::kBlock;
  p.maps[threadIdx.x] = p.models[side];
  if (end > first) {
    ptx::redirect_map(p.maps[threadIdx.x], p.data[side] + (p.rows[side] - 1) * first, end,
                      end - first);
  }
}

}  // namespace

void write_group_maps(const cuda::Product& product, const CUtensorMap& tokens,
                      const CUtensorMap& weights, const Call& call) {
  const Matrix &a = product.problem.a.values, &b = product.problem.b.values;
  const Matrix& ends = product.problem.groups.indices;
  MapParams params = {{tokens, weights},
                      {static_cast<const char*>(a.data), static_cast<const char*>(b.data)},
                      {a.rows, b.rows},
                      static_cast<CUtensorMap*>(product.series.maps),
                      static_cast<int32_t*>(ends.data),
                      {}};
  for (int64_t first = 0; first < ends.cols; first += kGroupsPerLaunch) {
    const unsigned count = smaller<int64_t>(ends.cols - first, kGroupsPerLaunch);
    for (unsigned i = 0; i < count; ++i)
      params.bounds[i + 1] = params.bounds[i] + product.series.sizes[first + i];
    cuda::launch_kernel(reinterpret_cast<const void*>(write_maps),
                        {1, 2 * count, cuda::kRoomForSuccessor}, &params, call);
    params.bounds[0] = params.bounds[count];
    params.maps += 2 * count;
    params.block_ends += count;
  }
}

}  // namespace gk::hopper
