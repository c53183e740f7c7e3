"""The configs of InternViT and InternVL chat, with the published field names and the authors' defaults."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar

import transformers
from transformers import AutoConfig, PreTrainedConfig

from hf_w8a8.remote_code.base import ReplacementConfig, refuse
from hf_w8a8.remote_code.internlm.internlm2 import InternLM2ForCausalLM

# By their `model_type`.
_LANGUAGE_MODELS = {
    "internlm2": "InternLM2ForCausalLM",
    "llama": "LlamaForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}


class InternVisionConfig(ReplacementConfig, PreTrainedConfig):
    model_type = "intern_vit_6b"
    base_config_key = "vision_config"
    _known_classes: ClassVar = {"InternVisionConfig", "InternVisionModel"}

    num_channels: int = 3
    patch_size: int = 14
    image_size: int = 224
    hidden_size: int = 3200
    intermediate_size: int = 12800
    num_hidden_layers: int = 48
    num_attention_heads: int = 25
    qkv_bias: bool = False
    qk_normalization: bool = True
    hidden_act: str = "gelu"
    norm_type: str = "rms_norm"
    layer_norm_eps: float = 1e-6
    initializer_range: float = 0.02
    initializer_factor: float = 0.1
    use_flash_attn: bool = True  # the authors' switch. `attn_implementation` decides here


class InternVLChatConfig(ReplacementConfig, PreTrainedConfig):
    model_type = "internvl_chat"
    sub_configs: ClassVar = {"vision_config": InternVisionConfig, "llm_config": AutoConfig}
    attribute_map: ClassVar = {"text_config": "llm_config"}  # where `get_text_config` looks
    has_no_defaults_at_init = True
    _known_classes: ClassVar = {"InternVLChatConfig", "InternVLChatModel"}

    vision_config: Any = None
    llm_config: Any = None
    select_layer: int = -1
    downsample_ratio: float = 0.5
    ps_version: str = "v1"
    template: str | None = None
    system_message: str | None = None
    force_image_size: int | None = None
    pad2square: bool = False
    dynamic_image_size: bool = False
    use_thumbnail: bool = False
    min_dynamic_patch: int = 1
    max_dynamic_patch: int = 6
    use_backbone_lora: int = 0
    use_llm_lora: int = 0

    def __post_init__(self, **kwargs: Any) -> None:
        if self.vision_config is None or self.llm_config is None:
            refuse("its config needs a `vision_config` and an `llm_config`")
        if isinstance(self.vision_config, Mapping):
            self.vision_config = InternVisionConfig.from_dict(dict(self.vision_config))
        if isinstance(self.llm_config, Mapping):
            self.llm_config = _language_model_config(self.llm_config)
        super().__post_init__(**kwargs)

    @property
    def tile_size(self) -> int:
        return self.force_image_size or self.vision_config.image_size


def language_model_class(llm_config: Mapping[str, Any]) -> Any:
    """As in the authors' code, `architectures` decides. A config that was made in Python has none."""
    kind = llm_config.get("model_type", "")
    name = (llm_config.get("architectures") or [_LANGUAGE_MODELS.get(kind, kind)])[0]
    if name not in _LANGUAGE_MODELS.values():
        refuse(f"its language model is {name!r}, and not one of {', '.join(_LANGUAGE_MODELS.values())}")
    return InternLM2ForCausalLM if name == InternLM2ForCausalLM.__name__ else getattr(transformers, name)


def _language_model_config(published: Mapping[str, Any]) -> PreTrainedConfig:
    config_class = language_model_class(published).config_class
    fields = copy.deepcopy(dict(published)) | {"model_type": config_class.model_type}
    fields.pop("attn_implementation", None)  # the authors' own, and no request to transformers
    # Phi-3's older name for it, which transformers 5.17 fails on.
    if (scaling := fields.get("rope_scaling")) and scaling.get("type") == "su":
        scaling["type"] = "longrope"
    return config_class.from_dict(fields)
