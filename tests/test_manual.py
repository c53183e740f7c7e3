"""Runs the manual's `python` blocks as they are written, page by page, and its `hf-w8a8 quantize` commands.

Each model that they name is a tiny folder of that name. A block that cannot run by itself is marked `py`.
"""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
import transformers as t
from safetensors.torch import save_file

import hf_w8a8
from hf_w8a8.compat.cache import CACHE
from tests.support import commands, decoders, foreign, internlm, internvl, models, opt
from tests.support.processes import ROOT

BLOCK = re.compile(r"^```python\n(.*?)^```|^(hf-w8a8 quantize \w+/[^\n]*)", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text("utf-8"))
]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def chat_model():
    return commands.chat_model(max_position_embeddings=512)


def published_opt(folder):
    model = opt.build()
    model.config.architectures = ["Int8OPTForCausalLM"]
    model.config.save_pretrained(folder)
    save_file(opt.export(model), folder / "model.safetensors")


def qwen_vl(folder):
    commands.saved(model := decoders.build("qwen2_5_vl"), folder)
    vision = model.config.vision_config
    sizes = {name: getattr(vision, name) for name in ("patch_size", "temporal_patch_size")}
    sizes |= {"merge_size": vision.spatial_merge_size, "min_pixels": 64, "max_pixels": 1024}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes))


def intern_vl(folder):
    config = internvl.CONFIGS["qwen2"]
    sizes = {"force_image_size": 448, "vision_config": config["vision_config"] | {"image_size": 448, "patch_size": 112}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(internvl.CONFIGS, "qwen2", config | sizes)
        internvl.write(folder, "qwen2")


WRITERS = {
    SMOLLM2: lambda folder: commands.saved(chat_model(), folder),
    '"smollm2-w8a8", ': lambda folder: commands.saved(hf_w8a8.quantize(chat_model()), folder),
    "intfloat/e5-small-v2": lambda folder: commands.saved(t.BertModel(t.BertConfig(**BERT)), folder),
    "cross-encoder/ms-marco-MiniLM-L6-v2": lambda folder: commands.saved(
        t.BertForSequenceClassification(t.BertConfig(**BERT, num_labels=1)), folder
    ),
    "internlm/internlm-xcomposer2-vl-7b": lambda folder: internlm.write(folder, "vl"),
    "OpenGVLab/InternVL2_5-8B": intern_vl,
    "Qwen/Qwen2.5-VL-7B-Instruct": qwen_vl,
    "mit-han-lab/opt-13b-smoothquant": published_opt,
    "neuralmagic/granite-3.1-8b-base-quantized.w8a8": lambda folder: foreign.write(models.build("llama"), folder),
}


def write_the_readers_files():
    Path("notes.txt").write_text("w1 w2 w3 w4 w5 w6\n\n" * 40)
    internlm.photo(50, 50).save("cat.jpg")
    internlm.photo(60, 40).save("chart.png")


def follow(page):
    """The names that the page has made."""
    names = {}
    try:
        for code, command in BLOCK.findall(page.read_text("utf-8")):
            if command:
                commands.results(*shlex.split(command, comments=True)[1:])
            code = re.sub(r"\bcache=", f"{CACHE}=", code)  # as its comment tells those with an older transformers
            exec(compile(code, page.name, "exec"), names)
    finally:
        hf_w8a8.set_stand_ins(True)
    return names


@pytest.mark.subprocess
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_runs_as_written(page, device, tmp_path, monkeypatch):
    if (device == "cpu") == torch.cuda.is_available():
        pytest.skip("the manual's code chooses the device")
    monkeypatch.chdir(tmp_path)
    write_the_readers_files()
    for name, write in WRITERS.items():
        if name in page.read_text("utf-8"):
            (folder := Path(name.strip('", '))).parent.mkdir(exist_ok=True)
            write(folder)
    made = follow(page)
    held = [made[name] for name in ("model", "tower", "embedder") if name in made]
    assert held or list(tmp_path.glob("*-w8a8/config.json"))
    assert all(any(each.dtype is torch.int8 for each in model.parameters()) for model in held)
