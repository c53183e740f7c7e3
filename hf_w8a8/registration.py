"""Everything that importing the package changes outside it, besides defining its `torch.library` operators."""

import functools
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.quantizers import (
    AutoHfQuantizer,
    AutoQuantizationConfig,
    register_quantization_config,
    register_quantizer,
)

from hf_w8a8.checkpoint import scheme
from hf_w8a8.checkpoint.contents import refuse_other_method
from hf_w8a8.checkpoint.format import is_imported, is_ours
from hf_w8a8.compat import private
from hf_w8a8.compat.patches import shorten_the_check_of_configs
from hf_w8a8.config import METHOD, W8A8Config, checked_config
from hf_w8a8.decode.cache import GrowingCache
from hf_w8a8.fallback import import_or_log, log_once
from hf_w8a8.importing import IMPORT_METHOD, ImportConfig, ImportQuantizer
from hf_w8a8.integrations.peft import guard_adapter
from hf_w8a8.quantizer import W8A8Quantizer


@functools.cache  # the package may be reloaded
def register() -> None:
    register_quantization_config(METHOD)(W8A8Config)
    register_quantizer(METHOD)(W8A8Quantizer)
    register_quantizer(IMPORT_METHOD)(ImportQuantizer)
    register_module_module_registration_hook(guard_adapter)
    _claim_our_checkpoints()
    _defer_stop_checks()
    shorten_the_check_of_configs()
    set_stand_ins(True)


def tower_loader() -> Any:
    """`load_vision_tower`, or in its place a name that raises when it is called."""
    module = import_or_log("hf_w8a8.towers.loader", "load_vision_tower is not supported")
    return module.load_vision_tower if module else private.absent("transformers.models' parts for load_vision_tower")


def set_stand_ins(enabled: bool) -> None:
    """Whether the InternLM and InternVL families load on this package's classes, as they do once it is imported.

    With False, `trust_remote_code=True` runs a checkpoint's own code again. Models that are loaded stay as they are.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"set_stand_ins() takes True or False, not {enabled!r}.")
    # `hf_w8a8.models` has imported those that this release of transformers allows.
    internlm, internvl = (sys.modules.get(f"hf_w8a8.models.{name}") for name in ("internlm", "internvl"))
    models: dict[Any, Any] = dict.fromkeys(getattr(internlm, "MODELS", ()), (AutoModel, AutoModelForCausalLM))
    for model, autos in (models | getattr(internvl, "MODELS", {})).items():
        config = model.config_class
        if enabled:
            if config.model_type not in CONFIG_MAPPING:  # a class that someone else registered stays
                AutoConfig.register(config.model_type, config)
            for auto in autos:
                auto.register(config, model)
        elif private.EXTRA_CONFIGS.get(config.model_type) is config:
            del private.EXTRA_CONFIGS[config.model_type]
    # `AutoTokenizer.register` would lose to remote code. A name in this table alone wins.
    table = private.REGISTERED_TOKENIZER_CLASSES
    if reason := private.why_missing(table):
        log_once(f"InternLM's tokenizers are not replaced: {reason}")
        return
    for tokenizer in getattr(internlm, "TOKENIZERS", ()):
        name = tokenizer.__name__
        if enabled:
            table.setdefault(name, tokenizer)
        elif table.get(name) is tokenizer:
            del table[name]


def _defer_stop_checks() -> None:
    """Lets the host queue a step while the GPU runs the one before. transformers has no hook for that choice."""
    if private.why_missing(for_others := private.can_defer_stop_check):
        return

    def is_supported(*args: Any, **kwargs: Any) -> bool:
        for cache in (*args, *kwargs.values()):
            if isinstance(cache, GrowingCache):
                return cache.defers_stop_check
        return for_others(*args, **kwargs)

    private.DeferredStopCheck.is_supported = staticmethod(is_supported)


def _claim_our_checkpoints() -> None:
    """Saved models say "compressed-tensors", and transformers has no hook to hand those to us.

    One that another tool wrote is claimed only if the caller passed our config.
    """
    merge_others, read_others = private.merge_quantization_configs, AutoQuantizationConfig.from_dict
    if reason := private.why_missing(merge_others):
        log_once(f"saved models cannot be loaded: {reason}")
        return

    def read(quantization_config_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """lm-evaluation-harness reads a saved entry itself, and passes the result to `from_pretrained`."""
        return _as_ours(quantization_config_dict) or read_others(quantization_config_dict, *args, **kwargs)

    def merge(quantization_config: Any, quantization_config_from_args: Any, *args: Any, **kwargs: Any) -> Any:
        saved, passed = _as_ours(quantization_config), _as_ours(quantization_config_from_args)
        if passed is None and (saved is None or quantization_config_from_args is not None):
            if saved is not None and isinstance(quantization_config, dict):  # the caller asks for the stock loader
                quantization_config = read_others(quantization_config)
            return merge_others(quantization_config, quantization_config_from_args, *args, **kwargs)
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
