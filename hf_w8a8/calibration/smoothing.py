"""The default's divisors, from one short pass over seeded random tokens. docs/calibration.md gives the reasons."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hf_w8a8.calibration import planning, samples, search, streaming
from hf_w8a8.calibration.energies import Energies
from hf_w8a8.calibration.groups import Group, foldable_groups
from hf_w8a8.fallback import describe_error
from hf_w8a8.layers.lm_head import output_heads

# Several short sequences, since a sequence's first token has activations like no other.
SEQUENCES, LENGTH = 8, 64
NO_TOKENS = "no part of it runs on tokens alone"
# Real text may wake a channel that was all but silent, so none counts as less than this share of the median.
_QUIETEST = 0.1


class _ReachedHead(Exception):
    pass


class Smoother:
    """For the `planned` layers and experts of a float model, whose weights need not be there yet. It runs once.

    Each layer divides its own input. With `folds_exactly`, only the divisors that an earlier module could take in
    are kept, as powers of two. With `folded`, such divisors alone are kept, and that module does take them in.
    """

    def __init__(self, model: nn.Module, planned: Collection[str], folds_exactly: bool, folded: bool = False) -> None:
        self._planned, self._folds_exactly, self._folded = frozenset(planned), folds_exactly, folded
        self._blank: nn.Module | None = None
        self.obstacle: str | None = NO_TOKENS
        if reads_tokens(model, planned):
            self.obstacle = None
            with self._noting_failure():
                self._blank = streaming.blank_copy(model)

    def run(self, read: streaming.Reader, device: torch.device, in_fp32: Iterable[str] = ()) -> dict[str, torch.Tensor]:
        """A `Recipe`'s tensors. Where the pass fails, `obstacle` says why, and the layers past that point get none."""
        model, self._blank, tensors = self._blank, None, dict[str, torch.Tensor]()
        if model is None:
            return {}
        with self._noting_failure(), _isolated(device), contextlib.ExitStack() as ending:
            ending.callback(streaming.release, model)
            streaming.on_plain_code(model)
            foldable = foldable_groups(model, self._planned, self._planned)
            sources = {frozenset(readers): source for readers, source in foldable.items()}
            if (self._folds_exactly or self._folded) and not sources:
                self.obstacle = "without rotation, or for an export, divisors must fold, and none of this family's do"
                return {}
            energies = Energies(model, self._planned)
            streaming.stream_into(model, read, device, in_fp32, energies.note_weight)
            self.measure(model, energies, device)
            for readers in _groups(energies.inputs()):
                group = Group(readers, sources.get(frozenset(readers)))
                if group.source or not (self._folds_exactly or self._folded):
                    tensors |= self._entries(model, group, energies)
        return tensors

    def measure(self, model: nn.Module, energies: Energies, device: torch.device) -> None:
        """The outermost parts that take tokens alone. CLIP, for one, needs an image, and its text model does not."""
        for head in output_heads(model):
            head.register_forward_pre_hook(_stop)
        done: list[str] = []
        failures = []
        for name, part in _text_parts(model, "", self._planned, done):
            try:
                with contextlib.suppress(_ReachedHead):
                    part(**_arguments(part, device))
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:  # a model may need any other input
                failures.append(describe_error(error))
                if _inside(name, self._planned) - energies.inputs().keys():
                    continue
            done.append(name)
        if not done:
            self.obstacle = f"a pass over random tokens raises {failures[0]}"
        elif not energies.inputs():
            self.obstacle = "random tokens reach none of its INT8 layers, or give them no finite values"

    def _entries(self, model: nn.Module, group: Group, energies: Energies) -> dict[str, torch.Tensor]:
        of_inputs, of_weights = energies.of_group(group.readers)
        of_inputs = of_inputs.clamp_min(_QUIETEST * of_inputs.median())
        source = group.source
        own = dict(model.get_submodule(source.name).named_parameters(recurse=False)) if source else {}
        vectors = {kind: tensor.cpu() for kind, tensor in own.items() if tensor.ndim == 1}
        gain = vectors["weight"].float() if source and source.is_norm else None
        divisor = search.divisor_of(of_inputs, of_weights, 0.5, source, gain)
        divisor = divisor / divisor.min().log2().floor().exp2()  # from 1 up, so that no float16 input overflows
        if not divisor.isfinite().all():
            return {}
        if source and self._folds_exactly:
            divisor = _exact(divisor, [vector[source.channels] for vector in vectors.values()])
        kept = group if self._folded else group._replace(source=None)
        return planning.entries_of(model, kept, search.Choice(divisor, None))

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """A lack of memory passes: the same call must give the same model."""
        try:
            yield
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            self.obstacle = f"a pass over random tokens raises {describe_error(error)}"


