// The built-in gated activations.
#pragma once

#include "abi/view.h"

namespace gk::api {

// NULL gives silu(gate) * up.
Gate read_gate(const gk_gated_activation* given);

}  // namespace gk::api
