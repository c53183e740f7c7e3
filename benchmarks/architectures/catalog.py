"""The model classes that the sweep tries, from transformers' Auto mappings."""

import functools
from typing import NamedTuple

from transformers.models.auto import modeling_auto

# `base` takes the model types that no other kind has a class for.
KINDS = {
    "causal": ("CAUSAL_LM",),
    "seq2seq": ("SEQ_TO_SEQ_CAUSAL_LM",),
    "encoder": ("MASKED_LM",),
    "image-text": ("IMAGE_TEXT_TO_TEXT",),
    "vision": (
        "IMAGE_CLASSIFICATION",
        "ZERO_SHOT_IMAGE_CLASSIFICATION",
        "VIDEO_CLASSIFICATION",
        "OBJECT_DETECTION",
        "ZERO_SHOT_OBJECT_DETECTION",
        "SEMANTIC_SEGMENTATION",
        "UNIVERSAL_SEGMENTATION",
        "DEPTH_ESTIMATION",
    ),
    "backbone": ("BACKBONE",),
    "speech": ("SPEECH_SEQ_2_SEQ", "CTC", "AUDIO_CLASSIFICATION"),
    "base": (),
}


class Case(NamedTuple):
    kind: str
    model_type: str
    class_name: str

    @property
    def name(self) -> str:
        return f"{self.kind}/{self.model_type}"


@functools.cache
def cases() -> dict[str, Case]:
    """One class for each kind and model type, by the case's name. A later kind leaves out a class that came before."""
    found: dict[str, Case] = {}
    for kind, tasks in KINDS.items():
        covered = {case.class_name if tasks else case.model_type for case in found.values()}
        for table in [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in tasks] or ["MODEL_MAPPING_NAMES"]:
            for model_type, classes in getattr(modeling_auto, table).items():
                case = Case(kind, model_type, classes if isinstance(classes, str) else classes[0])
                if covered.isdisjoint((case.class_name, model_type)):
                    found.setdefault(case.name, case)
    return found
