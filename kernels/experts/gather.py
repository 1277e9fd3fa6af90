"""Copies rows that an index tensor selects to shared memory, by cp.async. Hopper's TMA cannot gather."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritonkit.compiler.compat.gluon import Buffer, copy_async
from tritonkit.kernels.matmul.config import ALIGNMENT, SWIZZLE_BYTES
from tritonkit.kernels.matmul.tiles import assume_multiple_of, get_row_major_layout

GATHER_WARPS = 4


class GatheredRows(NamedTuple):
    """A matrix whose row `i` is row `indices[i]` of the contiguous matrix at `base`, or row `i` if that is None."""

    base: Any
    indices: Any


@gluon.constexpr_function
def _get_copy_layout(columns: int, dtype: gl.dtype) -> gl.BlockedLayout:
    itemsize = dtype.primitive_bitwidth // 8
    return get_row_major_layout(min(columns, SWIZZLE_BYTES // itemsize), ALIGNMENT // itemsize)


@gluon.jit
def load_indices(source: gl.tuple, first_row: gl.tensor, bounds: gl.tuple, tile: Buffer) -> gl.tensor:
    """Return the indices that fill a buffer like `tile` from `first_row`, with -1 outside the range `bounds`."""
    layout: gl.constexpr = _get_copy_layout(tile.shape[1], tile.dtype)
    rows = first_row + gl.arange(0, tile.shape[0], gl.SliceLayout(1, layout))
    is_valid = (rows >= bounds[0]) & (rows < bounds[1])
    if source.indices is None:
        indices = gl.where(is_valid, rows, -1)
    else:
        indices = gl.load(source.indices + rows, is_valid, other=-1)
    return indices


@gluon.jit
def copy_rows(
    source: gl.tuple, indices: gl.tensor, first_column: gl.tensor, tile: Buffer, ROW_LENGTH: gl.constexpr
) -> None:
    """Start to copy the rows `indices` to `tile`. Elements outside the matrix are filled with zeros."""
    layout: gl.constexpr = _get_copy_layout(tile.shape[1], tile.dtype)
    first_column = assume_multiple_of(first_column, layout.size_per_thread[1])
    columns = first_column + gl.arange(0, tile.shape[1], gl.SliceLayout(0, layout))
    pointers = (source.base + columns)[None, :] + (indices.to(gl.int64) * ROW_LENGTH)[:, None]
    copy_async(tile, pointers, (indices >= 0)[:, None] & (columns < ROW_LENGTH)[None, :])
