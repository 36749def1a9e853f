// Asynchronous copies, and the barriers in shared memory that count them. A copy spoils its
// destination at once, and fills it only when somebody waits for it.
#pragma once

#include <cuda.h>

#include <array>

#include "machine.h"

namespace gk::emulator {

void start_copy(uint32_t address, const void* source, int size, int source_bytes);
void commit_copies();
void finish_copies(int groups_left);
void arrive_after_copies(uint32_t barrier, bool is_expected);

void init_barrier(uint32_t barrier, uint32_t arrivals);
void arrive(uint32_t barrier, uint32_t expected_bytes = 0);
bool is_over(uint32_t barrier, uint32_t phase);
void wait(uint32_t barrier, uint32_t phase);

void load_bytes(uint32_t address, uint32_t barrier, const void* source, uint32_t bytes);
void load_box(uint32_t address, uint32_t barrier, const CUtensorMap& map, int axes,
              std::array<int, 5> at);

inline uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

}  // namespace gk::emulator
