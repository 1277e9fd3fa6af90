"""The loop over K of a Hopper warpgroup whose left operand is 4-bit weights."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tritonkit.compiler.compat.gluon import Buffer
from tritonkit.kernels.matmul.decoding import decode_factors, decode_weights
from tritonkit.kernels.matmul.fragments import extract_chunk
from tritonkit.kernels.matmul.scales import load_scales
from tritonkit.kernels.matmul.stage_buffers import advance_slot

_GROUP_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [2, 2, 1], [1, 16, 8]))
"""For sums of shape [groups, rows, columns]. A warp takes every other group of half of the rows, which halves its loads
of the right tile."""


@gluon.jit
def _multiply_weights(acc: gl.tensor, left: Buffer, scale_tile: Buffer, right: Buffer, SPEC: gl.constexpr) -> gl.tensor:
    """Add the product of one stage to `acc` by WGMMA. Each fragment is decoded during the previous one's MMA."""
    layout: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    depth: gl.constexpr = 64  # Of one fragment.
    width: gl.constexpr = depth * left.shape[1] // SPEC.tile_depth
    words = left.load(layout)
    scales = load_scales(scale_tile, words)
    for index in gl.static_range(SPEC.tile_depth // depth):
        weights = decode_weights(
            extract_chunk(words, index, width), extract_chunk(scales, index, width), SPEC.weight_format, right.dtype
        )
        weights = gl.convert_layout(weights, layout, assert_trivial=True)
        acc = hopper.warpgroup_mma(weights, right.slice(index * depth, depth, 1).permute((1, 0)), acc, is_async=True)
    return hopper.warpgroup_mma_wait(0, (acc,))


@gluon.jit
def _merge_groups(groups: gl.tensor) -> gl.tensor:
    """Reshape [groups, lines, depth] to [lines, groups * depth]."""
    return groups.permute(1, 0, 2).reshape(groups.shape[1], groups.shape[0] * groups.shape[2])


@gluon.jit
def _split_groups(tile: gl.tensor, GROUP_COUNT: gl.constexpr) -> gl.tensor:
    """Reshape [lines, groups * depth] to [groups, lines, depth]."""
    return tile.reshape(tile.shape[0], GROUP_COUNT, tile.shape[1] // GROUP_COUNT).permute(1, 0, 2)


@gluon.jit
def _multiply_groups(sums: gl.tensor, left: Buffer, scale_tile: Buffer, right: Buffer, SPEC: gl.constexpr) -> gl.tensor:
    """Add the product of each scale group of one stage to its element of `sums`, by `mma.sync`.

    With few columns, there are fewer sums than weights to multiply by the factors, and a WGMMA takes longer than its
    operand takes to decode.
    """
    count: gl.constexpr = SPEC.scales_per_step
    left_layout: gl.constexpr = gl.DotOperandLayout(0, _GROUP_LAYOUT, 2)
    right_layout: gl.constexpr = gl.DotOperandLayout(1, _GROUP_LAYOUT, 2)
    left_reference = gl.full((count, left.shape[0], left.shape[1] // count), 0, left.dtype, left_layout)
    right_reference = gl.full((count, SPEC.scale_depth, right.shape[0]), 0, right.dtype, right_layout)
    words = left.load(_merge_groups(left_reference).type.layout)
    values = decode_weights(words, load_scales(scale_tile, words), SPEC.weight_format, right.dtype, False)
    activations = _split_groups(right.load(_merge_groups(right_reference.permute(0, 2, 1)).type.layout), count)
    products = mma_v2(
        gl.convert_layout(_split_groups(values, count), left_layout, assert_trivial=True),
        gl.convert_layout(activations.permute(0, 2, 1), right_layout, assert_trivial=True),
        gl.zeros_like(sums),
    )
    factors = decode_factors(load_scales(scale_tile, _merge_groups(sums)), SPEC.weight_format, right.dtype)
    factors = gl.convert_layout(_split_groups(factors, count), _GROUP_LAYOUT, assert_trivial=True)
    return sums + products * factors


@gluon.jit
def _add_group_sums(acc: gl.tensor, sums: gl.tensor, exchange: Buffer) -> gl.tensor:
    """Add all of `sums` to `acc`. A reduction across warps would take scratch memory whose size Triton determines."""
    rows: gl.constexpr = acc.shape[0]
    exchange.store(gl.sum(sums.reshape(sums.shape[0] // 2, 2 * rows, acc.shape[1]), 0))
    return acc + exchange.slice(0, rows).load(acc.type.layout) + exchange.slice(rows, rows).load(acc.type.layout)


@gluon.jit
def _multiply_steps(
    sums: gl.tensor,
    cursor: gl.tuple,
    step_count: gl.tensor,
    pipeline: gl.tuple,
    scales: gl.tuple,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tuple:
    left_stages, right_stages, full, empty = pipeline
    for _ in range(step_count):
        slot, phase = cursor
        mbarrier.wait(full.index(slot), phase)
        index = slot * SPEC.warpgroup_count + WARPGROUP
        left, scale_tile, right = left_stages.index(index), scales[0][1].index(index), right_stages.index(slot)
        if SPEC.scales_group_sums:
            sums = _multiply_groups(sums, left, scale_tile, right.slice(0, sums.shape[2]), SPEC)
        else:
            sums = _multiply_weights(sums, left, scale_tile, right, SPEC)
        mbarrier.arrive(empty.index(slot))
        cursor = advance_slot(slot, phase, SPEC.stage_count)
    return sums, cursor


@gluon.jit
def multiply_encoded_steps(
    acc: gl.tensor,
    cursor: gl.tuple,
    step_count: gl.tensor,
    pipeline: gl.tuple,
    scales: gl.tuple,
    exchange: Buffer,
    m: gl.tensor,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """Add the products of `step_count` stages from `cursor` on to `acc`. Return `acc` and the next cursor."""
    if SPEC.scales_group_sums:
        sums = gl.zeros((SPEC.scales_per_step, acc.shape[0], acc.shape[1]), gl.float32, _GROUP_LAYOUT)
        if m <= acc.shape[1] // 2:  # Only half of the columns are stored. A kernel for them would count as one of six.
            zeros = gl.zeros((SPEC.scales_per_step, acc.shape[0], acc.shape[1] // 2), gl.float32, _GROUP_LAYOUT)
            half, cursor = _multiply_steps(zeros, cursor, step_count, pipeline, scales, WARPGROUP, SPEC)
            padded = gl.join(half, zeros).permute(0, 1, 3, 2).reshape(sums.shape)
            sums = gl.convert_layout(padded, _GROUP_LAYOUT, assert_trivial=True)
        else:
            sums, cursor = _multiply_steps(sums, cursor, step_count, pipeline, scales, WARPGROUP, SPEC)
        acc = _add_group_sums(acc, sums, exchange)
    else:
        acc, cursor = _multiply_steps(acc, cursor, step_count, pipeline, scales, WARPGROUP, SPEC)
    return acc, cursor
