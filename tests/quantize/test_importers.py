"""Each importer against the dequantiser of the library that defines its format.

Those dequantisers run on the CPU. The importer and our kernels run on each back end.
"""

import json
import platform
import sys

import pytest
import torch

from ..packaging.support import need_modules
from ..promises.test_memory import peak_bytes
from ..support import reference
from ..support.checks import MOE_TOLERANCE, assert_close, assert_exact
from ..support.data import BF16, E8M0, F16, F32
from . import dequantizers

N = 96

has_auto_gptq = pytest.mark.skipif(
    sys.version_info >= (3, 12) or platform.machine() != "x86_64",
    reason="AutoGPTQ has no wheel for this Python",
)
has_auto_round = pytest.mark.skipif(sys.version_info < (3, 11), reason="AutoRound needs 3.11")


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape).int()


def assert_stands_for(gk, data, weight, expected):
    """`expected` is [N, K], in the type that the library dequantises to."""
    assert_exact(gk.dequantize(weight, expected.dtype), expected)
    x = torch.randn(3, expected.shape[1]).to(expected.dtype)
    assert_close(gk.linear(data.put(x), weight), reference.gemm(x, expected))


def filled(layer):
    layer.qweight, layer.qzeros = words(*layer.qweight.shape), words(*layer.qzeros.shape)
    layer.scales = (0.01 + torch.rand(layer.scales.shape) / 50).half()
    return layer


def weight_of(layer):
    return layer(torch.eye(layer.infeatures, dtype=F16)).t()


def import_gptq(gk, data, layer, with_g_idx=True, **options):
    tensors = (layer.qweight, layer.qzeros, layer.scales, *[layer.g_idx][:with_g_idx])
    return gk.from_gptq(*data.put(tensors), **options)


