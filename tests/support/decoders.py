"""Tiny decoders whose attention and norms matter: the default initialisation would hide most mistakes."""

import copy

import torch
import transformers as t

from hf_w8a8 import W8A8Config, quantize
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.quantizer.fast_paths import switch_off
from tests.support import models, oracle

SMALL = models.TOKENS | {
    "hidden_size": 64,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.12,
}
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
MIXTURE = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
MULTI_HEAD = {name: SMALL[name] for name in SMALL.keys() - {"num_key_value_heads", "intermediate_size"}}
GPT2 = models.TOKENS | {"n_embd": 64, "n_layer": 2, "n_head": 2, "initializer_range": 0.12}
GEMMA = SMALL | MIXED | {"head_dim": 16, "query_pre_attn_scalar": 20}


def vision_language(kind, **vision):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
    text = SMALL | {"rope_parameters": rope} | ({"head_dim": 32} if kind is t.Qwen3VLConfig else {})
    tokens = {"image_token_id": 95, "video_token_id": 94, "vision_start_token_id": 93, "vision_end_token_id": 92}
    return kind(text_config=text, vision_config={"depth": 1, "num_heads": 2, "patch_size": 2} | vision, **tokens)


TOWER = {"hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64}
FUSED = {
    "llama": lambda **more: t.LlamaConfig(**SMALL | more),
    "mistral": lambda **more: t.MistralConfig(**SMALL | more, sliding_window=5),
    "qwen2": lambda: t.Qwen2Config(**SMALL, **MIXED, use_sliding_window=True),
    "qwen3": lambda: t.Qwen3Config(**SMALL, head_dim=48),
    "mixtral": lambda **more: t.MixtralConfig(**SMALL | more, num_local_experts=4, sliding_window=5),
    "qwen3_moe": lambda **more: t.Qwen3MoeConfig(**SMALL | MIXTURE | more, mlp_only_layers=[0]),
    "phi3": lambda **more: t.Phi3Config(**SMALL | {"partial_rotary_factor": 0.75} | more),
    "gemma": lambda: t.GemmaConfig(**SMALL, head_dim=16),
    "gemma2": lambda: t.Gemma2Config(**GEMMA, attn_logit_softcapping=1.0, attn_implementation="eager"),
    "gemma3": lambda: t.Gemma3TextConfig(**GEMMA),
    "starcoder2": lambda: t.Starcoder2Config(**SMALL),
    "llava": lambda: t.LlavaConfig(
        vision_config=t.CLIPVisionConfig(**models.IMAGES), text_config=t.LlamaConfig(**SMALL), image_token_index=95
    ),
    "qwen2_vl": lambda: vision_language(t.Qwen2VLConfig, embed_dim=32, hidden_size=64),
    "qwen2_5_vl": lambda: vision_language(t.Qwen2_5_VLConfig, **TOWER, fullatt_block_indexes=[0]),
    "qwen3_vl": lambda: vision_language(t.Qwen3VLConfig, **TOWER, deepstack_visual_indexes=[0]),
}
# These have no file in `models/`, or one that does not describe their fused layer.
INFERRED = {
    "granite": lambda: t.GraniteConfig(**SMALL, residual_multiplier=0.4, attention_multiplier=0.3),
    "olmo2": lambda: t.Olmo2Config(**SMALL),
    "olmo3": lambda: t.Olmo3Config(**SMALL, **MIXED),
    "smollm3": lambda: t.SmolLM3Config(**SMALL, no_rope_layers=[1, 0]),
    "glm4": lambda: t.Glm4Config(**SMALL, head_dim=32),
    "helium": lambda: t.HeliumConfig(**SMALL, head_dim=32),
    "ministral": lambda: t.MinistralConfig(**SMALL, **MIXED, head_dim=32),
    "cohere": lambda: t.CohereConfig(**SMALL, logit_scale=1.0),
    "arcee": lambda: t.ArceeConfig(**SMALL),
    "gpt2": lambda: t.GPT2Config(**GPT2, scale_attn_by_inverse_layer_idx=True),
    "gpt_neox": lambda: t.GPTNeoXConfig(**MULTI_HEAD, intermediate_size=100),
    "opt": lambda: t.OPTConfig(**MULTI_HEAD, ffn_dim=100, init_std=0.12),
    "opt_post_norm": lambda: t.OPTConfig(**MULTI_HEAD, ffn_dim=100, init_std=0.12, do_layer_norm_before=False),
    "phi": lambda: t.PhiConfig(**SMALL),
    "falcon": lambda: t.FalconConfig(**MULTI_HEAD),
}
DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 24, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
SHARED_EXPERT = MIXTURE | {"shared_expert_intermediate_size": 40}
LATENT = {"kv_lora_rank": 48, "q_lora_rank": 40, "qk_rope_head_dim": 16, "qk_nope_head_dim": 24, "v_head_dim": 32}
LATENT |= {"num_key_value_heads": 2}
GROUPED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48, "n_group": 3, "topk_group": 2}
GEMMA4 = SMALL | MIXED | {"head_dim": 16, "global_head_dim": 32, "vocab_size_per_layer_input": SMALL["vocab_size"]}
GEMMA4 |= {"hidden_size_per_layer_input": 24}
BORROWING = {"num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2, "num_kv_shared_layers": 2}
GEMMA4_MIXTURE = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 48}
GEMMA4_MIXTURE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}


