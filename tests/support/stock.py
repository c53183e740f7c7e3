"""Loads checkpoints in a process that has not imported the package."""

import json

import torch

from tests.support.processes import python

LOAD = """
import json, sys, torch, transformers
results = {}
for name, (auto, folder, inputs) in torch.load(sys.argv[1]).items():
    try:
        with torch.no_grad():
            results[name] = getattr(transformers, auto).from_pretrained(folder)(**inputs)[0].tolist()
    except Exception as error:
        results[name] = f"{type(error).__name__}: {error}"
assert "hf_w8a8" not in sys.modules
print(json.dumps(results))
"""


def load_elsewhere(cases, folder, prelude=""):
    torch.save(cases, folder / "cases.pt")
    return json.loads(python("-c", prelude + LOAD, folder / "cases.pt").splitlines()[-1])
