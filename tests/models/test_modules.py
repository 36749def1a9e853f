"""`FP8Linear` and `FP8Experts`."""

import copy

import pytest
import torch
import torch.nn.functional as F

from ..support import reference
from ..support.checks import MOE_TOLERANCE, assert_close, assert_same_bits, expect
from ..support.data import BF16, E8M0, F16, F32
from .support import fp8_integration, small_config

BLOCKS = [(128, 128), (64, 64), (1, 32), None]


def forms(module):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in module.state_dict().items()}


def loaded_linear(gk, data, block_size=(128, 128), **options):
    module = gk.FP8Linear(320, 200, block_size=block_size, device=data.device, **options)
    values, scale = data.weight((200, 320), block_size or (None, None))
    state = {"weight": values, "weight_scale_inv": scale if block_size else scale.reshape(())}
    module.load_state_dict(module.state_dict() | state | {"bias": data.normal([200], F32)})
    return module.requires_grad_(False), (values, scale)


@pytest.mark.parametrize("scheme", ["dynamic", "static"])
@pytest.mark.parametrize("block_size", BLOCKS)
def test_a_linear_layer_has_the_state_dict_of_transformers(gk, block_size, scheme):
    options = {"block_size": block_size, "activation_scheme": scheme}
    theirs = fp8_integration().FP8Linear(320, 200, has_bias=True, **options)
    assert forms(gk.FP8Linear(320, 200, **options)) == forms(theirs)


@pytest.mark.parametrize("inner", [48, 192])
@pytest.mark.parametrize("block_size", BLOCKS)
def test_experts_have_the_state_dict_of_transformers(gk, block_size, inner):
    config = small_config("qwen3_moe", moe_intermediate_size=inner)
    theirs = fp8_integration().FP8Experts(config, block_size=block_size)
    assert forms(gk.FP8Experts(4, 256, inner, block_size=block_size)) == forms(theirs)


@pytest.mark.parametrize("block_size", BLOCKS)
def test_a_linear_layer(gk, data, block_size):
    module, weight = loaded_linear(gk, data, block_size)
    x = data.normal((2, 9, 320))
    rounded = expect(reference.as_input_of, x, weight, BF16)
    assert_close(module(x), expect(reference.gemm, rounded, weight, bias=module.bias))


def test_a_linear_layer_with_a_static_input_scale(gk, data):
    module, weight = loaded_linear(gk, data, activation_scheme="static")
    module.activation_scale.fill_(2.0**-8)  # saturates from 1.75 on
    x = data.normal((9, 320))
    rounded = reference.saturate(256 * x.float(), reference.E4M3).double() / 256
    assert_close(module(x), expect(reference.gemm, rounded, weight, bias=module.bias))


@pytest.mark.parametrize("interleaved", [False, True])
def test_experts(gk, data, interleaved):
    x, gate_up, down, ids, weights = data.layer(19, 256, 192, experts=4, top_k=2)
    biases = {"gate_up_bias": data.normal((4, 384)), "down_bias": data.normal((4, 256))}
    options = {"activation": "gelu", "interleaved": interleaved, "device": data.device}
    module = gk.FP8Experts(4, 256, 192, bias=True, dtype=BF16, **options)
    state = {}
    for name, (values, scale) in {"gate_up": gate_up, "down": down}.items():
        state[f"{name}_proj"], state[f"{name}_proj_scale_inv"] = values, scale
        state[f"{name}_proj_bias"] = biases[f"{name}_bias"]
    module.requires_grad_(False).load_state_dict(state)
    options = {"gated": lambda gate, up: F.gelu(gate) * up, "interleaved": interleaved, **biases}
    expected = expect(reference.moe, x, gate_up, down, ids, weights, **options)
    assert_close(module(x, ids, weights), expected, MOE_TOLERANCE)


@pytest.mark.parametrize(
    "cast",
    [lambda m: m.half(), lambda m: m.to(F16), lambda m: m.type(F16), lambda m: m.to("cpu", F16)],
)
def test_a_cast_of_the_model_changes_only_the_bias(gk, data, cast):
    module, weight = loaded_linear(gk, data)
    cast(torch.nn.Sequential(module))
    assert module.bias.dtype == F16
    assert_same_bits((module.weight, module.weight_scale_inv), weight)


def test_a_module_moves_between_devices_and_is_copied(gk, data):
    module, _ = loaded_linear(gk, data)
    x = data.normal((5, 320))
    moved = copy.deepcopy(module).to("meta")
    assert all(parameter.is_meta for parameter in moved.parameters())
    moved.to_empty(device=data.device).reset_parameters()
    assert not moved(x).any()
    moved.load_state_dict(module.state_dict())
    assert_same_bits(moved(x), module(x))


@pytest.mark.parametrize("stored_as", [BF16, E8M0, torch.uint8])
@pytest.mark.parametrize("assign", [False, True])
def test_narrow_scales_load_without_loss(gk, data, stored_as, assign):
    values, scale = data.exact((64, 256), (1, 32))
    narrow = scale.cpu().to(BF16) if stored_as == BF16 else scale.cpu().to(E8M0).view(stored_as)
    module = gk.FP8Linear(256, 64, bias=False, block_size=(1, 32), device=data.device)
    module.load_state_dict({"weight": values, "weight_scale_inv": data.put(narrow)}, assign=assign)
    x = data.exact_input((5, 256), F32)
    assert_close(module(x), expect(reference.gemm, x, (values, scale)))


def test_a_plain_weight_is_not_loaded_as_fp8(gk):
    module = gk.FP8Linear(64, 64)
    with pytest.raises(RuntimeError, match=r"weight has dtype torch\.float32"):
        module.load_state_dict(torch.nn.Linear(64, 64).state_dict(), strict=False)
    assert not module.weight.float().any()


@pytest.mark.parametrize(
    "options", [{"block_size": (128, 100)}, {"block_size": 128}, {"activation_scheme": "fixed"}]
)
def test_a_bad_setting_is_named(gk, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        gk.FP8Linear(64, 64, **options)
