"""The first InternLM: Llama's layer, with a bias on each projection of its attention."""

import functools
from typing import Any

from torch import nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from hf_w8a8.fallback import log_once
from hf_w8a8.remote_code.internlm.base import Decoder, LanguageModel
from hf_w8a8.remote_code.internlm.chat import Chat
from hf_w8a8.remote_code.internlm.configuration import InternLMConfig
from hf_w8a8.remote_code.internlm.prompts import BOT


class InternLMModel(Decoder):
    config: InternLMConfig
    _layer_class = LlamaDecoderLayer


class InternLMForCausalLM(Chat, LanguageModel):
    config: InternLMConfig
    _turns = BOT

    def _add_children(self, config: Any) -> None:
        self.model = InternLMModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    @functools.wraps(LanguageModel.prepare_inputs_for_generation)
    def prepare_inputs_for_generation(self, input_ids: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if input_ids.shape[1] > self.config.max_position_embeddings and self.config.rope.kind == "dynamic":
            log_once(
                "past its trained length, InternLM's cached keys keep their rotation; its authors rotate them anew"
            )
        return super().prepare_inputs_for_generation(input_ids, *args, **kwargs)
