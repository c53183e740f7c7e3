"""Calibrates a model whose weights stay in the source's files. Each is read when its layer runs."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hf_w8a8.calibration.calibrate import calibrate_with
from hf_w8a8.calibration.observer import Observer
from hf_w8a8.calibration.streaming import blank_copy, stream_into
from hf_w8a8.checkpoint.calibration_file import Calibration
from hf_w8a8.checkpoint.float_weights import FloatWeights, in_files
from hf_w8a8.conversion.source import Source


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
    model, weights = blank_copy(skeleton), FloatWeights(skeleton, in_files(source.files))
    vars(model)["name_or_path"] = str(source.folder)
    stream_into(model, weights, torch.device(device))

    def read(name: str, index: int | None = None) -> torch.Tensor:
        return weights(name, index).to(skeleton.get_parameter(name).dtype)

    with tempfile.TemporaryDirectory(dir=folder) as rows:
        observer = Observer(Path(rows))
        return calibrate_with(
            observer, read, model, text, modules_to_not_convert=left_in_float, folded_only=folded_only
        )
