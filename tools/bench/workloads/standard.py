"""The kernels on which each tool is timed against its upstream baseline. Scopes have no cost unless profiled."""

import triton
import triton.language as tl
import triton.profiler.language as pl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tritonkit.compiler.compat.gluon import tma_load, tma_store


@triton.jit
def add(x: tl.tensor, y: tl.tensor, out: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    pl.enter_scope("kernel")
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pl.enter_scope("load")
    total = tl.load(x + i, i < n) + tl.load(y + i, i < n)
    pl.exit_scope("load")
    tl.store(out + i, total, i < n)
    pl.exit_scope("kernel")


@triton.jit
def increment_element(x: tl.tensor, out: tl.tensor) -> None:
    tl.store(out + tl.program_id(0), tl.load(x + tl.program_id(0)) + 1)


@triton.jit
def scale_in_place(x: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, -tl.load(x + i, i < n), i < n)


@triton.jit
def softmax(x: tl.tensor, out: tl.tensor, cols: tl.tensor, BLOCK: tl.constexpr) -> None:
    pl.enter_scope("kernel")
    j = tl.arange(0, BLOCK)
    row = tl.program_id(0) * cols + j
    v = tl.load(x + row, j < cols, other=-float("inf")).to(tl.float32)
    pl.enter_scope("reduce")
    e = tl.exp(v - tl.max(v, 0))
    e = e / tl.sum(e, 0)
    pl.exit_scope("reduce")
    tl.store(out + row, e.to(out.dtype.element_ty), j < cols)
    pl.exit_scope("kernel")


@triton.jit
def append_to_cache(cache: tl.tensor, new_rows: tl.tensor, slots: tl.tensor, DIM: tl.constexpr) -> None:
    d = tl.arange(0, DIM)
    tl.store(cache + tl.load(slots + tl.program_id(0)) * DIM + d, tl.load(new_rows + tl.program_id(0) * DIM + d))


@triton.jit
def locked_sum(
    x: tl.tensor, sums: tl.tensor, locks: tl.tensor, cols: tl.tensor, GROUPS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    j = tl.arange(0, BLOCK)
    group = tl.program_id(0) % GROUPS
    row = tl.load(x + tl.program_id(0) * cols + j, j < cols)
    while tl.atomic_cas(locks + group, 0, 1) == 1:
        pass
    total = sums + group * cols + j
    tl.store(total, tl.load(total, j < cols) + row, j < cols)
    tl.debug_barrier()
    tl.atomic_xchg(locks + group, 0)


@triton.jit
def matmul_ptr(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    pl.enter_scope("kernel")
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)
    acc = tl.zeros((BM, BN), tl.float32)
    for k0 in range(0, K, BK):
        pl.enter_scope("step")
        lhs = tl.load(a + m[:, None] * K + (k0 + k)[None, :], m[:, None] < M)
        rhs = tl.load(b + (k0 + k)[:, None] * N + n[None, :], n[None, :] < N)
        acc = tl.dot(lhs, rhs, acc)
        pl.exit_scope("step")
    mask = (m[:, None] < M) & (n[None, :] < N)
    tl.store(c + m[:, None] * N + n[None, :], acc.to(c.dtype.element_ty), mask)
    pl.exit_scope("kernel")


@triton.jit
def matmul_tma(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    c: tl.tensor_descriptor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    tiles_m, tiles_n = tl.cdiv(M, BM), tl.cdiv(N, BN)
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, PROGRAMS):
        first_row = tile // (8 * tiles_n) * 8
        group_rows = min(tiles_m - first_row, 8)
        m = (first_row + tile % group_rows) * BM
        n = tile % (8 * tiles_n) // group_rows * BN
        acc = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            rhs = b.load([k, n])
            acc = tl.dot(a.load([m, k]), rhs, acc)
        c.store([m, n], acc.to(c.dtype))


@triton.jit
def attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    L: tl.tensor,
    D: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    pl.enter_scope("kernel")
    head = tl.program_id(1) * L * D
    d = tl.arange(0, D)[None, :]
    rows = head + (tl.program_id(0) * BM + tl.arange(0, BM))[:, None] * D + d
    query = tl.load(q + rows)
    row_max = tl.full((BM,), -float("inf"), tl.float32)
    row_sum = tl.zeros((BM,), tl.float32)
    acc = tl.zeros((BM, D), tl.float32)
    for n in range(0, L, BN):
        cols = head + (n + tl.arange(0, BN))[:, None] * D + d
        pl.enter_scope("qk")
        s = tl.dot(query, tl.load(k + cols).T) * 0.18
        pl.exit_scope("qk")
        pl.enter_scope("softmax")
        new_row_max = tl.maximum(row_max, tl.max(s, 1))
        p = tl.exp2(s - new_row_max[:, None])
        rescale = tl.exp2(row_max - new_row_max)
        row_sum = row_sum * rescale + tl.sum(p, 1)
        pl.exit_scope("softmax")
        pl.enter_scope("pv")
        acc = tl.dot(p.to(tl.float16), tl.load(v + cols), acc * rescale[:, None])
        pl.exit_scope("pv")
        row_max = new_row_max
    tl.store(out + rows, (acc / row_sum[:, None]).to(tl.float16))
    pl.exit_scope("kernel")


@gluon.jit
def _load_operands(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    a_stages: gl.shared_memory_descriptor,
    b_stages: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
    empty: gl.shared_memory_descriptor,
    K: gl.tensor,
) -> None:
    DEPTH: gl.constexpr = a_stages.shape[0]
    m = gl.program_id(0) * a_stages.shape[1]
    n = gl.program_id(1) * b_stages.shape[2]
    for i in range(K // a_stages.shape[2]):
        slot = i % DEPTH
        pl.enter_scope("wait_empty")
        mbarrier.wait(empty.index(slot), (i // DEPTH & 1) ^ 1)
        pl.exit_scope("wait_empty")
        mbarrier.expect(full.index(slot), a.block_type.nbytes + b.block_type.nbytes)
        k = i * a_stages.shape[2]
        tma_load(a, [m, k], full.index(slot), a_stages.index(slot))
        tma_load(b, [k, n], full.index(slot), b_stages.index(slot))


@gluon.jit
def _multiply_tiles(
    c: tma.tensor_descriptor,
    a_stages: gl.shared_memory_descriptor,
    b_stages: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
    empty: gl.shared_memory_descriptor,
    K: gl.tensor,
) -> None:
    DEPTH: gl.constexpr = a_stages.shape[0]
    BM: gl.constexpr = a_stages.shape[1]
    BN: gl.constexpr = b_stages.shape[2]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BN, 16])
    acc = gl.zeros((BM, BN), gl.float32, layout)
    for i in range(K // a_stages.shape[2]):
        slot = i % DEPTH
        pl.enter_scope("wait_full")
        mbarrier.wait(full.index(slot), i // DEPTH & 1)
        pl.exit_scope("wait_full")
        pl.enter_scope("mma")
        acc = hopper.warpgroup_mma(a_stages.index(slot), b_stages.index(slot), acc, is_async=True)
        acc = hopper.warpgroup_mma_wait(0, (acc,))
        pl.exit_scope("mma")
        mbarrier.arrive(empty.index(slot))
    tile = gl.allocate_shared_memory(c.dtype, [BM, BN], c.layout)
    tile.store(acc.to(c.dtype))
    hopper.fence_async_shared()
    tma_store(c, [gl.program_id(0) * BM, gl.program_id(1) * BN], tile)
    tma.store_wait(0)


@gluon.jit
def matmul_specialized(
    a: tma.tensor_descriptor, b: tma.tensor_descriptor, c: tma.tensor_descriptor, K: gl.tensor, DEPTH: gl.constexpr
) -> None:
    a_stages = gl.allocate_shared_memory(a.dtype, [DEPTH] + a.block_type.shape, a.layout)  # noqa: RUF005
    b_stages = gl.allocate_shared_memory(b.dtype, [DEPTH] + b.block_type.shape, b.layout)  # noqa: RUF005
    full = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(DEPTH):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=1)
    gl.warp_specialize(
        [
            (_multiply_tiles, (c, a_stages, b_stages, full, empty, K)),
            (_load_operands, (a, b, a_stages, b_stages, full, empty, K)),
        ],
        [1],
        [40],
    )
