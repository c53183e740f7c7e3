"""Tiny random text encoders, with padded batches for them."""

import torch
import transformers as t

import hf_w8a8
from tests.support import decoders

SIZES = {"hidden_size": 64, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"vocab_size": 96, "max_position_embeddings": 40}
IDS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
DECODER = SIZES | IDS | {"num_key_value_heads": 1, "head_dim": 32, "use_cache": False}
T5 = {"d_model": 64, "d_kv": 32, "d_ff": 100, "num_layers": 2, "num_heads": 2, "vocab_size": 96}
ENCODERS = {
    "bert": lambda: t.BertModel(t.BertConfig(**SIZES)),
    "roberta": lambda: t.RobertaModel(t.RobertaConfig(**SIZES)),
    "xlm_roberta": lambda: t.XLMRobertaForMaskedLM(t.XLMRobertaConfig(**SIZES)),
    "camembert": lambda: t.CamembertForTokenClassification(t.CamembertConfig(**SIZES)),
    "electra": lambda: t.ElectraForSequenceClassification(t.ElectraConfig(**SIZES, embedding_size=32)),
    "distilbert": lambda: t.DistilBertModel(
        t.DistilBertConfig(dim=64, hidden_dim=100, n_layers=2, n_heads=2, vocab_size=96)
    ),
    "mpnet": lambda: t.MPNetModel(t.MPNetConfig(**SIZES)),
    "modernbert": lambda: t.ModernBertModel(
        t.ModernBertConfig(**SIZES | IDS, local_attention=4, cls_token_id=0, sep_token_id=2)
    ),
    "t5": lambda: t.T5EncoderModel(t.T5Config(**T5, feed_forward_proj="gated-gelu")),
    "clip": lambda: t.CLIPTextModel(t.CLIPTextConfig(**SIZES | IDS)),
    "siglip": lambda: t.SiglipTextModel(t.SiglipTextConfig(**SIZES | IDS)),
    "qwen3": lambda: t.Qwen3Model(t.Qwen3Config(**DECODER)),
    "qwen2": lambda: t.Qwen2ForSequenceClassification(t.Qwen2Config(**DECODER)),
    "llama": lambda: t.LlamaModel(t.LlamaConfig(**DECODER)),
    "mistral": lambda: t.MistralModel(t.MistralConfig(**DECODER, sliding_window=3)),
    "gemma3": lambda: t.Gemma3TextModel(
        t.Gemma3TextConfig(**DECODER, sliding_window=4, query_pre_attn_scalar=32, use_bidirectional_attention=True)
    ),
}


def build(family, attention=None):
    """The default weights would hide mistakes: attention is nearly uniform, and vectors are constant."""
    torch.manual_seed(0)
    model = ENCODERS[family]().eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or "relative_attention_bias" in name:
                parameter += (0.2 if parameter.ndim == 1 else 1) * torch.randn_like(parameter)
            elif family != "t5":  # its scores have no factor
                parameter.normal_(std=parameter.shape[1] ** -0.5)
    if attention:
        for part in filter(lambda module: isinstance(module, t.PreTrainedModel), model.modules()):
            part.set_attn_implementation(attention)
    return model


def pair(family, device="cpu", attention=None, **options):
    return decoders.pair(model=build(family, attention), device=device, **options)


def state(model):
    return hf_w8a8.summary(model).text_graphs


def batch(device, rows=2, length=11, seed=0):
    """The first row is padded on the right, and the last of several on the left."""
    ids = torch.randint(3, 96, (rows, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[0, length // 2 :] = mask[rows - 1, : 2 * (rows > 1)] = 0
    return {"input_ids": ids.where(mask.bool(), 1).to(device), "attention_mask": mask.to(device)}


def worst_row(actual, expected):
    """The largest relative error of any token's or sequence's output, masked ones too."""
    assert type(actual) is type(expected)
    pairs = zip(*map(torch.utils._pytree.tree_leaves, (actual, expected)), strict=True)
    errors = []
    for ours, theirs in pairs:
        assert ours.shape == theirs.shape
        ours, theirs = ours.double().cpu(), theirs.double().cpu()
        errors.append((ours - theirs).norm(dim=-1).max() / theirs.norm(dim=-1).mean())
    return torch.stack(errors).max().item()
