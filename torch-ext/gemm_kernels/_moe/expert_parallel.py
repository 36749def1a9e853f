"""A mixture-of-experts layer whose experts are spread over the ranks of a process group.

Each pass is one all-to-all to the experts' ranks, `moe` or its backward pass there, and one back.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._base import modes
from .._base.calls import any_requires_grad, differentiable, without_backward
from .._base.transforms import refuse_hidden_derivatives
from .._quantize.activations import Activation, GatedActivation
from .._quantize.operand import Operand, Parts, parts_of
from .._quantize.quantized import in_compute_type
from .agreement import Terms, agree, tell_of_refusal
from .backward import Layer, Settings, moe_gradients
from .exchange import Exchange
from .layer import run_moe
from .placement import Placement, destinations, with_capacity, without_gaps


class _Call(NamedTuple):
    """A checked call, with its tokens placed."""

    experts: tuple[Parts, ...]  # in the compute type
    options: tuple[Any, ...]  # the last arguments of `run_moe`
    settings: Settings
    terms: Terms
    rank: int
    ids: Tensor
    placement: Placement
    exchange: Exchange
    without_backward: list[int]  # ranks, as far as they are known


class _Arrived(NamedTuple):
    """What the backward pass keeps. Only with a capacity can something be invalid."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    ranks_disagree: Tensor | None


def _totals(call: _Call, rows: Tensor, ranks_disagree: Tensor | None, like: Tensor) -> Tensor:
    """Each token's sum of the rows that came back, or NaN if that would be wrong."""
    total, missed = call.placement.summed(rows), call.placement.missed
    if missed is not None and ranks_disagree is not None:
        total.masked_fill_((missed.any(dim=0) | ranks_disagree)[:, None], torch.nan)
    # Autograd would forbid changing a view in place.
    return total.view(like.shape).to(like.dtype, copy=True)


def _forward(call: _Call, x: Tensor, expert_weights: Tensor) -> tuple[Tensor, _Arrived]:
    placement, terms = call.placement, call.terms
    parts = [
        placement.spread(x.reshape(call.ids.shape[0], terms.hidden)),
        placement.spread(call.ids, padding=-1),
        placement.spread(expert_weights.reshape(call.ids.shape).float()),
    ]
    if placement.missed is not None:  # no host has compared the terms, so they travel along
        parts.append(placement.tokens.new_full((parts[0].shape[0], 1), terms.as_number()))
    rows, ids, weights, *their_terms = call.exchange.run(*parts)
    ranks_disagree = (their_terms[0] != terms.as_number()).any() if their_terms else None

    # Other ranks' experts and the padding fall outside [0, experts), and add nothing here.
    ids = ids - call.rank * terms.experts
    # A rank's share may overflow fp16 where the total does not.
    mode = modes.PLAIN_TYPES[torch.float32] if x.dtype == torch.float16 else 0
    gate_up, down = call.experts
    partial = run_moe(mode, rows, gate_up, down, ids, weights, *call.options)
    (returned,) = call.exchange.back().run(partial)
    return _totals(call, returned, ranks_disagree, x), _Arrived(rows, ids, weights, ranks_disagree)


def _backward(
    call: _Call, gradient: Tensor, layer: Layer, arrived: _Arrived, wanted: tuple[bool, ...]
) -> list[Tensor | None]:
    """The gradients of the first six tensors of `layer`."""
    placement, ranks_disagree = call.placement, arrived.ranks_disagree
    gradient = gradient.reshape(call.ids.shape[0], call.terms.hidden)
    parts = [placement.spread(gradient)]
    if placement.missed is not None:
        # Tells each rank if its experts' gradients lack a token's part.
        lacks = (placement.missed & (gradient != 0).any(dim=1)).any(dim=1, keepdim=True)
        capacity = parts[0].shape[0] // lacks.shape[0]
        parts.append(lacks.to(torch.uint8).repeat(1, capacity).view(-1, 1))
    gradient, *lacking = call.exchange.run(*parts)

    # Another rank may want the gradients of its tokens, whatever this one wants.
    wanted = (True, wanted[1], wanted[2], True, wanted[4], wanted[5])
    here = Layer(
        arrived.x, layer.gate_up, layer.down, arrived.weights, *layer[4:8], arrived.ids, *layer[9:]
    )
    of_x, of_gate_up, of_down, of_weights, *of_biases = moe_gradients(
        gradient, here, call.settings, wanted
    )
    assert of_x is not None and of_weights is not None
    of_x, of_weights = call.exchange.back().run(of_x, of_weights)

    if ranks_disagree is not None:
        is_wrong = (lacking[0] != 0).any() | ranks_disagree
        for of_experts in (of_gate_up, of_down, *of_biases):
            if of_experts is not None:
                of_experts.masked_fill_(is_wrong, torch.nan)
    of_x = _totals(call, of_x, ranks_disagree, layer.x)
    of_weights = _totals(call, of_weights, ranks_disagree, layer.expert_weights)
    return [of_x, of_gate_up, of_down, of_weights, *of_biases]


