// Factorisations and their solves, through cuSOLVER's dense calls, a matrix at a time.
#include "ops/tensor/nvidia/imports.h"
#include "ops/tensor/nvidia/triangle.h"

#define GK_IMPORT_REAL(NAME, ...) \
  GK_IMPORT_AS(NAME, sizeof(Real) == 4 ? "cusolverDnS" #NAME : "cusolverDnD" #NAME, __VA_ARGS__)

namespace gk::cuda {
namespace {

using namespace tensor;

constexpr int kLower = 0;        // CUBLAS_FILL_MODE_LOWER
constexpr int kUpper = 1;        // CUBLAS_FILL_MODE_UPPER
constexpr int kAsIs = 0;         // CUBLAS_OP_N
constexpr int kTransposed = 1;   // CUBLAS_OP_T
constexpr int kLeft = 0;         // CUBLAS_SIDE_LEFT
constexpr int kOnlyValues = 0;   // CUSOLVER_EIG_MODE_NOVECTOR
constexpr int kWithVectors = 1;  // CUSOLVER_EIG_MODE_VECTOR

template <class Real>
struct Api {
  SharedLibrary file{"cuSOLVER", "libcusolver.so." + std::to_string(CUDART_VERSION / 1000 - 1),
                     "factorisations and their solves"};
  GK_IMPORT(cusolverDnCreate, int(Handle*));
  GK_IMPORT(cusolverDnSetStream, int(Handle, Handle));
  GK_IMPORT_REAL(potrf_bufferSize, int(Handle, int, int, Real*, int, int*));
  GK_IMPORT_REAL(potrf, int(Handle, int, int, Real*, int, Real*, int, int*));
  GK_IMPORT_REAL(getrf_bufferSize, int(Handle, int, int, Real*, int, int*));
  GK_IMPORT_REAL(getrf, int(Handle, int, int, Real*, int, Real*, int*, int*));
  GK_IMPORT_REAL(geqrf_bufferSize, int(Handle, int, int, Real*, int, int*));
  GK_IMPORT_REAL(geqrf, int(Handle, int, int, Real*, int, Real*, Real*, int, int*));
  GK_IMPORT_REAL(potrs, int(Handle, int, int, int, const Real*, int, Real*, int, int*));
  GK_IMPORT_REAL(getrs, int(Handle, int, int, int, const Real*, int, const int*, Real*, int, int*));
  GK_IMPORT_REAL(ormqr_bufferSize, int(Handle, int, int, int, int, int, const Real*, int,
                                       const Real*, const Real*, int, int*));
  GK_IMPORT_REAL(ormqr, int(Handle, int, int, int, int, int, const Real*, int, const Real*, Real*,
                            int, Real*, int, int*));
  GK_IMPORT_REAL(gesvd_bufferSize, int(Handle, int, int, int*));
  GK_IMPORT_REAL(gesvd, int(Handle, signed char, signed char, int, int, Real*, int, Real*, Real*,
                            int, Real*, int, Real*, int, Real*, int*));
  GK_IMPORT_REAL(syevd_bufferSize, int(Handle, int, int, int, const Real*, int, const Real*, int*));
  GK_IMPORT_REAL(syevd, int(Handle, int, int, int, Real*, int, Real*, Real*, int, int*));
};

void check(int status, const char* doing) { check_status("cuSOLVER", status, doing); }

// One matrix of a problem.
template <class Real>
struct Step {
  const Api<Real>& api;
  Handle handle;
  const SolverProblem& p;
  int64_t index;

  int m = p.a.rows, n = p.a.cols;
  int triangle = p.upper ? kUpper : kLower, form = p.transposes ? kTransposed : kAsIs;
  int job = p.with_vectors ? kWithVectors : kOnlyValues;
  Real *a = p.a.at<Real>(index), *b = p.b.at<Real>(index), *values = p.values.at<Real>(index);
  int* pivots = p.pivots.at<int>(index);

  int measure(int* length) const {
    switch (p.routine) {
      case Routine::potrf:
        return api.potrf_bufferSize(handle, triangle, n, a, m, length);
      case Routine::getrf:
        return api.getrf_bufferSize(handle, m, n, a, m, length);
      case Routine::geqrf:
        return api.geqrf_bufferSize(handle, m, n, a, m, length);
      case Routine::ormqr:
        return api.ormqr_bufferSize(handle, kLeft, form, m, p.b.cols, p.values.rows, a, m, values,
                                    b, m, length);
      case Routine::gesvd:
        return api.gesvd_bufferSize(handle, m, n, length);
      case Routine::syevd:
        return api.syevd_bufferSize(handle, job, triangle, n, a, m, values, length);
      default:
        return *length = 0;
    }
  }

  int run(Real* work, int length, int* status) const {
    switch (p.routine) {
      case Routine::potrf:
        return api.potrf(handle, triangle, n, a, m, work, length, status);
      case Routine::getrf:
        return api.getrf(handle, m, n, a, m, work, pivots, status);
      case Routine::geqrf:
        return api.geqrf(handle, m, n, a, m, values, work, length, status);
      case Routine::potrs:
        return api.potrs(handle, triangle, n, p.b.cols, a, m, b, m, status);
      case Routine::getrs:
        return api.getrs(handle, form, n, p.b.cols, a, m, pivots, b, m, status);
      case Routine::ormqr:
        return api.ormqr(handle, kLeft, form, m, p.b.cols, p.values.rows, a, m, values, b, m, work,
                         length, status);
      case Routine::gesvd: {
        const char of_u = !p.with_vectors ? 'N' : p.u.cols == m ? 'A' : 'S';
        return api.gesvd(handle, of_u, p.with_vectors ? 'A' : 'N', m, n, a, m, values,
                         p.u.at<Real>(index), m, p.vh.at<Real>(index), n, work, length, nullptr,
                         status);
      }
      default:
        return api.syevd(handle, job, triangle, n, a, m, values, work, length, status);
    }
  }
};

template <class Real>
void solve_each(const Api<Real>& api, const SolverProblem& p, Call& call) {
  const Lease<OnStream<Cusolver>, Handle> handle(call.device, OnStream<Cusolver>(call), [&] {
    Handle made;
    check(api.cusolverDnCreate(&made), "starting");
    check(api.cusolverDnSetStream(made, call.stream), "taking the stream");
    return made;
  });
  int length;
  check(Step<Real>{api, *handle, p, 0}.measure(&length), "sizing its workspace");
  Real* work = static_cast<Real*>(call.take(length * sizeof(Real)));
  int* unread = p.status ? nullptr : static_cast<int*>(call.take(sizeof(int)));
  for (int64_t i = 0; i < p.count && !call.dry_run; ++i) {
    check(Step<Real>{api, *handle, p, i}.run(work, length, p.status ? p.status + i : unread),
          "solving");
  }
}

class Library final : public Cusolver {
 public:
  void solve(const SolverProblem& p, Call& call) const override {
    p.type == DType::f64 ? solve_each(doubles_, p, call) : solve_each(floats_, p, call);
    if (p.routine == Routine::potrf) keep_triangle(p, call);
  }

 private:
  Api<float> floats_;
  Api<double> doubles_;
};

}  // namespace

const Cusolver& cusolver() {
  static const Library& library = *new Library;
  return library;
}

}  // namespace gk::cuda
