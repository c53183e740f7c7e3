"""Which checkpoints load on our classes, which are refused, and what saving keeps."""

import copy
import json
import pickle
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import hf_w8a8
from tests.support import hub, internlm, oracle
from tests.support.internlm import edited, load, question, tokenizer_of, traced_chat
from tests.support.processes import python

pytestmark = pytest.mark.usefixtures("without_gradients")
each_format = pytest.mark.parametrize("int8", [None, {}], ids=["float", "int8"])


def logits_of_chat(model, folder, kind):
    return torch.cat(traced_chat(model, tokenizer_of(folder), **question(kind))[2].logits)


@each_format
def test_both_auto_classes_load_again_and_again_without_remote_code(folder_of, kind, int8):
    before = set(sys.modules)
    models = [load(folder_of(kind), int8, auto) for auto in (AutoModel, AutoModelForCausalLM, AutoModel)]
    first, *others = (logits_of_chat(model, folder_of(kind), kind) for model in models)
    assert all(torch.equal(first, other) for other in others)
    assert not any(name.startswith(("transformers_modules", "torchvision")) for name in set(sys.modules) - before)
    assert models[0].config.use_cache and models[0].generation_config.use_cache
    assert models[0].config._attn_implementation == "sdpa"


def test_what_becomes_int8(folder_of):
    result = hf_w8a8.summary(model := load(folder_of("4khd"), {}))
    in_float = {layer.name.rpartition(".")[2]: layer.reason for layer in result.layers if not layer.quantized}
    assert in_float == {"Plora_A": "low-rank branch", "Plora_B": "low-rank branch", "output": "output head"}
    assert result.fusion == "4 of 4"
    (wo,) = (layer for layer in result.layers if layer.name == "model.layers.0.attention.wo")
    assert (wo.bytes_before, wo.bytes_after) == (4 * 64 * 64, 64 * 64 + 4 * 64 + 4 * 64)
    assert list(model.dequantize().state_dict()) == list(load(folder_of("4khd")).state_dict())
    assert hf_w8a8.summary(model).tower_graphs is None


def test_without_a_vision_config_the_tower_is_clip_l():
    fields = {name: value for name, value in internlm.CONFIGS["vl"].items() if name != "vision_config"}
    config = AutoConfig.for_model("internlm2").from_dict(fields | {"img_size": 490})
    with torch.device("meta"):
        tower = AutoModel.from_config(config).vit.vision_tower.vision_model
    assert tower.embeddings.position_embedding.weight.shape == (1226, 1024)
    assert len(tower.encoder.layers) == 24 and tower.config.hidden_act == "quick_gelu"


@pytest.mark.parametrize(("kind", "model_type"), [("vl", "internlm"), ("4khd", "internlm2")])
def test_xcomposer2_that_its_authors_code_saved_again(folder_of, tmp_path, kind, model_type):
    leftovers = {
        "vit.vision_tower.vision_model.post_layernorm.weight": torch.ones(32),
        "vit.vision_tower.vision_model.embeddings.position_ids": torch.arange(10)[None],
        "model.layers.0.attention.rotary_emb.inv_freq": torch.ones(8),
    }
    auto_map = {key: f"team/base--{value}" for key, value in internlm.CONFIGS[kind]["auto_map"].items()}
    folder = edited(folder_of(kind), tmp_path / "again", leftovers, model_type=model_type, auto_map=auto_map)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    for name in ("model.safetensors", "generation_config.json"):
        (folder / name).unlink()
    model = load(folder, {})
    assert torch.equal(logits_of_chat(model, folder, kind), logits_of_chat(load(folder_of(kind), {}), folder, kind))
    assert model.generation_config.use_cache
    model.save_pretrained(tmp_path / "saved")
    assert type(load(tmp_path / "saved")) is type(model)


REWARD = internlm.remote_code("InternLM2Config", "InternLM2ForRewardModel")
RANK_256 = {"model.layers.0.attention.wqkv.Plora_A.weight": torch.zeros(256, 64)}


