"""Copies operands whose layout a kernel cannot read to aligned, K-major memory."""

import triton
import triton.language as tl

from tritonkit.kernels.matmul.config import PLANE_COUNT, PLANE_DEPTH
from tritonkit.kernels.matmul.dependent_launch import wait_for_previous_kernel
from tritonkit.kernels.matmul.planes import split_into_planes
from tritonkit.kernels.matmul.tiles import assume_multiple_of

PACKING_TILE_SIZE = PLANE_DEPTH
_TILE_SIZE, _PLANE_COUNT = tl.constexpr(PACKING_TILE_SIZE), tl.constexpr(PLANE_COUNT)


@triton.jit
def _copy_tile(
    source: tl.tensor,
    destination: tl.tensor,
    geometry: tl.tuple,
    k: tl.tensor,
    pitch: tl.tensor,
    tile_index: tl.tensor,
    DIVISOR: tl.constexpr,
) -> None:
    line_count, batch_stride, line_stride, k_stride = geometry
    if DIVISOR > 1:
        k = assume_multiple_of(k, DIVISOR)
        batch_stride = assume_multiple_of(batch_stride, DIVISOR)
        line_stride = assume_multiple_of(line_stride, DIVISOR)
    column_tiles, row_tiles = tl.cdiv(pitch, _TILE_SIZE), tl.cdiv(line_count, _TILE_SIZE)
    batch = (tile_index // (column_tiles * row_tiles)).to(tl.int64)
    i = (tile_index // column_tiles % row_tiles).to(tl.int64) * _TILE_SIZE + tl.arange(0, _TILE_SIZE)[:, None]
    j = (tile_index % column_tiles).to(tl.int64) * _TILE_SIZE + tl.arange(0, _TILE_SIZE)[None, :]
    block = tl.load(
        source + batch * batch_stride + i * line_stride + j * k_stride, (i < line_count) & (j < k), other=0.0
    )
    if destination.dtype == source.dtype:
        tl.store(destination + (batch * line_count + i) * pitch + j, block, (i < line_count) & (j < pitch))
    else:
        start = ((batch * line_count + i) * pitch + tile_index % column_tiles * _TILE_SIZE) * _PLANE_COUNT
        pointers, planes = destination + start + tl.arange(0, _TILE_SIZE)[None, :], split_into_planes(block)
        for index in tl.static_range(_PLANE_COUNT):
            tl.store(pointers + index * _TILE_SIZE, planes[index], i < line_count)


@triton.jit(do_not_specialize=["a_tile_count"])
def pack_operands(
    a: tl.tensor | None,
    packed_a: tl.tensor | None,
    b: tl.tensor | None,
    packed_b: tl.tensor | None,
    repair_flag: tl.tensor | None,
    a_geometry: tl.tuple,
    b_geometry: tl.tuple,
    k: tl.tensor,
    pitch: tl.tensor,
    a_tile_count: tl.tensor,
    A_DIVISOR: tl.constexpr,
    B_DIVISOR: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Copy `a` to `packed_a` and `b` to `packed_b`, skipping an operand that is None.

    A geometry is (line count, batch stride, line stride, K stride). A divisor divides `k` and the first two strides;
    Triton itself specializes only on multiples of 16. A copy of another dtype is split into planes. `repair_flag`
    is cleared, unless it is None.
    """
    if USE_PDL:
        wait_for_previous_kernel(True)
    # In reverse order, so that the lines which the matmul reads first are still in the L2 cache.
    tile_index = tl.num_programs(0) - 1 - tl.program_id(0)
    if repair_flag is not None and tile_index == 0:
        tl.store(repair_flag, 0)
    if a is not None and tile_index < a_tile_count:
        _copy_tile(a, packed_a, a_geometry, k, pitch, tile_index, A_DIVISOR)
    if b is not None and tile_index >= a_tile_count:
        _copy_tile(b, packed_b, b_geometry, k, pitch, tile_index - a_tile_count, B_DIVISOR)