def reads_tokens(model: nn.Module, planned: Collection[str]) -> bool:
    """Whether any of the `planned` modules is in a part that takes token ids."""
    return next(_text_parts(model, "", planned, ()), None) is not None


def _text_parts(
    module: nn.Module, name: str, planned: Collection[str], done: Collection[str]
) -> Iterator[tuple[str, nn.Module]]:
    """Those inside a part follow it, unless it is `done` by then."""
    if not (any(isinstance(each, nn.Embedding) for each in module.modules()) and _inside(name, planned)):
        return
    # Without the audio or image that it attends to, a decoder is measured wrongly: Whisper's error would double.
    has_encoder = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
    if has_encoder and getattr(module, "main_input_name", "input_ids") != "input_ids":
        return
    if "input_ids" in inspect.signature(module.forward).parameters:
        yield name, module
    for own_name, child in () if name in done else module.named_children():
        yield from _text_parts(child, f"{name}.{own_name}".removeprefix("."), planned, done)


def _inside(part: str, names: Collection[str]) -> set[str]:
    return {name for name in names if not part or name.startswith(f"{part}.")}


def _stop(*_: Any) -> None:
    raise _ReachedHead


@contextlib.contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Nothing of the caller's state reaches the pass, and the pass leaves none."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.no_grad(), torch.autocast(device.type, enabled=False), torch.device("cpu"):
        torch.default_generator.manual_seed(0)  # some models draw even in evaluation
        with _OrderedSums() if gpus else contextlib.nullcontext():
            yield


class _OrderedSums(TorchFunctionMode):
    """Some mixtures add up their experts with `index_add`, whose order on a GPU differs from run to run."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("index_add", "index_add_") and len(args) == 4 and args[1] == 0 and not kwargs:
            return getattr(args[0], name.replace("add", "put"))((args[2],), args[3], accumulate=True)
        return func(*args, **(kwargs or {}))


def _arguments(part: nn.Module, device: torch.device) -> dict[str, torch.Tensor]:
    ids = samples.random_tokens(part, SEQUENCES, LENGTH).to(device)
    if "decoder_input_ids" not in inspect.signature(part.forward).parameters:
        return {"input_ids": ids}
    start = getattr(part.config, "decoder_start_token_id", None)
    targets = ids.roll(1, 1)
    if isinstance(start, int):
        targets[:, 0] = start
    return {"input_ids": ids, "decoder_input_ids": targets}


def _groups(inputs: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, ...]]:
    """Siblings that saw the same rows share their divisors, and so can share a GEMM."""
    siblings: dict[str, list[list[str]]] = defaultdict(list)
    for name, seen in inputs.items():
        groups = siblings[name.rpartition(".")[0]]
        if group := next((each for each in groups if torch.equal(inputs[each[0]], seen)), None):
            group.append(name)
        else:
            groups.append([name])
    return (tuple(group) for groups in siblings.values() for group in groups)


def _exact(divisor: torch.Tensor, vectors: list[torch.Tensor]) -> torch.Tensor:
    """Powers of two that divide the `vectors` without rounding, also those near the smallest float16."""
    divisor = divisor.log2().round().exp2()
    for vector in vectors:
        while (is_rounded := ((vector / divisor).to(vector.dtype) * divisor != vector) & (divisor > 1)).any():
            divisor = torch.where(is_rounded, divisor / 2, divisor)
    return divisor
