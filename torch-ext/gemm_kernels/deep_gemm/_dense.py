"""Dense products. In a layout such as "nt", "t" for `b` means `[N, K]`, and for `a` `[K, M]`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._gemm.dense import gemm
from .._quantize.operand import Operand
from ._arguments import BF16, FP8, PLAIN, Pair, Recipe, named, operand, require_recipe, tensor

Product = Callable[..., None]


def _operands(
    layout: str, a: Operand, b: Operand, dtypes: Sequence[torch.dtype]
) -> tuple[Pair, Pair]:
    return operand("a", a, dtypes, 2, layout[0] == "t"), operand(
        "b", b, dtypes, 2, layout[1] == "n"
    )


def _fp8(layout: str) -> Product:
    def multiply(
        a: Operand,
        b: Operand,
        d: Tensor,
        c: Tensor | None = None,
        recipe: Recipe = None,
        recipe_a: Recipe = None,
        recipe_b: Recipe = None,
        compiled_dims: str = "",
        disable_ue8m0_cast: bool = False,
    ) -> None:
        """Writes the product of the FP8 pairs `a` and `b`, plus `c`, to `d`."""
        left, right = _operands(layout, a, b, FP8)
        require_recipe(left, right, recipe, recipe_a, recipe_b)
        gemm(left, right, c=c, out=tensor("d", d))

    return named("fp8_fp4_gemm_" + layout, multiply)


def _bf16(layout: str) -> Product:
    def multiply(
        a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = ""
    ) -> None:
        """Writes the product of the bf16 matrices `a` and `b`, plus `c`, to `d`."""
        gemm(*_operands(layout, a, b, BF16), c=c, out=tensor("d", d))

    return named("bf16_gemm_" + layout, multiply)


def _cublaslt(layout: str) -> Product:
    def multiply(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
        """Writes the product of the unscaled matrices `a` and `b`, plus `c`, to `d`."""
        gemm(*_operands(layout, a, b, PLAIN + FP8), c=c, out=tensor("d", d))

    return named("cublaslt_gemm_" + layout, multiply)


_LAYOUTS = ("nt", "nn", "tn", "tt")
fp8_fp4_gemm_nt, fp8_fp4_gemm_nn, fp8_fp4_gemm_tn, fp8_fp4_gemm_tt = map(_fp8, _LAYOUTS)
bf16_gemm_nt, bf16_gemm_nn, bf16_gemm_tn, bf16_gemm_tt = map(_bf16, _LAYOUTS)
cublaslt_gemm_nt, cublaslt_gemm_nn, cublaslt_gemm_tn, cublaslt_gemm_tt = map(_cublaslt, _LAYOUTS)

fp8_gemm_nt, fp8_gemm_nn = fp8_fp4_gemm_nt, fp8_fp4_gemm_nn
fp8_gemm_tn, fp8_gemm_tt = fp8_fp4_gemm_tn, fp8_fp4_gemm_tt
