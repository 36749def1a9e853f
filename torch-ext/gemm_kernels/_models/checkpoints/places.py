"""Finds where in a model each layer of a checkpoint belongs."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from .layers import Layer

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_SYNONYMS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_OF_EXPERT = re.compile(r"(.*)\.(\d+)\.(\w+)\.weight")
_STACKINGS = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


class Place(NamedTuple):
    targets: tuple[str, ...]  # parameters, whose rows follow each other
    expert: int | None = None
    part: int = 0  # of the `parts` whose rows follow each other, as gate's and up's do
    parts: int = 1
    is_foreign: bool = False  # whether transformers would not find it
    other_steps: tuple[str, ...] = ()  # what transformers does to it, unless it only joins or cuts


class Places:
    def __init__(self, model: Any, steps: Sequence[Any]) -> None:
        self._loading: Any = sys.modules["transformers.core_model_loading"]
        self._renamings = [step for step in steps if not hasattr(step, "operations")]
        self._converters = [step for step in steps if hasattr(step, "operations")]
        self._by_pattern = {p: step for step in self._converters for p in step.source_patterns}
        self._prefix = model.base_model_prefix
        self.state = model.state_dict(keep_vars=True)  # or it would copy the scales
        self._of_first_expert = functools.cache(self._place)
        self._name_of_first_expert = functools.cache(self._new_name)

    def _renamed(self, key: str, renamings: Any = (), converters: Any = ()) -> tuple[str, Any]:
        found: tuple[str, Any] = self._loading.rename_source_key(
            key, renamings, converters, self._prefix, self.state
        )
        return found

    def _new_name(self, key: str) -> str:
        return self._renamed(key, self._renamings)[0]

    def new_name(self, key: str) -> str:
        if match := _OF_EXPERT.fullmatch(key):
            first = self._name_of_first_expert(f"{match[1]}.0.{match[3]}.weight")
            if (renamed := _OF_EXPERT.fullmatch(first)) and renamed[1].endswith("experts"):
                return f"{renamed[1]}.{match[2]}.{renamed[3]}.weight"
        return self._new_name(key)

    def targets(self, key: str) -> tuple[str, ...]:
        """What transformers would fill with it."""
        renamed, pattern = self._renamed(key, self._renamings, self._converters)
        return self._by_step(key, False, renamed, pattern).targets if pattern else (renamed,)

    def is_known(self, key: str) -> bool:
        """Whether transformers finds a place for it."""
        return self.targets(key)[0] in self.state or key in self.state

    def of(self, layer: Layer) -> Place | None:
        """Stacked experts share the answer, since renaming each would slow loading down."""
        if match := _OF_EXPERT.fullmatch(layer.plain_key):
            first = self._of_first_expert(f"{match[1]}.0.{match[3]}.weight", False)
            if first and first.expert is not None:
                return Place(first.targets, int(match[2]), *first[2:])
        return self._place(layer.plain_key, layer.is_stack)

    def _place(self, key: str, is_stack: bool) -> Place | None:
        renamed, pattern = self._renamed(key, self._renamings, self._converters)
        if renamed in self.state:
            return self._by_step(key, is_stack, renamed, pattern) if pattern else Place((renamed,))
        return Place((key,)) if key in self.state else self._by_convention(self.new_name(key))

    def _by_step(self, key: str, is_stack: bool, target: str, pattern: str) -> Place:
        step = self._by_pattern[pattern]
        kinds = [(type(each).__name__, getattr(each, "dim", None)) for each in step.operations]
        first, sources = step.target_patterns[0], step.source_patterns
        targets = tuple(target.replace(first, each) for each in step.target_patterns)
        part = sources.index(pattern), len(sources)
        if kinds in _STACKINGS and (match := _OF_EXPERT.fullmatch(key)):
            return Place(targets, int(match[2]), *part)
        if kinds in ([("Concatenate", 0)], [("Chunk", 0)], [("Split", 0)]) and "*" not in target:
            return Place(targets, None, *part)
        if kinds == [("Transpose", None)] and is_stack:  # its shape tells
            return Place(targets)
        return Place(targets, other_steps=tuple(kind for kind, _ in kinds))

    def _found(self, *keys: str) -> tuple[str, ...]:
        targets = tuple(self._renamed(key)[0] for key in keys)
        return targets if all(target in self.state for target in targets) else ()

    def _by_convention(self, key: str) -> Place | None:
        """Libraries save projections fused or apart, as they ran them."""
        if match := _OF_EXPERT.fullmatch(key):
            name, halves = _SYNONYMS.get(match[3], match[3]), _FUSED["gate_up_proj"]
            if targets := self._found(f"{match[1]}.{name}"):
                return Place(targets, int(match[2]), is_foreign=True)
            if name in halves and (targets := self._found(f"{match[1]}.gate_up_proj")):
                return Place(targets, int(match[2]), halves.index(name), 2, True)
        parent, _, name = key.removesuffix(".weight").rpartition(".")
        for fused, parts in _FUSED.items():
            if name == fused and (targets := self._found(*(f"{parent}.{p}.weight" for p in parts))):
                return Place(targets, is_foreign=True)
            if name in parts and (targets := self._found(f"{parent}.{fused}.weight")):
                return Place(targets, None, parts.index(name), len(parts), True)
        return None
