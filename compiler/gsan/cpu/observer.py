"""Checks the executor's global accesses for bounds, poison and races between programs, with the GPU's shadow cells."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tritonkit.compiler.analysis.memory_accesses import AccessKind
from tritonkit.compiler.analysis.spin_loops import PollKind
from tritonkit.compiler.executor.memory import Memory, Region
from tritonkit.compiler.executor.values import Array
from tritonkit.compiler.gsan.cpu.snapshots import SnapshotTable
from tritonkit.compiler.gsan.kernel_info import Site
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.listener import listeners
from tritonkit.compiler.gsan.poison import MAP_NORESERVE, PATTERN, get_check_width
from tritonkit.compiler.gsan.shadow import cells
from tritonkit.compiler.gsan.shadow.cells import EPOCH, MIXED, OPERATION_MASK, PROGRAM, SHARED, SITE, VALUE
from tritonkit.compiler.gsan.value_tags import CELL_VALUE_WORD, hash_values
from tritonkit.compiler.gsan.violations import Violation, ViolationKind
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.runtime.tensor_extents import Extent

CELLS, SECONDARY_ACCESSORS, VALUES, THREAD_CELLS, THREAD_VALUES, BATCH_CELLS = range(6)
_MIN_MAPPED_BYTES = 1 << 20  # Clearing a smaller array is faster than its page faults.


class _ShadowRows(dict[int, Array]):
    """The arrays of one storage, each with one word per granule. Arrays and their pages are allocated on first use."""

    def __init__(self, granule_count: int) -> None:
        self._granule_count = granule_count

    def __missing__(self, row: int) -> Array:
        dtype = np.dtype(np.uint32 if row == BATCH_CELLS else np.uint64)
        if (byte_count := self._granule_count * dtype.itemsize) < _MIN_MAPPED_BYTES:
            return self.setdefault(row, np.zeros(self._granule_count, dtype))
        pages = mmap.mmap(-1, byte_count, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
        return self.setdefault(row, np.frombuffer(pages, dtype))


class ShadowMemory:
    def __init__(self, granule_bytes: int) -> None:
        self.granule_bytes = granule_bytes
        self._rows: dict[Region, _ShadowRows] = {}

    def get_words(self, region: Region) -> _ShadowRows:
        if region not in self._rows:
            self._rows[region] = _ShadowRows(-((region.start - region.end) // self.granule_bytes))
        return self._rows[region]

    def split_into_granules(self, addresses: Array, itemsize: int) -> Array:
        if itemsize <= self.granule_bytes:
            return addresses
        return (addresses[:, None] + np.arange(0, itemsize, self.granule_bytes)).reshape(-1)


class AccessListener(Protocol):
    """Receives the in-bounds elements of each access. `inside` is the mask that selected them, or None for all."""

    def record_sync_ops(self, site: Site, program: int, addresses: Array, inside: Array | None) -> None: ...

    def record_access(
        self,
        site: Site,
        program: int,
        addresses: Array,
        low: int,
        high: int,
        stored: Array | None,
        inside: Array | None,
    ) -> None: ...


class _SiteChecks(NamedTuple):
    """The precomputed inputs of one site's checks."""

    site: Site
    itemsize: int
    views: list[Extent]
    spans: list[tuple[int, int]]  # The start and end of each dense view.
    may_be_misaligned: bool
    shadow: ShadowMemory | None
    entry: int
    may_read_poison: bool


