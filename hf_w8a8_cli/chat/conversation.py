"""A conversation with any chat model: through its chat template, or through a replacement class's own `chat`."""

import functools
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoProcessor

from hf_w8a8.remote_code.internlm import xcomposer2_chat
from hf_w8a8.remote_code.internlm.chat import input_device
from hf_w8a8.remote_code.internlm.configuration import InternLM2Config, InternLMConfig, InternLMXcomposer2Config
from hf_w8a8.remote_code.internvl import chat as internvl_chat
from hf_w8a8.remote_code.internvl.configuration import InternVLChatConfig
from hf_w8a8.remote_code.streaming import growing_responses
from hf_w8a8.vision_tower.intern_vit import InternVLChatTower
from hf_w8a8_cli.inputs import Checkpoint


class Turn(NamedTuple):
    question: str
    images: Sequence[Image.Image]
    answer: str = ""


class Conversation:
    """Made before the model is loaded, so that what the checkpoint lacks shows at once."""

    takes_images = False

    def __init__(self, source: Checkpoint, system: str | None) -> None:
        self.tokenizer, self.system = source.tokenizer(), system
        self.turns: list[Turn] = []

    def ask(self, model: Any, turn: Turn, generation: dict[str, Any]) -> Generator[str, None, None]:
        """The answer, again and again as it grows. Only a turn that ends becomes part of the conversation."""

        def chat(streamer: Any) -> tuple[str, None]:
            return self._answer(model, [*self.turns, turn], generation | {"streamer": streamer, "num_beams": 1}), None

        answer = ""
        for answer in growing_responses(chat, functools.partial(self._decode, model)):
            yield answer
        self.turns.append(turn._replace(answer=answer))

    def _answer(self, model: Any, turns: list[Turn], generation: dict[str, Any]) -> str:
        raise NotImplementedError

    def _decode(self, model: Any, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)


class _Templated(Conversation):
    def __init__(self, source: Checkpoint, system: str | None) -> None:
        super().__init__(source, system)
        self.takes_images = type(source.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        self._processor = source.read(AutoProcessor) if self.takes_images else self.tokenizer
        self._context_length = source.context_length
        if not self._processor.chat_template:
            raise ValueError(f"{source.name} has no chat template. Use a chat or instruct version of the model.")

    def _answer(self, model: Any, turns: list[Turn], generation: dict[str, Any]) -> str:
        messages = [] if self.system is None else [self._message("system", self.system)]
        for turn in turns:
            messages += [self._message("user", turn.question, turn.images), self._message("assistant", turn.answer)]
        inputs = self._processor.apply_chat_template(
            messages[:-1], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        length = inputs["input_ids"].shape[1]
        room = generation["max_new_tokens"] if self._context_length is None else self._context_length - length
        if room < 1:
            raise ValueError(
                f"The conversation has {length} tokens, and the model holds {self._context_length}. "
                "Start anew with /clear, or ask in fewer words."
            )
        limits = {"max_new_tokens": min(generation["max_new_tokens"], room), "max_length": None}
        inputs = inputs.to(input_device(model), **({"dtype": model.dtype} if self.takes_images else {}))
        return self._decode(model, model.generate(**inputs, **generation | limits)[0, length:].tolist())

    def _message(self, role: str, text: str, images: Sequence[Image.Image] = ()) -> dict[str, Any]:
        parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
        return {"role": role, "content": parts if self.takes_images else text}


class _InternLM(Conversation):
    def __init__(self, source: Checkpoint, system: str | None) -> None:
        super().__init__(source, system)
        self.takes_images = isinstance(source.config, InternLMXcomposer2Config)

    def _answer(self, model: Any, turns: list[Turn], generation: dict[str, Any]) -> str:
        *history, (query, _) = _marked(turns, xcomposer2_chat.MARKER)
        given = {"image": _images(turns) or None, "meta_instruction": self.system}
        given = {name: value for name, value in given.items() if value is not None}
        return model.chat(self.tokenizer, query, history=history, **given, **generation)[0]

    def _decode(self, model: Any, ids: list[int]) -> str:
        return model._decode_response(self.tokenizer, ids)


class _InternVL(Conversation):
    takes_images = True

    def __init__(self, source: Checkpoint, system: str | None) -> None:
        super().__init__(source, system)
        with torch.device("meta"):  # only its tiling is used
            self._tower = InternVLChatTower(source.config, depth=1, whole=False)
        self._tower._set_image_processor(None)

    def _answer(self, model: Any, turns: list[Turn], generation: dict[str, Any]) -> str:
        *history, (question, _) = _marked(turns, f"{internvl_chat.MARKER}\n")
        tiles, counts = self._tower._preprocess(images) if (images := _images(turns)) else (None, None)
        if self.system is not None:
            model.system_message = self.system
        generation = generation | {"max_length": None}
        return model.chat(self.tokenizer, tiles, question, generation, history, num_patches_list=counts)

    def _decode(self, model: Any, ids: list[int]) -> str:
        return super()._decode(model, ids).partition(internvl_chat.template_named(model.template).end)[0].strip()


def conversation_with(source: Checkpoint, system: str | None) -> Conversation:
    if isinstance(source.config, InternVLChatConfig):
        return _InternVL(source, system)
    if isinstance(source.config, InternLMConfig | InternLM2Config):
        return _InternLM(source, system)
    return _Templated(source, system)


def _marked(turns: list[Turn], marker: str) -> list[tuple[str, str]]:
    return [(marker * len(turn.images) + turn.question, turn.answer) for turn in turns]


def _images(turns: list[Turn]) -> list[Image.Image]:
    return [image for turn in turns for image in turn.images]
