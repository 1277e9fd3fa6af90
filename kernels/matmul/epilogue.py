"""Stores a tile from its accumulator to the result, or to the workspace if it is a partial sum of a split tile.

An `origin` comes from `tile_scheduler.get_tile_origin`. Like the tile, it is transposed if the operands are swapped.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritonkit.compiler.compat.gluon import Buffer
from tritonkit.kernels.matmul.activations import apply_activation
from tritonkit.kernels.matmul.config import MIN_COLUMN_INCREMENT
from tritonkit.kernels.matmul.tiles import allocate_tiles, assume_multiple_of, get_row_major_layout, get_tile_indices

_MIN_COLUMN_INCREMENT = gl.constexpr(MIN_COLUMN_INCREMENT)


class OutputArguments(NamedTuple):
    """The kernel argument `result`. `partials` is the split-K workspace, and the strides are those of `out`."""

    out: Any
    bias: Any
    partials: Any
    repair_flag: Any
    """An int32 that `planes.py` describes, or None."""
    m: int
    n: int
    batch_stride: int
    row_stride: int


@gluon.jit
def _allocate_chunk_buffers(dtype: gl.constexpr, COLUMNS: gl.constexpr, SPEC: gl.constexpr) -> Buffer:
    rows: gl.constexpr = SPEC.warpgroup_rows[0]
    return allocate_tiles(
        dtype, SPEC.warpgroup_count, COLUMNS if SPEC.is_swapped else rows, rows if SPEC.is_swapped else COLUMNS
    )


@gluon.jit
def allocate_staging(result: gl.tuple, SPEC: gl.constexpr) -> gl.tuple:
    """Allocate each warpgroup's buffers for a chunk, the bias, a deferred chunk and the exchange of group sums.

    Unused ones alias the first.
    """
    rows: gl.constexpr = SPEC.warpgroup_rows[0]
    chunk_buffers = _allocate_chunk_buffers(result.out.dtype.element_ty, SPEC.chunk_columns, SPEC)
    bias_buffers, deferred_buffers, exchange_buffers = chunk_buffers, chunk_buffers, chunk_buffers
    if SPEC.can_defer and SPEC.is_dynamic:
        deferred_buffers = _allocate_chunk_buffers(result.out.dtype.element_ty, SPEC.deferred_chunk_columns, SPEC)
    if result.bias is not None:
        unswizzled: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        bias_buffers = gl.allocate_shared_memory(
            gl.float32, [SPEC.warpgroup_count, rows if SPEC.is_swapped else SPEC.padded_columns], unswizzled
        )
    if SPEC.scales_group_sums:
        exchange_buffers = allocate_tiles(gl.float32, SPEC.warpgroup_count, 2 * rows, SPEC.tile_columns)
    return chunk_buffers, bias_buffers, deferred_buffers, exchange_buffers


@gluon.jit
def get_warpgroup_buffers(
    buffers: gl.tuple, result: gl.tuple, WARPGROUP: gl.constexpr, SPEC: gl.constexpr
) -> tuple[Buffer, Buffer]:
    """Return a warpgroup's buffers for a chunk and for the bias, which are allocated for the first one's rows."""
    staging, bias_buffer = buffers[0].index(WARPGROUP), buffers[1].index(WARPGROUP)
    rows: gl.constexpr = SPEC.warpgroup_rows[WARPGROUP]
    if rows < SPEC.warpgroup_rows[0]:
        staging = staging.slice(0, rows, 1 if SPEC.is_swapped else 0)
        if SPEC.is_swapped and result.bias is not None:
            bias_buffer = bias_buffer.slice(0, rows)
    return staging, bias_buffer


@gluon.jit
def load_bias(result: gl.tuple, origin: gl.tuple, COUNT: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """Load a tile's bias, distributed over the threads so that it takes few registers during the main loop."""
    start, offsets = origin[3 if SPEC.is_swapped else 4], gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [4], [0]))
    return gl.load(result.bias + start + offsets, offsets < result.n - start, other=0.0)


@gluon.jit
def add_bias(tile: gl.tensor, bias: Buffer, SPEC: gl.constexpr) -> gl.tensor:
    axis: gl.constexpr = 1 if SPEC.is_swapped else 0
    return tile + gl.expand_dims(bias.load(gl.SliceLayout(axis, tile.type.layout)), axis)


