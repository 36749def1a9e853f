// A block takes a row.
#include "device/convert.cuh"
#include "device/runtime.h"
#include "device/tiling.cuh"
#include "ops/sampling/cuda/select.cuh"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

GK_DEVICE float value_at(const Matrix& matrix, int64_t batch, int64_t row, int64_t col) {
  return load_factor(matrix.data, matrix.type, matrix.offset(batch, row, col));
}

// Integers that order as the logits do.
GK_DEVICE uint32_t key_of(float logit) { return bits_of(logit) ^ (logit < 0.0f ? ~0u : 1u << 31); }
GK_DEVICE float logit_of(uint32_t key) { return float_of(key ^ (key >> 31 ? 1u << 31 : ~0u)); }

GK_DEVICE uint32_t sample_row(const SampleProblem& p, int64_t row) {
  Filter filter = p.filter;
  if (p.temperatures.present()) filter.temperature = value_at(p.temperatures, 0, 0, row);
  if (p.top_ks.present()) filter.top_k = load_index(p.top_ks, 0, row);
  if (p.top_ps.present()) filter.top_p = value_at(p.top_ps, 0, 0, row);
  if (p.min_ps.present()) filter.min_p = value_at(p.min_ps, 0, 0, row);
  const int words = p.logits.cols;
  const auto logit = [&](int word) { return clean_logit(value_at(p.logits, 0, row, word)); };
  const auto key = [&](int word) { return key_of(logit(word)); };

  uint32_t top = 0, least = 0;
  for (int word = threadIdx.x; word < words; word += kSelectThreads) top = larger(top, key(word));
  const float largest = logit_of(block_max(top));
  if (filter.is_greedy() || largest == -INFINITY) {
    const auto is_largest = [&](int word) { return Mass(logit(word) == largest); };
    return first_to_reach(words, is_largest, [](Mass) { return Mass{1}; }).key;
  }
  if (filter.has_top_k(words)) {
    const auto one = [](int) { return Mass{1}; };
    least = select(words, 32, key, one, [&](Mass) { return Mass(filter.top_k); }).key;
  }
  const auto kept = [&](int word) {
    return key(word) >= least ? filter.mass(logit(word), largest) : 0;
  };
  if (filter.has_top_p()) {
    least = select(words, 32, key, kept, [&](Mass total) { return filter.nucleus(total); }).key;
  }
  const auto likely = [&, lightest = mass_of(filter.min_p)](int word) {
    const Mass mass = kept(word);
    return mass >= lightest ? mass : 0;
  };
  return draw(words, integer_at(p.random, 0, row), likely).key;
}

__global__ void __launch_bounds__(kSelectThreads, 1) sample_rows(const SampleProblem p) {
  ptx::admit_successor();
  ptx::wait_for_predecessor();
  const uint32_t id = sample_row(p, blockIdx.x);
  if (threadIdx.x == 0) integer_at(p.ids, 0, blockIdx.x) = id;
}

__global__ void __launch_bounds__(kSelectThreads, 1) verify_rows(const VerifyProblem p) {
  ptx::admit_successor();
  ptx::wait_for_predecessor();
  const int64_t row = blockIdx.x, count = p.draft_ids.cols;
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
  const int64_t random = integer_at(p.random, row, count);
  Selected last{0, 0};
  if (is_drafted)
    last = draw(words, random, [&](int word) { return mass_of(target(word) - draft(word)); });
  if (last.total == 0) last = draw(words, random, [&](int word) { return mass_of(target(word)); });
  for (int64_t i = threadIdx.x; i <= count; i += kSelectThreads) {
    integer_at(p.ids, row, i) = i < step    ? load_index(p.draft_ids, row, i)
                                : i == step ? int64_t{last.key}
                                            : -1;
  }
  if (threadIdx.x == 0) integer_at(p.accepted, 0, row) = step;
}

LaunchShape block_for_each(int64_t rows) {
  return {Tiling(1, rows, 1, 1, 1).blocks(), kSelectThreads};
}

}  // namespace

void sample(const SampleProblem& problem, Call& call) {
  launch_kernel(sample_rows, block_for_each(problem.logits.rows), problem, call);
}

void verify_draft(const VerifyProblem& problem, Call& call) {
  launch_kernel(verify_rows, block_for_each(problem.ids.rows), problem, call);
}

}  // namespace gk::cuda
