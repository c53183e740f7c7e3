"""Writes docs/models.md from the results of sweeps: `python -m benchmarks.architectures.page WHOLE [OTHER ...]`."""

import argparse
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks.architectures.result import MATCHES, REFUSED, UNTESTED, WRONG, Result, read
from benchmarks.architectures.trial import STEPS, TOLERANCE

TITLES = {
    "causal": "Causal language models",
    "encoder": "Masked language models",
    "seq2seq": "Sequence to sequence",
    "image-text": "Image and text to text",
    "vision": "Vision",
    "backbone": "Vision backbones",
    "speech": "Speech",
    "base": "Other base models",
}
STRUCTURES = {"dense": "Dense", "mixture": "Mixtures of experts", "recurrent": "Recurrent or hybrid"}
OUTCOMES = MATCHES, REFUSED, UNTESTED, WRONG

INTRODUCTION = f"""# Supported models

Each architecture in transformers' Auto mappings is built tiny, with random weights, and compared with its float model.
This shows that the package handles a model's code. It says nothing of a trained model's
[accuracy](benchmarks.md#accuracy).

```sh
python -m benchmarks.architectures --results sweep.jsonl  # resumes; a pattern such as causal/llama picks some
python -m benchmarks.architectures.page sweep.jsonl > docs/models.md
```

The sweep also takes `--device`, `--dtype` and `--workers`. A model **matches** if all of this holds:

- Its output is within a relative distance of {TOLERANCE} of the float model's, also under
  `quantize_lm_head=True, rotate=False`. With damaged scales it is not, so the INT8 layers matter to it.
- Quantizing on load, `quantize`, and saving and reloading either one give the same tensors and the same output bits.
- None of its code that ran used an INT8 weight without calling the layer.
- If the float model generates, {STEPS} steps give its logits within that distance, with and without `kv_cache="int8"`.
  On a GPU, our loop must also give the tokens of transformers' own.

A **refused** model raises an error that names the cause. An **untested** one gave the sweep nothing to compare with.
"""

LEGEND = """Names are model types.

- **Bold**: every layer is [fused](generation.md#fused-blocks). *Italic*: some layers are. Others are not.
- °: a fused layer calls a part as it is, such as an attention, a mixture or a norm for which there is no kernel.
- A percentage is the share of the tiny model's linear and expert weights in INT8, where that is under half. `summary`
  says [why](usage.md#what-stays-float).
- †: a quarter or more of the INT8 layers did not run, such as an image tower, an audio tower or cross-attention.
- ‡: generation was not compared, because the sweep could not lead the float model through given tokens.
"""


def page(sweeps: list[list[Result]]) -> str:
    """The lists are those of the first sweep."""
    rows = [["Run", *map(str.capitalize, OUTCOMES)], ["---"] * (1 + len(OUTCOMES))]
    for results in sweeps:
        counts, runs = Counter(result.outcome for result in results), {result.run for result in results}
        kinds = sorted({result.name.partition("/")[0] for result in results})
        scope = [f"{' and '.join(kinds)} models alone"] if len(kinds) <= 2 else []
        rows.append(["; ".join(sorted(runs) + scope), *(str(counts[outcome]) for outcome in OUTCOMES)])
    parts = [INTRODUCTION, _table(rows)]
    parts += filter(None, map(_graph_share, sweeps))
    parts.append("The lists below come from the first run.\n")

    by_outcome = _grouped(sweeps[0], lambda result: result.outcome)
    parts += "## Models that match\n", _fusion_table(by_outcome[MATCHES]), LEGEND
    for kind, results in _grouped(by_outcome[MATCHES], lambda result: result.name.partition("/")[0]).items():
        parts += f"### {TITLES[kind]} ({len(results)})\n", _wrapped(", ".join(map(_entry, results)))
    for outcome, title in ((WRONG, "Wrong"), (REFUSED, "Refused"), (UNTESTED, "Untested")):
        if groups := _grouped(by_outcome[outcome], _cause):
            items = (f"- {cause}: {_model_types(results)}" for cause, results in sorted(groups.items()))
            parts += f"## {title}\n", "".join(_wrapped(item, "  ") for item in items)
    return "\n".join(parts)


def _graph_share(results: list[Result]) -> str | None:
    """Of a sweep on a GPU."""
    decoders = [each for each in results if each.name.startswith("causal/") and each.generation == MATCHES]
    without = [each for each in decoders if not re.match(r"\d+ captured", each.graphs or "")]
    if not (graphed := len(decoders) - len(without)):
        return None
    share = f"{graphed} of the {len(decoders)} causal models that generate ({graphed / len(decoders):.0%})"
    names = ", ".join(sorted(each.name.partition("/")[2] for each in without))
    release = decoders[0].run.partition(",")[0]
    return _wrapped(f"On {release}, {share} decode from a CUDA graph. These do not: {names}.")


def _grouped(results: Iterable[Result], key: Callable[[Result], str]) -> dict[str, list[Result]]:
    groups = defaultdict(list)
    for result in sorted(results, key=lambda result: (list(TITLES).index(result.name.partition("/")[0]), result.name)):
        groups[key(result)].append(result)
    return groups


def _entry(result: Result) -> str:
    name = result.name.partition("/")[2]
    marks = "†" * (result.reached <= 0.75) + "‡" * (result.generation not in (None, MATCHES))
    emphasis = "**" if result.fused_share == 1 else "*" if result.fused_share else ""
    marks = ("°" if _calls_a_part(result) else "") + marks
    return f"{emphasis}{name}{emphasis}{marks}" + (f" ({result.share:.0%})" if result.share < 0.5 else "")


def _calls_a_part(result: Result) -> bool:
    return "called as it is" in (result.fusion or "")


def _fusion_table(results: list[Result]) -> str:
    rows = [["Causal models", "All", "Fused in every layer", "Of those, with no part called as it is"], ["---"] * 4]
    for structure, group in _grouped((each for each in results if each.structure), lambda each: each.structure).items():
        fused = [each for each in group if each.fused_share == 1]
        whole = sum(not _calls_a_part(each) for each in fused)
        rows.append(
            [STRUCTURES[structure], str(len(group)), f"{len(fused)} ({len(fused) / len(group):.0%})", str(whole)]
        )
    return _table(rows[:2] + sorted(rows[2:]))


def _table(rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _cause(result: Result) -> str:
    if result.outcome == REFUSED:
        is_empty = "no nn.Linear" in result.detail
        return (
            "It has no linear layer" if is_empty else "All of its linear layers stay float, such as a lone classifier"
        )
    if library := re.search(r"requires the (\w+) library", result.detail):
        return f"It needs {library[1]}, which was not installed"
    if result.detail.startswith("transformers"):
        return result.detail
    if result.detail.startswith("building it"):
        return "The sweep could not build it at a tiny size"
    if result.detail.startswith("running it in float"):
        return (
            "It quantizes, saves and reloads to the same tensors, but the float model did not run on the sweep's inputs"
        )
    return result.detail[0].upper() + result.detail[1:]


def _model_types(results: list[Result]) -> str:
    return ", ".join(result.name for result in results)


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 120, subsequent_indent=indent, break_on_hyphens=False) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures.page", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="files that the sweep wrote")
    sweeps = [list(read(path).values()) for path in parser.parse_args().results]
    if not all(sweeps):
        parser.error("a file is missing or empty")
    print(page(sweeps), end="")
