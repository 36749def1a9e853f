#include "portable/epilogue.cuh"
#include "portable/instances.h"
#include "portable/tiled.cuh"
#include "ptx/grid.cuh"

namespace gk::portable {
namespace {

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kTokens > 64     ? 1
                                               : T::kScaleSets > 0 ? 2
                                                                   : 3)
    tiled_product(const __grid_constant__ Params p) {
  ptx::wait_for_predecessor();
  ptx::admit_successor();
  Tile tile;
  for (uint32_t item = blockIdx.x; p.schedule.find(item, 0, tile); item += gridDim.x) {
    p.schedule.set_k_range(tile, 0);
    multiply_tiled<T>(p, tile);
    __syncthreads();
    finish_tile<T>(p, tile, shared_memory(), 1);
    __syncthreads();
  }
}

template <int kIndex = 0>
const void* find(int index) {
  if constexpr (kIndex < plan::kPortableCount) {
    if constexpr (!Traits<kIndex>::kStreamed) {
      if (index == kIndex) return reinterpret_cast<const void*>(tiled_product<Traits<kIndex>>);
    }
    return find<kIndex + 1>(index);
  }
  return nullptr;
}

}  // namespace

const void* tiled_kernel_of(int index) { return find(index); }

}  // namespace gk::portable
