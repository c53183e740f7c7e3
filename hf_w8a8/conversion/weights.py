"""Takes a checkpoint's tensors through the quantizer and into the new files, a batch at a time."""

from collections.abc import Iterator

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.logging import tqdm

from hf_w8a8.checkpoint.key_mapping import conversions_for_saving
from hf_w8a8.conversion.experts import Expert, take_apart
from hf_w8a8.conversion.shards import ShardWriter
from hf_w8a8.conversion.skeleton import Loader, held_by, release
from hf_w8a8.conversion.source import Source
from hf_w8a8.conversion.ties import Ties
from hf_w8a8.quantizer import loading
from hf_w8a8.quantizer.hf_quantizer import W8A8Quantizer

# Each call of the loader walks the whole model, so small tensors share one.
_BATCH_BYTES = 2**26


class WeightStream:
    """`model` is on the meta device and `quantizer` has planned it. It ends there too, with its INT8 layers."""

    def __init__(self, model: PreTrainedModel, quantizer: W8A8Quantizer, source: Source, writer: ShardWriter) -> None:
        self._model, self._quantizer, self._source, self._writer = model, quantizer, source, writer
        self._loader = Loader(model, source, quantizer)
        self._ties = Ties(model.all_tied_weights_keys, self._loader.pieces)
        self._heads = {name: self._ties.filled_from(f"{name}.weight") for name in sorted(quantizer._tied_heads)}
        self._done: set[str] = set(model._keys_to_ignore_on_save or ())
        self._experts: dict[str, Expert] = {}

    def expected_bytes(self) -> float:
        model, element_size = self._model, self._quantizer.param_element_size
        tensors = {name: item for name, item in model.state_dict().items() if not self._ties.follows(name)}
        heads = sum(model.get_parameter(f"{name}.weight").numel() for name in self._heads)
        return heads + sum(item.numel() * element_size(model, name, item) for name, item in tensors.items())

    def run(self) -> None:
        total = sum(self._size(keys) for keys in self._loader.pieces.values())
        with tqdm(total=total, desc="Quantizing", unit="B", unit_scale=True, unit_divisor=1024) as bar:
            for keys in self._batches(self._pieces()):
                self._writer.make_room(self._size(keys))
                self._convert_experts([key for key in keys if key in self._experts])
                if others := [key for key in keys if key not in self._experts]:
                    self._convert(others)
                bar.update(self._size(keys))
        self._quantizer.recipe.check_all_adjusted(self._model)
        self._quantizer.finish(self._model)
        self._save(self._new_tensors())

    def _pieces(self) -> dict[str, list[str]]:
        """The loader's, with each expert as a piece of its own."""
        pieces = dict(self._loader.pieces)
        self._model._weight_conversions = conversions_for_saving(self._model)
        for stack in sorted(self._quantizer.planned_stacks):
            if parts := take_apart(self._model, stack, pieces[stack], self._quantizer.recipe):
                del pieces[stack]
                self._experts |= parts
        return pieces | {key: [key] for key in self._experts}

    def _batches(self, pieces: dict[str, list[str]]) -> Iterator[list[str]]:
        """In the order of the files."""
        limit = min(_BATCH_BYTES, self._writer.limit // 4)
        batch: list[str] = []
        size = 0
        for name in sorted(pieces, key=lambda name: (self._ties.follows(name), self._source.file_of[pieces[name][0]])):
            if batch and size + self._size(pieces[name]) > limit:
                yield batch
                batch, size = [], 0
            batch += pieces[name]
            size += self._size(pieces[name])
        yield batch

    def _size(self, keys: list[str]) -> int:
        return sum(self._source.headers[key].nbytes for key in keys)

    def _convert_experts(self, keys: list[str]) -> None:
        stored = self._source.read(keys)
        for key in keys:
            self._writer.add(self._experts[key].quantized(key, stored[key]))

    def _convert(self, keys: list[str]) -> None:
        model, recipe = self._model, self._quantizer.recipe
        self._loader.load(keys)
        loading.check_finite(model)
        recipe.check_weights()

        loaded, tensors = self._new_tensors(), {}
        for name in sorted(loaded, key=self._ties.follows):
            saved_as = self._ties.name_to_save(name, loaded[name])
            if saved_as is not None and saved_as.removesuffix(".weight") not in self._heads:
                tensors[saved_as] = loaded[name]
        self._save(tensors)
        self._let_go(loaded)

        for head, origin in self._heads.items():
            if origin in loaded:
                self._done.discard(f"{head}.weight")
                recipe.convert(head, model.get_submodule(head), loaded[origin])
                self._save(codes := self._new_tensors())
                self._let_go(codes)

    def _new_tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in held_by(self._model).items() if name not in self._done}

    def _save(self, tensors: dict[str, torch.Tensor]) -> None:
        self._model._weight_conversions = conversions_for_saving(self._model)
        self._writer.add(revert_weight_conversion(self._model, tensors))

    def _let_go(self, tensors: dict[str, torch.Tensor]) -> None:
        self._done.update(tensors)
        if self._quantizer.quantization_config._is_static:
            # The recipe puts the scales of OPT's attention on the device where it finds those of the weights.
            tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("q_proj.weight_scale")}
        release(self._model, tensors)
