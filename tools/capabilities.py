"""The GPUs that a build compiles for."""

import os
import re

from .manifest import ToolError

VARIABLE = "GEMM_KERNELS_CAPABILITIES"
_OLDEST = 8
_FIRST_CUDA_FOR_BLACKWELL = (12, 8)


def _major(capability: str) -> int:
    return int(capability.partition(".")[0])


def _chosen() -> list[str]:
    chosen = os.environ.get(VARIABLE, "").replace(";", " ").replace(",", " ").split()
    for capability in chosen:
        if not re.fullmatch(r"\d+\.\d(\+PTX)?", capability) or _major(capability) < _OLDEST:
            raise ToolError(
                f"{VARIABLE} holds {capability!r}, but must list compute capabilities of "
                f'{_OLDEST}.0 or later, such as "8.0 9.0+PTX"'
            )
    return list(dict.fromkeys(chosen))


def capabilities_for(listed: list[str], cuda: tuple[int, int]) -> list[str]:
    """Of a section of build.toml. Sources for one GPU alone, such as "9.0a", keep theirs."""
    if all(capability.endswith("a") for capability in listed):
        return listed
    return _chosen() or [
        capability
        for capability in listed
        if _major(capability) < 10 or cuda >= _FIRST_CUDA_FOR_BLACKWELL
    ]


def gencode(capability: str) -> str:
    number = capability.removesuffix("+PTX").replace(".", "")
    code = f"[sm_{number},compute_{number}]" if capability.endswith("+PTX") else f"sm_{number}"
    return f"-gencode=arch=compute_{number},code={code}"
