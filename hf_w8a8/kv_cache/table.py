"""How kernels reach a cache. In a captured step they read where it is from a table, so the graph holds no address."""

from typing import Any, NamedTuple, NoReturn, cast

import torch
from transformers import Cache, CacheLayerMixin

from hf_w8a8.compat.known_code import is_known
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.kv_cache.layer import GrowingLayer, KVShape
from hf_w8a8.ops.dispatch import kernels_for
from hf_w8a8.ops.linear import FLOAT_TYPES
from hf_w8a8_kernels.operands import CacheRef, Column, MaskRef

# From one token to the next, a row grows by this.
TABLE_STRIDE = tuple(int(column in (Column.SLOT, Column.LENGTH)) for column in Column)


class TableLayer(CacheLayerMixin):
    """Stands for a `GrowingLayer` in a captured step. Kernels read where that layer is from one row of a table."""

    def __init__(self, like: GrowingLayer, row: torch.Tensor, mask: torch.Tensor) -> None:
        self.kv_shape, self.int8, self.mask = cast(KVShape, like.kv_shape), like.int8, mask
        self.sliding_window, self.is_sliding, self.is_initialized = like.sliding_window, like.is_sliding, True
        self._cache_ref, self._length = CacheRef(table=row.data_ptr()), row[Column.LENGTH]
        self.writes = 0

    def claim(self, kv_shape: KVShape, count: int) -> CacheRef:
        if kv_shape != self.kv_shape or count != 1:
            raise Uncapturable("the step's keys are not one token like those in the cache")
        self.writes += 1
        return self._cache_ref

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        cache_ref = self.claim(KVShape.of(key_states), key_states.shape[2])
        kernels_for(self.kv_shape.device).write(key_states, value_states, cache_ref, self.int8)
        return Handle(self, cache_ref), Handle(self, cache_ref)

    def get_seq_length(self) -> torch.Tensor:
        """A tensor, as from a static cache."""
        return self._length

    def _refuse(self, *args: Any) -> NoReturn:
        raise Uncapturable("the model asks for the cache's size")

    lazy_initialization = get_mask_sizes = get_max_length = _refuse


class Handle(NamedTuple):
    """Goes where keys or values would. A model that does anything but pass it to the attention fails."""

    layer: TableLayer
    cache_ref: CacheRef

    @property
    def shape(self) -> NoReturn:
        raise Uncapturable("its attention works on the keys itself")


def table_row(layer: GrowingLayer, mask: torch.Tensor | None) -> list[int]:
    """Makes room for one token. `mask` is bool [batch, tokens], and ends with that token."""
    ref = layer.make_room(1)
    _, address, stride = locate_mask(mask, ref)
    buffers = ref.keys, ref.values, ref.scales, ref.key_affine
    return [*buffers, ref.capacity, ref.slot, address, stride, layer.cumulative_length]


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


def kernel_layer(cache: Cache | None, index: int) -> GrowingLayer | TableLayer | None:
    """The cache's layer, if kernels may write into it."""
    if cache is None or has_its_own_update(cache) or index >= len(cache.layers):
        return None
    layer = cache.layers[index]
    return layer if type(layer) in (GrowingLayer, TableLayer) else None


def can_read_mask(layer: GrowingLayer | TableLayer, mask: Any, kv_shape: KVShape) -> bool:
    """To be asked before the new token is claimed."""
    if isinstance(layer, TableLayer):
        return mask is layer.mask
    if mask is None:
        return True
    length = layer.get_mask_sizes(1)[0]
    if type(mask) is not torch.Tensor or mask.device != kv_shape.device or mask.stride(-1) != 1:
        return False
    if mask.ndim == 2:
        return mask.dtype == torch.bool and mask.shape == (kv_shape.batch, length)
    is_plain = mask.dtype == torch.bool or mask.dtype in FLOAT_TYPES
    return is_plain and mask.shape in ((kv_shape.batch, 1, 1, length), (1, 1, 1, length))
