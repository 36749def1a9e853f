"""`rope` and `rope_append` against float64."""

import pytest
import torch

from ..quantize.test_norms import norm
from ..support import reference
from ..support.checks import assert_close, assert_same_bits
from ..support.data import BF16, F16, F32, FLOATS, LAYOUTS
from ..support.errors import assert_refused
from ..support.reference import E4M3
from .support import paged_inputs, positions, slots


def tables(data, count, pairs, dtype=F32):
    angles = 6 * torch.rand(count, pairs)
    return data.put(angles.cos().to(dtype)), data.put(angles.sin().to(dtype))


def rotated(x, cos, sin, positions=None, interleaved=False):
    """As a product of complex numbers."""
    x, pairs = x.double(), cos.shape[1]
    rows = torch.arange(x.shape[-3]) if positions is None else positions.long()
    turn = torch.complex(cos.double(), sin.double())[rows][..., None, :]
    part = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs))
    axis = -1 if interleaved else -2
    turned = torch.complex(*part.unbind(axis)) * turn
    return torch.cat(
        [torch.stack([turned.real, turned.imag], axis).flatten(-2), x[..., 2 * pairs :]], -1
    )


@pytest.mark.memcheck
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("size", "pairs"), [(128, 64), (96, 24), (7, 3), (576, 32), (64, 4), (8, 0)]
)
def test_sizes_and_types(gk, data, size, pairs, dtype, interleaved):
    x = data.normal((2, 5, 3, size), dtype)
    for angles in (tables(data, 9, pairs), tables(data, 9, pairs, dtype)):
        result = gk.rope(x, *angles, interleaved=interleaved)
        assert_close(result, rotated(x, *angles, interleaved=interleaved))
        assert_same_bits(result[..., 2 * pairs :], x[..., 2 * pairs :])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("leading", "shape"),
    [((), [5]), ((2,), [5]), ((2,), (2, 5)), ((2,), (1, 5)), ((3, 2), (3, 1, 5)), ((3, 2), [5])],
    ids=str,
)
def test_positions(gk, data, leading, shape, dtype):
    x, angles = data.normal((*leading, 5, 3, 32)), tables(data, 50, 16)
    given = data.put(torch.randint(50, shape, dtype=dtype))
    assert_close(gk.rope(x, *angles, positions=given), rotated(x, *angles, given))


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_and_positions_that_the_tables_lack(gk, data, layout):
    x, angles = data.normal((4, 3, 48)), tables(data, 6, 16)
    given = data.indices([5, 6, -1, 2**40], torch.int64)
    x, *angles, given = (data.put(tensor.cpu(), layout) for tensor in (x, *angles, given))
    result = gk.rope(x, *angles, positions=given)
    assert_close(result[:1], rotated(x[:1], *angles, given[:1]))
    assert result[1:, :, :32].isnan().all() and torch.equal(result[..., 32:], x[..., 32:])


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_gradient(gk, data, interleaved):
    x, angles = data.normal((2, 5, 3, 40)).requires_grad_(), tables(data, 9, 16)
    exact, given = x.detach().double().requires_grad_(), data.normal(x.shape)
    gk.rope(x, *angles, interleaved=interleaved).backward(given)
    rotated(exact, *angles, interleaved=interleaved).backward(given.double())
    assert_close(x.grad, exact.grad)
    with pytest.raises(NotImplementedError):
        gk.rope(x, angles[0].requires_grad_(), angles[1]).backward(given)


def appending(data, tokens, size, **types):
    inputs = paged_inputs(data, [17, 5, 64], tokens, sizes=(size, size), unused=0.5, **types)
    rows = inputs["q"].shape[:-2]
    heads = data.normal((*rows, 8, size), inputs["q"].dtype).split([4, 2, 2], -2)
    return inputs | dict(zip("qkv", heads, strict=True))


@pytest.mark.memcheck
@pytest.mark.parametrize("types", [{}, {"dtype": F16}, {"dtype": F32}, {"cache": E4M3}], ids=str)
@pytest.mark.parametrize("tokens", [1, 3, [2, 0, 5]], ids=str)
@pytest.mark.parametrize(("size", "pairs"), [(128, 64), (320, 16), (10, 3)])
@pytest.mark.parametrize("is_plain", [False, True])
def test_one_pass_norms_rotates_and_appends(gk, data, types, tokens, size, pairs, is_plain):
    inputs, angles = appending(data, tokens, size, **types), tables(data, 64, pairs)
    q, k, v = (inputs[name].cpu().flatten(0, -3) for name in "qkv")
    standings = list(positions(inputs["q"].shape, inputs["lengths"], inputs.get("cu_seqlens_q")))
    at, options = torch.tensor([position for _, _, position in standings]), {}
    if not is_plain:
        at, weights = torch.randint(64, at.shape), data.normal((2, size), q.dtype)
        numbers = {"eps": 0.25, "weight_offset": 1.0}
        q, k = (norm(x, weight, **numbers) for x, weight in zip((q, k), weights.cpu(), strict=True))
        options = numbers | {"q_weight": weights[0], "k_weight": weights[1], "interleaved": True}
        options |= {"positions": data.put(at.view(inputs["q"].shape[:-2])), "k_scale": 0.5}
    q, k = (rotated(x, angles[0].cpu(), angles[1].cpu(), at, not is_plain) for x in (q, k))
    before = [inputs[name].cpu().clone() for name in ("k_cache", "v_cache")]

    result = gk.rope_append(**inputs, cos=angles[0], sin=angles[1], **options)
    assert_close(result.flatten(0, -3), q)
    table = inputs["page_table"].cpu()
    places = [
        slots(before[0], table[sequence], [position])[0] for _, sequence, position in standings
    ]
    places = torch.tensor(places).unbind(1)
    keys = inputs["k_cache"].cpu()
    assert_close(keys[places], k / options.get("k_scale", 1), 0.04 if "cache" in types else None)
    before[0][places], before[1][places] = keys[places], reference.saturate(v.float(), keys.dtype)
    assert_same_bits((inputs["k_cache"], inputs["v_cache"]), before)


@pytest.mark.parametrize(
    ("name", "change", "exception"),
    [
        ("cos", lambda data: data.normal((9, 5), F32), ValueError),
        ("sin", lambda data: data.normal((9, 4), BF16), TypeError),
        ("positions", lambda data: data.indices([1, 2]), ValueError),
        ("positions", lambda data: data.normal([3]), TypeError),
        ("x", lambda data: data.normal((10, 2, 8)), ValueError),
        ("x", lambda data: data.normal((3, 6, 7)), ValueError),
        ("x", lambda data: data.normal((2, 8)), ValueError),
    ],
)
def test_bad_arguments(gk, data, name, change, exception):
    valid = dict(zip(("cos", "sin"), tables(data, 9, 4), strict=True), x=data.normal((3, 2, 8)))
    assert_refused(gk.rope, valid | {name: change(data)}, name, exception)


@pytest.mark.parametrize(
    ("name", "shape"), [("q", (3, 2, 4, 16)), ("k_weight", [8]), ("v", (3, 1, 1, 16))]
)
def test_a_refused_append_writes_nothing(gk, data, name, shape):
    valid = appending(data, 1, 16) | dict(zip(("cos", "sin"), tables(data, 64, 8), strict=True))
    assert_refused(gk.rope_append, valid | {name: data.normal(shape)}, name, ValueError)
