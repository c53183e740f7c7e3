"""How a model family describes its decoder or encoder layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

FAMILY = "_w8a8_family"  # the attribute of a fused layer


def no_options(attention: Any) -> dict[str, Any]:
    return {}


def window_of_config(attention: Any) -> dict[str, Any]:
    return {"sliding_window": getattr(attention.config, "sliding_window", None)}


def window_of_layer(attention: Any) -> dict[str, Any]:
    return {"sliding_window": attention.sliding_window}


@dataclass(frozen=True)
class DecoderFamily:
    """Which child plays which role in a pre-norm layer with rotary attention. The defaults are Llama's.

    Only the named class is fused, since layers with the same children may compute something else.
    """

    layer_class: str  # with its module
    norm_class: str
    norm_kind: str = "rms"
    # What the attention module passes to the attention function, besides its scaling.
    attention_options: Callable[[Any], dict[str, Any]] = no_options

    # Modules besides the layer's own whose classes may be its children.
    borrows_from: tuple[str, ...] = ()

    attention: str = "self_attn"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    interleaved: bool = False  # each key-value head follows its own query heads in one merged projection
    head_norms: tuple[str, ...] = ()
    out: str = "self_attn.o_proj"

    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    gated: bool = True
    activation: str = "mlp.act_fn"
    down: str = "mlp.down_proj"

    # Norms on what the attention and the MLP add to the residual.
    output_norms: tuple[str, ...] = ()

    @property
    def norm_kinds(self) -> dict[str, str]:
        return {self.norm_class: self.norm_kind}


@dataclass(frozen=True)
class MixtureFamily(DecoderFamily):
    """Its MLP is a stack of experts. The router takes the `top_k` largest shares of a softmax over its product.

    They are made to sum to one unless the router's `norm_topk_prob` is False.
    """

    up: tuple[str, ...] = ("mlp.experts",)
    down: str = "mlp.experts"
    router: str = "mlp.gate"


@dataclass(frozen=True)
class Int8DecoderFamily(DecoderFamily):
    """A layer without rotary angles whose attention module holds static scales, so that codes pass from step to step.

    Its attribute `do_layer_norm_before` says on which side of the attention and the MLP its norms stand.
    """


@dataclass(frozen=True)
class EncoderFamily:
    """The same for a pre-norm layer of an image tower. The defaults are CLIP's.

    A class whose children vary with its config or release has several descriptions, told apart by `qkv` and `up`.
    """

    norm_kinds: ClassVar[dict[str, str]] = {
        "LayerNorm": "layer",
        "InternVLVisionRMSNorm": "rms",
        "Qwen2_5_VLRMSNorm": "rms",
    }

    layer_class: str
    borrows_from: tuple[str, ...] = ()

    attention: str = "self_attn"
    head_size: str = "head_dim"  # attributes of the attention module
    scaling: str = "scale"
    passes_options: bool = False  # whether the layer's keywords reach the attention function
    # The input is [tokens, width], and comes with `cu_seqlens` and rotary `position_embeddings`.
    packed: bool = False

    attention_norm: str = "layer_norm1"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qk_norms: tuple[str, ...] = ()  # across all heads; they may be `nn.Identity`
    out: str = "self_attn.out_proj"

    mlp_norm: str = "layer_norm2"
    up: tuple[str, ...] = ("mlp.fc1",)
    gated: bool = False
    activation: str | None = "mlp.activation_fn"  # None: a SiLU that is no module
    down: str = "mlp.fc2"

    # Parameters that multiply what the attention and the MLP add to the residual.
    layer_scales: tuple[str, ...] = ()


Family = DecoderFamily | EncoderFamily

HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def in_transformers(package: str, name: str) -> str:
    return f"transformers.models.{package}.modeling_{package}.{name}"
