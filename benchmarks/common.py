"""Shapes, timers and table printing that the benchmarks share."""

import functools
import platform
import statistics
import time
from collections import Counter
from importlib.metadata import version

import torch
import transformers

from hf_w8a8.compat.cache import CACHE

# (K, N) of Llama-3-8B's GEMMs, with q/k/v merged and gate/up merged.
LLAMA_SHAPES = [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]


def llama_3_8b():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    return transformers.LlamaConfig(
        **sizes, num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=8192
    )


def llama_3_1b():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
    return transformers.LlamaConfig(
        **sizes, num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=8192
    )


def qwen_3_small():
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "head_dim": 128}
    return transformers.Qwen3Config(**sizes, num_attention_heads=16, num_key_value_heads=8, tie_word_embeddings=True)


def qwen_2_5(width, mlp, layers, heads, kv_heads, **more):
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers}
    return transformers.Qwen2Config(**sizes, num_attention_heads=heads, num_key_value_heads=kv_heads, **more)


def qwen_2_5_small():
    return qwen_2_5(896, 4864, 24, 14, 2, vocab_size=151936, tie_word_embeddings=True)


def random_model(config, auto=transformers.AutoModelForCausalLM):
    with torch.device("cuda"):
        model = auto.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.update(eos_token_id=min(128001, config.get_text_config().vocab_size - 1), pad_token_id=0)
    return model


def random_llama():
    return random_model(llama_3_8b())


def generator(model, batch, length, vocabulary=128000):
    """`generate` on one random prompt, which does not stop early."""
    prompt = torch.randint(1, vocabulary, (batch, length), device="cuda")
    return lambda max_new_tokens, **options: model.generate(
        input_ids=prompt, min_new_tokens=max_new_tokens, max_new_tokens=max_new_tokens, **options
    )


def call_of(model, batch, length, tokens, vocabulary=128000, **options):
    return functools.partial(generator(model, batch, length, vocabulary), tokens, **options)


def loading_bound(model):
    """Bytes that loading may peak at: the model + 10% + twice its largest INT8 tensor in float32."""
    largest = max(tensor.numel() for tensor in model.parameters() if tensor.dtype == torch.int8)
    return 1.1 * model.get_memory_footprint() + 2 * 4 * largest


def start(device):
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    if device == "cuda":
        hardware = f"{torch.cuda.get_device_name()}, triton {version('triton')}"
    else:
        name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
        hardware = f"{name}, {torch.get_num_threads()} threads"
    print(f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}")


def header(title, *columns):
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


class Timing(float):
    """A median that remembers its samples."""

    def __new__(cls, samples):
        timing = super().__new__(cls, statistics.median(samples))
        low, _, high = statistics.quantiles(samples)
        timing.spread = (high - low) / 2
        return timing

    def shown(self):
        return f"{self:.1f} ± {self.spread:.1f}"


class Clock(list):
    """A streamer that notes when the prompt and each token reach the host."""

    def put(self, tokens):
        self.append(time.perf_counter())

    def end(self):
        pass


def streamed_rate(generate, tokens, new_cache=None, **options):
    """Steps a second over `tokens` tokens, after the prompt and the first few. `generate` must not stop early."""
    clock, skipped = Clock(), 4
    options |= {CACHE: new_cache()} if new_cache else {}
    generate(max_new_tokens=skipped + tokens + 1, streamer=clock, **options)
    # With a deferred stop check the very last token arrives early, so it is left out.
    return tokens / (clock[skipped + tokens] - clock[skipped])


def emptied(cache):
    cache.reset()
    return cache


def in_turns(measures, rounds):
    """Each contender once a round, starting further on each time, so that all meet the same clocks and heat."""
    names = list(measures)
    samples = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name].append(measures[name]())
    return {name: Timing(values) for name, values in samples.items()}


def compare(title, unit, measures, rounds, ours):
    """Prints the contenders' figures beside the one named `ours`, and returns them."""
    figures = in_turns(measures, rounds)
    header(f"{title} ({unit})", "", "figure", "ours is faster by")
    for name, figure in figures.items():
        row(name, figure.shown(), figure / figures[ours] if unit == "ms" else figures[ours] / figure)
    return figures


_capturing_stream = functools.cache(torch.cuda.Stream)


def graph_timer(call, calls):
    """Captures `call(0)` to `call(calls - 1)`. The result measures one call's microseconds on the GPU."""
    call(0)
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capturing_stream()):  # `torch.cuda.graph` would collect garbage, which takes far longer
        graph.capture_begin()
        for index in range(calls):
            call(index)
        graph.capture_end()

    def measure():
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()
        begin.record()
        graph.replay()
        end.record()
        end.synchronize()
        return begin.elapsed_time(end) * 1000 / calls

    return measure


def wall_milliseconds(call, device):
    """Of one call, until the device is idle."""
    torch.get_device_module(device).synchronize()
    begin = time.perf_counter()
    call()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - begin) * 1000


def wall_timer(call, device):
    """The result measures one call's milliseconds. The first call is made here, to warm up."""
    measure = functools.partial(wall_milliseconds, call, device)
    measure()
    return measure


def print_profile(call, kernels=9):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    # Kernels overlap, so each is charged the time by which it moves the end.
    times, end = Counter(), 0
    for event in sorted(profile.events(), key=lambda event: event.time_range.end):
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name[:40]] += event.time_range.end - max(event.time_range.start, end)
            end = event.time_range.end
    print("   ", ", ".join(f"{name} {time / 1000:.2f}" for name, time in times.most_common(kernels)))
