"""The backward passes of `linear`, `route` and `moe`, against autograd in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from ..support import reference
from ..support.checks import assert_close, assert_exact, assert_same_bits
from ..support.data import BF16, F16, F32, FLOATS
from ..support.reference import E4M3, E5M2

# Rounding to e4m3 moves a tensor by 2.7%, and independent roundings add as squares. An expert's
# gradient has up to seven behind it. 16-bit layers round about as often, by 0.17% each time.
ONE_CAST, FP8_LAYER, PLAIN_LAYER = 0.03, 0.075, 0.01


def gradients(function, tensors, gradient):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    result = function(*leaves)
    return torch.autograd.grad(result, leaves, gradient.to(result))


def check_gradients(ours, exact, tensors, gradient, tolerance=None):
    results = gradients(ours, tensors, gradient)
    expected = gradients(exact, [tensor.cpu().double() for tensor in tensors], gradient)
    for result, wanted, tensor in zip(results, expected, tensors, strict=True):
        assert result.dtype == tensor.dtype
        assert_close(result, wanted, tolerance)
    return results


def real(operand):
    return reference.real(operand).cpu()


def rounded(x, block=(1, 128)):
    return reference.real(reference.quantize(x.cpu(), E4M3, block))


# linear


@pytest.mark.memcheck
@pytest.mark.parametrize("m, n, k", [(1, 8, 16), (130, 200, 264), (257, 77, 129)])
@pytest.mark.parametrize("x_type, weight_type", [(BF16, BF16), (BF16, F32), (F16, F16), (F32, F32)])
def test_master_weights_get_fp8_gradients(gk, data, m, n, k, x_type, weight_type):
    tensors = data.normal((m, k), x_type), data.normal((n, k), weight_type), data.normal([n], F32)
    gradient = data.normal((m, n), x_type)
    of_x, of_weight, of_bias = gradients(
        lambda *tensors: gk.linear(*tensors, compute_dtype=E4M3), tensors, gradient
    )
    assert (of_x.dtype, of_weight.dtype, of_bias.dtype) == (x_type, weight_type, F32)
    assert_close(of_x, rounded(gradient) @ rounded(tensors[1], (128, 128)))
    assert_close(of_weight, rounded(gradient.T) @ rounded(tensors[0].T).T)
    assert_close(of_bias, gradient.cpu().double().sum(0))


@pytest.mark.parametrize(
    "block",
    [(128, 128), (64, 64), (128, None), (None, None), (1, None), (1, 128), (1, 32)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("x_type", FLOATS, ids=str)
def test_an_input_gradient_passes_through_frozen_weights(gk, data, block, dtype, x_type):
    weight, x = data.exact((200, 264), block, dtype), data.normal((2, 9, 264), x_type)
    gradient = data.exact_input((2, 9, 200), x_type)
    (result,) = gradients(lambda x: gk.linear(x, weight), [x], gradient)
    assert_exact(result, real(gradient) @ real(weight))


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_plain_layer_with_each_activation(gk, data, activation, dtype):
    check_gradients(
        lambda *tensors: gk.linear(*tensors, activation=activation),
        lambda *tensors: reference.ACTIVATIONS[activation](F.linear(*tensors)),
        [data.normal((3, 11, 96), dtype), data.weight((40, 96), dtype=dtype), data.normal([40])],
        data.normal((3, 11, 40), dtype),
        PLAIN_LAYER,
    )


def test_an_activation_after_frozen_weights(gk, data):
    weight = data.weight((136, 256))
    check_gradients(
        lambda x: gk.linear(x, weight, activation="gelu"),
        lambda x: F.gelu(x @ real(weight).T),
        [data.exact_input((33, 256)) / 4],
        data.normal((33, 136)),
        ONE_CAST,
    )


def test_a_saturated_input_gets_no_gradient(gk, data):
    weight, x = data.exact((64, 128), (None, None)), data.normal((9, 128))
    scale, gradient = data.put(torch.tensor([1 / 512])), data.exact_input((9, 64))
    (result,) = gradients(lambda x: gk.linear(x, weight, input_scale=scale), [x], gradient)
    assert_exact(result, real(gradient) @ real(weight) * (x.cpu().abs() <= 448 / 512))


def test_tiny_gradients_survive_the_casts(gk, data):
    tensors, gradient = (data.normal((64, 128)), data.normal((32, 128))), data.normal((64, 32))

    def layer(x, weight):
        return gk.linear(x, weight, compute_dtype=E4M3)

    usual, tiny = (gradients(layer, tensors, gradient * factor) for factor in (1, 2.0**-60))
    assert_same_bits([result * 2.0**60 for result in tiny], usual)


@pytest.mark.parametrize("shape, n", [((0, 16), 8), ((4, 0), 8), ((4, 16), 0), ((16,), 8)], ids=str)
@pytest.mark.parametrize("compute_dtype", [None, E4M3], ids=str)
def test_empty_and_one_dimensional_inputs(gk, data, shape, n, compute_dtype):
    x, weight = data.normal(shape).sign(), data.normal((n, shape[-1])).sign()
    ones = data.put(torch.ones((), dtype=BF16)).expand(*shape[:-1], n)
    results = gradients(
        lambda x, w: gk.linear(x, w, compute_dtype=compute_dtype), [x, weight], ones
    )
    for result, expected in zip(
        results, gradients(F.linear, [real(x), real(weight)], ones), strict=True
    ):
        torch.testing.assert_close(real(result), expected, rtol=0, atol=1e-5)


def test_a_frozen_layer_keeps_no_activations(gk, data):
    x, weight, saved = data.normal((9, 128)).requires_grad_(), data.weight((64, 128)), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        gk.linear(x, weight)
    assert [tensor.data_ptr() for tensor in saved] == [part.data_ptr() for part in weight]


@pytest.mark.parametrize("part", [0, 1], ids=["data", "scale"])
def test_fp8_weights_are_refused_a_gradient(gk, data, part):
    x, gate_up, down, ids, weights = data.layer(4, 128, 64, experts=2, top_k=1)
    weight = data.weight((64, 128))
    for needy in (x, weight[part], down[part]):
        needy.requires_grad_()
    for result in (gk.linear(x, weight), gk.moe(x, gate_up, down, ids, weights)):
        with pytest.raises(NotImplementedError, match="freeze"):
            result.sum().backward()


def test_a_second_derivative_is_refused(gk, data):
    x, weight = data.normal((4, 128)).requires_grad_(), data.normal((64, 128)).requires_grad_()
    loss = gk.linear(x, weight, compute_dtype=E4M3).square().sum()
    (of_x,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(NotImplementedError, match="first order"):
        of_x.sum().backward()


# route


@pytest.mark.parametrize("scoring", reference.SCORINGS)
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("group_score", ["top_two", "max"])
def test_routing_weights_pass_a_gradient_to_the_logits(
    gk, data, scoring, normalize, dtype, group_score
):
    bias = data.normal([32], F32, 0.1).requires_grad_()
    options = dict(scoring=scoring, normalize=normalize, num_groups=4, top_groups=2, scale=2.5)
    options["group_score"] = group_score
    check_gradients(
        lambda logits: gk.route(logits, 4, bias=bias, **options)[1],
        lambda logits: reference.route(logits, 4, bias=bias.cpu(), **options)[1],
        [data.normal((3, 7, 32), dtype)],
        data.normal((3, 7, 4), F32),
    )


def test_a_score_that_underflows_has_a_finite_gradient(gk, data):
    logits = data.put(torch.tensor([[1.0, -200.0, -300.0]]))
    (result,) = gradients(
        lambda logits: gk.route(logits, 2, scoring="sqrt_softplus", normalize=False)[1],
        [logits],
        torch.ones(1, 2),
    )
    assert result[0, 0] > 0 and not result[0, 1:].any()


# moe


def exact_moe(x, gate_up, down, ids, weights, biases=(), gated=reference.swiglu, interleaved=False):
    """With no rounding, so that autograd can follow it."""
    ids, result = ids.cpu(), torch.zeros_like(x)
    first_bias, second_bias = biases or [torch.zeros(len(down))] * 2
    for expert in range(len(down)):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        both = x[tokens] @ gate_up[expert].T + first_bias[expert]
        gate, up = (both[:, 0::2], both[:, 1::2]) if interleaved else both.chunk(2, dim=-1)
        output = gated(gate, up) @ down[expert].T + second_bias[expert]
        result = result.index_add(0, tokens, output * weights[tokens, slots, None])
    return result


def master_layer(data, tokens, hidden=136, inner=72, experts=5, top_k=2, dtype=BF16):
    ids, weights = data.routing(tokens, experts, top_k)
    gate_up = data.weight((experts, 2 * inner, hidden), dtype=dtype)
    down = data.weight((experts, hidden, inner), dtype=dtype)
    return ids, [data.normal((tokens, hidden), dtype), gate_up, down, weights]


def with_ids(function, ids, **options):
    return lambda x, gate_up, down, weights: function(x, gate_up, down, ids, weights, **options)


PRECISIONS = pytest.mark.parametrize(
    "compute_dtype, tolerance", [(None, PLAIN_LAYER), (E4M3, FP8_LAYER)], ids=["plain", "fp8"]
)


@pytest.mark.memcheck
@PRECISIONS
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_every_tensor_of_a_layer_gets_its_gradient(
    gk, data, compute_dtype, tolerance, interleaved, dtype
):
    ids, tensors = master_layer(data, 400, dtype=dtype)
    tensors += [data.normal((5, 144), dtype), data.normal((5, 136), F32)]
    ids[::3, 0], ids[1::7, 1], ids[2::5, 1] = -1, 5, ids[2::5, 0]
    has_no_expert = (ids < 0) | (ids >= 5)
    tensors[3][has_no_expert] = torch.nan

    def ours(x, gate_up, down, weights, first, second):
        options = dict(interleaved=interleaved, compute_dtype=compute_dtype)
        return gk.moe(
            x, gate_up, down, ids, weights, gate_up_bias=first, down_bias=second, **options
        )

    def exact(x, gate_up, down, weights, *biases):
        return exact_moe(x, gate_up, down, ids, weights, biases, interleaved=interleaved)

    gradient = data.normal((400, 136), dtype)
    results = check_gradients(ours, exact, tensors, gradient, tolerance)
    assert not results[3][has_no_expert].any()

    # Asking for one gradient alone skips work, and must not change it.
    for index, expected in enumerate(results):
        (alone,) = gradients(
            lambda one, index=index: ours(*tensors[:index], one, *tensors[index + 1 :]),
            [tensors[index]],
            gradient,
        )
        assert_same_bits(alone, expected)


def soft(x, cap):
    return cap * torch.tanh(x / cap)


GATES = {
    "gelu": (dict(name="gelu"), lambda g, u: F.gelu(g) * u),
    "gelu_tanh": (dict(name="gelu_tanh"), lambda g, u: F.gelu(g, approximate="tanh") * u),
    "relu": (dict(name="relu"), lambda g, u: F.relu(g) * u),
    "clamped after": (
        dict(activated_limit=0.7, up_limit=1.1),
        lambda g, u: F.silu(g).clamp(max=0.7) * u.clamp(-1.1, 1.1),
    ),
    "gpt-oss": (
        dict(alpha=1.702, gate_limit=0.9, up_limit=0.9, up_offset=1.0),
        lambda g, u: F.silu(1.702 * g.clamp(max=0.9)) / 1.702 * (u.clamp(-0.9, 0.9) + 1),
    ),
    "soft caps": (
        dict(gate_cap=1.5, up_cap=0.8),
        lambda g, u: soft(g, 1.5) * g.sigmoid() * soft(u, 0.8),
    ),
}


@pytest.mark.parametrize("name", GATES)
def test_the_derivative_of_each_gate(gk, data, name):
    fields, gated = GATES[name]
    ids, tensors = master_layer(data, 60, dtype=F16)
    # Sums of small integers are exact, so rounding moves no value across a limit.
    tensors[0], tensors[1] = data.integers((60, 136), F16), data.integers((5, 144, 136), F16) / 64
    ours = with_ids(gk.moe, ids, activation=gk.GatedActivation(**fields))
    exact = with_ids(exact_moe, ids, gated=gated)
    check_gradients(ours, exact, tensors, data.normal((60, 136), F16), PLAIN_LAYER / 5)


@pytest.mark.parametrize("block", [(128, 128), (64, 64), (None, None), (1, None)], ids=str)
@pytest.mark.parametrize("halves", ["together", "apart", "apart and interleaved"])
@pytest.mark.parametrize("x_type", [BF16, F32], ids=str)
def test_gradients_pass_through_frozen_experts(gk, data, block, halves, x_type):
    x, (ids, weights) = data.normal((50, 264), x_type), data.routing(50, 4, 2)
    down, interleaved = data.weight((4, 264, 144), block), halves.endswith("interleaved")
    gate_up = data.weight((4, 288, 264) if halves == "together" else (4, 2, 144, 264), block)
    values = real(gate_up)
    if halves != "together":
        stored, values = (
            (part.transpose(1, 2) if interleaved else part).flatten(1, 2)
            for part in (gate_up[0], values)
        )
        gate_up = stored, gate_up[1]
    check_gradients(
        lambda x, weights: gk.moe(x, gate_up, down, ids, weights, interleaved=interleaved),
        lambda x, weights: exact_moe(x, values, real(down), ids, weights, interleaved=interleaved),
        [x, weights],
        data.normal((50, 264), x_type),
        FP8_LAYER,
    )


def routed(data, counts):
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    _, tensors = master_layer(data, len(ids), experts=len(counts), top_k=1)
    return data.put(ids[torch.randperm(len(ids)), None]), tensors


@pytest.mark.memcheck
@PRECISIONS
def test_an_expert_with_no_tokens_has_a_gradient_of_exactly_zero(
    gk, data, compute_dtype, tolerance
):
    ids, tensors = routed(data, [130, 0, 7])
    ours = with_ids(gk.moe, ids, compute_dtype=compute_dtype)
    results = check_gradients(
        ours, with_ids(exact_moe, ids), tensors, data.normal((137, 136)), tolerance
    )
    for of_weight in results[1:3]:
        assert_exact(of_weight[1], torch.zeros(of_weight.shape[1:]))


@pytest.mark.raw_memory
def test_the_weight_gradient_of_128_tokens_has_the_same_bits_2000_times(gk, data):
    width = 256 if data.device == "cuda" else 16
    gradient, x, offsets = data.normal((128, width)), data.normal((128, width)), data.indices([128])
    weight = data.normal((1, width, width))
    results = torch.cat(
        [
            gk._gemm.gradients.product_gradients(gradient, x, weight, True, False, offsets)[1]
            for _ in range(2000)
        ]
    )
    assert_close(results[0], rounded(gradient.T) @ rounded(x.T).T)
    assert_same_bits(results, results[:1].expand_as(results))


@pytest.mark.parametrize(
    "sizes", [dict(tokens=0), dict(top_k=0), dict(experts=0, top_k=0)], ids=str
)
@pytest.mark.parametrize("compute_dtype", [None, E4M3], ids=str)
def test_a_layer_with_no_slots_has_zero_gradients(gk, data, sizes, compute_dtype):
    ids, tensors = master_layer(data, **({"tokens": 3} | sizes))
    layer = with_ids(gk.moe, ids, compute_dtype=compute_dtype)
    for result, tensor in zip(gradients(layer, tensors, tensors[0]), tensors, strict=True):
        assert_exact(result, torch.zeros(tensor.shape))


# All three together


def block_of(gk, compute_dtype):
    def block(x, mixer, router, gate_up, down):
        x = gk.linear(x, mixer, activation="silu", compute_dtype=compute_dtype)
        ids, weights = gk.route(gk.linear(x, router), 2)
        return gk.moe(x, gate_up, down, ids, weights, compute_dtype=compute_dtype)

    return block


def block_tensors(data, tokens):
    shapes = [(136, 136), (8, 136), (8, 144, 136), (8, 136, 72)]
    return [data.normal((2, tokens, 136)), *(data.weight(shape, dtype=BF16) for shape in shapes)]


@pytest.mark.parametrize("compute_dtype", [None, E4M3], ids=str)
def test_training_changes_no_bit_of_the_result_and_repeats_its_own(gk, data, compute_dtype):
    block, tensors = block_of(gk, compute_dtype), block_tensors(data, 70)
    result = block(*(tensor.detach().requires_grad_() for tensor in tensors))
    assert_same_bits(result.detach(), block(*tensors))

    def checkpointed(*tensors):
        return checkpoint(block, *tensors, use_reentrant=False)

    expected = gradients(block, tensors, tensors[0])
    assert all(result.any() for result in expected)
    assert_same_bits(gradients(checkpointed, tensors, tensors[0]), expected)
    with torch.autocast(data.device, BF16):
        assert_same_bits(gradients(block, tensors, tensors[0]), expected)


@pytest.mark.compile
@pytest.mark.parametrize("compute_dtype", [None, E4M3], ids=str)
def test_one_compiled_graph_trains_on_every_token_count(gk, data, compute_dtype):
    torch.compiler.reset()
    block = block_of(gk, compute_dtype)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")

    def with_dynamic_tokens(x, *weights):
        torch._dynamo.mark_dynamic(x, 1)
        return compiled(x, *weights)

    for turn, tokens in enumerate([70, 128, 201]):
        tensors = block_tensors(data, tokens)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = gradients(with_dynamic_tokens, tensors, tensors[0])
        assert_same_bits(results, gradients(block, tensors, tensors[0]))


@pytest.mark.gpu
@pytest.mark.raw_memory
@pytest.mark.parametrize("compute_dtype", [None, E4M3], ids=str)
def test_a_captured_step_follows_its_inputs(gk, data, compute_dtype):
    block, tensors = block_of(gk, compute_dtype), block_tensors(data, 70)
    gradients(block, tensors, tensors[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = gradients(block, tensors, tensors[0])
    for tensor, value in zip(tensors, block_tensors(data, 70), strict=True):
        tensor.copy_(value)
    graph.replay()
    assert_same_bits(results, gradients(block, tensors, tensors[0]))
