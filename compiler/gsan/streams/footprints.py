"""Footprints: the bytes that a launch or a torch operation may access, derived from its arguments."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tritonkit.compiler.analysis.integer.intervals import IntervalAnalysis
from tritonkit.compiler.analysis.memory_accesses import AccessKind, PointerAccess
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Grid
from tritonkit.compiler.compat.launch_context import LaunchContext
from tritonkit.compiler.findings.records import Access
from tritonkit.compiler.gsan.kernel_info import KernelInfo, Site
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.runtime.tensor_extents import Extent

_MAX_OVERLAP_WORK = 100_000  # The `max_work` of `np.shares_memory`: candidate solutions tried for two strided views.


class Footprint(NamedTuple):
    """The elements of `view` in the address range [`start`, `end`)."""

    view: Extent
    start: int
    end: int
    is_dense: bool  # There are at least as many accesses as elements in the range, so all count as accessed.
    action: AccessKind
    access: Access
    pattern: object = None  # Equal for the same site with the same arguments, unless addresses come from memory.
    is_certain: bool = True  # False if the access may not execute.


class TorchUse(NamedTuple):
    """A torch operation's access to one tensor. An opaque operation may or may not perform it."""

    view: Extent
    action: AccessKind
    access: Access
    is_opaque: bool
    launch_info: None = None

    def get_footprints(self) -> Iterator[Footprint]:
        yield Footprint(self.view, *self.view[:2], True, self.action, self.access, is_certain=not self.is_opaque)


@cache_per_kernel
def _compute_site_coverage(
    kernel_info: KernelInfo, site: Site, scalar_arguments: tuple[int, ...], grid: Grid
) -> tuple[tuple[int, int] | None, float]:
    """Return the first and last byte offsets that `site` may access, and an upper bound on its element count."""
    intervals, access = IntervalAnalysis(kernel_info.flow, scalar_arguments, grid), site.access
    block_type = access.pointer.type if isinstance(access, PointerAccess) else access.block_type
    access_count = math.prod(grid) * intervals.get_execution_count(access.op) * block_type.element_count
    return intervals.get_offset_range(access) if isinstance(access, PointerAccess) else (0, 1 << 62), access_count


class LaunchUse(NamedTuple):
    """A launch's accesses, at `sites`, to the argument at `position`."""

    launch_info: LaunchInfo
    position: int
    sites: tuple[Site, ...]
    is_certain: bool = True
    context: LaunchContext | None = None

    @property
    def view(self) -> Extent:
        return self.launch_info.extents[self.position]

    def get_footprints(self) -> Iterator[Footprint]:
        launch_info, view = self.launch_info, self.view
        for site in self.sites:
            offsets, access_count = _compute_site_coverage(
                launch_info.kernel_info, site, launch_info.scalar_arguments, launch_info.grid
            )
            if offsets and access_count:
                start = max(view.start + offsets[0], view.start)
                end = min(view.start + offsets[1] + view.itemsize, view.end)
                range_element_count = (end - start) / max(view.end - view.start, 1) * math.prod(view.shape)
                action = site.access.kind
                access = launch_info.describe_access(site.access.op, str(action), position=self.position)
                is_bounded = -(1 << 31) < offsets[0] <= offsets[1] < 1 << 61
                pattern = (site, launch_info.scalar_arguments, launch_info.grid, view) if is_bounded else None
                is_dense = range_element_count <= access_count < math.inf
                yield Footprint(view, start, end, is_dense, action, access, pattern, self.is_certain)


class MergedUse(NamedTuple):
    """Several uses merged into one address range. Only `view.start` and `view.end` are meaningful."""

    view: Extent
    launch_info: LaunchInfo | None  # One of the merged launches, if there is any.


Use = LaunchUse | TorchUse | MergedUse


def merge_uses(first: Use, second: Use) -> MergedUse:
    start, end = min(first.view.start, second.view.start), max(first.view.end, second.view.end)
    return MergedUse(first.view._replace(start=start, end=end), second.launch_info or first.launch_info)


def _to_array(view: Extent) -> np.ndarray:
    """Return an array with the addresses of `view`, for `np.shares_memory`. It must never be read."""
    strides = tuple(stride * view.itemsize for stride in view.strides)
    interface = {
        "shape": tuple(view.shape),
        "strides": strides,
        "typestr": f"V{view.itemsize}",
        "data": (view.start, True),
    }
    return np.asarray(type("View", (), {"__array_interface__": interface | {"version": 3}})())


def check_conflict(first: Footprint, second: Footprint) -> bool | None:
    """Return whether the footprints share a byte and their access kinds conflict, or None if that is inconclusive."""
    if first.action is second.action is not AccessKind.STORE:
        return False
    if max(first.start, second.start) >= min(first.end, second.end):
        return False
    shares_memory = None
    with contextlib.suppress(np.exceptions.TooHardError):
        shares_memory = np.shares_memory(_to_array(first.view), _to_array(second.view), max_work=_MAX_OVERLAP_WORK)
    if not shares_memory:
        return shares_memory
    if not (first.is_certain and second.is_certain):
        return None
    is_covered = any(
        a.is_dense and (b.is_dense or (a.start <= b.start and b.end <= a.end))
        for a, b in ((first, second), (second, first))
    )
    return True if is_covered or (first.pattern and first.pattern == second.pattern) else None
