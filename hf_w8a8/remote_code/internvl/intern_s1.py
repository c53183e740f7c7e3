"""Intern-S1: transformers' own InternVL, under the names that its checkpoints use."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn
from transformers import (
    AutoConfig,
    AutoModel,
    InternVLConfig,
    InternVLForConditionalGeneration,
    InternVLModel,
    InternVLVisionConfig,
    InternVLVisionModel,
    PreTrainedModel,
)
from transformers.models.internvl.modeling_internvl import InternVLMultiModalProjector

from hf_w8a8.remote_code.base import Replacement, ReplacementConfig, refuse

_TEXT_MODELS = ("qwen3", "qwen3_moe")


class InternS1VisionConfig(ReplacementConfig, InternVLVisionConfig):
    model_type = "interns1_vision"
    # The published `architectures` still has InternViT's name.
    _known_classes: ClassVar = {"InternS1VisionConfig", "InternS1VisionModel", "InternVisionModel"}


class InternS1Config(ReplacementConfig, InternVLConfig):
    model_type = "interns1"
    sub_configs: ClassVar = {"text_config": AutoConfig, "vision_config": InternS1VisionConfig}
    _known_classes: ClassVar = {"InternS1Config", "InternS1Model", "InternS1ForConditionalGeneration"}

    def __post_init__(self: Any, **kwargs: Any) -> None:
        if isinstance(self.vision_config, Mapping | None):
            self.vision_config = InternS1VisionConfig.from_dict(dict(self.vision_config or {}))
        if isinstance(self.text_config, Mapping | None):
            fields = {"model_type": "qwen3", **(self.text_config or {})}
            if fields["model_type"] not in _TEXT_MODELS:
                refuse(f"its language model is {fields['model_type']!r}, and not {' or '.join(_TEXT_MODELS)}")
            self.text_config = AutoConfig.for_model(**fields)
        # InternVL's default is to tie, and the published files say nothing at this level.
        self.tie_word_embeddings = self.text_config.tie_word_embeddings
        super().__post_init__(**kwargs)


class InternS1VisionModel(Replacement, InternVLVisionModel):
    """A tower that was saved alone. Only a class from outside transformers wins over remote code."""

    config: InternS1VisionConfig


class InternS1Model(Replacement, InternVLModel):
    config: InternS1Config
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"^lm_head\."]

    def __init__(self, config: InternS1Config) -> None:
        PreTrainedModel.__init__(self, config)
        self.vision_tower = InternVLVisionModel(config.vision_config)
        self.multi_modal_projector = InternVLMultiModalProjector(config)
        self.language_model = AutoModel.from_config(config.text_config)
        self.post_init()


class InternS1ForConditionalGeneration(Replacement, InternVLForConditionalGeneration):
    config: InternS1Config

    def __init__(self, config: InternS1Config) -> None:
        PreTrainedModel.__init__(self, config)
        # transformers' own base model would be saved under the names of its older checkpoints.
        self.model = InternS1Model(config)
        self.lm_head = nn.Linear(config.text_config.hidden_size, config.text_config.vocab_size, bias=False)
        self.post_init()
