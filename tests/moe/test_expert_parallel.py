"""`expert_parallel_moe` in processes on this machine, against the reference of the whole layer.

A job runs on every rank, and the tests after it check what it returned.
"""

import contextlib
import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from ..promises.test_gradients import FP8_LAYER, PLAIN_LAYER
from ..support.checks import MOE_TOLERANCE, assert_close, assert_same_bits
from ..support.data import BF16, F16, F32, Data
from ..support.reference import E4M3
from .ranks import FIRST_EMPTY, TOKENS, UNEVEN, Case, found_by, joined, spawn, step

HIDDEN, INNER, EXPERTS, TOP_K = 256, 96, 12, 3
NAMES = ("x", "gate_up", "down", "expert_ids", "expert_weights")
OF_EXPERTS = ("gate_up", "down", "gate_up_bias", "down_bias")
FORMS = {"counted": {}, "worst case": {"max_tokens": TOKENS + 3}, "capacity": {"capacity": TOKENS}}
FIXED = FORMS["worst case"]
SMALL_CAPACITY = 9


@functools.cache
def cases():
    torch.manual_seed(0)
    data = Data("cpu")

    def layer(dtype=BF16, hidden=HIDDEN, top_k=TOP_K, x_type=BF16, **changes):
        layer = data.layer(TOKENS, hidden, INNER, EXPERTS, top_k, dtype, x_type=x_type)
        tensors = dict(zip(NAMES, layer, strict=True))
        tensors["gradient"] = data.normal((TOKENS, hidden), layer[0].dtype)
        return tensors | {name: change(tensors[name]) for name, change in changes.items()}

    def with_strays():
        tensors = layer(expert_ids=torch.Tensor.long)
        ids = tensors["expert_ids"]
        ids[::2, 0], ids[1::3, 1], ids[3], ids[4] = EXPERTS, -1, -1, ids[4, 2].item()
        ids[5, 2] = 2**32 + 1
        tensors["expert_weights"][(ids < 0) | (ids >= EXPERTS)] = torch.nan
        # These tokens go nowhere, so padding that repeated a real row would spread their NaN.
        for token in (0, TOKENS - 1):
            ids[token], tensors["x"][token], tensors["gradient"][token] = -1, torch.nan, torch.nan
        return tensors

    def with_opposite_ranks(*weights):
        """Two equal experts on two ranks, whose shares nearly cancel."""
        tensors = layer(F16, top_k=2)
        for name in ("gate_up", "down"):
            tensors[name] = tensors[name][:4].repeat(3, 1, 1)
        tensors["expert_ids"] = tensors["expert_ids"][:, :1] % 4 + torch.tensor([0, 8])
        return tensors | {"expert_weights": torch.tensor(weights).repeat(TOKENS, 1)}

    def with_large_gradient():
        tensors = with_opposite_ranks(512.0, -384.0)
        tensors["gradient"] *= 40000 / Case(tensors).expected()["x"].abs().max().item()
        return tensors

    def transposed(matrix):
        return data.put(matrix, "transposed")

    biases = {
        "gate_up_bias": data.integers((EXPERTS, 2 * INNER)),
        "down_bias": data.normal((EXPERTS, HIDDEN), F32),
    }
    home = torch.tensor([0] * 15 + [8] * 25)[:, None]
    awkward = dict.fromkeys(("x", "expert_ids", "gradient"), transposed)
    return {
        "bf16": Case(layer()),
        "fp16": Case(layer(F16)),
        "fp8": Case(layer(E4M3)),
        "fp8 beside fp32": Case(layer(E4M3, x_type=F32)),
        "compute_dtype": Case(layer(), {"compute_dtype": E4M3}),
        "batch-invariant": Case(layer(), {"batch_invariant": True}),
        "biases": Case(layer() | biases, {"interleaved": True}),
        "no gate": Case(
            layer(gate_up=lambda stack: stack[:, :INNER]), {"gated": False, "activation": "relu2"}
        ),
        "awkward": Case(layer(hidden=77, top_k=1, expert_weights=torch.Tensor.bfloat16, **awkward)),
        "fewer slots than ranks": Case(layer(top_k=2)),
        "stray and repeated ids": Case(with_strays()),
        "a rank without tokens": Case(layer(), counts=FIRST_EMPTY),
        "a rank without work": Case(layer(expert_ids=lambda ids: ids % 4)),
        "tokens at home": Case(layer(expert_ids=lambda ids: ids % 4 + home)),
        "shares overflow fp16": Case(with_opposite_ranks(2.0**20, 2.0**11 - 2.0**20)),
        "shares of a gradient overflow fp16": Case(with_large_gradient()),
    }


