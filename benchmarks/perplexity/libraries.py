"""Records the perplexity of each library's own round-to-nearest in references.json.

    python -m benchmarks.perplexity.libraries [SCHEME ...]

Needs llmcompressor and bitsandbytes. They quantise the bf16 model, all but lm_head, and dequantise
it to fp32. `weights` leaves the activations plain; `weights_and_activations` rounds them too.
"""

from __future__ import annotations

import functools
import json
import platform
import sys
import tempfile
from importlib.metadata import version
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from . import MODEL, REFERENCES, perplexity, references, text_digest

PRESETS: dict[str, tuple[str, dict[str, int]]] = {
    "fp8-block": ("FP8_BLOCK", {}),
    "fp8-channel": ("FP8_DYNAMIC", {}),
    "int8": ("W8A8", {}),
    "int4": ("W4A16", {"group_size": 64}),  # 128 does not divide the hidden size, 576
    "mxfp4": ("MXFP4A16", {}),
    "nvfp4": ("NVFP4A16", {}),
}
PACKAGES = ("torch", "transformers", "llmcompressor", "compressed-tensors", "bitsandbytes")


def load(**options: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, **options)


def with_llmcompressor(scheme_name: str, tokenizer: Any) -> dict[str, Any]:
    from compressed_tensors.compressors.nvfp4 import base as nvfp4
    from compressed_tensors.offload import remove_dispatch
    from compressed_tensors.quantization import disable_quantization, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    preset, changes = PRESETS[scheme_name]
    scheme = preset_name_to_scheme(preset, ["Linear"]).model_dump()
    scheme["weights"] |= changes
    model = load()
    recipe = QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head"])
    oneshot(model=model, recipe=recipe)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)  # also compresses the model, until it next runs
    remove_dispatch(model)
    model.float()

    result: dict[str, Any] = {}
    # It cannot round activations in groups of 128, which does not divide the hidden size.
    if scheme["input_activations"] and preset != "FP8_BLOCK":
        result["weights_and_activations"] = round(perplexity(model, tokenizer), 4)
    model.apply(disable_quantization)
    unpack = functools.partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)  # not bf16
    with mock.patch.object(nvfp4, "unpack_fp4_from_uint8", unpack):
        weights = round(perplexity(model, tokenizer), 4)
    return {"weights": weights, **result}


def with_bitsandbytes(tokenizer: Any) -> dict[str, Any]:
    from bitsandbytes.functional import dequantize_4bit

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantized, model = load(quantization_config=config, device_map="cpu"), load().float()
    for name, weight in quantized.named_parameters():
        if (state := getattr(weight, "quant_state", None)) is not None:
            state.dtype = torch.float32
            model.get_parameter(name).data = dequantize_4bit(weight.data, state)
    weights = round(perplexity(model, tokenizer), 4)
    return {"weights": weights}


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    same_text = REFERENCES.exists() and references()["text_digest"] == text_digest()
    schemes = references()["schemes"] if same_text else {}
    record = {
        "model": MODEL,
        "text_digest": text_digest(),
        "versions": {"python": platform.python_version()} | {p: version(p) for p in PACKAGES},
        "schemes": schemes,
    }
    for name in sys.argv[1:] or ["bf16", *PRESETS, "nf4"]:
        if name == "bf16":
            schemes[name] = {"weights": round(perplexity(load().float(), tokenizer), 4)}
        elif name == "nf4":
            schemes[name] = with_bitsandbytes(tokenizer)
        else:
            schemes[name] = with_llmcompressor(name, tokenizer)
        print(name, schemes[name])
        REFERENCES.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
