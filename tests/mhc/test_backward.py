"""The gradients of `mhc_pre` and `mhc_post`."""

import pytest
import torch

from ..support.checks import assert_close, assert_same_bits
from ..support.data import BF16, F16, F32, FLOATS, LAYOUTS
from . import reference
from .support import (
    GRADIENT_TOLERANCES,
    INPUTS,
    as_tuple,
    check_gradients,
    gradients_of,
    in_float64,
    pre_inputs,
    result_gradients,
)

each_call = pytest.mark.parametrize("name", INPUTS)


@pytest.mark.memcheck
@each_call
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("tokens", "cols"), [((), 520), ((5,), 77), ((2, 5), 1032), ((35,), 6)])
def test_ragged_sizes(gk, data, name, dtype, tokens, cols):
    check_gradients(gk, data, name, INPUTS[name](data, tokens, cols, dtype))


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_enough_tokens_to_go_round_the_ring(gk, data, dtype):
    tokens = 1500 if data.device == "cuda" else 300
    check_gradients(gk, data, "mhc_pre", pre_inputs(data, [tokens], 24, dtype))


@each_call
@pytest.mark.parametrize(("dtype", "weight_type"), [(BF16, BF16), (F32, F16)])
def test_weights_of_16_bits(gk, data, name, dtype, weight_type):
    check_gradients(gk, data, name, INPUTS[name](data, [6], 72, dtype, weight_type))


@pytest.mark.memcheck
@each_call
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts(gk, data, name, layout):
    check_gradients(gk, data, name, data.put(INPUTS[name](data, [6], 76), layout), layout)


@pytest.mark.parametrize(
    "options",
    [{"rounds": 1}, {"rounds": 2, "eps": 0.05}, {"rounds": 60}, {"norm_eps": 0.5}, {"eps": 0.0}],
    ids=str,
)
def test_settings(gk, data, options):
    check_gradients(gk, data, "mhc_pre", pre_inputs(data, [9], 48, F32), **options)


def test_a_mixing_matrix_near_the_identity(gk, data):
    """As in a trained model. Sinkhorn's rounds are then far from their limit."""
    streams, fn, scale, base = pre_inputs(data, [9], 48, F32)
    base[8:] += data.put(8 * torch.eye(4).flatten())
    check_gradients(gk, data, "mhc_pre", (streams, fn, scale, base))


def layer_of(library):
    def layer(streams, fn, scale, base):
        post, comb, x = library.mhc_pre(streams, fn, scale, base)
        return library.mhc_post(x.sin(), streams, post, comb)[..., 0, :].sum()

    return layer


@pytest.mark.parametrize("place", range(4))
def test_one_input_of_a_whole_layer(gk, data, place):
    inputs = pre_inputs(data, [2, 3], 40, F32)
    inputs[place].requires_grad_()
    layer_of(gk)(*inputs).backward()
    expected = gradients_of(layer_of(reference), in_float64(inputs), None)
    assert_close(inputs[place].grad, expected[place], GRADIENT_TOLERANCES[F32])


def test_only_one_result_is_used(gk, data):
    inputs = pre_inputs(data, [5], 40, F32)
    ours = gradients_of(lambda *given: gk.mhc_pre(*given)[2].sum(), inputs, None)
    theirs = gradients_of(
        lambda *given: reference.mhc_pre(*given)[2].sum(), in_float64(inputs), None
    )
    for result, wanted in zip(ours, theirs, strict=True):
        assert_close(result, wanted, GRADIENT_TOLERANCES[F32])


@each_call
def test_recording_changes_no_bits_and_gradients_repeat(gk, data, name):
    function, inputs = getattr(gk, name), INPUTS[name](data, [19], 72)
    recorded = as_tuple(function(*(tensor.clone().requires_grad_() for tensor in inputs)))
    assert_same_bits([result.detach() for result in recorded], function(*inputs))
    of_results = result_gradients(gk, data, name, inputs)
    assert_same_bits(*(gradients_of(function, inputs, of_results) for _ in range(2)))


@each_call
@pytest.mark.parametrize(("tokens", "cols"), [((0,), 16), ((2, 0), 16), ((3,), 0)])
def test_empty_sizes_give_zeros(gk, data, name, tokens, cols):
    inputs = INPUTS[name](data, tokens, cols)
    gradients = gradients_of(
        lambda *given: as_tuple(getattr(gk, name)(*given))[-1].sum(), inputs, None
    )
    for gradient, tensor in zip(gradients, inputs, strict=True):
        assert gradient.shape == tensor.shape and not gradient.any()


@each_call
def test_a_second_derivative_raises(gk, data, name):
    first, *others = INPUTS[name](data, [3], 16, F32)
    result = as_tuple(getattr(gk, name)(first.requires_grad_(), *others))[-1]
    (gradient,) = torch.autograd.grad(result.sum(), first, create_graph=True)
    with pytest.raises(NotImplementedError, match="backward"):
        gradient.square().sum().backward()


@pytest.mark.compile
def test_a_compiled_layer_trains_at_any_length(gk, data):
    torch.compiler.reset()
    compiled = torch.compile(layer_of(gk), fullgraph=True, backend="aot_eager", dynamic=True)
    for turn, tokens in enumerate([(2, 5), (3, 7)]):
        inputs = pre_inputs(data, tokens, 40)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            result = gradients_of(compiled, inputs, None)
        assert_same_bits(result, gradients_of(layer_of(gk), inputs, None))
