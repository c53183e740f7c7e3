"""The part of `transformers serve` that loads models, made to quantize them. The server has no hook for that."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from transformers.cli.serving import model_manager

from hf_w8a8.config import W8A8Config
from hf_w8a8.quantizer.summary import summary

_NAME = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"  # 5.17 has only the manager
_Stock: Any = getattr(model_manager, _NAME)


class Int8Loader(_Stock):
    """Newer servers pickle it for a process of the model's own, which thereby imports this package."""

    w8a8_config: W8A8Config

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.w8a8_config = type(self).w8a8_config  # a pickle holds no class attributes
        super().__init__(*args, **kwargs)

    def get_quantization_config(self) -> W8A8Config:
        return self.w8a8_config._fresh_copy()

    def _load_model(self, *args: Any, **kwargs: Any) -> Any:
        model = super()._load_model(*args, **kwargs)
        print(summary(model), file=sys.stderr, flush=True)
        return model


@contextlib.contextmanager
def quantizing(config: W8A8Config) -> Iterator[None]:
    Int8Loader.w8a8_config = config
    setattr(model_manager, _NAME, Int8Loader)
    try:
        yield
    finally:
        setattr(model_manager, _NAME, _Stock)
