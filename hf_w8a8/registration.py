"""Everything that importing the package changes outside it, besides defining its `torch.library` operators."""

import functools
from typing import Any

from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    modeling_utils,
)
from transformers.quantizers import (
    AutoHfQuantizer,
    AutoQuantizationConfig,
    register_quantization_config,
    register_quantizer,
)

from hf_w8a8.compat import private
from hf_w8a8.compat.snapshot import count_registration
from hf_w8a8.config import METHOD, W8A8Config
from hf_w8a8.fallback import import_or_log, log_once
from hf_w8a8.integrations.peft.hook import guard_adapter
from hf_w8a8.kv_cache.cache import GrowingCache
from hf_w8a8.layers import state_dicts
from hf_w8a8.quantizer import on_load, on_save
from hf_w8a8.quantizer.from_compressed_tensors import IMPORT_METHOD, ImportQuantizer
from hf_w8a8.quantizer.hf_quantizer import W8A8Quantizer
from hf_w8a8.remote_code import own_code


@functools.cache  # the package may be reloaded
def register() -> None:
    register_quantization_config(METHOD)(W8A8Config)
    register_quantizer(METHOD)(W8A8Quantizer)
    register_quantizer(IMPORT_METHOD)(ImportQuantizer)
    register_module_module_registration_hook(guard_adapter)
    register_module_module_registration_hook(count_registration)
    register_module_parameter_registration_hook(count_registration)
    register_module_buffer_registration_hook(count_registration)
    _go_around_loading()
    _go_around_saving()
    _defer_stop_checks()
    _let_own_code_run()
    set_stand_ins(True)


def tower_loader() -> Any:
    """`load_vision_tower`, or in its place a name that raises when it is called."""
    module = import_or_log("hf_w8a8.vision_tower.loader", "load_vision_tower is not supported")
    return module.load_vision_tower if module else private.absent("transformers.models' parts for load_vision_tower")


def set_stand_ins(enabled: bool) -> None:
    """Whether the InternLM and InternVL families load on this package's classes, as they do once it is imported.

    With False, `trust_remote_code=True` runs a checkpoint's own code again. Models that are loaded stay as they are.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"set_stand_ins() takes True or False, not {enabled!r}.")
    internlm, internvl = (
        import_or_log(f"hf_w8a8.remote_code.{name}", f"the family {name} is not supported")
        for name in ("internlm", "internvl")
    )
    for model, autos in (getattr(internlm, "MODELS", {}) | getattr(internvl, "MODELS", {})).items():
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


def _go_around_loading() -> None:
    read_others = AutoQuantizationConfig.from_dict
    AutoQuantizationConfig.from_dict = staticmethod(on_load.reading_entries(read_others))
    if reason := private.why_missing(private.merge_quantization_configs):
        log_once(f"saved models cannot be loaded: {reason}")
    else:
        merge = on_load.merging_configs(private.merge_quantization_configs, read_others)
        AutoHfQuantizer.merge_quantization_configs = staticmethod(merge)
    if reason := private.why_missing(private.get_hf_quantizer, private.load_tensors):
        log_once(f"a float config is not checked against INT8 files: {reason}")
    else:
        modeling_utils.get_hf_quantizer = on_load.choosing_the_quantizer(private.get_hf_quantizer)
        modeling_utils.convert_and_load_state_dict_in_model = on_load.looking_ahead(private.load_tensors)


def _let_own_code_run() -> None:
    """transformers prefers a registered class to any remote code."""
    if not private.why_missing(private.cached_file, private.get_class_from_dynamic_module):
        AutoConfig.from_pretrained = classmethod(own_code.choosing_configs(AutoConfig.from_pretrained.__func__))
        AutoTokenizer.from_pretrained = classmethod(
            own_code.choosing_tokenizers(AutoTokenizer.from_pretrained.__func__)
        )


def _go_around_saving() -> None:
    PreTrainedModel.save_pretrained = on_save.saving_by_layers(PreTrainedModel.save_pretrained)
    PreTrainedTokenizerBase.save_pretrained = on_save.without_our_config(PreTrainedTokenizerBase.save_pretrained)
    if reason := private.why_missing(private.upload_modified_files):
        log_once(f"push_to_hub writes no model card of ours: {reason}")
    else:
        PreTrainedModel._upload_modified_files = on_save.uploading_a_card(private.upload_modified_files)
    state_dicts.check_for_class(PreTrainedModel)
