"""Inputs of both calls, and their comparison with float64."""

import torch

from ..support.checks import assert_close
from ..support.data import BF16, F16, F32
from . import reference

# fp32's is far below what TF32, or only two bf16 pieces of a weight, would give.
TOLERANCES = {BF16: 2.5e-3, F16: 4e-4, F32: 1e-6}
# The gradients of `scale` and `base` are few sums, whose terms cancel.
GRADIENT_TOLERANCES = {BF16: 4e-3, F16: 5e-4, F32: 1e-5}


def pre_inputs(data, tokens, cols, dtype=BF16, weight_type=F32):
    """The tokens differ in size, and the logits lie where the gates bend."""
    sizes = 2.0 ** torch.randint(-3, 3, (*tokens, 1, 1))
    return (
        data.put((torch.randn(*tokens, 4, cols) * sizes).to(dtype)),
        data.normal((24, 4 * cols), weight_type, max(4 * cols, 1) ** -0.5),
        data.put(torch.tensor([0.7, -1.1, 1.3]).to(weight_type)),
        data.normal([24], weight_type),
    )


def post_inputs(data, tokens, cols, dtype=BF16, weight_type=F32):
    return (
        data.normal((*tokens, cols), dtype),
        data.normal((*tokens, 4, cols), dtype),
        data.normal((*tokens, 4), weight_type),
        data.normal((*tokens, 4, 4), weight_type),
    )


INPUTS = {"mhc_pre": pre_inputs, "mhc_post": post_inputs}


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def in_float64(tensors):
    return [tensor.detach().cpu().double() for tensor in tensors]


def check_values(gk, name, inputs, **options):
    results = as_tuple(getattr(gk, name)(*inputs, **options))
    expected = as_tuple(getattr(reference, name)(*in_float64(inputs), **options))
    types = [F32, F32, inputs[0].dtype][-len(results) :]
    for result, wanted, dtype in zip(results, expected, types, strict=True):
        assert result.dtype == dtype
        assert_close(result, wanted, TOLERANCES[dtype])
    return results


def gradients_of(function, inputs, of_results, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(function(*leaves, **options), leaves, of_results)


def result_gradients(gk, data, name, inputs):
    return tuple(data.normal(r.shape, r.dtype) for r in as_tuple(getattr(gk, name)(*inputs)))


def check_gradients(gk, data, name, inputs, layout="contiguous", **options):
    of_results = data.put(result_gradients(gk, data, name, inputs), layout)
    ours = gradients_of(getattr(gk, name), inputs, of_results, **options)
    theirs = gradients_of(
        getattr(reference, name), in_float64(inputs), in_float64(of_results), **options
    )
    for result, wanted, tensor in zip(ours, theirs, inputs, strict=True):
        assert result.dtype == tensor.dtype
        assert_close(result, wanted, GRADIENT_TOLERANCES[result.dtype])
