"""What converted and patched models save, as each reader loads it."""

import copy
import json

import pytest
import torch
from torch import nn

from ..support import reference
from ..support.checks import assert_same_bits
from ..support.data import BF16
from . import support
from .support import logits, small_model, tokens

KINDS = ["llama", "qwen3_moe", "deepseek_v3", "gpt_oss"]
WHOLE_BLOCKS = {"qk_rope_head_dim": 128}
BF16_ROUNDING = 2.5e-3


@pytest.mark.parametrize("kind", KINDS)
def test_safetensors_gives_the_same_bits_back(gk, data, kind, tmp_path):
    from safetensors.torch import load_file, save_file

    model, other = small_model(kind, data.device), small_model(kind, data.device)
    gk.convert_model(model)
    gk.convert_model(other)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    other.load_state_dict(load_file(tmp_path / "model.safetensors"))
    ids = tokens(data.device)
    assert_same_bits(
        (other.state_dict(), logits(other, ids)), (model.state_dict(), logits(model, ids))
    )


def test_a_model_on_the_meta_device_converts_and_then_loads(gk):
    model = nn.Sequential(nn.Linear(256, 256, dtype=BF16))
    empty = copy.deepcopy(model).to("meta")
    for each in (model, empty):
        gk.convert_model(each)
    empty.load_state_dict(model.state_dict(), assign=True)
    x = torch.randn(3, 256, dtype=BF16)
    assert_same_bits(empty(x), model(x))


@pytest.mark.parametrize(
    ("kind", "changes", "block_size"),
    [
        ("llama", {"tie_word_embeddings": True}, (128, 128)),
        ("deepseek_v3", WHOLE_BLOCKS, (128, 128)),
        ("qwen3_moe", {"moe_intermediate_size": 192}, (128, 128)),
        ("qwen3_moe", {}, None),
    ],
)
def test_transformers_saves_and_loads_it_to_the_same_bits(
    gk, data, tmp_path, kind, changes, block_size
):
    model = small_model(kind, data.device, **changes)
    gk.convert_model(model, block_size=block_size, skip=["layers.0.self_attn"])
    model.save_pretrained(tmp_path)
    loaded = support.load_fp8(tmp_path, data.device)
    assert len(gk.patch_model(loaded).changed) > 3
    ids = tokens(data.device)
    assert_same_bits(logits(loaded, ids), logits(model, ids))


def test_the_saved_checkpoint_is_the_public_one(gk, tmp_path):
    from safetensors.torch import load_file

    model = small_model("deepseek_v3", **WHOLE_BLOCKS)
    support.write_fp8_checkpoint(model, tmp_path / "public")
    gk.convert_model(model)
    model.save_pretrained(tmp_path / "ours")
    ours, public = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "public"))
    assert "model.layers.1.mlp.experts.7.up_proj.weight_scale_inv" in public
    assert sorted(ours) == sorted(public)
    assert_same_bits([ours[name] for name in public], list(public.values()))


def uneven_model(kind, device="cpu", **changes):
    """Its blocks have unlike scales, so that one in the wrong place shows."""
    model = small_model(kind, **changes)
    for name, weight in model.named_parameters():
        if "layers" in name and weight.dim() > 1 and min(weight.shape[-2:]) > 8:
            weight.data[..., 128:, :] *= 0.5
            weight.data[..., 128:] *= 2
    return model.to(device)


def rounded_values(plain, report, block_size):
    """The state dict that the converted model stands for."""
    state = {name: tensor.cpu() for name, tensor in plain.state_dict().items()}
    for name in report.changed:
        module = plain.get_submodule(name)
        for matrix in (
            ["weight"] if isinstance(module, nn.Linear) else ["gate_up_proj", "down_proj"]
        ):
            turn = (lambda x: x.mT) if getattr(module, "is_transposed", False) else (lambda x: x)
            weight = turn(state[f"{name}.{matrix}"])
            weight = reference.quantize(weight, block=block_size or (None, None))
            state[f"{name}.{matrix}"] = turn(reference.real(weight))
    return state


def assert_holds(model, values):
    state = model.state_dict()
    assert state.keys() == values.keys()
    for name, tensor in state.items():
        if values[name].any():
            assert reference.relative_error(tensor.cpu(), values[name]) <= BF16_ROUNDING, name


