"""The plot of error by layer."""

import re
from collections import defaultdict
from pathlib import Path

from hf_w8a8_cli.check.layers import LayerError

SUFFIXES = (".png", ".svg", ".pdf")
_BLOCK = re.compile(r"(?:^|\.)(\d+)\.")
_MARKERS = "osD^v<>PXp"
_MOST_TICKS = 16


def draw(errors: list[LayerError], suggested: list[str], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and no other command needs it

    figure = Figure(figsize=(12, 5.5), dpi=130, layout="constrained")
    axes = figure.subplots()
    kinds: dict[str, list[int]] = defaultdict(list)
    blocks: dict[str, list[int]] = defaultdict(list)
    for place, error in enumerate(errors):
        kinds[_BLOCK.split(error.name)[-1]].append(place)
        if block := _BLOCK.search(error.name):
            blocks[block[1]].append(place)
    for index, (kind, places) in enumerate(kinds.items()):
        heights = [errors[place].kl for place in places]
        axes.scatter(places, heights, s=22, marker=_MARKERS[index % len(_MARKERS)], label=kind, zorder=2)

    marked = [(place, error) for place, error in enumerate(errors) if error.name in suggested]
    for place, error in marked:
        axes.annotate(
            str(suggested.index(error.name) + 1), (place, error.kl), (8, 4), textcoords="offset points", weight="bold"
        )
    figure.legend(title="Layer", loc="outside right upper", frameon=False, alignment="left")
    if marked:
        places, heights = [place for place, _ in marked], [error.kl for _, error in marked]
        ring = axes.scatter(places, heights, s=130, facecolors="none", edgecolors="black")
        names = "\n".join(f"{rank}  {name}" for rank, name in enumerate(suggested, 1))
        figure.legend(
            [ring], [names], title="Worth leaving in float", loc="outside right lower", frameon=False, alignment="left"
        )

    ticks = list(blocks.items())[:: -(-len(blocks) // _MOST_TICKS) or 1]
    axes.set_xticks([sum(places) / len(places) for _, places in ticks], [block for block, _ in ticks])
    axes.set(xlabel="Block", ylabel="Estimated KL with this layer alone in INT8 (nats a token)", yscale="log")
    axes.set_title(title, loc="left", parse_math=False)
    axes.grid(axis="y", color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, format=path.suffix[1:].lower())
