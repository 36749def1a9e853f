"""What the emulator has for NVIDIA's libraries: their manuals' rules, computed by torch on the CPU.

Each does the worst that its manual allows, such as destroying an input or all of the workspace.
"""

import ctypes
import itertools
import math
import traceback
from types import SimpleNamespace

import torch
import torch.nn.functional as F

_KINDS = {
    "p": ctypes.c_void_p,
    "i": ctypes.c_int,
    "l": ctypes.c_longlong,
    "u": ctypes.c_ulonglong,
    "f": ctypes.c_float,
    "c": ctypes.c_char,
}
_FUNCTIONS, _OBJECTS, _NUMBERS = {}, {}, itertools.count(1)
_SCRATCH = 1000  # bytes, or for cuSOLVER elements


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def _look_up(name):
    return ctypes.cast(_FUNCTIONS.get(name.decode()), ctypes.c_void_p).value


ENVIRONMENT = {"GEMM_KERNELS_STAND_INS": str(ctypes.cast(_look_up, ctypes.c_void_p).value)}


def offer(name, kinds, function):
    def guarded(*arguments):
        try:
            with torch.no_grad():
                function(*arguments)
        except Exception:
            traceback.print_exc()
            return 3
        return 0

    _FUNCTIONS[name] = ctypes.CFUNCTYPE(ctypes.c_int, *[_KINDS[kind] for kind in kinds])(guarded)


def memory(address, dtype, sizes, strides=None):
    strides = strides or torch.empty(sizes, device="meta").stride()
    count = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    buffer = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(buffer, dtype=dtype).as_strided(sizes, strides)


def numbers(address, count, dtype=torch.int32):
    return memory(address, dtype, [count]).tolist()


def store(address, value, kind="i"):
    _KINDS[kind].from_address(address).value = value


def create(address, kind="p", **fields):
    _OBJECTS[number := next(_NUMBERS)] = SimpleNamespace(**fields)
    store(address, number, kind)


def update(handle, **fields):
    vars(_OBJECTS[handle]).update(fields)


def spoil(address, size, needed=_SCRATCH):
    assert size >= needed
    ctypes.memset(address, 0xFF, size)


# cuDNN

_TYPES = {0: torch.float32, 1: torch.float64, 2: torch.float16, 9: torch.bfloat16}
_REFUSED, _UNREPEATABLE, _GREEDY, _GOOD = range(4)


def _set_tensor(handle, type, rank, sizes, strides):
    assert rank >= 4
    update(handle, form=(_TYPES[type], numbers(sizes, rank), numbers(strides, rank)))


def _set_filter(handle, type, channels_last, rank, sizes):
    order = [0, *range(2, rank), 1] if channels_last else [*range(rank)]
    like = torch.empty_permuted(numbers(sizes, rank), order, device="meta")
    update(handle, form=(_TYPES[type], like.shape, like.stride()))


def _set_convolution(handle, axes, padding, stride, dilation, mode, compute_type):
    assert mode == 1 and compute_type in (0, 1)
    settings = [numbers(each, axes) for each in (stride, padding, dilation)]
    update(handle, settings=settings, groups=1, math=0)


def _suggest(handle, first, second, convolution, result, wanted, found, suggestions):
    rows = memory(suggestions, torch.int32, [wanted, 12]).zero_()
    for algorithm in range(4):
        rows[algorithm, :2] = torch.tensor([algorithm, 3000 * (algorithm == _REFUSED)])
        rows[algorithm, 6] = int(algorithm != _UNREPEATABLE)
    store(found, 4)


def _measure(handle, first, second, convolution, result, algorithm, size):
    store(size, 2**40 if algorithm == _GREEDY else _SCRATCH, "u")


def _tensor(descriptor, address):
    assert address % 16 == 0
    return memory(address, *_OBJECTS[descriptor].form)


def _blend(out, alpha, beta, value):
    wide = torch.float64 if out.dtype == torch.float64 else torch.float32
    assert numbers(alpha, 1, wide) + numbers(beta, 1, wide) == [1, 0] and out.shape == value.shape
    out.copy_(value)


def _convolution(formula):
    def run(_, alpha, a_form, a, b_form, b, how, algorithm, work, size, beta, out_form, out):
        how, out = _OBJECTS[how], _tensor(out_form, out)
        a, b = _tensor(a_form, a), _tensor(b_form, b)
        assert algorithm == _GOOD
        spoil(work, size)
        if a.dtype == torch.float32 and how.math != 3:  # TF32
            a, b = ((each.view(torch.int32) & -(2**13)).view(a.dtype) for each in (a, b))
        value = formula(f"conv{a.dim() - 2}d", a.double(), b.double(), out.shape)
        _blend(out, alpha, beta, value(*how.settings, how.groups))

    return run


