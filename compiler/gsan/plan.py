"""Chooses the cheapest instrumentation that is exact for a launch's arguments.

A *shadow* has one cell per granule of an alias group. It is either *direct*, an array over the group's address range,
or *hashed*, a table sized by the granules that the launch can access. *Side words* are extra words for each cell.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from tritonkit.compiler.analysis.integer.intervals import IntervalAnalysis
from tritonkit.compiler.analysis.memory_accesses import AccessKind, PointerAccess
from tritonkit.compiler.analysis.synchronization import find_enclosing_spin_loop
from tritonkit.compiler.gsan.checks.registry import CheckedOp
from tritonkit.compiler.gsan.elision.proofs import get_bounds_prover
from tritonkit.compiler.gsan.kernel_info import AliasGroup, KernelInfo, Site
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.options import Options
from tritonkit.compiler.gsan.shadow.cells import CELL_BYTES, has_value_hash
from tritonkit.compiler.gsan.shadow.threads import ThreadRaceSite, find_thread_race_sites
from tritonkit.compiler.gsan.value_tags import CELL_VALUE_WORD, SYNC_LOG_VALUE_WORD, THREAD_VALUE_WORD
from tritonkit.compiler.gsan.warp_granules import find_segment_bytes, has_adjacent_cells, widen_granule
from tritonkit.compiler.gsan.widths import VECTOR_BYTES, get_access_widths
from tritonkit.compiler.ir.ops import MemoryOp
from tritonkit.compiler.runtime.tensor_extents import count_span_elements

_SMALL_SHADOW_BYTES = 256 << 20  # A direct shadow up to this size is used without considering a hashed one.
_MAX_UNBOUNDED_SLOTS = 1 << 26  # The size limit of a hashed shadow if the kernel's loops are unbounded.
_MAX_SYNC_RECORDS = 1 << 20


class ShadowPlan(NamedTuple):
    """The compile-time properties of one alias group's shadow."""

    alias_group: AliasGroup
    granule_bytes: int
    is_hashed: bool
    thread_race_sites: tuple[ThreadRaceSite, ...]
    side_words: tuple[str, ...]  # The names of the parameters that hold the side words' offsets.
    spacing_bytes: int  # Of the addresses that have a cell. Less than `granule_bytes` if granules are row segments.
    is_interleaved: bool  # Whether a cell's words are adjacent, in about one sector, instead of in an array each.

    @property
    def cell_stride(self) -> int:
        """The bytes from one cell to the next."""
        return CELL_BYTES * (1 + (self.is_hashed + len(self.side_words)) * self.is_interleaved)


class InstrumentationPlan(NamedTuple):
    """Everything that the instrumented code depends on. Launches with equal plans share a variant."""

    shadows: tuple[ShadowPlan, ...]
    in_bounds_descriptors: tuple[int, ...]  # Descriptor arguments whose whole shape is inside their tensor.
    in_bounds_sites: tuple[int, ...]  # Sites that are proved in bounds for these arguments.
    poison_sites: tuple[int, ...]
    widened_sites: tuple[int, ...]
    alignment_sites: tuple[int, ...]
    partitioned_sites: tuple[int, ...]
    checked_ops: tuple[CheckedOp, ...]
    level_counts: tuple[tuple[int, int], ...]  # (position, lattice depth) for each argument that has gaps.


class ShadowLayout(NamedTuple):
    """The size of one shadow. A hashed shadow has no `first_granule`, and has a key word before each cell."""

    cell_count: int
    first_granule: int | None
    side_word_count: int  # Per cell.

    @property
    def word_count(self) -> int:
        return self.cell_count * (1 + (self.first_granule is None) + self.side_word_count)


def _limit_descriptor_granule(launch_info: LaunchInfo, position: int, granule_bytes: int, is_only_member: bool) -> int:
    """Return the largest granule size up to `granule_bytes` that the descriptor argument at `position` allows.

    It must divide the base, the strides and the row length. If the descriptor is the only member of its alias group and
    its rows are disjoint, the row length does not matter: a row's clipped last granule can count as a whole one.
    """
    (*outer_shape, width), strides = launch_info.get_descriptor_geometry(position)
    extent, strides = launch_info.extents[position], strides[: len(outer_shape)]
    are_rows_disjoint = is_only_member and all(stride >= width for stride in strides)
    lengths = strides if are_rows_disjoint else [*strides, width]
    while any(offset % granule_bytes for offset in (extent.start, *(length * extent.itemsize for length in lengths))):
        granule_bytes //= 2
    return granule_bytes


