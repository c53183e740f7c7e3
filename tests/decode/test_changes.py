"""Graphs run all the code that a user put there, notice a change during a call, and leave no trace."""

import functools
import threading

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.llama import modeling_llama

import hf_w8a8
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.generation import stepper
from hf_w8a8.graphs import capture
from tests.decode.test_graphs import assert_identical, prompt, small_pair, uncapturable_pair
from tests.support import decoders
from tests.support.decoders import generate
from tests.support.oracle import relative_error


class Around(torch.nn.Module):
    """As steering and probing libraries wrap a module: with no hook, and with their state in Python."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.seen, self.training = inner, [], False

    def forward(self, x):
        self.seen.append(x.shape[1])
        return self.inner(x)


def test_a_wrapper_sees_every_token(kernel_device):
    ours, _ = small_pair(kernel_device)
    ours.model.norm = Around(ours.model.norm)
    generate(ours, prompt(ours, 3), 3)
    assert ours.model.norm.seen == [3, 1, 1]
    assert hf_w8a8.summary(ours).graphs == "none (Around.forward is unknown code)"


def counted(function, calls):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        calls.append(1)
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    "place",
    [
        (modeling_llama, "apply_rotary_pos_emb"),
        (modeling_llama.LlamaModel, "forward"),
        (F, "scaled_dot_product_attention"),
    ],
    ids=lambda place: place[1],
)
def test_a_patch_after_the_capture_runs_at_every_step(place, fuse, kernel_device, monkeypatch):
    (ours, _), calls = small_pair(kernel_device, fuse=fuse), []
    generate(ours, prompt(ours, 2), 2)
    with monkeypatch.context() as patch:
        patch.setattr(*place, counted(getattr(*place), calls))
        generate(ours, prompt(ours, 2), 3)
        assert len(calls) == 3 and f"{place[1]} was patched" in hf_w8a8.summary(ours).graphs
    generate(ours, prompt(ours, 2), 2)
    assert hf_w8a8.summary(ours).graphs == "1 captured"


def add_hook(model):
    model.model.layers[0].register_forward_hook(lambda module, inputs, output: -output)


def swap_weights(model):
    state = {
        name: -tensor if "down_proj.weight_scale" in name else tensor for name, tensor in model.state_dict().items()
    }
    model.load_state_dict({name: tensor.clone() for name, tensor in state.items()}, assign=True)


class OnThirdCall:
    """It serves as a streamer, a logits processor and a function for allowed tokens."""

    def __init__(self, action):
        self.action, self.calls = action, 0

    def put(self, tokens):
        self.calls += 1
        if self.calls == 3:
            self.action()

    def end(self):
        pass

    def __call__(self, first, second):
        self.put(first)
        return second if torch.is_tensor(first) else range(96)


@pytest.mark.parametrize(
    ("option", "change"),
    [
        ("streamer", add_hook),
        ("streamer", swap_weights),
        ("logits_processor", add_hook),
        ("logits_processor", swap_weights),
        ("prefix_allowed_tokens_fn", add_hook),
        ("streamer", lambda model: setattr(model.model.norm, "forward", torch.neg)),
        ("logits_processor", lambda model: setattr(model.model.layers[0].self_attn, "scaling", 3.0)),
        ("logits_processor", lambda model: setattr(model.model.norm.weight, "data", -model.model.norm.weight.data)),
    ],
)
def test_a_change_during_the_call_counts_from_the_next_step(option, change, kernel_device, monkeypatch):
    monkeypatch.setattr(stepper, "SECONDS_BETWEEN_LOOKS", 1e9)

    def run(**options):
        model, _ = small_pair(kernel_device)
        callback = OnThirdCall(functools.partial(change, model))
        callback.calls -= option == "streamer"  # its first call is for the prompt
        options[option] = [callback] if option == "logits_processor" else callback
        return generate(model, prompt(model, 2), 5, **options)

    assert_identical(run(), run(disable_compile=True))


def test_a_change_by_another_thread_is_noticed(kernel_device, monkeypatch):
    monkeypatch.setattr(stepper, "SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.setattr("hf_w8a8.graphs.cache.SECONDS_BETWEEN_LOOKS", 0)
    (ours, _), follow_up = small_pair(kernel_device), stepper.Stepper.follow_up
    change = OnThirdCall(functools.partial(add_hook, ours))
    monkeypatch.setattr(stepper.Stepper, "follow_up", lambda *arguments: change.put(None) or follow_up(*arguments))
    assert generate(ours, prompt(ours, 2), 4)[CACHE].get_seq_length() == 5
    assert "has a hook" in hf_w8a8.summary(ours).graphs and stepper.graphs_of(ours).last_obstacle


@pytest.mark.parametrize("family", ["llama", "phi3"])  # in our loop, and in transformers'
def test_a_stop_leaves_the_random_state_and_the_cache_as_without_a_graph(family, kernel_device):
    ours, _ = small_pair(kernel_device, family)
    options, results = {"do_sample": True, "tokens": 6}, []
    stop = int(generate(ours, prompt(ours, 2), disable_compile=True, **options).sequences[0, 4])
    for is_plain in (False, True):
        cache = generate(ours, prompt(ours, 2), eos_token_id=stop, disable_compile=is_plain, **options)[CACHE]
        results.append((cache.get_seq_length(), torch.rand(1, device=kernel_device).item()))
    assert results[0] == results[1] and results[0][0] <= 4


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_an_interrupted_cache_holds_no_token_that_was_not_streamed(family, kernel_device):
    def interrupt():
        raise KeyboardInterrupt

    ours, _ = small_pair(kernel_device, family)
    cache = hf_w8a8.Int8Cache(ours.config)
    with pytest.raises(KeyboardInterrupt):
        generate(ours, prompt(ours, 2), 6, cache, streamer=OnThirdCall(interrupt))
    assert cache.get_seq_length() == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_keys_that_are_held_outlast_a_crop(mode, kernel_device):
    ours, _ = small_pair(kernel_device)
    with mode():
        cache = generate(ours, prompt(ours, 4), 2)[CACHE]
        address = cache.layers[0].keys.data_ptr()
        cache.crop(-1)
        assert cache.layers[0].keys.data_ptr() == address  # with no view alive, nothing is copied
        held = cache.layers[0].values.detach()
        before = held.clone()
        cache.crop(-3)
        ours(**prompt(ours, 3), **{CACHE: cache})
    assert torch.equal(held, before) and torch.equal(cache.layers[0].values[:, :, :1], before[:, :, :1])


def test_a_spoiled_capture_is_tried_again_ever_more_seldom(kernel_device, monkeypatch):
    (ours, _), attempts, sound = small_pair(kernel_device), [], capture.capture

    def spoiled(*arguments):
        attempts.append(call)
        if len(attempts) < 3:
            raise RuntimeError("operation failed due to a previous error during capture")
        return sound(*arguments)

    monkeypatch.setattr(capture, "capture", spoiled)
    for call in range(4):  # noqa: B007
        generate(ours, prompt(ours, 1), 2)
    assert attempts == [0, 1, 3] and hf_w8a8.summary(ours).graphs == "1 captured"


@pytest.mark.gpu
def test_a_capture_that_another_thread_spoils(monkeypatch):
    (ours, plain), end = decoders.pair(device="cuda"), capture._Recording._end

    def synchronize():
        with pytest.raises(RuntimeError):
            torch.cuda.synchronize()

    def end_spoiled(*arguments):
        (thread := threading.Thread(target=synchronize)).start()
        thread.join()
        end(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(capture._Recording, "_end", end_spoiled)
        decoders.assert_same(generate(ours), generate(plain))
    assert hf_w8a8.summary(ours).graphs.startswith("none in the last call")
    decoders.assert_same(generate(ours), generate(plain))
    assert hf_w8a8.summary(ours).graphs == "1 captured"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("size", [32, 64])
@pytest.mark.parametrize("padded", [True, False])
def test_a_prompt_avoids_cudnn_without_its_switch(padded, size, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", None)
    ours, plain = decoders.pair(model=decoders.build(head_dim=size), device="cuda", dtype=dtype)
    inputs = decoders.prompt(ours, padded)
    with torch.no_grad():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            first = ours(**inputs, use_cache=True)
        real = inputs["attention_mask"].bool()
        assert relative_error(first.logits[real], plain(**inputs).logits[real]) < 0.03 and first.logits.isfinite().all()
        longer = {
            name: tensor.repeat(1, 2) if name == "input_ids" else F.pad(tensor, (0, 9), value=1)
            for name, tensor in inputs.items()
        }
        second = ours(inputs["input_ids"], attention_mask=longer["attention_mask"], **{CACHE: first[CACHE]})
        assert relative_error(second.logits, plain(**longer).logits[:, 9:]) < 0.03
    assert not any("cudnn" in event.name for event in profile.events())


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"disable_compile": True}], ids=str)
def test_the_summary_promises_no_graph_that_has_failed(options, kernel_device, monkeypatch):
    ours, _ = uncapturable_pair(kernel_device, monkeypatch)
    for tokens in (2, 1):
        generate(ours, prompt(ours, 2), tokens, **options)
        assert hf_w8a8.summary(ours).graphs.startswith("none")


def test_an_attention_function_under_a_stock_name_is_called(kernel_device, monkeypatch):
    (ours, _), calls, table = small_pair(kernel_device), [], transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(table, "sdpa", counted(table["sdpa"], calls))
    generate(ours, prompt(ours, 2), 3)
    assert len(calls) == 3 and hf_w8a8.summary(ours).fusion == "1 of 1"
