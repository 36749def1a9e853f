"""Bad arguments, and the uses that a sparse weight does not have."""

import pytest
import torch

from ..support.data import BF16, F16, F32
from ..support.errors import assert_refused, fp8, zeros
from ..support.reference import E4M3
from .support import I8

U8 = torch.uint8


def sparse(gk, data, n=8, k=64, dtype=BF16, scale=None, indices=None):
    parts = zeros(n, k // 2, dtype=dtype), zeros(*indices or (n, -(-k // 8)), dtype=U8)
    return gk.Sparse24(*data.put(parts), scale and data.put(zeros(*scale)))


@pytest.mark.parametrize(
    ("weight", "exception", "quoted"),
    [
        (zeros(4, 8), TypeError, "float32.*bfloat16"),
        ([1, 2, 3], TypeError, "length 3"),
        (zeros(4, 6, dtype=BF16), ValueError, "multiple of 4"),
        (zeros(2, 4, 8, dtype=BF16), ValueError, r"\[2, 4, 8\]"),
        ((zeros(4, 8, dtype=BF16), zeros(1)), TypeError, "a scale"),
        (fp8(4, 8, scales=(4, 8)), ValueError, "32 or more"),
    ],
)
def test_sparsify_refuses(gk, weight, exception, quoted):
    assert_refused(gk.sparsify_24, {"weight": weight}, "weight", exception, quoted)


@pytest.mark.parametrize(
    ("form", "changes", "name", "exception", "quoted"),
    [
        ({"k": 32}, {}, "b", ValueError, r"\[8, 32\].*K = 64"),
        ({"k": 62}, {}, "b", ValueError, "multiple of 4"),
        ({"indices": (8, 7)}, {}, "indices", ValueError, r"\[8, 7\]"),
        ({"dtype": F16}, {}, "b", TypeError, "float16"),
        ({"dtype": E4M3}, {}, "b", TypeError, "FP8"),
        ({"scale": (1,)}, {}, "b", TypeError, "scale"),
        ({"dtype": I8}, {"a": zeros(2, 64, dtype=U8)}, "a", TypeError, "uint8"),
        ({"dtype": E4M3}, {"a": fp8(2, 64, scales=(2, 64))}, "a.scale", ValueError, "32 or more"),
        ({"dtype": E4M3, "scale": (8, 3)}, {}, "b.scale", ValueError, r"\[8, 3\]"),
        ({"dtype": E4M3, "scale": (8, 64)}, {}, "b.scale", ValueError, "32 or more"),
        ({}, {"bias": zeros(7)}, "bias", ValueError, r"\[7\]"),
        ({}, {"c": zeros(2, 7)}, "c", ValueError, r"\[2, 7\]"),
        ({}, {"out": zeros(2, 7)}, "out", ValueError, r"\[2, 7\]"),
    ],
)
def test_gemm_refuses(gk, data, form, changes, name, exception, quoted):
    tensors = {"a": zeros(2, 64, dtype=BF16), "out": 1 + zeros(2, 8)} | changes
    arguments = {key: data.put(value) for key, value in tensors.items()}
    assert_refused(gk.gemm, arguments | {"b": sparse(gk, data, **form)}, name, exception, quoted)


@pytest.mark.parametrize(
    ("form", "changes", "name", "exception"),
    [
        ({}, {"x": zeros(2, 64, dtype=F32)}, "weight", TypeError),
        ({}, {"input_scale": zeros(1)}, "input_scale", ValueError),
        ({"dtype": E4M3}, {"input_scale": zeros(2)}, "input_scale", ValueError),
        ({}, {"compute_dtype": E4M3}, "compute_dtype", TypeError),
        ({}, {"norm_weight": zeros(32)}, "norm_weight", ValueError),
        ({}, {"norm_offset": 1.0}, "norm_offset", ValueError),
        ({"n": 7}, {"gated": True}, "weight", ValueError),
        ({}, {"residual": zeros(2, 8), "activation": "relu"}, "residual", ValueError),
    ],
)
def test_linear_refuses(gk, data, form, changes, name, exception):
    given = {"x": zeros(2, 64, dtype=BF16), "weight": sparse(gk, data, **form)} | changes
    arguments = {k: data.put(v) if isinstance(v, torch.Tensor) else v for k, v in given.items()}
    assert_refused(gk.linear, arguments, name, exception)


def test_out_may_not_lie_on_the_weight(gk, data):
    b = sparse(gk, data)
    with pytest.raises(ValueError, match=r"\bout\b.*\bb\b"):
        gk.gemm(data.normal((2, 64)), b, out=b.data[:2, :8])


def test_other_operations_say_where_a_sparse_weight_goes(gk, data):
    weight, x = sparse(gk, data), data.normal((2, 64))
    for use in (
        lambda: gk.gemm(weight, x),
        lambda: gk.plan(x, weight),
        lambda: gk.grouped_gemm(x, weight, offsets=data.indices([2])),
        lambda: gk.einsum(x, weight, "m k, n k -> m n"),
        lambda: gk.moe(x, weight, weight, *data.routing(2, 1, 1)),
    ):
        with pytest.raises(TypeError, match="Sparse24, but only gemm's b, linear's weight"):
            use()


def test_gradients_are_refused(gk, data):
    x, weight = data.normal((2, 64)), data.normal((8, 64)).requires_grad_()
    frozen = gk.sparsify_24(weight.detach(), prune=True)
    for result in (
        gk.linear(x.clone().requires_grad_(), frozen),
        gk.linear(x, frozen, data.normal((8,)).requires_grad_()),
        gk.linear(x, gk.sparsify_24(weight, prune=True)),
    ):
        with pytest.raises(NotImplementedError, match="no backward pass"):
            result.sum().backward()
