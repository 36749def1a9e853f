"""From logits to the next tokens, as transformers' processors and sampling mean it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..._sampling.draws import sample
from .decoding import CAPTURE_LOCK
from .reading import transformers

# In the order in which `sample` applies them.
_WARPERS = {
    "temperature": "TemperatureLogitsWarper",
    "top_k": "TopKLogitsWarper",
    "top_p": "TopPLogitsWarper",
    "min_p": "MinPLogitsWarper",
}


def _is_usual(warper: Any, name: str) -> bool:
    return (
        type(warper) is getattr(transformers(), name)
        and getattr(warper, "filter_value", -math.inf) == -math.inf
        and getattr(warper, "min_tokens_to_keep", 1) == 1
    )


class Chooser:
    def __init__(self, processors: Any, config: Any) -> None:
        self.samples = bool(config.do_sample)
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self.processors, self.settings = processors, {}
        # `sample` does the work of the last processors, unless somebody wants to see its result.
        for setting, name in (
            reversed(_WARPERS.items()) if self.samples and self.scores is None else ()
        ):
            if self.processors and _is_usual(self.processors[-1], name):
                self.settings[setting] = getattr(self.processors[-1], setting)
                self.processors = transformers().LogitsProcessorList(self.processors[:-1])

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        if self.processors or self.scores is not None or self.logits is not None:
            logits = logits.to(ids.device, torch.float32, copy=True)
            if self.logits is not None:
                self.logits += (logits,)
            logits = self.processors(ids, logits)
            if self.scores is not None:
                self.scores += (logits,)
        if not self.samples:
            return logits.argmax(-1).to(ids.device)
        with CAPTURE_LOCK:
            return sample(logits, **self.settings).to(ids.device)
