"""Real embedding models and a reranker against float32, on the lines of a text. It needs sentence-transformers."""

import argparse
from pathlib import Path

import torch
from common import header, row, start
from sentence_transformers import CrossEncoder, SentenceTransformer

from hf_w8a8 import W8A8Config

EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/all-mpnet-base-v2",
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
OPTIONS = {"default": {}, "fuse=False": {"fuse": False}, "smooth=False": {"smooth": False}}


def loaded(kind, name, options=None):
    return kind(name, model_kwargs={} if options is None else {"quantization_config": W8A8Config(**options)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--count", type=int, default=64)
    arguments = parser.parse_args()
    lines = arguments.text.read_text(encoding="utf-8-sig").splitlines()
    passages = [line.strip() for line in lines if len(line.split()) > 8][: arguments.count]
    start("cuda" if torch.cuda.is_available() else "cpu")

    header(f"Cosine with float32 over {len(passages)} passages: the mean, and the lowest", "model", *OPTIONS)
    for name in EMBEDDERS:
        models = (loaded(SentenceTransformer, name, options) for options in (None, *OPTIONS.values()))
        expected, *others = (model.encode(passages, convert_to_tensor=True).double() for model in models)
        cosines = (torch.cosine_similarity(each, expected) for each in others)
        row(name, *(f"{each.mean():.5f}, {each.min():.5f}" for each in cosines))

    # A passage's first words ask for it.
    pairs = [(" ".join(asked.split()[:8]), passage) for asked in passages[:16] for passage in passages[:16]]
    models = (loaded(CrossEncoder, RERANKER, options) for options in (None, *OPTIONS.values()))
    expected, *others = (model.predict(pairs, convert_to_tensor=True).view(16, 16) for model in models)
    gaps = expected[:, :, None] - expected[:, None]
    columns = "same best passage", "pairs that change places", "their largest gap in float32"
    header(f"{RERANKER}, with scores from {expected.min():.1f} to {expected.max():.1f}", "", *columns)
    for title, scores in zip(OPTIONS, others, strict=True):
        swapped = (gaps > 0) & (scores[:, :, None] < scores[:, None])
        same = int((scores.argmax(1) == expected.argmax(1)).sum())
        row(title, f"{same} of 16", f"{swapped.sum()} of {(gaps > 0).sum()}", (gaps * swapped).max().item())
