"""The speed and memory of a model in plain `generate`, at batch size 1."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from hf_w8a8.quantizer.summary import summary
from hf_w8a8_cli.check.predictions import placed

SHORT_PROMPT, NEW_TOKENS = 8, 32
_RUNS, _ENOUGH_SECONDS = 5, 2.0


@dataclass(frozen=True)
class Cost:
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    weight_bytes: int
    peak_gpu_bytes: int | None


def cost_of(model: Any, window: torch.Tensor) -> Cost:
    """The window is the prompt, less one token to make room for the answer."""
    peak = peak_gpu_bytes(model)
    prefill = (len(window) - 1) / _seconds(model, window[:-1], 1)
    decode = NEW_TOKENS / _seconds(model, window[:SHORT_PROMPT], NEW_TOKENS)
    return Cost(prefill, decode, summary(model).bytes_after, peak())


def peak_gpu_bytes(model: Any) -> Callable[[], int | None]:
    """The result gives the peak from now on."""
    gpus = {tensor.device for tensor in model.parameters() if tensor.is_cuda}
    for gpu in gpus:
        torch.cuda.reset_peak_memory_stats(gpu)
    return lambda: sum(map(torch.cuda.max_memory_allocated, gpus)) if gpus else None


def best_seconds(call: Callable[[], object]) -> float:
    """The first run is not counted, since it compiles kernels and captures graphs. `call` must wait for the GPU."""
    times: list[float] = []
    while len(times) < 2 or (len(times) <= _RUNS and sum(times[1:]) < _ENOUGH_SECONDS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def _seconds(model: Any, prompt: torch.Tensor, new_tokens: int) -> float:
    ids = placed(model, prompt)
    lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "max_length": None}
    options = {"do_sample": False, "num_beams": 1, "use_cache": True, "pad_token_id": 0} | lengths
    return best_seconds(lambda: model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options).cpu())
