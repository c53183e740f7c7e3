"""The model families whose blocks are fused. A new one is a file here, and an entry below."""

from collections import defaultdict
from typing import Any

from torch import nn

from hf_w8a8.fusion.family import DecoderFamily, EncoderFamily
from hf_w8a8.models import clip, gemma, intern_vit, internlm, llama, phi3, qwen, qwen_vision, starcoder2, vit
from hf_w8a8.subclassing import original_class

_FAMILIES: dict[str, list[DecoderFamily | EncoderFamily]] = defaultdict(list)
_GRAPHED: dict[str, Any] = {}
for _module in (clip, gemma, intern_vit, internlm, llama, phi3, qwen, qwen_vision, starcoder2, vit):
    for _family in (*getattr(_module, "DECODERS", ()), *getattr(_module, "ENCODERS", ())):
        _FAMILIES[_family.layer_class].append(_family)
    _GRAPHED |= getattr(_module, "GRAPHED", {})


def family_of(layer: nn.Module) -> DecoderFamily | EncoderFamily | None:
    """The description that fits the layer's children best. The guard will say what is missing."""
    if not (families := _FAMILIES.get(_class_name(layer))):
        return None
    children = dict(layer.named_modules())
    return max(families, key=lambda family: sum(name in children for name in (*family.qkv, *family.up)))


def graph_mixin(module: nn.Module) -> type | None:
    """What gives the module CUDA graphs of its own, besides those of decoding."""
    return _GRAPHED.get(_class_name(module))


def _class_name(module: nn.Module) -> str:
    kind = original_class(module)
    return f"{kind.__module__}.{kind.__qualname__}"
