"""Stores the chunks of a tile of a grouped product, and applies SwiGLU to those of a gated one."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritonkit.compiler.compat.gluon import Buffer
from tritonkit.kernels.experts.config import FRAGMENT_COLUMNS, VECTOR_SIZE
from tritonkit.kernels.matmul.activations import apply_swiglu
from tritonkit.kernels.matmul.tiles import allocate_tiles, assume_multiple_of, get_row_major_layout, get_tile_indices

_VECTOR_SIZE, _FRAGMENT_COLUMNS = gl.constexpr(VECTOR_SIZE), gl.constexpr(FRAGMENT_COLUMNS)


class OutputArguments(NamedTuple):
    """The kernel argument `result`. `out` is contiguous with `n` columns, and `preactivation` with `2 * n`."""

    out: Any
    preactivation: Any


@gluon.jit
def allocate_staging(dtype: gl.constexpr, SPEC: gl.constexpr) -> Buffer:
    """Allocate a buffer for one chunk for each warpgroup."""
    return allocate_tiles(dtype, SPEC.warpgroup_count, SPEC.tile_rows // SPEC.warpgroup_count, SPEC.chunk_columns)


@gluon.jit
def get_origin(tile: gl.tuple, WARPGROUP: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    """Return a warpgroup's first row in `out`, the number of rows that the group has from there, and its column."""
    group, row, row_end, column = tile
    row += WARPGROUP * (SPEC.tile_rows // SPEC.warpgroup_count)
    return group * SPEC.m + row if SPEC.is_ragged_k else row, row_end - row, column


@gluon.constexpr_function
def _get_fragment_order_layout(columns: int) -> gl.DistributedLinearLayout:
    registers = [[0, 1], [0, 2], [0, 4], *([0, 1 << bit] for bit in range(5, columns.bit_length() - 1)), [8, 0]]
    lanes = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def to_fragment_order(chunk: gl.tensor) -> gl.tensor:
    """Move column 8i + 2j + k of every 32 to 8j + 2i + k, so that WGMMA's fragments are 16-byte vectors.

    No data moves between threads. The permutation is its own inverse.
    """
    pairs = chunk.reshape(chunk.shape[0], chunk.shape[1] // _FRAGMENT_COLUMNS, 4, 4, 2).permute(0, 1, 3, 2, 4)
    layout: gl.constexpr = _get_fragment_order_layout(chunk.shape[1])
    return gl.convert_layout(pairs.reshape(chunk.shape), layout, assert_trivial=True)


@gluon.jit
def _store_block(
    block: gl.tensor, out: gl.tensor, PITCH: gl.constexpr, origin: gl.tuple, staging: Buffer, SPEC: gl.constexpr
) -> None:
    row, row_count, column = origin
    if SPEC.is_fragment_order:
        block = to_fragment_order(block)
    else:  # The copy through `staging` coalesces the stores.
        staging.store(block)
        block = staging.load(get_row_major_layout(block.shape[1], _VECTOR_SIZE))
    rows, columns = get_tile_indices(block)
    start = out + row.to(gl.int64) * PITCH + assume_multiple_of(column.to(gl.int64), _VECTOR_SIZE)
    mask = rows < row_count
    if SPEC.n % SPEC.result_columns:
        mask &= columns < assume_multiple_of(SPEC.n - column, _VECTOR_SIZE)
    gl.store(start + rows * PITCH + columns, block, mask)


@gluon.jit
def store_chunk(
    parts: gl.tuple, chunk_index: gl.tensor, result: gl.tuple, origin: gl.tuple, staging: Buffer, SPEC: gl.constexpr
) -> None:
    """Store chunk `chunk_index` of a tile. `parts` is (gate, up) for a gated product, and otherwise (chunk,)."""
    origin = (origin[0], origin[1], origin[2] + chunk_index * SPEC.chunk_columns)
    chunk = parts[0]
    if SPEC.is_gated:
        if result.preactivation is not None:
            for half in gl.static_range(2):
                _store_block(parts[half], result.preactivation + half * SPEC.n, 2 * SPEC.n, origin, staging, SPEC)
        chunk = apply_swiglu(chunk, parts[1])
    _store_block(chunk, result.out, SPEC.n, origin, staging, SPEC)
