// For the backward pass. A panel is 512 columns of one stream. A block keeps a panel's part of `fn`
// in registers, and tiles of tokens pass through a ring in shared memory.
#pragma once

#include "ops/mhc/cuda/tokens.cuh"
#include "ptx/shared.cuh"

namespace gk::cuda {

inline constexpr int kPanelThreads = 256, kPanelWarps = kPanelThreads / 32, kPanelCols = 512;

// For elements of `kBytes`. Either ring fits the GPUs with the least shared memory.
template <int kBytes>
inline constexpr int kPanelStages = kBytes == 2 ? 4 : 2;

// The blocks of one panel are its walkers. They take its tiles in turn, so that the whole grid
// moves through the tokens from first to last.
struct Panels {
  int64_t count, tiles, walkers;

  Panels(const Matrix& streams, int tile_tokens, const Call& call)
      : count(kStreams * ceil_div<int64_t>(streams.cols, kPanelCols)),
        tiles(ceil_div<int64_t>(streams.batches, tile_tokens)) {
    const int64_t resident = device_facts(call.device).sms;
    walkers = count == 0 ? 0 : smaller(larger<int64_t>(resident / count, 1), tiles);
  }

  uint32_t blocks() const { return grid_of(count * walkers); }

  GK_DEVICE uint32_t panel() const { return blockIdx.x % uint32_t(count); }
  GK_DEVICE uint32_t walker() const { return blockIdx.x / uint32_t(count); }
  GK_DEVICE int stream() const { return panel() % kStreams; }
  GK_DEVICE int64_t first_col() const { return int64_t{panel() / kStreams} * kPanelCols; }
};

// Copies a panel's columns of one row of `kTokens` tokens, with zeros for what does not exist.
template <int kBytes, int kTokens, int kRowBytes>
class PanelLoader {
 public:
  GK_DEVICE PanelLoader(const Matrix& matrix, int row, int64_t first_col) : matrix_(matrix) {
    const int64_t col = first_col + threadIdx.x % kVectors * (16 / kBytes);
    bytes_ = larger<int64_t>(smaller<int64_t>((matrix.cols - col) * kBytes, 16), 0);
    first_ =
        static_cast<const char*>(matrix.data) + matrix.offset(0, row, bytes_ ? col : 0) * kBytes;
  }

  GK_DEVICE void copy(uint32_t address, int64_t tile) const {
    address += threadIdx.x / kVectors * kRowBytes + threadIdx.x % kVectors * 16;
#pragma unroll
    for (int down = 0; down < kTokens; down += kPanelThreads / kVectors) {
      const int64_t token = tile * kTokens + threadIdx.x / kVectors + down;
      const bool exists = token < matrix_.batches;
      const char* source = first_ + (exists ? token : 0) * (matrix_.batch_stride * kBytes);
      ptx::copy_vector_async(address + down * kRowBytes, source, exists ? bytes_ : 0);
    }
  }

 private:
  static constexpr int kVectors = kPanelCols * kBytes / 16;

  const Matrix& matrix_;
  const char* first_;
  int bytes_;
};

// Calls `load(address, tile)` ahead of `use(address, tile)` for each of this walker's tiles, with
// a barrier before each use. `prepare` runs once, while the first copies are in flight.
template <int kStages, int kStageBytes, class Load, class Prepare, class Use>
GK_DEVICE void walk_tiles(const Panels& panels, Load load, Prepare prepare, Use use) {
  const auto address = [](uint32_t turn) {
    return ptx::dynamic_shared() + turn % kStages * kStageBytes;
  };
  const auto start = [&](uint32_t turn, int64_t tile) {
    if (tile < panels.tiles) load(address(turn), tile);
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int turn = 0; turn < kStages - 1; ++turn)
    start(turn, panels.walker() + turn * panels.walkers);
  prepare();
  uint32_t turn = 0;
#pragma unroll 1
  for (int64_t tile = panels.walker(); tile < panels.tiles; tile += panels.walkers, ++turn) {
    ptx::wait_for_copies_but<kStages - 2>();
    __syncthreads();
    start(turn + kStages - 1, tile + (kStages - 1) * panels.walkers);
    use(address(turn), tile);
  }
}

}  // namespace gk::cuda
