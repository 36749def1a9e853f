"""Prints this build, the device and the path chosen for it, and runs a self-check."""

from __future__ import annotations

import argparse
import importlib
import sys
from pathlib import Path

import torch
from torch import Tensor

from . import Quantized, gemm, linear, moe, plan, quantize, route
from ._ops import add_op_namespace_prefix

_BLOCK = 128
_FOLDER = Path(__file__).resolve().parent


def _random(device: str, *shape: int) -> Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return (values / shape[-1] ** 0.5).to(device, torch.bfloat16)


def _weight(device: str, *shape: int) -> Quantized:
    return quantize(_random(device, *shape), block=(_BLOCK, _BLOCK))


def _exact(q: Quantized) -> Tensor:
    data, scale = (part.cpu().double() for part in q)
    for axis in (-2, -1):
        scale = scale.repeat_interleave(data.shape[axis] // scale.shape[axis], axis)
    return data * scale


def _error(got: Tensor, want: Tensor) -> float:
    return float((got.cpu().double() - want.cpu()).norm() / want.cpu().norm())


def _quantize_error(device: str) -> float:
    x = _random(device, 24, 512)
    return _error(_exact(quantize(x)), x.double())


def _gemm_error(device: str) -> float:
    a, b = quantize(_random(device, 200, 512)), _weight(device, 256, 512)
    return _error(gemm(a, b), _exact(a) @ _exact(b).T)


def _linear_error(device: str) -> float:
    x, weight = _random(device, 5, 512), _weight(device, 256, 512)
    return _error(linear(x, weight), _exact(quantize(x)) @ _exact(weight).T)


def _plain_error(device: str) -> float:
    a, b = _random(device, 24, 512), _random(device, 256, 512)
    return _error(gemm(a, b), a.double() @ b.double().T)


def _moe_error(device: str) -> float:
    x, logits = _random(device, 24, 256), _random(device, 24, 4)
    gate_up, down = _weight(device, 4, 2 * 128, 256), _weight(device, 4, 256, 128)
    ids, weights = route(logits, 2)
    gate, up = torch.einsum("th,eih->tei", x.cpu().double(), _exact(gate_up)).chunk(2, -1)
    outputs = torch.einsum("tei,ehi->teh", torch.nn.functional.silu(gate) * up, _exact(down))
    scores, best = logits.cpu().double().softmax(-1).sort(descending=True, stable=True)
    shares = scores[:, :2] / scores[:, :2].sum(-1, keepdim=True)
    want = (outputs[torch.arange(24)[:, None], best[:, :2]] * shares[..., None]).sum(1)
    return _error(moe(x, gate_up, down, ids, weights), want)


# Each relative error against float64, and its bound. Those of quantize and moe include the rounding
# of activations to FP8, about 2.7% each time.
_CHECKS = {
    "quantize": (_quantize_error, 3e-2),
    "FP8 gemm": (_gemm_error, 2.5e-3),
    "linear": (_linear_error, 2.5e-3),
    "bf16 gemm": (_plain_error, 2.5e-3),
    "route and moe": (_moe_error, 6e-2),
}


def _self_check(device: str) -> bool:
    passed = True
    for name, (measure, bound) in _CHECKS.items():
        try:
            error = measure(device)
            holds, outcome = error <= bound, f"error {error:.1e}, bound {bound:.1e}"
        except RuntimeError as failure:
            holds, outcome = False, str(failure)
        print(f"  {name}: {'ok' if holds else 'FAILED'} ({outcome})")
        passed &= holds
    return passed


def _report() -> bool:
    build = add_op_namespace_prefix("").rstrip(":")
    device = "cuda" if torch.cuda.is_available() and "_cuda_" in build else "cpu"
    print(f"build: {build}, in {_FOLDER}")
    print(f"torch: {torch.__version__}")
    if not torch.cuda.is_available():
        print("device: the CPU; torch sees no GPU")
    elif device == "cpu":
        print(f"device: the CPU; this build cannot use the {torch.cuda.get_device_name()}")
    else:
        major, minor = torch.cuda.get_device_capability()
        print(f"device: {torch.cuda.get_device_name()}, compute capability {major}.{minor}")

    try:
        weight = _weight(device, 2048, 2048)
        for rows in (1, 4096):
            a = quantize(_random(device, rows, 2048))
            print(f"path for FP8 {rows} x 2048 x 2048: {plan(a, weight)}")
    except RuntimeError as failure:
        print(f"path: none; {failure}")
        return False
    return _self_check(device)


def _generate(arguments: list[str]) -> None:
    if not (_FOLDER / "_generate.py").is_file():
        sys.exit("error: only the pip package has generate, and this copy is a Hub variant")
    importlib.import_module("._generate", __package__).main(arguments)


def _main() -> None:
    if sys.argv[1:2] == ["generate"]:
        return _generate(sys.argv[2:])
    parser = argparse.ArgumentParser(
        prog="python -m gemm_kernels",
        description=__doc__,
        epilog="`python -m gemm_kernels generate MODEL --prompt TEXT` runs a model.",
    )
    parser.add_argument(
        "--c-prefix",
        action="store_true",
        help="only print the folder with the C library, its header and its CMake package",
    )
    if not parser.parse_args().c_prefix:
        passed = _report()
        print(f"self-check: {'passed' if passed else 'FAILED'}")
        sys.exit(0 if passed else 1)
    if not (_FOLDER / "c").is_dir():
        sys.exit("error: only the wheel carries the C library, and this copy is a Hub variant")
    print(_FOLDER / "c")


if __name__ == "__main__":
    _main()
