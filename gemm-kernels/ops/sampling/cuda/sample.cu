#include "device/runtime.h"
#include "device/tiling.cuh"
#include "ops/sampling/cuda/shortlist.cuh"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

GK_DEVICE float value_at(const Matrix& matrix, int64_t batch, int64_t row, int64_t col) {
  return load_factor(matrix.data, matrix.type, matrix.offset(batch, row, col));
}

GK_DEVICE Filter filter_of(const SampleProblem& p, int64_t row) {
  Filter filter = p.filter;
  if (p.temperatures.present()) filter.temperature = value_at(p.temperatures, 0, 0, row);
  if (p.top_ks.present()) filter.top_k = load_index(p.top_ks, 0, row);
  if (p.top_ps.present()) filter.top_p = value_at(p.top_ps, 0, 0, row);
  if (p.min_ps.present()) filter.min_p = value_at(p.min_ps, 0, 0, row);
  return filter;
}

// The first of a thread's largest logits lies in the chunk at `word`.
struct Best {
  float logit = -INFINITY;
  int word = 0;
};

template <class Load>
GK_DEVICE Best own_best(const Run& run, const Load& load) {
  Best best;
  run.until(load, [&](int word, const Chunk& chunk) {
    float largest = -INFINITY;
#pragma unroll
    for (const float logit : chunk.values) largest = fmaxf(largest, logit);
    if (largest > best.logit) best = {largest + 0.0f, word};
    return false;
  });
  return best;
}

template <DType kType, class Load>
GK_DEVICE void sample_row(const SampleProblem& p, int64_t row, const Load& load) {
  const Filter filter = filter_of(p, row);
  const int64_t random = integer_at(p.random, 0, row);
  const int words = p.logits.cols;
  const Run run(words);
  const auto tell = [&](int word) { integer_at(p.ids, 0, row) = word; };
  Histogram histogram;
  const Shortlist shortlist;

  const auto [own_largest, own_word] = own_best(run, load);
  const auto most = [](uint64_t a, uint64_t b) { return larger(a, b); };
  const uint64_t best =
      scan_team<0>(uint64_t{key_of(own_largest)} << 32 | ~uint32_t(own_word), most).total;
  const float largest = logit_of(best >> 32);
  if (filter.is_greedy() || largest == -INFINITY) {
    if (Team::rank() > 0 || threadIdx.x > 0) return;
    const int word = ~uint32_t(best);
    const Chunk chunk = load.unpack(load.fetch(word, words));
    int place = 0;
#pragma unroll
    for (int i = kChunk - 1; i >= 0; --i) place = chunk.values[i] == largest ? i : place;
    return tell(largest == -INFINITY ? 0 : word + place);
  }

  constexpr int kSpareBits = kType == DType::bf16 ? 16 : kType == DType::f16 ? 13 : 0;
  const Masses masses(filter, largest);
  const Logits<Load> logits = {run, load, masses, own_largest, kSpareBits};
  float least = -INFINITY;
  if (filter.has_top_k(words) && filter.top_k <= Shortlist::kMostTopK) {
    least = logits.lower_bound(histogram, filter.top_k);
    if (shortlist.gather(logits, least)) {
      if (Team::rank() == 0) shortlist.draw(filter, masses, random, tell);
      return;
    }
  }
#pragma unroll 1
  for (int by_mass = 0; by_mass < 2; ++by_mass) {
    if (by_mass ? !filter.has_top_p() : !filter.has_top_k(words)) continue;
    least = logits.threshold(histogram, least, by_mass, [&](Mass total) {
      return by_mass ? filter.nucleus(total) : Mass(filter.top_k);
    });
  }
  const auto kept = [&, lightest = mass_of(filter.min_p)](float logit) {
    const Mass mass = masses.of(logit);
    return logit >= least && mass >= lightest ? mass : 0;
  };
  draw<1>(run, random, kept(own_largest) == 0, load, kept, tell);
}