def without(config, *names):
    return {name: value for name, value in config.items() if name not in names}


def mistral4():
    config = t.Mistral4Config(**SMALL | LATENT | GROUPED)
    config.rope_parameters |= {"original_max_position_embeddings": 4, "llama_4_scaling_beta": 0.3}
    return config


# These have further bodies, or options of them.
RECENT = {
    "qwen3_5": lambda **more: t.Qwen3_5TextConfig(**SMALL | DELTA | more),
    "qwen3_5_moe": lambda: t.Qwen3_5MoeTextConfig(**without(SMALL, "intermediate_size") | DELTA | SHARED_EXPERT),
    "qwen3_next": lambda: t.Qwen3NextConfig(**SMALL | DELTA | SHARED_EXPERT),
    "gemma4": lambda: t.Gemma4TextConfig(**GEMMA4 | BORROWING),
    "gemma4_moe": lambda: t.Gemma4TextConfig(**GEMMA4 | GEMMA4_MIXTURE),
    "gpt_oss": lambda **more: t.GptOssConfig(
        **SMALL | MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.0} | more, head_dim=32
    ),
    "deepseek_v3": lambda **more: t.DeepseekV3Config(**SMALL | LATENT | GROUPED | more, first_k_dense_replace=1),
    "glm4_moe_lite": lambda: t.Glm4MoeLiteConfig(
        **SMALL | LATENT | GROUPED | {"q_lora_rank": None}, rope_interleave=False
    ),
    "mistral4": mistral4,
    "glm4_moe": lambda: t.Glm4MoeConfig(**SMALL | GROUPED, head_dim=32),
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 8}
# Their own code runs in the graph: on a copy of a state, on our attention kernel, or on padded keys and values.
UNFUSED = {
    "lfm2": lambda: t.Lfm2Config(**SMALL, layer_types=["conv", "full_attention"]),
    "nemotron_h": lambda: t.NemotronHConfig(
        **without(SMALL, "num_hidden_layers"),
        layers_block_type=["mamba", "attention", "mlp"],
        head_dim=32,
        mamba_num_heads=4,
        mamba_head_dim=16,
        ssm_state_size=8,
        n_groups=2,
        chunk_size=8,
    ),
    "falcon_h1": lambda: t.FalconH1Config(**SMALL, **MAMBA, mamba_d_ssm=128),
    "gemma3n": lambda: t.Gemma3nTextConfig(
        **without(GEMMA4, "global_head_dim") | BORROWING, laurel_rank=8, activation_sparsity_pattern=[0.0] * 4
    ),
    "deepseek_v2": lambda: t.DeepseekV2Config(**SMALL | LATENT | GROUPED),
    "gpt_neo": lambda: t.GPTNeoConfig(
        **without(MULTI_HEAD, "num_hidden_layers"),
        num_layers=2,
        attention_types=[[["global", "local"], 1]],
        window_size=5,
    ),
    "bloom": models.FAMILIES["bloom"].config,
    "llama4": lambda: t.Llama4TextConfig(
        **SMALL,
        intermediate_size_mlp=100,
        head_dim=32,
        num_local_experts=4,
        attention_chunk_size=4,
        no_rope_layers=[1, 0],
        floor_scale=4,
    ),
}
OTHERS = {
    "sparse": lambda: t.GlmMoeDsaConfig(
        **SMALL | LATENT | GROUPED, index_topk=4, index_head_dim=32, index_n_heads=4, indexer_types=["full", "shared"]
    ),
    "xglm": lambda: t.XGLMConfig(vocab_size=96, d_model=64, ffn_dim=96, num_layers=2, attention_heads=2, init_std=0.12),
    "mpt": lambda: t.MptConfig(vocab_size=96, d_model=64, n_layers=2, n_heads=2, initializer_range=0.1, use_cache=True),
    "aria": lambda: t.AriaTextConfig(**SMALL, moe_num_experts=4, moe_num_shared_experts=1, head_dim=32),
    "persimmon": lambda: t.PersimmonConfig(**MULTI_HEAD, intermediate_size=100),
}


