"""XComposer2's `chat`, and how its prompt takes in the images."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hf_w8a8.remote_code import images
from hf_w8a8.remote_code.internlm.chat import Chat, refuse_what_needs_ids, sampling
from hf_w8a8.remote_code.internlm.prompts import UNUSED_TOKENS, XCOMPOSER2_SYSTEM, History, checked_history

MARKER = "<ImageHere>"


class ImageChat(Chat):
    _turns = UNUSED_TOKENS

    def build_inputs(
        self, tokenizer: Any, query: str, history: History | None = None, meta_instruction: str = ""
    ) -> Any:
        """As in the authors' code, the tokenizer puts a second BOS ahead of this one."""
        return tokenizer(["<s>" + self._turns.prompt(query, history, meta_instruction)], return_tensors="pt")

    def interleav_wrap_chat(
        self: Any, tokenizer: Any, query: str, image: Any, history: History | None, meta_instruction: str
    ) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        """`image` is the result of `encode_img`. Gives `{"inputs_embeds": ...}` and its `im_mask`."""
        width = self.config.hidden_size
        if not all(torch.is_tensor(item) and item.shape[1:] == (width,) for item in image):
            raise ValueError(f"`image` must hold embeddings [images, tokens, {width}], as encode_img gives them.")
        pieces: list[tuple[torch.Tensor, bool]] = []
        for index, text in enumerate(self._split_prompt(query, history, meta_instruction, len(image))):
            if index:
                pieces.append((image[index - 1], True))
            if text:  # each piece of text gets a BOS of its own
                pieces.append((self._embed_text(tokenizer, text, True), False))
        self._check_length(sum(len(embeds) for embeds, _ in pieces))
        like = pieces[0][0]
        joined = torch.cat([embeds.to(like) for embeds, _ in pieces])
        im_mask = torch.cat([torch.full((len(embeds),), is_image) for embeds, is_image in pieces])
        return {"inputs_embeds": joined[None]}, im_mask[None].to(like.device, non_blocking=True)

    def chat(  # type: ignore[override]
        self: Any,
        tokenizer: Any,
        query: str,
        image: Any = None,
        history: History | None = None,
        streamer: Any = None,
        max_new_tokens: int = 1024,
        do_sample: bool = True,
        temperature: float = 1.0,
        top_p: float = 0.8,
        repetition_penalty: float = 1.005,
        meta_instruction: str = XCOMPOSER2_SYSTEM,
        **generate_kwargs: Any,
    ) -> tuple[str, History]:
        """The response, and a new history that ends with this turn.

        `image` is a path, a PIL image, a tensor or a list of them: one for each `<ImageHere>`, the history's included.
        """
        options = {"streamer": streamer, "max_new_tokens": max_new_tokens, "repetition_penalty": repetition_penalty}
        options |= sampling(do_sample, temperature, top_p) | generate_kwargs
        return self._chat(tokenizer, query, image, history, meta_instruction, self._encode, options)

    @torch.no_grad()
    def _chat(
        self: Any,
        tokenizer: Any,
        query: str,
        image: Any,
        history: History | None,
        system: str,
        encode: Callable[[list[Any]], Sequence[torch.Tensor]],
        options: dict[str, Any],
    ) -> tuple[str, History]:
        listed = images.listed(image)
        # Both fail before any image is read.
        self._split_prompt(query, history, system, len(listed))
        self._check_length(len(listed) * self._tokens_per_view)
        if not listed:
            inputs = self.build_inputs(tokenizer, query, history, system)
        else:
            refuse_what_needs_ids(options, options.get("generation_config"), self.generation_config)
            with self._in_own_dtype():
                inputs, im_mask = self.interleav_wrap_chat(tokenizer, query, encode(listed), history, system)
            # The authors' repetition penalty starts from a lone BOS.
            start, everything = torch.tensor([[tokenizer.bos_token_id]]), torch.ones_like(im_mask, dtype=torch.long)
            inputs |= {"im_mask": im_mask, "input_ids": start, "attention_mask": everything}
        response = self._respond(tokenizer, inputs, options)
        return response, [*checked_history(history), (query, response)]

    def _split_prompt(self, query: str, history: History | None, system: str, count: int) -> list[str]:
        texts = self._turns.prompt(query, history, system).split(MARKER)
        if len(texts) != count + 1:
            raise ValueError(
                f"The query and the history hold {len(texts) - 1} x {MARKER}, but {count} image(s) were passed. "
                "Each image needs one marker, and later turns pass the earlier images again."
            )
        return texts

    def _check_length(self: Any, tokens: int) -> None:
        """The authors' code cuts such a prompt short, and with it the question."""
        if tokens > self.max_length:
            raise ValueError(
                f"The prompt and its images take {tokens} tokens or more, and `model.max_length` is {self.max_length}. "
                "Shorten the history, pass fewer images or tiles, or raise that limit."
            )

    def _embed_text(self: Any, tokenizer: Any, text: str, add_special_tokens: bool) -> torch.Tensor:
        ids = tokenizer.encode(text, add_special_tokens=add_special_tokens)
        # A blocking copy would wait for the tower.
        ids = torch.tensor(ids, dtype=torch.long).to(self._input_device, non_blocking=True)
        return self.get_input_embeddings()(ids)
