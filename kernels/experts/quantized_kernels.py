"""The kernels for quantized weights: a grouped product for groups of few rows, and a conversion to dense weights.

The product is bound by reading and decoding the weights, so it uses many small programs and `mma.sync`. It computes
each tile transposed: the decoded weights are the left operand, and a group's rows the right one, which can be narrow.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from tritonkit.kernels.experts.config import VECTOR_SIZE
from tritonkit.kernels.experts.gather import GatheredRows, copy_rows, load_indices
from tritonkit.kernels.experts.tile_scheduler import count_items, decode_item, load_entry
from tritonkit.kernels.matmul.activations import apply_swiglu
from tritonkit.kernels.matmul.decoding import decode_weights
from tritonkit.kernels.matmul.dependent_launch import wait_for_previous_kernel
from tritonkit.kernels.matmul.scales import allocate_scale_tiles, copy_scales, load_scales
from tritonkit.kernels.matmul.tiles import allocate_tiles, assume_multiple_of, get_row_major_layout, get_tile_indices

_VECTOR_SIZE = gl.constexpr(VECTOR_SIZE)
_ACCUMULATOR_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))


class WeightArguments(NamedTuple):
    """The kernel argument `weights`: contiguous fp8 values or 4-bit words, and their scales."""

    elements: Any
    scales: Any


@dataclass(frozen=True)
class QuantizedSpec:
    """The compile-time constants of these kernels. A line is a row of a weight, which has `k` elements."""

    format: Literal["fp8", "int4", "mxfp4"]
    line_count: int
    n: int
    k: int
    elements_per_value: int
    scale_depth: int
    """The number of elements of a line that share a scale."""
    lines_per_scale: int
    scale_group_stride: int
    scale_line_stride: int
    scale_k_stride: int
    tile_rows: int
    result_columns: int
    tile_depth: int
    stage_count: int
    part_count: int
    """2 for a gated product, whose tile has lines of `gate` and of `up`, and otherwise 1."""
    column_tile_count: int
    is_ragged_k: bool = False


@gluon.jit
def _allocate_weight_stages(weights: gl.tuple, COUNT: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    lines: gl.constexpr = SPEC.result_columns
    return (
        allocate_tiles(weights.elements.dtype.element_ty, COUNT, lines, SPEC.tile_depth // SPEC.elements_per_value),
        allocate_scale_tiles(weights.scales.dtype.element_ty, COUNT, lines, SPEC.tile_depth // SPEC.scale_depth),
    )


@gluon.jit
def _copy_weights(
    weights: gl.tuple, coordinates: gl.tuple, stages: gl.tuple, slot: gl.tensor, SPEC: gl.constexpr
) -> None:
    """Start to copy the values and scales of the tile at `coordinates`, which are a group, a line and a step."""
    group, line, step = coordinates[0].to(gl.int64), coordinates[1], coordinates[2]
    row_length: gl.constexpr = SPEC.k // SPEC.elements_per_value
    source, tile = GatheredRows(weights.elements + group * SPEC.line_count * row_length, None), stages[0].index(slot)
    indices = load_indices(source, line, (0, SPEC.line_count), tile)
    copy_rows(source, indices, step * tile.shape[1], tile, row_length)
    scales = (
        weights.scales + group * SPEC.scale_group_stride,
        gl.to_tensor((SPEC.line_count + SPEC.lines_per_scale - 1) // SPEC.lines_per_scale),
        (SPEC.k + SPEC.scale_depth - 1) // SPEC.scale_depth,
        SPEC.scale_line_stride,
        gl.to_tensor(SPEC.scale_k_stride),
    )
    first_block = step * (SPEC.tile_depth // SPEC.scale_depth)
    copy_scales(
        stages[1].index(slot), scales, line.to(gl.int64), first_block, 1, SPEC.lines_per_scale, SPEC.format != "fp8", 4
    )


@gluon.constexpr_function
def _get_operand_layout(index: int, format: str) -> gl.DotOperandLayout:
    """Return the layout of an MMA operand. For fp8, K is permuted so that a thread loads four bytes at a time."""
    return gl.DotOperandLayout(index, _ACCUMULATOR_LAYOUT.value, 4 if format == "fp8" else 2)


@gluon.jit
def _decode_stage(stages: gl.tuple, slot: gl.tensor, dtype: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """Return the weights in `slot` as an MMA's left operand."""
    layout: gl.constexpr = _get_operand_layout(0, SPEC.format)
    values = stages[0].index(slot).load(layout)
    scales = load_scales(stages[1].index(slot), values)
    if SPEC.format == "fp8":
        weights = (values.to(gl.float32) * scales).to(dtype)
    else:
        weights = gl.convert_layout(decode_weights(values, scales, SPEC.format, dtype), layout, assert_trivial=True)
    return weights


