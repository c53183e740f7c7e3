"""How kernels reach a cache. In a captured step they read where it is from a table, so the graph holds no address."""

from typing import Any, NamedTuple, NoReturn

import numpy
import torch
from transformers import Cache, CacheLayerMixin

from hf_w8a8.compat.known_code import is_known
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.kv_cache.layer import GrowingLayer, KVShape
from hf_w8a8.kv_cache.state import HybridLayer
from hf_w8a8.ops import kv
from hf_w8a8.ops.blocks import dense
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

    is_empty = is_dense = is_short = False
    packing: Packing | None = None
    in_float: "StandInLayer | None" = None  # where a masked prompt's keys go too, so that it sees them unrounded

    def __init__(self, like: GrowingLayer, mask: torch.Tensor) -> None:
        self.int8, self.mask, self.writes = like.int8, mask, 0
        self.sliding_window, self.is_sliding, self.is_initialized = like.sliding_window, like.is_sliding, True

    def is_blank(self, mask: Any) -> bool:
        """Whether that is its `mask`, a view of it, or the copy that a layer on another GPU gets."""
        if mask is self.mask or not torch.is_tensor(mask):
            return mask is self.mask
        if mask.device != self.mask.device:
            return (mask.shape, mask.dtype) == (self.mask.shape, torch.bool)
        return mask.numel() == self.mask.numel() and mask._base is self.mask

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
        if not self.kv_shape.has_kernels():
            raise Uncapturable("the attention kernel needs keys and values of one size, a multiple of 16 up to 512")
        cache_ref = self.claim(KVShape.of(key_states), key_states.shape[2])
        kernels_for(self.kv_shape.device).write(key_states, value_states, cache_ref, self.int8)
        return (Handle(self, cache_ref, self.kv_shape),) * 2

    def get_seq_length(self) -> torch.Tensor:
        """A tensor, as from a static cache."""
        return self._length


class PaddedLayer(TableLayer):
    """For a step in which the model's own attention runs, as if all sequences were padded on the left to `span`."""

    is_compileable = True  # so that transformers builds its mask without looking at it

    def __init__(self, like: GrowingLayer, row: torch.Tensor, kv_shape: KVShape, mask: torch.Tensor) -> None:
        super().__init__(like, row, kv_shape, 1, mask)
        self.span = mask.shape[1]

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        kv_shape: Any = KVShape.of_both(KVShape.of(key_states), KVShape.of(value_states))
        table, kernels = self.claim(kv_shape, key_states.shape[2]).table, kernels_for(key_states.device)

        def appended(new: torch.Tensor, column: Column) -> torch.Tensor:
            return kernels.append(dense(new), table, column, self.get_mask_sizes(1)[0])

        if not self.int8:
            return appended(key_states, Column.KEYS), appended(value_states, Column.VALUES)
        key_affine = key_states.new_empty((*kv_shape[:2], 2, kv_shape.head_dim), dtype=torch.float32)
        kernels.copy(key_affine, table, Column.KEY_AFFINE, "buffer")
        (keys, of_keys), (values, of_values) = kv.encode_keys(key_states, key_affine), kv.encode_values(value_states)
        of_keys, of_values = appended(torch.stack([of_keys, of_values], 2)[..., None], Column.SCALES)[..., 0].unbind(2)
        keys = kv.decode_keys(appended(keys, Column.KEYS), of_keys, key_affine, kv_shape.dtype)
        return keys, kv.decode_values(appended(values, Column.VALUES), of_values, kv_shape.dtype)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:  # type: ignore[override]
        seen = min(self.span, self.sliding_window or self.span)
        return seen, self.span - seen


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


class CountsByItsKeys:
    """A mixin for caches. A recurrent layer knows its length only on the GPU, or not at all."""

    layers: list[Any]

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        layers = self.layers
        if layer_idx < len(layers) and not isinstance(layers[layer_idx], CacheLayerMixin):
            layer_idx = next(
                (index for index, each in enumerate(layers) if isinstance(each, CacheLayerMixin)), layer_idx
            )
        return super().get_seq_length(layer_idx)  # type: ignore[misc]


class StandInCache(CountsByItsKeys, Cache):
    """With a `span`, masks are built for padded sequences. All else that asks for the length is told the true one,
    unless the model `is_relative`.
    """

    def __init__(self, layers: list[Any], span: int = 0, is_relative: bool = False) -> None:
        super().__init__(layers=layers)
        self._span, self._is_relative = span, is_relative

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._span - 1 if self._span and self._is_relative else super().get_seq_length(layer_idx)

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return self._span - 1 if self._span else super().get_query_offset(layer_idx)


class Handle(NamedTuple):
    """Goes where keys or values would. A model that does anything but pass it to the attention fails.

    A prompt's also has its keys and values `in_float`.
    """

    layer: StandInLayer
    cache_ref: CacheRef
    kv_shape: KVShape
    in_float: tuple[torch.Tensor, torch.Tensor] | None = None

    def to(self, device: torch.device) -> "Handle":
        if device != self.kv_shape.device:
            raise Uncapturable("its attention works on the keys itself")
        return self

    @property
    def shape(self) -> NoReturn:
        raise Uncapturable("its attention works on the keys itself")


def blank_mask(batch: int, device: torch.device) -> torch.Tensor:
    return torch.ones((batch, 1, 1, 1), dtype=torch.bool, device=device)


def table_row(layer: GrowingLayer, mask: torch.Tensor | None, count: int = 1) -> list[int]:
    """Makes room for `count` tokens. `mask` is bool [batch, tokens], from the sequences' first."""
    ref = layer.make_room(count)
    return [*ref[1:], *mask_columns(mask, layer.cumulative_length - ref.slot), layer.cumulative_length]


def mask_columns(mask: torch.Tensor | None, first: int) -> tuple[int, int]:
    """For a row whose slot 0 has the `first` token."""
    return (0, 0) if mask is None else (mask.data_ptr() + first, mask.stride(0) if len(mask) > 1 else 0)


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
    layer = layer.kv if type(layer := cache.layers[index]) is HybridLayer else layer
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
