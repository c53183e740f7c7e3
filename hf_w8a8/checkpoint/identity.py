"""What a reader must know of a checkpoint's codes, and cannot see in them. Each file says it in its own metadata.

config.json says it too, but a caller may pass another config, and a folder may hold the files of an older save.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_NAME

from hf_w8a8.checkpoint import compressed_tensors, headers
from hf_w8a8.checkpoint.format import is_imported, is_ours, read_options

KEY = "hf_w8a8_scheme"


def of_options(options: Mapping[str, Any]) -> str:
    rotations = [(64, ["Linear"])] if options["rotate"] else []
    return _text([options.get("activations", "dynamic")], rotations)


def of_scheme(found: compressed_tensors.Scheme) -> str:
    return _text(found.activations, ((each.block or 0, sorted(each.targets)) for each in found.rotations))


def of_entry(entry: Mapping[str, Any]) -> str:
    is_described_by_options = is_ours(entry) and not is_imported(entry)
    return (
        of_options(read_options(entry)) if is_described_by_options else of_scheme(compressed_tensors.read_scheme(entry))
    )


def _text(activations: Iterable[str], rotations: Iterable[tuple[int, list[str]]]) -> str:
    return json.dumps({"activations": sorted(activations), "rotations": sorted(rotations)})


def entry_beside(file: str | Path) -> Mapping[str, Any]:
    """The `quantization_config` in the config.json of the file's folder. It is empty if there is none."""
    path = Path(file).with_name(CONFIG_NAME)
    return (json.loads(path.read_bytes()).get("quantization_config") or {}) if path.exists() else {}


def of_files(files: list[str]) -> str | None:
    """Files of other tools and of hf_w8a8 0.1 do not say, so their folder's config does."""
    _check_is_one_save(Path(files[0]))
    recorded = {headers.read_metadata(file).get(KEY) for file in files} - {None}
    if len(recorded) > 1:
        raise ValueError(f"The shards in {Path(files[0]).parent} come from different saves. Save the model again.")
    entry = {} if recorded else entry_beside(files[0])
    return of_entry(entry) if entry.get("quant_method") == compressed_tensors.METHOD else next(iter(recorded), None)


def check(files: list[str], expected: str) -> None:
    if (found := of_files(files)) not in (None, expected):
        raise ValueError(
            f"The weights in {Path(files[0]).parent} are {_in_words(found)}, but the config says "
            f"{_in_words(expected)}. If you passed `config=`, read it from that folder. Else the folder holds the "
            "files of two saves: save the model again, to an empty one."
        )


def _in_words(identity: Any) -> str:
    fields = json.loads(identity)
    blocks = " and ".join(str(block or "whole rows") for block, _ in fields["rotations"])
    return f"{' and '.join(fields['activations'])}, {f'rotated in blocks of {blocks}' if blocks else 'not rotated'}"


def _check_is_one_save(file: Path) -> None:
    """transformers leaves a single file in place when it writes shards, and then loads the single file."""
    index = file.with_name(f"{file.name}.index.json")
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else set()
    shards = [str(file.with_name(name)) for name in names - {file.name} if file.with_name(name).exists()]
    keys = [key for key in headers.keys_in(str(file)) if key.endswith("_scale")] if shards else []
    single = headers.read_tensors(str(file), keys) if shards else {}
    sharded = {key: tensor for shard in shards for key, tensor in headers.read_tensors(shard, keys).items()}
    if single.keys() != sharded.keys() or not all(torch.equal(single[key], sharded[key]) for key in single):
        raise ValueError(
            f"{file.parent} holds two saves: {file.name}, and shards with other weights, which are likely the newer. "
            "Remove the one that you do not want."
        )
