"""Lets other libraries import this submodule as `deep_gemm`."""

from __future__ import annotations

import sys

_NAME = "deep_gemm"
_OWN_NAME = __name__.rpartition(".")[0]


def install() -> None:
    """Makes `import deep_gemm` give this submodule, in this process. Call it before that import."""
    if sys.modules.get(_NAME) not in (None, sys.modules[_OWN_NAME]):
        raise RuntimeError(
            f"another {_NAME} is already imported, and its users would keep it; call install() "
            "before importing them"
        )
    for name, module in list(sys.modules.items()):
        if name == _OWN_NAME or name.startswith(_OWN_NAME + "."):
            sys.modules[_NAME + name.removeprefix(_OWN_NAME)] = module
