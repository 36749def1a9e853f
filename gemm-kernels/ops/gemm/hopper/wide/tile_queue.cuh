// One warp finds a block's tiles, and announces them to the others through shared memory.
#pragma once

#include "ops/gemm/hopper/stages.cuh"
#include "ptx/shared.cuh"

namespace gk::hopper {

// An entry is a tile, then two barriers: "announced" and "read".
template <class T>
class TileQueue {
 public:
  static constexpr int kEntryBytes = plan::kQueueBytes / plan::kSharedQueueEntries;

  Tile tile = {};

  GK_DEVICE explicit TileQueue(const Params& params)
      : params_(params), first_(Stages<T>(params.shared).operands + params.shared.queues) {}

  // By one thread of each warp.
  GK_DEVICE void init(int warp) const {
    if (warp < 2 * plan::kSharedQueueEntries) {
      ptx::init_barrier(first_ + warp / 2 * kEntryBytes + kAnnounced + 8 * (warp % 2),
                        warp % 2 ? T::kThreads / 32 : 1);
    }
  }

  GK_DEVICE bool is_first() const { return turn_ == 1; }

  // By the warp that finds the tiles, before each of its calls of `next`. A negative `col` ends the
  // queue.
  GK_DEVICE void announce(uint32_t item) const {
    Tile found = {.col = -1};
    params_.schedule.find(item, ptx::cluster_rank(), found);
    ptx::wait(entry() + kRead, phase() ^ 1);
    if (ptx::elect_one()) {
      ptx::shared_at<int4>(entry()) = {found.group, found.row, found.rows, found.col};
      ptx::arrive(entry() + kAnnounced);
    }
  }

  // For the loaders, whose first tile begins after the head start.
  GK_DEVICE bool next_to_load() {
    if (!next()) return false;
    if (is_first()) tile.k_begin += params_.load.head_start;
    return true;
  }

  // Moves to the first tile, or to the next.
  GK_DEVICE bool next() {
    ptx::wait(entry() + kAnnounced, phase());
    const int4 packed = ptx::shared_at<int4>(entry());
    __syncwarp();
    if (ptx::elect_one()) ptx::arrive(entry() + kRead);
    ++turn_;
    tile = {packed.x, packed.y, packed.z, packed.w};
    if (tile.col < 0) return false;
    params_.schedule.set_k_range(tile, ptx::cluster_rank());
    return true;
  }

 private:
  static constexpr int kAnnounced = sizeof(int4), kRead = kAnnounced + 8;

  GK_DEVICE uint32_t entry() const {
    return first_ + turn_ % plan::kSharedQueueEntries * kEntryBytes;
  }
  GK_DEVICE uint32_t phase() const { return turn_ / plan::kSharedQueueEntries % 2; }

  const Params& params_;
  const uint32_t first_;
  uint32_t turn_ = 0;
};

}  // namespace gk::hopper
