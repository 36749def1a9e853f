// Random numbers, through cuRAND's Philox generator.
#include "ops/tensor/nvidia/imports.h"

namespace gk::cuda {
namespace {

using namespace tensor;

constexpr int kPhilox = 161;  // CURAND_RNG_PSEUDO_PHILOX4_32_10

struct Api {
  SharedLibrary file{"cuRAND", "libcurand.so.10", "random numbers"};
  GK_IMPORT(curandCreateGenerator, int(Handle*, int));
  GK_IMPORT(curandSetStream, int(Handle, Handle));
  GK_IMPORT(curandSetPseudoRandomGeneratorSeed, int(Handle, unsigned long long));
  GK_IMPORT(curandSetGeneratorOffset, int(Handle, unsigned long long));
  GK_IMPORT(curandGenerateUniform, int(Handle, float*, size_t));
  GK_IMPORT(curandGenerateNormal, int(Handle, float*, size_t, float, float));
};

void check(int status, const char* doing) { check_status("cuRAND", status, doing); }

class Library final : public Curand {
 public:
  void generate(const Draw& draw, float* out, int64_t count, Call& call) const override {
    if (call.dry_run) return;
    const Lease<OnStream<Curand>, Handle> generator(call, OnStream<Curand>(call), [&] {
      Handle made;
      check(api_.curandCreateGenerator(&made, kPhilox), "starting");
      check(api_.curandSetStream(made, call.stream), "taking the stream");
      return made;
    });
    check(api_.curandSetPseudoRandomGeneratorSeed(*generator, draw.seed), "taking the seed");
    check(api_.curandSetGeneratorOffset(*generator, draw.offset), "taking the offset");
    check(draw.distribution == GK_NORMAL
              ? api_.curandGenerateNormal(*generator, out, count, draw.mean, draw.std)
              : api_.curandGenerateUniform(*generator, out, count),
          "generating");
  }

 private:
  Api api_;
};

}  // namespace

const Curand& curand() {
  static const Library& library = *new Library;
  return library;
}

}  // namespace gk::cuda
