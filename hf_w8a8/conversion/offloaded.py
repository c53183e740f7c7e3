"""Calibrates a model whose weights stay in the source's files. Each is read when its layer runs."""

import copy
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from accelerate import init_empty_weights
from accelerate.hooks import attach_align_device_hook
from accelerate.utils import set_module_tensor_to_device
from transformers import PreTrainedModel

from hf_w8a8.calibration.calibrate import calibrate_with
from hf_w8a8.calibration.observer import Observer
from hf_w8a8.checkpoint.calibration_file import Calibration
from hf_w8a8.checkpoint.headers import read_contents
from hf_w8a8.conversion.skeleton import Loader, release
from hf_w8a8.conversion.source import Source
from hf_w8a8.conversion.ties import Ties


class _WeightsInFiles(Mapping[str, torch.Tensor]):
    """By their names in the model, and as `from_pretrained` would make them."""

    def __init__(self, skeleton: PreTrainedModel, source: Source) -> None:
        self._skeleton, self._loader = skeleton, Loader(skeleton, source)
        piece_with = {key: keys for keys in self._loader.pieces.values() for key in keys}
        stored = read_contents(skeleton, source.files)
        self._keys = {name: piece_with[item.key] for name, item in stored.items() if item.key in piece_with}
        self._ties = Ties(skeleton.all_tied_weights_keys, self._keys)

    def __getitem__(self, name: str) -> torch.Tensor:
        name = self._ties.filled_from(name)
        tensors = self._loader.load(self._keys[name])
        release(self._skeleton, tensors)
        return tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def calibrate_from_files(
    skeleton: PreTrainedModel,
    source: Source,
    text: str,
    left_in_float: Iterable[str],
    device: str,
    folder: Path,
    folded_only: bool,
) -> Calibration:
    """`skeleton` is the float model on the meta device, and stays so. Sampled rows wait in `folder`, and then go."""
    weights = _WeightsInFiles(skeleton, source)
    # Unlike the skeleton, this one has the buffers that no file holds, such as RoPE's frequencies.
    with init_empty_weights(include_buffers=False):
        model = type(skeleton)._from_config(copy.deepcopy(skeleton.config), dtype=skeleton.config.dtype)
    model.name_or_path = str(source.folder)
    model.config.get_text_config().use_cache = False
    buffers = dict(model.named_buffers())
    for name, placeholder in skeleton.state_dict().items():
        if name not in buffers:
            set_module_tensor_to_device(model, name, "meta", placeholder, dtype=placeholder.dtype)
        elif name in weights:
            buffers[name].data = weights[name].clone()
    attach_align_device_hook(model, execution_device=device, offload=True, weights_map=weights)
    with tempfile.TemporaryDirectory(dir=folder) as rows:
        observer = Observer(Path(rows))
        return calibrate_with(observer, model, text, modules_to_not_convert=left_in_float, folded_only=folded_only)