# What else these could train does not fit into fp16.
TRAINED = {"shares overflow fp16": [], "shares of a gradient overflow fp16": ["x"]}
CASES = [
    *("bf16", "fp16", "fp8", "fp8 beside fp32", "compute_dtype", "batch-invariant", "biases"),
    *("no gate", "awkward", "fewer slots than ranks", "stray and repeated ids"),
    *("a rank without tokens", "a rank without work", "tokens at home", *TRAINED),
]
JOBS = []


def job(function):
    JOBS.append(function)
    return function


@pytest.fixture(
    params=[
        ("gloo", "cpu", 2),
        ("gloo", "cpu", 3),
        pytest.param(("gloo", "cuda", 3), marks=pytest.mark.gpu),
        pytest.param(("nccl", "cuda", 1), marks=pytest.mark.gpu),
    ],
    ids=lambda group: "-".join(map(str, group)),
)
def group(request):
    return request.param


@pytest.fixture
def found(group, made_once):
    def fill(folder):
        # Remembered, or every test would start the processes again.
        try:
            spawn(JOBS, *group, folder)
        except Exception as error:
            (folder / "failure").write_text(str(error))

    folder = made_once("-".join(map(str, ("expert-parallel", *group))), fill)

    def of(job):
        failure, results = folder / "failure", found_by(job, folder)
        assert len(results) == group[2], failure.read_text()
        return results

    return of


def check(ours, case, rows=slice(None)):
    """Every tensor in `ours`; of those with a row for each token, only `rows`."""
    expected = case.expected()
    in_fp8 = "compute_dtype" in case.options or isinstance(case.tensors["down"], tuple)
    for name, tensor in ours.items():
        assert tensor.dtype == case.tensors["x" if name == "result" else name].dtype
        tolerance = MOE_TOLERANCE if name == "result" else FP8_LAYER if in_fp8 else PLAIN_LAYER
        part = slice(None) if name in OF_EXPERTS else rows
        assert_close(tensor[part], expected[name][part], tolerance)


def destinations(case, ranks):
    """For each rank, `[its tokens, ranks]`."""
    holders = case.tensors["expert_ids"] // (EXPERTS // ranks)
    return (holders[:, :, None] == torch.arange(ranks)).any(1).split(case.counts[ranks])


