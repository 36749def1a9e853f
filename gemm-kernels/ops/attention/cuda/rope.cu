// Norms and rotates heads, and writes them to the result or to a cache. A few neighbouring lanes
// take one head of one token: first come the queries, then the keys, then the values.
#include "device/chunk.cuh"
#include "device/collective.cuh"
#include "device/runtime.h"
#include "ops/attention/cuda/heads.cuh"
#include "ptx/cache.cuh"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

constexpr int kThreads = 128;

struct RopeParams : RopeProblem {
  Tiling tiling;
  int lane_shift;
};

// These two read a piece of a row, which `offset` finds in `matrix`.
template <DType kType>
struct Chunks {
  static constexpr int kWidth = kChunk;

  GK_DEVICE static Chunk load(const Matrix& matrix, int64_t offset, int col) {
    using Packed = PackedChunk<size_of(kType)>;
    const char* address = static_cast<const char*>(matrix.data) + (offset + col) * size_of(kType);
    return Packed(*reinterpret_cast<const Packed*>(address)).unpack(kType);
  }
};

struct Singles {
  static constexpr int kWidth = 1;

  GK_DEVICE static Chunk load(const Matrix& matrix, int64_t offset, int col) {
    return {load_factor(matrix.data, matrix.type, offset + col * matrix.col_stride)};
  }
};

GK_DEVICE const char* address_of(const Matrix& matrix, int64_t offset) {
  return static_cast<const char*>(matrix.data) + offset * size_of(matrix.type);
}

template <class Values>
struct NormedHead {
  const Matrix &given, &weight;
  int64_t offset;
  float weight_offset, factor = 1.0f;

  GK_DEVICE void measure(int lanes, float eps) {
    float squares = 0.0f;
    const int own = threadIdx.x & (lanes - 1), end = weight.present() ? given.cols : 0;
    for (int col = own * Values::kWidth; col < end; col += lanes * Values::kWidth) {
      const Chunk chunk = Values::load(given, offset, col);
#pragma unroll
      for (int i = 0; i < Values::kWidth; ++i)
        squares = fmaf(chunk.values[i], chunk.values[i], squares);
    }
    const uint32_t team = kAllLanes >> (32 - lanes) << (threadIdx.x % 32 - own);
    for (int distance = 1; distance < lanes; distance *= 2)
      squares += __shfl_xor_sync(team, squares, distance);
    factor = rsqrtf(__fdividef(squares, given.cols) + eps);
  }

  GK_DEVICE Chunk at(int col) const {
    Chunk chunk = Values::load(given, offset, col);
    if (!weight.present()) return chunk;
    const Chunk weights = Values::load(weight, 0, col);
#pragma unroll
    for (int i = 0; i < Values::kWidth; ++i)
      chunk.values[i] *= factor * (weights.values[i] + weight_offset);
    return chunk;
  }
};

// `col` is within the rotated part.
template <class Angles, class Head>
GK_DEVICE Chunk rotated(const Rotation& how, const Head& head, int64_t position, int col) {
  constexpr int kWidth = Angles::kWidth;
  const int half = how.cos.cols;
  const bool pairs_within = kWidth > 1 && how.interleaved;
  const bool is_second = how.interleaved ? col % 2 : col >= half;
  const int angle = how.interleaved ? col / 2 / kWidth * kWidth : is_second ? col - half : col;
  const int distance = pairs_within ? 0 : how.interleaved ? 1 : half;
  const bool exists = how.has(position);
  if (!exists) position = 0;
  const Chunk cos = Angles::load(how.cos, how.cos.offset(0, position, 0), angle);
  const Chunk sin = Angles::load(how.sin, how.sin.offset(0, position, 0), angle);
  const Chunk own = head.at(col), other = head.at(is_second ? col - distance : col + distance);
  Chunk result = {};
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const auto of_pair = [&](const Chunk& angles) {
      if (!pairs_within) return angles.values[i];
      return col & kWidth ? angles.values[kWidth / 2 + i / 2] : angles.values[i / 2];
    };
    const float partner = pairs_within ? other.values[i ^ 1] : other.values[i];
    const bool adds = pairs_within ? i % 2 : is_second;
    const float value =
        fmaf(own.values[i], of_pair(cos), (adds ? partner : -partner) * of_pair(sin));
    result.values[i] = exists ? value : NAN;
  }
  return result;
}

