#pragma once

#include "copies.h"
#include "fragments.h"

namespace gk::ptx {

inline uint32_t dynamic_shared() { return emulator::kDynamicShared; }

template <class T>
T& shared_at(uint32_t address) {
  return *reinterpret_cast<T*>(emulator::shared_bytes_at(address, sizeof(T), alignof(T)));
}

inline void store_fragments(uint32_t address, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  emulator::store_fragments(address, {a, b, c, d}, 4, false);
}
inline void store_transposed(uint32_t address, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  emulator::store_fragments(address, {a, b, c, d}, 4, true);
}

template <bool kTransposed = false>
uint4 load_fragments(uint32_t address) {
  return emulator::load_fragments(address, kTransposed);
}

inline void copy_vector_async(uint32_t address, const void* source, int bytes) {
  emulator::start_copy(address, source, 16, bytes);
}
inline void copy_vector_of_line(uint32_t address, const void* source, int bytes) {
  copy_vector_async(address, source, bytes);
}
inline void copy_vector_or_zeros(uint32_t address, const void* source, bool zeros) {
  copy_vector_async(address, source, zeros ? 0 : 16);
}
inline void copy_half_vector_or_zeros(uint32_t address, const void* source, bool zeros) {
  emulator::start_copy(address, source, 8, zeros ? 0 : 8);
}
inline void stream_vector_async(uint32_t address, const void* source, uint64_t) {
  copy_vector_async(address, source, 16);
}
inline void stream_vector_or_zeros(uint32_t address, const void* source, bool zeros, uint64_t) {
  copy_vector_or_zeros(address, source, zeros);
}
inline void copy_word_async(uint32_t address, const void* source) {
  emulator::start_copy(address, source, 4, 4);
}

using emulator::commit_copies;

template <int kGroups>
void wait_for_copies_but() {
  emulator::finish_copies(kGroups);
}

inline void wait_for_copies() { commit_copies(), emulator::finish_copies(0); }
inline void arrive_after_copies(uint32_t barrier) { emulator::arrive_after_copies(barrier, true); }
inline void hold_until_copied(uint32_t barrier) { emulator::arrive_after_copies(barrier, false); }

}  // namespace gk::ptx
