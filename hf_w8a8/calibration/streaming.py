"""A copy of a float model that holds no large weight. Each is read when an operation needs it, and then let go."""

import contextlib
import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from accelerate.hooks import ModelHook, remove_hook_from_module
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_w8a8.layers.experts import is_experts
from hf_w8a8.layers.linear import is_linear
from hf_w8a8.layers.offloaded import tensor_of
from hf_w8a8.selection.rules import matches_fp32_pattern

_OF_THE_PLACEHOLDER = {"shape", "dtype", "device", "ndim", "is_cuda", "is_meta", "layout", "requires_grad"}
_OF_THE_PLACEHOLDER |= {"size", "dim", "numel", "is_floating_point", "element_size", "__len__"}
_LARGE = 2**20  # values


class Reader(Protocol):
    def __call__(self, name: str, index: int | None = None) -> torch.Tensor:
        """A tensor by its name in the model, or one part of its first axis. Raises `KeyError` if there is none."""


def reader_of(model: nn.Module) -> Reader:
    """For a model that is loaded, or offloaded."""

    def read(name: str, index: int | None = None) -> torch.Tensor:
        return tensor_of(model, name) if index is None else tensor_of(model, name)[index]

    return read


def blank_copy(model: nn.Module) -> nn.Module:
    """With its parameters on the meta device, and without hooks or a KV cache."""
    memo: dict[int, Any] = {}
    for parameter in model.parameters():
        placeholder = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        memo[id(parameter)] = nn.Parameter(placeholder, requires_grad=False)
    for module in model.modules():
        memo |= {id(table): OrderedDict() for name, table in vars(module).items() if "_hooks" in name and table}
        if (hook := vars(module).get("_hf_hook")) is not None:
            memo[id(hook)] = ModelHook()  # accelerate's own holds the offloaded weights
    blank = copy.deepcopy(model, memo).eval()
    remove_hook_from_module(blank, recurse=True)
    for module in blank.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig) and hasattr(config, "use_cache"):
            config.use_cache = False
    return blank


def on_plain_code(blank: nn.Module) -> None:
    """So that nothing is compiled or fetched, and the caller's choice of kernels changes no result."""
    for module in blank.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            config._attn_implementation = config._experts_implementation = "eager"
        # Mamba-2 pads each sequence to a chunk, at a cost in the square of its length. Any length gives the same.
        if "A_log" in module._parameters and "chunk_size" in vars(module):
            vars(module)["chunk_size"] = 16


def release(blank: nn.Module) -> None:
    """Lets go of its tensors and of their reader now. Hooks would keep both until the next garbage collection."""
    for module in blank.modules():
        for table in (module._parameters, module._buffers, module._forward_pre_hooks):
            table.clear()


def stream_into(
    blank: nn.Module,
    read: Reader,
    device: torch.device,
    in_fp32: Iterable[str] = (),
    on_read: Callable[[str, torch.Tensor], None] | None = None,
) -> None:
    """Makes a `blank_copy` run. `on_read` sees each streamed weight, or expert, that it computes with."""
    _fill_buffers(blank, read, device)
    for path, module in blank.named_modules():
        is_table = isinstance(module, nn.Embedding) and type(module) is not nn.Embedding
        read_own = _or_computed(read, blank, path) if is_table else read
        holds_matrices = is_linear(module) or is_experts(module) or isinstance(module, nn.Embedding)
        for kind, placeholder in module.named_parameters(recurse=False, remove_duplicate=False):
            name = f"{path}.{kind}".removeprefix(".")
            dtype = torch.float32 if matches_fp32_pattern(name, in_fp32) else placeholder.dtype
            streamed = torch.zeros((), dtype=dtype, device=device).expand(placeholder.shape).as_subclass(_Streamed)
            streamed.source = _Source(name, read_own, on_read, placeholder.shape, dtype, device)
            is_large = placeholder.numel() >= _LARGE or (holds_matrices and placeholder.ndim > 1)
            module._parameters[kind] = streamed if is_large else streamed.source.load()


def _or_computed(read: Reader, blank: nn.Module, path: str) -> Reader:
    """A checkpoint may leave out a table of sinusoids, as Marian's does. The model's initialisation makes it."""
    parts, table = path.split("."), copy.deepcopy(blank.get_submodule(path))
    owners = (blank.get_submodule(".".join(parts[:length])) for length in reversed(range(len(parts))))
    owner = next((each for each in owners if isinstance(each, PreTrainedModel)), None)

    def read_or_compute(name: str, index: int | None = None) -> torch.Tensor:
        try:
            return read(name, index)
        except KeyError:
            if owner is None or name != f"{path}.weight":
                raise
        if table.weight.is_meta:
            table.to_empty(device="cpu").get_parameter("weight").zero_()
            owner._init_weights(table)
        return table.get_parameter("weight").detach()

    return read_or_compute


