"""The plugin's operators as vLLM runs them: compiled for any number of tokens, and then captured in CUDA graphs."""

import torch
import torch.nn.functional as F

from hf_w8a8.ops.linear import linear
from hf_w8a8.ops.reference import quantize_weight
from hf_w8a8_vllm.operators import mix
from tests.support.oracle import relative_error

WIDTH, MIDDLE, EXPERTS = 160, 128, 4


def block(device):
    """A linear layer and a mixture: on the operators, and in float64."""
    dense, up, down = (
        torch.randn(shape, device=device) * shape[-1] ** -0.5
        for shape in ((WIDTH, WIDTH), (EXPERTS, 2 * MIDDLE, WIDTH), (EXPERTS, WIDTH, MIDDLE))
    )
    divisor = 0.5 + torch.rand(WIDTH, device=device)
    codes, stacks = quantize_weight(dense, True, divisor), []
    for stack in (up, down):
        stacks += *(each.unflatten(0, (EXPERTS, -1)) for each in quantize_weight(stack.flatten(0, 1), True)), None

    def ours(x, index, weights):
        x = x + linear(x, *codes, None, True, divisor)
        return x + mix(x, index, weights, stacks, None, "silu", None, True)

    def exact(x, index, weights):
        x = x.double() + x.double() @ dense.double().T
        gate, value = torch.einsum("tk,tenk->ten", x, up.double()[index]).chunk(2, -1)
        return x + torch.einsum("tek,tenk,te->tn", F.silu(gate) * value, down.double()[index], weights.double())

    return ours, exact


def tokens(count, device):
    weights, index = torch.randn(count, EXPERTS, device=device).softmax(-1).topk(2)
    return torch.randn(count, WIDTH, device=device, dtype=torch.bfloat16), index.int(), weights


@torch.no_grad()
def test_they_compile_whole_and_replay_on_new_tokens(device):
    ours, exact = block(device)
    compiled = torch.compile(
        ours, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for count in (70, 1, 8, 300):
        fixed = tokens(count, device)
        assert relative_error(compiled(*fixed), exact(*fixed)) < 0.03
        if device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                out = compiled(*fixed)
            for tensor, new in zip(fixed, tokens(count, device), strict=True):
                tensor.copy_(new)
            graph.replay()
            assert torch.equal(out, compiled(*fixed)) and relative_error(out, exact(*fixed)) < 0.03
