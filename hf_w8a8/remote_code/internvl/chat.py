"""InternVL's `chat` and `batch_chat`, with the authors' signatures."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from hf_w8a8.remote_code.internlm.prompts import History, checked_history
from hf_w8a8.remote_code.internvl.templates import template_named

MARKER = "<image>"


class TileChat:
    """A mixin for `InternVLChatModel`. It changes none of its arguments."""

    img_context_token_id: int | None = None

    def chat(
        self: Any,
        tokenizer: Any,
        pixel_values: torch.Tensor | None,
        question: str,
        generation_config: Any,
        history: History | None = None,
        return_history: bool = False,
        num_patches_list: Sequence[int] | None = None,
        IMG_START_TOKEN: str = "<img>",
        IMG_END_TOKEN: str = "</img>",
        IMG_CONTEXT_TOKEN: str = "<IMG_CONTEXT>",
        verbose: bool = False,
    ) -> str | tuple[str, History]:
        """The response, and with `return_history` a new history that ends with this turn.

        `pixel_values` holds the tiles of all images, the history's included. `num_patches_list` says how many belong
        to each `<image>`.
        """
        tiles, history = self._checked_tiles(pixel_values), checked_history(history)
        counts = tile_counts(num_patches_list, 0 if tiles is None else len(tiles), "num_patches_list")
        question = _marked(question, tiles is not None and not history)
        tokens = IMG_START_TOKEN, IMG_CONTEXT_TOKEN, IMG_END_TOKEN
        (response,) = self._answer(tokenizer, tiles, [(question, history, counts)], tokens, generation_config, verbose)
        return (response, [*history, (question, response)]) if return_history else response

    def batch_chat(
        self: Any,
        tokenizer: Any,
        pixel_values: torch.Tensor | None,
        questions: Sequence[str],
        generation_config: Any,
        num_patches_list: Sequence[int] | None = None,
        history: None = None,
        return_history: bool = False,
        IMG_START_TOKEN: str = "<img>",
        IMG_END_TOKEN: str = "</img>",
        IMG_CONTEXT_TOKEN: str = "<IMG_CONTEXT>",
        verbose: bool = False,
        image_counts: Sequence[int] | None = None,
    ) -> list[str]:
        """A response to each question. `num_patches_list` says how many of the tiles belong to each.

        `image_counts` is its older name.
        """
        if history or return_history:
            raise NotImplementedError("batch_chat has no history. Use chat for a conversation.")
        questions = [questions] if isinstance(questions, str) else list(questions)
        if not questions:
            raise ValueError("`questions` is empty.")
        tiles, listed = self._checked_tiles(pixel_values), num_patches_list if image_counts is None else image_counts
        counts = tile_counts(listed, 0 if tiles is None else len(tiles), "num_patches_list", least=0)
        if tiles is None:
            rows: list[Any] = [(_marked(question, False), [], []) for question in questions]
        elif len(counts) == len(questions):
            rows = [(_marked(question, True), [], [count]) for question, count in zip(questions, counts, strict=True)]
        else:
            raise ValueError(
                f"`num_patches_list` needs one entry for each of the {len(questions)} questions: {listed}."
            )
        tokens = IMG_START_TOKEN, IMG_CONTEXT_TOKEN, IMG_END_TOKEN
        return self._answer(tokenizer, tiles, rows, tokens, generation_config, verbose)

    def _answer(
        self: Any,
        tokenizer: Any,
        tiles: torch.Tensor | None,
        rows: list[tuple[str, History, list[int]]],
        image_tokens: tuple[str, str, str],
        generation_config: Any,
        verbose: bool,
    ) -> list[str]:
        template, (start, context, end) = template_named(self.template), image_tokens
        prompts, texts = [], []
        for question, history, counts in rows:
            prompts.append(template.prompt(question, history, self.system_message or ""))
            texts.append(_filled(prompts[-1], [start + context * self.num_image_token * n + end for n in counts]))
        options = _options(generation_config, _id_of(tokenizer, template.end))
        self.img_context_token_id = _id_of(tokenizer, context)

        inputs = tokenizer(texts, return_tensors="pt", padding=len(texts) > 1, padding_side="left")
        output = self.generate(tiles, inputs["input_ids"], inputs["attention_mask"], **options)
        sequences = getattr(output, "sequences", output)
        firsts = sequences[:: len(sequences) // len(rows)]  # with `num_return_sequences`, each row has several
        decoded = tokenizer.batch_decode(firsts.tolist(), skip_special_tokens=True)
        responses = [text.partition(template.end)[0].strip() for text in decoded]
        if verbose:
            for prompt, response in zip(prompts, responses, strict=True):
                print(prompt, response)
        return responses


def tile_counts(listed: Any, tiles: int, name: str, least: int = 1) -> list[int]:
    """How many of the tiles each image has. With no list, they are all one image's."""
    if listed is None:
        return [tiles] if tiles else []
    listed = listed.tolist() if hasattr(listed, "tolist") else listed
    try:
        counts = list(map(operator.index, listed if isinstance(listed, Sequence) else [listed]))
    except TypeError:
        raise TypeError(f"`{name}` must be a list of whole numbers, not {listed!r:.80}.") from None
    if sum(counts) != tiles or any(count < least for count in counts):
        raise ValueError(f"`{name}` must share out the {tiles} tile(s) that were passed, but it is {counts}.")
    return counts


def _marked(question: Any, needs_marker: bool) -> str:
    if not isinstance(question, str):
        raise TypeError(f"A question must be a string, not {type(question).__name__}.")
    return f"{MARKER}\n{question}" if needs_marker and MARKER not in question else question


def _filled(prompt: str, images: list[str]) -> str:
    first, *rest = prompt.split(MARKER)
    if len(rest) != len(images):
        raise ValueError(
            f"The question and the history hold {len(rest)} x {MARKER}, but {len(images)} image(s) were passed. Each "
            "image needs one marker and one entry in `num_patches_list`, and later turns pass the earlier tiles again."
        )
    return first + "".join(map(operator.add, images, rest))


def _id_of(tokenizer: Any, token: str) -> int:
    index = tokenizer.convert_tokens_to_ids(token)
    if index is None or (index == tokenizer.unk_token_id and token != tokenizer.unk_token):
        raise ValueError(f"The tokenizer has no token {token}. Use the checkpoint's own tokenizer and template.")
    return index


def _options(generation_config: Any, stop: int) -> dict[str, Any]:
    """`generate`'s keywords. Finished rows are padded with the stop token, at which the text is cut."""
    if isinstance(generation_config, GenerationConfig):
        generation_config = generation_config.to_diff_dict()
        for bookkeeping in ("transformers_version", "_from_model_config"):
            generation_config.pop(bookkeeping, None)
    if not isinstance(generation_config, Mapping | None):
        raise TypeError(f"`generation_config` must be a dict, not {type(generation_config).__name__}.")
    options = dict(generation_config or {})
    further = options.get("eos_token_id")
    stops = [stop] if further is None else [stop, *torch.as_tensor(further).flatten().tolist()]
    return options | {"eos_token_id": stops, "pad_token_id": stop}
