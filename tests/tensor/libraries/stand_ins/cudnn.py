"""cuDNN."""

import math

import torch
import torch.nn.functional as F

from .calling import (
    OBJECTS,
    SCRATCH,
    create,
    memory,
    numbers,
    offer,
    require_stream,
    spoil,
    store,
    take_stream,
    update,
)

_TYPES = {0: torch.float32, 1: torch.float64, 2: torch.float16, 9: torch.bfloat16}
_USUAL_MATH, _TENSOR_CORES, _NO_TENSOR_CORES = 0, 1, 3
_REFUSED, _UNREPEATABLE, _GREEDY, _PLAIN, _GOOD = range(5)


def _set_tensor(handle, type, rank, sizes, strides):
    sizes = numbers(sizes, rank)
    assert rank >= 4 and min(sizes) > 0 and math.prod(sizes) < 2**31
    update(handle, form=(_TYPES[type], sizes, numbers(strides, rank)))


def _set_filter(handle, type, channels_last, rank, sizes):
    assert rank >= 4 and min(numbers(sizes, rank)) > 0
    order = [0, *range(2, rank), 1] if channels_last else [*range(rank)]
    like = torch.empty_permuted(numbers(sizes, rank), order, device="meta")
    update(handle, form=(_TYPES[type], like.shape, like.stride()))


def _set_convolution(handle, axes, padding, stride, dilation, mode, compute_type):
    assert mode == 1 and compute_type in (0, 1)
    settings = [numbers(each, axes) for each in (stride, padding, dilation)]
    assert axes >= 2 and min(settings[0] + settings[2]) > 0 and min(settings[1]) >= 0
    update(handle, settings=settings, groups=1, math=_USUAL_MATH, compute_type=compute_type)


def _set_groups(handle, groups):
    assert groups > 0
    update(handle, groups=groups)


def _set_math(handle, math):
    assert math in (_USUAL_MATH, _TENSOR_CORES, _NO_TENSOR_CORES)  # 2 would round fp32 to fp16
    update(handle, math=math)


def _suggest(handle, first, second, convolution, result, wanted, found, suggestions):
    """Whatever arithmetic the descriptor has, a suggestion may be for cuDNN's usual one."""
    types = {OBJECTS[each].form[0] for each in (first, second, result)}
    how = OBJECTS[convolution]
    assert len(types) == 1 and how.compute_type == (types == {torch.float64})
    # Tensor cores want whole vectors of channels.
    is_plain = OBJECTS[first].form[1][1] % 8 != 0
    algorithms = [_REFUSED, _UNREPEATABLE, _GREEDY, _PLAIN if is_plain else _GOOD]
    rows = memory(suggestions, torch.int32, [wanted, 12]).zero_()
    for row, algorithm in zip(rows, algorithms, strict=False):
        row[:2] = torch.tensor([algorithm, 3000 * (algorithm == _REFUSED)])
        row[6] = int(algorithm != _UNREPEATABLE)
        row[7] = _TENSOR_CORES if how.math == _TENSOR_CORES and not is_plain else _USUAL_MATH
    store(found, len(algorithms))


def _workspace_bytes(how, algorithm):
    assert (algorithm, how.math) != (_PLAIN, _TENSOR_CORES)
    return 2**40 if algorithm == _GREEDY else SCRATCH * (1 + how.math)


def _measure(handle, first, second, convolution, result, algorithm, size):
    store(size, _workspace_bytes(OBJECTS[convolution], algorithm), "u")


def _tensor(descriptor, address):
    assert address % 16 == 0
    return memory(address, *OBJECTS[descriptor].form)


def _blend(out, alpha, beta, value):
    wide = torch.float64 if out.dtype == torch.float64 else torch.float32
    assert numbers(alpha, 1, wide) + numbers(beta, 1, wide) == [1, 0] and out.shape == value.shape
    out.copy_(value)


def _convolution(formula):
    def run(handle, alpha, a_form, a, b_form, b, how, algorithm, work, size, beta, out_form, out):
        how, out = OBJECTS[how], _tensor(out_form, out)
        a, b = _tensor(a_form, a), _tensor(b_form, b)
        require_stream(handle)
        assert algorithm in (_PLAIN, _GOOD) and work % 16 == 0
        spoil(work, size, _workspace_bytes(how, algorithm))
        if a.dtype == torch.float32 and how.math != _NO_TENSOR_CORES:  # TF32
            a, b = ((each.view(torch.int32) & -(2**13)).view(a.dtype) for each in (a, b))
        value = formula(f"conv{a.dim() - 2}d", a.double(), b.double(), out.shape)
        _blend(out, alpha, beta, value(*how.settings, how.groups))

    return run


def _set_pooling(handle, mode, keeps_nan, axes, window, padding, stride):
    assert keeps_nan and axes >= 2
    update(handle, mode=mode, settings=[numbers(each, axes) for each in (window, stride, padding)])


def _pool(handle, how, alpha, x_form, x, beta, y_form, y):
    require_stream(handle)
    how, x = OBJECTS[how], _tensor(x_form, x).double()
    pool = getattr(F, f"{'avg' if how.mode in (1, 2) else 'max'}_pool{x.dim() - 2}d")
    options = {"count_include_pad": False} if how.mode == 2 else {}
    _blend(_tensor(y_form, y), alpha, beta, pool(x, *how.settings, **options))


for _thing in ("Tensor", "Filter", "Convolution", "Pooling"):
    offer(f"cudnnCreate{_thing}Descriptor", "p", create)
    offer(f"cudnnDestroy{_thing}Descriptor", "p", OBJECTS.pop)
for _way, _formula in {
    "Forward": lambda name, x, w, _: lambda *how: getattr(F, name)(x, w, None, *how),
    "BackwardData": lambda name, w, dy, size: (
        lambda *how: getattr(F.grad, name + "_input")(size, w, dy, *how)
    ),
    "BackwardFilter": lambda name, x, dy, size: (
        lambda *how: getattr(F.grad, name + "_weight")(x, size, dy, *how)
    ),
}.items():
    offer(f"cudnnGetConvolution{_way}Algorithm_v7", "pppppipp", _suggest)
    offer(f"cudnnGetConvolution{_way}WorkspaceSize", "pppppip", _measure)
    offer(f"cudnnConvolution{_way}", "pppppppipuppp", _convolution(_formula))
offer("cudnnCreate", "p", create)
offer("cudnnSetTensorNdDescriptor", "piipp", _set_tensor)
offer("cudnnSetFilterNdDescriptor", "piiip", _set_filter)
offer("cudnnSetConvolutionNdDescriptor", "pipppii", _set_convolution)
offer("cudnnSetConvolutionGroupCount", "pi", _set_groups)
offer("cudnnSetConvolutionMathType", "pi", _set_math)
offer("cudnnSetPoolingNdDescriptor", "piiippp", _set_pooling)
offer("cudnnPoolingForward", "pppppppp", _pool)
offer("cudnnSetStream", "pp", take_stream)
