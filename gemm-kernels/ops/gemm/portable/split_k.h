#pragma once

#include "core/call.h"
#include "ops/gemm/portable/params.h"

namespace gk::portable {

void finish_parts(const Params& params, const Call& call);

}  // namespace gk::portable
