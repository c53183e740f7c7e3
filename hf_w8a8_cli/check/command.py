"""`hf-w8a8 check`: float against INT8 on the user's own text and machine."""

import dataclasses
import gc
import os
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from hf_w8a8.calibration.samples import token_ids
from hf_w8a8.config import W8A8Config
from hf_w8a8.quantizer import card
from hf_w8a8_cli import inputs, loading
from hf_w8a8_cli.check import embeddings, pictures
from hf_w8a8_cli.check import plot as plotting
from hf_w8a8_cli.check.cost import cost_of
from hf_w8a8_cli.check.layers import layer_errors, worth_leaving_in_float
from hf_w8a8_cli.check.predictions import FloatRecord, Sample, Tally
from hf_w8a8_cli.check.report import as_text, for_a_card
from hf_w8a8_cli.check.verdict import LEAST_TO_ADVISE, verdict
from hf_w8a8_cli.commands import LEAST_TOKENS, Check
from hf_w8a8_cli.console import progress, reporting
from hf_w8a8_cli.texts import read_text

_OUR_TEXT = Path(__file__).with_name("sample.txt")  # written by a language model
_CHARACTERS_PER_TOKEN = 64  # generous: it only spares us the rest of a large data set


check = Check  # the command as a function


def run(given: Check) -> None:
    with reporting(given.as_json) as output:
        config, placement = loading.make_config(given), loading.placement(given)
        passage = read_text(given.text or _OUR_TEXT, given.text_column, given.tokens * _CHARACTERS_PER_TOKEN)
        by_layer = given.layers and given.original is None
        picture = _checked_plot(given.plot) if by_layer and not given.no_plot else None
        source, saved = _checkpoints(given, config)
        result: dict[str, Any] = {"model": given.model, "text": given.text}
        if source.embeds and not given.image:
            passages = embeddings.passages_of(source, passage, given.tokens, given.window)
            result |= embeddings.measure(source, saved or config, passages, **placement)
        else:
            prompts = pictures.prompts_for(source, given.image or [])
            windows = _windows(source, passage, given.tokens, given.window)

            def load(each: W8A8Config | None) -> Any:
                return (saved if saved and each else source).load(each, **placement)

            result |= _measure(load, config, windows, prompts, by_layer) | {"plot": picture}
        if result.get("plot") and picture:
            title = f"{given.model}: KL {result['int8']['kl']:.3g} with all these layers in INT8"
            plotting.draw(result["layers"], result["worth_leaving_in_float"], title, picture)
        layers = {"layers": list(map(dataclasses.asdict, result["layers"]))} if "layers" in result else {}
        output.result(result | layers, as_text(result))
        if saved and given.to_card:
            card.add_figures(Path(saved.name), for_a_card(result))


def _checkpoints(given: Check, config: W8A8Config) -> tuple[inputs.Checkpoint, inputs.Checkpoint | None]:
    """The float one, and the saved INT8 one if that is what is checked."""
    source = inputs.Checkpoint(given.model, given.revision, given.trust_remote_code)
    saved = None if given.original is None else source
    if saved and given.original is not None:
        if not inputs.is_quantized(saved.config):
            raise ValueError(f"With --original, MODEL must be a checkpoint in INT8, unlike {given.model}.")
        if config != W8A8Config():
            raise ValueError("A saved checkpoint is checked as it is. Leave out the options for quantizing.")
        source = inputs.Checkpoint(given.original, None, given.trust_remote_code)
        kinds = {(each.config.model_type, each.config.get_text_config().vocab_size) for each in (source, saved)}
        if len(kinds) > 1:
            raise ValueError(f"{given.model} is another kind of model than {given.original}, or has other tokens.")
    if not source.embeds:
        source.check_generates("or an embedding model, ")
    if inputs.is_quantized(source.config):
        name = given.original or given.model
        raise ValueError(f"{name} is already quantized. Name its float model with --original, or pass that alone.")
    if given.to_card and not (saved and os.path.isdir(saved.name) and os.access(saved.name, os.W_OK)):
        raise ValueError("--to-card needs the folder of a checkpoint in INT8, which can be written, and --original.")
    return source, saved


