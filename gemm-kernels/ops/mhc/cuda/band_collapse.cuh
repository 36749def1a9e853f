// Collapses a tile of one band while it is still in shared memory, from the early sums that the
// other bands' blocks write meanwhile. A sum is its own signal, since it replaces `kUnwritten`, so
// nothing rests on the order of two accesses.
#pragma once

#include "ops/mhc/cuda/band_product.cuh"

namespace gk::cuda {

inline constexpr uint32_t kUnwritten = 0xffffffffu;  // a NaN that a GPU's arithmetic never gives
inline constexpr int kMostHeldCols = 8192;           // whose early sums fit a crew's registers

// A crew has one token of the tile.
template <DType kType>
class BandCollapse {
 public:
  GK_DEVICE static int token_in_tile() { return threadIdx.x / kCrew; }

  // Starts the loads, whose latency the caller can fill.
  GK_DEVICE void ask(const BandSums& sums, int64_t token) {
    const float* first = sums.at(token, crew_lane(), 0);
    const int bands = sums.bands;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const bool exists = token < sums.tokens && step * kCrew + crew_lane() < bands;
#pragma unroll
      for (int i = 0; i < kEarlySums; ++i)
        bits_[step][i] = ptx::load_relaxed_or_zero(first + i * bands + step * kCrew, exists);
    }
  }

  // The wait is bounded, because nothing promises that the other blocks are running.
  GK_DEVICE bool await(const BandSums& sums, int64_t token) {
#pragma unroll 1
    for (int tries = 1; !has_all_sums(); ++tries) {
      if (tries == kMostTries) return false;
      ask(sums, token);
    }
    return true;
  }

  GK_DEVICE void write(const PreProblem& p, const GateWeights& weights, uint32_t tile_address,
                       int64_t token, int64_t first_col) const {
    float totals[kEarlySums] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kEarlySums; ++i) totals[i] += __uint_as_float(bits_[step][i]);
    }
    sum_over_crew(totals);
    const Collapse collapse(p, weights, totals);
    using Packed = PackedChunk<Tile::kElementBytes>;
    const uint32_t row = tile_address + token_in_tile() * Tile::kRowBytes;
    Packed* const out = Packed::at(p.x, {token, 0, first_col});
#pragma unroll
    for (int step = 0; step < Tile::kCols / (kCrew * kChunk); ++step) {
      const int chunk = step * kCrew + crew_lane();
      const Chunk x = collapse([&](int stream) {
        return Tile::chunk_at(row + stream * kBandBytes + chunk * sizeof(Packed)).unpack(kType);
      });
      if (token < p.x.batches && first_col + chunk * kChunk < p.x.cols)
        out[chunk] = Packed::pack(kType, x);
    }
  }

 private:
  using Tile = BandTile<kType>;
  static constexpr int kSteps = kMostHeldCols / Tile::kCols / kCrew;
  static constexpr int kMostTries = 64;  // each a trip to L2
  static_assert(kTileTokens * kCrew == kBandThreads);

  GK_DEVICE bool has_all_sums() const {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kSteps * kEarlySums; ++i)
      largest = larger(largest, bits_[i / kEarlySums][i % kEarlySums]);
    return __all_sync(kAllLanes, largest != kUnwritten);
  }

  uint32_t bits_[kSteps][kEarlySums];
};

}  // namespace gk::cuda
