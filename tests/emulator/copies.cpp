#include "copies.h"

#include <cuda_runtime.h>

#include <cstring>
#include <map>
#include <utility>
#include <vector>

namespace gk::emulator {
namespace {

struct Copy {
  char* to;
  const void* from;
  int size, source_bytes;
};

struct Copies {
  std::vector<Copy> started;
  std::vector<size_t> group_ends;
  size_t done = 0;

  void finish(size_t end) {
    for (; done < end; ++done) {
      const Copy& copy = started[done];
      memset(copy.to, 0, copy.size);
      if (copy.source_bytes) memcpy(copy.to, copy.from, copy.source_bytes);
    }
  }
};

struct Barrier {
  int arrivals, pending;
  int64_t bytes = 0;
  uint32_t phase = 0, changes = 0;
  std::vector<std::function<void()>> in_flight = {};

  void count(int arrived, int64_t more_bytes) {
    pending -= arrived, bytes += more_bytes, ++changes;
    if (pending < 0) fault("a barrier has more arrivals than it expects");
    if (pending == 0 && bytes == 0) pending = arrivals, phase ^= 1;
  }
  void await(std::function<void()> landing) { in_flight.push_back(landing), ++changes; }
  void land() {
    for (const auto& landing : std::exchange(in_flight, {})) landing();
  }
};

std::map<int, Copies> copies;  // by thread
std::map<uint32_t, Barrier> barriers;

Barrier& barrier_at(uint32_t address) {
  const auto found = barriers.find(address);
  if (found == barriers.end()) fault("no barrier was set up at " + std::to_string(address));
  return found->second;
}

// What a CUtensorMap holds here. Sizes count elements, and strides bytes.
struct Map {
  const char* data;
  uint64_t strides[5];
  uint32_t sizes[5], box[5];
  int axes, element_bytes;
  bool swizzles;
};
static_assert(sizeof(Map) <= sizeof(CUtensorMap));

CUresult encode(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t axes, void* data,
                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  const int bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT8    ? 1
                    : type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2
                                                             : 4;
  const bool swizzles = swizzle == CU_TENSOR_MAP_SWIZZLE_128B;
  Map map{
      static_cast<char*>(data), {}, {1, 1, 1, 1, 1}, {1, 1, 1, 1, 1}, int(axes), bytes, swizzles};
  bool valid = reinterpret_cast<uintptr_t>(data) % 16 == 0 && box[0] * bytes % 16 == 0 &&
               (swizzles ? box[0] * bytes == 128 : swizzle == CU_TENSOR_MAP_SWIZZLE_NONE);
  for (cuuint32_t i = 0; i < axes; ++i) {
    map.sizes[i] = sizes[i], map.box[i] = box[i], map.strides[i] = i ? strides[i - 1] : bytes;
    valid &= sizes[i] > 0 && sizes[i] <= UINT32_MAX && box[i] > 0 && box[i] <= 256 &&
             (i == 0 || (map.strides[i] % 16 == 0 && map.strides[i] >> 40 == 0));
  }
  memcpy(out, &map, sizeof map);
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

void copy_box(uint32_t address, const Map& map, std::array<int, 5> at, uint32_t rows) {
  const uint32_t row_bytes = map.box[0] * map.element_bytes;
  for (uint32_t row = 0; row < rows; ++row) {
    bool exists = true;
    int64_t offset = 0;
    for (uint32_t axis = 1, rest = row; axis < 5; rest /= map.box[axis++]) {
      const int64_t place = at[axis] + int64_t{rest % map.box[axis]};
      exists &= place >= 0 && place < map.sizes[axis];
      offset += place * map.strides[axis];
    }
    for (uint32_t byte = 0; byte < row_bytes; byte += 16, address += 16) {
      char* to = shared_bytes_at(map.swizzles ? swizzled(address) : address, 16, 16);
      const int64_t first = int64_t{at[0]} * map.element_bytes + byte;
      const int64_t left = int64_t{map.sizes[0]} * map.element_bytes - first;
      memset(to, 0, 16);
      if (exists && first >= 0 && left > 0)
        memcpy(to, map.data + offset + first, std::min<int64_t>(left, 16));
    }
  }
}

void require_aligned(const void* source, int alignment) {
  if (reinterpret_cast<uintptr_t>(source) % alignment) fault("a copy's source is misaligned");
}

}  // namespace

void forget_copies() { copies.clear(), barriers.clear(); }

void start_copy(uint32_t address, const void* source, int size, int source_bytes) {
  if (source_bytes < 0 || source_bytes > size) fault("a copy's source has an impossible size");
  if (source_bytes) require_aligned(source, size);
  char* to = shared_bytes_at(address, size, size);
  memset(to, 0xff, size);
  copies[thread_number()].started.push_back({to, source, size, source_bytes});
}

void commit_copies() {
  Copies& own = copies[thread_number()];
  own.group_ends.push_back(own.started.size());
}

void finish_copies(int groups_left) {
  Copies& own = copies[thread_number()];
  if (int(own.group_ends.size()) > groups_left) own.finish(own.group_ends.rbegin()[groups_left]);
}

void arrive_after_copies(uint32_t address, bool is_expected) {
  Barrier& barrier = barrier_at(address);
  Copies& own = copies[thread_number()];
  barrier.pending += !is_expected;
  barrier.await([&, end = own.started.size()] { own.finish(end), barrier.count(1, 0); });
}

void init_barrier(uint32_t address, uint32_t arrivals) {
  shared_bytes_at(address, 8, 8);
  barriers[address] = {int(arrivals), int(arrivals)};
}

void arrive(uint32_t address, uint32_t expected_bytes) {
  barrier_at(address).count(1, expected_bytes);
}

bool is_over(uint32_t address, uint32_t phase) {
  Barrier& barrier = barrier_at(address);
  if (barrier.phase == phase) barrier.land();
  return barrier.phase != phase;
}

void wait(uint32_t address, uint32_t phase) {
  while (!is_over(address, phase)) wait_for_change(barrier_at(address).changes);
}

void load_bytes(uint32_t address, uint32_t barrier_address, const void* source, uint32_t bytes) {
  if (bytes % 16) fault("a bulk copy has an impossible size");
  require_aligned(source, 16);
  Barrier& barrier = barrier_at(barrier_address);
  char* to = shared_bytes_at(address, bytes, 16);
  memset(to, 0xff, bytes);
  barrier.await([=, &barrier] { memcpy(to, source, bytes), barrier.count(0, -int64_t{bytes}); });
}

void load_box(uint32_t address, uint32_t barrier_address, const CUtensorMap& encoded, int axes,
              std::array<int, 5> at) {
  Map map;
  memcpy(&map, &encoded, sizeof map);
  if (axes != map.axes || at[0] * map.element_bytes % 16) fault("a box does not suit its map");
  Barrier& barrier = barrier_at(barrier_address);
  const uint32_t rows = map.box[1] * map.box[2] * map.box[3] * map.box[4];
  const int64_t bytes = rows * map.box[0] * map.element_bytes;
  memset(shared_bytes_at(address, bytes, map.swizzles ? 1024 : 128), 0xff, bytes);
  barrier.await([=, &barrier] { copy_box(address, map, at, rows), barrier.count(0, -bytes); });
}

}  // namespace gk::emulator

cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  *function = reinterpret_cast<void*>(gk::emulator::encode);
  return cudaSuccess;
}
