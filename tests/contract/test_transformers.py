"""The parts of transformers that we use beyond its quantizer interface. A failure here names what moved."""

import inspect

import pytest
import torch
from transformers import (
    ContinuousBatchingConfig,
    DynamicCache,
    GenerationMixin,
    LlamaConfig,
    OPTConfig,
    PreTrainedModel,
    conversion_mapping,
    core_model_loading,
    modeling_utils,
)
from transformers.generation import utils
from transformers.generation.continuous_batching import continuous_api

from hf_w8a8.fusion.int8_attention import _with_cached
from hf_w8a8.interception import recorded_outputs
from tests.support import towers


@pytest.mark.parametrize(
    ("function", "leading_parameters"),
    [
        (
            core_model_loading.rename_source_key,
            ["source_key", "weight_renamings", "weight_converters", "base_model_prefix", "meta_state_dict"],
        ),
        (core_model_loading.WeightTransform.rename_source_key, ["self", "source_key"]),
        (core_model_loading.WeightTransform.reverse_transform, ["self"]),
        (conversion_mapping.get_model_conversion_mapping, ["model", "key_mapping", "hf_quantizer", "add_legacy"]),
        (modeling_utils.load_state_dict, ["checkpoint_file", "map_location"]),
        (PreTrainedModel._load_pretrained_model, ["model", "state_dict", "checkpoint_files"]),
        (GenerationMixin.adjust_generation_fn, ["self", "generation_config"]),
        (PreTrainedModel._get_dtype_plan, ["self", "dtype"]),
        (GenerationMixin._prepare_cache_for_generation, ["self", "generation_config", "model_kwargs"]),
        (GenerationMixin._sample, ["self", "input_ids", "logits_processor", "stopping_criteria", "generation_config"]),
        (GenerationMixin._prefill, ["self", "input_ids", "generation_config", "model_kwargs", "is_first_iteration"]),
        (GenerationMixin._update_model_kwargs_for_generation, ["self", "outputs", "model_kwargs"]),
        (
            utils.DeferredStopCheck.__init__,
            ["self", "input_ids", "max_length", "cache", "cache_is_returned", "streamer"],
        ),
        (GenerationMixin._valid_auto_compile_criteria, ["self", "model_kwargs", "generation_config"]),
        (PreTrainedModel.get_compiled_call, ["self", "compile_config"]),
    ],
)
def test_signatures(function, leading_parameters):
    assert list(inspect.signature(function).parameters)[: len(leading_parameters)] == leading_parameters


def test_the_function_that_we_wrap():
    from transformers.quantizers import auto

    assert "def merge_quantization_configs(\n        cls,\n        quantization_config" in inspect.getsource(auto)
    assert "AutoHfQuantizer.merge_quantization_configs(" in inspect.getsource(auto.get_hf_quantizer)


def test_how_the_loop_reaches_our_step_and_our_stop_check():
    source = inspect.getsource(GenerationMixin._sample)
    calls = "self._valid_auto_compile_criteria(", "self.get_compiled_call(", "DeferredStopCheck.is_supported("
    assert all(call in source for call in calls)
    stock = inspect.getclosurevars(utils.DeferredStopCheck.is_supported).nonlocals["for_others"]
    assert list(inspect.signature(stock).parameters)[:4] == ["device", "cache", "cache_is_returned", "is_assistant"]


def test_generation_options_in_a_models_config_are_still_found():
    config = LlamaConfig()
    assert config._get_generation_parameters() == {}
    config.temperature = 0.5
    assert config._get_generation_parameters() == {"temperature": 0.5}


def test_a_layer_can_see_which_outputs_are_being_recorded():
    tower, seen = towers.build("internvl"), []
    tower.encoder.layer[0].register_forward_pre_hook(lambda *_: seen.append(set(recorded_outputs())))
    tower.set_attn_implementation("eager")
    for options in ({}, {"output_attentions": True}):
        tower(**towers.inputs(tower), **options)
    assert seen == [set(), {"attentions"}]


def test_a_cache_layer_that_we_fill_ourselves_is_as_its_update_would_leave_it():
    ours, stock = (DynamicCache(config=OPTConfig(num_hidden_layers=1)) for _ in range(2))
    for tokens in (3, 1):
        keys, values = torch.randint(-127, 128, (2, 1, 2, tokens, 16), dtype=torch.int8)
        returned = _with_cached(ours, keys, values, 0)
        assert (returned[0] is keys) == (tokens == 3)  # only the prompt is taken without a copy
        torch.testing.assert_close(returned, stock.update(keys, values, 0))
        assert vars(ours.layers[0]).keys() == vars(stock.layers[0]).keys()
        for name, expected in vars(stock.layers[0]).items():
            actual = vars(ours.layers[0])[name]
            assert torch.equal(actual, expected) if torch.is_tensor(expected) else actual == expected, name


def test_what_we_set_on_a_batching_manager():
    source = inspect.getsource(continuous_api)
    uses = "self._original_attn_impl", "manager.warmed_up", "model._cached_continuous_batching_manager"
    assert [use for use in uses if use not in source] == []
    assert "max_blocks_per_request" in inspect.signature(ContinuousBatchingConfig).parameters
