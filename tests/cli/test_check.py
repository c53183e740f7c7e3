"""`hf-w8a8 check` against the two models side by side, in float64."""

import copy
import math
import random
import shlex
import statistics
from xml.etree import ElementTree

import pytest
import torch
import transformers
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from hf_w8a8 import W8A8Config, quantize
from hf_w8a8_cli.check import pictures
from hf_w8a8_cli.check.layers import layer_errors
from hf_w8a8_cli.check.verdict import Estimate, estimate, verdict
from tests.support import commands, internlm, models
from tests.support.commands import error_of, invoke, results

TEXT = "\n".join(" ".join(random.Random(line).choices(commands.WORDS[6:-1], k=15)) for line in range(10))
IDS = torch.tensor(commands.tokenizer()(TEXT).input_ids)
MIXTRAL = {"num_local_experts": 3, "intermediate_size": 64}


@pytest.fixture(autouse=True)
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hf_w8a8_cli.check.cost._RUNS", 1)
    (tmp_path / "text.txt").write_bytes(b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode() + b"\r\n\r\n")


def check(folder, *flags, device="cpu"):
    (result,) = results("check", folder, "--text", "text.txt", "--device", device, *flags)
    return result


@torch.no_grad()
def measures(model, original, windows):
    def predictions(each):
        return [each(ids[None].to(each.device)).logits[0].double().log_softmax(-1).cpu() for ids in windows]

    actual, expected = predictions(model), predictions(original)
    surprise = torch.cat([-rows[range(len(ids) - 1), ids[1:]] for rows, ids in zip(actual, windows, strict=True)])
    actual, expected = torch.cat(actual), torch.cat(expected)
    return {
        "kl": (expected.exp() * (expected - actual)).sum(-1).mean().item(),
        "perplexity": surprise.mean().exp().item(),
        "top1_agreement": (actual.argmax(-1) == expected.argmax(-1)).double().mean().item(),
    }


@pytest.mark.parametrize(
    ("kind", "fields", "flags", "options"),
    [
        ("llama", {}, [], {}),
        ("mistral", {"tie_word_embeddings": True}, ["--quantize-lm-head"], {"quantize_lm_head": True}),
        ("gemma2", {"head_dim": 16, "final_logit_softcapping": 3.0}, ["--no-rotate"], {"rotate": False}),
        ("mixtral", MIXTRAL, ["--keep-float", "q_proj, k_proj"], {"modules_to_not_convert": ["q_proj", "k_proj"]}),
    ],
)
def test_the_figures(kind, fields, flags, options, device, tmp_path):
    original = commands.chat_model(kind, **fields).to(device)
    result = check(commands.saved(original, tmp_path / "float"), "--window", 64, "--no-plot", *flags, device=device)
    both = {"float": original, "int8": quantize(copy.deepcopy(original), W8A8Config(**options))}
    for name, model in both.items():
        column = result[name]
        for measure, value in measures(model, original, IDS.split(64)).items():
            assert column[measure] == pytest.approx(value, rel=1e-3 if device == "cpu" else 0.05, abs=1e-7), measure
        assert column["weight_bytes"] == sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        assert column["prefill_tokens_per_second"] > 0 and column["decode_tokens_per_second"] > 0
        assert (
            column["peak_gpu_bytes"] is None if device == "cpu" else column["peak_gpu_bytes"] > column["weight_bytes"]
        )
    assert result["int8"]["kl"] > 1e-5 and result["tokens"] == len(IDS) and result["plot"] is None
    assert sorted(path.name for path in tmp_path.iterdir()) == ["float", "text.txt"]


@pytest.mark.parametrize(("kind", "fields", "count"), [("llama", {}, 14), ("mixtral", MIXTRAL, 10)])
def test_each_estimate_is_near_the_divergence_of_that_layer_alone(kind, fields, count):
    original, windows = commands.chat_model(kind, **fields, num_experts_per_tok=3), list(models.ids(16, 64))
    before = models.run(original)
    errors = layer_errors(original, W8A8Config(), windows)
    assert len(errors) == count and torch.equal(models.run(original), before)
    for error in errors[::2] + errors[-1:]:
        alone = quantize(copy.deepcopy(original), W8A8Config([other.name for other in errors if other is not error]))
        assert error.kl == pytest.approx(measures(alone, original, windows)["kl"], rel=0.4), error.name


