// A job is one tile of own rows of one head. Its walk lists the steps of columns that those see.
#pragma once

#include "core/activation.h"
#include "device/collective.cuh"
#include "ops/attention/cuda/heads.cuh"
#include "ops/attention/tiled/params.h"

namespace gk::cuda::tiled {

template <DType kTheType, Pass kThePass, int kTheSize, int kTheValueSize, int kTheRows,
          int kTheStep, DType kTheMath = kTheType>
struct Traits {
  static constexpr DType kType = kTheType, kMath = kTheMath;  // of the logits' product; the others'
  static constexpr Pass kPass = kThePass;
  static constexpr int kSize = kTheSize, kValueSize = kTheValueSize;
  static constexpr int kRows = kTheRows, kStep = kTheStep;
  static constexpr bool kOwnsKeys = owns_keys(kPass);
  static constexpr bool kOwnsTwo = kPass != Pass::forward && kPass != Pass::values;
  static constexpr bool kWeighsInFp8 = is_fp8(kMath);
  static constexpr bool kTakesPages = kPass == Pass::forward && !is_fp8(kType);

  // Operand 0 is q and k, and operand 1 v and d_out. In shared memory a tile has a line of 128
  // bytes of each row, then the next line, with 16-byte pieces swizzled by the row's number.
  // FP8 values lie as `ValueTiles` has them.
  static constexpr DType type(int operand) { return operand ? kMath : kType; }
  static constexpr int bytes(int operand) {
    return (operand ? kValueSize : kSize) * size_of(type(operand));
  }
  static constexpr int lines(int operand) { return ceil_div(bytes(operand), kLineBytes); }
  static constexpr int tile_bytes(int operand, int rows) {
    return (kWeighsInFp8 && operand ? kValueSize : lines(operand) * kLineBytes) * rows;
  }
  static constexpr int kOwnBytes = tile_bytes(0, kRows) + kOwnsTwo * tile_bytes(1, kRows);
  static constexpr int kStepBytes = tile_bytes(0, kStep) + tile_bytes(1, kStep);
  static constexpr int kTermBytes = kOwnsKeys * kStep * sizeof(Terms);
};

struct alignas(16) Job {
  int sequence, head;         // the latter is negative after the last job
  int first_row, rows, cols;  // the last two count the sequence's
  int own_outer, own_first, streamed_outer, streamed_first;  // as in TokenSpan
  int diagonal, low, high;  // row r stands at column r + diagonal, and sees r + low to r + high
  int first_term, first_value_tile;  // the sequence's, within a head
  int has_steps;
  float factor;        // from a product to a logit in powers of two
  float value_factor;  // of the weighted mean

  GK_DEVICE bool is_empty() const { return first_row >= rows; }
  GK_DEVICE int first_col() const { return larger(first_row + low, 0); }
};

template <class T>
GK_DEVICE Job job_of(const Params& p, int number) {
  const AttentionProblem& problem = p.problem;
  const int first_lane = p.by_band.quotient(number) * p.band_lanes;
  const uint32_t lanes = smaller(p.band_lanes, p.lanes - first_lane);
  const uint32_t place = p.by_band.remainder(number), rank = place / lanes;
  const int lane = first_lane + place - rank * lanes;
  int tile = T::kOwnsKeys ? rank : p.tiles - 1 - rank;  // under a causal mask, the longest first

  Job job;
  job.sequence = p.by_heads.quotient(lane), job.head = p.by_heads.remainder(lane);
  if (problem.q_starts.present()) {
    const Tiles tiles{problem, T::kOwnsKeys, T::kRows};
    job.sequence = tiles.sequence_of(tile);
    tile -= tiles.first_of(job.sequence);
  }
  const TokenSpan queries = problem.queries_of(job.sequence), keys = problem.keys_of(job.sequence);
  const TokenSpan own = T::kOwnsKeys ? keys : queries, streamed = T::kOwnsKeys ? queries : keys;
  job.rows = own.count, job.cols = problem.is_real(job.sequence) ? streamed.count : 0;
  job.first_row = smaller<int64_t>(int64_t{tile} * T::kRows, job.rows);
  job.own_outer = own.outer, job.own_first = own.first;
  job.streamed_outer = streamed.outer, job.streamed_first = streamed.first;
  job.diagonal = job.cols - job.rows;
  if constexpr (T::kTakesPages) job.diagonal += problem.keys_past_table(job.sequence);
  job.low = job.diagonal - (T::kOwnsKeys ? problem.right : problem.left);
  job.high = job.diagonal + (T::kOwnsKeys ? problem.left : problem.right);
  job.factor = problem.scale * kLog2E, job.value_factor = problem.kept_factor;
  if constexpr (T::kPass == Pass::forward) {
    const int kv_head = job.head / p.group;
    job.factor *=
        element_or(problem.q_scales, job.head, 1.0f) * element_or(problem.k_scales, kv_head, 1.0f);
    job.value_factor *= element_or(problem.v_scales, kv_head, 1.0f);
    if constexpr (T::kWeighsInFp8)
      job.first_value_tile = Tiles{problem, true, T::kStep}.first_of(job.sequence);
  } else {
    job.first_term = Tiles{problem, false, kTermRows}.first_of(job.sequence) * kTermRows;
  }
  return job;
}

struct alignas(16) Step {
  static constexpr uint32_t kAllCells = 15, kIsWhole = 16, kIsLast = 32, kThreadsCopied = 64;
  static constexpr uint32_t kLacksPages = 128;

