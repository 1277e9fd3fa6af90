"""The Blackwell kernel: one warp issues TMA loads, one issues tcgen05 MMAs, and a warpgroup runs the epilogue.

Tensor memory holds two accumulators, so one tile is stored while the next is computed.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from tritonkit.compiler.compat.gluon import Buffer, Descriptor
from tritonkit.kernels.matmul import epilogue
from tritonkit.kernels.matmul.config import ACCUMULATOR_COUNT
from tritonkit.kernels.matmul.dependent_launch import wait_for_previous_kernel
from tritonkit.kernels.matmul.stage_buffers import advance_slot, allocate_barriers, allocate_pipeline, load_stages
from tritonkit.kernels.matmul.tile_scheduler import get_k_range, get_tile_origin
from tritonkit.kernels.matmul.tiles import allocate_tiles, transpose_if

_ACCUMULATOR_COUNT = gl.constexpr(ACCUMULATOR_COUNT)


@gluon.jit
def _allocate_conversion_tile(stages: Buffer, CONVERTS: gl.constexpr) -> Buffer:
    if CONVERTS:
        stages = allocate_tiles(stages.dtype, 1, stages.shape[2], stages.shape[1])
    return stages


@gluon.jit
def _convert_to_k_major(tile: Buffer, conversion_tile: Buffer) -> Buffer:
    """Transpose `tile` into `conversion_tile`. Triton can pass fp32 operands to tcgen05 only if they are K-major."""
    conversion_tile.index(0).store(tile.permute((1, 0)).load(gl.BlockedLayout([1, 4], [32, 1], [1, 4], [0, 1])))
    return conversion_tile.index(0)


@gluon.jit
def allocate_accumulators(SPEC: gl.constexpr) -> gl.tuple:
    """Return the accumulator state: (accumulators, full barriers, empty barriers)."""
    layout: gl.constexpr = blackwell.TensorMemoryLayout((SPEC.tile_rows, SPEC.tile_columns), col_stride=1)
    return (
        blackwell.allocate_tensor_memory(gl.float32, [_ACCUMULATOR_COUNT, SPEC.tile_rows, SPEC.tile_columns], layout),
        allocate_barriers(_ACCUMULATOR_COUNT, 1),
        allocate_barriers(_ACCUMULATOR_COUNT, 1),
    )


@gluon.jit
def load_chunk(accumulator: gl.tensor, INDEX: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = gl.BlockedLayout([1, SPEC.chunk_columns], [32, 1], [4, 1], [0, 1])
    return accumulator.slice(INDEX * SPEC.chunk_columns, SPEC.chunk_columns).load(layout)


@gluon.jit
def acquire_accumulator(accumulator_state: gl.tuple, cursor: gl.tuple) -> gl.tensor:
    """Wait until the accumulator at `cursor`, a (slot, phase) pair, holds a tile, and return it."""
    mbarrier.wait(accumulator_state[1].index(cursor[0]), cursor[1])
    return accumulator_state[0].index(cursor[0])


@gluon.jit
def release_accumulator(accumulator_state: gl.tuple, cursor: gl.tuple) -> gl.tuple:
    """Let the MMA warp overwrite the accumulator at `cursor`, and return the next cursor."""
    mbarrier.arrive(accumulator_state[2].index(cursor[0]))
    return advance_slot(cursor[0], cursor[1], _ACCUMULATOR_COUNT)


@gluon.jit
def multiply_tiles(
    pipeline: gl.tuple,
    conversion_tiles: gl.tuple,
    accumulator_state: gl.tuple,
    schedule: gl.tuple,
    COUNT_ITEMS: gl.constexpr,
    COUNT_STEPS: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Issue this program's MMAs. `COUNT_ITEMS(schedule, SPEC)` and `COUNT_STEPS(item, schedule, SPEC)` define them."""
    left_stages, right_stages, full, empty = pipeline
    accumulators, acc_full, acc_empty = accumulator_state
    slot, phase, previous_slot, previous_phase = 0, 0, SPEC.stage_count - 1, 1
    acc_slot, acc_phase = 0, 1
    for item in range(gl.program_id(0), COUNT_ITEMS(schedule, SPEC), gl.num_programs(0)):
        mbarrier.wait(acc_empty.index(acc_slot), acc_phase)
        for step in range(COUNT_STEPS(item, schedule, SPEC)):
            mbarrier.wait(full.index(slot), phase)
            if SPEC.converts_left or SPEC.converts_right:  # The previous MMA still reads the conversion tiles.
                mbarrier.wait(empty.index(previous_slot), previous_phase)
                previous_slot, previous_phase = slot, phase
            if SPEC.converts_left:
                left = _convert_to_k_major(left_stages.index(slot), conversion_tiles[0])
            else:
                left = transpose_if(left_stages.index(slot), not SPEC.left_k_major)
            if SPEC.converts_right:
                right = _convert_to_k_major(right_stages.index(slot), conversion_tiles[1]).permute((1, 0))
            else:
                right = transpose_if(right_stages.index(slot), SPEC.right_k_major)
            if SPEC.converts_left or SPEC.converts_right:
                fence_async_shared()
            blackwell.tcgen05_mma(left, right, accumulators.index(acc_slot), use_acc=step > 0)
            blackwell.tcgen05_commit(empty.index(slot))
            slot, phase = advance_slot(slot, phase, SPEC.stage_count)
        blackwell.tcgen05_commit(acc_full.index(acc_slot))
        acc_slot, acc_phase = advance_slot(acc_slot, acc_phase, _ACCUMULATOR_COUNT)


