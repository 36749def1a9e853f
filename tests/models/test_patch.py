"""`patch_model` and the Hub layers, on transformers' own FP8 modules."""

import copy
import os

import pytest
import torch
from torch import nn

from tools.load import BUILD, load_package

from ..packaging.support import need_loader, need_modules
from ..support import reference
from ..support.checks import MOE_TOLERANCE, assert_close, assert_same_bits, expect
from ..support.data import BF16, E8M0, F32
from . import support
from .support import loaded_fp8_model, logits, their_experts, their_linear, tokens


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def patched(gk, module):
    assert gk.patch_model(module).changed == [""]
    return module


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3"])
def test_a_loaded_model_is_as_close_as_simulated_rounding(gk, data, kind, tmp_path, capsys):
    plain, model = loaded_fp8_model(kind, tmp_path, data.device)
    addresses = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    report = gk.patch_model(model)
    assert "model.layers.1.mlp.experts" in report.changed
    assert set(report.left_alone.values()) == {"not quantised"}
    assert "lm_head: not quantised" in capsys.readouterr().err
    assert {name: tensor.data_ptr() for name, tensor in model.state_dict().items()} == addresses
    support.assert_as_close_as_simulated(model, plain, tokens(data.device, 8, 32))


def test_generation_follows_the_logits(gk, data, tmp_path):
    _, model = loaded_fp8_model("qwen3_moe", tmp_path, data.device, num_experts_per_tok=4)
    gk.patch_model(model)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    prompt = tokens(data.device, 2, 5)
    output = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=4, **options
    )
    whole = logits(model, output.sequences[:, :-1])[:, -4:]
    assert reference.relative_error(torch.stack(output.logits, 1), whole) < 0.1


def test_other_models_and_skipped_modules_are_not_touched(gk, tmp_path):
    _, model = loaded_fp8_model("qwen3_moe", tmp_path)
    other, implementation = copy.deepcopy(model), model.config._experts_implementation
    assert len(gk.patch_model(model, skip=["layers.0"]).changed) == 5
    assert gk.patch_model(model, skip=["layers.0"]).changed == []
    for layer in (model.model.layers[0], *other.model.layers):
        assert layer.mlp.experts.config._experts_implementation == implementation
        assert type(layer.self_attn.q_proj) is support.fp8_integration().FP8Linear


@pytest.mark.parametrize(
    ("block", "scale_type"),
    [((128, 128), BF16), ((128, 128), E8M0), ((1, 32), torch.uint8), (None, F32)],
)
def test_a_linear_layer(gk, data, block, scale_type):
    stored_as = E8M0 if scale_type == torch.uint8 else scale_type
    weight = data.exact((200, 320), block or (None, None), scale_type=stored_as)
    scale, bias = weight[1].view(scale_type), data.normal([200])
    module = their_linear((weight[0], scale if block else scale.reshape(())), block, bias=bias)
    x = data.exact_input((2, 5, 320))
    assert_close(patched(gk, module)(x), expect(reference.gemm, x, weight, bias=bias))


def test_a_linear_layer_with_a_static_input_scale(gk, data):
    weight, x = data.weight((200, 320), (None, None)), data.normal((9, 320))
    module = their_linear(weight, None, activation_scale=data.put(torch.tensor(2.0**-8)))
    rounded = reference.saturate(256 * x.float(), reference.E4M3).double() / 256
    assert_close(patched(gk, module)(x), expect(reference.gemm, rounded, weight))


@pytest.mark.parametrize(("height", "block"), [(128, (128, 128)), (96, (128, 128)), (96, None)])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_block_diagonal_layer(gk, data, height, block, needs_gradient):
    weight, bias = data.weight((3 * height, 256), block or (None, None)), data.normal([3 * height])
    module = patched(gk, their_linear(weight, block, groups=3, bias=bias))
    x = data.exact_input((2, 5, 3, 256)).requires_grad_(needs_gradient)
    matrices = reference.real(weight).view(3, height, 256)
    expected = torch.einsum("btgk,gnk->btgn", x.double(), matrices) + bias.view(3, height)
    with torch.enable_grad():
        result = module(x)
    assert_close(result.detach(), expected, 4e-3)  # rounded before the bias and after it


GATES = {
    "plain": {},
    "gelu": {"hidden_act": "gelu_pytorch_tanh"},
    "clamped before": {"swiglu_limit": 0.5},
    "clamped after": {"swiglu_limit": 0.5, "limit_after_act": True},
    "with alpha": {"swiglu_limit": 0.5, "swiglu_alpha": 1.702},
    "soft caps": {"mlp_gate_softcap": 0.7, "mlp_up_softcap": 0.4},
}


@pytest.mark.parametrize("gate", GATES)
def test_experts_apply_the_gate_of_transformers(gk, data, gate):
    x, gate_up, down, ids, weights = data.layer(33, 256, 128, experts=4, top_k=2)
    ids, weights = ids.long(), weights.to(BF16)
    ids[::3, 0] = 4  # an expert on another rank
    module, theirs = (their_experts(gate_up, down, **GATES[gate]) for _ in range(2))
    patched(gk, module)

    def gated(gate, up):
        return theirs._apply_gate(torch.cat([gate, up], -1))

    expected = expect(reference.moe, x, gate_up, down, ids, weights, gated=gated)
    assert_close(module(x, ids, weights), expected, MOE_TOLERANCE)


