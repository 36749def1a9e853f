"""Writes samples/ with compressed-tensors 0.12.2; later releases drop its 2:4 layout.

Beside each checkpoint, expected.safetensors has the fp32 matrices that went into the compressor.
"""

from pathlib import Path

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.config import Sparse24BitMaskConfig
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": False}
SAMPLES = {"bf16": None, "fp8": "FP8_DYNAMIC", "int8": "W8A8"}
DENSE = "model.layers.0.self_attn.o_proj"


@torch.no_grad()
def write(folder, preset):
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", **SIZES, **HEADS, initializer_range=0.2)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if preset:
        settings = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
        apply_quantization_config(model, settings)
    expected = {}
    for name, module in model.named_modules():
        if not name.endswith("_proj"):
            continue
        weight = module.weight
        if name != DENSE:
            groups = weight.view(-1, 4)
            groups.scatter_(1, torch.rand(groups.shape).argsort()[:, :2], 0)
            groups[::7] = 0  # so that the mask also keeps zeros
        if preset:
            # Powers of two, with which the library's arithmetic in bf16 rounds nothing.
            scale = 2.0 ** -torch.randint(5, 8, module.weight_scale.shape)
            module.weight_scale.copy_(scale)
            weight.copy_(fake_quantize(weight, scale, None, module.quantization_scheme.weights))
        expected[name] = weight.float().clone()

    sparsity = Sparse24BitMaskConfig(targets=["Linear"], ignore=["lm_head", DENSE])
    compressor = ModelCompressor.from_pretrained_model(model, sparsity)
    compressor.compress_model(model)
    model.config.save_pretrained(folder)
    compressor.update_config(folder)
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    save_file(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    for name, preset in SAMPLES.items():
        write(Path(__file__).parent / "samples" / name, preset)
