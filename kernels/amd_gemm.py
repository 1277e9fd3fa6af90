"""A pipelined f16 GEMM for gfx1250 that loads its tiles with the tensor data mover (TDM)."""

import inspect

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import AMDWMMALayout, gfx1250
from triton.experimental.gluon.language.amd.gfx1250 import tdm

_WARP_COUNT = 4
_MAX_DIMENSION = 1 << 30

# After Gluon 3.6, AMDWMMALayout takes `warp_bases` and the TDM predicate is an int32.
_HAS_WARP_BASES = "warp_bases" in inspect.signature(AMDWMMALayout).parameters
_WARP_LAYOUT = [[0, 1], [1, 0]] if _HAS_WARP_BASES else [2, 2]
PREDICATE_DTYPE = gl.constexpr(gl.int32 if _HAS_WARP_BASES else gl.int1)
_WMMA_LAYOUT = gl.constexpr(AMDWMMALayout(3, True, _WARP_LAYOUT, instr_shape=[16, 16, 32]))


@gluon.jit
def _load_stage(
    a: tdm.tensor_descriptor,
    b: tdm.tensor_descriptor,
    a_stages: gl.shared_memory_descriptor,
    b_stages: gl.shared_memory_descriptor,
    step: gl.tensor,
    step_count: gl.tensor,
) -> None:
    slot, k = step % a_stages.shape[0], step * a_stages.shape[2]
    in_range = (step < step_count).to(PREDICATE_DTYPE)
    tdm.async_load(a, [gl.program_id(0) * a_stages.shape[1], k], a_stages.index(slot), pred=in_range)
    tdm.async_load(b, [k, gl.program_id(1) * b_stages.shape[2]], b_stages.index(slot), pred=in_range)


@gluon.jit
def tdm_gemm(
    a: gl.tensor,
    b: gl.tensor,
    c: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    BM: gl.constexpr,
    BN: gl.constexpr,
    BK: gl.constexpr,
    DEPTH: gl.constexpr,
) -> None:
    # The padding spreads a tile's rows over the LDS banks.
    a_layout: gl.constexpr = gl.PaddedSharedLayout.with_identity_for([[BK, 8]], [BM, BK], [1, 0])
    b_layout: gl.constexpr = gl.PaddedSharedLayout.with_identity_for([[BN, 16]], [BK, BN], [1, 0])
    a_desc = tdm.make_tensor_descriptor(a, (M, K), (K, 1), (BM, BK), a_layout)
    b_desc = tdm.make_tensor_descriptor(b, (K, N), (N, 1), (BK, BN), b_layout)
    a_stages = gl.allocate_shared_memory(gl.float16, [DEPTH, BM, BK], a_layout)
    b_stages = gl.allocate_shared_memory(gl.float16, [DEPTH, BK, BN], b_layout)

    step_count = gl.cdiv(K, BK)
    for prefetch_step in gl.static_range(DEPTH - 1):
        _load_stage(a_desc, b_desc, a_stages, b_stages, prefetch_step, step_count)
    acc = gl.zeros((BM, BN), gl.float32, _WMMA_LAYOUT)
    for step in range(step_count):
        _load_stage(a_desc, b_desc, a_stages, b_stages, step + DEPTH - 1, step_count)
        tdm.async_wait(2 * (DEPTH - 1))
        lhs = a_stages.index(step % DEPTH).load(gl.DotOperandLayout(0, _WMMA_LAYOUT, 8))
        rhs = b_stages.index(step % DEPTH).load(gl.DotOperandLayout(1, _WMMA_LAYOUT, 8))
        acc = gfx1250.wmma(lhs, rhs, acc)

    m = gl.program_id(0) * BM + gl.arange(0, BM, gl.SliceLayout(1, _WMMA_LAYOUT))
    n = gl.program_id(1) * BN + gl.arange(0, BN, gl.SliceLayout(0, _WMMA_LAYOUT))
    gl.store(
        c + m[:, None].to(gl.int64) * N + n[None, :], acc.to(c.dtype.element_ty), (m[:, None] < M) & (n[None, :] < N)
    )


def gemm(
    a: torch.Tensor, b: torch.Tensor, block: tuple[int, int, int] = (256, 256, 128), depth: int = 2
) -> torch.Tensor:
    """Return `a @ b`. `block` is the tile shape (M, N, K), and `depth` is the number of pipeline stages in the LDS."""
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0] or max(*a.shape, *b.shape) > _MAX_DIMENSION:
        raise ValueError(
            f"cannot multiply {list(a.shape)} by {list(b.shape)}: expected [M, K] and [K, N], each <= 2**30"
        )
    if a.dtype != torch.float16 or b.dtype != torch.float16:
        raise ValueError(f"cannot multiply {a.dtype} by {b.dtype}: convert both to torch.float16")
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    grid = triton.cdiv(m, block[0]), triton.cdiv(n, block[1])
    tdm_gemm[grid](a.contiguous(), b.contiguous(), c, m, n, k, *block, depth, num_warps=_WARP_COUNT)
    return c
