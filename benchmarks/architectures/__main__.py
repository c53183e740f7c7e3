"""Tries each of transformers' architectures at a tiny size against its float model. Fails if any is wrong."""

import argparse
import dataclasses
import json
import re
from collections import Counter
from pathlib import Path

import torch

from benchmarks.architectures import workers
from benchmarks.architectures.catalog import cases
from benchmarks.architectures.trial import MATCHES, WRONG, Result


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="regular expression for names such as causal/llama")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=180, help="seconds for one architecture")
    parser.add_argument("--results", type=Path, help="JSON lines to add to; architectures that it holds are skipped")
    parser.add_argument("--again", action="store_true", help="do not skip them")
    options = parser.parse_args()

    chosen = {name: case for name, case in cases().items() if re.search(options.pattern, name)}
    if not chosen:
        parser.error(f"no architecture's name matches {options.pattern!r}")
    lines = options.results.read_text().splitlines() if options.results and options.results.exists() else []
    done = {result.name: result for result in (Result(**json.loads(line)) for line in lines)}
    pending = [case for name, case in chosen.items() if options.again or name not in done]
    dtype = getattr(torch, options.dtype)
    for result in workers.results(pending, options.workers, options.timeout, options.device, dtype):
        done[result.name] = result
        print(_line(result), flush=True)
        if options.results:
            with options.results.open("a") as file:
                print(json.dumps(dataclasses.asdict(result)), file=file)

    results = [done[name] for name in chosen]
    wrong = [result for result in results if result.outcome == WRONG]
    print("", *map(_line, wrong), dict(Counter(result.outcome for result in results)), sep="\n")
    if options.device != "cpu":
        print("CUDA graphs:", dict(Counter(result.graphs for result in results if result.graphs)))
    return 1 if wrong else 0


def _line(result: Result) -> str:
    detail = result.detail + (f" [{result.where}]" if result.where else "")
    if result.outcome == MATCHES:
        detail = f"error {result.error:.3f}, {result.share:.0%} INT8, {result.reached:.0%} of it ran"
        detail += ", fused" * result.fused + (f", generation {result.generation}" if result.generation else "")
    return f"{result.name:<40} {result.outcome:<8} {result.seconds:5.1f} s  {detail}"


if __name__ == "__main__":
    raise SystemExit(main())
