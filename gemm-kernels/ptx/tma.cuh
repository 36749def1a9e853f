// The bulk copy engine, and cache hints.
#pragma once

#include <cuda.h>

#include "core/common.h"

namespace gk::ptx {

struct Box {
  int byte, row, batch;
};

GK_DEVICE uint64_t cache_policy(bool evict_first) {
  uint64_t policy;
  if (evict_first) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

GK_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

GK_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

GK_DEVICE void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

GK_DEVICE void prefetch_box(const CUtensorMap& map, Box box, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;" ::"l"(
          &map),
      "r"(box.byte), "r"(box.row), "r"(box.batch), "l"(policy)
      : "memory");
}

GK_DEVICE void load_box(uint32_t address, uint32_t barrier, const CUtensorMap& map, Box box,
                        uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%2, {%3, %4, %5}], [%1], %6;" ::"r"(address),
      "r"(barrier), "l"(&map), "r"(box.byte), "r"(box.row), "r"(box.batch), "l"(policy)
      : "memory");
}

// Loads into both blocks of a cluster of two, and counts the bytes on the barrier of each.
GK_DEVICE void load_box_for_pair(uint32_t address, uint32_t barrier, const CUtensorMap& map,
                                 Box box, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%2, {%3, %4, %5}], [%1], %7, %6;" ::"r"(address),
      "r"(barrier), "l"(&map), "r"(box.byte), "r"(box.row), "r"(box.batch), "l"(policy),
      "h"(uint16_t{3})
      : "memory");
}

// Lets the copy engine see this thread's earlier stores to shared memory.
GK_DEVICE void publish_to_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

GK_DEVICE void store_box(const CUtensorMap& map, uint32_t address, int part, int row, int batch) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(
          &map),
      "r"(address), "r"(0), "r"(part), "r"(row), "r"(batch)
      : "memory");
}

GK_DEVICE void store_bytes(void* destination, uint32_t address, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(destination),
               "r"(address), "r"(bytes)
               : "memory");
}

GK_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once this thread's committed stores no longer need their shared memory.
GK_DEVICE void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace gk::ptx
