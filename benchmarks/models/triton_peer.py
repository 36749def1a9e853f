"""transformers' Triton FP8 kernels, loaded from a folder and made quick to tune.

Their autotuner compiles twelve configurations of each kernel in turn. Here one process for each
configuration fills Triton's cache, and a trial is timed for milliseconds instead of 125.
"""

from __future__ import annotations

import functools
import importlib.util
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .cases import BLOCK, selected

CONFIGURATIONS = 12
TRIAL_MILLISECONDS = 3
_NAME = "finegrained_fp8"


def load(folder: Path, configurations: list[int]) -> Any:
    """The package, whose block-scaled kernels choose among those of their configurations."""
    import triton.testing

    spec = importlib.util.spec_from_file_location(_NAME, folder / "__init__.py")
    assert spec and spec.loader
    package = sys.modules[_NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    for module, suffix in [("matmul", ""), ("batched", "_batched"), ("grouped", "_grouped")]:
        tuner = getattr(getattr(package, module), f"w8a8_block_dynamic_fp8_matmul{suffix}_kernel")
        if len(tuner.configs) != CONFIGURATIONS:
            raise RuntimeError(f"{module} has {len(tuner.configs)} configurations")
        tuner.configs = [tuner.configs[index] for index in configurations]
        tuner.do_bench = functools.partial(
            triton.testing.do_bench, warmup=1, rep=TRIAL_MILLISECONDS
        )
    return package


class Compilers:
    """Works in the background from its construction until `finish`."""

    def __init__(self, folder: Path, smoke: bool, timeout: float) -> None:
        self._folder, self._deadline = folder.resolve(), time.monotonic() + timeout
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._workers = [
            subprocess.Popen(
                [sys.executable, "-m", __name__, self._folder, str(index), *["smoke"] * smoke],
                cwd=Path(__file__).parents[2],
                stdout=self._log,
                stderr=self._log,
            )
            for index in range(CONFIGURATIONS)
        ]

    def finish(self) -> tuple[Any, str]:
        """The package, and a note on how it is tuned."""
        while time.monotonic() < self._deadline and None in [w.poll() for w in self._workers]:
            time.sleep(0.05)
        ready = [index for index, worker in enumerate(self._workers) if worker.poll() == 0]
        self.stop()
        if not ready:
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip()[-250:]
            raise RuntimeError(f"no configuration compiled: {last_words or 'out of time'}")
        note = (
            f"Triton's autotuning is cut: it tries {len(ready)} of its {CONFIGURATIONS} "
            f"configurations, each for {TRIAL_MILLISECONDS} ms instead of 100."
        )
        if missing := sorted(set(range(CONFIGURATIONS)) - set(ready)):
            note += f" Those numbered {missing} failed or did not compile in time."
        return load(self._folder, ready), note

    def stop(self) -> None:
        for worker in self._workers:
            worker.kill()
            worker.wait()


def _compile(package: Any, smoke: bool, device: str = "cuda") -> None:
    """Makes each call that the models will make, since Triton specialises on the sizes."""
    from triton.runtime.errors import OutOfResources

    def call(function: Callable[..., Any], rows: int, shape: tuple[int, ...], *rest: Any) -> None:
        x = torch.empty(rows, shape[-1], dtype=torch.bfloat16, device=device)
        weight = torch.empty(shape, dtype=torch.float8_e4m3fn, device=device)
        blocks = (size // side for size, side in zip(shape[-2:], BLOCK, strict=True))
        try:
            function(x, weight, torch.empty(*shape[:-2], *blocks, device=device), *rest, BLOCK)
        except OutOfResources:
            return  # the autotuner passes over this configuration for this size

    models, steps = selected(smoke)
    for model in models:
        for step in steps:
            for shape in model.linear_shapes():
                call(package.matmul_2d, step.tokens, shape)
            slots = step.tokens * model.top_k
            for shape in model.expert_shapes():
                stack = (model.experts, *shape)
                counts = torch.zeros(model.experts, dtype=torch.int32).to(device)
                call(package.matmul_grouped, slots, stack, counts, counts)
                if step.context:
                    ids = torch.zeros(slots, dtype=torch.int64).to(device)
                    call(package.matmul_batched, slots, stack, ids)


if __name__ == "__main__":
    _compile(load(Path(sys.argv[1]), [int(sys.argv[2])]), smoke="smoke" in sys.argv[3:])
    torch.cuda.synchronize()
