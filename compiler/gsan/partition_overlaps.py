"""Tests the stores that ConSan assumes not to overlap those of another partition, since their addresses depend on data.

The shadow cell of a granule names the site of an earlier store, and so its partition. Barriers may order two stores
that overlap, and only ConSan's replay can tell, so an overlap is an unchecked item and not a finding.
"""

import itertools

from tritonkit.compiler.analysis.partitions import find_partition
from tritonkit.compiler.gsan.checks.control_overflow import list_assumed_ops
from tritonkit.compiler.gsan.kernel_info import KernelInfo

PARTITION_OVERLAP_REASON = (
    "races inside a program: two partitions stored to the same bytes, which barriers may order: "
    "repeat the launch outside a CUDA graph"
)


def find_partitioned_sites(kernel_info: KernelInfo) -> tuple[int, ...]:
    """Return the indices of the sites whose probes test for an overlap."""
    assumed_ops = list_assumed_ops(kernel_info.kernel)
    return tuple(site.index for site in kernel_info.sites if site.access.op in assumed_ops)


def get_partition_sites(kernel_info: KernelInfo, site_index: int) -> range:
    """Return the indices of the consecutive sites around `site_index` that are in its partition."""
    runs = itertools.groupby(kernel_info.sites, lambda site: find_partition(site.access.op, kernel_info.module))
    index_lists = ([site.index for site in run] for _, run in runs)
    return next(range(indices[0], indices[-1] + 1) for indices in index_lists if site_index in indices)
