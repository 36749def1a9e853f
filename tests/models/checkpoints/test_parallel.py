"""transformers' tensor and expert parallelism, on two ranks."""

import copy
import os

import pytest
import torch

from tools.load import load_package

from ...support import reference
from .. import support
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


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would want a GPU for each rank")
def test_layers_that_transformers_splits_run_on_these_kernels(tmp_path):
    plain = support.small_model("llama", intermediate_size=256, num_hidden_layers=1)
    plain.save_pretrained(tmp_path / "plain")
    support.write_fp8_checkpoint(plain, tmp_path / "fp8")
    support.run_two_ranks(run_rank, tmp_path)
