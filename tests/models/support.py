"""Small transformers models, and their FP8 forms made without the package."""

import copy
import functools
import json
import multiprocessing
import re

import pytest
import torch
from torch import nn

from ..packaging.support import need, need_modules
from ..support import reference
from ..support.data import BF16

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 256

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
# Tokens take most experts, so that one changed choice does not swamp the rounding error.
_SETTINGS = {
    "llama": {"attention_bias": True, "intermediate_size": 320},
    "qwen3_moe": {"moe_intermediate_size": 256, "num_experts": 4, "num_experts_per_tok": 3},
    "deepseek_v3": {
        "moe_intermediate_size": 256,
        "n_routed_experts": 8,
        "num_experts_per_tok": 6,
        "n_group": 4,
        "topk_group": 3,
        "first_k_dense_replace": 1,
        "q_lora_rank": 128,
        "kv_lora_rank": 128,
        "qk_rope_head_dim": 16,  # so that one weight has a partial block, as in the real model
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
    },
    "gpt_oss": {"intermediate_size": 160, "num_local_experts": 4, "num_experts_per_tok": 4},
    "aria_text": {"moe_num_experts": 4, "moe_topk": 4},
    "jetmoe": {"num_local_experts": 2, "num_experts_per_tok": 2, "kv_channels": 64},
}


def transformers():
    need_modules("transformers")
    import transformers

    return transformers


def fp8_integration():
    transformers()
    from transformers.integrations import finegrained_fp8

    return finegrained_fp8


def small_config(kind, **changes):
    return transformers().AutoConfig.for_model(kind, **(_COMMON | _SETTINGS[kind] | changes))


def small_model(kind, device="cpu", **changes):
    config = small_config(kind, **changes)
    model = transformers().AutoModelForCausalLM.from_config(
        config, dtype=BF16, experts_implementation="eager"
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)
    return model.eval().to(device)


def run_two_ranks(function, *arguments):
    """They fork from one process, which has spent the seconds that these imports take."""
    multiprocessing.set_forkserver_preload(["transformers.models.qwen3_moe.modeling_qwen3_moe"])
    torch.multiprocessing.start_processes(function, arguments, 2, start_method="forkserver")


def tokens(device, batch=2, length=16):
    return torch.randint(VOCABULARY, (batch, length)).to(device)


@torch.no_grad()
def logits(model, ids):
    return model(ids, use_cache=False).logits


@functools.cache
def smollm_folder():
    transformers()
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except Exception as error:
        need(False, f"{SMOLLM}, which could not be downloaded: {type(error).__name__}")


def write_fp8_checkpoint(model, folder, **rounding):
    """As Qwen3's and DeepSeek-V3's are laid out, with three matrices for each expert."""
    from safetensors.torch import load_file, save_file

    model.save_pretrained(folder)
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if re.search(r"_proj\w*\.weight$", name)]:
        tensors[name], tensors[f"{name}_scale_inv"] = reference.quantize(
            tensors[name], block=(128, 128), **rounding
        )
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    (folder / "config.json").write_text(json.dumps(config))


def load_fp8(folder, device="cpu", auto="AutoModelForCausalLM", **options):
    """Without a GPU, transformers' check of the machine would make it dequantise the model."""
    quantizer = transformers().quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantizer, "validate_environment", lambda *args, **kwargs: None)
        return getattr(transformers(), auto).from_pretrained(folder, **options).to(device)


def load_dequantised(folder, device="cpu", auto="AutoModelForCausalLM"):
    """As transformers loads it where there is no GPU with FP8 units."""
    quantizer = transformers().quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer

    def find_no_gpu(self, *args, **kwargs):
        self.quantization_config.dequantize = True

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantizer, "validate_environment", find_no_gpu)
        return getattr(transformers(), auto).from_pretrained(folder).to(device)


def fp8_model(gk, how, kind, folder, device="cpu", **changes):
    """The plain model, and its "converted" or "patched" form."""
    if how == "converted":
        plain = small_model(kind, device, **changes)
        assert gk.convert_model(model := copy.deepcopy(plain), verbose=False).changed
    else:
        plain, model = loaded_fp8_model(kind, folder, device, **changes)
        assert gk.patch_model(model, verbose=False).changed
    return plain, model


