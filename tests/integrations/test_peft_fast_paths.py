"""No fused block or captured graph skips an adapter. Without a GPU, the interpreter and a replay stand in."""

import copy
from importlib import import_module

import pytest
import torch

import hf_w8a8
from hf_w8a8.quantizer.fast_paths import switch_off
from tests.support import decoders, internlm, models, towers
from tests.support.lora import adapt, config, disturb, peft
from tests.support.oracle import relative_error

pytestmark = pytest.mark.usefixtures("without_gradients")
SIZE = 0.15


class Watch:
    """Each call requires the model to have changed, and to equal a copy of it that has no fast path."""

    def __init__(self, model, run):
        self.model, self.run, self.last = model, run, run(model)

    def __call__(self):
        plain = copy.deepcopy(self.model)
        switch_off(plain)
        actual, expected = self.run(self.model), self.run(plain)
        assert relative_error(actual, expected) < 0.02 < 0.06 < relative_error(self.last, expected)
        self.last = actual


def decode(model):
    """The logits of a step that a graph can serve. The token before it is fixed."""
    inputs = {"input_ids": models.ids(1, 2).to(model.device)}
    return decoders.generate(model, inputs, tokens=2, sequence_bias=[[[7], 100.0]]).logits[1]


def small_decoder(device):
    return decoders.pair(model=decoders.build(num_hidden_layers=1), device=device)[0]


def test_decoding_follows_every_change_through_a_peft_model(kernel_device, tmp_path):
    model = small_decoder(kernel_device)
    changed = Watch(model, decode)
    assert hf_w8a8.summary(model).graphs == "1 captured"

    adapted = disturb(peft.get_peft_model(model, config(target_modules=["v_proj"])), size=SIZE).eval()
    changed()
    assert hf_w8a8.summary(model).graphs == "none (the model has PEFT adapters)"
    assert torch.equal(decode(adapted), changed.last)
    adapted.save_pretrained(tmp_path)
    disturb(adapted, seed=2, size=SIZE)  # in place, as an optimizer does
    changed()
    import_module("peft.utils.hotswap").hotswap_adapter(adapted, tmp_path, "default")
    changed()
    with peft.helpers.rescale_adapter_scale(adapted, -1.0):
        changed()
    with adapted.disable_adapter():
        changed()
    adapted.merge_adapter()
    changed()
    adapted.unmerge_adapter()
    disturb(adapted, seed=3, size=SIZE)
    changed()

    adapted.add_adapter("other", config(target_modules=["down_proj"]))
    disturb(adapted, "other", size=SIZE).eval().merge_and_unload(adapter_names=["other"])
    changed()
    report = hf_w8a8.summary(model)
    assert (report.fusion, report.graphs) == ("1 of 1", "1 captured")


def test_decoding_follows_transformers_own_methods(kernel_device):
    model = small_decoder(kernel_device)
    changed = Watch(model, decode)
    model.add_adapter(config(target_modules=["lm_head"]), "head")  # the block stays fused
    disturb(model, "head", size=SIZE).eval()
    changed()
    model.add_adapter(config(target_modules=["o_proj"]), "block")
    disturb(model, "block", size=SIZE).eval()
    changed()
    model.set_adapter("head")
    changed()
    model.disable_adapters()
    changed()


def test_a_merge_between_two_calls_reaches_the_graph(kernel_device):
    """The pool never sees the adapter, only the same modules before and after."""
    model = small_decoder(kernel_device)
    changed = Watch(model, decode)
    disturb(peft.get_peft_model(model, config()), size=SIZE).merge_and_unload().eval()
    changed()
    assert hf_w8a8.summary(model).graphs == "1 captured"


def test_graphs_return_after_training_with_checkpoints(kernel_device):
    model = small_decoder(kernel_device)
    model.gradient_checkpointing_enable()
    adapt(model).merge_and_unload()
    decode(model)
    assert hf_w8a8.summary(model).graphs == "1 captured"


def test_an_image_prompts_graph_follows_too(kernel_device, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_w8a8.graphs.cache.BUCKET", 8)
    model = decoders.pair(model=internlm.load(internlm.write(tmp_path / "vl", "vl")), device=kernel_device)[0]
    inputs = {"inputs_embeds": torch.randn(1, 3, 64), "im_mask": torch.tensor([[False, True, False]])}
    inputs = {name: tensor.to(kernel_device) for name, tensor in inputs.items()}
    decoders.generate(model, inputs, tokens=1)
    changed = Watch(model, lambda each: decoders.generate(each, inputs, tokens=1).logits[0])
    assert hf_w8a8.summary(model).prompt_graphs == "1 captured"
    adapted = adapt(model, SIZE, target_modules=["feed_forward.w2"])
    changed()
    disturb(adapted, seed=2, size=SIZE).merge_and_unload()
    changed()
    assert hf_w8a8.summary(model).prompt_graphs == "1 captured"


@pytest.mark.parametrize("target", ["experts.down_proj", "gate.weight"])
def test_a_mixtures_graph_follows_its_experts_and_its_router(target, kernel_device):
    model = decoders.pair(model=decoders.build("mixtral", num_hidden_layers=1), device=kernel_device)[0]
    changed = Watch(model, decode)
    assert hf_w8a8.summary(model).graphs == "1 captured"
    adapted = adapt(model, 2 * SIZE, target_modules=[], target_parameters=[target])
    changed()
    disturb(adapted, seed=2, size=2 * SIZE).merge_and_unload()
    changed()
    assert (hf_w8a8.summary(model).fusion, hf_w8a8.summary(model).graphs) == ("1 of 1", "1 captured")


@pytest.mark.parametrize("method", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_learned_prompts_reach_every_step(method, kernel_device):
    model = small_decoder(kernel_device)
    without = decode(model)
    adapted = peft.get_peft_model(model, method(num_virtual_tokens=3, task_type="CAUSAL_LM")).eval()
    switch_off(plain := copy.deepcopy(adapted))
    assert relative_error(decode(adapted), decode(plain)) < 0.02 < 0.06 < relative_error(without, decode(plain))


def test_a_towers_graph_follows_too(kernel_device):
    tower = towers.pair("clip", kernel_device)[0]
    inputs = towers.inputs(tower, count=1)
    tower(**inputs)
    changed = Watch(tower, lambda each: each(**inputs)[0])
    assert hf_w8a8.summary(tower).tower_graphs == "1 captured"
    adapted = disturb(peft.get_peft_model(tower, config(target_modules=["fc2"])), size=SIZE).eval()
    changed()
    disturb(adapted, seed=2, size=SIZE).merge_and_unload()
    changed()
    assert hf_w8a8.summary(tower).tower_graphs == "1 captured"
