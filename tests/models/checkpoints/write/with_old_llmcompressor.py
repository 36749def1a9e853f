"""Writes what later releases cannot: column groups, and Mixtral's own names for its experts.

llmcompressor 0.8.1, compressed-tensors 0.12.2, transformers 4.56.2.
"""

from unittest import mock

import torch
from common import CALIBRATION, each, stored, write_expected
from compressed_tensors.compressors import BaseCompressor
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from transformers import AutoModelForCausalLM

ORDERED = {"num_bits": 4, "strategy": "group", "group_size": 32, "actorder": "group"}
SAMPLES = {
    "ct-w4a16-actorder": {
        "recipe": GPTQModifier(
            config_groups={"group_0": {"targets": ["Linear"], "weights": ORDERED}},
            ignore=["lm_head"],
            actorder="group",
        )
    },
    "ct-fp8-static-mixtral-moe": {
        "recipe": QuantizationModifier(scheme="FP8", ignore=["lm_head", r"re:.*\.gate$"]),
        "model": {"model_type": "mixtral"},
    },
}


def dequantize(tensors, name, scheme):
    """The library's result has the type of the scales."""
    state = {
        key.removeprefix(f"{name}."): tensor.float() if tensor.is_floating_point() else tensor
        for key, tensor in tensors.items()
        if key.startswith(f"{name}.")
    }
    return BaseCompressor.load_from_registry(scheme.format).decompress_weight(state, scheme.weights)


def main():
    for folder, source, settings in each(SAMPLES):
        model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
        rows = {"input_ids": CALIBRATION, "attention_mask": torch.ones_like(CALIBRATION)}
        oneshot(
            model=model,
            recipe=settings["recipe"],
            dataset=Dataset.from_dict(rows),
            processor=mock.Mock(),
            shuffle_calibration_samples=False,
            pipeline="basic",
        )
        model.save_pretrained(folder)

        tensors, weights = stored(folder), {}
        for name, module in model.float().named_modules():
            if scheme := getattr(module, "quantization_scheme", None):
                weights[name] = dequantize(tensors, name, scheme)
                module.weight = torch.nn.Parameter(weights[name])
        write_expected(folder, source, weights, model if "-fp8" in folder.name else None)


if __name__ == "__main__":
    main()
