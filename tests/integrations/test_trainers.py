"""Libraries that read a model's attributes in place of calling it."""

import copy
import pickle

import pytest
import torch

from hf_w8a8 import W8A8Config, quantize
from tests.support import models
from tests.support.lora import peft
from tests.support.oracle import relative_error
from tests.support.processes import torchrun


def logits_as(library, model):
    """What a fused loss computes, from a module of that library."""
    code = "def logits(model, ids): return model.model(ids)[0] @ model.get_output_embeddings().weight.to(model.dtype).T"
    exec(code, namespace := {"__name__": f"{library}.losses"})
    return namespace["logits"](model, models.text()["input_ids"])


@pytest.mark.parametrize("family", ["llama", "tied_qwen2"])
@pytest.mark.parametrize("library", ["trl", "liger_kernel"])
def test_a_fused_loss_sees_the_float_weight_of_an_int8_head(library, family):
    model = quantize(models.build(family), W8A8Config(quantize_lm_head=True))
    for each in (model, copy.deepcopy(model).bfloat16(), pickle.loads(pickle.dumps(model))):
        assert relative_error(logits_as(library, each), models.run(model)) < 0.03
        assert each.lm_head.weight.dtype == torch.int8
    model.lm_head.weight_scale.mul_(2)
    assert relative_error(logits_as(library, model), models.run(model)) < 0.03


def test_preparing_for_kbit_training_turns_checkpointing_on(load):
    assert peft.prepare_model_for_kbit_training(load()).is_gradient_checkpointing
    assert not peft.prepare_model_for_kbit_training(load(), use_gradient_checkpointing=False).is_gradient_checkpointing
    assert not load().is_loaded_in_8bit  # accelerate would refuse to train it on a CPU


@pytest.mark.subprocess
def test_lora_learns_the_same_under_ddp_and_fsdp2():
    printed = torchrun(2, "tests.integrations.data_parallel_cases")
    assert printed.count("replicated passed") == printed.count("sharded passed") == 2
