"""`rms_norm` and `layer_norm`, and their gradients, against float64."""

import pytest
import torch

from ..support.checks import assert_close, assert_exact, assert_same_bits
from ..support.data import BF16, F32, FLOATS, LAYOUTS
from ..support.errors import assert_refused


def norm(x, weight=None, bias=None, *, eps, weight_offset=0.0, centered=False):
    x = x.double()
    x = x - x.mean(-1, keepdim=True) if centered else x
    x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    x = x if weight is None else x * (weight.double() + weight_offset)
    return x if bias is None else x + bias.double()


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(40, 7), (2, 3, 128), (4096,), (5, 1001), (3, 20_000)], ids=str)
def test_values(gk, data, dtype, shape):
    x = data.normal(shape, dtype, 3.0) + 1
    weight, bias = data.normal(shape[-1:], dtype), data.normal(shape[-1:], F32)
    assert gk.rms_norm(x).dtype == dtype
    assert_close(gk.rms_norm(x), norm(x, eps=1e-6))
    options = {"eps": 0.5, "weight_offset": 1.0}
    assert_close(gk.rms_norm(x, weight, **options), norm(x, weight, **options))
    assert_close(gk.layer_norm(x, weight, bias), norm(x, weight, bias, eps=1e-5, centered=True))


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_a_residual_is_added_first(gk, data, name, layout):
    x, residual, weight = data.normal((3, 5, 264)), data.normal((3, 5, 264)), data.normal([264])
    moved = [data.put(tensor.cpu(), layout) for tensor in (x, weight, residual)]
    normed, total = getattr(gk, name)(*moved[:2], residual=moved[2])
    assert_exact(total, x.double() + residual.double())
    assert_same_bits(normed, getattr(gk, name)(total, weight))


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)], ids=str)
def test_empty_rows(gk, data, shape):
    assert gk.rms_norm(data.normal(shape), data.normal(shape[1:])).shape == shape


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("adds", [False, True])
def test_gradients(gk, data, dtype, centered, adds):
    shapes = {"x": (2, 9, 200), "weight": [200]} | ({"bias": [200]} if centered else {})
    ours = {name: data.normal(shape, dtype).requires_grad_() for name, shape in shapes.items()}
    if adds:  # whole numbers, so that their sum is exact
        ours["x"], ours["residual"] = (
            data.integers((2, 9, 200), dtype).requires_grad_() for _ in "ab"
        )
    exact = {name: tensor.detach().double().requires_grad_() for name, tensor in ours.items()}
    options = {"eps": 0.1} if centered else {"eps": 0.1, "weight_offset": 1.0}
    results = (gk.layer_norm if centered else gk.rms_norm)(**ours, **options)
    total = exact["x"] + exact.get("residual", 0)
    expected = norm(total, exact["weight"], exact.get("bias"), centered=centered, **options)
    given = [data.normal(total.shape, dtype) for _ in range(1 + adds)]
    torch.autograd.backward(results, given)
    torch.autograd.backward([expected, total][: 1 + adds], [each.double() for each in given])
    for name, tensor in ours.items():
        assert_close(tensor.grad, exact[name].grad)


@pytest.mark.parametrize(
    ("name", "change", "exception"),
    [
        ("weight", lambda data: data.normal([9]), ValueError),
        ("residual", lambda data: data.normal((2, 8), F32), TypeError),
        ("eps", lambda data: -1.0, ValueError),
        ("weight_offset", lambda data: 1.0, ValueError),
        ("x", lambda data: data.indices([1, 2]), TypeError),
    ],
)
def test_bad_arguments(gk, data, name, change, exception):
    assert_refused(gk.rms_norm, {"x": data.normal((2, 8)), name: change(data)}, name, exception)
