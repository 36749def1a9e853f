// The reference: one element at a time. Lines of floats are folded in double.
#include <cstring>

#include "core/rows.h"
#include "ops/tensor/functions.h"
#include "ops/tensor/row_jobs.h"

namespace gk::cpu {
namespace {

using namespace tensor;

template <class Element>
Element& element_at(const Elements& tensor, int64_t offset) {
  return static_cast<Element*>(tensor.data)[offset];
}

Matrix one_element(const Elements& tensor, int64_t offset) {
  return {&element_at<char>(tensor, offset * size_of(tensor.type)), tensor.type, 1, 1, 1, 0, 0, 1};
}

template <class T>
[[gnu::noinline]] T read(const Elements& tensor, int64_t offset) {
  if (!tensor.present()) return tensor.number<T>();
  if (tensor.type == DType::boolean) return element_at<uint8_t>(tensor, offset) != 0;
  if constexpr (kIsReal<T>) {
    if (tensor.type == DType::f64) return element_at<double>(tensor, offset);
    if (tensor.type == DType::f32) return element_at<float>(tensor, offset);
    float value;
    load(one_element(tensor, offset), {0, 0, 0, 1}, &value);
    return value;
  }
  if (tensor.type == DType::i64) return element_at<int64_t>(tensor, offset);
  if (tensor.type == DType::i32) return element_at<int32_t>(tensor, offset);
  if (tensor.type == DType::i16) return element_at<int16_t>(tensor, offset);
  if (tensor.type == DType::i8) return element_at<int8_t>(tensor, offset);
  return element_at<uint8_t>(tensor, offset);
}

template <class T>
[[gnu::noinline]] void write(const Elements& tensor, int64_t offset, T value) {
  if (!tensor.present()) return;
  if (tensor.type == DType::boolean) {
    element_at<uint8_t>(tensor, offset) = value != 0;
  } else if (tensor.type == DType::f64) {
    element_at<double>(tensor, offset) = value;
  } else if (arithmetic_of(tensor.type) == Arithmetic::i64) {
    const int64_t integer = to_integer(value);  // whose low bytes come first
    memcpy(one_element(tensor, offset).data, &integer, size_of(tensor.type));
  } else {
    const float real = value;
    store(one_element(tensor, offset), {0, 0, 0, 1}, &real);
    if (tensor.type != DType::e5m2) return;
    uint8_t& code = element_at<uint8_t>(tensor, offset);
    code = with_e5m2_overflow(code, real);
  }
}

// The one strided loop. It visits the offsets of each element.
template <class Visit>
void for_each(const Space& space, Offsets at, Visit visit) {
  int64_t index[Space::kMostAxes] = {};
  for (int64_t left = space.count(); left > 0; --left) {
    visit(at);
    for (int axis = 0; axis < space.rank; ++axis) {
      at.advance(space.axes[axis].strides, 1);
      if (++index[axis] < space.axes[axis].size) break;
      at.advance(space.axes[axis].strides, -index[axis]);
      index[axis] = 0;
    }
  }
}

template <class T>
struct Inputs {
  T values[kMostInputs] = {};

