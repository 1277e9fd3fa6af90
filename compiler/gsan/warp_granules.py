"""Granules that span several lanes of a warp, which divide a shadow's size and its atomics by up to 32.

Triton assumes only that an argument is a multiple of 16, so no vector is wider than 16 bytes. With a launch's actual
divisors, the rows of most tiles are aligned to far more, also if their addresses come from memory. For example, with
`WIDTH = 1024` and a `cache` that is aligned to 512 bytes, `cache + slot * WIDTH + arange(0, WIDTH)` consists of aligned
runs of 512 bytes. Two such runs are equal or disjoint, so one cell describes each. So it does for the segments of
unaligned or strided rows (`analysis/integer/rows.py`), whose cells are those of their first bytes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tritonkit.compiler.analysis.axis_info import compute_axis_info, get_axis_info, get_power_of_two_divisor
from tritonkit.compiler.analysis.integer.intervals import IntervalAnalysis
from tritonkit.compiler.analysis.integer.rows import find_row_geometry
from tritonkit.compiler.analysis.integer.tracing import (
    TracedInteger,
    add_soft_nonzero_condition,
    attempt_proof,
    get_present_value,
)
from tritonkit.compiler.analysis.memory_accesses import PointerAccess
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Grid
from tritonkit.compiler.gsan.barrier_clocks import count_distinguished_threads
from tritonkit.compiler.gsan.kernel_info import AliasGroup, KernelInfo
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.shadow.threads import get_pointer_accesses
from tritonkit.compiler.gsan.stored_analyses import store_per_kernel
from tritonkit.compiler.gsan.widths import MAX_GRANULE_BYTES, get_access_widths
from tritonkit.compiler.ir.layout import Layout
from tritonkit.compiler.ir.types import Kind
from tritonkit.compiler.runtime.tensor_extents import Extent

_MIN_GRANULE_BYTES = 8  # The hash of a narrower granule is not a sum over its lanes.
_MIN_SEGMENT_BYTES = 32  # Wider than any vector.
_CELLS_PER_SECTOR = 4


class GranuleSplit(NamedTuple):
    """How a layout divides an aligned run of elements among the lanes of a warp."""

    dim: int
    vector_size: int  # The elements in each lane.
    lanes: tuple[int, ...]  # The bit of the lane index that selects each further bit of the index in the run.

    @property
    def element_count(self) -> int:
        return self.vector_size << len(self.lanes)


def split_granule(layout: Layout, max_element_count: int) -> GranuleSplit:
    """Return the split of the longest run, up to `max_element_count`, that one warp holds."""
    dim, vector_size = layout.get_contiguous_registers()
    if vector_size == 1:
        dim = next((basis.index(1) for basis in layout.lanes if sum(basis) == 1), 0)
    split = GranuleSplit(dim, min(vector_size, max_element_count), ())
    while (length := split.element_count) < max_element_count:
        bases = [basis for basis in (*layout.registers, *layout.lanes, *layout.warps) if basis[dim] & length]
        if len(bases) != 1 or sum(bases[0]) != length or bases[0] not in layout.lanes:
            break
        split = split._replace(lanes=(*split.lanes, 1 << layout.lanes.index(bases[0])))
    return split


@cache_per_kernel
def _count_warp_bytes(kernel_info: KernelInfo, alias_group: AliasGroup, has_thread_cells: bool) -> int:
    """Return the width of the widest granule that one warp holds at each site of `alias_group`, or 0."""
    accesses, widths = get_pointer_accesses(kernel_info, alias_group).values(), get_access_widths(kernel_info)
    if len(accesses) < len(alias_group.site_indices) or alias_group.has_unknown_provenance:
        return 0
    if count_distinguished_threads(kernel_info) > 1:
        return 0
    layouts = {(widths.get_layout(access), access.element_type.itemsize) for access in accesses}
    granule_bytes = MAX_GRANULE_BYTES
    while granule_bytes >= _MIN_GRANULE_BYTES:
        splits = [(split_granule(layout, granule_bytes // itemsize), itemsize) for layout, itemsize in layouts]
        # A thread cell records a granule's first lane, which must determine the lane of each byte.
        is_comparable = not has_thread_cells or len({split.lanes for split, _ in splits}) == 1
        if is_comparable and all(split.element_count * itemsize == granule_bytes for split, itemsize in splits):
            return granule_bytes
        granule_bytes //= 2
    return 0


@store_per_kernel
def _count_run_bytes(kernel_info: KernelInfo, divisors: tuple[tuple[int, int], ...]) -> dict[int, int]:
    """Return the width of the aligned runs with one mask at each pointer access, by site index.

    `divisors` has a position and a divisor for some of the kernel's parameters. Hints are ignored: they may be false.
    """
    parameters, widths = kernel_info.module.kernel.get_body().args, get_access_widths(kernel_info)
    known_divisors = {parameters[position]: divisor for position, divisor in divisors}
    axis_info, run_bytes = compute_axis_info(kernel_info.flow, trust_hints=False, divisors=known_divisors), {}
    for site in kernel_info.sites:
        if isinstance(access := site.access, PointerAccess):
            dim = split_granule(widths.get_layout(access), 1).dim
            axis = axis_info[access.pointer].axes[dim]
            length = min(
                axis.contiguity, axis_info[access.mask].axes[dim].constancy if access.mask else axis.contiguity
            )
            run_bytes[site.index] = min(length * access.element_type.itemsize, axis.divisibility)
    return run_bytes


def _iter_boundaries(extent: Extent) -> Iterator[int]:
    """Yield the values that a granule must divide, so that it lies either inside or outside `extent`."""
    yield from (extent.start, extent.end - extent.start)
    for level in extent.lattice.levels:
        yield from (level.stride, level.length)


def _get_divisor(value: int) -> int:
    return min(get_power_of_two_divisor(get_present_value(value)), MAX_GRANULE_BYTES)


def _list_needed_divisors(
    launch_info: LaunchInfo, alias_group: AliasGroup, divisors: Mapping[int, int], granule_bytes: int
) -> Iterator[tuple[int, int]]:
    """Yield each traced integer argument whose divisor the runs of `granule_bytes` depend on, with that divisor."""
    for position in divisors:
        if isinstance(argument := launch_info.scalar_arguments[position], TracedInteger):
            reduced_divisors = {**divisors, position: 1}
            if _count_group_bytes(launch_info.kernel_info, alias_group, reduced_divisors) >= granule_bytes:
                divisors = reduced_divisors
            else:
                yield argument, divisors[position]


def _count_group_bytes(kernel_info: KernelInfo, alias_group: AliasGroup, divisors: Mapping[int, int]) -> int:
    run_bytes = _count_run_bytes(kernel_info, tuple(divisors.items()))
    return min(run_bytes[index] for index in alias_group.site_indices)


def widen_granule(launch_info: LaunchInfo, alias_group: AliasGroup, granule_bytes: int, has_thread_cells: bool) -> int:
    """Return the widest granule that is exact for `alias_group` in this launch, which is at least `granule_bytes`.

    Only the divisors that the result depends on become conditions of the launch's guard.
    """
    kernel_info = launch_info.kernel_info
    if not set(launch_info.widened_sites).isdisjoint(alias_group.site_indices):
        return granule_bytes
    if (wide_bytes := _count_warp_bytes(kernel_info, alias_group, has_thread_cells)) <= granule_bytes:
        return granule_bytes
    boundaries = [value for member in alias_group.members for value in _iter_boundaries(launch_info.extents[member])]
    divisors = {
        position: _get_divisor(launch_info.scalar_arguments[position])
        for position, parameter in enumerate(kernel_info.module.kernel.get_body().args)
        if parameter.type.kind is Kind.INT
    }
    divisors |= dict.fromkeys(alias_group.members, MAX_GRANULE_BYTES)  # `boundaries` limits the result instead.
    warp_bytes = wide_bytes
    wide_bytes = min(wide_bytes, *map(_get_divisor, boundaries), _count_group_bytes(kernel_info, alias_group, divisors))
    if wide_bytes < warp_bytes:
        extents = [launch_info.extents[member] for member in alias_group.members]
        strides = [n * each.itemsize for each in extents for n in each.strides if get_present_value(n) > 1]
        add_soft_nonzero_condition(min(boundaries + strides, key=_get_divisor) % (2 * max(wide_bytes, granule_bytes)))
    if wide_bytes <= granule_bytes or wide_bytes < _MIN_GRANULE_BYTES:
        return granule_bytes
    conditions = [(value, wide_bytes) for value in boundaries]
    conditions += _list_needed_divisors(launch_info, alias_group, divisors, wide_bytes)
    return granule_bytes if any(value % divisor for value, divisor in conditions) else wide_bytes


def find_segment_bytes(
    launch_info: LaunchInfo, alias_group: AliasGroup, granule_bytes: int, has_thread_cells: bool
) -> int | None:
    """Return the size of the row segments of `alias_group`, if they are far wider than `granule_bytes`."""
    kernel_info = launch_info.kernel_info
    segment_bytes = _count_warp_bytes(kernel_info, alias_group, has_thread_cells)
    if segment_bytes < max(_CELLS_PER_SECTOR * granule_bytes, _MIN_SEGMENT_BYTES) or len(alias_group.members) > 1:
        return None
    if count_distinguished_threads(kernel_info):  # Thread 0 may hold the only active element of a segment.
        return None
    accesses, widths = get_pointer_accesses(kernel_info, alias_group).values(), get_access_widths(kernel_info)
    itemsize, *other_itemsizes = {access.element_type.itemsize for access in accesses}
    if other_itemsizes or not set(launch_info.widened_sites).isdisjoint(alias_group.site_indices):
        return None
    splits = [split_granule(widths.get_layout(access), segment_bytes // itemsize) for access in accesses]
    # A probe reads the mask of a vector's first element, which could lie in a gap while a later one does not.
    if any(split.vector_size > 1 for split in splits) and launch_info.extents[alias_group.members[0]].lattice.levels:
        return None

    def have_equal_rows(scalar_arguments: Sequence[int], grid: Grid) -> bool:
        intervals = IntervalAnalysis(kernel_info.flow, scalar_arguments, grid)
        first, *others = (
            find_row_geometry(kernel_info.flow, intervals, access, split.dim, split.element_count)
            for access, split in zip(accesses, splits, strict=True)
        )
        return first is not None and all(other == first for other in others)

    return segment_bytes if attempt_proof(have_equal_rows, launch_info.scalar_arguments, launch_info.grid) else None


@cache_per_kernel
def has_adjacent_cells(kernel_info: KernelInfo, alias_group: AliasGroup, granule_bytes: int) -> bool:
    """Return whether the lanes of a warp update whole sectors of adjacent cells, at every site of `alias_group`."""
    axis_info, widths = get_axis_info(kernel_info.flow, trust_hints=True), get_access_widths(kernel_info)

    def is_coalesced(access: PointerAccess) -> bool:
        itemsize = access.element_type.itemsize
        split = split_granule(widths.get_layout(access), _CELLS_PER_SECTOR * granule_bytes // itemsize)
        run_length = min(axis_info[access.pointer].axes[split.dim].contiguity, split.element_count)
        return split.vector_size * itemsize == granule_bytes and run_length >= _CELLS_PER_SECTOR * split.vector_size

    return all(map(is_coalesced, get_pointer_accesses(kernel_info, alias_group).values()))
