// The gradients of `mhc_pre`: through the collapse, the gates and the projection, a kernel each.
// A last one adds up the parameters' gradients in a fixed order.
#include "ops/mhc/cuda/panels.cuh"

namespace gk::cuda {
namespace {

constexpr int kGateThreads = 32;
constexpr int kTokens = 8;  // of a tile
constexpr int kSumThreads = 256;
static_assert(2 * kPanelThreads == kPanelCols, "a thread has two columns of its panel");

struct Params {
  PreBackwardProblem problem;
  Panels panels;
  bool writes_pairs;   // of `grad_streams`
  float* of_pre;       // [T, 4]
  float* divisors;     // [divisor_count, T]
  StreamTerms* terms;  // [T]
  float* of_weights;   // [27, T]
  float* of_fn;        // [walkers, 4, 24, D]
};

// A block for each token.
template <int kBytes>
__global__ void __launch_bounds__(kTokenThreads)
    through_collapse(const __grid_constant__ Params p) {
  const Matrix& matrix = p.problem.streams;
  const WholeSource<kBytes> streams{matrix}, grad_x{p.problem.grad_x};
  ptx::wait_for_predecessor();
  float of_pre[kStreams] = {};
  Place at{blockIdx.x, 0, threadIdx.x * kChunk};
#pragma unroll 1
  for (; at.col + kChunk <= matrix.cols; at.col += kTokenCols) {
    PackedChunk<kBytes> fetched[kStreams];
#pragma unroll
    for (int i = 0; i < kStreams; ++i) fetched[i] = streams.fetch(at, i);
    const Chunk gradient = grad_x.unpack(grad_x.fetch(at));
#pragma unroll
    for (int i = 0; i < kStreams; ++i)
      add_products(of_pre[i], streams.unpack(fetched[i]), gradient);
  }
  if (at.col < matrix.cols) {
    const Chunk gradient = StridedSource{p.problem.grad_x}.fetch(at);
#pragma unroll
    for (int i = 0; i < kStreams; ++i)
      add_products(of_pre[i], StridedSource{matrix}.fetch(at, i), gradient);
  }
  const float total = sum_over_block<kTokenThreads>(of_pre);
  if (threadIdx.x < kStreams) p.of_pre[at.batch * kStreams + threadIdx.x] = total;
}

// A thread for each token.
__global__ void __launch_bounds__(kGateThreads, 1)
    through_all_gates(const __grid_constant__ Params p) {
  __shared__ GateWeights weights;
  const int64_t tokens = p.problem.streams.batches;
  const int64_t token = int64_t{blockIdx.x} * kGateThreads + threadIdx.x;
  ptx::wait_for_predecessor();
  load_gate_weight(weights, p.problem.gating, threadIdx.x);
  __syncthreads();
  if (token >= tokens) return;
  const TokenGradient gradient = through_gates(
      p.problem, weights, token, p.of_pre + token * kStreams, p.divisors + token, tokens);
  p.terms[token] = gradient.terms;
#pragma unroll
  for (int i = 0; i < GateWeights::kCount; ++i)
    p.of_weights[i * tokens + token] = gradient.of_weights.values[i];
}

// Two neighbouring elements of a row.
template <int kBytes>
struct alignas(2 * kBytes) Pair {
  uint32_t words[kBytes / 2];

  GK_DEVICE static Pair pack(DType type, float2 values) {
    if constexpr (kBytes == 2) {
      return {pack_16bit(type, values.x, values.y)};
    } else {
      return {__float_as_uint(values.x), __float_as_uint(values.y)};
    }
  }

  GK_DEVICE float2 unpack(DType type) const {
    if constexpr (kBytes == 2) {
      return {factor_of(type, words[0] & 0xffff), factor_of(type, words[0] >> 16)};
    } else {
      return {__uint_as_float(words[0]), __uint_as_float(words[1])};
    }
  }
};

template <DType kType>
struct Stage {
  static constexpr int kBytes = size_of(kType), kRowBytes = kPanelCols * kBytes;
  static constexpr int kCount = kPanelStages<kBytes>;