  int first_col;
  int query_head, streamed_head;
  // Bit 2 i + j is the block mask of the tile's rows from 64 i on, and its columns from 64 j on.
  uint32_t flags;

  GK_DEVICE bool is_whole() const { return flags & kIsWhole; }  // each row sees each column
  GK_DEVICE bool is_last() const { return flags & kIsLast; }
};

// By a whole warp. Keys see the queries of each head of their group in turn.
template <class T>
class Walk {
 public:
  GK_DEVICE void start(const Params& p, const Job& job) {
    const int last_row = smaller(job.first_row + T::kRows, job.rows) - 1;
    const int end_col = smaller(last_row + job.high + 1, job.cols);
    end_ = job.first_col() < end_col ? end_col : 0;
    col_ = first_of(job);
    head_ = T::kOwnsKeys ? job.head * p.group : job.head;
    seek(p, job);
  }

  GK_DEVICE bool is_over() const { return cells_ == 0; }

  GK_DEVICE Step take(const Params& p, const Job& job) {
    Step step{col_, head_, T::kOwnsKeys ? head_ : head_ / p.group, cells_};
    if (T::kTakesPages && lacks_pages(p, job)) {
      step.flags |= Step::kLacksPages;
    } else if (cells_ == Step::kAllCells && col_ >= job.first_row + T::kRows - 1 + job.low &&
               col_ + T::kStep <= smaller(job.first_row + job.high + 1, job.cols)) {
      step.flags |= Step::kIsWhole;
    }
    col_ += T::kStep;
    seek(p, job);
    if (is_over()) step.flags |= Step::kIsLast;
    return step;
  }

 private:
  GK_DEVICE static int first_of(const Job& job) { return job.first_col() & -T::kStep; }

  GK_DEVICE bool lacks_pages(const Params& p, const Job& job) const {
    if (!p.problem.page_table.present()) return false;
    const int first = p.by_page_size.quotient(larger(col_, job.first_col()));
    const int last = p.by_page_size.quotient(smaller(col_ + T::kStep, job.cols) - 1);
    bool lacks = false;
#pragma unroll 1
    for (int entry = first + threadIdx.x % 32; entry <= last; entry += 32)
      lacks |= p.problem.page_of(job.sequence, entry) < 0;
    return __any_sync(kAllLanes, lacks);
  }

  GK_DEVICE uint32_t cells_at(const Params& p, const Job& job, int col) const {
    constexpr int kCell = AttentionProblem::kMaskCell;
    uint32_t cells = 0;
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      const int own = p.by_block_size.quotient(job.first_row + i / 2 * kCell % T::kRows);
      const int streamed = p.by_block_size.quotient(col + i % 2 * kCell % T::kStep);
      cells |= p.problem.shows_block(job.sequence, head_, T::kOwnsKeys ? streamed : own,
                                     T::kOwnsKeys ? own : streamed)
               << i;
    }
    return cells;
  }

  // Stops at the first step from here on that the block mask shows. Each lane tries one.
  GK_DEVICE void seek(const Params& p, const Job& job) {
    const int end_head = T::kOwnsKeys ? (job.head + 1) * p.group : job.head + 1;
#pragma unroll 1
    for (; head_ < end_head; ++head_, col_ = first_of(job)) {
#pragma unroll 1
      for (; col_ < end_; col_ += 32 * T::kStep) {
        cells_ = Step::kAllCells;
        if (!p.problem.block_mask.present()) return;
        const int own = col_ + threadIdx.x % 32 * T::kStep;
        const uint32_t cells = own < end_ ? cells_at(p, job, own) : 0;
        if (const int found = __ffs(__ballot_sync(kAllLanes, cells != 0))) {
          col_ += (found - 1) * T::kStep;
          cells_ = __shfl_sync(kAllLanes, cells, found - 1);
          return;
        }
      }
    }
    cells_ = 0;
  }

  int head_, col_, end_;
  uint32_t cells_;
};

// Or -1. Keys before the window may have been given to another sequence.
GK_DEVICE int page_of_key(const Params& p, const Job& job, int key) {
  return key >= job.first_col() && key < job.cols
             ? p.problem.page_of(job.sequence, p.by_page_size.quotient(key))
             : -1;
}

GK_DEVICE const Terms* terms_of(const Params& p, const Job& job, int head, int query) {
  return p.terms + head * p.terms_of_a_head + job.first_term + query;
}

}  // namespace gk::cuda::tiled