def codes_and_scales(model):
    state = {key.replace("base_layer.", ""): t for key, t in model.state_dict().items()}
    return [state[key] for key in sorted(state) if state[key].itemsize == 1 or "scale_inv" in key]


def loaded_fp8_model(kind, folder, device="cpu", **changes):
    """The plain model, and its FP8 checkpoint as transformers loads it."""
    plain = small_model(kind, **changes)
    write_fp8_checkpoint(plain, folder)
    return plain.to(device), load_fp8(folder, device)


def rounded(x, block):
    """Rounded to FP8 and back, with the gradient of the identity."""
    return x.double() + (reference.real(reference.quantize(x.detach(), block=block)) - x.detach())


def _simulated_linear(module, x):
    y = rounded(x, (1, 128)) @ rounded(module.weight.detach(), (128, 128)).T
    return (y if module.bias is None else y + module.bias).to(x.dtype)


def _simulated_experts(module, x, ids, weights):
    """Every expert on every token, through the model's own gate."""

    def product(rows, name):
        stack = getattr(module, name).detach()
        y = (
            rounded(rows, (1, 128))
            @ rounded(stack.mT if module.is_transposed else stack, (128, 128)).mT
        )
        return y + getattr(module, f"{name}_bias")[:, None] if module.has_bias else y

    if module.has_gate:
        outputs = product(module._apply_gate(product(x, "gate_up_proj")), "down_proj")
    else:
        outputs = product(module.act_fn(product(x, "up_proj")), "down_proj")
    chosen = outputs[ids, torch.arange(len(x), device=x.device)[:, None]]
    return (chosen * weights[..., None]).sum(1).to(x.dtype)


def simulated_fp8(model):
    """A copy whose projections and experts round their operands to FP8, and sum in float64."""
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and "_proj" in name:
            module.forward = functools.partial(_simulated_linear, module)
        elif hasattr(module, "_apply_gate"):
            module.forward = functools.partial(_simulated_experts, module)
    return model


def assert_as_close_as_simulated(model, plain, ids):
    exact = logits(plain, ids)
    ours, simulated = (
        reference.relative_error(logits(other, ids), exact)
        for other in (model, simulated_fp8(plain))
    )
    assert 0.01 < simulated < 0.3
    assert 0.5 * simulated <= ours <= 1.2 * simulated, f"{ours:.4f} beside {simulated:.4f}"


def fill(module, **tensors):
    for name, tensor in tensors.items():
        setattr(module, name, nn.Parameter(tensor, requires_grad=tensor.is_floating_point()))
    return module


def their_linear(weight, block_size=(128, 128), groups=None, **tensors):
    """transformers' FP8Linear, or its FP8GroupedLinear, around these tensors."""
    fp8, (rows, cols) = fp8_integration(), weight[0].shape
    kind, sizes = (fp8.FP8GroupedLinear, [groups]) if groups else (fp8.FP8Linear, [])
    with torch.device("meta"):
        module = kind(cols, rows, *sizes, block_size=block_size, has_bias="bias" in tensors)
    return fill(module, weight=weight[0], weight_scale_inv=weight[1], **tensors)


def their_experts(gate_up, down, block_size=(128, 128), implementation="eager", **fields):
    """transformers' FP8Experts around these tensors, with `fields` in its config."""
    fp8, (experts, hidden, inner) = fp8_integration(), down[0].shape
    sizes = {"hidden_size": hidden, "moe_intermediate_size": inner, "num_experts": experts}
    config = small_config("qwen3_moe", **sizes, **fields)
    config._experts_implementation = implementation
    kind = fp8.FP8Experts
    if not hasattr(kind.forward, "__wrapped__"):  # transformers does this as it loads a model
        fp8.use_experts_implementation(kind, experts_interface=fp8.ALL_FP8_EXPERTS_FUNCTIONS)
    with torch.device("meta"):
        module = kind(config, block_size=block_size)
    names = ("gate_up_proj", "gate_up_proj_scale_inv", "down_proj", "down_proj_scale_inv")
    return fill(module, **dict(zip(names, (*gate_up, *down), strict=True)))
