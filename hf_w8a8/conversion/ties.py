"""Tied weights, treated as `from_pretrained` treats them, but without two of them in memory at once."""

import hashlib
from collections.abc import Collection, Mapping

import torch


class Ties:
    """`origins` names the tensor that each tied one is filled from. A file may hold either of the two, or both."""

    def __init__(self, origins: Mapping[str, str], stored: Collection[str]) -> None:
        self._origins, self._stored = dict(origins), stored
        self._digests: dict[str, bytes] = {}

    def follows(self, name: str) -> bool:
        """Whether it must be loaded after its origin."""
        return name in self._origins

    def name_to_save(self, name: str, tensor: torch.Tensor) -> str | None:
        """None for a mere copy of its origin. One that differs is kept, and transformers will then not tie it."""
        origin = self._origins.get(name, name)
        if not any(each in self._stored for each, its_origin in self._origins.items() if its_origin == origin):
            return name
        digest = hashlib.sha256(tensor.contiguous().flatten().view(torch.uint8).numpy().data).digest()
        if origin not in self._digests:
            self._digests[origin] = digest
            return origin
        return None if digest == self._digests[origin] else name

    def filled_from(self, name: str) -> str:
        """The stored tensor whose values the named one ends up with."""
        origin = self._origins.get(name, name)
        others = (each for each, its_origin in self._origins.items() if its_origin == origin)
        return next(each for each in (name, origin, *others) if each in self._stored)
