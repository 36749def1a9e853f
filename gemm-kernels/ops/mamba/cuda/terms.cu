#include "ops/mamba/cuda/terms.h"

#include "ops/mamba/cuda/elements.cuh"

namespace gk::cuda::ssm {
namespace {

constexpr int kThreads = 256;

struct Params {
  SumOfTerms sum;
  int sharers;  // threads to an element
};

__global__ void __launch_bounds__(kThreads) sum_terms(const Params p) {
  __shared__ float partial[kThreads];
  ptx::wait_for_predecessor();
  const SumOfTerms& sum = p.sum;
  const int width = kThreads / p.sharers, sharer = threadIdx.x / width;
  int64_t element = int64_t{blockIdx.x} * width + threadIdx.x % width;
  const bool exists = element < sum.elements;
  float total = 0;
#pragma unroll 4
  for (int64_t i = sharer; exists && i < sum.count; i += p.sharers) {
    total += *address_of<float>(sum.terms, i * sum.elements + element);
  }
  for (int half = p.sharers / 2; half > 0; half /= 2) {
    if (sharer >= half && sharer < 2 * half) partial[threadIdx.x] = total;
    __syncthreads();
    if (sharer < half) total += partial[threadIdx.x + half * width];
  }
  if (!exists || sharer != 0) return;
  int64_t offset = 0;
#pragma unroll
  for (int axis = 3; axis > 0; --axis) {
    offset += element % sum.sizes[axis] * sum.target.strides[axis];
    element /= sum.sizes[axis];
  }
  store(sum.target, offset + element * sum.target.strides[0], total);
}

}  // namespace

SumOfTerms::SumOfTerms(const Array& target, const Extent& all, int64_t parts, Call& call)
    : target(target) {
  if (!target.present()) return;
  for (int axis = 3; axis >= 0; --axis) {
    if (target.strides[axis] == 0) continue;
    terms.strides[axis] = elements;
    elements *= sizes[axis] = all[axis];
  }
  terms.part_stride = elements;
  for (int axis = 3; axis >= 0; --axis) {
    if (target.strides[axis] != 0) continue;
    terms.strides[axis] = terms.part_stride;
    terms.part_stride *= all[axis];
  }
  count = parts * (terms.part_stride / elements);
  terms.type = DType::f32;
  terms.data = call.take(count * elements * sizeof(float));
}

void SumOfTerms::finish(const Call& call) const {
  if (!target.present()) return;
  constexpr int64_t kEnoughThreads = 1 << 18;
  int sharers = 1;
  while (sharers < kThreads && 8 * sharers < count && elements * sharers < kEnoughThreads) {
    sharers *= 2;
  }
  const Tiling tiling(1, 1, elements, 1, kThreads / sharers);
  launch_kernel(sum_terms, {tiling.blocks(), kThreads}, Params{*this, sharers}, call);
}

}  // namespace gk::cuda::ssm
