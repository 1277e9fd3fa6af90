"""The grouped kernel for Blackwell: a producer, one warp that issues tcgen05 MMAs, and a warpgroup for the epilogue."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritonkit.compiler.compat.gluon import Buffer
from tritonkit.kernels.experts import epilogue
from tritonkit.kernels.experts.producer import count_producer_arrivals, count_producer_warps, load_stages
from tritonkit.kernels.experts.tile_scheduler import count_items, decode_item, load_entry
from tritonkit.kernels.matmul.blackwell import (
    acquire_accumulator,
    allocate_accumulators,
    load_chunk,
    multiply_tiles,
    release_accumulator,
)
from tritonkit.kernels.matmul.dependent_launch import wait_for_previous_kernel
from tritonkit.kernels.matmul.stage_buffers import allocate_pipeline


@gluon.jit
def _count_steps(item: gl.tensor, schedule: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    return decode_item(item, load_entry(item, item + 1, schedule, SPEC), SPEC)[1][2]


@gluon.jit
def _store_tiles(
    accumulator_state: gl.tuple, schedule: gl.tensor, result: gl.tuple, staging: Buffer, SPEC: gl.constexpr
) -> None:
    chunk_count: gl.constexpr = SPEC.result_columns // SPEC.chunk_columns
    cursor, item_count = (0, 0), count_items(schedule, SPEC)
    for item in range(gl.program_id(0), item_count, gl.num_programs(0)):
        tile = decode_item(item, load_entry(item, item_count, schedule, SPEC), SPEC)[0]
        origin, accumulator = epilogue.get_origin(tile, 0, SPEC), acquire_accumulator(accumulator_state, cursor)
        for index in gl.static_range(chunk_count):
            parts = ()
            for half in gl.static_range(1 + SPEC.is_gated):
                parts += (load_chunk(accumulator, half * chunk_count + index, SPEC).to(staging.dtype),)  # type: ignore[assignment]
            epilogue.store_chunk(parts, index, result, origin, staging.index(0), SPEC)
        cursor = release_accumulator(accumulator_state, cursor)


@gluon.jit
def blackwell_grouped_matmul(
    left: gl.tuple, right: gl.tuple, result: gl.tuple, schedule: gl.tensor, SPEC: gl.constexpr
) -> None:
    """Compute a grouped product. `left` and `right` are each a tensor descriptor or a `gather.GatheredRows`."""
    dtype: gl.constexpr = result.out.dtype.element_ty
    pipeline = allocate_pipeline(dtype, dtype, count_producer_arrivals(SPEC), SPEC)
    staging, accumulator_state = epilogue.allocate_staging(dtype, SPEC), allocate_accumulators(SPEC)
    wait_for_previous_kernel(True)
    gl.warp_specialize(
        [
            (_store_tiles, (accumulator_state, schedule, result, staging, SPEC)),
            (
                multiply_tiles,
                (
                    pipeline,
                    (),
                    accumulator_state,
                    schedule,
                    gl.constexpr(count_items),
                    gl.constexpr(_count_steps),
                    SPEC,
                ),
            ),
            (load_stages, (((left, right), pipeline, schedule), SPEC)),
        ],
        [1, count_producer_warps(SPEC)],
        [40, 72],
    )