def error_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except (TypeError, ValueError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


# Results and gradients


@job
def every_case(rank):
    return {
        name: {form: rank.step(case, TRAINED.get(name), **FORMS[form]) for form in FORMS}
        for name, case in cases().items()
    }


def test_no_case_is_left_out():
    assert list(cases()) == CASES


@pytest.mark.parametrize("name", CASES)
def test_every_form_matches_the_reference(found, group, name):
    ours = {form: joined([rank[name][form] for rank in found(every_case)]) for form in FORMS}
    for form in FORMS:
        assert list(ours[form]) == ["result", *TRAINED.get(name, cases()[name].trained())]
        check(ours[form], cases()[name])
        # On a GPU, the number of rows picks the kernels.
        if group[1] == "cpu":
            assert_same_bits(ours[form], ours["counted"])
        elif name == "batch-invariant":
            assert_same_bits(ours[form]["result"], ours["counted"]["result"])


@job
def in_other_ways(rank):
    case, steps = cases()["biases"], {}
    tensors = rank.part(case)
    batched = {name: tensors[name][None] for name in tensors if name not in OF_EXPERTS}
    for form in FORMS:
        layer = rank.layer(**case.options, **FORMS[form])
        checkpointed = functools.partial(checkpoint, layer, use_reentrant=False)
        in_batch = step(layer, tensors | batched, case.trained())
        steps[form] = [
            step(layer, tensors, case.trained()),
            step(layer, tensors, []),
            step(lambda layer=layer, **given: layer(**given).mul_(1), tensors, case.trained()),
            step(checkpointed, tensors, case.trained()),
            {name: value if name in OF_EXPERTS else value[0] for name, value in in_batch.items()},
            # No two ranks want the same gradient.
            step(layer, tensors, [["x"], ["down_bias"], ["expert_weights"]][rank.index]),
            step(layer, tensors, [["gate_up"], ["x"], ["down"]][rank.index]),
        ]
    return steps


def test_the_bits_repeat_whatever_each_rank_trains(found):
    for first, others in zip(found(every_case), found(in_other_ways), strict=True):
        for form in FORMS:
            for other in others[form]:
                assert_same_bits(other, {name: first["biases"][form][name] for name in other})


@job
def with_nothing(rank):
    data, steps = Data(rank.device), []
    for tokens, hidden, experts, top_k in [
        (0, 16, 2, 2),
        (3, 0, 2, 2),
        (3, 16, 2, 0),
        (3, 16, 0, 2),
    ]:
        shapes = [(tokens, hidden), (experts, 32, hidden), (experts, hidden, 16)]
        ids, weights = data.routing(tokens, 2, top_k)
        tensors = dict(zip(NAMES, [*map(data.normal, shapes), ids, weights], strict=True))
        tensors["gradient"] = tensors["x"]
        for form in ({}, {"max_tokens": tokens}):
            steps.append((tensors, step(rank.layer(**form), tensors, Case(tensors).trained())))
    return steps


def test_sizes_of_zero(found):
    for steps in found(with_nothing):
        for tensors, ours in steps:
            like = tensors | {"result": tensors["x"]}
            for name, tensor in ours.items():
                assert tensor.shape == like[name].shape and not tensor.any()


# What travels


class HostReads(TorchDispatchMode):
    """Refuses what would wait for a GPU, or copy from the host."""

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        assert torch.Tag.data_dependent_output not in op.tags, op
        assert "nonzero" not in str(op) and "masked_select" not in str(op), op
        assert op is not torch.ops.aten.lift_fresh.default, op
        if op is torch.ops.aten.index.Tensor:
            assert all(index is None or index.dtype != torch.bool for index in arguments[1])
        return op(*arguments, **options or {})


@job
def exchanges(rank):
    def sizes(form):
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            step(rank.layer(**form), tensors, case.trained())
        return [(len(call.args[1]), call.args[3]) for call in spy.call_args_list]

    case = cases()["bf16"]
    tensors = rank.part(case)
    with HostReads(), mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError):
        fixed = [sizes({"max_tokens": TOKENS, "capacity": rows}) for rows in (5, 1000)]
    return sizes({}), *fixed


def test_a_token_goes_once_to_each_of_its_ranks(found, group):
    wanted = destinations(cases()["bf16"], group[2])
    for (counted, _, _), tokens in zip(found(exchanges), wanted, strict=True):
        assert len(counted) == 5 and counted[1][1] == tokens.sum(0).tolist()


def test_the_fixed_form_has_two_equal_exchanges_in_each_pass_and_reads_nothing(found, group):
    for _, small, large in found(exchanges):
        assert small == [(group[2] * 5, None)] * 4
        assert large == [(group[2] * TOKENS, None)] * 4


# Overflow


def crowded(ranks, ignore_lost=False):
    """A case in which only the first rank gets too many tokens, and those that do not fit."""
    case = cases()["biases"]
    ids = case.tensors["expert_ids"] % 4
    ids[::6, 0] += 8
    tensors = case.tensors | {"expert_ids": ids}
    wanted = destinations(replace(case, tensors=tensors), ranks)
    lost = torch.cat([(each & (each.cumsum(0) > SMALL_CAPACITY)).any(1) for each in wanted])
    assert lost.any() and not lost.all()
    if ignore_lost:
        tensors["gradient"] = tensors["gradient"].masked_fill(lost[:, None], 0)
    return replace(case, tensors=tensors), lost


@job
def overflowing(rank):
    forms = {"capacity": SMALL_CAPACITY}, {"capacity": SMALL_CAPACITY, "max_tokens": TOKENS}
    return [rank.step(crowded(rank.ranks, bool(i))[0], **form) for i, form in enumerate(forms)]


def check_lost(ours, lost):
    for name in ("result", "x", "expert_weights"):
        assert ours[name][lost].isnan().all()


def test_what_lacks_a_token_is_nan_and_the_rest_is_right(found, group):
    case, lost = crowded(group[2])
    ours, share = joined([rank[0] for rank in found(overflowing)]), EXPERTS // group[2]
    check_lost(ours, lost)
    expected = case.expected()
    for name in OF_EXPERTS:
        gradient = ours.pop(name)
        assert gradient[:share].isnan().all()
        if group[2] > 1:
            assert_close(gradient[share:], expected[name][share:], PLAIN_LAYER)
    check(ours, case, ~lost)


