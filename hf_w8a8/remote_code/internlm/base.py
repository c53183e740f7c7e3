"""Llama's forward passes, around the family's own children. They already follow each release of transformers."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn
from transformers import LlamaForCausalLM, LlamaModel, PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from hf_w8a8.remote_code.base import Replacement
from hf_w8a8.remote_code.internlm.rope import RopeAngles


class Decoder(LlamaModel):
    _input_embed_layer = "embed_tokens"
    _layer_class: ClassVar[Callable[..., nn.Module]]

    def __init__(self, config: Any) -> None:
        PreTrainedModel.__init__(self, config)
        self.padding_idx, self.vocab_size = config.pad_token_id, config.vocab_size
        setattr(self, self._input_embed_layer, nn.Embedding(config.vocab_size, config.hidden_size, self.padding_idx))
        self.layers = nn.ModuleList(type(self)._layer_class(config, i) for i in range(config.num_hidden_layers))
        self.norm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rotary_emb = RopeAngles(config)
        self.gradient_checkpointing = False
        self.post_init()
        self._tp_plan.pop("embed_tokens", None)  # transformers adds it, but the head that may share it stays whole


class LanguageModel(Replacement, LlamaForCausalLM):
    _tp_plan = _pp_plan = _fsdp_plan = None
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"rotary_emb\.inv_freq$"]

    def __init__(self, config: Any) -> None:
        PreTrainedModel.__init__(self, config)
        self.vocab_size = config.vocab_size
        self._add_children(config)
        self.post_init()

    def _add_children(self, config: Any) -> None:
        raise NotImplementedError
