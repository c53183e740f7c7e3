"""Gemma 1 to 3. From the second on, there is a norm on each side of the attention and of the MLP."""

import functools
from typing import Any

from hf_w8a8.fusion.family import HEAD_NORMS, DecoderFamily, in_transformers, window_of_layer


def _window_and_cap(attention: Any) -> dict[str, Any]:
    return window_of_layer(attention) | {"softcap": attention.attn_logit_softcapping}


_sandwiched = functools.partial(
    DecoderFamily,
    norm_kind="rms_plus_one",
    mlp_norm="pre_feedforward_layernorm",
    output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)

DECODERS = [
    DecoderFamily(in_transformers("gemma", "GemmaDecoderLayer"), "GemmaRMSNorm", norm_kind="rms_plus_one"),
    _sandwiched(in_transformers("gemma2", "Gemma2DecoderLayer"), "Gemma2RMSNorm", attention_options=_window_and_cap),
    _sandwiched(
        in_transformers("gemma3", "Gemma3DecoderLayer"),
        "Gemma3RMSNorm",
        attention_options=window_of_layer,
        head_norms=HEAD_NORMS,
    ),
]
