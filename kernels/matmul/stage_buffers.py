"""The ring buffer of pipeline stages, and the producer warp that fills it by TMA."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from tritonkit.compiler.compat.gluon import Buffer, Descriptor, tma_load
from tritonkit.kernels.matmul.config import CODES_PER_WORD, WGMMA_ROWS
from tritonkit.kernels.matmul.dependent_launch import wait_for_previous_kernel
from tritonkit.kernels.matmul.ptx.multicast import CLUSTER_WAIT_MARKER
from tritonkit.kernels.matmul.scales import allocate_scale_tiles, copy_scales
from tritonkit.kernels.matmul.tile_scheduler import get_k_range, get_tile_origin
from tritonkit.kernels.matmul.tiles import allocate_stages

_CODES_PER_WORD, _WGMMA_ROWS = gl.constexpr(CODES_PER_WORD), gl.constexpr(WGMMA_ROWS)
_CLUSTER_WAIT_MARKER = gl.constexpr(CLUSTER_WAIT_MARKER)


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVAL_COUNT: gl.constexpr) -> Buffer:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(COUNT):
        mbarrier.init(barriers.index(slot), count=ARRIVAL_COUNT)
    return barriers


@gluon.jit
def allocate_pipeline(
    left_dtype: gl.constexpr, right_dtype: gl.constexpr, PRODUCER_ARRIVALS: gl.constexpr, SPEC: gl.constexpr
) -> gl.tuple:
    """Return (left stages, right stages, full barriers, empty barriers).

    A stage has a left tile for each warpgroup and plane, and a right tile for each plane.
    """
    left_stages = allocate_stages(
        left_dtype,
        SPEC.stage_count * (1 if SPEC.has_left_in_padding else SPEC.warpgroup_count * SPEC.left_plane_count),
        SPEC.tile_rows - _WGMMA_ROWS if SPEC.has_left_in_padding else SPEC.tile_rows // SPEC.warpgroup_count,
        SPEC.tile_depth // (1 if SPEC.weight_format is None else _CODES_PER_WORD),
        SPEC.left_k_major,
    )
    right_stages = allocate_stages(
        right_dtype, SPEC.stage_count * SPEC.plane_count, SPEC.padded_columns, SPEC.tile_depth, SPEC.right_k_major
    )
    return (
        left_stages,
        right_stages,
        allocate_barriers(SPEC.stage_count, PRODUCER_ARRIVALS),
        allocate_barriers(SPEC.stage_count, SPEC.warpgroup_count),
    )


@gluon.jit
def get_left_tile(
    pipeline: gl.tuple, slot: gl.tensor, WARPGROUP: gl.constexpr, PLANE: gl.constexpr, SPEC: gl.constexpr
) -> Buffer:
    if not SPEC.has_left_in_padding:
        tile = pipeline[0].index((slot * SPEC.warpgroup_count + WARPGROUP) * SPEC.left_plane_count + PLANE)
    elif WARPGROUP == 0:
        tile = pipeline[0].index(slot)
    else:
        tile = (
            pipeline[1]
            .index(slot)
            .slice(SPEC.padded_columns - _WGMMA_ROWS, _WGMMA_ROWS, 0 if SPEC.right_k_major else 1)
        )
    return tile


@gluon.jit
def allocate_scale_stages(sources: gl.tuple, SPEC: gl.constexpr) -> gl.tuple:
    """Return a (source, stages) pair for each of `sources`, the `ScaleArguments` of the left and the right operand."""
    scales = ()
    if len(sources) > 0:
        left_stages = allocate_scale_tiles(
            sources[0][0].dtype.element_ty,
            SPEC.stage_count * SPEC.warpgroup_count,
            SPEC.tile_rows // SPEC.warpgroup_count,
            SPEC.scales_per_step,
        )
        scales += ((sources[0], left_stages),)  # type: ignore[assignment]
    if len(sources) > 1:
        right_stages = allocate_scale_tiles(
            gl.float32, SPEC.stage_count, SPEC.padded_columns // SPEC.columns_per_scale, 1
        )
        scales += ((sources[1], right_stages),)  # type: ignore[assignment]
    return scales


@gluon.jit
def advance_slot(slot: gl.tensor, phase: gl.tensor, COUNT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    wraps = slot == COUNT - 1
    return gl.where(wraps, 0, slot + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def _load_box(
    source: Descriptor, origin: gl.tuple, full: Buffer, tile: Buffer, predicate: gl.tensor, K_MAJOR: gl.constexpr
) -> None:
    """Load `tile` from `origin`, a batch, line and K index."""
    batch, line, k = origin
    batch = gl.minimum(batch, source.shape[0] - 1)  # An operand with a batch size of 1 is broadcast.
    tma_load(source, [batch, line, k] if K_MAJOR else [batch, k, line], full, tile, pred=predicate)


@gluon.jit
def _load_tiles(arguments: gl.tuple, origin: gl.tuple, step: gl.tensor, slot: gl.tensor, SPEC: gl.constexpr) -> None:
    """Load the operand tiles of `step` into stage `slot`. `origin` is a batch, each warpgroup's row, and a column."""
    left, right, pipeline, _, schedule = arguments
    batch, row_starts, column = origin
    full = pipeline[2].index(slot)
    box_rows: gl.constexpr = SPEC.warpgroup_rows[SPEC.warpgroup_count - 1]
    for warpgroup in gl.static_range(SPEC.warpgroup_count):
        for plane in gl.static_range(SPEC.left_plane_count):
            tile = get_left_tile(pipeline, slot, warpgroup, plane, SPEC)
            k = (step * SPEC.left_plane_count + plane) * tile.shape[1 if SPEC.left_k_major else 0]
            for start in gl.static_range(0, gl.constexpr(SPEC.warpgroup_rows[warpgroup]), box_rows):
                box = tile.slice(start, box_rows, 0 if SPEC.left_k_major else 1)
                _load_box(left, (batch, row_starts[warpgroup] + start, k), full, box, True, SPEC.left_k_major)
    for plane in gl.static_range(SPEC.plane_count):
        tile = pipeline[1].index(slot * SPEC.plane_count + plane)
        k = (step * SPEC.plane_count + plane) * SPEC.tile_depth
        for start in gl.static_range(0, SPEC.tile_columns, SPEC.box_columns):
            box = tile.slice(start, SPEC.box_columns, 0 if SPEC.right_k_major else 1)
            is_loaded = True if start < SPEC.min_columns else start < schedule.loaded_columns
            _load_box(right, (batch, column + start, k), full, box, is_loaded, SPEC.right_k_major)


