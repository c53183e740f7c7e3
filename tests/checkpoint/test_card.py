"""The model card that `save_pretrained` writes, and whose words it leaves alone."""

import pytest
from huggingface_hub import ModelCard
from huggingface_hub.errors import EntryNotFoundError
from markdown_it import MarkdownIt
from transformers import AutoModelForCausalLM
from transformers.utils.hub import create_and_tag_model_card

from hf_w8a8 import W8A8Config, export
from hf_w8a8.quantizer.card import add_figures
from tests.support import models


@pytest.fixture
def model(tmp_path):
    models.build("llama").save_pretrained(base := tmp_path / "Tiny-1.5_b")
    (base / "README.md").write_text("---\nlicense: mit\n---\nTerms.")
    return AutoModelForCausalLM.from_pretrained(base, quantization_config=W8A8Config(rotate=False))


def test_it_names_the_model_and_says_how_to_load_it(model, tmp_path, monkeypatch):
    model.save_pretrained(tmp_path / "out")
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert card.text.lstrip().startswith("# `Tiny-1.5_b` with INT8") and "pip install hf-w8a8" in card.text
    assert card.data.license == "mit" and str(tmp_path) not in card.content and "14 of 15" in card.text
    monkeypatch.chdir(tmp_path)
    exec("\n".join(block.content for block in MarkdownIt().parse(card.text) if block.info == "python"), names := {})
    assert names["rotate"] is False and len(models.int8_layers(names["model"])) == 14


@pytest.mark.parametrize("own", [b"Mine.", b"---\nlicense: [\n---\n", "M\xfcller".encode("latin-1"), None])
def test_what_a_person_wrote_stays(model, tmp_path, own):
    model.save_pretrained(tmp_path)
    path = tmp_path / "README.md"
    path.write_bytes(own := own or path.read_bytes().replace(b"## Size", b"## Its size"))
    model.save_pretrained(tmp_path)
    assert path.read_bytes() == own
    for figures in ("first", "second"):
        add_figures(tmp_path, figures)
    assert path.read_bytes().startswith(own.partition(b"\n<!--")[0].rstrip()) and b"first" not in path.read_bytes()
    assert path.read_bytes().count(b"second") == 1


def test_our_own_card_follows_the_model_and_loses_the_figures_of_the_last(model, load, tmp_path):
    load().save_pretrained(tmp_path)
    add_figures(tmp_path, "KL 0.001")
    model.save_pretrained(tmp_path)
    text = (tmp_path / "README.md").read_text()
    assert "rotate = False" in text and "rotate = True" not in text and "KL 0.001" not in text


def test_the_blank_form_of_transformers_gives_way_and_its_tags_stay(model, tmp_path, monkeypatch):
    def absent(*args, **kwargs):
        raise EntryNotFoundError("no card")

    with monkeypatch.context() as patch:
        patch.setattr(ModelCard, "load", absent)
        create_and_tag_model_card("team/model", ["mine"]).save(tmp_path / "README.md")
    model.save_pretrained(tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert {"mine", "hf_w8a8"} <= set(card.data.tags) and "More Information Needed" not in card.text


def test_an_exports_card_names_the_engines_and_its_own_folder(model, tmp_path):
    export(model, tmp_path / "for-vllm")
    text = (tmp_path / "for-vllm" / "README.md").read_text()
    assert "vLLM reads" in text and "from_pretrained('for-vllm'" in text