@each_format
@pytest.mark.parametrize(
    ("kind", "tensors", "fields", "cause"),
    [
        ("internlm2", {}, REWARD, "names InternLM2ForRewardModel"),
        ("internlm2", {}, {"architectures": ["InternLM2ForMaskedLM"]}, "ForMaskedLM"),
        ("internlm2", {"v_head.weight": torch.ones(1, 64)}, {}, "holds v_head.weight"),
        ("internlm2", {"output.weight": None}, {}, "lacks output.weight"),
        ("4khd", RANK_256, {}, "Plora_A.weight has shape .* XComposer 2.5"),
        ("4khd", {"video_mem_proj.0.weight": torch.ones(2, 2)}, {}, "video_mem_proj.*XComposer 2.5"),
        ("vl", {"vit.vision_tower.vision_model.pre_layrnorm.bias": None}, {}, "lacks vit"),
        ("vl", {}, {"auto_map": {}, "model_type": "internlm2"}, "holds .*Plora_A"),
    ],
)
def test_other_models_are_refused(folder_of, tmp_path, kind, tensors, fields, cause, int8):
    with pytest.raises(ValueError, match=rf"{cause}.*set_stand_ins\(False\)"):
        load(edited(folder_of(kind), tmp_path / "other", tensors, **fields), int8)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("internlm2", {"rope_scaling": {"type": "yarn", "factor": 2.0}}),
        ("internlm2", {"rope_scaling": {"type": "linear"}}),
        ("internlm", {"rotary": {"base": 100, "type": "other"}}),
    ],
)
def test_unknown_rotary_settings_are_refused(folder_of, kind, fields):
    with pytest.raises(ValueError, match=f"`{next(iter(fields))}` needs"):
        load(folder_of(kind), **fields)


OWN_CODE = """
import torch, transformers

class Config(transformers.PreTrainedConfig):
    model_type = "internlm2"

class Scorer(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.body = torch.nn.Linear(64, 64, bias=False)
        self.post_init()

    def forward(self, x):
        return self.body(x)
"""
OPT_OUT = """
import sys, torch, hf_w8a8
from transformers import AutoModel, AutoTokenizer

hf_w8a8.set_stand_ins(False)
model = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True, quantization_config=hf_w8a8.W8A8Config())
print(type(model).__name__, model.body.weight.dtype, round(model(torch.ones(64)).mean().item(), 2))
try:
    AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True)
except OSError as error:
    print("t_fast.py" in str(error))
hf_w8a8.set_stand_ins(True)
print(type(AutoModel.from_pretrained(sys.argv[2], trust_remote_code=True)).__name__)
"""


@pytest.mark.subprocess
def test_opting_out_runs_the_checkpoints_own_code_on_int8_layers(folder_of, tmp_path):
    fields = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Scorer"}, "attn_implementation": "eager"}
    folder = edited(folder_of("internlm2"), tmp_path / "own", {"body.weight": torch.eye(64)}, **fields)
    (folder / "own.py").write_text(OWN_CODE)
    output = python("-c", OPT_OUT, str(folder), str(folder_of("internlm2")), HF_MODULES_CACHE=str(tmp_path / "code"))
    assert output.split() == ["Scorer", "torch.int8", "1.0", "True", "InternLM2ForCausalLM"]


