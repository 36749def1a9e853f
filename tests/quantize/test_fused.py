"""The norm and gated quantisers."""

import pytest
import torch

from ..support import reference
from ..support.checks import assert_same_bits, expect
from ..support.data import BF16, F16, F32, FLOATS, LAYOUTS
from ..support.gates import GATES
from ..support.reference import E4M3, E5M2
from .fused_checks import assert_quantizes, gated, halves, normalized

BLOCKS = [(1, 32), (1, 64), (1, 128), (1, None)]
# Around a chunk, a block, a warp's share, and the longest row that registers hold.
LENGTHS = [1, 7, 8, 120, 129, 1000, 1032, 2880, 7168, 16384, 16392, 20001]
NORMS = ["rms", "layer"]


def run_norm(gk, kind, x, weight=None, bias=None, **options):
    if kind == "rms":
        return gk.quantize_rms_norm(x, weight, **options)
    return gk.quantize_layer_norm(x, weight, bias, **options)


def check_norm(gk, kind, x, weight=None, bias=None, residual=None, eps=None, **form):
    options = {} if eps is None else {"eps": eps}
    result = quantized = run_norm(gk, kind, x, weight, bias, residual=residual, **options, **form)
    if residual is not None:
        quantized, total = result
        x = (x.double() + residual.double()).to(x.dtype)
        assert_same_bits(total, x)
    eps = {"rms": 1e-6, "layer": 1e-5}[kind] if eps is None else eps
    bias = bias if kind == "layer" else None
    assert isinstance(quantized, gk.Quantized)
    expected = expect(normalized, x, weight, bias, eps=eps, centered=kind == "layer")
    assert_quantizes(quantized, expected, **form)
    return result


def norm_inputs(data, shape, dtype=BF16, terms_type=None):
    terms = [data.normal(shape[-1:], terms_type or dtype) for _ in range(2)]
    return data.normal(shape, dtype) + 0.5, *terms, data.normal(shape, dtype)


def check_gated(gk, gate, up, name="silu", **form):
    fields, function = GATES[name]
    result = gk.quantize_gated(gate, up, activation=gk.GatedActivation(**fields), **form)
    assert_quantizes(result, expect(gated, function, gate, up), **form)
    return result


@pytest.mark.memcheck
@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("block", BLOCKS)
def test_norms_of_any_length(gk, data, kind, block):
    for length in LENGTHS:
        x, weight, bias, residual = norm_inputs(data, (3, length))
        check_norm(gk, kind, x, weight, bias, block=block)
        check_norm(gk, kind, x, weight, bias, residual, block=block)


@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_norms_in_every_type(gk, data, kind, dtype):
    for length, terms_type in [(520, BF16), (520, F16), (520, F32), (16392, dtype)]:
        inputs = norm_inputs(data, (2, 3, length), dtype, terms_type)
        check_norm(gk, kind, *inputs, dtype=E5M2, block=(1, None))
        check_norm(gk, kind, *inputs, power_of_two=True)


@pytest.mark.parametrize("kind", NORMS)
def test_each_term_of_a_norm_is_optional(gk, data, kind):
    x, weight, bias, residual = norm_inputs(data, [264])
    for terms in [(), (weight,), (None, bias), (None, None, residual)]:
        check_norm(gk, kind, x, *terms)


@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("eps", [None, 0.0, 0.25])
def test_eps_counts_for_small_rows(gk, data, kind, eps):
    check_norm(gk, kind, data.normal((4, 256), F32, 1e-3), eps=eps)


def test_layer_norm_keeps_a_small_variance_beside_a_large_mean(gk, data):
    check_norm(gk, "layer", data.integers((4, 1024), F32) + 4096)


@pytest.mark.memcheck
@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_norm_has_the_same_bits_in_any_layout(gk, data, kind, layout):
    inputs = norm_inputs(data, (2, 5, 2056))
    expected = run_norm(gk, kind, *inputs[:3], residual=inputs[3])
    for which in range(4):
        moved = [data.put(x, layout) if i == which else x for i, x in enumerate(inputs)]
        assert_same_bits(run_norm(gk, kind, *moved[:3], residual=moved[3]), expected)


@pytest.mark.memcheck
@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("layout", ["side by side", "alternating"])
def test_gates_of_any_length(gk, data, block, layout):
    for length in LENGTHS:
        check_gated(gk, *halves(data, (3, length), BF16, layout), "not zero at zero", block=block)


