"""No fused block or captured graph skips an adapter. Without a GPU, the interpreter and a replay stand in."""

import copy
from importlib import import_module

import pytest
import torch

import hf_w8a8
from hf_w8a8.graphs.cache import graphs_of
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
    assert (hf_w8a8.summary(model).fusion, hf_w8a8.summary(model).graphs) == ("1 of 1", "1 captured")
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


def two_adapters(device, family="llama", dtype=torch.float32):
    model = decoders.pair(model=decoders.build(family, num_hidden_layers=1), device=device, dtype=dtype)[0]
    adapted = adapt(model, SIZE)
    adapted.add_adapter(
        "other", config(target_modules=["down_proj", "o_proj", "v_proj"], r=8, rank_pattern={"o_proj": 2})
    )
    return disturb(adapted, "other", seed=2, size=SIZE).eval()


def with_peft_alone(adapted):
    switch_off(plain := copy.deepcopy(adapted))
    return plain


def test_switching_back_needs_no_capture(kernel_device):
    adapted = two_adapters(kernel_device)
    changed = Watch(adapted, decode)
    (first,) = graphs_of(adapted.get_base_model()).captured.values()
    for names in (["other"], ["default", "other"], ["default"]):
        adapted.base_model.set_adapter(names)
        changed()
    assert first in graphs_of(adapted.get_base_model()).captured.values()
    assert (hf_w8a8.summary(adapted).fusion, hf_w8a8.summary(adapted).graphs) == ("1 of 1", "3 captured")


def test_a_switch_by_a_streamer_counts_from_the_next_step(kernel_device):
    class Switching(list):
        def put(self, tokens):
            self.append(tokens)
            if len(self) == 3:
                self.model.set_adapter("other")

        def end(self):
            pass

    adapted, results = two_adapters(kernel_device), []
    for model in (with_peft_alone(adapted), adapted):
        (streamer := Switching()).model = model
        inputs = {"input_ids": models.ids(1, 2).to(kernel_device), "sequence_bias": [[[7], 100.0]]}
        results.append(decoders.generate(model, inputs, 3, streamer=streamer))
    decoders.assert_same(*results, 0.03)


def test_each_sequence_of_a_batch_has_its_own_adapter(kernel_device):
    adapted = two_adapters(kernel_device)
    ids = models.ids(1, 2).repeat(3, 1).to(kernel_device)
    alone = {}
    for name in ("default", "other"):
        (plain := with_peft_alone(adapted)).set_adapter(name)
        alone[name] = decode(plain)
    with plain.disable_adapter():
        alone["__base__"] = decode(plain)
    for names in (["other", "__base__", "default"], ["default", "other", "__base__"]):
        result = decoders.generate(adapted, {"input_ids": ids}, 2, sequence_bias=[[[7], 100.0]], adapter_names=names)
        assert relative_error(result.logits[1], torch.cat([alone[name] for name in names])) < 0.02
    report = hf_w8a8.summary(adapted)
    assert (report.fusion, report.graphs, report.prompt_graphs) == ("1 of 1", "1 captured", "1 captured")
    with pytest.raises(ValueError, match="adapter_names"):
        adapted(input_ids=ids, adapter_names=["other"])
    with pytest.raises(ValueError, match="non-existing"):
        adapted(input_ids=ids, adapter_names=["none"] * 3)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "phi3"])
@pytest.mark.parametrize("tokens", [5, 40, 300])
def test_adapters_in_bf16_at_each_size_of_gemm(family, tokens):
    adapted, ids = two_adapters("cuda", family, torch.bfloat16), models.ids(1, tokens).cuda()
    adapted.base_model.set_adapter(["default", "other"] if tokens == 40 else ["default"])
    first, *later = (adapted(input_ids=ids).logits for _ in range(3))
    assert relative_error(first, with_peft_alone(adapted)(input_ids=ids).logits) < 0.04
    assert all(torch.equal(first, each) for each in later) and hf_w8a8.summary(adapted).prompt_graphs == "1 captured"


def test_dora_is_called_as_it_is_in_a_fused_layer():
    adapted = adapt(small_decoder("cpu"), SIZE, target_modules=["k_proj", "up_proj"], use_dora=True)
    assert relative_error(decode(adapted), decode(with_peft_alone(adapted))) < 0.01
    assert hf_w8a8.summary(adapted).fusion.startswith("1 of 1 (1 x self_attn.k_proj is called as it is")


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
    assert relative_error(changed.run(model), changed.last) < 0.02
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
    assert torch.equal(changed.run(tower), changed.last) and hf_w8a8.summary(tower).tower_graphs == "1 captured"
