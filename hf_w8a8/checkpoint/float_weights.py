"""Single tensors of a float checkpoint, by their names in the model and as `from_pretrained` would make them."""

import copy
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel, WeightConverter

from hf_w8a8.checkpoint import experts, float_view, headers
from hf_w8a8.compat.private import WeightRenaming, dot_natural_key, get_model_conversion_mapping, rename_source_key


class Piece(NamedTuple):
    """Stored tensors that are loaded together: each key with the pattern by which the `converter` takes it."""

    patterns: dict[str, str | None]
    converter: Any


def pieces_of(model: PreTrainedModel, keys: Iterable[str], conversions: Iterable[Any]) -> dict[str, Piece]:
    """By the name in the model of the first tensor that each makes."""
    renamings = [item for item in conversions if isinstance(item, WeightRenaming)]
    converters = [item for item in conversions if isinstance(item, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state, pieces = model.state_dict(), dict[str, Piece]()
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name in state:
            pieces.setdefault(name, Piece({}, by_pattern.get(pattern))).patterns[key] = pattern
    return pieces


def in_files(files: Sequence[str]) -> Mapping[str, Any]:
    """By their keys. Each is mapped anew, so that its pages leave memory with it."""
    return float_view.as_floats(_InFiles(files), float_view.entry_beside(files))


class _InFiles(Mapping[str, torch.Tensor]):
    def __init__(self, files: Iterable[str]) -> None:
        self._files = files

    @functools.cached_property
    def _file_of(self) -> dict[str, str]:
        return {key: file for file in self._files for key in headers.keys_in(file)}

    def __getitem__(self, key: str) -> torch.Tensor:
        return headers.read_tensors(self._file_of[key], [key])[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_of)

    def __len__(self) -> int:
        return len(self._file_of)


class FloatWeights:
    """`stored` holds tensors, or slices of open files. They keep their dtype and device."""

    def __init__(self, model: PreTrainedModel, stored: Mapping[str, Any], conversions: list[Any] | None = None) -> None:
        self._model, self._stored, self._conversions = model, stored, conversions
        self._latest: dict[str, torch.Tensor] = {}

    @functools.cached_property
    def _pieces(self) -> dict[str, Piece]:
        # The rules remember their use, by which transformers later decides how to save.
        rules = copy.deepcopy(self._conversions)
        return pieces_of(
            self._model, self._stored, get_model_conversion_mapping(self._model) if rules is None else rules
        )

    @functools.cached_property
    def _made_by(self) -> dict[str, tuple[str, str]]:
        """Each tensor's piece, and its name in there. A file may hold any one of several that are tied."""
        made: dict[str, tuple[str, str]] = {}
        for first, piece in self._pieces.items():
            targets = piece.converter.target_patterns if piece.converter else [first]
            made |= {name: (first, name) for name in (first.replace(targets[0], target) for target in targets)}
        tied = defaultdict(list)
        for name, origin in getattr(self._model, "all_tied_weights_keys", {}).items():
            tied[origin].append(name)
        for names in ((origin, *others) for origin, others in tied.items()):
            if found := next((made[name] for name in names if name in made), None):
                made = dict.fromkeys(names, found) | made
        return made

    def __call__(self, name: str, index: int | None = None) -> torch.Tensor:
        """With an `index`, that part of its first axis. Raises `KeyError` for a tensor that the checkpoint lacks."""
        first, name = self._made_by[name]
        patterns, converter = self._pieces[first]
        if converter is None:
            return self._stored[list(patterns)[-1]][... if index is None else index]
        if index is not None and experts.only_stacks(converter):  # a stack can be larger than several shards
            roles = ([key for key in patterns if patterns[key] == role] for role in converter.source_patterns)
            return torch.cat([self._stored[keys[index]][...] for keys in roles])
        tensor = self._latest[name] if name in self._latest else self._converted(first, name)
        # A module's two stacks are asked for expert by expert.
        kept = {} if index is None else self._latest | {name: tensor}
        self._latest = dict(list(kept.items())[-2:])
        return tensor if index is None else tensor[index]

    def _converted(self, first: str, name: str) -> torch.Tensor:
        patterns, converter = copy.deepcopy(self._pieces[first])
        for key, pattern in patterns.items():
            converter.add_tensor(first, key, pattern, self._stored[key][...])
        tensor = converter.convert(first, model=self._model, config=self._model.config)[name]
        return tensor[0] if isinstance(tensor, list) else tensor
