"""Makes any config of transformers tiny, by the names of its fields."""

import contextlib
import copy
import dataclasses
import re
from typing import Any

from transformers import PreTrainedConfig, ResNetConfig

from benchmarks.architectures.overrides import overrides_for

VOCABULARY = 256
EXPERTS = 4
_DEPTH = r"(\w+_)?((num|n)_(hidden_|\w+coder_)?layers?|\w*coder_layers|depth)|layers|num_blocks"
_TOKEN = r"\w*(token_ids?|token_index|_token|pad_index|mask_index)"
# Some configs leave these at None, and cannot be built so.
_NEEDED = r"head_dim|num_key_value_heads|n_(routed|shared)_experts|num_experts_per_tok|indexer_\w+_(heads|dim)"
_LAYER_NUMBERS = r"(?!_out|encode_proj)\w+(indexes|indices|_layers|layer_ids|feature_layer)"
_STAGES = r"depths?|stage_num_blocks|num_block_repeats|stage_numb_of_layers|block_sizes"

# The first pattern that matches a field's whole name gives its value. Few distinct shapes mean few kernels to compile.
_COUNTS = {
    r"(text_|src_|tgt_|decoder_|entity_|unpadded_|t2u_)?vocab_size(_per_layer_input)?": VOCABULARY,
    # Each token goes to every expert, with its own weights, so no rounding can change a router's choice.
    r"(moe_)?(num|n)_(local_|routed_)?experts|num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": EXPERTS,
    r"n_groups?|topk_group|num_expert_group|num_dense_(layers|blocks)|n_shared_experts": 1,
    r"(mamba_)?chunk_size|num_queries": 16,
    r"num_frames|mm_tokens_per_image|latent_query_num": 4,
    r"base_channels": 32,
    r"num_filters": 4,
    r"sliding_window(_size)?": 8,
}
_WIDTHS = {
    r"(\w+_)?(num|n)_(key_value|kv)_heads": 2,
    r"mamba_(n|num)_heads": 8,
    r"qk_head_dim": 32,
    r"(\w+_)?(head_dim|dim_head|d_head|head_size)|d_kv|kv_channels|query_pre_attn_scalar": 16,
    r"(\w+_)?(attention_heads|num_heads|n_heads?)|linear_num_(key|value)_heads": 4,
    r"\w*(intermediate_(size|dim)|ffn_(hidden_size|dim)|feed_?forward(_dim|_size)?)\w*|mlp_dim|d_ff|d_inner|dff": 128,
    r"mamba_d_ssm|share_expert_dim|dim_ff": 128,
    r"\w*(hidden_(size|dim)|embed_dim|embedding_(size|dim)|emb_(dim|size)|proj(ection)?_(dim|size))\w*": 64,
    r"d_model|vision_output_dim|d_latents|n_embd|dim|codebook_dim|adapter_(in|out)_dim|adapter_input_size": 64,
    r"\w+_lora_rank|(projector_)?(in|out)put_dim|lru_width": 64,
    r"upsample_groups": 64,
    r"(mamba_d|ssm)_state(_size)?|state_size": 16,
}


def tiny_config(config: PreTrainedConfig, narrow: bool) -> PreTrainedConfig:
    """Like `config`, with few layers, tokens and experts. `narrow` also shrinks its widths and images."""
    return _shrink(config, narrow, {})


def _shrink(config: PreTrainedConfig, narrow: bool, tokens: dict[int, int]) -> PreTrainedConfig:
    if config.model_type == "timm_backbone":
        stages = list(range(1, 5))[-len(config.out_indices) :]
        return ResNetConfig(embedding_size=16, hidden_sizes=[32] * 4, depths=[1] * 4, out_indices=stages)
    inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    names = [field.name for field in dataclasses.fields(config) if field.name not in inherited]
    fields = copy.deepcopy(_fields(config, names))
    # What a part has from its parent must be passed on. The rest is derived again.
    stock = {}
    with contextlib.suppress(Exception):
        stock = _fields(type(config)(), names)
    plain = (item for item in fields.items() if not isinstance(item[1], PreTrainedConfig))
    chosen = {name: value for name, value in plain if name not in stock or value != stock[name]}

    if outputs := getattr(config, "_out_indices", None):
        chosen = {name: value for name, value in chosen.items() if not name.startswith("_out")}
        chosen["out_indices"] = list(outputs)
    has_stages = any(re.fullmatch(_STAGES, name) and isinstance(fields[name], list | tuple) for name in fields)
    sizes = _COUNTS | _WIDTHS if narrow and not has_stages else _COUNTS

    for name, value in fields.items():
        if isinstance(value, PreTrainedConfig):
            chosen[name] = _shrink(value, narrow, tokens)
        elif re.fullmatch(_TOKEN, name) and value is not None:
            chosen[name] = _token(value, tokens)
        elif value is None and re.fullmatch(r"(image|video|audio)_token_(id|index)", name):
            chosen[name] = _token(VOCABULARY + len(tokens), tokens)
        elif name == "vocab_size" and value is None:
            chosen[name] = VOCABULARY
        elif value is None and narrow and re.fullmatch(_NEEDED, name):
            chosen[name] = _size(name, sizes)
        elif type(value) is int and value > 0 and (size := _size(name, sizes)):
            chosen[name] = min(size, value) if name.endswith(("vocab_size", "hidden_size")) and value < 64 else size
    chosen |= _smaller_stages(fields, narrow) if has_stages else _fewer_layers(config, fields)
    if narrow and not has_stages:
        chosen |= _consistent_widths(config, fields)
    if has_stages:  # some backbones join these to lists
        chosen |= {name: list(fields[name]) for name in fields.keys() - chosen.keys() if name == "hidden_sizes"}
    return type(config)(**chosen | overrides_for(type(config)))


