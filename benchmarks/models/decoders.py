"""transformers' decoder layers with random weights, in each contender's form."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations import finegrained_fp8

from tests.support.reference import relative_error

from ..peers import guarded
from ..results import OURS
from ..timing import Contender
from .cases import BLOCK, Model, Step

# FP8 rounding, with the changes of routing that follow from it, gives about a third of this.
_TOLERANCE = 0.3


def config_of(case: Model, layers: int, words: int) -> Any:
    sizes = {
        "vocab_size": words,
        "hidden_size": case.hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": case.heads,
        "num_key_value_heads": case.kv_heads,
        "head_dim": case.head_size,
    }
    if case.experts:
        routing = {"num_experts": case.experts, "num_experts_per_tok": case.top_k}
        return transformers.Qwen3MoeConfig(
            moe_intermediate_size=case.inner, norm_topk_prob=True, **routing, **sizes
        )
    return transformers.Qwen3Config(intermediate_size=case.inner, **sizes)


def plain_model(case: Model, layers: int, device: str) -> Any:
    config = config_of(case, layers, 128)
    with torch.device(device):
        return transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()


def fp8_models(gk: Any, plain: Any) -> tuple[Any, Any]:
    """Two models of transformers' FP8 modules on the same weights. The first one is patched."""
    converted = copy.deepcopy(plain)
    gk.convert_model(converted, verbose=False)
    settings = transformers.FineGrainedFP8Config(weight_block_size=BLOCK)
    ours, theirs = (
        finegrained_fp8.replace_with_fp8_linear(copy.deepcopy(plain), None, settings)
        for _ in range(2)
    )
    for model in (ours, theirs):
        model.load_state_dict(converted.state_dict(), assign=True)
    report = gk.patch_model(ours, verbose=False)
    if set(report.left_alone.values()) != {"not quantised"}:
        raise RuntimeError(str(report))
    return ours, theirs


class _FullCache:
    """A static cache whose last place takes the new token, so that attention needs no mask."""

    def __init__(self, case: Model, step: Step, layers: int, device: str) -> None:
        shape = (layers, 2, step.batch, case.kv_heads, step.context, case.head_size)
        memory = torch.randn(shape, dtype=torch.bfloat16, device=device)
        self._layers = [(keys, values) for keys, values in memory]

    def update(
        self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        for stored, new in zip(self._layers[layer], (keys, values), strict=True):
            stored[:, :, -1:] = new
        return self._layers[layer]


class Workload:
    """One step of one model. Each call has other tokens, and so other experts."""

    def __init__(self, plain: Any, case: Model, step: Step, calls: int) -> None:
        device = str(plain.device)
        shape = (calls, step.batch, step.length, case.hidden)
        self._inputs = torch.randn(shape, dtype=torch.bfloat16, device=device).unbind()
        positions = torch.arange(step.length, device=device) + max(0, step.context - 1)
        self._rotation = plain.rotary_emb(self._inputs[0], positions[None])
        self._cache = _FullCache(case, step, len(plain.layers), device) if step.context else None
        self._plain = plain
        # Batching gathers a copy of an expert for each slot, which only decoding can afford.
        self._experts = ["grouped_mm"]
        self._experts += ["batched_mm"] if case.experts and step.context else []
        plain.config._experts_implementation = "eager"
        self._expected = self._run(plain, 0).double() - self._inputs[0]

    def _run(self, model: Any, call: int) -> Tensor:
        hidden = self._inputs[call]
        for layer in model.layers:
            hidden = layer(hidden, None, None, self._cache, position_embeddings=self._rotation)
        return hidden

    def _check(self, result: Tensor) -> float:
        """Of what the layers add, since the input passes through them unchanged."""
        error = relative_error(result.double() - self._inputs[0], self._expected)
        if not error <= _TOLERANCE:
            raise AssertionError(f"wrong result: relative error {error:.2f} against bf16")
        return error

    def _contender(self, model: Any, experts: str, kernels: Callable[[], Any] | None) -> Contender:
        package = kernels and kernels()
        functions = package and finegrained_fp8.FineGrainedFP8(
            package.matmul_2d, package.matmul_batched, package.matmul_grouped
        )

        def run(call: int) -> Tensor:
            model.config._experts_implementation_internal = experts
            finegrained_fp8._FINEGRAINED_FP8 = functions
            return self._run(model, call)

        return Contender(run, self._check)

    def contenders(
        self, gk: Any, ours: Any, theirs: Any, triton: Callable[[], Any]
    ) -> dict[str, Contender]:
        contenders = {OURS: Contender(lambda call: self._run(ours, call), self._check)}
        others = {
            "bf16": (self._plain, None),
            "Triton": (theirs, triton),
            "stand-in": (theirs, lambda: gk),
        }
        for name, (model, kernels) in others.items():
            for experts in self._experts:
                build = functools.partial(self._contender, model, experts, kernels)
                contenders[f"{name}/{experts}"] = guarded(build)
        return contenders
