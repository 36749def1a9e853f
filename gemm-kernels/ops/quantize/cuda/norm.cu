// Norms, plain or quantised. A block takes a row, and its threads take the row's chunks in turn.
// That order depends on the row's length alone, so every layout and number of rows gives the same
// bits.
#include <type_traits>

#include "device/runtime.h"
#include "ops/quantize/cuda/computed.cuh"
#include "ops/quantize/cuda/target.cuh"
#include "ops/quantize/problem.h"
#include "ptx/cache.cuh"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

constexpr int kHeldChunks = 4;
constexpr int kMaxThreads = 512;
constexpr int64_t kBytesAhead = 4 << 20;

enum class Result { scaled_blocks, scaled_row, plain };

struct NormParams {
  NormProblem problem;
  Tiling tiling;
  uint32_t rows_ahead;
};

GK_DEVICE Chunk plus(const Chunk& first, const Chunk& second) {
  return combined(first, second, [](float a, float b) { return __fadd_rn(a, b); });
}

template <class Element>
GK_DEVICE Element* start_of_row(const Matrix& matrix, Place row, int bytes) {
  const int64_t offset = matrix.offset(row.batch, row.row, 0) * bytes;
  return reinterpret_cast<Element*>(static_cast<char*>(matrix.data) + offset);
}

// With few rows, waiting for each chunk's weights in turn would double the kernel's time.
template <DType kType>
struct ChunkAndWeights : Chunk {
  PackedChunk<size_of(kType)> weights;
};

// A thread's share of a row, residual included, kept in registers. Columns have 32 bits, since the
// kernel has few instructions to spare if it is to keep pace with memory.
template <DType kType, bool kHoldsWeights = false>
class HeldRow {
 public:
  static constexpr bool kWhole = true, kKeepsChanges = true;
  static constexpr int kBlocksPerSm = kType == DType::f32 || kHoldsWeights ? 1 : 2;

  GK_DEVICE HeldRow(const NormProblem& problem, Place row)
      : cols_(problem.x.cols),
        out_(start_of_row<char>(problem.out.values, row, size_of(problem.out.values.type))) {
    Packed given[kHeldChunks];
    fetch(problem.x, row, given);
    if constexpr (kHoldsWeights) {
      Packed weights[kHeldChunks];
      fetch(problem.weight, {}, weights);
#pragma unroll
      for (int i = 0; i < kHeldChunks; ++i) held_[i].weights = weights[i];
    }
    if (problem.residual.present()) {
      Packed added[kHeldChunks];
      fetch(problem.residual, row, added);
      Packed* sum = start_of_row<Packed>(problem.sum, row, size_of(kType));
#pragma unroll
      for (int i = 0; i < kHeldChunks; ++i) {
        given[i] = Packed::pack(kType, plus(given[i].unpack(kType), added[i].unpack(kType)));
        if (index(i) * kChunk < cols_) sum[index(i)] = given[i];
      }
    }
#pragma unroll
    for (int i = 0; i < kHeldChunks; ++i) static_cast<Chunk&>(held_[i]) = given[i].unpack(kType);
  }

  template <class Visit>
  GK_DEVICE void for_each_chunk(Visit visit) {
#pragma unroll
    for (int i = 0; i < kHeldChunks; ++i) {
      visit(held_[i], index(i) * kChunk, index(i) * kChunk < cols_ ? kChunk : 0);
    }
  }

  GK_DEVICE void store(const Matrix& out, uint32_t col, const Chunk& chunk) const {
    reinterpret_cast<PackedChunk<1>*>(out_)[col >> kChunkShift] =
        PackedChunk<1>::pack(out.type, chunk);
  }
  GK_DEVICE void store_plain(const Matrix&, uint32_t col, const Chunk& chunk) const {
    reinterpret_cast<Packed*>(out_)[col >> kChunkShift] = Packed::pack(kType, chunk);
  }

 private:
  using Packed = PackedChunk<size_of(kType)>;

  GK_DEVICE static uint32_t index(int i) { return threadIdx.x + i * blockDim.x; }

