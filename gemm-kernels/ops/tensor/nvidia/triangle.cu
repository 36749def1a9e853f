#include "device/runtime.h"
#include "ops/tensor/nvidia/triangle.h"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

constexpr int kThreads = 128;

struct Params {
  void* data;
  int64_t columns;  // of all matrices
  int size;
  bool upper;
};

template <class Real>
__global__ void __launch_bounds__(kThreads) clear_columns(const Params p) {
  ptx::wait_for_predecessor();
  ptx::admit_successor();
  for (int64_t column = blockIdx.x; column < p.columns; column += gridDim.x) {
    const int diagonal = column % p.size, end = p.upper ? p.size : diagonal;
    for (int row = (p.upper ? diagonal + 1 : 0) + threadIdx.x; row < end; row += kThreads) {
      static_cast<Real*>(p.data)[column * p.size + row] = 0;
    }
  }
}

}  // namespace

void keep_triangle(const tensor::SolverProblem& problem, Call& call) {
  const Params params{problem.a.data, problem.count * problem.a.cols, problem.a.rows,
                      problem.upper};
  launch_kernel(problem.type == DType::f64 ? clear_columns<double> : clear_columns<float>,
                {unsigned(smaller<int64_t>(params.columns, INT32_MAX)), kThreads}, params, call);
}

}  // namespace gk::cuda
