"""compressed-tensors' 2:4 checkpoints load as those with the same matrices stored whole."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from ..models.checkpoints import support as checkpoints
from ..models.checkpoints.support import config_of, load, logits_of, quantised, stored
from ..models.support import small_model
from ..support.checks import assert_same_bits
from ..support.data import BF16, bits
from .support import thinned

SAMPLES = Path(__file__).parent / "samples"
IDS = torch.arange(12)[None]
LAYER = "model.layers.0.mlp.down_proj"

# They run none of the sparse kernels, so they have no need of `device`, or of the emulator.
each_device = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def rewritten(source, folder, tensors=None, config=None):
    from safetensors.torch import save_file

    state, fields = stored(source), config_of(source)
    for change, changed in ((tensors, state), (config, fields)):
        if change:
            change(changed)
    folder.mkdir()
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def assert_has_the_samples_weights(gk, model, name):
    expected = checkpoints.read_tensors(SAMPLES / name / "expected.safetensors")
    assert len(quantised(gk, model)) == (0 if name == "bf16" else len(expected))
    plain = gk.dequantize_model(model)
    for layer, weight in expected.items():
        assert torch.equal(plain.get_submodule(layer).weight.float().cpu(), weight), layer


@each_device
@pytest.mark.parametrize("name", ["bf16", "fp8", "int8"])
def test_the_librarys_files_load_save_and_load_again(gk, place, name, tmp_path):
    model, report = load(gk, SAMPLES / name, place, dtype="auto", output_loading_info=True)
    assert not any(report.values()), report
    assert model.dtype == BF16
    model.save_pretrained(tmp_path)
    assert f"{LAYER}.weight" in stored(tmp_path) and f"{LAYER}.bitmask" not in stored(tmp_path)
    assert "bitmask" not in json.dumps(config_of(tmp_path))
    again = load(gk, tmp_path, place, dtype="auto")
    assert_same_bits(logits_of(again, IDS), logits_of(model, IDS))
    assert_has_the_samples_weights(gk, model, name)


def test_a_plain_one_takes_a_format(gk):
    loaded = load(gk, SAMPLES / "bf16", format="int8")
    converted = load(gk, SAMPLES / "bf16")
    gk.convert_model(converted, format="int8", verbose=False)
    assert quantised(gk, loaded).keys() == quantised(gk, converted).keys() != set()
    assert_same_bits(logits_of(loaded, IDS), logits_of(converted, IDS))


def test_one_that_stores_its_zeros_is_plain(gk, tmp_path):
    load(gk, SAMPLES / "bf16").save_pretrained(tmp_path / "whole")
    settings = config_of(SAMPLES / "bf16")["quantization_config"]
    settings["sparsity_config"]["format"] = "dense"
    folder = rewritten(
        tmp_path / "whole",
        tmp_path / "marked",
        config=lambda c: c.update(quantization_config=settings),
    )
    assert_has_the_samples_weights(gk, load(gk, folder), "bf16")


def thin(state):
    for key in [key for key in state if key.endswith("_proj.weight")]:
        state[key] = thinned(state[key])[2]


def compress(state):
    for key in [key for key in state if key.endswith("_proj.weight")]:
        weight, stem = state.pop(key), key.removesuffix(".weight")
        order = (bits(weight) != 0).byte().view(-1, 4).argsort(descending=True)
        mask = (order.argsort() < 2).view(weight.shape)
        state[f"{stem}.compressed"] = bits(weight)[mask].view(len(weight), -1).view(weight.dtype)
        state[f"{stem}.bitmask"] = (mask.view(len(weight), -1, 8) << torch.arange(8)).sum(-1).byte()
        state[f"{stem}.shape"] = torch.tensor(weight.shape)[:, None]


def mark_as_sparse(config):
    settings = config.setdefault("quantization_config", {"quant_method": "compressed-tensors"})
    settings["sparsity_config"] = {"format": "sparse-24-bitmask"}


@each_device
@pytest.mark.parametrize("name", [None, "ct-fp8-dynamic-moe", "ct-fp8-phi3"])
def test_experts_and_fused_projections(gk, place, name, tmp_path):
    if name is None:
        small_model("qwen3_moe").save_pretrained(tmp_path / "source")
    else:
        shutil.copytree(checkpoints.FOLDER / name, tmp_path / "source")
    whole = rewritten(tmp_path / "source", tmp_path / "whole", thin)
    sparse = rewritten(whole, tmp_path / "sparse", compress, mark_as_sparse)
    model, report = load(gk, sparse, place, output_loading_info=True)
    assert not any(report.values()), report
    assert_same_bits(logits_of(model, IDS), logits_of(load(gk, whole, place), IDS))


def replacing(name, change):
    return lambda state: state.update({f"{LAYER}.{name}": change(state[f"{LAYER}.{name}"]).clone()})


FAULTS = {
    "lacks .*down_proj.bitmask": lambda state: state.pop(f"{LAYER}.bitmask"),
    "lacks .*down_proj.compressed": lambda state: state.pop(f"{LAYER}.compressed"),
    "both .*down_proj.weight": lambda state: state.update({f"{LAYER}.weight": torch.ones(32, 44)}),
    r"bitmask is torch.uint8 \[32, 5\]": replacing("bitmask", lambda mask: mask[:, 1:]),
    r"compressed has shape \[704\]": replacing("compressed", torch.flatten),
    r"shape holds \[33, 45\]": replacing("shape", lambda shape: shape + 1),
    "columns 4 to 7 in row 0": replacing("bitmask", lambda mask: mask | 0xF0),
}


@pytest.mark.parametrize("name", ["bf16", "fp8"])
@pytest.mark.parametrize("message", FAULTS)
def test_a_broken_layer_is_named(gk, name, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(gk, rewritten(SAMPLES / name, tmp_path / "broken", FAULTS[message]))


@pytest.mark.parametrize("name", ["bf16", "fp8"])
def test_a_config_that_calls_the_layout_dense_loses_no_layer(gk, name, tmp_path):
    def hide(config):
        config["quantization_config"]["sparsity_config"]["format"] = "dense"

    model = load(gk, rewritten(SAMPLES / name, tmp_path / "hidden", config=hide))
    assert_has_the_samples_weights(gk, model, name)
