"""Maps each work item to a tile and a range of K. Programs take the items round-robin.

The first `unsplit_tile_count` items are whole tiles. The other tiles would leave SMs idle, so each is divided along K
into `split_count` items, whose partial sums go to a workspace for `reduction.py`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritonkit.kernels.matmul.config import (
    ALIGNMENT,
    Config,
    Problem,
    build_kernel_spec,
    ceil_div,
    count_deferred_chunks,
    count_tiles,
    get_product_shape,
    get_wave_size,
)


class TileSchedule(NamedTuple):
    """The kernel argument `schedule`. A band is a group of tile rows that is traversed column by column."""

    item_count: int
    unsplit_tile_count: int
    split_count: int
    step_count: int
    row_tile_count: int
    tiles_per_batch: int
    band_height: int
    tiles_per_band: int
    max_row_start: int
    """The last row from which the first warpgroup can load its rows without going out of bounds."""
    max_column_start: int
    tile_columns: int
    loaded_columns: int
    """The number of columns in the boxes of the right tile that a step loads."""
    deferred_chunk_count: int
    """The number of steps in which a chunk of the previous tile is stored. It is 0 if no epilogue is deferred."""


def build_tile_schedule(problem: Problem, config: Config, sm_count: int) -> TileSchedule:
    spec, (rows, columns) = build_kernel_spec(problem, config), get_product_shape(problem, config)
    row_tiles, column_tiles = count_tiles(problem, config)
    tile_count = problem.batch * row_tiles * column_tiles
    split_tile_count = tile_count % get_wave_size(config, sm_count) if config.splits > 1 else 0
    band_height = min(config.band, row_tiles)

    def get_max_start(extent: int, tile_extent: int, k_major: bool, scale_alignment: int) -> int:
        alignment = max(1 if k_major else ALIGNMENT // problem.itemsize, scale_alignment)
        return max(ceil_div(extent - tile_extent, alignment) * alignment, 0)

    return TileSchedule(
        item_count=tile_count + split_tile_count * (config.splits - 1),
        unsplit_tile_count=tile_count - split_tile_count,
        split_count=config.splits,
        step_count=ceil_div(problem.k, config.depth),
        row_tile_count=row_tiles,
        tiles_per_batch=row_tiles * column_tiles,
        band_height=band_height,
        tiles_per_band=band_height * column_tiles,
        max_row_start=get_max_start(
            rows, spec.warpgroup_rows[0], spec.left_k_major, ALIGNMENT if problem.encoding else 1
        ),
        max_column_start=get_max_start(columns, config.columns, spec.right_k_major, spec.columns_per_scale),
        tile_columns=config.columns,
        loaded_columns=ceil_div(config.columns, spec.box_columns) * spec.box_columns,
        deferred_chunk_count=count_deferred_chunks(problem, config),
    )


@gluon.jit
def get_k_range(item: gl.tensor, schedule: gl.tuple, SPEC: gl.constexpr) -> tuple[gl.tensor, ...]:
    """Return the tile index, the first step and the step count of `item`."""
    tile_index, first_step, step_count = item, 0, schedule.step_count
    split_tile_count = gl.maximum((schedule.item_count - schedule.unsplit_tile_count) // schedule.split_count, 1)
    if SPEC.can_split and item >= schedule.unsplit_tile_count:
        tile_index = schedule.unsplit_tile_count + (item - schedule.unsplit_tile_count) % split_tile_count
        split_index = (item - schedule.unsplit_tile_count) // split_tile_count
        quotient, remainder = step_count // schedule.split_count, step_count % schedule.split_count
        first_step = split_index * quotient + gl.minimum(split_index, remainder)
        step_count = quotient + (split_index < remainder).to(gl.int32)
    return tile_index, first_step, step_count


@gluon.jit
def get_tile_coordinates(
    tile_index: gl.tensor, schedule: gl.tuple, cluster_columns: gl.tensor
) -> tuple[gl.tensor, ...]:
    """Return the batch index of a tile, and its row and column in units of tiles."""
    batch, tile_index = tile_index // schedule.tiles_per_batch, tile_index % schedule.tiles_per_batch
    band_start = tile_index // schedule.tiles_per_band * schedule.band_height
    tile_index = tile_index % schedule.tiles_per_band
    height = gl.minimum(schedule.band_height, schedule.row_tile_count - band_start)
    return (
        batch,
        band_start + tile_index // cluster_columns % height,
        tile_index // cluster_columns // height * cluster_columns + tile_index % cluster_columns,
    )


@gluon.jit
def get_tile_origin(
    tile_index: gl.tensor, schedule: gl.tuple, WARPGROUP: gl.constexpr, SPEC: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """Return a warpgroup's origin: its batch, the first row and column it stores, and the first that it computes.

    TMA takes three times as long for an out-of-bounds line, so a tile at the edge is clamped to lie inside the tensor.
    """
    batch, tile_row, tile_column = get_tile_coordinates(tile_index, schedule, SPEC.cluster_columns)
    row = tile_row * SPEC.tile_rows + WARPGROUP * SPEC.warpgroup_rows[0]
    max_row_start = schedule.max_row_start + (SPEC.warpgroup_rows[0] - SPEC.warpgroup_rows[WARPGROUP])
    column = tile_column * (schedule.tile_columns if SPEC.min_columns < SPEC.tile_columns else SPEC.tile_columns)
    return batch, row, column, gl.minimum(row, max_row_start), gl.minimum(column, schedule.max_column_start)
