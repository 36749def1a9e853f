// On Hopper one warpgroup takes a block's jobs and loads for two others, through three rings: of
// own tiles, and of each streamed operand. Its first warp runs the copy engine. The others help
// only with tiles that the engine cannot fetch.
#pragma once

#include "device/ring.cuh"
#include "ops/attention/tiled/copies.cuh"
#include "ptx/tma.cuh"

namespace gk::cuda::tiled {

inline constexpr int kConsumers = 256;

template <class T>
struct Rings {
  static constexpr int kRoom = 224 << 10, kFirstBytes = T::tile_bytes(0, T::kStep);
  // A second own tile lets the next job load during this one.
  static constexpr int kSlots =
      2 * T::kOwnBytes + (T::kPass == Pass::forward ? 2 : 3) * T::kStepBytes <= kRoom ? 2 : 1;
  static constexpr int kStages = smaller((kRoom - kSlots * T::kOwnBytes) / T::kStepBytes, 4);
  static constexpr int kNoteBytes = sizeof(Step) + T::kTermBytes;
  static constexpr int kFirstAt = kSlots * T::kOwnBytes,
                       kSecondAt = kFirstAt + kStages * kFirstBytes;
  static constexpr int kNotesAt = kFirstAt + kStages * T::kStepBytes;
  static constexpr int kSecondNotesAt = kNotesAt + kStages * kNoteBytes;
  static constexpr int kJobsAt = kSecondNotesAt + kStages * sizeof(Step);
  static constexpr int kBarriersAt = kJobsAt + 2 * kSlots * sizeof(Job);
  static constexpr int kBarriers = 2 * (kSlots + 2 * kStages);
  static constexpr int kNumberAt = kBarriersAt + 8 * kBarriers, kSharedBytes = kNumberAt + 8;
  static_assert(kStages >= 2 && kSharedBytes <= 227 << 10);

  GK_DEVICE static uint32_t at(int offset) { return ptx::dynamic_shared() + offset; }
  GK_DEVICE static uint32_t barriers_after(int stages) {
    return at(kBarriersAt + stages * RingMemory::kStageBarrierBytes);
  }

  Ring<T::kOwnBytes, sizeof(Job)> own{{at(0), at(kJobsAt), barriers_after(0)}, kSlots};
  Ring<kFirstBytes, kNoteBytes> first{{at(kFirstAt), at(kNotesAt), barriers_after(kSlots)},
                                      kStages};
  Ring<T::kStepBytes - kFirstBytes, sizeof(Step)> second{
      {at(kSecondAt), at(kSecondNotesAt), barriers_after(kSlots + kStages)}, kStages};

  // Two take turns in each slot, so a job's description outlasts the release of its tile.
  GK_DEVICE uint32_t job_place() const { return own.scales() + own.phase * kSlots * sizeof(Job); }
  GK_DEVICE uint32_t terms_place() const { return first.scales() + sizeof(Step); }
};

template <class T>
class TileProducer {
 public:
  GK_DEVICE explicit TileProducer(const Params& p) : p_(p) {}

  GK_DEVICE void run() {
#pragma unroll 1
    for (int number = blockIdx.x, turn = 0; number < p_.jobs; number = next_number(turn ^= 1)) {
      Job job = job_of<T>(p_, number);
      if (job.is_empty()) continue;
      Walk<T> walk;
      walk.start(p_, job);
      job.has_steps = !walk.is_over();
      announce(job);
#pragma unroll 1
      while (!walk.is_over()) {
        Step step = walk.take(p_, job);
        const int2 box = box_of(job, step);
        if (box.y < 0) step.flags |= Step::kThreadsCopied;
        load<0>(rings_.first, job, step, box);
        load<1>(rings_.second, job, step, box);
      }
    }
    announce({.head = -1});
    ptx::wait_for_copies();
  }

 private:
  GK_DEVICE static bool leads() { return threadIdx.x == kConsumers; }
  GK_DEVICE static void meet() {
    __syncwarp();
    ptx::sync_some<kCopyingThreads>();
  }

