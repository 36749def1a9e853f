// A block keeps one band's part of `fn`, and tiles of tokens pass through its ring in shared
// memory. With many tokens it holds each tile for a few turns more, and then collapses it.
#include "ops/mhc/cuda/band_collapse.cuh"

namespace gk::cuda {
namespace {

constexpr int kMostStages = 6;
// A tile's sums are written in the turn after its product, and get a turn to reach other blocks.
constexpr int kLeastLag = 2;
// Up to here the streams are 128 KB for each SM, which a second read finds in L2.
constexpr int kMostTurnsInL2 = 4;

// The blocks of one band are its walkers. They take its tiles in turn.
struct Walk {
  Divisor bands, stages;
  uint32_t walkers;
  int64_t tiles;
  int lead;  // in turns, of a tile's copy over its product: 1 or 2
  int lag;   // of its collapse; 0 for none

  GK_DEVICE uint32_t walker() const { return bands.quotient(blockIdx.x); }
  // Rotated, so that where blocks run one after another, each band is sometimes the last.
  GK_DEVICE uint32_t band() const { return bands.remainder(blockIdx.x + walker()); }
  GK_DEVICE int turns() const { return ceil_div<int64_t>(tiles - walker(), walkers); }
  GK_DEVICE int64_t first_token(int turn) const {
    return (int64_t{turn} * walkers + walker()) * kTileTokens;
  }
};

struct ProjectParams {
  PreProblem problem;
  bool fn_has_whole_chunks;
  Walk walk;
  Projection out;
};

// The ring follows it.
template <class Product>
struct alignas(128) Shared {
  typename Product::Sums of_warps[2][kBandWarps];  // one is written while the other is added up
  GateWeights gate_weights;
};

// Copies a band of a tile's tokens, with zeros past the last column. Rows past the last token keep
// what they held, which reaches no other row's sums.
template <class Tile>
class BandLoader {
 public:
  GK_DEVICE BandLoader(const Matrix& streams, int64_t first_col) : streams_(streams) {
    const int byte = threadIdx.x % kVectors * 16;
    const int64_t col = first_col + byte % kBandBytes / Tile::kElementBytes;
    bytes_ = larger<int64_t>(smaller<int64_t>((streams.cols - col) * Tile::kElementBytes, 16), 0);
    first_ = static_cast<const char*>(streams.data) +
             streams.offset(0, byte / kBandBytes, bytes_ ? col : 0) * Tile::kElementBytes;
  }

  GK_DEVICE void copy(uint32_t address, int64_t first_token) const {
    const int row = threadIdx.x / kVectors;
    const int rows = smaller<int64_t>(streams_.batches - first_token, kTileTokens);
    const int64_t pitch = streams_.batch_stride * Tile::kElementBytes;
    const char* source = first_ + (first_token + row) * pitch;
    address += row * Tile::kRowBytes + threadIdx.x % kVectors * 16;
    // A copy whose size is not constant takes several times the instructions.
    if (rows == kTileTokens && bytes_ == 16) {
#pragma unroll
      for (int down = 0; down < kTileTokens; down += kRowsAtOnce, source += kRowsAtOnce * pitch)
        ptx::copy_vector_async(address + down * Tile::kRowBytes, source, 16);
      return;
    }
#pragma unroll 1
    for (int down = 0; row + down < rows; down += kRowsAtOnce, source += kRowsAtOnce * pitch)
      ptx::copy_vector_async(address + down * Tile::kRowBytes, source, bytes_);
  }

 private:
  static constexpr int kVectors = kStreams * kBandBytes / 16, kRowsAtOnce = kBandThreads / kVectors;

