"""`compute_dtype`: the 4-bit modules of a whole model multiply in FP8."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ..gemm.test_packed_in_fp8 import in_fp8
from ..packaging.support import need_modules
from ..support import reference
from ..support.checks import MOE_TOLERANCE, assert_close, assert_same_bits
from ..support.data import BF16, F16, F32
from ..support.reference import E4M3
from .checkpoints.support import changed_copy, load, quantised
from .fusion import support as fusion
from .support import logits, small_model, tokens

FORMATS = ["int4", "nf4", "mxfp4", "nvfp4"]


def converted(gk, model, format="int4", **options):
    gk.convert_model(model, format=format, verbose=False, **{"compute_dtype": E4M3} | options)
    return model


def network(device, dtype=BF16):
    return nn.Sequential(nn.Linear(256, 96)).to(device, dtype)


def values_in_fp8(gk, module, name="weight"):
    """The levels are rounded with their share of a power of two for each 128 columns."""
    weight = module.operand(name).to("cpu")
    shape = tuple(weight.shape)
    unscaled = gk.Packed(
        weight.data, weight.format, torch.ones(weight.scale.shape), weight.zero_point
    )
    levels = gk.dequantize(unscaled, F32)
    factors = scales = reference.spread(weight.scale.float(), shape).expand(shape)
    if weight.scale.shape[-1] > -(-shape[-1] // 128):
        largest = F.pad(scales.abs(), (0, -shape[-1] % 128)).unflatten(-1, (-1, 128)).amax(-1)
        factors = reference.spread(largest.double().log2().ceil().exp2().float(), shape)
    values = (levels * (scales / factors)).to(E4M3).double() * factors
    values = values if weight.order is None else values[..., weight.order.long()]
    return values if weight.global_scale is None else values * weight.global_scale


def assert_multiplies_in_fp8(gk, data, module, dtype=BF16):
    x = data.normal((9, module.in_features), dtype)
    narrow = BF16 if dtype == F32 else dtype
    bias = None if module.bias is None else module.bias.detach().cpu()
    expected = reference.gemm(in_fp8(x.to(narrow)), values_in_fp8(gk, module), bias=bias)
    result = module(x).detach()
    assert result.dtype == dtype
    assert_close(result.to(narrow), expected)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_linear_layers(gk, data, format, dtype):
    model = converted(gk, network(data.device, dtype), format)
    assert_multiplies_in_fp8(gk, data, model[0], dtype)
    assert model[0].compute_dtype == dtype and "multiplied in FP8" in repr(model)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_experts(gk, data, dtype):
    model = small_model("qwen3_moe", data.device, num_hidden_layers=1).to(dtype)
    experts = converted(gk, model, "mxfp4").model.layers[0].mlp.experts
    x, routing = data.normal((9, 256)), data.routing(9, 4, 2)
    first, second = (values_in_fp8(gk, experts, name) for name in experts.MATRICES)
    ids, weights = (part.cpu() for part in routing)
    expected = 0.0
    for expert in range(4):
        inner = reference.swiglu(*reference.gemm(in_fp8(x), first[expert]).chunk(2, -1))
        share = (weights * (ids == expert)).sum(-1, keepdim=True)
        expected = expected + share * reference.gemm(in_fp8(inner.to(BF16)), second[expert])
    result = experts(x.to(dtype), *routing)
    assert result.dtype == dtype
    assert_close(result.to(BF16), expected, MOE_TOLERANCE)


@pytest.mark.parametrize(
    "name", ["gptq-int4-desc-act", "awq-gemm", "bnb-nf4", "ct-nvfp4", "ct-w4afp8", "ct-mixed"]
)
def test_checkpoints_take_it_only_when_asked(gk, data, name):
    usual = load(gk, name, data.device, dtype=BF16)
    assert not any(module.product_dtype for module in quantised(gk, usual).values())
    model = load(gk, name, data.device, dtype=BF16, compute_dtype=E4M3)
    for module in quantised(gk, model).values():
        if module.weight.shape[1] < module.in_features:
            assert_multiplies_in_fp8(gk, data, module)
        else:
            assert module.product_dtype is None


def test_it_is_passed_again_on_reloading(gk, device, tmp_path):
    plain, ids = small_model("qwen3_moe", device, num_hidden_layers=1), tokens(device, 1, 5)
    plain.save_pretrained(tmp_path / "plain")
    model = converted(gk, copy.deepcopy(plain))
    model.save_pretrained(tmp_path / "int4")
    expected, usual = logits(model, ids), logits(converted(gk, plain, compute_dtype=None), ids)
    assert not torch.equal(expected, usual)
    for folder, format in (("int4", None), ("plain", "int4")):
        again = load(gk, tmp_path / folder, device, dtype=BF16, format=format, compute_dtype=E4M3)
        assert_same_bits(logits(again, ids), expected)
    assert_same_bits(logits(load(gk, tmp_path / "int4", device, dtype=BF16), ids), usual)
    plain.load_state_dict(model.state_dict())
    assert_same_bits(logits(plain, ids), usual)


def test_copies_and_casts_keep_it(gk, data):
    model = converted(gk, network(data.device))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_multiplies_in_fp8(gk, data, other[0])
    for dtype in (F32, F16):
        assert_multiplies_in_fp8(gk, data, model.to(dtype)[0], dtype)
    assert "product_dtype" not in vars(gk.dequantize_model(model)[0])
    # So its pickle is that of a release without the option.
    assert "product_dtype" not in vars(converted(gk, model, compute_dtype=None)[0])


@pytest.mark.compile
def test_it_compiles(gk, data):
    model, x = converted(gk, network(data.device)), data.normal((9, 256))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_bits(compiled(x).detach(), model(x).detach())


def test_lora_trains_and_unmerging_gives_it_back(gk, data):
    need_modules("peft")
    import peft

    model = converted(gk, network(data.device))
    base, x = model[0], data.normal((9, 256)).requires_grad_()
    expected, gradient = model(x).detach(), data.normal((9, 96))
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))
    result = tuned(x)
    assert_same_bits(result.detach(), expected)
    result.backward(gradient)
    assert_close(x.grad, reference.gemm(gradient.cpu(), base.plain_weight("weight").cpu().t()))
    torch.optim.SGD([p for p in tuned.parameters() if p.requires_grad], 0.1).step()
    assert not torch.equal(tuned(x), expected)
    tuned.merge_adapter()
    assert type(base) is nn.Linear
    tuned.unmerge_adapter()
    assert_multiplies_in_fp8(gk, data, base)


def operands_in(node):
    if hasattr(node, "packing"):
        yield node.pair()[0]
    elif isinstance(node, tuple):
        for child in node:
            yield from operands_in(child)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "deepseek_v3"])
def test_fused_steps_multiply_in_fp8(gk, device, kind):
    model = converted(gk, fusion.model_of(kind, device))
    fused, _ = fusion.fused_and_not(gk, model)
    architecture = gk._models.fusion.architectures.Transformer()
    step = gk._models.fusion.planning.plan_for(fused, architecture, frozenset(), {}).step
    packed = [each for each in operands_in(step.layers) if isinstance(each, gk.Packed)]
    assert packed and all(each.compute_dtype == E4M3 for each in packed)
    for name, module in quantised(gk, model).items():
        assert module.product_dtype == (None if name.endswith("kv_b_proj") else E4M3)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_fused_generation_joins_only_layers_that_agree(gk, data, dtype):
    model = fusion.model_of("llama", data.device, dtype, num_hidden_layers=1)
    converted(gk, converted(gk, model, skip=["up_proj"]), compute_dtype=None)
    fused, _ = fusion.fused_and_not(gk, model)
    pieces, mlp = gk._models.fusion.pieces, fused.model.layers[0].mlp
    x = data.normal((3, 256), dtype)
    with torch.no_grad():
        both = pieces.read_projection(pieces.Reader({}), mlp.gate_proj, mlp.up_proj)(x)
        assert_same_bits(both, torch.cat([mlp.gate_proj(x), mlp.up_proj(x)], -1))
    with fusion.fused_steps(gk) as steps:
        fused.generate(**fusion.prompts(data.device, (4, 2)), max_new_tokens=3)
    assert len(steps) == 2


def test_refusals(gk, tmp_path):
    model = network("cpu")
    for bad in (BF16, torch.float8_e5m2, "fp8", True):
        with pytest.raises(TypeError, match=r"compute_dtype is .*must be torch.float8_e4m3fn"):
            converted(gk, model, compute_dtype=bad)
        with pytest.raises(TypeError, match=r"compute_dtype is .*must be torch.float8_e4m3fn"):
            load(gk, "gptq-int4", compute_dtype=bad)
    for format in ("fp8", "int8"):
        with pytest.raises(ValueError, match="goes with 4-bit formats only"):
            converted(gk, model, format)
    assert type(model[0]) is nn.Linear
    with pytest.raises(ValueError, match="no module left to convert"):
        converted(gk, converted(gk, model, compute_dtype=None))
    for name in ("gptq-int8", "fp8-block"):
        with pytest.raises(ValueError, match=r"no module of .* runs with 4-bit weights"):
            load(gk, name, compute_dtype=E4M3)
    small_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is plain, and format is None"):
        load(gk, tmp_path, compute_dtype=E4M3)


def test_uneven_groups_are_refused(gk, tmp_path):
    def move_a_column(tensors):
        for key in [key for key in tensors if key.endswith("down_proj.g_idx")]:
            tensors[key][tensors[key].argmax()] = 0

    folder = changed_copy("gptq-int4-desc-act", tmp_path, move_a_column)
    with pytest.raises(ValueError, match=r"down_proj.weight are smaller or uneven"):
        load(gk, folder, compute_dtype=E4M3)