def _measure(
    load: Callable[[W8A8Config | None], Any],
    config: W8A8Config,
    windows: list[torch.Tensor],
    prompts: list[Any],
    by_layer: bool,
) -> dict[str, Any]:
    """Holds one model at a time."""

    def column(model: Any, tally: Tally, of_pictures: Tally | None) -> dict[str, Any]:
        figures = {"kl": tally.kl, "perplexity": tally.perplexity(record.tally), "top1_agreement": tally.top1_agreement}
        if of_pictures:
            figures |= {"picture_kl": of_pictures.kl, "picture_top1_agreement": of_pictures.top1_agreement}
        errors = {f"{name}_error": each.error for name, each in figures.items()}
        quality = {name: each.mean for name, each in figures.items()} | errors
        return quality | dataclasses.asdict(cost_of(model, windows[0]))

    def int8_column(config: W8A8Config, title: str) -> tuple[Tally, dict[str, Any]]:
        gc.collect()  # models have cycles, which would keep the last one in memory
        model = load(config)
        tally = record.compare(model, progress(samples, title))
        return tally, column(model, tally, picture_record.compare(model, descriptions) if picture_record else None)

    original, samples = load(None), list(map(Sample, windows))
    record = FloatRecord(original, progress(samples, "Float"))
    descriptions = [pictures.described(original, prompt) for prompt in prompts]
    picture_record = FloatRecord(original, descriptions) if prompts else None
    devices, tokens = sorted({str(parameter.device) for parameter in original.parameters()}), record.tally.tokens
    result: dict[str, Any] = {"device": ", ".join(devices), "dtype": str(original.dtype).removeprefix("torch.")}
    result |= {"tokens": tokens, "pictures": len(prompts)}
    result["float"] = column(original, record.tally, picture_record.tally if picture_record else None)
    errors = layer_errors(original, config, progress(windows, "Error by layer")) if by_layer else []
    del original

    tally, result["int8"] = int8_column(config, "INT8")
    candidates, suggested, result["mixed"] = worth_leaving_in_float(errors), [], None
    if candidates and tokens >= LEAST_TO_ADVISE:
        mixed = config._fresh_copy()
        mixed.modules_to_not_convert += candidates
        of_mixed, figures = int8_column(mixed, "Mixed")
        if of_mixed.is_closer_than(tally):
            suggested, result["mixed"] = candidates, figures
    return result | {
        "verdict": verdict(tally.kl, tokens),
        "worth_leaving_in_float": suggested,
        "modules_to_not_convert": config.modules_to_not_convert + suggested,
        "layers": errors,
    }


def _windows(source: inputs.Checkpoint, text: str, most: int, width: int) -> list[torch.Tensor]:
    """Each begins with the first token that the tokenizer gives every text, if it has one."""
    tokenizer, config = source.tokenizer(), source.config.get_text_config()
    ids = list(islice(token_ids(tokenizer, text), most))
    if len(ids) < LEAST_TOKENS:
        raise ValueError(f"The text has {len(ids)} tokens, and check needs {LEAST_TOKENS}. A few pages are best.")
    if max(ids) >= config.vocab_size:
        raise ValueError(f"The tokenizer gives token {max(ids)}, but the model knows only {config.vocab_size}.")
    start = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    step = min(width, source.context_length or width) - len(start)
    return [torch.tensor(start + ids[first : first + step]) for first in range(0, len(ids), step)]


def _checked_plot(path: Path) -> Path:
    """Before the long work, not after it."""
    path = path.expanduser()
    if path.suffix.lower() not in plotting.SUFFIXES:
        raise ValueError(f"The plot's name must end in {' or '.join(plotting.SUFFIXES)}, unlike {path}.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise OSError(f"Cannot write {path}. Pass another place to --plot, or --no-plot.")
    return path
