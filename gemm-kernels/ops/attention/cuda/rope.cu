// Norms and rotates heads, and writes them to the result or to a cache. A thread takes one piece of
// one head. Within a token first come the queries, then the keys, then the values.
#include <bit>

#include "device/chunk.cuh"
#include "device/collective.cuh"
#include "device/rehearsal.cuh"
#include "device/runtime.h"
#include "ops/attention/cuda/heads.cuh"
#include "ops/attention/cuda/indices.cuh"

namespace gk::cuda {
namespace {

constexpr int kThreads = 128;

struct RopeParams : RopeProblem {
  Tiling tiling;
  Divisor by_lanes;  // of a head: a power of two, or whole warps
  int lanes;
  bool rehearses;
};

// These two read a piece in two steps, so that all of a thread's loads are under way together.
template <DType kType>
struct Chunks {
  static constexpr int kWidth = kChunk;
  using Fetched = PackedChunk<size_of(kType)>;

  GK_DEVICE static Fetched fetch(const Matrix& matrix, int64_t offset, int col, bool wanted) {
    const char* address = static_cast<const char*>(matrix.data) + (offset + col) * size_of(kType);
    Fetched fetched = {};
    if (wanted) fetched = *reinterpret_cast<const Fetched*>(address);
    return fetched;
  }
  GK_DEVICE static Chunk unpack(const Fetched& fetched) { return fetched.unpack(kType); }
};

struct Singles {
  static constexpr int kWidth = 1;

  GK_DEVICE static float fetch(const Matrix& matrix, int64_t offset, int col, bool wanted) {
    return wanted ? load_factor(matrix.data, matrix.type, offset + col * matrix.col_stride) : 0.0f;
  }
  GK_DEVICE static Chunk unpack(float value) { return {value}; }
};

// Where a piece finds its partner and its angles.
template <int kWidth>
struct Pairing {
  bool turns, is_within, is_second;
  int col, partner, angle;

  GK_DEVICE Pairing(const Rotation& how, int own, bool may_turn) : col(own) {
    const int half = how.cos.cols;
    turns = may_turn && col < 2 * half;
    is_within = kWidth > 1 && how.interleaved;
    is_second = how.interleaved ? col % 2 : col >= half;
    angle = how.interleaved ? col / 2 / kWidth * kWidth : is_second ? col - half : col;
    const int distance = is_within ? 0 : how.interleaved ? 1 : half;
    partner = is_second ? col - distance : col + distance;
  }

  GK_DEVICE Chunk turned(const Chunk& own, const Chunk& other, const Chunk& cos,
                         const Chunk& sin) const {
    Chunk result = {};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const auto of_pair = [&](const Chunk& angles) {
        if (!is_within) return angles.values[i];
        return col & kWidth ? angles.values[kWidth / 2 + i / 2] : angles.values[i / 2];
      };
      const float value = is_within ? other.values[i ^ 1] : other.values[i];
      const bool adds = is_within ? i % 2 : is_second;
      result.values[i] = fmaf(own.values[i], of_pair(cos), (adds ? value : -value) * of_pair(sin));
    }
    return result;
  }
};

// All lanes of a warp call it. Each warp of a long head reads all of that.
template <class Values>
GK_DEVICE float norm_factor(const RopeParams& p, const Matrix& given, int64_t offset,
                            const Chunk& own, bool has_norm) {
  float squares = 0.0f;
  const auto add = [&](const Chunk& chunk) {
#pragma unroll
    for (int i = 0; i < Values::kWidth; ++i)
      squares = fmaf(chunk.values[i], chunk.values[i], squares);
  };
  if (p.lanes <= 32) {
    add(own);
  } else if (has_norm) {
#pragma unroll 1
    for (int col = threadIdx.x % 32 * Values::kWidth; col < given.cols; col += 32 * Values::kWidth)
      add(Values::unpack(Values::fetch(given, offset, col, true)));
  }
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float other = __shfl_xor_sync(kAllLanes, squares, distance);
    squares += distance < p.lanes ? other : 0.0f;
  }
  return has_norm ? rsqrtf(__fdividef(squares, int(given.cols)) + p.eps) : 1.0f;
}

