"""`convert_model`."""

import copy
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..packaging.support import need_modules
from ..support import reference
from ..support.checks import assert_same_bits
from ..support.data import BF16, F32
from . import support
from .support import logits, small_model, tokens

KINDS = ["llama", "qwen3_moe", "deepseek_v3", "gpt_oss"]


def mlp(layers=3, width=256):
    return nn.Sequential(*[nn.Linear(width, width, dtype=BF16) for _ in range(layers)])


@pytest.mark.parametrize("kind", KINDS)
def test_a_converted_model_is_as_close_as_simulated_rounding(gk, data, kind):
    plain = small_model(kind, data.device)
    model = copy.deepcopy(plain)
    report = gk.convert_model(model)
    assert all(
        name.endswith(("embed_tokens", "lm_head", "gate", "router")) for name in report.left_alone
    )
    support.assert_as_close_as_simulated(model, plain, tokens(data.device, 8, 32))


@pytest.mark.parametrize("block_size", [(128, 128), (1, 32), None])
def test_the_state_dict_is_contiguous_and_holds_the_rounded_weights(gk, data, block_size):
    model = small_model("qwen3_moe", data.device, moe_intermediate_size=48)
    before = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    gk.convert_model(model, block_size=block_size)
    state = model.state_dict()
    assert all(tensor.is_contiguous() for tensor in state.values())
    scales = [name for name in state if name.endswith("_scale_inv")]
    assert len(scales) == 2 * (4 + 2) and set(state) == {*before, *scales}
    for name in scales:
        weight = name.removesuffix("_scale_inv")
        values, scale = reference.quantize(before[weight], block=block_size or (None, None))
        if "gate_up" in name and scale.shape[1] == 1:
            scale = scale.repeat(1, 2, 1)
        assert_same_bits((state[weight], state[name].view(scale.shape)), (values, scale))


class PeakMemory(TorchDispatchMode):
    """Of the given tensors and every result of an op, for as long as their storage lives."""

    def __init__(self, tensors):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0
        self.count(tensors)

    def count(self, tensors):
        self.live |= {t.untyped_storage() for t in tensors if isinstance(t, torch.Tensor)}
        self.now = sum(storage.nbytes() for storage in self.live)
        self.peak = max(self.peak, self.now)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.count(tree_leaves(result))
        return result


def test_only_one_layer_exists_twice_at_a_time(gk, device):
    model = mlp(layers=8).to(device)
    with PeakMemory(model.parameters()) as memory:
        start = memory.now
        gk.convert_model(model)
    memory.count([])
    assert start < memory.peak < 1.07 * start and memory.now < 0.51 * start


def test_progress_and_the_report_are_shown(gk, capsys):
    report = gk.convert_model(mlp(), skip=["1"])
    assert report == (["0", "2"], {"1": "named in skip"})
    shown = capsys.readouterr()
    assert "1 of 2" in shown.err and "2 of 2" in shown.err and "1: named in skip" in shown.err
    gk.convert_model(mlp(), verbose=False)
    assert shown.out == "" and capsys.readouterr() == ("", "")


def test_modules_keep_their_identity_and_hooks(gk):
    layer, seen = nn.Linear(64, 64, dtype=BF16), []
    layer.register_forward_hook(lambda module, inputs, output: seen.append(output))
    model = nn.Sequential(layer, layer)
    assert gk.convert_model(model).changed == ["0"]
    assert model[0] is model[1] is layer and isinstance(layer, gk.FP8Linear)
    assert model(torch.ones(1, 64, dtype=BF16)) is seen[1]
    assert gk.convert_model(nn.Linear(64, 64)).changed == [""]


def test_what_cannot_be_converted_is_left_alone_with_a_reason(gk):
    model = nn.ModuleDict({name: nn.Linear(64, 64) for name in ("tied", "twin", "wrapped", "done")})
    model.twin.weight = model.tied.weight
    model.wrapped.forward = lambda x: x
    gk.convert_model(model.done)
    model["wide"] = nn.Linear(64, 64, dtype=torch.float64)
    model["normed"] = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))
    model["encoder"] = nn.TransformerEncoderLayer(64, 2, 64)
    before = copy.deepcopy(model.state_dict())
    report = gk.convert_model(model)
    reasons = {"tied": "tied", "twin": "tied", "wrapped": "wrapped", "done": "already"}
    reasons |= {"wide": "float64", "normed": "subclass", "encoder.linear1": "reads the weight"}
    assert report.changed == []
    assert all(words in report.left_alone[name] for name, words in reasons.items())
    assert_same_bits(model.state_dict(), before)


def test_a_model_that_another_library_has_quantised_is_left_alone(gk):
    """As compressed-tensors leaves it: packed layers have no `weight`, and others are plain."""
    model = small_model("llama")
    model.config.quantization_config = {"quant_method": "compressed-tensors"}
    layer = model.model.layers[0].mlp.up_proj
    del layer.weight
    layer.weight_packed = nn.Parameter(torch.zeros(320, 32, dtype=torch.int32), False)
    report = gk.convert_model(model)
    assert report.changed == []
    assert set(report.left_alone.values()) == {"already quantised, with compressed-tensors"}
    assert gk.convert_model(layer).left_alone == {"": "already quantised"}


