"""Static information about a kernel's global memory accesses.

A *site* is one op that accesses global memory. An *origin* is the position of a kernel argument that a site may
address. An *alias group* is a set of arguments whose accesses may overlap, and that therefore share one shadow.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.memory_accesses import (
    Access,
    AccessKind,
    PointerAccess,
    TileAccess,
    find_accesses,
    find_opaque_ops,
    is_im2col_load,
)
from tritonkit.compiler.analysis.pointer_provenance import UNKNOWN_ORIGIN, compute_pointer_origins, get_access_origins
from tritonkit.compiler.analysis.spin_loops import PollKind, SpinLoops
from tritonkit.compiler.analysis.synchronization import (
    find_acquire_ops,
    find_ordering_assembly,
    find_stores_pending_at_release,
    find_unreleased_stores,
    is_block_scoped,
    is_polling_op,
    is_release_op,
)
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.gsan.redundant_loads import is_redundant_load
from tritonkit.compiler.gsan.shadow import cells
from tritonkit.compiler.happens_before.release_acquire import RecordKind
from tritonkit.compiler.ir.nodes import Module, Op, Value
from tritonkit.compiler.ir.ops import Trait, TransferOp

_RMW_EXCHANGE = 10  # The `atomic_rmw_op` value of an exchange.


@dataclass(frozen=True, eq=False)
class Site:
    index: int
    access: Access
    origins: tuple[int, ...]  # Positions of the arguments that it may address, or only UNKNOWN_ORIGIN.
    poll_kind: PollKind | None

    @property
    def thread_action(self) -> AccessKind:
        """The access kind in a race between the threads of one program."""
        return AccessKind.ATOMIC if self.poll_kind is PollKind.ATOMIC_READ else self.access.kind

    @property
    def is_block_scoped_write(self) -> bool:
        return is_block_scoped(self.access.op) and self.access.op.name != "tt.atomic_load"

    @property
    def grid_action(self) -> AccessKind:
        """The access kind in a race between programs. A block-scoped atomic is not atomic there."""
        if is_block_scoped(self.access.op):
            return AccessKind.STORE if self.is_block_scoped_write else AccessKind.LOAD
        return self.thread_action

    @property
    def has_unknown_provenance(self) -> bool:
        return self.origins == (UNKNOWN_ORIGIN,)

    @property
    def is_read(self) -> bool:
        op = self.access.op
        overwrites = op.name == "tt.atomic_store" or op.get_integer("atomic_rmw_op") == _RMW_EXCHANGE
        return self.access.kind is not AccessKind.STORE and not overwrites


@dataclass(frozen=True)
class AliasGroup:
    """Arguments whose accesses may overlap, and that share one shadow."""

    members: tuple[int, ...]  # Argument positions, and possibly UNKNOWN_ORIGIN.
    entries: tuple[tuple[int, int], ...]  # (site index, constant entry bits) for each site that updates the shadow.
    has_secondary_accessors: bool
    site_indices: tuple[int, ...]  # Includes the redundant loads, and those recorded by a store's entry.

    @property
    def has_unknown_provenance(self) -> bool:
        return UNKNOWN_ORIGIN in self.members


def _may_race(sites: Iterable[Site], others: Iterable[Site]) -> bool:
    actions = {site.grid_action for site in others}
    return any(actions - {site.grid_action} or AccessKind.STORE in actions for site in sites)


class KernelInfo:
    """The sites and synchronization of `module`, which is the module of `kernel` or a copy to be instrumented.

    `raw_pointer_positions` are the pointer arguments passed as an address, with no tensor to give their bounds.
    """

    def __init__(self, kernel: Kernel, module: Module, raw_pointer_positions: frozenset[int] = frozenset()) -> None:
        self.kernel, self.module, self.raw_pointer_positions = kernel, module, raw_pointer_positions
        self.flow = Flow(module)
        pointer_origins = compute_pointer_origins(self.flow)
        self.sites: list[Site] = []
        self.opaque_ops = find_opaque_ops(module)
        spin_loops = SpinLoops(self.flow)
        self.unbounded_spin_loops, poll_kinds = spin_loops.unbounded_loops, spin_loops.classify_polls()
        self.may_time_out = bool(self.unbounded_spin_loops) or any(
            op.name == "tt.atomic_poll" for op in module.top.walk()
        )
        for access in find_accesses(module):
            origins = get_access_origins(self.flow, pointer_origins, access)
            if origins is None:
                self.opaque_ops.append(access.op)
            else:
                is_known = origins and not origins & {UNKNOWN_ORIGIN, *raw_pointer_positions}
                positions = tuple(sorted(origins)) if is_known else (UNKNOWN_ORIGIN,)
                self.sites.append(Site(len(self.sites), access, positions, poll_kinds.get(access.op)))
        self.im2col_sites = self._find_im2col_sites()  # They are not in `sites`. See im2col.py.
        for site in self.im2col_sites:
            self.opaque_ops.remove(site.access.op)
        accessed_origins = {origin for site in self.sites + self.im2col_sites for origin in site.origins}
        self.accessed_arguments = sorted(accessed_origins - {UNKNOWN_ORIGIN})
        self.read_arguments = [
            n for n in self.accessed_arguments if any(n in site.origins and site.is_read for site in self.sites)
        ]
        writes = [site for site in self.sites if site.access.kind is not AccessKind.LOAD]
        by_argument = {n: [site.index for site in writes if n in site.origins] for n in self.accessed_arguments}
        self.writing_sites = {position: indices for position, indices in by_argument.items() if indices}
        self.has_unknown_provenance = any(site.has_unknown_provenance for site in self.sites)
        self.get_alias_groups = functools.cache(self._build_alias_groups)
        acquire_ops = find_acquire_ops(module)
        is_warp_specialized = module.has_partitions
        self.opaque_sync_op = find_ordering_assembly(module) or (
            acquire_ops[0] if acquire_ops and is_warp_specialized else None
        )
        """An op that may synchronize programs in a way that GSan cannot track."""
        unreleased = find_unreleased_stores(module) if acquire_ops else []
        self.unreleased_stores = [site.index for site in self.sites if site.access.op in unreleased]
        maybe_unreleased = unreleased + find_stores_pending_at_release(module) if acquire_ops else []
        self.maybe_unreleased_stores = [site.index for site in self.sites if site.access.op in maybe_unreleased]
        self.sync_sites = {} if self.opaque_sync_op else self._find_sync_sites(acquire_ops)
        self.conditional_releases = self._find_conditional_releases()

    def _find_im2col_sites(self) -> list[Site]:
        """Return a site for each im2col load whose descriptor is an argument."""
        parameters, sites = self.module.kernel.get_body().args, []
        for op in filter(is_im2col_load, self.opaque_ops):
            transfer = TransferOp(op)
            if set(roots := self.flow.find_roots(transfer.descriptor)) <= set(parameters):
                access = TileAccess(op, AccessKind.LOAD, transfer.descriptor, [], transfer.tile, transfer.predicate)
                sites.append(Site(-1, access, tuple(sorted(map(parameters.index, roots))), None))
        return sites

    def _find_sync_sites(self, acquire_ops: list[Op]) -> dict[int, tuple[RecordKind, ...]]:
        """Return whether each synchronizing site releases, acquires or both, by site index.

        A release counts only if some acquire has the same element type.
        """
        acquired_types = {site.access.element_type for site in self.sites if site.access.op in acquire_ops}
        kinds_by_site = {
            site.index: (RecordKind.RELEASE,)
            * (is_release_op(site.access.op) and site.access.element_type in acquired_types)
            + (RecordKind.ACQUIRE,) * (site.access.op in acquire_ops)
            for site in self.sites
        }
        return {index: kinds for index, kinds in kinds_by_site.items() if kinds}

    def _find_conditional_releases(self) -> frozenset[int]:
        """Return the indices of the compare-and-swap sites, which count as a release only if they change memory.

        The probe reads the op's result. If the kernel does not, that adds a barrier, which no clock counts.
        """
        releases = (self.sites[index] for index, kinds in self.sync_sites.items() if RecordKind.RELEASE in kinds)
        return frozenset(site.index for site in releases if site.access.op.has_trait(Trait.COMPARE_AND_SWAP))

    def _build_alias_groups(
        self, overlapping_pairs: tuple[tuple[int, int], ...], shadow_read_only: bool
    ) -> tuple[AliasGroup, ...]:
        """Return the groups that need a shadow, given the pairs of arguments whose tensors overlap.

        Memory that is only loaded, or only updated atomically, is in no group unless `shadow_read_only` is set.
        """
        alias_sets = {origin: frozenset([origin]) for origin in (*self.accessed_arguments, UNKNOWN_ORIGIN)}
        for connected in (*overlapping_pairs, *(site.origins for site in self.sites)):
            union = frozenset().union(*(alias_sets[origin] for origin in connected))
            alias_sets.update(dict.fromkeys(union, union))
        racing_sites = [site for site in self.sites if site.poll_kind is not PollKind.FLAG_READ]
        by_members = {
            members: [site for site in racing_sites if site.origins[0] in members]
            for members in set(alias_sets.values())
        }
        unknown_sites = by_members[alias_sets[UNKNOWN_ORIGIN]]
        conflicting_sets = [members for members, sites in by_members.items() if _may_race(sites, unknown_sites)]
        if conflicting_sets:
            merged_sets = {*conflicting_sets, alias_sets[UNKNOWN_ORIGIN]}
            by_members[frozenset().union(*merged_sets)] = [
                site for members in merged_sets for site in by_members.pop(members)
            ]
        groups = (
            self._build_alias_group(members, sorted(sites, key=lambda site: site.index))
            for members, sites in by_members.items()
            if _may_race(sites, sites) or (shadow_read_only and sites)
        )
        return tuple(sorted(groups, key=lambda group: group.members))

    def _build_alias_group(self, members: frozenset[int], sites: list[Site]) -> AliasGroup:
        group_accesses = [site.access for site in sites]
        recorded_sites = [site for site in sites if not is_redundant_load(self.flow, site.access, group_accesses)]
        load_by_store = _find_in_place_updates(recorded_sites, bool(self.sync_sites))
        # Pairing a block-scoped atomic with itself omits its value hash, so it is never a same-value race.
        paired_sites = load_by_store | {site.index: site.index for site in recorded_sites if site.is_block_scoped_write}
        entries = tuple(
            (site.index, cells.encode_entry(site.index, site.grid_action, paired_sites.get(site.index)))
            for site in recorded_sites
            if site.index not in load_by_store.values()
        )
        has_secondary_accessors = not self.sync_sites and any(
            site.grid_action is not AccessKind.STORE for site in recorded_sites
        )
        return AliasGroup(tuple(sorted(members)), entries, has_secondary_accessors, tuple(site.index for site in sites))

    def format_location(self, op: Op) -> str:
        source = self.kernel.get_source_line(op)
        return f"{source.file}:{source.line}" if source else "an unknown line"


def _may_synchronize_between(first: Op, last: Op) -> bool:
    ops = first.parent.ops if first.parent else []
    between = (inner for op in ops[ops.index(first) : ops.index(last)] for inner in op.walk())
    return any(is_polling_op(op) or op.has_trait(Trait.CALL) or "barrier" in op.name for op in between)


def _find_in_place_updates(sites: list[Site], has_sync_sites: bool) -> dict[int, int]:
    """Map the index of each in-place store to the index of its load, so that one shadow entry records both.

    A store is in place if an earlier load in the same block has the same pointer and mask.
    """
    loads: dict[tuple[object, Value, Value | None], Site] = {}
    load_by_store = {}
    for site in sites:
        if isinstance(access := site.access, PointerAccess):
            key = (access.op.parent, access.pointer, access.mask)
            if access.kind is AccessKind.LOAD:
                loads.setdefault(key, site)
            elif access.kind is AccessKind.STORE and key in loads:
                load = loads.pop(key)
                if not (has_sync_sites and _may_synchronize_between(load.access.op, access.op)):
                    load_by_store[site.index] = load.index
    return load_by_store


@cache_per_kernel
def get_kernel_info(kernel: Kernel, raw_pointer_positions: frozenset[int]) -> KernelInfo:
    return KernelInfo(kernel, kernel.module, raw_pointer_positions)