@pytest.mark.parametrize("name", GATES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_gate_in_every_type(gk, data, name, dtype):
    for layout in ("side by side", "alternating", "misaligned"):
        gate, up = halves(data, (2, 9, 264), dtype, layout)
        check_gated(gk, gate, up, name)
        check_gated(gk, gate, up, name, dtype=E5M2, block=(1, None), power_of_two=True)


@pytest.mark.parametrize("caps", [(30.0, 0.0), (0.0, 0.01), (2.0, 50.0)], ids=str)
def test_soft_caps_are_precise_from_tiny_values_to_huge_ones(gk, data, caps):
    """Each row repeats one value, so its scale shows the result in full."""
    values = torch.logspace(-8, 8, 400)[:, None].expand(-1, 128)
    activation = gk.GatedActivation(gate_cap=caps[0], up_cap=caps[1])
    scale = gk.quantize_gated(data.put(values), data.put(-values), activation=activation).scale
    exact = values[:, :1].double()
    gate, up = (cap * (exact / cap).tanh() if cap else exact for cap in caps)
    expected = gate * exact.sigmoid() * up
    torch.testing.assert_close(448 * scale.cpu().double(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh", "relu", "relu2"])
def test_a_gate_can_be_named(gk, data, name):
    gate, up = halves(data, (3, 256), BF16, "contiguous")
    assert_same_bits(gk.quantize_gated(gate, up, activation=name), check_gated(gk, gate, up, name))


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_gate_has_the_same_bits_in_any_layout(gk, data, layout):
    gate, up = halves(data, (2, 5, 264), BF16, "contiguous")
    expected = check_gated(gk, gate, up)
    assert_same_bits(gk.quantize_gated(data.put(gate, layout), up), expected)
    assert_same_bits(gk.quantize_gated(gate, data.put(up, layout)), expected)


def quantizers(gk):
    return [
        gk.quantize_rms_norm,
        gk.quantize_layer_norm,
        lambda x, **form: gk.quantize_gated(x, x.flip(-1), **form),
    ]


@pytest.mark.parametrize("block", [(1, 128), (1, None)])
def test_many_rows_have_the_bits_of_each_alone(gk, data, block):
    x = data.normal((1031, 1032))
    check_norm(gk, "layer", x, block=block)
    check_gated(gk, x, x.flip(-1), block=block)
    for function in quantizers(gk):
        values, scale = function(x, block=block)
        assert_same_bits(function(x[-1:], block=block), (values[-1:], scale[-1:]))


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_only_its_row(gk, data, fault):
    x = data.normal((3, 256))
    spoilt = x.clone()
    spoilt[1, 5] = fault
    for function in quantizers(gk):
        result, clean = function(spoilt), function(x)
        assert not result.scale[1, 0].isfinite()
        assert_same_bits([part[::2] for part in result], [part[::2] for part in clean])


def test_zeros_give_zeros_and_a_finite_scale(gk, data):
    for function in quantizers(gk):
        values, scale = function(data.normal((2, 256)) * 0)
        assert not values.float().any() and scale.isfinite().all() and (scale > 0).all()


@pytest.mark.parametrize("shape", [(0, 256), (3, 0), (2, 0, 256), (256,), (5, 256), (2, 3, 100)])
def test_results_are_laid_out_as_by_quantize(gk, data, shape):
    x = data.normal(shape)
    for function in quantizers(gk):
        for ours, model in zip(function(x), gk.quantize(x), strict=True):
            assert (ours.shape, ours.stride()) == (model.shape, model.stride())


def test_a_whole_mlp_needs_no_other_pass(gk, data):
    x, weight, _, residual = norm_inputs(data, (9, 256))
    first, second = data.weight((768, 256)), data.weight((256, 384))
    hidden, _ = check_norm(gk, "rms", x, weight, None, residual)
    inner = check_gated(gk, *gk.gemm(hidden, first).chunk(2, -1))
    error = reference.relative_error(gk.gemm(inner, second), reference.gemm(inner, second))
    assert error <= 2.5e-3


@pytest.mark.gpu
@pytest.mark.huge
def test_the_last_row_past_two_to_the_31_elements(gk, data):
    both = torch.empty((65536, 34816), dtype=BF16, device=data.device)
    both[-1] = data.normal([34816])
    gate, up = both.chunk(2, -1)
    last = [part[-1].clone() for part in gk.quantize_gated(gate, up)]
    assert_quantizes(last, expect(gated, GATES["silu"][1], gate[-1], up[-1]))
    rows = both.view(-1, 8704)
    last = [part[-1].clone() for part in gk.quantize_rms_norm(rows)]
    assert_quantizes(last, expect(normalized, rows[-1], eps=1e-6, centered=False))


REFUSED = [
    (ValueError, r"block\[0\] is 128", lambda gk, x: gk.quantize_rms_norm(x, block=(128, 128))),
    (ValueError, r"block\[1\] is 1,", lambda gk, x: gk.quantize_gated(x, x, block=(1, 1))),
    (TypeError, "block is 128", lambda gk, x: gk.quantize_layer_norm(x, block=128)),
    (TypeError, "dtype is torch.float16", lambda gk, x: gk.quantize_rms_norm(x, dtype=F16)),
    (TypeError, "x has dtype float8", lambda gk, x: gk.quantize_rms_norm(x.to(E4M3))),
    (ValueError, r"x has shape \[\]", lambda gk, x: gk.quantize_rms_norm(x[0, 0])),
    (ValueError, r"weight has shape \[7\]", lambda gk, x: gk.quantize_rms_norm(x, x[0, :7])),
    (ValueError, r"bias has shape \[4, 64\]", lambda gk, x: gk.quantize_layer_norm(x, None, x)),
    (ValueError, "residual has shape", lambda gk, x: gk.quantize_rms_norm(x, residual=x[0])),
    (TypeError, "residual has dtype", lambda gk, x: gk.quantize_rms_norm(x, residual=x.float())),
    (ValueError, "eps is -1", lambda gk, x: gk.quantize_rms_norm(x, eps=-1)),
    (ValueError, "eps is nan", lambda gk, x: gk.quantize_layer_norm(x, eps=torch.nan)),
    (TypeError, "eps has type Tensor", lambda gk, x: gk.quantize_rms_norm(x, eps=x[0, 0])),
    (ValueError, "up has shape", lambda gk, x: gk.quantize_gated(x, x[1:])),
    (TypeError, "up has dtype", lambda gk, x: gk.quantize_gated(x, x.float())),
    (TypeError, "up is None", lambda gk, x: gk.quantize_gated(x, None)),
    (ValueError, "activation is 'tanh'", lambda gk, x: gk.quantize_gated(x, x, activation="tanh")),
]


@pytest.mark.parametrize(("error", "message", "call"), REFUSED)
def test_bad_arguments_are_named(gk, data, error, message, call):
    with pytest.raises(error, match=message):
        call(gk, data.normal((4, 64)))
