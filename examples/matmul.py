"""A matmul without profiler scopes, for `tritonkit profile`."""

import torch
import triton
import triton.language as tl


@triton.jit
def matmul(a, b, c, N, TILE: tl.constexpr, STEP: tl.constexpr):
    m = tl.program_id(0) * TILE + tl.arange(0, TILE)
    n = tl.program_id(1) * TILE + tl.arange(0, TILE)
    acc = tl.zeros((TILE, TILE), tl.float32)
    for k_start in range(0, N, STEP):
        k = k_start + tl.arange(0, STEP)
        lhs = tl.load(a + m[:, None] * N + k[None, :])
        rhs = tl.load(b + k[:, None] * N + n[None, :])
        acc = tl.dot(lhs, rhs, acc)
    tl.store(c + m[:, None] * N + n[None, :], acc.to(tl.float16))


N = 2048
a, b, c = torch.randn(3, N, N, device="cuda", dtype=torch.float16)
for _ in range(10):
    matmul[(N // 128, N // 128)](a, b, c, N, 128, 64, num_warps=8)
