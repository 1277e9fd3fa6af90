"""The CPU's checks that depend on barrier clocks: races between threads, and the sync log.

See shadow/threads.py for the thread cell, and happens_before/release_acquire.py for the log's records.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tritonkit.compiler.analysis.memory_accesses import PointerAccess
from tritonkit.compiler.executor.memory import Memory
from tritonkit.compiler.executor.values import Array, broadcast_value
from tritonkit.compiler.gsan.barrier_clocks import count_distinguished_threads
from tritonkit.compiler.gsan.cpu.observer import CELLS, THREAD_CELLS, THREAD_VALUES, VALUES, ShadowObserver
from tritonkit.compiler.gsan.cpu.sync_log import Accessors, SyncLog
from tritonkit.compiler.gsan.kernel_info import Site
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.shadow import cells, threads
from tritonkit.compiler.gsan.shadow.cells import EPOCH, KIND
from tritonkit.compiler.gsan.shadow.threads import (
    BARRIER_EPOCH,
    EPOCHS_MASK,
    LOAD_BITS,
    LOADED,
    OPERATION_MASK,
    PRIORITY_MASK,
    SHARED,
    SITE,
    THREAD,
    UNIQUE_VALUE,
    VALUE,
    ThreadRaceSite,
)
from tritonkit.compiler.gsan.value_tags import SHORT_HASH_BITS, SYNC_LOG_VALUE_WORD, THREAD_VALUE_WORD, hash_values
from tritonkit.compiler.gsan.violations import Violation, ViolationKind
from tritonkit.compiler.gsan.widths import get_access_widths
from tritonkit.compiler.happens_before import release_acquire
from tritonkit.compiler.happens_before.release_acquire import RecordKind
from tritonkit.compiler.ir.layout import Layout

_EPOCH_BITS = EPOCH.encode(1)
_get_element_owners = functools.lru_cache(maxsize=4096)(Layout.compute_owners)


def _encode_accessor(site: Site, program: int, kind: int) -> int:
    """Return a record's `ACCESSOR` word without its thread."""
    return program << release_acquire.PROGRAM_SHIFT | site.index << release_acquire.SITE_SHIFT | int(kind)


def _merge_thread_entries(old: Array, new: Array, warp_size: int) -> tuple[Array, Array]:
    """Return the mask of the pairs of entries that conflict, and the entry to store for each pair."""
    differences, warp_mask = old ^ new, np.uint64(threads.get_warp_mask(warp_size))
    if not np.count_nonzero(same_epoch := differences & EPOCHS_MASK == 0):
        return same_epoch, new
    old_is_load = old & KIND.mask == LOAD_BITS
    threads_differ = same_epoch & (
        differences & np.where(old_is_load, warp_mask, np.uint64(THREAD.mask)) | (old | new) & SHARED != 0
    )
    operations_differ, loaded = differences & OPERATION_MASK != 0, (old | new) & LOADED
    conflicts = threads_differ & operations_differ | same_epoch & (loaded != 0) & (differences & warp_mask != 0)
    merged = np.where(old & PRIORITY_MASK > new & PRIORITY_MASK, old, new) | loaded
    merged[old_is_load & operations_differ] |= LOADED
    merged[threads_differ] |= SHARED
    both_write = operations_differ & (np.minimum(old & KIND.mask, new & KIND.mask) > LOAD_BITS)
    return conflicts, np.where(same_epoch & ~conflicts, np.where(both_write, _make_unique(merged), merged), new)


def _make_unique(entries: Array) -> Array:
    """Replace the value field of `entries` with a value that is unique to the thread."""
    return VALUE.replace(entries, THREAD.decode(entries) | UNIQUE_VALUE)


