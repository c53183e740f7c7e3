"""Fields that the rules of `shrinking` get wrong, by the config's class without its `Config`."""

from typing import Any

_HYBRID = ["linear_attention", "full_attention"]
_WINDOWS = ["sliding_attention", "full_attention"]
_EFFICIENT_NET = {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320, "image_size": 64}
_SAM = {"num_pos_feats": 32, "output_channels": 64, "window_size": 2}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [3, 3, 2]}

OVERRIDES: dict[str, dict[str, Any]] = {
    "Bamba": {"attn_layer_indices": [1]},
    "Blip2QFormer": {"use_qformer_text_input": True},
    "Blt": {"encoder_hash_byte_group_vocab": 64, "use_cache": False, "num_hidden_layers": 2},
    "Chameleon": {"vocabulary_map": {"<image>": 255}},
    "CohereCompassText": {"rope_parameters": {"full_attention": _ROPE}},
    "CohereAsrV2AlignmentHead": {"word_timestamp_layer": 0, "word_boundary_layer": 1},
    "DbrxAttention": {"rope_theta": 10000.0, "clip_qkv": 8.0},
    "Cvt": {"depth": [1, 2, 3]},
    "DepthPro": {"patch_size": 56, "intermediate_hook_ids": [1, 0], "scaled_images_feature_dims": [64] * 3},
    "DPT": {"num_hidden_layers": 4, "backbone_out_indices": [0, 1, 2, 3]},
    "DeepseekOcr2Text": {"mlp_layer_types": ["dense", "sparse"]},
    "DiffusionGemmaText": {"global_head_dim": 32},
    "Dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1, "num_hidden_layers": 3}
    | {"layer_types": ["sliding_attention", *_WINDOWS]},
    "AlignVision": _EFFICIENT_NET,
    "EfficientNet": _EFFICIENT_NET,
    "Emu3": {"vocabulary_map": {"<image>": 255, "<|extra_200|>": 254}},
    "Esm": {"pad_token_id": 1},
    "GPTNeo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "Gemma3nText": {"num_hidden_layers": 4, "layer_types": _WINDOWS * 2, "num_kv_shared_layers": 2}
    | {"intermediate_size": 128, "activation_sparsity_pattern": [0.0] * 4},
    "Gemma4Text": {"global_head_dim": 32},
    "Gemma4UnifiedText": {"global_head_dim": 32},
    "Granite4Vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "2/4"},
    "FocalNet": {"embed_dim": 16, "hidden_sizes": [32, 64, 128, 128]},
    "GraniteMoeHybrid": {"layer_types": _HYBRID},
    "Jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "Kolibri1_1": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "indexed_attention"]}
    | {"index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0], "index_num_heads": 2},
    "JanusVQVAE": {"channel_multiplier": [1, 1]},
    "Lfm2Moe": {"layer_types": ["conv", "full_attention"]},
    "LongcatFlash": {"zero_expert_num": 1, "moe_topk": 5},
    "Mamba2": {"num_heads": 8},
    "Perceiver": {"num_self_attends_per_block": 2, "num_latents": 16},
    "MoonshineStreaming": {"num_key_value_heads": 4},
    "Phimoe": {"num_local_experts": 2, "num_experts_per_tok": 2},
    "Qwen4ExpText": {"indexer_kv_heads": 1, "indexer_budget": 64, "indexer_compress_ratio": 2}
    | {"ngram_vocab_size_base": 128, "split_ngram_parts": 2},
    "RecurrentGemma": {"num_hidden_layers": 3},
    "SamHQVision": _SAM | {"global_attn_indexes": [0]},
    "SamVision": _SAM,
    "ShieldGemma2": {"yes_token_index": 10, "no_token_index": 11},
    "Step3p7Text": {"sliding_window": 8},
    "VideoPrismVision": {"image_size": 72},
    "VitPoseBackbone": {"num_experts": 1},
    "UperNet": {"use_auxiliary_head": False},
    "Zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
    | {"attention_hidden_size": 128, "attention_head_dim": 32},
    "Zaya": {"num_experts_per_tok": 1},
    "ZoeDepth": {"bottleneck_features": 64},
    "xLSTM": {"qk_dim_factor": 1.0},
}
