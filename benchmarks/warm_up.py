"""Fills DeepGEMM's cache of compiled kernels from parallel processes: each takes it two seconds."""

from __future__ import annotations

import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import torch

from tests.support.reference import E4M3, Block, Scaled, scale_shape

from .peers import PDL_SETTINGS, DeepGemmProduct, deep_gemm

_MOST_WORKERS = 14


class WarmUp:
    def __init__(self, products: Iterable[DeepGemmProduct], timeout: float) -> None:
        self._deadline = time.monotonic() + timeout
        self._workers: list[subprocess.Popen[bytes]] = []
        self._logs = tempfile.TemporaryDirectory()
        # Neighbours in this order often share a kernel, so each worker gets a run of them.
        jobs = sorted(set(products)) if importlib.util.find_spec("deep_gemm") else []
        count = min(len(jobs), _MOST_WORKERS, max(1, len(os.sched_getaffinity(0)) - 2))
        for index in range(count):
            share = jobs[index * len(jobs) // count : (index + 1) * len(jobs) // count]
            with self._log(index).open("wb") as log:
                worker = subprocess.Popen(
                    [sys.executable, "-m", __name__, json.dumps(share)],
                    cwd=Path(__file__).parent.parent,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # so that its compiler can be stopped with it
                )
            self._workers.append(worker)

    def _log(self, index: int) -> Path:
        return Path(self._logs.name, str(index))

    def running(self) -> bool:
        return any(worker.poll() is None for worker in self._workers)

    def finish(self) -> list[str]:
        """Waits for the workers, and returns what went wrong."""
        problems = set()
        for index, worker in enumerate(self._workers):
            try:
                if worker.wait(max(0.0, self._deadline - time.monotonic())):
                    last_words = self._log(index).read_text(errors="replace").strip()[-300:]
                    problems.add(f"DeepGEMM's warm-up failed: {last_words}")
            except subprocess.TimeoutExpired:
                problems.add("DeepGEMM's warm-up ran out of time")
        self.stop()
        return sorted(problems)

    def stop(self) -> None:
        for worker in self._workers:
            if worker.poll() is None:
                os.killpg(worker.pid, signal.SIGKILL)
                worker.wait()
        self._workers.clear()
        self._logs.cleanup()


def compile_product(product: DeepGemmProduct, device: str = "cuda") -> None:
    """On unset memory and empty groups, since other suites are being timed on the same GPU."""

    def operand(shape: tuple[int, ...], block: Block) -> Scaled:
        data = torch.empty(shape, dtype=E4M3, device=device)
        return data, torch.empty(scale_shape(shape, block), device=device)

    stack = () if product.layout == "dense" else (product.groups,)
    count, empty = (product.groups, 0) if product.layout == "masked" else (product.rows, -1)
    indices = torch.full((count,), empty, dtype=torch.int32).to(device)
    multiply = product.bind(operand((*product.row_shape, product.k), (1, 128)), indices)
    b = operand((*stack, product.n, product.k), (128, 128))
    for pdl in PDL_SETTINGS.values():
        deep_gemm().set_pdl(pdl)
        multiply(b)


if __name__ == "__main__":
    for fields in json.loads(sys.argv[1]):
        compile_product(DeepGemmProduct(*fields))
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
