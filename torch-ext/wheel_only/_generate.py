"""Streams a model's answer to a prompt, and then prints its speed and memory."""

# Only the pip package has this file, since a Hub kernel may not import transformers.

from __future__ import annotations

import argparse
import resource
import sys
import time
from typing import Any

import torch

import gemm_kernels as gk

try:
    import accelerate  # noqa: F401
    import transformers
except ModuleNotFoundError as missing:
    sys.exit(f"error: generate needs {missing.name}; install the extra gemm-kernels[generate]")

_FORMATS = ("fp8", "int8", "int4", "nf4", "mxfp4", "nvfp4")
_OURS = (gk.FP8Linear, gk.FP8Experts, gk.QuantizedLinear, gk.QuantizedExperts)


class _TimedStreamer(transformers.TextStreamer):  # type: ignore[misc]
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []  # of the prompt, and then of each token

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m gemm_kernels generate", description=__doc__)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--format", choices=_FORMATS, help="quantise a plain model as it loads")
    parser.add_argument("--max-new-tokens", type=int, default=128, metavar="N")
    parser.add_argument("--temperature", type=float, default=0, help="default: 0, which is greedy")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--device", default="auto", help="cpu or cuda:N; default: every GPU")
    options = parser.parse_args(arguments)
    if options.max_new_tokens < 1 or not options.temperature >= 0 or not options.prompt:
        parser.error("needs a prompt, at least one new token, and a temperature of 0 or more")
    return options


def _inputs(tokenizer: Any, options: argparse.Namespace) -> Any:
    if options.raw or not tokenizer.chat_template:
        return tokenizer(options.prompt, return_tensors="pt", return_token_type_ids=False)
    turns = [{"role": "user", "content": options.prompt}]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")


def _speed(times: list[float]) -> str:
    count, first = len(times) - 1, f"the first after {times[1] - times[0]:.2f} s"
    if count == 1:
        return f"1 token, {first}"
    rate = (count - 1) / (times[-1] - times[1])
    return f"{count} tokens, {first}, then {rate:.1f} tokens per second"


def _memory(model: Any) -> str:
    weights = f"{model.get_memory_footprint() / 1e6:,.0f} MB of weights"
    if model.device.type == "cpu":
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return f"{weights}, {peak / 1e6:,.0f} MB at the peak for the whole process, on the CPU"
    peak = sum(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count())))
    card = torch.cuda.get_device_name(model.device)
    return f"{weights}, {peak / 1e6:,.0f} MB at the peak, on {card}"


def main(arguments: list[str]) -> None:
    options = _parse(arguments)
    # Without a GPU, an automatic map would move a large model to the disk.
    device = "cpu" if options.device == "auto" and not torch.cuda.is_available() else options.device
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = gk.from_pretrained(
            transformers.AutoModelForCausalLM,
            options.model,
            format=options.format,
            device_map=device,
        )
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    if not any(isinstance(module, _OURS) for module in model.modules()):
        print(
            "No layer is quantised, so torch runs them all; --format changes that.", file=sys.stderr
        )
    sampling = {"temperature": options.temperature} if options.temperature else {}
    streamer = _TimedStreamer(tokenizer)
    model.generate(
        **_inputs(tokenizer, options).to(model.device),
        max_new_tokens=options.max_new_tokens,
        do_sample=bool(sampling),
        streamer=streamer,
        **sampling,
    )
    print("", _speed(streamer.times), _memory(model), sep="\n")
