"""The split-K reduction: sums the partial tiles in a fixed order, and applies the bias and the activation."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritonkit.kernels.matmul.activations import apply_activation
from tritonkit.kernels.matmul.dependent_launch import wait_for_previous_kernel
from tritonkit.kernels.matmul.tile_scheduler import get_tile_coordinates
from tritonkit.kernels.matmul.tiles import assume_multiple_of, get_row_major_layout, get_tile_indices

REDUCTION_BLOCK_SIZE = 512
"""The number of elements per program. It divides the size of every tile."""
_BLOCK_SIZE = gl.constexpr(REDUCTION_BLOCK_SIZE)
_THREAD_SIZE = gl.constexpr(4)  # Consecutive elements for each thread. It divides the width of every tile.
_UNROLL_FACTOR = gl.constexpr(4)


class TileGeometry(NamedTuple):
    """The kernel argument `geometry`. A tile covers `height` rows and `width` columns of the result."""

    height: int
    width: int
    block_count: int
    cluster_columns: int
    is_swapped: int


@gluon.jit
def reduce_partials(
    result: gl.tuple,
    schedule: gl.tuple,
    geometry: gl.tuple,
    VECTOR_SIZE: gl.constexpr,
    ACTIVATION: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    """Reduce one block of a split tile. The tile shape is an argument, so one kernel serves every configuration."""
    total = gl.zeros(
        (_BLOCK_SIZE // _THREAD_SIZE, _THREAD_SIZE), gl.float32, get_row_major_layout(_THREAD_SIZE, _THREAD_SIZE)
    )
    threads, lanes = get_tile_indices(total)
    tile_index = schedule.unsplit_tile_count + gl.program_id(0) // geometry.block_count
    batch, top, left = get_tile_coordinates(tile_index, schedule, geometry.cluster_columns)
    top, left = gl.where(geometry.is_swapped != 0, left, top), gl.where(geometry.is_swapped != 0, top, left)
    offsets = (gl.program_id(0) % geometry.block_count).to(gl.int64) * _BLOCK_SIZE + threads * _THREAD_SIZE
    rows = top.to(gl.int64) * geometry.height + offsets // geometry.width
    columns = assume_multiple_of(left.to(gl.int64) * geometry.width + offsets % geometry.width, _THREAD_SIZE) + lanes
    mask = (rows < result.m) & (columns < assume_multiple_of(result.n, VECTOR_SIZE))
    pointers = result.partials + gl.program_id(0).to(gl.int64) * _BLOCK_SIZE + threads * _THREAD_SIZE + lanes
    stride = gl.num_programs(0).to(gl.int64) * _BLOCK_SIZE
    if USE_PDL:
        wait_for_previous_kernel(True)
    if result.bias is not None:
        total += gl.load(result.bias + columns, columns < result.n, other=0.0).to(gl.float32)
    for first_split in range(0, schedule.split_count, _UNROLL_FACTOR):
        for i in gl.static_range(_UNROLL_FACTOR):
            total += gl.load(pointers + i * stride, mask & (first_split + i < schedule.split_count), other=0.0)
        pointers += _UNROLL_FACTOR * stride
    row_starts = assume_multiple_of(batch.to(gl.int64) * result.batch_stride + rows * result.row_stride, VECTOR_SIZE)
    gl.store(result.out + row_starts + columns, apply_activation(total, ACTIVATION, result.out.dtype.element_ty), mask)