def build(family="llama", **more):
    torch.manual_seed(0)
    config = (FUSED | INFERRED | RECENT | UNFUSED | OTHERS)[family](**more)
    auto = t.AutoModelForImageTextToText if hasattr(config, "vision_config") else t.AutoModelForCausalLM
    model = (t.Mistral4ForCausalLM._from_config if family == "mistral4" else auto.from_config)(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(".bias") or "norm" in name:
                parameter += 0.2 * torch.randn_like(parameter)
        for name, tensor in model.state_dict().items():
            if name.endswith(("proj_bias", "correction_bias", "layer_scalar", "expert_scale", "sinks")):
                tensor += 0.2 * torch.randn_like(tensor)
            elif name.endswith("A_log"):  # so that the memory lasts for several tokens
                tensor.uniform_(-3, 0)
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return model


def pair(family="llama", device="cpu", model=None, dtype=torch.float32, **options):
    """A quantized model, and the same weights run by transformers' own layers, cache and loop."""
    ours = quantize((model or build(family)).to(device, dtype), W8A8Config(**options))
    plain = copy.deepcopy(ours)
    switch_off(plain)
    return ours, plain


def prompt(model, padded=True):
    """Two sequences of 9 or more tokens, the first padded on the left, with an image if the model takes one."""
    ids, inputs = models.ids(2, 9), {}
    if model.config.model_type == "llava":
        ids, inputs = torch.cat([ids[:, :4], torch.full((2, 16), 95), ids[:, 4:]], 1), models.image()
    elif hasattr(model.config, "vision_config"):
        ids = torch.cat([ids[:, :4], torch.tensor([[93, *[95] * 6, 92]] * 2), ids[:, 4:]], 1)
        grid, kinds = torch.tensor([[1, 4, 6]] * 2), (ids == 95).int()
        inputs = {"pixel_values": models.floats(48, 24), "image_grid_thw": grid, "mm_token_type_ids": kinds}
    mask = torch.ones_like(ids)
    if padded:
        ids[0, :3] = mask[0, :3] = 0
    return {
        name: value.to(model.device) for name, value in (inputs | {"input_ids": ids, "attention_mask": mask}).items()
    }


def generate(model, inputs=None, tokens=4, cache=None, **options):
    torch.manual_seed(0)
    options |= {} if cache is None else {CACHE: cache}
    inputs = prompt(model) if inputs is None else inputs
    return model.generate(**inputs, max_new_tokens=tokens, return_dict_in_generate=True, output_logits=True, **options)


def assert_same(actual, expected, tolerance=0.015):
    """A value next to a tie may get the other code on another path, which moves logits by about a percent."""
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert oracle.relative_error(torch.cat(actual.logits), torch.cat(expected.logits)) < tolerance
