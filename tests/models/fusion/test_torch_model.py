"""A fused model stays a torch model, and what is not recognised is left alone."""

import copy
import gc
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from ...packaging.support import need_modules
from ...support.checks import assert_same_bits
from ...support.data import F16, F32
from ..support import transformers
from .support import assert_like_its_own_loop, fused_and_not, fused_steps, model_of, prompts

EXACT, ROUNDED = 2e-5, 0.08


def quantised_pair(gk, device, format="fp8"):
    model = model_of("qwen3", device, attention_bias=True)
    gk.convert_model(model, format=format, verbose=False)
    return fused_and_not(gk, model)


def follow_each_other(*modules):
    return all(
        a.weight.data_ptr() + a.weight.nbytes == b.weight.data_ptr()
        for a, b in itertools.pairwise(modules)
    )


@pytest.mark.parametrize("format", ["fp8", "int8", "int4", "nvfp4"])
def test_joined_weights_save_as_before(gk, data, format, tmp_path):
    from safetensors.torch import load_file, save_model

    fused, unfused = quantised_pair(gk, data.device, format)
    attention, network = fused.model.layers[1].self_attn, fused.model.layers[1].mlp
    assert follow_each_other(attention.q_proj, attention.k_proj, attention.v_proj)
    assert follow_each_other(network.gate_proj, network.up_proj)
    assert list(fused.state_dict()) == list(unfused.state_dict())
    assert_same_bits(fused.state_dict(), unfused.state_dict())
    save_model(fused, tmp_path / "whole.safetensors")
    assert load_file(tmp_path / "whole.safetensors").keys() == unfused.state_dict().keys()
    fused.save_pretrained(tmp_path / "saved")
    loaded = gk.from_pretrained(transformers().AutoModelForCausalLM, tmp_path / "saved")
    for model in (loaded.to(data.device), copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert_like_its_own_loop(gk, model, unfused, prompts(data.device), ROUNDED, 4)
        network = model.model.layers[1].mlp
        assert follow_each_other(network.gate_proj, network.up_proj)


def test_nothing_holds_replaced_weights(gk, data):
    fused, _ = quantised_pair(gk, data.device)
    fused.generate(**prompts(data.device), max_new_tokens=4)
    joined = StorageWeakRef(fused.model.layers[0].mlp.up_proj.weight.untyped_storage().whole)
    gk.dequantize_model(fused)
    gc.collect()
    assert joined.expired()


def test_weights_that_others_hold_stay_where_they_are(gk, data):
    unfused = model_of("llama", data.device)
    gk.convert_model(unfused, format="int8", verbose=False)
    held = (fused := copy.deepcopy(unfused)).state_dict()
    gk.fuse_model(fused, verbose=False)
    for state in (held, unfused.state_dict()):
        state["model.layers.0.self_attn.v_proj.weight"].neg_()
    assert_like_its_own_loop(gk, fused, unfused, prompts(data.device), ROUNDED, 4)


CHANGES = {
    "in place": lambda gk, model: model.model.layers[0].self_attn.v_proj.weight.data.neg_(),
    "a new parameter": lambda gk, model: setattr(
        up := model.model.layers[1].mlp.up_proj, "weight", nn.Parameter(-up.weight.data)
    ),
    "a number": lambda gk, model: setattr(model.model.layers[0].self_attn, "scaling", -0.5),
    "a state dict": lambda gk, model: model.load_state_dict(
        {k: v.flip(0) for k, v in model.state_dict().items()}
    ),
    "a cast": lambda gk, model: model.to(F16),
    "a conversion": lambda gk, model: gk.convert_model(model, format="nf4", verbose=False),
    "fewer layers": lambda gk, model: model.model.layers.pop(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_in_the_next_call(gk, data, change):
    pair, inputs = fused_and_not(gk, model_of("llama", data.device)), prompts(data.device)
    pair[0].generate(**inputs, max_new_tokens=4)
    for model in pair:
        CHANGES[change](gk, model)
    assert_like_its_own_loop(gk, *pair, inputs, 0.03, 4)


@pytest.mark.parametrize("block_size", [None, (128, 128)], ids=str)
def test_scales_that_are_copied_follow_a_change(gk, data, block_size):
    model, inputs = model_of("deepseek_v3", data.device), prompts(data.device)
    gk.convert_model(model, block_size=block_size, verbose=False)
    pair = fused_and_not(gk, model)
    pair[0].generate(**inputs, max_new_tokens=4)
    for layer in (model.model.layers[0] for model in pair):
        layer.mlp.up_proj.weight_scale_inv.data *= -1
        layer.self_attn.kv_b_proj.weight_scale_inv.data *= -1
    assert_like_its_own_loop(gk, *pair, inputs, 0.12, 4)


def test_it_trains_after_inference_mode(gk, data):
    model = model_of("llama", data.device, F32)
    inputs, pair = prompts(data.device), fused_and_not(gk, model)
    pair[0].cpu().to(data.device)
    with torch.inference_mode():
        pair[0].generate(**inputs, max_new_tokens=4)
    for model in pair:
        model.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
        torch.optim.SGD(model.parameters(), 0.5).step()
    assert_like_its_own_loop(gk, *pair, inputs, EXACT)


@pytest.mark.parametrize(
    "name",
    [
        "",
        "model",
        "lm_head",
        "model.embed_tokens",
        "model.layers.0",
        "model.layers.1.mlp.up_proj",
        "model.layers.1.self_attn",
    ],
)
def test_hooks_see_every_step(gk, data, name):
    pair, seen = fused_and_not(gk, model_of("gemma3_text", data.device, F32)), ([], [])
    inputs = prompts(data.device)
    pair[0].generate(**inputs, max_new_tokens=4)
    for model, shapes in zip(pair, seen, strict=True):

        def double(module, arguments, result, shapes=shapes):
            first = result if isinstance(result, torch.Tensor) else result[0]
            shapes.append(first.mul_(-2).shape)

        model.get_submodule(name).register_forward_hook(double)
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=9) for model in pair))
    assert seen[0] == seen[1] and len(seen[0]) == 9