class OrderingTracker:
    """The `AccessListener` that updates the thread cells and builds the sync log of one launch."""

    def __init__(self, launch_info: LaunchInfo, memory: Memory, observer: ShadowObserver) -> None:
        self._kernel_info, self._memory, self._observer = launch_info.kernel_info, memory, observer
        self._thread_race_sites = {
            race_site.site_index: race_site
            for alias_group in launch_info.alias_groups
            for race_site in threads.find_thread_race_sites(self._kernel_info, alias_group)
        }
        self._entries = dict(entry for alias_group in launch_info.alias_groups for entry in alias_group.entries)
        self._cta_count = self._kernel_info.module.top.get_integer("ttg.num-ctas")
        self._site_accessors: dict[int, list[Array]] = {}  # Of all of a site's elements, by site index.
        self.sync_log = SyncLog()
        self._unconfirmed_releases: dict[int, tuple[Accessors, int]] = {}  # Keyed by program index.
        self._ticket_count, self._distinct_thread_count = 0, count_distinguished_threads(self._kernel_info)
        self.next_accesses: dict[int, tuple[int, Any]] = {}  # The clock and mask of each program's next access.

    def has_thread_cells(self, site: Site) -> bool:
        return site.index in self._thread_race_sites

    def _get_owners(self, access: PointerAccess) -> Any:
        """Return the thread and the CTA of each element of `access`."""
        return _get_element_owners(get_access_widths(self._kernel_info).get_layout(access), access.pointer.type.shape)

    def _get_clock(self, program: int, granules_per_element: int) -> Any:
        return self.next_accesses[program][0]

    def _get_accessors(self, site: Site, program: int, count: int, inside: Array | None) -> Sequence[Array]:
        """Return, for each element, its thread, its CTA, and the thread's bits of a record's `ACCESSOR` word."""
        if not isinstance(site.access, PointerAccess):
            return [np.zeros(count, np.uint64)] * 3
        if (columns := self._site_accessors.get(site.index)) is None:
            thread_ids, cta_ids = (part.reshape(-1) for part in self._get_owners(site.access))
            thread_bits = np.minimum(thread_ids, self._distinct_thread_count) << release_acquire.THREAD_SHIFT
            columns = self._site_accessors[site.index] = [thread_ids, cta_ids, thread_bits]
        if count < len(columns[0]):
            mask = self.next_accesses[program][1]
            active = slice(None) if mask is None else broadcast_value(mask, site.access.pointer.type.shape).reshape(-1)
            columns = [column[active][slice(None) if inside is None else inside] for column in columns]
        return columns

    def record_sync_ops(self, site: Site, program: int, addresses: Array, inside: Array | None) -> None:
        for kind in self._kernel_info.sync_sites.get(site.index, ()) if self._entries else ():
            thread_bits = self._get_accessors(site, program, len(addresses), inside)[2]
            common_bits = _encode_accessor(site, program, kind)
            sync_op = Accessors(addresses, thread_bits, common_bits, self.next_accesses[program][0]), self._ticket_count
            self._ticket_count += kind is RecordKind.RELEASE
            if kind is RecordKind.RELEASE and site.index in self._kernel_info.conditional_releases:
                self._unconfirmed_releases[program] = sync_op
            else:
                self.sync_log.add_sync_op(*sync_op)

    def confirm_releases(self, program: int, addresses: Array) -> None:
        """Log the program's latest conditional release, at the `addresses` where it changed memory."""
        if (sync_op := self._unconfirmed_releases.pop(program, None)) and len(addresses):
            release, ticket = sync_op
            if addresses.tobytes() != release.addresses.tobytes():
                is_changed = np.isin(release.addresses, addresses)
                release = Accessors(release.addresses[is_changed], release.thread_bits[is_changed], *release[2:])
            self.sync_log.add_sync_op(release, ticket)

    def record_access(
        self,
        site: Site,
        program: int,
        addresses: Array,
        low: int,
        high: int,
        stored: Array | None,
        inside: Array | None,
    ) -> None:
        race_site = self._thread_race_sites.get(site.index)
        entry = self._entries.get(site.index) if self._kernel_info.sync_sites else None
        if not race_site and entry is None:
            return
        shadow, itemsize = self._observer.shadows[site.index], site.access.element_type.itemsize
        clock = self._get_clock(program, itemsize // shadow.granule_bytes)
        accessors: Iterable[Array] = self._get_accessors(site, program, len(addresses), inside)
        if itemsize > shadow.granule_bytes:
            accessors = (part.repeat(itemsize // shadow.granule_bytes) for part in accessors)
        thread_ids, cta_ids, thread_bits = accessors
        granules = shadow.split_into_granules(addresses, itemsize)
        hashes = None if stored is None else hash_values(stored, shadow.granule_bytes)
        values = np.zeros(len(granules), np.uint64) if hashes is None else (hashes >> 64 - SHORT_HASH_BITS) + 1
        high += itemsize - shadow.granule_bytes
        for region, selection in self._memory.split_by_region(granules, low, high, shadow.granule_bytes):
            words, indices = shadow.get_words(region), region.to_indices(granules[selection], shadow.granule_bytes)
            if entry is not None:
                is_comparable: Any = False
                if hashes is not None and cells.has_value_hash(entry):
                    is_comparable = ~SYNC_LOG_VALUE_WORD.exchange_hashes(
                        words[VALUES], indices, hashes[selection], _EPOCH_BITS
                    )
                common_bits = _encode_accessor(site, program, site.grid_action)
                elements = Accessors(granules[selection], thread_bits[selection], common_bits, clock)
                log_values = values[selection] * is_comparable
                self.sync_log.add_access((shadow, region), words[CELLS], indices, elements, log_values)
            if race_site:
                first_epochs = (program * self._cta_count + cta_ids[selection]) * threads.PROGRAM_STRIDE
                barrier_epochs = (first_epochs + (clock >> 32)) & BARRIER_EPOCH.max_value
                entries = (
                    BARRIER_EPOCH.encode(barrier_epochs) | THREAD.encode(thread_ids[selection]) | values[selection]
                )
                if hashes is not None:
                    tags = barrier_epochs << THREAD_VALUE_WORD.hash_bits | _EPOCH_BITS
                    collided = THREAD_VALUE_WORD.exchange_hashes(words[THREAD_VALUES], indices, hashes[selection], tags)
                    entries[collided] = _make_unique(entries[collided])
                self._update_thread_cells(
                    site,
                    race_site,
                    program,
                    words[THREAD_CELLS],
                    indices,
                    entries | _EPOCH_BITS | race_site.entry,
                    granules[selection],
                )

    def _update_thread_cells(
        self,
        site: Site,
        race_site: ThreadRaceSite,
        program: int,
        words: Array,
        indices: Array,
        new: Array,
        addresses: Array,
    ) -> None:
        assert isinstance(site.access, PointerAccess)
        replica_bits = (
            get_access_widths(self._kernel_info).get_replica_bits(site.access) & ~race_site.skipped_thread_bits
        )
        for entries in (new, new | THREAD.encode(replica_bits))[: 1 + bool(replica_bits)]:
            merged = self._exchange_thread_entries(site, program, words, indices, entries, addresses)
            if (displaced := words[indices] != merged).any():  # Elements of this access share a granule.
                self._exchange_thread_entries(
                    site, program, words, indices[displaced], merged[displaced], addresses[displaced]
                )

    def _exchange_thread_entries(
        self, site: Site, program: int, words: Array, indices: Array, new: Array, addresses: Array
    ) -> Array:
        old = words[indices]
        conflicts, merged = _merge_thread_entries(
            old, new, self._kernel_info.module.top.get_integer("ttg.threads-per-warp")
        )
        words[indices] = merged
        other_site_bits = old & SITE.mask
        for site_bits in np.unique(other_site_bits[conflicts]) if conflicts.any() else ():
            (matches,) = np.nonzero(conflicts & (other_site_bits == site_bits))
            entries = int(old[matches[0]]) % (1 << 32) << 32 | int(new[matches[0]]) & THREAD.mask, int(site_bits)
            self._observer.add_violation(
                Violation(
                    ViolationKind.THREAD_RACE, site.index, program, int(addresses[matches[0]]), entries, len(matches)
                )
            )
        return merged
