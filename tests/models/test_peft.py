"""peft, and transformers' own calls for adapters, on converted and patched models."""

import copy
import io

import pytest
import torch
from torch import nn

from ..packaging.support import need_modules
from ..support import reference
from ..support.checks import assert_same_bits
from ..support.data import BF16
from . import support
from .support import codes_and_scales, logits, tokens

TARGETS = ["v_proj", "up_proj"]
ONE_LAYER = {"num_hidden_layers": 1}
EVERY_EXPERT = {"num_experts_per_tok": 4, **ONE_LAYER}
both_ways = pytest.mark.parametrize("how", ["converted", "patched"])


@pytest.fixture
def peft():
    need_modules("peft")
    import peft

    return peft


def lora(peft, **options):
    return peft.LoraConfig(**{"r": 8, "target_modules": TARGETS} | options)


def noise_of(model, plain, ids):
    return reference.relative_error(logits(model, ids), logits(plain, ids))


def move_adapters(model, spread):
    for parameter in (p for name, p in model.named_parameters() if "lora_B" in name):
        nn.init.normal_(parameter, std=spread)


def adapted_pair(peft, plain, model, config, spread=0.3):
    """Both with one adapter that is far from zero."""
    plain, model = (peft.get_peft_model(each, copy.deepcopy(config)) for each in (plain, model))
    move_adapters(plain, spread)
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(plain))
    return plain, model


def test_peft_trains_a_converted_model(gk, peft, data):
    model = support.small_model("llama", data.device, num_hidden_layers=1)
    gk.convert_model(model)
    weights = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    before = copy.deepcopy(weights)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    ids, losses = support.tokens(data.device), []
    for _ in range(20):
        optimizer.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]
    assert_same_bits(weights, before)


KINDS = {
    "lora": ("llama", ONE_LAYER, {}),
    "dora": ("llama", ONE_LAYER, {"use_dora": True}),
    "experts": ("qwen3_moe", EVERY_EXPERT, {"target_modules": "all-linear"}),
    "one stack": (
        "qwen3_moe",
        EVERY_EXPERT,
        {"target_modules": [], "target_parameters": ["experts.down_proj"]},
    ),
}


@both_ways
@pytest.mark.parametrize("name", KINDS)
def test_logits_gradients_and_merges_follow_the_plain_models(gk, peft, data, tmp_path, how, name):
    kind, changes, options = KINDS[name]
    plain, model = support.fp8_model(gk, how, kind, tmp_path, data.device, **changes)
    ids = tokens(data.device, 4, 32)
    noise, unadapted = noise_of(model, plain, ids), logits(plain, ids)
    stored = copy.deepcopy(codes_and_scales(model))
    plain, model = adapted_pair(peft, plain, model, lora(peft, **options))
    assert reference.relative_error(logits(plain, ids), unadapted) > 3 * noise
    assert noise_of(model, plain, ids) < 2 * noise

    for each in (plain, model):
        each(ids, labels=ids).loss.backward()
    theirs = dict(plain.named_parameters())
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert trained.keys() == {name for name, p in theirs.items() if p.requires_grad}
    for key, parameter in trained.items():
        assert reference.relative_error(parameter.grad, theirs[key].grad) < 0.2, key

    for _ in range(2):
        model.merge_adapter()
        model.unmerge_adapter()
    assert_same_bits(codes_and_scales(model), stored)

    merged = model.merge_and_unload(safe_merge=how == "patched")
    assert len(codes_and_scales(merged)) == len(stored)
    assert noise_of(merged, plain, ids) < 2 * noise
    merged.save_pretrained(tmp_path / "merged")
    loaded = support.load_dequantised(tmp_path / "merged", data.device)
    assert noise_of(loaded, plain, ids) < 2 * noise


@pytest.mark.parametrize("block_size", [(128, 128), None])
@pytest.mark.parametrize("spread", [2e-3, 5e-3, 1e-2, 5e-2])
def test_a_merge_keeps_a_change_that_is_below_the_step_between_codes(
    gk, peft, data, block_size, spread
):
    model = nn.Sequential(nn.Linear(512, 512, bias=False)).to(data.device)
    gk.convert_model(model, block_size=block_size)

    def values():
        return reference.real((layer.weight, layer.weight_scale_inv))

    layer = model[0]
    before = values()
    model = peft.get_peft_model(model, lora(peft, target_modules=["0"]))
    move_adapters(model, spread)
    change = model.base_model.model[0].get_delta_weight("default").detach().double()
    assert change.norm() < 4 * spread * before.norm()
    model.merge_and_unload()
    kept = ((values() - before) * change).sum() / change.square().sum()
    assert abs(kept - 1) < 0.05


@both_ways
@pytest.mark.parametrize("start", ["pissa", "pissa_niter_2", "olora", "corda", "orthogonal"])
def test_initialisers_that_read_the_weight(gk, peft, data, tmp_path, how, start):
    plain, model = support.fp8_model(gk, how, "llama", tmp_path, data.device, **ONE_LAYER)
    ids = tokens(data.device, 16, 64)
    noise = noise_of(model, plain, ids)
    config = lora(peft, init_lora_weights=start)
    if start == "corda":
        from peft.tuners.lora.corda import preprocess_corda

        config.corda_config = peft.tuners.lora.config.CordaConfig(corda_method="ipm")
        preprocess_corda(model, config, run_model=lambda: model(ids.view(1, -1)))
    model = peft.get_peft_model(model, config)
    assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)
    assert noise_of(model, plain, ids) < 1.5 * noise


