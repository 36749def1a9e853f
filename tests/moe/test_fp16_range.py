"""fp16 layers whose results and gradients fit, though values on the way to them do not."""

import pytest
import torch
import torch.nn.functional as F

from ..promises.test_gradients import FP8_LAYER, PLAIN_LAYER, check_gradients, exact_moe, gradients
from ..support import reference
from ..support.checks import MOE_TOLERANCE, assert_close
from ..support.data import F16, F32
from ..support.formats import packed
from ..support.reference import E4M3

KINDS = ["fp16", "fp8", "int8", "4-bit", "compute_dtype"]
# The sizes of x, gate_up, down, the routing weights and the result's gradient, as powers of two.
SIZES = {
    "outputs": (2, 0, 13, -12, -8),
    "gated values": (9, 0, -6, -8, -8),
    "gate and up": (9, 8, -8, -22, -6),
    "tiny gated values": (-7, -7, 12, 12, -6),
    "gradients of gated values": (-3, -3, 10, -8, 8),
}


def relu_gate(gate, up):
    return F.relu(gate) * up


def experts(gk, data, kind, shape, exponent):
    """An operand, and the values that it stands for. Small integers suit every format."""
    codes = torch.randint(-3, 4, shape)
    codes[..., ::32] = 7  # which FP8 takes for its largest value without loss
    scale = torch.full((*shape[:-1], 1), 2.0 ** (exponent - 4))
    values = (codes * scale).double()
    if kind == "4-bit":
        return packed(gk, data, codes, "int4", scale=scale), values
    if kind in ("fp8", "int8"):
        dtype = E4M3 if kind == "fp8" else torch.int8
        return data.put((codes.float().to(dtype), scale[:, :1])), values
    return data.put(values.half()), values


def layer_of(gk, data, kind, sizes, tokens, inner=64):
    x, first, second, routed, _ = SIZES[sizes]
    stacks = (
        experts(gk, data, kind, (3, 2 * inner, 96), first),
        experts(gk, data, kind, (3, 96, inner), second),
    )
    ids, weights = data.routing(tokens, 3, 2)
    ids[0, 1] = -1
    return (
        data.exact_input((tokens, 96), F16) * 2.0 ** (x - 1),
        *zip(*stacks, strict=True),
        ids,
        weights * 2.0**routed,
    )


def casts(kind):
    return kind in ("fp8", "int8", "compute_dtype")


@pytest.mark.memcheck
@pytest.mark.parametrize(("tokens", "inner"), [(5, 64), (200, 75)])
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_result(gk, data, kind, sizes, tokens, inner):
    x, operands, values, ids, weights = layer_of(gk, data, kind, sizes, tokens, inner)
    x_size, first, second, *_ = SIZES[sizes]
    biases = torch.zeros(3, 2 * inner), torch.randn(3, 96) * 2.0 ** (2 * (x_size + first) + second)
    expected = exact_moe(x.cpu().double(), *values, ids, weights.cpu(), biases, relu_gate)
    options = {"compute_dtype": E4M3 if kind == "compute_dtype" else None}
    options["down_bias"] = data.put(biases[1])
    result = gk.moe(x, *operands, ids, weights, activation="relu", **options)
    assert_close(result, expected, FP8_LAYER if casts(kind) else MOE_TOLERANCE / 10)


@pytest.mark.memcheck
@pytest.mark.parametrize("inner", [64, 75])
@pytest.mark.parametrize("kind", ["fp16", "4-bit"])
def test_the_result_of_a_custom_activation(gk, data, kind, inner):
    if data.device == "cuda":
        pytest.importorskip("cutlass")
    x, operands, values, ids, weights = layer_of(gk, data, kind, "gate and up", 9, inner)
    expected = exact_moe(x.cpu().double(), *values, ids, weights.cpu(), gated=relu_gate)
    result = gk.moe(x, *operands, ids, weights, activation=relu_gate)
    assert_close(result, expected, MOE_TOLERANCE / 10)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_gradients(gk, data, kind, sizes):
    x, operands, values, ids, weights = layer_of(gk, data, kind, sizes, 40)
    options = {"activation": "relu", "compute_dtype": E4M3 if kind == "compute_dtype" else None}
    trained = list(operands) if isinstance(operands[0], torch.Tensor) else []
    tensors = [x, weights, data.put(torch.zeros(3, 128)), data.put(torch.zeros(3, 96)), *trained]

    def ours(x, weights, first, second, *stacks):
        biases = {"gate_up_bias": first, "down_bias": second}
        return gk.moe(x, *(stacks or operands), ids, weights, **biases, **options)

    def exact(x, weights, first, second, *stacks):
        return exact_moe(x, *(stacks or values), ids, weights, (first, second), relu_gate)

    gradient = data.normal((40, 96), F32, 2.0 ** SIZES[sizes][-1]).half()
    expected = gradients(exact, [tensor.cpu().double() for tensor in tensors], gradient)
    tolerance = FP8_LAYER if casts(kind) else PLAIN_LAYER / 5
    for result, wanted in zip(gradients(ours, tensors, gradient), expected, strict=True):
        if result.dtype == F32 or 2.0**-13 < wanted.abs().max() < 2.0**15:  # or fp16 cannot hold it
            assert_close(result, wanted, tolerance)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_a_sum_that_the_activation_brings_back_has_a_gradient(gk, data, activation):
    x, weight = data.integers((4, 32), F16) / 4, data.integers((8, 32), F16) / 4
    x[:, 0], weight[:, 0], weight[::2, 0] = 300, 0, -300
    check_gradients(
        lambda *tensors: gk.linear(*tensors, activation=activation),
        lambda *tensors: reference.ACTIVATIONS[activation](F.linear(*tensors)),
        [x, weight],
        data.normal((4, 8), F16),
        PLAIN_LAYER,
    )
