// The bulk copy engine.
#pragma once

#include <cuda.h>

#include "ptx/cache.cuh"

namespace gk::ptx {

struct Box {
  int byte, row, batch;
};

// A plain load takes no cache policy: even "evict normal" stops the GPU from merging the requests
// of SMs that read the same tile, which halves the bandwidth that they see.
enum class Delivery {
  plain,
  read_once,  // with `evict_first_policy`
  to_pair,    // into both blocks of a cluster of two, counted on the barrier of each
};

GK_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Moves a map of bytes that lies in global memory to other rows, and publishes it.
GK_DEVICE void redirect_map(CUtensorMap& map, const void* data, uint32_t bytes,
                            uint64_t row_bytes) {
  asm volatile(
      "tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1;"
      "tensormap.replace.tile.global_dim.global.b1024.b32 [%0], 0, %2;"
      "tensormap.replace.tile.global_stride.global.b1024.b64 [%0], 0, %3;"
      "fence.proxy.tensormap::generic.release.gpu;" ::"l"(__cvta_generic_to_global(&map)),
      "l"(data), "r"(bytes), "l"(row_bytes)
      : "memory");
}

GK_DEVICE void acquire_map(const CUtensorMap& map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(&map) : "memory");
}

GK_DEVICE void prefetch_box(const CUtensorMap& map, Box box) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(box.byte), "r"(box.row), "r"(box.batch)
               : "memory");
}

template <Delivery kDelivery>
GK_DEVICE void load_box(uint32_t address, uint32_t barrier, const CUtensorMap& map, Box box,
                        uint64_t policy) {
#define GK_LOAD_BOX(OPTION, ARGUMENT)                                                      \
  asm volatile(                                                                            \
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" OPTION \
      " [%0], [%2, {%3, %4, %5}], [%1]" ARGUMENT ";" ::"r"(address),                       \
      "r"(barrier), "l"(&map), "r"(box.byte), "r"(box.row), "r"(box.batch), "l"(policy),   \
      "h"(uint16_t{3})                                                                     \
      : "memory")
  if constexpr (kDelivery == Delivery::plain) GK_LOAD_BOX("", "");
  if constexpr (kDelivery == Delivery::read_once) GK_LOAD_BOX(".L2::cache_hint", ", %6");
  if constexpr (kDelivery == Delivery::to_pair) GK_LOAD_BOX(".multicast::cluster", ", %7");
#undef GK_LOAD_BOX
}

// For a map of four axes, the fastest first.
GK_DEVICE void load_box(uint32_t address, uint32_t barrier, const CUtensorMap& map, int4 at) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%2, {%3, %4, %5, %6}], [%1];" ::"r"(address),
      "r"(barrier), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
      : "memory");
}

GK_DEVICE void load_bytes(uint32_t address, uint32_t barrier, const void* source, uint32_t bytes) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2], %3, [%1];" ::
          "r"(address),
      "r"(barrier), "l"(source), "r"(bytes)
      : "memory");
}

// Earlier ordinary accesses to shared memory take effect before later ones by the copy engine.
GK_DEVICE void order_before_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

GK_DEVICE void store_box(const CUtensorMap& map, uint32_t address, int part, int row, int batch,
                         int col = 0) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(
          &map),
      "r"(address), "r"(col), "r"(part), "r"(row), "r"(batch)
      : "memory");
}

// Stores only the first `rows` rows and `bytes` bytes of a box of a `cuda::corner_map`. Places and
// sizes along a row are multiples of 16.
GK_DEVICE void store_corner(const CUtensorMap& map, uint32_t address, Box box, int bytes,
                            int rows) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::
          "l"(&map),
      "r"(address), "r"(128 - bytes), "r"(64 - rows), "r"(uint32_t(box.byte + bytes) / 16),
      "r"(box.row + rows), "r"(box.batch)
      : "memory");
}

// Adds fp32 values, as `add_floats` does.
GK_DEVICE void add_box(const CUtensorMap& map, uint32_t address, int part, int row, int batch) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group [%0, {%2, %3, %4, %5}], "
      "[%1];" ::"l"(&map),
      "r"(address), "r"(0), "r"(part), "r"(row), "r"(batch)
      : "memory");
}

GK_DEVICE void store_bytes(void* destination, uint32_t address, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(destination),
               "r"(address), "r"(bytes)
               : "memory");
}

// Adds fp32 values to the destination. Subnormal ones count as zero.
GK_DEVICE void add_floats(void* destination, uint32_t address, uint32_t bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                   destination),
               "r"(address), "r"(bytes)
               : "memory");
}

GK_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once this thread's committed stores no longer need their shared memory, but for the last
// one or two groups if those are `left`.
GK_DEVICE void wait_for_store_reads(int left = 0) {
  if (left == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  if (left == 1) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
  if (left == 2) asm volatile("cp.async.bulk.wait_group.read 2;" ::: "memory");
}

}  // namespace gk::ptx
