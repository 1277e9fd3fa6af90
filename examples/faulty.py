"""A kernel with an out-of-bounds load and a data race. It runs without an error, and its output looks plausible."""

import torch
import triton
import triton.language as tl


@triton.jit
def column_sums(x, sums, rows, ROWS: tl.constexpr, COLS: tl.constexpr):
    r = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    c = tl.arange(0, COLS)
    tile = tl.load(x + r[:, None] * COLS + c[None, :])  # Lacks the mask r < rows.
    so_far = tl.load(sums + c)
    tl.store(sums + c, so_far + tl.sum(tile, 0))  # Should be tl.atomic_add.


x = torch.randn(100, 64, device="cuda")
sums = torch.zeros(64, device="cuda")
column_sums[(triton.cdiv(100, 32),)](x, sums, 100, 32, 64)
