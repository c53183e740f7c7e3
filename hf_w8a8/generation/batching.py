"""Sets transformers' continuous batching up for our attention kernels and for CUDA graphs. The engine stays its own."""

import copy
from typing import Any

import transformers
from transformers import PreTrainedModel

from hf_w8a8.fallback import log_once
from hf_w8a8.generation import batch_attention, trial
from hf_w8a8.graphs.cache import graphs_of
from hf_w8a8.graphs.dynamic_rope import chooses_on_host
from hf_w8a8.graphs.model_state import OFFLOADED, SPREAD, state_of
from hf_w8a8.kv_cache.layer import KVShape
from hf_w8a8.ops.dispatch import backend_for

# A request that grows longer than its row of the page table goes on without the graphs.
_TABLE_TOKENS = 32768


class FastBatching:
    """A mixin for generating models with plainly causal attention. A float one behaves as its class does."""

    def init_continuous_batching(
        self: Any, generation_config: Any = None, continuous_batching_config: Any = None, workload_hints: Any = None
    ) -> Any:
        start = super().init_continuous_batching  # type: ignore[misc]
        if "_w8a8_kv_cache" not in vars(self):
            return start(generation_config, continuous_batching_config, workload_hints)
        self.eval()  # as the engine is about to
        kept = _kept_manager(self)
        inherited = getattr(generation_config or self.generation_config, "continuous_batching_config", None)
        asked = kept.continuous_batching_config if kept else continuous_batching_config or inherited
        asked = asked or transformers.ContinuousBatchingConfig()
        reason = why_stock_attention(self, asked) or trial.why_refused(self, "batching", trial.batch_both_ways)
        state = _state_of(self)
        if reason := reason or _switch_to_our_attention(self):
            log_once(f"continuous batching runs on the attention of transformers: {reason}")
            graphs_of(self).batching = f"the attention of transformers ({reason})"
            return start(generation_config, continuous_batching_config, workload_hints)

        options = asked if kept else _with_graphs(self, asked)
        try:
            manager = start(generation_config, options, workload_hints)
            if (chosen := self.config._attn_implementation) != batch_attention.NAME:
                raise RuntimeError(f"The engine replaced hf_w8a8's attention with {chosen}. Load with fuse=False.")
        except BaseException:
            _set_text_attention(self, "sdpa")
            raise
        manager._original_attn_impl, manager._w8a8_state = "sdpa", state  # `stop` goes back to that attention
        if not kept:
            # The engine grants a page table only to the flash attentions that it knows.
            manager.continuous_batching_config.max_blocks_per_request = _table_width(asked, workload_hints)
            # Some releases warm up on the whole cache, for seconds. Without that, graphs are captured when needed.
            manager.warmed_up = True
        return manager


def why_stock_attention(model: PreTrainedModel, options: Any) -> str | None:
    config = model.config.get_text_config(decoder=True)
    if config._attn_implementation not in ("sdpa", batch_attention.NAME):
        return f"the model's is {config._attn_implementation}, and only sdpa is replaced"
    if not getattr(options, "auto_switch_to_flash", True):
        return "auto_switch_to_flash is off"
    compiles = options.varlen_compile_config, options.decode_compile_config, getattr(config, "compile_config", None)
    if options.default_compile_level or any(compiles):
        return "compilation was asked for"
    if (obstacle := graphs_of(model).look_over(model)) in (OFFLOADED, SPREAD):
        return obstacle
    if not backend_for(model.device).kernels:
        return f"the kernels do not run on {model.device}"
    if getattr(config, "is_heterogeneous", False):  # as Gemma 4's, which then refuses to name one size
        return "its layers differ in their settings"
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_shape = KVShape(1, getattr(config, "num_key_value_heads", heads), size, model.dtype, model.device)
    if not kv_shape.has_kernels(heads):
        return f"there is no kernel for {heads} heads of size {size} on {model.device}"
    return None


def _switch_to_our_attention(model: PreTrainedModel) -> str | None:
    """Gives the reason if that fails. The model then keeps SDPA."""
    batch_attention.register()
    _set_text_attention(model, batch_attention.NAME)
    is_reached = False
    try:
        is_reached = batch_attention.is_reached_by(model)
    finally:
        if not is_reached:
            _set_text_attention(model, "sdpa")
    return None if is_reached else "not all layers call the attention function that we register"


def _state_of(model: PreTrainedModel) -> list[Any]:
    """A patch leaves the modules as they are, and shows only as an obstacle."""
    return [*state_of(model), graphs_of(model).look_over(model)]


def _kept_manager(model: Any) -> Any:
    """The manager that an earlier call left. Its graphs and cached prompts end if the model has changed."""
    kept: Any = getattr(model, "_cached_continuous_batching_manager", None)
    if hasattr(kept, "_w8a8_state") and kept._w8a8_state != _state_of(model):
        return model.destroy_cached_continuous_batching_manager()
    return kept


def _with_graphs(model: PreTrainedModel, asked: Any) -> Any:
    options = copy.copy(asked)
    options.max_blocks_per_request = 0
    graphs_of(model).batching = "our attention kernels"
    if asked.use_cuda_graph is None and not (asked.q_padding_interval_size or asked.kv_padding_interval_size):
        obstacle = graphs_of(model).look_over(model)
        if obstacle is None and any(map(chooses_on_host, model.modules())):
            obstacle = "its RoPE chooses its frequencies on the host"
        if obstacle:
            log_once(f"continuous batching runs without a graph: {obstacle}")
            graphs_of(model).batching = f"our attention kernels, without CUDA graphs ({obstacle})"
        # Steps with prompts rarely repeat a shape. But where there is no page table, decoding steps are of their kind.
        has_no_table = bool(getattr(model.config.get_text_config(decoder=True), "sliding_window", None))
        options.use_cuda_graph = False if obstacle else (has_no_table or asked.max_blocks_per_request == 0, True)
    return options


def _table_width(asked: Any, hints: Any) -> int:
    if asked.max_blocks_per_request is not None:
        return asked.max_blocks_per_request
    longest = _TABLE_TOKENS
    if hints is not None and hints.max_generated_length:
        longest = hints.max_prompt_length + hints.max_generated_length
    return longest // (getattr(asked, "page_size", None) or asked.block_size) + 2


def _set_text_attention(model: PreTrainedModel, name: str) -> None:
    """`set_attn_implementation` would take the name for a package to import. An image tower keeps its attention."""
    for config in (model.config, model.config.get_text_config(decoder=True)):
        config._attn_implementation_internal = name
