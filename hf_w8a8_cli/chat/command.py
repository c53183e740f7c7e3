"""`hf-w8a8 chat`: a conversation in the terminal, or with questions from a pipe."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch
import typer
from PIL import Image

from hf_w8a8.compat.pictures import opened
from hf_w8a8.quantizer.summary import summary
from hf_w8a8_cli import inputs, loading
from hf_w8a8_cli.chat.conversation import Conversation, Turn, conversation_with
from hf_w8a8_cli.commands import Chat
from hf_w8a8_cli.console import USER_ERRORS, Output, reporting

COMMANDS = "/image PATH adds a picture to the next question, /clear starts anew, and /exit ends the chat."


chat = Chat  # the command as a function


def run(given: Chat) -> None:
    with reporting(given.as_json) as output:
        config = loading.make_config(given, given.int8_kv_cache)
        placement, generation = loading.placement(given), _generation(given.max_new_tokens, given.temperature)
        source = inputs.Checkpoint(given.model, given.revision, given.trust_remote_code)
        source.check_generates()
        conversation = conversation_with(source, given.system)
        pictures = [_picture(conversation, path) for path in given.image or ()]
        loaded = source.load(config, **placement)
        print(str(summary(loaded)).splitlines()[0], file=sys.stderr)
        if given.seed is not None:
            torch.manual_seed(given.seed)

        at_terminal = sys.stdin.isatty()
        for line in _typed_lines() if at_terminal else _piped_lines():
            command, _, argument = line.partition(" ")
            with _forgiving(output) if at_terminal else contextlib.nullcontext():
                if command.lower() == "/image":
                    pictures.append(_picture(conversation, argument.strip().strip("'\"")))
                elif line.lower() == "/clear":
                    conversation.turns, pictures = [], []
                elif line.lower() in ("/exit", "/quit"):
                    break
                elif re.fullmatch(r"/\w+", command):
                    raise ValueError(
                        f"{command} is no command, or takes nothing after it. {COMMANDS} To send it, write /{command}."
                    )
                elif line:
                    line = line[1:] if re.fullmatch(r"//\w+", command) else line
                    _print_answer(output, line, conversation.ask(loaded, Turn(line, pictures), generation))
                    pictures = []


def _generation(max_new_tokens: int, temperature: float | None) -> dict[str, Any]:
    if temperature is not None and not math.isfinite(temperature):
        raise ValueError(f"--temperature must be a number from 0 up, not {temperature}.")
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    return {"max_new_tokens": max_new_tokens} | ({} if temperature is None else sampling)


def _picture(conversation: Conversation, path: str | Path) -> Image.Image:
    if not conversation.takes_images:
        raise ValueError("This model takes no images.")
    if not path:
        raise ValueError("/image needs the path of a picture.")
    return opened(os.path.expanduser(path))


def _print_answer(output: Output, question: str, answers: Generator[str, None, None]) -> None:
    shown = ""
    with contextlib.closing(answers):  # which stops the model after Ctrl+C
        for answer in answers:
            output.partial(answer.lstrip()[len(shown) :])
            shown = answer.lstrip()
    output.result({"question": question, "answer": shown}, "")


def _typed_lines() -> Iterator[str]:
    print(COMMANDS, file=sys.stderr)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("\n> ").strip()
    print(file=sys.stderr)


def _piped_lines() -> Iterator[str]:
    try:
        yield from map(str.strip, typer.get_text_stream("stdin", encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"The input is not UTF-8 text ({error.reason}).") from None


@contextlib.contextmanager
def _forgiving(output: Output) -> Iterator[None]:
    """A person can try again. The later questions of a pipe would be answered without what they refer to."""
    try:
        yield
    except KeyboardInterrupt:
        output.partial("\n")
    except USER_ERRORS as error:
        output.error(error)
