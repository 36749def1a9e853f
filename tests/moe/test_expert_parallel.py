"""`expert_parallel_moe` in processes on this machine, against `moe` in one process."""

import datetime
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from tools.load import load_package

from ..support import reference
from ..support.checks import MOE_TOLERANCE, assert_close
from ..support.data import BF16, F16, Data
from ..support.reference import E4M3

HIDDEN, INNER, EXPERTS, TOP_K, TOKENS = 256, 96, 8, 3, 40


def scenarios():
    """By name: a whole layer, its options, and how many of its tokens are the first rank's."""
    torch.manual_seed(0)
    data = Data("cpu")

    def layer(dtype=E4M3, change_ids=lambda ids: ids):
        *front, ids, weights = data.layer(TOKENS, HIDDEN, INNER, EXPERTS, TOP_K, dtype)
        return (*front, change_ids(ids), weights)

    def with_strays(ids):
        ids[::2, 0], ids[1::3, 1], ids[3], ids[4] = EXPERTS, -1, -1, ids[4, 2].item()
        return ids.long()

    def at_home(ids):
        return ids % 4 + 4 * (torch.arange(TOKENS) >= 15)[:, None]

    def with_opposite_ranks():
        """Each rank's share overflows fp16, and their sum does not."""
        x, gate_up, down, ids, _ = data.layer(TOKENS, HIDDEN, INNER, EXPERTS, 2, F16)
        twice = [stack[: EXPERTS // 2].repeat(2, 1, 1) for stack in (gate_up, down)]
        ids = ids[:, :1] % 4 + torch.tensor([0, 4])
        return x, *twice, ids, torch.tensor([2.0**20, 2.0**11 - 2.0**20]).repeat(TOKENS, 1)

    options = {
        "interleaved": True,
        "gate_up_bias": data.integers((EXPERTS, 2 * INNER)),
        "down_bias": data.normal((EXPERTS, HIDDEN)),
    }
    return {
        "fp8": (layer(), {}, 15),
        "bf16": (layer(BF16), {}, 15),
        "fp16": (with_opposite_ranks(), {}, 15),
        "biases": (layer(), options, 15),
        "stray and repeated ids": (layer(change_ids=with_strays), {}, 15),
        "a rank without tokens": (layer(), {}, 0),
        "a rank without work": (layer(change_ids=lambda ids: ids % 4), {}, 15),
        "every token at home": (layer(change_ids=at_home), {}, 15),
    }


def run_rank(rank, ranks, backend, device, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, ranks, rank)
    gk, results = load_package(), {}
    share = slice(rank * EXPERTS // ranks, (rank + 1) * EXPERTS // ranks)
    for name, ((x, gate_up, down, ids, weights), options, first) in scenarios().items():
        own = slice(None) if ranks == 1 else [slice(first), slice(first, None)][rank]
        experts, options = tree_map_only(
            torch.Tensor, lambda tensor: tensor[share].to(device), ((gate_up, down), options)
        )
        x, ids, weights = (tensor[own].to(device) for tensor in (x, ids, weights))
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
            result = gk.expert_parallel_moe(x, *experts, ids, weights, **options)
        results[name] = result.cpu(), rows_sent_away(exchange.call_args_list, rank)
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


def rows_sent_away(exchanges, rank):
    """To other ranks, in the first exchange that is wide enough to carry tokens."""

    def parts(output, input, output_split_sizes=None, input_split_sizes=None, **options):
        return input, input_split_sizes

    for exchange in exchanges:
        tensor, sizes = parts(*exchange.args, **exchange.kwargs)
        if tensor.dim() == 2 and tensor.shape[1] >= HIDDEN:
            return sum(sizes) - sizes[rank]
    return None


@pytest.mark.parametrize(
    ("backend", "place", "ranks"),
    [
        ("gloo", "cpu", 2),
        pytest.param("gloo", "cuda", 2, marks=pytest.mark.gpu),
        pytest.param("nccl", "cuda", 1, marks=pytest.mark.gpu),
    ],
)
def test_it_matches_one_process(gk, tmp_path, backend, place, ranks):
    torch.multiprocessing.spawn(run_rank, (ranks, backend, place, tmp_path), ranks)
    saved = [torch.load(tmp_path / f"{rank}.pt") for rank in range(ranks)]
    for name, (layer, options, first) in scenarios().items():
        outputs, sent = zip(*(results[name] for results in saved), strict=True)
        result = torch.cat(outputs)
        assert result.dtype == layer[0].dtype, name
        assert_close(result, reference.moe(*layer, **options), MOE_TOLERANCE)
        assert_close(result, gk.moe(*layer, **options).double(), MOE_TOLERANCE)
        if ranks == 2:
            owner = layer[3] // (EXPERTS // 2)
            wanted_there = (owner[:first] == 1).any(1), (owner[first:] == 0).any(1)
            assert list(sent) == [int(tokens.sum()) for tokens in wanted_there], name
