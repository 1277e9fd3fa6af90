"""The grouped kernel for Hopper: a producer, and one or two warpgroups that compute 64 rows of a tile by WGMMA."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tritonkit.compiler.compat.gluon import Buffer
from tritonkit.kernels.experts import epilogue
from tritonkit.kernels.experts.producer import count_producer_arrivals, count_producer_warps, load_stages
from tritonkit.kernels.experts.tile_scheduler import count_items, decode_item, load_entry
from tritonkit.kernels.matmul.dependent_launch import wait_for_previous_kernel
from tritonkit.kernels.matmul.fragments import extract_chunk, get_accumulator_layout, round_to_pairs, unpack_pairs
from tritonkit.kernels.matmul.hopper import multiply_stage, release_previous_stage, run_partitions
from tritonkit.kernels.matmul.stage_buffers import advance_slot, allocate_pipeline


@gluon.jit
def _pack_chunks(tile: gl.tensor, dtype: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    """Return the chunks of `tile`, each as the packed `parts` of `epilogue.store_chunk`."""
    chunk_count: gl.constexpr = SPEC.result_columns // SPEC.chunk_columns
    chunks = ()
    for index in gl.static_range(chunk_count):
        parts = ()
        for half in gl.static_range(1 + SPEC.is_gated):
            chunk = extract_chunk(tile, half * chunk_count + index, SPEC.chunk_columns)
            parts += (round_to_pairs(chunk, dtype),)  # type: ignore[assignment]
        chunks += (parts,)  # type: ignore[assignment]
    return chunks


@gluon.jit
def _store_chunks(
    chunks: gl.tuple,
    first_index: gl.tensor,
    COUNT: gl.constexpr,
    result: gl.tuple,
    origin: gl.tuple,
    staging: Buffer,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """Store the first `COUNT` of `chunks`, and return the tuple rotated by as many."""
    for index in gl.static_range(COUNT):
        parts = ()
        for half in gl.static_range(1 + SPEC.is_gated):
            parts += (unpack_pairs(chunks[index][half], result.out.dtype.element_ty),)  # type: ignore[assignment]
        epilogue.store_chunk(parts, first_index + index, result, origin, staging, SPEC)
    return chunks[COUNT:] + chunks[:COUNT]


@gluon.jit
def _skip_stages(pipeline: gl.tuple, cursor: gl.tuple, step_count: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    for _ in range(step_count):
        mbarrier.wait(pipeline[2].index(cursor[0]), cursor[1])
        mbarrier.arrive(pipeline[3].index(cursor[0]))
        cursor = advance_slot(cursor[0], cursor[1], SPEC.stage_count)
    return cursor


@gluon.jit
def _decode_work(item: gl.tensor, entry: gl.tuple, WARPGROUP: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    """Return the warpgroup's origin for `item`, and the step count."""
    tile, k_range = decode_item(item, entry, SPEC)
    return epilogue.get_origin(tile, WARPGROUP, SPEC), k_range[2]


@gluon.jit
def _multiply_tiles(arguments: gl.tuple, WARPGROUP: gl.constexpr, SPEC: gl.constexpr) -> None:
    pipeline, schedule, result, staging_buffers = arguments
    dtype: gl.constexpr = result.out.dtype.element_ty
    chunk_count: gl.constexpr = SPEC.result_columns // SPEC.chunk_columns
    per_step: gl.constexpr = SPEC.chunks_per_step
    staging = staging_buffers.index(WARPGROUP)
    sums = gl.zeros((64, SPEC.tile_columns), gl.float32, get_accumulator_layout(SPEC.tile_columns, 16))
    cursor, item_count = (0, 0), count_items(schedule, SPEC)
    entry = load_entry(gl.program_id(0), item_count, schedule, SPEC)
    next_work = _decode_work(gl.program_id(0), entry, WARPGROUP, SPEC)
    if SPEC.is_deferred:
        chunks, deferred_origin, pending_steps = _pack_chunks(sums, dtype, SPEC), (0, 0, 0), 0
    for item in range(gl.program_id(0), item_count, gl.num_programs(0)):
        origin, step_count = next_work
        next_entry = load_entry(item + gl.num_programs(0), item_count, schedule, SPEC)
        # A warpgroup whose rows all lie after the end of the group leaves the tensor cores to the other.
        mma_count = gl.where(origin[1] > 0, step_count, 0) if WARPGROUP > 0 else step_count
        acc, overlapped_steps = hopper.warpgroup_mma_init(sums), 0
        if SPEC.is_deferred:
            overlapped_steps = gl.minimum(pending_steps, mma_count)
            for step in range(overlapped_steps):
                acc, cursor = multiply_stage(acc, cursor, step > 0, pipeline, WARPGROUP, SPEC)
                chunks = _store_chunks(chunks, step * per_step, per_step, result, deferred_origin, staging, SPEC)
            for step in range(overlapped_steps, pending_steps):
                chunks = _store_chunks(chunks, step * per_step, per_step, result, deferred_origin, staging, SPEC)
        for step in range(overlapped_steps, mma_count):
            acc, cursor = multiply_stage(acc, cursor, step > 0, pipeline, WARPGROUP, SPEC)
        next_work = _decode_work(item + gl.num_programs(0), next_entry, WARPGROUP, SPEC)
        sums = hopper.warpgroup_mma_wait(0, (acc,))
        # The predicate keeps `step_count` live: Triton 3.6 drops a loop-carried value that only bounds inner loops.
        release_previous_stage(pipeline[3], cursor[0], mma_count > 0, SPEC)
        if WARPGROUP > 0:
            cursor = _skip_stages(pipeline, cursor, step_count - mma_count, SPEC)
        if SPEC.is_deferred:
            chunks, deferred_origin = _pack_chunks(sums, dtype, SPEC), origin
            pending_steps = gl.where(mma_count > 0, chunk_count // per_step, 0)
        elif mma_count > 0:
            _store_chunks(_pack_chunks(sums, dtype, SPEC), 0, chunk_count, result, origin, staging, SPEC)
    if SPEC.is_deferred:
        for step in range(pending_steps):
            chunks = _store_chunks(chunks, step * per_step, per_step, result, deferred_origin, staging, SPEC)


@gluon.jit
def hopper_grouped_matmul(
    left: gl.tuple, right: gl.tuple, result: gl.tuple, schedule: gl.tensor, SPEC: gl.constexpr
) -> None:
    """Compute a grouped product. `left` and `right` are each a tensor descriptor or a `gather.GatheredRows`."""
    dtype: gl.constexpr = result.out.dtype.element_ty
    pipeline = allocate_pipeline(dtype, dtype, count_producer_arrivals(SPEC), SPEC)
    staging = pipeline[0] if SPEC.is_fragment_order else epilogue.allocate_staging(dtype, SPEC)
    wait_for_previous_kernel(True)
    consumer_arguments, producer_arguments = (pipeline, schedule, result, staging), ((left, right), pipeline, schedule)
    run_partitions(
        _multiply_tiles, consumer_arguments, load_stages, producer_arguments, count_producer_warps(SPEC), SPEC
    )
