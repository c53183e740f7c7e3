"""The text that each InternVL model was trained to see. The system texts are its authors', and must not change."""

from typing import Any, NamedTuple

from hf_w8a8.remote_code.internlm.prompts import History

_FIRST_SYSTEM = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。"  # noqa: RUF001
)
_LATER_SYSTEM = (
    "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: RUF001
)


class Template(NamedTuple):
    """What stands before and after the text of each role. `end` is the token that closes an answer."""

    system_message: str
    system: tuple[str, str]
    user: tuple[str, str]
    assistant: tuple[str, str]
    end: str

    def prompt(self, question: str, history: History, system_message: str) -> str:
        pieces = [system_message.join(self.system)]
        for asked, answer in history:
            pieces += asked.join(self.user), answer.join(self.assistant)
        return "".join((*pieces, question.join(self.user), self.assistant[0].rstrip(" ")))


def _tagged(system_message: str, role: str, end: str, gap: str = "") -> Template:
    system, user, assistant = ((role.format(name), end + gap) for name in ("system", "user", "assistant"))
    return Template(system_message, system, user, assistant, end)


TEMPLATES = {
    "internvl_zh": Template("", ("", " "), ("<human>: ", " "), ("<bot>: ", "</s>"), "</s>"),
    "Hermes-2": _tagged(_FIRST_SYSTEM, "<|im_start|>{}\n", "<|im_end|>"),
    "internlm2-chat": _tagged(_FIRST_SYSTEM, "<|im_start|>{}\n", "<|im_end|>"),
    "phi3-chat": _tagged(_FIRST_SYSTEM, "<|{}|>\n", "<|end|>"),
    "internvl2_5": _tagged(_LATER_SYSTEM, "<|im_start|>{}\n", "<|im_end|>", gap="\n"),
}


def template_named(name: Any) -> Template:
    for known, template in TEMPLATES.items():
        if known.lower() == str(name).strip().lower():
            return template
    raise ValueError(
        f"The chat template {name!r} is unknown. Pass `template=` to from_pretrained with one of "
        f"{', '.join(TEMPLATES)}, or call hf_w8a8.set_stand_ins(False) to run the checkpoint's own code."
    )
