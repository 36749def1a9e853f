// Blocks of one cluster, and each other's shared memory.
#pragma once

#include "core/common.h"

namespace gk::ptx {

GK_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

GK_DEVICE int cluster_index() {
  int index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

// Waits for all threads of the cluster that have not exited. It orders no memory accesses.
GK_DEVICE void sync_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}

GK_DEVICE uint32_t address_in(int rank, uint32_t address) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Stores in any block's shared memory, and counts the bytes on a barrier of that block.
GK_DEVICE void send(uint32_t address, uint32_t barrier, float value) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];" ::"r"(address),
      "r"(barrier), "r"(__float_as_uint(value))
      : "memory");
}

GK_DEVICE void send(uint32_t address, uint32_t barrier, float first, float second) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%2, %3}, [%1];" ::"r"(
          address),
      "r"(barrier), "r"(__float_as_uint(first)), "r"(__float_as_uint(second))
      : "memory");
}

}  // namespace gk::ptx
