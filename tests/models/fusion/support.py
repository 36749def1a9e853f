"""Small models of each architecture, and a comparison of a fused model's text with its own."""

import contextlib
import copy

import pytest
import torch
from torch import nn

from ...support.data import BF16
from ...support.reference import relative_error
from ..support import VOCABULARY, transformers

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.05,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
_MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
# Tokens take most experts, so that one changed choice does not swamp the rounding error.
ARCHITECTURES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
    "mistral": {"sliding_window": 5},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen3_moe": {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 4},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 4, "intermediate_size": 128},
    "gemma3_text": _MIXED | {"final_logit_softcapping": 3.0},
    "gpt_oss": _MIXED
    | {"intermediate_size": 160, "num_local_experts": 4, "num_experts_per_tok": 4},
    "deepseek_v3": {
        "moe_intermediate_size": 128,
        "n_routed_experts": 4,
        "num_experts_per_tok": 4,
        "n_group": 2,
        "topk_group": 2,
        "first_k_dense_replace": 1,
        "q_lora_rank": 128,
        "kv_lora_rank": 128,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
        "num_key_value_heads": 4,
        "head_dim": 16,
    },
}


def vary_vectors(model):
    """Norms start as ones and biases as zeros, which would hide a mix-up."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def model_of(kind, device="cpu", dtype=BF16, **changes):
    config = transformers().AutoConfig.for_model(
        kind, **_COMMON | ARCHITECTURES.get(kind, {}) | changes
    )
    auto = transformers().AutoModelForCausalLM
    return vary_vectors(auto.from_config(config, dtype=dtype, experts_implementation="eager")).to(
        device
    )


def fused_and_not(gk, model):
    fused = copy.deepcopy(model)
    report = gk.fuse_model(fused, verbose=False)
    assert report.changed and not report.left_alone, report
    return fused, model


def prompts(device, lengths=(9, 4, 7)):
    """Padded on the left."""
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    ids = torch.randint(1, VOCABULARY, mask.shape) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


@contextlib.contextmanager
def counted(owner, name):
    """A list that grows with each call."""
    calls, original = [], getattr(owner, name)

    def counting(*arguments, **options):
        calls.append(None)
        return original(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, counting)
        yield calls


def fused_steps(gk):
    return counted(gk._models.fusion.decoding.Decoder, "advance")


def with_logits(model, inputs, tokens=10, **options):
    return model.generate(
        **inputs, max_new_tokens=tokens, return_dict_in_generate=True, output_logits=True, **options
    )


def logits_along(model, inputs, text, **options):
    """Those of `generate`, when it is made to write this text."""
    start = inputs["input_ids"].shape[1]

    def force(ids, scores):
        return nn.functional.one_hot(text[:, ids.shape[1]], scores.shape[1]).float()

    result = with_logits(model, inputs, text.shape[1] - start, logits_processor=[force], **options)
    return torch.stack(result.logits, 1)


def assert_like_its_own_loop(gk, fused, unfused, inputs, tolerance, tokens=10, **options):
    """The logits agree, and each token is the unfused model's or nearly ties with that."""
    with fused_steps(gk) as steps:
        result = with_logits(fused, inputs, tokens, **options)
    assert len(steps) == tokens - 1
    ours, theirs = torch.stack(result.logits, 1), logits_along(unfused, inputs, result.sequences)
    assert relative_error(ours, theirs) <= tolerance
    chosen = theirs.gather(2, result.sequences[:, -tokens:, None])[..., 0]
    assert (theirs.amax(2) - chosen <= 8 * tolerance * theirs.std(2)).all()
    return result
