"""INT8 weights and activations for Hugging Face transformers. Importing the package registers the quantizer."""

from hf_w8a8 import registration as _registration
from hf_w8a8.calibration.run import calibrate
from hf_w8a8.checkpoint.calibration import Calibration
from hf_w8a8.config import W8A8Config
from hf_w8a8.decode.cache import Int8Cache
from hf_w8a8.exporting import export
from hf_w8a8.in_memory import quantize
from hf_w8a8.registration import set_stand_ins
from hf_w8a8.report import summary
from hf_w8a8.towers.loader import load_vision_tower

__all__ = [
    "Calibration",
    "Int8Cache",
    "W8A8Config",
    "calibrate",
    "export",
    "load_vision_tower",
    "quantize",
    "set_stand_ins",
    "summary",
]

_registration.register()
