"""Tiny checkpoints of the InternLM family, laid out as the published ones are, with random weights."""

import json
import shutil

import numpy as np
import sentencepiece
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoTokenizer

from hf_w8a8 import W8A8Config

TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
    "pad_token_id": 2,
    "attn_implementation": "flash_attention_2",
}
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 56}
SECOND = TEXT | {"num_key_value_heads": 2, "rope_theta": 100, "rope_scaling": None, "bias": False}
COMPOSER = SECOND | {"model_type": "internlmxcomposer2", "vision_config": TOWER, "use_cache": False, "max_length": 900}


def remote_code(config, model):
    return {"auto_map": {"AutoConfig": f"c.{config}", "AutoModel": f"m.{model}", "AutoModelForCausalLM": f"m.{model}"}}


COMPOSER |= remote_code("InternLMXcomposer2Config", "InternLMXComposer2ForCausalLM")
CONFIGS = {
    "internlm": TEXT | {"model_type": "internlm"} | remote_code("InternLMConfig", "InternLMForCausalLM"),
    "internlm2": SECOND | {"model_type": "internlm2"} | remote_code("InternLM2Config", "InternLM2ForCausalLM"),
    "vl": COMPOSER | {"img_size": 42, "rope_scaling": {"type": "dynamic", "factor": 1.0}},
    "4khd": COMPOSER | {"architectures": ["InternLM2ForCausalLM"]},
}
TOKENIZERS = {"internlm": "InternLMTokenizer", "vl": "InternLMXComposer2Tokenizer"}
END, START, EOA = 3, 4, 5


def write(folder, kind):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIGS[kind]))
    (folder / "generation_config.json").write_text(json.dumps({"use_cache": "intern" in kind, "pad_token_id": 2}))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        tensors = AutoModel.from_config(AutoConfig.from_pretrained(folder)).state_dict()
        for name, tensor in tensors.items():
            if name.endswith(("bias", "_GN")) or "norm" in name:
                tensor += 0.2 * torch.randn_like(tensor)
            elif "Plora_B" in name:
                tensor *= 0.5
    save_file(tensors, folder / "model.safetensors")

    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the user and the assistant describe this image . it isn't a system , is it ?"]),
            model_writer=file,
            model_type="bpe",
            vocab_size=TEXT["vocab_size"],
            byte_fallback=True,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            user_defined_symbols=["[UNUSED_TOKEN_145]", "[UNUSED_TOKEN_146]", "<eoa>"],
            minloglevel=2,
        )
    name = TOKENIZERS.get(kind, "InternLM2Tokenizer")
    settings = {"tokenizer_class": name, "auto_map": {"AutoTokenizer": [f"t.{name}", f"t_fast.{name}Fast"]}}
    if kind not in TOKENIZERS:
        added = {END: "<|im_end|>", START: "<|im_start|>"}
        settings["added_tokens_decoder"] = {index: {"content": text, "special": True} for index, text in added.items()}
        settings["additional_special_tokens"] = list(added.values())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def edited(folder, target, tensors=None, **fields):
    """A copy with these fields in its config, and these tensors. A tensor that is None is left out."""
    shutil.copytree(folder, target, copy_function=shutil.copyfile)
    (target / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    merged = load_file(folder / "model.safetensors") | (tensors or {})
    save_file({name: tensor for name, tensor in merged.items() if tensor is not None}, target / "model.safetensors")
    return target


def load(folder, int8=None, auto=AutoModel, **kwargs):
    """`int8` holds the options of a W8A8Config."""
    kwargs |= {} if int8 is None else {"quantization_config": W8A8Config(**int8)}
    return auto.from_pretrained(folder, trust_remote_code=True, **{"dtype": torch.float32} | kwargs)


def tokenizer_of(folder):
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=True)


def photo(width=50, height=30, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def question(kind):
    """Keywords for a short, greedy `chat`."""
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "meta_instruction": ""}
    if "intern" in kind:
        return options | {"query": "is it ?"}
    return options | {"query": "<ImageHere>is it ?", "image": photo()} | ({"hd_num": 2} if kind == "4khd" else {})


def traced_chat(model, tokenizer, **kwargs):
    """`chat`'s result, with the arguments and the output of its `generate`."""
    calls, generate = [], model.generate

    def spy(**arguments):
        calls.append((arguments, generate(**arguments)))
        return calls[-1][1]

    model.generate = spy
    try:
        return model.chat(tokenizer, **kwargs, return_dict_in_generate=True, output_logits=True), *calls[0]
    finally:
        del model.generate