@pytest.mark.parametrize(
    "task", ["SequenceClassification", "TokenClassification", "QuestionAnswering"]
)
def test_a_task_head_stays_plain(gk, task):
    model = getattr(support.transformers(), f"AutoModelFor{task}").from_config(
        support.small_config("llama")
    )
    report = gk.convert_model(model)
    assert len(report.changed) == 14 and list(report.left_alone.values())[-1] == "a task head"


def test_routers_that_are_not_beside_their_experts_stay_plain(gk):
    report = gk.convert_model(small_model("jetmoe"))
    assert report.changed == [f"model.layers.{i}.self_attention.kv_proj" for i in range(2)]


def test_an_interrupted_conversion_leaves_a_model_that_saves_and_can_be_finished(gk, tmp_path):
    class FailingQuantizer(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.calls += "quantize" in op.name()
            if self.calls == 6:  # between the two stacks of the first experts
                raise KeyboardInterrupt
            return op(*args, **(kwargs or {}))

    model, ids = small_model("qwen3_moe"), tokens("cpu")
    whole = copy.deepcopy(model)
    gk.convert_model(whole)
    with pytest.raises(KeyboardInterrupt), FailingQuantizer():
        gk.convert_model(model)
    model.save_pretrained(tmp_path)
    loaded = support.load_fp8(tmp_path, experts_implementation="eager")
    assert len(gk.patch_model(loaded).changed) == 4
    assert_same_bits(logits(loaded, ids), logits(model, ids))
    gk.convert_model(model)
    assert_same_bits(logits(model, ids), logits(whole, ids))


def test_skip_matches_whole_parts_of_a_name(gk):
    model = small_model("deepseek_v3")
    report = gk.convert_model(model, skip=["layers.0", "experts", "q_*_proj"])
    attention = [f"self_attn.{name}" for name in ("kv_a_proj_with_mqa", "kv_b_proj", "o_proj")]
    shared = [f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")]
    assert sorted(report.changed) == sorted(f"model.layers.1.{n}" for n in attention + shared)
    assert gk.convert_model(model).changed
    exceptions = model.config.quantization_config["modules_to_not_convert"]
    assert exceptions == ["lm_head", "score", "classifier", "qa_outputs"]


@pytest.mark.parametrize(
    "options", [{"skip": ["q_prj"]}, {"block_size": (128, 16)}, {"block_size": (64, 64)}]
)
def test_a_bad_argument_changes_nothing(gk, options):
    model = small_model("llama")
    gk.convert_model(model, skip="mlp")
    with pytest.raises(ValueError, match=next(iter(options))):
        gk.convert_model(model, **options)
    assert model.model.layers[0].mlp.up_proj.weight.dtype == BF16


def clamped(function, before):
    def gate(both):
        gate, up = both.chunk(2, dim=-1)
        gate = function(gate.clamp(max=0.5)) if before else function(gate).clamp(max=0.5)
        return gate * up.clamp(-0.5, 0.5)

    return gate


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh", "relu"])
def test_the_experts_own_gate_is_recognised(gk, name, before):
    experts = small_model("qwen3_moe").model.layers[0].mlp.experts
    experts.limit, experts._apply_gate = 0.5, clamped(reference.ACTIVATIONS[name], before)
    gk.convert_model(experts)
    limit = "gate_limit" if before or name == "relu" else "activated_limit"
    assert experts.activation == gk.GatedActivation(name, up_limit=0.5, **{limit: 0.5})


def test_experts_with_another_gate_are_left_alone(gk):
    model = small_model("qwen3_moe", hidden_act="mish")
    report = gk.convert_model(model)
    assert "activation" in report.left_alone["model.layers.0.mlp.experts"]
    assert "model.layers.*.mlp.experts (2): " in str(report)
    assert logits(model, tokens("cpu")).isfinite().all()


def test_accelerates_device_hooks_keep_working(gk):
    need_modules("accelerate")
    from accelerate import hooks

    model, twin = mlp(), mlp()
    twin.load_state_dict(model.state_dict())
    hooks.add_hook_to_module(model[0], hooks.AlignDevicesHook("cpu"))
    hooks.add_hook_to_module(model[1], hooks.AlignDevicesHook("cpu", offload=True))
    assert gk.convert_model(model).left_alone == {"1": "its weight is offloaded"}
    gk.convert_model(twin, skip=["1"])
    x = torch.randn(3, 256, dtype=BF16)
    assert_same_bits(model(x), twin(x))


def test_smollm_keeps_its_perplexity(gk, device, monkeypatch):
    def linear_in_fp32(x, weight, bias):
        assert bias is None
        return (x.float() @ weight.float().T).to(x.dtype)

    if device == "cpu":  # torch's own bf16 product also sums in fp32, but five times slower
        monkeypatch.setattr(F, "linear", linear_in_fp32)
    transformers, folder = support.transformers(), support.smollm_folder()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=BF16).to(device)
    text = (Path(__file__).parent / "prose.txt").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    ids = ids.to(device)

    def perplexity():
        return F.cross_entropy(logits(model, ids)[0, :-1].to(F32), ids[0, 1:]).exp().item()

    before = perplexity()
    assert len(gk.convert_model(model).changed) == 30 * 7
    after = perplexity()
    print(f"{ids.numel()} tokens: {before:.3f} in bf16, {after:.3f} in FP8")
    assert before < 40 and after != before and abs(after / before - 1) <= 0.06
