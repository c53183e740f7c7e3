def quantize_rows(
    x: int, static_scale: int, codes: int, scales: int, M: int, K: int, width: int, rotate: bool, threads: int, /
) -> None: ...
def matmul(
    codes: int,
    scales: int,
    weight: int,
    weight_scale: int,
    bias: int,
    out: int,
    M: int,
    N: int,
    K: int,
    threads: int,
    /,
) -> None: ...
