"""What fused layers and graphs know of PEFT's layers: their low-rank branches, and the setting that chooses them."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from hf_w8a8_kernels.operands import LowRank

HOMES = ("peft.tuners.lora.", "peft.tuners.tuners_utils", "peft.utils.other")
# By module and name, those whose calls depend on nothing but their tensors and their `setting_of`.
_KNOWN = {("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.layer", "Embedding")}
_KNOWN |= {("peft.utils.other", "ModulesToSaveWrapper")}


class LowRankWrapper:
    """A base for the mixin of PEFT's LoRA layer. A fused layer runs its `base_layer`, and its branches beside it."""

    base_layer: nn.Module

    def low_ranks(self) -> dict[str, LowRank] | None:
        """By the adapter, all that a call adds now. None for a layer that must be called."""
        raise NotImplementedError


class MixedBatch:
    """Each sequence has an adapter of its own. `index` [batch] is its place among the `adapters` that occur."""

    def __init__(self, names: Sequence[str], device: torch.device, index: torch.Tensor | None = None) -> None:
        self.names, self.adapters = list(names), tuple(sorted(set(names)))
        self.index = torch.tensor(list(map(self.adapters.index, names)), device=device) if index is None else index
        self._gaps: dict[tuple[str, int, torch.device], torch.Tensor] = {}

    def gaps(self, adapter: str, x: torch.Tensor) -> torch.Tensor:
        """[rows, 1] marks the rows of `x` that are not the adapter's."""
        if len(x) != len(self.names):
            raise ValueError(f"`adapter_names` has {len(self.names)} names, but the batch has {len(x)} sequences.")
        if (key := (adapter, x.shape[1:-1].numel(), x.device)) not in self._gaps:
            others = self.index.to(x.device) != self.adapters.index(adapter)
            self._gaps[key] = others[:, None].expand(-1, key[1]).reshape(-1, 1).contiguous()
        return self._gaps[key]


mixed_batch: ContextVar[MixedBatch | None] = ContextVar("mixed_batch", default=None)


@contextlib.contextmanager
def mixing(batch: MixedBatch | None) -> Iterator[None]:
    token = mixed_batch.set(batch)
    try:
        yield
    finally:
        mixed_batch.reset(token)


def is_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def is_known(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) in _KNOWN


def setting_of(wrappers: Iterable[Any]) -> Hashable:
    """Which adapters act, and how strongly. Users change that between any two calls, so it is read anew each time."""
    settings: list[Any] = []
    for each in wrappers:
        own = vars(each)
        settings += each.disable_adapters, *each.active_adapters, None, *own.get("merged_adapters", ()), None
        settings += own.get("scaling", {}).items()
    if settings and (mixed := mixed_batch.get()):
        settings.append(mixed.adapters)
    return tuple(settings)