  GK_DEVICE int next_number(int turn) const {
    if (p_.jobs_taken == nullptr) return p_.jobs;
    int& number = ptx::shared_at<int>(Rings<T>::at(Rings<T>::kNumberAt + 4 * turn));
    if (leads()) number = gridDim.x + atomicAdd(p_.jobs_taken, 1u);
    meet();
    return number;
  }

  template <int kOperand, int kRows>
  GK_DEVICE static void load_lines(uint32_t to, uint32_t barrier, const CUtensorMap& map, int token,
                                   int head, int outer) {
#pragma unroll
    for (int line = 0; line < T::lines(kOperand); ++line)
      ptx::load_box(to + line * kRows * kLineBytes, barrier, map,
                    {line * kLineBytes, token, head, outer});
  }

  // Own rows past a sequence's end may be another's. No row's values reach another row.
  GK_DEVICE void announce(const Job& job) {
    auto& own = rings_.own;
    if (leads()) {
      own.wait_until_empty();
      ptx::shared_at<Job>(rings_.job_place()) = job;
      ptx::arrive_expecting(own.filled(), job.has_steps ? T::kOwnBytes : 0);
      const int token = job.own_first + job.first_row;
      if (job.has_steps) {
        load_lines<0, T::kRows>(own.operands(), own.filled(), p_.own_maps[0], token, job.head,
                                job.own_outer);
        if constexpr (T::kOwnsTwo)
          load_lines<1, T::kRows>(own.operands() + T::tile_bytes(0, T::kRows), own.filled(),
                                  p_.own_maps[1], token, job.head, job.own_outer);
      }
    }
    __syncwarp();
    own.advance();
  }

  // The step's first token and its outer index, which is negative if the engine would bring rows
  // that must be zeros, or that must be widened.
  GK_DEVICE int2 box_of(const Job& job, const Step& step) const {
    const AttentionProblem& problem = p_.problem;
    const bool is_inside = step.first_col + T::kStep <= job.cols;
    if (!T::kTakesPages || !problem.page_table.present()) {
      return {job.streamed_first + step.first_col,
              is_inside || !problem.k_starts.present() ? job.streamed_outer : -1};
    }
    const int slot = p_.by_page_size.remainder(step.first_col);
    if (!is_inside || step.first_col < job.first_col() ||
        slot + T::kStep > problem.k.first.batches || is_fp8(problem.k.first.type)) {
      return {0, -1};
    }
    return {slot, int(problem.page_of(job.sequence, p_.by_page_size.quotient(step.first_col)))};
  }

  template <int kOperand, class Stages>
  GK_DEVICE void load(Stages& ring, const Job& job, const Step& step, int2 box) {
    constexpr int kTermBytes = kOperand == 0 ? T::kTermBytes : 0;
    constexpr bool kIsValueTile = T::kWeighsInFp8 && kOperand == 1;
    const bool by_engine = kIsValueTile || box.y >= 0;
    if (leads()) ring.wait_until_empty();
    if (!by_engine) {
      meet();
      copy_streamed<T, kOperand>(p_, job, step, ring.operands());
      ptx::hold_until_copied(ring.filled());
      meet();
    }
    if (leads()) {
      ptx::shared_at<Step>(ring.scales()) = step;
      ptx::arrive_expecting(ring.filled(),
                            by_engine * T::tile_bytes(kOperand, T::kStep) + kTermBytes);
      if constexpr (kIsValueTile) {
        const int tile = job.first_value_tile + step.first_col / T::kStep;
        ptx::load_bytes(ring.operands(), ring.filled(), p_.value_tiles.at(step.streamed_head, tile),
                        T::tile_bytes(1, T::kStep));
      } else if (by_engine) {
        load_lines<kOperand, T::kStep>(ring.operands(), ring.filled(), p_.streamed_maps[kOperand],
                                       box.x, step.streamed_head, box.y);
      }
      if constexpr (kTermBytes > 0)
        ptx::load_bytes(rings_.terms_place(), ring.filled(),
                        terms_of(p_, job, step.query_head, step.first_col), kTermBytes);
    }
    __syncwarp();
    ring.advance();
  }

  const Params& p_;
  Rings<T> rings_;
};

}  // namespace gk::cuda::tiled