def test_a_lost_token_that_the_loss_ignores_spoils_no_expert(found, group):
    case, lost = crowded(group[2], ignore_lost=True)
    ours = joined([rank[1] for rank in found(overflowing)])
    check_lost(ours, lost)
    check(ours, case, ~lost)


# Mistakes


@job
def mistakes(rank):
    def odd(**changes):
        """Only the last rank makes the mistake."""
        return tensors | changes if rank.index == rank.ranks - 1 else tensors

    tensors, layer = rank.part(cases()["bf16"]), rank.layer()
    fewer = odd(gate_up=tensors["gate_up"][1:], down=tensors["down"][1:])
    halves = odd(**{name: tensors[name].half() for name in ("x", "gate_up", "down", "gradient")})
    # One more slot fits into the message's gaps, so all ranks still send equally many bytes.
    wide = odd(**{name: tensors[name][:, [0, 1, 2, 2]] for name in NAMES[3:]})
    found = {
        "refused": error_of(step, layer, odd(down=tensors["down"][:, 1:]), ["x"]),
        "terms": [error_of(step, layer, each, ["x"]) for each in (fewer, halves, wide)],
        "unread terms": [step(rank.layer(**FIXED), each, ["x", "down"]) for each in (fewer, wide)],
        "forms": [
            error_of(step, rank.layer(**form), tensors, [])
            for form in ({"max_tokens": 6}, {"max_tokens": 50.0}, {"capacity": 0})
        ],
    }
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(tensors["x"], tensors["gradient"])
        found["tangent"] = error_of(step, layer, odd(x=dual), [])

    is_last = rank.index == rank.ranks - 1
    found["untrained"] = error_of(step, layer, tensors, [] if is_last else ["x"])
    frozen = rank.part(cases()["fp8"])
    frozen["down"][1].requires_grad_(is_last)
    found["scale"] = error_of(step, layer, frozen, ["x"])

    x = tensors["x"].requires_grad_()
    result = layer(**{name: tensors[name] for name in NAMES})
    (of_x,) = torch.autograd.grad(result, x, tensors["gradient"], create_graph=True)
    found["second"] = error_of((of_x + x).sum().backward)
    return found


def test_all_ranks_raise_if_one_is_refused(found, group):
    *others, last = found(mistakes)
    assert last["refused"].startswith("ValueError") and "down" in last["refused"]
    assert last["tangent"].startswith("NotImplementedError")
    for rank in others:
        for name in ("refused", "tangent"):
            assert rank[name].startswith(f"ValueError: rank {group[2] - 1} of the group")


def test_ranks_that_disagree_raise_or_get_nan(found, group):
    if group[2] == 1:
        pytest.skip("needs several ranks")
    for rank in found(mistakes):
        assert all(e.startswith("ValueError") and "must be equal" in e for e in rank["terms"])
        assert all(value.isnan().all() for each in rank["unread terms"] for value in each.values())


def test_a_bad_bound_is_refused(found):
    for rank in found(mistakes):
        too_many, no_int, zero = rank["forms"]
        assert too_many.startswith("ValueError: x has") and "max_tokens is 6" in too_many
        assert no_int.startswith("TypeError: max_tokens is 50.0")
        assert zero.startswith("ValueError: capacity is 0")


def test_a_backward_pass_that_one_rank_cannot_join_raises(found, group):
    *others, last = found(mistakes)
    assert last["untrained"] == "no error"
    assert last["scale"].startswith("NotImplementedError")
    for rank in others:
        assert f"ranks [{group[2] - 1}] cannot" in rank["untrained"]
        assert f"ranks [{group[2] - 1}] cannot" in rank["scale"]


def test_a_second_derivative_is_refused(found):
    assert all("first order" in rank["second"] for rank in found(mistakes))


@job
def in_a_smaller_group(rank):
    if rank.ranks < 3:
        return None
    group = dist.new_group([1, 2])
    if rank.index == 0:
        return error_of(rank.step, cases()["bf16"], group=group)
    member = replace(rank, index=rank.index - 1, ranks=2)
    return [member.step(cases()["bf16"], group=group, **form) for form in FORMS.values()]


