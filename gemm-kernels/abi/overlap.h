// Keeps a call from writing over what it reads, or from writing one place twice.
#pragma once

#include <initializer_list>

#include "abi/view.h"

namespace gk::api {

// Whether each element of one lies where the same element of the other does.
bool same_view(const View& first, const View& second);

// Refuses an output that shares memory with itself or with any of `others`. Views that interleave,
// such as two column ranges of one matrix, pass.
void require_writable(const View& output, std::initializer_list<const View*> others);

}  // namespace gk::api
