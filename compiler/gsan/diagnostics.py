"""Turns the violations of either backend into findings."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from tritonkit.compiler.analysis.integer.intervals import IntervalAnalysis
from tritonkit.compiler.analysis.memory_accesses import AccessKind, PointerAccess
from tritonkit.compiler.analysis.synchronization import FULL_WAIT_REMEDY, is_block_scoped
from tritonkit.compiler.findings.records import Access, Finding, Kind, Severity, UncheckedItem
from tritonkit.compiler.gsan.address_diagnostics import diagnose_address
from tritonkit.compiler.gsan.checks.registry import diagnose_condition
from tritonkit.compiler.gsan.kernel_info import Site
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.listener import listeners
from tritonkit.compiler.gsan.overflow.prediction import predict_overflows
from tritonkit.compiler.gsan.overflow.sites import find_overflowing_op
from tritonkit.compiler.gsan.partition_overlaps import PARTITION_OVERLAP_REASON
from tritonkit.compiler.gsan.shadow import cells, threads
from tritonkit.compiler.gsan.shadow.cells import AccessRecord
from tritonkit.compiler.gsan.violations import Violation, ViolationKind
from tritonkit.compiler.happens_before.release_acquire import Array, find_unordered_pairs

_OVERFLOW_MESSAGE = "{}-bit arithmetic wraps, and so changes an address: widen an operand first, with .to(tl.int64)"


class Diagnoser:
    """Builds the findings of one launch."""

    def __init__(self, launch_info: LaunchInfo) -> None:
        self._launch_info, self._kernel_info = launch_info, launch_info.kernel_info

    def diagnose_violations(self, violations: Iterable[Violation]) -> Iterator[Finding | UncheckedItem]:
        return filter(None, map(self._diagnose_violation, violations))

    def _diagnose_violation(self, violation: Violation) -> Finding | UncheckedItem | None:
        launch_info, kernel_info = self._launch_info, self._kernel_info
        if violation.kind is ViolationKind.CONDITION:
            return diagnose_condition(launch_info, violation)
        site, count = kernel_info.sites[violation.site_index], violation.occurrence_count
        match violation.kind:
            case ViolationKind.OUTSIDE_STORAGE | ViolationKind.OUTSIDE_VIEW:
                return self._diagnose_overflow(site, violation) or diagnose_address(launch_info, site, violation)
            case ViolationKind.MISALIGNED:
                return diagnose_address(launch_info, site, violation)
            case ViolationKind.THREAD_RACE:
                return self._diagnose_thread_race(site, violation)
            case ViolationKind.UNINITIALIZED_READ:
                access = self._describe_access(site, violation.program, violation.address)
                message = f"{access.op} of bytes that have not been written since torch.empty allocated them"
                return self._build_finding(Kind.UNINITIALIZED_READ, message, [access], count, Severity.WARNING)
            case ViolationKind.SPIN_TIMEOUT:
                access = launch_info.describe_access(site.access.op, "wait", violation.program)
                message = "this spin-wait timed out while no program completed a wait, so the launch was aborted"
                return self._build_finding(Kind.DEADLOCK, message, [access], 1)
            case ViolationKind.PARTITION_OVERLAP:
                return launch_info.build_unchecked_item(PARTITION_OVERLAP_REASON)
            case ViolationKind.PROGRAM_RACE | ViolationKind.SAME_VALUE_RACE:
                if kernel_info.opaque_sync_op:
                    location = kernel_info.format_location(kernel_info.opaque_sync_op)
                    return launch_info.build_unchecked_item(
                        f"races: programs share memory and may synchronize at {location}"
                    )
                if not (pair := self._find_conflicting_pair(violation)):
                    return None
                is_same_value = violation.kind is ViolationKind.SAME_VALUE_RACE
                return self._diagnose_program_race(pair, violation.address, is_same_value, count)

    def diagnose_sync_log(self, records: Array) -> Iterator[Finding | UncheckedItem]:
        """Yield a race for each conflicting pair that the releases and acquires in `records` do not order."""
        entries = dict(entry for group in self._launch_info.alias_groups for entry in group.entries)
        unreleased, maybe_unreleased = self._kernel_info.unreleased_stores, self._kernel_info.maybe_unreleased_stores
        races = list(find_unordered_pairs(records, unreleased))
        if maybe_unreleased != unreleased and len(list(find_unordered_pairs(records, maybe_unreleased))) > len(races):
            yield self._launch_info.build_unchecked_item(
                f"races: a TMA store may still be pending at a release: on every path between them, {FULL_WAIT_REMEDY}"
            )
        for race in races:
            first, second = (AccessRecord(*side, None) for side in (race.earlier, race.later))
            # An in-place update is logged as one entry. Report its load as well as its store.
            if self._kernel_info.sites[first.site].access.kind is AccessKind.STORE:
                second = second._replace(site=cells.decode_entry(entries[second.site])[-1].site)
            yield self._diagnose_program_race((first, second), race.address, race.is_same_value, race.occurrence_count)

    def predict_overflows(self) -> Iterator[Finding]:
        """Yield a warning for each 32-bit offset that would wrap in a larger launch."""
        launch_info = self._launch_info
        element_counts = {
            position: (extent.end - extent.start) // extent.itemsize for position, extent in launch_info.extents.items()
        }
        for prediction in predict_overflows(
            self._kernel_info, launch_info.scalar_arguments, launch_info.grid, element_counts
        ):
            gigabytes = prediction.element_count * launch_info.extents[prediction.argument].itemsize / 1e9
            message = (
                f"a 32-bit offset wraps when {launch_info.parameter_names[prediction.argument]} has about "
                f"{prediction.element_count / 1e9:.1f} billion elements ({gigabytes:.1f} GB)"
            )
            access = launch_info.describe_access(prediction.op, "offset", position=prediction.argument)
            finding = self._build_finding(Kind.OFFSET_OVERFLOW, message, [access], 1, Severity.WARNING)
            yield dataclasses.replace(
                finding, growth_factor=round(prediction.element_count / element_counts[prediction.argument], 2)
            )

    def _build_finding(
        self,
        kind: Kind,
        message: str,
        accesses: Iterable[Access],
        occurrence_count: int,
        severity: Severity = Severity.ERROR,
    ) -> Finding:
        return Finding(kind, severity, self._kernel_info.kernel.name, message, tuple(accesses), occurrence_count)

    def _diagnose_overflow(self, site: Site, violation: Violation) -> Finding | None:
        """Return an `offset-overflow` finding if wrapped arithmetic explains the out-of-bounds `violation`."""
        launch_info = self._launch_info
        if not isinstance(site.access, PointerAccess):
            return None
        is_widened, program_id = site.index in launch_info.widened_sites, launch_info.get_program_id(violation.program)
        for origin in (None,) if site.has_unknown_provenance else site.origins:
            extent = None if origin is None else launch_info.extents[origin]
            op = find_overflowing_op(
                self._kernel_info,
                site.access,
                launch_info.scalar_arguments,
                launch_info.grid,
                program_id,
                extent,
                violation.address,
                is_widened,
            )
            if op:
                accesses = (
                    launch_info.describe_access(op, "offset", violation.program, origin),
                    launch_info.describe_access(site.access.op, str(site.access.kind), violation.program, origin),
                )
                message = _OVERFLOW_MESSAGE.format(op.result.type.element.bits)
                return self._build_finding(Kind.OFFSET_OVERFLOW, message, accesses, violation.occurrence_count)
        return None

    def _find_conflicting_pair(self, violation: Violation) -> tuple[AccessRecord, AccessRecord] | None:
        """Return the most informative pair of conflicting accesses in `violation.entries`, if there is one.

        An entry with the `SHARED` flag also represents another program, whose index is unknown.
        """
        records = [record for entry in violation.entries if entry for record in cells.decode_entry(entry)]
        anonymous_records = [
            cells.decode_entry(entry)[0]._replace(program=None) for entry in violation.entries if entry & cells.SHARED
        ]

        def rank_pair(pair: tuple[AccessRecord, AccessRecord]) -> tuple[int, ...]:
            first, second = (self._kernel_info.sites[record.site].grid_action for record in pair)
            if pair[0].program == pair[1].program or first is second is not AccessKind.STORE:
                return (0,)
            is_error = first is not second or pair[0].value != pair[1].value or pair[0].value is None
            has_both_programs = None not in (pair[0].program, pair[1].program)
            return 1 + is_error, has_both_programs, first is not second, pair[0].site != pair[1].site

        best_pair = max(itertools.combinations(records + anonymous_records, 2), key=rank_pair)
        return best_pair if rank_pair(best_pair)[0] else None

    def _diagnose_program_race(
        self, pair: Iterable[AccessRecord], address: int, is_same_value: bool, occurrence_count: int
    ) -> Finding:
        records = sorted(pair, key=lambda record: (record.site, record.program or 0))
        for listener in listeners:
            listener.on_race(self._launch_info, self._kernel_info.sites[records[0].site], is_between_threads=False)
        accesses = [
            self._describe_access(self._kernel_info.sites[record.site], record.program, address) for record in records
        ]
        if is_same_value:
            severity, message = Severity.WARNING, "two programs store the same value to the same bytes"
        elif any(is_block_scoped(self._kernel_info.sites[record.site].access.op) for record in records):
            severity, message = Severity.ERROR, 'an atomic with scope="cta" is not atomic to other programs'
        elif accesses[0].op == accesses[1].op:
            severity, message = Severity.ERROR, "two programs store different values to the same bytes"
        else:
            severity, message = Severity.ERROR, "one program writes bytes that another accesses"
        message += ", and nothing orders them"
        if self._kernel_info.sync_sites and any(
            record.site in self._kernel_info.unreleased_stores for record in records
        ):
            message += f": a release does not cover a TMA store that may be pending, so first {FULL_WAIT_REMEDY}"
        elif self._kernel_info.sync_sites:
            message += (
                ": that takes a release and an acquire of the same word, with a barrier between each atomic and the "
                "other threads' accesses"
            )
        return self._build_finding(Kind.GLOBAL_RACE, message, accesses, occurrence_count, severity)

    def _diagnose_thread_race(self, site: Site, violation: Violation) -> Finding:
        for listener in listeners:
            listener.on_race(self._launch_info, site, is_between_threads=True)
        group = next(group for group in self._launch_info.alias_groups if site.index in group.site_indices)
        sites = self._kernel_info.sites
        entries = divmod(violation.entries[0], 1 << 32)  # The earlier access comes first.
        # A thread cell stores an index into the group's thread-race sites, modulo the range of its SITE field.
        residue = threads.SITE.decode(entries[0])
        race_sites = threads.find_thread_race_sites(self._kernel_info, group)[residue :: threads.SITE.value_count]
        candidates = [sites[race_site.site_index] for race_site in race_sites]
        earlier = self._find_likeliest_site(candidates, site, violation.address)
        thread_ids = map(threads.THREAD.decode, entries)
        accessors = sorted(zip((earlier.index, site.index), thread_ids, strict=True))
        accesses = [self._describe_access(sites[index], violation.program, violation.address) for index, _ in accessors]
        first_id, second_id = (thread_id for _, thread_id in accessors)
        subject = f"threads {first_id} and {second_id}" if first_id != second_id else "several threads"
        message = f"{subject} of one program access the same bytes, one writes them, and no barrier lies between"
        return self._build_finding(Kind.GLOBAL_RACE, message, accesses, violation.occurrence_count)

    def _find_likeliest_site(self, candidates: list[Site], later: Site, address: int) -> Site:
        """Return the nearest of `candidates` before `later`, preferring those that may access `address`."""
        intervals = IntervalAnalysis(self._kernel_info.flow, self._launch_info.scalar_arguments, self._launch_info.grid)

        def may_access_address(site: Site) -> bool:
            assert isinstance(site.access, PointerAccess)
            if not (offset_range := intervals.get_offset_range(site.access)) or site.has_unknown_provenance:
                return bool(offset_range)
            return any(
                offset_range[0] <= address - self._launch_info.extents[origin].start <= offset_range[1]
                for origin in site.origins
            )

        return min(
            candidates, key=lambda site: (not may_access_address(site), (later.index - site.index) % cells.MAX_SITES)
        )

    def _describe_access(self, site: Site, program: int | None, address: int) -> Access:
        candidates = self._launch_info.extents if site.has_unknown_provenance else site.origins
        position = next(
            (origin for origin in candidates if self._launch_info.extents[origin].contains(address, 1)), None
        )
        return self._launch_info.describe_access(site.access.op, str(site.access.kind), program, position, address)
