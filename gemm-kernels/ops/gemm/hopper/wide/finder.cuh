// The warp that finds a block's tiles, and brings both operands' scales.
#pragma once

#include "ops/gemm/hopper/scale_loader.cuh"
#include "ops/gemm/hopper/wide/tile_queue.cuh"

namespace gk::hopper {

// It shares its scheduler with warps that multiply, so each instruction of a stage counts.
template <class T>
class TileScales {
 public:
  GK_DEVICE TileScales(const Params& params, const Tile& tile, int lane)
      : tokens_(params, tile, lane),
        weights_(params, tile, lane),
        lead_(scale_lead(params.load, tile)) {
    const LoadParams& load = params.load;
    const int count = round_up(lead_ + tile.rows, 4);
    if (load.has_like_runs() && tile.rows > 0 && tile.row - lead_ + count <= load.tokens.rows) {
      run_bytes_ = 4 * count;
      tokens_.rows[0] = scale_at(load.token_scales, tile.group, tile.row) - 4 * lead_;
    }
    tokens_.skip(tile.k_begin), weights_.skip(tile.k_begin);
  }

  GK_DEVICE void fill(Ring<T>& ring, int stages) {
    if (run_bytes_ > 0) {
      fill_with(ring, stages, [&](uint32_t set, uint32_t filled) {
        __syncwarp();
        if (ptx::elect_one()) {
          ptx::load_bytes(set, filled, tokens_.rows[0], run_bytes_);
          ptx::arrive_expecting(filled, run_bytes_);
        }
        tokens_.rows[0] += tokens_.k_stride;
      });
    } else {
      fill_with(ring, stages, [&](uint32_t set, uint32_t filled) {
        tokens_.are_fp32() ? tokens_.template copy<true>(set + 4 * lead_, 0)
                           : tokens_.template copy<false>(set, 0);
        arrive_with_copies(filled);
        tokens_.skip(1);
      });
    }
  }

 private:
  static_assert(T::kWeightScales <= 32);

  template <class FinishStage>
  GK_DEVICE void fill_with(Ring<T>& ring, int stages, FinishStage finish_stage) {
    const auto fill_stages = [&]<bool kAsync>(std::bool_constant<kAsync>) {
#pragma unroll 1
      for (; stages > 0; --stages, ring.advance(), weights_.skip(1)) {
        const float scale = kAsync ? 0.0f : weights_.read(0, 0);
        ring.wait_until_empty();
        // A warp's reads of the old scales can still be queued when its release arrives.
        if (run_bytes_ > 0) ptx::order_before_copy_engine();
        if (weights_.lane < T::kWeightScales) {
          const uint32_t place = ring.scales() + T::kWeightScaleOffset + 4 * weights_.lane;
          if (kAsync)
            ptx::copy_word_async(place, weights_.rows[0]), ptx::hold_until_copied(ring.filled());
          if (!kAsync) ptx::shared_at<float>(place) = scale;
        }
        finish_stage(ring.scales(), ring.filled());
      }
    };
    weights_.are_fp32() ? fill_stages(std::true_type{}) : fill_stages(std::false_type{});
  }

  ScaleRows<T, false> tokens_;
  ScaleRows<T, true> weights_;
  const int lead_;
  int run_bytes_ = 0;  // of the tokens' scales, where the copy engine brings them
};

// Groups make tiles of unequal cost, so there a block claims its next one shortly before it needs
// it. Tiles that share their weights then start together, and those are read from memory once.
template <class T>
GK_DEVICE void find_tiles_and_load_scales(const Params& params, Ring<T>& ring, int lane) {
  constexpr int kStagesToClaim = 4, kStagesToAnnounce = 2;
  const Schedule& schedule = params.schedule;
  TileQueue<T> queue(params);
  uint32_t item = ptx::cluster_index();
  for (queue.announce(item); queue.next_to_load();) {
    TileScales<T> scales(params, queue.tile, lane);
    int left = queue.tile.k_end - queue.tile.k_begin;
    ptx::wait_for_predecessor();
#pragma unroll 1
    for (int step = 0; step < 3; ++step) {
      const int later = step == 0 ? kStagesToClaim : step == 1 ? kStagesToAnnounce : 0;
      const int stages = larger(left - later, smaller(left, step));
      scales.fill(ring, stages);
      left -= stages;
      if (step == 0 && schedule.table.claims && lane == 0)
        item = atomicAdd(schedule.table.claims, 1);
      if (step == 1) queue.announce(item = held(item) + schedule.clusters);
    }
  }
}

}  // namespace gk::hopper
