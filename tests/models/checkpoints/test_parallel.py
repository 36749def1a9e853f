"""transformers' tensor and expert parallelism, on two ranks."""

import copy
import os

import pytest
import torch

from tools.load import load_package

from ...gemm.test_packed_in_fp8 import in_fp8
from ...support import reference
from ...support.checks import assert_close
from ...support.formats import packed
from .. import support
from ..test_in_fp8 import values_in_fp8
from .support import expected, load, logits_of, quantised, quantizes_inputs

IDS = expected("gptq-int4")["input_ids"]
NAMES = [
    *("gptq-int4-qwen2", "gptq-int4-desc-act", "awq-gemm", "bnb-nf4-double", "ct-w8a8"),
    *("ct-nvfp4", "ct-w4a16-asym", "ct-fp8-static", "fp8-block", "modelopt-nvfp4"),
]
INSIDE_EXPERTS = {
    "model.layers.*.mlp.experts.gate_up_proj": "packed_colwise",
    "model.layers.*.mlp.experts.down_proj": "rowwise",
    "model.layers.*.mlp.experts": "moe_tp_experts",
}


def assert_is_split(gk, model, whole, label, part=""):
    ours, theirs = quantised(gk, model), quantised(gk, whole)
    assert ours.keys() == theirs.keys(), label
    for name, module in ours.items():
        codes = (getattr(each, each.MATRICES[0]) for each in (module, theirs[name]))
        own, all_of_it = (getattr(t, "to_local", t.detach)().numel() for t in codes)
        if module.filler_columns:
            own -= len(module.weight) * module.filler_columns // 2
        assert 2 * own == all_of_it or part not in name, (label, name)
    # Each rank finds the scales of its own part of a row.
    bound = 0.06 if quantizes_inputs(gk, model) else 1e-5
    assert reference.relative_error(logits_of(model, IDS), logits_of(whole, IDS)) < bound, label
    found = []
    for each in (model, whole):
        embedded = whole.get_input_embeddings()(IDS).detach().requires_grad_()
        each.train()(inputs_embeds=embedded, labels=IDS).loss.backward()
        found.append(embedded.grad)
    assert reference.relative_error(*found) < 3 * bound, label


def assert_activation_order_is_compact(gk, rank, split):
    name = "gptq-int4-desc-act"
    model, whole = load(gk, name, None, **split()), load(gk, name)
    for key in ("model.layers.0.self_attn.o_proj", "model.layers.0.mlp.down_proj"):
        part, full = model.get_submodule(key), whole.get_submodule(key)
        assert part.weight_scale.nbytes + part.weight_zero_point.nbytes <= part.weight.nbytes
        assert part.shape_of("weight") == (128, 64)
        assert torch.equal(
            part.plain_weight("weight"), full.plain_weight("weight").chunk(2, 1)[rank]
        )
    part = load(gk, name, None, compute_dtype=reference.E4M3, **split()).get_submodule(key)
    x = torch.randn(9, 64).bfloat16()
    exact = reference.gemm(in_fp8(x), values_in_fp8(gk, part)[:, :64])
    assert_close(type(part).forward(part, x), exact)
    result = logits_of(gk.dequantize_model(model), IDS)
    assert reference.relative_error(result, logits_of(whole, IDS)) < 1e-5


def run_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    store = torch.distributed.FileStore(str(folder / "store"), 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    gk, transformers = load_package(), support.transformers()

    kind = transformers.distributed.DistributedConfig
    by_expert = {"ep_size": 2} if hasattr(kind, "ep_size") else {"enable_expert_parallel": True}

    def split(**options):
        return {"distributed_config": kind(tp_size=2, **options)}

    for name in NAMES:
        assert_is_split(gk, load(gk, name, None, **split()), load(gk, name), name)
    assert_activation_order_is_compact(gk, rank, split)
    for name in ("awq-gemm-moe", "ct-nvfp4-moe", "ct-w8a8-moe"):
        for options in (by_expert, {"tp_plan": INSIDE_EXPERTS}):
            model = load(gk, name, None, **split(**options))
            assert_is_split(gk, model, load(gk, name), (name, options), part=".experts")

    for format in ("int4", "nvfp4", "fp8"):
        model = load(gk, folder / "plain", None, format=format, **split())
        assert_is_split(gk, model, load(gk, folder / "plain", format=format), format)
    with pytest.raises(ValueError, match="one on each rank"):
        model.save_pretrained(folder / "refused")

    model, whole = load(gk, folder / "plain", None, **split()), load(gk, folder / "plain")
    for each in (model, whole):
        gk.convert_model(each, format="mxfp4", verbose=False)
    assert_is_split(gk, model, whole, "converted")
    plain = gk.dequantize_model(copy.deepcopy(whole))
    result = logits_of(gk.dequantize_model(model), IDS)
    assert reference.relative_error(result, logits_of(plain, IDS)) < 1e-5

    model = support.load_fp8(folder / "fp8", dtype=torch.float32, **split())
    gk.patch_model(model, verbose=False)
    assert_is_split(gk, model, load(gk, folder / "fp8"), "patched")
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("format", ["uint4", "uint8"])
@pytest.mark.parametrize("ranks, most", [(2, 1.6), (4, 1.75), (8, 2.1)])
def test_a_part_of_k_in_activation_order_stays_small(gk, data, format, ranks, most):
    rows, depth, levels = 8, 4096, 16 if format == "uint4" else 256
    codes, points = (
        torch.randint(levels, (rows, depth)),
        torch.randint(levels, (rows, depth // 128)),
    )
    scale, order = (torch.rand(points.shape) + 0.5).half(), torch.randperm(depth)
    values = (codes - points.repeat_interleave(128, 1)) * scale.double().repeat_interleave(128, 1)
    terms = {"scale": scale, "zero_point": points.byte(), "order": order.int()}
    matrix = packed(gk, data, codes[None], format, **{k: t[None] for k, t in terms.items()})
    for own in torch.arange(depth).chunk(ranks):
        part = gk._models.matrices.selected_with_fillers(matrix, -1, own)
        found = gk.dequantize(part, torch.float32)[0, :, : len(own)]
        assert torch.equal(found.cpu().double(), values[:, order[own]])
        size = part.data.nbytes + part.scale.nbytes + part.zero_point.nbytes
        assert size <= most * matrix.data.nbytes / ranks


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would want a GPU for each rank")
def test_layers_that_transformers_splits_run_on_these_kernels(tmp_path):
    plain = support.small_model("llama", intermediate_size=256, num_hidden_layers=1)
    plain.save_pretrained(tmp_path / "plain")
    support.write_fp8_checkpoint(plain, tmp_path / "fp8")
    support.run_two_ranks(run_rank, tmp_path)
