"""Checks of a quantiser whose input is computed, and so known only to fp32's precision."""

import torch
import torch.nn.functional as F

from ..support.reference import E4M3

FP32_ERROR = 1e-5  # relative, and absolute for values near 1, where terms cancel


def assert_quantizes(result, expected, dtype=E4M3, block=(1, 128), power_of_two=False):
    """Each scale fits its block of the float64 `expected`, and each value is the nearest."""
    data, scale = result
    width = block[1] or expected.shape[-1]
    magnitudes = F.pad(expected.abs(), (0, -expected.shape[-1] % width))
    amax = magnitudes.unflatten(-1, (-1, width)).amax(-1)
    assert (data.dtype, data.shape, data.is_contiguous()) == (dtype, expected.shape, True)
    assert (scale.dtype, scale.shape) == (torch.float32, amax.shape)

    facts, scale = torch.finfo(dtype), scale.to(expected.device).double()
    covered, slack = scale * facts.max, FP32_ERROR * (1 + amax)
    assert (covered >= amax - slack).all(), "a scale is too small"
    assert (covered <= (1 + power_of_two) * (amax + slack)).all(), "a scale is too large"
    assert not power_of_two or (torch.frexp(scale).mantissa == 0.5).all()

    scale = scale.repeat_interleave(width, -1)[..., : expected.shape[-1]]
    binade = torch.exp2((expected / scale).abs().clamp(min=facts.tiny).log2().floor())
    room = scale * binade * facts.eps / 2 + FP32_ERROR * (1 + expected.abs())
    wrong = ~((data.to(expected.device).double() * scale - expected).abs() <= room)
    assert not wrong.any(), f"{int(wrong.sum())} wrong values, from {wrong.nonzero()[0].tolist()}"


def normalized(x, weight=None, bias=None, *, eps, centered):
    x = x.double()
    x = x - x.mean(-1, keepdim=True) if centered else x
    x = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    x = x if weight is None else x * weight.double()
    return x if bias is None else x + bias.double()


def halves(data, shape, dtype, layout):
    """Gate and up values: side by side in one tensor, alternating in it, or apart in `layout`."""
    if layout not in ("side by side", "alternating"):
        return [data.put(data.normal(shape, dtype, 2.0), layout) for _ in range(2)]
    both = data.normal((*shape[:-1], 2 * shape[-1]), dtype, 2.0)
    return both.chunk(2, -1) if layout == "side by side" else (both[..., 0::2], both[..., 1::2])


def gated(function, gate, up):
    return function(gate.double(), up.double())
