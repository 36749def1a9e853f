"""Ops that take a formula for their activation. The core checks and does everything else."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from .._base import modes
from .._base.op import Op, arguments_of, define
from .._ops import ops
from .custom_launch import Matrix, Target, apply
from .formula import Formula
from .quantized import POWER_OF_TWO

_WHOLE_AXIS = -1


def formula_op(name: str, like: Op, write: Callable[..., None]) -> Op:
    """An op with the arguments and results of `like`, but a formula in place of the last."""
    arguments = [*arguments_of(like.write)[:-1], "str steps", "float[] constants"]
    define(name + "_out", f"({', '.join(arguments)}) -> ()", write)
    return Op(name, like.results)


def block_of(code: int) -> int | None:
    return None if code == _WHOLE_AXIS else code


def quantize_by_formula(
    data: Tensor,
    scale: Tensor,
    gate: Tensor,
    mode: int,
    block: int,
    up: Tensor,
    steps: str,
    constants: list[float],
) -> None:
    # Only planning, the built-in op checks the arguments.
    ops.quantize_gated_out.default(data, scale, gate, mode | modes.PLAN_ONLY, block, up, None)
    if data.numel() > 0:
        rows = [tensor.reshape(-1, tensor.shape[-1]) for tensor in (gate, up, data, scale)]
        gates, ups, values, scales = map(Matrix.of, rows)
        target = Target(values, scales, block_of(block), bool(mode & POWER_OF_TWO))
        apply(Formula(steps, constants), gates, ups, target, gate.device)
