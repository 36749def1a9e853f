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
  asm volatile("mov.u32 %0, %%clusterid.x;" : "=r"(index));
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

GK_DEVICE void send_four(uint32_t address, uint32_t barrier, const float* values) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, "
      "[%1];" ::"r"(address),
      "r"(barrier), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
      : "memory");
}

}  // namespace gk::ptx
