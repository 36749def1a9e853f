"""The files that kernel-builder would supply, with the same interfaces."""

REGISTRATION_HEADER = """\
#pragma once

#include <Python.h>

#define TORCH_EXTENSION_NAME @ID@

// Each macro passes its name on once more, which lets TORCH_EXTENSION_NAME expand.
#define STABLE_TORCH_LIBRARY_EXPAND(name, m) STABLE_TORCH_LIBRARY(name, m)
#define STABLE_TORCH_LIBRARY_IMPL_EXPAND(name, key, m) STABLE_TORCH_LIBRARY_IMPL(name, key, m)
#define REGISTER_EXTENSION(name) GK_EMPTY_MODULE(name)
// Python counts references in the definition, so an import under a second name must not reset it.
#define GK_EMPTY_MODULE(name)                                                          \\
  PyMODINIT_FUNC PyInit_##name() {                                                     \\
    static PyModuleDef definition = {                                                  \\
        PyModuleDef_HEAD_INIT, #name, nullptr, 0, {}, {}, {}, {}, {}};                 \\
    return PyModule_Create(&definition);                                               \\
  }
"""

OPS_MODULE = """\
import torch

from . import @ID@  # importing it registers the ops

ops = torch.ops.@ID@


def add_op_namespace_prefix(op_name: str) -> str:
    return "@ID@::" + op_name
"""

# A wheel with CUDA kernels holds the CPU extension too, since only a torch of the same major CUDA
# release brings the libraries that the CUDA one needs.
WHEEL_OPS_MODULE = """\
import importlib
import warnings

import torch

_name = "@CPU_ID@"
if (torch.version.cuda or "").startswith("@CUDA@."):
    _name = "@ID@"
elif torch.cuda.is_available():
    warnings.warn(
        f"gemm_kernels was built with CUDA @CUDA@ and torch with CUDA {torch.version.cuda}, so it "
        "takes CPU tensors only. Build it again with the nvcc of torch's CUDA release."
    )

importlib.import_module("." + _name, __package__)
ops = getattr(torch.ops, _name)


def add_op_namespace_prefix(op_name: str) -> str:
    return _name + "::" + op_name
"""

# Begins the source that stands in for the families that a build leaves out.
REFUSING_ENTRY_POINTS = r"""
#include "abi/entry.h"
#include "core/error.h"

static gk_status refuse(const std::string& family, const std::string& operation) {
  try {
    throw gk::Error(gk::Fault::unsupported,
                    operation + " belongs to the family " + family + ", which this build left " +
                        "out; run `make build`, without FAMILIES or with " + family + " in it");
  } catch (...) {
    return gk::api::status_of_current_exception();
  }
}

#define GK_LEFT_OUT(FAMILY, NAME)                                                             \
  gk_status gk_##NAME##_workspace_size(const gk_##NAME##_args*, const gk_options*, size_t*) { \
    return refuse(#FAMILY, #NAME);                                                            \
  }                                                                                           \
  gk_status gk_##NAME(const gk_##NAME##_args*, const gk_options*, void*, size_t, void*) {     \
    return refuse(#FAMILY, #NAME);                                                            \
  }
"""

# Older releases of `kernels` look for the package one folder down.
NESTED_PACKAGE = """\
import importlib.util
import sys
from pathlib import Path

if "@ID@" not in sys.modules:
    _path = Path(__file__).parents[1] / "__init__.py"
    _spec = importlib.util.spec_from_file_location("@ID@", _path)
    sys.modules["@ID@"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["@ID@"])

globals().update(vars(sys.modules["@ID@"]))
"""


def fill(template: str, kernel_id: str, **others: str) -> bytes:
    for name, value in {"id": kernel_id, **others}.items():
        template = template.replace(f"@{name.upper()}@", value)
    return template.encode()
