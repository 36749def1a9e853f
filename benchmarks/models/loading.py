"""Times `from_pretrained` beside transformers on as many bytes of bf16, and finds its peak memory.

The checkpoints have random weights in a real model's sizes, and are read from the page cache.
"""

from __future__ import annotations

import argparse
import gc
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from tools.load import load_package

from .cases import Model, selected

BITS = {"fp8": 8, "int8": 8, "int4": 4, "nvfp4": 4, "mxfp4": 4, "nf4": 4}
AUTO = transformers.AutoModelForCausalLM
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TITLES = ["Model", "Layout", "MB", "Seconds", "bf16", "Over bf16", "Spare peak", "With `format`"]


def write_plain(case: Model, layers: int, folder: Path) -> Path:
    sizes = {"num_experts": case.experts, "num_experts_per_tok": case.top_k}
    config = transformers.AutoConfig.for_model(
        "qwen3_moe" if case.experts else "qwen3",
        vocab_size=256,
        num_hidden_layers=layers,
        hidden_size=case.hidden,
        num_attention_heads=case.heads,
        num_key_value_heads=case.kv_heads,
        head_dim=case.head_size,
        intermediate_size=case.inner,
        **({"moe_intermediate_size": case.inner, **sizes} if case.experts else {}),
    )
    with torch.device(DEVICE):
        AUTO.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def rewrite_int4(source: Path, method: str, folder: Path) -> None:
    """In GPTQ's or AWQ's layout. The codes are random, so their order does not matter."""
    state = load_file(source / "model.safetensors")
    for stem in [key.removesuffix("weight_packed") for key in state if key.endswith("_packed")]:
        words, scales, shape = (
            state.pop(f"{stem}weight_{n}") for n in ("packed", "scale", "shape")
        )
        rows, depth = shape.tolist()
        state[f"{stem}qweight"] = words.view(-1, rows if method == "gptq" else rows // 8)
        state[f"{stem}scales"] = scales.view(-1, rows).half()
        state[f"{stem}qzeros"] = torch.full((depth // 128, rows // 8), 0x77777777).int()
        if method == "gptq":
            state[f"{stem}g_idx"] = torch.arange(depth, dtype=torch.int32) // 128
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method, "bits": 4, "group_size": 128}
    folder.mkdir()
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def measured(load: Callable[[], Any]) -> tuple[Any, float, int]:
    """The model, the seconds, and the bytes that the peak on the GPU lay above what it keeps."""
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start, model = time.perf_counter(), load()
    if DEVICE == "cpu":  # which only maps the files until a weight is read
        for tensor in model.parameters():
            tensor.detach().flatten().view(torch.uint8)[::4096].sum()
        return model, time.perf_counter() - start, 0
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    gc.collect()
    return model, seconds, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def race(gk: Any, folder: Path, plain: Path, rounds: int) -> tuple[float, float, int]:
    """Medians of alternating loads. bf16's is scaled to the same bytes."""
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(measured(lambda: gk.from_pretrained(AUTO, folder, device_map=DEVICE))[1:])
        theirs.append(measured(lambda: AUTO.from_pretrained(plain, device_map=DEVICE))[1])
    seconds, peaks = zip(*ours, strict=True)
    scaled = statistics.median(theirs) * size_of(folder) / size_of(plain)
    return statistics.median(seconds), scaled, max(peaks)


def rows_for(gk: Any, case: Model, options: argparse.Namespace, root: Path) -> Iterator[list[str]]:
    layers = options.layers * (1 if case.experts else 2)
    plain = {bits: write_plain(case, layers * bits // 4, root / str(bits)) for bits in (4, 8, 16)}
    module = 2 * case.hidden * case.inner * (3 * case.experts or 1)

    def row(layout: str, bits: int, converting: int | None = None) -> list[str]:
        ours, theirs, peak = race(gk, root / layout, plain[bits], options.rounds)
        spares = [
            "" if each is None or DEVICE == "cpu" else f"{each / module:.2f}"
            for each in (peak, converting)
        ]
        times = [f"{value:.2f}" for value in (ours, theirs, ours / theirs)]
        return [case.name, layout, f"{size_of(root / layout) / 1e6:,.0f}", *times, *spares]

    for format in options.formats:
        if format == "nf4" and case.experts:  # bitsandbytes' layout has no stacked experts
            continue
        model, _, converting = measured(
            lambda f=format: gk.from_pretrained(AUTO, plain[16], format=f, device_map=DEVICE)  # type: ignore[misc]
        )
        model.save_pretrained(root / format)
        del model
        yield row(format, BITS[format], converting)
        for method in ("gptq", "awq") if format == "int4" else ():
            rewrite_int4(root / format, method, root / method)
            yield row(method, 4)
            shutil.rmtree(root / method)
        shutil.rmtree(root / format)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.models.loading", description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=BITS, default=list(BITS))
    parser.add_argument("--layers", type=int, default=1, help="of the smallest bf16 MoE checkpoint")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--smoke", action="store_true", help="tiny sizes")
    options, gk = parser.parse_args(), load_package()
    transformers.logging.disable_progress_bar()
    gc.freeze()  # so that collecting between loads is quick
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else "The CPU"
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}.\n")
    print(f"| {' | '.join(TITLES)} |\n{'|---' * len(TITLES)}|")
    for case in selected(options.smoke)[0]:
        with tempfile.TemporaryDirectory() as root:
            for cells in rows_for(gk, case, options, Path(root)):
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
