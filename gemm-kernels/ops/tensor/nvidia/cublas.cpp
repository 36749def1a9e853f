// The batched factorisations and solves that cuSOLVER lacks. It loads cuBLAS itself.
#include "ops/tensor/nvidia/cublas.h"

#include "ops/tensor/batches.h"
#include "ops/tensor/nvidia/addresses.h"
#include "ops/tensor/nvidia/imports.h"

#define GK_IMPORT_REAL(NAME, ...) \
  GK_IMPORT_AS(NAME, sizeof(Real) == 4 ? "cublasS" #NAME : "cublasD" #NAME, __VA_ARGS__)

namespace gk::cuda {
namespace {

using namespace tensor;

constexpr int kOwnDiagonal = 0;  // CUBLAS_DIAG_NON_UNIT

struct Cublas;

template <class Real>
struct Api {
  SharedLibrary file{"cuBLAS", "libcublas.so." + std::to_string(CUDART_VERSION / 1000),
                     "factorisations and solves of several matrices"};
  GK_IMPORT(cublasCreate_v2, int(Handle*));
  GK_IMPORT(cublasSetStream_v2, int(Handle, Handle));
  GK_IMPORT_REAL(getrfBatched, int(Handle, int, Real* const*, int, int*, int*, int));
  GK_IMPORT_REAL(geqrfBatched, int(Handle, int, int, Real* const*, int, Real* const*, int*, int));
  GK_IMPORT_REAL(getrsBatched, int(Handle, int, int, int, const Real* const*, int, const int*,
                                   Real* const*, int, int*, int));
  GK_IMPORT_REAL(trsmBatched, int(Handle, int, int, int, int, int, int, const Real*,
                                  const Real* const*, int, Real* const*, int, int));
};

void check(int status, const char* doing) { check_status("cuBLAS", status, doing); }

template <class Real>
void solve_as(const SolverProblem& p, Call& call) {
  static const Api<Real>& api = *new Api<Real>;
  const Lease<OnStream<Cublas>, Handle> handle(call, OnStream<Cublas>(call), [&] {
    Handle made;
    check(api.cublasCreate_v2(&made), "starting");
    check(api.cublasSetStream_v2(made, call.stream), "taking the stream");
    return made;
  });
  Real** const addresses = reinterpret_cast<Real**>(list_addresses(p, call));
  const int m = p.a.rows, n = p.a.cols;
  for_each_batch(p, kMostInBatch, call, [&](int64_t first, int count) {
    Real **a = addresses + first, **other = a + p.count;
    int* pivots = p.pivots.at<int>(first);
    int bad_argument = 0;  // on the host, unlike getrf's status
    if (p.routine == Routine::getrf) {
      check(api.getrfBatched(*handle, n, a, m, pivots, p.status + first, count), "solving");
    } else if (p.routine == Routine::geqrf) {
      check(api.geqrfBatched(*handle, m, n, a, m, other, &bad_argument, count), "solving");
    } else if (p.routine == Routine::getrs) {
      check(api.getrsBatched(*handle, p.transposes ? kTransposed : kAsIs, n, p.b.cols, a, m, pivots,
                             other, m, &bad_argument, count),
            "solving");
    } else {
      const Real one = 1;
      for (const bool transposes : {p.upper, !p.upper}) {
        check(api.trsmBatched(*handle, kLeft, p.upper ? kUpper : kLower,
                              transposes ? kTransposed : kAsIs, kOwnDiagonal, n, p.b.cols, &one, a,
                              m, other, m, count),
              "solving");
      }
    }
    check(bad_argument, "checking its arguments");
  });
}

}  // namespace

void solve_through_cublas(const SolverProblem& problem, Call& call) {
  problem.type == DType::f64 ? solve_as<double>(problem, call) : solve_as<float>(problem, call);
}

}  // namespace gk::cuda
