"""A bad argument raises before anything is written, and the message names it."""

import json
from dataclasses import replace

import pytest
import torch

from ..support.checks import assert_untouched
from ..support.data import BF16, F32
from ..support.formats import I8, I32, U8
from ..support.reference import E4M3


class Maker:
    """Valid arguments, for a case to spoil one of."""

    def __init__(self, gk, data):
        self.gk, self.data = gk, data
        self.out = data.nans((6, 40), BF16)
        self.x, self.a, self.b = self.of(6, 64, dtype=BF16), self.of(6, 64), self.of(40, 64)
        self.scale, self.points = self.of(40, 2, dtype=F32), self.of(40, 2, dtype=U8)
        self.bytes, self.order = self.of(40, 32, dtype=U8), self.of(64, dtype=I32)
        self.weight = gk.Packed(self.bytes, "uint4", self.scale, self.points)

    def of(self, *shape, dtype=I8):
        return self.data.put(torch.zeros(shape).to(dtype))

    def gemm(self, a, b, **options):
        return self.gk.gemm(a, b, **{"out": self.out} | options)

    def spoilt(self, **fields):
        return self.gemm(self.x, replace(self.weight, **fields))

    def moe(self, gate_up=None, down=None, **options):
        first, second = (self.gk.pack(self.of(3, rows, 64), "int4") for rows in (128, 64))
        experts = first if gate_up is None else gate_up, second if down is None else down
        return self.gk.moe(self.x, *experts, *self.data.routing(6, 3, 2), **options)

    def words(self, importer, shape, **changes):
        valid = {"qweight": self.of(*shape, dtype=I32), "qzeros": self.of(2, 5, dtype=I32)}
        return importer(**valid | {"scales": self.of(2, 40, dtype=F32)} | changes)

    def gptq(self, **changes):
        return self.words(self.gk.from_gptq, (8, 40), **changes)

    def awq(self, **changes):
        return self.words(self.gk.from_awq, (64, 5), **changes)

    def nf4(self, state=None, **changes):
        text = json.dumps({"quant_type": "nf4", "blocksize": 64, "shape": [40, 64]} | (state or {}))
        valid = {"weight": self.bytes, "absmax": self.of(40, dtype=F32)}
        valid["quant_state"] = torch.tensor(list(text.encode()), dtype=U8)
        return self.gk.from_nf4(**valid | changes)


