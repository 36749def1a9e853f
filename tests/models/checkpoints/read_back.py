"""Reads a checkpoint as someone would who has its own library, but not this package.

Plain transformers loads it on the CPU, with compressed-tensors or bitsandbytes. Its folder gets
read_back.st: the state dict of the plain fp32 model with the dequantised weights.
"""

import argparse
import functools
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

# Plain activations and a plain cache do not need these.
UNUSED = (".input_scale", ".input_global_scale", ".input_zero_point", ".k_scale", ".v_scale")


def stored(checkpoint):
    files = Path(checkpoint).glob("model*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def load(checkpoint):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        checkpoint,
        dtype=torch.float32,
        device_map="cpu",
        use_kernels=False,
        output_loading_info=True,
    )
    report["unexpected_keys"] = [k for k in report["unexpected_keys"] if not k.endswith(UNUSED)]
    if problems := {kind: sorted(keys) for kind, keys in report.items() if keys}:
        sys.exit(f"error: transformers did not load all of {checkpoint}: {problems}")
    return model


def fp4_in_fp32():
    """compressed-tensors dequantises to the type of its unpacked values, bf16 by default."""
    from compressed_tensors.compressors.nvfp4 import base

    unpack = functools.partial(base.unpack_fp4_from_uint8, dtype=torch.float32)
    return mock.patch.object(base, "unpack_fp4_from_uint8", unpack)


def read_compressed_tensors(checkpoint):
    with fp4_in_fp32():
        model = load(checkpoint)
        model.hf_quantizer.compressor.decompress_model(model)
    return model.state_dict()


def convert_compressed_tensors(checkpoint, plain_config):
    from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer

    tensors = {k: v.float() if v.is_floating_point() else v for k, v in stored(checkpoint).items()}
    # With no model at hand, it would take embeddings and routers for linear layers.
    modules = (name.removesuffix(".weight") for name in tensors if name.endswith(".weight"))
    plain = [module for module in modules if f"{module}.weight_scale" not in tensors]
    with fp4_in_fp32():
        tensors = CompressedTensorsDequantizer(checkpoint, plain, torch.float32).process(tensors)
    with tempfile.TemporaryDirectory() as folder:
        save_file({k: v.contiguous() for k, v in tensors.items()}, f"{folder}/model.safetensors")
        plain_config.save_pretrained(folder)
        return load(folder).state_dict()


def read_bitsandbytes(checkpoint):
    from bitsandbytes.functional import dequantize_4bit

    model = load(checkpoint)
    state = model.state_dict()
    for name, parameter in model.named_parameters():
        if (quant_state := getattr(parameter, "quant_state", None)) is not None:
            quant_state.dtype = torch.float32
            state[name] = dequantize_4bit(parameter.data, quant_state)
    return state


def is_beyond_transformers(checkpoint):
    """Release 5.27 refuses experts in int8, and silently drops NVFP4 experts' global scales."""
    experts = {name: t for name, t in stored(checkpoint).items() if ".experts." in name}
    return any("global_scale" in name or t.dtype == torch.int8 for name, t in experts.items())


@torch.no_grad()
def read_back(checkpoint, out):
    sys.path.append(str(Path(sys.prefix, "dequantizers")))  # see requirements-dequantizers.txt
    sys.modules["kernels"] = None  # or bitsandbytes would ask the Hub for a kernel
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(checkpoint)
    method = vars(config).pop("quantization_config", {}).get("quant_method")
    if is_beyond_transformers(checkpoint):
        state = convert_compressed_tensors(checkpoint, config)
    elif method == "compressed-tensors":
        state = read_compressed_tensors(checkpoint)
    elif method == "bitsandbytes":
        state = read_bitsandbytes(checkpoint)
    else:  # without a GPU, transformers dequantises its own formats
        state = load(checkpoint).state_dict()

    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.load_state_dict({name: state[name] for name in model.state_dict()})
    save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="+")
    for checkpoint in parser.parse_args().checkpoints:
        read_back(checkpoint, Path(checkpoint, "read_back.st"))
