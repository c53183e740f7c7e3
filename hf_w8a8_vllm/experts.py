"""vLLM's experts on our grouped GEMM. vLLM routes the tokens, and runs any shared expert as a plain MLP."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from hf_w8a8.ops.reference import ROTATION_BLOCK, stored_width
from hf_w8a8_vllm import parameters
from hf_w8a8_vllm.operators import mix
from hf_w8a8_vllm.stored import Stored

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")  # under the same names in vLLM and here


class W8A8ExpertsMethod(FusedMoEMethodBase):
    """Each process takes whole blocks of every expert's middle. Any division gives the same sum."""

    def __init__(self, moe: Any, rotate: bool, extras: frozenset[str], stored: Stored) -> None:
        super().__init__(moe)
        self.rotate, self.has_divisor, self.stored = rotate, "input_divisor" in extras, stored

    def create_weights(
        self, layer: Any, num_experts: int, hidden_size: int, intermediate_size_per_partition: int, **_: Any
    ) -> None:
        rank, count, self.activation = self.moe.tp_rank, self.moe.tp_size, layer.activation.value
        middle = intermediate_size_per_partition * count
        blocks = -(-middle // ROTATION_BLOCK)
        self._check(layer, has_blocks_for_all=blocks >= count)
        start, stop = (min(blocks * each // count * ROTATION_BLOCK, middle) for each in (rank, rank + 1))
        size, padded = stop - start, stored_width(stop - start, self.rotate)

        def load(param: Any, loaded_weight: Any, weight_name: str, shard_id: str, expert_id: int, **_: Any) -> bool:
            if weight_name.endswith("input_divisor"):
                param.data.copy_(loaded_weight)
            elif loaded_weight.dtype != param.dtype:
                raise ValueError(f"{weight_name} should be {param.dtype}, but is {loaded_weight.dtype}.")
            elif shard_id != "w2":
                param.data[expert_id].split(size)[shard_id == "w3"].copy_(loaded_weight[start:stop])
            elif param.dtype is torch.int8:
                param.data[expert_id].copy_(loaded_weight[:, start : start + padded])
            else:
                param.data[expert_id].copy_(loaded_weight)
            return True

        for name, (rows, columns) in {"w13": (2 * size, hidden_size), "w2": (hidden_size, size)}.items():
            parameters.add(layer, f"{name}_weight", (num_experts, rows, stored_width(columns, self.rotate)), load)
            parameters.add(layer, f"{name}_weight_scale", (num_experts, rows, 1), load)
        if self.has_divisor:
            parameters.add(layer, "w13_input_divisor", (hidden_size,), load)

    def _check(self, layer: Any, has_blocks_for_all: bool) -> None:
        obstacles = {
            "expert parallelism": self.moe.use_ep,
            "data parallelism": self.moe.dp_size > 1,
            "biases": self.moe.has_bias,
            f"the activation {layer.activation.value}": layer.activation.value not in _ACTIVATIONS,
            "a clamped gate": layer.swiglu_limit is not None,
            "a router that scales their input": layer.apply_router_weight_on_input,
            "transposed stacks": layer.is_fused_checkpoint_transposed,
            f"fewer than {ROTATION_BLOCK} channels for each process": not has_blocks_for_all,
        }
        if found := [name for name, holds in obstacles.items() if holds]:
            raise NotImplementedError(
                f"In vLLM, hf_w8a8 cannot run INT8 experts with {' or '.join(found)}. "
                "To leave them in float, quantize with modules_to_not_convert='experts'."
            )

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """None of vLLM's own kernels runs."""

    def process_weights_after_loading(self, layer: Any) -> None:
        parameters.check_loaded(layer, self.stored)

    def apply(self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_: Any) -> Any:
        stacks = [layer.w13_weight, layer.w13_weight_scale, None, layer.w2_weight, layer.w2_weight_scale, None]
        divisor = layer.w13_input_divisor if self.has_divisor else None
        return mix(x, topk_ids, topk_weights, stacks, divisor, self.activation, None, self.rotate)
