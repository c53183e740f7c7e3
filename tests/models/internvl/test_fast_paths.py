"""The language model inside gets the caches and graphs of decoding. The interpreter stands in for a GPU."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_w8a8
from hf_w8a8.compat.cache import CACHE
from tests.support import decoders
from tests.support.internlm import load, tokenizer_of
from tests.support.internvl import CONTEXT, tiles, traced

# Fixed tokens, so that a near tie cannot send two models different ways.
OPTIONS = {
    "max_new_tokens": 3,
    "sequence_bias": [[[300], 99.0]],
    "return_dict_in_generate": True,
    "output_logits": True,
}


def answer(model, folder):
    if not hasattr(model, "chat"):
        ids = torch.tensor([[1, 9, *[CONTEXT] * 4, 7]], device=model.device)
        return model.generate(input_ids=ids, pixel_values=tiles(1).to(model.device), **OPTIONS)
    model.system_message = ""
    with traced(model) as call:
        model.chat(tokenizer_of(folder), tiles(1), "is it ?", OPTIONS)
    return call.output


@pytest.mark.parametrize(("kind", "kv_cache"), [("internlm2", "int8"), ("phi3", None), ("s1", "int8")])
def test_decoding(folder_of, kind, kv_cache, kernel_device):
    model = load(folder_of(kind), auto=AutoModelForCausalLM)
    ours, plain = decoders.pair(model=model, device=kernel_device, kv_cache=kv_cache)
    actual, expected = (answer(model, folder_of(kind)) for model in (ours, plain))
    decoders.assert_same(actual, expected, tolerance=0.05)
    assert isinstance(actual[CACHE], hf_w8a8.Int8Cache) == bool(kv_cache)
    summary = hf_w8a8.summary(ours)
    assert (summary.graphs, summary.kv_cache) == ("1 captured", "INT8" if kv_cache else "float")