WRONG_TYPES = {
    r"b has dtype int8 and a has bfloat16": lambda m: m.gemm(m.x, m.b),
    r"b has dtype uint8 and a has bfloat16": lambda m: m.gemm(m.x, m.bytes),
    r"b has dtype uint4 and a has float8": lambda m: m.gemm(m.x.to(E4M3), m.weight),
    r"b has dtype nf4 and a has int8": lambda m: m.gemm(m.a, m.gk.pack(m.b, "nf4")),
    r"b has dtype binary and a has int8": lambda m: m.gemm(m.a, m.gk.pack(m.b, "binary")),
    r"a has dtype mxfp4": lambda m: m.gemm(m.gk.pack(m.a, "mxfp4"), m.weight),
    r"a has a zero_point": lambda m: m.gemm(m.weight, m.b),
    r"b.zero_point is given, so a must be plain": lambda m: m.gemm(m.a, m.weight),
    r"b has dtype binary and a scale": lambda m: m.spoilt(format="binary", zero_point=None),
    r"b has dtype nf4 and a zero_point": lambda m: m.spoilt(format="nf4"),
    r"b.zero_point has dtype float32": lambda m: m.spoilt(zero_point=m.scale),
    r"b.global_scale has dtype bfloat16": lambda m: m.spoilt(global_scale=m.x[0, 0]),
    r"b.global_scale is given, so a must be plain": lambda m: m.gemm(
        m.a, m.gk.pack(m.b, "int4", global_scale=m.scale[0, 0])
    ),
    r"b.scale has dtype float8_e4m3fn, so a must be plain": lambda m: m.gemm(
        m.a, m.gk.pack(m.b, "int4", scale=m.scale.to(E4M3))
    ),
    r"b has dtype packed int8 and a has int8": lambda m: m.gemm(m.a, m.gk.Packed(m.b, "int8")),
    r"b has dtype packed int8 and a zero_point": lambda m: m.spoilt(data=m.b, format="int8"),
    r"b.order has dtype int64": lambda m: m.spoilt(order=m.order.long()),
    r"b pairs a Packed with a scale": lambda m: m.gemm(m.x, (m.weight, m.scale)),
    r"out has dtype int32.*b.scale": lambda m: m.gk.gemm(m.a, (m.b, m.scale), out_dtype=I32),
    r"out has dtype int8": lambda m: m.gk.gemm(m.x, m.weight, out_dtype=I8),
    r"bias has dtype int8": lambda m: m.gemm(m.a, m.b, bias=m.of(40)),
    r"weight has dtype uint8": lambda m: m.gk.linear(m.x, m.of(40, 64, dtype=U8)),
    r"weight has dtype binary": lambda m: m.gk.linear(m.x, m.gk.pack(m.b, "binary")),
    r"compute_dtype.*weight is already int8": lambda m: m.gk.linear(
        m.x, m.gk.quantize_packed(m.x, "int8"), compute_dtype=E4M3
    ),
    r"compute_dtype.*weight is already torch.int8": lambda m: m.gk.linear(
        m.x, m.b, compute_dtype=E4M3
    ),
    r"down has dtype int8 and gate_up has int4": lambda m: m.moe(down=m.of(3, 64, 64)),
    r"down has dtype int4 and gate_up has bfloat16": lambda m: m.moe(m.of(3, 128, 64, dtype=BF16)),
    r"b has type Packed": lambda m: m.gk.einsum(m.x, m.weight, "m k, n k -> m n"),
    r"dtype is torch.uint8": lambda m: m.gk.quantize(m.x, U8),
    r"q has dtype binary": lambda m: m.gk.dequantize(m.gk.pack(m.a, "binary")),
    r"data has dtype torch.int8": lambda m: m.gk.Packed(m.b, "int4"),
    r"scale has type float": lambda m: m.spoilt(scale=0.5),
    r"values has dtype torch.bfloat16": lambda m: m.gk.pack(m.x, "int4"),
    r"packed has type Tensor": lambda m: m.gk.unpack(m.bytes),
    r"weight has dtype torch.int8": lambda m: m.gk.quantize_packed(m.b, "int4"),
    r"experts\[1\] holds a Tensor": lambda m: m.gk.stack_experts([m.weight, m.x]),
    r"qweight has dtype torch.uint8": lambda m: m.gptq(qweight=m.bytes),
    r"qzeros has type NoneType": lambda m: m.awq(qzeros=None),
    r"absmax has dtype torch.uint8": lambda m: m.nf4(absmax=m.of(40, dtype=U8)),
    r"scales has dtype torch.float32": lambda m: m.gk.from_mxfp4(m.bytes.view(40, 2, 16), m.scale),
}
WRONG_VALUES = {
    r"b has shape \[40, 63\]": lambda m: m.spoilt(padding=1),
    r"b.scale has shape \[40, 3\]": lambda m: m.spoilt(
        scale=m.of(40, 3, dtype=F32), zero_point=None
    ),
    r"b.zero_point has shape \[40, 1\]": lambda m: m.spoilt(zero_point=m.points[:, :1]),
    r"b.global_scale has shape \[40, 2\]": lambda m: m.spoilt(global_scale=m.scale),
    r"global_scale has a value for each row": lambda m: replace(
        m.weight, global_scale=m.scale[:, 0]
    ).t(),
    r"bits is 3": lambda m: m.gptq(bits=3),
    r"b.zero_point needs b.scale": lambda m: m.spoilt(scale=None),
    r"b.order has shape \[63\]": lambda m: m.spoilt(order=m.order[1:]),
    r"out overlaps b;": lambda m: m.gk.gemm(
        m.x, m.weight, out=m.bytes.view(BF16).view(16, 40)[10:]
    ),
    r"out overlaps b.order": lambda m: m.spoilt(order=m.out.view(I32).flatten()[:64]),
    r"input_scale is given": lambda m: m.gk.linear(m.x, m.weight, input_scale=m.scale[0, 0]),
    r"format is 'int3'": lambda m: m.gk.pack(m.a, "int3"),
    r"axis is 0": lambda m: m.spoilt(axis=0),
    r"padding is 2": lambda m: m.spoilt(padding=2),
    r"order is given": lambda m: replace(m.weight, order=m.order).t(),
    r"format is 'binary'": lambda m: m.gk.quantize_packed(m.x, "binary"),
    r"group_size is 100": lambda m: m.gk.quantize_packed(m.x, "int4", group_size=100),
    r"group_size is 64": lambda m: m.gk.quantize_packed(m.x, "mxfp4", group_size=64),
    r"weight has shape \[64\]": lambda m: m.gk.quantize_packed(m.x[0], "nf4"),
    r"experts is empty": lambda m: m.gk.stack_experts([]),
    r"experts\[1\] is int4": lambda m: m.gk.stack_experts(
        [m.weight, replace(m.weight, format="int4")]
    ),
    r"experts\[0\] has parts with different orders": lambda m: m.gk.stack_experts(
        [(m.weight, replace(m.weight, order=m.order))]
    ),
    r"checkpoint_format is 'marlin'": lambda m: m.gptq(checkpoint_format="marlin"),
    r"g_idx runs from 2 to 2": lambda m: m.gptq(g_idx=m.order + 2),
    r"g_idx has shape \[63\]": lambda m: m.gptq(g_idx=m.order[1:]),
    r"qzeros has shape \[2, 10\]": lambda m: m.gptq(qzeros=m.of(2, 10, dtype=I32)),  # 8 bits
    r"pass group_size": lambda m: m.gptq(qweight=m.of(24, 40, dtype=I32)),
    r"scales has shape \[2, 40\].*\[1, 40\]": lambda m: m.awq(group_size=64),
    r"scales has shape \[2, 40\].*\[2, 320\]": lambda m: m.awq(qweight=m.of(8, 40, dtype=I32)),
    r"quant_state has quant_type 'af4'": lambda m: m.nf4({"quant_type": "af4"}),
    r"quant_state must hold a JSON object": lambda m: m.nf4(quant_state=m.points[0]),
    r"nested_absmax.*pass both": lambda m: m.nf4({"nested_offset": 0.5}),
    r"weight has 1248 bytes": lambda m: m.nf4(weight=m.bytes[1:]),
    r"blocks has shape \[40, 32\]": lambda m: m.gk.from_mxfp4(m.bytes, m.points),
}


@pytest.mark.parametrize("message", [*WRONG_TYPES, *WRONG_VALUES])
def test_a_bad_argument(gk, data, message):
    maker = Maker(gk, data)
    with pytest.raises(TypeError if message in WRONG_TYPES else ValueError, match=message):
        (WRONG_TYPES | WRONG_VALUES)[message](maker)
    assert_untouched(maker.out)


def test_the_other_arguments_are_valid(gk, data):
    maker = Maker(gk, data)
    assert not maker.spoilt().any() and not maker.moe().any()
    assert maker.gptq().shape == maker.awq().shape == maker.nf4().shape == (40, 64)


@pytest.mark.gpu
def test_fp32_is_refused_where_cuda_has_no_kernel_for_it(gk, data):
    maker = Maker(gk, data)
    maker.x = maker.x.float()
    with pytest.raises(NotImplementedError, match="float32 x with packed experts"):
        maker.moe()
    with pytest.raises(NotImplementedError, match=r"batch_invariant.*float32"):
        maker.gemm(maker.x, maker.weight, batch_invariant=True)
    assert_untouched(maker.out)
