"""`hf-w8a8 check` for an embedding model. sentence-transformers pools, so the embeddings are those that users get."""

import gc
import importlib.util
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

import torch
import torch.nn.functional as F

from hf_w8a8.calibration.samples import token_ids
from hf_w8a8.config import W8A8Config
from hf_w8a8.quantizer.summary import summary
from hf_w8a8_cli import inputs
from hf_w8a8_cli.check.cost import best_seconds, peak_gpu_bytes

LEAST_PASSAGES = 8
_LENGTHS = (16, 32, 64, 128)  # in tokens, from a query's to a paragraph's
_BATCH = 32


def passages_of(source: inputs.Checkpoint, text: str, most: int, width: int) -> list[str]:
    tokenizer = source.tokenizer()
    ids = islice(token_ids(tokenizer, text), most)

    def pieces() -> Iterator[str]:
        for length in cycle(_LENGTHS):
            if not (piece := list(islice(ids, min(length, width)))):
                return
            yield tokenizer.decode(piece)

    if len(passages := list(dict.fromkeys(pieces()))) < LEAST_PASSAGES:
        raise ValueError(
            f"The text gives {len(passages)} different passages, and check needs {LEAST_PASSAGES} for an embedding "
            "model. A few pages are best."
        )
    return passages


def measure(
    source: inputs.Checkpoint, int8: W8A8Config | inputs.Checkpoint, passages: list[str], **placement: Any
) -> dict[str, Any]:
    """Holds one model at a time."""
    if importlib.util.find_spec("sentence_transformers") is None:
        raise ImportError(
            "An embedding model needs another package. Install it with: pip install sentence-transformers"
        )
    from sentence_transformers import SentenceTransformer

    result: dict[str, Any] = {"passages": len(passages)}
    embeddings = {}
    quantized = (source, {"quantization_config": int8}) if isinstance(int8, W8A8Config) else (int8, {})
    loads: dict[str, tuple[inputs.Checkpoint, dict[str, Any]]] = {"float": (source, {}), "int8": quantized}
    for column, (checkpoint, options) in loads.items():
        gc.collect()  # models have cycles, which would keep the last one in memory
        device = None if placement["device_map"] == "auto" else placement["device_map"]
        options |= {"dtype": placement["dtype"]}
        model = SentenceTransformer(checkpoint.name, device=device, model_kwargs=options, **checkpoint.hub)
        embeddings[column] = F.normalize(_encode(model, passages).double())
        if not embeddings["float"].isfinite().all():
            raise ValueError("The float model's embeddings are not finite. Use bfloat16 or float32.")
        result |= {"device": str(model.device), "dtype": str(next(model.parameters()).dtype).removeprefix("torch.")}
        result[column] = _agreement(embeddings[column], embeddings["float"]) | _cost(model, passages)
        del model
    return result


def _encode(model: Any, passages: list[str]) -> torch.Tensor:
    return model.encode(passages, batch_size=_BATCH, convert_to_tensor=True, show_progress_bar=False).cpu()


def _agreement(actual: torch.Tensor, expected: torch.Tensor) -> dict[str, float]:
    cosines, same = (actual * expected).sum(-1), _nearest(actual) == _nearest(expected)
    return {
        "mean_cosine": cosines.mean().item(),
        "mean_cosine_error": cosines.std().item() / len(cosines) ** 0.5,
        "nearest_agreement_error": same.double().std().item() / len(same) ** 0.5,
        "worst_cosine": cosines.min().item(),
        "nearest_agreement": same.double().mean().item(),
    }


def _nearest(units: torch.Tensor, rows: int = 256) -> torch.Tensor:
    """Each passage's nearest other one. No more than `rows` of similarities exist at a time."""
    found = []
    for first in range(0, len(units), rows):
        similarities = units[first : first + rows] @ units.T
        similarities.diagonal(first).fill_(-torch.inf)
        found.append(similarities.argmax(1))
    return torch.cat(found)


def _cost(model: Any, passages: list[str]) -> dict[str, Any]:
    batch, peak = passages[:_BATCH], peak_gpu_bytes(model)
    return {
        "passages_per_second": len(batch) / best_seconds(lambda: _encode(model, batch)),
        "query_milliseconds": 1000 * best_seconds(lambda: _encode(model, passages[:1])),
        "weight_bytes": summary(model).bytes_after,
        "peak_gpu_bytes": peak(),
    }