  Pair<kBytes> streams[kTokens][kPanelThreads], grad_x[kTokens][kPanelThreads];
  StreamTerms terms[kTokens];
};

GK_DEVICE int tokens_in_tile(const Params& p, int64_t tile) {
  return smaller<int64_t>(p.problem.streams.batches - tile * kTokens, kTokens);
}

GK_DEVICE void copy_terms(const Params& p, uint32_t address, int64_t tile) {
  const uint32_t byte = threadIdx.x * 16;
  if (byte >= tokens_in_tile(p, tile) * sizeof(StreamTerms)) return;
  const char* first = reinterpret_cast<const char*>(p.terms + tile * kTokens);
  ptx::copy_vector_async(address + byte, first + byte, 16);
}

// Gives the streams' gradient, and each walker's share of that of `fn`, from one read.
template <DType kType>
__global__ void __launch_bounds__(kPanelThreads, 1)
    through_projection(const __grid_constant__ Params p) {
  using S = Stage<kType>;
  using Stored = Pair<S::kBytes>;
  const Matrix &fn = p.problem.fn, &out = p.problem.grad_streams;
  const int stream = p.panels.stream();
  const int64_t col = p.panels.first_col() + 2 * threadIdx.x;
  const bool has_first = col < out.cols, has_second = col + 1 < out.cols;
  const PanelLoader<S::kBytes, kTokens, S::kRowBytes> streams(p.problem.streams, stream,
                                                              p.panels.first_col()),
      grad_x(p.problem.grad_x, 0, p.panels.first_col());
  ptx::wait_for_predecessor();

  float2 weights[kMixes], of_fn[kMixes] = {};
  const auto load = [&](uint32_t address, int64_t tile) {
    streams.copy(address + offsetof(S, streams), tile);
    grad_x.copy(address + offsetof(S, grad_x), tile);
    copy_terms(p, address + offsetof(S, terms), tile);
  };
  const auto load_weights_as = [&](DType type) {
#pragma unroll
    for (int mix = 0; mix < kMixes; ++mix) {
      const int64_t first = fn.offset(stream, mix, col);
      weights[mix] = {has_first ? load_factor(fn.data, type, first) : 0.0f,
                      has_second ? load_factor(fn.data, type, first + fn.col_stride) : 0.0f};
    }
  };
  const auto load_weights = [&] {
    if (fn.type == DType::f32) return load_weights_as(DType::f32);
    load_weights_as(fn.type == DType::bf16 ? DType::bf16 : DType::f16);
  };
  const auto use = [&](uint32_t address, int64_t tile) {
    const S& stage = ptx::shared_at<S>(address);
    const int count = has_first ? tokens_in_tile(p, tile) : 0;
    int64_t offset = out.offset(tile * kTokens, stream, col);
#pragma unroll 2
    for (int i = 0; i < count; ++i, offset += out.batch_stride) {
      const StreamTerms& terms = stage.terms[i];
      const float2 value = stage.streams[i][threadIdx.x].unpack(kType);
      const float2 of_x = stage.grad_x[i][threadIdx.x].unpack(kType);
      float2 sum = {terms.of_norm * value.x, terms.of_norm * value.y};
#pragma unroll
      for (int mix = 0; mix < kMixes; ++mix) {
        const float factor = terms.of_products[mix];
        sum = {fmaf(factor, weights[mix].x, sum.x), fmaf(factor, weights[mix].y, sum.y)};
        of_fn[mix] = {fmaf(factor, value.x, of_fn[mix].x), fmaf(factor, value.y, of_fn[mix].y)};
      }
      sum = {fmaf(terms.pre[stream], of_x.x, sum.x), fmaf(terms.pre[stream], of_x.y, sum.y)};
      if (p.writes_pairs) {
        static_cast<Stored*>(out.data)[offset >> 1] = Stored::pack(kType, sum);
      } else {
        store_float(out.data, kType, offset, sum.x);
        if (has_second) store_float(out.data, kType, offset + out.col_stride, sum.y);
      }
    }
  };
  walk_tiles<S::kCount, sizeof(S)>(p.panels, load, load_weights, use);

  float* share =
      p.of_fn + (int64_t{p.panels.walker()} * kStreams + stream) * kMixes * out.cols + col;
#pragma unroll
  for (int mix = 0; mix < kMixes; ++mix, share += out.cols) {
    if (has_first) share[0] = of_fn[mix].x;
    if (has_second) share[1] = of_fn[mix].y;
  }
}

GK_DEVICE void add_up_gate_weight(const Params& p, int index) {
  const int64_t tokens = p.problem.streams.batches;
  float sum[1] = {};
  for (int64_t token = threadIdx.x; token < tokens; token += kSumThreads)
    sum[0] += p.of_weights[index * tokens + token];
  const float total = sum_over_block<kSumThreads>(sum);
  const Matrix& out = index < kMixes ? p.problem.grad_base : p.problem.grad_scale;
  if (threadIdx.x == 0) store_float(out.data, out.type, index % kMixes * out.col_stride, total);
}

// A block for each of `base` and `scale`, and then a thread for each element of `fn`.
__global__ void __launch_bounds__(kSumThreads) add_up_shares(const __grid_constant__ Params p) {
  constexpr int kRows = kStreams * kMixes;
  ptx::wait_for_predecessor();
  if (blockIdx.x < GateWeights::kCount) return add_up_gate_weight(p, blockIdx.x);
  const Matrix& out = p.problem.grad_fn;
  const uint32_t block = blockIdx.x - GateWeights::kCount, row = block % kRows;
  const int64_t col = int64_t{block / kRows} * kSumThreads + threadIdx.x;
  if (col >= out.cols) return;
  float sum = 0.0f;
  for (int64_t walker = 0; walker < p.panels.walkers; ++walker)
    sum += p.of_fn[(walker * kRows + row) * out.cols + col];
  store_float(out.data, out.type, out.offset(row / kMixes, row % kMixes, col), sum);
}

template <DType kType>
void pre_backward_as(PreBackwardProblem problem, Call& call) {
  using S = Stage<kType>;
  constexpr size_t kSharedBytes = S::kCount * sizeof(S);
  const int64_t tokens = problem.streams.batches, cols = problem.streams.cols;
  problem.streams = with_aligned_rows(problem.streams, call);
  problem.grad_x = with_aligned_rows(problem.grad_x, call);
  const Panels panels(problem.streams, kTokens, call);
  const Params p{problem,
                 panels,
                 has_whole_pieces(problem.grad_streams, 2 * S::kBytes),
                 take_array<float>(call, tokens * kStreams),
                 take_array<float>(call, tokens * divisor_count(problem.gating.rounds)),
                 take_array<StreamTerms>(call, tokens),
                 take_array<float>(call, tokens * GateWeights::kCount),
                 take_array<float>(call, panels.walkers * kStreams * kMixes * cols)};
  if (tokens > 0) {
    launch_kernel(through_collapse<S::kBytes>, {grid_of(tokens), kTokenThreads}, p, call);
    launch_kernel(through_all_gates,
                  {grid_of(ceil_div<int64_t>(tokens, kGateThreads)), kGateThreads}, p, call);
  }
  if (panels.walkers > 0)
    launch_kernel(through_projection<kType>, {panels.blocks(), kPanelThreads, kSharedBytes}, p,
                  call);
  const int64_t fn_blocks = kStreams * kMixes * ceil_div<int64_t>(cols, kSumThreads);
  launch_kernel(add_up_shares, {grid_of(GateWeights::kCount + fn_blocks), kSumThreads}, p, call);
}

}  // namespace

void mhc_pre_backward(const PreBackwardProblem& problem, Call& call) {
  if (problem.streams.type == DType::bf16) return pre_backward_as<DType::bf16>(problem, call);
  if (problem.streams.type == DType::f16) return pre_backward_as<DType::f16>(problem, call);
  pre_backward_as<DType::f32>(problem, call);
}

}  // namespace gk::cuda