def _fill_buffers(blank: nn.Module, read: Reader, device: torch.device) -> None:
    """No file holds some of them, such as RoPE's frequencies. The model's own initialisation makes those."""
    empty = {name for name, buffer in blank.named_buffers(remove_duplicate=False) if buffer.is_meta}
    for module in blank.modules():
        vars(module).pop("_is_hf_initialized", None)
        for kind, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            module._buffers[kind] = torch.zeros_like(buffer, device=device) if buffer.is_meta else buffer.to(device)
    if empty and isinstance(blank, PreTrainedModel):
        for parameter in blank.parameters():
            parameter._is_hf_initialized = True
        blank.initialize_weights()
    for name in empty:
        with contextlib.suppress(KeyError):
            blank.get_buffer(name).copy_(read(name))


class _Source:
    def __init__(
        self, name: str, read: Reader, on_read: Any, shape: torch.Size, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._name, self._read, self._on_read = name, read, on_read
        self._shape, self._dtype, self._device = shape, dtype, device

    def load(self, index: int | None = None) -> torch.Tensor:
        tensor = _moved(self._stored(index), self._device).to(self._dtype).contiguous()
        if tensor.is_cpu and tensor.data_ptr() % 64:  # BLAS sums in another order at another alignment
            tensor = tensor.clone()
        if self._on_read:
            self._on_read(self._name, tensor)
        return tensor

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        table = self._stored(None)
        return F.embedding(ids.to(table.device), table).to(self._device, self._dtype)

    def _stored(self, index: int | None) -> torch.Tensor:
        try:
            return self._read(self._name, index)
        except KeyError:  # a new head, which transformers is yet to draw
            return torch.zeros((), dtype=self._dtype, device="cpu").expand(self._shape[index is not None :])


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Through pinned memory, a few MiB at a time, so that one part travels while the next is read."""
    if not (tensor.is_cpu and device.type == "cuda" and tensor.is_contiguous() and tensor.numel() >= _LARGE):
        return tensor.to(device)
    moved = torch.empty_like(tensor, device=device)
    for source, target in zip(tensor.view(-1).split(8 * _LARGE), moved.view(-1).split(8 * _LARGE), strict=True):
        target.copy_(source.pin_memory(), non_blocking=True)
    return moved


class _Streamed(torch.Tensor):
    """It has a weight's shape, dtype and device, and no memory. Models also read their children's weights directly."""

    source: _Source

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if (func.__self__.__name__ if name == "__get__" else name) in _OF_THE_PLACEHOLDER:
            return super().__torch_function__(func, types, args, kwargs)
        kwargs = kwargs or {}
        if func is F.embedding and kwargs.get("max_norm") is None:
            return args[1].source.rows(args[0])
        if name == "__getitem__" and args[0].ndim == 3 and _is_one_index(args[1]):
            return args[0].source.load(int(args[1]))
        if func is torch.bmm and isinstance(args[1], _Streamed) and not kwargs:  # a stack, expert by expert
            return torch.stack([F.linear(x, args[1][index].T) for index, x in enumerate(args[0])])
        args, kwargs = _loaded(args), {key: _loaded(value) for key, value in kwargs.items()}
        if func is F.linear and args[0].is_cpu and not _cpu_multiplies(args[0].dtype):
            widened: Any = (None if each is None else each.float() for each in args)
            return func(*widened, **kwargs).to(args[0].dtype)
        return func(*args, **kwargs)


def _is_one_index(index: Any) -> bool:
    return type(index) is int or (torch.is_tensor(index) and index.ndim == 0 and index.dtype == torch.int64)


def _loaded(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_loaded, value))
    return value.source.load() if isinstance(value, _Streamed) else value


@functools.cache
def _cpu_multiplies(dtype: torch.dtype) -> bool:
    """Without instructions for a 16-bit type, torch takes many times as long as in float32."""
    needed = {torch.bfloat16: "avx512_bf16", torch.float16: "amx_fp16"}.get(dtype)
    return needed is None or bool(torch.cpu.get_capabilities().get(needed))
