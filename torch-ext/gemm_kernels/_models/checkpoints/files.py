"""The tensors of a checkpoint's files: what they are, before any is read, and then their values."""

from __future__ import annotations

import functools
import json
import mmap
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import bitmasks
from .upload import Run, uploaded

Header = tuple[tuple[int, ...], torch.dtype]
Reader = Callable[[Sequence[str], Any], Tensor]  # stacks these keys' tensors on a device

_LARGE_BYTES = 1 << 17  # from which a tensor is worth a system call of its own
_LONGEST_HEADER = 100_000_000  # as safetensors has it
_STACKED_SCALE = re.compile(r"(.*)\.(gate_up_proj|up_proj|down_proj)_(scale_inv|activation_scale)")
_OF_EACH_EXPERT: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "up_proj": [("up_proj",)],
    "down_proj": [("down_proj",), ("w2",)],
}


def _modeling() -> Any:
    return sys.modules["transformers.modeling_utils"]


def _safetensors_index(path: str) -> tuple[dict[str, Header], dict[str, list[int]]]:
    """With each tensor's bytes. safetensors refuses a truncated file without naming it, or any."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            entries = dict(json.loads(file.read(min(length, _LONGEST_HEADER))))
        except (TypeError, ValueError):
            raise ValueError(
                f"{path} has no whole safetensors header: it is truncated, or a Git LFS pointer"
            ) from None
    entries.pop("__metadata__", None)
    size = os.path.getsize(path) - 8 - length
    if cut := [key for key, entry in entries.items() if entry["data_offsets"][1] > size]:
        first = min(cut, key=lambda key: entries[key]["data_offsets"])
        raise ValueError(f"{path} is truncated: it ends inside {first}")
    dtypes = {**_modeling().str_to_torch_dtype, "F8_E8M0": torch.float8_e8m0fnu}
    for key, entry in entries.items():
        if entry["dtype"] not in dtypes:
            raise ValueError(f"{key} has dtype {entry['dtype']}, which gemm-kernels cannot read")
    return (
        {key: (tuple(entry["shape"]), dtypes[entry["dtype"]]) for key, entry in entries.items()},
        {key: [8 + length + at for at in entry["data_offsets"]] for key, entry in entries.items()},
    )


def _mapped(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _view(file: mmap.mmap, header: Header, start: int, end: int) -> Tensor:
    """Several times as fast as safetensors' own, which counts with a tensor for each expert."""
    shape, dtype = header
    if start == end:
        return torch.empty(shape, dtype=dtype)
    if start % dtype.itemsize:
        return torch.frombuffer(bytearray(file[start:end]), dtype=dtype).view(shape)
    count = (end - start) // dtype.itemsize
    return torch.frombuffer(file, dtype=dtype, count=count, offset=start).view(shape)


def stacked(tensors: Sequence[Tensor], device: Any) -> Tensor:
    first = tensors[0]
    if len(tensors) == 1:
        return first.to(device)[None]
    if first.itemsize == 1 and first.is_floating_point():  # which torch cannot always join
        return stacked([tensor.view(torch.uint8) for tensor in tensors], device).view(first.dtype)
    return torch.stack(list(tensors)).to(device)


class Files:
    def __init__(self, paths: Sequence[str], has_bitmasks: bool = False) -> None:
        self.headers: dict[str, Header] = {}
        self._paths: dict[str, str] = {}
        self._spans: dict[str, Any] = {}
        for path in map(str, paths):
            if path.endswith(".safetensors"):
                headers, spans = _safetensors_index(path)
                self._spans |= {key: (headers[key], *span) for key, span in spans.items()}
            else:
                empty = _modeling().load_state_dict(path, map_location="meta")
                headers = {key: (tuple(t.shape), t.dtype) for key, t in empty.items()}
            self.headers |= headers
            self._paths |= dict.fromkeys(headers, path)
        self.unstacked: list[str] = []
        self._parts: dict[str, tuple[str, int, slice]] = {}
        scales = [key for key in self.headers if key.endswith(("_scale_inv", "_activation_scale"))]
        for match in filter(None, map(_STACKED_SCALE.fullmatch, scales)):
            self._unstack(match)
        self.bitmasked: dict[str, bitmasks.Bitmasked] = {}  # whole matrices, and their real keys
        if has_bitmasks:
            for key, (header, keys) in bitmasks.whole_matrices(self.headers).items():
                self.headers[key], self.bitmasked[key] = header, keys
                for part in keys:
                    del self.headers[part]
        self.read = self.new_reader()

    def _unstack(self, match: re.Match[str]) -> None:
        """transformers saves FP8 experts one by one, but their scales in a stack."""
        key, parent, matrix, kind = match[0], *match.groups()
        names = next(
            (n for n in _OF_EACH_EXPERT[matrix] if f"{parent}.0.{n[0]}.weight" in self.headers), ()
        )
        if not names or not self.headers[key][0]:
            return
        (count, *shape), dtype = self.headers[key]
        is_shared = not shape or shape[0] == 1  # by gate and up
        height = 1 if is_shared else shape[0] // len(names)
        own_name = "weight_scale_inv" if kind == "scale_inv" else kind
        for expert in range(count):
            for part, name in enumerate(names):
                own = f"{parent}.{expert}.{name}.{own_name}"
                first = 0 if is_shared else part * height
                self.headers[own] = ((height, *shape[1:]) if shape else ()), dtype
                self._parts[own] = key, expert, slice(first, first + height)
        self.unstacked.append(key)
        del self.headers[key]

    def new_reader(self) -> Reader:
        """It maps the files, so what it has read stays in memory for as long as it lives."""
        paths, parts, spans, bitmasked = self._paths, self._parts, self._spans, self.bitmasked
        mapped, unpickled = functools.cache(_mapped), functools.cache(_modeling().load_state_dict)

        def tensor_of(key: str) -> Tensor:
            key, expert, rows = parts.get(key, (key, None, None))
            path, span = paths[key], spans.get(key)
            tensor: Tensor = _view(mapped(path), *span) if span else unpickled(path)[key]
            if expert is None:
                return tensor
            return tensor[expert, rows] if tensor.dim() > 1 else tensor[expert]

        def whole(key: str, device: Any) -> Tensor:
            if key not in bitmasked:
                return tensor_of(key).to(device)
            own = bitmasked[key]
            values, mask = tensor_of(own.compressed).to(device), tensor_of(own.bitmask).to(device)
            return bitmasks.expanded(own, values, mask, tensor_of(own.shape))

        def read(keys: Sequence[str], device: Any) -> Tensor:
            if any(key in bitmasked for key in keys):
                return stacked([whole(key, device) for key in keys], device)
            if torch.device(device).type == "cuda" and all(key in spans for key in keys):
                (shape, dtype), start, end = spans[keys[0]]
                if end - start >= _LARGE_BYTES:
                    runs = [Run(paths[key], spans[key][1], end - start) for key in keys]
                    return uploaded(runs, device).view(dtype).view(len(keys), *shape)
            return stacked([tensor_of(key) for key in keys], device)

        return read
