"""Records a user's activation while torch.compile traces the call.

The compiler traces the function on empty tensors, which guards whatever the function reads, and
that piece of its torch.fx graph is traced again as in eager mode. Nothing uses the piece, so the
compiler drops it.

Only `comptime` shows that graph. `assume_constant_result` could hand the function itself to
torch.fx, but takes no bound method, and no closure over a module or over a number that may change.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .._base.calls import constant_when_compiled
from .arity import gated_by
from .formula import Formula, formula_of

_latest = threading.local()


def _replay(node: Node, values: dict[Node, Any]) -> Any:
    if node in values:
        return values[node]
    example = node.meta.get("example_value")
    if isinstance(example, (torch.SymFloat, torch.SymInt)):
        return float(example)  # which makes the compiler guard this value
    if node.op not in ("call_function", "call_method"):
        raise TypeError("it uses a Tensor, but may use only numbers and values from gate and up")
    args, kwargs = map_arg((node.args, node.kwargs), lambda given: _replay(given, values))
    try:
        if isinstance(node.target, str):
            values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
        else:
            values[node] = node.target(*args, **kwargs)
    except Exception as error:
        raise TypeError(f"{error}\n{node.stack_trace or ''}".rstrip()) from None
    return values[node]


def _record_traced(context: Any) -> None:
    gate, up, result = (context.get_local(name).as_proxy() for name in ("gate", "up", "result"))

    def replayed(*stand_ins: Any) -> Any:
        values = dict(zip((gate.node, up.node), stand_ins))
        return _replay(result.node, values) if isinstance(result, torch.fx.Proxy) else result

    _latest.formula = formula_of(replayed)


@constant_when_compiled
def _recorded() -> tuple[str, tuple[float, ...]]:
    return _latest.formula.steps, tuple(_latest.formula.constants)


def traced_formula_of(function: Callable[..., Any]) -> Formula:
    from torch._dynamo.comptime import comptime

    gate, up = torch.empty(0, dtype=torch.float32), torch.empty(0, dtype=torch.float32)
    result = gated_by(function, gate, up)  # noqa: F841, since the next line reads it
    comptime(_record_traced)
    steps, constants = _recorded()
    return Formula(steps, list(constants))
