"""INT8 weights and activations for Hugging Face transformers. Importing the package registers the quantizer."""

from typing import TYPE_CHECKING

from hf_w8a8 import registration as _registration
from hf_w8a8.calibration.calibrate import calibrate
from hf_w8a8.checkpoint.calibration_file import Calibration
from hf_w8a8.config import W8A8Config
from hf_w8a8.kv_cache.cache import Int8Cache
from hf_w8a8.quantizer.in_memory import quantize
from hf_w8a8.quantizer.summary import summary
from hf_w8a8.quantizer.to_compressed_tensors import export
from hf_w8a8.registration import set_stand_ins
from hf_w8a8_cli import __version__

if TYPE_CHECKING:
    from hf_w8a8.vision_tower.loader import load_vision_tower
else:
    load_vision_tower = _registration.tower_loader()

__all__ = [
    "Calibration",
    "Int8Cache",
    "W8A8Config",
    "__version__",
    "calibrate",
    "export",
    "load_vision_tower",
    "quantize",
    "set_stand_ins",
    "summary",
]

_registration.register()