def test_ranks_count_within_their_group(found, group):
    if group[2] < 3:
        pytest.skip("needs three ranks")
    outsider, *members = found(in_a_smaller_group)
    assert outsider.startswith("ValueError: group does not hold this process")
    for steps in zip(*members, strict=True):
        check(joined(steps), cases()["bf16"])


# Graphs


@contextlib.contextmanager
def without_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def captured(function):
    function()  # NCCL connects at its first exchange
    with without_waits():
        function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()

    def replay():
        graph.replay()
        return {name: tensor.clone() for name, tensor in results.items()}

    return replay


def routings(ranks):
    """Cases of one shape, and their lost tokens: none, some, and none again."""
    case, none = cases()["biases"], torch.zeros(TOKENS, dtype=torch.bool)

    def sparse(first):
        ids = torch.full_like(case.tensors["expert_ids"], -1)
        ids[first::5] = case.tensors["expert_ids"][first::5]
        return replace(case, tensors=case.tensors | {"expert_ids": ids}), none

    return [sparse(0), crowded(ranks, ignore_lost=True), sparse(1)]


def replayed(rank):
    case = cases()["biases"]
    tensors, layer = rank.part(case), rank.layer(**case.options, capacity=SMALL_CAPACITY)
    run = functools.partial(step, layer, tensors, case.trained())
    replay, steps = captured(run) if rank.device == "cuda" else run, []
    for other, _ in routings(rank.ranks):
        for name, value in rank.part(other).items():
            tensors[name].copy_(value)
        steps.append((replay(), run()))
    return steps


@pytest.mark.parametrize(
    "group", [("gloo", "cpu", 1), pytest.param(("nccl", "cuda", 1), marks=pytest.mark.gpu)], ids=str
)
def test_a_captured_step_follows_the_routing(tmp_path, group):
    """The CPU has no graphs, and only checks the test."""
    spawn([replayed], *group, tmp_path)
    for (ours, eager), (case, lost) in zip(*found_by(replayed, tmp_path), routings(1), strict=True):
        assert_same_bits(ours, eager)
        check_lost(ours, lost)
        check(ours, case, ~lost)


def compiled(rank):
    def both(case, trained, backend, **form):
        torch.compiler.reset()
        layer = rank.layer(**case.options, **form)
        graph = torch.compile(layer, fullgraph=bool(form), backend=backend)
        return [step(each, rank.part(case), trained) for each in (graph, layer)]

    # A rank must keep the exchanges whose results it has no use for.
    empty, trained = cases()["a rank without tokens"], [["down"], ["x"]][rank.index]
    full = crowded(rank.ranks, ignore_lost=True)[0]
    steps = {
        "same bits": [
            both(full, full.trained(), "aot_eager", capacity=SMALL_CAPACITY),
            both(cases()["fp8"], [], "inductor", **FIXED),
            both(empty, [], "inductor", **FIXED),
            both(cases()["bf16"], ["x"], "aot_eager"),
        ],
        "close": both(empty, trained, "inductor", **FIXED),
    }

    torch.compiler.reset()
    layer = rank.layer(**FIXED)
    graph = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for turn, counts in enumerate([UNEVEN, {2: [30, 10]}]):
        tensors = rank.part(replace(cases()["bf16"], counts=counts))
        tensors["x"].requires_grad_()
        for name in ("x", "expert_ids", "expert_weights"):
            torch._dynamo.mark_dynamic(tensors[name], 0)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            steps["same bits"].append([step(each, tensors, ["down"]) for each in (graph, layer)])

    tensors = rank.part(cases()["bf16"])
    graph = torch.compile(rank.layer(capacity=TOKENS), fullgraph=True)
    wrong = tensors | {"expert_ids": tensors["expert_ids"].float()}
    return steps | {"refused": error_of(step, graph, wrong, [])}


@pytest.mark.compile
def test_the_fixed_form_compiles_whole(tmp_path):
    spawn([compiled], "gloo", "cpu", 2, tmp_path)
    for rank in found_by(compiled, tmp_path):
        for ours, eager in rank["same bits"]:
            assert_same_bits(ours, eager)
        ours, eager = rank["close"]
        for name in eager:
            if eager[name].numel():
                assert_close(ours[name], eager[name].double(), PLAIN_LAYER)
        assert "expert_ids" in rank["refused"]
