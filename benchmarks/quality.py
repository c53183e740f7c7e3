"""The accuracy measures and their inputs, for benchmarks/accuracy*.py and tests/test_accuracy.py."""

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from hf_w8a8 import W8A8Config

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
DINOV2 = "facebook/dinov2-small"
VIT = "google/vit-base-patch16-224"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def windows(name, text):
    """The first 8 windows of 512 tokens."""
    ids = AutoTokenizer.from_pretrained(name)(text, add_special_tokens=False, verbose=False).input_ids
    if len(ids) < 8 * 512:
        raise ValueError(f"The text has {len(ids)} tokens, and 4096 are needed.")
    return torch.tensor(ids[: 8 * 512]).view(8, 1, 512)


def paragraphs(text):
    """The first 8 paragraphs, each cut to 128 tokens."""
    lines = [line for line in text.splitlines() if len(line) > 400][:8]
    return dict(
        AutoTokenizer.from_pretrained(MINILM)(lines, padding=True, truncation=True, max_length=128, return_tensors="pt")
    )


def pictures():
    """Six photographs that ship with scikit-image."""
    from skimage import color, data

    in_colour = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]]
    return [*in_colour, color.gray2rgb(data.camera())]


def photos():
    """Those at 224 pixels, normalised as DINOv2 expects."""
    tensors = (torch.tensor(picture).permute(2, 0, 1)[None] / 255 for picture in pictures())
    pixels = torch.cat([F.interpolate(tensor, (224, 224), mode="bicubic", antialias=True) for tensor in tensors])
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    return {"pixel_values": (pixels - mean) / std}


@torch.no_grad()
def divergence(name, text, dtype=torch.float32, **options):
    """KL(float32 || quantized) for a token in 1e-3 nats, and the share of tokens with the same top choice."""
    original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, quantization_config=W8A8Config(**options))
    results = []
    for window in windows(name, text):
        expected, actual = (each(window).logits[0].double().log_softmax(-1) for each in (original, model))
        kl = F.kl_div(actual, expected, log_target=True, reduction="batchmean")
        results.append([1000 * kl, (actual.argmax(-1) == expected.argmax(-1)).double().mean()])
    return torch.tensor(results).mean(0).tolist()


@torch.no_grad()
def hidden_states(model, inputs):
    """The last hidden states of the real tokens, as float32 on the CPU."""
    placed = {k: v.to(model.device, model.dtype if v.is_floating_point() else None) for k, v in inputs.items()}
    states = model(**placed).last_hidden_state.float().cpu()
    return states[inputs["attention_mask"].bool()] if "attention_mask" in inputs else states.flatten(0, 1)


def mean_cosine(actual, expected):
    return F.cosine_similarity(actual.double(), expected.double()).mean().item()


def encoder_cosine(name, inputs, rotate=True):
    original = AutoModel.from_pretrained(name, dtype=torch.float32)
    model = AutoModel.from_pretrained(name, dtype=torch.float32, quantization_config=W8A8Config(rotate=rotate))
    return mean_cosine(hidden_states(model, inputs), hidden_states(original, inputs))
