"""Embedders and rerankers through sentence-transformers, the commands included."""

import random
import re

import pytest
import torch
import transformers as t
from huggingface_hub import ModelCard

import hf_w8a8
from tests.support import commands, text_encoders
from tests.support.processes import python

st = pytest.importorskip("sentence_transformers")
WORDS = [f"{first}{second}" for first in "bcdfghjklm" for second in ("a", "e", "i", "o", "u", "ar", "en", "il", "on")]


def sentences(count, words=9):
    picks = torch.randint(len(WORDS), (count, words), generator=torch.Generator().manual_seed(0))
    return [" ".join(WORDS[pick] for pick in row[: 2 + index % words]) for index, row in enumerate(picks)]


def in_int8(kind, name, **options):
    return kind(str(name), model_kwargs={"quantization_config": hf_w8a8.W8A8Config()}, **options)


def saved(model, folder):
    model.save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    t.BertTokenizer(vocab=vocabulary, model_max_length=40).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return saved(text_encoders.build("bert"), tmp_path_factory.mktemp("bare"))


@pytest.fixture(scope="module")
def embedder(bare, tmp_path_factory):
    """It pools otherwise than the library would by default, and has a further layer."""
    from sentence_transformers.sentence_transformer import modules

    parts = [modules.Transformer(bare), modules.Pooling(64, "max"), modules.Dense(64, 24), modules.Normalize()]
    st.SentenceTransformer(modules=parts, device="cpu").save(folder := str(tmp_path_factory.mktemp("embedder")))
    return folder


def encoded(model):
    return model.encode(sentences(40), convert_to_tensor=True).cpu()


def test_an_embedder_follows_its_float_model_and_survives_saving(embedder, device, tmp_path):
    ours = in_int8(st.SentenceTransformer, embedder, device=device)
    cosines = torch.cosine_similarity(encoded(ours), encoded(st.SentenceTransformer(embedder, device=device)))
    assert 0.999 < cosines.min() < 1
    assert hf_w8a8.summary(ours).fusion == "2 of 2"
    ours.save(str(tmp_path))
    assert torch.equal(encoded(st.SentenceTransformer(str(tmp_path), device=device)), encoded(ours))


def test_queries_replay_one_graph(embedder, kernel_device, monkeypatch):
    ours = in_int8(st.SentenceTransformer, embedder, device=kernel_device)
    first, second = (ours.encode("ba ce di", convert_to_tensor=True) for _ in range(2))
    monkeypatch.setattr("hf_w8a8.graphs.cache.GraphCache._walk", pytest.fail)  # the library moves the model each time
    assert torch.equal(ours.encode("ba ce di", convert_to_tensor=True), first) and torch.equal(second, first)
    assert hf_w8a8.summary(ours).text_graphs == "1 captured"


def test_a_reranker_follows_its_float_model(device, tmp_path):
    model = t.BertForSequenceClassification(t.BertConfig(**text_encoders.SIZES, num_labels=1))
    model.bert.load_state_dict(text_encoders.build("bert").state_dict())
    folder, pairs = saved(model, tmp_path), [(query, each) for query in sentences(3) for each in sentences(12)]
    ours, original = in_int8(st.CrossEncoder, folder, device=device), st.CrossEncoder(folder, device=device)
    scores, expected = (each.predict(pairs, convert_to_tensor=True) for each in (ours, original))
    assert 0 < (scores - expected).abs().max() < 0.2 * expected.std()


def test_the_card_of_an_embedder_loads_it_with_its_pooling(embedder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands.results("quantize", embedder, "int8")
    card, names = ModelCard.load(tmp_path / "int8" / "README.md"), {}
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], names)
    assert card.data.library_name == "sentence-transformers"
    assert torch.cosine_similarity(encoded(names["model"]), encoded(st.SentenceTransformer(embedder))).min() > 0.999
    assert any(layer.quantized for layer in hf_w8a8.summary(names["model"]).layers)


@pytest.mark.parametrize("kind", ["embedder", "bare"])
def test_check_compares_the_embeddings(kind, request, tmp_path):
    folder, draw = request.getfixturevalue(kind), random.Random(0)
    passages = [" ".join(draw.choices(WORDS, k=length)) for length in (16, 32, 40, 40) * 3]
    (text := tmp_path / "text.txt").write_text(" ".join(passages))
    options = "check", folder, "--text", text, "--window", "40", "--device", "cpu"
    result = commands.results(*options)[0]
    models = st.SentenceTransformer(folder, device="cpu"), in_int8(st.SentenceTransformer, folder, device="cpu")
    cosines = torch.cosine_similarity(*(model.encode(passages, convert_to_tensor=True).double() for model in models))
    assert result["passages"] == 12 and result["float"]["nearest_agreement"] == 1
    assert 1 - result["int8"]["mean_cosine"] == pytest.approx(1 - cosines.mean().item(), rel=1e-3)
    assert 1 - result["int8"]["worst_cosine"] == pytest.approx(1 - cosines.min().item(), rel=1e-3)
    assert result["int8"]["weight_bytes"] < result["float"]["weight_bytes"]
    assert "Cosine with float" in commands.invoke(*options).stdout


def test_check_refuses_a_text_of_too_few_passages(embedder, tmp_path):
    (text := tmp_path / "text.txt").write_text("ba " * 4000)
    assert "different passages" in commands.error_of("check", embedder, "--text", text)


@pytest.mark.real_weights
def test_the_example_finds_its_passage():
    assert "tides" in python("examples/search.py").splitlines()[0]
