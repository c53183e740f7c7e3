"""The root mean squares, by input channel, of what a streamed model's layers read and of their weights."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from hf_w8a8.layers import experts
from hf_w8a8.layers.linear import as_rows, features
from hf_w8a8.ops.reference import slabs

_FEWEST_ROWS = 8


class Energies:
    """It watches the `planned` layers and experts for as long as the model lasts.

    Few tokens reach any one expert, and none may. So all experts of a block go by all the tokens that the block gets.
    """

    def __init__(self, model: nn.Module, planned: Collection[str]) -> None:
        self._modules = {name: module for name, module in model.named_modules() if name in planned}
        self._sums: dict[str, torch.Tensor] = {}
        self._counts: dict[str, torch.Tensor] = {}
        self._weights: dict[str, torch.Tensor] = {}
        self._owners = {f"{name}.{_weight_of(module)}": name for name, module in self._modules.items()}
        # For experts that are linear layers: their block, its latest tokens, and which of their names read those.
        self._blocks = {name: name.partition(".experts.")[0] for name in self._modules if ".experts." in name}
        self._tokens: dict[str, torch.Tensor] = {}
        self._reads_tokens: dict[tuple[str, str], bool] = {}
        for name in dict.fromkeys((*self._modules, *self._blocks.values())):
            note = functools.partial(self._note_input, name)
            model.get_submodule(name).register_forward_pre_hook(note, with_kwargs=True)

    def note_weight(self, name: str, weight: torch.Tensor) -> None:
        if (owner := self._owners.get(name)) is None:
            return
        module = self._modules[owner]
        if is_stack := experts.is_experts(module):
            weight = experts.as_rows(module, weight)
        if is_stack or owner not in self._weights:
            for rows in weight if weight.ndim == 3 else [as_rows(module, weight)]:
                squares = sum(rows[slab].float().square().sum(0) for slab in slabs(rows, on_cpu=2**18))
                self._weights[owner] = self._weights.get(owner, 0) + squares  # type: ignore[assignment]

    def inputs(self) -> dict[str, torch.Tensor]:
        """On the CPU, for the layers that have seen enough."""
        counts = dict(zip(self._counts, map(int, self._counts.values()), strict=True))
        watched = {name: self._watched(name) for name in self._modules}
        enough = {name: seen for name, seen in watched.items() if counts.get(seen, 0) >= _FEWEST_ROWS}
        return {name: self._root_mean(seen) for name, seen in enough.items()}

    def of_group(self, names: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor]:
        """Of the input of layers that share one, and up to a factor of their weights. Both are on the CPU."""
        for name in names:
            if name not in self._weights:  # any use of a weight reads it
                getattr(self._modules[name], _weight_of(self._modules[name])).detach()
        seen = self._watched(names[0])
        return self._root_mean(seen), torch.stack([self._weights[name] for name in names]).sum(0).sqrt().cpu()

    def _watched(self, name: str) -> str:
        """The module whose input stands for this one's."""
        return self._blocks[name] if self._reads_tokens.get(self._role(name)) else name

    def _root_mean(self, name: str) -> torch.Tensor:
        return (self._sums[name] / self._counts[name]).sqrt().cpu()

    def _role(self, name: str) -> tuple[str, str]:
        return self._blocks.get(name, ""), name.rpartition(".")[2]

    def _note_input(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = args[0] if args else next(iter(kwargs.values()))
        if not x.numel():
            return
        rows = x.reshape(-1, x.shape[-1])
        if name not in self._modules:
            self._tokens = {name: rows}
        elif (role := self._role(name))[0] in self._tokens and role not in self._reads_tokens:
            tokens = self._tokens[role[0]]
            self._reads_tokens[role] = tokens.shape[1] == features(module)[1] and bool((tokens == rows[0]).all(1).any())
        squares = rows.float().square()
        is_finite = squares.sum(1, keepdim=True).isfinite()  # random tokens may overflow float16
        self._sums[name] = self._sums.get(name, 0) + squares.where(is_finite, 0).sum(0)
        self._counts[name] = self._counts.get(name, 0) + is_finite.sum()


def _weight_of(module: nn.Module) -> str:
    """The one that meets its input."""
    return experts.stack_names(module)[0] if experts.is_experts(module) else "weight"
