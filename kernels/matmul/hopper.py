"""The Hopper kernel: one warp issues TMA loads, and one or two warpgroups compute their rows of a tile by WGMMA.

The warpgroups are separate partitions, so they are not in lockstep and the MMAs of one overlap the stalls of the other.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tritonkit.compiler.compat.gluon import Buffer, Descriptor
from tritonkit.kernels.matmul import epilogue
from tritonkit.kernels.matmul.dependent_launch import wait_for_previous_kernel
from tritonkit.kernels.matmul.encoded_mainloop import multiply_encoded_steps
from tritonkit.kernels.matmul.fp8_mainloop import multiply_fp8_steps
from tritonkit.kernels.matmul.fragments import (
    extract_chunk,
    get_accumulator_layout,
    load_left_fragment,
    restore_row_order,
    round_to_pairs,
    unpack_pairs,
)
from tritonkit.kernels.matmul.planes import multiply_planes, unscale_product
from tritonkit.kernels.matmul.prefetch import prefetch_weights
from tritonkit.kernels.matmul.stage_buffers import (
    advance_slot,
    allocate_pipeline,
    allocate_scale_stages,
    get_left_tile,
    load_stages,
)
from tritonkit.kernels.matmul.tile_scheduler import get_k_range, get_tile_origin
from tritonkit.kernels.matmul.tiles import transpose_if


@gluon.jit
def release_previous_stage(empty: Buffer, slot: gl.tensor, predicate: gl.tensor, SPEC: gl.constexpr) -> None:
    mbarrier.arrive(empty.index(gl.where(slot == 0, SPEC.stage_count - 1, slot - 1)), pred=predicate)


@gluon.jit
def multiply_stage(
    acc: gl.tensor,
    cursor: gl.tuple,
    use_acc: gl.tensor,
    pipeline: gl.tuple,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """Add the product of the stage at `cursor`, a (slot, phase) pair, to `acc`. Return `acc` and the next cursor."""
    left_stages, right_stages, full, empty = pipeline
    slot, phase = cursor
    bits: gl.constexpr = left_stages.dtype.primitive_bitwidth
    mbarrier.wait(full.index(slot), phase)
    left = transpose_if(get_left_tile(pipeline, slot, WARPGROUP, 0, SPEC), not SPEC.left_k_major)
    right = transpose_if(right_stages.index(slot), SPEC.right_k_major)
    if bits != 16 and not SPEC.left_k_major:  # WGMMA transposes 16-bit operands only.
        left = load_left_fragment(left, get_accumulator_layout(SPEC.padded_columns, bits))
        hopper.fence_async_shared()
    if SPEC.overlaps_mma:
        acc = hopper.warpgroup_mma(left, right, acc, use_acc=use_acc, is_async=True)
        acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (acc,)))
        release_previous_stage(empty, slot, use_acc, SPEC)
    else:
        acc = hopper.warpgroup_mma_wait(0, (hopper.warpgroup_mma(left, right, acc, use_acc=use_acc, is_async=True),))
        mbarrier.arrive(empty.index(slot))
    return acc, advance_slot(slot, phase, SPEC.stage_count)


@gluon.jit
def _pack_chunks(tile: gl.tensor, dtype: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    deferred_chunks = ()
    for chunk_index in gl.static_range((SPEC.tile_columns - 1) // SPEC.deferred_chunk_columns + 1):
        deferred_chunks += (round_to_pairs(extract_chunk(tile, chunk_index, SPEC.deferred_chunk_columns), dtype),)  # type: ignore[assignment]
    return deferred_chunks


@gluon.jit
def _store_deferred_chunk(
    deferred_chunks: gl.tuple,
    chunk_index: gl.tensor,
    result: gl.tuple,
    origin: gl.tuple,
    tile_columns: gl.tensor,
    staging: Buffer,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """Store the first chunk and rotate the tuple. A fully unrolled epilogue would overflow the instruction cache."""
    epilogue.store_chunk(
        unpack_pairs(deferred_chunks[0], staging.dtype), chunk_index, result, origin, tile_columns, staging, SPEC
    )
    return deferred_chunks[1:] + deferred_chunks[:1]


@gluon.jit
def _store_tile(
    tile: gl.tensor, result: gl.tuple, origin: gl.tuple, tile_columns: gl.tensor, staging: Buffer, SPEC: gl.constexpr
) -> None:
    for index in gl.static_range((SPEC.tile_columns - 1) // SPEC.chunk_columns + 1):
        if index * SPEC.chunk_columns < SPEC.min_columns or index * SPEC.chunk_columns < tile_columns:
            chunk = extract_chunk(tile, index, SPEC.chunk_columns)
            epilogue.store_chunk(chunk, index, result, origin, tile_columns, staging, SPEC)


@gluon.jit
def _multiply_tiles(arguments: gl.tuple, WARPGROUP: gl.constexpr, SPEC: gl.constexpr) -> None:
    pipeline, scales, schedule, result, epilogue_buffers = arguments
    bits: gl.constexpr = pipeline[1].dtype.primitive_bitwidth
    is_shuffled: gl.constexpr = bits == 32 and not SPEC.left_k_major
    staging, bias_buffer = epilogue.get_warpgroup_buffers(epilogue_buffers, result, WARPGROUP, SPEC)
    rows: gl.constexpr = SPEC.warpgroup_rows[WARPGROUP]
    zeros = gl.zeros(
        (rows, SPEC.padded_columns),
        gl.float32,
        get_accumulator_layout(SPEC.padded_columns, bits),
    )
    wait_for_previous_kernel(schedule.split_count == 1 if SPEC.is_dynamic else not SPEC.can_split)
    cursor, pending_count = (0, 0), 0
    if SPEC.can_defer:
        deferred_chunks = _pack_chunks(restore_row_order(zeros, is_shuffled), staging.dtype, SPEC)
        deferred_origin = (0, 0, 0, 0, 0)
    for item in range(gl.program_id(0), schedule.item_count, gl.num_programs(0)):
        tile_index, _first_step, step_count = get_k_range(item, schedule, SPEC)
        origin = get_tile_origin(tile_index, schedule, WARPGROUP, SPEC)
        if result.bias is not None:
            bias = epilogue.load_bias(result, origin, bias_buffer.shape[0], SPEC)
        acc = hopper.warpgroup_mma_init(zeros) if SPEC.overlaps_mma else zeros
        if SPEC.can_defer:
            for step in range(0, pending_count, SPEC.unroll_factor):
                for i in gl.static_range(SPEC.unroll_factor):
                    acc, cursor = multiply_stage(acc, cursor, step + i > 0, pipeline, WARPGROUP, SPEC)
                    deferred_chunks = _store_deferred_chunk(
                        deferred_chunks,
                        step + i,
                        result,
                        deferred_origin,
                        schedule.tile_columns,
                        epilogue_buffers[2].index(WARPGROUP),
                        SPEC,
                    )
        if SPEC.weight_format is not None:
            exchange = epilogue_buffers[3].index(WARPGROUP)
            acc, cursor = multiply_encoded_steps(
                acc, cursor, step_count, pipeline, scales, exchange, result.m, WARPGROUP, SPEC
            )
        elif bits == 8:
            acc, cursor = multiply_fp8_steps(acc, cursor, step_count, pipeline, scales, WARPGROUP, SPEC)
        elif SPEC.plane_count > 1:
            for _step in range(step_count):
                acc, cursor = multiply_planes(acc, cursor, pipeline, WARPGROUP, SPEC)
            column_count = schedule.tile_columns if SPEC.min_columns < SPEC.tile_columns else SPEC.tile_columns
            acc = unscale_product(acc, column_count, result.repair_flag)
        else:
            for step in range(pending_count, step_count):
                acc, cursor = multiply_stage(acc, cursor, step > 0, pipeline, WARPGROUP, SPEC)
        if result.bias is not None:
            bias_buffer.store(bias.to(gl.float32))
        if SPEC.overlaps_mma:
            acc = hopper.warpgroup_mma_wait(0, (acc,))
            release_previous_stage(pipeline[3], cursor[0], gl.to_tensor(True), SPEC)
        tile = restore_row_order(acc, is_shuffled)
        if SPEC.can_split and item >= schedule.unsplit_tile_count:
            partial_index = item - schedule.unsplit_tile_count
            for index in gl.static_range((SPEC.tile_columns - 1) // SPEC.chunk_columns + 1):
                chunk = extract_chunk(tile, index, SPEC.chunk_columns)
                epilogue.store_partial_chunk(
                    chunk, index, result, origin, schedule.tile_columns, partial_index, WARPGROUP, SPEC
                )
        if result.bias is not None:
            tile = epilogue.add_bias(tile, bias_buffer, SPEC)
        is_unsplit = item < schedule.unsplit_tile_count if SPEC.can_split else True
        if SPEC.can_defer and not SPEC.is_dynamic:
            pending_count = gl.where(is_unsplit, len(deferred_chunks), 0)
        else:
            if SPEC.can_defer:
                has_next_item = item < schedule.item_count - gl.num_programs(0)
                pending_count = gl.where(has_next_item & is_unsplit, schedule.deferred_chunk_count, 0)
            if is_unsplit & (pending_count == 0):
                _store_tile(tile, result, origin, schedule.tile_columns, staging, SPEC)
        if SPEC.can_defer:
            deferred_chunks, deferred_origin = _pack_chunks(tile, staging.dtype, SPEC), origin
    if SPEC.can_defer and not SPEC.is_dynamic:
        for chunk_index in range(pending_count):
            deferred_chunks = _store_deferred_chunk(
                deferred_chunks, chunk_index, result, deferred_origin, schedule.tile_columns, staging, SPEC
            )


@gluon.jit
def _call_function(FUNCTION: gl.constexpr, arguments: gl.tuple) -> None:
    """Call `FUNCTION`. `gl.warp_specialize` does not accept a function that is a `constexpr` parameter."""
    FUNCTION(*arguments)


@gluon.jit
def run_partitions(
    CONSUMER: gl.constexpr,
    consumer_arguments: gl.tuple,
    PRODUCER: gl.constexpr,
    producer_arguments: gl.tuple,
    PRODUCER_WARPS: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Run `CONSUMER(consumer_arguments, warpgroup, SPEC)` in each warpgroup, and `PRODUCER(producer_arguments, SPEC)`.

    With two warpgroups, 232 + 232 + 40 registers are the most that three warpgroups can share.
    """
    if SPEC.warpgroup_count == 1:
        gl.warp_specialize(
            [
                (_call_function, (CONSUMER, (consumer_arguments, 0, SPEC))),
                (_call_function, (PRODUCER, (producer_arguments, SPEC))),
            ],
            [PRODUCER_WARPS],
            [40],
        )
    else:
        gl.warp_specialize(
            [
                (_call_function, (CONSUMER, (consumer_arguments, 0, SPEC))),
                (_call_function, (CONSUMER, (consumer_arguments, 1, SPEC))),
                (_call_function, (PRODUCER, (producer_arguments, SPEC))),
            ],
            [4, PRODUCER_WARPS],
            [232, 40],
        )


@gluon.jit
def hopper_matmul(
    left: Descriptor,
    right: Descriptor,
    result: gl.tuple,
    schedule: gl.tuple,
    SPEC: gl.constexpr,
    scale_sources: gl.tuple,
) -> None:
    if len(scale_sources) > 0 and SPEC.left_k_major:
        prefetch_weights(left if SPEC.is_swapped else right, schedule, SPEC)
    pipeline = allocate_pipeline(left.dtype, right.dtype, 1, SPEC)
    epilogue_buffers, scales = epilogue.allocate_staging(result, SPEC), allocate_scale_stages(scale_sources, SPEC)
    consumer_arguments = (pipeline, scales, schedule, result, epilogue_buffers)
    run_partitions(_multiply_tiles, consumer_arguments, load_stages, (left, right, pipeline, scales, schedule), 1, SPEC)
