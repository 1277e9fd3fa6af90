"""Checks TMA im2col loads on the host. They get no probe.

The hardware clips such a load to its descriptor's shape. It is therefore correct if that shape lies in its tensor, and
the launch writes none of that tensor.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tritonkit.compiler.analysis.integer.tracing import call_untraced
from tritonkit.compiler.analysis.memory_accesses import AccessKind
from tritonkit.compiler.runtime.tensor_extents import Extent, count_span_elements, find_overlapping_spans

if TYPE_CHECKING:
    from tritonkit.compiler.gsan.launch_info import LaunchInfo


def _contains_descriptor(extent: Extent, shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    if count_span_elements(shape, strides) * extent.itemsize > extent.end - extent.start:
        return False
    if strides == tuple(extent.strides):
        return all(size <= limit for size, limit in zip(shape, extent.shape, strict=True))
    return count_span_elements(extent.shape, extent.strides) == math.prod(extent.shape)  # The tensor has no gaps.


def iter_unchecked_reasons(launch_info: LaunchInfo) -> Iterator[str]:
    """Yield a reason for each argument of an im2col load that is not proved to be in bounds and free of races."""
    kernel_info, extents = launch_info.kernel_info, launch_info.extents
    for position in sorted({origin for site in kernel_info.im2col_sites for origin in site.origins}):
        name, extent = launch_info.parameter_names[position], extents[position]
        if not _contains_descriptor(extent, *launch_info.get_descriptor_geometry(position)):
            yield f"bounds: the im2col descriptor {name} covers bytes outside its tensor"
        if any(
            site.has_unknown_provenance and site.access.kind is not AccessKind.LOAD for site in kernel_info.sites
        ) or any(
            call_untraced(find_overlapping_spans, (*extent[:2], position), (*extents[written][:2], written))
            for written in kernel_info.writing_sites
        ):
            yield f"races: the launch may write the tensor of the im2col descriptor {name}"
