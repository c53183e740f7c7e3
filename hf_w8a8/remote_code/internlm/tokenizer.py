"""The family's SentencePiece tokenizer, under each name that its checkpoints give it."""

from itertools import groupby
from typing import Any, ClassVar

from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

_SPECIAL_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}


class InternLMTokenizer(SentencePieceBackend):
    """An id may have two spellings, its piece and an added token. Both encode to it."""

    vocab_files_names: ClassVar = {"vocab_file": "tokenizer.model"}
    model_input_names: ClassVar = ["input_ids", "attention_mask"]

    def __init__(self, vocab_file: str | None = None, **kwargs: Any) -> None:
        if vocab_file is None:
            raise ValueError(f"{kwargs.get('name_or_path', 'The checkpoint')} has no tokenizer.model.")
        # transformers does not save the two flags under their own names.
        adds_bos, adds_eos = kwargs.get("adds_bos_and_eos", (True, False))
        self.add_bos_token = kwargs.pop("add_bos_token", adds_bos)
        self.add_eos_token = kwargs.pop("add_eos_token", adds_eos)
        kwargs |= {"adds_bos_and_eos": self.adds_bos_and_eos, "sp_model_kwargs": kwargs.get("sp_model_kwargs") or {}}
        super().__init__(vocab_file=vocab_file, **_SPECIAL_TOKENS | kwargs | {"legacy": True})
        # A converted tokenizer, when saved, lists the pieces that have a second spelling again, past the embeddings.
        for token, index in self._added_tokens_encoder.items():
            if index >= self.vocab_size and (piece := self.sp_model.piece_to_id(token)) != self.sp_model.unk_id():
                self._added_tokens_encoder[token] = piece

    @property
    def adds_bos_and_eos(self) -> list[bool]:
        return [self.add_bos_token, self.add_eos_token]

    def build_inputs_with_special_tokens(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        start, end = [self.bos_token_id] * self.add_bos_token, [self.eos_token_id] * self.add_eos_token
        return [*start, *token_ids_0, *(token_ids_1 or ()), *end]

    def get_special_tokens_mask(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None, already_has_special_tokens: bool = False
    ) -> list[int]:
        if already_has_special_tokens:
            return super().get_special_tokens_mask(token_ids_0, token_ids_1, True)
        return [1] * self.add_bos_token + [0] * (len(token_ids_0) + len(token_ids_1 or ())) + [1] * self.add_eos_token

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        """As its authors', it always drops the space before punctuation."""
        runs = groupby(tokens, {*self.all_special_tokens, *self._added_tokens_encoder}.__contains__)
        texts = ("".join(run) if is_added else self.sp_model.decode(list(run)) for is_added, run in runs)
        return self.clean_up_tokenization("".join(texts))


class InternLM2Tokenizer(InternLMTokenizer):
    pass


class InternLMXComposer2Tokenizer(InternLMTokenizer):
    pass
