"""The branches that a family's description stands for."""

from typing import Any

from torch import nn

from hf_w8a8.fusion.description import Branch, Description, Keywords, Mixture, Mlp, NormStep
from hf_w8a8.fusion.family import DecoderFamily, EncoderFamily, Family, MixtureFamily
from hf_w8a8.fusion.proof.bodies import Observed
from hf_w8a8.fusion.proof.leaves import activation_kind


def declared(family: Family, observed: Observed) -> Description:
    parts = observed.twin.parts()

    def norms(*paths: str) -> tuple[NormStep, ...]:
        kinds = {path: type(parts.child(path)) for path in paths}
        known = {path: family.norm_kinds.get(kind.__name__) for path, kind in kinds.items() if kind is not nn.Identity}
        return tuple(map(NormStep._make, known.items()))

    module = parts.child(family.attention)
    attention = observed.attention(family.attention, family.qkv, family.out)
    afters: tuple[Any, ...] = (None, None)
    factors: tuple[Any, ...] = (None, None)
    if isinstance(family, DecoderFamily):
        options = family.attention_options(module) | {"scaling": module.scaling, "dropout": 0.0}
        attention = attention._replace(
            options=options, rope="halves", interleaved=family.interleaved, qk_norms=norms(*family.head_norms)
        )
        afters = norms(*family.output_norms) or afters
    elif isinstance(family, EncoderFamily):
        attention = attention._replace(
            options={"scaling": getattr(module, family.scaling), "dropout": 0.0},
            keywords=attention.keywords if family.passes_options else Keywords(),
            rope="halves" if family.packed else None,
            qk_norms=norms(*family.qk_norms),
            across_heads=True,
        )
        factors = family.layer_scales or factors

    mlp: Mlp | Mixture
    if isinstance(family, MixtureFamily):
        mlp = Mixture(observed.router(family.router, family.down), family.down)
    else:
        activation = activation_kind(observed.twin, family.activation) if family.activation else "silu"
        mlp = Mlp(family.up, family.down, family.gated, activation, family.activation)
    befores = norms(family.attention_norm, family.mlp_norm)
    bodies: tuple[Any, ...] = attention, mlp
    return Description(tuple(Branch(*each) for each in zip(befores, bodies, afters, factors, strict=True)))
