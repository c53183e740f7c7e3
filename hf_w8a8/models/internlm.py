"""InternLM2 and XComposer2, as `remote_code` has them."""

from hf_w8a8.fusion.family import DecoderFamily
from hf_w8a8.graphs import GraphedTower
from hf_w8a8.graphs.prefill import GraphedPrompt

_HOME = "hf_w8a8.remote_code.internlm"

GRAPHED = {
    f"{_HOME}.clip.ClipFeatures": GraphedTower,
    f"{_HOME}.xcomposer2.InternLMXComposer2Model": GraphedPrompt,
}

# The first InternLM has Llama's own layer.
DECODERS = [
    DecoderFamily(
        f"{_HOME}.internlm2.InternLM2DecoderLayer",
        "LlamaRMSNorm",
        borrows_from=("transformers.models.llama.",),
        attention="attention",
        attention_norm="attention_norm",
        qkv=("attention.wqkv",),
        interleaved=True,
        out="attention.wo",
        mlp_norm="ffn_norm",
        up=("feed_forward.w1", "feed_forward.w3"),
        activation="feed_forward.act_fn",
        down="feed_forward.w2",
    )
]
