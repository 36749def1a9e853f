#pragma once

#include "core/common.h"

namespace gk::ptx {

inline void wait_for_predecessor() {}
inline void admit_successor() {}

}  // namespace gk::ptx
