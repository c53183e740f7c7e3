"""Text and speech encoders, which have no CUDA graph: from what size INT8 pays. Real shapes, random weights."""

import copy

import torch
import transformers as t
from common import header, in_turns, row, start, wall_timer
from transformers.models.whisper.modeling_whisper import WhisperEncoder

import hf_w8a8


def bert(width, layers):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
    model = t.BertModel(t.BertConfig(**sizes, num_hidden_layers=layers), add_pooling_layer=False)
    return model, lambda batch: torch.randint(30000, (batch, 512), device="cuda"), (1, 16, 64, 256)


def whisper(width, layers, bins):
    sizes = {"d_model": width, "encoder_ffn_dim": 4 * width, "encoder_attention_heads": width // 64}
    model = WhisperEncoder(t.WhisperConfig(**sizes, encoder_layers=layers, num_mel_bins=bins))
    return model, lambda batch: torch.randn(batch, bins, 3000, device="cuda", dtype=torch.bfloat16), (1, 4, 16, 64)


MODELS = {
    "BERT-base": lambda: bert(768, 12),
    "BERT-large": lambda: bert(1024, 24),
    "Whisper-small's encoder": lambda: whisper(768, 12, 80),
    "Whisper-large's encoder": lambda: whisper(1280, 32, 128),
}

if __name__ == "__main__":
    start("cuda")
    header("512 tokens or 30 seconds each", "model", "batch", "bf16 (ms)", "ours (ms)", "speed-up")
    for name, build in MODELS.items():
        with torch.device("cuda"):
            model, make_input, batches = build()
        model = model.to(torch.bfloat16).eval()
        models = {"bf16": model, "ours": hf_w8a8.quantize(copy.deepcopy(model))}
        for batch in batches:
            x = make_input(batch)
            times = in_turns({key: wall_timer(lambda m=m, x=x: m(x), "cuda") for key, m in models.items()}, rounds=5)
            row(name, batch, times["bf16"].shown(), times["ours"].shown(), times["bf16"] / times["ours"])