def _count_accessed_granules(site: Site, granule_bytes: int, intervals: IntervalAnalysis) -> float:
    """Return an upper bound on the granules that one program accesses at `site`, which may be infinite."""
    access = site.access
    block_type = access.pointer.type if isinstance(access, PointerAccess) else access.block_type
    return intervals.get_execution_count(access.op) * max(
        block_type.element_count * access.element_type.itemsize // granule_bytes, 1
    )


def count_sync_log_slots(launch_info: LaunchInfo, plan: InstrumentationPlan) -> int:
    """Return the sync log's size: a power of two, at least twice the launch's records up to `_MAX_SYNC_RECORDS`."""
    kernel_info, program_count = launch_info.kernel_info, math.prod(launch_info.grid)
    intervals = IntervalAnalysis(kernel_info.flow, launch_info.scalar_arguments, launch_info.grid)
    sync_record_count: float = 0
    for index in kernel_info.sync_sites:
        op = kernel_info.sites[index].access.op
        sync_record_count += (
            2
            * intervals.get_execution_count(find_enclosing_spin_loop(op) or op)
            * MemoryOp(op).address.type.element_count
        )
    sites = (
        (kernel_info.sites[index], shadow.granule_bytes)
        for shadow in plan.shadows
        for index, _ in shadow.alias_group.entries
    )
    record_count = program_count * (
        sync_record_count
        + sum(_count_accessed_granules(site, granule_bytes, intervals) for site, granule_bytes in sites)
    )
    return 2 << cast(int, min(record_count, _MAX_SYNC_RECORDS - 1)).bit_length()


