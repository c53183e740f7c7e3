"""The family's other heads, on transformers' forward passes."""

from typing import Any, ClassVar

from torch import nn
from transformers import (
    LlamaForQuestionAnswering,
    LlamaForSequenceClassification,
    LlamaForTokenClassification,
    PreTrainedModel,
)

from hf_w8a8.remote_code.base import Replacement
from hf_w8a8.remote_code.internlm.configuration import InternLM2Config, InternLMConfig
from hf_w8a8.remote_code.internlm.internlm import InternLMModel
from hf_w8a8.remote_code.internlm.internlm2 import InternLM2Model


class _Task(Replacement):
    base_model_prefix = "model"
    _decoder_class: ClassVar[Any] = InternLM2Model
    _no_split_modules: ClassVar = ["InternLM2DecoderLayer", "LlamaDecoderLayer"]
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"rotary_emb\.inv_freq$", r"^(output|lm_head)\."]
    _new_head = r"^(score|qa_outputs)\."

    def __init__(self: Any, config: Any) -> None:
        PreTrainedModel.__init__(self, config)
        self.num_labels, self.model = config.num_labels, self._decoder_class(config)
        self._add_head(config)
        self.post_init()

    def get_input_embeddings(self: Any) -> nn.Module:
        return self.model.get_input_embeddings()

    def set_input_embeddings(self: Any, value: nn.Module) -> None:
        self.model.set_input_embeddings(value)

    def _add_head(self, config: Any) -> None:
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)


class InternLMForSequenceClassification(_Task, LlamaForSequenceClassification):
    config: InternLMConfig
    _decoder_class = InternLMModel


class InternLM2ForSequenceClassification(_Task, LlamaForSequenceClassification):
    config: InternLM2Config


class InternLM2ForTokenClassification(_Task, LlamaForTokenClassification):
    config: InternLM2Config

    def _add_head(self, config: Any) -> None:
        rates = (getattr(config, name, None) for name in ("classifier_dropout", "hidden_dropout"))
        self.dropout = nn.Dropout(next((rate for rate in rates if rate is not None), 0.1))
        self.score = nn.Linear(config.hidden_size, config.num_labels)


class InternLM2ForQuestionAnswering(_Task, LlamaForQuestionAnswering):
    config: InternLM2Config

    def _add_head(self, config: Any) -> None:
        self.qa_outputs = nn.Linear(config.hidden_size, 2)
