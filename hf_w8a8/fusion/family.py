"""How a model family describes its decoder or encoder layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_LAYER_NORM = {"LayerNorm": "layer"}


def no_options(attention: Any) -> dict[str, Any]:
    return {}


def window_of_config(attention: Any) -> dict[str, Any]:
    return {"sliding_window": getattr(attention.config, "sliding_window", None)}


def window_of_layer(attention: Any) -> dict[str, Any]:
    return {"sliding_window": attention.sliding_window}


@dataclass(frozen=True)
class Family:
    """Which child plays which role in a pre-norm layer, by its path. The defaults are Llama's.

    It says where smoothing folds its divisors, and is the first description that the proof tries. A class whose
    children vary with its config or release has several descriptions, told apart by `qkv` and `up`.
    """

    layer_class: str  # with its module
    norm_class: str | None = None  # None: torch's LayerNorm
    norm_kind: str = "rms"
    # Modules besides the layer's own whose classes may be its children.
    borrows_from: tuple[str, ...] = ()

    attention: str = "self_attn"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    out: str = "self_attn.o_proj"

    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    gated: bool = True
    activation: str | None = "mlp.act_fn"  # None: a SiLU that is no module
    down: str = "mlp.down_proj"

    @property
    def norm_kinds(self) -> dict[str, str]:
        """By the name of the class."""
        return {self.norm_class: self.norm_kind} if self.norm_class else _LAYER_NORM


@dataclass(frozen=True)
class DecoderFamily(Family):
    """A layer with causal attention and RoPE."""

    # What the attention module passes to the attention function, besides its scaling.
    attention_options: Callable[[Any], dict[str, Any]] = no_options
    interleaved: bool = False  # each key-value head follows its own query heads in one merged projection
    head_norms: tuple[str, ...] = ()
    # Norms on what the attention and the MLP add to the residual.
    output_norms: tuple[str, ...] = ()


@dataclass(frozen=True)
class MixtureFamily(DecoderFamily):
    """Its MLP is a stack of experts."""

    up: tuple[str, ...] = ("mlp.experts",)
    down: str = "mlp.experts"
    router: str = "mlp.gate"


@dataclass(frozen=True)
class EncoderFamily(Family):
    """A layer of an image tower. The defaults are CLIP's."""

    attention_norm: str = "layer_norm1"
    out: str = "self_attn.out_proj"
    mlp_norm: str = "layer_norm2"
    up: tuple[str, ...] = ("mlp.fc1",)
    gated: bool = False
    activation: str | None = "mlp.activation_fn"
    down: str = "mlp.fc2"

    head_size: str = "head_dim"  # attributes of the attention module
    scaling: str = "scale"
    passes_options: bool = False  # whether the layer's keywords reach the attention function
    # The input is [tokens, width], and comes with `cu_seqlens` and the `position_embeddings` of RoPE.
    packed: bool = False
    qk_norms: tuple[str, ...] = ()  # across all heads; they may be `nn.Identity`
    # Parameters that multiply what the attention and the MLP add to the residual.
    layer_scales: tuple[str, ...] = ()

    @property
    def norm_kinds(self) -> dict[str, str]:
        """A tower's config may choose between the two."""
        return _LAYER_NORM | super().norm_kinds


HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def in_transformers(package: str, name: str) -> str:
    return f"transformers.models.{package}.modeling_{package}.{name}"
