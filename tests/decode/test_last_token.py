"""The last layer drops a prompt's other tokens only where nobody can see it."""

import pytest
import torch

from hf_w8a8.fusion.layer import FusedSteps
from hf_w8a8.fusion.proof import surrogates
from tests.support import decoders
from tests.support.decoders import assert_same, generate


@pytest.fixture
def lengths(monkeypatch):
    """Of each fused layer's result."""
    seen, run = [], FusedSteps._run

    def watched(*arguments):
        result = run(*arguments)
        if arguments[0]._ops is not surrogates.BACKEND.blocks:
            seen.append(result.shape[1])
        return result

    monkeypatch.setattr(FusedSteps, "_run", watched)
    return seen


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_moe", "granite", "cohere", "olmo2"])
def test_generate_finishes_the_last_token_alone(device, lengths, family, monkeypatch):
    monkeypatch.setattr("hf_w8a8.generation.long_prompts.takes", lambda inputs: False)
    monkeypatch.setattr("hf_w8a8.generation.forward.MAX_ROWS", 8)  # a shorter prompt is padded for a graph
    ours, plain = decoders.pair(family, device)
    assert_same(generate(ours, tokens=1), generate(plain, tokens=1))
    keeps_all = (family, device) == ("qwen3_moe", "cpu")  # its router would round otherwise on fewer rows
    assert lengths[-2:] == [9, 9 if keeps_all else 1]
    with torch.no_grad():
        assert ours(**decoders.prompt(ours)).logits.shape[1] == 9


@pytest.mark.parametrize("watched", ["model", "model.norm", "model.layers.1"])
def test_a_hook_sees_every_token(lengths, watched):
    ours, _ = decoders.pair()
    ours.get_submodule(watched).register_forward_hook(lambda *arguments: None)
    generate(ours, tokens=1)
    assert lengths == [9, 9]


@pytest.mark.parametrize("options", [{"output_hidden_states": True}, {"logits_to_keep": 0}], ids=str)
def test_other_outputs_keep_every_token(lengths, options):
    generate(decoders.pair()[0], tokens=1, **options)
    assert lengths == [9, 9]
