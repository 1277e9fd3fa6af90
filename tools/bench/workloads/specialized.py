"""Warp-specialized Gluon kernels for Hopper, with every kind of wait, arrive and fence.

ConSan's tests mutate this source. The keys of tests/compiler/consan/upstream.json contain the function names, the order
of the synchronization statements, and the names of their barriers and results, so those must not change.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tritonkit.compiler.compat.gluon import Buffer, Descriptor, tma_load, tma_store

DEPTH = tl.constexpr(2)
TILE = tl.constexpr(64)


@gluon.jit
def _allocate_barriers() -> Buffer:
    barriers = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(DEPTH):
        mbarrier.init(barriers.index(slot), count=1)
    return barriers


@gluon.jit
def _load_operands(
    a: Descriptor,
    b: Descriptor,
    left_stages: Buffer,
    right_stages: Buffer,
    full: Buffer,
    empty: Buffer,
    tile_count: gl.tensor,
    step_count: gl.tensor,
) -> None:
    for i in range(tile_count * step_count):
        slot, m, k = i % DEPTH, (gl.program_id(0) * tile_count + i // step_count) * TILE, i % step_count * TILE
        mbarrier.wait(empty.index(slot), (i // DEPTH & 1) ^ 1)
        mbarrier.expect(full.index(slot), a.block_type.nbytes + b.block_type.nbytes)
        tma_load(a, [m, k], full.index(slot), left_stages.index(slot))
        tma_load(b, [k, 0], full.index(slot), right_stages.index(slot))


@gluon.jit
def _multiply(
    c: Descriptor,
    left_stages: Buffer,
    right_stages: Buffer,
    full: Buffer,
    empty: Buffer,
    tile_count: gl.tensor,
    step_count: gl.tensor,
) -> None:
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 16])
    staging = gl.allocate_shared_memory(c.dtype, [TILE, TILE], c.layout)
    for tile in range(tile_count):
        acc = gl.zeros((TILE, TILE), gl.float32, layout)
        for i in range(tile * step_count, (tile + 1) * step_count):
            slot = i % DEPTH
            mbarrier.wait(full.index(slot), i // DEPTH & 1)
            pending = hopper.warpgroup_mma(left_stages.index(slot), right_stages.index(slot), acc, is_async=True)
            acc = hopper.warpgroup_mma_wait(0, (pending,))
            mbarrier.arrive(empty.index(slot))
        tma.store_wait(0)
        staging.store(acc.to(c.dtype))
        hopper.fence_async_shared()
        tma_store(c, [(gl.program_id(0) * tile_count + tile) * TILE, 0], staging)
    tma.store_wait(0)


@gluon.jit
def matmul(a: Descriptor, b: Descriptor, c: Descriptor, tile_count: gl.tensor, step_count: gl.tensor) -> None:
    """Compute `tile_count` tiles per program of a product that is one tile wide and `step_count` tiles deep."""
    left_stages = gl.allocate_shared_memory(a.dtype, [DEPTH, TILE, TILE], a.layout)
    right_stages = gl.allocate_shared_memory(b.dtype, [DEPTH, TILE, TILE], b.layout)
    full, empty = _allocate_barriers(), _allocate_barriers()
    consumer = (c, left_stages, right_stages, full, empty, tile_count, step_count)
    gl.warp_specialize(
        [
            (_multiply, consumer),
            (_load_operands, (a, b, left_stages, right_stages, full, empty, tile_count, step_count)),
        ],
        [1],
        [40],
    )


@gluon.jit
def _load_ring(source: Descriptor, ring: Buffer, full: Buffer, empty: Buffer, step_count: gl.tensor) -> None:
    for i in range(step_count):
        slot = i % DEPTH
        mbarrier.wait(empty.index(slot), (i // DEPTH & 1) ^ 1)
        mbarrier.expect(full.index(slot), source.block_type.nbytes)
        tma_load(source, [i * TILE, 0], full.index(slot), ring.index(slot))


@gluon.jit
def _attend(
    query: Buffer, keys: Buffer, values: Buffer, result: Buffer, barriers: gl.tuple, step_count: gl.tensor
) -> None:
    keys_full, keys_empty, values_full, values_empty, whole = barriers
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 16])
    weights = gl.allocate_shared_memory(gl.float16, [TILE, TILE], query.layout)
    acc = gl.zeros((TILE, TILE), gl.float32, layout)
    row_max = gl.full((TILE,), -float("inf"), gl.float32, gl.SliceLayout(1, layout))
    row_sum = gl.zeros((TILE,), gl.float32, gl.SliceLayout(1, layout))
    mbarrier.wait(whole.index(0), 0)
    for i in range(step_count):
        slot, zeros = i % DEPTH, gl.zeros((TILE, TILE), gl.float32, layout)
        mbarrier.wait(keys_full.index(slot), i // DEPTH & 1)
        pending = hopper.warpgroup_mma(query, keys.index(slot).permute((1, 0)), zeros, is_async=True)
        scores = hopper.warpgroup_mma_wait(0, (pending,))
        mbarrier.arrive(keys_empty.index(slot))
        new_row_max = gl.maximum(row_max, gl.max(scores, 1))
        rescale, p = gl.exp(row_max - new_row_max), gl.exp(scores - new_row_max[:, None])
        row_max, row_sum = new_row_max, row_sum * rescale + gl.sum(p, 1)
        weights.store(p.to(gl.float16))
        hopper.fence_async_shared()
        mbarrier.wait(values_full.index(slot), i // DEPTH & 1)
        product = hopper.warpgroup_mma(weights, values.index(slot), acc * rescale[:, None], is_async=True)
        acc = hopper.warpgroup_mma_wait(0, (product,))
        mbarrier.arrive(values_empty.index(slot))
    result.store((acc / row_sum[:, None]).to(gl.float16))
    hopper.fence_async_shared()
    mbarrier.arrive(whole.index(1))


@gluon.jit
def _load_query_and_store_result(q: Descriptor, out: Descriptor, query: Buffer, result: Buffer, whole: Buffer) -> None:
    mbarrier.expect(whole.index(0), q.block_type.nbytes)
    tma_load(q, [gl.program_id(0) * TILE, 0], whole.index(0), query)
    mbarrier.wait(whole.index(1), 0)
    tma_store(out, [gl.program_id(0) * TILE, 0], result)
    tma.store_wait(0)


@gluon.jit
def attention(q: Descriptor, k: Descriptor, v: Descriptor, out: Descriptor, step_count: gl.tensor) -> None:
    """Compute attention for one head, over `step_count` tiles of keys."""
    query = gl.allocate_shared_memory(q.dtype, [TILE, TILE], q.layout)
    result = gl.allocate_shared_memory(out.dtype, [TILE, TILE], out.layout)
    keys = gl.allocate_shared_memory(k.dtype, [DEPTH, TILE, TILE], k.layout)
    values = gl.allocate_shared_memory(v.dtype, [DEPTH, TILE, TILE], v.layout)
    barriers = (
        _allocate_barriers(),
        _allocate_barriers(),
        _allocate_barriers(),
        _allocate_barriers(),
        _allocate_barriers(),
    )
    gl.warp_specialize(
        [
            (_attend, (query, keys, values, result, barriers, step_count)),
            (_load_ring, (k, keys, barriers[0], barriers[1], step_count)),
            (_load_ring, (v, values, barriers[2], barriers[3], step_count)),
            (_load_query_and_store_result, (q, out, query, result, barriers[4])),
        ],
        [1, 1, 1],
        [40, 40, 40],
    )
