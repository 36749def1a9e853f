// A product as the planners see it, and how any kernel's tiles cover it.
#pragma once

#include <compare>
#include <optional>

#include "core/formats.h"
#include "device/schedule.h"

namespace gk::plan {

inline constexpr int kStageBytesOfK = 128;

// All that a plan depends on, apart from the device.
struct Request {
  int32_t m = 0, n = 0, k = 0;  // m counts the rows of all groups, or of one in the masked layout
  int32_t groups = 0;           // 0 for a dense product
  int32_t k_groups = 0;         // that lie along K; `groups` is then 0
  int32_t expected_rows = 0;    // per group
  int32_t repeated_rows = 0;    // that nobody has to write, if the product gathers its tokens
  int32_t max_sms = 0;
  int32_t weights_per_scale = 128;  // how many neighbouring weights are sure to share their scales
  DType token_type = DType::e4m3, weight_type = DType::e4m3;
  DType weight_scale_type = DType::none;  // for packed weights
  int32_t group_shift = 7;  // log2 of the neighbouring codes that share those, up to 7
  bool has_zero_points = false;
  bool has_row_blocks = false;   // several rows share them, but not all
  bool groups_of_16 = false;     // of 4-bit weights, along K
  bool scales_in_pairs = false;  // theirs are bytes, and each two of a row fill an aligned 16 bits
  bool fine_scales = false;
  bool long_strides = false;  // within a matrix of values or scales, one has 2^31 bytes or more
  bool masked = false;
  bool batched = false;  // masked with every row in use, which needs no table
  bool gated = false;
  bool transposed = false;
  bool needs_swapped = false;
  bool has_plain_result = false;  // of 16 bits, with no more than column terms, in whole 16 bytes
  bool batch_invariant = false;

  auto operator<=>(const Request&) const = default;
  int32_t rows_per_group() const { return groups ? expected_rows : m; }
};

// Instances that decode for many rows name one type for all packed weights of a width.
constexpr DType family_of(DType weights) {
  return is_four_bit(weights) ? DType::u4 : is_packed(weights) ? DType::packed_u8 : weights;
}

struct Tiles {
  int tokens, columns;  // of one block
  int band_tiles = -1;  // derived unless given
  int splits = 1;
  Pairing pairing = Pairing::none;
  int depth = 1;  // of a stage, in kStageBytesOfK of a token
};

int k_blocks_of(const Request& request, int depth = 1);

// All but the number of clusters. Nothing if the tiles are too many to count.
std::optional<Schedule> schedule_for(const Request& request, const Tiles& tiles);

}  // namespace gk::plan
