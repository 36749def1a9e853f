#include "device/copy.h"
#include "device/layout.h"
#include "device/runtime.h"
#include "device/tiling.cuh"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

constexpr int kThreads = 256;

// A thread writes 16 bytes of a row at a time, and a transposing one reads 8 bytes of a column.
template <class T>
constexpr int kRun = 16 / sizeof(T);
template <class T>
constexpr int kDepth = 8 / sizeof(T);

struct CopyParams {
  Matrix source, target;
  Tiling tiling;
  bool aligned_columns;
};

// `element(i)` gives the run's `i`th element.
template <class T, class Element>
GK_DEVICE void write_run(const Matrix& target, Place at, Element element) {
  constexpr int kPerWord = 4 / sizeof(T);
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kRun<T>; ++i) {
    words[i / kPerWord] |= uint32_t{element(i)} << (i % kPerWord * 8 * sizeof(T));
  }
  T* address = static_cast<T*>(target.data) + target.offset(at.batch, at.row, at.col);
  *reinterpret_cast<uint4*>(address) = make_uint4(words[0], words[1], words[2], words[3]);
}

template <class T>
GK_DEVICE void gather_run(const CopyParams& p, Place at) {
  const T* first = static_cast<const T*>(p.source.data) + p.source.offset(at.batch, at.row, at.col);
  const int count = smaller<int64_t>(p.source.cols - at.col, kRun<T>);
  write_run<T>(p.target, at,
               [&](int i) { return i < count ? first[i * p.source.col_stride] : T{}; });
}

// A tile has 8 rows of 32 runs.
template <class T>
__global__ void __launch_bounds__(kThreads) copy_rows(const CopyParams p) {
  const Place at = p.tiling.place(blockIdx.x, threadIdx.x / 32, threadIdx.x % 32 * kRun<T>);
  ptx::wait_for_predecessor();
  if (at.row < p.source.rows && at.col < p.source.cols) gather_run<T>(p, at);
}

// Transposes in registers. A warp reads and writes pieces of 64 bytes, and a tile has 16 x 16
// threads.
template <class T>
__global__ void __launch_bounds__(kThreads) copy_columns(const CopyParams p) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Place at = p.tiling.place(blockIdx.x, (warp % 2 * 8 + lane % 8) * kDepth<T>,
                            (warp / 2 * 4 + lane / 8) * kRun<T>);
  ptx::wait_for_predecessor();
  if (at.col >= p.source.cols) return;
  const int64_t end_row = at.row + kDepth<T>;
  if (!p.aligned_columns || end_row > p.source.rows || at.col + kRun<T> > p.source.cols) {
#pragma unroll 1
    for (; at.row < smaller(end_row, p.source.rows); ++at.row) gather_run<T>(p, at);
    return;
  }
  const T* first = static_cast<const T*>(p.source.data) + p.source.offset(at.batch, at.row, at.col);
  uint64_t columns[kRun<T>];
#pragma unroll
  for (int i = 0; i < kRun<T>; ++i) {
    columns[i] = *reinterpret_cast<const uint64_t*>(first + i * p.source.col_stride);
  }
#pragma unroll
  for (int row = 0; row < kDepth<T>; ++row) {
    write_run<T>(p.target, {at.batch, at.row + row, at.col},
                 [&](int i) { return static_cast<T>(columns[i] >> (row * 8 * sizeof(T))); });
  }
}

template <class T>
void copy(const Matrix& source, const Matrix& target, const Call& call) {
  const bool by_columns = source.rows > 1 && source.row_stride < source.col_stride;
  const Tiling tiling = by_columns ? Tiling(source, 16 * kDepth<T>, 16 * kRun<T>)
                                   : Tiling(source, kThreads / 32, 32 * kRun<T>);
  launch_kernel(by_columns ? copy_columns<T> : copy_rows<T>, {tiling.blocks(), kThreads},
                CopyParams{source, target, tiling, has_aligned_rows(transposed(source), 8)}, call);
}

}  // namespace

Matrix packed_copy(const Matrix& source, Call& call) {
  const Matrix target = take_matrix(source.type, source.batches, source.rows, source.cols, call);
  if (source.batches == 0 || source.rows == 0 || source.cols == 0) return target;
  const int bytes = size_of(source.type);
  (bytes == 1 ? copy<uint8_t> : bytes == 2 ? copy<uint16_t> : copy<uint32_t>)(source, target, call);
  return target;
}

}  // namespace gk::cuda
