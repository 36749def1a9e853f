// Words for errors. None of this runs unless a call is refused.
#pragma once

#include <cstdio>
#include <string>
#include <type_traits>

#include "core/error.h"

namespace gk::api {

template <class Part>
std::string word(const Part& part) {
  if constexpr (std::is_floating_point_v<Part>) {
    char digits[32];
    snprintf(digits, sizeof digits, "%g", part);
    return digits;
  } else if constexpr (std::is_integral_v<Part>) {
    return std::to_string(part);
  } else {
    return part;
  }
}

template <class... Parts>
std::string text(const Parts&... parts) {
  std::string result;
  ((result += word(parts)), ...);
  return result;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void bad_value(const Parts&... parts) {
  throw Error(Fault::invalid_value, text(parts...));
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void bad_type(const Parts&... parts) {
  throw Error(Fault::invalid_type, text(parts...));
}

}  // namespace gk::api
