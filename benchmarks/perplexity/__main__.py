"""Prints a small model's perplexity in each format, beside that of the format's own library."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tools.load import load_package

from . import MODEL, perplexity, references, text_digest

ARGUMENTS: dict[str, dict[str, Any]] = {
    "fp8-block": {"format": "fp8"},
    "fp8-channel": {"format": "fp8", "block_size": (1, None)},
    **{name: {"format": name} for name in ("int8", "int4", "nf4", "mxfp4", "nvfp4")},
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("--schemes", nargs="+", choices=ARGUMENTS, default=list(ARGUMENTS))
    parser.add_argument("--device", default="cpu")
    options, gk, record = parser.parse_args(), load_package(), references()
    if record["text_digest"] != text_digest():
        sys.exit("error: this Python has another text; run benchmarks.perplexity.libraries first")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    print("| Format | MB | Perplexity | The library's | Ours over it |\n|---|---|---|---|---|")
    for name in ("bf16", *options.schemes):
        model = gk.from_pretrained(
            AutoModelForCausalLM,
            MODEL,
            dtype=torch.bfloat16,
            device_map=options.device,
            **ARGUMENTS.get(name, {}),
        )
        size, recorded = model.get_memory_footprint() / 1e6, record["schemes"][name]
        ours = perplexity(model.float(), tokenizer)
        theirs = recorded.get("weights_and_activations", recorded["weights"])
        print(
            f"| {name} | {size:.0f} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.3f} |", flush=True
        )


if __name__ == "__main__":
    main()
