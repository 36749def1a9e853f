#undef _FORTIFY_SOURCE  // which forbids a jump to another stack
#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>

#include "core/error.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace gk::emulator {
namespace {

constexpr size_t kStackBytes = 128 << 10, kAddressRange = 256 << 10;

struct Fiber {
  jmp_buf place;
  std::unique_ptr<char[]> stack;
  uint3 index;
  bool started, exited;
  const uint32_t* awaited;
  uint32_t seen;

  bool can_run() const { return !exited && (awaited == nullptr || *awaited != seen); }
};

struct Meeting {
  uint32_t mask, arrived = 0, round = 0;
  Combine combine = nullptr;
  void* lanes[32] = {};
};

struct Warp {
  uint32_t alive = 0;
  std::deque<Meeting> meetings;  // one for each mask
};

struct BlockBarrier {
  int threads = 0, arrived = 0, votes = 0;
  uint32_t round = 0;
  int last_votes = 0;
};

alignas(1024) char shared_memory[kAddressRange];
size_t shared_end;
Fiber fibers[kMostThreads];
Warp warps[kMostThreads / 32];
BlockBarrier barriers[16];
int current, alive;
jmp_buf scheduler;
const std::function<void()>* body;
std::string failure;

void pause() {
  if (!_setjmp(fibers[current].place)) _longjmp(scheduler, 1);
}

void finish_if_complete(Meeting& meeting, const Warp& warp) {
  if (meeting.arrived == 0 || meeting.arrived != (meeting.mask & warp.alive)) return;
  meeting.combine(meeting.lanes);
  meeting = {meeting.mask, 0, meeting.round + 1};
}

void finish_if_complete(BlockBarrier& barrier) {
  if (barrier.arrived == 0 || barrier.arrived < (barrier.threads ? barrier.threads : alive)) return;
  barrier = {.round = barrier.round + 1, .last_votes = barrier.votes};
}

// Only a fiber's first start needs a context, which costs system calls.
jmp_buf starts[kMostThreads];

void live() {
  if (!_setjmp(starts[current])) _longjmp(scheduler, 1);
  (*body)();
  Warp& warp = warps[current / 32];
  warp.alive &= ~(1u << current % 32), --alive;
  for (Meeting& meeting : warp.meetings) finish_if_complete(meeting, warp);
  finish_if_complete(barriers[0]);
  fibers[current].exited = true;
  _longjmp(scheduler, 1);
}

[[gnu::noinline]] void create(int thread) {
  static ucontext_t context;
  fibers[current = thread].stack.reset(new char[kStackBytes]);
  getcontext(&context);
  context.uc_stack = {fibers[thread].stack.get(), 0, kStackBytes};
  makecontext(&context, live, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

[[gnu::noinline]] void resume(int thread) {
  Fiber& fiber = fibers[current = thread];
  threadIdx = fiber.index;
  fiber.awaited = nullptr;
  if (!_setjmp(scheduler))
    _longjmp(std::exchange(fiber.started, true) ? fiber.place : starts[thread], 1);
  if (!failure.empty()) throw Error(Fault::device, std::exchange(failure, {}));
}

// A warp runs as far ahead as it can, which is what shows a missing barrier.
bool run_warp(int warp, int threads, bool backwards) {
  for (bool moved = false;; moved = true) {
    bool any = false;
    for (int i = 0; i < 32; ++i) {
      const int thread = 32 * warp + (backwards ? 31 - i : i);
      if (thread < threads && fibers[thread].can_run()) resume(thread), any = true;
    }
    if (!any) return moved;
  }
}

void run_block(int threads, bool backwards) {
  memset(shared_memory, 0xff, shared_end);
  forget_copies(), forget_products();
  std::fill_n(barriers, 16, BlockBarrier{});
  const int count = (threads + 31) / 32;
  for (int i = 0; i < count; ++i) warps[i].alive = 0, warps[i].meetings.clear();
  for (unsigned i = 0; i < unsigned(threads); ++i) {
    Fiber& fiber = fibers[i];
    if (!fiber.stack) create(i);
    fiber.index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
    fiber.started = fiber.exited = false, fiber.awaited = nullptr;
    warps[i / 32].alive |= 1u << i % 32;
  }
  for (alive = threads; alive > 0;) {
    bool moved = false;
    for (int i = 0; i < count; ++i)
      moved |= run_warp(backwards ? count - 1 - i : i, threads, backwards);
    if (!moved) throw Error(Fault::device, "the kernel hangs: every thread of a block waits");
  }
}

}  // namespace

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  gridDim = grid, blockDim = block, body = &kernel;
  shared_end = kDynamicShared + shared_bytes;
  const uint64_t blocks = uint64_t{grid.x} * grid.y * grid.z;
  // From the last, so that nothing comes to rest on the order in which a GPU usually starts them.
  for (uint64_t i = blocks; i-- > 0;) {
    blockIdx = {unsigned(i % grid.x), unsigned(i / grid.x % grid.y), unsigned(i / grid.x / grid.y)};
    run_block(block.x * block.y * block.z, i % 2);
  }
}

void fault(const std::string& what) {
  failure =
      "thread " + std::to_string(current) + " of block " + std::to_string(blockIdx.x) + ": " + what;
  _longjmp(scheduler, 1);
}

int thread_number() { return current; }

void wait_for_change(const uint32_t& word) {
  fibers[current].awaited = &word, fibers[current].seen = word;
  pause();
}

void meet(uint32_t mask, void* own, Combine combine) {
  Warp& warp = warps[current / 32];
  if (!(mask >> current % 32 & 1)) fault("a lane is missing from its own mask");
  const auto found = std::ranges::find(warp.meetings, mask, &Meeting::mask);
  Meeting& meeting = found != warp.meetings.end() ? *found : warp.meetings.emplace_back(mask);
  if (meeting.arrived && meeting.combine != combine) fault("lanes meet at different instructions");
  meeting.combine = combine;
  meeting.lanes[current % 32] = own;
  meeting.arrived |= 1u << current % 32;
  const uint32_t round = meeting.round;
  finish_if_complete(meeting, warp);
  if (meeting.round == round) wait_for_change(meeting.round);
}

int meet_in_block(int number, int threads, bool waits, bool vote) {
  meet(~0u, nullptr, [](void* const*) {});  // the hardware counts whole warps
  if (number < 0 || number >= 16 || threads % 32) fault("there is no such barrier");
  BlockBarrier& barrier = barriers[number];
  if (barrier.arrived && barrier.threads != threads) fault("threads disagree on a barrier's count");
  barrier.threads = threads, ++barrier.arrived, barrier.votes += vote;
  const uint32_t round = barrier.round;
  finish_if_complete(barrier);
  if (waits && barrier.round == round) wait_for_change(barrier.round);
  if (!waits) meet(~0u, nullptr, [](void* const*) {});
  return barrier.last_votes;
}

// Static shared memory is this library's static data, which lies within 2 GB of the dynamic.
char* shared_bytes_at(uint32_t address, uint32_t count, uint32_t alignment) {
  if (address % alignment) fault("shared address " + std::to_string(address) + " is misaligned");
  if (address < kAddressRange && (address < kDynamicShared || address + count > shared_end))
    fault("shared address " + std::to_string(address) + " is out of bounds");
  return reinterpret_cast<char*>(reinterpret_cast<intptr_t>(shared_memory) + int32_t(address));
}

uint32_t shared_address_of(const void* pointer) {
  return reinterpret_cast<intptr_t>(pointer) - reinterpret_cast<intptr_t>(shared_memory);
}

}  // namespace gk::emulator

// What -fsanitize=alignment,bounds calls.
struct SourcePlace {
  const char* file;
  uint32_t line;

  std::string text() const { return std::string(file) + ":" + std::to_string(line); }
};

extern "C" void __ubsan_handle_type_mismatch_v1(void* place, void*) {
  gk::emulator::fault("a misaligned access at " + static_cast<SourcePlace*>(place)->text());
}

extern "C" void __ubsan_handle_out_of_bounds(void* place, void*) {
  gk::emulator::fault("an index past its array at " + static_cast<SourcePlace*>(place)->text());
}
