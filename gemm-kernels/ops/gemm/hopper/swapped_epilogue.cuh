// The fast epilogue of the swapped orientation. With few rows it is all latency, so what can be is
// worked out before the main loop, and the results go straight from registers to memory.
#pragma once

#include "ops/gemm/hopper/column_terms.cuh"
#include "ops/gemm/hopper/traits.cuh"
#include "ptx/mma.cuh"

namespace gk::hopper {

template <class T>
struct SwappedStore {
  static constexpr int kPartCols = 64 * T::kWarpgroups;

  ColumnTerms terms[2 * T::kParts];
  char* first;
  int64_t row_bytes;
  int rows, cols;  // in use, from this thread's first on
  DType type;
  uint32_t addends[T::kParts][T::kSums] = {};  // as `c` stores them
  const EpilogueParams& epilogue;

  GK_DEVICE SwappedStore(const EpilogueParams& params, const Tile& tile, Seat seat)
      : epilogue(params) {
    const int warp_col = tile.col + 16 * seat.warp;
    const int row = seat.lane / 8 * 2, col = warp_col + seat.lane % 8 * 2;
    first = static_cast<char*>(params.out.data) +
            2 * params.out.offset(tile.group, tile.row + row, col);
    row_bytes = 2 * params.out.row_stride;
    rows = tile.rows - row;
    cols = int(params.out.cols) - col;
    type = params.out.type;
    if (params.has_column_terms) {
#pragma unroll
      for (int i = 0; i < 2 * T::kParts; ++i) {
        terms[i] = column_terms(params, 0, tile.group,
                                warp_col + i / 2 * kPartCols + i % 2 * 8 + seat.lane / 4);
      }
    }
    if (adds()) fetch_addends(tile, seat);
    asm volatile("" : "+l"(first), "+l"(row_bytes), "+r"(rows), "+r"(cols));
  }

  GK_DEVICE bool adds() const { return T::kAddsInFragments && epilogue.c.present(); }

  GK_DEVICE void fetch_addends(const Tile& tile, Seat seat) {
    const Matrix& c = epilogue.c;
#pragma unroll
    for (int j = 0; j < T::kParts * T::kSums; ++j) {
      const int part = j / T::kSums, i = j % T::kSums, row = i / 4 * 8 + seat.lane % 4 * 2 + i % 2;
      const int col = tile.col + part * kPartCols + 16 * seat.warp + i / 2 % 2 * 8 + seat.lane / 4;
      addends[part][i] = ptx::load_or_zero<uint16_t>(
          static_cast<const uint16_t*>(c.data) + c.offset(tile.group, tile.row + row, col),
          row < tile.rows && col < c.cols);
    }
  }

  template <DType kType>
  GK_DEVICE float result(const Sums<T>& sums, int part, int i) const {
    const float value = terms[2 * part + i / 2 % 2].apply(sums[part][i]);
    return adds() ? __fmaf_rn(epilogue.beta, cuda::factor_of(kType, addends[part][i]), value)
                  : value;
  }

  // Packing a token's two weights together, then transposing, gives eight neighbouring lanes that
  // token's 16 results: one whole 32-byte sector.
  template <DType kType>
  GK_DEVICE void write_as(const Sums<T>& sums) const {
#pragma unroll
    for (int part = 0; part < T::kParts; ++part) {
#pragma unroll
      for (int j = 0; j < T::kWidth / 4; ++j) {
        const int row = j / 2 * 8 + j % 2, i = j / 2 * 4 + j % 2;
        const uint32_t pair = ptx::transpose_fragment(cuda::pack_16bit(
            kType, result<kType>(sums, part, i), result<kType>(sums, part, i + 2)));
        if (row < rows && part * kPartCols < cols) {
          *reinterpret_cast<uint32_t*>(first + row * row_bytes + 2 * part * kPartCols) = pair;
        }
      }
    }
  }

  GK_DEVICE void write(const Sums<T>& sums) const {
    type == DType::bf16 ? write_as<DType::bf16>(sums) : write_as<DType::f16>(sums);
  }
};

}  // namespace gk::hopper
