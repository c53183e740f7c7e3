"""The accuracy measures and their inputs, for benchmarks/accuracy*.py and tests/test_accuracy.py."""

import copy

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from hf_w8a8 import W8A8Config, quantize

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
DINOV2 = "facebook/dinov2-small"
VIT = "google/vit-base-patch16-224"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
# In Llama, OPT and GPT-2.
NORM_READERS = {"input_layernorm": QKV, "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj")}
NORM_READERS |= {
    "self_attn_layer_norm": QKV,
    "final_layer_norm": ("fc1",),
    "ln_1": ("attn.c_attn",),
    "ln_2": ("mlp.c_fc",),
}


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
def plant_outliers(model, factor=100):
    """Four channels of every block's norms grow by `factor` and their weights shrink, so the model is the same."""
    modules = dict(model.named_modules())
    channels = torch.randperm(model.config.hidden_size, generator=torch.Generator().manual_seed(0))[:4]
    for name, norm in modules.items():
        block, _, own_name = name.rpartition(".")
        if readers := [modules[f"{block}.{each}"] for each in NORM_READERS.get(own_name, ()) if block[-1:].isdigit()]:
            for parameter in norm.parameters():
                parameter[channels] *= factor
            for layer in readers:
                (layer.weight.T if isinstance(layer, torch.nn.Linear) else layer.weight)[channels] /= factor
    return model


def divergence(name, text, dtype=torch.float32, **options):
    original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, quantization_config=W8A8Config(**options))
    return divergence_of(lambda ids: model(ids).logits, lambda ids: original(ids).logits, windows(name, text))


@torch.no_grad()
def divergence_of(logits, float_logits, windows):
    """KL(float32 || quantized) for a token in 1e-3 nats, and the share of tokens with the same top choice."""
    results = []
    for window in windows:
        expected, actual = (each(window)[0].double().log_softmax(-1) for each in (float_logits, logits))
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


@torch.no_grad()
def divergence_from(original, windows):
    """From a float32 model with the same function, and the options to quantize a copy of it with, to the KL."""
    expected = [original(ids).logits[0].log_softmax(-1) for ids in windows]

    @torch.no_grad()
    def kl(model, **options):
        ours = quantize(copy.deepcopy(model), W8A8Config(**options))
        actual = (ours(ids).logits[0].log_softmax(-1) for ids in windows)
        each = (F.kl_div(*pair, log_target=True, reduction="batchmean") for pair in zip(actual, expected, strict=True))
        return 1000 * sum(each).item() / len(windows)

    return kl
