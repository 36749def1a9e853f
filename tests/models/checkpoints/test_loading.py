"""`from_pretrained` on checkpoints that other libraries wrote."""

import copy
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tools.manifest import ROOT

from ...support import reference
from ...support.data import BF16
from ..support import transformers
from .support import (
    FOLDER,
    SAMPLES,
    assert_same_tensors,
    config_of,
    expected,
    load,
    logit_error,
    logits_of,
    matrix_named,
    probe,
    quantised,
    quantizes_inputs,
    stored,
)

pytestmark = pytest.mark.filterwarnings("ignore:these modules were dequantised")

# Where the library's forward quantises inputs as the products do.
AS_THE_LIBRARY = [
    *("ct-fp8-block", "ct-fp8-block-moe", "ct-fp8-dynamic", "ct-fp8-kv-cache", "ct-fp8-phi3"),
    *("ct-fp8-static", "ct-mixed", "ct-w8a8-static", "modelopt-fp8", "modelopt-fp8-kv-cache"),
]
# Its router is quantised, and transformers' routers take only plain weights.
WITH_QUANTISED_ROUTER = "bnb-nf4-v4-moe"
# transformers wrote it with the scales in a stack, and we write them as public checkpoints do.
WITH_STACKED_SCALES = "fp8-block-stacked-scales-moe"
VARIED = [
    "gptq-int4-desc-act",
    "ct-nvfp4-moe",
    "ct-w8a8-moe",
    "mxfp4-gpt-oss-moe",
    "bnb-nf4-double",
]


def input_rounding(module, matrix):
    """How the docs say that this module rounds the rows which meet a matrix, in float64."""
    codes, scale = getattr(module, matrix), getattr(module, f"{matrix}_scale")
    static = getattr(module, "activation_scale", None)

    def rounded(x):
        if codes.dtype == torch.uint8:
            return x
        if static is not None:
            fixed = static.cpu().double()
            return reference.saturate(x / fixed, codes.dtype).double() * fixed
        block = 1, reference.block_of(codes.shape[-1], scale.shape[-1])
        return reference.real(reference.quantize(x.float(), codes.dtype, block=block))

    return rounded


def treating_inputs_alike(gk, model):
    """A plain float64 model, whose weights the probes vouch for, with those inputs rounded."""
    plain = gk.dequantize_model(copy.deepcopy(model)).cpu().double()
    for name, module in quantised(gk, model).items():
        twin = plain.get_submodule(name)
        first, *rest = (input_rounding(module, matrix) for matrix in module.MATRICES)
        if not rest:
            twin.register_forward_pre_hook(lambda _, inputs, f=first: f(inputs[0]))
            continue

        def experts(x, ids, weights, twin=twin, first=first, second=rest[0]):
            up = twin.gate_up_proj if twin.has_gate else twin.up_proj
            inner = (twin._apply_gate if twin.has_gate else twin.act_fn)(first(x) @ up.mT)
            outputs = second(inner) @ twin.down_proj.mT
            return (outputs[ids, torch.arange(len(x))[:, None]] * weights[..., None]).sum(1)

        twin.forward = experts
    return plain


@pytest.mark.parametrize("name", SAMPLES)
def test_weights_are_those_of_the_library(gk, device, name):
    model, info = load(gk, name, device, output_loading_info=True)
    assert not any(info.values())
    probes = {key[:-6]: v for key, v in expected(name).items() if key.endswith(".probe")}
    stems = {stem.split(".experts.")[0] for stem in probes}
    assert len(quantised(gk, model)) == len(stems) - (name == WITH_QUANTISED_ROUTER)
    assert {t.device.type for t in model.state_dict().values()} == {device}

    assert gk.dequantize_model(model) is model
    assert not quantised(gk, model) and not hasattr(model.config, "quantization_config")
    for stem, wanted in probes.items():
        assert reference.relative_error(probe(matrix_named(model, stem)), wanted) < 3e-7, stem
    assert logit_error(model, name) < 1e-5


