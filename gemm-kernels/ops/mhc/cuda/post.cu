// Mixes the streams and adds the layer's result, and the gradients of that. Each is one pass.
#include "ops/mhc/cuda/tokens.cuh"

namespace gk::cuda {
namespace {

// The sources of the next streams are the 4 streams and then `y`, with `post` as one more row of
// `comb`. Thread or lane i stands for weight i of those 5 x 4.
constexpr int kSources = kStreams + 1, kWeights = kSources * kStreams;

struct WeightPlace {
  void* data;
  DType type;
  int64_t offset;
};

GK_DEVICE WeightPlace weight_place(const Matrix& post, const Matrix& comb, int64_t token, int i) {
  const Matrix& matrix = i < kPairs ? comb : post;
  return {matrix.data, matrix.type, matrix.offset(token, i % kPairs / kStreams, i % kStreams)};
}

GK_DEVICE void load_weights(const Matrix& post, const Matrix& comb, int64_t token,
                            float (&weights)[kWeights]) {
  const WeightPlace at = weight_place(post, comb, token, threadIdx.x % 32 % kWeights);
  const float own = load_factor(at.data, at.type, at.offset);
#pragma unroll
  for (int i = 0; i < kWeights; ++i) weights[i] = __shfl_sync(kAllLanes, own, i);
}

template <class Source>
GK_DEVICE void fetch_sources(const Matrix& streams, const Matrix& y, Place at,
                             typename Source::Fetched (&fetched)[kSources]) {
#pragma unroll
  for (int i = 0; i < kStreams; ++i) fetched[i] = Source{streams}.fetch(at, i);
  fetched[kStreams] = Source{y}.fetch(at);
}

struct MixParams {
  PostProblem problem;
  Tiling tiling;
};

template <class Source>
__global__ void __launch_bounds__(kTokenThreads)
    mix_streams(const __grid_constant__ MixParams params) {
  const PostProblem& p = params.problem;
  const Place at = params.tiling.place(blockIdx.x, 0, threadIdx.x * kChunk);
  ptx::admit_successor();
  ptx::wait_for_predecessor();
  typename Source::Fetched fetched[kSources];
  fetch_sources<Source>(p.streams, p.y, at, fetched);
  float weights[kWeights];
  load_weights(p.post, p.comb, at.batch, weights);

  Chunk out[kStreams] = {};
#pragma unroll
  for (int i = 0; i < kSources; ++i) {
    const Chunk source = Source{p.streams}.unpack(fetched[i]);
#pragma unroll
    for (int j = 0; j < kStreams; ++j) add_multiple(out[j], weights[i * kStreams + j], source);
  }
  const ChunkWriter<Source::kWhole> writer(p.out, at);
#pragma unroll
  for (int j = 0; j < kStreams; ++j) store_chunk<Source>(writer, out[j], j);
}

// A block for each token, whose weights' gradients are sums over all its columns.
template <class Source>
__global__ void __launch_bounds__(kTokenThreads, 1)
    unmix_streams(const __grid_constant__ PostBackwardProblem p) {
  const int64_t token = blockIdx.x;
  ptx::wait_for_predecessor();
  float weights[kWeights], of_weights[kWeights] = {};
  load_weights(p.post, p.comb, token, weights);
  const Source grad_out{p.grad_out};
#pragma unroll 1
  for (Place at{token, 0, threadIdx.x * kChunk}; at.col < p.y.cols; at.col += kTokenCols) {
    typename Source::Fetched fetched[kSources], fetched_gradients[kStreams];
    fetch_sources<Source>(p.streams, p.y, at, fetched);
#pragma unroll
    for (int j = 0; j < kStreams; ++j) fetched_gradients[j] = grad_out.fetch(at, j);
    Chunk gradients[kStreams];
#pragma unroll
    for (int j = 0; j < kStreams; ++j) gradients[j] = grad_out.unpack(fetched_gradients[j]);
#pragma unroll
    for (int i = 0; i < kSources; ++i) {
      const Chunk source = grad_out.unpack(fetched[i]);
      Chunk of_source = {};
#pragma unroll
      for (int j = 0; j < kStreams; ++j) {
        add_multiple(of_source, weights[i * kStreams + j], gradients[j]);
        add_products(of_weights[i * kStreams + j], source, gradients[j]);
      }
      store_chunk<Source>({i < kStreams ? p.grad_streams : p.grad_y, at}, of_source, i % kStreams);
    }
  }
  const float total = sum_over_block<kTokenThreads>(of_weights);
  if (threadIdx.x >= kWeights) return;
  const WeightPlace at = weight_place(p.grad_post, p.grad_comb, token, threadIdx.x);
  store_float(at.data, at.type, at.offset, total);
}

}  // namespace

void mhc_post(const PostProblem& p, Call& call) {
  const MixParams params{p, Tiling(p.y, 1, kTokenCols)};
  with_common_source(
      [&]<class Source>(Source) {
        launch_kernel(mix_streams<Source>, {params.tiling.blocks(), kTokenThreads}, params, call);
      },
      p.streams, p.y, p.out);
}

void mhc_post_backward(const PostBackwardProblem& p, Call& call) {
  with_common_source(
      [&]<class Source>(Source) {
        launch_kernel(unmix_streams<Source>, {grid_of(p.y.batches), kTokenThreads}, p, call);
      },
      p.streams, p.y, p.grad_out, p.grad_streams, p.grad_y);
}

}  // namespace gk::cuda
