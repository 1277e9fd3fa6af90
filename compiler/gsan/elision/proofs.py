"""Proves accesses in bounds for a launch, to omit their bounds probes. Probes cost run time and compile time."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from tritonkit.compiler.analysis.integer.intervals import IntervalAnalysis
from tritonkit.compiler.analysis.integer.tracing import attempt_proof, get_present_value
from tritonkit.compiler.analysis.memory_accesses import PointerAccess
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Grid
from tritonkit.compiler.gsan.kernel_info import KernelInfo, Site
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.runtime.tensor_extents import Extent

_LARGE_KERNEL_SITE_COUNT = 64  # Above this, compile time makes every probe costly.
_MAX_RETRIED_SITES = 8  # The unproved sites whose failures become soft conditions.


class BoundsProver:
    def __init__(self, kernel_info: KernelInfo) -> None:
        self._kernel_info, self._is_large_kernel = kernel_info, len(kernel_info.sites) > _LARGE_KERNEL_SITE_COUNT
        sites = [site for site in kernel_info.sites if isinstance(site.access, PointerAccess)]
        self._provable_sites = tuple(
            site for site in sites if len(site.origins) == 1 and not site.has_unknown_provenance
        )
        self._costly_sites = tuple(
            site
            for site in self._provable_sites
            if self._is_large_kernel
            or kernel_info.sync_sites  # A probe in a critical section delays every program that waits.
            or any(ancestor.has_trait(Trait.FOR) for ancestor in site.access.op.iter_ancestors())
        )
        self._should_try_all_sites = len(self._provable_sites) == len(sites)

    def find_in_bounds_sites(self, launch_info: LaunchInfo) -> tuple[int, ...]:
        """Return the indices of the sites whose bounds probes are omitted.

        These are all pointer accesses if the kernel then needs no probe of its memory, and otherwise only those with
        the costliest probes, since proving more would multiply the variants.
        """
        should_try_all = self._should_try_all_sites and not (launch_info.alias_groups or launch_info.poison_sites)
        values = launch_info.scalar_arguments, launch_info.grid
        # Only the sites that are proved for the present values add conditions to the launch's guard.
        present_extents = {position: get_present_value(extent) for position, extent in launch_info.extents.items()}
        candidates = self._provable_sites if should_try_all else self._costly_sites
        sites = self._prove_sites(candidates, present_extents, *get_present_value(values))
        if len(sites) < len(self._provable_sites):
            for site in [site for site in candidates if site not in sites][:_MAX_RETRIED_SITES]:
                attempt_proof(functools.partial(self._is_in_bounds, site, launch_info.extents), *values)
            sites = [site for site in sites if site in self._costly_sites]
        indices = {site.index for site in self._prove_sites(sites, launch_info.extents, *values)}
        # A wrapped offset may stay inside a huge tensor, where only a probe detects it.
        return tuple(sorted(indices.difference(launch_info.widened_sites, launch_info.alignment_sites)))

    def _is_in_bounds(self, site: Site, *arguments: Any) -> bool:
        return bool(self._prove_sites([site], *arguments))

    def _prove_sites(
        self, sites: Sequence[Site], extents: Mapping[int, Extent], scalar_arguments: Sequence[int], grid: Grid
    ) -> list[Site]:
        """Return those of `sites` that are provably in bounds."""
        intervals = IntervalAnalysis(self._kernel_info.flow, scalar_arguments, grid)
        return [
            site
            for site in sites
            if isinstance(site.access, PointerAccess)
            and (extent := extents[site.origins[0]])
            and intervals.is_in_bounds(site.access, extent.end - extent.start, extent.lattice)
        ]


get_bounds_prover = cache_per_kernel(BoundsProver)
