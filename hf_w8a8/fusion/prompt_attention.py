"""Attention of several tokens. On Hopper, torch's SDPA prefers cuDNN, which takes 60 ms to plan each new shape."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from hf_w8a8.ops.dispatch import route_for

# Scores in one layer from which cuDNN's speed repays its plan within the one prompt.
_PLAN_PAYS = 2**30
_switching = threading.RLock()


def _kernel(device: torch.device) -> Any:
    kernels = route_for(device).cache
    return kernels and kernels.attend_causally


def can_attend_causally(module: Any, queries: torch.Tensor, keys: Any, values: Any, options: dict[str, Any]) -> bool:
    """Whether our kernel computes what transformers' SDPA would without a mask."""
    if not _kernel(queries.device) or options.get("softcap") is not None or options.get("position_bias") is not None:
        return False
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    batch, heads, tokens, size = queries.shape
    form = (batch, heads // module.num_key_value_groups, tokens, size), queries.dtype, queries.device
    are_alike = all(
        type(item) is torch.Tensor and (item.shape, item.dtype, item.device) == form for item in (keys, values)
    )
    return is_causal and are_alike and size in (64, 128) and queries.dtype.itemsize == 2 and module.scaling > 0


def attend_causally(queries: torch.Tensor, *rest: Any) -> torch.Tensor:
    return _kernel(queries.device)(queries, *rest)


@contextlib.contextmanager
def without_planning(queries: torch.Tensor, keys: torch.Tensor) -> Iterator[None]:
    """Leaves the choice to SDPA's other back ends, since prompts seldom have the same length twice."""
    backends = torch.backends.cuda
    if not queries.is_cuda or queries.shape[:3].numel() * keys.shape[2] >= _PLAN_PAYS:
        yield
        return
    with _switching:  # the switch belongs to the whole process
        was_on = backends.cudnn_sdp_enabled()
        backends.enable_cudnn_sdp(
            was_on and not (backends.flash_sdp_enabled() and backends.mem_efficient_sdp_enabled())
        )
        try:
            yield
        finally:
            backends.enable_cudnn_sdp(was_on)
