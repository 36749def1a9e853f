// Steps a warp through the tiles of its block.
#pragma once

#include "ops/gemm/hopper/stages.cuh"
#include "ptx/shared.cuh"

namespace gk::hopper {

// Finding a tile takes 500 cycles, and a trip to L2 if there are groups. So the lanes find several
// at once, and queue them in shared memory that is the warp's own.
template <class T>
struct TileWalk {
  const Schedule& schedule;
  const uint32_t queue;
  uint32_t turn = 0;
  Tile tile = {};

  GK_DEVICE TileWalk(const Params& params, int warp)
      : schedule(params.schedule),
        queue(Stages<T>(params.shared).operands + params.shared.queues + warp * plan::kQueueBytes) {
  }

  GK_DEVICE bool is_first() const { return turn == 1; }

  // Moves to the first tile, or to the next.
  GK_DEVICE bool next() {
    constexpr int kEntries = plan::kQueueBytes / sizeof(int4);
    if (turn % kEntries == 0) {
      // Read anew where there is no register to keep it in.
      const int entry = (T::kLoaderRegisters > 24 ? threadIdx.x : ptx::thread_index()) % kEntries;
      Tile found = {.col = -1};
      schedule.find(ptx::cluster_index() + (turn + entry) * schedule.clusters, ptx::cluster_rank(),
                    found);
      __syncwarp();
      ptx::shared_at<int4>(queue + sizeof(int4) * entry) = {found.group, found.row, found.rows,
                                                            found.col};
      __syncwarp();
    }
    const int4 entry = ptx::shared_at<int4>(queue + sizeof(int4) * (turn++ % kEntries));
    tile = {entry.x, entry.y, entry.z, entry.w};
    if (tile.col < 0) return false;
    schedule.set_k_range(tile, ptx::cluster_rank());
    return true;
  }
};

}  // namespace gk::hopper
