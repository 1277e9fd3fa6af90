"""A kernel whose row width is not a multiple of 16, for `tritonkit optimize` and `tritonkit isa`."""

import torch
import triton
import triton.language as tl


@triton.jit
def double_rows(x, out, width, BLOCK: tl.constexpr):
    row_start = tl.program_id(0).to(tl.int64) * width
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + row_start + columns, columns < width)
        tl.store(out + row_start + columns, 2 * values, columns < width)


x = torch.randn(512, 4104, device="cuda", dtype=torch.float16)
out = torch.empty_like(x)
double_rows[(512,)](x, out, 4104, 1024)
torch.testing.assert_close(out, 2 * x)
