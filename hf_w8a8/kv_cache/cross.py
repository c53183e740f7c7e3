"""The keys and values of an encoder's tokens, which each step of its decoder reads and none writes."""

from typing import Any, NamedTuple

import torch

from hf_w8a8.kv_cache.layer import GrowingLayer
from hf_w8a8.kv_cache.table import Handle, TableLayer, mask_columns
from hf_w8a8_kernels.operands import CacheRef

CROSS = "w8a8_cross"  # the input of a pass that holds a `Cross`


class Cross(NamedTuple):
    """A cache of them. `mask` is bool [batch, tokens], or in a graph a blank one."""

    cache: Any
    mask: torch.Tensor | None

    def table_rows(self) -> list[int]:
        """The query counts as the last token, and so attends to all."""
        rows, of_mask = list[int](), mask_columns(self.mask, 0)
        for layer in self.cache.layers:
            ref = layer.make_room(0)
            rows += *ref._replace(slot=ref.slot - 1)[1:], *of_mask, layer.cumulative_length
        return rows


class CrossLayer(TableLayer):
    """It shows the model one token, as a handle. `writes` counts the reads."""

    def __init__(self, like: GrowingLayer, row: torch.Tensor, mask: torch.Tensor) -> None:
        kv_shape: Any = like.kv_shape
        super().__init__(like, row, kv_shape, 1, mask)

    @property
    def keys(self) -> "CrossHandle":
        return CrossHandle(self, self.claim(self.kv_shape, 1), self.kv_shape)

    @property
    def values(self) -> "CrossHandle":
        return CrossHandle(self, CacheRef(), self.kv_shape)

    def is_blank(self, mask: Any) -> bool:
        """Whisper gives its cross-attention none."""
        return mask is None or super().is_blank(mask)

    def get_seq_length(self) -> Any:
        return 1


class CrossHandle(Handle):
    @property
    def shape(self) -> Any:
        """T5 makes a bias of zeros for it."""
        return *self.kv_shape[:2], 1, self.kv_shape.head_dim
