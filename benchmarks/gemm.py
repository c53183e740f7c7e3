"""Our GEMM against cuBLAS's FP8, which has the same peak rate, on the shapes of Llama-3-8B and of both InternViTs."""

from statistics import geometric_mean

import torch
from common import LLAMA_SHAPES, graph_timer, header, in_turns, row, start

from hf_w8a8_kernels.gemm.plan import matmul

TOWER_SHAPES = [shape for w in (1024, 3200) for shape in ((w, 3 * w), (w, w), (w, 4 * w), (4 * w, w))]


def in_each_type(rows, K):
    """Normal values, with the largest of a row near each type's limit."""
    values = torch.randn(rows, K, device="cuda")
    codes, fp8 = (values * 33).round().clamp(-127, 127), (values * 116).clamp(-448, 448)
    return codes.to(torch.int8), fp8.to(torch.float8_e4m3fn), values.bfloat16()


def times_of(M, K, N):
    """Over enough copies of the weight that L2 does not help."""
    x, weights = in_each_type(M, K), [in_each_type(N, K) for _ in range(max(2, 100_000_000 // (K * N)))]
    of_rows, of_columns = (torch.rand(length, 1, device="cuda") / 100 for length in (M, N))

    def fp8(*scales):
        return lambda i: torch._scaled_mm(x[1], weights[i][1].T, *scales, out_dtype=torch.bfloat16, use_fast_accum=True)

    calls = {
        "ours": lambda i: matmul(x[0], of_rows, weights[i][0], of_columns, None, torch.bfloat16),
        "FP8, row scales": fp8(of_rows, of_columns.T),
        "FP8, one scale": fp8(of_rows[0, 0], of_columns[0, 0]),
        "bf16": lambda i: x[2] @ weights[i][2].T,
    }
    return in_turns({name: graph_timer(call, len(weights)) for name, call in calls.items()}, rounds=12)


if __name__ == "__main__":
    start("cuda")
    columns = "ours", "FP8, row scales", "FP8, one scale", "bf16", "speed-up over the faster FP8"
    header("Microseconds", "M", "K x N", *columns)
    for M in (512, 4096):
        for name, shapes in {"decoder": LLAMA_SHAPES, "towers": TOWER_SHAPES}.items():
            gains = []
            for K, N in shapes:
                times = times_of(M, K, N)
                gains.append(min(times["FP8, row scales"], times["FP8, one scale"]) / times["ours"])
                row(M, f"{K} x {N}", *(time.shown() for time in times.values()), f"{gains[-1]:.3f}")
            row(M, f"{name}, geometric mean", *[""] * 4, f"{geometric_mean(gains):.3f}")
