"""What is asked of attention. The kind of `context` says where the keys and values are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from hf_w8a8.compat.known_code import why_unknown_attention
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.kv_cache.layer import GrowingLayer, KVShape
from hf_w8a8.kv_cache.table import StandInLayer
from hf_w8a8.ops.dispatch import backend_for
from hf_w8a8.ops.protocols import CpuAttention, Kernels
from hf_w8a8_kernels.operands import CacheRef, Expansion, Fresh

Context = TypeVar("Context")
SINKS, BIAS = "s_aux", "position_bias"


@dataclass(slots=True)
class Problem(Generic[Context]):
    """`queries` are [batch, heads, tokens, size]. `mask` and `options` are those of transformers' attention functions.

    With `last_only`, nobody reads the result's rows before the last token's.
    """

    module: Any
    queries: torch.Tensor
    context: Context
    mask: Any
    options: dict[str, Any]
    last_only: bool = False
    implementation: str = ""  # the module's, unless given
    cpu_kernel: CpuAttention | None = None  # where the caller may round otherwise than the model's own code

    def __post_init__(self) -> None:
        self.implementation = self.implementation or self.module.config._attn_implementation

    @property
    def scaling(self) -> float:
        return self.options.get("scaling") or self.queries.shape[3] ** -0.5

    @property
    def sinks(self) -> torch.Tensor | None:
        """transformers' SDPA ignores them."""
        return None if self.implementation == "sdpa" else self.options.get(SINKS)

    @property
    def is_causal(self) -> bool:
        """Where there is no mask."""
        asked = self.options.get("is_causal")
        return getattr(self.module, "is_causal", True) if asked is None else asked


class Dense(NamedTuple):
    """[batch, kv_heads, tokens, size] each, or whatever a cache has returned for them."""

    keys: Any
    values: Any


class Cached(NamedTuple):
    """In one of our caches, which holds the new tokens from where `cache_ref` points on, or is to get a `fresh` one."""

    layer: GrowingLayer | StandInLayer
    cache_ref: CacheRef
    kv_shape: KVShape
    fresh: Fresh | None = None


class Absorbed(NamedTuple):
    """As latents in one of our float caches, from which the `expansion` would make each head's keys and values."""

    layer: GrowingLayer | StandInLayer
    cache_ref: CacheRef
    expansion: Expansion


class Causal(NamedTuple):
    """[batch, kv_heads, tokens, size] each, of which the queries are the last. The `layer` has window and packing.

    Only latent attention's values may differ from the keys in size.
    """

    keys: torch.Tensor
    values: torch.Tensor
    layer: StandInLayer


class Merged(NamedTuple):
    """Beside the queries in an encoder's projection. With `bounds`, it is [tokens, q + k + v] and holds segments."""

    qkv: torch.Tensor
    bounds: torch.Tensor | None
    kernels: Kernels | None  # of its device


class Packed(NamedTuple):
    """Sequences end to end, between the engine's bounds. With `pages`, only their new tokens are here."""

    keys: torch.Tensor
    values: torch.Tensor
    pages: tuple[torch.Tensor, torch.Tensor] | None


class Codes(NamedTuple):
    """INT8 like the queries, or in a captured step the address of a table. `out` is a dtype or a static scale."""

    keys_and_values: Any
    scales: Sequence[torch.Tensor]
    out: Any


def cap_and_window(problem: Problem[Cached] | Problem[Absorbed] | Problem[Causal]) -> tuple[float | None, int | None]:
    """Those that the model's own attention function would apply."""
    layer, options = problem.context.layer, problem.options
    # transformers' SDPA ignores the cap where it does not refuse it.
    softcap = None if problem.implementation == "sdpa" else options.get("softcap")
    window, asked = layer.sliding_window, options.get("sliding_window")
    if isinstance(layer, StandInLayer) and asked not in (None, window):  # there is no mask to tell which is meant
        raise Uncapturable("its attention has another window than its cache")
    return softcap, window or asked if "flash" in problem.implementation else window  # the others go by their mask


def is_plainly_causal(problem: Problem[Causal]) -> bool:
    softcap, window = cap_and_window(problem)
    keys, _, layer = problem.context
    return (
        softcap is None
        and problem.sinks is None
        and layer.packing is None
        and (window is None or window >= keys.shape[2])
    )


def flash_is_faster(problem: Problem[Any]) -> bool:
    """Than torch's, on a causal prompt. On Hopper it is not."""
    queries = problem.queries
    fits = queries.itemsize == 2 and queries.shape[3] <= 128 and problem.scaling > 0
    return fits and backend_for(queries.device).attend_causally is None


def is_standard(implementation: str | None) -> bool:
    """Whether our kernels compute what this attention implementation of transformers does."""
    name = implementation or ""
    has_the_name = name in ("sdpa", "eager") or ("flash" in name and "paged" not in name)
    return has_the_name and not why_unknown_attention(name)