def group_indices(kind, depth, group_size):
    if kind == "uneven":  # as in one rank's share of a layer that is split along K
        return torch.randint(-(-depth // group_size), [depth]).int()
    groups = (torch.arange(depth) // group_size).int()
    return groups[torch.randperm(depth)] if kind == "activation order" else groups


@has_auto_gptq
@pytest.mark.parametrize("with_g_idx", [False, True])
@pytest.mark.parametrize(
    ("group_size", "scales"), [(8, 512), (16, 32), (32, 16), (128, 4), (256, 4), (-1, 1)]
)
def test_gptq_against_auto_gptq(gk, data, group_size, scales, with_g_idx):
    layer = filled(dequantizers.auto_gptq("qlinear_cuda_old")(4, group_size, 512, N, bias=False))
    weight = import_gptq(gk, data, layer, with_g_idx, quantizer="auto_gptq")
    assert weight.order is None and weight.scale.shape == (N, scales)
    assert_stands_for(gk, data, weight, weight_of(layer))


@has_auto_gptq
@pytest.mark.parametrize("kind", ["in order", "activation order", "uneven"])
@pytest.mark.parametrize("depth", [256, 320])
def test_gptq_as_auto_gptq_packs_it(gk, data, depth, kind):
    layer = dequantizers.auto_gptq("qlinear_cuda")(4, 128, depth, N, bias=False)
    g_idx, groups = group_indices(kind, depth, 128), len(layer.scales)
    scales = 2.0 ** torch.randint(-8, -4, (N, groups))
    zeros = torch.randint(1, 16, (N, groups)).float()  # its packer cannot store a zero point of 0
    source = torch.nn.Linear(depth, N, bias=False, dtype=F16)
    source.weight.data[:] = (torch.randint(16, (N, depth)) - zeros[:, g_idx]) * scales[:, g_idx]
    layer.pack(source, scales, zeros, g_idx)

    weight = import_gptq(gk, data, layer)
    assert kind == "uneven" or weight.scale.shape == (N, groups)
    assert_stands_for(gk, data, weight, weight_of(layer))
    assert_exact(gk.dequantize(weight, F16), source.weight.data)


@has_auto_gptq
@pytest.mark.parametrize("kind", ["in order", "activation order"])
@pytest.mark.parametrize(("depth", "group_size"), [(256, 32), (576, 128), (576, -1)])
@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_of_each_width(gk, data, bits, depth, group_size, kind):
    layer = filled(dequantizers.auto_gptq("qlinear_cuda")(bits, group_size, depth, N, bias=False))
    layer.g_idx = group_indices(kind, depth, layer.group_size)
    layer.qzeros &= 0x77777777  # this layer does not wrap a zero point after adding its one
    options = {"bits": bits, "group_size": group_size, "quantizer": "auto_gptq"}
    weight = import_gptq(gk, data, layer, kind != "in order", **options)
    assert weight.format == f"uint{bits}" and weight.scale.shape == (N, len(layer.scales))
    assert_stands_for(gk, data, weight, weight_of(layer))


def words_of(codes, bits=4):
    return (codes.unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1)


def test_8_bit_zero_points_of_0_borrow_as_gptqmodel_packs_them(gk, data):
    codes, zeros = torch.randint(256, (N, 64)), torch.randint(3, (1, N))
    tensors = words_of(codes, 8).T.int(), (words_of(zeros, 8) - 0x01010101).int(), torch.ones(1, N)
    weight = gk.from_gptq(*data.put(tensors), bits=8, quantizer="gptqmodel")
    assert_exact(gk.dequantize(weight, F32), codes - zeros.T)


@pytest.mark.parametrize(
    "quantizer", ["gptqmodel", ["gptqmodel:7.7.0"], ["optimum:1.24.0", "gptqmodel:2.2.0"]], ids=str
)
def test_gptq_as_gptqmodel_packs_it(gk, data, quantizer):
    codes, zeros = torch.randint(16, (N, 64)), torch.randint(16, (2, N))
    zeros[0, :16] = torch.tensor([7, 0, 8, 8, 0, 1, 5, 9, 0, 0, 0, 0, 0, 0, 0, 0])
    scales = (2.0 ** torch.randint(-8, -4, (2, N))).half()
    tensors = words_of(codes).T.int(), (words_of(zeros) - 0x11111111).int(), scales
    expected = (codes - zeros.T.repeat_interleave(32, 1)) * scales.T.repeat_interleave(32, 1)
    assert_stands_for(gk, data, gk.from_gptq(*data.put(tensors), quantizer=quantizer), expected)
    for unknown in (None, ["optimum:1.24.0"], ["auto_gptq", "gptqmodel"]):
        with pytest.raises(ValueError, match=r"zero points of 0.*meta\['quantizer'\]"):
            gk.from_gptq(*data.put(tensors), quantizer=unknown)


@has_auto_round
@pytest.mark.parametrize("kind", ["in order", "activation order", "uneven"])
@pytest.mark.parametrize("group_size", [32, 128])
def test_gptq_v2_against_auto_round(gk, data, group_size, kind):
    layer = filled(dequantizers.auto_round()(4, group_size, 320, N, bias=False))
    layer.g_idx = group_indices(kind, 320, group_size)
    options = {"checkpoint_format": "gptq_v2", "group_size": group_size}
    weight = import_gptq(gk, data, layer, kind != "in order", **options)
    assert_stands_for(gk, data, weight, weight_of(layer))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("group_size", [32, 64, 128, 384])
def test_awq_against_auto_awq(gk, data, group_size, dtype):
    groups = 384 // group_size
    tensors = words(384, N // 8), words(groups, N // 8), (torch.rand(groups, N) / 50).to(dtype)
    expected = dequantizers.auto_awq()(*tensors, 4, group_size).t()
    assert_stands_for(gk, data, gk.from_awq(*data.put(tensors)), expected)


@pytest.mark.parametrize(("depth", "group_size"), [(576, 128), (576, -1), (75, 32), (0, 32)])
def test_awq_with_a_partial_group(gk, data, depth, group_size):
    groups = torch.arange(depth) // (group_size if group_size > 0 else depth)
    count = len(groups.unique())
    qweight, qzeros, scales = words(depth, N // 8), words(count, N // 8), torch.rand(count, N)
    weight = gk.from_awq(*data.put((qweight, qzeros, scales)), group_size=group_size)
    assert weight.shape == (N, depth)
    if depth:
        expected = dequantizers.auto_awq()(qweight, qzeros[groups], scales[groups], 4, 1).t()
        assert_exact(gk.dequantize(weight, F32), expected)


def test_imported_experts_have_column_major_scales(gk, data):
    tensors = [(words(256, N // 8), words(2, N // 8), torch.rand(2, N).half()) for _ in range(4)]
    halves = [gk.from_awq(*data.put(parts)) for parts in tensors]
    stack = gk.stack_experts([halves[:2], halves[2:]])
    for weight in (halves[0], stack, stack.to("cpu")):
        assert weight.data.is_contiguous()
        assert weight.scale.mT.is_contiguous() and weight.zero_point.mT.is_contiguous()
    values = torch.cat([gk.dequantize(half.to("cpu"), F16) for half in halves])
    values, x, ends = values.view(2, 2 * N, 256), torch.randn(5, 256).half(), [2, 5]
    assert_exact(gk.dequantize(stack, F16), values)
    result = gk.grouped_gemm(data.put(x), stack, data.indices(ends))
    assert_close(result, reference.grouped_gemm(x, values, ends))


@pytest.mark.raw_memory
def test_an_import_takes_less_memory_than_16_bit_weights(gk, data):
    size = 512
    terms = data.put((words(4, size // 8), torch.rand(4, size).half()))
    g_idx = data.put(group_indices("activation order", size, 128))
    state = json.dumps({"quant_type": "nf4", "shape": [size, size], "blocksize": 64})
    nf4 = (
        words(size * size // 8),
        torch.rand(size * size // 64),
        torch.tensor(list(state.encode())).byte(),
    )
    peaks = [
        peak_bytes(
            gk.from_gptq, data.put(words(size // 8, size)), *terms, g_idx, quantizer="auto_gptq"
        ),
        peak_bytes(gk.from_awq, data.put(words(size, size // 8)), *terms),
        peak_bytes(gk.from_nf4, *data.put(nf4)),
    ]
    assert max(peaks) < 2 * size * size


@pytest.fixture
def theirs(monkeypatch):
    modules = dequantizers.bitsandbytes_modules()
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return modules["bitsandbytes.functional"]


def import_nf4(gk, data, stored, state):
    saved = {name: data.put(tensor) for name, tensor in state.as_dict(packed=True).items()}
    return gk.from_nf4(
        data.put(stored),
        saved["absmax"],
        saved[f"quant_state.bitsandbytes__{state.quant_type}"],
        nested_absmax=saved.get("nested_absmax"),
        nested_quant_map=saved.get("nested_quant_map"),
    )


@pytest.mark.parametrize("format", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("shape", "blocksize", "storage"),
    [
        *[((N, 512), 64, torch.uint8), ((N, 512), 256, BF16)],
        *[((N, 96), 64, torch.uint8), ((7, 75), 64, torch.uint8)],  # blocks that span rows
        *[((8, 80), 64, torch.uint8), ((8, 75), 64, torch.uint8), ((5, 1), 64, torch.uint8)],
    ],
    ids=str,
)
def test_nf4_against_bitsandbytes(gk, data, theirs, shape, blocksize, storage, nested, format):
    options = {"compress_statistics": nested, "quant_type": format, "quant_storage": storage}
    stored, state = theirs.quantize_4bit(torch.randn(shape), blocksize=blocksize, **options)
    weight = import_nf4(gk, data, stored, state)
    # As one row, since their AVX-512 code takes the wrong scales for blocks that span rows.
    state.shape = (1, state.shape.numel())
    assert_stands_for(gk, data, weight, theirs.dequantize_4bit(stored, state).view(shape))


def test_our_nf4_quantiser_agrees_with_bitsandbytes(gk, data, theirs):
    x = torch.randn(N, 256)
    expected = import_nf4(gk, data, *theirs.quantize_4bit(x, blocksize=64, quant_type="nf4"))
    ours = gk.quantize_packed(data.put(x), "nf4")
    assert torch.equal(ours.scale, expected.scale) and torch.equal(ours.data, expected.data)


def mxfp4_experts(rows, depth):
    """The checkpoint's tensors, and what transformers makes of them, as [E, N, K]."""
    need_modules("transformers")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (4, rows, depth // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    return (blocks, scales), convert_moe_packed_tensors(blocks, scales).cpu().mT


def test_mxfp4_against_transformers(gk, data):
    tensors, expected = mxfp4_experts(N, 160)
    blocks, scales = data.put(tensors)
    weight = gk.from_mxfp4(blocks, scales)
    assert weight.data.data_ptr() == blocks.data_ptr()
    assert_exact(gk.dequantize(weight, F32), expected)
    assert_stands_for(gk, data, gk.from_mxfp4(blocks[1], scales[1].view(E8M0)), expected[1])


def test_a_gpt_oss_layer(gk, data):
    """Interleaved, with biases and clamps, and sizes that end in half a block of 128."""
    (first, gate_up), (second, down) = mxfp4_experts(2 * 192, 192), mxfp4_experts(192, 192)
    x, ids, weights = torch.randn(9, 192).bfloat16(), torch.randint(4, (9, 2)), torch.rand(9, 2)
    biases = {"gate_up_bias": torch.randn(4, 384), "down_bias": torch.randn(4, 192)}

    def gated(gate, up):
        gate = gate.clamp(max=7)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)

    result = gk.moe(
        data.put(x),
        gk.from_mxfp4(*data.put(first)),
        gk.from_mxfp4(*data.put(second)),
        *data.put((ids, weights)),
        activation=gk.GatedActivation(alpha=1.702, gate_limit=7.0, up_limit=7.0, up_offset=1.0),
        interleaved=True,
        **{name: data.put(bias) for name, bias in biases.items()},
    )
    options = {"gated": gated, "interleaved": True, **biases}
    assert_close(result, reference.moe(x, gate_up, down, ids, weights, **options), MOE_TOLERANCE)
