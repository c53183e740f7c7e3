"""Attention of one new token through our kernel, and the stand-ins through which a captured step reaches a cache."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import nn
from transformers import Cache, CacheLayerMixin
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_w8a8.compat.known_code import is_known, why_unknown_attention
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.kv_cache.layer import MAX_GROUP, Form, GrowingLayer
from hf_w8a8.ops.dispatch import cache_kernels
from hf_w8a8.ops.linear import FLOAT_TYPES

# A row of the table: a `place` without its first entry, the mask's address and stride, and the sequence's length.
# From one token to the next, it grows by this.
TABLE_STRIDE = (0, 0, 0, 0, 0, 1, 0, 0, 1)
_NO_MASK = (torch.bool, 0, 0)


class TableLayer(CacheLayerMixin):
    """Stands for a `GrowingLayer` in a captured step. Kernels read where that layer is from one row of a table."""

    def __init__(self, like: GrowingLayer, row: torch.Tensor, mask: torch.Tensor) -> None:
        self.form, self.int8, self.mask = cast(Form, like.form), like.int8, mask
        self.sliding_window, self.is_sliding, self.is_initialized = like.sliding_window, like.is_sliding, True
        self._place, self._length = (row.data_ptr(), 0, 0, 0, 0, 0, 0), row[-1]
        self.writes = 0

    def claim(self, form: Form, count: int) -> tuple[int, ...]:
        if form != self.form or count != 1:
            raise Uncapturable("the step's keys are not one token like those in the cache")
        self.writes += 1
        return self._place

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        place = self.claim(Form.of(key_states), key_states.shape[2])
        cache_kernels(self.form.device).write(key_states, value_states, place, self.int8)
        return Handle(self, place), Handle(self, place)

    def get_seq_length(self) -> torch.Tensor:
        """A tensor, as from a static cache."""
        return self._length

    def _refuse(self, *args: Any) -> NoReturn:
        raise Uncapturable("the model asks for the cache's size")

    lazy_initialization = get_mask_sizes = get_max_length = _refuse


class Handle(NamedTuple):
    """Goes where keys or values would. A model that does anything but pass it to the attention fails."""

    layer: TableLayer
    place: tuple[int, ...]

    @property
    def shape(self) -> NoReturn:
        raise Uncapturable("its attention works on the keys itself")


def table_row(layer: GrowingLayer, mask: torch.Tensor | None) -> list[int]:
    """Makes room for one token. `mask` is bool [batch, tokens], and ends with that token."""
    place = layer.make_room(1)
    return [*place[1:], *_locate_mask(mask, place)[1:], layer.cumulative_length]


def is_standard(implementation: str | None) -> bool:
    """Whether our kernel computes what this attention implementation of transformers does."""
    name = implementation or ""
    has_the_name = name in ("sdpa", "eager") or ("flash" in name and "paged" not in name)
    return has_the_name and not why_unknown_attention(name)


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


def can_read_mask(layer: GrowingLayer | TableLayer, mask: Any, form: Form) -> bool:
    """To be asked before the new token is claimed."""
    if isinstance(layer, TableLayer):
        return mask is layer.mask
    if mask is None:
        return True
    length = layer.get_mask_sizes(1)[0]
    if type(mask) is not torch.Tensor or mask.device != form.device or mask.stride(-1) != 1:
        return False
    if mask.ndim == 2:
        return mask.dtype == torch.bool and mask.shape == (form.batch, length)
    is_plain = mask.dtype == torch.bool or mask.dtype in FLOAT_TYPES
    return is_plain and mask.shape in ((form.batch, 1, 1, length), (1, 1, 1, length))


def attend(
    queries: torch.Tensor,
    layer: GrowingLayer | TableLayer,
    place: tuple[int, ...],
    form: Form,
    mask: torch.Tensor | None,
    implementation: str,
    options: dict[str, Any],
) -> torch.Tensor:
    """`queries` [batch, heads, size] to [batch, 1, heads * size]. `options` are those of an attention function."""
    located = _NO_MASK if isinstance(layer, TableLayer) else _locate_mask(mask, place)
    scaling = options.get("scaling") or form.size**-0.5
    # transformers' SDPA ignores the cap where it does not refuse it.
    softcap = None if implementation == "sdpa" else options.get("softcap")
    window = layer.sliding_window or options.get("sliding_window")
    return cache_kernels(form.device).attend(queries, form.heads, place, layer.int8, located, scaling, softcap, window)


@contextlib.contextmanager
def serving_handles(implementation: str) -> Iterator[None]:
    """Lets attention modules that we do not fuse reach our kernel. Calls with real keys pass through unchanged."""
    if implementation not in ALL_ATTENTION_FUNCTIONS:  # eager attention belongs to each model
        yield
        return
    stock, was_local = ALL_ATTENTION_FUNCTIONS[implementation], implementation in ALL_ATTENTION_FUNCTIONS._local_mapping

    def attention(module: nn.Module, query: torch.Tensor, key: Any, value: Any, *rest: Any, **options: Any) -> Any:
        if not isinstance(key, Handle):
            return stock(module, query, key, value, *rest, **options)
        layer, (mask,) = key.layer, rest or (options.pop("attention_mask"),)
        known = {"position_ids", "token_type_ids", "mm_token_type_ids", "image_grid_thw", "video_grid_thw"}
        further = [name for name, option in options.items() if torch.is_tensor(option) and name not in known]
        if mask is not layer.mask or value.layer is not layer or further or options.get("dropout"):
            raise Uncapturable(f"its attention takes {further[0] if further else 'a mask or values of its own'}")
        if options.get("sliding_window") not in (None, layer.sliding_window):
            raise Uncapturable("its attention has another window than its cache")
        form = layer.form
        if Form.of(query)._replace(heads=form.heads) != form or not form.has_kernels(query.shape[1]):
            raise Uncapturable(f"its queries differ from its keys, or more than {MAX_GROUP} heads share those")
        out = attend(query.squeeze(2), layer, key.place, form, None, implementation, options)
        return out.unflatten(-1, (query.shape[1], -1)), None

    ALL_ATTENTION_FUNCTIONS[implementation] = attention
    try:
        yield
    finally:
        if was_local:
            ALL_ATTENTION_FUNCTIONS[implementation] = stock
        else:
            del ALL_ATTENTION_FUNCTIONS[implementation]


def _locate_mask(mask: torch.Tensor | None, place: tuple[int, ...]) -> tuple[torch.dtype, int, int]:
    """The mask's last column belongs to the new token's slot."""
    if mask is None:
        return _NO_MASK
    address = mask.data_ptr() + (mask.shape[-1] - 1 - place[-1]) * mask.element_size()
    return mask.dtype, address, mask.stride(0) if len(mask) > 1 else 0
