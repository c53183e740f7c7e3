"""Tiny checkpoints of InternViT, InternVL chat and Intern-S1, laid out as the published ones are."""

import contextlib
import json
from types import SimpleNamespace

import torch
import transformers as t
from safetensors.torch import load_file, save_file

from tests.support import internlm

CONTEXT = 322
ADDED = {320: "<img>", 321: "</img>", CONTEXT: "<IMG_CONTEXT>", 323: "<|end|>"}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "initializer_range": 0.1}
TOWER = SIZES | {"num_hidden_layers": 3, "image_size": 56, "patch_size": 14, "drop_path_rate": 0.1}
TEXT = internlm.TEXT | {"vocab_size": 324, "num_key_value_heads": 2, "eos_token_id": 2, "use_cache": False}
# The published files spell out the defaults of transformers 4.
TEXT |= {"id2label": {"0": "LABEL_0", "1": "LABEL_1"}, "tokenizer_class": None, "transformers_version": None}
TEXT |= {"max_length": 20, "top_k": 50, "pruned_heads": {}, "tie_word_embeddings": False, "rope_theta": 100}
MOE = {"head_dim": 16, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LONG = {"type": "su", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
LANGUAGE_MODELS = {
    "internlm2": ("InternLM2", "internlm2-chat", {"bias": False, "rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    "qwen2": ("Qwen2", "internvl2_5", {"tie_word_embeddings": True}),
    "llama": ("Llama", "Hermes-2", {"rope_scaling": {"type": "dynamic", "factor": 3.0}}),
    "phi3": ("Phi3", "phi3-chat", {"rope_scaling": LONG, "max_position_embeddings": 8192, "auto_map": {"A": "m.P"}}),
    "qwen3": ("Qwen3", "internvl2_5", {"head_dim": 16}),
    "qwen3_moe": ("Qwen3Moe", "internvl2_5", MOE),
}

VIT = TOWER | {"model_type": "intern_vit_6b", "architectures": ["InternVisionModel"], "initializer_factor": 0.5}
VIT_300M = VIT | {"norm_type": "layer_norm", "qkv_bias": True, "qk_normalization": False}
S1_TOWER = TOWER | {"model_type": "interns1_vision", "architectures": ["InternVisionModel"], "attention_dropout": 0}
S1_TOWER |= {"image_size": [56, 56], "patch_size": [14, 14], "layer_scale_init_value": 0.5}
S1_TOWER["auto_map"] = {"AutoConfig": "c.InternS1VisionConfig", "AutoModel": "m.InternS1VisionModel"}


def chat_config(kind):
    name, template, fields = LANGUAGE_MODELS[kind]
    return internlm.remote_code("InternVLChatConfig", "InternVLChatModel") | {
        "model_type": "internvl_chat",
        "llm_config": TEXT | fields | {"model_type": kind, "architectures": [f"{name}ForCausalLM"]},
        "vision_config": VIT_300M if kind == "internlm2" else VIT,
        "template": template,
        "ps_version": "v2",
        "force_image_size": 56,
        "dynamic_image_size": True,
        "use_thumbnail": True,
        "max_dynamic_patch": 4,
    }


def s1_config(kind, **tower):
    text = {name: value for name, value in chat_config(kind)["llm_config"].items() if name != "attn_implementation"}
    config = internlm.remote_code("InternS1Config", "InternS1ForConditionalGeneration")
    config["auto_map"]["AutoModel"] = "m.InternS1Model"
    parts = {"text_config": text | {"use_cache": True}, "vision_config": S1_TOWER | tower}
    return config | parts | {"model_type": "interns1", "image_token_id": CONTEXT, "image_seq_length": 4}


CONFIGS = {kind: chat_config(kind) for kind in LANGUAGE_MODELS} | {
    "vit": VIT | {"auto_map": {"AutoConfig": "c.InternVisionConfig", "AutoModel": "m.InternVisionModel"}},
    "vit_300m": VIT_300M,
    "s1": s1_config("qwen3", attention_bias=True, use_mask_token=True, use_mean_pooling=False),
    "s1_moe": s1_config("qwen3_moe", norm_type="rms_norm", use_qk_norm=True),
    "s1_tower": S1_TOWER | {"use_mask_token": True, "use_mean_pooling": False},
}


def write(folder, kind):
    internlm.write(folder, "internlm2")  # for its tokenizer
    (folder / "generation_config.json").unlink()
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["added_tokens_decoder"] |= {index: {"content": text, "special": True} for index, text in ADDED.items()}
    settings["additional_special_tokens"] += ADDED.values()
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    (folder / "config.json").write_text(json.dumps(CONFIGS[kind]))
    config = t.AutoConfig.from_pretrained(folder)
    auto = t.AutoModelForCausalLM if hasattr(config, "vision_config") else t.AutoModel
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = randomized(auto.from_config(config))
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    for name in [name for name in tensors if ".experts." in name]:  # the files store them one by one
        stem, _, stacked = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if stacked == "gate_up_proj" else [stacked]
        for index, expert in enumerate(tensors.pop(name)):
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{stem}.{index}.{part}.weight"] = weight.clone()
    save_file(tensors, folder / "model.safetensors")
    return folder


@torch.no_grad()
def randomized(model):
    """No tensor keeps a value that would hide a mistake, such as a bias of zero or a norm of one."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or name.endswith(("_token", "position_embeddings")):
            parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def stock_tower(folder, prefix=""):
    """transformers' own InternVL tower with an InternViT's weights."""
    config = json.loads((folder / "config.json").read_text())
    config = {"qkv_bias": False, "qk_normalization": True, "norm_type": "rms_norm"} | config.get(
        "vision_config", config
    )
    switches = {"attention_bias": config["qkv_bias"], "use_qk_norm": config["qk_normalization"]}
    tower = t.InternVLVisionModel(t.InternVLVisionConfig(**TOWER, **switches, norm_type=config["norm_type"]))
    names = {"layers.": "layer.", "attn.proj": "attn.projection_layer", "attn.": "attention.", "ls": "lambda_"}
    names |= {"norm1": "layernorm_before", "norm2": "layernorm_after", "class_embedding": "cls_token"}
    names |= {"position_embedding": "position_embeddings", "patch_embedding": "patch_embeddings.projection"}
    state = {}
    for name, tensor in under(folder, prefix).items():
        for theirs, stock in names.items():
            name = name.replace(f".{theirs}", f".{stock}")
        letters = "qkv" if ".qkv." in name else "-"
        for letter, part in zip(letters, tensor.chunk(len(letters)), strict=True):
            state[name.replace("qkv", f"{letter}_proj")] = part
    tower.load_state_dict(state)
    return tower.eval()


def under(folder, prefix):
    tensors = load_file(folder / "model.safetensors")
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def tiles(count=3, height=56, width=56):
    return torch.randn(count, 3, height, width, generator=torch.Generator().manual_seed(count))


@contextlib.contextmanager
def traced(model):
    """Gives the `input_ids`, `attention_mask`, `options` and `output` of the model's last `generate`."""
    call, generate = SimpleNamespace(), model.generate

    def spy(pixel_values, input_ids, attention_mask, **options):
        call.input_ids, call.attention_mask, call.options = input_ids, attention_mask, options
        call.output = generate(pixel_values, input_ids, attention_mask, **options)
        return call.output

    model.generate = spy
    try:
        yield call
    finally:
        del model.generate