@gluon.jit
def _expect_stage(
    full: Buffer, loaded_columns: gl.tensor, LEFT_BYTES: gl.constexpr, COLUMN_BYTES: gl.constexpr, SPEC: gl.constexpr
) -> None:
    """Arrive on `full` with the size of a stage. Gluon takes only a constant size, so each has a predicated arrival."""
    counts: gl.constexpr = SPEC.loaded_column_counts
    for index in gl.static_range(len(counts)):
        is_selected = True if len(counts) == 1 else loaded_columns == counts[index]
        mbarrier.expect(full, LEFT_BYTES + counts[index] * COLUMN_BYTES, pred=is_selected)


@gluon.jit
def _load_scale_stage(
    scales: gl.tuple,
    slot: gl.tensor,
    row_starts: gl.tuple,
    column: gl.tensor,
    k_block: gl.tensor,
    full: Buffer,
    SPEC: gl.constexpr,
) -> None:
    """Copy the scales of stage `slot`. `full` waits for the copies, so this must precede the producer's arrival."""
    source, stages = scales[0]
    for warpgroup in gl.static_range(SPEC.warpgroup_count):
        tile = stages.index(slot * SPEC.warpgroup_count + warpgroup)
        copy_scales(
            tile,
            source,
            row_starts[warpgroup],
            k_block,
            1,
            SPEC.left_lines_per_block,
            SPEC.weight_format is not None,
            1,
        )
    if len(scales) > 1:
        right_tile = scales[1][1].index(slot)
        copy_scales(
            right_tile, scales[1][0], column, k_block, SPEC.columns_per_scale, SPEC.right_lines_per_block, False, 1
        )
    async_copy.mbarrier_arrive(full)


@gluon.jit
def load_stages(arguments: gl.tuple, SPEC: gl.constexpr) -> None:
    """Load the operand tiles of every work item of this program. This is the producer partition."""
    left, right, pipeline, scales, schedule = arguments
    full, empty = pipeline[2:]
    left_bytes: gl.constexpr = (
        SPEC.tile_rows // SPEC.warpgroup_rows[SPEC.warpgroup_count - 1] * SPEC.left_plane_count * left.block_type.nbytes
    )
    column_bytes: gl.constexpr = SPEC.plane_count * right.block_type.nbytes // SPEC.box_columns
    slot, phase = 0, 1
    for item in range(gl.program_id(0), schedule.item_count, gl.num_programs(0)):
        tile_index, first_step, step_count = get_k_range(item, schedule, SPEC)
        batch, _row, _column, row_start, column = get_tile_origin(tile_index, schedule, 0, SPEC)
        row_starts = (row_start, get_tile_origin(tile_index, schedule, SPEC.warpgroup_count - 1, SPEC)[3])
        if SPEC.has_multicast and item == gl.program_id(0):
            gl.inline_asm_elementwise(_CLUSTER_WAIT_MARKER, "=r", [], gl.int32, is_pure=False, pack=1)
        wait_for_previous_kernel(False)  # This late, so that the divisions above overlap the previous kernel.
        for step in range(first_step, first_step + step_count):
            mbarrier.wait(empty.index(slot), phase)
            if SPEC.weight_format is not None:  # Orders the consumers' loads. In them it would cost 5% at a small M.
                fence_async_shared()
            if SPEC.scale_depth > 0:
                k_block = gl.to_tensor(step).to(gl.int64) * SPEC.tile_depth // SPEC.scale_depth
                _load_scale_stage(scales, slot, row_starts, column, k_block, full.index(slot), SPEC)
            _expect_stage(full.index(slot), schedule.loaded_columns, left_bytes, column_bytes, SPEC)
            _load_tiles(arguments, (batch, row_starts, column), step, slot, SPEC)
            slot, phase = advance_slot(slot, phase, SPEC.stage_count)
        if len(scales) > 0 and SPEC.scale_depth == 0:  # The scales of the whole tile take one more stage.
            mbarrier.wait(empty.index(slot), phase)
            _load_scale_stage(scales, slot, row_starts, column, 0, full.index(slot), SPEC)
            mbarrier.arrive(full.index(slot))
            slot, phase = advance_slot(slot, phase, SPEC.stage_count)
    if SPEC.has_multicast:  # The program must not exit before its peers have arrived on its barriers.
        for _ in range(SPEC.stage_count):
            mbarrier.wait(empty.index(slot), phase)
            slot, phase = advance_slot(slot, phase, SPEC.stage_count)
