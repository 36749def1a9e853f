"""LoRA on every format, beside the same adapter on the dequantised model."""

import copy
import os

import pytest
import torch

from tools.load import load_package

from ...support import reference
from ...support.data import BF16
from .. import support
from ..test_peft import adapted_pair, lora, peft  # noqa: F401
from ..test_torch_model import gradients, with_ddp, with_fsdp, with_lora
from .support import (
    FOLDER,
    assert_same_tensors,
    expected,
    load,
    logits_of,
    quantised,
    quantizes_inputs,
)
from .test_formats import NEW, converted

pytestmark = pytest.mark.filterwarnings("ignore:these modules were dequantised")

LOADED = [
    *("gptq-int4-desc-act", "gptq-int4-moe", "awq-gemm-moe", "bnb-nf4-double", "bnb-fp4"),
    *("ct-w4a16-moe", "ct-w8a16", "ct-w8a8-moe", "ct-fp8-static", "ct-fp8-block-moe"),
    *("ct-nvfp4-nemotron-moe", "modelopt-mixed-moe", "mxfp4-gpt-oss-moe"),
]
every_format = pytest.mark.parametrize("name", [*LOADED, *NEW])
IDS = expected("gptq-int4")["input_ids"]


def model_in(gk, name, device, dtype=torch.float32):
    torch.manual_seed(0)
    if name in NEW:
        return converted(gk, "qwen3_moe", name, device).to(dtype)
    return load(gk, name, device, dtype=dtype)


def on_everything(peft, model, **options):  # noqa: F811
    stacks = [key for key, p in model.named_parameters() if key.endswith("_proj") and p.dim() == 3]
    linears = [n for n, m in model.named_modules() if n.endswith("_proj") and hasattr(m, "weight")]
    return lora(peft, target_modules=linears, target_parameters=stacks or None, **options)


def error_of(model, plain):
    return reference.relative_error(logits_of(model, IDS), logits_of(plain, IDS))


@every_format
def test_gradients_and_merges_follow_the_plain_model(gk, peft, device, name, tmp_path):  # noqa: F811
    model = model_in(gk, name, device)
    plain, names = gk.dequantize_model(copy.deepcopy(model)), tuple(quantised(gk, model))
    codes = {key: t.clone() for key, t in model.state_dict().items() if key.startswith(names)}
    # On CUDA, experts run in 16 bits.
    bound = 0.1 if quantizes_inputs(gk, model) else 0.02 if device == "cuda" else 1e-4
    before = logits_of(plain, IDS)
    plain, model = adapted_pair(peft, plain, model, on_everything(peft, plain), spread=0.1)
    assert reference.relative_error(logits_of(plain, IDS), before) > 0.1
    assert error_of(model, plain) < bound
    ours, theirs = (gradients(each, IDS.to(device)) for each in (model, plain))
    assert reference.relative_error(ours, theirs) < 2 * bound

    model.merge_adapter()
    assert error_of(model, plain) < bound
    model.unmerge_adapter()
    state = {
        key.replace("base_layer.", ""): t for key, t in model.get_base_model().state_dict().items()
    }
    assert_same_tensors({key: state[key] for key in codes}, codes)

    merged = model.merge_and_unload()
    assert error_of(merged, plain) < bound
    merged.save_pretrained(tmp_path)
    again = support.transformers().AutoModelForCausalLM.from_pretrained(tmp_path)
    assert error_of(again, plain) < bound


