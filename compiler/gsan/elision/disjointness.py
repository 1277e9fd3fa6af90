"""Proves from a launch's strides that accesses are disjoint, so that thread cells or a whole shadow can be omitted."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tritonkit.compiler.analysis.integer.elements import Element
from tritonkit.compiler.analysis.integer.intervals import IntervalAnalysis
from tritonkit.compiler.analysis.integer.strides import is_tile_access_injective, prove_injection
from tritonkit.compiler.analysis.integer.tracing import attempt_proof, forget_traced
from tritonkit.compiler.analysis.memory_accesses import AccessKind, PointerAccess, TileAccess
from tritonkit.compiler.analysis.partitions import find_partition
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Grid
from tritonkit.compiler.gsan.kernel_info import AliasGroup, KernelInfo
from tritonkit.compiler.gsan.shadow.threads import find_skipped_replicas, find_thread_race_sites, get_pointer_accesses
from tritonkit.compiler.gsan.widths import get_access_widths
from tritonkit.compiler.ir.nodes import Value
from tritonkit.compiler.ir.ops import Trait


class Disjointness(NamedTuple):
    """Whether an alias group's accesses are proved disjoint across the threads of a program, and across programs."""

    across_threads: bool
    across_programs: bool


def _find_single_transfer(kernel_info: KernelInfo, alias_group: AliasGroup) -> tuple[TileAccess, list[Value]] | None:
    """Return the group's only access and its stride parameters, if it is a transfer through a descriptor argument."""
    access, parameters = (
        kernel_info.sites[alias_group.site_indices[0]].access,
        kernel_info.module.kernel.get_body().args,
    )
    if len(alias_group.site_indices) > 1 or not isinstance(access, TileAccess) or not (rank := len(access.coordinates)):
        return None
    descriptor, *other_roots = kernel_info.flow.find_roots(access.descriptor)
    if other_roots or access.row_indices or descriptor not in parameters:
        return None
    return access, parameters[parameters.index(descriptor) + 1 + rank :][:rank]


def _is_transfer_injective(
    kernel_info: KernelInfo, access: TileAccess, strides: list[Value], scalar_arguments: Sequence[int], grid: Grid
) -> bool:
    intervals = IntervalAnalysis(kernel_info.flow, scalar_arguments, grid)
    stride_values = [intervals.get_interval(Element.from_value(stride))[0] for stride in strides]
    return is_tile_access_injective(kernel_info.flow, intervals, access, stride_values, grid)


def _is_converted_between(kernel_info: KernelInfo, load: PointerAccess, write: PointerAccess) -> bool:
    """Return whether a conversion from the layout of `load` to that of `write` always executes between the two.

    The conversion has a barrier if any element changes its warp, and a warp's load is ordered before its later write.
    """
    if load.kind is not AccessKind.LOAD or not load.op.has_trait(Trait.LOAD) or not write.op.parent:
        return False
    if get_access_widths(kernel_info).get_replica_bits(load):
        return False
    layouts = [(access.pointer.type.shape, access.pointer.type.encoding) for access in (load, write)]
    positions = {op: position for position, op in enumerate(kernel_info.module.top.walk())}
    return any(
        [(value.type.shape, value.type.encoding) for value in (*op.operands, op.result)] == layouts
        for op in write.op.parent.ops
        if op.name == "ttg.convert_layout" and positions[load.op] < positions[op] < positions[write.op]
    )


@cache_per_kernel
def _find_layout_conflicts(kernel_info: KernelInfo, alias_group: AliasGroup) -> list[tuple[int, int, bool]]:
    """Return the indices of each two accesses, not both loads, in which different threads hold one tensor index.

    The third item is whether they are ordered within one iteration.
    """
    accesses = list(get_pointer_accesses(kernel_info, alias_group).values())
    owners = [(find_partition(access.op, kernel_info.module), access.pointer.type.encoding) for access in accesses]
    pairs = itertools.combinations(range(len(accesses)), 2) if len(set(owners)) > 1 else ()
    return [
        (a, b, owners[a][0] is owners[b][0] and _is_converted_between(kernel_info, accesses[a], accesses[b]))
        for a, b in pairs
        if owners[a] != owners[b] and {accesses[a].kind, accesses[b].kind} != {AccessKind.LOAD}
    ]


def prove_disjointness(
    kernel_info: KernelInfo, alias_group: AliasGroup, scalar_arguments: tuple[int, ...], grid: Grid
) -> Disjointness:
    """Return what can be proved about `alias_group` in a launch with `scalar_arguments` and `grid`."""
    if transfer := _find_single_transfer(kernel_info, alias_group):
        prove_transfer = functools.partial(_is_transfer_injective, kernel_info, *transfer)
        return Disjointness(True, attempt_proof(prove_transfer, scalar_arguments, grid))
    accesses = list(get_pointer_accesses(kernel_info, alias_group).values())

    def prove_in_grid(scalar_arguments: Sequence[int], grid: Grid) -> bool:
        intervals = IntervalAnalysis(kernel_info.flow, scalar_arguments, grid)
        return bool(prove_injection(kernel_info.flow, intervals, accesses, grid))

    def prove_in_program(scalar_arguments: Sequence[int], grid: Grid) -> bool:
        intervals = IntervalAnalysis(kernel_info.flow, scalar_arguments, grid)
        injection = prove_injection(kernel_info.flow, intervals, accesses)
        return injection is not None and all(
            (is_ordered and not injection.may_repeat) or injection.offsets[first] != injection.offsets[second]
            for first, second, is_ordered in _find_layout_conflicts(kernel_info, alias_group)
        )

    is_complete = len(accesses) == len(alias_group.site_indices)
    across_programs = is_complete and attempt_proof(prove_in_grid, scalar_arguments, grid)
    across_threads = not find_thread_race_sites(kernel_info, alias_group) or (
        find_skipped_replicas(kernel_info, alias_group)[1]
        and (
            (across_programs and not _find_layout_conflicts(kernel_info, alias_group))
            or prove_in_program(forget_traced(scalar_arguments), forget_traced(grid))
            or attempt_proof(prove_in_program, scalar_arguments, grid)
        )
    )
    return Disjointness(across_threads, across_programs)
