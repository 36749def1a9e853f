"""Real checkpoints differ in small ways, which must load alike; and broken ones must be named."""

import json
import re

import pytest
import torch

from ..support import transformers
from .support import (
    FOLDER,
    assert_same_tensors,
    changed_copy,
    config_of,
    expected,
    load,
    logit_error,
    logits_of,
    quantised,
    stored,
)

LAYER = "model.layers.0"


def assert_loads_alike(gk, name, folder, device="cpu"):
    ids = expected(name)["input_ids"]
    model, info = load(gk, folder, device, output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(logits_of(model, ids), logits_of(load(gk, name, device), ids))
    return model


def shouted(fields):
    for key, value in fields.items():
        if isinstance(value, dict):
            shouted(value)
        elif key in ("quant_method", "version", "format", "checkpoint_format", "strategy", "type"):
            fields[key] = value and value.upper()
        elif key.endswith(("quant_type", "scheme", "algo")) and value:
            fields[key] = value.swapcase()


@pytest.mark.parametrize(
    "name", ["awq-gemm", "gptq-int4-v2", "bnb-nf4", "ct-mixed", "modelopt-mixed-moe", "fp8-static"]
)
def test_letter_case(gk, name, tmp_path):
    assert_loads_alike(gk, name, changed_copy(name, tmp_path, settings=shouted))


@pytest.mark.parametrize(
    "name", ["gptq-dynamic", "gptq-int4-desc-act", "modelopt-nvfp4", "awq-gemm"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_only_beside_the_config(gk, name, encoding, tmp_path):
    folder = changed_copy(name, tmp_path, config=lambda fields: fields.pop("quantization_config"))
    if name == "awq-gemm":
        old = {"w_bit": 4, "q_group_size": 128, "zero_point": True, "version": "GEMM"}
        (folder / "quant_config.json").write_text(json.dumps(old))
    (sidecar,) = folder.glob("*quant*config.json")
    sidecar.write_text(sidecar.read_text(), encoding, newline="\r\n")
    assert_loads_alike(gk, name, folder).save_pretrained(tmp_path / "saved")
    (tmp_path / "saved" / sidecar.name).unlink(missing_ok=True)
    assert_loads_alike(gk, name, tmp_path / "saved")


def test_a_plain_model_ignores_an_inherited_file(gk, tmp_path):
    load(gk, "gptq-int4").save_pretrained(tmp_path)
    gk.dequantize_model(load(gk, "gptq-int4")).save_pretrained(tmp_path)
    assert (tmp_path / "quantize_config.json").exists()
    assert logit_error(load(gk, tmp_path), "gptq-int4") < 1e-5


def without(pattern):
    def change(state):
        keys = [key for key in state if re.search(pattern, key)]
        assert keys
        for key in keys:
            del state[key]

    return change


def with_early_extras(state):
    for key in [key for key in state if key.endswith("scales")]:
        state[key.replace("scales", "bias")] = torch.zeros_like(state[key][0])


def flattening_scales(state):
    state |= {key: scale.flatten() for key, scale in state.items() if key.endswith("scale")}


def with_unset_order(state):
    for key in [key for key in state if key.endswith("weight_shape")]:
        state[key.replace("shape", "g_idx")] = torch.full((state[key][1],), -1, dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gptq-int4", without("g_idx")),
        ("gptq-int4-moe", without("g_idx")),
        ("gptq-int4", with_early_extras),
        ("ct-w4a16", without("weight_shape")),
        ("ct-w4a16", with_unset_order),
        ("ct-fp8-dynamic-moe", flattening_scales),
    ],
)
def test_optional_tensors(gk, name, change, tmp_path):
    folder = changed_copy(name, tmp_path, tensors=change)
    assert_loads_alike(gk, name, folder)
    load(gk, folder, dtype="auto").save_pretrained(tmp_path / "saved")
    assert_same_tensors(stored(tmp_path / "saved"), stored(folder))


def test_a_pickled_state_dict(gk, tmp_path):
    folder = changed_copy("awq-gemm", tmp_path)
    torch.save(stored(folder), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_loads_alike(gk, "awq-gemm", folder)


def fusing(fused, *parts):
    def change(state):
        for key in [key for key in state if f".{parts[0]}." in key]:
            tensors = [state.pop(key.replace(parts[0], part)) for part in parts]
            if key.endswith("weight_shape"):
                whole = torch.tensor([sum(shape[0] for shape in tensors), tensors[0][1]])
            elif key.endswith("g_idx"):
                whole = tensors[0]
            else:
                whole = torch.cat(tensors, int(key.endswith(("qweight", "qzeros", "scales"))))
            state[key.replace(parts[0], fused)] = whole

    return change


@pytest.mark.parametrize(
    "name",
    [
        "gptq-int4-qwen2",
        "gptq-int4-desc-act",
        "awq-gemm-moe",
        "ct-w4a16-asym",
        "ct-fp8-dynamic-moe",
    ],
)
def test_fused_projections(gk, device, name, tmp_path):
    def change(state):
        fusing("qkv_proj", "q_proj", "k_proj", "v_proj")(state)
        fusing("gate_up_proj", "gate_proj", "up_proj")(state)

    folder = changed_copy(name, tmp_path, tensors=change)
    model = assert_loads_alike(gk, name, folder, device)
    assert quantised(gk, model).keys() == quantised(gk, load(gk, name)).keys()
    model.save_pretrained(tmp_path / "saved")
    assert stored(tmp_path / "saved").keys() == stored(folder).keys()
    assert_loads_alike(gk, name, tmp_path / "saved", device)


@pytest.mark.parametrize(
    "name",
    ["gptq-int4-desc-act", "awq-gemm", "bnb-nf4-double", "ct-nvfp4", "ct-w4a8", "fp8-tensor"],
)
def test_separate_projections_in_a_model_that_fuses_them(gk, device, name, tmp_path):
    def as_phi3(config):
        config |= {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"]}
        config.pop("rope_scaling", None)

    folder = changed_copy(name, tmp_path, config=as_phi3)
    model, ids = load(gk, folder, device), expected(name)["input_ids"]
    assert len(quantised(gk, model)) == 4
    torch.testing.assert_close(
        logits_of(model, ids), logits_of(load(gk, name, device), ids), atol=2e-4, rtol=0
    )
    load(gk, folder, device, dtype="auto").save_pretrained(tmp_path / "saved")
    assert_same_tensors(stored(tmp_path / "saved"), stored(folder))


def test_experts_of_which_one_is_plain_are_dequantised_with_a_warning(gk, tmp_path):
    stem = f"{LAYER}.mlp.experts.2.down_proj"

    def change(state):
        state[f"{stem}.weight"] = state[f"{stem}.weight"].float() * state.pop(
            f"{stem}.weight_scale"
        )

    folder = changed_copy(
        "ct-w8a8-moe", tmp_path, change, lambda settings: settings["ignore"].append(stem)
    )
    with pytest.warns(UserWarning, match="experts: its parts are stored in different formats"):
        model = load(gk, folder)
    model.save_pretrained(tmp_path / "saved")
    for each in (model, load(gk, tmp_path / "saved")):
        assert logit_error(gk.dequantize_model(each), "ct-w8a8-moe") < 1e-5


def setting(**changes):
    return lambda settings: settings.update(changes)


def of_weights(**changes):
    return lambda settings: settings["config_groups"]["group_0"]["weights"].update(changes)


def adding(key):
    return lambda state: state.update({key: torch.ones(128)})


HADAMARD = {"config_groups": {"R": {"type": "hadamard", "apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq-int4", setting(bits=3), "gptq with bits 3"),
        ("gptq-int4", setting(checkpoint_format="marlin"), "checkpoint_format 'marlin'"),
        ("gptq-int4", setting(dynamic={"+:.*mlp.*": {"bits": 2}}), "bits 2"),
        ("awq-gemm", setting(version="gemv"), "awq with version 'gemv'"),
        ("awq-gemm", setting(quant_method="hqq"), "quant_method 'hqq'"),
        ("bnb-nf4", setting(load_in_8bit=True), "load_in_8bit"),
        ("modelopt-fp8", setting(quant_algo="INT4_AWQ"), "quant_algo 'INT4_AWQ'"),
        ("ct-w4a16", of_weights(num_bits=3), "3-bit int"),
        ("ct-w4a16", setting(sparsity_config={"format": "sparse-bitmask"}), "sparse-bitmask"),
        ("ct-w4a16", setting(transform_config=HADAMARD), "online hadamard"),
    ],
)
def test_a_scheme_that_we_cannot_run_is_named_first(gk, name, change, message, tmp_path):
    folder = changed_copy(name, tmp_path, settings=change)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message):
        load(gk, folder)


@pytest.mark.parametrize(
    ("name", "tensors", "settings", "message"),
    [
        ("gptq-int4", None, setting(bits=8), r"_proj\.qweight has shape"),
        ("gptq-int4", None, setting(group_size=16), r"_proj\.qzeros has shape"),
        ("gptq-int4", None, setting(dynamic={"-:.*mlp.*": {}}), r"qweight is quantised, but"),
        ("gptq-int4-desc-act", without("o_proj.g_idx"), None, r"lacks .*o_proj\.g_idx"),
        ("gptq-int4", without("up_proj.qweight"), None, r"lacks .*up_proj\.qweight"),
        ("gptq-int4", without("up_proj"), None, r"no tensor for .*up_proj\.weight"),
        ("gptq-int4-moe", without(r"experts\.2\.up_proj"), None, "part 2 of 2 of expert 2"),
        ("awq-gemm", None, setting(quant_method="gptq"), r"qweight has shape"),
        ("awq-gemm", adding(f"{LAYER}.mlp.act.scales"), None, r"act\.scales has no place"),
        ("awq-gemm", adding(f"{LAYER}.mlp.up_proj.bias"), None, r"up_proj\.bias is not zero"),
        ("bnb-nf4", None, setting(bnb_4bit_quant_type="fp4"), r"lacks .*bitsandbytes__fp4"),
        ("bnb-nf4-double", None, setting(bnb_4bit_use_double_quant=False), r"absmax has dtype"),
        ("ct-w4a16", None, of_weights(symmetric=False), r"lacks .*weight_zero_point"),
        ("ct-w4a16-asym", None, of_weights(symmetric=True), r"weight_zero_point is not zero"),
        ("ct-w4a16", None, of_weights(group_size=32), r"weight_scale has shape"),
        ("ct-w4a16", None, setting(ignore=["re:.*o_proj"]), r"o_proj\.weight_packed is quantised"),
        ("ct-mixed", None, setting(ignore=[]), r"_proj\.weight is plain"),
        ("ct-w8a8", None, of_weights(type="float"), r"weight has dtype torch.int8"),
        ("ct-fp8-static", without("k_proj.input_scale"), None, r"lacks .*k_proj\.input_scale"),
        ("fp8-block", without("v_proj.weight_scale"), None, r"lacks .*v_proj\.weight_scale_inv"),
        ("fp8-block", None, setting(weight_block_size=[64, 64]), r"weight_scale_inv has shape"),
        ("modelopt-nvfp4", adding(f"{LAYER}.mlp.up_proj.pre_quant_scale"), None, "pre_quant_scale"),
        ("mxfp4-gpt-oss-moe", without("down_proj_scales"), None, r"lacks .*down_proj_scales"),
        ("ct-w4a16", None, dict.clear, r"weight_packed is quantised, but the config has no"),
    ],
)
def test_a_contradiction_names_the_tensor(gk, name, tensors, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(gk, changed_copy(name, tmp_path, tensors, settings))


def test_settings_beside_plain_weights(gk, tmp_path):
    model = gk.dequantize_model(load(gk, "gptq-int4"))
    model.config.quantization_config = config_of(FOLDER / "gptq-int4")["quantization_config"]
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"_proj\.weight and all else is plain"):
        load(gk, tmp_path)


@pytest.mark.parametrize(
    ("length", "message"), [(-1, r"ends inside model\.\S+"), (100, "truncated"), (0, "truncated")]
)
@pytest.mark.parametrize("has_dtype", [True, False])
def test_a_truncated_file(gk, length, message, has_dtype, tmp_path):
    folder = changed_copy("ct-w4a16", tmp_path, config=lambda c: has_dtype or c.pop("dtype"))
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(ValueError, match=message) as caught:
        load(gk, folder, dtype="auto")
    assert str(file) in str(caught.value)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"format": "int3"}, ValueError, "format is 'int3'"),
        ({"format": "int4"}, ValueError, "already quantised"),
        ({"group_size": 64}, ValueError, "go with format"),
        ({"quantization_config": {}}, TypeError, "takes no quantization_config"),
    ],
)
def test_bad_arguments(gk, options, error, message):
    with pytest.raises(error, match=message):
        load(gk, "gptq-int4", **options)


def test_swapped_arguments(gk):
    with pytest.raises(TypeError, match="must be a class of transformers"):
        gk.from_pretrained("folder", transformers().AutoModelForCausalLM)