@gluon.jit
def _copy_stage(
    operands: gl.tuple, stages: gl.tuple, tile: gl.tuple, indices: gl.tensor, step: gl.tensor, SPEC: gl.constexpr
) -> None:
    slot = step % SPEC.stage_count
    if step * SPEC.tile_depth < SPEC.k:
        for part in gl.static_range(SPEC.part_count):
            coordinates = (tile[0], tile[3] + part * SPEC.n, step)
            _copy_weights(operands[1], coordinates, stages[1], slot * SPEC.part_count + part, SPEC)
        copy_rows(operands[0], indices, step * SPEC.tile_depth, stages[0].index(slot), SPEC.k)
    async_copy.commit_group()


@gluon.jit
def quantized_grouped_matmul(
    left: gl.tuple, weights: gl.tuple, out: gl.tensor, schedule: gl.tensor, SPEC: gl.constexpr
) -> None:
    """Compute one work item of a product that is ragged in M. `left` is a `GatheredRows`."""
    dtype: gl.constexpr = out.dtype.element_ty
    wait_for_previous_kernel(True)
    item, item_count = gl.program_id(0), count_items(schedule, SPEC)
    if item >= item_count:
        return
    tile = decode_item(item, load_entry(item, item_count, schedule, SPEC), SPEC)[0]
    _group, row, row_end, column = tile
    row_stages = allocate_tiles(dtype, SPEC.stage_count, SPEC.tile_rows, SPEC.tile_depth)
    stages = (row_stages, _allocate_weight_stages(weights, SPEC.stage_count * SPEC.part_count, SPEC))
    indices = load_indices(left, row, (row, row_end), row_stages.index(0))
    for step in range(SPEC.stage_count - 1):
        _copy_stage((left, weights), stages, tile, indices, step, SPEC)
    sums = (gl.zeros((SPEC.result_columns, SPEC.tile_rows), gl.float32, _ACCUMULATOR_LAYOUT),) * SPEC.part_count
    step_count: gl.constexpr = (SPEC.k + SPEC.tile_depth - 1) // SPEC.tile_depth
    for step in range(step_count):
        async_copy.wait_group(SPEC.stage_count - 2)
        slot, new_sums = step % SPEC.stage_count, ()
        right = row_stages.index(slot).permute((1, 0)).load(_get_operand_layout(1, SPEC.format))
        for part in gl.static_range(SPEC.part_count):
            decoded = _decode_stage(stages[1], slot * SPEC.part_count + part, dtype, SPEC)
            new_sums += (mma_v2(decoded, right, sums[part]),)  # type: ignore[assignment]
        sums = new_sums
        if step_count > 1:  # Triton 3.6 aborts on a copy in a branch whose condition it folds to false.
            _copy_stage((left, weights), stages, tile, indices, step + SPEC.stage_count - 1, SPEC)
    async_copy.wait_group(0)
    block = sums[0].to(dtype)
    if SPEC.part_count == 2:
        block = apply_swiglu(block, sums[1].to(dtype))
    lines, rows = get_tile_indices(block)
    start = out + row.to(gl.int64) * SPEC.n + column.to(gl.int64)
    gl.store(start + rows * SPEC.n + lines, block, (rows < row_end - row) & (lines < SPEC.n - column))


@gluon.jit
def dequantize_weights(weights: gl.tuple, out: gl.tensor, SPEC: gl.constexpr) -> None:
    """Write one tile of the dense weights."""
    step_count: gl.constexpr = (SPEC.k + SPEC.tile_depth - 1) // SPEC.tile_depth
    step, index = gl.program_id(0) % step_count, gl.program_id(0) // step_count
    group, line = index // SPEC.column_tile_count, index % SPEC.column_tile_count * SPEC.result_columns
    stages = _allocate_weight_stages(weights, 1, SPEC)
    wait_for_previous_kernel(False)
    _copy_weights(weights, (group, line, step), stages, 0, SPEC)
    async_copy.commit_group()
    async_copy.wait_group(0)
    block = _decode_stage(stages, 0, out.dtype.element_ty, SPEC)
    block = gl.convert_layout(block, get_row_major_layout(SPEC.tile_depth, _VECTOR_SIZE))
    lines, columns = get_tile_indices(block)
    first_column = step.to(gl.int64) * SPEC.tile_depth
    start = out + (group.to(gl.int64) * SPEC.line_count + line) * SPEC.k + first_column
    mask = (lines < SPEC.line_count - line) & (columns < assume_multiple_of(SPEC.k - first_column, _VECTOR_SIZE))
    gl.store(start + lines * SPEC.k + columns, block, mask)
