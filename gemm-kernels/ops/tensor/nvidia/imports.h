// What the wrappers of NVIDIA's libraries share. They declare what they use, so that building needs
// none of those headers; a test holds each import, and each constant's comment, to them.
#pragma once

#include <cuda_runtime_api.h>

#include <type_traits>

#include "core/error.h"
#include "device/shared_library.h"
#include "ops/tensor/libraries.h"
#include "ops/tensor/nvidia/lease.h"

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

}  // namespace gk::cuda
