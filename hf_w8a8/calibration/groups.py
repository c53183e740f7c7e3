"""Which linear layers read the same tensor, and into which module their divisor folds without changing the model."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from hf_w8a8.compat.class_swap import original_class
from hf_w8a8.compat.known_code import why_patched
from hf_w8a8.fusion.family import DecoderFamily, Family, MixtureFamily
from hf_w8a8.layers.linear import W8A8Linear, features, is_linear
from hf_w8a8.layers.partial_lora import PartialLora
from hf_w8a8.models import description_of
from hf_w8a8.selection.rules import is_plain


class Source(NamedTuple):
    """A norm or a linear layer. Channel j of the group's input is proportional to its output `channels[j]`."""

    name: str
    channels: torch.Tensor
    width: int  # of its output
    is_norm: bool = False

    def spread(self, divisor: torch.Tensor) -> torch.Tensor:
        """A group's divisor, by output."""
        return divisor.new_ones(self.width).index_put_((self.channels,), divisor)


class Group(NamedTuple):
    readers: tuple[str, ...]
    source: Source | None = None


def groups_of(model: nn.Module, layers: Collection[str]) -> list[Group]:
    """Each of the named linear layers in one group. One outside the known families stands alone."""
    groups: list[Group] = []
    for name, module in model.named_modules():
        if family := description_of(module):
            prefix = f"{name}." if name else ""
            for readers, source in _in_block(module, family):
                if all(prefix + reader in layers for reader in readers):
                    named = source and source._replace(name=prefix + source.name)
                    groups.append(Group(tuple(prefix + reader for reader in readers), named))
    grouped = {reader for group in groups for reader in group.readers}
    return groups + [Group((name,)) for name in layers if name not in grouped]


def foldable(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Each module and kind of divisor that a calibration of this model may have folded, whatever is patched now."""
    for name, block in model.named_modules():
        if family := description_of(block):
            children: dict[str, Any] = dict(block.named_modules())
            if all(each in children and is_linear(children[each]) for each in _layers_of(family)):
                for readers, source in _folding_groups(children, family):
                    for part, kind, half in _sides(readers, source) if source else ():
                        for each in with_branch(block, part, half):
                            yield f"{name}.{each}".removeprefix("."), kind


def _sides(readers: tuple[str, ...], source: Source) -> list[tuple[str, str, str]]:
    return [*((name, "folded_divisor", "Plora_A") for name in readers), (source.name, "output_divisor", "Plora_B")]


def with_branch(model: nn.Module, name: str, half: str) -> list[str]:
    """A low-rank branch reads its layer's input and adds to its output."""
    return [name, f"{name}.{half}"] if isinstance(model.get_submodule(name), PartialLora) else [name]


def foldable_groups(model: nn.Module, readers: Collection[str], int8: Collection[str]) -> dict[tuple[str, ...], Source]:
    """Those whose divisors a norm, or the scales of an `int8` layer, can take in. No weight is then rounded for it."""
    whole = {name for name in int8 if not isinstance(model.get_submodule(name), PartialLora)}
    groups = groups_of(model, whole.intersection(readers))
    return {names: source for names, source in groups if source and (source.is_norm or source.name in whole)}


def _layers_of(family: Family) -> tuple[str, ...]:
    mlp = () if isinstance(family, MixtureFamily) else (*family.up, family.down)
    return *family.qkv, family.out, *mlp


def _in_block(block: nn.Module, family: Family) -> Iterator[Group]:
    children: dict[str, Any] = dict(block.named_modules())
    if not all(_is_product(children.get(name)) for name in _layers_of(family)):
        return
    # What a replaced attention or MLP does between the layers is unknown.
    homes = original_class(block).__module__, *family.borrows_from
    owners = {name.rpartition(".")[0] for name in _layers_of(family)} | {""}
    kinds = (original_class(children[owner]) for owner in owners)
    if all(kind.__module__.startswith(homes) and not why_patched(kind, homes) for kind in kinds):
        yield from _folding_groups(children, family)
    else:
        yield from map(Group, (family.qkv,) if isinstance(family, MixtureFamily) else (family.qkv, family.up))


def _is_product(layer: nn.Module | None) -> bool:
    return layer is not None and (isinstance(layer, W8A8Linear) or is_plain(layer))


def _folding_groups(children: dict[str, Any], family: Family) -> Iterator[Group]:
    norms_first = getattr(children[""], "do_layer_norm_before", True)

    def after(norm: str, readers: tuple[str, ...]) -> Group:
        return Group(readers, _norm(norm, children.get(norm), family) if norms_first else None)

    is_dense = not isinstance(family, MixtureFamily)  # the router reads the norm too
    yield after(family.attention_norm, family.qkv)
    if is_dense:
        yield after(family.mlp_norm, family.up)
    yield Group((family.out,), _values(children, family))
    if is_dense:
        yield Group((family.down,), _up(children, family))


def _norm(name: str, norm: Any, family: Family) -> Source | None:
    # A weight that is the gain less one has no bits left for a small gain.
    if family.norm_kinds.get(type(norm).__name__) not in ("layer", "rms") or norm.weight is None:
        return None
    return Source(name, torch.arange(len(norm.weight)), len(norm.weight), is_norm=True)


def _values(children: dict[str, Any], family: Family) -> Source:
    """Attention is linear in each channel of its values. Query heads that share values must share divisors."""
    inputs, last = features(children[family.out])[1], features(children[family.qkv[-1]])[0]
    kv_width = (sum(features(children[name])[0] for name in family.qkv) - inputs) // 2
    channels = torch.arange(last - kv_width, last)
    if isinstance(family, DecoderFamily):
        size = children[family.attention].head_dim
        if family.interleaved:
            channels = torch.arange(last).view(kv_width // size, -1, size)[:, -1]
        channels = channels.reshape(-1, 1, size).expand(-1, inputs // kv_width, -1).flatten()
    return Source(family.qkv[-1], channels, last)


def _up(children: dict[str, Any], family: Family) -> Source | None:
    """A gate's product is linear in its second half, and a positive factor passes through a ReLU."""
    if not family.gated and type(children.get(family.activation or "")) is not nn.ReLU:
        return None
    inputs, last = features(children[family.down])[1], features(children[family.up[-1]])[0]
    return Source(family.up[-1], torch.arange(last - inputs, last), last)
