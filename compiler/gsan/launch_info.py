"""The analysis of one launch: which sites need which checks, given its grid and arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from tritonkit.compiler.analysis.integer.guarded_cache import GeneralCache
from tritonkit.compiler.analysis.integer.tracing import call_untraced
from tritonkit.compiler.analysis.memory_accesses import PointerAccess
from tritonkit.compiler.compat.arguments import get_base_tensor
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Grid, Launch
from tritonkit.compiler.findings.records import Access, UncheckedItem
from tritonkit.compiler.gsan import im2col
from tritonkit.compiler.gsan.alignment import get_alignment_analysis
from tritonkit.compiler.gsan.checks.registry import CheckedOp, index_assumed_ops, select_checked_ops
from tritonkit.compiler.gsan.elision import disjointness
from tritonkit.compiler.gsan.kernel_info import AliasGroup, KernelInfo
from tritonkit.compiler.gsan.launch_values import LaunchValues, read_launch_values
from tritonkit.compiler.gsan.options import Options
from tritonkit.compiler.gsan.overflow.sites import WRAP_PERIOD, find_address_arithmetic, is_narrow
from tritonkit.compiler.gsan.padding import has_padding, is_padding_private
from tritonkit.compiler.gsan.partition_overlaps import find_partitioned_sites
from tritonkit.compiler.gsan.shadow import cells
from tritonkit.compiler.gsan.stored_analyses import create_general_cache
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.runtime.tensor_extents import Extent, compute_extent, find_overlapping_spans


@cache_per_kernel
def _find_widened_sites(kernel_info: KernelInfo, huge_arguments: frozenset[int]) -> tuple[int, ...]:
    """Return the sites at which a wrapped offset can stay in bounds. `huge_arguments` span 2**32 elements or more."""
    return tuple(
        site.index
        for site in kernel_info.sites
        if isinstance(site.access, PointerAccess)
        and (values := find_address_arithmetic(kernel_info.flow, site.access.pointer))
        if site.has_unknown_provenance or not huge_arguments.isdisjoint(site.origins) or any(map(is_narrow, values))
    )


@cache_per_kernel
def _find_reading_sites(kernel_info: KernelInfo, positions: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(site.index for site in kernel_info.sites if site.is_read and set(site.origins) & set(positions))


@dataclass(eq=False)
class RequirementsKey:
    """Hashed by identity, which is fast. Its `repr` is equal in every process."""

    requirements: Hashable


@cache_per_kernel
def _intern_requirements(kernel_info: KernelInfo, *requirements: Hashable) -> RequirementsKey:
    return RequirementsKey(requirements)


class _Requirements(NamedTuple):
    """The attributes of a `LaunchInfo` that its analysis computes."""

    alias_groups: tuple[AliasGroup, ...]
    thread_disjoint_groups: tuple[AliasGroup, ...]
    widened_sites: tuple[int, ...]
    alignment_sites: tuple[int, ...]
    partitioned_sites: tuple[int, ...]
    checked_ops: tuple[CheckedOp, ...]


type _Analysis = tuple[_Requirements, list[UncheckedItem]]


@cache_per_kernel
def _get_general_cache(kernel_info: KernelInfo, options: Options) -> GeneralCache[_Analysis]:
    """An unchecked item is not stored: it may name a source file, and an equal kernel may be in another one."""
    key = "requirements", options, index_assumed_ops(kernel_info.kernel)
    return create_general_cache(kernel_info, key, lambda analysis: not analysis[1])


class LaunchInfo:
    """The grid, argument extents and required checks of a launch.

    It references no tensor, so it can outlive an asynchronous launch. If `values` has traced integers, the required
    checks hold for all values that satisfy the trace, and `with_values` gives the `LaunchInfo` of each.
    """

    def __init__(self, kernel_info: KernelInfo, parameter_names: list[str], values: LaunchValues, options: Options):
        self.kernel_info, self.parameter_names, self.values = kernel_info, parameter_names, values
        self.poison_sites: tuple[int, ...] = ()  # The sites that may read uninitialized memory.
        self.private_padding: tuple[int, ...] = ()  # Positions of the arguments with private padding.
        self.prepared_launches: dict[Hashable, Any] | None = None  # The backend's cache, if this launch repeats.
        self.unchecked_items: list[UncheckedItem]
        (requirements, self.unchecked_items), _ = _get_general_cache(kernel_info, options).get(
            values, lambda traced_values: (self.with_values(traced_values)._analyze(options), ())
        )
        self.alias_groups = requirements.alias_groups
        self.thread_disjoint_groups = requirements.thread_disjoint_groups
        """The alias groups in which no two threads of a program access the same byte."""
        self.widened_sites = requirements.widened_sites
        """The sites at which a wrapped offset can stay inside the tensor."""
        self.alignment_sites = requirements.alignment_sites
        """The sites that need a run-time alignment check."""
        self.partitioned_sites = requirements.partitioned_sites
        """The stores that are tested for an overlap with another partition's. They always have a shadow."""
        self.checked_ops = requirements.checked_ops
        self.requirements_key = _intern_requirements(kernel_info, options, requirements)
        """One object for the kernel's launches that have equal options and checks, apart from `poison_sites`."""

    def _analyze(self, options: Options) -> _Analysis:
        """Compute the requirements. Each is also set as an attribute, since the later ones depend on it."""
        kernel_info, self.unchecked_items = self.kernel_info, []
        for op in kernel_info.opaque_ops:
            self._add_unchecked_item(
                f"{op.name} at {kernel_info.format_location(op)} may access memory without a check"
            )
        extents = self.extents
        for position, extent in extents.items():
            if not extent.lattice.is_exact:
                name = self.parameter_names[position]
                self._add_unchecked_item(f"bounds: the dimensions of {name} interleave, so its gaps are not checked")
        for reason in im2col.iter_unchecked_reasons(self):
            self._add_unchecked_item(reason)
        self.partitioned_sites = find_partitioned_sites(kernel_info)
        shadowed_groups = self._select_alias_groups(options)
        self.alias_groups = tuple(shadowed_groups)
        self.thread_disjoint_groups = tuple(group for group, proof in shadowed_groups.items() if proof.across_threads)
        huge_arguments = frozenset(
            position
            for position, extent in extents.items()
            if extent.end - extent.start >= WRAP_PERIOD * extent.itemsize
        )
        self.widened_sites = _find_widened_sites(kernel_info, huge_arguments)
        self.alignment_sites = get_alignment_analysis(kernel_info).find_unproven_sites(extents, self.scalar_arguments)
        checked_ops = select_checked_ops(self, check_values=options.check_values)
        groups, sites = (self.alias_groups, self.thread_disjoint_groups), (self.widened_sites, self.alignment_sites)
        return _Requirements(*groups, *sites, self.partitioned_sites, checked_ops), self.unchecked_items

    @classmethod
    def from_launch(cls, launch: Launch, options: Options) -> Self:
        arguments = launch.kernel.signature.flatten_arguments(launch.args)
        kernel_info, values, _ = read_launch_values(launch, arguments)
        return cls(kernel_info, launch.kernel.get_parameter_names(launch.args), values, options)

    @property
    def grid(self) -> Grid:
        return self.values[0]

    @functools.cached_property
    def extents(self) -> dict[int, Extent]:
        """The extent of each argument that the kernel accesses, by position."""
        return {position: compute_extent(self.values[1][position]) for position in self.kernel_info.accessed_arguments}

    @functools.cached_property
    def scalar_arguments(self) -> tuple[int, ...]:
        """The value of each integer parameter, and 0 for each other one."""
        return tuple(0 if value is None or isinstance(value, tuple) else value for value in self.values[1])

    def get_descriptor_geometry(self, position: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the shape and the strides of the descriptor argument at `position`."""
        rank = self.parameter_names.count(self.parameter_names[position]) // 2
        fields = self.scalar_arguments[position + 1 :]
        return fields[:rank], fields[rank : 2 * rank]

    def _add_unchecked_item(self, reason: str) -> None:
        self.unchecked_items.append(self.build_unchecked_item(reason))

    def _select_alias_groups(self, options: Options) -> dict[AliasGroup, disjointness.Disjointness]:
        """Return the alias groups that get a shadow. If a shadow limit is exceeded, add an unchecked item instead."""
        spans = ((extent.start, extent.end, position) for position, extent in self.extents.items())
        pairs = call_untraced(find_overlapping_spans, *spans)
        groups = {
            group: proof
            for group in self.kernel_info.get_alias_groups(pairs, options.shadow_read_only)
            if not (all(proof := self.prove_disjointness(group)) and options.prove_disjointness)
            or not set(self.partitioned_sites).isdisjoint(group.site_indices)
        }
        if groups and math.prod(self.grid) > cells.MAX_PROGRAMS:
            self._add_unchecked_item(f"races: the limit is {cells.MAX_PROGRAMS:,} programs; use a smaller grid")
            return {}
        if groups and len(self.kernel_info.sites) > cells.MAX_SITES:
            self._add_unchecked_item(f"races: the limit is {cells.MAX_SITES:,} loads and stores; unroll less")
            return {}
        return groups

    def prove_disjointness(self, alias_group: AliasGroup) -> disjointness.Disjointness:
        return disjointness.prove_disjointness(self.kernel_info, alias_group, self.scalar_arguments, self.grid)

    def with_values(self, values: LaunchValues) -> LaunchInfo:
        """Return the `LaunchInfo` of a launch with `values`, which must require the same checks."""
        duplicate = object.__new__(LaunchInfo)  # This is five times as fast as `copy.copy`.
        duplicate.__dict__ = attributes = self.__dict__ | {"values": values, "prepared_launches": None}
        attributes.pop("extents", None)
        attributes.pop("scalar_arguments", None)
        return duplicate

    def with_poisoned_arguments(self, positions: Collection[int]) -> LaunchInfo:
        """Return a copy whose `poison_sites` are the sites that read the arguments at `positions`."""
        duplicate = self.with_values(self.values)
        duplicate.poison_sites = _find_reading_sites(self.kernel_info, tuple(positions))
        return duplicate

    def find_padded_outputs(self) -> list[int]:
        """Return the positions of the written arguments that have padding."""
        return [position for position in self.kernel_info.writing_sites if has_padding(self.extents[position])]

    def with_private_padding(
        self, positions: Sequence[int], arguments: Sequence[Any], shared_cache: set[Hashable]
    ) -> LaunchInfo:
        """Return a copy whose `private_padding` has those of `positions` whose padding is private.

        The result depends on which other tensors are alive, so this must be called during the launch.
        """
        tensors = ((position, get_base_tensor(arguments[position])) for position in positions)
        duplicate = self.with_values(self.values)
        duplicate.private_padding = tuple(
            position
            for position, view in tensors
            if view is not None and is_padding_private(view, (self.kernel_info, position), shared_cache)
        )
        return duplicate

    def build_unchecked_item(self, reason: str) -> UncheckedItem:
        return UncheckedItem(self.kernel_info.kernel.name, reason)

    def get_program_id(self, program_index: int) -> Grid:
        width, height, _ = self.grid
        return program_index % width, program_index // width % height, program_index // (width * height)

    def describe_access(
        self, op: Op, action: str, program: int | None = None, position: int | None = None, address: int | None = None
    ) -> Access:
        """Return the `Access` record of `op`, for linear index `program` and the argument at `position`."""
        file, line = self.kernel_info.kernel.get_source_line(op) or (None, None)
        return Access(
            file,
            line,
            action,
            None if program is None else self.get_program_id(program),
            None if position is None else self.parameter_names[position],
            None if position is None or address is None else self.extents[position].get_element_index(address),
        )