@every_format
def test_trainer_and_its_adapter(gk, peft, name, tmp_path):  # noqa: F811
    transformers, device = support.transformers(), "cuda" if torch.cuda.is_available() else "cpu"
    base = model_in(gk, name, device, BF16)
    config = on_everything(peft, base, task_type="CAUSAL_LM")
    model = peft.get_peft_model(copy.deepcopy(base), config)
    arguments = transformers.TrainingArguments(
        tmp_path,
        use_cpu=device == "cpu",
        report_to=[],
        max_steps=3,
        save_steps=3,
        learning_rate=3e-3,
        bf16=True,
        gradient_checkpointing=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in IDS]
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert all(p.any() for key, p in model.named_parameters() if "lora_B" in key)
    ids = IDS.to(device)
    tuned, untuned = (each.eval()(ids, labels=ids, use_cache=False).loss for each in (model, base))
    assert tuned < untuned - 0.05

    again = peft.PeftModel.from_pretrained(base, tmp_path / "checkpoint-3")
    vars(model).pop("forward", None)  # Trainer's autocast
    assert torch.equal(logits_of(again, IDS), logits_of(model, IDS))


@pytest.mark.parametrize("name", ["gptq-int4-moe", "bnb-nf4", "modelopt-fp8"])
def test_merging_some_layers_keeps_the_layout_of_the_others(gk, peft, name, tmp_path):  # noqa: F811
    config = lora(peft, target_modules=["v_proj"], init_lora_weights=False)
    model = load(gk, name)
    count, merged = len(quantised(gk, model)), peft.get_peft_model(model, config).merge_and_unload()
    merged.save_pretrained(tmp_path)
    again = load(gk, tmp_path)
    assert len(quantised(gk, again)) == count - 1
    assert error_of(again, merged) == 0


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}], ids=str)
def test_methods_that_read_the_weight(gk, peft, options):  # noqa: F811
    model = load(gk, "gptq-int4-desc-act")
    plain = gk.dequantize_model(copy.deepcopy(model))
    plain, model = adapted_pair(peft, plain, model, lora(peft, **options))
    assert error_of(model, plain) < 1e-4


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_an_adapter_on_transposed_experts_outlasts_their_change(gk, peft, format):  # noqa: F811
    plain = gk.dequantize_model(load(gk, "mxfp4-gpt-oss-moe"))
    config = lora(peft, target_modules=[], target_parameters=["experts.down_proj"])
    plain, model = adapted_pair(peft, plain, copy.deepcopy(plain), config)
    gk.convert_model(model, format=format, skip=["self_attn"], verbose=False)
    assert error_of(model, plain) < 0.03
    assert error_of(gk.dequantize_model(model), plain) < 0.03


@pytest.mark.parametrize("format", [None, "int4"])
def test_transformers_own_calls_and_an_adapters_folder(gk, peft, format, tmp_path):  # noqa: F811
    base = FOLDER / "ct-w4a16-moe"
    if format:
        gk.dequantize_model(load(gk, base)).save_pretrained(base := tmp_path / "plain")
    model = load(gk, base, format=format)
    before = logits_of(model, IDS)
    model.add_adapter(on_everything(peft, model, init_lora_weights=False))
    assert reference.relative_error(logits_of(model, IDS), before) > 0.01
    model.save_pretrained(tmp_path / "adapter")

    other = load(gk, base, format=format)
    other.load_adapter(tmp_path / "adapter")
    for again in (other, load(gk, tmp_path / "adapter", format=format)):
        assert len(quantised(gk, again)) == 5
        assert error_of(again, model) == 0


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    gk, store = load_package(), torch.distributed.FileStore(str(folder / "store"), 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    for name in ("gptq-int4-desc-act", "ct-nvfp4-moe", "ct-w8a8-moe", "mxfp4-gpt-oss-moe"):
        torch.manual_seed(0)
        model = with_lora(load(gk, name, dtype=BF16), ["q_proj", "o_proj"])
        batches = [[IDS.roll(shift, 1), IDS.flip(1).roll(shift, 1)] for shift in range(2)]
        wanted = sum(gradients(copy.deepcopy(model), *own).double() for own in batches) / 2
        for spread in (with_ddp, with_fsdp):
            result = gradients(spread(copy.deepcopy(model), rank), *batches[rank])
            assert reference.relative_error(result, wanted) < 5e-3, (name, spread)
    torch.distributed.destroy_process_group()


def test_ddp_and_fsdp(peft, tmp_path):  # noqa: F811
    support.run_two_ranks(run_rank, tmp_path)
