"""The loop over K of a Hopper warpgroup whose operands are fp8.

Tensor cores accumulate fp8 products with only 14 bits of precision, so the MMA of each step starts from zero, and its
sum is then *promoted*: multiplied by the step's scales and added to the accumulator. While one warpgroup promotes, the
tensor cores work for the other.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tritonkit.kernels.matmul.config import WGMMA_ROWS
from tritonkit.kernels.matmul.fragments import get_accumulator_layout, load_left_fragment
from tritonkit.kernels.matmul.scales import load_scale_products
from tritonkit.kernels.matmul.stage_buffers import advance_slot

_WGMMA_ROWS = gl.constexpr(WGMMA_ROWS)


@gluon.jit
def _split_rows(tile: gl.tensor) -> gl.tuple:
    """Return the parts of `tile` that one WGMMA computes. Promoting them in turn needs half of the registers."""
    parts = (tile,)
    if tile.shape[0] > _WGMMA_ROWS:
        first, second = gl.split(tile.reshape(2, _WGMMA_ROWS, tile.shape[1]).permute(1, 2, 0))
        parts = (  # type: ignore[assignment]
            gl.convert_layout(first, tile.type.layout, assert_trivial=True),
            gl.convert_layout(second, tile.type.layout, assert_trivial=True),
        )
    return parts


@gluon.jit
def _join_rows(parts: gl.tuple) -> gl.tensor:
    tile = parts[0]
    if len(parts) > 1:
        joined = gl.join(parts[0], parts[1]).permute(2, 0, 1).reshape(2 * _WGMMA_ROWS, tile.shape[1])
        tile = gl.convert_layout(joined, tile.type.layout, assert_trivial=True)
    return tile


@gluon.jit
def _load_factors(
    scales: gl.tuple, slot: gl.tensor, acc: gl.tensor, WARPGROUP: gl.constexpr, SPEC: gl.constexpr
) -> gl.tensor:
    left_tile = scales[0][1].index(slot * SPEC.warpgroup_count + WARPGROUP)
    return load_scale_products(left_tile, scales[1][1].index(slot), acc)


@gluon.jit
def _start_mma(
    pipeline: gl.tuple,
    slot: gl.tensor,
    parts: gl.tuple,
    PART: gl.constexpr,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tensor:
    left = pipeline[0].index(slot * SPEC.warpgroup_count + WARPGROUP)
    if len(parts) > 1:
        left = left.slice(PART * _WGMMA_ROWS, _WGMMA_ROWS)
    if not SPEC.left_k_major:  # WGMMA transposes 16-bit operands only.
        left = load_left_fragment(left.permute((1, 0)), get_accumulator_layout(SPEC.padded_columns, 8))
        hopper.fence_async_shared()
    right = pipeline[1].index(slot).permute((1, 0))
    return hopper.warpgroup_mma(left, right, gl.zeros_like(parts[0]), use_acc=False, is_async=True)


@gluon.jit
def _multiply_step_pair(
    acc: gl.tensor, cursor: gl.tuple, pipeline: gl.tuple, scales: gl.tuple, WARPGROUP: gl.constexpr, SPEC: gl.constexpr
) -> gl.tuple:
    """Add the products of two stages to `acc`, and promote the first during the MMA of the second."""
    slots, step_sums = (), ()
    for _ in gl.static_range(2):
        mbarrier.wait(pipeline[2].index(cursor[0]), cursor[1])
        step_sums += (_start_mma(pipeline, cursor[0], (acc,), 0, WARPGROUP, SPEC),)  # type: ignore[assignment]
        slots += (cursor[0],)  # type: ignore[assignment]
        cursor = advance_slot(cursor[0], cursor[1], SPEC.stage_count)
    for index in gl.static_range(2):
        factors = _load_factors(scales, slots[index], acc, WARPGROUP, SPEC) if SPEC.scale_depth > 0 else 1.0
        step_sum = hopper.warpgroup_mma_wait(1 - index, (step_sums[index],))
        mbarrier.arrive(pipeline[3].index(slots[index]))
        acc += step_sum * factors
    return acc, cursor


@gluon.jit
def _multiply_step(
    acc: gl.tensor,
    cursor: gl.tuple,
    pipeline: gl.tuple,
    scales: gl.tuple,
    AWAITS_NEXT: gl.constexpr,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """Add the product of the stage at `cursor`, which must be full. With `AWAITS_NEXT`, wait until the next one is."""
    slot, parts, new_parts, factors = cursor[0], _split_rows(acc), (), (1.0, 1.0)
    cursor = advance_slot(slot, cursor[1], SPEC.stage_count)
    for index in gl.static_range(len(parts)):
        step_sum = _start_mma(pipeline, slot, parts, index, WARPGROUP, SPEC)
        # The MMA hides the latencies of the barrier and the scales. The wait also keeps ptxas from moving the scales'
        # loads between the MMA's instructions, which would stall on them.
        if index == 0 and AWAITS_NEXT:
            mbarrier.wait(pipeline[2].index(cursor[0]), cursor[1])
        if index == 0 and SPEC.scale_depth > 0:
            factors = _split_rows(_load_factors(scales, slot, acc, WARPGROUP, SPEC))
        step_sum = hopper.warpgroup_mma_wait(0, (step_sum,))
        if index == len(parts) - 1:
            mbarrier.arrive(pipeline[3].index(slot))
        part = parts[index] + step_sum * factors[index]
        if index < len(parts) - 1:  # LLVM would move the promotion past the next MMA, which spills registers.
            part = hopper.warpgroup_mma_wait(0, (part,))
        new_parts += (part,)  # type: ignore[assignment]
    return _join_rows(new_parts), cursor


@gluon.jit
def multiply_fp8_steps(
    acc: gl.tensor,
    cursor: gl.tuple,
    step_count: gl.tensor,
    pipeline: gl.tuple,
    scales: gl.tuple,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """Add the scaled products of `step_count` stages from `cursor` on to `acc`. Return `acc` and the next cursor."""
    full, empty = pipeline[2], pipeline[3]
    if SPEC.pairs_steps:
        for _pair in range(step_count // 2):
            acc, cursor = _multiply_step_pair(acc, cursor, pipeline, scales, WARPGROUP, SPEC)
        for _step in range(step_count % 2):
            mbarrier.wait(full.index(cursor[0]), cursor[1])
            acc, cursor = _multiply_step(acc, cursor, pipeline, scales, False, WARPGROUP, SPEC)
    else:
        mbarrier.wait(full.index(cursor[0]), cursor[1])
        for _step in range(1, step_count):
            acc, cursor = _multiply_step(acc, cursor, pipeline, scales, True, WARPGROUP, SPEC)
        acc, cursor = _multiply_step(acc, cursor, pipeline, scales, False, WARPGROUP, SPEC)
    if len(scales) > 0 and SPEC.scale_depth == 0:  # The scales of the whole tile take one more stage.
        mbarrier.wait(full.index(cursor[0]), cursor[1])
        acc *= _load_factors(scales, cursor[0], acc, WARPGROUP, SPEC)
        mbarrier.arrive(empty.index(cursor[0]))
        cursor = advance_slot(cursor[0], cursor[1], SPEC.stage_count)
    return acc, cursor
