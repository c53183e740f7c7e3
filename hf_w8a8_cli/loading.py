"""From the options that several commands take to the arguments of `from_pretrained`."""

import os
import re
from typing import Any

import torch

from hf_w8a8.config import W8A8Config
from hf_w8a8_cli.options import Activation, Command, ModelCommand

# A comma inside braces or brackets belongs to a regular expression.
_SEPARATOR = re.compile(r",(?![^{\[]*[}\]])")


def make_config(given: Command, int8_kv_cache: bool = False, will_calibrate: bool = False) -> W8A8Config:
    if given.activations is Activation.static and not (given.calibration or will_calibrate):
        raise ValueError("--activations static needs --calibration FILE, or quantize's --calibration-text FILE.")
    return W8A8Config(
        [name for entry in given.keep_float or () for name in _SEPARATOR.split(entry)],
        rotate=bool(given.rotate),
        smooth=given.smooth,
        quantize_lm_head=given.quantize_lm_head,
        activations=given.activations.value,
        calibration=given.calibration and os.path.expanduser(given.calibration),
        kv_cache="int8" if int8_kv_cache else None,
    )


def placement(given: ModelCommand) -> dict[str, Any]:
    """The `device_map` and `dtype`."""
    device = given.device.strip().lower()
    gpus = ["cuda"] * torch.cuda.is_available() + [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["auto", "cpu", *gpus] + ["mps"] * torch.backends.mps.is_available()
    if device not in known:
        raise ValueError(f"This machine has no device {device!r}. Pass one of {', '.join(known)} to --device.")
    return {"device_map": device, "dtype": given.dtype.value}
