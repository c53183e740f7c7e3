"""whisper-small and flan-t5-base through `generate`, made to follow what they write in float32."""

import argparse
from pathlib import Path

import torch
import transformers as t
from cache_quality import kl
from common import header, row, start
from scipy.io import wavfile

from hf_w8a8 import W8A8Config, summary

WHISPER, T5 = "openai/whisper-small", "google/flan-t5-base"
OPTIONS = {"default": {}, "fuse=False": {"fuse": False}}


def clips(path, count):
    rate, samples = wavfile.read(path)
    extractor, pieces = t.AutoFeatureExtractor.from_pretrained(WHISPER), torch.tensor(samples / 2**15).split(20 * rate)
    for piece in pieces[:count]:
        yield extractor(piece.numpy(), sampling_rate=rate, return_tensors="pt"), {"language": "en"}


def requests(path, count):
    tokenizer, lines = t.AutoTokenizer.from_pretrained(T5), path.read_text(encoding="utf-8-sig").splitlines()
    for line in [line for line in lines if 40 < len(line.split()) < 200][:count]:
        yield tokenizer(f"Translate to German: {line}", return_tensors="pt"), {}


def steps(model, inputs, options, along=None):
    """The log-probabilities of each step. With `along`, the tokens are the likeliest of those."""
    seen = []

    def note(_, scores):
        seen.append(scores[0].float().nan_to_num(neginf=-1e4).log_softmax(-1))
        if along is None:
            return scores
        return torch.full_like(scores, -torch.inf).index_fill_(1, along[len(seen) - 1].argmax(), 0)

    processors = t.LogitsProcessorList([note])
    model.generate(**inputs.to(model.device), **options, max_new_tokens=48, logits_processor=processors)
    return torch.stack(seen)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="English, as a 16-bit mono WAV file at 16 kHz")
    parser.add_argument("text", type=Path)
    parser.add_argument("--count", type=int, default=6)
    arguments = parser.parse_args()
    start(device := "cuda" if torch.cuda.is_available() else "cpu")
    header("KL from float32 in 1e-3 nats", "model", "options", "tokens", "KL", "same top token", "graphs")
    cases = {
        WHISPER: (t.AutoModelForSpeechSeq2Seq, list(clips(arguments.speech, arguments.count))),
        T5: (t.AutoModelForSeq2SeqLM, list(requests(arguments.text, arguments.count))),
    }
    for name, (auto, calls) in cases.items():
        placement = {"dtype": torch.float32, "device_map": device}
        original = auto.from_pretrained(name, **placement)
        answers = [steps(original, *call) for call in calls]
        for title, options in OPTIONS.items():
            model = auto.from_pretrained(name, quantization_config=W8A8Config(**options), **placement)
            actual = torch.cat([steps(model, *call, along) for call, along in zip(calls, answers, strict=True)])
            expected = torch.cat(answers)
            same = (actual.argmax(-1) == expected.argmax(-1)).float().mean()
            row(name, title, len(actual), kl(expected, actual), f"{same:.1%}", summary(model).graphs)
