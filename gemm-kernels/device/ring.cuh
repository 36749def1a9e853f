// A ring of stages in shared memory, between warps that load and warps that multiply.
// Each stage has operands, any scales, and two barriers: "filled", then "emptied".
#pragma once

#include "ptx/barrier.cuh"
#include "ptx/cluster.cuh"
#include "ptx/order.cuh"
#include "ptx/wgmma.cuh"

namespace gk::cuda {

// The shared-memory addresses of a ring's first stage. The operands are aligned to 1024 bytes.
struct RingMemory {
  static constexpr int kStageBarrierBytes = 16;

  uint32_t operands, scales, barriers;

  // Before the stages' barriers may lie some that await a single arrival, for a kernel's own use.
  GK_DEVICE uint32_t single_barrier(int index) const { return barriers - 8 - 8 * index; }

  // A stage is filled after `fills` arrivals, and emptied after `releases`. `first` is minus the
  // number of single barriers. One thread of each of the block's warps calls this, since a warp
  // sets up barriers one at a time, and slowly.
  template <int kWarps>
  GK_DEVICE void init_barriers(int first, const int& stages, int fills, int releases,
                               int warp) const {
#pragma unroll 1
    for (int i = first + warp; i < 2 * stages; i += kWarps)
      ptx::init_barrier(barriers + 8 * i, i < 0 ? 1 : i % 2 ? releases : fills);
    ptx::publish_barriers();
  }
};

// One warp's position in the ring, whose stages have these many bytes of operands and of scales.
template <int kOperandBytes, int kScaleBytes = 0>
struct Ring {
  static_assert(kOperandBytes % 1024 == 0, "the swizzle repeats every 1024 bytes");

  RingMemory first;
  int stages;
  int stage = 0;
  uint32_t phase = 0;

  GK_DEVICE Ring(const RingMemory& memory, int count) : first(memory), stages(count) {}

  GK_DEVICE uint32_t operands() const { return first.operands + stage * kOperandBytes; }
  GK_DEVICE uint32_t scales() const { return first.scales + stage * kScaleBytes; }
  GK_DEVICE uint32_t filled() const {
    return first.barriers + RingMemory::kStageBarrierBytes * stage;
  }
  GK_DEVICE void wait_until_empty() const { ptx::wait(filled() + 8, phase ^ 1); }

  // Past up to all stages, from the start.
  GK_DEVICE void skip(int count) { phase = count == stages, stage = phase ? 0 : count; }

  GK_DEVICE void advance() { advance_if(true); }
  GK_DEVICE void advance_if(bool moves) {
    const bool wraps = (stage += moves) == stages;
    stage = wraps ? 0 : stage;
    phase ^= wraps;
  }
};

// The ring as a warp that multiplies on Hopper sees it. Each such warp releases each stage once.
template <int kOperandBytes, int kScaleBytes = 0>
struct MathRing : Ring<kOperandBytes, kScaleBytes> {
  uint32_t first_location;  // of the operands, for descriptors
  uint32_t first_release;   // the barrier that this lane tells, or 0
  bool seen_filled = false;

  // `paired` blocks write into each other's stages, so both must hear that a stage is free.
  // Values go through `held` lest the compiler work them out again in every step of the main loop.
  GK_DEVICE MathRing(const RingMemory& memory, int count, bool paired, int lane)
      : Ring<kOperandBytes, kScaleBytes>(memory, count) {
    const uint32_t emptied = this->first.barriers + 8;
    first_release = ptx::held(lane > paired ? 0
                              : paired      ? ptx::address_in(lane & 1, emptied)
                                            : emptied,
                              lane);
    first_location = ptx::held(ptx::location_of(this->first.operands));
    this->first.scales = ptx::held(this->first.scales);
    this->first.barriers = ptx::held(this->first.barriers);
  }

  GK_DEVICE uint32_t location() const {
    return first_location + this->stage * (kOperandBytes / 16);
  }

  // Asking while a product runs hides the barrier's latency from `wait_until_filled`.
  GK_DEVICE void peek() { seen_filled = ptx::test(this->filled(), this->phase); }
  GK_DEVICE void wait_until_filled() const { ptx::wait(this->filled(), this->phase); }

  GK_DEVICE void release(int stage) const {
    if (first_release)
      ptx::arrive_in_cluster(first_release + RingMemory::kStageBarrierBytes * stage);
  }
};

}  // namespace gk::cuda
