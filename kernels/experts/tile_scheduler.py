"""Maps each work item of a grouped product to a tile and a range of K. Programs take the items round-robin.

The group sizes are known only on the device. A product that is ragged in K has the groups' end offsets as its
`schedule`. One that is ragged in M has a tile table, with a header and then one entry for each row of tiles:

    header: (number of tile rows, unused, unused, unused)
    entry:  (group, first row of the band, end row of the band, index of the band's first tile row)

A band is up to `BAND_HEIGHT` tile rows of one group. It is traversed column by column, so that programs that run
together load the same weights. With 128-row tiles, groups of 200, 0 and 50 rows give the header (3, ...) and the
entries (0, 0, 200, 0), (0, 0, 200, 0) and (2, 200, 250, 2).
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritonkit.kernels.experts.config import KernelSpec

ENTRY_SIZE = tl.constexpr(4)
BAND_HEIGHT = tl.constexpr(16)


def count_table_entries(row_count: int, group_count: int, tile_rows: int) -> int:
    """Return an upper bound on the number of tile rows, for any group sizes that add up to `row_count`."""
    return (row_count + min(group_count, row_count) * (tile_rows - 1)) // tile_rows


def count_table_words(row_count: int, group_count: int, tile_rows: int) -> int:
    return (1 + count_table_entries(row_count, group_count, tile_rows)) * int(ENTRY_SIZE.value)


@triton.jit
def write_tile_table(table: tl.tensor, starts: tl.tensor, sizes: tl.tensor, TILE_ROWS: tl.constexpr) -> None:
    """Write this program's share of the tile table, for groups with first rows `starts` and row counts `sizes`.

    An iteration writes one entry for each group, so the loop needs no communication between threads.
    """
    groups, tile_counts = tl.arange(0, sizes.shape[0]), tl.cdiv(sizes, TILE_ROWS)
    tile_ends = tl.cumsum(tile_counts, 0)
    tile_starts = tile_ends - tile_counts
    tl.store(table + tl.zeros_like(groups), tile_ends, (groups == sizes.shape[0] - 1) & (tl.program_id(0) == 0))
    for index in range(tl.program_id(0), tl.max(tile_counts, 0), tl.num_programs(0)):
        band_offset = index // BAND_HEIGHT * BAND_HEIGHT
        band_start = starts + band_offset * TILE_ROWS
        entries, mask = table + (tile_starts.to(tl.int64) + index + 1) * ENTRY_SIZE, index < tile_counts
        tl.store(entries, groups, mask)
        tl.store(entries + 1, band_start, mask)
        tl.store(entries + 2, tl.minimum(starts + sizes, band_start + BAND_HEIGHT * TILE_ROWS), mask)
        tl.store(entries + 3, tile_starts + band_offset, mask)


@gluon.constexpr_function
def _count_tiles_per_group(spec: KernelSpec) -> int:
    assert spec.m is not None
    return (spec.m + spec.tile_rows - 1) // spec.tile_rows * spec.column_tile_count


@gluon.jit
def count_items(schedule: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    if SPEC.is_ragged_k:
        item_count = gl.to_tensor(SPEC.group_count * _count_tiles_per_group(SPEC))
    else:
        item_count = gl.load(schedule) * SPEC.column_tile_count
    return item_count


@gluon.jit
def load_entry(item: gl.tensor, item_count: gl.tensor, schedule: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    """Load the values that `decode_item` needs. Callers do so one item ahead, to hide the latency."""
    is_valid = item < item_count
    if SPEC.is_ragged_k:
        group = item // _count_tiles_per_group(SPEC)
        start = gl.load(schedule + group - 1, is_valid & (group > 0), other=0)
        entry = (start, gl.load(schedule + group, is_valid, other=0))
    else:
        fields = schedule + (item // SPEC.column_tile_count + 1).to(gl.int64) * ENTRY_SIZE
        entry = ()  # type: ignore[assignment]
        for index in gl.static_range(ENTRY_SIZE):
            entry += (gl.load(fields + index, is_valid, other=0),)  # type: ignore[assignment]
    return entry


@gluon.jit
def decode_item(item: gl.tensor, entry: gl.tuple, SPEC: gl.constexpr) -> gl.tuple:
    """Return the tile of `item` as (group, row, end row, column), and its K range as (start, end, step count)."""
    if SPEC.is_ragged_k:
        tiles_per_group = _count_tiles_per_group(SPEC)
        group, band_start, band_end, index = item // tiles_per_group, 0, SPEC.m, item % tiles_per_group
        k_start, k_end = entry
    else:
        group, band_start, band_end, first_tile = entry
        index = item - first_tile * SPEC.column_tile_count
        k_start, k_end = 0, SPEC.k
    height = gl.maximum((band_end - band_start + SPEC.tile_rows - 1) // SPEC.tile_rows, 1)
    column = gl.minimum(index // height, SPEC.column_tile_count - 1) * SPEC.result_columns
    tile = (group, band_start + index % height * SPEC.tile_rows, band_end, column)
    # An empty group takes one step on zeros, which initializes its result.
    return tile, (k_start, k_end, gl.maximum((k_end - k_start + SPEC.tile_depth - 1) // SPEC.tile_depth, 1))
