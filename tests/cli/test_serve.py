"""`hf-w8a8 serve` in a process of its own, asked by OpenAI's client on loopback."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import commands, internlm
from tests.support.commands import answer, invoke
from tests.support.processes import ROOT

openai = pytest.importorskip("openai")

QUESTIONS = ["w1", "w2 w3 w4", "w50 w6", "w7 w8 w9 w10 w11"]
TOKENS = 24


@contextlib.contextmanager
def serving(log, *arguments):
    """A client of the server, which chooses a free port and says so in its log."""
    command = [sys.executable, "-m", "hf_w8a8", "serve", *map(str, arguments), "--host=127.0.0.1", "--port=0"]
    paths = os.pathsep.join([str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    with log.open("w") as file:
        server = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + 600
        while not (found := re.search(r"running on (http://127\.0\.0\.1:\d+)", log.read_text())):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        direct = openai.DefaultHttpxClient(trust_env=False)  # no proxy
        with openai.OpenAI(base_url=f"{found[1]}/v1", api_key="none", max_retries=0, http_client=direct) as client:
            yield client
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # with the model's process
        server.wait()


def ask(client, folder, question, **options):
    messages = [{"role": "user", "content": question}]
    return client.chat.completions.create(
        model=str(folder), messages=messages, max_tokens=TOKENS, temperature=0, **options
    )


@torch.no_grad()
def assert_is_greedy(model, prompt, text):
    """Each token is the model's best after those before it, up to a tie that another order of sums may flip."""
    words = commands.tokenizer()
    ids, served = words(prompt).input_ids, words(text).input_ids
    for _ in range(TOKENS):
        scores = model(torch.tensor([ids], device=model.device)).logits[0, -1]
        near_the_best = (scores > scores.max() - 0.1).nonzero()[:, 0].tolist()
        unseen = [token for token in near_the_best if token in words.all_special_ids]  # the server drops these
        assert (served and served[0] in near_the_best) or unseen
        ids.append(served.pop(0) if served and served[0] in near_the_best else unseen[0])
        if ids[-1] == words.eos_token_id:
            break
    assert not served


def expected_of(model):
    return [answer(model, f"user {question} assistant", TOKENS) for question in QUESTIONS]


@pytest.mark.subprocess
def test_a_float_checkpoint_is_served_in_int8(folder, int8, tmp_path):
    with serving(tmp_path / "log", folder, "--device=cpu", "--no-rotate", "--keep-float=o_proj") as client:
        served = [ask(client, folder, question).choices[0].message.content for question in QUESTIONS]
        pieces = [
            chunk.choices[0].delta.content or "" for chunk in ask(client, folder, "w1", stream=True) if chunk.choices
        ]
    assert served == expected_of(int8(rotate=False, modules_to_not_convert=["o_proj"]))
    assert served != expected_of(commands.chat_model()) and served != expected_of(int8())
    assert "".join(pieces).strip() == served[0] and len(pieces) > 2
    assert "12 of 15 layers in INT8" in (tmp_path / "log").read_text()


@pytest.mark.subprocess
def test_a_saved_model_with_continuous_batching(int8, device, tmp_path):
    saved = commands.saved(model := int8(device), tmp_path / "int8")
    flags = "--continuous-batching", "--cb-num-blocks=16", "--cb-max-batch-tokens=32", f"--device={device}"
    with serving(tmp_path / "log", saved, *flags) as client, ThreadPoolExecutor(len(QUESTIONS)) as pool:
        served = list(pool.map(lambda question: ask(client, saved, question).choices[0].message.content, QUESTIONS))
    for question, text in zip(QUESTIONS, served, strict=True):
        assert_is_greedy(model, f"user {question} assistant", text)
    assert len(set(served)) == len(QUESTIONS) and "14 of 15 layers in INT8" in (tmp_path / "log").read_text()


def test_what_cannot_be_served_is_refused_before_a_server_starts(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("uvicorn.Server", lambda *args, **kwargs: pytest.fail("A server was started."))
    gptq = internlm.edited(folder, tmp_path / "gptq", quantization_config={"quant_method": "gptq", "bits": 4})
    for arguments, message in [
        ([folder, "--quantization", "bnb-8bit"], "Leave it out"),
        ([folder, "--continuous-batching", "--int8-kv-cache"], "float cache of its own"),
        ([folder, "--activations", "static"], "--calibration"),
        ([tmp_path / "absent"], "no folder"),
        ([tmp_path / "model.GGUF"], "already quantized"),
        ([gptq], "already quantized (gptq)"),
        ([internlm.write(tmp_path / "internlm2", "internlm2")], "not internlm2"),
    ]:
        done = invoke("serve", *arguments)
        assert done.exit_code == 1 and message in done.stderr and done.stderr.count("\n") == 1
    done = invoke("serve", folder, "--prot", "0")
    assert done.exit_code == 2 and "--prot" in done.stderr
