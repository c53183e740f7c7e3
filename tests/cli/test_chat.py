"""`hf-w8a8 chat` against `generate` on prompts that are spelled out."""

import numpy as np
import pytest
import torch
import transformers as t
from safetensors.torch import load_file

from hf_w8a8 import W8A8Config
from hf_w8a8_cli.chat import command as chat_command
from hf_w8a8_cli.commands import Chat
from tests.support import commands, internlm, internvl
from tests.support.commands import answer, error_of, invoke, results

SHORT = ("--max-new-tokens", 8, "--temperature", 0, "--device", "cpu")


def answers(folder, lines, *flags):
    return [line["answer"] for line in results("chat", folder, *SHORT, *flags, input=lines)]


def test_a_conversation(folder, int8, device):
    lines = "\ufeffw1 w2\r\n\r\n  w3 \r\n/CLEAR\r\nw3\r\n/exit\r\nw4\r\n"
    first, second, anew = answers(folder, lines, "--system", "w9", "--no-rotate", "--device", device)
    model = int8(device, rotate=False)
    assert first == answer(model, "system w9 user w1 w2 assistant")
    assert second == answer(model, f"system w9 user w1 w2 assistant {first} user w3 assistant")
    assert anew == answer(model, "system w9 user w3 assistant") != second


def test_an_unknown_command_is_not_sent_and_a_second_slash_sends_it(folder, int8):
    assert "/claer is no command" in error_of("chat", folder, *SHORT, input="/claer\n")
    assert answers(folder, "//claer\n") == [answer(int8(), "user /claer assistant")]


def test_stdout_holds_the_answers_alone(folder, int8):
    done = invoke("chat", folder, *SHORT, input="w1\n")
    assert done.stdout == answer(int8(), "user w1 assistant") + "\n" and "14 of 15 layers in INT8" in done.stderr


def test_a_saved_model_keeps_its_settings(int8, tmp_path):
    saved = commands.saved(model := int8(rotate=False, modules_to_not_convert=["o_proj"]), tmp_path)
    assert answers(saved, "w1\n", "--max-new-tokens", 40) == [answer(model, "user w1 assistant", 40)]
    assert "Warning: This checkpoint is already quantized" in invoke("chat", saved, "--keep-float", "q_proj").stderr


def test_sampling_follows_the_seed(folder):
    first, again, other = (answers(folder, "w1\n", "--temperature", 1.5, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.fixture
def photos(tmp_path):
    for seed in range(2):
        internlm.photo(seed=seed).save(tmp_path / f"photo {seed}.png")
    return [tmp_path / f"photo {seed}.png" for seed in range(2)]


def test_images_through_a_processor(photos, tmp_path):
    processor = commands.llava(folder := tmp_path / "llava")
    model = t.AutoModelForImageTextToText.from_pretrained(folder, quantization_config=W8A8Config())

    def expected(prompt, *seeds):
        inputs = processor(text=prompt, images=[internlm.photo(seed=seed) for seed in seeds], return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs.input_ids.shape[1] :]
        return processor.decode(ids, skip_special_tokens=True)

    first, second = answers(folder, f"w1\n/image '{photos[1]}'\nw2\n", "--image", photos[0])
    assert first == expected("user <image> w1 assistant", 0) != expected("user <image> w1 assistant", 1)
    assert second == expected(f"user <image> w1 assistant {first} user <image> w2 assistant", 0, 1)

    photos[0].write_text("no picture")
    assert "Cannot read the image" in error_of("chat", folder, "--image", photos[0])
    assert "needs the path" in error_of("chat", folder, input="/image\n")


@pytest.mark.parametrize("kind", ["internlm2", "vl"])
def test_internlm(kind, photos, tmp_path):
    folder, has_tower = internlm.write(tmp_path / "float", kind), kind == "vl"
    model, tokenizer = internlm.load(folder, {}), internlm.tokenizer_of(folder)
    options = {"max_new_tokens": 8, "do_sample": False, "meta_instruction": "the"}
    options |= {"image": internlm.photo()} if has_tower else {}
    first, history = model.chat(tokenizer, "<ImageHere>" * has_tower + "is it ?", **options)
    second, _ = model.chat(tokenizer, "and this", history=history, **options)
    flags = ["--system", "the", *["--image", photos[0]] * has_tower]
    assert answers(folder, "is it ?\nand this\n", *flags) == [first.lstrip(), second.lstrip()]


def test_internvl(photos, tmp_path):
    folder = internvl.write(tmp_path / "float", "qwen2")
    # Lone bytes all decode alike, so answers made of them would always match.
    tokenizer, name = internlm.tokenizer_of(folder), "language_model.model.embed_tokens.weight"  # tied to the head
    head = load_file(folder / "model.safetensors")[name]
    head[[token for token in range(len(tokenizer)) if not tokenizer.decode([token]).isascii()]] *= 0.01
    folder = internlm.edited(folder, tmp_path / "readable", {name: head})
    internlm.photo(56, 56).save(photos[0])
    pixels = torch.tensor(np.array(internlm.photo(56, 56))).permute(2, 0, 1)[None] / 255
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    settings = {"max_new_tokens": 8, "do_sample": False}
    expected = internlm.load(folder, {}).chat(tokenizer, (pixels - mean) / deviation, "<image>\nis it ?", settings)
    assert answers(folder, "is it ?\n", "--image", photos[0]) == [expected] != answers(folder, "is it ?\n")


def test_at_a_terminal_a_mistake_does_not_end_the_chat(folder, int8, monkeypatch, capsys):
    typed = iter(["/image photo.png", "w1"])
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda prompt: next(typed, "/exit"))
    chat_command.run(Chat(str(folder), max_new_tokens=8, device="cpu"))
    printed = capsys.readouterr()
    assert "Error: This model takes no images" in printed.err
    assert printed.out == answer(int8(), "user w1 assistant") + "\n"


def test_bad_input(folder, photos, tmp_path):
    assert "takes no images" in error_of("chat", folder, "--image", photos[0])
    assert "not UTF-8" in error_of("chat", folder, input="wé\n".encode("latin-1"))
    refused = commands.invoke("chat", folder, "--temperature", "nan")
    assert refused.exit_code and "--temperature" in refused.stderr

    short = commands.saved(commands.chat_model(max_position_embeddings=12), tmp_path / "short")
    assert len(answers(short, "w1 " * 7)[0].split()) == 3
    assert "has 12 tokens, and the model holds 12" in error_of("chat", short, input="w1 " * 10)
    (short / "chat_template.jinja").unlink()
    assert "no chat template" in error_of("chat", short)
