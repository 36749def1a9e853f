"""Inputs for state-space layers, and the comparison of a call and its gradients with float64."""

import torch

from ..support.checks import assert_close, tensors_in
from ..support.data import BF16, F16, F32
from .arguments import in_float64

# Relative Frobenius errors. One rounding to bf16 gives 1.7e-3, and to fp16 an eighth of that.
ROUNDED_ONCE = {BF16: 2.5e-3, F16: 4e-4, F32: 2e-5}
# Tensor cores take the state, the weighted x and the mixing matrix in 16 bits. With a gate or a
# second slice of states the result is rounded twice: up to five roundings, in quadrature.
CHUNKED = {BF16: 5e-3, F16: 7e-4, F32: 2e-5}
# The gradients of A, D and the biases are a few sums of terms of either sign, so that one of them
# can cancel to a fraction of the size that its terms' errors have.
FEW_SUMS = {"A": 4, "D": 4, "dt_bias": 4}


def compare(result, expected, tolerance, name):
    assert result.shape == expected.shape, name
    try:
        assert_close(result.detach(), expected.detach(), tolerance)
    except AssertionError as error:
        raise AssertionError(f"{name}: {error}") from None


def check(function, reference, arguments, tolerance, *, gradients=True, slack=None):
    """`function` gives the first of the reference's results, or all."""
    exact = in_float64(arguments)
    floats = [n for n, v in exact.items() if isinstance(v, torch.Tensor) and v.is_floating_point()]
    for name in floats:
        arguments[name].requires_grad_(gradients)
        exact[name].requires_grad_(gradients)
    results = tensors_in(function(**arguments))
    expected = reference(**exact)[: len(results)]
    for index, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        compare(ours, theirs, tolerance, f"result {index}")
    if not gradients:
        return results
    seeds = [torch.randn(result.shape).to(result.dtype) for result in results]
    ours = torch.autograd.grad(
        results, [arguments[name] for name in floats], [s.to(results[0].device) for s in seeds]
    )
    total = sum((part * seed).sum() for part, seed in zip(expected, seeds, strict=True))
    theirs = torch.autograd.grad(total, [exact[name] for name in floats], materialize_grads=True)
    for name, gradient, wanted in zip(floats, ours, theirs, strict=True):
        assert gradient.dtype == arguments[name].dtype
        compare(gradient, wanted, tolerance * (slack or {}).get(name, 1), f"gradient of {name}")
    return results


def packed(data, *rows):
    """`seq_idx` for rows of sequences with these lengths."""
    ids = [torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in rows]
    return data.put(torch.stack(ids).int())


def conv_inputs(data, batch, dim, tokens, width=4, dtype=BF16, layout="contiguous"):
    return {
        "x": data.put(torch.randn(batch, dim, tokens).to(dtype), layout),
        "weight": data.normal((dim, width), dtype),
        "bias": data.normal([dim], dtype),
        "initial_states": data.normal((batch, dim, width - 1), dtype),
        "activation": "silu",
    }


def chunk_inputs(data, batch, tokens, heads, size, groups, dstate, dtype=BF16):
    """Decays are slow enough for a state to matter a few chunks later."""
    return {
        "x": data.normal((batch, tokens, heads, size), dtype),
        "dt": data.normal((batch, tokens, heads), dtype),
        "A": data.put(-0.02 - 0.2 * torch.rand(heads)),
        "B": data.normal((batch, tokens, groups, dstate), dtype),
        "C": data.normal((batch, tokens, groups, dstate), dtype),
        "D": data.normal([heads], F32),
        "dt_bias": data.put(-1 - torch.rand(heads)),
        "initial_states": data.normal((batch, heads, size, dstate), F32),
        "dt_softplus": True,
    }


def selective_inputs(data, batch, dim, tokens, dstate=16, dtype=BF16, layout="contiguous"):
    def normal(rows):
        return data.put(torch.randn(batch, rows, tokens).to(dtype), layout)

    return {
        "u": normal(dim),
        "delta": normal(dim),
        "A": data.put(-0.02 - torch.rand(dim, dstate)),
        "B": normal(dstate),
        "C": normal(dstate),
        "D": data.normal([dim], F32),
        "z": normal(dim),
        "delta_bias": data.put(-1 - torch.rand(dim)),
        "delta_softplus": True,
        "initial_states": data.normal((batch, dim, dstate), F32),
    }


def without(arguments, *names):
    return {name: value for name, value in arguments.items() if name not in names}


def tokens_of(arguments, names, axis, start, stop):
    return arguments | {name: arguments[name].narrow(axis, start, stop - start) for name in names}


def laid_out(data, arguments, layout):
    return {
        name: data.put(value.cpu(), layout if value.dim() > 1 else "stepped")
        if isinstance(value, torch.Tensor)
        else value
        for name, value in arguments.items()
    }
