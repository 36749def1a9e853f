"""Writes the bnb-* samples: bitsandbytes 0.50.2, transformers 5.27.1.

bnb-nf4-v4-moe is written only by transformers 4 (4.56.2), whose experts are linear layers.
"""

import torch
import transformers
from bitsandbytes.functional import QuantState, dequantize_4bit
from common import each, stored, write_expected
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

NF4 = {"bnb_4bit_quant_type": "nf4"}
DOUBLE = NF4 | {"bnb_4bit_use_double_quant": True}
SAMPLES = {
    "bnb-nf4": NF4,
    "bnb-nf4-double": DOUBLE | {"model": {"intermediate_size": 256}},
    "bnb-nf4-bf16-storage": DOUBLE | {"bnb_4bit_quant_storage": torch.bfloat16},
    "bnb-fp4": {"bnb_4bit_quant_type": "fp4"},
    "bnb-nf4-moe": DOUBLE,
}
if transformers.__version__.startswith("4."):
    SAMPLES = {"bnb-nf4-v4-moe": DOUBLE}


def dequantize(tensors, name):
    parts = {key: tensor for key, tensor in tensors.items() if key.startswith(f"{name}.weight.")}
    state = QuantState.from_dict(parts, "cpu")
    state.dtype = torch.float32
    return dequantize_4bit(tensors[f"{name}.weight"], state)


def main():
    for folder, source, settings in each(SAMPLES):
        config = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16", **settings
        )
        AutoModelForCausalLM.from_pretrained(
            source, quantization_config=config, device_map="cpu", dtype="auto"
        ).save_pretrained(folder)
        tensors = stored(folder)
        names = [key.removesuffix(".weight.absmax") for key in tensors if key.endswith(".absmax")]
        write_expected(folder, source, {name: dequantize(tensors, name) for name in names})


if __name__ == "__main__":
    main()
