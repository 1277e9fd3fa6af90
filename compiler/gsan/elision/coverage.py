"""Proves that a launch writes every byte of a storage, which then needs no search for poison and no poison probe."""

from __future__ import annotations

import functools

from tritonkit.compiler.analysis.integer.guarded_cache import GeneralCache, GuardedCache
from tritonkit.compiler.analysis.integer.intervals import IntervalAnalysis
from tritonkit.compiler.analysis.integer.strides import is_surjective
from tritonkit.compiler.analysis.integer.tracing import attempt_proof
from tritonkit.compiler.analysis.memory_accesses import AccessKind, PointerAccess
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Grid
from tritonkit.compiler.gsan.kernel_info import KernelInfo
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.launch_values import LaunchValues
from tritonkit.compiler.gsan.stored_analyses import create_general_cache


@cache_per_kernel
def _get_coverage_cache(kernel_info: KernelInfo, position: int) -> GuardedCache[bool]:
    return GuardedCache(has_general_cache=True)


@cache_per_kernel
def _get_general_cache(kernel_info: KernelInfo, position: int) -> GeneralCache[bool]:
    return create_general_cache(kernel_info, ("coverage", position))


def _has_surjective_store(
    kernel_info: KernelInfo, position: int, scalar_arguments: tuple[int, ...], grid: Grid, size: int
) -> bool:
    intervals = IntervalAnalysis(kernel_info.flow, scalar_arguments, grid)
    return any(
        isinstance(site.access, PointerAccess) and is_surjective(kernel_info.flow, intervals, site.access, grid, size)
        for site in kernel_info.sites
        if site.origins == (position,) and site.access.kind is AccessKind.STORE
    )


def _prove_coverage(launch_info: LaunchInfo, position: int, values: LaunchValues) -> tuple[bool, tuple[()]]:
    traced_info = launch_info.with_values(values)
    extent = traced_info.extents[position]
    if extent.start != extent.storage_start or extent.end != extent.storage_end:
        return False, ()
    prove = functools.partial(_has_surjective_store, launch_info.kernel_info, position)
    return attempt_proof(prove, traced_info.scalar_arguments, traced_info.grid, extent.end - extent.start), ()


def writes_whole_storage(launch_info: LaunchInfo, position: int) -> bool:
    """Return True only if the launch stores to every byte of the storage of the argument at `position`."""
    cache, values = _get_coverage_cache(launch_info.kernel_info, position), launch_info.values
    if not (entry := cache.find(values)):
        prove = functools.partial(_prove_coverage, launch_info, position)
        general_cache = _get_general_cache(launch_info.kernel_info, position)
        entry = cache.add(values, functools.partial(general_cache.get, function=prove))
    return entry[0]