  GK_DEVICE void fetch(const Matrix& matrix, Place row, Packed (&chunks)[kHeldChunks]) const {
    const Packed* first = start_of_row<Packed>(matrix, row, size_of(kType));
#pragma unroll
    for (int i = 0; i < kHeldChunks; ++i) {
      chunks[i] = {};
      if (index(i) * kChunk < cols_) chunks[i] = first[index(i)];
    }
  }

  uint32_t cols_;
  char* out_;
  std::conditional_t<kHoldsWeights, ChunkAndWeights<kType>, Chunk> held_[kHeldChunks];
};

// The same share of a row that is too long or awkward to hold. Each pass reads it again.
template <class Source>
class RereadRow {
 public:
  static constexpr bool kWhole = Source::kWhole, kKeepsChanges = false;
  static constexpr int kBlocksPerSm = 2;

  GK_DEVICE RereadRow(const NormProblem& problem, Place row) : row_(row), source_{problem.x} {
    if (!problem.residual.present()) return;
    const Source residual = {problem.residual};
    for_each_chunk([&](const Chunk& chunk, int64_t col, int) {
      const Chunk added = residual.unpack(residual.fetch(at(col)));
      ChunkWriter<kWhole>(problem.sum, at(col)).store(plus(chunk, added));
    });
    source_ = {problem.sum};
  }

  // Every thread makes as many visits: `visit(chunk, its column, how many of its elements exist)`.
  template <class Visit>
  GK_DEVICE void for_each_chunk(Visit visit) const {
#pragma unroll 1
    for (int64_t done = 0; done < source_.matrix.cols; done += blockDim.x * kChunk) {
      const Place own = at(done + threadIdx.x * kChunk);
      Chunk chunk = source_.unpack(source_.fetch(own));
      visit(chunk, own.col, elements_at<kWhole>(source_.matrix, own));
    }
  }

  GK_DEVICE void store(const Matrix& out, int64_t col, const Chunk& chunk) const {
    ChunkWriter<kWhole>(out, at(col)).template store_as<1>(chunk);
  }
  GK_DEVICE void store_plain(const Matrix& out, int64_t col, const Chunk& chunk) const {
    ChunkWriter<kWhole>(out, at(col)).store(chunk);
  }

 private:
  GK_DEVICE Place at(int64_t col) const { return {row_.batch, row_.row, col}; }

  Place row_;
  Source source_;
};

// Of the weight or the bias, at a column that exists.
template <bool kWhole, class Column>
GK_DEVICE Chunk terms_at(const Matrix& terms, Column col) {
  if constexpr (!kWhole) {
    return StridedSource{terms}.fetch({0, 0, col});
  } else if (terms.type == DType::f32) {
    return PackedChunk<4>(static_cast<const PackedChunk<4>*>(terms.data)[col >> kChunkShift])
        .unpack(DType::f32);
  } else {
    return PackedChunk<2>(static_cast<const PackedChunk<2>*>(terms.data)[col >> kChunkShift])
        .unpack(terms.type);
  }
}

template <bool kWhole, class Column>
GK_DEVICE Chunk weights_of(const Chunk&, const Matrix& weight, Column col) {
  return terms_at<kWhole>(weight, col);
}

template <bool kWhole, class Column, DType kType>
GK_DEVICE Chunk weights_of(const ChunkAndWeights<kType>& held, const Matrix&, Column) {
  return held.weights.unpack(kType);
}

// With few rows the terms come from memory, and need not wait until the sums are known. L2 is
// coherent, so this is safe while the predecessor runs.
GK_DEVICE void prefetch_terms(const Matrix& terms) {
  constexpr int kLineBytes = 128;
  const int64_t offset = threadIdx.x * kLineBytes;
  if (!terms.present() || offset >= terms.cols * size_of(terms.type)) return;
  ptx::prefetch_to_l2(static_cast<const char*>(terms.data) + offset);
}