EVERY_EXPERT = {"num_experts_per_tok": 4}
AWKWARD = {
    "experts 192 wide": ("qwen3_moe", {"moe_intermediate_size": 192, **EVERY_EXPERT}, (128, 128)),
    "experts 128 wide": ("qwen3_moe", {"moe_intermediate_size": 128, **EVERY_EXPERT}, (128, 128)),
    "experts 48 wide": ("qwen3_moe", {"moe_intermediate_size": 48, **EVERY_EXPERT}, (128, 128)),
    "one scale": ("qwen3_moe", EVERY_EXPERT, None),
    "thin blocks": ("qwen3_moe", {"moe_intermediate_size": 160, **EVERY_EXPERT}, (1, 128)),
    "160 wide": ("llama", {"hidden_size": 160}, (128, 128)),
    "576 wide": ("llama", {"hidden_size": 576, "num_hidden_layers": 1}, (128, 128)),
    "200 wide": ("llama", {"intermediate_size": 200}, (128, 128)),
    "a few odd layers": ("deepseek_v3", {"num_experts_per_tok": 8, "topk_group": 4}, (128, 128)),
    "experts with biases": ("gpt_oss", {"intermediate_size": 256}, (128, 128)),
    "transposed experts": ("aria_text", {}, (128, 128)),
    "attention named experts": ("jetmoe", {}, (128, 128)),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_each_way_of_loading_gives_the_converted_model(gk, data, tmp_path, case):
    kind, changes, block_size = AWKWARD[case]
    plain, ids = uneven_model(kind, data.device, **changes), tokens(data.device)
    model = copy.deepcopy(plain)
    report = gk.convert_model(model, block_size=block_size)
    values, expected = rounded_values(plain, report, block_size), logits(model, ids)
    noise = reference.relative_error(expected, logits(plain, ids))
    state, settings = copy.deepcopy((model.state_dict(), model.config.quantization_config))
    model.save_pretrained(tmp_path)
    assert_same_bits(model.state_dict(), state)
    assert model.config.quantization_config == settings

    dequantised = support.load_dequantised(tmp_path, data.device)
    assert_holds(dequantised, values)
    for index, loaded in enumerate((dequantised, support.load_fp8(tmp_path, data.device))):
        assert gk.patch_model(loaded).changed == report.changed
        assert reference.relative_error(logits(loaded, ids), expected) < 1.2 * noise
        loaded.save_pretrained(again := tmp_path / str(index))
        assert_holds(support.load_dequantised(again), values)


@pytest.mark.parametrize(
    ("case", "block", "plain"),
    [
        ("experts 128 wide", [128, 128], []),
        ("experts 192 wide", [64, 64], []),
        ("160 wide", [32, 32], []),
        ("a few odd layers", [128, 128], ["kv_a_proj_with_mqa", "q_b_proj"]),
        ("200 wide", [128, 128], ["down_proj", "gate_proj", "up_proj"]),
    ],
)
def test_the_blocks_are_the_largest_that_divide(gk, tmp_path, case, block, plain):
    kind, changes, _ = AWKWARD[case]
    model = small_model(kind, **changes)
    report = gk.convert_model(model)
    model.save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert settings["weight_block_size"] == block
    written_plain = set(report.changed) & set(settings["modules_to_not_convert"])
    assert sorted({name.rpartition(".")[2] for name in written_plain}) == plain


@pytest.mark.parametrize("case", ["160 wide", "200 wide"])
def test_load_state_dict_takes_the_saved_file_as_a_resumed_trainer_does(gk, tmp_path, case):
    from safetensors.torch import load_file

    model, other = (uneven_model("llama", **AWKWARD[case][1]) for _ in range(2))
    for each in (model, other):
        gk.convert_model(each)
    model.save_pretrained(tmp_path)
    other.load_state_dict(load_file(tmp_path / "model.safetensors"))
    for (name, ours), theirs in zip(
        other.state_dict().items(), model.state_dict().values(), strict=True
    ):
        if "scale" in name:
            assert reference.relative_error(ours, theirs) < 1e-3
        else:
            assert_same_bits(ours, theirs)


@pytest.mark.parametrize("part", ["model", "model.layers.1", "model.layers.0.mlp.up_proj"])
def test_a_model_of_which_only_a_part_was_converted(gk, tmp_path, part):
    plain = uneven_model("llama")
    model = copy.deepcopy(plain)
    changed = gk.convert_model(model.get_submodule(part)).changed
    report = gk.ModelReport([f"{part}.{name}".rstrip(".") for name in changed], {})
    model.save_pretrained(tmp_path)
    assert_holds(support.load_dequantised(tmp_path), rounded_values(plain, report, (128, 128)))
    loaded, ids = support.load_fp8(tmp_path), tokens("cpu")
    assert gk.patch_model(loaded).changed == report.changed
    assert_same_bits(logits(loaded, ids), logits(model, ids))


@pytest.mark.parametrize("task", ["", "ForSequenceClassification"])
def test_the_checkpoint_loads_under_another_head(gk, tmp_path, task):
    model, ids = small_model("llama"), tokens("cpu")
    gk.convert_model(model, skip="layers.0.mlp")
    model.save_pretrained(tmp_path)
    loaded = support.load_fp8(tmp_path, auto=f"AutoModel{task}")
    assert len(gk.patch_model(loaded).changed) == 11
    assert_same_bits(loaded.base_model(ids)[0], model.model(ids)[0])
    assert not task or loaded.score.weight.dtype == BF16


@pytest.mark.parametrize("power_of_two", [False, True])
def test_patching_gives_a_dequantised_checkpoint_its_codes_back(gk, data, tmp_path, power_of_two):
    """transformers dequantises while it loads on an A100, as on a machine without a GPU."""
    plain = uneven_model("qwen3_moe", **EVERY_EXPERT)
    support.write_fp8_checkpoint(plain, tmp_path, power_of_two=power_of_two)
    direct = support.load_fp8(tmp_path, data.device)
    loaded = support.load_dequantised(tmp_path, data.device)
    assert gk.patch_model(loaded).changed == gk.patch_model(direct).changed != []
    ours, theirs = loaded.state_dict(), direct.state_dict()
    for name in (name for name in theirs if f"{name}_scale_inv" in theirs):
        values = [reference.real((s[name], s[f"{name}_scale_inv"])) for s in (ours, theirs)]
        assert reference.relative_error(*values) < 5e-4
    support.assert_as_close_as_simulated(loaded, plain.to(data.device), tokens(data.device, 8, 32))


def test_patching_quantises_no_weight_that_was_plain(gk, tmp_path):
    model = small_model("llama")
    assert gk.patch_model(model).changed == []
    gk.convert_model(model, skip="layers.0")
    model.save_pretrained(tmp_path)
    loaded = support.load_dequantised(tmp_path)
    loaded.model.layers[1].mlp.up_proj.weight.data[-1] += 1e-3  # as if trained since
    report = gk.patch_model(loaded)
    assert len(report.changed) == 6 and all("layers.1" in name for name in report.changed)


@pytest.mark.parametrize("converts_itself", [False, True])
def test_a_class_of_the_users_own(gk, tmp_path, converts_itself):
    transformers = support.transformers()

    class Own(transformers.PreTrainedModel):
        config_class = transformers.LlamaConfig

        def __init__(self, config):
            super().__init__(config)
            self.body = nn.Sequential(nn.LayerNorm(192), nn.Linear(192, 192))
            if converts_itself:
                gk.convert_model(self.body)
            self.post_init()

        def _init_weights(self, module):
            pass

    model, x = Own(transformers.LlamaConfig()), torch.randn(4, 192)
    gk.convert_model(model.body)
    model.save_pretrained(tmp_path)
    loaded = Own.from_pretrained(tmp_path)
    gk.patch_model(loaded)
    assert reference.relative_error(loaded.body(x), model.body(x)) < 1e-3


def test_a_state_dict_with_more_layers_in_fp8_loads_their_values(gk):
    plain, model = (nn.Sequential(nn.Linear(192, 192), nn.Linear(192, 192)) for _ in range(2))
    values = reference.real(reference.quantize(plain[1].weight.detach(), block=(128, 128)))
    gk.convert_model(plain)
    gk.convert_model(model, skip="1")
    model.load_state_dict(plain.state_dict())
    assert reference.relative_error(model[1].weight.detach(), values) < 1e-6
