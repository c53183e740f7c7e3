"""The model card of a converted checkpoint."""

import shutil
import warnings
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData
from transformers import PreTrainedModel

from hf_w8a8.checkpoint import sentence_models
from hf_w8a8.conversion.result import EXPORTED, Converted
from hf_w8a8.conversion.source import CARD_NAME, Source

BASE_CARD_NAME = "BASE_MODEL_CARD.md"
_INHERITED = ("license", "extra_gated", "language", "pipeline_tag")

# Text of the user's own stands only in code blocks and as a Python literal, which cannot hold the line that ends one.
_TEMPLATE = """
# {kind} with INT8 weights and activations

This is {base}, quantized to W8A8 by hf_w8a8. The base model's licence and terms of use apply.{base_card}

## Load it

```python
{usage}
```
{engines}
## Settings

```python
{settings}
```

## Size

| | Base model | This model |
|---|---|---|
| Weights | {before:,.1f} MiB | {after:,.1f} MiB |
| Layers in INT8 | 0 | {int8} of {layers} |
"""


def inherited_metadata(source: Source) -> dict[str, Any]:
    """The licence, its gate and the like, from the base model's card."""
    if not (path := source.folder / CARD_NAME).is_file():
        return {}
    try:
        data = ModelCard(path.read_text(encoding="utf-8-sig"), ignore_metadata_errors=True).data.to_dict()
    except (ValueError, yaml.YAMLError) as error:
        warnings.warn(f"The new card will name no licence, because {path} cannot be read: {error}", stacklevel=2)
        return {}
    return {key: value for key, value in data.items() if str(key).startswith(_INHERITED)}


def write_card(folder: Path, source: Source, model: PreTrainedModel, result: Converted, location: str) -> None:
    """`location` is what readers pass to `from_pretrained`."""
    wrapper = sentence_models.loading_class(folder)
    library = "sentence-transformers" if wrapper else "transformers"
    data = ModelCardData(**inherited_metadata(source), library_name=library, tags=["w8a8", "int8", "hf_w8a8"])
    base = "a float model"
    if source.repository:  # the Hub allows no markup in these names
        data.base_model, data["base_model_relation"] = source.repository, "quantized"
        base = f"`{source.repository}` at commit `{source.commit}`"
    base_card = ""
    if (source.folder / CARD_NAME).is_file():
        shutil.copyfile(source.folder / CARD_NAME, folder / BASE_CARD_NAME)
        base_card = f" Its own card is [{BASE_CARD_NAME}]({BASE_CARD_NAME})."

    settings = {"base_model": source.repository or source.folder.resolve().name, "dtype": result.dtype}
    card = ModelCard(f"---\n{data.to_yaml()}\n---\n")
    card.text = _TEMPLATE.format(
        kind=result.model_class,
        base=base,
        base_card=base_card,
        usage=_usage(model, location, wrapper),
        engines=_engines(result) if result.format == EXPORTED else "",
        settings="\n".join(f"{name} = {value!r}" for name, value in (settings | result.settings).items()),
        before=result.bytes_before / 2**20,
        after=result.bytes_after / 2**20,
        int8=result.int8_layers,
        layers=result.int8_layers + len(result.float_layers),
    )
    card.save(folder / CARD_NAME)


def _engines(result: Converted) -> str:
    if result.settings["rotate"]:
        return (
            "\nIt is in the compressed-tensors format, and rotated. vLLM runs it on CUDA, without tensor "
            "parallelism. SGLang fails to load it.\n"
        )
    return "\nIt is in the compressed-tensors format, which vLLM reads without hf_w8a8.\n"


def _usage(model: PreTrainedModel, location: str, wrapper: str | None) -> str:
    """The `wrapper` of sentence-transformers adds the pooling, which transformers would leave out."""
    package, name, options = type(model).__module__.partition(".")[0], type(model).__name__, ""
    if package != "transformers":
        name = "AutoModelForCausalLM" if model.can_generate() else "AutoModel"
        options = ", trust_remote_code=True" if package != "hf_w8a8" else ""
    load = (
        f"from transformers import {name}\n\nmodel = {name}.from_pretrained({location!r}, device_map='auto'{options})"
    )
    if wrapper:
        load = f"from sentence_transformers import {wrapper}\n\nmodel = {wrapper}({location!r}{options})"
    return f"import hf_w8a8  # registers the quantizer\n{load}"