class _ExpertParallel(torch.autograd.Function):
    """One node, so that a rank joins in both exchanges whichever of its inputs need a gradient."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Any) -> Tensor:
        layer = Layer(*tensors)
        result, arrived = _forward(call, layer.x, layer.expert_weights)
        ctx.call = call._replace(experts=(), options=())  # frees what `compute_dtype` has cast
        ctx.save_for_backward(*tensors, *arrived)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.call.without_backward:
            raise RuntimeError(
                "every rank must take part in the backward pass of expert_parallel_moe, but ranks "
                f"{ctx.call.without_backward} cannot; on each, enable gradients, let x require "
                "one even if it is empty, and freeze quantised experts"
            )
        saved, count = ctx.saved_tensors, len(Layer._fields)
        layer, wanted = Layer(*saved[:count]), ctx.needs_input_grad[1:7]
        with torch.no_grad():
            gradients = _backward(ctx.call, gradient, layer, _Arrived(*saved[count:]), wanted)
        if torch.is_grad_enabled():  # a second derivative would end at the exchanges, unnoticed
            inputs = (gradient, *layer)
            gradients = [of if of is None else without_backward(of, inputs) for of in gradients]
        return (None, *gradients, *[None] * (count - len(gradients)))


def _capacity_of(x: Tensor, max_tokens: int | None, capacity: int | None) -> int | None:
    if capacity is not None:
        modes.require_count("capacity", capacity)
    if max_tokens is None:
        return capacity
    modes.require_count("max_tokens", max_tokens, least=0)
    if x.shape[:-1].numel() > max_tokens:
        raise ValueError(
            f"x has {x.shape[:-1].numel()} tokens, but max_tokens is {max_tokens}; "
            "raise it on every rank"
        )
    worst_case = max(max_tokens, 1)  # the terms need a row to travel in
    return worst_case if capacity is None else min(capacity, worst_case)


def expert_parallel_moe(
    x: Tensor,
    gate_up: Operand,
    down: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    max_tokens: int | None = None,
    capacity: int | None = None,
    activation: Activation = "silu",
    gated: bool = True,
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    compute_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """`moe` over a process group. All its ranks run the call together, and its backward pass.

    Each rank passes its own tokens and its own experts: with L on each, rank r holds the ids from
    `r * L` to `(r + 1) * L - 1`. A token goes once to each rank that holds any of its experts.

    By default the token counts are read on the host. With `max_tokens` or `capacity`, each equal on
    all ranks, nothing is, so the call can be captured in a CUDA graph or compiled whole.
    `max_tokens` is the most tokens that any rank passes. `capacity` is the most that one rank sends
    to one rank, by default `max_tokens`. A token that does not fit gets a row of NaN.
    """
    if not dist.is_available() or not dist.is_initialized():
        raise ValueError("group needs torch.distributed; call init_process_group first")
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError("group does not hold this process; call this on its members only")
    options = (activation, interleaved, gate_up_bias, down_bias, None, batch_invariant, gated)

    try:
        first, second = parts_of("gate_up", gate_up), parts_of("down", down)
        layer = Layer.of(x, first, second, expert_ids, expert_weights, gate_up_bias, down_bias)
        refuse_hidden_derivatives(layer)
        with torch.no_grad():
            experts = (
                in_compute_type("gate_up", first, compute_dtype),
                in_compute_type("down", second, compute_dtype),
            )
            unwritten = run_moe(
                modes.PLAN_ONLY, x, experts[0], experts[1], expert_ids, expert_weights, *options
            )
    except (TypeError, ValueError, NotImplementedError):
        # `x` tells the device to use for telling the others.
        if max_tokens is None and capacity is None and isinstance(x, Tensor):
            tell_of_refusal(x.device, ranks, group)
        raise
    capacity = _capacity_of(x, max_tokens, capacity)

    share, top_k = first.data.shape[0], expert_ids.shape[-1]
    terms = Terms(share, x.shape[-1], top_k, modes.PLAIN_TYPES[x.dtype])
    ids = expert_ids.reshape(x.shape[:-1].numel(), top_k).long()
    wanted = destinations(ids, share, ranks)
    if torch.compiler.is_compiling():
        # The compiler would drop a check whose result is unused. These rows are never sent.
        is_sent = wanted.any(dim=0).view(*x.shape[:-1], 1)
        layer = Layer(torch.where(is_sent, x, unwritten), *layer[1:])
    needs_gradient = torch.is_grad_enabled() and any_requires_grad(tuple(layer))
    frozen = layer.frozen()
    if capacity is None:
        has_backward = needs_gradient and not any_requires_grad(frozen)
        exchange, absent = agree(wanted.sum(dim=1), terms, has_backward, group)
        placement = without_gaps(wanted, sum(exchange.sent or []), top_k)
    else:
        exchange, absent = Exchange(group), []
        placement = with_capacity(wanted, capacity, top_k)

    how = GatedActivation(activation) if isinstance(activation, str) else activation
    settings = Settings(how, interleaved, compute_dtype, (first.packing, second.packing), gated)
    call = _Call(experts, options, settings, terms, rank, ids, placement, exchange, absent)
    if needs_gradient:
        return differentiable(_ExpertParallel, call, tuple(layer), frozen)
    return _forward(call, layer.x, expert_weights)[0]
