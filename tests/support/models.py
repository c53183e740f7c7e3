"""Tiny random models of each kind, with inputs for them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers as t

from hf_w8a8.layers.linear import W8A8Linear

BLOCKS = {"hidden_size": 64, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
TEXT = BLOCKS | TOKENS
DECODER = TEXT | {"num_key_value_heads": 2}
IMAGES = BLOCKS | {"image_size": 32, "patch_size": 8}


def ids(*shape):
    return torch.randint(3, 90, shape, generator=torch.Generator().manual_seed(1))


def floats(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def text():
    return {"input_ids": ids(2, 9)}


def image():
    return {"pixel_values": floats(2, 3, 32, 32)}


class Family(NamedTuple):
    auto: type
    config: Callable
    inputs: Callable = text


def whisper():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 100}
    stacks = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    rest = {"decoder_start_token_id": 1, "begin_suppress_tokens": None, "max_source_positions": 10}
    return t.WhisperConfig(d_model=64, num_mel_bins=8, **stacks, **TOKENS, **rest)


def llava():
    vision, language = t.CLIPVisionConfig(**IMAGES), t.LlamaConfig(**DECODER)
    return t.LlavaConfig(vision_config=vision, text_config=language, image_token_index=95)


FAMILIES = {
    "llama": Family(t.AutoModelForCausalLM, lambda: t.LlamaConfig(**DECODER)),
    "tied_qwen2": Family(t.AutoModelForCausalLM, lambda: t.Qwen2Config(**DECODER, tie_word_embeddings=True)),
    "gpt2": Family(t.AutoModelForCausalLM, lambda: t.GPT2Config(n_embd=48, n_layer=2, n_head=4, **TOKENS)),
    "opt": Family(
        t.AutoModelForCausalLM,
        lambda: t.OPTConfig(hidden_size=64, ffn_dim=100, num_hidden_layers=2, num_attention_heads=4, **TOKENS),
    ),
    "falcon": Family(
        t.AutoModelForCausalLM,
        lambda: t.FalconConfig(hidden_size=64, num_hidden_layers=2, num_attention_heads=4, **TOKENS),
    ),
    "bloom": Family(t.AutoModelForCausalLM, lambda: t.BloomConfig(hidden_size=64, n_layer=2, n_head=4, **TOKENS)),
    "mamba": Family(t.AutoModelForCausalLM, lambda: t.MambaConfig(hidden_size=64, num_hidden_layers=2, **TOKENS)),
    "mixtral": Family(
        t.AutoModelForCausalLM, lambda: t.MixtralConfig(**DECODER | {"intermediate_size": 96}, num_local_experts=2)
    ),
    "bert": Family(t.AutoModelForMaskedLM, lambda: t.BertConfig(**TEXT)),
    "bert_classifier": Family(t.AutoModelForSequenceClassification, lambda: t.BertConfig(**TEXT, num_labels=32)),
    "split_qkv": Family(t.AutoModel, lambda: t.NomicBertConfig(**TEXT, head_dim=16)),
    "t5": Family(
        t.AutoModelForSeq2SeqLM,
        lambda: t.T5Config(d_model=64, d_kv=16, d_ff=100, num_layers=1, num_heads=4, vocab_size=96),
        lambda: text() | {"decoder_input_ids": ids(2, 5)},
    ),
    "vit": Family(t.AutoModelForImageClassification, lambda: t.ViTConfig(**IMAGES, num_labels=32), image),
    "dinov2": Family(
        t.AutoModel,
        lambda: t.Dinov2Config(
            hidden_size=64, num_hidden_layers=2, num_attention_heads=4, image_size=32, patch_size=8, use_swiglu_ffn=True
        ),
        image,
    ),
    "siglip": Family(t.AutoModel, lambda: t.SiglipVisionConfig(**IMAGES), image),
    "whisper": Family(
        t.AutoModelForSpeechSeq2Seq,
        whisper,
        lambda: {"input_features": floats(2, 8, 20), "decoder_input_ids": ids(2, 5)},
    ),
    "llava": Family(
        t.AutoModelForImageTextToText,
        llava,
        lambda: image() | {"input_ids": torch.cat([torch.full((2, 16), 95), ids(2, 5)], 1)},
    ),
}


def build(family="llama"):
    torch.manual_seed(0)
    model = FAMILIES[family].auto.from_config(FAMILIES[family].config()).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(".bias"):  # they start as zeros, which would hide a dropped bias
                parameter.normal_(std=0.05)
    return model


@torch.no_grad()
def run(model, family="llama"):
    """The logits, or the last hidden states."""
    inputs = FAMILIES[family].inputs()
    placed = {k: v.to(model.device, model.dtype if v.is_floating_point() else None) for k, v in inputs.items()}
    return model(**placed)[0]


def int8_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, W8A8Linear)}
