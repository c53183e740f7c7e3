"""InternLM2 and 2.5, with the published module names. In XComposer2, each projection also has a Partial LoRA."""

import functools
from typing import Any, ClassVar

import torch
from torch import nn
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb, eager_attention_forward
from transformers.utils import can_return_tuple

from hf_w8a8.compat.cache import CACHE, update_cache
from hf_w8a8.layers.partial_lora import ImageTokens, PartialLoraLinear
from hf_w8a8.remote_code.internlm.base import Decoder, LanguageModel
from hf_w8a8.remote_code.internlm.chat import Chat
from hf_w8a8.remote_code.internlm.configuration import InternLM2Config
from hf_w8a8.remote_code.internlm.prompts import CHATML


def _linear(config: InternLM2Config, name: str, inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    lora = config.lora_of(name)
    return PartialLoraLinear(inputs, outputs, *lora, bias=bias) if lora else nn.Linear(inputs, outputs, bias)


def _apply(layer: nn.Module, x: torch.Tensor, image_tokens: ImageTokens | None) -> torch.Tensor:
    return layer(x) if image_tokens is None else layer(x, image_tokens)


class InternLM2Attention(nn.Module):
    is_causal = True

    def __init__(self, config: Any, layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx, self.head_dim = config, layer_idx, config.head_size
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
        self.scaling = self.head_dim**-0.5
        heads = config.num_attention_heads + 2 * config.num_key_value_heads
        self.wqkv = _linear(config, "wqkv", config.hidden_size, heads * self.head_dim, config.bias)
        self.wo = _linear(config, "wo", config.hidden_size, config.hidden_size, config.bias)

    def forward(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        attention_mask: torch.Tensor | None = None,
        image_tokens: ImageTokens | None = None,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        qkv = _apply(self.wqkv, hidden_states, image_tokens)
        # [batch, groups, each group's queries and then its key and its value, tokens, size]
        groups = qkv.unflatten(-1, (-1, self.num_key_value_groups + 2, self.head_dim)).movedim(1, 3)
        queries = groups[:, :, :-2].movedim(3, 1).flatten(2, 3).transpose(1, 2)
        queries, keys = apply_rotary_pos_emb(queries, groups[:, :, -2], *position_embeddings)
        values = groups[:, :, -1]
        if (cache := kwargs.pop(CACHE, None)) is not None:
            keys, values = update_cache(cache, keys, values, self.layer_idx, kwargs)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        out, weights = attend(self, queries, keys, values, attention_mask, dropout=0.0, scaling=self.scaling, **kwargs)
        return _apply(self.wo, out.reshape(*hidden_states.shape[:-1], -1), image_tokens), weights


class InternLM2MLP(nn.Module):
    def __init__(self, config: InternLM2Config) -> None:
        super().__init__()
        self.w1 = _linear(config, "w1", config.hidden_size, config.intermediate_size)
        self.w3 = _linear(config, "w3", config.hidden_size, config.intermediate_size)
        self.w2 = _linear(config, "w2", config.intermediate_size, config.hidden_size)
        self.act_fn = ACT2FN[config.hidden_act]

    def forward(self, x: torch.Tensor, image_tokens: ImageTokens | None = None) -> torch.Tensor:
        gated = self.act_fn(_apply(self.w1, x, image_tokens)) * _apply(self.w3, x, image_tokens)
        return _apply(self.w2, gated, image_tokens)


class InternLM2DecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: InternLM2Config, layer_idx: int) -> None:
        super().__init__()
        self.attention = InternLM2Attention(config, layer_idx)
        self.feed_forward = InternLM2MLP(config)
        self.attention_norm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.ffn_norm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(
        self, hidden_states: torch.Tensor, image_tokens: ImageTokens | None = None, **kwargs: Any
    ) -> torch.Tensor:
        x = hidden_states + self.attention(self.attention_norm(hidden_states), image_tokens=image_tokens, **kwargs)[0]
        return x + self.feed_forward(self.ffn_norm(x), image_tokens)


class InternLM2Model(Decoder):
    config: InternLM2Config
    _input_embed_layer = "tok_embeddings"
    _layer_class = InternLM2DecoderLayer
    _no_split_modules: ClassVar = ["InternLM2DecoderLayer"]
    _can_record_outputs: ClassVar = {"hidden_states": InternLM2DecoderLayer, "attentions": InternLM2Attention}

    @property
    def embed_tokens(self) -> nn.Module:
        return self.tok_embeddings


class InternLM2ForCausalLM(Chat, LanguageModel):
    config: InternLM2Config
    _turns = CHATML
    _decoder_class = InternLM2Model
    _input_embed_layer = "tok_embeddings"
    _no_split_modules = InternLM2Model._no_split_modules
    _can_record_outputs = InternLM2Model._can_record_outputs
    _tied_weights_keys: ClassVar = {"output.weight": "model.tok_embeddings.weight"}

    def _add_children(self, config: Any) -> None:
        self.model = self._decoder_class(config)
        self.output: nn.Module = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    @property
    def lm_head(self) -> nn.Module:
        return self.output

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        self.output = new_embeddings

    @can_return_tuple
    @functools.wraps(LanguageModel.forward, assigned=())  # `generate` reads the signature
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().forward(*args, **kwargs, return_dict=True)
        outputs.logits = outputs.logits.float()
        return outputs
