"""One layer of our KV caches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import DynamicLayer

from hf_w8a8.compat.private import Absent, DynamicSlidingWindowLayer, storage_use_count
from hf_w8a8.fallback import log_once
from hf_w8a8.ops import kv
from hf_w8a8.ops.dispatch import backend_for, kernels_for
from hf_w8a8_kernels.operands import CacheRef

# The kernels count slots in 32 bits.
MAX_TOKENS = 2**30
# Query heads for one KV head. The attention kernel keeps them all in registers.
MAX_GROUP = 16
MAX_HEAD_BYTES = 1024


class KVShape(NamedTuple):
    """All that a layer's keys have in common. `value_dim` is the values' size, if they have another."""

    batch: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device
    value_dim: int = 0

    @classmethod
    def of(cls, states: torch.Tensor) -> "KVShape":
        batch, heads, _, size = states.shape
        return cls(batch, heads, size, states.dtype, states.device)

    @classmethod
    def of_both(cls, keys: "KVShape", values: "KVShape") -> "KVShape | None":
        """None if they differ in more than their size."""
        if keys == values:
            return keys
        return keys.with_values(values.head_dim) if keys._replace(head_dim=values.head_dim) == values else None

    def with_values(self, size: int) -> "KVShape":
        return self._replace(value_dim=0 if size == self.head_dim else size)

    def has_kernels(self, query_heads: int = 0) -> bool:
        fits = self.head_dim % 16 == 0 and query_heads <= MAX_GROUP * self.kv_heads and not self.value_dim
        fits = fits and self.head_dim * max(self.dtype.itemsize, 2) <= MAX_HEAD_BYTES
        return fits and self.dtype.itemsize <= 4 and backend_for(self.device).kernels is not None

    def has_kernels_for(self, queries: torch.Tensor) -> bool:
        """For these queries [batch, heads, tokens, size], which must be like the keys but for their heads."""
        return KVShape.of(queries)._replace(kv_heads=self.kv_heads) == self and self.has_kernels(queries.shape[1])

    def has_latent_kernels(self) -> bool:
        """For latents in place of keys, and rotated keys in place of values."""
        return (
            self.value_dim % 16 == 0
            and (self.value_dim or self.head_dim) <= 128
            and self._replace(value_dim=0).has_kernels()
        )


class GrowingLayer(DynamicLayer):
    """Behaves like transformers' dynamic layers, but writes into buffers that have a little room to spare.

    Slot 0 of the buffers holds token number `_start`. A sliding layer drops old tokens when it next moves.
    Keys and values that arrive as codes are kept as they are, and `int8` is then false: it rounds nothing.
    """

    def __init__(self, int8: bool = False, window: int | None = None) -> None:
        self._rounds_floats, self.sliding_window, self.is_sliding = int8, window, window is not None
        self.record_past = False
        self.reset()

    def reset(self) -> None:
        self.is_initialized, self.int8 = False, self._rounds_floats
        self.cumulative_length = self._start = self._settled = 0
        self.kinship: Any = None  # what its cache knows of the tokens that sequences share
        # Keys and values; for INT8, then their scales and `key_affine`. The kernels' kv_cache.py has the layout.
        self._buffers: list[torch.Tensor] = []
        self._dtypes: tuple[torch.dtype, ...] = ()

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor, capacity: int = 0) -> None:
        self._allocate(KVShape.of(key_states), KVShape.of(value_states), capacity)
        if self.int8:
            _write_key_affine(key_states, self._buffers[3])

    def begin(self, kv_shape: KVShape, count: int) -> None:
        """Room for the first tokens, which a kernel will write. In INT8 it must write the `key_affine` too."""
        self.reset()
        keys = kv_shape._replace(value_dim=0) if kv_shape.value_dim else kv_shape
        self._allocate(
            keys, keys._replace(head_dim=kv_shape.value_dim) if kv_shape.value_dim else keys, _capacity_for(count)
        )

    def _allocate(self, keys: KVShape, values: KVShape, capacity: int) -> None:
        self._dtypes, self._kv_shape = (keys.dtype, values.dtype), KVShape.of_both(keys, values)
        self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True
        self.int8 = self._rounds_floats and keys.dtype is not torch.int8
        self._buffers = [
            torch.empty((batch, heads, capacity, size), dtype=torch.int8 if self.int8 else dtype, device=device)
            for batch, heads, size, dtype, device, _ in (keys, values)
        ]
        for width in (capacity, keys.head_dim) if self.int8 else ():
            self._buffers.append(torch.empty((*keys[:2], 2, width), dtype=torch.float32, device=keys.device))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`torch.load` may have put the buffers on another device."""
        self.__dict__ = dict(state)
        if self._buffers:
            keys, values = (
                KVShape.of(buffer)._replace(dtype=dtype)
                for buffer, dtype in zip(self._buffers, self._dtypes, strict=False)
            )
            self.device, self._kv_shape = keys.device, KVShape.of_both(keys, values)

    def __copy__(self) -> "GrowingLayer":
        """Two layers that appended to the same buffers would overwrite each other's tokens."""
        twin: Any = object.__new__(type(self))
        vars(twin).update(vars(self), _buffers=[buffer.clone() for buffer in self._buffers], kinship=None)
        return twin

    @property
    def kv_shape(self) -> KVShape | None:
        """None while the layer is empty, and where keys and values differ in more than their size."""
        return self._kv_shape if self.cumulative_length else None

    def claim(self, kv_shape: KVShape, count: int) -> CacheRef | None:
        """Count `count` more tokens, and say where a kernel must write them. None if it takes `update` to do that."""
        if not self.cumulative_length and not self.int8:
            self.begin(kv_shape, count)
        elif kv_shape != self.kv_shape:
            return None
        cache_ref = self.make_room(count)
        self.cumulative_length += count
        return cache_ref

    def make_room(self, count: int, always_move: bool = False) -> CacheRef:
        """Where a kernel must write the next tokens."""
        end, capacity = self.cumulative_length + count, self._buffers[0].shape[2]
        if self.is_sliding or always_move or not capacity <= 2 * end <= 2 * capacity:
            oldest = max(self._oldest_for(self._settled if self.record_past else self.cumulative_length), self._start)
            fitting = _capacity_for(end - oldest)
            if end - self._start > capacity or capacity > 2 * fitting or always_move:
                self._move(oldest, fitting)
        return self._ref(self._held)

    def _ref(self, slot: int) -> CacheRef:
        keys, values, scales, key_affine, *_ = *map(torch.Tensor.data_ptr, self._buffers), 0, 0
        return CacheRef(0, keys, values, scales, key_affine, self._buffers[0].shape[2], slot)

    def take_back(self, count: int) -> None:
        """For tokens that nobody has seen yet."""
        self.cumulative_length -= count
        if not self.cumulative_length:
            self.reset()

    @property
    def is_seen(self) -> bool:
        """Whether anyone holds a view of its keys or values, which must then stay as they are."""
        return any(map(_has_views, self._buffers[:2]))

    @property
    def room(self) -> int:
        """How many more tokens fit before the buffers must move."""
        return self._buffers[0].shape[2] - self._held

    @property
    def short_steps(self) -> int:
        """How many more steps get the attention kernel for a short cache."""
        if self.int8 or (shape := self.kv_shape) is None or not (kernels := backend_for(self.device).kernels):
            return 0
        longest = kernels.short_cache(shape.device, shape.batch * shape.kv_heads, shape.head_dim, shape.dtype)
        return max(longest - self.cumulative_length, 0)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        is_first, count = self.cumulative_length == 0, key_states.shape[2]
        if is_first:
            self.reset()
            self.lazy_initialization(key_states, value_states, _capacity_for(count))
        elif key_states.shape[:2] != (held := self._buffers[0].shape[:2]) or key_states.device != self.device:
            raise ValueError(
                f"The cache holds {held[0]} sequences of {held[1]} heads on {self.device}, and cannot take keys of "
                f"shape {tuple(key_states.shape)} on {key_states.device}."
            )
        elif (key_states.dtype is torch.int8) != (self.dtype is torch.int8):
            raise ValueError(f"The cache holds another model's {self.dtype} keys, and cannot take {key_states.dtype}.")
        needs_gradient = key_states.requires_grad or value_states.requires_grad or self._buffers[0].requires_grad
        # Autograd and inference mode each forbid writing into some earlier tensors.
        is_locked = self._buffers[0].is_inference() and not torch.is_inference_mode_enabled()
        cache_ref = self.make_room(count, always_move=is_locked or (needs_gradient and not self.int8))
        self.cumulative_length += count
        if count:
            self._write(key_states, value_states, cache_ref, by_torch=needs_gradient or torch.compiler.is_compiling())
        if is_first:
            return key_states, value_states
        if self.int8 and count == 1 and not torch.compiler.is_compiling() and backend_for(self.device).kernels:
            log_once("the INT8 cache is dequantized for each token, as neither a fused block nor a CUDA graph reads it")
        keys, values = self.visible_to(count)
        return keys.to(key_states.dtype), values.to(value_states.dtype)

    def visible_to(self, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The float keys and values that the last `count` tokens attend to."""
        slots = slice(self._oldest_for(self.cumulative_length - count) - self._start, self._held)
        keys, values = self._buffers[0][:, :, slots], self._buffers[1][:, :, slots]
        if not self.int8:
            return keys, values
        kv_shape = KVShape.of(keys)._replace(dtype=self._dtypes[0])
        if not torch.compiler.is_compiling() and keys.numel() and kv_shape == self._kv_shape and kv_shape.has_kernels():
            keys, values = (keys.new_empty(keys.shape, dtype=dtype) for dtype in self._dtypes)
            kernels_for(self.device).read(self._ref(slots.start), keys, values)
            return keys, values
        (key_scales, value_scales), key_affine = self._buffers[2][..., slots].unbind(2), self._buffers[3]
        keys = kv.decode_keys(keys, key_scales, key_affine, self._dtypes[0])
        return keys, kv.decode_values(values, value_scales, self._dtypes[1])

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        oldest = self._oldest_for(self.cumulative_length)
        return self.cumulative_length + query_length - oldest, oldest

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def activate_past_recording(self, **unused: Any) -> None:
        """From now on, tokens leave the window only once a `crop` has shown that they are not needed again."""
        self.record_past, self._settled = True, self._settled if self.record_past else self.cumulative_length

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number of tokens to remove or, as older callers mean it, a positive number to keep."""
        number = int(tokens_to_remove)
        length = min(number, self.cumulative_length) if number > 0 else max(self.cumulative_length + number, 0)
        if length == 0:
            self.reset()
        elif self._oldest_for(length) < self._start:
            raise RuntimeError(
                f"This sliding-window layer has dropped its first {self._start} tokens, so it cannot go back to "
                f"{length}. Call `activate_past_recording` before adding the tokens to crop."
            )
        has_shrunk = 0 < length < self.cumulative_length
        self.cumulative_length = self._settled = length
        self.kinship = None
        if has_shrunk and self.is_seen:  # the next tokens would show up in them
            self._move(self._start, self._buffers[0].shape[2])

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._replace_batch(lambda buffer: buffer.index_select(0, beam_idx.to(buffer.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._replace_batch(lambda buffer: buffer.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._replace_batch(lambda buffer: buffer[indices].clone(memory_format=torch.contiguous_format))

    def _replace_batch(self, replaced: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._buffers, self.kinship = list(map(replaced, self._buffers)), None
        if self._buffers and self._kv_shape:
            self._kv_shape = self._kv_shape._replace(batch=len(self._buffers[0]))

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    @property
    def keys(self) -> torch.Tensor | None:
        return self.visible_to(0)[0] if self.is_initialized else None

    @keys.setter
    def keys(self, keys: torch.Tensor) -> None:
        self._become_dynamic().keys = keys

    @property
    def values(self) -> torch.Tensor | None:
        return self.visible_to(0)[1] if self.is_initialized else None

    @values.setter
    def values(self, values: torch.Tensor) -> None:
        self._become_dynamic().values = values

    @property
    def _sliding_window_tensor(self) -> torch.Tensor | None:
        return torch.tensor(self.sliding_window) if self.is_sliding else None

    def _become_dynamic(self) -> Any:
        """Code that edits the cache which `generate` returns expects transformers' own layer."""
        if self.int8:
            raise AttributeError("An INT8 cache's keys and values cannot be assigned. Use its crop and batch methods.")
        stock = DynamicSlidingWindowLayer(self.sliding_window) if self.is_sliding else DynamicLayer()
        if self.is_initialized:
            stock.update(*self.visible_to(0))
        if self.is_sliding:
            stock.cumulative_length = self.cumulative_length
        self.__class__, self.__dict__ = type(stock), vars(stock)
        return self

    @property
    def _held(self) -> int:
        return self.cumulative_length - self._start

    def _oldest_for(self, position: int) -> int:
        """The first token that the one at `position` sees."""
        return max(position - self.sliding_window + 1, 0) if self.sliding_window else 0

    def _move(self, oldest: int, capacity: int) -> None:
        kept, moved = self.cumulative_length - oldest, []
        for buffer, axis in zip(self._buffers, (2, 2, 3), strict=False):
            moved.append(buffer.new_empty((*buffer.shape[:axis], capacity, *buffer.shape[axis + 1 :])))
            if kept:
                moved[-1].narrow(axis, 0, kept).copy_(buffer.narrow(axis, oldest - self._start, kept))
        self._buffers, self._start = moved + self._buffers[3:], oldest

    def _write(self, keys: torch.Tensor, values: torch.Tensor, cache_ref: CacheRef, by_torch: bool) -> None:
        kv_shape, slots = KVShape.of(keys), slice(cache_ref.slot, self._held)
        if self.int8 or kv_shape.dtype is torch.int8:  # torch copies strided bytes slowly
            kernels = None if by_torch else backend_for(self.device).kernels
            if kernels and kv_shape == KVShape.of(values) == self.kv_shape and kv_shape.has_kernels():
                return kernels.write(keys, values, cache_ref, self.int8)
        if self.int8:
            keys, self._buffers[2][:, :, 0, slots] = kv.encode_keys(keys, self._buffers[3])
            values, self._buffers[2][:, :, 1, slots] = kv.encode_values(values)
        self._buffers[0][:, :, slots], self._buffers[1][:, :, slots] = keys, values
        return None


def _has_views(buffer: torch.Tensor) -> bool:
    """Without any, its memory has two users: itself, and the storage object that is asked."""
    return type(storage_use_count) is Absent or storage_use_count(buffer.untyped_storage()._cdata) > 2


def _write_key_affine(keys: torch.Tensor, key_affine: torch.Tensor) -> None:
    kernels = None if torch.compiler.is_compiling() else backend_for(keys.device).kernels
    if kernels and keys.numel() and KVShape.of(keys).has_kernels():
        kernels.write_key_affine(keys, CacheRef(key_affine=key_affine.data_ptr()))
    else:
        key_affine.copy_(kv.key_affine_of(keys if keys.shape[2] else keys.sum(2, keepdim=True)))


def _capacity_for(tokens: int) -> int:
    """At most 128 slots or an eighth to spare, so that a token is moved about a dozen times on average."""
    if tokens > MAX_TOKENS:
        raise ValueError(f"A cache holds at most {MAX_TOKENS} tokens of a sequence, not {tokens}.")
    step = max(2 ** tokens.bit_length() // 16, 128)
    return (tokens // step + 1) * step
