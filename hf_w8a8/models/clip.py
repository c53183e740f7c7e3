"""CLIP, SigLIP, and the copies of SigLIP in Idefics 3 and SmolVLM. The text encoders have the same layer."""

from hf_w8a8.fusion.family import EncoderFamily, in_transformers
from hf_w8a8.graphs import GraphedTower

ENCODERS = [
    EncoderFamily(in_transformers("clip", "CLIPEncoderLayer"), passes_options=True),
    EncoderFamily(in_transformers("siglip", "SiglipEncoderLayer")),
    EncoderFamily(in_transformers("idefics3", "Idefics3EncoderLayer")),
    EncoderFamily(in_transformers("smolvlm", "SmolVLMEncoderLayer")),
]
GRAPHED = dict.fromkeys(
    [
        in_transformers("clip", "CLIPVisionModel"),
        in_transformers("siglip", "SiglipVisionModel"),
        # The towers around these read their padding on the host.
        in_transformers("idefics3", "Idefics3Encoder"),
        in_transformers("smolvlm", "SmolVLMEncoder"),
    ],
    GraphedTower,
)
