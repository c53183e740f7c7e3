"""The undocumented names of transformers and torch that the package uses.

Any release may drop one. Importing it from here never fails: its use raises `Missing`, which ends only the path that
needed it.
"""

import importlib
import operator
from typing import Any, NoReturn

from hf_w8a8.fallback import Fallback

ABSENT: list[str] = []


class Missing(Fallback, ImportError):
    pass


class Absent(type):
    """The class of a name that was not found. Such a name can still be subclassed, and be given to `isinstance`."""

    path: str

    def _refuse(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise Missing(why_missing(cls))

    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        cls._refuse()

    __call__ = __bool__ = __contains__ = __getitem__ = _refuse


def absent(path: str) -> Any:
    return Absent(path.rpartition(".")[2], (), {"path": path})


def why_missing(*names: Any) -> str | None:
    """For a path that must know before it changes anything."""
    paths = (name.path for name in names if isinstance(name, Absent))
    return next((f"this release of {path.partition('.')[0]} has no {path}" for path in paths), None)


def _find(module: str, name: str) -> Any:
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError):
        ABSENT.append(f"{module}.{name}")
        return absent(ABSENT[-1])


# The rules by which tensors are renamed and rearranged between files and models.
WeightRenaming = _find("transformers.core_model_loading", "WeightRenaming")
PrefixChange = _find("transformers.core_model_loading", "PrefixChange")
rename_source_key = _find("transformers.core_model_loading", "rename_source_key")
dot_natural_key = _find("transformers.core_model_loading", "dot_natural_key")
revert_weight_conversion = _find("transformers.core_model_loading", "revert_weight_conversion")
get_model_conversion_mapping = _find("transformers.conversion_mapping", "get_model_conversion_mapping")
get_dtype_plan = _find("transformers", "PreTrainedModel._get_dtype_plan")
load_tensors = _find("transformers.modeling_utils", "convert_and_load_state_dict_in_model")
upload_modified_files = _find("transformers.utils.hub", "PushToHubMixin._upload_modified_files")
get_hf_quantizer = _find("transformers.modeling_utils", "get_hf_quantizer")

# The decoders of checkpoints in FP8 and MXFP4.
Fp8Dequantize = _find("transformers.integrations.finegrained_fp8", "Fp8Dequantize")
convert_moe_packed_tensors = _find("transformers.integrations.mxfp4", "convert_moe_packed_tensors")

# Offload, tensor parallelism and experts.
get_device = _find("transformers.integrations.accelerate", "get_device")
DtensorShardOperation = _find("transformers.distributed.sharding_utils", "DtensorShardOperation")
EXPERTS_FILE = _find("transformers.integrations.moe", "__file__")
default_apply_gate = _find("transformers.integrations.moe", "_default_apply_gate")

# The tables of the Auto classes.
EXTRA_CONFIGS = _find("transformers", "CONFIG_MAPPING._extra_content")
REGISTERED_TOKENIZER_CLASSES = _find("transformers.models.auto.tokenization_auto", "REGISTERED_TOKENIZER_CLASSES")
cached_file = _find("transformers.utils.hub", "cached_file")
get_class_from_dynamic_module = _find("transformers.dynamic_module_utils", "get_class_from_dynamic_module")
merge_quantization_configs = _find("transformers.quantizers.auto", "AutoHfQuantizer.merge_quantization_configs")

# What else a call of a module does.
active_collector = _find("transformers.utils.output_capturing", "_active_collector")
RemovableHandle = _find("torch.utils.hooks", "RemovableHandle")
GLOBAL_FORWARD_HOOKS = _find("torch.nn.modules.module", "_global_forward_hooks")
GLOBAL_FORWARD_PRE_HOOKS = _find("torch.nn.modules.module", "_global_forward_pre_hooks")
GLOBAL_BACKWARD_HOOKS = _find("torch.nn.modules.module", "_global_backward_hooks")
GLOBAL_BACKWARD_PRE_HOOKS = _find("torch.nn.modules.module", "_global_backward_pre_hooks")

# `generate`.
DeferredStopCheck = _find("transformers.generation.utils", "DeferredStopCheck")
can_defer_stop_check = _find("transformers.generation.utils", "DeferredStopCheck.is_supported")
DynamicSlidingWindowLayer = _find("transformers.cache_utils", "DynamicSlidingWindowLayer")
LinearAttentionLayer = _find("transformers.cache_utils", "LinearAttentionLayer")
HybridFullLayer = _find("transformers.cache_utils", "LinearAttentionAndFullAttentionLayer")
HybridSlidingLayer = _find("transformers.cache_utils", "LinearAttentionAndSlidingWindowAttentionLayer")
is_cuda_stream_capturing = _find("transformers.utils.import_utils", "is_cuda_stream_capturing")
LinearAttentionCacheLayerMixin = _find("transformers.cache_utils", "LinearAttentionCacheLayerMixin")
prepare_cache = _find("transformers", "GenerationMixin._prepare_cache_for_generation")
supports_dynamic_cache = _find("transformers", "GenerationMixin._supports_default_dynamic_cache")
sample = _find("transformers", "GenerationMixin._sample")
prefill = _find("transformers", "GenerationMixin._prefill")
update_model_kwargs = _find("transformers", "GenerationMixin._update_model_kwargs_for_generation")
wants_compiled_call = _find("transformers", "GenerationMixin._valid_auto_compile_criteria")

# The layout of the patches in Qwen's towers.
get_vision_interpolation_indices_and_weights = _find(
    "transformers.vision_utils", "get_vision_interpolation_indices_and_weights"
)
get_vision_cu_seqlens = _find("transformers.vision_utils", "get_vision_cu_seqlens")
get_vision_position_ids = _find("transformers.vision_utils", "get_vision_position_ids")
get_vision_window_index = _find("transformers.vision_utils", "get_vision_window_index")

# SDPA's backends, and who else holds a tensor's memory.
flash_attention = _find("torch", "_scaled_dot_product_flash_attention")
efficient_attention = _find("torch", "_scaled_dot_product_efficient_attention")
create_position_bias_mask = _find("transformers.integrations.sdpa_attention", "create_position_bias_mask")
storage_use_count = _find("torch._C", "_storage_Use_Count")

# CUDA graphs.
TorchDispatchMode = _find("torch.utils._python_dispatch", "TorchDispatchMode")
disable_current_modes = _find("torch.utils._python_dispatch", "_disable_current_modes")
tree_leaves = _find("torch.utils._pytree", "tree_leaves")
tree_map_only = _find("torch.utils._pytree", "tree_map_only")