@pytest.mark.parametrize("name", SAMPLES)
def test_logits(gk, device, name):
    model, ids = load(gk, name, device), expected(name)["input_ids"]
    if quantizes_inputs(gk, model):
        wanted = logits_of(treating_inputs_alike(gk, model), ids)
        noise = reference.relative_error(wanted, expected(name)["logits"])
        assert 0.005 < noise < 0.1
        # Hopper's FP8 sums are short, and a last bit can change how the next input is rounded.
        bound = 0.6 if device == "cuda" else 0.15
        assert reference.relative_error(logits_of(model, ids), wanted) < bound * noise
    else:
        is_in_16_bits = device == "cuda" and name.endswith("moe")
        assert logit_error(model, name) < (1e-2 if is_in_16_bits else 1e-5)
        assert logit_error(load(gk, name, device, dtype=BF16), name) < 2.5e-2
        assert logit_error(load(gk, name, device, dtype=torch.float16), name) < 4e-3


@pytest.mark.parametrize("name", AS_THE_LIBRARY)
def test_logits_with_the_librarys_activations(gk, name):
    assert logit_error(load(gk, name), name, "quantized_logits") < 1e-5


@pytest.mark.parametrize("name", SAMPLES)
def test_a_loaded_model_keeps_its_layout(gk, device, name, tmp_path):
    model = load(gk, name, device, dtype="auto")
    model.save_pretrained(tmp_path)
    assert_same_tensors(load(gk, tmp_path, dtype="auto").state_dict(), model.state_dict())
    saved, settings = stored(tmp_path), config_of(tmp_path)["quantization_config"]
    if name == WITH_QUANTISED_ROUTER:
        assert {"lm_head", "model.layers.0.mlp.gate"} <= set(settings["llm_int8_skip_modules"])
        assert saved["model.layers.0.mlp.gate.weight"].shape == (4, 128)
    elif name == WITH_STACKED_SCALES:
        assert "model.layers.0.mlp.experts.3.up_proj.weight_scale_inv" in saved
    else:
        original = stored(FOLDER / name)
        cast = {key: t.to(model.dtype) for key, t in original.items() if key.endswith("proj.bias")}
        # Some releases of transformers keep Nemotron-H's router in fp32.
        cast |= {k: t.to(saved[k].dtype) for k, t in original.items() if "mixer.gate.weight" in k}
        assert_same_tensors(saved, original | cast)
        assert settings == config_of(FOLDER / name)["quantization_config"]
    for sidecar in ("quantize_config.json", "hf_quant_config.json"):
        assert (tmp_path / sidecar).exists() == (FOLDER / name / sidecar).exists()