class ShadowObserver:
    def __init__(self, launch_info: LaunchInfo, memory: Memory, site_ops: Sequence[Op]) -> None:
        """Create an observer for one launch. `site_ops` holds each site's op in the module that is executed."""
        self._launch_info, self._memory = launch_info, memory
        self.shadows: dict[int, ShadowMemory] = {}  # Keyed by site index.
        self._violations: dict[tuple[int, ...], Violation] = {}
        self.snapshots: SnapshotTable = {}
        self.used_addresses: dict[tuple[int, int], Array] = {}  # Keyed by program and site index, until the load.
        self.listener: AccessListener | None = None
        sites = launch_info.kernel_info.sites
        entries: dict[int, int] = {}
        for alias_group in launch_info.alias_groups:
            shadow = ShadowMemory(min(sites[index].access.element_type.itemsize for index in alias_group.site_indices))
            self.shadows |= dict.fromkeys(alias_group.site_indices, shadow)
            entries.update(() if launch_info.kernel_info.sync_sites else alias_group.entries)
        views = [
            [] if site.has_unknown_provenance else [launch_info.extents[origin] for origin in site.origins]
            for site in sites
        ]
        self._site_ops = site_ops
        self._site_checks = {
            site_ops[site.index]: _SiteChecks(
                site,
                site.access.element_type.itemsize,
                views[site.index],
                [view[:2] for view in views[site.index] if not view.lattice.levels],
                site.index in launch_info.alignment_sites,
                self.shadows[site.index] if site.index in entries else None,
                entries.get(site.index, 0),
                site.index in launch_info.poison_sites,
            )
            for site in sites
        }

    def get_violations(self) -> Iterator[Violation]:
        return iter(self._violations.values())

    def observe_access(
        self, op: Op, program: int, addresses: Array, low: int, high: int, stored: Array | None
    ) -> Array | None:
        """Check an access to `addresses`, which span `low` to `high`. Return the mask to execute, or None for all."""
        checks = self._site_checks.get(op)
        if checks is None:  # The op is reported as unchecked, but must not access memory outside all tensors.
            return self._memory.find_region_indices(addresses, 1) >= 0
        if listeners.current:
            listeners.current.on_cpu_access(self._launch_info, checks.site, low, high)
        inside = allowed = None
        if not self._is_range_inside(checks, low, high + checks.itemsize) or (
            checks.may_be_misaligned and (addresses % checks.itemsize).any()
        ):
            inside, allowed = self._check_bounds(checks, program, addresses)
            if not inside.any():
                return allowed
            addresses, stored = addresses[inside], None if stored is None else stored[inside]
            low, high = int(addresses.min()), int(addresses.max())
        if checks.may_read_poison:
            self._check_poison(checks, program, addresses, low, high)
        if self.listener:
            self.listener.record_sync_ops(checks.site, program, addresses, inside)
        if checks.site.poll_kind is not PollKind.RETRIED_UPDATE:
            self._record_access(checks, program, addresses, low, high, stored, inside)
        return allowed

    def record_changes(self, site_index: int, program: int, addresses: Array) -> None:
        """Record an access to the `addresses` that a `RETRIED_UPDATE` changed."""
        checks = self._site_checks[self._site_ops[site_index]]
        if (inside := self._find_inside(checks, addresses) & (addresses % checks.itemsize == 0)).any():
            addresses = addresses[inside]
            self._record_access(checks, program, addresses, int(addresses.min()), int(addresses.max()), None, inside)

    def _record_access(
        self,
        checks: _SiteChecks,
        program: int,
        addresses: Array,
        low: int,
        high: int,
        stored: Array | None,
        inside: Array | None,
    ) -> None:
        if self.listener:
            self.listener.record_access(checks.site, program, addresses, low, high, stored, inside)
        if checks.shadow:
            self._update_shadow(checks, checks.shadow, program, addresses, low, high, stored)

    def _is_range_inside(self, checks: _SiteChecks, low: int, end: int) -> bool:
        for span in checks.spans:
            if span[0] <= low and end <= span[1]:
                return True
        return not checks.views and self._memory.find_region(low, end) is not None

    def _find_inside(self, checks: _SiteChecks, addresses: Array) -> Array:
        if checks.site.has_unknown_provenance:
            return self._memory.find_region_indices(addresses, checks.itemsize) >= 0
        return np.logical_or.reduce([view.contains(addresses, checks.itemsize) for view in checks.views])

    def _check_bounds(self, checks: _SiteChecks, program: int, addresses: Array) -> tuple[Array, Array]:
        """Report invalid `addresses`. Return the masks of the aligned ones inside a view, and inside a storage."""
        inside, is_aligned = self._find_inside(checks, addresses), addresses % checks.itemsize == 0
        if inside.all() and is_aligned.all():
            return inside, inside
        storages = ((view.storage_start, view.storage_end - checks.itemsize) for view in checks.views)
        allowed = np.logical_or.reduce(
            [inside, *((start <= addresses) & (addresses <= last) for start, last in storages)]
        )
        for kind, is_invalid in (
            (ViolationKind.OUTSIDE_VIEW, allowed & ~inside & is_aligned),
            (ViolationKind.OUTSIDE_STORAGE, ~allowed),
            (ViolationKind.MISALIGNED, allowed & ~is_aligned),
        ):
            if count := int(np.count_nonzero(is_invalid)):
                address = int(addresses[is_invalid.argmax()]) % (1 << 64)
                self.add_violation(Violation(kind, checks.site.index, program, address, (), count))
        return inside & is_aligned, allowed & is_aligned

    def _check_poison(self, checks: _SiteChecks, program: int, addresses: Array, low: int, high: int) -> None:
        word_bytes, used = get_check_width(checks.itemsize), self.used_addresses.pop((program, checks.site.index), None)
        for region, selection in self._memory.split_by_region(addresses, low, high, checks.itemsize):
            words, region_addresses = region.get_elements(np.dtype(f"u{word_bytes}")), addresses[selection]
            indices = region.to_indices(region_addresses, word_bytes)
            is_whole_word = indices < len(words)
            poisoned = region_addresses[is_whole_word][
                words[indices[is_whole_word]] == (PATTERN << 32 | PATTERN) % (1 << 8 * word_bytes)
            ]
            if used is not None and len(poisoned):
                poisoned = poisoned[np.isin(poisoned, used)]
            if len(poisoned):
                self.add_violation(
                    Violation(
                        ViolationKind.UNINITIALIZED_READ,
                        checks.site.index,
                        program,
                        int(poisoned[0]),
                        (),
                        len(poisoned),
                    )
                )

    def _update_shadow(
        self,
        checks: _SiteChecks,
        shadow: ShadowMemory,
        program: int,
        addresses: Array,
        low: int,
        high: int,
        stored: Array | None,
    ) -> None:
        base_entry: Any = np.uint64(checks.entry | PROGRAM.encode(program))
        hashes = (
            hash_values(stored, shadow.granule_bytes)
            if stored is not None and cells.has_value_hash(checks.entry)
            else None
        )
        addresses = shadow.split_into_granules(addresses, checks.itemsize)
        high += checks.itemsize - shadow.granule_bytes
        for region, selection in self._memory.split_by_region(addresses, low, high, shadow.granule_bytes):
            indices, arrays = region.to_indices(addresses[selection], shadow.granule_bytes), shadow.get_words(region)
            new, old = base_entry, arrays[CELLS].take(indices)
            if hashes is not None:
                collided = CELL_VALUE_WORD.exchange_hashes(arrays[VALUES], indices, hashes[selection], EPOCH.encode(1))
                new = base_entry | np.where(collided, MIXED | checks.site.index, hashes[selection] >> 64 - VALUE.width)
            if np.count_nonzero(old):
                new = self._merge_entries(
                    checks.site, program, addresses[selection], new, old, arrays[SECONDARY_ACCESSORS], indices
                )
            arrays[CELLS][indices] = new

    def _merge_entries(
        self, site: Site, program: int, addresses: Array, new: Any, old: Array, secondary_entries: Array, indices: Array
    ) -> Array:
        """Report the races between the entries `new` and `old`, and return their merge. See shadow/cells.py."""
        differences, flags, is_occupied = old ^ new, (old | new) & (SHARED | MIXED), old != 0
        programs_differ = is_occupied & ((differences & PROGRAM.mask | flags & SHARED) != 0)
        operations_differ = is_occupied & ((differences & OPERATION_MASK | flags & MIXED) != 0)
        larger, smaller = np.maximum(old, new), np.minimum(old, new)
        if programs_differ.any():
            masks_by_kind = {ViolationKind.PROGRAM_RACE: programs_differ & operations_differ}
            if site.grid_action is AccessKind.STORE:
                masks_by_kind[ViolationKind.SAME_VALUE_RACE] = programs_differ & ~operations_differ
            for kind, mask in masks_by_kind.items():
                for other_site_bits in np.unique(old[mask] & SITE.mask):
                    (matches,) = np.nonzero(mask & (old & SITE.mask == other_site_bits))
                    first = matches[0]
                    entries = (
                        int(new[first] if new.ndim else new),
                        int(old[first]),
                        int(secondary_entries[indices[first]]),
                    )
                    self.add_violation(
                        Violation(kind, site.index, program, int(addresses[first]), entries, len(matches))
                    )
            shared = programs_differ & ~operations_differ & (flags == 0)
            secondary_entries[indices[shared]] = smaller[shared]
            larger[shared] |= SHARED
        mixed = operations_differ & ~programs_differ & (flags == 0)
        merged: Array = np.where(mixed, VALUE.replace(larger, SITE.decode(smaller)) | MIXED, larger)
        return merged

    def add_violation(self, violation: Violation) -> None:
        """Add `violation`, or add its count to an earlier one with the same kind and sites."""
        key_entries = violation.entries[-1:] if violation.kind is ViolationKind.CONDITION else violation.entries
        key = (violation.kind, violation.site_index, *(entry & SITE.mask for entry in key_entries))
        first = self._violations.get(key)
        self._violations[key] = (
            first._replace(occurrence_count=first.occurrence_count + violation.occurrence_count) if first else violation
        )
