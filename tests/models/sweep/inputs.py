"""Guesses a model's inputs from the signature of its `forward` and from its config."""

import contextlib
import inspect
import itertools

import torch
from torch.utils._pytree import tree_leaves

LENGTH = 16


def _field(config, *names, default=None):
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if value is not None), default)


def _pair(size):
    return tuple(size[-2:]) if isinstance(size, list | tuple) else (size, size)


def _ids(*shape):
    return torch.randint(4, 24, shape)


def _ones(*shape):
    return torch.ones(shape, dtype=torch.long)


def _images(config):
    vision = _field(config, "vision_config", "vision_encoder_config", "encoder", default=config)
    backbone = _field(vision, "backbone_config", default=vision)
    size = _pair(_field(vision, "image_size", default=_field(backbone, "image_size", default=128)))
    channels = _field(vision, "num_channels", "in_channels", default=3)
    image = torch.randn(1, channels if type(channels) is int else 3, *size)
    patch, frames = (
        _pair(_field(vision, "patch_size", default=16))[0],
        _field(vision, "num_frames", default=2),
    )
    depth = _field(vision, "temporal_patch_size", default=1)
    grid = dict.fromkeys(("image_grid_thw", "grid_thw"), torch.tensor([[1, 4, 4]]))
    sizes = {"image_sizes": torch.tensor([size])}
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
    video = torch.randn(1, frames, *image.shape[1:])
    yield {"pixel_values": image}
    yield {"pixel_values": image, **sizes}
    yield {"pixel_values": torch.randn(16, 3 * depth * patch**2), **grid}
    yield {"pixel_values": torch.randn(16, 3, patch, patch), **grid}
    yield {
        "pixel_values": torch.randn(1, 36, 3 * patch**2),
        "spatial_shapes": torch.tensor([[6, 6]]),
        "pixel_attention_mask": _ones(1, 36),
        **dict.fromkeys(("image_position_ids", "pixel_position_ids"), places),
    }
    yield {"pixel_values": image[None], **sizes}
    yield {"pixel_values": video, **sizes}
    yield {"pixel_values": video, "image_attention_mask": _ones(1, LENGTH, frames)}
    yield {"pixel_values_videos": video}
    yield {"image": image}
    tiles = {"aspect_ratio_ids": _ones(1, 1), "aspect_ratio_mask": _ones(1, 1, 4)}
    yield {"pixel_values": image.expand(1, 1, 4, -1, -1, -1), **tiles}
    yield {"flattened_patches": torch.cat([places + 1.0, torch.randn(1, 36, 768)], -1)}


def _sounds(config):
    audio = _field(config, "audio_config", "encoder_config", default=config)
    names = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim")
    bins = _field(audio, *names, "input_feat_size", "feature_size", default=80)
    masks = ("input_features_mask", "feature_attention_mask")
    for frames in {200, 2 * _field(audio, "max_source_positions", default=100)}:
        for shape in ((1, frames, bins), (1, bins, frames), (1, frames, 4 * bins)):
            yield {
                "input_features": torch.randn(shape),
                **dict.fromkeys(masks, _ones(1, frames) > 0),
            }
    yield {"input_features": torch.randn(1, 200, bins)}
    for shape in ((1, 7680), (1, 1, 7680), (1, _field(audio, "max_length", default=100), bins)):
        yield {"input_values": torch.randn(shape)}


def _others(config):
    """Time series, and the parts of a larger model that take features."""
    length = _field(config, "context_length", default=64)
    width = _field(config, "hidden_size", default=64)
    yield {"past_values": torch.randn(2, length, 1)}
    yield {"past_values": torch.randn(2, length)}
    past = {"past_values": torch.randn(2, 64), "past_observed_mask": torch.ones(2, 64)}
    yield past | {
        "past_time_features": torch.ones(2, 64, 0),
        "future_time_features": torch.ones(2, 8, 0),
        "future_values": torch.randn(2, 8),
    }
    for name in ("inputs_embeds", "hidden_states", "query_embeds"):
        yield {name: torch.randn(1, LENGTH, width)}


def _accepted(function, inputs):
    names = inspect.signature(function).parameters
    if "hidden_states" in names and "grid_thw" in inputs:
        inputs = {"hidden_states": inputs["pixel_values"], **inputs}
    return {name: value for name, value in inputs.items() if name in names}


def placed(inputs, model):
    return {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for name, value in inputs.items()
    }


def _placeholders(model, medium, inputs):
    """One token for each row of features that the model makes of an image or a sound."""
    with contextlib.suppress(Exception), torch.no_grad():
        token = _field(model.config, f"{medium}_token_id", f"{medium}_token_index")
        name = f"get_{medium}_features"
        encode = getattr(model, name, None) or getattr(model.base_model, name)
        features = encode(**placed(_accepted(encode, inputs), model))
        features = tree_leaves(getattr(features, "pooler_output", features))
        return torch.full((1, sum(part[..., 0].numel() for part in features)), token)
    return _ids(1, 0)


def candidates(model):
    """Inputs to try in turn, those that reach the most of the model first."""
    config, forward = model.config, model.forward
    found = []
    for source in (_images, _sounds, _others):
        found.append({})
        with contextlib.suppress(Exception):  # a field of a known name may mean something else
            for inputs in source(config):
                taken = _accepted(forward, inputs)
                shapes = str({name: value.shape for name, value in taken.items()})
                if any(value.is_floating_point() for value in taken.values()):
                    found[-1].setdefault(shapes, taken)
    images = [(each, _placeholders(model, "image", each)) for each in found[0].values()]
    sounds = [(each, _placeholders(model, "audio", each)) for each in found[1].values()]
    nothing = [({}, _ids(1, 0))]
    for (image, seen), (sound, heard) in itertools.product(images + nothing, sounds + nothing):
        ids = torch.cat([_ids(1, 2), seen, _ids(1, 2), heard, _ids(1, LENGTH - 4)], 1)
        text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        text["bbox"] = torch.arange(4).repeat(*ids.shape, 1)
        text["image_embeds_position_mask"] = (torch.arange(ids.shape[1]) < 8).long()[None]
        if seen.numel():
            text["mm_token_type_ids"] = (ids == seen[0, 0]).long()
        decoder = {"decoder_input_ids": _ids(1, LENGTH), "qformer_input_ids": _ids(1, 4)}
        media = image | sound
        options = [_accepted(forward, each) for each in (text | decoder, text, decoder)]
        for names in dict.fromkeys([*map(tuple, options), ()]):
            if names or media:
                yield media | {name: (text | decoder)[name] for name in names}
    yield from found[2].values()
    books = _field(config, "num_codebooks", "num_channels", default=1)
    if type(books) is int:
        for shape in ((books, LENGTH), (1, books, LENGTH), (1, LENGTH, books)):
            yield {"input_ids": _ids(*shape)}
