// Fourier transforms, through cuFFT's plans, with our workspace as their work area.
#include <utility>

#include "ops/tensor/nvidia/imports.h"

namespace gk::cuda {
namespace {

using namespace tensor;

constexpr int kForward = -1;           // CUFFT_FORWARD
constexpr int kInverse = 1;            // CUFFT_INVERSE
constexpr int kComplex = 0x29;         // CUFFT_C2C
constexpr int kOfReals = 0x2a;         // CUFFT_R2C
constexpr int kToReals = 0x2c;         // CUFFT_C2R
constexpr int kComplexDoubles = 0x69;  // CUFFT_Z2Z
constexpr int kOfRealDoubles = 0x6a;   // CUFFT_D2Z
constexpr int kToRealDoubles = 0x6c;   // CUFFT_Z2D

using Size = long long;

struct Api {
  SharedLibrary file{"cuFFT", "libcufft.so." + std::to_string(CUDART_VERSION / 1000 - 1),
                     "Fourier transforms"};
  GK_IMPORT(cufftCreate, int(int*));
  GK_IMPORT(cufftDestroy, int(int));
  GK_IMPORT(cufftSetAutoAllocation, int(int, int));
  GK_IMPORT(cufftMakePlanMany64,
            int(int, int, Size*, Size*, Size, Size, Size*, Size, Size, int, Size, size_t*));
  GK_IMPORT(cufftSetWorkArea, int(int, void*));
  GK_IMPORT(cufftSetStream, int(int, Handle));
  GK_IMPORT(cufftXtExec, int(int, void*, void*, int));
};

void check(int status, const char* doing) { check_status("cuFFT", status, doing); }

class Plan {
 public:
  explicit Plan(const Api& api) : destroy_(api.cufftDestroy) {
    check(api.cufftCreate(&handle), "starting");
  }
  Plan(Plan&& other)
      : handle(other.handle),
        workspace_bytes(other.workspace_bytes),
        destroy_(std::exchange(other.destroy_, nullptr)) {}
  ~Plan() {
    if (destroy_) destroy_(handle);
  }

  int handle;
  size_t workspace_bytes = 0;

 private:
  int (*destroy_)(int);
};

class Library final : public Cufft {
 public:
  void transform(const Fft& p, void* x, void* out, Call& call) const override {
    const Lease<Fft, Plan, kMostPlans> lease(call, p, [&] { return plan_for(p); });
    const Plan& plan = *lease;
    void* workspace = call.take(plan.workspace_bytes);
    if (call.dry_run) return;
    check(api_.cufftSetStream(plan.handle, call.stream), "taking the stream");
    check(api_.cufftSetWorkArea(plan.handle, workspace), "taking the workspace");
    const bool inverts = p.transform == GK_INVERSE_FFT || p.transform == GK_INVERSE_FFT_TO_REALS;
    check(api_.cufftXtExec(plan.handle, x, out, inverts ? kInverse : kForward), "transforming");
  }

 private:
  Plan plan_for(Fft p) const {
    constexpr int kTypes[2][4] = {
        {kComplex, kComplex, kOfReals, kToReals},
        {kComplexDoubles, kComplexDoubles, kOfRealDoubles, kToRealDoubles}};
    Plan plan(api_);
    check(api_.cufftSetAutoAllocation(plan.handle, false), "planning");
    check(api_.cufftMakePlanMany64(plan.handle, p.axes, p.sizes.data(), nullptr, 1, 1, nullptr, 1,
                                   1, kTypes[p.type == DType::f64][p.transform], p.count,
                                   &plan.workspace_bytes),
          "planning");
    return plan;
  }

  Api api_;
};

}  // namespace

const Cufft& cufft() {
  static const Library& library = *new Library;
  return library;
}

}  // namespace gk::cuda
