"""The layer of our caches for DeepSeek's sparse attention, which keeps a second key for choosing among the tokens."""

from typing import Any

import torch
from transformers import CacheLayerMixin

# They choose single tokens. Others choose blocks, which the padding of a captured step would shift.
CHOOSES_TOKENS = ("axk2", "deepseek_v32", "glm_moe_dsa", "hy_v4")


@CacheLayerMixin.register
class IndexedLayer:
    """`index` holds the indexer's keys, and stays empty where a layer takes another's choice. The rest is `kv`'s."""

    _OF_BOTH = ("reset", "crop", "reorder_cache", "batch_repeat_interleave", "batch_select_indices")

    def __init__(self, kv: Any, index: Any) -> None:
        vars(self).update(kv=kv, index=index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "kv" not in vars(self):
            raise AttributeError(name)
        if name in self._OF_BOTH:
            return lambda *args, **kwargs: [getattr(part, name)(*args, **kwargs) for part in (self.kv, self.index)]
        return self.kv.nbytes + self.index.nbytes if name == "nbytes" else getattr(self.kv, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.kv, name, value)

    def update_indexer(self, keys: torch.Tensor) -> torch.Tensor:
        """[batch, tokens, size]. They have no values, so one channel stands in."""
        return self.index.update(keys[:, None], keys[:, None, :, :1])[0][:, 0]
