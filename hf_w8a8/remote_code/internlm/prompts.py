"""The text that each model was trained to see. The system texts are its authors', and must stay as they are."""

from collections.abc import Sequence
from typing import Any, NamedTuple

History = list[tuple[str, str]]

INTERNLM_SYSTEM = (
    "You are an AI assistant whose name is InternLM (书生·浦语).\n"
    "- InternLM (书生·浦语) is a conversational language model that is developed by Shanghai AI Laboratory "
    "(上海人工智能实验室). It is designed to be helpful, honest, and harmless.\n"
    "- InternLM (书生·浦语) can understand and communicate fluently in the language chosen by the user such as "
    "English and 中文."
)
XCOMPOSER2_SYSTEM = (
    INTERNLM_SYSTEM.replace("InternLM (书生·浦语)", "InternLM-XComposer (浦语·灵笔)").replace(
        "is a conversational", "is a multi-modality conversational"
    )
    + "\n- InternLM-XComposer (浦语·灵笔) is capable of comprehending and articulating responses effectively based on "
    "the provided image."
)


class Turns(NamedTuple):
    """What stands before and after the text of each role. `end` is the token that closes an answer."""

    system: tuple[str, str]
    user: tuple[str, str]
    assistant: str
    end: str

    def prompt(self, query: str, history: Any, system: str | None) -> str:
        if not isinstance(query, str):
            raise TypeError(f"`query` must be a string, not {type(query).__name__}.")
        if not isinstance(system, str | None):
            raise TypeError(f"`meta_instruction` must be a string, not {type(system).__name__}.")
        pieces = [system.join(self.system)] if system else []
        for question, answer in checked_history(history):
            pieces += question.join(self.user), self.assistant, answer, self.end, "\n"
        return "".join((*pieces, query.join(self.user), self.assistant))


def _chatml(start: str, end: str) -> Turns:
    return Turns((f"{start}system\n", f"{end}\n"), (f"{start}user\n", f"{end}\n"), f"{start}assistant\n", end)


BOT = Turns(("<|System|>:", "\n"), ("<|User|>:", "\n"), "<|Bot|>:", "<eoa>")
CHATML = _chatml("<|im_start|>", "<|im_end|>")
UNUSED_TOKENS = _chatml("[UNUSED_TOKEN_146]", "[UNUSED_TOKEN_145]")


def checked_history(history: Sequence[Any] | None) -> History:
    """A new list of the same turns."""
    if not isinstance(history, list | tuple | None):
        raise TypeError(f"`history` must be a list of (query, response) pairs, not {type(history).__name__}.")
    for index, turn in enumerate(history or ()):
        if not (isinstance(turn, list | tuple) and len(turn) == 2 and all(isinstance(text, str) for text in turn)):
            raise ValueError(f"history[{index}] must be a (query, response) pair of strings, not {turn!r:.80}.")
    return list(history or ())
