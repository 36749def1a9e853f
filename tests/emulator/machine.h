// One block at a time, with a fiber for each thread. See docs/internals/emulator.md.
#pragma once

#include <vector_types.h>

#include <cstdint>
#include <functional>
#include <string>

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace gk::emulator {

inline constexpr int kMostThreads = 1024;
inline constexpr uint32_t kDynamicShared = 1024;  // its address

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel);

// Ends the launch with a device error.
[[noreturn]] void fault(const std::string& what);

int thread_number();
inline int lane_number() { return thread_number() % 32; }

// Lets other threads run until `word` has changed.
void wait_for_change(const uint32_t& word);

// The lanes of `mask` meet. `combine` then runs once, on each lane's `own`, or null for a lane that
// takes no part.
using Combine = void (*)(void* const* lanes);
void meet(uint32_t mask, void* own, Combine combine);

// `threads` is 0 for all that have not exited. Returns how many of them said `vote`.
int meet_in_block(int barrier, int threads, bool waits, bool vote = false);

// Checked against the launch's dynamic shared memory, if the address lies near that.
char* shared_bytes_at(uint32_t address, uint32_t count, uint32_t alignment);
uint32_t shared_address_of(const void* pointer);

// These drop what the last block left in flight.
void forget_copies();
void forget_products();

}  // namespace gk::emulator
