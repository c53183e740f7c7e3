"""Real language models against float32 on the CPU, beside other 8-bit methods. Needs bitsandbytes, torchao and gguf.

python -m benchmarks.accuracy_language TEXT PASSAGES
"""

import argparse
import gc
import json
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from benchmarks import cache_quality, quality
from benchmarks.common import header, row, start
from hf_w8a8 import Int8Cache, W8A8Config

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
CHAT = Path(__file__).with_name("chat.json")  # written by a language model


def load(name, dtype=torch.float32, **options):
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map="cpu", use_kernels=False, **options)


def with_torchao(name):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_((model := load(name)).model, Int8DynamicActivationInt8WeightConfig())
    return model


def as_q8_0(name):
    """The layers' weights alone. llama.cpp also rounds activations, the embedding and the head."""
    from gguf import GGMLQuantizationType, quants

    kind = GGMLQuantizationType.Q8_0
    for layer in (model := load(name)).model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(torch.from_numpy(quants.dequantize(quants.quantize(layer.weight.numpy(), kind), kind)))
    return model


VARIANTS = {
    "float32": load,
    "W8A8Config()": lambda name: load(name, quantization_config=W8A8Config()),
    "smooth=False": lambda name: load(name, quantization_config=W8A8Config(smooth=False)),
    "bf16": lambda name: load(name, torch.bfloat16),
    "torchao W8A8": with_torchao,
    "bitsandbytes INT8": lambda name: load(name, quantization_config=BitsAndBytesConfig(load_in_8bit=True)),
    "weights as Q8_0": as_q8_0,
}


class Measured(NamedTuple):
    text: list[torch.Tensor]  # log-probabilities of each window
    chat: torch.Tensor
    is_right: torch.Tensor  # for each passage


def last_words(model, tokenizer, passages):
    """Whether greedy decoding gives all tokens of each passage's last word. Padding on the right changes nothing."""
    encoded = [[tokenizer(part, add_special_tokens=False).input_ids for part in _split(text)] for text in passages]
    order, is_right = sorted(range(len(encoded)), key=lambda index: sum(map(len, encoded[index]))), {}
    for batch in torch.tensor(order).split(6):
        rows = [encoded[index] for index in batch]
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(context + word) for context, word in rows], True)
        first = min(len(context) for context, _ in rows) - 1
        chosen = model(ids, logits_to_keep=ids.shape[1] - first, use_cache=False).logits.argmax(-1)
        for index, (context, word), own in zip(batch.tolist(), rows, chosen, strict=True):
            is_right[index] = own[len(context) - 1 - first :][: len(word)].tolist() == word
    return torch.tensor([is_right[index] for index in range(len(encoded))])


def _split(passage):
    context, space, word = passage.rpartition(" ")
    return context, space + word


def divergences(expected, actual):
    return F.kl_div(actual, expected, log_target=True, reduction="none").sum(-1).flatten()


def with_error(samples, factor=1.0, digits=2):
    """The mean and its standard error."""
    samples = factor * samples.double()
    return f"{samples.mean():.{digits}f} ± {samples.std() / len(samples) ** 0.5:.{digits}f}"


def cells(measured, reference, windows):
    kl = torch.stack(list(map(divergences, reference.text, measured.text)))
    losses = torch.stack(
        [F.nll_loss(each[0, :-1], ids[0, 1:]) for each, ids in zip(measured.text, windows, strict=True)]
    )
    perplexity, chat = losses.mean().exp(), divergences(reference.chat, measured.chat)
    won, lost = (measured.is_right & ~reference.is_right).sum(), (reference.is_right & ~measured.is_right).sum()
    return (
        with_error(kl.mean(1), 1000),
        f"{kl.max():.2f}",
        f"{perplexity:.2f} ± {perplexity * losses.std() / len(losses) ** 0.5:.2f}",
        with_error(chat, 1000),
        with_error(measured.is_right, 100, 1),
        f"+{won} -{lost}",
    )


def compare(name, text, passages):
    tokenizer, windows = AutoTokenizer.from_pretrained(name), quality.windows(name, text)
    chat = tokenizer.apply_chat_template(json.loads(CHAT.read_text()), return_tensors="pt", return_dict=True).input_ids
    columns = "KL", "worst token", "perplexity", f"KL on a chat of {chat.shape[1]} tokens", "last word, %", "won, lost"
    header(f"{name}: KL in 1e-3 nats, the worst token in nats, {len(passages)} passages", "", *columns)
    long, in_context = windows.view(1, -1), {}
    for variant, build in VARIANTS.items():
        model = build(name)
        *of_windows, of_chat = (cache_quality.log_probabilities(model, ids) for ids in (*windows, chat))
        measured = Measured(of_windows, of_chat, last_words(model, tokenizer, passages))
        if variant == "float32":
            reference, of_long = measured, cache_quality.log_probabilities(model, long)
        row(variant, *cells(measured, reference, windows))
        for kind, cache in {"float": None, "INT8": Int8Cache()}.items() if variant == "W8A8Config()" else ():
            kl = divergences(of_long, cache_quality.log_probabilities(model, long, cache))
            in_context[kind] = f"{with_error(kl.view(8, -1).mean(1), 1000)}, worst {kl.max():.2f}"
        del model, measured, of_windows
        gc.collect()
    for kind, figure in in_context.items():
        print(f"W8A8Config() on {long.shape[1]} tokens of context, with the {kind} cache: KL {figure}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="WikiText-2's test text, or your own")
    parser.add_argument("passages", type=Path, help="LAMBADA's test passages: JSON lines, each with a `text`")
    parser.add_argument("--count", type=int, default=1000, help="how many of the passages to take")
    parser.add_argument("--models", nargs="+", default=MODELS)
    given = parser.parse_args()
    lines = given.passages.read_text(encoding="utf-8-sig").splitlines()[: given.count]
    start("cpu")
    for each in given.models:
        compare(each, given.text.read_text(encoding="utf-8-sig"), [json.loads(line)["text"] for line in lines])
