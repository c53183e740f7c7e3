"""Guesses at a model's inputs, from the arguments of its `forward`. The richest guess comes first."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

Inputs = dict[str, Any]
BATCH, LENGTH = 2, 12


def guesses(model: PreTrainedModel) -> Iterator[Inputs]:
    accepted = inspect.signature(model.forward).parameters
    text = _text(model.config, accepted) if "input_ids" in accepted else {}
    decoder = {"decoder_input_ids": tokens(BATCH, 5)} if "decoder_input_ids" in accepted else {}
    decoder |= {"qformer_input_ids": tokens(BATCH, 5)} if "qformer_input_ids" in accepted else {}
    media = [*_images(model.config), *_sounds(model.config), *_others(model.config)]
    for medium in media:
        if medium.keys() <= accepted.keys():
            medium |= {name: value for name, value in _companions().items() if name in accepted}
            if text:
                yield from _with_placeholders(model, medium, accepted, decoder)
            yield medium | text | decoder
            if text:
                yield medium | decoder
    if text and getattr(accepted.get("pixel_values"), "default", None) is None:
        yield text | decoder
        yield {"input_ids": text["input_ids"]} | decoder


def tokens(*shape: int) -> torch.Tensor:
    """Clear of the special tokens at either end of the vocabulary."""
    return torch.randint(10, 25, shape, generator=torch.Generator().manual_seed(1))


def _floats(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def _text(config: PreTrainedConfig, accepted: Any) -> Inputs:
    if "Musicgen" in type(config).__name__:
        return {"input_ids": tokens(BATCH * getattr(config, "decoder", config).num_codebooks, LENGTH)}
    text = {"input_ids": tokens(BATCH, LENGTH), "attention_mask": torch.ones(BATCH, LENGTH, dtype=torch.long)}
    return text | ({"bbox": tokens(BATCH, LENGTH, 4).sort().values} if "bbox" in accepted else {})


def _field(config: PreTrainedConfig, *names: str, default: Any = None) -> Any:
    """From the config's part for images or sound if it has one, or else from the config."""
    parts = ("vision_config", "backbone_config", "audio_config", "encoder_config", "encoder")
    for owner in (*(getattr(config, part, None) for part in parts), config):
        for name in names:
            if value := isinstance(owner, PreTrainedConfig) and vars(owner).get(name):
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
        for shape in ((frames * channels * patch**2,), (2 * channels * patch**2,), (channels, patch, patch)):
            yield {"pixel_values": _floats(rows, *shape), grid: torch.tensor([[1, 4, 4]] * BATCH)}
    flat = _floats(rows, frames * channels * patch**2)
    yield {"hidden_states": flat, "grid_thw": torch.tensor([[1, 4, 4]] * BATCH)}
    flat, shapes = _floats(BATCH, 16, channels * patch**2), torch.tensor([[4, 4]] * BATCH)
    yield {"pixel_values": flat, "spatial_shapes": shapes, "pixel_attention_mask": torch.ones(BATCH, 16).long()}
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).repeat(BATCH, 1, 1)
    for name in ("image_position_ids", "pixel_position_ids"):
        yield {"pixel_values": _floats(BATCH, 36, channels * patch**2), name: places}

    # Most convolutional and hierarchical models take a smaller image than they state.
    for size in [stated] if stated <= (128, 128) else [(64, 64), (128, 128), min(stated, (512, 512))]:
        sizes = torch.tensor([size] * BATCH)
        yield {"pixel_values": _floats(BATCH, channels, *size), "image_sizes": sizes}
        yield {"pixel_values": _floats(BATCH, channels, *size)}
        yield {"pixel_values": _floats(BATCH, 2, channels, *size), "image_sizes": sizes}
        for name in ("pixel_values", "pixel_values_videos"):
            yield {name: _floats(BATCH, _field(config, "num_frames", default=1), channels, *size)}


def _companions() -> Inputs:
    """What a few models need beside an image."""
    return {
        "image_merge_sizes": torch.full((BATCH,), 2),
        "image_attention_mask": torch.ones(BATCH, LENGTH, 1, dtype=torch.long),
        "image_embeds_position_mask": (torch.arange(LENGTH) < 4).long().repeat(BATCH, 1),
        "task_inputs": tokens(BATCH, 77),
    }


def _sounds(config: PreTrainedConfig) -> Iterator[Inputs]:
    bins = _field(config, "num_mel_bins", "feature_size", "input_feat_per_channel", "feature_projection_input_dim")
    frames = 2 * _field(config, "max_source_positions", default=32)
    for shape in ((4000,), (1, 4000), (_field(config, "max_length", default=64), bins or 80)):
        yield {"input_values": _floats(BATCH, *shape)}
    for shape in ((64, bins or 80), (bins or 80, frames), (64, 160), (64, 128), (64, 320), (128, 200)):
        for name in ("input_features_mask", "feature_attention_mask"):
            for length in shape:
                yield {"input_features": _floats(BATCH, *shape), name: torch.ones(BATCH, length, dtype=torch.long)}
        yield {"input_features": _floats(BATCH, *shape)}


def _others(config: PreTrainedConfig) -> Iterator[Inputs]:
    length, series = _field(config, "context_length", default=32), _field(config, "num_input_channels", default=1)
    yield {"past_values": _floats(BATCH, length, series)}
    yield {"past_values": _floats(BATCH, length)}
    yield {"inputs": tokens(BATCH, LENGTH)}
    places = torch.cartesian_prod(torch.arange(1, 5), torch.arange(1, 5)).repeat(BATCH, 1, 1)
    width = _field(config, "patch_embed_hidden_size", default=64)
    yield {"flattened_patches": torch.cat([places, _floats(BATCH, 16, width)], 2)}


def _with_placeholders(model: PreTrainedModel, medium: Inputs, accepted: Any, rest: Inputs) -> Iterator[Inputs]:
    """Prompts that may have one placeholder for each of the medium's features. The model's complaint gives a hint."""
    kind = "audio" if next(iter(medium)).startswith("input_") else "image"
    token = getattr(model.config, f"{kind}_token_id", None) or getattr(model.config, f"{kind}_token_index", None)
    if token is None:
        return

    def prompt(count: int) -> Inputs:
        ids = torch.cat([tokens(BATCH, 2), torch.full((BATCH, count), token), tokens(BATCH, LENGTH - 2)], 1)
        kinds = {"mm_token_type_ids": (ids == token).long()} if "mm_token_type_ids" in accepted else {}
        return medium | {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | kinds | rest

    counts = [_field(model.config, "num_query_tokens", default=1), 4, 16]
    try:
        with torch.no_grad():
            model(**placed(prompt(counts[0]), model))
    except Exception as error:
        if "match" in str(error) and "token" in str(error):
            numbers = [int(number) for number in re.findall(r"\d+", str(error))]
            counts = [count for number in numbers for count in (number // BATCH, number)] + counts + [64, 256]
    yield from (prompt(count) for count in dict.fromkeys(counts) if 0 < count <= 600)


def placed(inputs: Inputs, model: PreTrainedModel) -> Inputs:
    """Copies, since some models write into their inputs."""
    return {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None, copy=True)
        for name, value in inputs.items()
    }
