"""What comes along with the weights, the model card, and the Hub."""

import ast
import json

import pytest
import transformers as t
from huggingface_hub import HfApi, ModelCard
from markdown_it import MarkdownIt

from hf_w8a8 import W8A8Config
from hf_w8a8.conversion import pushing
from tests.support import hub, models
from tests.support.converting import assert_as_on_load, contents, invoke, quantize
from tests.support.internlm import edited
from tests.support.processes import python

BASE_CARD = "\ufeff---\r\nlicense: other\r\nlicense_name: ours\r\nlanguage: [en]\r\ntags: [bf16]\r\n---\r\nTerms.\r\n"


def blocks_of(card):
    return MarkdownIt().parse(card.text)


def test_the_models_own_files_come_along_and_no_others(source_of, tmp_path):
    source = source_of()
    t.CLIPImageProcessor(size=17).save_pretrained(source)
    own = ["LICENSE", "Licence.TXT", "NOTICE.md", "additional_chat_templates/tools.jinja", "1_Pooling/config.json"]
    others = ["optimizer.pt", "pytorch_model.bin", "token.txt", ".env", "train.py", "original/consolidated.pth"]
    others += ["1_raw_data/customers.csv", "1_Pooling/notes.txt", "license_key.txt", "drivers_license.pdf", "dict.txt"]
    others += [
        "churn.model",
        "client_vocab.txt",
        "notice_of_dismissal.pdf",
        "tokenizer_secrets.json",
        "chat_template.bak",
    ]
    for name in (*own, *others):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    (source / "LICENSE").rename(tmp_path / "blob")
    (source / "LICENSE").symlink_to("../blob")

    copied = quantize(source, out := tmp_path / "out")["copied_files"]
    settings = ["chat_template.jinja", "generation_config.json", "preprocessor_config.json"]
    assert set(copied) == {*own, *settings, "tokenizer.json", "tokenizer_config.json"}
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in copied)
    written = {path.as_posix() for path, data in contents(out).items() if data}
    assert written == {*copied, "config.json", "model.safetensors", "README.md"}
    assert not (out / "LICENSE").is_symlink()
    assert (out / "model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode


def test_files_that_the_models_own_name_come_along(source_of, tmp_path):
    source = source_of()
    settings = json.loads((source / "tokenizer_config.json").read_text())
    named = {
        "tokenizer_config.json": json.dumps(settings | {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}),
        "own.py": "from .helper import x\nVOCABULARY = './own.tiktoken'",
        "helper.py": "x = 1",
        "own.tiktoken": "",
        "modules.json": '[{"path": ""}, {"path": "2_Dense"}, {"path": ".."}]',
        "2_Dense/config.json": "{}",
        "Acme Terms": "",
    }
    card = "---\nlicense: other\nlicense_name: acme\nlicense_link: https://example.org/Acme%20Terms\n---\n"
    for name, text in (named | {"README.md": card, "deploy.py": "", "2_Dense/log.csv": "", "b.tiktoken": ""}).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    line = next(line for line in invoke(source, tmp_path / "out").stdout.splitlines() if line.startswith("Copied "))
    usual = {"chat_template.jinja", "generation_config.json", "tokenizer.json", "BASE_MODEL_CARD.md"}
    assert set(line.removeprefix("Copied ").split(", ")) == usual | named.keys()


def test_generation_settings_of_an_old_config_survive(float_folder, tmp_path):
    source = edited(float_folder("llama"), tmp_path / "float", num_beams=3, max_length=77)
    (source / "generation_config.json").unlink()
    quantize(source, tmp_path / "out")
    settings = t.AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config
    assert (settings.num_beams, settings.max_length) == (3, 77)


def test_the_card_is_true_and_its_example_runs(source_of, tmp_path, monkeypatch):
    ((source := source_of()) / "README.md").write_bytes(BASE_CARD.encode())
    done = invoke(source, tmp_path / "out", "--no-rotate", "--int8-kv-cache")
    assert done.stdout.startswith("LlamaForCausalLM: 14 of 15 layers in INT8, 0.3 MiB -> 0.1 MiB")

    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert (card.data.license, card.data.license_name, card.data.language) == ("other", "ours", ["en"])
    assert "bf16" not in card.data.tags and str(tmp_path) not in card.content
    assert "| 0.3 MiB | 0.1 MiB |" in card.text and "14 of 15" in card.text
    assert (tmp_path / "out" / "BASE_MODEL_CARD.md").read_bytes() == BASE_CARD.encode()
    monkeypatch.chdir(tmp_path)
    exec("\n".join(block.content for block in blocks_of(card) if block.info == "python"), names := {})
    assert (names["rotate"], names["kv_cache"], len(models.int8_layers(names["model"]))) == (False, "int8", 14)


def test_the_users_text_stays_text_in_the_card(source_of, tmp_path):
    text = "a'\n```\n<b>{x} {{y}}\n---\n# z"
    source = source_of().rename(tmp_path / text)
    quantize(source, tmp_path / f"{text}2", "--keep-float", text)
    blocks = blocks_of(ModelCard.load(tmp_path / f"{text}2" / "README.md"))
    assert not any("<b>" in block.content for block in blocks if block.type != "fence")
    code = ast.parse("\n".join(block.content for block in blocks if block.info == "python"))
    strings = [node.value for node in ast.walk(code) if isinstance(node, ast.Constant)]
    assert strings.count(text) == 2 and f"{text}2" in strings


def test_an_unreadable_card_is_reported(source_of, tmp_path):
    ((source := source_of()) / "README.md").write_text("---\nlicense: [\n---\n")
    done = invoke(source, tmp_path / "out")
    assert done.exit_code == 0 and "will name no licence" in done.stderr


RUNS = """
import json, sys
from hf_w8a8_cli.app import app
for arguments in json.loads(sys.argv[1]):
    app(["quantize", *arguments, "--json"], standalone_mode=False)
"""


@pytest.mark.subprocess
def test_from_the_hub_and_onto_it(source_of, tmp_path, monkeypatch):
    """The stand-in has one repository, so it is emptied when the second run asks for a new one."""
    ((source := source_of()) / "README.md").write_bytes(BASE_CARD.encode())
    (source / "pytorch_model.bin").write_text("another format")
    created, post = [], hub.Handler.do_POST

    def emptied_at_the_second_request(handler):
        if handler.path.endswith("/repos/create"):
            created.append(handler.path)
            if len(created) == 2:
                handler.server.files.clear()
        post(handler)

    monkeypatch.setattr(hub.Handler, "do_POST", emptied_at_the_second_request)
    runs = [
        ["team/model", str(tmp_path / "downloaded"), "--revision", "v2"],
        ["team/model", str(tmp_path / "never"), "--push", "team/model"],
        [str(source), str(tmp_path / "never"), "--push", "team/model", "--private"],
        [str(source), str(tmp_path / "never"), "--push", "not a name"],
        [str(source), str(tmp_path / "pushed"), "--push", "team/model", "--max-shard-size", "60KB"],
    ]
    with hub.serve() as server:
        server.files |= {path.name: path.read_bytes() for path in source.iterdir()}
        isolated = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_TOKEN": "stand-in"}
        online = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
        printed = python("-c", RUNS, json.dumps(runs), **isolated, **online)
    _, onto_source, onto_public, misnamed, pushed = map(json.loads, printed.splitlines())

    assert_as_on_load(source, tmp_path / "downloaded", W8A8Config())
    assert list((tmp_path / "hub").glob("*/refs/v2"))
    assert not list((tmp_path / "hub").glob("*/snapshots/*/*.bin"))
    card = ModelCard.load(tmp_path / "downloaded" / "README.md")
    assert (card.data.base_model, card.data.license) == ("team/model", "other") and hub.COMMIT in card.text

    assert "already holds a model" in onto_source["error"] and "is public" in onto_public["error"]
    assert "not a name" in misnamed["error"] and not (tmp_path / "never").exists()
    assert server.files == {path.as_posix(): data for path, data in contents(tmp_path / "pushed").items()}
    assert pushed["url"].startswith(server.url) and b"from_pretrained('team/model'" in server.files["README.md"]


def test_a_token_that_cannot_write_is_found_out_at_once(monkeypatch):
    with hub.serve() as server:
        server.is_read_only = True
        monkeypatch.setattr(pushing, "HfApi", lambda: HfApi(endpoint=server.url, token="stand-in"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        with pytest.raises(PermissionError, match="cannot write to team/model"):
            pushing.reserve("team/model", private=False)
