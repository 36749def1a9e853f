"""Offsets past 2^31, in tensors whose memory is mostly never touched."""

import pytest
import torch

from ..support.checks import assert_same_bits
from .arguments import one_token
from .support import chunk_inputs, conv_inputs, selective_inputs

pytestmark = [pytest.mark.huge, pytest.mark.raw_memory]


def far_apart(tensor, axis):
    """A copy in which the last index along `axis` lies 2^31 elements or more from the first."""
    strides = list(tensor.stride())
    strides[axis] = 2**31 // (tensor.shape[axis] - 1) // 64 * 64 + 64
    memory = tensor.new_empty(strides[axis] * (tensor.shape[axis] - 1) + tensor.numel())
    return memory.as_strided(tensor.shape, strides).copy_(tensor)


def check_far(function, inputs, name, axis):
    def with_gradient(tensor):
        out = function(**inputs | {name: tensor.requires_grad_()})
        return out.detach(), torch.autograd.grad(out, tensor, out)

    assert_same_bits(with_gradient(far_apart(inputs[name], axis)), with_gradient(inputs[name]))


@pytest.mark.parametrize(("layout", "axis"), [("transposed", 2), ("contiguous", 1)])
def test_conv(gk, data, layout, axis):
    check_far(gk.mamba.causal_conv1d_fn, conv_inputs(data, 1, 8, 16, layout=layout), "x", axis)


def test_selective_scan(gk, data):
    check_far(gk.mamba.selective_scan_fn, selective_inputs(data, 1, 8, 16), "u", 1)


@pytest.mark.parametrize("name", ["x", "B"])
def test_chunk_scan(gk, data, name):
    inputs = chunk_inputs(data, 1, 9, 1, 8, 1, 8) | {"chunk_size": 64}
    check_far(gk.mamba.mamba_chunk_scan_combined, inputs, name, 1)


def test_norm(gk, data):
    inputs = {"x": data.normal((3, 16)), "weight": data.normal([16]), "bias": None}
    check_far(gk.mamba.rmsnorm_fn, inputs, "x", 0)


def test_a_pool_of_states(gk, data):
    token = one_token(chunk_inputs(data, 1, 1, 2, 8, 1, 16), 0)
    token["state_batch_indices"] = data.indices([2])
    near = data.normal((3, 2, 8, 16))
    far = far_apart(near, 0)
    out = gk.mamba.selective_state_update(far, **token)
    assert_same_bits((out, far), (gk.mamba.selective_state_update(near, **token), near))
