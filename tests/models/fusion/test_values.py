"""A fused model writes what its own modules would."""

import copy

import pytest
import torch

from ...support.data import BF16, F16, F32
from ...support.reference import relative_error
from ..support import smollm_folder, transformers
from .support import (
    ARCHITECTURES,
    assert_like_its_own_loop,
    fused_and_not,
    fused_steps,
    logits_along,
    model_of,
    prompts,
    vary_vectors,
    with_logits,
)

FORMATS = [None, "fp8", "int8", "int4", "nf4", "mxfp4", "nvfp4"]
VARIANTS = [
    *((kind, {}) for kind in ARCHITECTURES),
    ("qwen3_moe", {"num_experts_per_tok": 2, "norm_topk_prob": True, "mlp_only_layers": [1]}),
    ("mixtral", {"num_experts_per_tok": 2}),
    ("gpt_oss", {"num_experts_per_tok": 2}),
    ("deepseek_v3", {"n_routed_experts": 8, "n_group": 4, "num_experts_per_tok": 3}),
    ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}),
    ("deepseek_v3", {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
]


@pytest.mark.parametrize(("kind", "changes"), VARIANTS, ids=str)
def test_fp32_agrees_with_float64(gk, data, kind, changes):
    fused, unfused = fused_and_not(gk, model_of(kind, data.device, F32, **changes))
    assert_like_its_own_loop(gk, fused, unfused.double(), prompts(data.device), 2e-5)


def assert_as_accurate(gk, model, inputs):
    """As the unfused model, both against float64 on the weights' values."""
    fused, unfused = fused_and_not(gk, model)
    exact = copy.deepcopy(model)
    gk.dequantize_model(exact)
    with fused_steps(gk) as steps:
        result = with_logits(fused, inputs, 8)
    assert len(steps) == 7
    theirs, expected = (
        logits_along(each, inputs, result.sequences) for each in (unfused, exact.double())
    )
    error = relative_error(theirs[:, 1:], expected[:, 1:])
    assert relative_error(torch.stack(result.logits[1:], 1), expected[:, 1:]) <= 1.3 * error < 0.3


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_every_format(gk, data, kind, format):
    model = model_of(kind, data.device)
    if format:
        gk.convert_model(model, format=format, verbose=False)
    assert_as_accurate(gk, model, prompts(data.device))


@pytest.mark.parametrize("block_size", [None, (1, None), (64, 64), (1, 32), (128, 128)], ids=str)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_blocks_that_end_within_a_layer(gk, data, block_size, dtype):
    model = model_of("qwen3", data.device, dtype, head_dim=48, intermediate_size=320)
    gk.convert_model(model, block_size=block_size, verbose=False)
    assert_as_accurate(gk, model, prompts(data.device, [5] * 6))


def test_a_cache_that_grows_and_a_mask_with_holes(gk, data):
    model = model_of(
        "gemma3_text", data.device, F32, hidden_size=32, head_dim=8, sliding_window=600
    )
    inputs = prompts(data.device, [200, 150])
    inputs["attention_mask"][0, 50:60] = 0
    assert_like_its_own_loop(gk, *fused_and_not(gk, model), inputs, 2e-5, tokens=620)


def test_gemma_with_an_image(gk, data):
    text = model_of("gemma3_text").config.to_dict() | {"final_logit_softcapping": None}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    config = transformers().Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=255
    )
    model = vary_vectors(transformers().Gemma3ForConditionalGeneration(config)).to(data.device, F32)
    ids = data.put(torch.tensor([[5, 255, 255, 255, 255, 9, 4]]))
    inputs = {"input_ids": ids, "pixel_values": data.normal((1, 3, 16, 16), F32)}
    inputs["token_type_ids"] = (ids == 255).long()
    assert_like_its_own_loop(gk, *fused_and_not(gk, model), inputs, 2e-5)


@pytest.mark.parametrize(
    ("format", "dtype", "tolerance"), [(None, F32, 1e-4), ("int4", BF16, 0.03)]
)
def test_a_real_model(gk, format, dtype, tolerance):
    auto, folder = transformers().AutoModelForCausalLM, smollm_folder()
    tokenizer = transformers().AutoTokenizer.from_pretrained(folder)
    inputs = dict(tokenizer("The capital city of France is", return_tensors="pt"))
    fused, unfused = (
        gk.from_pretrained(auto, folder, format=format, dtype=dtype, **options)
        for options in ({}, {"fuse": False})
    )
    result = assert_like_its_own_loop(gk, fused, unfused, inputs, tolerance, tokens=6)
    assert "Paris" in tokenizer.decode(result.sequences[0])
    with fused_steps(gk) as steps:
        unfused.generate(**inputs, max_new_tokens=2)
    assert not steps
