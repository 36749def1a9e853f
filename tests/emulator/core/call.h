#pragma once

#include_next "core/call.h"

// CPU tensors take the CUDA back end.
#undef GK_BACKEND
#define GK_BACKEND(call, name) gk::cuda::name
