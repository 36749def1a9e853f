"""What each function should return, in float64 and plain torch. Nothing here uses the package."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Scaled = tuple[Tensor, Tensor]
Operand = Tensor | Scaled
Block = tuple[int | None, int | None]

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
SCORINGS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "softmax": lambda x: x.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda x: F.softplus(x).sqrt(),
}


def relative_error(result: Tensor, expected: Tensor) -> float:
    """The relative Frobenius error; NaN if `result` holds one, so compare with `<=`."""
    if result.shape != expected.shape:
        raise AssertionError(f"shape {tuple(result.shape)}, expected {tuple(expected.shape)}")
    difference = (result.to(expected.device).double() - expected.double()).norm()
    return 0.0 if difference == 0 else float(difference / expected.double().norm())


def block_count(size: int, block: int | None) -> int:
    return 1 if block is None else -(-size // block)


def scale_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    return (*shape[:-2], block_count(shape[-2], block[0]), block_count(shape[-1], block[1]))


def block_of(size: int, scales: int) -> int | None:
    """The block that `scales` scales along an axis of `size` elements stand for."""
    if scales == 1:
        return None
    return next(block for block in (1, 16, 32, 64, 128) if block_count(size, block) == scales)


def spread(scale: Tensor, shape: Sequence[int]) -> Tensor:
    """Repeats each scale over its block, so that the result broadcasts to `shape`."""
    if scale.numel() == 1:
        return scale.reshape(())
    for axis in range(-min(2, len(shape)), 0):
        block = block_of(shape[axis], scale.shape[axis])
        if block is not None:
            scale = scale.index_select(
                axis, torch.arange(shape[axis], device=scale.device) // block
            )
    return scale


def real(operand: Operand) -> Tensor:
    if isinstance(operand, Tensor):
        return operand.double()
    data, scale = operand
    return data.double() * spread(scale.float().double(), data.shape)


def limits(dtype: torch.dtype) -> torch.finfo | torch.iinfo:
    return torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    x = x if dtype.is_floating_point else x.round()
    return x.clamp(limits(dtype).min, limits(dtype).max).to(dtype)


def quantize(
    x: Tensor, dtype: torch.dtype = E4M3, block: Block = (1, 128), power_of_two: bool = False
) -> Scaled:
    """In fp32, since the result is defined to the bit."""
    x = x.float()
    rows, cols = x.shape[-2:]
    height, width = min(block[0] or rows, rows), min(block[1] or cols, cols)
    padded = F.pad(x.abs(), (0, -cols % width, 0, -rows % height))
    amax = padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, height)).amax((-3, -1))
    # On CUDA, torch would turn a division by a Python number into a multiplication.
    scale = amax.clamp(min=1e-30) / torch.full_like(amax, limits(dtype).max)
    if power_of_two:
        mantissa, _ = torch.frexp(scale)
        scale = torch.where(mantissa == 0.5, scale, scale / mantissa)
    return saturate(x * spread(torch.ones_like(scale) / scale, x.shape), dtype), scale


def as_input_of(x: Tensor, weight: Operand, plain_type: torch.dtype) -> Tensor:
    """The values of `x` [M, K] as `linear` and `moe` multiply them with `weight`."""
    if isinstance(weight, Tensor):
        return x.to(plain_type).double()
    data, scale = weight
    block = None if scale.numel() == 1 else block_of(data.shape[-1], scale.shape[-1])
    return real(quantize(x, data.dtype, (1, block)))


def gemm(
    a: Operand,
    b: Operand,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
) -> Tensor:
    result = alpha * (real(a) @ real(b).mT)
    if c is not None and beta != 0:
        result = result + beta * c.double()
    if bias is not None:
        result = result + bias.double()
    return ACTIVATIONS[activation](result)


def member(stack: Operand, index: int) -> Operand:
    """One matrix of a stack. Halves that were quantised apart get a row of scales for each row."""
    if isinstance(stack, Tensor):
        return stack[index]
    data, scale = stack
    if scale.numel() == 1:
        return data[index], scale
    if scale.dim() == data.dim():
        return data[index], scale[index]
    half, width = data.shape[1] // 2, scale.shape[-1]
    halves = [spread(part, (half, width)).expand(half, width) for part in scale[index].float()]
    return data[index], torch.cat(halves)


def grouped_gemm(a: Operand, b: Operand, offsets: Sequence[int]) -> Tensor:
    rows = real(a)
    result = rows.new_zeros(len(rows), (b if isinstance(b, Tensor) else b[0]).shape[1])
    start = 0
    for group, offset in enumerate(offsets):
        end = min(max(offset, start), len(rows))
        if end > start:
            result[start:end] = gemm(rows[start:end], member(b, group))
        start = end
    return result


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str | None = "softmax",
    bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    normalize: bool = True,
    scale: float = 1.0,
    group_score: str = "top_two",
) -> tuple[Tensor, Tensor]:
    def ranking(values: Tensor) -> Tensor:
        return (-values).argsort(dim=-1, stable=True)  # torch sorts NaN last

    scores = SCORINGS[scoring](logits.double())
    choice = scores if bias is None else scores + bias.double()
    order = ranking(choice)
    if num_groups > 1:
        grouped = choice.unflatten(-1, (num_groups, -1))
        counted = {"top_two": 2, "max": 1}[group_score]
        group_scores = grouped.gather(-1, ranking(grouped)[..., :counted]).sum(-1)
        dropped = ranking(group_scores).argsort(-1) >= top_groups
        is_out = dropped.gather(-1, order // grouped.shape[-1])
        order = order.gather(-1, is_out.int().argsort(dim=-1, stable=True))
    ids = order[..., :top_k]
    weights = scores.gather(-1, ids)
    if normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return ids, weights * scale


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def moe(
    x: Tensor,
    gate_up: Operand,
    down: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    gated: Callable[[Tensor, Tensor], Tensor] = swiglu,
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """With the roundings of the real layer: both products' inputs, and bf16 experts' outputs."""
    experts = len(down if isinstance(down, Tensor) else down[0])
    result = torch.zeros_like(x, dtype=torch.float64)
    for expert in expert_ids.unique().tolist():
        if not 0 <= expert < experts:
            continue
        tokens, slots = (expert_ids == expert).nonzero(as_tuple=True)
        first, second = member(gate_up, expert), member(down, expert)
        bias = None if gate_up_bias is None else gate_up_bias[expert]
        both = gemm(as_input_of(x[tokens], first, x.dtype), first, bias=bias)
        gate, up = (both[:, 0::2], both[:, 1::2]) if interleaved else both.chunk(2, dim=-1)
        bias = None if down_bias is None else down_bias[expert]
        output = gemm(as_input_of(gated(gate, up), second, x.dtype), second, bias=bias)
        weights = expert_weights[tokens, slots].double()
        output = output.to(torch.float32 if x.dtype == torch.float16 else x.dtype)
        result.index_add_(0, tokens, output.double() * weights[:, None])
    return result
