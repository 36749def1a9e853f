// What is fixed when a Hopper kernel is compiled. A tile is tokens (rows of `a`) by weights (rows
// of `b`), and a stage holds 128 bytes of K for each of them.
#pragma once

#include <numeric>

#include "ops/gemm/integers.h"
#include "ops/gemm/plan/request.h"

namespace gk::plan {

// How finely the main loop can apply scales.
enum class Scaling {
  none,    // 16-bit operands, and integers whose scales wait for the end of K
  blocks,  // per 128 of K; runs of `weights_per_scale` weights share one
  runs,    // likewise, for runs of 32: halves of a gate that alternate, or begin within a block
  rows,    // per 128 of K and per weight
  fine,    // per 32 of K and per weight
};

struct Instance {
  DType token_type = DType::e4m3, weight_type = DType::e4m3;  // as `family_of` gives it
  Scaling scaling = Scaling::blocks;
  // Usually tokens lie on wgmma's 64-row side. Swapped, the weights do, which suits few tokens.
  bool swapped = false;
  bool gated = false;       // part 0 is the gate and part 1 the up projection
  bool transposed = false;  // the weights, packed or of 16 bits, lie as [K, N]
  bool relays = false;      // K is split, and yet summed in order: see hopper/relay.cuh
  int warpgroups = 2;       // that multiply, each with its own 64 rows
  int parts = 1;            // products per warpgroup and stage, side by side along the weights
  int width = 128;          // wgmma's N
  int in_flight = 1;        // products that a warpgroup has under way at once
  int unroll = 1;  // stages per step of the main loop; no product is in flight between steps
  int blocks_per_sm = 1;

  constexpr int tokens() const { return swapped ? width : 64 * warpgroups; }
  constexpr int weights() const { return parts * (swapped ? 64 * warpgroups : width); }
  constexpr int columns() const { return gated ? weights() / 2 : weights(); }
  constexpr int threads() const { return 128 * (warpgroups + 1); }

  // The warps of such a block have roles of their own: see hopper/wide/.
  constexpr bool is_wide() const {
    return !swapped && weights_per_scale() > 1 && tokens() * weights() >= 128 * 128;
  }
  // Whether a tile with up to 64 rows in use takes half the time.
  constexpr bool halves_tiles() const { return is_wide() && parts == 2 && width == 128; }
  constexpr bool can_gather() const { return is_wide() && gated; }
  constexpr int parcel_bytes() const { return 64 * 2 * round_up(width, 64); }

  // Where the main loop decodes the weights, a stage has 64 bytes of each.
  constexpr bool decodes() const { return is_packed(weight_type); }
  constexpr int depth() const { return is_four_bit(weight_type) ? size_of(token_type) : 1; }
  constexpr int stage_cols() const { return depth() * kStageBytesOfK / size_of(token_type); }
  constexpr int code_row_bytes() const {
    return transposed ? weights() >> packing_shift(weight_type) : weight_row_bytes();
  }
  constexpr bool lends_stage() const { return decodes() && width >= 128; }
  constexpr int weight_row_bytes() const { return decodes() ? kStageBytesOfK / 2 : kStageBytesOfK; }
  constexpr int stage_bytes() const {
    return tokens() * depth() * kStageBytesOfK + weights() * weight_row_bytes();
  }

  constexpr bool sums_in_integers() const {
    return is_integer(token_type) && scaling == Scaling::none;
  }

  constexpr int weights_per_scale() const {
    if (scaling == Scaling::runs) return 32;
    return scaling == Scaling::blocks ? std::gcd(weights(), 128) : 1;
  }
  constexpr int weight_scales() const { return weights() / weights_per_scale(); }
  constexpr int scale_sets() const {
    return scaling == Scaling::none ? 0 : scaling == Scaling::fine ? 4 : 1;
  }
  // The tokens' scales come first, with room to begin up to three rows early.
  constexpr int weight_scale_offset() const { return 4 * (tokens() + 4); }
  constexpr int scale_set_bytes() const {
    return weight_scale_offset() + 4 * round_up(weight_scales(), 4);
  }
  // Whether the copy engine may bring a scale for each row. Small tiles cannot hide the fence.
  constexpr bool streams_scales() const {
    return !swapped && !is_wide() && scale_sets() == 1 && tokens() * weights() >= 128 * 64;
  }

  // These two serve a layer's steps around a product of very few rows.
  constexpr bool can_quantize() const {
    return swapped && !relays && width == (gated ? 16 : 8) && token_type == DType::e4m3;
  }
  constexpr bool adds_in_fragments() const {
    return swapped && !gated && (decodes() || parts * width <= 32);
  }

  // Whether each group along K may have tensor maps of its own. Only weight gradients need that.
  constexpr bool takes_group_maps() const { return !swapped && scaling == Scaling::rows; }

  // A larger tile's partial sums take longer to exchange than splitting K saves, and a third
  // warpgroup would need more than kSplitBarriers.
  constexpr bool can_split() const {
    if (sums_in_integers()) return false;  // shares are added in fp32
    return swapped || (parts == 1 && warpgroups <= 2 && tokens() * width <= 128 * 128);
  }

  // Padded so that neither the writers nor the readers of staged results meet in a bank.
  constexpr int gated_row_bytes() const { return 4 * weights() + 16; }
  constexpr int slot_bytes() const {
    if (width == 256) return 16 * 64;               // or a third stage would not fit
    if (is_wide() && gated) return 16 * 2 * width;  // for the sums of half a tile
    return swapped ? 16 * (64 + 16) : 16 * (2 * width + 16);
  }
};

constexpr Instance decoding(DType token_type, DType weight_type, int tokens, int warpgroups,
                            int blocks_per_sm = 1) {
  return {.token_type = token_type,
          .weight_type = weight_type,
          .scaling = Scaling::none,
          .swapped = true,
          .warpgroups = warpgroups,
          .width = tokens,
          .blocks_per_sm = blocks_per_sm};
}

constexpr Instance transposed(Instance instance) {
  instance.transposed = true;
  return instance;
}

}  // namespace gk::plan
