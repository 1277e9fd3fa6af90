"""Kernels that turn expert ids or group offsets into the metadata of a grouped product, and validate them.

An assignment is one element of `expert_ids`: a token and one of its experts. A stable counting sort orders them by
expert, and an assignment's row is its index in that order. Each program owns a range of assignments.

An invalid value fails a device assertion. It is also clamped, because a dependent kernel may already be running.
"""

import triton
import triton.language as tl

from tritonkit.kernels.experts.tile_scheduler import write_tile_table
from tritonkit.kernels.matmul.dependent_launch import wait_for_previous_kernel

# Triton compiles assertions only with `debug`, which would also check every integer operation for overflow.
ASSERTION_OPTIONS = {"debug": True, "sanitize_overflow": False}
MAX_SORT_WARPS = 8
_COUNTS_PER_BLOCK = tl.constexpr(8192)
_ZEROS_PER_BLOCK = tl.constexpr(2048)


def pad_group_count(group_count: int) -> int:
    """Return the size of a tensor with one element for each group. `tl.histogram` needs a bin for each lane."""
    return max(int(triton.next_power_of_2(group_count)), 32)


@triton.jit
def _load_experts(
    expert_ids: tl.tensor, indices: tl.tensor, mask: tl.tensor, expert_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the expert ids at `indices`, with 0 for an invalid one, and whether each is valid."""
    experts = tl.load(expert_ids + indices, mask, other=0)
    is_valid = (experts >= 0) & (experts < expert_count)
    return tl.where(is_valid, experts, 0).to(tl.int32), is_valid


@triton.jit
def count_assignments(
    expert_ids: tl.tensor,
    counts: tl.tensor,
    assignment_count: tl.tensor,
    assignments_per_program: tl.tensor,
    expert_count: tl.tensor,
    PADDED_EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write to `counts[program, expert]` how many of the program's assignments go to each expert."""
    wait_for_previous_kernel(True)
    start, histogram = tl.program_id(0).to(tl.int64) * assignments_per_program, tl.zeros((PADDED_EXPERTS,), tl.int32)
    for first in range(start, tl.minimum(start + assignments_per_program, assignment_count), BLOCK):
        indices = first + tl.arange(0, BLOCK)
        mask = indices < assignment_count
        histogram += tl.histogram(_load_experts(expert_ids, indices, mask, expert_count)[0], PADDED_EXPERTS, mask)
    tl.store(counts + tl.program_id(0) * PADDED_EXPERTS + tl.arange(0, PADDED_EXPERTS), histogram)


@triton.jit
def _sum_counts(counts: tl.tensor, PADDED_EXPERTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return each expert's number of assignments in all programs, and in the programs before this one."""
    height: tl.constexpr = _COUNTS_PER_BLOCK // PADDED_EXPERTS
    total, preceding = tl.zeros((PADDED_EXPERTS,), tl.int32), tl.zeros((PADDED_EXPERTS,), tl.int32)
    for first in range(0, tl.num_programs(0), height):
        programs = first + tl.arange(0, height)[:, None]
        pointers = counts + programs * PADDED_EXPERTS + tl.arange(0, PADDED_EXPERTS)[None, :]
        block = tl.load(pointers, programs < tl.num_programs(0), other=0)
        total += tl.sum(block, 0)
        preceding += tl.sum(tl.where(programs < tl.program_id(0), block, 0), 0)
    return total, preceding


@triton.jit
def sort_assignments(
    expert_ids: tl.tensor,
    counts: tl.tensor,
    row_tokens: tl.tensor,
    assignment_rows: tl.tensor,
    offsets: tl.tensor,
    table: tl.tensor,
    assignment_count: tl.tensor,
    assignments_per_program: tl.tensor,
    expert_count: tl.tensor,
    TOP_K: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write each row's token, each assignment's row, the experts' end offsets and the tile table.

    `counts` comes from `count_assignments`. It is None if there is only one block of assignments.
    """
    wait_for_previous_kernel(True)
    lanes, start = tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64) * assignments_per_program
    if counts is None:
        mask = lanes < assignment_count
        sizes = tl.histogram(_load_experts(expert_ids, lanes, mask, expert_count)[0], PADDED_EXPERTS, mask)
        ends = tl.cumsum(sizes, 0)
    else:
        sizes, preceding = _sum_counts(counts, PADDED_EXPERTS)
        ends = tl.cumsum(sizes, 0)
        next_rows = ends - sizes + preceding
    for first in range(start, tl.minimum(start + assignments_per_program, assignment_count), BLOCK):
        mask = first + lanes < assignment_count
        experts, is_valid = _load_experts(expert_ids, first + lanes, mask, expert_count)
        tl.device_assert(is_valid, "apply_experts: every element of expert_ids must be in [0, number of experts)")
        keys = tl.sort(tl.where(mask, experts, PADDED_EXPERTS - 1) * BLOCK + lanes)
        sorted_lanes, rows = keys % BLOCK, lanes
        if counts is not None:
            block_sizes = tl.histogram(experts, PADDED_EXPERTS, mask)
            next_rows += block_sizes
            rows += tl.gather(next_rows - tl.cumsum(block_sizes, 0), keys // BLOCK, 0)
        tl.store(row_tokens + rows, (tl.cast(first, tl.int32) + sorted_lanes) // TOP_K, mask)
        tl.store(assignment_rows + first + sorted_lanes, rows, mask)
    if offsets is not None:
        groups = tl.arange(0, PADDED_EXPERTS)
        tl.store(offsets + groups, ends, (groups < expert_count) & (tl.program_id(0) == 0))
    write_tile_table(table, ends - sizes, sizes, TILE_ROWS)


@triton.jit
def prepare_groups(
    offsets: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    group_count: tl.tensor,
    row_count: tl.tensor,
    row_length: tl.tensor,
    TILE_ROWS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
) -> None:
    """Validate `offsets`, write a kernel's `schedule` to `table`, and zero the rows of `out` after the last group.

    `out` is None if the product is ragged in K. `offsets` is None if all rows are in one group.
    """
    wait_for_previous_kernel(True)
    groups = tl.arange(0, PADDED_GROUPS)
    if offsets is None:
        starts, ends = tl.where(groups > 0, row_count, 0), tl.zeros_like(groups) + row_count
    else:
        ends = tl.load(offsets + tl.minimum(groups, group_count - 1))
        starts = tl.load(offsets + tl.minimum(groups, group_count) - 1, groups > 0, other=0)
    is_valid = (starts <= ends) & (ends <= row_count)
    tl.device_assert(
        is_valid, "grouped_matmul: offsets must be non-decreasing, from 0 to the size of the ragged dimension"
    )
    are_all_valid = tl.min(is_valid.to(tl.int32), 0) == 1
    starts, ends = tl.where(are_all_valid, starts, 0).to(tl.int32), tl.where(are_all_valid, ends, 0).to(tl.int32)
    if out is None:
        tl.store(table + groups, ends, groups < group_count)
    else:
        write_tile_table(table, starts, ends - starts, TILE_ROWS)
        end = row_count.to(tl.int64) * row_length
        start = tl.max(ends, 0).to(tl.int64) * row_length + tl.program_id(0) * _ZEROS_PER_BLOCK
        for first in range(start, end, tl.num_programs(0) * _ZEROS_PER_BLOCK):
            indices = first + tl.arange(0, _ZEROS_PER_BLOCK)
            tl.store(out + indices, 0.0, indices < end)
