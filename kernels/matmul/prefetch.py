"""Prefetches a program's first quantized weights into the L2 cache, while it starts and the previous kernel ends.

A prefetch cannot return stale data to a later load, so it may precede `wait_for_previous_kernel`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritonkit.compiler.compat.gluon import Descriptor
from tritonkit.kernels.matmul.config import SWIZZLE_BYTES
from tritonkit.kernels.matmul.tile_scheduler import get_k_range

_BOX_BITS = gl.constexpr(8 * SWIZZLE_BYTES)  # Of each line. Triton divides a deeper load into several boxes.
_PARAMETERS_PER_DESCRIPTOR = 7  # The tensor map, three sizes and three strides.


@gluon.constexpr_function
def _build_prefetch_ptx(is_left: bool) -> str:
    """Return PTX that prefetches the box at K index `$1` and line `$2` if `$3` is set.

    Inline assembly cannot take a descriptor as an operand, so it names the parameter that holds the tensor map.
    """
    return (
        "{ .reg .b64 map; .reg .pred enabled; setp.ne.u32 enabled, $3, 0; mov.u32 $0, 0;"
        f"cvta.param.u64 map, hopper_matmul_param_{0 if is_left else _PARAMETERS_PER_DESCRIPTOR};"
        "@enabled cp.async.bulk.prefetch.tensor.3d.L2.global [map, {$1, $2, $0}]; }"
    )


@gluon.jit
def prefetch_weights(weights: Descriptor, schedule: gl.tuple, SPEC: gl.constexpr) -> None:
    """Prefetch one box of the K-major `weights` in each warp of `hopper_matmul`, if one tile covers all of M.

    Such a product is bound by reading the weights, and a tile's first line takes no division to compute.
    """
    tile_index, first_step, _ = get_k_range(gl.program_id(0), schedule, SPEC)
    threads = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    boxes = threads // 32
    if SPEC.is_swapped:
        lines = tile_index * SPEC.tile_rows + boxes % SPEC.warpgroup_count * weights.block_shape[1]
        boxes //= SPEC.warpgroup_count
        is_read_once = schedule.tiles_per_batch == schedule.row_tile_count
    else:
        lines, is_read_once = tile_index * schedule.tile_columns, schedule.row_tile_count == 1
    k = first_step * weights.block_shape[2] + boxes * (_BOX_BITS // weights.dtype.primitive_bitwidth)
    operands = (k, lines, ((threads % 32 == 0) & is_read_once).to(gl.int32))
    gl.inline_asm_elementwise(
        _build_prefetch_ptx(SPEC.is_swapped), "=&r,r,r,r", operands, gl.int32, is_pure=False, pack=1
    )
