"""The sizes that are raced, and how rows fall on groups."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch


class Dense(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    def shrunk(self) -> Dense:
        return Dense(min(self.m, 5), 256, 256)


class Grouped(NamedTuple):
    groups: int
    rows: int  # per group, on average
    n: int
    k: int
    routing: str

    def __str__(self) -> str:
        return f"{self.groups}x~{self.rows}x{self.n}x{self.k} {self.routing}"

    def shrunk(self) -> Grouped:
        return Grouped(3, 5, 256, 256, self.routing)

    def counts(self) -> list[int]:
        jitter = 0.7 + 0.6 * torch.rand(self.groups, generator=torch.Generator().manual_seed(0))
        share = jitter * popularity(self.groups, self.routing)
        return (share / share.mean() * self.rows).round().int().tolist()


class Moe(NamedTuple):
    model: str
    experts: int
    top_k: int
    hidden: int
    inner: int
    tokens: int = 16
    routing: str = "uniform"

    def __str__(self) -> str:
        return f"{self.model} tokens={self.tokens} {self.routing}"

    def shrunk(self) -> Moe:
        return Moe(self.model, 4, 2, 256, 128, min(self.tokens, 5), self.routing)

    def expert_ids(self) -> torch.Tensor:
        odds = popularity(self.experts, self.routing).expand(self.tokens, -1)
        return odds.multinomial(self.top_k, generator=torch.Generator().manual_seed(0)).int()

    def counts(self) -> list[int]:
        return self.expert_ids().flatten().bincount(minlength=self.experts).tolist()


def popularity(groups: int, routing: str) -> torch.Tensor:
    """With skewed routing, the group of rank r is chosen in proportion to 1 / sqrt(r)."""
    if routing == "uniform":
        return torch.ones(groups)
    return (1.0 + torch.randperm(groups, generator=torch.Generator().manual_seed(1))).rsqrt()


FORMAT_LAYERS = [(8192, 8192), (6144, 4096), (4096, 14336)]


def dense_shapes(rows: Iterable[int], layers: Iterable[tuple[int, int]]) -> list[Dense]:
    return [Dense(m, n, k) for n, k in layers for m in rows]


def row_range(rows: int) -> str:
    for first, last in ((1, 16), (17, 128), (129, 1024)):
        if rows <= last:
            return f"{first} to {last:,} rows"
    return "above 1,024 rows"


# (N, K)
DEEPSEEK_LAYERS = [
    (2112, 7168),
    (576, 7168),
    (24576, 1536),
    (32768, 512),
    (7168, 16384),
    (4096, 7168),
    (7168, 2048),
]
MODEL_LAYERS = [
    (6144, 4096),  # Llama 3 8B and Mistral 7B: q, k and v
    (28672, 4096),  # the same: gate and up
    (4096, 14336),  # the same: down
    (8192, 8192),  # Llama 3 70B: attention output
    (4608, 3584),  # Qwen2.5 7B: q, k and v
    (3584, 18944),  # the same: down
    (2560, 9728),  # Qwen3 4B: down
    (5120, 4096),  # Mistral Nemo: attention output
]
DENSE = dense_shapes((1, 16, 64, 128, 512, 4096), DEEPSEEK_LAYERS)
MODELS = dense_shapes((3, 48, 300, 2500), MODEL_LAYERS)

ROUTINGS = ("uniform", "skewed")
GROUPED = [
    Grouped(*sizes, routing)
    for routing in ROUTINGS
    for sizes in (
        (8, 4096, 4096, 4096),
        (8, 4096, 7168, 3072),
        (32, 192, 4096, 4096),
        (32, 20, 4096, 2048),
    )
]
# Raced, but not among the shapes that the planner is fitted to.
SMALL_GROUPS = [
    Grouped(*sizes, routing)
    for routing in ROUTINGS
    for sizes in (
        (32, 64, 4096, 7168),  # DeepSeek-V3 over 8 GPUs: gate and up
        (16, 128, 7168, 2048),  # the same over 16: down
        (8, 256, 4096, 7168),  # the same over 32: gate and up
        (128, 32, 1536, 2048),  # Qwen3-30B-A3B: gate and up
    )
]

QWEN3 = Moe("qwen3-30b-a3b", 128, 8, 2048, 768)
DEEPSEEK_TP8 = Moe("deepseek-v3-tp8", 256, 8, 7168, 256)
MIXTRAL = Moe("mixtral-like", 8, 2, 4096, 14336)
GLM_AIR = Moe("glm-4.5-air", 128, 8, 4096, 1408)
GPT_OSS = Moe("gpt-oss-120b", 128, 4, 2880, 2880)
TOKENS = (1, 16, 128, 1024, 8192)
MOE = [
    layer._replace(tokens=tokens, routing=routing)
    for routing in ROUTINGS
    for layer in (QWEN3, DEEPSEEK_TP8, MIXTRAL)
    for tokens in TOKENS
]

# The planner is fitted to these, so that no reported shape has a plan made to measure.
_FIT_LAYERS = [
    (768, 5120),
    (1536, 6144),
    (2048, 4096),
    (3072, 8192),
    (4096, 1024),
    (5120, 13824),
    (7168, 5120),
    (10240, 2560),
    (14336, 4096),
    (22016, 768),
]
_FIT_ROWS = [(2, 40, 160, 384, 1024, 3000), (12, 96, 256, 700, 1600, 6000)]
FIT_DENSE = [
    Dense(m, n, k) for index, (n, k) in enumerate(_FIT_LAYERS) for m in _FIT_ROWS[index % 2]
]
FIT_GROUPED = [
    Grouped(groups, rows, n, k, ROUTINGS[index % 2])
    for groups, n, k in ((16, 3072, 5120), (48, 5120, 1536), (24, 2048, 3072))
    for index, rows in enumerate((12, 40, 90, 150, 300, 1000))
]
FIT_MOE = [
    layer._replace(tokens=tokens, routing=ROUTINGS[index % 2])
    for layer in (
        Moe("deepseek-v2-lite", 64, 6, 2048, 1408),
        Moe("qwen3-235b-tp4", 128, 8, 4096, 384),
        Moe("phi-3.5-moe", 16, 2, 4096, 6400),
    )
    for index, tokens in enumerate((1, 8, 64, 256, 768, 3072))
]
