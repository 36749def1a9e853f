"""Which sequences have ended. The host learns that without waiting for later work."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .reading import transformers


class Stopper:
    def __init__(self, criteria: Any, ids: Tensor, padding: Tensor | None) -> None:
        # These need only the length and the last tokens, and would cost the GPU a dozen launches.
        simple = transformers().MaxLengthCriteria, transformers().EosTokenCriteria
        self.on_host = [rule for rule in criteria if type(rule) in simple]
        for rule in self.on_host:  # the rule would fetch them itself, and wait for a whole step
            if isinstance(getattr(rule, "eos_token_id", None), Tensor):
                rule.eos_token_id = rule.eos_token_id.cpu()
        self.on_device = [rule for rule in criteria if type(rule) not in simple]
        pads = any(hasattr(rule, "eos_token_id") for rule in criteria)
        self.padding = padding.to(ids.device) if pads and padding is not None else None
        self.length = ids.shape[1]
        self.is_done = torch.zeros(len(ids), dtype=torch.bool, device="cpu")
        self.tokens, self.verdicts = (
            torch.zeros(len(ids), dtype=dtype, device="cpu", pin_memory=ids.is_cuda)
            for dtype in (torch.int64, torch.bool)
        )
        self.event: Any = torch.cuda.Event() if ids.is_cuda else None  # type: ignore[no-untyped-call]

    def padded(self, tokens: Tensor) -> Tensor:
        if self.padding is None or not self.is_done.any():
            return tokens
        return torch.where(self.is_done.to(tokens.device, non_blocking=True), self.padding, tokens)

    def ask(self, ids: Tensor, scores: Any) -> None:
        self.length = ids.shape[1]
        self.tokens.copy_(ids[:, -1], non_blocking=True)
        if self.on_device:
            verdicts = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
            for rule in self.on_device:
                verdicts = verdicts | rule(ids, scores)
            self.verdicts.copy_(verdicts, non_blocking=True)
        if self.event:
            self.event.record(torch.cuda.current_stream(ids.device))

    def answer(self) -> tuple[Tensor, bool]:
        """The last tokens, and whether all sequences have ended."""
        if self.event:
            self.event.synchronize()
        self.is_done = self.is_done | self.verdicts
        for rule in self.on_host:
            self.is_done |= rule(self.tokens[:, None].expand(-1, self.length), None)
        return self.tokens.clone(), bool(self.is_done.all())
