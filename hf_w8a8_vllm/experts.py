"""vLLM's experts on our grouped GEMM. vLLM routes the tokens, and runs any shared expert as a plain MLP."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from hf_w8a8.ops.reference import ROTATION_BLOCK, stored_width
from hf_w8a8_vllm import parameters, stacks
from hf_w8a8_vllm.operators import mix
from hf_w8a8_vllm.stored import Stored

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")  # under the same names in vLLM and here
_CLAMPED, _CLAMP = "swigluoai", [1.702, 7.0]  # gpt-oss's, whose gates and values take turns
_OF_STACKS = {"w13": "gate_up_proj", "w2": "down_proj"}


class W8A8ExpertsMethod(FusedMoEMethodBase):
    """Each process takes whole blocks of every expert's middle. Any division gives the same sum."""

    def __init__(self, moe: Any, rotate: bool, extras: frozenset[str], stored: Stored, path: str) -> None:
        super().__init__(moe)
        self.rotate, self.has_divisor, self.stored = rotate, "input_divisor" in extras, stored
        self.stacks, config = stored.stacks_of(path), get_current_vllm_config()
        self.place = config.model_config.model, config.model_config.revision, config.load_config.download_dir

    def create_weights(
        self, layer: Any, num_experts: int, hidden_size: int, intermediate_size_per_partition: int, **_: Any
    ) -> None:
        rank, count, self.activation = self.moe.tp_rank, self.moe.tp_size, layer.activation.value
        middle = intermediate_size_per_partition * count
        blocks = -(-middle // ROTATION_BLOCK)
        self._check(layer, has_blocks_for_all=blocks >= count)
        self.start, self.stop = (min(blocks * each // count * ROTATION_BLOCK, middle) for each in (rank, rank + 1))
        size = self.stop - self.start
        for name, (rows, columns) in {"w13": (2 * size, hidden_size), "w2": (hidden_size, size)}.items():
            parameters.add(layer, f"{name}_weight", (num_experts, rows, stored_width(columns, self.rotate)), self._load)
            parameters.add(layer, f"{name}_weight_scale", (num_experts, rows, 1), self._load)
            if self.moe.has_bias:
                parameters.add(layer, f"{name}_bias", (num_experts, rows), self._load)
        if self.has_divisor:
            parameters.add(layer, "w13_input_divisor", (hidden_size,), self._load)

    def _load(self, param: Any, loaded_weight: Any, weight_name: str, shard_id: str, expert_id: int, **_: Any) -> bool:
        start, stop = self.start, self.stop
        if weight_name.endswith("input_divisor"):
            param.data.copy_(loaded_weight)
        elif (loaded_weight.dtype is torch.int8) != (param.dtype is torch.int8):
            raise ValueError(f"{weight_name} should be {param.dtype}, but is {loaded_weight.dtype}.")
        elif shard_id != "w2":
            self._halves(param.data[expert_id])[shard_id == "w3"].copy_(loaded_weight[start:stop])
        elif param.dtype is torch.int8:
            param.data[expert_id].copy_(loaded_weight[:, start : start + param.shape[2]])
        else:  # one process adds the bias
            param.data[expert_id] = 0 if start and weight_name.endswith("bias") else loaded_weight
        return True

    def _halves(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        return (rows[::2], rows[1::2]) if self.activation == _CLAMPED else rows.chunk(2)

    def _load_stacks(self, layer: Any) -> None:
        tensors = stacks.read(self.stacks, *self.place)
        for name, parameter in layer.named_parameters(recurse=False):
            side, _, kind = name.partition("_")
            if kind == "input_divisor":
                parameter.data.copy_(tensors[kind])
            elif side in _OF_STACKS:
                for expert, rows in enumerate(tensors[_OF_STACKS[side] + f"_{kind}".removeprefix("_weight")]):
                    parts = {"w2": rows} if side == "w2" else dict(zip(("w1", "w3"), self._halves(rows), strict=True))
                    for part, values in parts.items():
                        self._load(parameter, values, name, part, expert)

    def _check(self, layer: Any, has_blocks_for_all: bool) -> None:
        is_known = self.activation in _ACTIVATIONS or (self.activation == _CLAMPED and self.stacks)
        obstacles = {
            "expert parallelism": self.moe.use_ep,
            "data parallelism": self.moe.dp_size > 1,
            f"the activation {self.activation}": not is_known,
            "a clamped gate": layer.swiglu_limit is not None,
            "a router that scales the input of several": layer.apply_router_weight_on_input and layer.top_k > 1,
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
        if self.stacks:
            self._load_stacks(layer)
        parameters.check_loaded(layer, self.stored)

    def apply(self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_: Any) -> Any:
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        tensors = [
            getattr(layer, f"{side}_{kind}", None) for side in _OF_STACKS for kind in ("weight", "weight_scale", "bias")
        ]
        divisor, clamp = (
            layer.w13_input_divisor if self.has_divisor else None,
            _CLAMP if self.activation == _CLAMPED else None,
        )
        return mix(x, topk_ids, topk_weights, tensors, divisor, self.activation, clamp, self.rotate)
