"""One captured decoding step. It serves any cache of its form, at any length, and keeps nothing of a call."""

import functools
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from transformers import Cache, PreTrainedModel

from hf_w8a8.compat.cache import CACHE
from hf_w8a8.compat.private import disable_current_modes, tree_map_only
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.graphs import capture, dynamic_rope
from hf_w8a8.graphs.handles import serving_handles
from hf_w8a8.kv_cache.cache import GrowingCache
from hf_w8a8.kv_cache.table import TABLE_STRIDE, TableLayer, table_row
from hf_w8a8.ops.dispatch import kernels_for


def last_logits(outputs: Any) -> torch.Tensor:
    return outputs.logits[:, -1].to(torch.float32, copy=True)


class CapturedStep:
    """`inputs` are the model's keyword arguments besides the cache and the mask. Calls must take turns."""

    def __init__(
        self,
        model: PreTrainedModel,
        cache: GrowingCache,
        mask: torch.Tensor | None,
        inputs: dict[str, Any],
        memory: capture.MemoryPool,
    ) -> None:
        self._device = device = cache.layers[0].device
        self._memory = memory
        # Tensors made in inference mode could not be refilled outside it.
        with torch.inference_mode(False), torch.no_grad():
            self._inputs = {name: value.clone() for name, value in inputs.items() if torch.is_tensor(value)}
            self._table = torch.empty((len(cache.layers), len(TABLE_STRIDE)), dtype=torch.int64, device=device)
            # transformers passes a 4D mask on unread. The kernel finds the real one through the table.
            blank = torch.ones((cache.layers[0].kv_shape.batch, 1, 1, 1), dtype=torch.bool, device=device)
            layers = [TableLayer(layer, row, blank) for layer, row in zip(cache.layers, self._table, strict=True)]
            self._table_cache = Cache(layers=layers)
            self._ropes: list[tuple[Callable[[], Any], Any]] = []
            self._stride = torch.tensor(TABLE_STRIDE, device=device)
            self._ticket: object = None
            self._load(cache, mask, inputs)
            self._capture(model, inputs | self._inputs | {CACHE: self._table_cache, "attention_mask": blank})

    def __call__(self, cache: GrowingCache, mask: torch.Tensor | None, inputs: dict[str, Any]) -> Any:
        self._load(cache, mask, inputs)
        self._run(cache)
        fields = {
            name: cache if value is self._table_cache else tree_map_only(torch.Tensor, torch.clone, value)
            for name, value in self._outputs.items()
        }
        return type(self._outputs)(**fields)

    def lend(self) -> object:
        """Return a ticket that lets the caller replay without reloading inputs, until another call uses this graph."""
        self._ticket = object()
        return self._ticket

    def follow_up(self, ticket: object, cache: GrowingCache, tokens: torch.Tensor) -> torch.Tensor | None:
        """The float32 logits of the next step, for which the cache and the mask must have room. None if void."""
        if ticket is not self._ticket:
            return None
        self._memory.wait_for_replays(self._device)
        self._inputs["input_ids"].copy_(tokens)
        self._run(cache)
        return last_logits(self._outputs)

    def _run(self, cache: GrowingCache) -> None:
        for compute, angles in self._ropes:
            torch._foreach_copy_(angles, compute())
        self._replay()
        for layer in cache.layers:
            layer.cumulative_length += 1

    def _load(self, cache: GrowingCache, mask: torch.Tensor | None, inputs: dict[str, Any]) -> None:
        self._ticket = None
        self._memory.wait_for_replays(self._device)
        rows = [table_row(layer, mask) for layer in cache.layers]
        self._table.copy_(torch.tensor(rows, device="cpu", pin_memory=self._table.is_cuda), non_blocking=True)
        for name, fixed in self._inputs.items():
            fixed.copy_(inputs[name])

    def _capture(self, model: PreTrainedModel, arguments: dict[str, Any]) -> None:
        """The dry run writes the new token's slot, which is harmless: whatever runs next writes it again."""
        lasting = [self._table, arguments["attention_mask"], *self._inputs.values()]
        dry_run = capture.DryRun(chain(lasting, model.parameters(), model.buffers()), self._device)

        def run(lift: Callable[..., Any]) -> Any:
            token = dynamic_rope.lifter.set(lift)
            try:
                return model(**arguments)
            finally:
                dynamic_rope.lifter.reset(token)

        def lift(forward: Callable[..., Any], like: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            positions = [value for value in (*args, *kwargs.values()) if torch.is_tensor(value)]
            with disable_current_modes():
                if not all(any(capture.overlap(value, fixed) for fixed in lasting) for value in positions):
                    raise Uncapturable("its RoPE reads positions on the host that the step computes")
                compute = functools.partial(forward, like.new_empty(0), *args, **kwargs)
                self._ropes.append((compute, compute()))
            dry_run.admit(self._ropes[-1][1])
            return self._ropes[-1][1]

        def run_dry() -> None:
            with dry_run:
                run(lift)
            if any(layer.writes != 1 for layer in self._table_cache.layers):
                raise Uncapturable("the step does not add one token to each layer of the cache")

        def record() -> Any:
            angles = (angles for _, angles in self._ropes)
            with kernels_for(self._device).steady_weights():
                outputs = run(lambda *args, **kwargs: next(angles))
            # A replay leaves the next step ready but for its tokens.
            self._table.add_(self._stride)
            if "position_ids" in self._inputs:
                self._inputs["position_ids"].add_(1)
            return outputs

        with serving_handles(model.config.get_text_config(decoder=True)._attn_implementation):
            self._replay, self._outputs = capture.capture(run_dry, record, self._device, self._memory)
