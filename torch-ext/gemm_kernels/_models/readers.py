"""Finds the modules whose weights other modules read, and which must therefore stay plain.

It reads the bytecode of each module's methods and of the functions that they name, so it needs
neither inputs nor source files. Where it cannot tell whose weight is meant, it counts every module
that could be.
"""

from __future__ import annotations

import dis
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import NamedTuple

from torch import nn

from .adapters import base_layer, is_adapter_layer
from .base import QuantizedModule
from .override import Override

_MATRICES = {"weight", "gate_up_proj", "up_proj", "down_proj"}
_SAME_IN_FP8 = {"device", "is_cuda", "is_meta", "ndim", "dim", "numel", "shape", "size"}
_SET_UP = re.compile(r"_*(post_)?(init|reset|tie|resize|prune)|.*weight_norm")
_HELPER_DEPTH = 3


class _Chain(NamedTuple):
    """A variable and the attributes that are read from it in a row, as in `self.wo.weight`."""

    root: str | None  # None for the result of an expression
    names: tuple[str, ...]
    is_called: bool


def _chains_of(code: CodeType) -> Iterator[_Chain]:
    root: str | None = None
    names: list[str] = []
    for step in dis.get_instructions(code):
        if step.opname == "EXTENDED_ARG" and not step.is_jump_target:
            continue
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if not is_attribute or step.is_jump_target:
            if (root or names) and step.opname != "STORE_ATTR":
                yield _Chain(root, tuple(names), False)
            root, names = None, []
        if is_attribute:
            names.append(step.argval)
            if step.opname == "LOAD_METHOD" or (
                sys.version_info >= (3, 12) and (step.arg or 0) & 1
            ):
                yield _Chain(root, tuple(names), True)
                root, names = None, []
        elif re.search("LOAD_(FAST|DEREF|GLOBAL)", step.opname):
            *others, root = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            yield from (_Chain(other, (), False) for other in others)
        elif step.opname == "LOAD_CONST":
            if isinstance(step.argval, CodeType):
                yield from _chains_of(step.argval)
            elif isinstance(step.argval, str) and step.argval in _MATRICES:  # as for getattr
                yield _Chain(None, (step.argval,), False)


@functools.cache
def _chains(code: CodeType) -> frozenset[_Chain]:
    chains = set(_chains_of(code))
    if "next" not in code.co_names:  # only the first parameter is taken to speak for all
        chains = {chain for chain in chains if chain.names[-1:] != ("parameters",)}
    return frozenset(chains)


def _functions(member: object) -> Iterator[FunctionType]:
    """The code behind a method, a property or a decorated function."""
    if isinstance(member, FunctionType):
        yield from _functions(member.__wrapped__) if hasattr(member, "__wrapped__") else ()
        yield member
    elif member is not None and not isinstance(member, BuiltinFunctionType):
        for attribute in ("__func__", "fget", "func", "__wrapped__"):
            if (inner := inspect.getattr_static(member, attribute, None)) is not None:
                yield from _functions(getattr(member, attribute, inner))


def _named_by(function: FunctionType, chain: _Chain) -> object:
    free = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    try:
        found = free[chain.root].cell_contents if chain.root in free else None
    except ValueError:  # an empty cell
        return None
    found = function.__globals__.get(chain.root or "") if found is None else found
    for name in chain.names:
        found = (
            vars(found).get(name) if isinstance(found, type) or inspect.ismodule(found) else None
        )
    return found


def _is_plumbing(kind: type) -> bool:
    """Base classes, whose methods count only where a model's own code calls them."""
    home = kind.__module__
    return kind in nn.Module.__mro__ or (
        home.startswith("transformers.") and ".models." not in home
    )


