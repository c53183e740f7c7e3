"""The result of `check` as text."""

import shlex
from collections.abc import Callable, Mapping
from typing import Any

from hf_w8a8.quantizer.summary import _size

_COLUMNS = {"float": "float", "int8": "INT8", "mixed": "mixed"}
_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "kl": ("KL from float, nats", "{:.3g}".format),
    "perplexity": ("Perplexity", "{:.5g}".format),
    "top1_agreement": ("Same top token", "{:.1%}".format),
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
_WORST, _BAR = 8, 30


def as_text(result: Mapping[str, Any]) -> str:
    unit = "tokens" if "tokens" in result else "passages"
    heading = f"{result['model']}: {result[unit]} {unit}, {result['dtype']} on {result['device']}"
    parts = [[heading], _table(result)]
    if result.get("layers"):
        parts += [_worst_layers(result), _advice(result)]
    if result.get("plot"):
        parts.append([f"Plot: {result['plot']}"])
    return "\n\n".join("\n".join(lines) for lines in parts)


def _table(result: Mapping[str, Any]) -> list[str]:
    columns = {title: result[key] for key, title in _COLUMNS.items() if result.get(key)}
    rows = {"": list(columns)}
    for key, (title, show) in _ROWS.items():
        if all(column.get(key) is not None for column in columns.values()):
            rows[title] = [show(column[key]) for column in columns.values()]
    return [f"{title:<20}" + "".join(f"{cell:>12}" for cell in cells) for title, cells in rows.items()]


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
