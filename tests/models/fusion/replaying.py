"""Stands in for CUDA graphs on the CPU, so that decoding takes the way that it takes on a GPU.

As in a real graph, a capture changes no tensor, and a replay repeats its ops on the same memory
with no Python between them. Reading a value on the host fails, and so does memory that was freed.
"""

import contextlib
from typing import NamedTuple

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_HOST_CALLS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu, torch.tensor}


class _Address:
    """Of a tensor. It does not keep the memory."""

    def __init__(self, tensor):
        self.storage, self.dtype = StorageWeakRef(tensor.untyped_storage()), tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        storage = torch.UntypedStorage._new_with_weak_ptr(self.storage.cdata)
        assert storage is not None, "the graph uses memory that was freed"
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class _Launch(NamedTuple):
    op: object
    inputs: object
    results: list  # the graph's own memory


class _WithoutHost(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func not in _HOST_CALLS, f"{func} needs the host"
        return func(*args, **(kwargs or {}))


class _Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert _WAITING_TAGS.isdisjoint(func.tags), f"{func} needs the host"
        schema = func._schema.arguments
        values = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
        written = [values.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
        self.overwritten += [(t, t.clone()) for t in tree_leaves(written) if t is not None]
        results = func(*args, **kwargs)
        given = {t.untyped_storage()._cdata for t in tree_leaves(values) if torch.is_tensor(t)}
        own = [
            t if torch.is_tensor(t) and t.untyped_storage()._cdata not in given else None
            for t in tree_leaves(results)
        ]
        if written or any(t is not None for t in own):  # a view launches nothing
            inputs = tree_map_only(torch.Tensor, _Address, (args, kwargs))
            self.launches.append(_Launch(func, inputs, own))
        return results


class GraphOnCpu:
    def pool(self):
        return None

    def capture_begin(self, pool=None, capture_error_mode=None):
        self.modes = contextlib.ExitStack()
        self.modes.enter_context(_WithoutHost())
        self.capture = self.modes.enter_context(_Capture())

    def capture_end(self):
        self.modes.close()
        while self.capture.overwritten:
            tensor, before = self.capture.overwritten.pop()
            tensor.copy_(before)

    def replay(self):
        for op, inputs, results in self.capture.launches:
            args, kwargs = tree_map_only(_Address, _Address.tensor, inputs)
            for kept, fresh in zip(results, tree_leaves(op(*args, **kwargs)), strict=True):
                if kept is not None:
                    kept.copy_(fresh)


def _as_if_on_a_gpu(function):
    def pretending(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "is_cuda", True, raising=False)
            return function(*arguments)

    return pretending


def stand_in_for_graphs(gk, monkeypatch):
    fusion = gk._models.fusion
    for owner, name in (fusion.fuse, "plan_for"), (fusion.decoding.Decoder, "__init__"):
        monkeypatch.setattr(owner, name, _as_if_on_a_gpu(getattr(owner, name)))
    monkeypatch.setattr(fusion.decoding, "_capture_stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", GraphOnCpu)
