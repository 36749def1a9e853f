// What the wrappers of NVIDIA's libraries share. They declare what they use, so that building needs
// none of those headers; a test holds each import, and each constant's comment, to them.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <mutex>
#include <thread>
#include <type_traits>

#include "core/error.h"
#include "device/guard.h"
#include "device/shared_library.h"
#include "ops/tensor/libraries.h"

// A member, after one called `file`. Enumerations are declared as int, and handles as Handle.
#define GK_IMPORT(NAME, ...) GK_IMPORT_AS(NAME, #NAME, __VA_ARGS__)
#define GK_IMPORT_AS(MEMBER, SYMBOL, ...)        \
  const std::add_pointer_t<__VA_ARGS__> MEMBER = \
      reinterpret_cast<std::add_pointer_t<__VA_ARGS__>>(file.address_of(SYMBOL))

namespace gk::cuda {

using Handle = void*;

inline void check_status(const char* library, int status, const char* doing) {
  if (status == 0) return;
  throw Error(Fault::device, std::string(library) + " failed while " + doing + ", with status " +
                                 std::to_string(status));
}

// Lends a handle to one call at a time, since the stream is a part of its state. Handles are never
// destroyed: a captured graph may still use their memory.
template <class Key, class Value>
class Lease {
 public:
  template <class Create>
  Lease(int device, const Key& key, Create create) : guard_(device), key_(device, key) {
    if (take_an_idle_one()) return;
    const RelaxedCapture relaxed;
    value_ = create();
  }

  ~Lease() {
    const std::lock_guard lock(shelf().mutex);
    shelf().idle.emplace(key_, value_);
  }

  const Value& operator*() const { return value_; }

 private:
  struct Shelf {
    std::mutex mutex;
    std::multimap<std::pair<int, Key>, Value> idle;
  };

  static Shelf& shelf() {
    static Shelf& only = *new Shelf;  // never freed, since a thread may still call at exit
    return only;
  }

  bool take_an_idle_one() {
    const std::lock_guard lock(shelf().mutex);
    const auto found = shelf().idle.find(key_);
    if (found == shelf().idle.end()) return false;
    value_ = shelf().idle.extract(found).mapped();
    return true;
  }

  DeviceGuard guard_;
  std::pair<int, Key> key_;
  Value value_;
};

// The key of a handle of `Library` that owns device memory, which two streams must not share.
template <class Library>
struct OnStream {
  explicit OnStream(const Call& call)
      : stream(call.stream),
        thread(stream == cudaStreamPerThread ? std::this_thread::get_id() : std::thread::id()) {}

  auto operator<=>(const OnStream&) const = default;

  void* stream;
  std::thread::id thread;
};

}  // namespace gk::cuda
