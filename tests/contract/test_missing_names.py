"""A release may drop any undocumented name. That must end only the path which needs it."""

import ast
import json
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_w8a8
from hf_w8a8.checkpoint import key_mapping
from hf_w8a8.compat import private, releases
from hf_w8a8.fallback import log_once
from tests.support import decoders, models
from tests.support.processes import ROOT, python

TABLE = {
    node.targets[0].id: [argument.value for argument in node.value.args]
    for node in ast.parse((ROOT / "hf_w8a8/compat/private.py").read_text("utf-8")).body
    if isinstance(node, ast.Assign)
}
# What the manuals of transformers and torch describe.
DOCUMENTED = {
    *(
        "torch",
        "torch.nn.functional",
        "torch.func",
        "torch.overrides",
        "transformers",
        "transformers.generation",
        "transformers.modeling_outputs",
    ),
    *("transformers.quantizers", "transformers.utils.logging", "transformers.utils.quantization_config"),
    *(
        f"torch.nn.modules.module.register_module_{kind}_registration_hook"
        for kind in ("module", "parameter", "buffer")
    ),
    "transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS",
}
# `import hf_w8a8` does without these, or does not load them.
OPTIONAL = ("remote_code/", "vision_tower/", "conversion/", "checkpoint/hub.py")


def test_other_modules_import_only_documented_names():
    found = []
    for file in (ROOT / "hf_w8a8").rglob("*.py"):
        path = file.relative_to(ROOT / "hf_w8a8").as_posix()
        for node in ast.walk(ast.parse(file.read_text("utf-8"))) if not path.startswith(OPTIONAL) else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith(("transformers", "torch")):
                names = (f"{node.module}.{alias.name}" for alias in node.names if node.module not in DOCUMENTED)
                found += [(path, name) for name in names if name not in DOCUMENTED]
    assert found == []


@pytest.fixture
def hide(monkeypatch):
    def without(name):
        known, stand_in = getattr(private, name), private.absent(path := ".".join(TABLE[name]))
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("hf_w8a8.") and vars(module).get(name) is known:
                monkeypatch.setattr(module, name, stand_in)
        monkeypatch.setattr(private, "ABSENT", [path])
        forget()

    def forget():
        for cached in (releases.is_tested, key_mapping._why_opaque, log_once):
            cached.cache_clear()

    yield without
    monkeypatch.undo()
    forget()


@pytest.mark.parametrize("name", TABLE)
def test_loading_generating_and_saving_need_none_of_them(name, hide, load, tmp_path):
    expected = decoders.generate(load())
    hide(name)
    load().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=hf_w8a8.W8A8Config(kv_cache="int8"))
    decoders.assert_same(decoders.generate(model), expected)
    result = hf_w8a8.summary(model)
    assert result.fusion == "2 of 2" or ("HOOKS" in name and result.fusion.startswith("0 of 2 (2 x this release"))


@pytest.mark.parametrize(
    ("name", "graphs", "logged"),
    [
        ("update_model_kwargs", "1 captured", "decoding runs in transformers' loop"),
        ("tree_map_only", "none (this release of torch has no", "without a graph"),
    ],
)
def test_one_path_ends_and_says_so(name, graphs, logged, hide, kernel_device, caplog):
    hide(name)
    ours, plain = decoders.pair(model=decoders.build(num_hidden_layers=1), device=kernel_device)
    decoders.assert_same(decoders.generate(ours, tokens=2), decoders.generate(plain, tokens=2))
    result = hf_w8a8.summary(ours)
    assert result.fusion == "1 of 1" and result.graphs.startswith(graphs)
    assert logged in caplog.text and TABLE[name][1] in caplog.text


def test_a_tower_that_cannot_see_what_is_recorded_runs_unfused(hide, load):
    expected = models.run(load("vit"), "vit")
    hide("active_collector")
    model = load("vit")
    assert torch.equal(models.run(model, "vit"), expected)
    assert "_active_collector" in hf_w8a8.summary(model).fusion


def test_without_the_rules_of_conversion_a_renamed_model_still_saves_whole(hide, tmp_path):
    hide("rename_source_key")
    model = hf_w8a8.quantize(models.build("vit"))
    model.save_pretrained(tmp_path)
    assert torch.equal(models.run(type(model).from_pretrained(tmp_path), "vit"), models.run(model, "vit"))


def test_without_them_a_rearranged_model_is_refused(hide, load):
    hide("rename_source_key")
    with pytest.raises(ImportError, match="Upgrade hf_w8a8"):
        load("mixtral")


WITHOUT_ANY = """
import importlib, json, operator, sys, torch, transformers
from transformers import AutoModelForCausalLM
table, folder, target = json.loads(sys.argv[1]), *sys.argv[2:]
expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[5, 6, 7]])).logits
# transformers needs these itself, so they are gone only while the package is imported.
table += [("transformers.models.llama.modeling_llama", "LlamaRMSNorm")]
places = [(importlib.import_module(module), *name.rpartition(".")[::2]) for module, name in table]
places = [(operator.attrgetter(owner)(module) if owner else module, name) for module, owner, name in places]
import transformers.quantizers, transformers.generation.utils
needed = "merge_quantization_configs", "RemovableHandle"  # by saved models, and by torch
taken = [(owner, name, vars(owner)[name]) for owner, name in places if name not in needed]
for owner, name, _ in taken:
    delattr(owner, name)
import hf_w8a8
for owner, name, value in taken:
    setattr(owner, name, value)
assert len(hf_w8a8.compat.private.ABSENT) == len(taken) - 1
AutoModelForCausalLM.from_pretrained(folder, quantization_config=hf_w8a8.W8A8Config()).save_pretrained(target)
model = AutoModelForCausalLM.from_pretrained(target)
assert model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=2, min_new_tokens=2).shape == (1, 5)
assert 0 < (model(torch.tensor([[5, 6, 7]])).logits - expected).norm() < 0.03 * expected.norm()
print(hf_w8a8.summary(model))
"""


@pytest.mark.subprocess
def test_the_package_imports_with_all_of_them_gone(float_folder, tmp_path):
    printed = python("-c", WITHOUT_ANY, json.dumps(list(TABLE.values())), float_folder("llama"), tmp_path)
    assert "14 of 15 layers in INT8" in printed and "this release of torch has no" in printed
