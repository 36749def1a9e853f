"""Shrinks an architecture's default config by the names of its fields."""

import re

from .. import support
from .overrides import overrides

VOCABULARY, FIRST_SPECIAL_TOKEN, HEADS, EXPERTS = 320, 256, 4, 4

_DEPTH = r"(?!.*(shared|dense|mtp|nextn|extract))((num|n)_(\w+_)?layers?|(\w*coder_)?layers|depth)"
_LAYER_INDEXES = r"\w*(layers|indexes|indices|layer_ids|idxs|feature_layer)"
_EACH_ONE_MATTERS = r"\w*(out_indices|feature_layer|layers_indices)"
_HEAD_COUNTS = r"(\w+_)?(heads|n_head)"
_WIDTHS = (
    r"\w*(hidden_(size|dim)|embed(ding)?_(dim|size)|emb_dim|(output|projection|project)_dims?)|dim"
    r"|d_model|n_embd|hidden_size_global|word_embed_proj_dim|pooler_output_size|output_channels"
    r"|projector_input_dim|\w*lora_rank|(moe|\w*expert\w*)_(intermediate_size|dim)"
)
_INNER = (
    r"\w*(intermediate_(size|dim)\w*|ffn_dim|mlp_dim|ffn_hidden_size|feedforward\w*)|d_ff|d_inner"
)


def _limits(width):
    """The first pattern that matches a field's name caps its value."""
    limits = {
        r"\w*vocab_size\w*": VOCABULARY,
        r"(\w+_)?(num|n)_(local_|routed_)?experts|\w*experts_per_tok\w*|moe_(top_?)?k": EXPERTS,
        r"top_k_experts|zero_expert_num": EXPERTS,
        r"n_group|num_expert_groups?|topk_group": 1,
        r"first_k_dense_replace|num_dense_layers|\w+_layer_offset": 1,
        r"\w+_layer_(period|interval)|\w*sparse_step|\w*attn_every_n_layers": 2,
        r"num_kv_shared_layers": 0,
        r"max_position_embeddings": 8192,
        r"max_source_positions": 100,
        r"num_queries|num_filters|conv_dim|num_conv_pos_embeddings": 32,
        r"(mamba_)?chunk_size": 32,
        r"mamba_d_state|(ssm_)?state_size": 16,
        r"moe_intermediate_size": width or 128,
        _INNER: 2 * (width or 128),
    }
    if not width:
        return limits
    head = width // HEADS
    return {
        r"\w*expert\w*_intermediate_size": width,
        **limits,
        r"qk_head_dim": head,
        r"qk_(no|ro)pe_head_dim|rotary_dim": head // 2,
        r"\w*(head_dim|dim_head|head_size)|d_kv|d_head|kv_channels": head,
        _HEAD_COUNTS: HEADS,
        _WIDTHS: width,
    }


def _is_numbers(value):
    return isinstance(value, list | tuple) and value and all(type(n) is int for n in value)


def _with_few_layers(fields):
    """Keeps the first and last layers, and one of each kind that the config's lists tell apart."""
    depths = {k: n for k, n in fields.items() if re.fullmatch(_DEPTH, k) and type(n) is int}
    changes = {name: min(depth, 2) for name, depth in depths.items()}
    lists = {k: v for k, v in fields.items() if isinstance(v, list | tuple) and v}
    depth = fields.get("num_hidden_layers") or max(depths.values(), default=0)
    if type(depth) is not int or depth <= 2 or "depths" in lists:
        return changes
    per_layer = {k: v for k, v in lists.items() if len(v) == depth and list(v) != [*range(depth)]}
    per_layer = {k: v for k, v in per_layer.items() if not re.fullmatch(_EACH_ONE_MATTERS, k)}
    indexes = {
        name: value
        for name, value in lists.items()
        if re.fullmatch(_LAYER_INDEXES, name) and _is_numbers(value) and name not in per_layer
    }
    kinds = {}
    for layer in range(depth):
        kind = [v[layer] for v in per_layer.values() if isinstance(v[layer], str | bool)]
        kinds.setdefault((*kind, *(layer in value for value in indexes.values())), layer)
    kept = {*kinds.values(), depth - 1}
    for name, value in indexes.items():
        if re.fullmatch(_EACH_ONE_MATTERS, name):
            kept |= {layer for layer in value if 0 <= layer < depth}
    kept = sorted(kept)
    renumbered = {layer: i for i, layer in enumerate(kept)} | {depth: len(kept)}
    changes |= {name: len(kept) for name in depths if depths[name] == depth}
    changes |= {name: type(v)(v[layer] for layer in kept) for name, v in per_layer.items()}
    for name, value in indexes.items():
        new = [max(n, -len(kept)) if n < 0 else renumbered.get(n) for n in value]
        changes[name] = type(value)(n for n in new if n is not None)
    if special := fields.get("per_layer_config"):
        changes["per_layer_config"] = {
            renumbered[int(n)]: own for n, own in special.items() if int(n) in renumbered
        }
    if "stage_names" in fields:
        changes |= {"stage_names": None, "out_features": None}
    return changes


