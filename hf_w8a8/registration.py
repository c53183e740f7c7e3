"""Everything that importing the package changes outside it, besides defining its `torch.library` operators."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.generation.utils import DeferredStopCheck
from transformers.models.auto.tokenization_auto import REGISTERED_TOKENIZER_CLASSES
from transformers.quantizers.auto import (
    AUTO_QUANTIZER_MAPPING,
    AutoHfQuantizer,
    AutoQuantizationConfig,
    register_quantization_config,
    register_quantizer,
)

from hf_w8a8.checkpoint import scheme
from hf_w8a8.checkpoint.contents import refuse_other_method
from hf_w8a8.checkpoint.format import is_imported, is_ours
from hf_w8a8.config import METHOD, W8A8Config, checked_config
from hf_w8a8.decode.cache import GrowingCache
from hf_w8a8.importing import IMPORT_METHOD, ImportConfig, ImportQuantizer
from hf_w8a8.integrations.peft import guard_adapter
from hf_w8a8.models import internlm, internvl
from hf_w8a8.quantizer import W8A8Quantizer
from hf_w8a8.versions import shorten_the_check_of_configs


def register() -> None:
    if AUTO_QUANTIZER_MAPPING.get(METHOD) is W8A8Quantizer:  # the package was reloaded
        return
    register_quantization_config(METHOD)(W8A8Config)
    register_quantizer(METHOD)(W8A8Quantizer)
    register_quantizer(IMPORT_METHOD)(ImportQuantizer)
    register_module_module_registration_hook(guard_adapter)
    _claim_our_checkpoints()
    _defer_stop_checks()
    shorten_the_check_of_configs()
    set_stand_ins(True)


def set_stand_ins(enabled: bool) -> None:
    """Whether the InternLM and InternVL families load on this package's classes, as they do once it is imported.

    With False, `trust_remote_code=True` runs a checkpoint's own code again. Models that are loaded stay as they are.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"set_stand_ins() takes True or False, not {enabled!r}.")
    models: dict[Any, Any] = dict.fromkeys(internlm.MODELS, (AutoModel, AutoModelForCausalLM)) | internvl.MODELS
    for model, autos in models.items():
        config = model.config_class
        if enabled:
            if config.model_type not in CONFIG_MAPPING:  # a class that someone else registered stays
                AutoConfig.register(config.model_type, config)
            for auto in autos:
                auto.register(config, model)
        elif CONFIG_MAPPING._extra_content.get(config.model_type) is config:
            del CONFIG_MAPPING._extra_content[config.model_type]
    # `AutoTokenizer.register` would lose to remote code. A name in this table alone wins.
    for tokenizer in internlm.TOKENIZERS:
        name = tokenizer.__name__
        if enabled:
            REGISTERED_TOKENIZER_CLASSES.setdefault(name, tokenizer)
        elif REGISTERED_TOKENIZER_CLASSES.get(name) is tokenizer:
            del REGISTERED_TOKENIZER_CLASSES[name]


def _defer_stop_checks() -> None:
    """Lets the host queue a step while the GPU runs the one before. transformers has no hook for that choice."""
    for_others = DeferredStopCheck.is_supported

    def is_supported(
        device: torch.device, cache: Any, cache_is_returned: bool, is_assistant: bool, **rest: Any
    ) -> bool:
        if isinstance(cache, GrowingCache):
            return cache.defers_stop_check and device.type == "cuda" and not is_assistant
        return for_others(device, cache, cache_is_returned, is_assistant, **rest)

    DeferredStopCheck.is_supported = staticmethod(is_supported)


def _claim_our_checkpoints() -> None:
    """Saved models say "compressed-tensors", and transformers has no hook to hand those to us.

    One that another tool wrote is claimed only if the caller passed our config.
    """
    merge_others, read_others = AutoHfQuantizer.merge_quantization_configs, AutoQuantizationConfig.from_dict

    def read(quantization_config_dict: Any) -> Any:
        """lm-evaluation-harness reads a saved entry itself, and passes the result to `from_pretrained`."""
        return _as_ours(quantization_config_dict) or read_others(quantization_config_dict)

    def merge(quantization_config: Any, quantization_config_from_args: Any) -> Any:
        saved, passed = _as_ours(quantization_config), _as_ours(quantization_config_from_args)
        if passed is None and (saved is None or quantization_config_from_args is not None):
            if saved is not None and isinstance(quantization_config, dict):  # the caller asks for the stock loader
                quantization_config = read_others(quantization_config)
            return merge_others(quantization_config, quantization_config_from_args)
        entry = quantization_config if isinstance(quantization_config, Mapping) else quantization_config.to_dict()
        if saved is not None:
            merged = _with_passed_options(saved, passed)
            return ImportConfig(merged, scheme.read_scheme(entry)) if is_imported(entry) else merged
        # transformers' own object for such an entry has dropped the transforms.
        if entry.get("quant_method") != scheme.METHOD or not isinstance(quantization_config, Mapping):
            refuse_other_method(entry.get("quant_method", "bitsandbytes"))
        found = scheme.read_scheme(entry)
        activations = "static" if found.activations == {"static"} else "dynamic"
        described = W8A8Config(rotate=bool(found.rotations), activations=activations)
        return ImportConfig(_with_passed_options(described, passed), found)

    AutoHfQuantizer.merge_quantization_configs = staticmethod(merge)
    AutoQuantizationConfig.from_dict = staticmethod(read)


def _with_passed_options(saved: W8A8Config, passed: W8A8Config | None) -> W8A8Config:
    if passed is None:
        return saved
    merged = saved._with_run_time_options_of(passed)
    if passed not in (merged, W8A8Config()._with_run_time_options_of(passed)):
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