  Inputs(const Elements* slots, int count, const Offsets& at) {
    for (int slot = 0; slot < count; ++slot) values[slot] = read<T>(slots[slot], at.of[slot]);
  }
};

template <class Job>
void take_in(const Job& job, typename Job::State& state, const Elements* slots, const Offsets& at) {
  const Inputs<typename Job::Value> in(slots, Job::kInputs, at);
  job.with_step([&](auto step) { step(state, in.values, at.of[kPosition]); });
}

template <class Job>
auto summarize(const Job& job, const LineProblem& problem, const Offsets& line) {
  using T = typename Job::Value;
  const Elements &first = problem.slots[kFirst], &second = problem.slots[kSecond];
  if constexpr (Job::kMayBeGiven) {
    if (job.given) {
      return job.of_statistics(read<T>(first, line.of[kFirst]), read<T>(second, line.of[kSecond]));
    }
  }
  auto state = job.start();
  for_each(problem.reduced, line,
           [&](const Offsets& at) { take_in(job, state, problem.slots, at); });
  const Summary<T> summary = job.conclude(state);
  write(first, line.of[kFirst], summary.first);
  if constexpr (Job::kHasPositions) {
    write(second, line.of[kSecond], summary.position);
  } else {
    write(second, line.of[kSecond], summary.second);
  }
  return summary;
}

template <class Job>
void sweep(const Job& job, const LineProblem& problem) {
  for_each(problem.kept, {}, [&](const Offsets& line) {
    [[maybe_unused]] const auto summary = summarize(job, problem, line);
    if constexpr (Job::kMapInputs > 0) {
      for_each(problem.reduced, line, [&](const Offsets& at) {
        const Inputs<typename Job::Value> in(problem.slots, Job::kMapInputs, at);
        write(problem.slots[kOut], at.of[kOut], job.map(summary, in.values));
      });
    }
  });
}

template <class Job>
void scan(const Job& job, const LineProblem& problem) {
  for_each(problem.kept, {}, [&](const Offsets& line) {
    auto state = job.start();
    for_each(problem.reduced, line, [&](const Offsets& at) {
      take_in(job, state, problem.slots, at);
      const auto summary = job.conclude(state);
      write(problem.slots[kOut], at.of[kOut], summary.first);
      write(problem.slots[kSecond], at.of[kSecond], summary.position);
    });
  });
}

}  // namespace

void elementwise(const ElementwiseProblem& problem, Call& call) {
  if (call.dry_run) return;
  with_instance(problem, [&]<class T, int kOperands>(T, std::integral_constant<int, kOperands>) {
    const T factor = problem.factor.number<T>();
    for_each(problem.space, {}, [&](const Offsets& at) {
      const Inputs<T> in(problem.slots, kOperands, at);
      T result = 0;
      with_function<T, kOperands>(problem.op, [&](auto function) {
        result = function(in.values[0], in.values[1], in.values[2], factor);
      });
      write(problem.slots[kOut], at.of[kOut], result);
    });
  });
}

void reduce_lines(const LineProblem& problem, Call& call) {
  if (call.dry_run) return;
  const auto run = [&](const auto& job) { sweep(job, problem); };
  if (problem.arithmetic == Arithmetic::i64) return with_reducer<int64_t>(problem.settings, run);
  with_reducer<double>(problem.settings, run);
}

void scan_lines(const LineProblem& problem, Call& call) {
  if (call.dry_run) return;
  const auto run = [&](const auto& job) { scan(job, problem); };
  if (problem.arithmetic == Arithmetic::i64) return with_scanner<int64_t>(problem.settings, run);
  with_scanner<double>(problem.settings, run);
}

void normalize_lines(const LineProblem& problem, Call& call) {
  if (call.dry_run) return;
  with_row_job<double>(problem.settings, [&](const auto& job) { sweep(job, problem); });
}

// Entries of the index are visited in rising order, so the last of equal ones is written last.
void copy_slices(const IndexProblem& problem, Call& call) {
  if (call.dry_run) return;
  for_each(problem.space, {}, [&](const Offsets& at) {
    const int64_t slice = load_index(problem.index, 0, at.of[kPosition]);
    char* dense = static_cast<char*>(problem.dense) + at.of[IndexProblem::kDense] * problem.bytes;
    if (slice < 0 || slice >= problem.slices) {
      if (!problem.scatters) memset(dense, 0, problem.bytes);
      return;
    }
    const int64_t offset = at.of[IndexProblem::kIndexed] + slice * problem.slice_stride;
    char* indexed = static_cast<char*>(problem.indexed) + offset * problem.bytes;
    memcpy(problem.scatters ? indexed : dense, problem.scatters ? dense : indexed, problem.bytes);
  });
}

}  // namespace gk::cpu
