"""Draws the README's chart from the JSON files of decode.py and generate.py. Needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

PANELS = {
    "Decoding, batch 1, prompt 512": "tokens/s, higher is better",
    "Decoding, batch 32, prompt 2048": "tokens/s, higher is better",
    "First token after a prompt of 4096 and a pause": "ms, lower is better",
}
VARIANTS = ("hf_w8a8, sampling", "hf_w8a8, INT8 head")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("docs/speed.svg"))
    arguments = parser.parse_args()
    results = {title: result for file in arguments.files for title, result in json.loads(file.read_bytes()).items()}

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10}
    figure, panels = plt.subplots(len(PANELS), figsize=(7.8, 5.6), layout="constrained")
    for panel, (title, unit) in zip(panels, PANELS.items(), strict=True):
        figures = {name: value for name, value in results[title]["figures"].items() if name not in VARIANTS}
        names = sorted(figures, key=figures.get, reverse=results[title]["unit"] == "ms")
        colors = ["#1f6feb" if name.startswith("hf_w8a8") else "#afb8c1" for name in names]
        panel.bar_label(panel.barh(names, [figures[name] for name in names], color=colors), fmt="%.0f", padding=3)
        panel.set_title(f"{title} ({unit})", loc="left", fontsize=10, fontweight="bold")
        panel.margins(x=0.1)
        panel.tick_params(bottom=False, labelbottom=False, left=False)
        panel.spines[:].set_visible(False)
    figure.suptitle("Llama-3-8B shape with random weights, one H100, plain generate()", fontsize=11)
    figure.savefig(arguments.out, metadata={"Date": None} if arguments.out.suffix == ".svg" else None)
