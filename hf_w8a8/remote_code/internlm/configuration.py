"""The family's configs, with the published field names, and which of them a config.json describes."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from transformers import CLIPVisionConfig, LlamaConfig, PreTrainedConfig

from hf_w8a8.remote_code.base import classes_named

_INTERNLM = {"InternLMConfig", "InternLMForCausalLM", "InternLMForSequenceClassification"}
_TASKS = ("CausalLM", "SequenceClassification", "TokenClassification", "QuestionAnswering")
_INTERNLM2 = {"InternLM2Config", *(f"InternLM2For{task}" for task in _TASKS)}
_XCOMPOSER2 = {"InternLMXcomposer2Config", "InternLMXComposer2ForCausalLM", "InternLMXComposer2HDForCausalLM"}

_CLIP_L_14_336 = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
}


class Rope(NamedTuple):
    kind: str | None  # "linear", "dynamic", or None for no scaling
    base: float
    factor: float


class _FamilyConfig(PreTrainedConfig):
    """The defaults are the authors'."""

    keys_to_ignore_at_inference: ClassVar = ["past_key_values", "cache"]
    attention_dropout: ClassVar = 0.0

    vocab_size: int = 103168
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    hidden_act: str = "silu"
    max_position_embeddings: int = 2048
    initializer_range: float = 0.02
    rms_norm_eps: float = 1e-6
    use_cache: bool = True
    pad_token_id: int | None = 0
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2
    tie_word_embeddings: bool = False
    bias: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        super().__post_init__(**kwargs)

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        kind = _class_for(config_dict, cls)
        # The authors' `attn_implementation` is no request to transformers, and XComposer2 was saved for training.
        ignored = {"attn_implementation", "model_type"}
        if issubclass(kind, InternLMXcomposer2Config):
            ignored.add("use_cache")
        fields = {name: value for name, value in config_dict.items() if name not in ignored}
        return super(_FamilyConfig, kind).from_dict(fields, **kwargs)


class InternLMConfig(_FamilyConfig):
    model_type = "internlm"
    # As Llama's layer reads them.
    attribute_map: ClassVar = {"attention_bias": "bias"}
    mlp_bias: ClassVar = False
    base_model_tp_plan: ClassVar = LlamaConfig.base_model_tp_plan

    rotary: dict[str, Any] | None = None

    @property
    def rope(self) -> Rope:
        rotary = self.rotary or {"base": 10000, "type": "dynamic"}
        if rotary.get("type") not in ("origin", "dynamic") or "base" not in rotary:
            raise ValueError(f"`rotary` needs a base, and the type 'origin' or 'dynamic'. It is {rotary}.")
        return Rope(None if rotary["type"] == "origin" else "dynamic", rotary["base"], rotary.get("scaling_factor", 1))


class InternLM2Config(_FamilyConfig):
    model_type = "internlm2"
    base_model_tp_plan: ClassVar[dict[str, str] | None] = {
        "layers.*.attention.wqkv": "colwise",  # each key-value head lies beside its own query heads
        "layers.*.attention.wo": "rowwise",
        "layers.*.feed_forward.w1": "colwise",
        "layers.*.feed_forward.w3": "colwise",
        "layers.*.feed_forward.w2": "rowwise",
    }

    rope_theta: float = 10000
    rope_scaling: dict[str, Any] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        # transformers 5 saves the authors' config under this name.
        if parameters := kwargs.pop("rope_parameters", None):
            self.rope_theta = parameters.get("rope_theta", self.rope_theta)
            kind = parameters.get("rope_type", parameters.get("type", "default"))
            self.rope_scaling = None if kind == "default" else {"type": kind, "factor": parameters.get("factor")}
        super().__post_init__(**kwargs)

    @property
    def rope(self) -> Rope:
        if not (scaling := self.rope_scaling):
            return Rope(None, self.rope_theta, 1)
        kind, factor = scaling.get("type", scaling.get("rope_type")), scaling.get("factor")
        if kind not in ("linear", "dynamic") or not isinstance(factor, int | float) or not factor >= 1:
            raise ValueError(f"`rope_scaling` needs the type 'linear' or 'dynamic' and a factor >= 1. It is {scaling}.")
        return Rope(kind, self.rope_theta, factor)

    def lora_of(self, layer: str) -> tuple[int, int] | None:
        """The rank and alpha of the named layer's Partial LoRA."""
        return None


class InternLMXcomposer2Config(InternLM2Config):
    """The 7B and VL models. The authors' code has the tower and the ranks as constants."""

    model_type = "internlmxcomposer2"
    sub_configs: ClassVar = {"vision_config": CLIPVisionConfig}
    base_model_tp_plan: ClassVar = None  # a Partial LoRA would not follow its layer

    vision_config: Any = None
    img_size: int | None = 490
    max_length: int = 4096

    def __post_init__(self, **kwargs: Any) -> None:
        if not isinstance(self.vision_config, PreTrainedConfig):
            self.vision_config = CLIPVisionConfig(**_CLIP_L_14_336 | (self.vision_config or {}))
        super().__post_init__(**kwargs)

    def lora_of(self, layer: str) -> tuple[int, int]:
        return 256, 256


class InternLMXcomposer2HDConfig(InternLMXcomposer2Config):
    """4KHD. Its tiles have the tower's own size."""

    img_size: int | None = None
    max_length: int = 16384

    def lora_of(self, layer: str) -> tuple[int, int]:
        return (8, 16) if layer == "wqkv" else (256, 256)


def _class_for(config: Mapping[str, Any], asked: Any) -> Any:
    """The authors' code saves XComposer2 as `internlm` or `internlm2`, so `model_type` alone does not tell."""
    names = classes_named(config, _INTERNLM | _INTERNLM2 | _XCOMPOSER2)
    if names & _XCOMPOSER2 or issubclass(asked, InternLMXcomposer2Config):
        return InternLMXcomposer2Config if config.get("img_size") else InternLMXcomposer2HDConfig
    return InternLM2Config if names & _INTERNLM2 else InternLMConfig if names else asked
