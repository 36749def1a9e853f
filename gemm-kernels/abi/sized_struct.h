// Reads a struct that was compiled against any version of the header.
#pragma once

#include <cstring>

#include "abi/message.h"

namespace gk::api {

// Far above any real struct, so that an unset size does not send us through the caller's memory.
inline constexpr size_t kLargestStruct = 4096;

// Fields that the caller's version lacks are zero.
template <class Struct>
Struct read_struct(const char* name, const Struct* given) {
  if (given == nullptr) bad_value(name, " is NULL, but it is required");
  size_t size;
  memcpy(&size, given, sizeof size);
  if (size == sizeof(Struct)) return *given;

  if (size == 0 || size % sizeof(size_t) != 0 || size > kLargestStruct) {
    bad_value(name, " has struct_size ", size, "; set it to the struct's sizeof, ", sizeof(Struct));
  }
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  for (size_t at = sizeof(Struct); at < size; ++at) {
    if (bytes[at] == 0) continue;
    bad_value(name, " has struct_size ", size, " and sets byte ", at, ", but this library knows ",
              "only the first ", sizeof(Struct), "; zero the rest, or use a newer library");
  }
  Struct known{};
  memcpy(&known, given, size < sizeof known ? size : sizeof known);
  return known;
}

inline void require_unused(int32_t reserved) {
  if (reserved != 0) bad_value("reserved is ", reserved, "; set it to 0, or use a newer library");
}

}  // namespace gk::api