// A block loads nothing while it sums and stores, so too few loads would be under way. It makes up
// for that by asking for a row that a later block will take.
GK_DEVICE void prefetch_later_row(const NormParams& p) {
  const uint32_t block = blockIdx.x + p.rows_ahead;
  if (p.rows_ahead == 0 || block >= p.tiling.blocks()) return;
  const int bytes = size_of(p.problem.x.type);
  const char* row = start_of_row<char>(p.problem.x, p.tiling.place(block, 0, 0), bytes);
  if (threadIdx.x == 0) ptx::prefetch_bytes(row, p.problem.x.cols * bytes);
}

// Each use in a kernel has a number of its own, which gives it its own shared memory.
template <int kUse>
GK_DEVICE float block_sum(float value) {
  __shared__ float warp_sums[kMaxThreads / 32];
  const auto over_lanes = [&](int lanes) {
#pragma unroll
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(kAllLanes, value, distance);
    }
  };
  over_lanes(32);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  const unsigned warp = threadIdx.x % (kMaxThreads / 32);
  value = warp < blockDim.x / 32 ? warp_sums[warp] : 0.0f;
  over_lanes(kMaxThreads / 32);
  return value;
}

struct Moments {
  float mean, inverse_deviation;
};

// Centres a row that keeps changes.
template <class Row>
GK_DEVICE Moments moments_of(Row& row, const NormProblem& problem) {
  const float share = 1.0f / float(problem.x.cols);
  float mean = 0.0f, squares = 0.0f;
  if (problem.centered) {
    row.for_each_chunk([&](const Chunk& chunk, auto, int) {
#pragma unroll
      for (const float value : chunk.values) mean += value;
    });
    mean = __fmul_rn(block_sum<0>(mean), share);
    row.for_each_chunk([&](Chunk& chunk, auto, int elements) {
      if (elements == 0) return;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const float deviation = chunk.values[i] -= mean;
        if (Row::kWhole || i < elements) squares = fmaf(deviation, deviation, squares);
      }
    });
  } else {
    row.for_each_chunk([&](const Chunk& chunk, auto, int) {
#pragma unroll
      for (const float value : chunk.values) squares = fmaf(value, value, squares);
    });
  }
  return {mean, rsqrtf(fmaf(block_sum<1>(squares), share, problem.eps))};
}

template <class Row, Result kResult>
__global__ void __launch_bounds__(kMaxThreads, blocks_that_fit(Row::kBlocksPerSm))
    normalize_rows(const __grid_constant__ NormParams p) {
  constexpr bool kWhole = Row::kWhole, kScalePerRow = kResult == Result::scaled_row;
  const NormProblem& problem = p.problem;
  const QuantizeTarget target = {problem.out, kAmaxFloor, problem.power_of_two};
  ptx::admit_successor();
  if (kWhole && blockIdx.x == 0) prefetch_terms(problem.weight), prefetch_terms(problem.bias);
  const Place place = p.tiling.place(blockIdx.x, 0, 0);
  ptx::wait_for_predecessor();
  Row row(problem, place);
  if (kWhole && threadIdx.x < 32) prefetch_later_row(p);
  const Moments moments = moments_of(row, problem);

  const auto normalized = [&](const auto& given, auto col, int elements) {
    return computed_chunk<kWhole>(elements, [&] {
      Chunk chunk = given;
#pragma unroll
      for (float& value : chunk.values) {
        value =
            __fmul_rn(Row::kKeepsChanges ? value : value - moments.mean, moments.inverse_deviation);
      }
      const bool has_weight = problem.weight.present(), has_bias = problem.bias.present();
      // With a scale for each row, holding both terms at once would spill.
      if (!kScalePerRow && has_weight && has_bias) {
        const Chunk weights = weights_of<kWhole>(given, problem.weight, col);
        const Chunk biases = terms_at<kWhole>(problem.bias, col);
#pragma unroll
        for (int i = 0; i < kChunk; ++i)
          chunk.values[i] =
              fmaf(chunk.values[i], weights.values[i] + problem.weight_offset, biases.values[i]);
        return chunk;
      }
      if (has_weight) {
        chunk = combined(chunk, weights_of<kWhole>(given, problem.weight, col),
                         [&](float a, float b) { return __fmul_rn(a, b + problem.weight_offset); });
      }
      return has_bias ? plus(chunk, terms_at<kWhole>(problem.bias, col)) : chunk;
    });
  };

  const int shift = problem.out.scales.col_shift;
  float* scales = target.scale_of_block(place.batch, place.row, 0);
  if constexpr (kResult == Result::plain) {
    row.for_each_chunk([&](const auto& chunk, auto col, int elements) {
      if (elements > 0) row.store_plain(problem.out.values, col, normalized(chunk, col, elements));
    });
  } else if constexpr (kScalePerRow) {
    uint32_t amax = 0;
    row.for_each_chunk([&](auto& chunk, auto col, int elements) {
      static_cast<Chunk&>(chunk) = normalized(chunk, col, elements);
      amax = larger(amax, chunk.amax_bits());
    });
    const float scale = target.scale(block_max(amax)), inverse = 1.0f / scale;
    if (threadIdx.x == 0) *scales = scale;
    row.for_each_chunk([&](const Chunk& chunk, auto col, int elements) {
      if (elements == 0) return;
      const Chunk values = Row::kKeepsChanges ? chunk : normalized(chunk, col, elements);
      row.store(problem.out.values, col, values.times(inverse));
    });
  } else {
    const bool starts_blocks = (threadIdx.x * kChunk & ((1 << shift) - 1)) == 0;
    asm("" : "+l"(scales));  // or the compiler works it out again for each store
    row.for_each_chunk([&](const auto& given, auto col, int elements) {
      const Chunk chunk = normalized(given, col, elements);
      const float scale = target.scale(max_over_columns(chunk.amax_bits(), shift));
      if (elements == 0) return;
      if (starts_blocks) scales[(col >> shift) * problem.out.scales.col_stride] = scale;
      row.store(problem.out.values, col, chunk.times(1.0f / scale));
    });
  }
}

