// The one strided loop of the kernels: where a thread's patches lie, and how it goes through them.
#pragma once

#include "device/runtime.h"
#include "ops/tensor/cuda/quad.cuh"
#include "ptx/grid.cuh"

namespace gk::cuda::toolkit {

// A rolled loop cannot index registers. It works on the first, and rotates them.
template <class Item, int kCount>
GK_DEVICE void rotate(Item (&items)[kCount]) {
  const Item first = items[0];
#pragma unroll
  for (int i = 1; i < kCount; ++i) items[i - 1] = items[i];
  items[kCount - 1] = first;
}

struct Patch {
  Offsets at;
  uint32_t counts = 0;  // a byte for each quad: how many of its elements exist
};

// A thread's part of a tiling.
struct Place {
  int64_t group, split;
  int lane;
  int lines = 0;  // of its group that exist
  Offsets at;     // of the first of those

  GK_DEVICE explicit Place(const Tiling& tiling) {
    const int group_shift = kBlockShift - tiling.lane_shift, thread = threadIdx.x;
    // Neighbouring threads take neighbouring quads.
    lane = tiling.along ? thread & (tiling.lanes() - 1) : thread >> group_shift;
    split = tiling.by_blocks_per_split.quotient(blockIdx.x);
    group = ((blockIdx.x - split * tiling.blocks_per_split) << group_shift) +
            (tiling.along ? thread >> tiling.lane_shift : thread & ((1 << group_shift) - 1));
    if (group >= tiling.groups) return;
    lines = 1;
    if (tiling.kept.space.rank == 0) return;
    const int64_t first = tiling.kept.advance(group, at) * tiling.lines_per_group();
    at.advance(tiling.kept.space.axes[0].strides, first);
    lines = smaller<int64_t>(tiling.width - first, tiling.lines_per_group());
  }

  GK_DEVICE Patch patch(const Tiling& tiling, int64_t number) const {
    Patch patch{at};
    if (lines == 0 || number >= tiling.patches) return patch;
    const int spread = 1 << tiling.spread_shift, unit = tiling.along ? kQuad : 1;
    const int64_t tile = tiling.reduced.advance(number >> tiling.spread_shift, patch.at);
    const int64_t first = (tile * (kPatchQuads * spread) + (number & (spread - 1))) * unit;
    patch.at.advance(tiling.reduced.space.axes[0].strides, first);
    const int left = smaller<int64_t>(tiling.length - first, 1 << 30);
    if (left >= ((kPatchQuads - 1) * spread + 1) * unit) {
      patch.counts = (tiling.along ? kQuad : lines) * 0x01010101u;
      return patch;
    }
#pragma unroll
    for (int quad = 0; quad < kPatchQuads; ++quad) {
      const int here = larger(left - quad * spread * unit, 0);
      patch.counts |= (tiling.along ? smaller(here, kQuad) : here > 0 ? lines : 0) << 8 * quad;
    }
    return patch;
  }

  // Every thread of the block makes as many turns, with an empty patch where it has none.
  template <class Visit>
  GK_DEVICE void for_each_patch(const Tiling& tiling, Visit visit) const {
    const int64_t begin = split * tiling.patches_per_split;
    const int64_t end = smaller(begin + tiling.patches_per_split, tiling.patches);
#pragma unroll 1
    for (int64_t first = begin; first < end; first += tiling.lanes()) {
      visit(patch(tiling, first + lane));
    }
  }
};

// One quad of each input, decoded.
template <class T, int kInputs>
struct Quads {
  T values[kInputs][kQuad];
  int index, count;

  GK_DEVICE int64_t offset(const Tiling& tiling, const Patch& patch, int slot) const {
    return patch.at.of[slot] + index * tiling.slots[slot].quad_stride;
  }

  struct Element {
    T of[kInputs];
  };

  GK_DEVICE Element operator[](int element) const {
    Element inputs;
#pragma unroll
    for (int slot = 0; slot < kInputs; ++slot) inputs.of[slot] = values[slot][element];
    return inputs;
  }
};

template <class T, int kInputs, Reach kReach = Reach::own>
class Loaded {
 public:
  GK_DEVICE Loaded(const Tiling& tiling, const Patch& patch) : counts_(patch.counts) {
#pragma unroll
    for (int slot = 0; slot < kInputs; ++slot) {
      const Access& from = tiling.slots[slot];
      if (!from.present()) continue;
      with_bits<T, kReach>(from.bytes, [&](auto bits) GK_INLINE {
        load(from, static_cast<const decltype(bits)*>(from.data) + patch.at.of[slot], raw_[slot]);
      });
    }
  }

  // The loop is rolled, so that each function and conversion is compiled for one quad only.
  template <class Visit>
  GK_DEVICE void for_each_quad(const Tiling& tiling, Visit visit) const {
    Loaded rest = *this;
#pragma unroll 1
    for (int index = 0; rest.counts_ != 0; ++index, rest.counts_ >>= 8) {
      Quads<T, kInputs> quads;
      quads.index = index, quads.count = rest.counts_ & 0xff;
#pragma unroll
      for (int slot = 0; slot < kInputs; ++slot) {
        decode<kReach>(tiling.slots[slot], rest.raw_[slot][0], quads.values[slot]);
#pragma unroll
        for (int i = 1; i < kPatchQuads; ++i) rest.raw_[slot][i - 1] = rest.raw_[slot][i];
      }
      visit(quads);
    }
  }

 private:
  template <class Bits>
  GK_DEVICE void load(const Access& from, const Bits* address, RawQuad<T> (&raw)[kPatchQuads]) {
    constexpr uint32_t kPartialQuads = 0x03030303;
    if (from.has_whole_quads && (counts_ & kPartialQuads) == 0) {
#pragma unroll
      for (int quad = 0; quad < kPatchQuads; ++quad) {
        if (counts_ >> 8 * quad & kQuad) raw[quad].load(address + quad * from.quad_stride);
      }
      return;
    }
#pragma unroll 1
    for (int quad = 0; quad < kPatchQuads; ++quad, address += from.quad_stride) {
      const int count = counts_ >> 8 * quad & 0xff;
      Bits bits[kQuad];
#pragma unroll
      for (int i = 0; i < kQuad; ++i) bits[i] = i < count ? address[i * from.element_stride] : 0;
      raw[0] = {};
#pragma unroll
      for (int i = 0; i < kQuad; ++i) raw[0].put(i, bits[i]);
      rotate(raw);
    }
  }

  RawQuad<T> raw_[kInputs][kPatchQuads] = {};
  uint32_t counts_;
};

template <class Params>
void launch_tiled(void (*kernel)(Params), const Params& params, int64_t splits, const Call& call) {
  const dim3 grid(checked_blocks(params.tiling.blocks_per_split * splits));
  launch_kernel(kernel, {grid, dim3(kBlockThreads)}, params, call);
}

}  // namespace gk::cuda::toolkit
