"""Guesses at a model's inputs, from the arguments of its `forward`. The richest guess comes first."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

Inputs = dict[str, Any]
BATCH, LENGTH = 2, 12


def guesses(model: PreTrainedModel) -> Iterator[Inputs]:
    accepted = inspect.signature(model.forward).parameters
    text = _text(model.config) if "input_ids" in accepted else {}
    decoder = {"decoder_input_ids": tokens(BATCH, 5)} if "decoder_input_ids" in accepted else {}
    media = [*_images(model.config), *_sounds(model.config), *_others(model.config)]
    for medium in media:
        if medium.keys() <= accepted.keys() or (len(medium) > 1 and next(iter(medium)) == model.main_input_name):
            if text and (prompt := _with_placeholders(model, medium, accepted)):
                yield medium | prompt | decoder
            yield medium | text | decoder
            if text:
                yield medium | decoder
    if text:
        yield text | decoder
        yield {"input_ids": text["input_ids"]} | decoder


def tokens(*shape: int) -> torch.Tensor:
    """Clear of the special tokens at either end of the vocabulary."""
    return torch.randint(10, 25, shape, generator=torch.Generator().manual_seed(1))


def _floats(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def _text(config: PreTrainedConfig) -> Inputs:
    return {"input_ids": tokens(BATCH, LENGTH), "attention_mask": torch.ones(BATCH, LENGTH, dtype=torch.long)}


def _field(config: PreTrainedConfig, *names: str, default: Any = None) -> Any:
    """From the config's part for images or sound if it has one, or else from the config."""
    parts = ("vision_config", "backbone_config", "audio_config", "encoder_config", "encoder")
    for owner in (*(getattr(config, part, None) for part in parts), config):
        for name in names:
            if value := getattr(owner, name, None):
                return value
    return default


def _side(value: Any) -> int:
    return value if isinstance(value, int) else value[-1]


def _images(config: PreTrainedConfig) -> Iterator[Inputs]:
    channels = _side(_field(config, "num_channels", default=3))
    patch = _side(_field(config, "patch_size", "spatial_patch_size", default=16))
    stated = _field(config, "image_size", "img_size", default=224)
    stated = (stated, stated) if isinstance(stated, int) else tuple(stated)[-2:]

    rows, frames = BATCH * 16, _side(_field(config, "temporal_patch_size", default=1))
    for grid in ("image_grid_thw", "grid_thw"):
        for shape in ((frames * channels * patch**2,), (channels, patch, patch)):
            yield {"pixel_values": _floats(rows, *shape), grid: torch.tensor([[1, 4, 4]] * BATCH)}
    flat = _floats(rows, frames * channels * patch**2)
    yield {"hidden_states": flat, "grid_thw": torch.tensor([[1, 4, 4]] * BATCH)}
    flat, shapes = _floats(BATCH, 16, channels * patch**2), torch.tensor([[4, 4]] * BATCH)
    yield {"pixel_values": flat, "spatial_shapes": shapes, "pixel_attention_mask": torch.ones(BATCH, 16).long()}
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).repeat(BATCH, 1, 1)
    for name in ("image_position_ids", "pixel_position_ids"):
        yield {"pixel_values": _floats(BATCH, 36, channels * patch**2), name: places}

    # Most convolutional and hierarchical models take a smaller image than they state.
    for size in dict.fromkeys([min(stated, (64, 64)), stated]):
        sizes = torch.tensor([size] * BATCH)
        yield {"pixel_values": _floats(BATCH, channels, *size), "image_sizes": sizes}
        yield {"pixel_values": _floats(BATCH, channels, *size)}
        for name in ("pixel_values", "pixel_values_videos"):
            yield {name: _floats(BATCH, _field(config, "num_frames", default=1), channels, *size)}


def _sounds(config: PreTrainedConfig) -> Iterator[Inputs]:
    bins = _field(config, "num_mel_bins", "feature_size", "input_feat_per_channel", "feature_projection_input_dim")
    frames = 2 * _field(config, "max_source_positions", default=32)
    for shape in ((4000,), (1, 4000), (_field(config, "max_length", default=64), bins or 80)):
        yield {"input_values": _floats(BATCH, *shape)}
    for shape in ((64, bins or 80), (bins or 80, frames), (64, 160)):
        yield {"input_features": _floats(BATCH, *shape)}


def _others(config: PreTrainedConfig) -> Iterator[Inputs]:
    length, series = _field(config, "context_length", default=32), _field(config, "num_input_channels", default=1)
    yield {"past_values": _floats(BATCH, length, series)}
    yield {"past_values": _floats(BATCH, length)}


def _with_placeholders(model: PreTrainedModel, images: Inputs, accepted: Any) -> Inputs | None:
    """A prompt with one image token for each of the image's features."""
    config = model.config
    token = getattr(config, "image_token_id", None) or getattr(config, "image_token_index", None)
    if token is None or "pixel_values" not in images:
        return None
    with contextlib.suppress(Exception), torch.no_grad():  # a wrong guess
        owner = model if hasattr(model, "get_image_features") else model.base_model
        features = owner.get_image_features(**placed(images, model))
        features = getattr(features, "pooler_output", features)
        count = sum(part.numel() // part.shape[-1] for part in features) // BATCH
        ids = torch.cat([tokens(BATCH, 2), torch.full((BATCH, count), token), tokens(BATCH, LENGTH - 2)], 1)
        kinds = {"mm_token_type_ids": (ids == token).long()} if "mm_token_type_ids" in accepted else {}
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | kinds
    return None


def placed(inputs: Inputs, model: PreTrainedModel) -> Inputs:
    """Copies, since some models write into their inputs."""
    return {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None, copy=True)
        for name, value in inputs.items()
    }
