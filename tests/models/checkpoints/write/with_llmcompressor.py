"""Writes the ct-* samples: llmcompressor 0.15.0, compressed-tensors 0.20.1, transformers 5.21.0."""

import functools
from unittest import mock

import torch
from common import CALIBRATION, each, stored, write_expected
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4 import base as nvfp4
from compressed_tensors.offload import remove_dispatch
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)


def group(preset, targets=("Linear",), inputs=None, **weights):
    """A preset with some settings changed. `inputs=False` leaves the activations plain."""
    scheme = preset_name_to_scheme(preset, list(targets)).model_dump()
    scheme["weights"] |= weights
    if inputs is not None:
        scheme["input_activations"] = inputs or None
    return scheme


def sample(*groups, ignore=("lm_head", r"re:.*\.gate$"), **settings):
    groups = [group(g) if isinstance(g, str) else g for g in groups]
    config_groups = {f"group_{index}": g for index, g in enumerate(groups)}
    return {"config_groups": config_groups, "ignore": list(ignore), **settings}


WIDE = {"intermediate_size": 256}
NEMOTRON = {"model_type": "nemotron_h"}
STATIC = {"num_bits": 8, "strategy": "tensor", "observer": "static_minmax"}
SAMPLES = {
    "ct-fp8-dynamic": sample("FP8_DYNAMIC"),
    "ct-fp8-static": sample("FP8"),
    "ct-fp8-block": sample("FP8_BLOCK", model=WIDE),
    "ct-fp8-weights": sample(group("FP8_DYNAMIC", inputs=False)),
    "ct-fp8-kv-cache": sample("FP8", kv_cache_scheme=STATIC | {"type": "float"}),
    "ct-fp8-phi3": sample("FP8", model={"model_type": "phi3"}),
    "ct-w8a8": sample("W8A8"),
    "ct-w8a8-static": sample(group("W8A8", inputs=STATIC)),
    "ct-w8a8-static-asym": sample(group("W8A8", inputs=STATIC | {"symmetric": False})),
    "ct-w8a16": sample(group("W8A16", group_size=64)),
    "ct-w4a16": sample("W4A16", model=WIDE),
    "ct-w4a16-asym": sample(group("W4A16_ASYM", group_size=32)),
    "ct-w4a16-channel": sample(group("W4A16", strategy="channel", group_size=None)),
    "ct-w4a16-lm-head": sample(group("W4A16", group_size=64), ignore=()),
    "ct-w4a16-tied": sample("W4A16", model={"tie_word_embeddings": True}),
    "ct-w4a16-sharded": sample("W4A16", max_shard_size="30KB"),
    "ct-w4a8": sample(group("W4A8", group_size=64)),
    "ct-w4afp8": sample("W4AFP8"),
    "ct-nvfp4": sample("NVFP4"),
    "ct-nvfp4a16": sample("NVFP4A16"),
    "ct-mxfp4": sample("MXFP4"),
    "ct-mixed": sample(
        group("FP8_DYNAMIC", ["re:.*self_attn.*_proj$"]),
        group("NVFP4A16", ["re:.*(gate|up)_proj$"]),
        group("W4A16", ["model.layers.0.mlp.down_proj"], group_size=64),
        ignore=["lm_head", "re:.*o_proj$"],
    ),
    "ct-fp8-dynamic-moe": sample("FP8_DYNAMIC"),
    "ct-w4a16-mixtral-moe": sample(group("W4A16", group_size=32), model={"model_type": "mixtral"}),
    "ct-fp8-block-moe": sample("FP8_BLOCK", model={"moe_intermediate_size": 128}),
    "ct-w8a8-moe": sample("W8A8"),
    "ct-w4a16-moe": sample(group("W4A16", group_size=64)),
    "ct-nvfp4-moe": sample("NVFP4"),
    "ct-mxfp4-moe": sample("MXFP4A16"),
    "ct-fp8-nemotron-moe": sample("FP8", model=NEMOTRON),
    "ct-nvfp4-nemotron-moe": sample("NVFP4", model=NEMOTRON),
}


def dequantize(tensors, name, scheme):
    """The library's result has the type of the scales."""
    state = {
        key.removeprefix(f"{name}."): tensor.float() if tensor.is_floating_point() else tensor
        for key, tensor in tensors.items()
        if key.startswith(f"{name}.")
    }
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(state, scheme)["weight"]


def plain_name(name):
    """This release saves Mixtral's experts under names that the plain model does not have."""
    if "block_sparse_moe" not in name:
        return name
    return name.replace("gate_proj", "w1").replace("down_proj", "w2").replace("up_proj", "w3")


def main():
    for folder, source, settings in each(SAMPLES):
        max_shard_size = settings.pop("max_shard_size", "1GB")
        model_type = AutoConfig.from_pretrained(source).model_type
        stacking = get_checkpoint_conversion_mapping(model_type)
        with load_quantizable_moe():
            model = AutoModelForCausalLM.from_pretrained(source)
        batches = torch.utils.data.DataLoader([{"input_ids": row} for row in CALIBRATION])
        recipe = QuantizationModifier(**settings)
        oneshot(
            model=model, recipe=recipe, dataset=batches, processor=mock.Mock(), pipeline="basic"
        )
        model.save_pretrained(folder, max_shard_size=max_shard_size)
        if stacking:  # load_quantizable_moe replaces it for the whole process
            register_checkpoint_conversion_mapping(model_type, stacking, overwrite=True)

        schemes = {
            name: module.quantization_scheme
            for name, module in model.named_modules()
            if hasattr(module, "weight_scale")
        }
        first = next(iter(schemes.values()))  # for modules that have another name on disk
        tensors = stored(folder)
        names = [key.rpartition(".")[0] for key in tensors if key.endswith(".weight_scale")]
        inputs = first.input_activations
        remove_dispatch(model)
        for module in model.modules():
            if hasattr(module, "k_scale"):
                module.quantization_enabled = False
        unpack = functools.partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)  # not bf16
        with mock.patch.object(nvfp4, "unpack_fp4_from_uint8", unpack):
            weights = {name: dequantize(tensors, name, schemes.get(name, first)) for name in names}
            quantized = model.float() if inputs and inputs.num_bits == 8 else None
            replacements = {f"{plain_name(name)}.weight": w for name, w in weights.items()}
            write_expected(folder, source, weights, quantized, replacements)


if __name__ == "__main__":
    main()
