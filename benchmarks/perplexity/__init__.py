"""Perplexity on a fixed English text, and what other libraries' rounding does to it.

The text is from the Python Language Reference, which every Python carries for help(). Its wording
changes a little between releases, so compare with references.json only if `text_digest()` matches.
"""

from __future__ import annotations

import hashlib
import json
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REFERENCES = Path(__file__).with_name("references.json")
TOPICS = ("objects", "execmodel", "types")
WINDOWS, WINDOW = 8, 512


def text() -> str:
    paragraphs = (part.split() for topic in TOPICS for part in topics[topic].split("\n\n"))
    return "\n\n".join(" ".join(words) for words in paragraphs if len(words) >= 25)[:24000]


def text_digest() -> str:
    return hashlib.sha256(text().encode()).hexdigest()[:16]


def references() -> dict[str, Any]:
    return json.loads(REFERENCES.read_text())


@torch.no_grad()
def perplexity(model: Any, tokenizer: Any) -> float:
    """Over 8 separate windows of 512 tokens. The references ran the model in fp32."""
    tokens = tokenizer(text(), add_special_tokens=False)["input_ids"][: WINDOWS * WINDOW]
    loss = 0.0
    for window in torch.tensor(tokens, device=model.device).view(WINDOWS, WINDOW):
        logits = model(window[None], use_cache=False).logits[0, :-1]
        loss += torch.nn.functional.cross_entropy(logits.float(), window[1:]).item()
    return math.exp(loss / WINDOWS)