  const Matrix& streams_;
  const char* first_;
  int bytes_;
};

template <int kSums>
GK_DEVICE void write_sums(const ProjectParams& p, int turn, int first_mix,
                          const float (&of_warps)[kBandWarps][kTileTokens * kSums]) {
#pragma unroll 1  // or both steps' addresses take registers throughout
  for (uint32_t i = threadIdx.x; i < kTileTokens * kSums; i += kBandThreads) {
    const uint32_t own = i % kSums;
    const int64_t token = p.walk.first_token(turn) + i / kSums;
    if (token >= p.out.sums.tokens) break;
    if (own == 0 && first_mix > 0) continue;  // another block has the squares
    float sum = 0.0f;
#pragma unroll
    for (int warp = 0; warp < kBandWarps; ++warp) sum += of_warps[warp][i];
    ptx::store_relaxed(p.out.sums.at(token, p.walk.band(), first_mix + own), sum);
  }
}

template <DType kType, int kMixTiles>
__global__ void __launch_bounds__(kBandThreads, 1)
    project_bands(const __grid_constant__ ProjectParams p) {
  using Tile = BandTile<kType>;
  using Product = BandProduct<kType, kMixTiles>;
  const Walk& walk = p.walk;
  const int64_t first_col = int64_t{walk.band()} * Tile::kCols;
  const int first_mix = kMixTiles == kAllMixTiles ? 0 : blockIdx.y * kMixTiles * kMixesInTile;
  const int turns = walk.turns(), lag = kMixTiles == kAllMixTiles ? walk.lag : 0;
  Product product(first_col, first_mix);
  ptx::admit_successor();
  if (walk.walker() == 0) product.prefetch(p.problem.fn);
  ptx::wait_for_predecessor();

  auto& shared = ptx::shared_at<Shared<Product>>(ptx::dynamic_shared());
  const auto stage = [&](int turn) -> uint32_t {
    return ptx::dynamic_shared() + sizeof shared + walk.stages.remainder(turn) * Tile::kBytes;
  };
  const BandLoader<Tile> loader(p.problem.streams, first_col);
  const auto start_copy = [&](int turn) {
    if (turn < turns) loader.copy(stage(turn), walk.first_token(turn));
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int turn = 0; turn < walk.lead; ++turn) start_copy(turn);
  product.load(p.problem.fn, p.fn_has_whole_chunks);
  if (lag > 0) load_gate_weight(shared.gate_weights, p.problem.gating, threadIdx.x);

  const int cols = smaller<int64_t>(p.problem.streams.cols - first_col, Tile::kCols);
  const int token_in_tile = BandCollapse<kType>::token_in_tile();
  int collapsed = 0;  // turns. A warp that has waited in vain leaves the rest to `finish_tokens`.
#pragma unroll 1
  for (int turn = 0; turn < turns + larger(lag, 1); ++turn) {
    walk.lead == 1 ? ptx::wait_for_copies_but<0>() : ptx::wait_for_copies_but<1>();
    __syncthreads();
    // A turn late, so that the ring's barrier serves for the warps' sums too.
    if (turn > 0 && turn <= turns)
      write_sums<Product::kSums>(p, turn - 1, first_mix, shared.of_warps[(turn - 1) & 1]);
    start_copy(turn + walk.lead);
    const bool collapses = lag > 0 && collapsed == turn - lag;
    const int64_t token = walk.first_token(collapsed) + token_in_tile;
    BandCollapse<kType> collapse;
    if (collapses) collapse.ask(p.out.sums, token);
    if (turn < turns) product.sum(stage(turn), cols, shared.of_warps[turn & 1][threadIdx.x / 32]);
    if (collapses && collapse.await(p.out.sums, token))
      collapse.write(p.problem, shared.gate_weights, stage(collapsed++), token, first_col);
  }
  if (lag > 0 && threadIdx.x % 32 == 0)
    p.out.progress.of(walk.band(), walk.first_token(0) + token_in_tile) = collapsed;
}

struct MarkParams {
  uint4* vectors;
  int64_t count;
};

__global__ void __launch_bounds__(kBandThreads) mark_unwritten(const MarkParams p) {
  ptx::admit_successor();
  ptx::wait_for_predecessor();
  const int64_t i = int64_t{blockIdx.x} * kBandThreads + threadIdx.x;
  if (i < p.count) p.vectors[i] = {kUnwritten, kUnwritten, kUnwritten, kUnwritten};
}

void mark_unwritten_sums(const BandSums& sums, Call& call) {
  static_assert(Call::kAlignment % sizeof(uint4) == 0, "scratch has room for the last vector");
  const MarkParams p{reinterpret_cast<uint4*>(sums.early),
                     ceil_div<int64_t>(sums.tokens * kEarlySums * sums.bands, 4)};
  const uint32_t blocks = grid_of(ceil_div<int64_t>(p.count, kBandThreads));
  launch_kernel(mark_unwritten, {blocks, kBandThreads, kRoomForSuccessor}, p, call);
}

template <DType kType, int kMixTiles>
Projection project_with(PreProblem problem, int64_t bands, int64_t tiles, int sms, Call& call) {
  constexpr int kFixedBytes = sizeof(Shared<BandProduct<kType, kMixTiles>>);
  constexpr int kStageBytes = BandTile<kType>::kBytes;
  const int room = device_facts(call.device).shared_bytes_per_sm - kReservedSharedBytes;
  const int most_stages = smaller((room - kFixedBytes) / kStageBytes, kMostStages);
  const int64_t walkers = smaller(larger<int64_t>(sms / bands, 1), tiles);
  const int64_t turns = ceil_div(tiles, walkers), tokens = problem.streams.batches;
  const int lead = most_stages > 2 + kLeastLag ? 2 : 1, spare_stages = most_stages - 1 - lead;
  const bool collapses = turns > kMostTurnsInL2 && spare_stages >= kLeastLag && bands <= sms &&
                         problem.streams.cols <= kMostHeldCols && has_whole_chunks(problem.x);
  const int lag = collapses ? spare_stages : 0, stages = smaller<int64_t>(lead + 1 + lag, turns);

  problem.streams = with_aligned_rows(problem.streams, call);
  const uint32_t blocks = grid_of(bands * walkers), period = walkers * kTileTokens;
  const Projection out{
      {take_array<float>(call, tokens * kEarlySums * bands),
       take_array<float>(call, bands * tokens * kLateSums), tokens, bands},
      {collapses ? take_array<uint32_t>(call, bands * period / 2) : nullptr, period}};
  if (collapses) mark_unwritten_sums(out.sums, call);
  const Walk walk{Divisor(bands), Divisor(stages), uint32_t(walkers), tiles, lead, lag};
  launch_kernel(project_bands<kType, kMixTiles>,
                {{blocks, kAllMixTiles / kMixTiles},
                 kBandThreads,
                 size_t(kFixedBytes + stages * kStageBytes)},
                ProjectParams{problem, has_whole_chunks(problem.fn), walk, out}, call);
  return out;
}

template <DType kType>
Projection project_as(const PreProblem& problem, Call& call) {
  const int64_t bands = ceil_div<int64_t>(problem.streams.cols, BandTile<kType>::kCols);
  const int64_t tiles = ceil_div<int64_t>(problem.streams.batches, kTileTokens);
  const int all = device_facts(call.device).sms, most = call.options.max_sms;
  const int sms = most > 0 ? smaller(most, all) : all;
  // With few tokens, three blocks share the reading of a band's part of `fn`.
  if (bands * tiles * kAllMixTiles <= sms)
    return project_with<kType, 1>(problem, bands, tiles, sms, call);
  return project_with<kType, kAllMixTiles>(problem, bands, tiles, sms, call);
}

}  // namespace

Projection project(const PreProblem& problem, Call& call) {
  if (problem.streams.cols == 0) return {};
  if (problem.streams.type == DType::bf16) return project_as<DType::bf16>(problem, call);
  if (problem.streams.type == DType::f16) return project_as<DType::f16>(problem, call);
  return project_as<DType::f32>(problem, call);
}

}  // namespace gk::cuda