def _capped(name, value, limits, tokens):
    if isinstance(value, dict):
        return {key: _capped(str(key), item, limits, tokens) for key, item in value.items()}
    if re.fullmatch(r"\w*(token_(ids?|index)|pad_i\w+|[be]os_id)", name):
        if _is_numbers(value):
            return type(value)(_capped(name, token, limits, tokens) for token in value)
        if type(value) is int and value >= FIRST_SPECIAL_TOKEN:
            return tokens.setdefault(value, FIRST_SPECIAL_TOKEN + len(tokens) % 64)
    if _is_numbers(value) and re.fullmatch(r"depths|conv_dim|\w*intermediate_size", name):
        return type(value)(
            min(n, 2) if name == "depths" else _capped(name, n, limits, tokens) for n in value
        )
    if type(value) is not int:
        return value
    return min(value, next((n for key, n in limits.items() if re.fullmatch(key, name)), value))


def _shrunk(config, width, few_layers, tokens):
    base = support.transformers().PreTrainedConfig
    if config.model_type == "timm_backbone":
        stages = {"depths": [1] * 4, "hidden_sizes": [32] * 4, "out_indices": [2, 3, 4]}
        return support.transformers().ResNetConfig(**stages)
    parts = {name: part for name, part in vars(config).items() if isinstance(part, base)}
    old = {k: v for k, v in config.to_dict().items() if k not in (*parts, "model_type")}
    old |= {k: v for k, v in vars(config).items() if k in old and isinstance(v, tuple)}
    if old.get("depths") and "embed_dim" in old:  # each stage's width follows from the first's
        width = None
    new = _capped("", old | (_with_few_layers(old) if few_layers else {}), _limits(width), tokens)
    for name in new:
        if re.search(r"experts_per_tok|moe_(top_?)?k$|top_k_experts", name):
            new[name] = EXPERTS  # so that rounding cannot change a token's experts
        elif re.fullmatch(r"(\w+_)?(num|n)_(local_|routed_)?experts", name) and new[name] != 0:
            new[name] = EXPERTS
    size, patch = new.get("image_size"), new.get("patch_size")
    if type(size) is type(patch) is int:
        new["image_size"] = min(size, (32 if "depths" in new else 8) * patch)
        if "depths" in new and type(new.get("window_size")) is int:
            new |= {"window_size": 4, "depths": [1] * len(new["depths"])}
    elif type(size) is int and patch is None:
        new["image_size"] = min(size, 224)
    if width and "mrope_section" in (rope := new.get("rope_parameters") or {}):
        pairs = int(width // HEADS * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs // 3, pairs // 3, pairs - 2 * (pairs // 3)]
    new |= {name: _shrunk(part, width, few_layers, tokens) for name, part in parts.items()}
    if "image_grid_pinpoints" in new and "vision_config" in new:
        new["image_grid_pinpoints"] = [[new["vision_config"].image_size] * 2]
    if "qk_rope_head_dim" in new and "head_dim" in new:
        new["head_dim"] = (
            new["qk_rope_head_dim"]
            if old["head_dim"] == old["qk_rope_head_dim"]
            else new["head_dim"]
        )
    if len(new.get("id2label") or ()) == 2:  # two logits are too few to measure noise on
        new |= {"id2label": {n: str(n) for n in range(32)}, "label2id": None}
    new |= overrides(config.model_type, width or new.get("hidden_size") or 128)
    return type(config)(**{k: v for k, v in new.items() if v is not None or old.get(k) is None})


def recipes(config_class, width):
    """Functions that each make a config, the smallest first."""
    for own_width, few_layers in ((width, True), (width, False), (None, True), (None, False)):
        yield lambda w=own_width, few=few_layers: _shrunk(config_class(), w, few, {})
    yield config_class
