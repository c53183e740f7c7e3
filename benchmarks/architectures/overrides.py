"""Fields that the rules of `shrinking` get wrong, by the config's class without its `Config`."""

import copy
from typing import Any

_HYBRID = ["linear_attention", "full_attention"]
_WINDOWS = ["sliding_attention", "full_attention"]
_EFFICIENT_NET = {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320, "image_size": 64}
_SAM = {"num_pos_feats": 32, "output_channels": 64, "window_size": 2}
_TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 256,
}
_DECODER = _TINY | {"model_type": "bert", "is_decoder": True, "add_cross_attention": True}
_VIT = _TINY | {"model_type": "vit", "image_size": 64}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [3, 3, 2]}

_OVERRIDES: dict[str, dict[str, Any]] = {
    "Align": {"projection_dim": 80},
    "AlignVision": _EFFICIENT_NET,
    "Aria": {"projector_patch_to_query_dict": {16: 4}},
    "Autoformer": {"prediction_length": 4},
    "Bamba": {"attn_layer_indices": [1]},
    "Blip2QFormer": {"use_qformer_text_input": True},
    "Blt": {"encoder_hash_byte_group_vocab": 64, "use_cache": False, "num_hidden_layers": 2},
    "Chameleon": {"vocabulary_map": {"<image>": 255}},
    "CohereAsrV2AlignmentHead": {"word_timestamp_layer": 0, "word_boundary_layer": 1},
    "CohereCompassText": {"rope_parameters": {"full_attention": _ROPE}},
    "Cvt": {"depth": [1, 2, 3]},
    "DbrxAttention": {"rope_theta": 10000.0, "clip_qkv": 8.0},
    "DeepseekOcr2Text": {"mlp_layer_types": ["dense", "sparse"]},
    "DepthPro": {"patch_size": 56, "intermediate_hook_ids": [1, 0], "scaled_images_feature_dims": (64,) * 3},
    "DFine": {"num_queries": 84},  # all candidates, so that rounding cannot change the choice
    "DiffusionGemmaText": {"global_head_dim": 32, "num_experts": 4, "top_k_experts": 4, "moe_intermediate_size": 128},
    "Dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1, "num_hidden_layers": 3}
    | {"layer_types": ["sliding_attention", *_WINDOWS]},
    "DPT": {"num_hidden_layers": 4, "backbone_out_indices": [0, 1, 2, 3]},
    "EfficientNet": _EFFICIENT_NET,
    "Emu3": {"vocabulary_map": {"<image>": 255, "<|extra_200|>": 254}},
    "Emu3VQVAE": {"channel_multiplier": [1, 1], "attn_resolutions": [], "num_res_blocks": 1, "codebook_size": 64},
    "EncoderDecoder": {"encoder": _TINY | {"model_type": "bert"}, "decoder": _DECODER},
    "Esm": {"pad_token_id": 1},
    "FocalNet": {"embed_dim": 16, "hidden_sizes": [32, 64, 128, 128]},
    "Gemma3nText": {"num_hidden_layers": 4, "layer_types": _WINDOWS * 2, "num_kv_shared_layers": 2}
    | {"intermediate_size": 128, "activation_sparsity_pattern": [0.0] * 4},
    "Gemma4Text": {"global_head_dim": 32},
    "Gemma4UnifiedText": {"global_head_dim": 32},
    "GPTNeo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "Granite4Vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "2/4"},
    "GraniteMoeHybrid": {"layer_types": _HYBRID},
    "Informer": {"prediction_length": 4},
    "Jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "JanusVQVAE": {"channel_multiplier": [1, 1]},
    "Kolibri1_1": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "indexed_attention"]}
    | {"index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0], "index_num_heads": 2},
    "Lfm2Moe": {"layer_types": ["conv", "full_attention"]},
    "Llama4Vision": {"intermediate_size": 256},
    "LongcatFlash": {"zero_expert_num": 1, "moe_topk": 5},
    "LwDetr": {"projector_scale_factors": [1.0]},
    "LwDetrViT": {"image_size": 128},
    "Mamba2": {"num_heads": 8},
    # At other widths, OneFormer and (in transformers 5.17) this one leave convolutions unregistered and unloaded.
    "Mask2Former": {"feature_size": 64, "mask_feature_size": 64},
    "MoonshineStreaming": {"num_key_value_heads": 4},
    "MuseGlimmer": {"out_hidden_size": 256},
    "MuseSparkAudio": {"out_hidden_size": 64},
    "OneFormer": {"conv_dim": 64, "mask_dim": 64},
    "PaddleOCRText": {"rope_parameters": _ROPE},
    "Perceiver": {"num_self_attends_per_block": 2, "num_latents": 16},
    "Phimoe": {"num_local_experts": 2, "num_experts_per_tok": 2},
    "PPDocLayoutV2": {"encoder_hidden_dim": 256, "d_model": 256, "class_thresholds": [0.5] * 2, "class_order": [0, 1]},
    "Qwen2_5OmniThinker": {"vision_start_token_id": 200},
    "Qwen3OmniMoeThinker": {"vision_start_token_id": 200},
    "Qwen4ExpText": {"indexer_kv_heads": 1, "indexer_budget": 64, "indexer_compress_ratio": 2}
    | {"ngram_vocab_size_base": 128, "split_ngram_parts": 2},
    "RecurrentGemma": {"num_hidden_layers": 3},
    "Sam2HieraDet": {"hidden_size": 96},
    "SamHQMaskDecoder": {"vit_dim": 64},
    "SamHQVision": _SAM | {"global_attn_indexes": [0]},
    "SamVision": _SAM,
    "ShieldGemma2": {"yes_token_index": 10, "no_token_index": 11},
    "SpeechEncoderDecoder": {"encoder": _TINY | {"model_type": "wav2vec2"}, "decoder": _DECODER},
    "Step3p7Text": {"sliding_window": 8},
    "TimeSeriesTransformer": {"prediction_length": 4},
    "UperNet": {"use_auxiliary_head": False},
    "VideoPrismVision": {"image_size": 72},
    "VisionEncoderDecoder": {"encoder": _VIT, "decoder": _DECODER},
    "VisionTextDualEncoder": {"vision_config": _VIT, "text_config": _TINY | {"model_type": "bert"}},
    "VitPoseBackbone": {"num_experts": 1},
    "Vits": {"speaking_rate": 1000.0},  # one frame for each token, however its duration is rounded
    "xLSTM": {"qk_dim_factor": 1.0},
    "Zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
    | {"attention_hidden_size": 128, "attention_head_dim": 32},
    "Zaya": {"num_experts_per_tok": 1},
    "ZoeDepth": {"bottleneck_features": 64},
}


def overrides_for(config_class: type) -> dict[str, Any]:
    return copy.deepcopy(_OVERRIDES.get(config_class.__name__.removesuffix("Config"), {}))
