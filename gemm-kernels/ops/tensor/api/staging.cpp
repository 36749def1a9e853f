#include "ops/tensor/api/staging.h"

#include <algorithm>
#include <numeric>

namespace gk::api::toolkit {
namespace {

View laid_out(View view, Order order) {
  const int rank = view.shape.rank;
  int axes[GK_MAX_RANK];  // from the slowest
  std::iota(axes, axes + rank, 0);
  if (order == Order::column_major && rank > 1) std::swap(axes[rank - 1], axes[rank - 2]);
  if (order == Order::channels_last && rank > 1) std::rotate(axes + 1, axes + 2, axes + rank);
  int64_t stride = view.elements > 0;
  for (int i = rank - 1; i >= 0; --i) {
    const int64_t size = view.shape.sizes[axes[i]];
    view.strides[axes[i]] = size == 1 ? 0 : stride;
    stride *= size;
  }
  view.bytes = view.elements * size_of(view.type);
  return view;
}

}  // namespace

bool is_dense(const View& view, Order order) {
  return view.elements == 0 || same_view(view, laid_out(view, order));
}

void require_small(const View& view, int64_t elements, const char* library) {
  if (elements <= INT32_MAX) return;
  throw Error(Fault::unsupported,
              text(view.name, " has shape ", view.shape.text(), ", but ", library,
                   " takes fewer than 2**31 elements at a time; split it"));
}

View Staging::scratch_like(const View& view) const {
  if (view.elements == 0) return view;
  View scratch = laid_out(view, order_);
  scratch.address = reinterpret_cast<uintptr_t>(call_.take(scratch.bytes));
  return scratch;
}

View Staging::copy_of(const View& view) const {
  const View scratch = scratch_like(view);
  copy(view, scratch);
  return scratch;
}

void Staging::copy(const View& from, const View& to) const {
  if (to.elements == 0 || same_view(from, to)) return;
  GK_BACKEND(call_, elementwise)(cast_problem(from, to), call_);
}

void Staging::fill(const View& view, int value) const {
  const Elements number{nullptr, DType::none, double(value), value};
  compute(Op::cast, 1, Frame(view.shape).with_number(0, number), view);
}

void Staging::compute(Op op, int operands, Frame frame, const View& out) const {
  if (out.elements == 0) return;
  ElementwiseProblem problem =
      frame.with(kOut, out).elementwise(op, operands, arithmetic_of(out.type));
  problem.factor = {nullptr, DType::none, 1, 1};
  GK_BACKEND(call_, elementwise)(problem, call_);
}

}  // namespace gk::api::toolkit

namespace gk::cpu {
namespace {

[[noreturn]] void refuse(const char* library) {
  throw Error(Fault::unsupported, api::text("this call runs through ", library,
                                            ", and not on the CPU; use CUDA tensors"));
}

}  // namespace

const tensor::Cudnn& cudnn() { refuse("cuDNN"); }
const tensor::Cusolver& cusolver() { refuse("cuSOLVER"); }
const tensor::Cufft& cufft() { refuse("cuFFT"); }
const tensor::Curand& curand() { refuse("cuRAND"); }

}  // namespace gk::cpu
