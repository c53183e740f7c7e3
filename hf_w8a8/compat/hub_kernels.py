"""Since 5.25, transformers downloads kernels from the Hub at every load on a GPU, and fails without a network.

They would replace norms, activations and RoPE, which fused layers never call. So a quantized load gets them only if the
caller asks.
"""

import inspect
import weakref
from typing import Any

_OPTIONS = ("use_kernels", "kernel_config", "kernels_mode")


def were_asked_for() -> bool:
    """To be called while `from_pretrained` makes its quantizer.

    transformers passes these options to no hook, and soon afterwards puts True in place of the default.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "from_pretrained" and "use_kernels" in frame.f_code.co_varnames:
            return any(frame.f_locals.get(name) for name in _OPTIONS)
        frame = frame.f_back
    return False


def skip_on_load(model: Any) -> None:
    """Passes over the one call of `set_use_kernels` that `from_pretrained` makes."""
    reference = weakref.ref(model)
    model.set_use_kernels = lambda *args, **kwargs: allow(reference())


def allow(model: Any) -> None:
    vars(model).pop("set_use_kernels", None)
