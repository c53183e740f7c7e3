"""GPT-2. No field says that it has no RoPE, so its fused layer is inferred."""

from hf_w8a8.fusion.family import DecoderFamily, in_transformers

UNFUSED = [
    DecoderFamily(
        in_transformers("gpt2", "GPT2Block"),
        attention="attn",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        out="attn.c_proj",
        mlp_norm="ln_2",
        up=("mlp.c_fc",),
        gated=False,
        activation="mlp.act",
        down="mlp.c_proj",
    )
]
