"""Moves the scales of quantized operands through the pipeline: cp.async copies them beside the operand tiles.

A scale tile has one row for each group of lines, and one column for each scale block along K in a step. cp.async is
used because TMA cannot read scales with arbitrary strides.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritonkit.compiler.compat.gluon import Buffer, copy_async
from tritonkit.kernels.matmul.config import ALIGNMENT
from tritonkit.kernels.matmul.tiles import assume_multiple_of, get_tile_indices

_ALIGNMENT = gl.constexpr(ALIGNMENT)


class ScaleArguments(NamedTuple):
    """The scales of one operand as a kernel argument: a matrix of line blocks by K blocks."""

    base: Any
    line_block_count: int
    k_block_count: int
    line_stride: int
    k_stride: int


@gluon.jit
def allocate_scale_tiles(
    dtype: gl.constexpr, COUNT: gl.constexpr, GROUP_COUNT: gl.constexpr, K_BLOCK_COUNT: gl.constexpr
) -> Buffer:
    return gl.allocate_shared_memory(
        dtype, [COUNT, GROUP_COUNT, K_BLOCK_COUNT], gl.SwizzledSharedLayout(1, 1, 1, [0, 1])
    )


@gluon.constexpr_function
def _get_copy_layout(group_count: int, vector_size: int, warp_count: int) -> gl.BlockedLayout:
    lanes = min(32, group_count // vector_size)
    return gl.BlockedLayout([vector_size, 1], [lanes, 32 // lanes], [1, warp_count], [0, 1])


@gluon.jit
def copy_scales(
    tile: Buffer,
    source: gl.tuple,
    first_line: gl.tensor,
    first_k_block: gl.tensor,
    LINES_PER_GROUP: gl.constexpr,
    LINES_PER_BLOCK: gl.constexpr,
    IS_VECTORIZED: gl.constexpr,
    WARP_COUNT: gl.constexpr,
) -> None:
    """Start to copy a scale tile from `source`, which is a `ScaleArguments`. Scales out of bounds are zero.

    `LINES_PER_GROUP` lines share a row of `tile`, and `LINES_PER_BLOCK` lines a row of `source`. With `IS_VECTORIZED`,
    both and `source.line_stride` must be 1, and the tile's columns must start and end on 16-byte boundaries.
    """
    base, line_block_count, k_block_count, line_stride, k_stride = source
    vector_size: gl.constexpr = _ALIGNMENT * 8 // tile.dtype.primitive_bitwidth if IS_VECTORIZED else 1
    layout: gl.constexpr = _get_copy_layout(tile.shape[0], vector_size, WARP_COUNT)
    groups, k_blocks = get_tile_indices(gl.full(tile.shape, 0, gl.int32, layout))
    k_blocks += first_k_block
    if IS_VECTORIZED:
        line_blocks = assume_multiple_of(first_line, vector_size).to(gl.int64) + groups
        offsets = line_blocks + k_blocks.to(gl.int64) * assume_multiple_of(k_stride, vector_size)
    else:
        line_blocks = (first_line + groups * LINES_PER_GROUP) // LINES_PER_BLOCK
        offsets = line_blocks.to(gl.int64) * line_stride + k_blocks.to(gl.int64) * k_stride
    mask = (line_blocks < assume_multiple_of(line_block_count, vector_size)) & (k_blocks < k_block_count)
    copy_async(tile, base + offsets, mask)


@gluon.jit
def load_scales(tile: Buffer, reference: gl.tensor) -> gl.tensor:
    """Load `tile`, with each element repeated over a block, to give the shape and layout of `reference`."""
    blocks = reference.reshape(
        tile.shape[0], reference.shape[0] // tile.shape[0], tile.shape[1], reference.shape[1] // tile.shape[1]
    )
    scales = tile.load(gl.SliceLayout(1, gl.SliceLayout(3, blocks.type.layout)))
    scales = gl.expand_dims(gl.expand_dims(scales, 1), 3).broadcast_to(blocks.shape)
    return gl.convert_layout(scales.reshape(reference.shape), reference.type.layout, assert_trivial=True)


@gluon.jit
def load_scale_products(left_tile: Buffer, right_tile: Buffer, acc: gl.tensor) -> gl.tensor:
    """Return the product of the left and the right operand's scale for each element of `acc`."""
    return load_scales(left_tile, acc) * load_scales(right_tile.permute((1, 0)), acc)