def test_in_bfloat16_a_cpus_backward_pass_multiplies_in_float32():
    original, windows, dtypes = commands.chat_model(), list(models.ids(8, 64)), set()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.mm.default and torch._C._current_graph_task_id() >= 0:
                dtypes.add(args[0].dtype)
            return func(*args, **(kwargs or {}))

    expected = [error.kl for error in layer_errors(original, W8A8Config(), windows)]
    with Products():
        errors = layer_errors(original.bfloat16(), W8A8Config(), windows)
    assert dtypes == {torch.float32} and [error.kl for error in errors] == pytest.approx(expected, rel=0.4)


@pytest.fixture
def with_an_outlier(tmp_path):
    """The same function, but one input of a down_proj is so large that rounding wipes out the others."""
    model = commands.chat_model()
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight[5] *= 1000
        model.model.layers[1].mlp.down_proj.weight[:, 5] /= 1000
    return commands.saved(model, tmp_path / "$a <b> & $c")


def test_the_harmful_layer_is_named_and_the_advice_works(with_an_outlier, tmp_path):
    short = invoke("check", with_an_outlier, "--text", "text.txt", "--no-smooth", "--no-plot").stdout
    assert "150 tokens are too few" in short and "down_proj" not in short and "mixed" not in short
    (tmp_path / "text.txt").write_text(" ".join(random.Random(0).choices(commands.WORDS[6:-1], k=1024)))
    done = invoke(
        "check", with_an_outlier, "--text", "text.txt", "--device", "CPU", "--plot", "Errors.SVG", "--no-smooth"
    )
    (advice,) = (shlex.split(line) for line in done.stdout.splitlines() if "--keep-float" in line)
    assert advice == ["--keep-float", "model.layers.1.mlp.down_proj"] and "Same top token" in done.stdout
    ElementTree.parse("Errors.SVG")
    assert "1  model.layers.1.mlp.down_proj" in (tmp_path / "Errors.SVG").read_text()

    first, second = check(with_an_outlier, "--no-smooth"), check(with_an_outlier, *advice, "--no-layers", "--no-smooth")
    assert second["int8"]["kl"] == first["mixed"]["kl"] < first["int8"]["kl"] / 10
    assert first["verdict"] == "a clear loss" != second["verdict"]
    assert Image.open(first["plot"]).format == "PNG" and (second["layers"], second["plot"]) == ([], None)


def test_the_layers_errors_are_those_of_the_smoothed_model(with_an_outlier):
    smoothed, plain = check(with_an_outlier), check(with_an_outlier, "--no-smooth")
    assert 0.3 < sum(layer["kl"] for layer in smoothed["layers"]) / smoothed["int8"]["kl"] < 3
    assert smoothed["int8"]["kl"] < plain["int8"]["kl"] / 10


def test_a_model_with_a_tower_is_checked_on_its_language_model(tmp_path):
    result = check(commands.saved(models.build("llava"), tmp_path / "float"), "--tokens", 50)
    assert result["tokens"] == 50 and len(result["layers"]) == 14 and 0 < result["int8"]["kl"] < 1e-3


def test_the_error_bar_is_the_spread_between_texts():
    """Tokens of one block are alike here, so an error from single tokens would be far too small."""
    draw, found = random.Random(0), []
    for _ in range(400):
        counts = [draw.randint(30, 64) for _ in range(16)]
        found.append(estimate([count * draw.gauss(1, 0.5) for count in counts], counts))
    assert statistics.mean(each.error for each in found) == pytest.approx(
        statistics.stdev(each.mean for each in found), rel=0.15
    )


@pytest.mark.parametrize(
    ("kl", "error", "words"),
    [
        (0.002, 1e-4, "nearly lossless"),
        (0.004, 0.001, "between nearly lossless and a small"),
        (math.nan, math.nan, "broken"),
    ],
)
def test_a_verdict_says_no_more_than_the_error_allows(kl, error, words):
    assert verdict(Estimate(kl, error), 4096).startswith(words)


def test_without_a_text_ours_is_long_enough_for_a_verdict(folder):
    (result,) = results("check", folder, "--no-layers", "--device", "cpu")
    assert result["tokens"] >= 1024 and result["text"] is None and "too few" not in result["verdict"]


def test_a_saved_checkpoint_is_compared_with_its_original_and_gets_the_figures_in_its_card(folder, int8, tmp_path):
    saved = commands.saved(int8(rotate=False), tmp_path / "int8")
    result = check(saved, "--original", folder, "--to-card")
    assert result["int8"]["kl"] == check(folder, "--no-rotate", "--no-layers")["int8"]["kl"]
    assert f"| KL from float, nats | 0 | {result['int8']['kl']:.3g} +/- " in (saved / "README.md").read_text()
    for arguments, message in [
        ([folder, "--original", folder], "must be a checkpoint in INT8"),
        ([saved, "--original", saved], "already quantized"),
        ([saved, "--original", folder, "--no-rotate"], "as it is"),
        ([saved, "--original", commands.saved(commands.chat_model(vocab_size=99), tmp_path / "other")], "other tokens"),
        ([folder, "--to-card"], "--to-card needs"),
        ([folder, "--image", "absent.png"], "--image is for"),
    ]:
        assert message in error_of("check", *arguments)


