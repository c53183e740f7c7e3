"""The model families whose blocks are fused. A new one is a file here, and an entry below."""

from torch import nn

from hf_w8a8.fusion.family import DecoderFamily
from hf_w8a8.models import gemma, internlm, llama, phi3, qwen, starcoder2
from hf_w8a8.subclassing import original_class

_DECODERS = {
    family.layer_class: family
    for module in (gemma, internlm, llama, phi3, qwen, starcoder2)
    for family in module.DECODERS
}


def decoder_family(module: nn.Module) -> DecoderFamily | None:
    kind = original_class(module)
    return _DECODERS.get(f"{kind.__module__}.{kind.__qualname__}")


def graph_mixin(module: nn.Module) -> type | None:
    """What gives the module CUDA graphs of its own, besides those of decoding."""
    return internlm.GRAPHED.get(original_class(module))
