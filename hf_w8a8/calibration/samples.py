"""From what users hand to `calibrate` to the keyword arguments of a model, one batch at a time."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import nn

from hf_w8a8.compat.pictures import opened

WINDOW = 512  # tokens
_RANDOM_WINDOWS = 4
_CHARACTERS_AT_ONCE = 2**16
# So that a mistyped one is no text either.
_FILE_NAME = re.compile(r"(?!\w+://)\S+\.(txt|md|jsonl?|[ct]sv|parquet|png|jpe?g|pt)", re.IGNORECASE)
_ONE_SAMPLE = str | bytes | os.PathLike | Mapping | torch.Tensor | np.ndarray | Image.Image
_KINDS = "texts, images, tensors of token ids or pixels, or dicts of the model's arguments"


def listed(model: nn.Module, samples: Any) -> Iterable[Any]:
    """The samples one by one. None stands for seeded random tokens."""
    if samples is None:
        if getattr(model, "main_input_name", None) != "input_ids":
            raise ValueError(f"{type(model).__name__} does not read tokens, so calibrate() needs samples for it.")
        return random_tokens(model, _RANDOM_WINDOWS, WINDOW)[:, None]
    if isinstance(samples, _ONE_SAMPLE):
        return [samples]
    if not isinstance(samples, Iterable) and not hasattr(samples, "__getitem__"):
        raise TypeError(f"calibrate() takes {_KINDS}, not {type(samples).__name__}.")
    return samples


def token_ids(tokenizer: Any, text: str) -> Iterator[int]:
    """Without special tokens, and piece by piece: a tokenizer takes over 100 bytes for each character."""
    start = 0
    while start < len(text):
        end = start + _CHARACTERS_AT_ONCE
        if end < len(text) and (space := text.rfind(" ", start + 1, end)) > 0:
            end = space
        yield from tokenizer(text[start:end], add_special_tokens=False, verbose=False).input_ids
        start = end


def _is_file_name(sample: str | os.PathLike[str]) -> bool:
    if not isinstance(sample, str):
        return True
    return len(sample) < 4096 and bool(_FILE_NAME.fullmatch(sample) or os.path.isfile(os.path.expanduser(sample)))


def random_tokens(model: Any, sequences: int, length: int) -> torch.Tensor:
    """Seeded, on the CPU, and no longer than the model takes."""
    shape, generator = (sequences, min(length, _window(model))), torch.Generator().manual_seed(0)
    embedding = _embedding(model)
    vocabulary = embedding.num_embeddings
    ids = torch.randint(vocabulary, shape, generator=generator, device="cpu")
    first = getattr(_text_config(model), "bos_token_id", None)
    if isinstance(first, int) and first == embedding.padding_idx:
        ids[ids == first] = (first + 1) % vocabulary  # its row is untrained, and loading Chinese CLIP zeroes it
    elif isinstance(first, int) and 0 <= first < vocabulary:
        ids[::2, 0] = first  # it has activations like no other token
    return ids


def _embedding(model: Any) -> nn.Embedding:
    with contextlib.suppress(AttributeError, NotImplementedError):
        if isinstance(named := model.get_input_embeddings(), nn.Embedding):
            return named
    return next(module for module in model.modules() if isinstance(module, nn.Embedding))


def _text_config(model: Any) -> Any:
    return model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None


def _window(model: Any) -> int:
    positions = getattr(_text_config(model), "max_position_embeddings", None)
    # RoBERTa counts two that no token can have, and XLNet says -1 for no limit.
    return min(WINDOW, max(positions - 2, 1)) if isinstance(positions, int) and positions > 0 else WINDOW


class Batcher:
    def __init__(self, model: nn.Module, processor: Any) -> None:
        self._model: Any = model
        self._given = processor

    def batches(self, sample: Any) -> Iterator[dict[str, Any]]:
        """None for a blank text, and several for a long one."""
        if isinstance(sample, str | os.PathLike) and _is_file_name(sample):
            raise ValueError(
                f"{sample} is a file's name. Pass its text or the opened image, or for one of SmoothQuant's "
                "act_scales files, `ranges=`."
            )
        if isinstance(sample, str):
            yield from map(self._placed, self._windows(sample))
        elif isinstance(sample, Image.Image | np.ndarray):
            yield self._placed(self._picture(sample))
        elif isinstance(sample, Mapping):
            yield self._placed(sample)
        elif isinstance(sample, torch.Tensor):
            name = getattr(self._model, "main_input_name", "")
            axes = {"input_ids": 2, "pixel_values": 4}.get(name, 0)
            if name == "input_ids" and sample.ndim > axes:  # a stack of batches, which some models would misread
                for batch in sample:
                    yield from self.batches(batch)
            elif sample.numel():
                yield self._placed({name: sample[None] if sample.ndim == axes - 1 else sample})
        elif isinstance(sample, list | tuple) and sample and all(type(item) is int for item in sample):
            yield from self.batches(torch.tensor(sample))
        elif isinstance(sample, list | tuple) and all(
            isinstance(item, str | os.PathLike | Image.Image) for item in sample
        ):
            for item in sample:
                yield from self.batches(item)
        else:
            raise TypeError(f"calibrate() takes {_KINDS}, but a sample is a {type(sample).__name__}.")

    def _windows(self, text: str) -> Iterator[dict[str, Any]]:
        text = text.removeprefix("\ufeff").replace("\r\n", "\n")
        if not text.strip():
            return
        ids, (before, after) = token_ids(self._tokenizer, text), self._frame
        step = max(_window(self._model) - len(before) - len(after), 1)
        while window := list(islice(ids, step)):
            yield {"input_ids": torch.tensor([[*before, *window, *after]])}

    @functools.cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts around a text."""
        bare, framed = (self._tokenizer("a", add_special_tokens=special).input_ids for special in (False, True))
        start = next(start for start in range(len(framed)) if framed[start : start + len(bare)] == bare)
        return framed[:start], framed[start + len(bare) :]

    def _picture(self, image: Any) -> Mapping[str, Any]:
        image = opened(Image.fromarray(image) if isinstance(image, np.ndarray) else image)
        if getattr(self._model, "main_input_name", None) != "input_ids":
            return self._processor(images=image, return_tensors="pt")
        if not (hasattr(self._processor, "image_processor") and getattr(self._processor, "chat_template", None)):
            raise ValueError(
                f"{type(self._model).__name__} has no processor with a chat template to put an image in a prompt. "
                "Pass dicts of the model's arguments."
            )
        content = [{"type": "image", "image": image}, {"type": "text", "text": "Describe the image."}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return self._processor.apply_chat_template([{"role": "user", "content": content}], **options)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        if getattr(self._model, "main_input_name", None) != "input_ids":
            raise ValueError(f"{type(self._model).__name__} does not read tokens, but a sample is a text.")
        if self._given is not None:
            return getattr(self._given, "tokenizer", self._given)
        tokenizer = self._load(transformers.AutoTokenizer)
        if not tokenizer("a", add_special_tokens=False).input_ids:  # what transformers makes of a folder without one
            raise ValueError(f"{self._model.name_or_path} has no tokenizer. Pass one to calibrate() as `processor`.")
        return tokenizer

    @functools.cached_property
    def _processor(self) -> Any:
        return self._load(transformers.AutoProcessor) if self._given is None else self._given

    def _load(self, auto: Any) -> Any:
        remedy = "Pass its tokenizer or processor to calibrate() as `processor`."
        if not (origin := getattr(self._model, "name_or_path", None)):
            raise ValueError(f"This model was not loaded from a folder or the Hub. {remedy}")
        try:
            return auto.from_pretrained(origin, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise ValueError(f"{auto.__name__} cannot load from {origin}. {remedy}") from error

    def _placed(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if any(isinstance(value, str) for value in batch.values()):
            raise TypeError(f"A dict must hold the model's arguments, not text: {sorted(batch)}. Pass the text column.")
        like = next(parameter for parameter in self._model.parameters() if parameter.is_floating_point())
        device = torch.device("cpu") if like.is_meta else like.device  # accelerate moves the input of offloaded layers
        placed = dict(batch)
        if isinstance(placed.get("input_ids"), list):  # as a tokenizer gives them by default
            placed = {name: torch.atleast_2d(torch.tensor(value)) for name, value in placed.items()}
        for name, value in placed.items():
            if torch.is_tensor(value):
                placed[name] = value.to(device, like.dtype if value.is_floating_point() else None)
        is_encoder_decoder = getattr(getattr(self._model, "config", None), "is_encoder_decoder", False)
        if is_encoder_decoder and "input_ids" in placed and not {"decoder_input_ids", "labels"} & placed.keys():
            placed |= {"decoder_input_ids": placed["input_ids"], "decoder_attention_mask": placed.get("attention_mask")}
        return placed
