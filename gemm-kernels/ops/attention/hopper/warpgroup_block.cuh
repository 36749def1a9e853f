// Blocks for Hopper: two warpgroups with wgmma and 64 rows each, which stay for many jobs.
#pragma once

#include "ops/attention/hopper/tile_producer.cuh"
#include "ops/attention/tiled/passes.cuh"
#include "ptx/grid.cuh"
#include "ptx/wgmma.cuh"

namespace gk::cuda::tiled {

template <class T>
class WarpgroupBlock {
 public:
  static constexpr bool kIsAsynchronous = true;
  static constexpr int kSlabs = 1;

  GK_DEVICE void run(const Params& p) {
    constexpr bool kTakesTurns = T::kPass == Pass::forward;
    if (kTakesTurns && group_ == 1) pass_turn();
#pragma unroll 1
    for (;; rings_.own.advance()) {
      ptx::wait(rings_.own.filled(), rings_.own.phase);
      if (job().head < 0) break;
      run_pass<T>(p, *this);
    }
    if (kTakesTurns && group_ == 0) take_turn();  // so that no barrier is left half full
  }

  GK_DEVICE const Job& job() const { return ptx::shared_at<Job>(rings_.job_place()); }
  GK_DEVICE uint32_t terms() const { return rings_.terms_place(); }

  GK_DEVICE Step await_step() const { return await(rings_.first); }
  GK_DEVICE void await_second() const { await(rings_.second); }

  template <int kOperand>
  GK_DEVICE void across(float (&d)[1][T::kStep / 2]) const {
    constexpr DType kType = T::type(kOperand);
    const uint32_t rows = ptx::location_of(
        rings_.own.operands() + kOperand * T::tile_bytes(0, T::kRows) + group_ * 64 * kLineBytes);
    const uint32_t cols = streamed(kOperand);
    ptx::begin_products();
#pragma unroll
    for (int byte = 0; byte < T::bytes(kOperand); byte += 32) {
      const auto describe = [&](uint32_t first, int tile_rows) {
        return ptx::describe_operand(
            first + (byte / kLineBytes * tile_rows * kLineBytes + byte % kLineBytes) / 16);
      };
      ptx::multiply<kType, kType>(d[0], describe(rows, T::kRows), describe(cols, T::kStep),
                                  byte > 0);
    }
  }

  template <int kOperand, int kCount>
  GK_DEVICE void along(float (&d)[1][kCount], uint32_t (&pairs)[1][T::kStep / 4]) const {
    const uint32_t rows = streamed(kOperand);
    settle(d), settle(pairs);
    ptx::begin_products();
#pragma unroll
    for (int row = 0; row < T::kStep; row += 16) {
      const uint32_t* four = pairs[0] + row / 4;
      ptx::multiply_from_registers<T::kMath, true>(
          d[0], {four[0], four[1], four[2], four[3]},
          ptx::describe_transposed(rows + row * kLineBytes / 16, T::kStep));
    }
  }

  // d = fours @ that part of the values' columns.
  template <int kCount>
  GK_DEVICE void along_fp8(float (&d)[1][kCount], uint32_t (&fours)[1][T::kStep / 8],
                           int part) const {
    const uint32_t keys = streamed(1) + part * T::kStep / 16;
    settle(fours);
    ptx::begin_products();
#pragma unroll
    for (int key = 0; key < T::kStep; key += 32) {
      const uint32_t* four = fours[0] + key / 8;
      ptx::multiply_from_registers<T::kMath>(d[0], {four[0], four[1], four[2], four[3]},
                                             ptx::describe_operand(keys + key / 16), key > 0);
    }
  }

  GK_DEVICE void commit() const { ptx::commit_products(); }
  GK_DEVICE void await_all() const { ptx::wait_for_products(0); }
  GK_DEVICE void await_all_but_last() const { ptx::wait_for_products(1); }
  GK_DEVICE void settle(auto& registers) const { ptx::pin(registers[0]); }

  GK_DEVICE void release_own(bool is_done) const {
    if (is_done) release(rings_.own);
  }
  GK_DEVICE void release_first() { release(rings_.first), rings_.first.advance(); }
  GK_DEVICE void release_second() { release(rings_.second), rings_.second.advance(); }

  GK_DEVICE void take_turn() const { ptx::sync_on<kConsumers>(kTurns + group_); }
  GK_DEVICE void pass_turn() const { ptx::tell_on<kConsumers>(kTurns + 1 - group_); }

 private:
  static constexpr int kTurns = 2;  // the first of two barriers

  GK_DEVICE static Step await(const auto& ring) {
    ptx::wait(ring.filled(), ring.phase);
    const Step step = ptx::shared_at<Step>(ring.scales());
    if (step.flags & Step::kThreadsCopied) ptx::order_before_copy_engine();  // as wgmma reads
    return step;
  }
  GK_DEVICE static void release(const auto& ring) {
    __syncwarp();
    if (ptx::lane_index() == 0) ptx::arrive(ring.filled() + 8);
  }
  GK_DEVICE uint32_t streamed(int operand) const {
    return ptx::location_of(operand ? rings_.second.operands() : rings_.first.operands());
  }

  Rings<T> rings_;
  const int group_ = ptx::held(threadIdx.x / 128);
};

template <class T>
__global__ void __launch_bounds__(kConsumers + kCopyingThreads, 1)
    tiles_in_warpgroups(const __grid_constant__ Params p) {
  ptx::admit_successor();
  if (threadIdx.x < Rings<T>::kBarriers) {
    ptx::init_barrier(Rings<T>::barriers_after(0) + 8 * threadIdx.x,
                      threadIdx.x % 2 ? kConsumers / 32 : 1);
    ptx::publish_barriers();
  }
  __syncthreads();
  ptx::wait_for_predecessor();
  if (ptx::held(threadIdx.x / 128) < kConsumers / 128) {
    ptx::grow_registers<224>();
    WarpgroupBlock<T>().run(p);
  } else {
    ptx::shrink_registers<56>();
    TileProducer<T>(p).run();
  }
}

template <DType kType, Pass kPass, int kSize, int kValueSize, DType kMath>
struct MixedInstance {
  static constexpr int kStep = (kPass == Pass::forward ? 128 : 64) / (kValueSize > 128 ? 2 : 1);
  using T = Traits<kType, kPass, kSize, kValueSize, 128, kStep, kMath>;

  static Kernel kernel() {
    return {
        tiles_in_warpgroups<T>, kPass, T::kRows, kStep, kValueSize, kConsumers + kCopyingThreads,
        Rings<T>::kSharedBytes};
  }
};

template <DType kType, Pass kPass, int kSize, int kValueSize>
using WarpgroupInstance = MixedInstance<kType, kPass, kSize, kValueSize, kType>;

}  // namespace gk::cuda::tiled