template <class Values, class Angles>
__global__ void __launch_bounds__(kThreads, 1) prepare_heads(const __grid_constant__ RopeParams p) {
  constexpr int kWidth = Values::kWidth;
  ptx::admit_successor();
  __syncthreads_or(ptx::touch_argument<sizeof p, kThreads / 32>(&p, threadIdx.x / 32));
  const AppendProblem& append = p.append;
  const Sequences& sequences = append.sequences;
  const Tokens& positions = p.rotation.positions;
  auto [outer, token, head] = p.tiling.place(blockIdx.x, 0, threadIdx.x >> p.lane_shift);
  const bool is_query = head < p.q.heads();
  if (!is_query) head -= p.q.heads();
  const bool is_value = !is_query && head >= append.k.heads();
  if (is_value) head -= append.k.heads();
  const Tokens& given = is_query ? p.q : is_value ? append.v : append.k;
  const Cache& cache = is_value ? append.v_cache : append.k_cache;
  const int lanes = 1 << p.lane_shift, first_col = (threadIdx.x & (lanes - 1)) * kWidth;
  NormedHead<Values> normed = {given.first,
                               p.norm_weights[is_query   ? 0
                                              : is_value ? 2
                                                         : 1],
                               given.offset(outer, token, head), p.weight_offset};
  const bool has_columns = head < given.heads() && first_col < given.size();
  ptx::wait_for_predecessor();
  if (head >= given.heads()) return;

  // Or each of these would be asked for only when the one before it has come.
  if (has_columns && kWidth > 1) {
    ptx::prefetch_to_l1(address_of(given.first, normed.offset + first_col));
    if (normed.weight.present()) ptx::prefetch_to_l1(address_of(normed.weight, first_col));
  }
  const int64_t own_position = positions.offset(outer, token, 0);
  if (positions.present()) ptx::prefetch_to_l1(address_of(positions.first, own_position));
  Sequences::Standing standing = {0, token};
  if (append.k.present()) standing = sequences.standing_of(outer, token);
  const int64_t position =
      positions.present() ? load_index_at(positions.first, own_position) : standing.position;
  const int rotated_cols = is_value ? 0 : 2 * p.rotation.cos.cols;
  if (first_col < rotated_cols / 2 && p.rotation.has(position)) {
    for (const Matrix* table : {&p.rotation.cos, &p.rotation.sin})
      ptx::prefetch_to_l1(address_of(*table, table->offset(0, position, first_col)));
  }
  const int64_t slot = is_query ? 0 : sequences.slot_of(standing.sequence, standing.position);
  if (slot < 0) return;
  const float scale = is_query ? 1.0f : element_or(cache.scales, head, 1.0f);
  const Matrix out =
      is_query ? p.out.head_at(p.out.offset(outer, token, head)) : cache.values.head_of(slot, head);
  normed.measure(lanes, p.eps);

  for (int col = first_col; col < given.size(); col += lanes * kWidth) {
    Chunk chunk =
        col < rotated_cols ? rotated<Angles>(p.rotation, normed, position, col) : normed.at(col);
    if (!is_query && (cache.scales.present() || is_fp8(out.type))) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) chunk.values[i] = cache.stored(chunk.values[i], scale);
    }
    if constexpr (kWidth == 1) {
      set_element(out, col, chunk.values[0]);
    } else {
      ChunkWriter<true>(out, {0, 0, col}).store(chunk);
    }
  }
}

bool has_whole_chunks(const Tokens& tokens) {
  return !tokens.present() ||
         (cuda::has_whole_chunks(tokens.first) && tokens.outer_stride % kChunk == 0);
}

using Kernel = void (*)(RopeParams);

template <DType kType>
Kernel kernel_for_chunks(const RopeProblem& p) {
  for (const Matrix* matrix :
       {&p.q.first, &p.append.k.first, &p.append.v.first, &p.norm_weights[0], &p.norm_weights[1]}) {
    if (matrix->present() && matrix->type != kType) return nullptr;
  }
  for (const Tokens& tokens :
       {p.q, p.out, p.append.k, p.append.v, p.append.k_cache.values, p.append.v_cache.values,
        Tokens{p.norm_weights[0]}, Tokens{p.norm_weights[1]}, Tokens{p.rotation.cos},
        Tokens{p.rotation.sin}}) {
    if (!has_whole_chunks(tokens)) return nullptr;
  }
  const DType angles = p.rotation.cos.type;
  if (angles == DType::f32) return prepare_heads<Chunks<kType>, Chunks<DType::f32>>;
  if (angles == kType || angles == DType::none) return prepare_heads<Chunks<kType>, Chunks<kType>>;
  return nullptr;
}

}  // namespace

void rope(const RopeProblem& p, Call& call) {
  Kernel kernel = kernel_for_chunks<DType::bf16>(p);
  if (!kernel) kernel = kernel_for_chunks<DType::f16>(p);
  const int64_t size = larger(p.q.size(), larger(p.append.k.size(), p.append.v.size()));
  if (size > INT32_MAX / 2)
    throw Error(Fault::unsupported, "a head on CUDA has under 2^30 elements");
  int lane_shift = 0;
  while (lane_shift < 5 && (kernel ? kChunk : 1) << lane_shift < size) ++lane_shift;
  const Tokens& model = p.tokens();
  const Tiling tiling(model.outer, model.first.batches, p.heads(), 1, kThreads >> lane_shift);
  const bool is_short = tiling.blocks() <= unsigned(4 * device_facts(call.device).sms);
  launch_kernel(kernel ? kernel : prepare_heads<Singles, Singles>,
                {tiling.blocks(), kThreads, is_short ? kRoomForSuccessor : 0},
                RopeParams{p, tiling, lane_shift}, call);
}

}  // namespace gk::cuda
