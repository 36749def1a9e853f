"""Experts without a gate, against float64."""

import pytest
import torch
import torch.nn.functional as F

from ..promises.test_compile import compiled, fresh_compiler  # noqa: F401
from ..support import reference
from ..support.calls import relu_gate_or_skip
from ..support.checks import MOE_TOLERANCE, assert_close, assert_same_bits, expect
from ..support.data import BF16, F16, F32
from ..support.formats import I8, WEIGHT_FORMATS, packed_weights
from ..support.reference import E4M3

EXPERTS = 4
relu2 = reference.ACTIVATIONS["relu2"]


def expected_of(x, first, second, ids, weights, function, gate_up_bias=None, down_bias=None):
    result = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(EXPERTS):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        if len(tokens) == 0:
            continue
        rows = x[tokens]
        for stack, bias, finish in ((first, gate_up_bias, function), (second, down_bias, None)):
            weight = reference.member(stack, expert)
            rows = reference.gemm(reference.as_input_of(rows, weight, x.dtype), weight)
            rows = rows if bias is None else rows + bias[expert]
            rows = finish(rows) if finish else rows
        result = result.index_add(0, tokens, rows * weights[tokens, slots, None])
    return result


def experts(gk, data, kind, dtype, hidden, inner):
    """For the layer, and for the reference."""
    shapes = [(EXPERTS, inner, hidden), (EXPERTS, hidden, inner)]
    if kind in WEIGHT_FORMATS:
        block = (1, 16 if kind == "nvfp4" else 32)
        known = [packed_weights(gk, data, shape, kind, block) for shape in shapes]
        return [one.operand for one in known], [one.values.to(dtype) for one in known]
    kind = dtype if kind == "plain" else kind
    # An exact first product, or an inner value that FP8 rounds the other way swamps the error.
    block = (1, None) if kind == I8 else (128, 128)
    stacks = [data.exact(shapes[0], block, kind, unit=2.0**-7), data.weight(shapes[1], block, kind)]
    return stacks, stacks


def check(gk, data, kind, dtype, sizes, activation="relu2", function=relu2, has_biases=True):
    tokens, hidden, inner = sizes
    ours, theirs = experts(gk, data, kind, dtype, hidden, inner)
    x = data.exact_input((tokens, hidden), dtype)
    x = x / 4 if kind in WEIGHT_FORMATS else x
    routing = data.put((torch.randint(-1, EXPERTS + 1, (tokens, 3)), torch.rand(tokens, 3)))
    routing[0][0, :2] = 1
    biases = {}
    if has_biases:
        biases["gate_up_bias"] = data.integers((EXPERTS, inner)) / 4
        biases["down_bias"] = data.normal((EXPERTS, hidden), F32)
    result = gk.moe(x, *ours, *routing, gated=False, activation=activation, **biases)
    assert result.dtype == dtype
    assert_close(
        result, expect(expected_of, x, *theirs, *routing, function, **biases), MOE_TOLERANCE
    )


@pytest.mark.parametrize("tokens", [3, 200])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("kind", ["plain", E4M3, I8, *WEIGHT_FORMATS], ids=str)
def test_every_kind_of_weight(gk, data, kind, dtype, tokens):
    check(gk, data, kind, dtype, (tokens, 256, 160), has_biases=(tokens == 3) == (dtype == BF16))


@pytest.mark.memcheck
@pytest.mark.parametrize("sizes", [(7, 75, 37), (70, 96, 41), (9, 160, 96)], ids=str)
@pytest.mark.parametrize(
    ("kind", "dtype"), [("plain", BF16), ("plain", F16), ("nvfp4", BF16), ("uint8", F16)], ids=str
)
def test_ragged_sizes(gk, data, kind, dtype, sizes):
    check(gk, data, kind, dtype, sizes)


@pytest.mark.memcheck
def test_experts_with_no_inner_values_give_their_bias(gk, data):
    x, bias = data.normal((5, 64)), data.normal((EXPERTS, 64), F32)
    stacks = [x.new_empty(shape) for shape in [(EXPERTS, 0, 64), (EXPERTS, 64, 0)]]
    ids, weights = data.routing(5, EXPERTS, 2)
    result = gk.moe(x, *stacks, ids, weights, gated=False, activation="relu2", down_bias=bias)
    expected = (bias[ids.long()].double() * weights[..., None]).sum(1)
    assert_close(result, expected.cpu(), MOE_TOLERANCE)


