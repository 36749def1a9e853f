"""`convert_model` and `from_pretrained` with a `format`, and what they save."""

import copy
import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ...packaging.support import need
from ...support import reference
from ...support.data import BF16
from ..support import small_model, tokens
from .support import (
    assert_same_tensors,
    config_of,
    expected,
    load,
    logits_of,
    quantised,
    read_tensors,
    stored,
)

# The arguments, the bits of an element with its scales, and the error on normal weights.
FORMATS = {
    "fp8": ({"format": "fp8"}, 8, 0.027),
    "fp8-channel": ({"format": "fp8", "block_size": (1, None)}, 8.06, 0.026),
    "int8": ({"format": "int8"}, 8.06, 0.007),
    "int4": ({"format": "int4"}, 4.125, 0.11),
    "nf4": ({"format": "nf4"}, 4.5, 0.092),
    "mxfp4": ({"format": "mxfp4"}, 4.25, 0.113),
    "nvfp4": ({"format": "nvfp4"}, 4.5, 0.095),
}
NEW = list(FORMATS)[1:]
KINDS = ["llama", "qwen3_moe", "gpt_oss", "nemotron_h"]


def plain_model(gk, kind, device="cpu"):
    torch.manual_seed(0)
    if kind == "nemotron_h":
        return gk.dequantize_model(load(gk, "ct-nvfp4-nemotron-moe", device, dtype=BF16))
    return small_model(kind, device, num_hidden_layers=1)


def converted(gk, kind, name, device="cpu"):
    model = plain_model(gk, kind, device)
    assert gk.convert_model(model, verbose=False, **FORMATS[name][0]).changed
    return model


def ids_for(model):
    return torch.arange(16)[None] % model.config.vocab_size


@pytest.mark.parametrize("name", FORMATS)
def test_size_and_error(gk, device, name):
    plain, model = plain_model(gk, "qwen3_moe", device), converted(gk, "qwen3_moe", name, device)
    _, bits, error = FORMATS[name]
    modules = quantised(gk, model)
    assert len(modules) == 5
    size = sum(t.nbytes for module in modules.values() for t in module.state_dict().values())
    keys = [f"{own}.{matrix}" for own, module in modules.items() for matrix in module.MATRICES]
    assert 8 * size / sum(plain.get_parameter(key).numel() for key in keys) == pytest.approx(
        bits, rel=0.005
    )
    rounded = gk.dequantize_model(model.float())
    for key in keys:
        measured = reference.relative_error(rounded.get_parameter(key), plain.get_parameter(key))
        assert measured == pytest.approx(error, rel=0.06), key


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", FORMATS)
def test_logits_follow_the_rounded_weights(gk, device, kind, name):
    model = converted(gk, kind, name, device)
    assert any(hasattr(module, "activation") for module in model.modules()) or kind == "llama"
    ids = expected("ct-nvfp4-nemotron-moe")["input_ids"]
    wanted = logits_of(gk.dequantize_model(copy.deepcopy(model).float()), ids)
    bound = {"fp8": 0.09, "fp8-channel": 0.09, "int8": 0.035}.get(name, 0.02)
    assert reference.relative_error(logits_of(model, ids), wanted) < bound


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", FORMATS)
def test_quantising_while_loading_gives_the_same_bits(gk, device, kind, name, tmp_path):
    plain_model(gk, kind).save_pretrained(tmp_path)
    loaded = load(gk, tmp_path, device, dtype="auto", **FORMATS[name][0])
    model = converted(gk, kind, name, device)
    assert_same_tensors(loaded.state_dict(), model.state_dict())
    assert loaded.config.quantization_config == model.config.quantization_config


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_saving_and_loading_keeps_the_values(gk, device, kind, name, dtype, tmp_path):
    model = plain_model(gk, kind, device).to(dtype)
    gk.convert_model(model, verbose=False, **FORMATS[name][0])
    model.save_pretrained(tmp_path)
    again = load(gk, tmp_path, device, dtype="auto")
    assert again.dtype == dtype
    is_plain_on_disk = name != "fp8" and (kind == "gpt_oss" or (name == "nf4" and kind != "llama"))
    assert len(quantised(gk, again)) == len(quantised(gk, model)) - is_plain_on_disk
    if name != "fp8":
        assert_same_tensors(
            *(gk.dequantize_model(each).float().state_dict() for each in (again, model))
        )
    else:  # whose experts get their codes back from rounded values
        ids = ids_for(model)
        assert reference.relative_error(logits_of(again, ids), logits_of(model, ids)) < 0.03


def read_by_the_library(folders):
    need(
        Path(sys.prefix, "dequantizers").is_dir(), "the libraries of requirements-dequantizers.txt"
    )
    subprocess.run([sys.executable, Path(__file__).with_name("read_back.py"), *folders], check=True)
    return [read_tensors(folder / "read_back.st") for folder in folders]


def mixed(gk):
    model = plain_model(gk, "qwen3_moe")
    gk.convert_model(model, format="int4", skip=["self_attn"], verbose=False)
    gk.convert_model(model, format="nvfp4", skip=["o_proj", "q_proj"], verbose=False)
    gk.convert_model(model, format="int8", skip=["o_proj"], verbose=False)
    return model


