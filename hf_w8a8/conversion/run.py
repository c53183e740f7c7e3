"""The steps of a conversion, in order. All that can be checked without the weights is checked first."""

import copy
import os
import shutil
import warnings
from pathlib import Path

from transformers import CONFIG_NAME, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from hf_w8a8.checkpoint import float_view
from hf_w8a8.checkpoint.float_weights import in_files
from hf_w8a8.checkpoint.staging import staged_folder
from hf_w8a8.config import W8A8Config
from hf_w8a8.conversion import pushing
from hf_w8a8.conversion.companions import copy_companions
from hf_w8a8.conversion.offloaded import calibrate_from_files
from hf_w8a8.conversion.result import EXPORTED, OURS, Converted
from hf_w8a8.conversion.shards import ShardWriter, check_space
from hf_w8a8.conversion.skeleton import empty_model
from hf_w8a8.conversion.source import Source
from hf_w8a8.conversion.weights import WeightStream
from hf_w8a8.quantizer import saving, to_compressed_tensors
from hf_w8a8.quantizer.card import CARD_NAME, Origin, card_of
from hf_w8a8.quantizer.hf_quantizer import W8A8Quantizer
from hf_w8a8.quantizer.summary import summary

LARGEST_DEFAULT_SHARD = 2 * 10**9

BASE_CARD_NAME = "BASE_MODEL_CARD.md"


def convert(
    source: Source,
    output: Path,
    model_class: type[PreTrainedModel],
    model_config: PreTrainedConfig,
    config: W8A8Config,
    *,
    export: bool = False,
    dtype: str = "auto",
    calibration_text: str | None = None,
    device: str = "cpu",
    shard_bytes: int | None = None,
    repository: str | None = None,
    private: bool = False,
) -> Converted:
    """Writes to `output` what `from_pretrained` with `config`, and then `save_pretrained` or `export`, would write."""
    output = output.expanduser().absolute()
    with staged_folder(output, source.folder) as folder:
        if repository is not None and source.repository:  # the checks begin with a long download
            repository = pushing.reserve(repository, private)
        float_view.forget_entry(model_config := copy.deepcopy(model_config))
        model, unused = empty_model(source, model_class, model_config, dtype)
        if unused:
            kind = type(model).__name__
            warnings.warn(f"{kind} has no use for {len(unused)} stored tensors, such as {unused[0]}.", stacklevel=2)
        quantizer = W8A8Quantizer(config, pre_quantized=False)
        quantizer.update_dtype(model.config.dtype)
        if export and calibration_text is not None:
            _check_export_without_calibration(model, config)
        copied = copy_companions(source.folder, folder, model_config)
        if repository is not None and not source.repository:
            repository = pushing.reserve(repository, private)

        if calibration_text is not None:
            quantizer.quantization_config.calibration = calibrate_from_files(
                model,
                source,
                calibration_text,
                config.modules_to_not_convert,
                device,
                folder,
                folded_only=export,
            )
        quantizer.preprocess_model(
            model, device_map=None, checkpoint_files=source.files, folded=export or not config.rotate
        )
        if export:
            to_compressed_tensors.check_plan(model, quantizer)
        quantizer.smooth(model, in_files(source.files), [device])
        quantizer.recipe.mark_folds(model)
        like_the_source = min(max(map(os.path.getsize, source.files)), LARGEST_DEFAULT_SHARD)
        writer = ShardWriter(
            folder, shard_bytes or like_the_source, saving.file_metadata(model, quantizer.quantization_config, {})
        )
        stream = WeightStream(model, quantizer, source, writer)
        check_space(folder, stream.expected_bytes())
        stream.run()
        shards = writer.close()

        layers = summary(model).layers
        result = Converted(
            output=output,
            format=EXPORTED if export else OURS,
            model_class=type(model).__name__,
            dtype=str(model.config.dtype).removeprefix("torch."),
            settings=quantizer.quantization_config._options(),
            int8_layers=sum(layer.quantized for layer in layers),
            float_layers={layer.name: layer.reason for layer in layers if layer.reason},
            bytes_before=source.nbytes,
            bytes_after=writer.total_bytes,
            shards=shards,
            copied_files=copied,
            unused_tensors=unused,
        )
        float_view.warn_if_larger(source.entry, result.bytes_before, result.bytes_after)
        _write_card(folder, source, model, result, repository or output.name)
        _write_configs(folder, source, model, export)
    if repository:
        result.url = pushing.push(output, repository)
    return result


def _write_card(folder: Path, source: Source, model: PreTrainedModel, result: Converted, location: str) -> None:
    name, remark = source.repository or source.folder.resolve().name, ""
    origin = Origin(name, source.repository, source.commit, source.folder / CARD_NAME)
    if (source.folder / CARD_NAME).is_file():
        shutil.copyfile(source.folder / CARD_NAME, folder / BASE_CARD_NAME)
        result.copied_files.append(BASE_CARD_NAME)
        remark = f" Its own card is [{BASE_CARD_NAME}]({BASE_CARD_NAME})."
    is_export, stored_bytes = result.format == EXPORTED, (result.bytes_before, result.bytes_after)
    card_of(model, result.settings, origin, folder, location, is_export, stored_bytes, remark).save(folder / CARD_NAME)


def _check_export_without_calibration(model: PreTrainedModel, config: W8A8Config) -> None:
    """Most of what an export refuses shows already."""
    plain = W8A8Config(
        config.modules_to_not_convert, rotate=config.rotate, smooth=False, quantize_lm_head=config.quantize_lm_head
    )
    quantizer, twin = W8A8Quantizer(plain, pre_quantized=False), copy.deepcopy(model)
    quantizer.preprocess_model(twin, device_map=None, checkpoint_files=None)
    to_compressed_tensors.check_plan(twin, quantizer)


def _write_configs(folder: Path, source: Source, model: PreTrainedModel, export: bool) -> None:
    """config.json comes last: without it, even the staged folder does not load."""
    if model.can_generate() and not (folder / GENERATION_CONFIG_NAME).exists():
        # Older checkpoints keep these settings in config.json, from which saving drops them.
        settings = GenerationConfig.from_pretrained(source.folder, CONFIG_NAME, _from_model_config=True)
        settings.to_json_file(folder / GENERATION_CONFIG_NAME)
    model.config.architectures = [type(model).__name__]
    if export:
        to_compressed_tensors.write_config(model, folder)
    else:
        model.config.save_pretrained(folder)
