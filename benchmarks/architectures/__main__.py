"""Tries each of transformers' architectures at a tiny size against its float model. Fails if any is wrong."""

import argparse
import re
from collections import Counter
from pathlib import Path

import torch
import transformers

from benchmarks.architectures import workers
from benchmarks.architectures.catalog import cases
from benchmarks.architectures.result import WRONG, append, read


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="regular expression for names such as causal/llama")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=180, help="seconds for one architecture")
    parser.add_argument("--memory", type=float, default=6, help="GiB of host memory for one worker")
    parser.add_argument("--results", type=Path, help="JSON lines to add to; architectures that it holds are skipped")
    parser.add_argument("--again", action="store_true", help="do not skip them")
    options = parser.parse_args()

    chosen = {name: case for name, case in cases().items() if re.search(options.pattern, name)}
    if not chosen:
        parser.error(f"no architecture's name matches {options.pattern!r}")
    done = read(options.results) if options.results else {}
    pending = [case for name, case in chosen.items() if options.again or name not in done]
    dtype, limits = getattr(torch, options.dtype), workers.Limits(options.timeout, options.memory)
    run = f"transformers {transformers.__version__}, torch {torch.__version__}, {options.device}, {options.dtype}"
    for result in workers.results(pending, options.workers, limits, options.device, dtype):
        done[result.name], result.run = result, run
        print(result, flush=True)
        if options.results:
            append(options.results, result)

    results = [done[name] for name in chosen]
    wrong = [result for result in results if result.outcome == WRONG]
    print("", *wrong, dict(Counter(result.outcome for result in results)), sep="\n")
    if options.device != "cpu":
        print("CUDA graphs:", dict(Counter(result.graphs for result in results if result.graphs)))
    return 1 if wrong else 0


if __name__ == "__main__":
    raise SystemExit(main())