@gluon.jit
def compute_store_mask(block: gl.tensor, result: gl.tuple, origin: gl.tuple, VECTOR_SIZE: gl.constexpr) -> gl.tensor:
    """Return the mask of the elements of `block` that this program stores. `block` and `origin` are not transposed."""
    _, first_row, first_column, top, left = origin
    begin, end = assume_multiple_of(first_column - left, VECTOR_SIZE), assume_multiple_of(result.n - left, VECTOR_SIZE)
    rows, columns = get_tile_indices(block)
    return (rows >= first_row - top) & (rows < result.m - top) & (columns >= begin) & (columns < end)


@gluon.jit
def store_block(
    block: gl.tensor, mask: gl.tensor, result: gl.tuple, coordinates: gl.tuple, VECTOR_SIZE: gl.constexpr
) -> None:
    """Store `block` at `coordinates`, which are a batch, row and column of the result."""
    start = (
        coordinates[0].to(gl.int64) * result.batch_stride
        + coordinates[1].to(gl.int64) * result.row_stride
        + coordinates[2]
    )
    rows, columns = get_tile_indices(block)
    gl.store(
        result.out
        + assume_multiple_of(start, VECTOR_SIZE)
        + rows * assume_multiple_of(result.row_stride, VECTOR_SIZE)
        + columns,
        block,
        mask,
    )


@gluon.jit
def store_chunk(
    chunk: gl.tensor,
    chunk_index: gl.tensor,
    result: gl.tuple,
    origin: gl.tuple,
    tile_columns: gl.tensor,
    staging: Buffer,
    SPEC: gl.constexpr,
) -> None:
    """Apply the activation to chunk `chunk_index` of a tile and store it. The copy via `staging` coalesces stores."""
    batch, row, column, top, left = origin
    if SPEC.min_columns == SPEC.tile_columns:
        tile_columns = SPEC.tile_columns
    left_int64 = left.to(gl.int64) + gl.to_tensor(chunk_index).to(gl.int64) * chunk.shape[1]
    left, remaining_columns = left + chunk_index * chunk.shape[1], tile_columns - chunk_index * chunk.shape[1]
    chunk = apply_activation(chunk, SPEC.activation, staging.dtype)
    if SPEC.is_swapped:
        chunk, origin, coordinates = chunk.permute(1, 0), (batch, column, row, left, top), (batch, left_int64, top)
    else:
        origin, coordinates = (batch, row, column, top, left), (batch, top, left_int64)
    staging.store(chunk)
    block = staging.load(get_row_major_layout(chunk.shape[1], SPEC.vector_size))
    mask = compute_store_mask(block, result, origin, SPEC.vector_size)
    if SPEC.min_columns < SPEC.tile_columns or SPEC.tile_columns % SPEC.chunk_columns != 0:
        column_limit = assume_multiple_of(gl.to_tensor(remaining_columns), _MIN_COLUMN_INCREMENT)
        mask &= get_tile_indices(block)[0 if SPEC.is_swapped else 1] < column_limit
    store_block(block, mask, result, coordinates, SPEC.vector_size)


@gluon.jit
def store_partial_chunk(
    chunk: gl.tensor,
    chunk_index: gl.tensor,
    result: gl.tuple,
    origin: gl.tuple,
    tile_columns: gl.tensor,
    partial_index: gl.tensor,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Store a chunk of partial sums. Tiles in the workspace are neither transposed nor clamped at the edge."""
    _, row, column, top, left = origin
    rows, columns = get_tile_indices(chunk)
    rows += top - row
    alignment: gl.constexpr = 1 if SPEC.is_swapped else SPEC.vector_size
    tile_columns = (
        assume_multiple_of(gl.minimum(tile_columns, SPEC.tile_columns), _MIN_COLUMN_INCREMENT)
        if SPEC.min_columns < SPEC.tile_columns
        else SPEC.tile_columns
    )
    columns += chunk_index * SPEC.chunk_columns
    mask = (rows >= 0) & (columns < tile_columns)
    columns += assume_multiple_of(left - column, alignment)
    mask &= columns >= 0
    rows += WARPGROUP * SPEC.warpgroup_rows[0]
    offsets = columns * SPEC.tile_rows + rows if SPEC.is_swapped else rows * tile_columns + columns
    gl.store(result.partials + partial_index.to(gl.int64) * (SPEC.tile_rows * tile_columns) + offsets, chunk, mask)