def test_the_libraries_read_what_we_write(gk, tmp_path):
    models = {f"{k}-{n}": converted(gk, k, n) for k in ("llama", "qwen3_moe") for n in NEW}
    models |= {"gpt_oss-mxfp4": converted(gk, "gpt_oss", "mxfp4"), "mixed": mixed(gk)}
    for label, model in models.items():
        model.save_pretrained(tmp_path / label)
        method = "bitsandbytes" if "nf4" in label else "compressed-tensors"
        assert config_of(tmp_path / label)["quantization_config"]["quant_method"] == method
    results = read_by_the_library([tmp_path / label for label in models])
    for (label, model), theirs in zip(models.items(), results, strict=True):
        for key, weight in gk.dequantize_model(model.float()).state_dict().items():
            assert reference.relative_error(theirs[key], weight) < 4e-3, (label, key)


@pytest.mark.parametrize("name", ["int4", "nf4", "mxfp4", "nvfp4"])
def test_scales_lie_as_the_products_read_them_fastest(gk, name, tmp_path):
    model = converted(gk, "qwen3_moe", name)
    model.save_pretrained(tmp_path)
    for each in (model, copy.deepcopy(model).half(), load(gk, tmp_path)):
        for module in quantised(gk, each).values():
            scale = getattr(module, f"{module.MATRICES[0]}_scale")
            assert scale.stride(-1 if name == "nvfp4" else -2) == 1


def test_formats_mix(gk, tmp_path):
    model = mixed(gk)
    gk.convert_model(model, verbose=False)
    assert isinstance(model.model.layers[0].self_attn.o_proj, gk.FP8Linear)
    model.save_pretrained(tmp_path)
    assert len(config_of(tmp_path)["quantization_config"]["config_groups"]) == 4
    ids = tokens("cpu")
    assert torch.equal(logits_of(load(gk, tmp_path, dtype=BF16), ids), logits_of(model, ids))


def test_nf4_does_not_mix(gk):
    model = plain_model(gk, "llama")
    gk.convert_model(model, format="nf4", skip=["mlp"], verbose=False)
    with pytest.raises(ValueError, match="NF4 beside another format"):
        gk.convert_model(model, format="int4", verbose=False)
    assert len(quantised(gk, model)) == 4


def test_projections_that_engines_fuse_share_a_global_scale(gk, tmp_path):
    converted(gk, "qwen3_moe", "nvfp4").save_pretrained(tmp_path)
    scales = {k: float(v) for k, v in stored(tmp_path).items() if k.endswith("global_scale")}
    assert len({v for k, v in scales.items() if k.split(".")[-2][0] in "qkv"}) == 1
    assert len({v for k, v in scales.items() if "experts.1." in k and "down" not in k}) == 1
    assert len(set(scales.values())) > 4


def test_rows_that_are_no_whole_groups_stay_plain(gk):
    model = torch.nn.Sequential(torch.nn.Linear(96, 40), torch.nn.Linear(40, 8))
    report = gk.convert_model(model, format="int4", verbose=False)
    assert report == (["0"], {"1": "rows of 40 are not whole groups of int4"})
    assert model[0].weight_scale.shape == (40, 3)
    assert isinstance(gk.dequantize_model(model)[0].weight, torch.nn.Parameter)


@pytest.mark.parametrize("name", NEW)
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
def test_zero_and_tiny_weights(gk, device, name, dtype):
    layer = torch.nn.Linear(128, 8, bias=False, device=device, dtype=dtype)
    with torch.no_grad():
        layer.weight[0], layer.weight[1] = 0, 1e-7
    gk.convert_model(layer, verbose=False, **FORMATS[name][0])
    weight = gk.dequantize_model(layer).weight
    assert not weight[0].any() and weight[1].abs().max() < 1e-6 and weight.isfinite().all()


def test_a_part_of_a_loaded_model_saves_on_its_own(gk, tmp_path):
    for name in ("gptq-int4-moe", "ct-w4a16-actorder", "bnb-nf4-double"):
        backbone, ids = load(gk, name).model, expected(name)["input_ids"]
        backbone.save_pretrained(tmp_path / name)
        again = load(gk, tmp_path / name, auto="AutoModel")
        torch.testing.assert_close(again(ids).last_hidden_state, backbone(ids).last_hidden_state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int3"}, "format is 'int3'"),
        ({"format": "nf4", "block_size": None}, "goes with format 'fp8' only"),
        ({"format": "nf4", "group_size": 64}, "goes with format 'int4' only"),
        ({"format": "int4", "group_size": 100}, "group_size is 100"),
    ],
)
def test_bad_arguments(gk, options, message):
    with pytest.raises(ValueError, match=message):
        gk.convert_model(torch.nn.Linear(64, 64), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("name", FORMATS)
def test_the_peak_is_the_model_and_one_plain_module(gk, kind, name, tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "moe_intermediate_size": 1024}
    with torch.device("cuda"):
        plain = small_model(kind, "cuda", **sizes)
    plain.save_pretrained(tmp_path / "plain")
    largest = max(sum(p.nbytes for p in m.parameters(recurse=False)) for m in plain.modules())

    def loaded(folder, **options):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        model = load(gk, tmp_path / folder, "cuda", dtype="auto", **options)
        gc.collect()
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= largest
        return model

    loaded("plain", **FORMATS[name][0]).save_pretrained(tmp_path / "quantised")
    loaded("quantised")
