"""PEFT's methods besides LoRA whose layers only call the one that they adapt."""

from torch import nn

from hf_w8a8.integrations.peft.checks import ON_FLOAT, is_offloaded
from hf_w8a8.layers.folds import folds_of
from hf_w8a8.layers.linear import W8A8Linear
from hf_w8a8.layers.shard import SPLITS

# By PEFT's name for the method, the module and the name of its layer.
LAYERS = {
    "ADALORA": ("peft.tuners.adalora.layer", "SVDLinear"),
    "IA3": ("peft.tuners.ia3.layer", "Linear"),
    "OFT": ("peft.tuners.oft.layer", "Linear"),
    "VERA": ("peft.tuners.vera.layer", "Linear"),
}


def check_layer(layer: nn.Module, method: str, name: str) -> None:
    if folds_of(layer) is not None:
        cause = "a calibration has rescaled its channels"
    elif is_offloaded(layer) or not isinstance(layer, W8A8Linear):
        cause = "it is offloaded"
    elif SPLITS in vars(layer):
        cause = "it is split between processes"
    else:
        return
    raise NotImplementedError(f"{method} cannot adapt {name}: {cause}. {ON_FLOAT}")
