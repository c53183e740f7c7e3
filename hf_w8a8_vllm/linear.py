"""vLLM's linear layers and output head on our operator."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.linear import LinearMethodBase

from hf_w8a8.ops.linear import linear
from hf_w8a8.ops.reference import ROTATION_BLOCK, stored_width
from hf_w8a8_vllm import parameters
from hf_w8a8_vllm.stored import Stored

_PLACES = {"q": 0, "k": 1, "v": 2}


class W8A8LinearMethod(LinearMethodBase):
    """Of one layer. vLLM divides its outputs among the processes, and we divide its inputs.

    Where that cuts a block of the rotation, both neighbours hold the block, and put zeros for each other's inputs.
    """

    def __init__(self, rotate: bool, extras: frozenset[str], stored: Stored) -> None:
        self.rotate, self.extras, self.stored = rotate, extras, stored

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        *,
        weight_loader: Callable[..., None],
        **_: Any,
    ) -> None:
        start = 0 if input_size_per_partition == input_size else layer.tp_rank * input_size_per_partition
        stop, width = start + input_size_per_partition, stored_width(input_size, self.rotate)
        first = start - start % ROTATION_BLOCK if self.rotate else start
        last = stored_width(stop, self.rotate)
        end = min(last, input_size)  # the operator itself pads a last block
        self.margins, self.sizes = (start - first, end - stop), list(output_partition_sizes)

        def load_codes(parameter: torch.Tensor, codes: torch.Tensor, *part: Any) -> None:
            if codes.stride(1) != 1:  # GPT-2's loader has transposed them, as it would a float weight
                codes = codes.T
            if codes.dtype is not torch.int8 or codes.shape[1] != width:
                raise ValueError(f"Expected INT8 rows of {width}, but got {codes.dtype} {tuple(codes.shape)}.")
            weight_loader(parameter, codes[:, first:last], *part)

        def load_divisor(parameter: torch.Tensor, divisor: torch.Tensor, part: Any = None) -> None:
            load_for_part(parameter, divisor[first:end], part)

        def load_for_part(parameter: torch.Tensor, values: torch.Tensor, part: Any = None) -> None:
            places = list(part) if isinstance(part, tuple) else slice(None) if part is None else _PLACES.get(part, part)
            parameter.data[places] = values.to(parameter.device)

        parameters.add(layer, "weight", (sum(self.sizes), last - first), load_codes, output_dim=0)
        parameters.add(layer, "weight_scale", (sum(self.sizes), 1), weight_loader, output_dim=0)
        if "input_divisor" in self.extras:
            parameters.add(layer, "input_divisor", (len(self.sizes), end - first), load_divisor)
        if "input_scale" in self.extras:
            parameters.add(layer, "input_scale", (len(self.sizes), 1), load_for_part)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        """An INT8 head has a weight of its own."""
        return layer

    def process_weights_after_loading(self, layer: Any) -> None:
        """Merged layers are one product if they round their input alike, as they nearly always do."""
        parameters.check_loaded(layer, self.stored)
        if all((rows := getattr(layer, name)).eq(rows[0]).all() for name in self.extras):
            self.sizes = [sum(self.sizes)]

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        x, outputs, start = F.pad(x, self.margins) if any(self.margins) else x, [], 0
        for place, size in enumerate(self.sizes):
            rows = slice(start, start := start + size)
            divisor = layer.input_divisor[place] if "input_divisor" in self.extras else None
            scale = layer.input_scale[place] if "input_scale" in self.extras else None
            own = layer.weight[rows], layer.weight_scale[rows], None if bias is None else bias[rows]
            outputs.append(linear(x, *own, self.rotate, divisor, scale))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
