// A wide block starts only as its predecessor leaves the SM, and its loaders then need two
// microseconds to find their tile and its scales. So for a plain dense product, three of the warps
// that will multiply fill the ring once, in as few instructions as they can.
#pragma once

#include "ops/gemm/hopper/scale_loader.cuh"

namespace gk::hopper {

template <class T>
class HeadStart {
 public:
  // The tile that `Schedule::find` gives for a first item within a whole band.
  GK_DEVICE explicit HeadStart(const Params& params) : params_(params) {
    const Schedule& schedule = params.schedule;
    const uint32_t item = ptx::cluster_index(), rank = ptx::cluster_rank();
    const uint32_t column = schedule.by_band_tiles.quotient(item);
    const int row_item = schedule.by_col_items.quotient(column) * schedule.table.band_tiles +
                         schedule.by_band_tiles.remainder(item);
    const int col_item = schedule.by_col_items.remainder(column);
    row_ = T::kTokens * (schedule.pairing == Pairing::weights ? 2 * row_item + rank : row_item);
    col_ = T::kWeights * (schedule.pairing == Pairing::tokens ? 2 * col_item + rank : col_item);
    k_begin_ = schedule.splits > 1 ? schedule.by_splits.quotient(schedule.k_blocks * rank) : 0;
  }

  GK_DEVICE void run(int warp, int lane) const {
    if (warp == 2) return load_scales(lane);
    const bool of_weights = warp == 0;
    const int box_rows = (of_weights ? params_.load.weights : params_.load.tokens).box_rows;
    const CUtensorMap& map = of_weights ? params_.weight_maps[0].whole : params_.token_maps.whole;
    const int first = of_weights ? col_ : row_;
    const bool is_halved = of_weights
                               ? params_.schedule.pairing == Pairing::weights
                               : params_.schedule.pairing == Pairing::tokens || T::kHalvesTiles;
    const int box_bytes = box_rows * plan::kStageBytesOfK;
    for_each_stage([&](const Ring<T>& ring, int k_block) {
      if (!ptx::elect_one()) return;
      const uint32_t place = ring.operands() + (of_weights ? 0 : T::kTokenOffset);
      const int byte = plan::kStageBytesOfK * k_block;
      ptx::load_box<ptx::Delivery::plain>(place, ring.filled(), map, {byte, first, 0}, 0);
      if (is_halved) {
        ptx::load_box<ptx::Delivery::plain>(place + box_bytes, ring.filled(), map,
                                            {byte, first + box_rows, 0}, 0);
      }
      ptx::arrive_expecting(ring.filled(), box_bytes << is_halved);
    });
  }

 private:
  template <class Fill>
  GK_DEVICE void for_each_stage(Fill fill) const {
    Ring<T> ring(Stages<T>(params_.shared), params_.shared.stages);
    ptx::wait_for_predecessor();
#pragma unroll 1
    for (; ring.stage < params_.load.head_start; ++ring.stage) {
      fill(ring, k_begin_ + ring.stage);
      __syncwarp();
    }
  }

  GK_DEVICE void load_scales(int lane) const {
    const LoadParams& load = params_.load;
    const Scales &tokens = load.token_scales, &weights = load.weight_scales[0];
    const int weight = smaller(col_ + lane * T::kWeightsPerScale, load.weights.rows - 1);
    const float* of_weight = reinterpret_cast<const float*>(scale_at(weights, 0, weight));
    const int bytes = 4 * larger(smaller(load.tokens.rows - row_, T::kTokens), 0);
    for_each_stage([&](const Ring<T>& ring, int k_block) {
      if (lane < T::kWeightScales) {
        ptx::copy_word_async(ring.scales() + T::kWeightScaleOffset + 4 * lane,
                             of_weight + k_block * weights.col_stride);
        ptx::hold_until_copied(ring.filled());
      }
      __syncwarp();
      if (!ptx::elect_one()) return;
      const float* run =
          static_cast<const float*>(tokens.data) + k_block * tokens.col_stride + row_;
      if (bytes > 0) ptx::load_bytes(ring.scales(), ring.filled(), run, bytes);
      ptx::arrive_expecting(ring.filled(), bytes);
    });
  }

  const Params& params_;
  int row_, col_, k_begin_;
};

}  // namespace gk::hopper
