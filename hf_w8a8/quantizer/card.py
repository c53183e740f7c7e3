"""The model card of a quantized checkpoint. It never takes the place of one that a person has written or edited."""

import contextlib
import hashlib
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from huggingface_hub import ModelCard, ModelCardData, try_to_load_from_cache
from transformers import CONFIG_NAME, PreTrainedModel

from hf_w8a8.checkpoint import sentence_models
from hf_w8a8.checkpoint.format import INSTALL
from hf_w8a8.quantizer.summary import sizes_of

CARD_NAME = "README.md"
_INHERITED = ("license", "extra_gated", "language", "pipeline_tag")
_TAGS = ["w8a8", "int8", "hf_w8a8"]
_SEAL = re.compile(r"\n<!-- hf_w8a8 rewrites this card until it is edited: (\w+) -->\s*\Z")
_FIGURES = re.compile(r"\n*<!-- hf-w8a8 check -->.*?<!-- end of check -->\n?", re.DOTALL)

# Text of the user's own stands only in code blocks and as a Python literal, which cannot hold the line that ends one.
_TEMPLATE = """
# {title} with INT8 weights and activations

This is {base}, quantized to W8A8 by hf_w8a8. The base model's licence and terms of use apply.{remark}

## Load it

```bash
{install}
```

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


class Origin(NamedTuple):
    """Of the float model. `card` is where its own would be."""

    name: str
    repository: str | None = None
    commit: str | None = None
    card: Path | None = None

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Origin":
        """It asks nothing of the network."""
        name = str(model.name_or_path or "")
        if name and Path(name).is_dir():
            return cls(Path(name).resolve().name, card=Path(name) / CARD_NAME)
        with contextlib.suppress(ValueError):  # for the name of a folder that is gone
            if isinstance(config := try_to_load_from_cache(name, CONFIG_NAME), str):
                return cls(name, name, card=Path(config).with_name(CARD_NAME))
        return cls(Path(name).name)


def card_of(
    model: PreTrainedModel,
    settings: Mapping[str, Any],
    origin: Origin,
    folder: Path,
    location: str,
    is_export: bool = False,
    stored_bytes: tuple[int, int] | None = None,
    remark: str = "",
) -> ModelCard:
    """`location` is what readers pass to `from_pretrained`. `stored_bytes` are those of both models' files."""
    wrapper, sizes, inherited = sentence_models.loading_class(folder), sizes_of(model), _metadata_of(origin)
    if "hf_w8a8" in (inherited.get("tags") or ()):  # the model was saved before, and that card knows its base
        base = inherited.get("base_model")
        origin = Origin(base, base) if isinstance(base, str) and _is_plain(base) else Origin(origin.name)
    kept = {key: value for key, value in inherited.items() if str(key).startswith(_INHERITED)}
    data = ModelCardData(**kept, library_name="sentence-transformers" if wrapper else "transformers", tags=list(_TAGS))
    base = "a float model"
    if origin.repository:  # the Hub allows no markup in these names
        data.base_model, data["base_model_relation"] = origin.repository, "quantized"
        base = f"`{origin.repository}`" + (f" at commit `{origin.commit}`" if origin.commit else "")
    before, after = stored_bytes or (sizes.bytes_before, sizes.bytes_after)
    listed = {"base_model": origin.name, "dtype": str(model.config.dtype).removeprefix("torch."), **settings}
    text = _TEMPLATE.format(
        title=f"`{origin.name.rpartition('/')[2]}`" if _is_plain(origin.name) else type(model).__name__,
        base=base,
        remark=remark,
        install=INSTALL + " sentence-transformers" * bool(wrapper),
        usage=_usage(model, location, wrapper),
        engines=_engines(settings["rotate"]) if is_export else "",
        settings="\n".join(f"{name} = {value!r}" for name, value in listed.items()),
        before=before / 2**20,
        after=after / 2**20,
        int8=sum(layer.quantized for layer in sizes.layers),
        layers=len(sizes.layers),
    )
    card = ModelCard(f"---\n{data.to_yaml()}\n---\n")
    card.text = _sealed(text)
    return card


def offer(card: ModelCard, folder: Path) -> None:
    """Writes it, unless the folder's own holds someone's words. The metadata of one without any are kept."""
    if (path := folder / CARD_NAME).exists():
        try:
            present = _read(path)
        except (ValueError, yaml.YAMLError):
            return
        is_ours = _is_untouched(present.text)
        if not (is_ours or _is_a_blank_form(present.text)):
            return
        own = present.data.to_dict()
        if is_ours:  # it may have been another model's
            own = {key: value for key, value in own.items() if not str(key).startswith("base_model")}
        tags = list(dict.fromkeys([*_TAGS, *(own.get("tags") or ())]))
        card.data = ModelCardData(**card.data.to_dict() | own | {"tags": tags})
    card.save(path)


def add_figures(folder: Path, section: str) -> None:
    """In place of any earlier ones. The rest of the card stays as it is, to the byte."""
    path = folder / CARD_NAME
    whole = path.read_bytes().decode("utf-8", "surrogateescape") if path.exists() else ""
    figures = f"\n\n<!-- hf-w8a8 check -->\n{section}\n<!-- end of check -->\n"
    seal = found[0] if (found := _SEAL.search(whole)) else ""
    rest = _FIGURES.sub("\n", whole.removesuffix(seal))
    path.write_bytes((rest.removesuffix("\n") + figures + seal).encode("utf-8", "surrogateescape"))


def _read(path: Path) -> ModelCard:
    text = path.read_text(encoding="utf-8-sig")
    # Without a header, the library would log a warning.
    return ModelCard(
        text if text.lstrip().startswith("---") else f"---\n{{}}\n---\n{text}", ignore_metadata_errors=True
    )


def _metadata_of(origin: Origin) -> dict[str, Any]:
    if origin.card is None or not origin.card.is_file():
        return {}
    try:
        return _read(origin.card).data.to_dict()
    except (ValueError, yaml.YAMLError) as error:
        warnings.warn(f"The new card will name no licence, because {origin.card} cannot be read: {error}", stacklevel=2)
        return {}


def _is_plain(name: str) -> bool:
    return re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name) is not None


def _digest(text: str) -> str:
    """Figures belong to the weights that were checked, so they do not protect a card."""
    return hashlib.sha256(" ".join(_FIGURES.sub("", text).split()).encode()).hexdigest()[:16]


def _sealed(text: str) -> str:
    return f"{text}\n<!-- hf_w8a8 rewrites this card until it is edited: {_digest(text)} -->\n"


def _is_untouched(text: str) -> bool:
    return (seal := _SEAL.search(text)) is not None and seal[1] == _digest(text[: seal.start()])


def _is_a_blank_form(text: str) -> bool:
    """Or the one that transformers makes for a repository without a card."""
    if description := re.search(r"^.* automatically generated\.$", text, re.MULTILINE):
        return text.split() == ModelCard.from_template(ModelCardData(), model_description=description[0]).text.split()
    return not text.strip()


def _engines(is_rotated: bool) -> str:
    if is_rotated:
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
