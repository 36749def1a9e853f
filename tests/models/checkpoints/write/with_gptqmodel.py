"""Writes the gptq-* samples: GPTQModel 7.7.0, transformers 5.27.1.

TORCHDYNAMO_DISABLE=1 saves minutes. On a machine with two cores, set GPTQMODEL_CPU_WORKERS=2.
"""

import shutil
import tempfile
from pathlib import Path

import torch
from common import CALIBRATION, VOCABULARY, each, write_expected
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

HALF = {"dtype": torch.float16}
OVERRIDES = {
    r"-:.*\.o_proj$": {},
    r"+:.*\.down_proj$": {"bits": 8, "group_size": 32},
    r".*\.v_proj$": {"group_size": 128, "sym": False},
}
SAMPLES = {
    "gptq-int4": {"group_size": 128, "model": HALF | {"intermediate_size": 256}},
    "gptq-int4-desc-act": {"group_size": 32, "sym": False, "desc_act": True, "model": HALF},
    "gptq-int4-v2": {"sym": False, "format": "gptq_v2", "model": HALF},
    "gptq-int4-channel": {"group_size": -1, "act_group_aware": False, "model": HALF},
    "gptq-int4-qwen2": {"model": {"model_type": "qwen2"}},
    "gptq-int8": {"bits": 8, "model": HALF},
    "gptq-int8-asym": {"bits": 8, "sym": False, "model": HALF},
    "gptq-dynamic": {"dynamic": OVERRIDES, "model": HALF},
    "gptq-int4-moe": {},
}


def add_tokenizer(folder):
    """The library insists on one."""
    words = models.WordLevel({f"t{index}": index for index in range(VOCABULARY)}, "t3")
    special = {"pad_token": "t0", "bos_token": "t1", "eos_token": "t2"}
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), **special).save_pretrained(folder)


def main():
    for folder, source, settings in each(SAMPLES):
        add_tokenizer(source)
        defaults = {"bits": 4, "group_size": 64, "desc_act": False, "offload_to_disk": False}
        model = GPTQModel.load(source, QuantizeConfig(device="cpu", **defaults | settings))
        rows = [
            {"input_ids": row.tolist(), "attention_mask": [1] * len(row)} for row in CALIBRATION
        ]
        model.quantize(rows, backend=BACKEND.GPTQ_TORCH)
        with tempfile.TemporaryDirectory() as saved:
            model.save(saved)
            for pattern in (
                "model*",
                "config.json",
                "generation_config.json",
                "quantize_config.json",
            ):
                for file in Path(saved).glob(pattern):
                    shutil.copy(file, folder)
            model = GPTQModel.load(saved, device="cpu", backend=BACKEND.GPTQ_TORCH, **HALF)
            weights = {
                name: layer.float().dequantize_weight().T
                for name, layer in model.model.named_modules()
                if hasattr(layer, "qweight")
            }
        write_expected(folder, source, weights)


if __name__ == "__main__":
    main()
