"""Weights in FP8 or MXFP4. transformers' own functions decode each when it is read."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from hf_w8a8.compat.private import Fp8Dequantize, convert_moe_packed_tensors

METHODS = ("fp8", "mxfp4")
_FP8_SCALES, _MXFP4_CODES, _MXFP4_SCALES = "_scale_inv", "_blocks", "_scales"


def coded_keys(keys: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """The keys of the codes and of the scales, by that of the float tensor."""
    names, found = set(keys), {}
    for key in keys:
        if key + _FP8_SCALES in names:
            found[key] = key, key + _FP8_SCALES
        elif key.endswith(_MXFP4_CODES) and (name := key.removesuffix(_MXFP4_CODES)) + _MXFP4_SCALES in names:
            found[name] = key, name + _MXFP4_SCALES
    return found


def decoded(key: str, codes: Any, scales: Any, is_fp8: bool, entry: Mapping[str, Any]) -> "_Coded":
    return (
        _Fp8(key, codes, scales, entry.get("weight_block_size") or (128, 128)) if is_fp8 else _Mxfp4(key, codes, scales)
    )


class _Coded:
    """It stands where transformers expects a slice of a file."""

    def __init__(self, key: str, codes: Any, scales: Any) -> None:
        self._key, self._codes, self._scales = key, codes, scales

    def get_shape(self) -> list[int]:
        return shape_of(self._codes)

    def get_dtype(self) -> str:
        return "BF16"

    def header(self) -> torch.Tensor:
        """It is made from headers, and checks them."""
        if not self._fits():
            found = " and ".join(f"{each.dtype} {tuple(each.shape)}" for each in (self._codes, self._scales))
            raise ValueError(f"The codes and scales of {self._key} do not fit the checkpoint's config: {found}.")
        return torch.empty(self.get_shape(), dtype=torch.bfloat16, device="meta")

    def __getitem__(self, index: Any) -> torch.Tensor:
        count = self.get_shape()[0]
        if type(index) is int and len(self.get_shape()) == 3 and shape_of(self._scales)[:1] == [count]:  # one expert
            return self._decode(self._codes[index : index + 1], self._scales[index : index + 1])[0]
        return self._decode(self._codes[...], self._scales[...])[index]

    def _fits(self) -> bool:
        raise NotImplementedError

    def _decode(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class _Fp8(_Coded):
    """One scale for each matrix, or for each block of it."""

    def __init__(self, key: str, codes: Any, scales: Any, block: Sequence[int]) -> None:
        super().__init__(key, codes, scales)
        self._block = block

    def _grid(self) -> list[int]:
        return [-(-size // block) for size, block in zip(self.get_shape()[-2:], self._block, strict=True)]

    def _fits(self) -> bool:
        codes, scales = self._codes, self._scales
        if not (codes.is_floating_point() and codes.element_size() == 1 and codes.ndim > 1):
            return False
        return scales.numel() == math.prod(codes.shape[:-2]) or scales.shape == (*codes.shape[:-2], *self._grid())

    def _decode(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        rows, columns = codes.shape[-2:]
        if scales.numel() == math.prod(codes.shape[:-2]):
            scales = scales.reshape(-1, 1, 1)
        else:  # transformers takes the block's size from the shapes, which is wrong where the last block is cut
            padding = 0, -columns % self._block[1], 0, -rows % self._block[0]
            codes = F.pad(codes.view(torch.uint8), padding).view(codes.dtype)
        return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)[..., :rows, :columns].contiguous()


class _Mxfp4(_Coded):
    """Codes [experts, outputs, blocks, 16] of two values each, for a stack [experts, inputs, outputs]."""

    def get_shape(self) -> list[int]:
        experts, outputs, blocks, size = shape_of(self._codes)
        return [experts, 2 * blocks * size, outputs]

    def _fits(self) -> bool:
        codes, scales = self._codes, self._scales
        return codes.dtype == scales.dtype == torch.uint8 and codes.ndim == 4 and codes.shape[:3] == scales.shape

    def _decode(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return convert_moe_packed_tensors(codes, scales, rows_per_chunk=2**18)


def shape_of(stored: Any) -> list[int]:
    return list(stored.shape if torch.is_tensor(stored) else stored.get_shape())