@pytest.mark.parametrize("through_peft", [False, True])
def test_adapters(gk, data, through_peft):
    need_modules("peft")
    import peft

    pair, inputs = list(quantised_pair(gk, data.device, "int4")), prompts(data.device)
    plain = pair[0].generate(**inputs, max_new_tokens=6)
    for n, model in enumerate(pair):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            target_modules=["v_proj", "down_proj"],
            init_lora_weights=False,
            lora_alpha=64,
            task_type="CAUSAL_LM",
        )
        pair[n] = (
            peft.get_peft_model(model, config)
            if through_peft
            else model.add_adapter(config) or model
        )
    with fused_steps(gk) as steps:
        assert not torch.equal(pair[0].generate(**inputs, max_new_tokens=6), plain)
    assert steps
    assert_like_its_own_loop(gk, *pair, inputs, 0.03)
    if through_peft:
        assert_like_its_own_loop(gk, *(model.merge_and_unload() for model in pair), inputs, 0.03)


def subclassed(module, forward):
    module.__class__ = type("Odd", (type(module),), {"forward": forward})


ODDITIES = {
    "a scaled network": lambda layer: subclassed(
        layer.mlp, lambda self, x: 1.05 * super(type(self), self).forward(x)
    ),
    "a rare clamp": lambda layer: subclassed(
        layer.mlp, lambda self, x: super(type(self), self).forward(x).clamp(max=200)
    ),
    "another norm": lambda layer: subclassed(
        layer.input_layernorm,
        lambda self, x: self.weight * nn.functional.layer_norm(x, x.shape[-1:]),
    ),
    "another activation": lambda layer: setattr(layer.mlp, "act_fn", nn.Mish()),
    "a replaced forward": lambda layer: setattr(layer.mlp, "forward", torch.sin),
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_an_odd_layer_is_left_alone(gk, data, oddity):
    unfused = model_of("mistral", data.device, F32)
    ODDITIES[oddity](unfused.model.layers[0])
    report = gk.fuse_model(fused := copy.deepcopy(unfused), verbose=False)
    assert report.changed == ["model.layers.1"] and list(report.left_alone) == ["model.layers.0"]
    assert_like_its_own_loop(gk, fused, unfused, prompts(data.device), EXACT)


@pytest.mark.parametrize(
    ("kind", "changes", "fused_layers"),
    [
        ("granite", {"residual_multiplier": 0.9}, 0),
        ("granite", {"logits_scaling": 4.0}, 0),
        ("granite", {"embedding_multiplier": 4.0}, 0),
        ("cohere", {}, 0),
        ("helium", {}, 0),
        ("olmo2", {}, 0),
        ("phi3", {}, 0),
        ("gpt2", {}, 0),
        ("smollm3", {"no_rope_layers": [1, 0]}, 1),
    ],
    ids=str,
)
def test_other_architectures_keep_their_text(gk, data, kind, changes, fused_layers):
    unfused, inputs = model_of(kind, data.device, F32, **changes), prompts(data.device)
    report = gk.fuse_model(fused := copy.deepcopy(unfused), verbose=False)
    assert (
        len(report.changed) == fused_layers
        and all(report.left_alone.values())
        and report.left_alone
    )
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=6) for model in (fused, unfused)))


def test_skip_and_bad_arguments(gk, data, capsys):
    unfused = model_of("qwen3", data.device, F32)
    report = gk.fuse_model(fused := copy.deepcopy(unfused), skip=["layers.1.mlp"])
    assert report == (["model.layers.0"], {"model.layers.1": "named in skip"})
    assert "named in skip" in capsys.readouterr().err
    assert_like_its_own_loop(gk, fused, unfused, prompts(data.device), EXACT)
    assert not gk.fuse_model(nn.Linear(2, 2), verbose=False).changed
    with pytest.raises(ValueError, match="skip"):
        gk.fuse_model(fused, skip=["nowhere"])
    with pytest.raises(TypeError, match="model"):
        gk.fuse_model("qwen")
