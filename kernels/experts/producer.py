"""The producer partition of the grouped kernels. It loads by TMA, and by cp.async where an operand is gathered.

In a product that is ragged in K, a group's first step is the partial one, and both operands have zeros in the rows
before the group. Zeros in one would not do: another group's infinity or NaN in the other would reach the result.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tritonkit.compiler.compat.gluon import Buffer, Descriptor, tma_load
from tritonkit.kernels.experts.config import ITEMSIZE, KernelSpec
from tritonkit.kernels.experts.gather import GATHER_WARPS, copy_rows, load_indices
from tritonkit.kernels.experts.tile_scheduler import count_items, decode_item, load_entry
from tritonkit.kernels.matmul.stage_buffers import advance_slot


@gluon.constexpr_function
def count_producer_warps(spec: KernelSpec) -> int:
    return GATHER_WARPS if spec.gathers_left or spec.gathers_right else 1


@gluon.constexpr_function
def _count_tma_bytes(spec: KernelSpec) -> int:
    line_count = (0 if spec.gathers_left else spec.tile_rows) + (0 if spec.gathers_right else spec.tile_columns)
    return line_count * spec.tile_depth * ITEMSIZE


@gluon.constexpr_function
def count_producer_arrivals(spec: KernelSpec) -> int:
    """Return the arrivals that fill a stage: one with TMA's byte count, and one for each thread that gathers."""
    return 1 + 32 * GATHER_WARPS * (spec.gathers_left or spec.gathers_right)


@gluon.jit
def _load_weights(
    weights: Descriptor, tile: gl.tuple, k: gl.tensor, full: Buffer, stage: Buffer, SPEC: gl.constexpr
) -> None:
    """Load a group's right tile. A gated product's has columns of `gate`, and then the same columns of `up`."""
    group, _row, _row_end, column = tile
    for half in gl.static_range(1 + SPEC.is_gated):
        line = column + half * SPEC.n
        box = stage.slice(half * SPEC.result_columns, SPEC.result_columns, 0 if SPEC.right_k_major else 1)
        if SPEC.right_k_major:
            tma_load(weights, [group, line, k], full, box)
        else:
            tma_load(weights, [group, k, line], full, box)


@gluon.jit
def _load_ragged_m_tile(
    operands: gl.tuple, pipeline: gl.tuple, cursor: gl.tuple, tile: gl.tuple, SPEC: gl.constexpr
) -> gl.tuple:
    left, right = operands
    left_stages, right_stages, full, empty = pipeline
    slot, phase = cursor
    _group, row, row_end, _column = tile
    rows: gl.constexpr = SPEC.tile_rows // SPEC.warpgroup_count
    if SPEC.gathers_left:
        indices = ()
        for warpgroup in gl.static_range(SPEC.warpgroup_count):
            indices += (load_indices(left, row + warpgroup * rows, (row, row_end), left_stages.index(0)),)  # type: ignore[assignment]
    for k in range(0, SPEC.k, SPEC.tile_depth):
        mbarrier.wait(empty.index(slot), phase)
        mbarrier.expect(full.index(slot), _count_tma_bytes(SPEC))
        _load_weights(right, tile, k, full.index(slot), right_stages.index(slot), SPEC)
        for warpgroup in gl.static_range(SPEC.warpgroup_count):
            stage = left_stages.index(slot * SPEC.warpgroup_count + warpgroup)
            if SPEC.gathers_left:
                copy_rows(left, indices[warpgroup], k, stage, SPEC.k)
            else:
                tma_load(left, [0, row + warpgroup * rows, k], full.index(slot), stage)
        if SPEC.gathers_left:
            async_copy.mbarrier_arrive(full.index(slot), increment_count=False)
        slot, phase = advance_slot(slot, phase, SPEC.stage_count)
    return slot, phase


@gluon.jit
def _load_window(
    source: Descriptor, k: gl.tensor, k_start: gl.tensor, column: gl.tensor, full: Buffer, stage: Buffer
) -> None:
    """Load the rows from `k` on, with zeros for those before `k_start`.

    Element (i, j, column) of `source` is in row i + j of the operand. TMA fills zeros where j is negative.
    """
    window = gl.maximum(k, k_start)
    tma_load(source, [window, k - window, column], full, stage)


@gluon.jit
def _load_ragged_k_tile(
    operands: gl.tuple, pipeline: gl.tuple, cursor: gl.tuple, tile: gl.tuple, k_range: gl.tuple, SPEC: gl.constexpr
) -> gl.tuple:
    left, right = operands
    left_stages, right_stages, full, empty = pipeline
    slot, phase = cursor
    _group, row, _row_end, column = tile
    k_start, k_end, step_count = k_range
    rows: gl.constexpr = SPEC.tile_rows // SPEC.warpgroup_count
    gathers: gl.constexpr = SPEC.gathers_left or SPEC.gathers_right
    first_k = k_end - step_count * SPEC.tile_depth
    if gathers:
        source, stages = (left, left_stages) if SPEC.gathers_left else (right, right_stages)
        next_indices = load_indices(source, first_k, k_range, stages.index(0))
    for step in range(step_count):
        k = first_k + step * SPEC.tile_depth
        if gathers:
            indices = next_indices
            next_indices = load_indices(source, k + SPEC.tile_depth, k_range, stages.index(0))
        mbarrier.wait(empty.index(slot), phase)
        mbarrier.expect(full.index(slot), _count_tma_bytes(SPEC))
        for warpgroup in gl.static_range(SPEC.warpgroup_count):
            stage = left_stages.index(slot * SPEC.warpgroup_count + warpgroup)
            if SPEC.gathers_left:
                copy_rows(left, indices, row + warpgroup * rows, stage, SPEC.m)
            else:
                _load_window(left, k, k_start, row + warpgroup * rows, full.index(slot), stage)
        if SPEC.gathers_right:
            copy_rows(right, indices, column, right_stages.index(slot), SPEC.n)
        else:
            _load_window(right, k, k_start, column, full.index(slot), right_stages.index(slot))
        if gathers:
            async_copy.mbarrier_arrive(full.index(slot), increment_count=False)
        slot, phase = advance_slot(slot, phase, SPEC.stage_count)
    return slot, phase


@gluon.jit
def load_stages(arguments: gl.tuple, SPEC: gl.constexpr) -> None:
    """Load the operand tiles of every work item of this program."""
    operands, pipeline, schedule = arguments
    cursor, item_count = (0, 1), count_items(schedule, SPEC)
    entry = load_entry(gl.program_id(0), item_count, schedule, SPEC)
    for item in range(gl.program_id(0), item_count, gl.num_programs(0)):
        tile, k_range = decode_item(item, entry, SPEC)
        entry = load_entry(item + gl.num_programs(0), item_count, schedule, SPEC)
        if SPEC.is_ragged_k:
            cursor = _load_ragged_k_tile(operands, pipeline, cursor, tile, k_range, SPEC)
        else:
            cursor = _load_ragged_m_tile(operands, pipeline, cursor, tile, SPEC)
    if SPEC.gathers_left or SPEC.gathers_right:  # A thread must not exit while its copies are pending.
        async_copy.commit_group()
        async_copy.wait_group(0)
