"""A converted or patched model is still a torch model."""

import copy
import io
import os
import pickle
import weakref

import pytest
import torch
from torch import nn

from tools.load import load_package

from ..packaging.support import need_modules
from ..support import reference
from ..support.checks import assert_same_bits
from ..support.data import BF16, F16, F32
from . import support
from .support import codes_and_scales, logits, tokens

CHANGES = {"num_hidden_layers": 1, "num_experts_per_tok": 4}
both_ways = pytest.mark.parametrize("how", ["converted", "patched"])


@both_ways
def test_casts_change_neither_codes_nor_scales(gk, data, tmp_path, how):
    _, model = support.fp8_model(gk, how, "qwen3_moe", tmp_path, data.device, **CHANGES)
    ids, stored = tokens(data.device), copy.deepcopy(codes_and_scales(model))
    expected = logits(model, ids)
    casts = {F32: model.float, F16: model.half, BF16: lambda: model.to(data.device, BF16)}
    for dtype, cast in casts.items():
        result = logits(cast(), ids)
        assert_same_bits(codes_and_scales(model), stored)
        assert result.dtype == model.dtype == dtype
        assert reference.relative_error(result, expected) < 0.06  # other activations round anew


def test_a_cast_spares_the_modules_that_are_left_to_transformers(gk, tmp_path):
    _, model = support.loaded_fp8_model("qwen3_moe", tmp_path, **CHANGES)
    gk.patch_model(model, skip=["experts", "o_proj"])
    assert_same_bits(codes_and_scales(copy.deepcopy(model).half()), codes_and_scales(model))


@both_ways
def test_copies_and_pickles_run_on_their_own_weights(gk, data, tmp_path, how):
    _, model = support.fp8_model(gk, how, "qwen3_moe", tmp_path, data.device, **CHANGES)
    ids, file = tokens(data.device), io.BytesIO()
    expected = logits(model, ids)
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    copies = copy.deepcopy(model), loaded, pickle.loads(pickle.dumps(model))
    for tensor in codes_and_scales(model):
        tensor.zero_()
    for each in copies:
        assert isinstance(each.model.layers[0].mlp.experts, gk.FP8Experts)
        assert_same_bits(logits(each, ids), expected)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("kind", ["converted", "hub layer"])
def test_autocast_gives_the_type_that_it_gives_a_linear_layer(gk, data, dtype, kind):
    layer, x = nn.Linear(128, 64, device=data.device), data.normal((4, 128), F32).requires_grad_()
    gk.convert_model(layer)
    forward = type(layer).forward if kind == "converted" else gk.layers.FP8Linear.forward
    with torch.autocast(data.device, dtype):
        result = forward(layer, x)
    assert_same_bits(result.detach(), layer(x.to(dtype)).detach())
    result.sum().backward()
    assert x.grad.dtype == F32 and x.grad.any()


@pytest.mark.compile
@both_ways
@pytest.mark.parametrize("adapted", [False, True])
def test_one_graph(gk, data, tmp_path, how, adapted):
    _, model = support.fp8_model(gk, how, "qwen3_moe", tmp_path, data.device, **CHANGES)
    if adapted:
        model = with_lora(model, ["q_proj"])
    ids = tokens(data.device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_bits(compiled(ids, use_cache=False).logits.detach(), logits(model, ids))


def with_lora(model, targets="all-linear"):
    need_modules("peft")
    import peft

    config = peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def gradients(model, *batches):
    """Several passes come before the backward pass, as in preference tuning."""
    sum(model(ids, labels=ids, use_cache=False).loss for ids in batches).backward()
    found = (p.grad for p in model.parameters() if p.requires_grad)
    whole = (g.full_tensor() if hasattr(g, "full_tensor") else g for g in found)
    return torch.cat([gradient.flatten() for gradient in whole])


def with_ddp(model, rank):
    if rank:  # DDP hands out the first rank's weights
        for tensor in codes_and_scales(model):
            tensor.zero_()
    return nn.parallel.DistributedDataParallel(model)


def with_fsdp(model, rank):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    options = {"mesh": mesh, "mp_policy": MixedPrecisionPolicy(BF16, reduce_dtype=F32)}
    for layer in model.base_model.model.model.layers:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def assert_sharded_weights_are_freed(model, ids):
    narrowed, narrow = [], torch.Tensor.to

    def noting(tensor, *arguments, **options):
        result = narrow(tensor, *arguments, **options)
        if result.dtype == reference.E4M3:
            narrowed.append(weakref.ref(result.untyped_storage()))
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "to", noting)
        loss = model(ids, labels=ids, use_cache=False).loss
    assert narrowed and not any(storage() for storage in narrowed)
    loss.backward()


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    gk = load_package()
    torch.manual_seed(0)
    converted, per_tensor = (support.small_model("qwen3_moe", **CHANGES) for _ in range(2))
    gk.convert_model(converted)
    gk.convert_model(per_tensor, block_size=None)
    _, patched = support.fp8_model(gk, "patched", "qwen3_moe", folder / str(rank), **CHANGES)
    store = torch.distributed.FileStore(str(folder / "store"), 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    cases = [(converted, "all-linear"), (per_tensor, ["q_proj"]), (patched, ["q_proj"])]
    for base, targets in cases:
        model, batches = with_lora(base, targets), [[tokens("cpu"), tokens("cpu")] for _ in "ab"]
        expected = sum(gradients(copy.deepcopy(model), *own).double() for own in batches) / 2
        for spread in (with_ddp, with_fsdp):
            wrapped = spread(copy.deepcopy(model), rank)
            assert reference.relative_error(gradients(wrapped, *batches[rank]), expected) < 5e-3
    assert_sharded_weights_are_freed(wrapped, tokens("cpu"))
    torch.distributed.destroy_process_group()


def test_ddp_and_fsdp_give_the_gradients_of_one_process(tmp_path):
    need_modules("peft")
    support.run_two_ranks(run_rank, tmp_path)