template <class Values, class Angles>
__global__ void __launch_bounds__(kThreads, 4) prepare_heads(const __grid_constant__ RopeParams p) {
  constexpr int kWidth = Values::kWidth;
  static_assert(kWidth == Angles::kWidth);
  ptx::admit_successor();
  const AppendProblem& append = p.append;
  const Sequences& sequences = append.sequences;
  const Rotation& how = p.rotation;
  const auto [outer, token, piece] = p.tiling.place(blockIdx.x, 0, threadIdx.x);
  int head = p.by_lanes.quotient(piece);
  const int col = p.by_lanes.remainder(piece) * kWidth;
  const bool is_query = head < p.q.heads();
  if (!is_query) head -= p.q.heads();
  const bool is_value = !is_query && head >= append.k.heads();
  if (is_value) head -= append.k.heads();
  const Tokens& tokens = is_query ? p.q : is_value ? append.v : append.k;
  const Cache& cache = is_value ? append.v_cache : append.k_cache;
  const Tokens& target = is_query ? p.out : cache.values;
  const Matrix &given = tokens.first, &weight = p.norm_weights[is_query ? 0 : is_value ? 2 : 1];
  const int64_t offset = tokens.offset(outer, token, head);
  const bool exists = head < tokens.heads() && col < tokens.size(), has_norm = weight.present();
  const Pairing<kWidth> pairing(how, col, exists && !is_value);

  after_predecessor(p.rehearses, [&](bool is_real) {
    const auto own = Values::fetch(given, offset, col, exists);
    const auto other = Values::fetch(given, offset, pairing.partner, pairing.turns);
    const auto own_weights = Values::fetch(weight, 0, col, exists && has_norm);
    const auto other_weights = Values::fetch(weight, 0, pairing.partner, pairing.turns && has_norm);
    const FetchedIndex stated(how.positions.first, how.positions.offset(outer, token, 0),
                              how.positions.present());
    const FetchedIndex length(sequences.lengths, outer * sequences.lengths.col_stride,
                              append.k.present() && !sequences.starts.present());
    Sequences::Standing standing = {0, token};
    if (sequences.starts.present()) {
      standing = sequences.standing_of(outer, token);
    } else if (append.k.present()) {
      standing = {outer, Sequences::bounded(length.value(sequences.lengths)) -
                             (sequences.tokens_each - token)};
    }
    const int64_t position =
        how.positions.present() ? stated.value(how.positions.first) : standing.position;
    const bool has_angles = pairing.turns && how.has(position);
    const int64_t row = has_angles ? position : 0;
    const auto cos = Angles::fetch(how.cos, row * how.cos.row_stride, pairing.angle, has_angles);
    const auto sin = Angles::fetch(how.sin, row * how.sin.row_stride, pairing.angle, has_angles);
    Sequences::Slot slot = {outer, token};
    if (!is_query) slot = sequences.find_slot(standing.sequence, standing.position);

    const float factor = norm_factor<Values>(p, given, offset, Values::unpack(own), has_norm);
    const auto normed = [&](const auto& fetched, const auto& fetched_weights) {
      Chunk chunk = Values::unpack(fetched);
      const Chunk weights = Values::unpack(fetched_weights);
      const float added = has_norm ? p.weight_offset : 1.0f;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) chunk.values[i] *= factor * (weights.values[i] + added);
      return chunk;
    };
    Chunk chunk = normed(own, own_weights);
    if (pairing.turns) {
      chunk = pairing.turned(chunk, normed(other, other_weights), Angles::unpack(cos),
                             Angles::unpack(sin));
      chunk = chunk.times(has_angles ? 1.0f : NAN);
    }
    if (exists && !is_query && (cache.scales.present() || is_fp8(target.first.type))) {
      const float scale = element_or(cache.scales, head, 1.0f);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) chunk.values[i] = cache.stored(chunk.values[i], scale);
    }
    Matrix out = target.head_at(target.offset(slot.page, slot.place, head));
    if (!is_real || !exists || slot.page < 0) out.cols = 0;
    if constexpr (kWidth == 1) {
      set_element(out, col, chunk.values[0]);
    } else {
      ChunkWriter<true>(out, {0, 0, col}).store(chunk);
    }
  });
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
  const uint64_t pieces = ceil_div<int64_t>(size, kernel ? kChunk : 1);
  const int64_t lanes = pieces <= 32 ? std::bit_ceil(pieces) : round_up<uint64_t>(pieces, 32);
  if (double(lanes) * p.heads() > 1 << 27)
    throw Error(Fault::unsupported, "a token's heads on CUDA have at most 2^27 elements");
  const Tokens& model = p.tokens();
  const Tiling tiling(model.outer, model.first.batches, p.heads() * lanes, 1, kThreads);
  const bool is_short = tiling.blocks() <= unsigned(2 * device_facts(call.device).sms);
  launch_kernel(
      kernel ? kernel : prepare_heads<Singles, Singles>,
      {tiling.blocks(), kThreads, is_short ? kRoomForSuccessor : 0},
      RopeParams{p, tiling, Divisor(lanes), int(lanes), is_short && may_start_early(call)}, call);
}

}  // namespace gk::cuda
