"""Parameters for vLLM's loaders to fill, and the check that they did."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.logger import init_logger

from hf_w8a8.ops.dispatch import backend_for
from hf_w8a8_vllm.stored import Stored

_logger = init_logger("vllm.hf_w8a8")


def add(layer: torch.nn.Module, name: str, shape: tuple[int, ...], load: Callable[..., Any], **notes: Any) -> None:
    """Codes if it is a weight, and else float32."""
    is_codes = name.endswith("weight")
    data = torch.empty(shape, dtype=torch.int8) if is_codes else torch.full(shape, torch.nan, dtype=torch.float32)
    layer.register_parameter(name, parameter := torch.nn.Parameter(data, requires_grad=False))
    vars(parameter).update(notes, weight_loader=load)


def check_loaded(layer: torch.nn.Module, stored: Stored) -> None:
    """vLLM does not look for missing tensors in a quantized model."""
    if get_pp_group().world_size == 1:  # a stage builds only its own layers
        stored.check_all_claimed()
    for name, parameter in layer.named_parameters(recurse=False):
        if name.endswith(("_scale", "_divisor", "_bias")) and parameter.isnan().any():
            path = getattr(layer, "prefix", None) or getattr(layer, "layer_name", type(layer).__name__)
            raise ValueError(f"vLLM's loader for this model did not pass on {name} of {path}.")
    _logger.info_once("INT8 layers run on hf_w8a8: %s", str(backend_for(next(layer.parameters()).device)))