def test_no_quantising_library_is_imported():
    transformers()
    names = ["awq-gemm", "bnb-nf4", "ct-w4a16-moe", "gptq-int4", "modelopt-nvfp4", "fp8-block"]
    script = f"""
import sys
for library in ("compressed_tensors", "bitsandbytes", "gptqmodel", "awq", "modelopt", "optimum"):
    sys.modules[library] = None
from tests.models.checkpoints.support import load
from tools.load import load_package
for name in {names}:
    load(load_package(), name)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize("name", VARIED)
def test_it_is_an_ordinary_model(gk, device, name, tmp_path):
    model, ids = load(gk, name, dtype=BF16).to(device), expected(name)["input_ids"]
    wanted = logits_of(model, ids)
    codes = {k: t.clone() for k, t in model.state_dict().items() if t.itemsize == 1 or "scale" in k}

    torch.save(model, stream := io.BytesIO())
    assert b"._models" not in stream.getvalue()
    unpickled = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    filled = load(gk, name, device, dtype=BF16)
    for tensor in filled.state_dict(keep_vars=True).values():
        tensor.data.view(torch.uint8 if tensor.itemsize == 1 else tensor.dtype).zero_()
    filled.load_state_dict(model.state_dict())
    for other in (copy.deepcopy(model), unpickled, pickle.loads(pickle.dumps(model)), filled):
        assert torch.equal(logits_of(other, ids), wanted)
    unpickled.save_pretrained(tmp_path)
    assert torch.equal(logits_of(load(gk, tmp_path, device, dtype=BF16), ids), wanted)

    for dtype in (torch.float16, torch.float32):
        assert reference.relative_error(logits_of(model.to(dtype), ids), wanted) < 0.06
        assert model.dtype == dtype
        assert all(tensor.is_contiguous() for tensor in model.state_dict().values())
        assert_same_tensors({key: model.state_dict()[key] for key in codes}, codes)
    with torch.autocast(device, BF16):
        assert reference.relative_error(logits_of(model, ids), wanted) < 0.06
    tokens = model.generate(ids.to(device), max_new_tokens=3, min_new_tokens=3, do_sample=False)
    assert tokens.shape == (1, 19)


@pytest.mark.compile
@pytest.mark.parametrize("name", ["ct-nvfp4-moe", "ct-mixed"])
def test_it_compiles_as_one_graph(gk, device, name):
    # While compiling, transformers gives SDPA a mask, and so another kernel.
    model = load(gk, name, device, dtype=BF16, attn_implementation="eager")
    ids = expected(name)["input_ids"].to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad():
        for part in (ids, ids[:, :5]):
            assert torch.equal(compiled(part, use_cache=False).logits, model(part).logits)


@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.parametrize("name", ["ct-nvfp4-moe", "ct-w4a16-tied", "gptq-int4-qwen2", "fp8-block"])
def test_offloading(gk, device, name, place, tmp_path):
    main = 0 if device == "cuda" else "cpu"
    parts = ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
    device_map = dict.fromkeys(parts, main) | {"model.layers": place}
    model = load(gk, name, device_map=device_map, offload_folder=tmp_path / "offloaded")
    ids = expected(name)["input_ids"]
    wanted = logits_of(load(gk, name, device), ids)
    assert torch.equal(logits_of(model, ids), wanted)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits_of(load(gk, tmp_path / "saved", device), ids), wanted)


def test_an_automatic_map_counts_the_quantised_size(gk, tmp_path):
    size = sum(t.nbytes for t in load(gk, "ct-w4a16").state_dict().values())
    assert 3 * size < sum(t.nbytes for t in gk.dequantize_model(load(gk, "ct-w4a16")).parameters())
    options = {"max_memory": {"cpu": 2 * size}, "offload_folder": tmp_path}
    model = load(gk, "ct-w4a16", device_map="auto", **options)
    assert not any(parameter.is_meta for parameter in model.parameters())


@pytest.mark.gpu
@pytest.mark.parametrize("name", VARIED)
def test_the_default_device_and_another_stream(gk, name, tmp_path):
    with torch.device("cuda"), torch.cuda.stream(torch.cuda.Stream()):
        model = load(gk, name, None)
        model.save_pretrained(tmp_path)
    torch.cuda.synchronize()
    assert model.device.type == "cuda"
    assert_same_tensors(model.state_dict(), load(gk, tmp_path).state_dict())


def test_runs_of_bytes_cross_buffers_and_files(gk, device, monkeypatch, tmp_path):
    upload = sys.modules[f"{gk.__name__}._models.checkpoints.upload"]
    monkeypatch.setattr(upload, "_PINNED_BYTES", 64)
    contents = {str(tmp_path / name): os.urandom(400) for name in "ab"}
    for path, data in contents.items():
        Path(path).write_bytes(data)
    a, b = contents
    runs = [
        upload.Run(*run) for run in [(a, 3, 64), (b, 0, 10), (a, 100, 300), (b, 7, 0), (b, 9, 5)]
    ]
    wanted = b"".join(contents[path][start : start + size] for path, start, size in runs)
    assert bytes(upload.uploaded(runs, device).tolist()) == wanted
    with pytest.raises(ValueError, match="was truncated"):
        upload.uploaded([upload.Run(a, 390, 11)], device)


def test_tied_weights_stay_tied(gk):
    model = load(gk, "ct-w4a16-tied")
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("name", ["gptq-int4-moe", "ct-w4a16-lm-head"])
def test_other_classes_and_arguments(gk, name, tmp_path):
    ids, whole = expected(name)["input_ids"], load(gk, name)
    hidden = whole.model(ids).last_hidden_state
    backbone = load(gk, name, auto="AutoModel", attn_implementation="eager")
    assert backbone.config._attn_implementation == "eager"
    torch.testing.assert_close(backbone(ids).last_hidden_state, hidden, atol=1e-5, rtol=1e-4)

    classifier = load(gk, name, auto="AutoModelForSequenceClassification", num_labels=3)
    assert classifier.score.weight.requires_grad
    classifier.save_pretrained(tmp_path)
    again = load(gk, tmp_path, auto=type(classifier).__name__)
    assert torch.equal(again(ids).logits, classifier(ids).logits)
    assert again(ids).logits.shape == (1, 3)


def test_other_scales_than_the_layout_holds_are_refused(gk, tmp_path):
    model = load(gk, "modelopt-nvfp4")
    model.model.layers[0].mlp.up_proj.weight_global_scale.mul_(2)
    with pytest.raises(ValueError, match=r"up_proj.weight has other scales"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
