"""PEFT's `target_parameters` on a stack of INT8 experts.

PEFT adds such an adapter to the weight for each call. Codes cannot take that, so it runs as a branch beside them.
"""

from typing import Any

import torch

from hf_w8a8.integrations.peft.checks import check_stack
from hf_w8a8.integrations.peft.merging import MergesReversibly
from hf_w8a8.layers.experts import W8A8Experts, as_rows, stack_names
from hf_w8a8.ops.update import add_to_codes


class Int8ExpertLora(MergesReversibly):
    """A mixin for PEFT's `ParamWrapper`. Those of a module's two stacks are nested.

    `lora_A` has the rows (expert, rank), and `lora_B` the columns (rank, expert).
    """

    def update_layer(self: Any, adapter_name: str, r: int, lora_alpha: int, config: Any, **kwargs: Any) -> None:
        if isinstance(experts := self.get_base_layer(), W8A8Experts):
            check_stack(config, experts, type(experts).__name__, self.parameter_name)
        super().update_layer(adapter_name, r, lora_alpha, config, **kwargs)  # type: ignore[misc]

    def get_param(self: Any) -> torch.Tensor:
        """PEFT reads its shape, device and dtype, so it gets those of a float stack, with no memory behind them."""
        stack, experts = super().get_param(), self.get_base_layer()  # type: ignore[misc]
        if stack.is_floating_point():
            return stack
        rows = stack.new_empty((), dtype=torch.float32).expand(experts.stack_shapes[self.parameter_name])
        return as_rows(experts, rows)

    def forward(self: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        is_int8 = isinstance(self.get_base_layer(), W8A8Experts)
        if not is_int8 or self.disable_adapters or self.merged or kwargs.get("adapter_names") is not None:
            return super().forward(x, *args, **kwargs)  # type: ignore[misc]
        kwargs.pop("adapter_names", None)
        if any(name in self.lora_A for name in self.active_adapters):
            kwargs["branches"] = kwargs.get("branches", {}) | {self.parameter_name: self._branch}
        return self.base_layer(x, *args, **kwargs)

    def _branch(self: Any, x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        """[tokens, K] or [tokens, top_k, K] to [tokens, top_k, N]. A mask picks the expert, with no host sync."""
        is_own = index[..., None, None] == torch.arange(self.num_experts, device=index.device)
        x, total = x[:, None] if x.ndim == 2 else x, 0
        for name in filter(self.lora_A.__contains__, self.active_adapters):
            first, second = self.lora_A[name], self.lora_B[name]
            middle = first(x.to(first.weight.dtype)).unflatten(-1, (self.num_experts, -1)).mT
            total = total + second(middle.where(is_own, 0).flatten(-2)) * self.scaling[name]
        return total  # type: ignore[return-value]

    def _merged_tensors(self: Any, experts: Any, names: list[str]) -> dict[str, torch.Tensor]:
        kind, count = self.parameter_name, self.num_experts
        stack = getattr(experts, kind)
        if stack.is_floating_point():  # the model was dequantized
            return {kind: stack + sum(map(self.get_delta_weight, names))}
        firsts = torch.cat([self.lora_A[name].weight.float().unflatten(0, (count, -1)) for name in names], 1)
        seconds = torch.cat(
            [self.lora_B[name].weight.float().unflatten(1, (-1, count)) * self.scaling[name] for name in names], 1
        )
        if kind == stack_names(experts)[0] and "input_divisor" in experts._buffers:
            firsts = firsts * experts.input_divisor
        codes, scales = stack.clone(), getattr(experts, f"{kind}_scale").clone()
        for expert in range(count):
            update = seconds[..., expert] @ firsts[expert]
            codes[expert], scales[expert] = add_to_codes(codes[expert], scales[expert], update, experts.rotate)
        return {kind: codes, f"{kind}_scale": scales}