using Kernel = void (*)(NormParams);

template <Result kResult>
Kernel kernel_for(const NormProblem& p, bool is_short) {
  for (const Matrix* matrix : {&p.x, &p.residual, &p.sum, &p.weight, &p.bias, &p.out.values}) {
    if (matrix->present() && !has_whole_chunks(*matrix)) {
      return normalize_rows<RereadRow<StridedSource>, kResult>;
    }
  }
  const DType type = p.x.type;
  if (p.x.cols > kMaxThreads * kHeldChunks * kChunk) {
    return type == DType::f32 ? normalize_rows<RereadRow<WholeSource<4>>, kResult>
                              : normalize_rows<RereadRow<WholeSource<2>>, kResult>;
  }
  if (is_short && p.weight.type == type && type != DType::f32) {
    return type == DType::f16 ? normalize_rows<HeldRow<DType::f16, true>, kResult>
                              : normalize_rows<HeldRow<DType::bf16, true>, kResult>;
  }
  return type == DType::f32   ? normalize_rows<HeldRow<DType::f32>, kResult>
         : type == DType::f16 ? normalize_rows<HeldRow<DType::f16>, kResult>
                              : normalize_rows<HeldRow<DType::bf16>, kResult>;
}

}  // namespace

void quantize_norm(const NormProblem& problem, Call& call) {
  const Matrix& x = problem.x;
  const int64_t warps = ceil_div<int64_t>(x.cols, 32 * kHeldChunks * kChunk);
  const unsigned threads = smaller<int64_t>(32 * warps, kMaxThreads);
  const Tiling tiling(x.batches, x.rows, 1, 1, 1);
  const bool is_short = tiling.blocks() <= unsigned(device_facts(call.device).sms);
  const Scales& scales = problem.out.scales;
  const Kernel kernel = !scales.present() ? kernel_for<Result::plain>(problem, is_short)
                        : scales.col_shift == kWholeAxis
                            ? kernel_for<Result::scaled_row>(problem, is_short)
                            : kernel_for<Result::scaled_blocks>(problem, is_short);
  const uint32_t rows_ahead =
      problem.residual.present() ? 0 : kBytesAhead / (x.cols * size_of(x.type));
  launch_kernel(kernel, {tiling.blocks(), threads, is_short ? kRoomForSuccessor : 0},
                NormParams{problem, tiling, rows_ahead}, call);
}

}  // namespace gk::cuda
