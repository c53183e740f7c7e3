"""On an untested release of transformers, our ways into `generate` and its engine must first give what its own do."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from transformers import GenerationConfig, PreTrainedModel

from hf_w8a8.compat.hooks import has_global_hooks, has_hooks
from hf_w8a8.compat.known_code import is_known
from hf_w8a8.compat.releases import is_tested, on_this_release
from hf_w8a8.fallback import Fallback, describe_error
from hf_w8a8.graphs.cache import graphs_of

# Of the logits' spread. Rounding in another order moves them by up to 0.15 of it, and a wrong cache by 1 or more.
TOLERANCE = 0.4
_TOKENS = 4
# It is given a twin of the model, and gives the fast path's errors and the logits of transformers.
Trial = Callable[[Any], tuple[torch.Tensor, torch.Tensor]]


def why_refused(model: PreTrainedModel, path: str, trial: Trial) -> str | None:
    """The verdict lasts until the model is moved."""
    if is_tested():
        return None
    if path not in (verdicts := graphs_of(model).trials):
        try:
            if has_global_hooks() or any(module.training or has_hooks(module) for module in model.modules()):
                return on_this_release("it needs a trial run, which hooks and training mode rule out")
            if not all(is_known(type(module).forward, ("peft.",)) for module in model.modules()):
                return on_this_release("it needs a trial run, which a module with unknown code would see")
        except Fallback as obstacle:
            return str(obstacle)
        finding = _hold(model, path, trial)
        verdicts[path] = finding and on_this_release(finding)
    return verdicts[path]


def _hold(model: PreTrainedModel, path: str, trial: Trial) -> str | None:
    # The twin shares the layers. Its settings and graphs are its own.
    twin = copy.copy(model)
    twin.generation_config = GenerationConfig(max_new_tokens=_TOKENS, do_sample=False, pad_token_id=0)
    graphs_of(twin).trials[path] = None
    try:
        with leaving_no_state(model), torch.no_grad():
            errors, expected = trial(twin)
            agree = errors.square().mean().sqrt() <= TOLERANCE * expected.std(-1).mean()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"its trial run raised {describe_error(error)}"
    return None if agree else "its trial run gave other logits than transformers"


@contextlib.contextmanager
def leaving_no_state(model: PreTrainedModel) -> Iterator[None]:
    """Qwen2-VL, for one, keeps the offsets of the last prompt's positions for the call that continues it."""
    kept = [(vars(module), dict(vars(module)), dict(module._buffers)) for module in model.modules()]
    try:
        yield
    finally:
        for state, before, buffers in kept:
            state.update({name: value for name, value in before.items() if not name.startswith("_")})
            state["_buffers"].update(buffers)


def _prompts(model: PreTrainedModel) -> torch.Tensor:
    """Special tokens, such as an image's, are at either end of a vocabulary."""
    size = model.get_input_embeddings().num_embeddings
    return torch.arange(16, device=model.device).view(2, 8) * max(size // 64, 1) + size // 4


def generate_both_ways(model: Any, without_ours: Callable[[Any], Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """A padded batch. The next token is forced, so that a tie cannot part the two runs."""
    ids = _prompts(model)
    mask = (ids > ids[0, 1]).long()  # the ids rise
    options = {"sequence_bias": [[[int(ids[0, 4])], 1e4]], "output_logits": True, "return_dict_in_generate": True}

    def run() -> torch.Tensor:
        return torch.stack(model.generate(input_ids=ids, attention_mask=mask, **options).logits).float()

    with without_ours(model):
        expected = run()
    errors = run() - expected
    return errors - errors.mean(-1, keepdim=True), expected


def batch_both_ways(model: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The engine tells only the chosen tokens' log-probabilities. They are compared with those of a plain pass."""
    prompts = [row[:length] for row, length in zip(_prompts(model).tolist(), (8, 5), strict=True)]
    options = transformers.ContinuousBatchingConfig(
        num_blocks=8, max_batch_tokens=32, return_logprobs=True, use_cuda_graph=False
    )
    vars(model).pop("_cached_continuous_batching_manager", None)
    model.generation_config.eos_token_id = -1
    results = model.generate_batch(prompts, model.generation_config, options, progress_bar=False)
    errors, plain = [], []
    for prompt, result in zip(prompts, results.values(), strict=True):
        if result.error or len(result.generated_tokens) != _TOKENS:
            raise RuntimeError(result.error or "a request ended early")
        ids = torch.tensor([prompt + result.generated_tokens], device=model.device)
        scores = model(input_ids=ids[:, :-1], use_cache=False).logits[0, -_TOKENS:].float().log_softmax(-1)
        chosen = scores.gather(1, ids[0, -_TOKENS:, None])
        # A token that is not the plain pass's best counts as well as a wrong probability.
        errors.append((chosen.new_tensor(result.logprobs)[:, None] - chosen).abs() + scores.amax(1, True) - chosen)
        plain.append(scores)
    return torch.cat(errors), torch.cat(plain)