@pytest.mark.parametrize(("inner", "block"), [(48, (128, 128)), (192, (128, 128)), (128, None)])
def test_experts_whose_halves_were_quantised_apart(gk, data, inner, block):
    blocks = block or (None, None)
    x, _, down, ids, weights = data.layer(33, 256, inner, experts=4, top_k=2, block=blocks)
    values, scale = data.exact((4, 2, inner, 256), blocks, unit=2.0**-7)
    values = values.flatten(1, 2)
    module = patched(gk, their_experts((values, scale.flatten(1, 2)), down, block))
    expected = expect(reference.moe, x, (values, scale), down, ids, weights)
    assert_close(module(x, ids, weights), expected, MOE_TOLERANCE)


def test_what_cannot_run_is_left_alone_with_a_reason(gk, data):
    weight = data.weight((256, 256))
    _, gate_up, down, _, _ = data.layer(1, 256, 128, experts=2, top_k=1)
    modules = {name: their_experts(gate_up, down) for name in ("static", "no gate", "norm")}
    modules["static"].activation_scheme = "static"
    modules["no gate"].has_gate = False
    modules["norm"].has_post_expert_norm = True
    modules["activation"] = their_experts(gate_up, down)
    modules["activation"]._apply_gate = lambda both: both.chunk(2, -1)[0]
    modules["Mish"] = their_experts(gate_up, down, hidden_act="mish")
    modules["int8"] = their_experts((gate_up[0].view(torch.int8), gate_up[1]), down)
    modules["megamoe"] = their_experts(gate_up, down, implementation="deepgemm_megamoe")
    modules["block_size"] = their_linear(weight, (130, 130))
    modules["scale has shape"] = their_linear((weight[0], weight[1].repeat(3, 1)))
    modules["not quantised"] = their_linear((data.normal((256, 256)), weight[1]))
    modules["wrapped"] = their_linear(weight)
    modules["wrapped"].forward = lambda x: x
    modules["already"] = gk.FP8Linear(64, 64)
    report = gk.patch_model(nn.ModuleDict(modules))
    assert report.changed == [] and list(report.left_alone) == list(modules)
    for words, reason in report.left_alone.items():
        assert words in reason


def test_wrappers_for_devices_and_expert_parallelism_reach_the_kernels(gk, data):
    need_modules("accelerate")
    from accelerate import hooks

    x, gate_up, down, ids, weights = data.layer(5, 256, 128, experts=4, top_k=2)
    weight = data.weight((128, 256))
    layer, experts = their_linear(weight), their_experts(gate_up, down)
    hooks.add_hook_to_module(layer, hooks.AlignDevicesHook(data.device))
    inner = experts.forward
    experts.forward = lambda *arguments: 2 * inner(*arguments)
    assert_same_bits(patched(gk, layer)(x.cpu()), gk.linear(x, weight))
    assert_same_bits(
        patched(gk, experts)(x, ids, weights), 2 * gk.moe(x, gate_up, down, ids, weights)
    )


def run_rank(rank, folder, plain, ids):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    store = torch.distributed.FileStore(str(folder / "store"), 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    plan = support.transformers().distributed.DistributedConfig(tp_size=2, ep_size=2, tp_plan={})
    model = support.load_fp8(folder, distributed_config=plan)
    assert len(model.model.layers[0].mlp.experts.down_proj.to_local()) == 2
    assert "model.layers.0.mlp.experts" in load_package().patch_model(model).changed
    support.assert_as_close_as_simulated(model, plain, ids)
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would want a GPU for each rank")
def test_experts_that_transformers_spreads_over_two_ranks(tmp_path):
    if not hasattr(support.transformers().distributed.DistributedConfig, "ep_size"):
        pytest.skip("this transformers sets expert parallelism up in another way")
    torch.manual_seed(0)
    plain = support.small_model("qwen3_moe")
    support.write_fp8_checkpoint(plain, tmp_path)
    support.run_two_ranks(run_rank, tmp_path, plain, tokens("cpu", 8, 32))


def test_kernelize_takes_the_hub_layers(gk, data, tmp_path, monkeypatch):
    need_loader()
    import kernels

    _, model = loaded_fp8_model("deepseek_v3", tmp_path, data.device)
    unquantised = model.model.layers[0].mlp.up_proj
    unquantised.weight = nn.Parameter(data.normal((256, 256), spread=0.05))
    twin, fp8, mapping = copy.deepcopy(model), support.fp8_integration(), {}
    for name in gk.layers.__all__:
        for attribute in ("kernel_layer_name", "kernel_condition"):
            monkeypatch.setattr(getattr(fp8, name), attribute, None, raising=False)
        kernels.replace_kernel_forward_from_hub(getattr(fp8, name), name)
        mapping[name] = {data.device: kernels.LocalLayerRepository(BUILD, layer_name=name)}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE)
    gk.patch_model(twin)
    ids = tokens(data.device)
    assert_same_bits(logits(model, ids), logits(twin, ids))