def _fields(config: PreTrainedConfig, names: list[str]) -> dict[str, Any]:
    """Not by `getattr`, which refuses fields that vary between layers."""
    stored = {name: config.attribute_map.get(name, name) for name in names}
    return {name: vars(config)[key] for name, key in stored.items() if key in vars(config)}


def _size(name: str, sizes: dict[str, int]) -> int | None:
    return next((size for pattern, size in sizes.items() if re.fullmatch(pattern, name)), None)


def _token(value: Any, tokens: dict[int, int]) -> Any:
    """Special tokens move to the end of the vocabulary, and stay distinct."""
    if isinstance(value, list | tuple):
        return [_token(item, tokens) for item in value]
    return tokens.setdefault(value, VOCABULARY - 1 - len(tokens)) if type(value) is int and value > 9 else value


def _smaller_stages(fields: dict[str, Any], narrow: bool) -> dict[str, Any]:
    """For a hierarchical model: two blocks in the first stage and one in the others. Only attention is narrowed."""
    lists = {name: value for name, value in fields.items() if isinstance(value, list | tuple)}
    stages = (item for item in lists.items() if re.fullmatch(_STAGES, item[0]))
    changed: dict[str, Any] = {name: [min(value[0], 2)] + [1] * (len(value) - 1) for name, value in stages}
    if narrow and (heads := lists.keys() & {"num_heads", "num_attention_heads"}):
        changed |= {name: [2] * len(lists[name]) for name in heads}
        for name in fields.keys() & {"embed_dim", "embed_dims", "hidden_sizes"}:
            changed[name] = [64] * len(lists[name]) if name in lists else 16
        if type(fields.get("window_size")) is int:
            changed |= {"window_size": 2, "image_size": 64}
    return changed


def _fewer_layers(config: PreTrainedConfig, fields: dict[str, Any]) -> dict[str, Any]:
    """Two layers, or as many as show each kind of layer, up to four."""
    depths = {name: value for name, value in fields.items() if re.fullmatch(_DEPTH, name) and type(value) is int}
    changed: dict[str, Any] = {name: min(depth, 2) for name, depth in depths.items()}
    lists = {name: list(value) for name, value in fields.items() if isinstance(value, list | tuple) and value}
    main = next((name for name in ("num_hidden_layers", "num_layers", "depth", *depths) if name in depths), "")
    by_layer = {name: value for name, value in lists.items() if len(value) == depths.get(main)}
    if by_layer and depths[main] <= 4:
        return changed | {main: depths[main]}
    if by_layer:
        kinds = [repr(kind) for kind in zip(*by_layer.values(), strict=True)]
        kept = sorted({kinds.index(kind) for kind in kinds})[:4]
        kept = kept if len(kept) > 1 else [0, 1]
        changed |= {name: [value[index] for index in kept] for name, value in by_layer.items()} | {main: len(kept)}
    last = changed.get(main, 2) - 1
    for name, value in lists.items():
        if name not in by_layer and re.fullmatch(_LAYER_NUMBERS, name):
            clamped = [max(min(index, last), -last - 1) if type(index) is int else index for index in value]
            changed[name] = clamped if "feature" in name or type(value[0]) is not int else sorted(set(clamped))
    if fields.get("first_k_dense_replace"):
        changed["first_k_dense_replace"] = 1
    if getattr(config, "_out_indices", None) and main:
        changed["out_indices"] = list(range(1, len(config._out_indices) + 1))
        changed[main] = max(changed[main], len(config._out_indices))
    return changed


def _consistent_widths(config: PreTrainedConfig, fields: dict[str, Any]) -> dict[str, Any]:
    changed: dict[str, Any] = {}
    if fields.get("num_key_value_heads", 0) == fields.get("num_attention_heads", -1):
        changed["num_key_value_heads"] = 4  # such models may not know grouped queries
    if type(patch := fields.get("patch_size")) is int and (size := fields.get("image_size")) and patch > 7:
        changed["image_size"] = 4 * patch if type(size) is int else [4 * patch] * 2
    if "qk_rope_head_dim" in fields:  # latent attention
        changed["num_key_value_heads"] = 4
    if "image_grid_pinpoints" in fields:
        changed["image_grid_pinpoints"] = [[4 * getattr(fields["vision_config"], "patch_size", 14)] * 2]
    if fields.get("rotary_dim"):
        changed["rotary_dim"] = 8
    rope = fields.get("rope_parameters") or {}
    if "rope_type" in rope and "mrope_section" in {*rope, *(config.ignore_keys_at_rope_validation or ())}:
        pairs = int(8 * rope.get("partial_rotary_factor", 1))
        side = max(pairs // 3, 1)
        changed["rope_parameters"] = rope | {"mrope_section": [side, side, pairs - 2 * side]}
    return changed
