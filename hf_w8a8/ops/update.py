"""Adds a float update to an INT8 weight."""

import zlib

import torch

from hf_w8a8.ops import reference

# From this root mean square in steps, nearest rounding keeps an update (all but 1.5% of a normal one) with less noise.
_SMALL = 0.5
_SLAB_ELEMENTS = 2**20


def add_to_codes(
    codes: torch.Tensor, scales: torch.Tensor, update: torch.Tensor, rotate: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """New codes [N, stored_width(K)] and scales [N, 1] for the weight plus the float32 `update` [N, K].

    The weight lies on the grid already, so nearest rounding would erase an update of less than half a step. A row with
    a small update keeps its scale if it can, and each code moves with a chance in proportion.
    """
    new_codes, new_scales = torch.empty_like(codes), torch.empty_like(scales)
    rows = max(_SLAB_ELEMENTS // codes.shape[1], 1)
    # Repeatable, but not the same for each layer and merge, whose errors would then add up in the same places.
    generator = torch.Generator(codes.device).manual_seed(zlib.crc32(codes[:rows].cpu().numpy().tobytes()))
    for slab in (slice(start, start + rows) for start in range(0, len(codes), rows)):
        old, scale = codes[slab].float(), scales[slab]
        change = reference.rotate_rows(update[slab]) if rotate else update[slab]
        nearest, fitted = reference.quantize_rows(old * scale + change, rotate=False)
        is_small = (change / scale).square().mean(1, keepdim=True) < _SMALL**2
        new_scales[slab] = torch.where(is_small & (fitted * 127 < scale * 128.5), scale, fitted)
        exact = old * (scale / new_scales[slab]) + change / new_scales[slab]
        goes_up = torch.rand(exact.shape, generator=generator, device=exact.device) < exact - exact.floor()
        new_codes[slab] = torch.where(is_small, (exact.floor() + goes_up).clamp(-128, 127).to(torch.int8), nearest)
    return new_codes, new_scales
