"""The running softmax of flash attention. A head may come in two parts, each a power of two wide."""

import triton
import triton.language as tl

from hf_w8a8_kernels.common import float_product

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def capped(scores: tl.tensor, scaling: tl.tensor, softcap: tl.tensor) -> tl.tuple:
    """The scores, and the factor that makes base-2 logarithms of them."""
    if softcap is None:
        return scores, scaling * LOG2_E
    else:
        return 1 - 2 / (1 + tl.exp(scores * (2 * scaling / softcap))), softcap * LOG2_E


@triton.jit
def online_softmax_step(
    state: tl.tuple,
    query: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    visible: tl.tensor,
    scaling: tl.tensor,
    softcap: tl.tensor,
) -> tl.tuple:
    """`state` has each row's largest score, its weights' sum and each part's total. `visible` is None where all are."""
    scores = float_product(query[0], keys[0].T, None)
    if len(query) == 2:
        scores = float_product(query[1], keys[1].T, scores)
    scores, factor = capped(scores, scaling, softcap)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    largest = tl.maximum(state[0], tl.max(scores, 1) * factor)
    weights = tl.exp2(tl.fma(scores, factor, (largest * -1.0)[:, None]))
    rescale = tl.exp2(state[0] - largest)
    weight_sum, weights = tl.fma(state[1], rescale, tl.sum(weights, 1)), weights.to(query[0].dtype)
    total = float_product(weights, values[0], state[2] * rescale[:, None])
    if len(query) == 2:
        return largest, weight_sum, total, float_product(weights, values[1], state[3] * rescale[:, None])
    else:
        return largest, weight_sum, total