@pytest.mark.parametrize("int8", [None, {"kv_cache": "int8"}, {"rotate": False, "quantize_lm_head": True}], ids=str)
def test_saving_and_reloading_changes_no_bit(folder_of, tmp_path, kind, int8, device):
    model = load(folder_of(kind), int8, device_map=device)
    model.save_pretrained(tmp_path)
    tokenizer_of(folder_of(kind)).save_pretrained(tmp_path)
    again = load(tmp_path, device_map=device)
    assert torch.equal(logits_of_chat(again, tmp_path, kind), logits_of_chat(model, folder_of(kind), kind))

    published, saved = (load_file(folder / "model.safetensors") for folder in (folder_of(kind), tmp_path))
    assert {name for name in saved if not name.endswith(("_scale", "_divisor"))} == set(published)
    config = json.loads((tmp_path / "config.json").read_text())
    kept = internlm.CONFIGS[kind].keys() - {"attn_implementation", "use_cache", "architectures", "vision_config"}
    assert all(config[name] == internlm.CONFIGS[kind][name] for name in kept)


def test_quantizing_in_memory_copying_and_pickling(folder_of):
    expected = logits_of_chat(load(folder_of("vl"), {}), folder_of("vl"), "vl")
    model = hf_w8a8.quantize(load(folder_of("vl")))
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits_of_chat(each, folder_of("vl"), "vl"), expected)


@pytest.mark.parametrize("on_disk", ["model.layers.1", "vit", "model.tok_embeddings"])
def test_offloading(folder_of, tmp_path, on_disk):
    model = load(folder_of("vl"), {})
    model.save_pretrained(tmp_path / "saved")
    parts = "model.tok_embeddings model.layers.0 model.layers.1 model.norm model.rotary_emb output vision_proj vit"
    places = dict.fromkeys(parts.split(), "cpu") | {on_disk: "disk"}
    offloaded = load(tmp_path / "saved", device_map=places, offload_folder=tmp_path / "disk")
    assert torch.equal(*(logits_of_chat(each, folder_of("vl"), "vl") for each in (model, offloaded)))


@each_format
def test_a_saved_adapter_loads_on_top(folder_of, tmp_path, int8):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(target_modules=["attention.wqkv", "feed_forward.w1"], init_lora_weights=False)
    adapted = peft.get_peft_model(load(folder_of("vl"), int8), lora).eval()
    adapted.save_pretrained(tmp_path)
    expected = logits_of_chat(adapted.get_base_model(), folder_of("vl"), "vl")
    assert torch.equal(logits_of_chat(load(tmp_path, int8), folder_of("vl"), "vl"), expected)
    assert not torch.equal(logits_of_chat(load(folder_of("vl"), int8), folder_of("vl"), "vl"), expected)


def test_a_released_checkpoint_still_opens(device):
    """This folder is never written again."""
    folder = Path(__file__).parents[2] / "checkpoint" / "released" / "v1-xcomposer2-4khd"
    model, expected = load(folder, device_map=device), load_file(folder / "expected.safetensors", device)
    inputs, im_mask = model.interleav_wrap_chat(
        tokenizer_of(folder), "<ImageHere>it", model.encode_img(expected["pixels"]), [], ""
    )
    assert oracle.relative_error(model(**inputs, im_mask=im_mask).logits[:, -4:], expected["logits"]) < 0.015


PUSH = """
import sys, hf_w8a8
from PIL import Image
from transformers import AutoModel, AutoTokenizer

def chat(source, **options):
    model = AutoModel.from_pretrained(source, trust_remote_code=True, **options)
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=True)
    print(ascii(model.chat(tokenizer, "<ImageHere>it ?", Image.new("L", (9, 9)), do_sample=False, max_new_tokens=8)))
    return model, tokenizer

for part in chat(sys.argv[1], quantization_config=hf_w8a8.W8A8Config(kv_cache="int8")):
    part.push_to_hub("team/model")
print(hf_w8a8.summary(chat("team/model")[0]).kv_cache)
"""


@pytest.mark.subprocess
def test_pushing_and_chatting_from_the_hub(folder_of, tmp_path):
    with hub.serve() as server:
        environment = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
        environment |= {"HF_TOKEN": "hf_test", "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
        before, after, cache = python("-c", PUSH, str(folder_of("vl")), **environment).splitlines()
    assert before == after and cache == "INT8"
    assert not any(name.endswith(".py") for name in server.files)
