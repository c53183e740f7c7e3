"""Watches the linear layers while a model runs, and keeps a fixed amount of what it sees."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import nn

TYPICAL_ROWS, EXTREME_ROWS = 256, 64


class Seen:
    """One tensor over all samples: the largest magnitude of each channel, random rows, and the largest rows."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.ranges, self._count = torch.zeros(rows.shape[1], dtype=torch.float32, device=rows.device), 0
        self._typical = self._extreme = rows.new_empty((0, rows.shape[1]))
        self._lots = torch.empty(0, dtype=torch.float32, device="cpu")
        self._generator = torch.Generator().manual_seed(0)

    def add_ranges(self, rows: torch.Tensor) -> None:
        self.ranges = torch.maximum(self.ranges, rows.abs().amax(0))

    def add(self, rows: torch.Tensor) -> None:
        self.add_ranges(rows)
        self._count += len(rows)
        drawn = torch.rand(len(rows), generator=self._generator, dtype=torch.float32, device="cpu")
        lots = torch.cat([self._lots, drawn])
        self._lots, kept = lots.topk(min(TYPICAL_ROWS, len(lots)))
        self._typical = torch.cat([self._typical, rows])[kept.to(rows.device)]
        # Measured as smoothing will leave them, or a few outlying channels would decide alone.
        candidates = torch.cat([self._extreme, rows])
        sizes = torch.linalg.vector_norm(candidates * self.ranges.clamp_min(1e-12).rsqrt(), dim=1)
        self._extreme = candidates[sizes.topk(min(EXTREME_ROWS, len(sizes))).indices]

    def sample(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Float32 rows, and how many of all rows each one stands for."""
        rows = torch.cat([self._typical, self._extreme]).float()
        counts = rows.new_ones(len(rows))
        counts[: len(self._typical)] = self._count / len(self._typical)
        return rows, counts


class SeenOnDisk(Seen):
    """Its rows wait in a file, so that memory does not grow with the depth of the model."""

    def __init__(self, rows: torch.Tensor, file: Path) -> None:
        super().__init__(rows)
        self._file = file

    def add(self, rows: torch.Tensor) -> None:
        with self._rows_in_memory():
            super().add(rows)
            with self._file.open("wb") as opened:  # a full disk is then an OSError
                opened.write(save({"typical": self._typical, "extreme": self._extreme}))

    def sample(self) -> tuple[torch.Tensor, torch.Tensor]:
        with self._rows_in_memory():
            return super().sample()

    @contextlib.contextmanager
    def _rows_in_memory(self) -> Iterator[None]:
        empty = self._typical
        if self._count:
            stored = load(self._file.read_bytes())
            self._typical, self._extreme = (stored[kind].to(empty.device) for kind in ("typical", "extreme"))
        yield
        self._typical = self._extreme = empty


class Observer:
    def __init__(self, folder: Path | None = None) -> None:
        """With a `folder`, the sampled rows are kept there."""
        self._folder = folder
        self.inputs: dict[str, Seen] = {}
        self.outputs: dict[str, Seen] = {}  # ranges alone
        self._masks: list[torch.Tensor] = []

    @contextlib.contextmanager
    def watching(self, model: nn.Module, inputs: Collection[str], outputs: Collection[str]) -> Iterator[None]:
        """The inputs of some named layers, and the outputs of some."""
        with contextlib.ExitStack() as hooks:
            for name in inputs:
                note = functools.partial(self._note_input, name)
                hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(note, with_kwargs=True))
            for name in outputs:
                note = functools.partial(self._note_output, name)
                hooks.enter_context(model.get_submodule(name).register_forward_hook(note))
            yield

    def expect(self, batch: Mapping[str, Any]) -> None:
        """Learn which tokens of the next call are padding."""
        masks = batch.get("attention_mask"), batch.get("decoder_attention_mask")
        self._masks = [mask != 0 for mask in masks if torch.is_tensor(mask) and mask.ndim == 2]

    def _note_input(self, name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(rows := self._real_rows(args[0] if args else next(iter(kwargs.values())))):
            self._record(self.inputs, name, rows).add(rows)

    def _note_output(self, name: str, layer: nn.Module, args: tuple[Any, ...], output: torch.Tensor) -> None:
        if len(rows := self._real_rows(output)):
            self._record(self.outputs, name, rows).add_ranges(rows)

    def _record(self, records: dict[str, Seen], name: str, rows: torch.Tensor) -> Seen:
        if name not in records:
            records[name] = SeenOnDisk(rows, self._folder / str(len(self.inputs))) if self._folder else Seen(rows)
        return records[name]

    def _real_rows(self, x: torch.Tensor) -> torch.Tensor:
        """A tensor of another length than the masks, such as an image tower's, has no padding that they describe."""
        rows = x.detach().reshape(-1, x.shape[-1])
        fitting = [mask.flatten() for mask in self._masks if x.shape[:-1] in (mask.shape, (mask.numel(),))]
        return rows[functools.reduce(torch.logical_and, fitting).to(rows.device)] if fitting else rows
