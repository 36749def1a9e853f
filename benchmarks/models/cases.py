"""The models and the steps that are timed."""

from __future__ import annotations

from dataclasses import dataclass

BLOCK = [128, 128]


@dataclass(frozen=True)
class Model:
    name: str
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    experts: int = 0
    top_k: int = 0
    head_size: int = 128
    layers: int = 2
    words: int = 151_936

    def linear_shapes(self) -> set[tuple[int, int]]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        attention = {(queries, self.hidden), (keys, self.hidden), (self.hidden, queries)}
        mlp = {(self.inner, self.hidden), (self.hidden, self.inner)}
        return attention if self.experts else attention | mlp

    def expert_shapes(self) -> list[tuple[int, int]]:
        return [(2 * self.inner, self.hidden), (self.hidden, self.inner)] if self.experts else []

    def shrunk(self) -> Model:
        return Model(
            self.name, 256, 256, 2, 2, min(self.experts, 4), min(self.top_k, 2), words=4096
        )


@dataclass(frozen=True)
class Step:
    batch: int
    length: int  # new tokens in each sequence
    context: int = 0  # tokens in the cache, the new one included; 0 for prefill

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    def __str__(self) -> str:
        return f"decode, batch {self.batch}" if self.context else f"prefill, {self.tokens} tokens"

    def shrunk(self) -> Step:
        return Step(min(self.batch, 2), min(self.length, 8), min(self.context, 8))


MODELS = [
    Model("Qwen3-8B", hidden=4096, inner=12288, heads=32, kv_heads=8, layers=36),
    Model(
        "Qwen3-30B-A3B",
        hidden=2048,
        inner=768,
        heads=32,
        kv_heads=4,
        experts=128,
        top_k=8,
        layers=48,
    ),
]
STEPS = [Step(1, 1, context=1024), Step(16, 1, context=1024), Step(2, 2048)]


def selected(smoke: bool) -> tuple[list[Model], list[Step]]:
    if smoke:
        return [model.shrunk() for model in MODELS], [step.shrunk() for step in STEPS]
    return MODELS, STEPS