@gluon.jit
def _count_items(schedule: gl.tuple, SPEC: gl.constexpr) -> gl.tensor:
    return schedule.item_count


@gluon.jit
def _count_steps(item: gl.tensor, schedule: gl.tuple, SPEC: gl.constexpr) -> gl.tensor:
    return get_k_range(item, schedule, SPEC)[2]


@gluon.jit
def _store_tiles(
    accumulator_state: gl.tuple, schedule: gl.tuple, result: gl.tuple, epilogue_buffers: gl.tuple, SPEC: gl.constexpr
) -> None:
    staging, bias_buffer = epilogue_buffers[0].index(0), epilogue_buffers[1].index(0)
    cursor = (0, 0)
    for item in range(gl.program_id(0), schedule.item_count, gl.num_programs(0)):
        origin = get_tile_origin(get_k_range(item, schedule, SPEC)[0], schedule, 0, SPEC)
        if result.bias is not None:
            bias_buffer.store(epilogue.load_bias(result, origin, bias_buffer.shape[0], SPEC).to(gl.float32))
        accumulator = acquire_accumulator(accumulator_state, cursor)
        for chunk_index in gl.static_range(SPEC.tile_columns // SPEC.chunk_columns):
            chunk = load_chunk(accumulator, chunk_index, SPEC)
            if SPEC.can_split and item >= schedule.unsplit_tile_count:
                epilogue.store_partial_chunk(
                    chunk, chunk_index, result, origin, SPEC.tile_columns, item - schedule.unsplit_tile_count, 0, SPEC
                )
            else:
                if result.bias is not None:
                    bias = (
                        bias_buffer
                        if SPEC.is_swapped
                        else bias_buffer.slice(chunk_index * SPEC.chunk_columns, SPEC.chunk_columns)
                    )
                    chunk = epilogue.add_bias(chunk, bias, SPEC)
                epilogue.store_chunk(chunk, chunk_index, result, origin, SPEC.tile_columns, staging, SPEC)
        cursor = release_accumulator(accumulator_state, cursor)


@gluon.jit
def blackwell_matmul(
    left: Descriptor, right: Descriptor, result: gl.tuple, schedule: gl.tuple, SPEC: gl.constexpr
) -> None:
    pipeline = allocate_pipeline(left.dtype, right.dtype, 1, SPEC)
    epilogue_buffers = epilogue.allocate_staging(result, SPEC)
    conversion_tiles = (
        _allocate_conversion_tile(pipeline[0], SPEC.converts_left),
        _allocate_conversion_tile(pipeline[1], SPEC.converts_right),
    )
    accumulator_state = allocate_accumulators(SPEC)
    converts: gl.constexpr = SPEC.converts_left or SPEC.converts_right
    wait_for_previous_kernel(schedule.split_count == 1 if SPEC.is_dynamic else not SPEC.can_split)
    gl.warp_specialize(
        [
            (_store_tiles, (accumulator_state, schedule, result, epilogue_buffers, SPEC)),
            (
                multiply_tiles,
                (
                    pipeline,
                    conversion_tiles,
                    accumulator_state,
                    schedule,
                    gl.constexpr(_count_items),
                    gl.constexpr(_count_steps),
                    SPEC,
                ),
            ),
            (load_stages, ((left, right, pipeline, (), schedule), SPEC)),
        ],
        [4 if converts else 1, 1],
        [152 if converts else 40, 40],
    )
