"""The result of `check` as text."""

import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hf_w8a8.quantizer.summary import _size
from hf_w8a8_cli.check.verdict import LEAST_TO_ADVISE

_COLUMNS = {"float": "float", "int8": "INT8", "mixed": "mixed"}
_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "kl": ("KL from float, nats", "{:.3g}".format),
    "perplexity": ("Perplexity", "{:.5g}".format),
    "top1_agreement": ("Same top token", "{:.1%}".format),
    "picture_kl": ("KL on pictures", "{:.3g}".format),
    "picture_top1_agreement": ("Same top token there", "{:.1%}".format),
    "mean_cosine": ("Cosine with float", "{:.5f}".format),
    "worst_cosine": ("Its lowest", "{:.5f}".format),
    "nearest_agreement": ("Same nearest passage", "{:.1%}".format),
    "passages_per_second": ("Batches, passages/s", "{:,.1f}".format),
    "query_milliseconds": ("One query, ms", "{:,.1f}".format),
    "prefill_tokens_per_second": ("Prefill, tokens/s", "{:,.0f}".format),
    "decode_tokens_per_second": ("Decode, tokens/s", "{:,.1f}".format),
    "weight_bytes": ("Weights", _size),
    "peak_gpu_bytes": ("Peak GPU memory", _size),
}
_QUALITY = list(_ROWS)[: list(_ROWS).index("passages_per_second")]
_WORST, _BAR = 8, 30


def as_text(result: Mapping[str, Any]) -> str:
    lines = [f"{title:<20}" + "".join(f"{cell:>22}" for cell in cells) for title, cells in _rows(result).items()]
    parts = [[f"{result['model']}: {_setting(result)}"], lines]
    if "verdict" in result:
        parts.append([f"Verdict on the text: {result['verdict']}. +/- is a standard error."])
    if result.get("layers") and result["tokens"] >= LEAST_TO_ADVISE:
        parts += [_worst_layers(result), _advice(result)]
    if result.get("plot"):
        parts.append([f"Plot: {result['plot']}"])
    return "\n\n".join("\n".join(lines) for lines in parts)


def for_a_card(result: Mapping[str, Any]) -> str:
    """It holds no text of the user's. Speeds belong to one machine, and are left out."""
    header, *rows = (f"| {' | '.join([title, *cells])} |" for title, cells in _rows(result, _QUALITY).items())
    verdict = f" Verdict: {result['verdict']}." if "verdict" in result else ""
    lines = "## Accuracy", "", f"`hf-w8a8 check` on {_setting(result)}. +/- is a standard error.{verdict}", ""
    return "\n".join([*lines, header, "|---|--:|--:|", *rows])


def _setting(result: Mapping[str, Any]) -> str:
    unit = "tokens" if "tokens" in result else "passages"
    text = "" if result["text"] else " of the built-in text"
    pictures = f" and {count} picture{'s' * (count > 1)}" if (count := result.get("pictures")) else ""
    return f"{result[unit]} {unit}{text}{pictures}, {result['dtype']} on {result['device']}"


def _rows(result: Mapping[str, Any], keys: Iterable[str] = _ROWS) -> dict[str, list[str]]:
    columns = {title: result[key] for key, title in _COLUMNS.items() if result.get(key)}
    rows = {"": list(columns)}
    for key in keys:
        if all(column.get(key) is not None for column in columns.values()):
            rows[_ROWS[key][0]] = [_cell(key, column, title != "float") for title, column in columns.items()]
    return rows


def _cell(key: str, column: Mapping[str, Any], with_error: bool) -> str:
    show, error = _ROWS[key][1], column.get(f"{key}_error")
    if not (with_error and error):
        return show(column[key])
    return f"{show(column[key])} +/- {show(error) if 'agreement' in key else format(error, '.1g')}"


def _worst_layers(result: Mapping[str, Any]) -> list[str]:
    total = sum(error.kl for error in result["layers"]) or 1
    worst = sorted(result["layers"], key=lambda error: -error.kl)[:_WORST]
    width, longest = max(len(error.name) for error in worst), worst[0].kl or 1
    bars = [f"  {e.name:<{width}} {e.kl / total:>6.1%} {'#' * round(_BAR * e.kl / longest)}".rstrip() for e in worst]
    return [f"Largest shares of the estimated error, among {len(result['layers'])} layers:", *bars]


def _advice(result: Mapping[str, Any]) -> list[str]:
    names, count = result["modules_to_not_convert"], len(result["worth_leaving_in_float"])
    if not count:
        return ["No layer causes enough of the error to be worth leaving in float."]
    return [
        f'The column "mixed" leaves {count} more layer{"s" * (count > 1)} in float. To get it, pass',
        f"  --keep-float {shlex.quote(','.join(names))}",
        "or give W8A8Config",
        f"  modules_to_not_convert={names!r}",
    ]
