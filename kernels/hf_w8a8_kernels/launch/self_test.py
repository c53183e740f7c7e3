"""The smallest use of all that the kernels need: Triton's compiler, its cache on disk, its assembler and the driver."""

import torch
import triton
import triton.language as tl

from hf_w8a8_kernels.launch.program import Program, describe_gpu, pointer_to


@triton.jit
def _self_test_kernel(out: tl.tensor, small: tl.tensor, fraction: tl.tensor, large: tl.tensor) -> None:
    tl.store(out, small + fraction + (large >> 32))


def check_kernels(device: torch.device) -> None:
    """Raises whatever keeps kernels from running on the device."""
    out = torch.zeros(1, dtype=torch.float32, device=device)
    types: dict[str, str | None] = {"out": pointer_to(out.dtype), "small": "i32", "fraction": "fp32", "large": "i64"}
    program = Program(_self_test_kernel, describe_gpu(out.get_device()), types, {}, warps=1)
    program.launch(1, out.data_ptr(), -1, 0.5, 8 << 32)
    if not torch.cuda.is_current_stream_capturing() and out.item() != 7.5:
        raise RuntimeError(f"a kernel of Triton {triton.__version__} gave a wrong result")
