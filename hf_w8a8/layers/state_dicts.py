"""What `state_dict` notes of INT8 layers, and what `load_state_dict` checks before it copies its first tensor.

torch would cast codes to floats and floats to codes, and reports the other misfits only once it has copied the rest.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hf_w8a8.layers.folds import Folds, folds_of, set_folds
from hf_w8a8.ops.reference import ROTATION_BLOCK, rotate_rows

_KEY = "hf_w8a8"
_CALIBRATED = ("input_divisor", "input_scale")
_REMEDY = "Load it into a model that was quantized with the same options, or load its checkpoint with from_pretrained."


def rotation_of(module: nn.Module) -> int | None:
    """The size of the blocks in which an INT8 layer, or INT8 experts, rotate their input."""
    return vars(module).get("rotation_block") or (ROTATION_BLOCK if vars(module).get("rotate") is True else None)


def check_for_class(kind: Any) -> Any:
    """Makes each module of a class note and check for all that it holds. The outermost comes first."""
    save, load = kind._save_to_state_dict, kind._load_from_state_dict

    def _save_to_state_dict(self: nn.Module, destination: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        save(self, destination, prefix, *args, **kwargs)
        _note_scheme(self, destination, prefix)

    def _load_from_state_dict(
        self: Any, state_dict: Any, prefix: str, local_metadata: Any, *args: Any, **kwargs: Any
    ) -> None:
        _before_loading(self, state_dict, prefix, local_metadata)
        load(self, state_dict, prefix, local_metadata, *args, **kwargs)

    kind._save_to_state_dict, kind._load_from_state_dict = _save_to_state_dict, _load_from_state_dict
    return kind


def check_for(module: nn.Module) -> None:
    """The same for one module of any class."""
    module.register_state_dict_post_hook(_note_scheme)
    module.register_load_state_dict_pre_hook(_before_loading)


def _note_scheme(owner: nn.Module, state_dict: Any, prefix: str, *_: Any) -> None:
    """The note survives `torch.save` and copies of the whole dict. Its keys stay those of a checkpoint."""
    modules = dict(owner.named_modules())
    rotations = {name: rotation_of(module) or 0 for name, module in modules.items() if _codes(module)}
    if rotations and (metadata := getattr(state_dict, "_metadata", {}).get(prefix[:-1])) is not None:
        folds = {name: tuple(found) for name, module in modules.items() if (found := folds_of(module)) is not None}
        metadata[_KEY] = {"rotations": rotations, "folds": folds}


def _before_loading(owner: nn.Module, state_dict: Mapping[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    """Raises if the tensors do not fit. Else the modules learn in which channels their new weights are."""
    note, incomplete, new_folds = metadata.get(_KEY), [], {}
    for name, module in owner.named_modules():
        path = f"{prefix}{name}." if name else prefix
        given = {kind: state_dict[path + kind] for kind in module._parameters if path + kind in state_dict}
        for kind in given:
            _check_dtype(module._parameters[kind], path + kind, state_dict)
        if codes := [kind for kind in _codes(module) if kind in given]:
            if hasattr(module, "check_can_load"):
                module.check_can_load()
            incomplete += _check_companions(module, codes, path, state_dict)[:1]
            _check_rotation(module, codes[0], path, state_dict, note and note["rotations"].get(name))
        if "weight" in given and not _same_folds(folds := _folds_for(module, name, given["weight"], note), module):
            if name.endswith("base_layer"):
                raise ValueError(f"{path}weight is not smoothed as its adapter expects. Unload that first.")
            new_folds[module] = folds
    if len(incomplete) > 1:  # a checkpoint's shard may end within one layer
        raise ValueError(f"The state dict lacks {incomplete[0]}. {_REMEDY}")
    for module, folds in new_folds.items():
        set_folds(module, folds)


def _codes(module: nn.Module) -> list[str]:
    parameters = module._parameters.items() if isinstance(vars(module).get("rotate"), bool) else ()
    return [kind for kind, tensor in parameters if tensor is not None and tensor.dtype == torch.int8]


def _check_dtype(own: torch.Tensor | None, key: str, state_dict: Mapping[str, Any]) -> None:
    if own is not None and own.is_floating_point() and is_codes(key, state_dict):
        raise TypeError(f"{key} is float and cannot take INT8 codes. {_REMEDY}")


def is_codes(key: str, stored: Mapping[str, Any]) -> bool:
    """Whether a tensor, or a slice of a file, is INT8 with a scale beside it, as we and other tools write them."""
    if f"{key}_scale" not in stored and f"{key.removesuffix('weight')}a" not in stored:  # SmoothQuant's is `a`
        return False
    return stored[key].get_dtype() == "I8" if hasattr(stored[key], "get_dtype") else stored[key].dtype == torch.int8


def _check_companions(module: nn.Module, codes: list[str], path: str, state_dict: Mapping[str, Any]) -> list[str]:
    """Returns the keys that should come with the codes, and do not."""
    for kind in codes:
        if (dtype := state_dict[path + kind].dtype) != torch.int8:
            raise TypeError(f"{path}{kind} is INT8 and cannot take {dtype} values. Call dequantize() first.")
    kinds = [*codes, *(f"{kind}_scale" for kind in codes), *_CALIBRATED]
    for kind in kinds:
        own, given = getattr(module, kind, None), state_dict.get(path + kind)
        if given is not None and own is None:
            raise ValueError(f"The state dict has {path}{kind}, and the model does not. {_REMEDY}")
        if given is not None and own is not None and given.shape != own.shape:
            raise ValueError(f"{path}{kind} has shape {tuple(given.shape)}, not {tuple(own.shape)}. {_REMEDY}")
    return [path + kind for kind in kinds if hasattr(module, kind) and path + kind not in state_dict]


def _check_rotation(module: nn.Module, kind: str, path: str, state_dict: Mapping[str, Any], noted: int | None) -> None:
    if noted is None:
        differs = _is_rotated(module.get_parameter(kind), state_dict[path + kind])
    else:
        differs = noted != (rotation_of(module) or 0)
    if differs:
        raise ValueError(f"{path}{kind} is rotated in another way than the model's. {_REMEDY}")


def _is_rotated(own: torch.Tensor, given: torch.Tensor) -> bool:
    """For codes without a note: whether they are like the layer's own, but only once they are rotated."""
    if own.is_meta or given.is_meta or type(own.data) is not torch.Tensor or own.shape[-1] % ROTATION_BLOCK:
        return False
    own, given = (codes.detach().flatten(0, -2)[:8].cpu().float() for codes in (own, given))
    as_it_is, rotated = (torch.cosine_similarity(own, rows).mean() for rows in (given, rotate_rows(given).float()))
    return bool(rotated > as_it_is + 0.5)


def _folds_for(module: nn.Module, name: str, weight: torch.Tensor, note: Any) -> Folds | None:
    if note is not None:
        return Folds(*note["folds"][name]) if name in note["folds"] else None
    if (folds := folds_of(module)) is None:
        return None
    own = module.get_parameter("weight")
    is_unchanged = not (own.is_meta or weight.is_meta) and torch.equal(own, weight.to(own.device, own.dtype))
    return folds if is_unchanged else Folds()


def _same_folds(folds: Folds | None, module: nn.Module) -> bool:
    if folds is None or (own := folds_of(module)) is None:
        return folds is folds_of(module)
    pairs = zip(folds, own, strict=True)
    return all(a is b or (a is not None and b is not None and torch.equal(a.cpu(), b)) for a, b in pairs)
