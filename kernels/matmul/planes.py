"""Represents an fp32 operand exactly as the sum of three bf16 planes, so that tensor cores can multiply it.

Operands are first multiplied by 2^16, which makes the last bit of an fp32 subnormal representable in bf16. That fails
for infinities and NaNs, and for values or sums that overflow when scaled. All of those leave a non-finite accumulator,
which sets the repair flag. A repair launch of the portable kernel then recomputes the result by FMA.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tritonkit.kernels.matmul.config import PLANE_COUNT
from tritonkit.kernels.matmul.stage_buffers import advance_slot, get_left_tile
from tritonkit.kernels.matmul.tiles import get_tile_indices, transpose_if

_PLANE_COUNT = tl.constexpr(PLANE_COUNT)
_OPERAND_SCALE, _PRODUCT_SCALE = tl.constexpr(2.0**16), tl.constexpr(2.0**-32)
_INFINITY = tl.constexpr(float("inf"))
# The left and right planes of the five largest corrections, smallest first. The other three are below 2^-24.
_CORRECTIONS = tl.constexpr(((0, 2), (1, 1), (2, 0), (0, 1), (1, 0)))


@triton.jit
def _round_to_bfloat16(x: tl.tensor) -> tl.tensor:
    """Convert two values with one instruction. Triton converts each with F2F, which has a much lower throughput."""
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [x], tl.bfloat16, is_pure=True, pack=2)


@triton.jit
def split_into_planes(block: tl.tensor) -> tl.tuple:
    """Return the planes of the scaled `block`, the most significant first."""
    remainder, planes = block * _OPERAND_SCALE, ()
    for index in tl.static_range(_PLANE_COUNT):
        planes += (_round_to_bfloat16(remainder),)  # type: ignore[assignment]
        remainder -= planes[index].to(tl.float32)
    return planes


@gluon.jit
def multiply_planes(
    acc: gl.tensor, cursor: gl.tuple, pipeline: gl.tuple, WARPGROUP: gl.constexpr, SPEC: gl.constexpr
) -> gl.tuple:
    """Add the product of the stage at `cursor` to `acc`. Return `acc` and the next cursor.

    Tensor cores truncate their sums. So each step starts from zero, and the corrections, which are below 2^-7 of the
    product of the leading planes, are summed separately and added to it with rounding.
    """
    _, right_stages, full, empty = pipeline
    slot, phase = cursor
    mbarrier.wait(full.index(slot), phase)
    left, right = (), ()
    if SPEC.left_plane_count == 1:
        tile = transpose_if(get_left_tile(pipeline, slot, WARPGROUP, 0, SPEC), not SPEC.left_k_major)
        left = split_into_planes(tile.load(gl.DotOperandLayout(0, acc.type.layout, 2)))
        hopper.fence_async_shared()  # ptxas can crash on this fence if WGMMAs with register operands are in flight.
    for plane in gl.static_range(_PLANE_COUNT):
        right += (right_stages.index(slot * _PLANE_COUNT + plane).permute((1, 0)),)  # type: ignore[assignment]
        if SPEC.left_plane_count > 1:
            left += (get_left_tile(pipeline, slot, WARPGROUP, plane, SPEC),)  # type: ignore[assignment]
    leading = hopper.warpgroup_mma(left[0], right[0], gl.zeros_like(acc), use_acc=False, is_async=True)  # type: ignore[misc]
    correction = gl.zeros_like(acc)
    for index in gl.static_range(len(_CORRECTIONS)):
        correction = hopper.warpgroup_mma(
            left[_CORRECTIONS[index][0]], right[_CORRECTIONS[index][1]], correction, use_acc=index > 0, is_async=True
        )
    leading, correction = hopper.warpgroup_mma_wait(0, (leading, correction))
    mbarrier.arrive(empty.index(slot))
    return acc + (leading + correction), advance_slot(slot, phase, SPEC.stage_count)


@gluon.jit
def unscale_product(product: gl.tensor, column_count: gl.tensor, repair_flag: gl.tensor) -> gl.tensor:
    """Return `product` without the scales. Set `repair_flag` unless its first `column_count` columns are finite."""
    is_finite = (gl.abs(product) < _INFINITY) | (get_tile_indices(product)[1] >= column_count)
    needs_repair = 1 - gl.min(is_finite.to(gl.int32), 1)
    gl.atomic_or(repair_flag + gl.zeros_like(needs_repair), needs_repair, needs_repair != 0, sem="relaxed")
    return product * _PRODUCT_SCALE
