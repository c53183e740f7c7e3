"""Decides which loads are ours, and stops the others from taking INT8 codes for weights.

transformers has no hook for either. Each function here takes one of transformers' own, and returns what goes around it.
"""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from hf_w8a8.checkpoint import compressed_tensors, float_view
from hf_w8a8.checkpoint.format import is_imported, is_ours, needs_us
from hf_w8a8.checkpoint.headers import refuse_other_method
from hf_w8a8.checkpoint.identity import entry_beside
from hf_w8a8.checkpoint.key_mapping import match_to_model
from hf_w8a8.config import METHOD, W8A8Config, checked_config
from hf_w8a8.layers.state_dicts import is_codes
from hf_w8a8.quantizer.from_compressed_tensors import ImportConfig
from hf_w8a8.quantizer.hf_quantizer import W8A8Quantizer
from hf_w8a8.selection.rules import PUBLISHED_OPT

Function = Callable[..., Any]


def choosing_the_quantizer(stock: Function) -> Function:
    """transformers sees no quantization in SmoothQuant's configs, nor under compressed-tensors' key of 2024."""

    @functools.wraps(stock)
    def choose(config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
        if _as_ours(quantization_config) is not None:
            float_view.forget_entry(config)
        if not getattr(config, "quantization_config", None):
            old = getattr(config, "compression_config", None)
            entry = old.get("quantization_config", old) if isinstance(old, Mapping) else {}
            is_wanted = quantization_config is None or _as_ours(quantization_config) is not None
            if compressed_tensors.has_int8_weights(entry) and is_wanted:
                config.quantization_config = {**entry, "quant_method": compressed_tensors.METHOD}
                del config.compression_config
                quantization_config = quantization_config or W8A8Config()
            elif PUBLISHED_OPT in (config.architectures or ()):
                quantization_config = quantization_config or W8A8Config()
        chosen = stock(config, quantization_config, *args, **kwargs)
        if chosen[0] is not None and chosen[0].pre_quantized and not isinstance(chosen[0], W8A8Quantizer):
            _check_files_first(chosen[0])
        return chosen

    return choose


def _check_files_first(quantizer: Any) -> None:
    """Another quantizer believes a config that the caller may have taken from another checkpoint."""

    def preprocess_model(*args: Any, **kwargs: Any) -> Any:
        del quantizer.preprocess_model
        entry = entry_beside(files[0]) if (files := kwargs.get("checkpoint_files")) else {}
        if needs_us(entry) or compressed_tensors.is_misread_by_transformers(entry):
            raise ValueError("The config is of another checkpoint than these INT8 weights. Read it from their folder.")
        return quantizer.preprocess_model(*args, **kwargs)

    quantizer.preprocess_model = preprocess_model


def reading_entries(stock: Function) -> Function:
    """lm-evaluation-harness reads a saved entry itself, and passes the result to `from_pretrained`."""

    def read(quantization_config_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if compressed_tensors.is_misread_by_transformers(quantization_config_dict) and not is_ours(
            quantization_config_dict
        ):
            return W8A8Config()
        return _as_ours(quantization_config_dict) or stock(quantization_config_dict, *args, **kwargs)

    return read


def merging_configs(stock: Function, read_others: Function) -> Function:
    """Our models say "compressed-tensors". Another tool's is claimed if the caller asks, or if it would run wrongly."""

    def merge(quantization_config: Any, quantization_config_from_args: Any, *args: Any, **kwargs: Any) -> Any:
        saved, passed = _as_ours(quantization_config), _as_ours(quantization_config_from_args)
        if saved is None and passed is None and compressed_tensors.is_misread_by_transformers(quantization_config):
            if quantization_config_from_args is not None:
                raise ValueError("transformers' own loader would skip this checkpoint's rotation. Pass W8A8Config().")
            passed = W8A8Config()
        if passed is None and (saved is None or quantization_config_from_args is not None):
            if saved is not None and isinstance(quantization_config, dict):  # the caller asks for the stock loader
                quantization_config = read_others(quantization_config)
            return stock(quantization_config, quantization_config_from_args, *args, **kwargs)
        entry = quantization_config if isinstance(quantization_config, Mapping) else quantization_config.to_dict()
        if saved is not None:
            merged = _with_passed_options(saved, passed)
            return ImportConfig(merged, compressed_tensors.read_scheme(entry)) if is_imported(entry) else merged
        # transformers' own object for such an entry has dropped the transforms.
        if entry.get("quant_method") != compressed_tensors.METHOD or not isinstance(quantization_config, Mapping):
            refuse_other_method(entry.get("quant_method", "bitsandbytes"))
        found = compressed_tensors.read_scheme(entry)
        activations = "static" if found.activations == {"static"} else "dynamic"
        described = W8A8Config(rotate=bool(found.rotations), smooth=False, activations=activations)
        return ImportConfig(_with_passed_options(described, passed), found)

    return merge


def looking_ahead(stock: Function) -> Function:
    """For the function that puts a checkpoint's tensors into a model, casting each to the dtype that it finds there.

    Codes must not be cast to floats. And smoothing needs all the tensors before the first is rounded.
    """

    @functools.wraps(stock)
    def load(model: Any, state_dict: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
        quantizer = load_config.hf_quantizer
        is_described = quantizer is not None and quantizer.pre_quantized
        is_published = isinstance(quantizer, W8A8Quantizer) and PUBLISHED_OPT in (model.config.architectures or ())
        codes = [] if is_described or is_published else [key for key in state_dict if is_codes(key, state_dict)]
        if codes:
            parameters = dict(model.named_parameters(remove_duplicate=False))
            for name, stored in match_to_model(model, dict.fromkeys(codes, torch.empty(0))).items():
                if name in parameters and parameters[name].is_floating_point():
                    raise ValueError(
                        f"{stored.key} holds INT8 codes, but the config describes a float model. Load the folder "
                        "with its own config, or pass quantization_config=W8A8Config()."
                    )
        if isinstance(quantizer, W8A8Quantizer):
            state_dict = quantizer.as_floats(state_dict)
            places = (load_config.device_map or {}).values()
            quantizer.smooth(model, state_dict, places, load_config.weight_mapping, load_config.dtype_plan or ())
        return stock(model, state_dict, load_config, *args, **kwargs)

    return load


def _with_passed_options(saved: W8A8Config, passed: W8A8Config | None) -> W8A8Config:
    if passed is None:
        return saved
    merged, defaults = saved._with_run_time_options_of(passed), W8A8Config()._options()
    if any(value not in (defaults.get(name), merged._options().get(name)) for name, value in passed._options().items()):
        warnings.warn(
            f"This checkpoint is already quantized, so the options it was saved with apply: {merged._options()}.",
            stacklevel=3,
        )
    return merged


def _as_ours(config: Any) -> W8A8Config | None:
    if isinstance(config, Mapping) and (is_ours(config) or config.get("quant_method") == METHOD):
        return W8A8Config.from_dict(config)
    is_ours_or_its_class = isinstance(config, W8A8Config) or config is W8A8Config
    return checked_config(config, "from_pretrained") if is_ours_or_its_class else None
