"""The options of the quantizer."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_w8a8.checkpoint import format as checkpoint_format
from hf_w8a8.checkpoint.calibration_file import Calibration

METHOD = "w8a8"
# These leave the weights alone, so a saved model can be loaded with other values.
_RUN_TIME_OPTIONS = ("fuse", "kv_cache")
_NOT_NAMED: Any = object()
_OPTIONS = (
    "modules_to_not_convert",
    "rotate",
    "smooth",
    "quantize_lm_head",
    "activations",
    "calibration",
    *_RUN_TIME_OPTIONS,
)
# What bitsandbytes, llm-compressor and others call `modules_to_not_convert`.
_SKIP_LISTS = ("llm_int8_skip_modules", "ignore", "ignored_layers", "skip_modules", "keep_float")


class W8A8Config(QuantizationConfigMixin):
    """INT8 weights with a scale for each output channel, and INT8 activations with a scale for each token.

    Args:
        modules_to_not_convert: Modules to leave in float, besides the output head, tied weights and what the model
            keeps in float32. Each is a name, a part of a dotted name or a regular expression, with or without
            llm-compressor's "re:" before it, and covers the module's children.
        rotate: Rotate inputs and weights by a Hadamard matrix in blocks of 64 before rounding. This spreads
            outlier channels.
        smooth: Move the range of outlier channels into the weights, as a pass over 512 random tokens finds it. That
            needs no data and no tokenizer. A `calibration` takes its place.
        quantize_lm_head: Make the output head INT8 too. Decoding gets faster and less accurate. A head that is tied
            to the embedding gets its own INT8 copy.
        fuse: Run each layer as a fused block where a proof allows it, and known image towers in CUDA graphs.
            It is on by default.
        kv_cache: "int8" makes `generate` keep keys and values in an `Int8Cache`.
        activations: "static" gives each layer's input one calibrated scale, in place of a scale for each token. With
            `rotate=False` it makes an OPT model run all in INT8, attention and KV cache included.
        calibration: What `calibrate` returned, the file that it was saved to, or a SmoothQuant `act_scales` file.
            The config of a model that is already calibrated holds True here.
    """

    quant_method = METHOD  # so that the class itself, passed by mistake, gets as far as `checked_config`
    # An option that a config does not name is read from here.
    smooth, quantize_lm_head, fuse = True, False, True
    kv_cache: str | None = None
    activations = "dynamic"
    calibration: Calibration | str | bool | None = None

    def __init__(
        self,
        modules_to_not_convert: Iterable[str] | str | None = None,
        *,
        rotate: bool = True,
        smooth: bool = True,
        quantize_lm_head: bool = False,
        fuse: bool = _NOT_NAMED,
        kv_cache: str | None = _NOT_NAMED,
        activations: str = "dynamic",
        calibration: Calibration | str | os.PathLike[str] | bool | None = None,
        **unknown: Any,
    ) -> None:
        named = [name for name, value in (("fuse", fuse), ("kv_cache", kv_cache)) if value is not _NOT_NAMED]
        fuse, kv_cache = fuse if "fuse" in named else self.fuse, kv_cache if "kv_cache" in named else self.kv_cache
        if unknown.get("quant_method") == METHOD:  # transformers passes it back from `to_dict`
            del unknown["quant_method"]
        for name in unknown:
            close = _OPTIONS if name in _SKIP_LISTS else difflib.get_close_matches(name.lower(), _OPTIONS, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Its options are {', '.join(_OPTIONS)}."
            raise TypeError(f"W8A8Config has no option {name!r}. {hint}")
        for name, value in {
            "rotate": rotate,
            "smooth": smooth,
            "quantize_lm_head": quantize_lm_head,
            "fuse": fuse,
        }.items():
            if not isinstance(value, bool):
                raise TypeError(f"`{name}` must be True or False, not {value!r}.")
        if kv_cache is not None and (not isinstance(kv_cache, str) or kv_cache.strip().lower() != "int8"):
            raise ValueError(f"`kv_cache` must be 'int8' or None, not {kv_cache!r}.")
        if not isinstance(activations, str) or activations.strip().lower() not in ("dynamic", "static"):
            raise ValueError(f"`activations` must be 'dynamic' or 'static', not {activations!r}.")
        if not (isinstance(calibration, Calibration | str | os.PathLike | None) or calibration is True):
            raise TypeError(
                f"`calibration` takes what calibrate() returns or a path, not {type(calibration).__name__}."
            )

        self.quant_method = METHOD
        self.modules_to_not_convert = _clean_names(modules_to_not_convert)
        self.rotate = rotate
        self.smooth = smooth
        self.quantize_lm_head = quantize_lm_head
        # One that is not named stays the class's, and so leaves a saved model's value alone.
        if "fuse" in named:
            self.fuse = fuse
        if "kv_cache" in named:
            self.kv_cache = kv_cache and "int8"
        self.activations = activations.strip().lower()
        self.calibration = os.fspath(calibration) if isinstance(calibration, os.PathLike) else calibration
        # Set on the copy that a quantized model holds.
        self._layout: checkpoint_format.Layout | None = None

    @property
    def _is_static(self) -> bool:
        return self.activations == "static"

    def _options(self) -> dict[str, Any]:
        """Those past the first two are left out at their defaults."""
        later = {name: getattr(self, name) for name in _OPTIONS[2:] if getattr(self, name) != getattr(type(self), name)}
        if isinstance(self.calibration, Calibration):
            later["calibration"] = True
        return {"modules_to_not_convert": list(self.modules_to_not_convert), "rotate": self.rotate, **later}

    def _with_run_time_options_of(self, other: "W8A8Config") -> "W8A8Config":
        return W8A8Config(**self._options() | other._named_run_time_options())

    def _named_run_time_options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in _RUN_TIME_OPTIONS}

    def _fresh_copy(self) -> "W8A8Config":
        """Checked again, since attributes can be assigned, and tied to no model."""
        return W8A8Config(**{name: value for name, value in vars(self).items() if name != "_layout"})

    def to_dict(self) -> dict[str, Any]:
        """The options. A quantized model's config gives the whole entry for its config.json."""
        if self._layout is None:
            return {"quant_method": METHOD, **self._options(), **self._named_run_time_options()}
        return checkpoint_format.write_entry(self._options(), self._layout)

    def get(self, key: str, default: Any = None) -> Any:
        """transformers reads `from_pretrained(config=model.config)`'s entry as a dict."""
        return self.to_dict().get(key, default)

    def __iter__(self) -> Any:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, W8A8Config):
            return False
        return self._options() == other._options() and self.calibration == other.calibration

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        if checkpoint_format.is_ours(config_dict):
            config_dict = checkpoint_format.read_options(config_dict)
        return super().from_dict(dict(config_dict), return_unused_kwargs, **kwargs)


def checked_config(config: Any, taker: str) -> W8A8Config:
    """`taker` names the function that was given `config`."""
    if config is W8A8Config:
        raise TypeError(f"{taker}() takes W8A8Config(), with the parentheses, not the class itself.")
    if not isinstance(config, W8A8Config):
        raise TypeError(f"{taker}() takes a W8A8Config, not {type(config).__name__}.")
    return config


def _clean_names(names: Iterable[str] | str | None) -> list[str]:
    if names is None:
        return []
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"`modules_to_not_convert` takes module names, not {type(name).__name__} objects.")
        try:
            re.compile(name[3:] if name.startswith("re:") else f"(?:{name})")
        except re.error as error:
            hint = " Patterns are regular expressions: write .* for any text." if name.startswith(("*", "re:*")) else ""
            raise ValueError(
                f"{name!r} in `modules_to_not_convert` is no valid name or pattern: {error.msg}.{hint}"
            ) from None
    return [name.strip() for name in listed if name.strip()]