def test_a_stand_in(tmp_path):
    result = check(internlm.write(tmp_path / "float", "internlm2"), "--tokens", 50, "--no-plot")
    assert len(result["layers"]) == 10 and 0 < result["int8"]["kl"] < 1e-2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \r\n", "holds no text"),
        (b"w1 w2", "has 2 tokens"),
        ("w1 w2".encode("utf-16"), "not UTF-8"),
        ("w1 w2".encode("utf-16-le"), "null characters"),
    ],
)
def test_bad_text(content, message, folder, tmp_path):
    (tmp_path / "text.txt").write_bytes(content)
    assert message in error_of("check", folder, "--text", "text.txt")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--text", "absent.txt"], "absent.txt"),
        (["--plot", "plot.jpg"], "must end in .png"),
        (["--plot", "absent/plot.png"], "Cannot write"),
        (["--device", "cuda:99"], "no device 'cuda:99'"),
        (["--activations", "static"], "--calibration"),
        (["--keep-float", "model"], "nothing to quantize"),
        (["--keep-float", "mlp("], "mlp("),
    ],
)
def test_bad_options(flags, message, folder):
    assert message in error_of("check", folder, "--text", "text.txt", *flags)


def test_bad_models(folder, float_folder, int8, tmp_path):
    for model, message in [
        (tmp_path / "absent", "no folder"),
        (tmp_path, "no config.json"),
        (folder / "model.safetensors", "is a file"),
        (float_folder("bert"), "no tokenizer"),
        (float_folder("bert_classifier"), "not BertForSequenceClassification"),
        (float_folder("vit"), "or an embedding model, and not ViT"),
        (float_folder("t5"), "causal language model"),
        (float_folder("llama"), "no tokenizer"),
        (commands.saved(int8(), tmp_path / "int8"), "already quantized"),
        (commands.saved(commands.chat_model(vocab_size=50), tmp_path / "small"), "knows only 50"),
        (internlm.edited(folder, tmp_path / "cut", {"model.norm.weight": None}), "lacks model.norm.weight"),
    ]:
        assert message in error_of("check", model, "--text", "text.txt")


def test_a_mistyped_folder_is_not_blamed_on_the_network(monkeypatch):
    def unreachable(*args, **kwargs):
        raise OSError("No connection.")

    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", unreachable)
    monkeypatch.setattr("hf_w8a8.conversion.source.snapshot_download", unreachable)
    for command in (["check", "modle", "--text", "text.txt"], ["quantize", "modle", "out"]):
        assert error_of(*command) == "modle is no folder here, and did not load from the Hub. No connection."


def test_a_usage_error_is_json_too(folder):
    done = invoke("check", folder, "--text", "text.txt", "--tokens", "3", "--json")
    assert done.exit_code == 2 and done.stdout.startswith('{"error": ') and "--tokens" in done.stdout


@torch.no_grad()
def test_pictures_are_compared_along_the_float_models_description(folder, tmp_path):
    processor = commands.llava(tmp_path / "llava")
    internlm.photo().save("photo.png")
    result = check(tmp_path / "llava", "--image", "photo.png", "--no-layers")
    load = transformers.AutoModelForImageTextToText.from_pretrained
    original, model = load(tmp_path / "llava"), load(tmp_path / "llava", quantization_config=W8A8Config())
    prompt = processor(text=f"user <image> {pictures.QUESTION} assistant", images=internlm.photo(), return_tensors="pt")
    ids = original.generate(**prompt, max_new_tokens=pictures.ANSWER_TOKENS, min_new_tokens=2, do_sample=False)
    expected, actual = (
        each(ids, pixel_values=prompt.pixel_values).logits[0, prompt.input_ids.shape[1] - 1 :].double().log_softmax(-1)
        for each in (original, model)
    )
    kl = (expected.exp() * (expected - actual)).sum(-1).mean().item()
    assert result["pictures"] == 1 and result["int8"]["picture_kl"] == pytest.approx(kl, rel=0.01) and kl > 0
    assert "models of images and text" in error_of("check", folder, "--image", "photo.png")
