"""The towers of Qwen2-VL and its successors, which take the patches of all images and frames in one sequence."""

import functools
from typing import Any

import torch

from hf_w8a8.compat.private import (
    get_vision_cu_seqlens,
    get_vision_interpolation_indices_and_weights,
    get_vision_position_ids,
    get_vision_window_index,
    why_missing,
)
from hf_w8a8.fallback import log_once
from hf_w8a8.fusion.family import EncoderFamily, in_transformers
from hf_w8a8.graphs import GraphedTower
from hf_w8a8.graphs.call import is_on_the_kernels

Grid = tuple[tuple[int, int, int], ...]
_OF_THE_LAYOUT = (
    get_vision_cu_seqlens,
    get_vision_position_ids,
    get_vision_window_index,
    get_vision_interpolation_indices_and_weights,
)
# The attributes of a tower that attends within windows, and of one that interpolates a table of positions.
_OF_WINDOWS, _OF_A_TABLE = (
    ("window_size", "patch_size"),
    ("num_grid_per_side", "interpolation_mode", "interpolation_align_corners"),
)


def checked_grid(grid_thw: Any, patches: int, merge_size: int) -> Grid:
    """The frames, rows and columns of patches in each image or video."""
    if grid_thw is None:
        raise ValueError("The patches need their `grid_thw`: the processor's image_grid_thw or video_grid_thw.")
    grid = torch.as_tensor(grid_thw)
    if not grid.numel():
        raise ValueError("There is no image: `grid_thw` is empty.")
    if grid.ndim != 2 or grid.shape[1] != 3 or grid.is_floating_point():
        raise ValueError(f"`grid_thw` must be integers of shape [images, 3], not {grid.dtype} {list(grid.shape)}.")
    rows = tuple(map(tuple, grid.tolist()))
    for index, (t, h, w) in enumerate(rows):
        if min(t, h, w) < 1 or h % merge_size or w % merge_size:
            raise ValueError(
                f"grid_thw[{index}] is {[t, h, w]}. It must be positive, with a height and a width that are "
                f"multiples of {merge_size}."
            )
    if (expected := sum(t * h * w for t, h, w in rows)) != patches:
        raise ValueError(f"`grid_thw` describes {expected} patches, but {patches} were passed.")
    return rows


class GraphedGridTower(GraphedTower):
    """Hands the tower its windows and positions ready-made. Working them out on the GPU would stall it many times."""

    def forward(self: Any, hidden_states: torch.Tensor, grid_thw: Any, **kwargs: Any) -> Any:
        given = {name: value for name, value in kwargs.items() if value is not None}
        is_fast = is_on_the_kernels(hidden_states)
        if is_fast and (reason := why_missing(*_OF_THE_LAYOUT)):
            log_once(f"the image tower lays out its patches on the GPU, which rules out a CUDA graph: {reason}")
            is_fast = False
        if is_fast:
            patches = hidden_states.shape[:-1].numel()
            _check_bounds(given, patches)
            if grid_thw is not None or "cu_seqlens" not in given:  # a caller who brings it all needs no grid
                grid = checked_grid(grid_thw, patches, self.spatial_merge_size)
                windows, table = (
                    tuple(vars(self)[name] for name in names) if names[0] in vars(self) else None
                    for names in (_OF_WINDOWS, _OF_A_TABLE)
                )
                grid_thw, kwargs = (
                    None,
                    _layout(grid, self.spatial_merge_size, windows, table, hidden_states.device) | given,
                )
        elif not (torch.compiler.is_compiling() or torch.jit.is_tracing() or "cu_seqlens" in given):
            checked_grid(grid_thw, hidden_states.shape[:-1].numel(), self.spatial_merge_size)
        return super().forward(hidden_states, grid_thw, **kwargs)


def _check_bounds(given: dict[str, Any], patches: int) -> None:
    """The kernel would leave the patches outside them unwritten."""
    for name in given.keys() & {"cu_seqlens", "cu_window_seqlens"}:
        bounds = given[name].tolist()
        if bounds != sorted(bounds) or bounds[:1] + bounds[-1:] != [0, patches]:
            raise ValueError(f"`{name}` must rise from 0 to the {patches} patches that were passed: {bounds!s:.80}.")


@functools.lru_cache(maxsize=32)
def _layout(grid: Grid, merge_size: int, windows: Any, table: Any, device: torch.device) -> dict[str, Any]:
    # Tensors made in inference mode could not serve a later call with gradients.
    with torch.inference_mode(False), torch.device("cpu"):
        grid_thw = torch.tensor(grid)
        layout = {
            "position_ids": get_vision_position_ids(grid_thw, merge_size),
            "cu_seqlens": get_vision_cu_seqlens(grid_thw),
        }
        longest = {"max_seqlen": int(layout["cu_seqlens"].diff().max())}
        if windows:
            layout["window_index"], layout["cu_window_seqlens"] = get_vision_window_index(
                grid_thw, merge_size, *windows
            )
            longest["max_window_seqlen"] = int(layout["cu_window_seqlens"].diff().max())
        if table:
            layout["interp_indices"], layout["interp_weights"] = get_vision_interpolation_indices_and_weights(
                grid_thw, *table, merge_size
            )
        return {name: tensor.to(device) for name, tensor in layout.items()} | longest


ENCODERS = [
    EncoderFamily(
        in_transformers("qwen2_5_vl", "Qwen2_5_VLVisionBlock"),
        "Qwen2_5_VLRMSNorm",
        attention="attn",
        scaling="scaling",
        passes_options=True,
        packed=True,
        attention_norm="norm1",
        qkv=("attn.qkv",),
        out="attn.proj",
        mlp_norm="norm2",
        up=("mlp.gate_proj", "mlp.up_proj"),
        gated=True,
        activation="mlp.act_fn",
        down="mlp.down_proj",
    )
]
_TOWERS = {
    "qwen2_vl": "Qwen2VisionTransformerPretrainedModel",
    "qwen2_5_vl": "Qwen2_5_VisionTransformerPretrainedModel",
    "qwen3_vl": "Qwen3VLVisionModel",
    "qwen3_vl_moe": "Qwen3VLMoeVisionModel",
    "qwen3_5": "Qwen3_5VisionModel",
    "qwen3_5_moe": "Qwen3_5MoeVisionModel",
}
GRAPHED = {in_transformers(*tower): GraphedGridTower for tower in _TOWERS.items()}
