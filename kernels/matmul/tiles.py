"""Helpers for tiles in shared memory and in registers, common to all the kernels."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritonkit.compiler.compat.gluon import Buffer


@gluon.jit
def allocate_tiles(dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> Buffer:
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, COLUMNS], dtype)
    return gl.allocate_shared_memory(dtype, [COUNT, ROWS, COLUMNS], layout)


@gluon.jit
def allocate_stages(
    dtype: gl.constexpr, COUNT: gl.constexpr, LINE_COUNT: gl.constexpr, DEPTH: gl.constexpr, K_MAJOR: gl.constexpr
) -> Buffer:
    return allocate_tiles(dtype, COUNT, LINE_COUNT if K_MAJOR else DEPTH, DEPTH if K_MAJOR else LINE_COUNT)


@gluon.jit
def transpose_if(tile: Buffer, TRANSPOSE: gl.constexpr) -> Buffer:
    if TRANSPOSE:
        tile = tile.permute((1, 0))
    return tile


@gluon.constexpr_function
def get_row_major_layout(columns: int, vector_size: int) -> gl.BlockedLayout:
    """Return a layout for four warps in which adjacent lanes hold adjacent vectors of a row."""
    lanes_per_row = min(32, columns // vector_size)
    return gl.BlockedLayout([1, vector_size], [32 // lanes_per_row, lanes_per_row], [4, 1], [1, 0])


@gluon.jit
def get_tile_indices(tile: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Return a column vector of row indices and a row vector of column indices, in the layout of `tile`."""
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))
    return rows[:, None], columns[None, :]


@gluon.jit
def assume_multiple_of(x: gl.tensor, DIVISOR: gl.constexpr) -> gl.tensor:
    """Return `x`, a multiple of `DIVISOR`, in a form from which the compiler infers that and vectorizes accesses."""
    return (x & -DIVISOR) // DIVISOR * DIVISOR
