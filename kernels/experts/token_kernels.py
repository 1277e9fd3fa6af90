"""The memory-bound kernels of an expert layer: the sum over each token's experts, and the gradient of SwiGLU."""

import triton
import triton.language as tl

from tritonkit.kernels.experts.config import FRAGMENT_COLUMNS
from tritonkit.kernels.matmul.dependent_launch import wait_for_previous_kernel

_FRAGMENT_COLUMNS = tl.constexpr(FRAGMENT_COLUMNS)


@triton.jit
def combine_rows(
    rows: tl.tensor,
    assignment_rows: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,
    TOP_K: tl.constexpr,
    IS_FRAGMENT_ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write `BLOCK` columns of one token's sum of `rows`, which are scaled by `weights` unless that is None."""
    wait_for_previous_kernel(True)
    block_count: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // block_count).to(tl.int64)
    columns = tl.program_id(0) % block_count * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for index in tl.static_range(TOP_K):
        row = tl.load(assignment_rows + token * TOP_K + index).to(tl.int64)
        values = tl.load(rows + row * PITCH + columns, columns < PITCH, other=0.0).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + token * TOP_K + index).to(tl.float32)
        total += values
    total = total.to(out.dtype.element_ty)
    if IS_FRAGMENT_ORDER:
        total = total.reshape(BLOCK // _FRAGMENT_COLUMNS, 4, 4, 2).permute(0, 2, 1, 3).reshape(BLOCK)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


@triton.jit
def backpropagate_swiglu(
    hidden: tl.tensor,
    preactivation: tl.tensor,
    assignment_rows: tl.tensor,
    weights: tl.tensor,
    preactivation_gradient: tl.tensor,
    weight_gradient: tl.tensor,
    assignment_count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Write the gradients of `preactivation` and of `weights`, for `BLOCK_ROWS` assignments.

    On entry `hidden` holds the output's gradient times `down`. It is overwritten with the activation times the routing
    weight, which is an operand of the gradient of `down`. So the experts' outputs need not be saved.
    """
    wait_for_previous_kernel(False)
    assignments = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_valid = assignments < assignment_count
    rows = tl.load(assignment_rows + assignments, is_valid, other=0).to(tl.int64)[:, None]
    scales = tl.load(weights + assignments, is_valid, other=0.0).to(tl.float32)[:, None]
    products = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for first in range(0, WIDTH, BLOCK_COLUMNS):
        columns = first + tl.arange(0, BLOCK_COLUMNS)[None, :]
        mask, gate_offsets = is_valid[:, None] & (columns < WIDTH), rows * (2 * WIDTH) + columns
        gradient = tl.load(hidden + rows * WIDTH + columns, mask, other=0.0).to(tl.float32)
        gate = tl.load(preactivation + gate_offsets, mask, other=0.0).to(tl.float32)
        up = tl.load(preactivation + gate_offsets + WIDTH, mask, other=0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        silu = gate * sigmoid
        products += gradient * silu * up
        gradient *= scales
        tl.store(hidden + rows * WIDTH + columns, silu * up * scales, mask)
        tl.store(preactivation_gradient + gate_offsets, gradient * up * (sigmoid + silu * (1 - sigmoid)), mask)
        tl.store(preactivation_gradient + gate_offsets + WIDTH, gradient * silu, mask)
    tl.store(weight_gradient + assignments, tl.sum(products, 1), is_valid)
