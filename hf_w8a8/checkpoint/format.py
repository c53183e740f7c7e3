"""The `quantization_config` entry of a saved model's config.json. docs/checkpoints.md describes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hf_w8a8.checkpoint.compressed_tensors import METHOD

FORMAT_VERSION = 4
MARKER = "hf_w8a8"
INSTALL = "pip install hf-w8a8"

# The stock loader validates this field against a list, so it fails and prints the sentence. It cuts one of over 48
# characters.
NEEDS_US = f"{INSTALL}, then import hf_w8a8"
# The engines do not read that field. Both validate this one, which we never read.
_STOPS_ALL = {"actorder": f"{NEEDS_US}, or write it for this engine with hf_w8a8.export"}
# SGLang alone fails on these: it takes the first for a string under any `--quantization`, and the second for a dict.
_STOPS_SGLANG = {key: ["SGLang would misread this model"] for key in ("quant_algo", "linear_fp8_config")}


@dataclass(frozen=True)
class Layout:
    """What a reader of the compressed-tensors format must be told about one quantized model."""

    float_layers: tuple[str, ...]
    # Those of "transformers", "vLLM" and "SGLang" that do not misread it. The entry makes the others fail.
    readers: frozenset[str]
    divisors: int = 0  # how many `input_divisor` tensors the files hold: nothing else would show that one was lost
    int8_experts: bool = False
    # Another tool's rotations: each size of block, with the layers' names in the files.
    rotations: tuple[tuple[int, tuple[str, ...]], ...] = ()
    int8_head: bool = False
    folded: bool = False  # whether the default's divisors are folded into other tensors


def is_ours(entry: Mapping[str, Any]) -> bool:
    return MARKER in entry


def needs_us(entry: Mapping[str, Any]) -> bool:
    """The first releases wrote another sentence, with the same import."""
    return "import hf_w8a8" in str(entry.get("quantization_status"))


def is_imported(entry: Mapping[str, Any]) -> bool:
    """Whether one of ours keeps static scales or rotations that another tool chose, which the options do not tell."""
    return isinstance(marker := entry.get(MARKER), Mapping) and bool(marker.get("imported"))


def is_folded(entry: Mapping[str, Any]) -> bool:
    return isinstance(marker := entry.get(MARKER), Mapping) and bool(marker.get("folded"))


def write_entry(options: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
    def scheme(strategy: str, dynamic: bool) -> dict[str, Any]:
        shared = {"num_bits": 8, "type": "int", "symmetric": True, "group_size": None}
        return shared | {"strategy": strategy, "dynamic": dynamic}

    is_static = options.get("activations") == "static"
    of_format: dict[str, Any] = {"format_version": FORMAT_VERSION}
    if layout.divisors:
        of_format["divisors"] = layout.divisors
    if layout.folded:
        of_format["folded"] = True
    if layout.rotations or (is_static and not options.get("calibration")):
        of_format["imported"] = True
    rotations = {f"rotation_{block}": _rotation(block, names, ()) for block, names in layout.rotations}
    if options["rotate"]:
        rotations = {"rotation": _rotation(64, ("Linear",), layout.float_layers)}
    return {
        "quant_method": METHOD,
        "format": "int-quantized",
        "quantization_status": "compressed" if "transformers" in layout.readers else NEEDS_US,
        "config_groups": {
            "group_0": {
                "format": "int-quantized",
                "targets": ["Linear", *["re:.*lm_head$"] * layout.int8_head],  # to the engines, a head is no "Linear"
                "weights": scheme("channel", dynamic=False) | ({} if "vLLM" in layout.readers else _STOPS_ALL),
                "input_activations": scheme("tensor" if is_static else "token", dynamic=not is_static),
                "output_activations": None,
            }
        },
        "ignore": list(layout.float_layers),
        "kv_cache_scheme": None,
        "transform_config": {"config_groups": rotations} if rotations else {},
        **({} if "SGLang" in layout.readers else _STOPS_SGLANG),
        MARKER: {**of_format, **options},
    }


def _rotation(block: int, targets: tuple[str, ...], ignore: tuple[str, ...]) -> dict[str, Any]:
    def step(location: str, inverse: bool) -> dict[str, Any]:
        return {"targets": list(targets), "ignore": list(ignore), "location": location, "inverse": inverse}

    return {
        "type": "hadamard",
        "head_dim": block,
        "randomize": False,
        "requires_grad": False,
        "precision": "torch.float32",
        "apply": [step("input", inverse=False), step("weight_input", inverse=True)],
    }


def read_options(entry: Mapping[str, Any]) -> dict[str, Any]:
    """The `W8A8Config` arguments that a checkpoint was saved with."""
    options = dict(entry[MARKER]) if isinstance(entry[MARKER], Mapping) else {}
    version = options.pop("format_version", None)
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has hf_w8a8 format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade hf_w8a8."
        )
    # A default for `rotate` could be the wrong one, and nothing in the tensors would show it.
    if type(version) is not int or version < 1 or "rotate" not in options:
        raise ValueError(
            f"quantization_config.{MARKER} in config.json is damaged: it needs a `format_version` and `rotate`, "
            f"but is {entry[MARKER]!r}."
        )
    if version < 4:
        options["smooth"] = False
    return {name: value for name, value in options.items() if name not in ("divisors", "folded", "imported")}
