"""Low-rank adapters learn through the frozen FP8 modules."""

import copy

import pytest
import torch
from torch import nn

from .. import reference
from ..checks import assert_same_bits
from ..packaging.support import need_modules
from . import support


def adapter_gradients(model, adapters, ids):
    """Of one adapter beside the first layer's values, so that they pass through all the others."""
    down, up = (matrix.clone().requires_grad_() for matrix in adapters)
    attention = model.model.layers[0].self_attn
    hook = attention.o_proj.register_forward_hook(lambda _, x, y: y + x[0] @ down @ up)
    model(ids, labels=ids, use_cache=False).loss.backward()
    hook.remove()
    return torch.cat([down.grad.flatten(), up.grad.flatten()])


@pytest.mark.parametrize("how", ["converted", "patched"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_adapters_get_the_gradients_of_the_simulated_model(gk, data, tmp_path, kind, how):
    changes = {"num_experts_per_tok": 4} if kind == "qwen3_moe" else {}
    plain, model = support.loaded_fp8_model(kind, tmp_path, data.device, **changes)
    if how == "converted":
        gk.convert_model(model := copy.deepcopy(plain))
    else:
        gk.patch_model(model)
    width = plain.model.layers[0].self_attn.o_proj.in_features
    adapters = data.normal((width, 8), spread=0.05), data.normal((8, 256), spread=0.05)
    ids = support.tokens(data.device, 4, 32)
    expected = adapter_gradients(support.simulated_fp8(plain), adapters, ids)
    # The backward pass rounds each gradient to FP8, which costs 2.7% in each product.
    assert reference.relative_error(adapter_gradients(model, adapters, ids), expected) < 0.1
    frozen = [p for name, p in model.named_parameters() if p.itemsize == 1 or "scale" in name]
    assert frozen and all(parameter.grad is None for parameter in frozen)


def test_a_block_diagonal_layer_passes_gradients(gk, data):
    weight = data.weight((3 * 128, 256))
    module = support.their_linear(weight, groups=3)
    gk.patch_model(module)
    x, gradient = data.normal((5, 3, 256)).requires_grad_(), data.exact_input((5, 3, 128))
    module(x).backward(gradient)
    expected = torch.einsum(
        "tgn,gnk->tgk", gradient.double(), reference.real(weight).view(3, 128, 256)
    )
    assert reference.relative_error(x.grad, expected) < 2.5e-3


def test_peft_trains_a_converted_model(gk, data):
    need_modules("peft")
    import peft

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
