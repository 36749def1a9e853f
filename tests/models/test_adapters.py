"""Low-rank adapters learn through the frozen FP8 modules."""

import pytest
import torch

from ..support import reference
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
    plain, model = support.fp8_model(gk, how, kind, tmp_path, data.device, **changes)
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
