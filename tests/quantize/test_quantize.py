"""`quantize` and `dequantize`, to the bit."""

import random

import pytest
import torch

from ..support import reference
from ..support.checks import assert_exact, assert_same_bits, expect
from ..support.data import (
    BF16,
    BLOCK_SIZES,
    F32,
    FLOATS,
    LAYOUTS,
    SCALE_TYPES,
    ragged_size,
    random_operand,
)
from ..support.reference import E4M3, E5M2

BLOCKS = [(1, 128), (128, 128), (1, None), (None, None), (128, 1), (1, 32), (64, 64), (None, 128)]


def check_quantize(gk, x, dtype=E4M3, **options):
    result = gk.quantize(x, dtype, **options)
    assert_same_bits(result, expect(reference.quantize, x, dtype, **options))
    return result


def test_the_default_is_e4m3_in_blocks_of_1x128(gk, data):
    x = data.normal((5, 300))
    result = gk.quantize(x)
    assert isinstance(result, gk.Quantized) and result._fields == ("data", "scale")
    assert_same_bits(result, expect(reference.quantize, x, E4M3, (1, 128)))


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("x_type", FLOATS, ids=str)
def test_every_block_and_type(gk, data, block, dtype, x_type):
    check_quantize(gk, data.normal((200, 704), x_type), dtype, block=block)


@pytest.mark.memcheck
@pytest.mark.parametrize("block", BLOCKS[:5], ids=str)
@pytest.mark.parametrize("shape", [(257, 264), (3, 131)], ids=str)
def test_ragged_round_trip(gk, data, block, shape):
    q = check_quantize(gk, data.normal(shape), block=block)
    assert_exact(gk.dequantize(q, F32), expect(reference.real, tuple(q)))


@pytest.mark.gpu
@pytest.mark.parametrize("block", BLOCKS[:5], ids=str)
@pytest.mark.parametrize("shape", [(4099, 7168), (3, 400_000)], ids=str)
def test_more_than_one_wave(gk, data, block, shape):
    check_quantize(gk, data.normal(shape), block=block)


@pytest.mark.parametrize("seed", range(40))
def test_quantize_with_any_shape_and_layout(gk, data, seed):
    rng = random.Random(seed)
    shape = (*rng.choice([(), (), (3,), (2, 2)]), ragged_size(rng, 200), ragged_size(rng, 600))
    x = data.normal(shape, rng.choice(FLOATS), spread=10 ** rng.uniform(-3, 3))
    block = rng.choice(BLOCK_SIZES), rng.choice(BLOCK_SIZES)
    x, dtype = data.put(x, rng.choice(LAYOUTS)), rng.choice([E4M3, E5M2])
    check_quantize(gk, x, dtype, block=block, power_of_two=rng.random() < 0.3)


@pytest.mark.parametrize("seed", range(30))
def test_dequantize_with_any_shape_and_layout(gk, data, seed):
    rng = random.Random(seed)
    shape = (*rng.choice([(), (), (3,)]), ragged_size(rng, 200), ragged_size(rng, 600))
    q, dtype = random_operand(data, rng, shape, rng.choice([E4M3, E5M2])), rng.choice(FLOATS)
    result = gk.dequantize(q, dtype)
    assert result.dtype == dtype
    assert_exact(result, expect(reference.real, q))


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("scale_type", SCALE_TYPES, ids=str)
def test_dequantize_decodes_every_byte(gk, data, dtype, scale_type):
    values = torch.arange(256, dtype=torch.uint8).view(dtype).view(2, 128)
    q = values, torch.tensor([[0.3], [5.1]]).to(scale_type)
    result = gk.dequantize(data.put(q), F32).cpu()
    torch.testing.assert_close(result, reference.real(q).float(), rtol=0, atol=0, equal_nan=True)


def test_dequantize_defaults_to_bf16(gk, data):
    assert gk.dequantize(data.exact((3, 128))).dtype == BF16


def test_a_vector(gk, data):
    x = data.normal([300])
    values, scale = expect(reference.quantize, x[None])
    assert_same_bits(gk.quantize(x), (values[0], scale[0]))


def test_an_expanded_view(gk, data):
    check_quantize(gk, data.normal((1, 256)).expand(9, 256))


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_ties_round_to_even(gk, data, dtype):
    values = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    values = values[values.isfinite()]
    ties = (values[:-1] + values[1:]) / 2
    x = torch.cat([ties, -ties, values[-1:]])[None]  # the last makes the scale 1
    result = check_quantize(gk, data.put(x), dtype, block=(1, None))
    assert result.scale.item() == 1
    assert not (result.data.cpu().view(torch.uint8)[0, :-1] & 1).any()


def test_a_power_of_two_is_not_rounded_further(gk, data):
    x = torch.tensor([[448.0], [448.1], [447.9], [7.0], [0.0]]).expand(5, 128)
    result = check_quantize(gk, data.put(x), power_of_two=True)
    assert result.scale.flatten().tolist()[:4] == [1, 2, 1, 1 / 64]


@pytest.mark.parametrize("block", BLOCKS[:4], ids=str)
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_zeros_give_zeros_and_a_finite_scale(gk, data, block, dtype):
    values, scale = check_quantize(gk, data.put(torch.zeros(130, 256)), dtype, block=block)
    assert (values.cpu().float() == 0).all()
    assert scale.isfinite().all() and (scale > 0).all()


@pytest.mark.parametrize("spread", [1e-25, 1e-8, 1e30])
def test_tiny_and_huge_values_keep_their_precision(gk, data, spread):
    x = data.normal((16, 256), F32, spread)
    assert reference.relative_error(gk.dequantize(check_quantize(gk, x), F32), x) < 2**-4


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("block", [(1, 128), (1, None), (128, 128)], ids=str)
@pytest.mark.parametrize("power_of_two", [False, True])
def test_a_value_that_is_not_finite_stays_visible(gk, data, fault, block, power_of_two):
    x = data.normal((256, 256))
    clean = gk.dequantize(gk.quantize(x, block=block, power_of_two=power_of_two))
    x[3, 200] = fault
    result = gk.dequantize(gk.quantize(x, block=block, power_of_two=power_of_two))
    assert not result[3, 200].isfinite()
    assert_same_bits(result[128:], clean[128:])


@pytest.mark.parametrize("shape", [(0, 256), (4, 0), (0, 4, 256)], ids=str)
def test_empty_tensors(gk, data, shape):
    q = gk.quantize(data.normal(shape))
    assert (q.data.shape, q.scale.shape) == (shape, reference.scale_shape(shape, (1, 128)))
    assert gk.dequantize(q).shape == shape


def test_the_scales_strides_follow_from_the_shape(gk, data):
    x = data.normal((5, 384))
    strides = {gk.quantize(data.put(x, layout)).scale.stride() for layout in LAYOUTS}
    assert strides == {gk.quantize(x.cpu()).scale.stride()}


def test_quantised_weights_are_contiguous(gk, data):
    q = gk.quantize(data.put(data.normal((300, 384)), "transposed"), block=(128, 128))
    assert q.data.is_contiguous() and q.scale.is_contiguous()
