"""The hardware's rules for a TMA transfer, which it enforces by trapping or by writing more than was asked.

- The innermost coordinate, the base address and the strides must be multiples of 16 bytes.
- A store must not have a negative coordinate.
- A store clips its rows at the next multiple of 16 bytes, not at the descriptor's width.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.integer.elements import Element
from tritonkit.compiler.analysis.integer.intervals import IntervalAnalysis, UnreachableError
from tritonkit.compiler.analysis.integer.tracing import attempt_proof
from tritonkit.compiler.analysis.memory_accesses import AccessKind, TileAccess, get_access
from tritonkit.compiler.compat.kernel import Grid
from tritonkit.compiler.findings.records import Finding, Kind
from tritonkit.compiler.findings.text import format_count
from tritonkit.compiler.gsan import tiles
from tritonkit.compiler.gsan.address_diagnostics import build_address_finding, find_nearest_argument
from tritonkit.compiler.gsan.alignment import get_alignment_analysis
from tritonkit.compiler.gsan.checks.interface import Condition, ModuleCopy, Selection
from tritonkit.compiler.gsan.kernel_info import Site
from tritonkit.compiler.gsan.violations import Violation
from tritonkit.compiler.gsan.widths import VECTOR_BYTES, get_access_widths
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.types import I64

if TYPE_CHECKING:
    from tritonkit.compiler.gsan.launch_info import LaunchInfo


class _Rule(enum.IntEnum):
    MISALIGNED = 0
    NEGATIVE_COORDINATE = 1
    ROW_OVERRUN = 2


def _has_no_negative_coordinate(flow: Flow, access: TileAccess, scalar_arguments: Sequence[int], grid: Grid) -> bool:
    intervals = IntervalAnalysis(flow, scalar_arguments, grid)
    try:
        return all(intervals.get_interval(Element.from_value(coordinate))[0] >= 0 for coordinate in access.coordinates)
    except UnreachableError:
        return True


def _may_break_store_rules(launch_info: LaunchInfo, site: Site) -> bool:
    """Return whether the TMA store `site` may overrun a row or have a negative coordinate in this launch."""
    kernel_info, access = launch_info.kernel_info, site.access
    assert isinstance(access, TileAccess)
    positions = set(site.origins).intersection(get_access_widths(kernel_info).descriptor_positions)
    widths = (launch_info.get_descriptor_geometry(position)[0][-1] for position in positions)
    if site.index in get_alignment_analysis(kernel_info).unaligned_row_stores or any(
        width * access.element_type.itemsize % VECTOR_BYTES for width in widths
    ):
        return True
    prove = functools.partial(_has_no_negative_coordinate, kernel_info.flow, access)
    return not attempt_proof(prove, launch_info.scalar_arguments, launch_info.grid)


def _emit_rules(builder: Builder, access: TileAccess, geometry: tiles.DescriptorGeometry) -> Iterator[Condition]:
    coordinates = [builder.cast("arith.extsi", coordinate, I64) for coordinate in access.coordinates]
    offsets = [builder.arith("muli", *pair) for pair in zip(coordinates, geometry.strides, strict=True)]
    add, bitwise_or = functools.partial(builder.arith, "addi"), functools.partial(builder.arith, "ori")
    tile_address = functools.reduce(add, offsets, geometry.base)
    aligned_values = functools.reduce(bitwise_or, [offsets[-1], *geometry.strides[:-1]], geometry.base)
    is_misaligned = builder.compare("ne", builder.arith("andi", aligned_values, VECTOR_BYTES - 1), 0)
    yield Condition(
        _Rule.MISALIGNED, builder, builder.and_optional(is_misaligned, access.mask), tile_address, may_trap=True
    )
    if access.kind is AccessKind.LOAD:
        return
    yield Condition(
        _Rule.NEGATIVE_COORDINATE,
        builder,
        builder.compare("slt", functools.reduce(bitwise_or, coordinates), 0),
        tile_address,
    )

    row_bytes = builder.arith("muli", geometry.shape[-1], access.element_type.itemsize)
    row_end = add(builder.arith("subi", tile_address, offsets[-1]), row_bytes)
    is_overrun = builder.compare("ne", builder.arith("andi", row_bytes, VECTOR_BYTES - 1), 0)
    tile_end = add(coordinates[-1], access.descriptor.type.shape[-1])
    is_overrun = builder.and_optional(is_overrun, builder.compare("sgt", tile_end, geometry.shape[-1]))
    for coordinate, size in zip(coordinates, geometry.shape, strict=True):
        is_overrun = builder.and_optional(is_overrun, builder.compare("ult", coordinate, size))
    yield Condition(_Rule.ROW_OVERRUN, builder, is_overrun, row_end)


class TmaRuleCheck:
    def select_ops(self, launch_info: LaunchInfo) -> Iterator[Selection]:
        """A store that has shadow probes is always selected, because a proof would add a variant and save little."""
        shadowed_sites = {index for alias_group in launch_info.alias_groups for index in alias_group.site_indices}
        for site in launch_info.kernel_info.sites:
            if not (isinstance(site.access, TileAccess) and site.access.coordinates):
                continue
            if site.index in launch_info.alignment_sites or (
                site.access.kind is not AccessKind.LOAD
                and (site.index in shadowed_sites or _may_break_store_rules(launch_info, site))
            ):
                yield Selection(site.access.op)

    def emit_conditions(self, selection: Selection, copy: ModuleCopy) -> Iterator[Condition]:
        """A transfer that would trap is also suppressed."""
        access = get_access(op := copy.get_op(selection.op))
        assert isinstance(access, TileAccess)
        geometry, builder = copy.descriptors.emit_geometry(access), Builder(op)
        conditions = list(_emit_rules(builder, *tiles.splat_over_rows(builder, access, geometry)))
        yield from conditions
        traps = (condition.is_violated for condition in conditions if condition.rule is not _Rule.ROW_OVERRUN)
        would_trap = functools.reduce(functools.partial(builder.arith, "ori"), traps)
        tiles.suppress_transfer(builder, access, geometry, would_trap)
        if access.row_indices:  # The rows are suppressed one by one, so the column must be valid by itself.
            column = builder.arith("andi", op.operands[2], -(VECTOR_BYTES // access.element_type.itemsize))
            op.operands[2] = column if access.kind is AccessKind.LOAD else builder.arith("maxsi", column, 0)

    def diagnose_violation(
        self, launch_info: LaunchInfo, selection: Selection, rule: int, violation: Violation
    ) -> Finding:
        site = next(site for site in launch_info.kernel_info.sites if site.access.op is selection.op)
        build_finding = functools.partial(build_address_finding, launch_info, site, violation)
        if rule == _Rule.MISALIGNED:
            message = f"a TMA transfer's base, strides and innermost offset must be multiples of {VECTOR_BYTES} bytes"
            return build_finding(Kind.MISALIGNED_ACCESS, message)
        if rule == _Rule.NEGATIVE_COORDINATE:
            message = "a TMA store has a negative coordinate, which traps: only loads are clipped there"
            return build_finding(Kind.OUT_OF_BOUNDS, message)
        address, position = violation.address, find_nearest_argument(launch_info, site, violation.address)
        extent = None if position is None else launch_info.extents[position]
        excess = format_count(-address % VECTOR_BYTES, "byte")
        message = f"a TMA store runs {excess} past the end of each row, to the next multiple of {VECTOR_BYTES}"
        is_in_gap = extent is not None and not extent.contains(address, 1) and address < extent.storage_end
        return build_finding(Kind.OUT_OF_BOUNDS, message, is_in_gap=is_in_gap)
