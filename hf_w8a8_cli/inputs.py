"""The checkpoints that users name."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig
from transformers.utils import cached_file

from hf_w8a8.checkpoint import sentence_models
from hf_w8a8.checkpoint.hub import folder_or_repository
from hf_w8a8.config import W8A8Config

# In the order of preference: the first that knows a config gives the whole model, with its head and towers.
_AUTO_CLASSES = (
    transformers.AutoModelForImageTextToText,
    transformers.AutoModelForCausalLM,
    transformers.AutoModelForSeq2SeqLM,
    transformers.AutoModel,
)
_OTHER_HEADS = (
    transformers.AutoModelForSequenceClassification,
    transformers.AutoModelForTokenClassification,
    transformers.AutoModelForQuestionAnswering,
)


def model_name(model: str) -> str:
    name = folder_or_repository(model)
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, transformers.CONFIG_NAME)):
        raise ValueError(f"{model} has no config.json. Pass a folder that save_pretrained wrote.")
    return name


@contextlib.contextmanager
def looking_up(model: str) -> Iterator[str]:
    """Gives `model_name`. The Hub's error about a mistyped folder would speak of tokens or of the network alone."""
    name = model_name(model)
    try:
        yield name
    except OSError as error:
        if os.path.isdir(name):
            raise
        raise OSError(f"{model} is no folder here, and did not load from the Hub. {error}") from error


def read_config(model: str, revision: str | None = None, trust_remote_code: bool = False) -> PreTrainedConfig:
    with looking_up(model) as name:
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)


def is_quantized(config: PreTrainedConfig) -> bool:
    return any(getattr(each, "quantization_config", None) for each in (config, config.get_text_config(decoder=True)))


def model_class(config: PreTrainedConfig) -> Any:
    """The class that the checkpoint was saved from, or the Auto class that gives it. Both have `from_pretrained`."""
    if type(config).__module__.startswith("transformers."):
        for name in config.architectures or ():
            saved = getattr(transformers, name, None)
            if saved is not None and saved.config_class is type(config):
                return saved
    for auto in _OTHER_HEADS:
        if getattr(auto._model_mapping.get(type(config), None), "__name__", None) in (config.architectures or ()):
            return auto
    remote = getattr(config, "auto_map", None) or {}
    for auto in _AUTO_CLASSES:
        if type(config) in auto._model_mapping or auto.__name__ in remote:
            return auto
    raise ValueError(f"transformers has no model class for a checkpoint of type {config.model_type!r}.")


class Checkpoint:
    """All that needs no weights is checked before they are read."""

    def __init__(self, model: str, revision: str | None, trust_remote_code: bool) -> None:
        self.name, self.config = model_name(model), read_config(model, revision, trust_remote_code)
        self.hub: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        self._class = model_class(self.config)

    def check_generates(self, also_taken: str = "") -> None:
        if self.config.is_encoder_decoder or not self._generates:
            kind = (self.config.architectures or [self.config.model_type])[0]
            raise ValueError(
                f"This command takes a causal language model, with or without images, {also_taken}and not {kind}."
            )

    @property
    def embeds(self) -> bool:
        """Whether it has a pooling of sentence-transformers, or is a text encoder without a head for a task."""
        lenient = {"revision": self.hub["revision"], "_raise_exceptions_for_missing_entries": False}
        modules = cached_file(self.name, sentence_models.MODULES, **lenient)
        if modules and sentence_models.pools(Path(modules)):
            return True
        is_bare = all(name.endswith(("Model", "ForMaskedLM")) for name in self.config.architectures or ())
        return (
            is_bare and hasattr(self.config, "vocab_size") and not (self._generates or self.config.is_encoder_decoder)
        )

    @property
    def _generates(self) -> bool:
        return self._class in _AUTO_CLASSES[:2] or hasattr(self._class, "generate")

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def read(self, auto: Any, **kwargs: Any) -> Any:
        return auto.from_pretrained(self.name, **self.hub, **kwargs)

    def tokenizer(self) -> Any:
        missing = f"{self.name} has no tokenizer that loads. Save the model's tokenizer beside it."
        try:
            tokenizer = self.read(AutoTokenizer)
        except ValueError as error:
            raise ValueError(f"{missing} {error}") from error
        # That is what transformers makes of some such folders.
        if not tokenizer("a", add_special_tokens=False).input_ids or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError(missing)
        return tokenizer

    def load(self, config: W8A8Config | None, **placement: Any) -> Any:
        options = {"quantization_config": config} if config else {}
        model, found = self.read(self._class, output_loading_info=True, use_kernels=False, **placement, **options)
        if missing := found["missing_keys"]:  # transformers has filled them with random numbers
            raise ValueError(f"{self.name} is incomplete: it lacks {min(missing)}.")
        return model