def _choose_shadow_layout(
    launch_info: LaunchInfo,
    alias_group: AliasGroup,
    granule_bytes: int,
    spacing_bytes: int,
    side_word_count: int,
    live_bytes: int,
    get_free_bytes: Callable[[], int],
) -> ShadowLayout:
    """Return a direct layout, unless a hashed one is smaller or the group's address range is sparse or unknown."""
    extents = [launch_info.extents[member] for member in alias_group.members if member in launch_info.extents]
    extents = [extent for extent in extents if extent.start < extent.end]
    reachable_bytes = (
        live_bytes if alias_group.has_unknown_provenance else sum(extent.end - extent.start for extent in extents)
    )
    direct = None
    if not alias_group.has_unknown_provenance:
        first_granule = min((extent.start for extent in extents), default=0) // spacing_bytes
        # The last vector may extend past the end of a tensor.
        end = max((extent.end + -extent.end % VECTOR_BYTES for extent in extents), default=0)
        direct = ShadowLayout(-(-end // spacing_bytes) - first_granule, first_granule, side_word_count)
        if direct.cell_count * spacing_bytes > 2 * reachable_bytes + 2 * spacing_bytes + VECTOR_BYTES:
            direct = None
        elif direct.word_count * CELL_BYTES <= _SMALL_SHADOW_BYTES:
            return direct
    intervals = IntervalAnalysis(launch_info.kernel_info.flow, launch_info.scalar_arguments, launch_info.grid)
    granules_per_program = sum(
        _count_accessed_granules(launch_info.kernel_info.sites[index], granule_bytes, intervals)
        for index, _ in alias_group.entries
    )
    granule_count = min(
        granules_per_program * math.prod(launch_info.grid), reachable_bytes // spacing_bytes + len(extents) + 1
    )
    slot_count = 2 << max(cast(int, granule_count) - 1, 1).bit_length()
    if granules_per_program == math.inf:
        if direct and direct.word_count * CELL_BYTES <= get_free_bytes() // 4:
            return direct
        slot_count = min(slot_count, _MAX_UNBOUNDED_SLOTS)
    hashed = ShadowLayout(slot_count, None, side_word_count)
    return direct if direct and direct.word_count <= hashed.word_count else hashed


def _list_side_words(
    kernel_info: KernelInfo, alias_group: AliasGroup, granule_bytes: int, thread_race_sites: Sequence[ThreadRaceSite]
) -> tuple[str, ...]:
    value_word = SYNC_LOG_VALUE_WORD if kernel_info.sync_sites else CELL_VALUE_WORD
    has_thread_stores = any(
        kernel_info.sites[site.site_index].thread_action is AccessKind.STORE for site in thread_race_sites
    )
    is_needed = {
        "secondary_accessors": alias_group.has_secondary_accessors,
        "values": value_word.is_needed(granule_bytes)
        and any(has_value_hash(entry) for _, entry in alias_group.entries),
        "threads": thread_race_sites,
        "thread_values": THREAD_VALUE_WORD.is_needed(granule_bytes) and has_thread_stores,
    }
    return tuple(name for name, needed in is_needed.items() if needed)


def plan_instrumentation(
    launch_info: LaunchInfo,
    options: Options,
    live_bytes: int = 0,
    get_free_bytes: Callable[[], int] = lambda: 0,
) -> tuple[InstrumentationPlan, list[ShadowLayout]]:
    """Return the plan for a launch, and the layout of each of its shadows.

    `live_bytes` bounds the memory that a pointer of unknown provenance can access. `get_free_bytes` returns the
    device's free memory.
    """
    kernel_info, extents = launch_info.kernel_info, launch_info.extents
    widths = get_access_widths(kernel_info)
    shadows, layouts = [], []
    for alias_group in launch_info.alias_groups:
        granule_bytes = widths.get_granule_bytes(alias_group, options.merge_shadow_updates)
        is_only_member = len(alias_group.members) == 1
        for position in widths.descriptor_positions:
            if position in alias_group.members:
                granule_bytes = _limit_descriptor_granule(launch_info, position, granule_bytes, is_only_member)
        are_threads_disjoint = alias_group in launch_info.thread_disjoint_groups
        thread_race_sites = () if are_threads_disjoint else find_thread_race_sites(kernel_info, alias_group)
        spacing_bytes = granule_bytes
        if options.merge_shadow_updates:
            has_thread_cells = bool(thread_race_sites)
            spacing_bytes = widen_granule(launch_info, alias_group, granule_bytes, has_thread_cells)
            granule_bytes = (
                find_segment_bytes(launch_info, alias_group, spacing_bytes, has_thread_cells) or spacing_bytes
            )
        side_words = _list_side_words(kernel_info, alias_group, granule_bytes, thread_race_sites)
        layout = _choose_shadow_layout(
            launch_info, alias_group, granule_bytes, spacing_bytes, len(side_words), live_bytes, get_free_bytes
        )
        layouts.append(layout)
        is_hashed = layout.first_granule is None
        is_interleaved = not has_adjacent_cells(kernel_info, alias_group, granule_bytes)
        shadows.append(
            ShadowPlan(
                alias_group, granule_bytes, is_hashed, thread_race_sites, side_words, spacing_bytes, is_interleaved
            )
        )

    def is_descriptor_in_bounds(position: int) -> bool:
        geometry, extent = launch_info.get_descriptor_geometry(position), extents[position]
        is_in_span = count_span_elements(*geometry) * extent.itemsize <= extent.end - extent.start
        return is_in_span and extent.lattice.contains_view(0, *geometry, extent.itemsize)

    in_bounds_sites = get_bounds_prover(kernel_info).find_in_bounds_sites(launch_info) if options.prove_bounds else ()
    plan = InstrumentationPlan(
        shadows=tuple(shadows),
        in_bounds_descriptors=tuple(filter(is_descriptor_in_bounds, widths.descriptor_positions)),
        in_bounds_sites=in_bounds_sites,
        poison_sites=launch_info.poison_sites,
        widened_sites=launch_info.widened_sites,
        alignment_sites=launch_info.alignment_sites,
        partitioned_sites=launch_info.partitioned_sites,
        checked_ops=launch_info.checked_ops,
        level_counts=tuple(
            (position, len(levels)) for position, extent in extents.items() if (levels := extent.lattice.levels)
        ),
    )
    return plan, layouts