def _set_pooling(handle, mode, keeps_nan, axes, window, padding, stride):
    assert keeps_nan and axes >= 2
    update(handle, mode=mode, settings=[numbers(each, axes) for each in (window, stride, padding)])


def _pool(_, how, alpha, x_form, x, beta, y_form, y):
    how, x = _OBJECTS[how], _tensor(x_form, x).double()
    pool = getattr(F, f"{'avg' if how.mode in (1, 2) else 'max'}_pool{x.dim() - 2}d")
    options = {"count_include_pad": False} if how.mode == 2 else {}
    _blend(_tensor(y_form, y), alpha, beta, pool(x, *how.settings, **options))


for _thing in ("Tensor", "Filter", "Convolution", "Pooling"):
    offer(f"cudnnCreate{_thing}Descriptor", "p", create)
    offer(f"cudnnDestroy{_thing}Descriptor", "p", _OBJECTS.pop)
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
offer("cudnnSetConvolutionGroupCount", "pi", lambda handle, groups: update(handle, groups=groups))
offer("cudnnSetConvolutionMathType", "pi", lambda handle, math: update(handle, math=math))
offer("cudnnSetPoolingNdDescriptor", "piiippp", _set_pooling)
offer("cudnnPoolingForward", "pppppppp", _pool)


# cuSOLVER


def _offer_solvers(prefix, dtype):
    def matrix(address, rows, cols, pitch):
        assert pitch >= rows
        return memory(address, dtype, [rows, cols], [1, pitch])

    def symmetric(address, size, pitch, upper):
        a = matrix(address, size, size, pitch)
        lower = (a.T if upper else a).double().tril()
        return a, lower + lower.tril(-1).T

    def finish(info, value=0, work=None, length=_SCRATCH):
        if work:
            spoil(work, length * dtype.itemsize, _SCRATCH * dtype.itemsize)
        store(info, int(value))

    def potrf(_, upper, n, a, lda, work, length, info):
        a, whole = symmetric(a, n, lda, upper)
        lower, failure = torch.linalg.cholesky_ex(whole)
        (a.T if upper else a).copy_(lower + torch.full_like(lower, math.nan).triu(1))
        finish(info, failure, work, length)

    def getrf(_, m, n, a, lda, work, pivots, info):
        a = matrix(a, m, n, lda)
        factors, swaps, failure = torch.linalg.lu_factor_ex(a.double())
        a.copy_(factors)
        memory(pivots, torch.int32, [min(m, n)]).copy_(swaps)
        finish(info, failure, work)

    def geqrf(_, m, n, a, lda, tau, work, length, info):
        results = matrix(a, m, n, lda), memory(tau, dtype, [min(m, n)])
        for result, value in zip(results, torch.geqrf(results[0].double()), strict=True):
            result.copy_(value)
        finish(info, 0, work, length)

    def potrs(_, upper, n, count, a, lda, b, ldb, info):
        b = matrix(b, n, count, ldb)
        b.copy_(torch.cholesky_solve(b.double(), symmetric(a, n, lda, upper)[1].tril()))
        finish(info)

    def getrs(_, transposes, n, count, a, lda, pivots, b, ldb, info):
        a, b, pivots = (
            matrix(a, n, n, lda),
            matrix(b, n, count, ldb),
            memory(pivots, torch.int32, [n]),
        )
        b.copy_(torch.linalg.lu_solve(a.double(), pivots, b.double(), adjoint=bool(transposes)))
        finish(info)

    def ormqr(_, right, transposes, m, n, k, a, lda, tau, c, ldc, work, length, info):
        a, tau, c = (
            matrix(a, n if right else m, k, lda),
            memory(tau, dtype, [k]),
            matrix(c, m, n, ldc),
        )
        c.copy_(torch.ormqr(a.double(), tau.double(), c.double(), not right, bool(transposes)))
        finish(info, 0, work, length)

    def gesvd(_, of_u, of_vh, m, n, a, lda, values, u, ldu, vh, ldvh, work, length, __, info):
        assert m >= n
        a = matrix(a, m, n, lda)
        results = torch.linalg.svd(a.double(), full_matrices=of_u == b"A")
        memory(values, dtype, [n]).copy_(results.S)
        for job, address, pitch, value in [
            (of_u, u, ldu, results.U),
            (of_vh, vh, ldvh, results.Vh),
        ]:
            if job != b"N":
                matrix(address, *value.shape, pitch).copy_(value)
        a.fill_(math.nan)
        finish(info, 0, work, length)

    def syevd(_, with_vectors, upper, n, a, lda, values, work, length, info):
        a, whole = symmetric(a, n, lda, upper)
        results = torch.linalg.eigh(whole)
        memory(values, dtype, [n]).copy_(results.eigenvalues)
        a.copy_(results.eigenvectors if with_vectors else math.nan)
        finish(info, 0, work, length)

    for function, kinds, kinds_to_measure in [
        (potrf, "piipipip", "piipip"),
        (getrf, "piipippp", "piipip"),
        (geqrf, "piipippip", "piipip"),
        (potrs, "piiipipip", ""),
        (getrs, "piiipippip", ""),
        (ormqr, "piiiiipippipip", "piiiiipippip"),
        (gesvd, "pcciipippipipipp", "piip"),
        (syevd, "piiipippip", "piiipipp"),
    ]:
        name = prefix + function.__name__
        offer(name, kinds, function)
        offer(name + "_bufferSize", kinds_to_measure, lambda *given: store(given[-1], _SCRATCH))