@pytest.mark.parametrize("kind", ["plain", E4M3], ids=str)
@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_tanh", "silu"])
def test_the_other_activations(gk, data, name, kind):
    check(gk, data, kind, BF16, (20, 128, 131), name, reference.ACTIVATIONS[name])


def test_limits_and_functions(gk, data):
    limited = gk.GatedActivation("relu2", gate_limit=1.0, activated_limit=0.5)
    check(gk, data, "plain", BF16, (20, 128, 64), limited, lambda h: relu2(h).clamp(max=0.5))
    relu_gate_or_skip(data.device)
    check(gk, data, "plain", BF16, (20, 128, 64), F.elu, F.elu)


def small_layer(gk, data, kind, dtype):
    ours, theirs = experts(gk, data, kind, dtype, 128, 96)
    x, (ids, weights) = data.normal((33, 128), dtype), data.routing(33, EXPERTS, 2)
    return x, ours, theirs, ids, weights


@pytest.mark.parametrize(
    ("kind", "dtype", "activation"),
    [
        *[("plain", BF16, "relu2"), ("plain", F16, "relu2"), ("plain", BF16, "gelu")],
        *[("plain", BF16, F.elu), ("nvfp4", F16, "relu2"), ("uint8", BF16, "relu2")],
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_gradients(gk, data, kind, dtype, activation):
    if callable(activation):
        relu_gate_or_skip(data.device)
    x, ours, theirs, ids, weights = small_layer(gk, data, kind, dtype)
    biases = [data.normal((EXPERTS, size), dtype) for size in (96, 128)]
    leaves = [x, weights, *biases, *(ours if kind == "plain" else [])]
    wide = [leaf.cpu().double().requires_grad_() for leaf in leaves]
    for leaf in leaves:
        leaf.requires_grad_()
    options = {"gate_up_bias": biases[0], "down_bias": biases[1], "activation": activation}
    result, gradient = gk.moe(x, *ours, ids, weights, gated=False, **options), data.normal(x.shape)
    function = reference.ACTIVATIONS.get(activation, activation)
    expected = expected_of(wide[0], *(wide[4:] or theirs), ids.cpu(), wide[1], function, *wide[2:4])
    for one, other in zip(
        torch.autograd.grad(result, leaves, gradient.to(dtype)),
        torch.autograd.grad(expected, wide, gradient.cpu().double()),
        strict=True,
    ):
        assert_close(one, other, MOE_TOLERANCE)


@pytest.mark.compile
@pytest.mark.parametrize(
    ("kind", "activation"),
    [(E4M3, "relu2"), ("nvfp4", "relu2"), ("plain", F.elu)],
    ids=["fp8", "nvfp4", "elu"],
)
def test_compiled_in_both_directions(gk, data, kind, activation):
    if callable(activation):
        relu_gate_or_skip(data.device)
    x, ours, _, *routing = small_layer(gk, data, kind, BF16)

    def layer(x):
        return gk.moe(x, *ours, *routing, gated=False, activation=activation)

    results = [function(x.requires_grad_()) for function in (compiled(layer), layer)]
    assert_same_bits(*[result.detach() for result in results])
    assert_same_bits(*[torch.autograd.grad(result.sum(), x) for result in results])


def test_what_needs_a_gate_is_refused(gk, data):
    x, (first, second), _, *routing = small_layer(gk, data, "plain", BF16)
    for message, options in {
        "interleaved is set": {"interleaved": True},
        "activation sets up_limit": {"activation": gk.GatedActivation(up_offset=1.0)},
        r"gate_up_bias .* \[E, I\]": {"gate_up_bias": data.normal((EXPERTS, 192))},
    }.items():
        with pytest.raises(ValueError, match=message):
            gk.moe(x, first, second, *routing, gated=False, **options)
    with pytest.raises(ValueError, match=r"down has shape \[4, 128, 48\]"):
        gk.moe(x, first, second[..., :48], *routing, gated=False)
