"""What a checkpoint's files hold, by vLLM's names. As in our own loader, a layer is INT8 if its stored weight is."""

from collections.abc import Callable, Mapping

_USUAL_PARTS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
_EXTRAS = ("input_divisor", "input_scale")


class Stored:
    """A claim returns None for a float module, and else which of the tensors `_EXTRAS` it has."""

    def __init__(self, dtypes: Mapping[str, str]) -> None:
        self._in_files = dict(dtypes)
        self._file_names = {name: name for name in dtypes}
        self._unclaimed = {name for name, dtype in dtypes.items() if dtype == "I8"}
        stacked = {name.rpartition(".")[0] for name in self._unclaimed if name.endswith("_proj")}
        self.in_stacks = {name for name in dtypes if name.rpartition(".")[0] in stacked}

    def rename(self, renamed: Callable[[list[str]], list[str]]) -> None:
        """A composite model calls it again with the rules of each part, so the earlier names stay valid."""
        self._file_names |= {new: old for name, old in self._file_names.items() for new in renamed([name])}

    def claim_linear(self, path: str, packed: Mapping[str, list[str]], is_head: bool) -> frozenset[str] | None:
        parent, dot, name = path.rpartition(".")
        parts = [path]
        if f"{path}.weight" not in self._file_names:
            parts = [parent + dot + part for part in {**_USUAL_PARTS, **packed}.get(name, [name])]
        weights = [self._file_names[key] for part in parts if (key := f"{part}.weight") in self._file_names]
        if not weights and not is_head:  # a tied head has no weight of its own
            raise ValueError(f"hf_w8a8 cannot tell which of the checkpoint's tensors belong to vLLM's layer {path}.")
        if not self._claim(path, weights):
            return None
        return frozenset(extra for extra in _EXTRAS for part in parts if f"{part}.{extra}" in self._file_names)

    def claim_experts(self, path: str) -> frozenset[str] | None:
        own = {name: old for name, old in self._file_names.items() if name.startswith(f"{path}.")}
        if not own:
            raise ValueError(f"hf_w8a8 cannot tell which of the checkpoint's tensors belong to vLLM's experts {path}.")
        if not self._claim(path, [old for name, old in own.items() if name.endswith((".weight", "_proj"))]):
            return None
        return frozenset(extra for extra in _EXTRAS if f"{path}.{extra}" in own)

    def stacks_of(self, path: str) -> dict[str, str]:
        """By their last names, the keys of all tensors of INT8 experts that are stored as whole stacks."""
        own = (old for name, old in self._file_names.items() if name.startswith(f"{path}."))
        return {key.rpartition(".")[2]: key for key in own if key in self.in_stacks}

    def first_of_experts(self) -> str:
        """The name of an expert's layer that reads the tokens."""
        found = {name.split(".")[-2] for name in self._in_files if ".experts.0." in name}
        return next((name for name in ("w1", "gate_proj", "up_proj") if name in found), "gate_proj")

    def check_all_claimed(self) -> None:
        """Some of vLLM's models would copy codes into a float layer, and drop their scales."""
        if names := sorted(self._unclaimed):
            raise ValueError(
                f"vLLM has no quantized layer for {len(names)} of this checkpoint's INT8 weights, such as {names[0]}. "
                "Quantize again, and name them in modules_to_not_convert."
            )

    def _claim(self, path: str, weights: list[str]) -> bool:
        kinds = {self._in_files[name] == "I8" for name in weights}
        if len(kinds) > 1:
            raise ValueError(
                f"vLLM runs {path} as one layer, but only some of its parts are INT8. Name all or none of them in "
                "modules_to_not_convert."
            )
        self._unclaimed -= set(weights)
        return True in kinds
