"""Writes the fp8-* and mxfp4-* samples: transformers 5.27.1.

Its FP8 writer needs no GPU but checks for one, so the check is turned off. Three samples are
assembled here instead, and dequantised by the library:

  fp8-block-moe      the library's codes, with scales for each expert as in DeepSeek's and Qwen's
                     checkpoints; its writer splits the experts but leaves their scales stacked
  fp8-static         the library has no calibration
  mxfp4-gpt-oss-moe  that writer needs Triton
"""

import json
import shutil
from pathlib import Path
from unittest import mock

import torch
from common import CALIBRATION, each, stored, write_expected
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

WHOLE_BLOCKS = {"num_key_value_heads": 4}  # the writer passes over a matrix with a partial block
SAMPLES = {
    "fp8-block": {"model": WHOLE_BLOCKS | {"intermediate_size": 256}},
    "fp8-block-moe": {"model": WHOLE_BLOCKS | {"moe_intermediate_size": 128}},
    "fp8-block-stacked-scales-moe": {"model": WHOLE_BLOCKS | {"moe_intermediate_size": 128}},
    "fp8-tensor": {"weight_block_size": None},
    "fp8-static": {"model": {"model_type": "mistral"}},
    "mxfp4-gpt-oss-moe": {"model": {"model_type": "gpt_oss"}},
}


def assemble(folder, source, tensors, quantization_config):
    config = json.loads(Path(source, "config.json").read_text())
    config["quantization_config"] = quantization_config
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    shutil.copy(Path(source, "generation_config.json"), folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_fp8(folder, source, settings):
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        AutoModelForCausalLM.from_pretrained(
            source, quantization_config=FineGrainedFP8Config(**settings), device_map="cpu"
        ).save_pretrained(folder)


def assemble_block_fp8(folder, source):
    config = FineGrainedFP8Config(modules_to_not_convert=["lm_head", "model.layers.0.mlp.gate"])
    tensors = stored(source)
    matrices = {key: tensor for key, tensor in tensors.items() if key.endswith("_proj.weight")}
    tensors |= Fp8Quantize(FineGrainedFP8HfQuantizer(config)).convert(matrices)
    assemble(folder, source, tensors, config.to_dict())


@torch.no_grad()
def assemble_static_fp8(folder, source):
    """With the names and shapes of FP8Linear's parameters: one scale each for weight and input."""
    model, tensors = AutoModelForCausalLM.from_pretrained(source), stored(source)
    for name, layer in model.named_modules():
        if name.endswith("_proj"):

            def quantize(layer, inputs, name=name):
                scale = layer.weight.abs().max() / 448
                codes = (layer.weight.float() / scale).clamp(-448, 448)
                tensors[f"{name}.weight"] = codes.to(torch.float8_e4m3fn)
                tensors[f"{name}.weight_scale_inv"] = scale
                tensors[f"{name}.activation_scale"] = inputs[0].abs().max() / 448

            layer.register_forward_pre_hook(quantize)
    model(CALIBRATION)
    config = FineGrainedFP8Config("static", None, modules_to_not_convert=["lm_head"])
    assemble(folder, source, tensors, config.to_dict())


def scales_of(tensors, key):
    if f"{key}_scale_inv" in tensors:
        return tensors[f"{key}_scale_inv"]
    experts, index, part, _ = key.rsplit(".", 3)
    if part == "down_proj":
        return tensors[f"{experts}.down_proj_scale_inv"][int(index)]
    gate, up = tensors[f"{experts}.gate_up_proj_scale_inv"][int(index)].chunk(2)
    return gate if part == "gate_proj" else up


def expect_fp8(folder, source):
    tensors, dequantize = stored(folder), Fp8Dequantize(None)._dequantize_one
    weights = {
        key.removesuffix(".weight"): dequantize(codes, scales_of(tensors, key), torch.float32)
        for key, codes in tensors.items()
        if codes.dtype == torch.float8_e4m3fn
    }
    write_expected(folder, source, weights)


def assemble_mxfp4(folder, source):
    tensors, replacements = stored(source), {}
    for name in [key for key in tensors if key.endswith("_proj")]:
        blocks = tensors.pop(name).mT.float().unflatten(-1, (-1, 32))
        exponents = (blocks.abs().amax(-1) / 6).log2().ceil()
        distances = (blocks / exponents.exp2()[..., None])[..., None] - torch.tensor(FP4_VALUES)
        codes = distances.abs().argmin(-1).to(torch.uint8).contiguous()
        packed = tensors[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        scales = tensors[f"{name}_scales"] = (exponents + 127).to(torch.uint8).contiguous()
        replacements[name] = convert_moe_packed_tensors(packed, scales, dtype=torch.float32)
    plain = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    assemble(folder, source, tensors, {"modules_to_not_convert": plain, "quant_method": "mxfp4"})
    weights = {name: weight.mT for name, weight in replacements.items()}
    write_expected(folder, source, weights, replacements=replacements)


def main():
    for folder, source, settings in each(SAMPLES):
        if folder.name.startswith("mxfp4"):
            assemble_mxfp4(folder, source)
            continue
        if folder.name == "fp8-static":
            assemble_static_fp8(folder, source)
        elif folder.name == "fp8-block-moe":
            assemble_block_fp8(folder, source)
        else:
            write_fp8(folder, source, settings)
        expect_fp8(folder, source)


if __name__ == "__main__":
    main()