def test_an_initialiser_that_would_spoil_the_weight_is_refused(gk, peft):
    model = nn.Sequential(nn.Linear(64, 64))
    gk.convert_model(model)
    before = copy.deepcopy(model.state_dict())
    config = lora(peft, target_modules=["0"], init_lora_weights="olora", lora_alpha=8000)
    with pytest.raises(ValueError, match="times as large"):
        peft.get_peft_model(model, config)
    assert_same_bits(model.state_dict(), before)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("IA3Config", {"init_ia3_weights": False, "feedforward_modules": []}),
        ("LoHaConfig", {"init_weights": False}),
        ("OFTConfig", {"init_weights": False}),
    ],
)
def test_other_methods_than_lora(gk, peft, tmp_path, method, options):
    plain, model = support.fp8_model(gk, "converted", "llama", tmp_path, **ONE_LAYER)
    ids = tokens("cpu")
    noise = noise_of(model, plain, ids)
    config = getattr(peft, method)(target_modules=TARGETS, **options)
    plain, model = adapted_pair(peft, plain, model, config)
    assert noise_of(model, plain, ids) < 2 * noise
    assert noise_of(model.merge_and_unload(), plain, ids) < 2 * noise


@both_ways
@pytest.mark.parametrize("name", ["lora", "experts"])
def test_transformers_adds_and_loads_adapters(gk, peft, data, tmp_path, how, name):
    kind, changes, options = KINDS[name]
    plain, model = support.fp8_model(gk, how, kind, tmp_path, data.device, **changes)
    ids, fresh = tokens(data.device), copy.deepcopy(model)
    noise = noise_of(model, plain, ids)
    model.add_adapter(lora(peft, **options))
    assert {p.dtype for name, p in model.named_parameters() if "lora" in name} == {BF16}
    move_adapters(model, 0.3)
    assert noise_of(model, plain, ids) > 3 * noise
    model.save_pretrained(tmp_path / "adapter")
    for each in (fresh, plain):
        each.load_adapter(tmp_path / "adapter")
    assert_same_bits(logits(fresh, ids), logits(model, ids))
    assert noise_of(model, plain, ids) < 2 * noise


def test_adapters_that_were_there_before_the_conversion(gk, peft):
    plain = peft.get_peft_model(support.small_model("llama"), lora(peft, use_dora=True))
    move_adapters(plain, 0.3)
    model, ids = copy.deepcopy(plain), tokens("cpu")
    assert len(gk.convert_model(model).changed) == 14
    assert sum(p.requires_grad for p in model.parameters()) == 12
    assert noise_of(model, plain, ids) < 0.1
    assert noise_of(model.merge_and_unload(), plain, ids) < 0.1


def test_an_adapted_model_is_copied_and_pickled(gk, peft, tmp_path):
    pair = support.fp8_model(gk, "converted", "llama", tmp_path, **ONE_LAYER)
    _, model = adapted_pair(peft, *pair, lora(peft, use_dora=True))
    ids, file = tokens("cpu"), io.BytesIO()
    expected = logits(model, ids)
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same_bits(*(logits(each.merge_and_unload(), ids) for each in copies))
    assert_same_bits(logits(model, ids), expected)


def test_heads_and_modules_to_save_train(gk, peft, data):
    config = support.small_config("llama", pad_token_id=0, **ONE_LAYER)
    model = support.transformers().AutoModelForSequenceClassification.from_config(
        config, dtype=BF16
    )
    gk.convert_model(model.to(data.device))
    model = peft.get_peft_model(model, lora(peft, task_type="SEQ_CLS", modules_to_save=["o_proj"]))
    model(tokens(data.device), labels=torch.tensor([0, 1], device=data.device)).loss.backward()
    copies = {name: p for name, p in model.named_parameters() if "modules_to_save" in name}
    assert len(copies) == 3 and all(p.dtype == BF16 and p.grad.any() for p in copies.values())


def test_fp8_experts_in_modules_to_save_are_refused(gk, peft, tmp_path):
    _, model = support.fp8_model(gk, "converted", "qwen3_moe", tmp_path, **ONE_LAYER)
    with pytest.raises(ValueError, match="modules_to_save"):
        peft.get_peft_model(
            model, lora(peft, target_modules=["v_proj"], modules_to_save=["experts"])
        )


@both_ways
def test_trainer(gk, peft, tmp_path, how):
    transformers = support.transformers()
    _, model = support.fp8_model(gk, how, "qwen3_moe", tmp_path, **EVERY_EXPERT)
    model = peft.get_peft_model(
        model, lora(peft, task_type="CAUSAL_LM", target_modules="all-linear")
    )
    options = {"max_steps": 2, "save_steps": 1, "bf16": True, "gradient_checkpointing": True}
    use_cpu = not torch.cuda.is_available()
    arguments = transformers.TrainingArguments(
        tmp_path / "run", use_cpu=use_cpu, report_to=[], **options
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens("cpu")]
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)
