#include "device/runtime.h"
#include "ops/tensor/nvidia/addresses.h"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

constexpr int kThreads = 128;

struct Stack {
  char* first;
  int64_t step;  // in bytes
};

struct Params {
  void** addresses;
  int64_t count;
  Stack a, other;
};

__global__ void __launch_bounds__(kThreads) write_addresses(const Params p) {
  ptx::wait_for_predecessor();
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i >= p.count) return;
  p.addresses[i] = p.a.first + i * p.a.step;
  p.addresses[p.count + i] = p.other.first + i * p.other.step;
}

}  // namespace

void** list_addresses(const tensor::SolverProblem& p, Call& call) {
  const auto stack = [&](const tensor::Matrices& each) {
    return Stack{static_cast<char*>(each.data),
                 each.data ? int64_t{each.rows} * each.cols * size_of(p.type) : 0};
  };
  const Params params{static_cast<void**>(call.take(2 * p.count * sizeof(void*))), p.count,
                      stack(p.a), stack(p.routine == tensor::Routine::geqrf ? p.values : p.b)};
  launch_kernel(write_addresses, {unsigned(ceil_div<int64_t>(p.count, kThreads)), kThreads}, params,
                call);
  return params.addresses;
}

}  // namespace gk::cuda
