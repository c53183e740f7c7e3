"""The parts of transformers that we use beyond its quantizer interface. A failure here names what moved."""

import inspect
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from transformers import (
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    DynamicCache,
    GenerationMixin,
    OPTConfig,
    PreTrainedModel,
    conversion_mapping,
    core_model_loading,
)
from transformers.generation import utils
from transformers.quantizers import AutoHfQuantizer

from hf_w8a8.attention.int8_module import _with_cached
from hf_w8a8.compat import private
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.compat.hooks import recorded_outputs
from hf_w8a8.kv_cache.cache import GrowingCache
from tests.support import decoders, models, towers


@pytest.mark.parametrize(
    ("function", "leading_parameters"),
    [
        (
            core_model_loading.rename_source_key,
            ["source_key", "weight_renamings", "weight_converters"],
        ),
        (core_model_loading.WeightTransform.rename_source_key, ["self", "source_key"]),
        (core_model_loading.WeightTransform.reverse_transform, ["self"]),
        (conversion_mapping.get_model_conversion_mapping, ["model", "key_mapping", "hf_quantizer", "add_legacy"]),
        (PreTrainedModel._load_pretrained_model, ["model", "state_dict", "checkpoint_files"]),
        (GenerationMixin.adjust_generation_fn, ["self", "generation_config"]),
        (PreTrainedModel._get_dtype_plan, ["self", "dtype"]),
        (GenerationMixin._prepare_generation_config, ["self", "generation_config"]),
        (GenerationMixin._prepare_special_tokens, ["self", "generation_config", "kwargs_has_attention_mask", "device"]),
        (GenerationMixin._assisted_decoding, ["self", "input_ids", "logits_processor", "stopping_criteria"]),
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


def test_every_private_name_is_there():
    assert private.ABSENT == []


def test_from_pretrained_asks_the_function_that_we_wrap(load, tmp_path):
    load().save_pretrained(tmp_path)
    merge = mock.Mock(side_effect=LookupError)
    with mock.patch.object(AutoHfQuantizer, "merge_quantization_configs", merge), pytest.raises(LookupError):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    saved, passed = merge.call_args.args
    assert "hf_w8a8" in saved and passed is None


def test_transformers_loop_reaches_our_step_and_asks_about_the_stop_check():
    model, cache = models.build(), GrowingCache()
    step = mock.Mock(side_effect=model.__call__)
    model._valid_auto_compile_criteria, model.get_compiled_call = lambda *_: True, lambda _: step
    with mock.patch.object(utils.DeferredStopCheck, "is_supported", return_value=False) as is_supported:
        model.generate(models.ids(1, 5), max_new_tokens=3, min_new_tokens=3, **{CACHE: cache})
    assert [call.kwargs["input_ids"].shape for call in step.call_args_list] == [(1, 1)] * 2
    assert all(call.kwargs[CACHE] is cache for call in step.call_args_list)
    arguments = is_supported.call_args
    for cache.defers_stop_check in (False, True):
        assert utils.DeferredStopCheck.is_supported(*arguments.args, **arguments.kwargs) is cache.defers_stop_check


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
    model, options = (
        models.build(),
        ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16, max_blocks_per_request=0),
    )
    manager = model.init_continuous_batching(continuous_batching_config=options)
    manager._original_attn_impl, manager.warmed_up, manager.warmup = "eager", True, pytest.fail
    model.init_continuous_batching = lambda **_: manager
    with model.continuous_batching_context_manager(persistent_manager=True):
        assert manager.continuous_batching_config.max_blocks_per_request == 0
    assert model._cached_continuous_batching_manager is manager and model.config._attn_implementation == "eager"


@pytest.mark.parametrize("is_quantized", [False, True])
def test_our_hooks_on_torch_make_no_compiled_model_compile_again(is_quantized):
    model, counter = decoders.pair()[0] if is_quantized else decoders.build(), CompileCounter()
    torch.compiler.reset()
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    with torch.no_grad():
        for _ in range(3):
            compiled(torch.ones(1, 4, dtype=torch.long), use_cache=False)
            torch.nn.Linear(1, 1)
    assert counter.frame_count == 1