template <DType kType, bool kWhole>
__global__ void __launch_bounds__(kRowThreads, 1)
    sample_rows(const __grid_constant__ SampleProblem p) {
  ptx::admit_successor();
  ptx::wait_for_predecessor();
  const int64_t row = blockIdx.x / Team::size();
  const void* first =
      static_cast<const char*>(p.logits.data) + p.logits.offset(0, row, 0) * size_of(kType);
  if constexpr (kWhole) {
    sample_row<kType>(p, row, WholeWords<kType>{first});
  } else {
    const auto logit = [&](uint32_t word) {
      return load_factor(first, kType, word * p.logits.col_stride);
    };
    sample_row<kType>(p, row, SingleWords<decltype(logit)>{logit});
  }
  Team::sync();  // the others may still read this block's memory
}

__global__ void __launch_bounds__(kRowThreads, 1) verify_rows(const VerifyProblem p) {
  ptx::admit_successor();
  ptx::wait_for_predecessor();
  const int64_t row = blockIdx.x / Team::size(), count = p.draft_ids.cols;
  const int words = p.target.cols;
  int64_t step = 0;
  const auto draft = [&](int word) { return value_at(p.draft, row, step, word); };
  const auto target = [&](int word) { return value_at(p.target, row, step, word); };
  bool is_drafted;
  for (;; ++step) {
    const int64_t id = step < count ? load_index(p.draft_ids, row, step) : -1;
    is_drafted = id >= 0 && id < words;
    if (!is_drafted || !accepts(integer_at(p.random, row, step), draft(id), target(id))) break;
  }
  const Run run(words);
  const int64_t random = integer_at(p.random, row, count);
  const auto tell = [&](int word) { integer_at(p.ids, row, step) = word; };
  const auto mass = [](float probability) { return mass_of(probability); };
  Mass total = 0;
  const auto excess = [&](int word) { return target(word) - draft(word); };
  if (is_drafted)
    total = draw<0>(run, random, false, SingleWords<decltype(excess)>{excess}, mass, tell);
  if (total == 0)
    total = draw<1>(run, random, false, SingleWords<decltype(target)>{target}, mass, tell);
  if (Team::rank() == 0) {
    for (int64_t i = threadIdx.x; i <= count; i += kRowThreads) {
      if (i != step) integer_at(p.ids, row, i) = i < step ? load_index(p.draft_ids, row, i) : -1;
    }
    if (threadIdx.x == 0) {
      integer_at(p.accepted, 0, row) = step;
      if (total == 0) tell(0);
    }
  }
  Team::sync();
}

// The largest teams that can all run at once.
LaunchShape team_for_each(int64_t rows, int64_t words, const Call& call) {
  constexpr int64_t kFewestWords = 8192;
  const DeviceFacts& facts = device_facts(call.device);
  unsigned size = facts.runs_hopper_kernels ? kMaxCluster : 1;
  while (size > 1 && (rows * size > facts.cluster_sms[size] || words < size * kFewestWords)) --size;
  return {Tiling(1, rows, size, 1, 1).blocks(), kRowThreads, 0, size};
}

template <DType kType>
auto kernel_for(const Matrix& logits) {
  return has_whole_chunks(logits) ? sample_rows<kType, true> : sample_rows<kType, false>;
}

}  // namespace

void sample(const SampleProblem& problem, Call& call) {
  const Matrix& logits = problem.logits;
  const auto kernel = logits.type == DType::f32    ? kernel_for<DType::f32>(logits)
                      : logits.type == DType::bf16 ? kernel_for<DType::bf16>(logits)
                                                   : kernel_for<DType::f16>(logits);
  launch_kernel(kernel, team_for_each(logits.rows, logits.cols, call), problem, call);
}

void verify_draft(const VerifyProblem& problem, Call& call) {
  launch_kernel(verify_rows, team_for_each(problem.ids.rows, problem.target.cols, call), problem,
                call);
}

}  // namespace gk::cuda