def _reachable_chains(kind: type, own_forward: object) -> set[_Chain]:
    def members(name: str) -> list[tuple[object, int]]:
        return [(vars(base)[name], 0) for base in kind.__mro__[:-2] if name in vars(base)]

    own = (name for base in kind.__mro__ if not _is_plumbing(base) for name in vars(base))
    entries = {"forward", "dtype", *(name for name in own if not _SET_UP.match(name))}
    waiting = [(own_forward, 0), *(member for name in entries for member in members(name))]
    chains: set[_Chain] = set()
    depths: dict[FunctionType, int] = {}
    while waiting:
        member, depth = waiting.pop()
        for function in _functions(member):
            if depths.get(function, _HELPER_DEPTH + 1) <= depth:
                continue
            depths[function] = depth
            for chain in _chains(function.__code__):
                chains.add(chain)
                if chain.root == "self" and chain.names:
                    waiting += members(chain.names[0])
                elif not isinstance(helper := _named_by(function, chain), (type, type(None))):
                    waiting.append((helper, depth + 1))
    return chains


def _descend(module: nn.Module, names: tuple[str, ...]) -> tuple[nn.Module, tuple[str, ...]]:
    """The last module along the names, and the names that are left."""
    while names and (child := module._modules.get(names[0])) is not None:
        module, names = child, names[1:]
    return module, names


def _reads_values(names: tuple[str, ...]) -> bool:
    return bool(names) and names[0] in _MATRICES and not _SAME_IN_FP8.intersection(names[1:2])


def _holders(module: nn.Module) -> Iterator[nn.Module]:
    """What a variable may hold if it was taken from this module."""
    yield module
    if isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential)):
        for child in module.children():
            yield from _holders(child)


class _Uses:
    """What the methods of one module do with the modules below it."""

    def __init__(self, parent: nn.Module, chains: set[_Chain]) -> None:
        self.read: set[nn.Module] = set()
        self.passed_on: set[nn.Module] = set()  # used in another way than by a call
        self.unknown_reads: set[tuple[str, ...]] = set()  # paths from an unknown module to a matrix
        self.passes_itself = _Chain("self", (), False) in chains
        for root, names, is_called in chains:
            if root == "self":
                module, names = _descend(parent, names)
                if module is not parent or names[:1] == ("parameters",):
                    self._note(module, names, is_called)
                is_property = names and hasattr(type(module), names[0])
                if not is_property and not (names and names[0] in vars(module)):
                    continue
                names = names[1:]
            ends = (end for end in range(len(names)) if _reads_values(names[end:]))
            self.unknown_reads |= {names[: end + 1] for end in ends}

    def _note(self, module: nn.Module, names: tuple[str, ...], is_called: bool) -> None:
        if not names:
            if not is_called:
                self.passed_on.add(module)
        elif names[0] == "parameters":
            owners = (
                m for m in module.modules() if next(m.parameters(recurse=False), None) is not None
            )
            self.read.add(next(owners, module))
        elif _reads_values(names) or names[0] in ("state_dict", "named_parameters", "_parameters"):
            self.read.add(module)
        elif hasattr(type(module), names[0]) and not hasattr(nn.Linear, names[0]):
            self.read.add(module)  # a method that the FP8 module would lack


def _could_be_converted(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or "down_proj" in module._parameters


def read_modules(model: nn.Module) -> set[nn.Module]:
    read: set[nn.Module] = set()
    passed_on: set[nn.Module] = set()
    unknown_reads: set[tuple[str, ...]] = set()
    chains_of: Callable[..., set[_Chain]] = functools.cache(_reachable_chains)
    for parent in model.modules():
        if is_adapter_layer(parent) or isinstance(parent, QuantizedModule):
            continue
        replaced = vars(parent).get("forward")
        if replaced is None and type(parent) is nn.Linear:  # most modules, which read no other
            continue
        if isinstance(replaced, Override):  # one of ours, which calls its layers
            continue
        own_forward = next(_functions(replaced), None)
        uses = _Uses(parent, chains_of(type(parent), own_forward))
        read |= uses.read
        passed_on |= uses.passed_on
        unknown_reads |= uses.unknown_reads
        within_reach = {*uses.passed_on, *(parent.children() if uses.passes_itself else ())}
        for module in (holder for each in within_reach for holder in _holders(each)):
            if any((name,) in uses.unknown_reads for name in base_layer(module)._parameters):
                read.add(module)
    for *path, matrix in unknown_reads:
        for start in model.modules() if path else passed_on:
            module, rest = _descend(start, tuple(path))
            if not rest and matrix in base_layer(module)._parameters:
                read.add(module)
    return {m for m in map(base_layer, read) if _could_be_converted(m)}
