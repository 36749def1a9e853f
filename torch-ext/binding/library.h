// What each family's file needs to register its ops. An op writes into tensors that Python made,
// which come first in its schema, and leaves every check of its arguments to the core.
#pragma once

#include <torch/csrc/stable/library.h>

#include "invoke.h"
#include "registration.h"

// In the C ABI, a field left out means its default.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

// The second macro lets TORCH_EXTENSION_NAME expand.
#define GK_SCHEMAS(ops) GK_FRAGMENT(TORCH_EXTENSION_NAME, ops)
#define GK_FRAGMENT(name, ops) STABLE_TORCH_LIBRARY_FRAGMENT(name, ops)

// One key for every device, so that the core can say why it does not serve one.
#define GK_KERNELS(ops) \
  STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, ops)

// Pieces of schemas. The mode is called `flags` there, as the compiler keeps `mode` for itself.
#define GK_PAIR(name) "Tensor " name ", Tensor? " name "_scale"
// The fields of `Parts` in _quantize/operand.py.
#define GK_PARTS(name)                                                   \
  GK_PAIR(name)                                                          \
  ", Tensor? " name "_zero_point, Tensor? " name "_order, Tensor? " name \
  "_global_scale, int " name "_packing"
