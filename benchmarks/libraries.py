"""Times our calls of NVIDIA's libraries against torch's, each to the end of its work on the GPU."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from tools.load import load_package

from .results import OURS, Row
from .timing import Contender, race

PEER = "torch"
_CALLS = 8
_TOLERANCE = 1e-2

_Call = Callable[[], Tensor]


def _pairs(t: Any, device: str, size: int) -> dict[str, tuple[_Call, _Call]]:
    """Ours and torch's. Each gives a result that no choice of signs or pivots changes."""
    last = torch.channels_last
    x = (
        torch.randn(8, 64, size // 8, size // 8, device=device)
        .bfloat16()
        .contiguous(memory_format=last)
    )
    w = torch.randn(64, 64, 3, 3, device=device).bfloat16().contiguous(memory_format=last)
    b = torch.randn(size, size, device=device)
    a = b @ b.T / size + torch.eye(size, device=device)
    linalg = torch.linalg
    factor, lu, qr = linalg.cholesky(a), linalg.lu_factor(a), torch.geqrf(a)
    driver = "gesvd" if device == "cuda" else None
    sides = torch.randn(size, 16, 16, device=device)
    stack = sides @ sides.mT / 16 + torch.eye(16, device=device)
    factors, lus = linalg.cholesky(stack), linalg.lu_factor(stack)
    return {
        "conv2d": (lambda: t.conv2d(x, w), lambda: F.conv2d(x, w)),
        "conv2d_input": (
            lambda: t.conv2d_input(x.shape, w, x, 1, 1),
            lambda: conv2d_input(x.shape, w, x, 1, 1),
        ),
        "conv2d_weight": (
            lambda: t.conv2d_weight(x, w.shape, x, 1, 1),
            lambda: conv2d_weight(x, w.shape, x, 1, 1),
        ),
        "max_pool2d": (lambda: t.max_pool2d(x, 2), lambda: F.max_pool2d(x, 2)),
        "cholesky_ex": (lambda: t.cholesky_ex(a)[0], lambda: linalg.cholesky_ex(a)[0]),
        "cholesky_solve": (lambda: t.cholesky_solve(b, factor), lambda: b.cholesky_solve(factor)),
        "lu_factor_ex": (lambda: t.lu_factor_ex(a)[0], lambda: linalg.lu_factor_ex(a)[0]),
        "lu_solve": (lambda: t.lu_solve(*lu, b), lambda: linalg.lu_solve(*lu, b)),
        "geqrf": (lambda: t.geqrf(a)[1], lambda: torch.geqrf(a)[1]),
        "ormqr": (lambda: t.ormqr(*qr, b), lambda: torch.ormqr(qr[0], qr[1], b)),
        "svd_ex": (lambda: t.svd_ex(a)[1], lambda: linalg.svd(a, driver=driver)[1]),
        "eigh_ex": (lambda: t.eigh_ex(a)[0], lambda: linalg.eigh(a)[0]),
        "stacked cholesky_ex": (
            lambda: t.cholesky_ex(stack)[0],
            lambda: linalg.cholesky_ex(stack)[0],
        ),
        "stacked cholesky_solve": (
            lambda: t.cholesky_solve(sides, factors),
            lambda: sides.cholesky_solve(factors),
        ),
        "stacked lu_factor_ex": (
            lambda: t.lu_factor_ex(stack)[0],
            lambda: linalg.lu_factor_ex(stack)[0],
        ),
        "stacked lu_solve": (lambda: t.lu_solve(*lus, sides), lambda: linalg.lu_solve(*lus, sides)),
        # The last reflection has one element, and libraries may differ in its sign.
        "stacked geqrf": (lambda: t.geqrf(stack)[1][:, :-1], lambda: torch.geqrf(stack)[1][:, :-1]),
        "stacked svd_ex": (lambda: t.svd_ex(stack)[1], lambda: linalg.svd(stack)[1]),
        "stacked eigh_ex": (lambda: t.eigh_ex(stack)[0], lambda: linalg.eigh(stack)[0]),
        "rfft": (lambda: t.rfft(b), lambda: torch.fft.rfft(b)),
        "ifftn": (lambda: t.ifftn(b), lambda: torch.fft.ifftn(b)),
        # The sequences differ, so these have a mean that dwarfs their spread.
        "normal": (
            lambda: t.normal(1e3, 1, b.shape, seed=0, device=device),
            lambda: torch.normal(1e3, 1, b.shape, device=device),
        ),
    }


def _contender(function: _Call, expected: Tensor) -> Contender:
    def run(call: int) -> Tensor:
        result = function()
        if call == _CALLS - 1 and result.is_cuda:
            torch.cuda.synchronize()
        return result

    def check(result: Tensor) -> float:
        error = float((result - expected).norm() / expected.norm())
        if not error <= _TOLERANCE:
            raise AssertionError(f"wrong result: the relative error is {error:.1e}")
        return error

    return Contender(run, check)


def rows(gk: Any, device: str, size: int, rounds: int = 5) -> Iterator[Row]:
    for name, (ours, theirs) in _pairs(gk.tensor, device, size).items():
        expected = theirs()
        contenders = {OURS: _contender(ours, expected), PEER: _contender(theirs, expected)}
        outcomes = race(contenders, _CALLS, rounds=rounds, device=device, graphs=False)
        yield Row(f"{name}, {size}", name, size, outcomes, [PEER])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.libraries", description=__doc__)
    parser.add_argument(
        "sizes", nargs="*", type=int, default=[128, 1024], help="of a matrix or a stack"
    )
    sizes = parser.parse_args().sizes
    if not torch.cuda.is_available():
        parser.error("these calls need a GPU")
    torch.backends.cudnn.deterministic = True
    print(f"{torch.cuda.get_device_name()}, microseconds.")
    gk, failed = load_package(), False
    for row in (row for size in sizes for row in rows(gk, "cuda", size)):
        figures = [
            f"{name} {each.failure or f'{each.microseconds:,.1f}'}"
            for name, each in row.outcomes.items()
        ]
        print(f"{row.case}: {'; '.join(figures)}", flush=True)
        failed |= row.outcomes[OURS].failure is not None
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
