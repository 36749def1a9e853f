// Gives each block of a flat grid one tile of a stack of matrices.
#pragma once

#include <string>

#include "core/divisor.h"
#include "core/error.h"
#include "core/matrix.h"

namespace gk::cuda {

// Leaves room below 2^31 for a kernel's extra blocks.
inline constexpr int64_t kMaxBlocks = 2'000'000'000;

// Dynamic shared memory for a short kernel that needs none: it makes `launch_kernel` set the SM up
// for a product, which can then start beside it. Streaming kernels need that memory as L1.
inline constexpr size_t kRoomForSuccessor = 16;

// For launch bounds that were chosen on Hopper. Later GPUs' code needs a few more registers.
constexpr int blocks_that_fit(int on_hopper) {
#if __CUDA_ARCH__ >= 1000
  return larger(on_hopper - 1, 1);
#else
  return on_hopper;
#endif
}

// For a kernel whose registers ptxas chooses well up to Hopper, but too few for later GPUs.
constexpr int blocks_after_hopper([[maybe_unused]] int blocks) {
#if __CUDA_ARCH__ >= 1000
  return blocks;
#else
  return 0;
#endif
}

struct Place {
  int64_t batch, row, col;
};

// Tiles run along a row first. No size may be 0.
class Tiling {
 public:
  Tiling() = default;
  Tiling(int64_t batches, int64_t rows, int64_t cols, uint32_t tile_rows, uint32_t tile_cols)
      : tile_rows_(tile_rows), tile_cols_(tile_cols) {
    const int64_t row_tiles = ceil_div<int64_t>(rows, tile_rows);
    const int64_t col_tiles = ceil_div<int64_t>(cols, tile_cols);
    if (static_cast<double>(batches) * row_tiles * col_tiles > kMaxBlocks) {
      throw Error(Fault::unsupported, "a tensor of " + std::to_string(batches) + " x " +
                                          std::to_string(rows) + " x " + std::to_string(cols) +
                                          " is too large for one launch; split the call");
    }
    blocks_ = batches * row_tiles * col_tiles;
    row_tiles_ = Divisor(row_tiles);
    col_tiles_ = Divisor(col_tiles);
  }
  Tiling(const Matrix& matrix, uint32_t tile_rows, uint32_t tile_cols)
      : Tiling(matrix.batches, matrix.rows, matrix.cols, tile_rows, tile_cols) {}

  GK_HOST_DEVICE uint32_t blocks() const { return blocks_; }

  // The element `row`, `col` of a block's tile.
  GK_DEVICE Place place(uint32_t block, uint32_t row, uint32_t col) const {
    const uint32_t strip = col_tiles_.quotient(block);
    return {row_tiles_.quotient(strip), int64_t{row_tiles_.remainder(strip)} * tile_rows_ + row,
            int64_t{col_tiles_.remainder(block)} * tile_cols_ + col};
  }

 private:
  uint32_t blocks_ = 0, tile_rows_ = 0, tile_cols_ = 0;
  Divisor row_tiles_, col_tiles_;
};

}  // namespace gk::cuda
