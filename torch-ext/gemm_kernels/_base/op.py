"""An op of the binding, together with the one statement of its results' shapes and types."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops


class Op:
    """`write` is the binding's `NAME_out`, which fills the tensors that it is given first.

    `results` makes those from the other arguments: one tensor, or a tuple. It runs before the core
    has checked anything, so it must take tensors of any rank. Every eager call pays for it, and
    `new_empty` is a third quicker when `size` is passed by name.

    `functional`, the op `NAME`, does both. It is slower, and serves where an op may not write, as
    under `vmap`.
    """

    def __init__(self, name: str, results: Callable[..., Any] | None = None) -> None:
        self.write = getattr(ops, name + "_out").default
        self.write_eagerly = self.write._op  # spares a Python frame, but cannot be traced
        arguments = self.write._schema.arguments
        self.outputs = sum(argument.alias_info is not None for argument in arguments)
        names = [argument.name for argument in arguments]
        register_fake(name + "_out", _on_one_device(names, self.outputs, lambda *_: None))
        if results is None:
            return
        self.results = results
        inputs = ", ".join(arguments_of(self.write)[self.outputs :])
        schema = f"({inputs}) -> ({', '.join(['Tensor'] * self.outputs)})"
        self.functional = define(name, schema, self._make_and_write)
        register_fake(name, _on_one_device(names[self.outputs :], 0, results))

    def _make_and_write(self, *arguments: Any) -> Any:
        results = self.results(*arguments)
        self.write_eagerly(*(results if self.outputs > 1 else (results,)), *arguments)
        return results


def arguments_of(op: Any) -> list[str]:
    """As its schema words them."""
    return str(op._schema).partition("(")[2].rpartition(") ->")[0].split(", ")


def define(name: str, schema: str, function: Callable[..., Any]) -> Any:
    """An op that is written in Python."""
    if not hasattr(ops, name):  # one binary may be imported under two module names
        qualified = add_op_namespace_prefix(name)
        torch.library.define(qualified, schema)
        torch.library.impl(qualified, "CompositeExplicitAutograd", function)
    return getattr(ops, name).default


def register_fake(name: str, fake: Callable[..., Any]) -> None:
    qualified = add_op_namespace_prefix(name)
    if torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "Meta"):  # as in `define`
        return
    torch.library.register_fake(qualified, fake)
    # Skips torch's slow default, which only warns in a backward pass; calls.py raises.
    torch.library.impl(qualified, "Autograd", torch.library.fallthrough_kernel)


def _on_one_device(names: list[str], outputs: int, fake: Callable[..., Any]) -> Callable[..., Any]:
    """One meta tensor sends a whole call here, where it must not leave a real result unwritten."""

    def checked(*arguments: Any) -> Any:
        named = list(zip(names, arguments))
        inputs_first = named[outputs:] + named[:outputs]
        given = [(key, value) for key, value in inputs_first if isinstance(value, Tensor)]
        first_key, first = given[0]
        for key, tensor in given:
            if tensor.device != first.device:
                raise ValueError(
                    f"{key} is on {tensor.device}, but {first_key} is on {first.device}; "
                    "put all tensors on one device"
                )
        return fake(*arguments)

    return checked