_offer_solvers("cusolverDnS", torch.float32)
_offer_solvers("cusolverDnD", torch.float64)
offer("cusolverDnCreate", "p", create)


# cuFFT


def _plan(handle, axes, sizes, in_embed, _, __, out_embed, ___, ____, type, count, size):
    assert in_embed is None and out_embed is None and not _OBJECTS[handle].allocates
    update(handle, shape=[count, *numbers(sizes, axes, torch.int64)], type=type)
    store(size, _SCRATCH, "u")


def _transform(handle, x, out, direction):
    plan = _OBJECTS[handle]
    real, pair = (
        (torch.float64, torch.cdouble) if plan.type & 0x40 else (torch.float32, torch.cfloat)
    )
    whole, dims = plan.shape, [*range(1, len(plan.shape))]
    half = [*whole[:-1], whole[-1] // 2 + 1]
    assert x % pair.itemsize == 0 and out % pair.itemsize == 0
    spoil(vars(plan).pop("work"), _SCRATCH)
    if plan.type & 0xF == 0xA:
        memory(out, pair, half).copy_(torch.fft.rfftn(memory(x, real, whole).double(), dim=dims))
    elif plan.type & 0xF == 0xC:
        x = memory(x, pair, half)
        memory(out, real, whole).copy_(torch.fft.irfftn(x.cdouble(), whole[1:], dims, "forward"))
        x.fill_(math.nan)
    else:
        x = memory(x, pair, whole).cdouble()
        sums = (
            torch.fft.fftn(x, dim=dims)
            if direction < 0
            else torch.fft.ifftn(x, None, dims, "forward")
        )
        memory(out, pair, whole).copy_(sums)


offer("cufftCreate", "p", lambda address: create(address, "i", allocates=True))
offer("cufftDestroy", "i", _OBJECTS.pop)
offer("cufftSetAutoAllocation", "ii", lambda handle, on: update(handle, allocates=on))
offer("cufftMakePlanMany64", "iippllpllilp", _plan)
offer("cufftSetWorkArea", "ip", lambda handle, work: update(handle, work=work))
offer("cufftSetStream", "ip", lambda handle, _: update(handle))
offer("cufftXtExec", "ippi", _transform)


# cuRAND, with another sequence than Philox


def _next_uniform(handle, count):
    state = _OBJECTS[handle]
    state.offset += count
    generator = torch.Generator().manual_seed(hash((state.seed,)))
    return 1 - torch.rand(state.offset, dtype=torch.float64, generator=generator)[-count:]


def _uniform(handle, out, count):
    memory(out, torch.float32, [count]).copy_(_next_uniform(handle, count))


def _normal(handle, out, count, mean, std):
    assert count % 2 == 0
    values = torch.special.ndtri(_next_uniform(handle, count))
    memory(out, torch.float32, [count]).copy_(mean + std * values)


offer("curandCreateGenerator", "pi", lambda address, _: create(address, seed=0, offset=0))
offer("curandSetPseudoRandomGeneratorSeed", "pu", lambda handle, seed: update(handle, seed=seed))
offer("curandSetGeneratorOffset", "pu", lambda handle, offset: update(handle, offset=offset))
offer("curandGenerateUniform", "ppu", _uniform)
offer("curandGenerateNormal", "ppuff", _normal)

for _library in ("cudnn", "cusolverDn", "curand"):
    offer(_library + "SetStream", "pp", lambda handle, _: update(handle))
