"""How kernels reach a cache. In a captured step they read where it is from a table, so the graph holds no address."""

from typing import Any, NamedTuple, NoReturn

import numpy
import torch
from transformers import Cache, CacheLayerMixin

from hf_w8a8.compat.known_code import is_known
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.kv_cache.layer import GrowingLayer, KVShape
from hf_w8a8.ops.dispatch import kernels_for
from hf_w8a8.ops.linear import FLOAT_TYPES
from hf_w8a8_kernels.operands import CacheRef, Column, MaskRef, Packing

# From one token to the next, a row grows by this.
TABLE_STRIDE = tuple(int(column in (Column.SLOT, Column.LENGTH)) for column in Column)


class StandInLayer(CacheLayerMixin):
    """Stands for a `GrowingLayer` in a pass whose attention is all ours.

    The model is given a blank `mask`, which transformers passes on unread. So no other attention may see these keys.
    One that `is_empty` gets its sequences' first tokens. With `is_dense` they attend to their float keys, unmasked.
    """

    is_empty = is_dense = False
    packing: Packing | None = None
    in_float: "StandInLayer | None" = None  # where a masked prompt's keys go too, so that it sees them unrounded

    def __init__(self, like: GrowingLayer, mask: torch.Tensor) -> None:
        self.int8, self.mask, self.writes = like.int8, mask, 0
        self.sliding_window, self.is_sliding, self.is_initialized = like.sliding_window, like.is_sliding, True

    def claim(self, kv_shape: KVShape, count: int) -> CacheRef:
        raise NotImplementedError

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise Uncapturable("its attention is not fused")

    def _refuse(self, *args: Any) -> NoReturn:
        raise Uncapturable("the model asks for the cache's size")

    lazy_initialization = get_mask_sizes = get_max_length = _refuse


class TableLayer(StandInLayer):
    """For `count` tokens in a graph. Kernels read where the real layer is from one row of a table."""

    def __init__(
        self, like: GrowingLayer, row: torch.Tensor, kv_shape: KVShape, count: int, mask: torch.Tensor
    ) -> None:
        super().__init__(like, mask)
        self.kv_shape, self.count, self.is_empty = kv_shape, count, not like.cumulative_length
        self._cache_ref, self._length = CacheRef(table=row.data_ptr()), row[Column.LENGTH]

    def claim(self, kv_shape: KVShape, count: int) -> CacheRef:
        if kv_shape != self.kv_shape or count != self.count:
            raise Uncapturable("its keys are not like those that the cache expects")
        self.writes += 1
        return self._cache_ref

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.count > 1:
            return super().update()
        cache_ref = self.claim(KVShape.of(key_states), key_states.shape[2])
        kernels_for(self.kv_shape.device).write(key_states, value_states, cache_ref, self.int8)
        return Handle(self, cache_ref), Handle(self, cache_ref)

    def get_seq_length(self) -> torch.Tensor:
        """A tensor, as from a static cache."""
        return self._length


class PromptLayer(StandInLayer):
    """For a prompt that is too long for a graph, or a chunk of one. `to_come` counts the tokens of later chunks."""

    is_dense = True

    def __init__(self, real: GrowingLayer, mask: torch.Tensor, packing: Packing | None, to_come: int) -> None:
        super().__init__(real, mask)
        self.real, self.packing, self.past = real, packing, real.cumulative_length
        self.is_empty, self._to_come = not self.past, 0 if real.is_sliding else to_come

    def claim(self, kv_shape: KVShape, count: int) -> CacheRef:
        if self.packing:
            kv_shape, count = kv_shape._replace(batch=len(self.packing.bounds) - 1), self.packing.width
        if self.is_empty:
            self.real.begin(kv_shape, count + self._to_come)
        elif kv_shape != self.real.kv_shape:
            raise Uncapturable("its keys are not like those in the cache")
        cache_ref = self.real.make_room(count + self._to_come)
        self.real.cumulative_length, self.writes = self.past + count, self.writes + 1
        return cache_ref

    def get_seq_length(self) -> int:
        return self.past


class Handle(NamedTuple):
    """Goes where keys or values would. A model that does anything but pass it to the attention fails."""

    layer: TableLayer
    cache_ref: CacheRef

    @property
    def shape(self) -> NoReturn:
        raise Uncapturable("its attention works on the keys itself")


def blank_mask(batch: int, device: torch.device) -> torch.Tensor:
    return torch.ones((batch, 1, 1, 1), dtype=torch.bool, device=device)


def table_row(layer: GrowingLayer, mask: torch.Tensor | None, count: int = 1) -> list[int]:
    """Makes room for `count` tokens. `mask` is bool [batch, tokens], from the sequences' first."""
    ref = layer.make_room(count)
    address, stride = 0, 0
    if mask is not None:
        address, stride = mask.data_ptr() + layer.cumulative_length - ref.slot, mask.stride(0) if len(mask) > 1 else 0
    return [*ref[1:], address, stride, layer.cumulative_length]


def on_device(numbers: Any, device: torch.device) -> torch.Tensor:
    """int64, for which the host does not wait."""
    return staged(numbers, device).to(device, non_blocking=True)


def staged(numbers: Any, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(numpy.asarray(numbers, dtype=numpy.int64))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def locate_mask(mask: torch.Tensor | None, cache_ref: CacheRef) -> MaskRef:
    """The mask's last column belongs to the new token's slot. A table holds its own."""
    if mask is None or cache_ref.table:
        return MaskRef()
    address = mask.data_ptr() + (mask.shape[-1] - 1 - cache_ref.slot) * mask.element_size()
    return MaskRef(mask.dtype, address, mask.stride(0) if len(mask) > 1 else 0)


def has_its_own_update(cache: Cache) -> bool:
    """Then it must see every token."""
    update = type(cache).update
    return update is not Cache.update or "update" in vars(cache) or not is_known(update)


def kernel_layer(cache: Cache | None, index: int) -> GrowingLayer | StandInLayer | None:
    """The cache's layer, if kernels may write into it."""
    if cache is None or has_its_own_update(cache) or index >= len(cache.layers):
        return None
    layer = cache.layers[index]
    return layer if type(layer) in (GrowingLayer, TableLayer, PromptLayer) else None


def can_read_mask(layer: GrowingLayer, mask: Any, kv_shape: KVShape) -> bool:
    """To be asked before the new token is claimed."""
    if mask is None:
        return True
    length = layer.get_mask_sizes(1)[0]
    if type(mask) is not torch.Tensor or mask.device != kv_shape.device or mask.stride(-1) != 1:
        return False
    if mask.ndim == 2:
        return mask.dtype == torch.bool and mask.shape == (kv_shape.batch, length)
    is_plain = mask.dtype == torch.bool or mask.dtype in FLOAT_TYPES
    return is_plain and mask.shape in ((kv_shape.batch, 1, 1, length), (1, 1, 1, length))
