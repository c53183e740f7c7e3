"""`chat`, `stream_chat` and `build_inputs`, with the authors' signatures."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, ClassVar

import torch

from hf_w8a8.remote_code import streaming
from hf_w8a8.remote_code.internlm.prompts import INTERNLM_SYSTEM, History, Turns, checked_history

_NEED_IDS = ("prefill_chunk_size", "assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens")


class Chat:
    """A mixin for models that generate."""

    _turns: ClassVar[Turns]

    def build_inputs(
        self, tokenizer: Any, query: str, history: History | None = None, meta_instruction: str = ""
    ) -> Any:
        start = "" if getattr(tokenizer, "add_bos_token", True) else tokenizer.bos_token
        return tokenizer([start + self._turns.prompt(query, history, meta_instruction)], return_tensors="pt")

    @torch.no_grad()
    def chat(
        self,
        tokenizer: Any,
        query: str,
        history: History | None = None,
        streamer: Any = None,
        max_new_tokens: int = 1024,
        do_sample: bool = True,
        temperature: float = 0.8,
        top_p: float = 0.8,
        meta_instruction: str = INTERNLM_SYSTEM,
        **generate_kwargs: Any,
    ) -> tuple[str, History]:
        """The response, and a new history that ends with this turn."""
        inputs = self.build_inputs(tokenizer, query, history, meta_instruction)
        options = {"streamer": streamer, "max_new_tokens": max_new_tokens} | sampling(do_sample, temperature, top_p)
        response = self._respond(tokenizer, inputs, options | generate_kwargs)
        return response, [*checked_history(history), (query, response)]

    def stream_chat(
        self,
        tokenizer: Any,
        query: str,
        history: History | None = None,
        max_new_tokens: int = 1024,
        do_sample: bool = True,
        temperature: float | None = None,
        top_p: float = 0.8,
        **chat_kwargs: Any,
    ) -> Iterator[tuple[str, History]]:
        """What `chat` would return, again and again as the response grows. Leaving the loop stops the model."""
        if "streamer" in chat_kwargs:
            raise TypeError("stream_chat is its own streamer. Pass yours to chat.")
        history = checked_history(history)
        chat_kwargs |= {"history": history, "max_new_tokens": max_new_tokens, "do_sample": do_sample, "top_p": top_p}
        if temperature is not None:  # the default is that of the model's own `chat`
            chat_kwargs["temperature"] = temperature
        chat = functools.partial(self.chat, tokenizer, query, **chat_kwargs)
        responses = streaming.growing_responses(chat, functools.partial(self._decode_response, tokenizer))
        return ((response, [*history, (query, response)]) for response in responses)

    def _respond(self: Any, tokenizer: Any, inputs: Any, options: dict[str, Any]) -> str:
        stops = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(self._turns.end)]
        device = self._input_device
        inputs = {name: tensor.to(device, non_blocking=device.type == "cuda") for name, tensor in inputs.items()}
        # With no `max_length`, `generate` does not warn on every call that the published one gives way.
        defaults = {"eos_token_id": stops} | ({"max_length": None} if options["max_new_tokens"] else {})
        with self._in_own_dtype():
            output = self.generate(**inputs, **defaults | options)
        sequences = getattr(output, "sequences", output)
        return self._decode_response(tokenizer, sequences[0, inputs["input_ids"].shape[1] :].tolist())

    def _decode_response(self, tokenizer: Any, ids: list[int]) -> str:
        return tokenizer.decode(ids, skip_special_tokens=True).partition(self._turns.end)[0]

    @property
    def _input_device(self: Any) -> torch.device:
        return input_device(self)

    def _in_own_dtype(self: Any) -> contextlib.AbstractContextManager[Any]:
        """The model cards call `chat` under autocast. A 16-bit model gains nothing by it, and loses its fast paths."""
        if self.dtype.itemsize == 2:
            return torch.autocast(self._input_device.type, enabled=False)
        return contextlib.nullcontext()


def input_device(model: Any) -> torch.device:
    """Where the embeddings are offloaded, accelerate's hooks move the inputs."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def sampling(do_sample: bool, temperature: float, top_p: float) -> dict[str, Any]:
    return {"do_sample": do_sample} | ({"temperature": temperature, "top_p": top_p} if do_sample else {})


def refuse_what_needs_ids(options: dict[str, Any], *configs: Any) -> None:
    """With these, `generate` misreads a prompt that comes as embeddings, and raises no error."""
    for name in _NEED_IDS:
        if any(value is not None for value in (options.get(name), *(getattr(each, name, None) for each in configs))):
            raise ValueError(f"transformers does not support `{name}` for a prompt with images. Leave it unset.")
