"""Diagnostics for out-of-bounds and misaligned addresses."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tritonkit.compiler.analysis.memory_accesses import AccessKind
from tritonkit.compiler.findings.records import Finding, Kind, Severity
from tritonkit.compiler.findings.text import format_count
from tritonkit.compiler.gsan.alignment import get_required_alignment
from tritonkit.compiler.gsan.kernel_info import KernelInfo, Site
from tritonkit.compiler.gsan.violations import Violation, ViolationKind
from tritonkit.compiler.gsan.widths import get_access_widths
from tritonkit.compiler.runtime.tensor_extents import Extent, count_span_elements

if TYPE_CHECKING:
    from tritonkit.compiler.gsan.launch_info import LaunchInfo


def _describe_misalignment(kernel_info: KernelInfo, site: Site, address: int) -> str:
    itemsize = site.access.element_type.itemsize
    alignment = get_required_alignment(kernel_info, get_access_widths(kernel_info), site)
    message = f"{site.access.kind} of {alignment} bytes is misaligned: address % {alignment} is {address % alignment}"
    return message + ": the kernel was compiled for an alignment that does not hold" * (address % itemsize == 0)


def _describe_out_of_bounds_access(site: Site, name: str, extent: Extent, address: int) -> str:
    action, itemsize, shape = site.access.kind, site.access.element_type.itemsize, list(extent.shape)
    if 0 in shape:
        return f"{action} of {name}, which is empty"
    is_truncated = extent.end - extent.start < count_span_elements(extent.shape, extent.strides) * extent.itemsize
    if is_truncated and (address + itemsize > extent.end or extent.start == extent.end):
        storage_size = format_count(extent.storage_end - extent.storage_start, "byte")
        return f"{action} of {name}, which has shape {shape} but a storage of only {storage_size}"
    layout_hint = f" and strides {list(extent.strides)}: use its strides, or call .contiguous()"
    if extent.start <= address <= extent.end - itemsize:
        return f"{action} reaches a gap of {name}, which has shape {shape}{layout_hint}"
    is_expanded = any(size > 1 and not stride for size, stride in zip(shape, extent.strides, strict=True))
    is_before = address < extent.start
    distance = format_count(extent.start - address if is_before else address + itemsize - extent.end, "byte")
    side = "before the start" if is_before else "past the end"
    return f"{action} reaches {distance} {side} of {name}, which has shape {shape}{layout_hint * is_expanded}"


def _is_write_only(kernel_info: KernelInfo, site: Site) -> bool:
    """Return whether `site` is a store, or an atomic whose result is unused."""
    return site.access.kind is not AccessKind.LOAD and not any(map(kernel_info.flow.users.get, site.access.op.results))


def find_nearest_argument(launch_info: LaunchInfo, site: Site, address: int) -> int | None:
    """Return the position of the origin of `site` that is nearest to `address`, or None if its origin is unknown."""

    def get_distance(position: int) -> int:
        return max(launch_info.extents[position].start - address, address + 1 - launch_info.extents[position].end, 0)

    return None if site.has_unknown_provenance else min(site.origins, key=get_distance)


def build_address_finding(
    launch_info: LaunchInfo, site: Site, violation: Violation, kind: Kind, message: str, *, is_in_gap: bool = False
) -> Finding:
    """Return an error that names the argument nearest to the address of `violation`.

    `is_in_gap` means that the address is outside that argument's view, but inside its storage. A write there is only a
    warning if the gap is private padding (see `padding.py`).
    """
    kernel_info, severity = launch_info.kernel_info, Severity.ERROR
    position = find_nearest_argument(launch_info, site, violation.address)
    is_private = set(site.origins) <= set(launch_info.private_padding)
    if is_in_gap and position is not None and is_private and _is_write_only(kernel_info, site):
        severity, name = Severity.WARNING, launch_info.parameter_names[position]
        message = f"{site.access.kind} to the padding of {name}, which no other tensor can reach"
    access = launch_info.describe_access(
        site.access.op, str(site.access.kind), violation.program, position, violation.address
    )
    return Finding(kind, severity, kernel_info.kernel.name, message, (access,), violation.occurrence_count)


def diagnose_address(launch_info: LaunchInfo, site: Site, violation: Violation) -> Finding:
    """Return the finding for a bounds or alignment `violation`."""
    address = violation.address
    if violation.kind is ViolationKind.MISALIGNED:
        message = _describe_misalignment(launch_info.kernel_info, site, address)
        return build_address_finding(launch_info, site, violation, Kind.MISALIGNED_ACCESS, message)
    if (position := find_nearest_argument(launch_info, site, address)) is None:
        message = f"{site.access.kind} at {address:#x}, which is outside every live allocation"
    else:
        name = launch_info.parameter_names[position]
        message = _describe_out_of_bounds_access(site, name, launch_info.extents[position], address)
    is_in_gap = violation.kind is ViolationKind.OUTSIDE_VIEW
    return build_address_finding(launch_info, site, violation, Kind.OUT_OF_BOUNDS, message, is_in_gap=is_in_gap)
