"""Finds races in global memory between the partitions, blocks and transfers of one program, by replaying it.

Most kernels have no conflict candidates, and in most others the candidates never overlap. Among the programs in which
they do overlap, one is replayed for each distinct combination of events and overlapping pairs.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tritonkit.compiler.analysis.paths import find_reachable_ops
from tritonkit.compiler.analysis.synchronization import (
    FULL_WAIT_REMEDY,
    GLOBAL_PROXY_FENCE_REMEDY,
    find_acquire_ops,
    find_ordering_assembly,
    is_global_proxy_fence,
    is_release_op,
)
from tritonkit.compiler.compat.buffer_allocation import read_with_allocations
from tritonkit.compiler.compat.kernel import Grid, Kernel, Launch
from tritonkit.compiler.consan.event_interpreter import AccessBudget
from tritonkit.compiler.consan.global_memory.conflict_candidates import (
    AccessClass,
    ArgumentOverlaps,
    ConflictCandidates,
    classify_accesses,
    find_argument_overlaps,
)
from tritonkit.compiler.consan.global_memory.events import (
    GlobalAccessSite,
    GlobalHazard,
    GlobalReplayState,
    add_global_events,
)
from tritonkit.compiler.consan.global_memory.footprints import FootprintAnalysis
from tritonkit.compiler.consan.inlining import get_inlined_module, inline_calls
from tritonkit.compiler.consan.program_classes import ProgramClass, ProgramClassifier
from tritonkit.compiler.consan.sliced_kernel import ExecutionContext, SlicedKernel
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.executor.executor import iter_program_ids
from tritonkit.compiler.executor.values import Array
from tritonkit.compiler.findings.records import Access, Finding, Kind, Severity, UncheckedItem
from tritonkit.compiler.happens_before.vector_clock import Engine
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.types import Kind as TypeKind
from tritonkit.compiler.runtime.tensor_extents import Extent

_MAX_CACHE_ENTRIES = 4096
_MISSING_FENCE_MESSAGE = (
    f"missing proxy fence between a global store and a TMA transfer of its bytes: {GLOBAL_PROXY_FENCE_REMEDY}"
)
_UNFENCED_RELEASE_MESSAGE = (
    f"a TMA transfer may read another program's store with no proxy fence: {GLOBAL_PROXY_FENCE_REMEDY}"
)
_READ_ONLY_WAIT_MESSAGE = (
    f"two TMA stores overlap, and PTX does not order them by a wait for the first one's read: {FULL_WAIT_REMEDY}"
)

Diagnostics = list[Finding | UncheckedItem]


def _format_race_message(earlier: AccessClass, later: AccessClass) -> str:
    if earlier.partition_id != later.partition_id:
        return "partitions or blocks of one program make unordered accesses to the same bytes, at least one a write"
    if earlier.engine is Engine.PREFETCH:
        return (
            "Triton's pipeliner moved a load ahead of this write, which an earlier iteration makes: pass num_stages=1"
        )
    if earlier.engine is Engine.COPY:
        return "an asynchronous load may still be pending at this write: if Triton pipelined it, pass num_stages=1"
    if earlier.engine is Engine.TMA_WRITE:
        return f"this access is not ordered after the completion of a TMA store: {FULL_WAIT_REMEDY}"
    return f"this access is not ordered after the completion of a {earlier.engine.value}"


def may_publish_without_fence(kernel: Kernel, candidates: dict[AccessClass, list[AccessClass]]) -> bool:
    """Return whether a release and an acquire may order a store before another program's TMA transfer with no fence."""
    pairs = [
        (store, transfer)
        for transfer in candidates
        for store in candidates[transfer]
        if transfer.needs_proxy_fence(store)
    ]
    module = get_inlined_module(kernel)
    if not pairs or not (acquires := set(find_acquire_ops(module))):
        return False
    ops_by_class = defaultdict(set)
    for access, access_class in classify_accesses(kernel, module):
        ops_by_class[access_class].add(access.op)

    def find_unfenced_successors(start_ops: set[Op]) -> set[Op]:
        return find_reachable_ops(module, start_ops.__contains__, is_global_proxy_fence)

    after_acquire = find_unfenced_successors(acquires)
    return any(
        ops_by_class[transfer] & after_acquire
        and any(map(is_release_op, find_unfenced_successors(ops_by_class[store])))
        for store, transfer in pairs
    )


class _RaceQuery(NamedTuple):
    launch: Launch
    arguments: Sequence[Any]
    extents: dict[int, Extent | None]
    overlaps: ArgumentOverlaps


class _RaceReplayer:
    """A kernel's slice that includes the addresses of the accesses with conflict candidates."""

    def __init__(self, kernel: Kernel, candidates: dict[AccessClass, list[AccessClass]]) -> None:
        self._kernel, self._candidates, module = kernel, candidates, inline_calls(read_with_allocations(kernel))
        self._has_unmodeled_ordering = bool(find_acquire_ops(module) or find_ordering_assembly(module))
        self._sites = add_global_events(kernel, module, candidates)
        self.sliced_kernel = SlicedKernel(kernel, module)
        self._race_free_signatures: set[bytes] = set()

    @functools.cached_property
    def _classifier(self) -> ProgramClassifier:
        """The classifier that distinguishes programs by their events only, ignoring addresses."""
        module = inline_calls(read_with_allocations(self._kernel))
        add_global_events(self._kernel, module, self._candidates, has_addresses=False)
        return SlicedKernel(self._kernel, module).classifier

    def _iter_batches(
        self, context: ExecutionContext, grid: Grid, overlap_hashes: Array | None
    ) -> Iterator[list[ProgramClass]]:
        """Yield the batches of programs to replay concurrently. An unclassified program has an empty signature."""
        all_programs = (ProgramClass(b"", program_id, 1) for program_id in iter_program_ids(grid))
        if self.sliced_kernel.slice.writes_memory:
            yield list(all_programs)
        elif overlap_hashes is None:
            yield from ([program_class] for program_class in all_programs)
        else:
            can_classify = overlap_hashes.size > 1 and self._classifier.can_classify
            for program_class in (
                self._classifier.classify_programs(context.argument_values, grid, context.memory, overlap_hashes)
                if can_classify
                else all_programs
            ):
                if (
                    overlap_hashes[program_class.representative[::-1]]
                    and program_class.signature not in self._race_free_signatures
                ):
                    yield [program_class]

    def find_races(self, query: _RaceQuery, overlap_hashes: Array | None) -> Iterator[Finding | UncheckedItem]:
        context, budget = ExecutionContext(self.sliced_kernel, query.arguments, query.launch.grid), AccessBudget()
        if len(self._race_free_signatures) > _MAX_CACHE_ENTRIES:
            self._race_free_signatures = set()
        for batch in self._iter_batches(context, query.launch.grid, overlap_hashes):
            replays = [
                GlobalReplayState(self.sliced_kernel.buffers, [], False, budget, sites=self._sites) for _ in batch
            ]
            _, unchecked_reason = context.run_replays(
                replays, [program_class.representative for program_class in batch]
            )
            for program_class, replay in zip(batch, replays, strict=True):
                for (earlier, later), (hazard, address) in replay.hazards_by_sites.items():
                    yield self._build_diagnostic(
                        hazard, query, program_class, self._sites[earlier], self._sites[later], address
                    )
                if program_class.signature and not (replay.hazards_by_sites or unchecked_reason):
                    self._race_free_signatures.add(program_class.signature)
            if unchecked_reason:
                yield _build_unchecked_item(self._kernel, unchecked_reason)
                return

    def _build_diagnostic(
        self,
        hazard: GlobalHazard,
        query: _RaceQuery,
        program_class: ProgramClass,
        earlier: GlobalAccessSite,
        later: GlobalAccessSite,
        address: int,
    ) -> Finding | UncheckedItem:
        if self._has_unmodeled_ordering and earlier.access_class.partition_id != later.access_class.partition_id:
            return _build_unchecked_item(
                self._kernel, "its partitions or blocks share memory, and may synchronize through atomics"
            )

        def build_access(site: GlobalAccessSite) -> Access:
            file, line = self._kernel.get_source_line(site.op, self.sliced_kernel.module) or (None, None)
            for index, extent in query.extents.items():
                if index in site.access_class.origins and extent and extent.start <= address < extent.end:
                    name = self._kernel.get_parameter_names(query.launch.args)[index]
                    element_index = extent.get_element_index(address)
                    return Access(
                        file, line, str(site.access_class.action), program_class.representative, name, element_index
                    )
            return Access(file, line, str(site.access_class.action), program_class.representative)

        kind, severity, message = {
            GlobalHazard.RACE: (
                Kind.GLOBAL_RACE,
                Severity.ERROR,
                _format_race_message(earlier.access_class, later.access_class),
            ),
            GlobalHazard.MISSING_FENCE: (Kind.MISSING_FENCE, Severity.ERROR, _MISSING_FENCE_MESSAGE),
            GlobalHazard.READ_ONLY_WAIT: (Kind.GLOBAL_RACE, Severity.WARNING, _READ_ONLY_WAIT_MESSAGE),
        }[hazard]
        return Finding(
            kind,
            severity,
            self._kernel.name,
            message,
            (build_access(earlier), build_access(later)),
            program_class.program_count,
        )


class _RaceQueryCache:
    """Checks the launches of a kernel that have the same conflict candidates, and caches the diagnostics."""

    def __init__(self, kernel: Kernel, candidates: dict[AccessClass, list[AccessClass]]) -> None:
        self._kernel, self._candidates = kernel, candidates
        self._footprint_analysis = FootprintAnalysis(kernel, candidates)
        self._replayer: _RaceReplayer | None = None
        self.may_lack_fence = may_publish_without_fence(kernel, candidates)
        self._diagnostics_by_key: dict[object, Diagnostics] = {}

    @property
    def _sliced_kernel(self) -> SlicedKernel:
        """The replayer's slice if it has been built, else the smaller footprint slice."""
        return (self._replayer or self._footprint_analysis).sliced_kernel

    def reads_memory(self, query: _RaceQuery) -> bool:
        if not self._replayer and not self._sliced_kernel.classifier.reads_memory:
            # The replayer is needed only if candidates overlap, and its slice may have more loads.
            overlap_hashes = self._footprint_analysis.compute_overlap_hashes(query.arguments, query.launch.grid)
            if overlap_hashes is None or overlap_hashes.any():
                self._replayer = _RaceReplayer(self._kernel, self._candidates)
        return self._sliced_kernel.classifier.reads_memory

    def _iter_cache_key(self, query: _RaceQuery) -> Iterator[object]:
        """Yield every input of the diagnostics except memory contents. Addresses matter only if tensors overlap."""
        yield query.launch.grid, query.overlaps
        yield from (extent and (extent.shape, extent.strides) for extent in query.extents.values())
        for index, kind in self._sliced_kernel.control_parameters.items():
            argument = query.arguments[index]
            if kind is TypeKind.DESCRIPTOR:
                yield *argument.shape, *argument.strides
            elif kind is not TypeKind.POINTER:
                yield argument

    def get_diagnostics(self, query: _RaceQuery) -> Diagnostics:
        if self._sliced_kernel.classifier.reads_memory:
            return self._compute_diagnostics(query)
        if (diagnostics := self._diagnostics_by_key.get(tuple(self._iter_cache_key(query)))) is None:
            if len(self._diagnostics_by_key) > _MAX_CACHE_ENTRIES:
                self._diagnostics_by_key = {}
            diagnostics = self._compute_diagnostics(query)
            # Recompute the key: a newly built replayer may have more control parameters.
            self._diagnostics_by_key[tuple(self._iter_cache_key(query))] = diagnostics
        return diagnostics

    def _compute_diagnostics(self, query: _RaceQuery) -> Diagnostics:
        try:
            overlap_hashes = self._footprint_analysis.compute_overlap_hashes(query.arguments, query.launch.grid)
            if overlap_hashes is not None and not overlap_hashes.any():
                return []
            self._replayer = self._replayer or _RaceReplayer(self._kernel, self._candidates)
            return list(self._replayer.find_races(query, overlap_hashes))
        except UnsupportedKernel as error:
            return [_build_unchecked_item(self._kernel, str(error))]


def _build_unchecked_item(kernel: Kernel, reason: str) -> UncheckedItem:
    return UncheckedItem(kernel.name, f"races inside a program: {reason}")


class GlobalRaceChecker:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._candidates = kernel, ConflictCandidates(kernel)
        self._get_query_cache = functools.lru_cache(maxsize=256)(self._find_query_cache)
        self._query_caches: dict[object, _RaceQueryCache | UncheckedItem] = {}

    def _find_query_cache(self, overlaps: ArgumentOverlaps) -> _RaceQueryCache | UncheckedItem | None:
        if not (candidates := self._candidates.get_candidates_by_class(overlaps)):
            return None
        if (
            key := tuple((access_class, *other_classes) for access_class, other_classes in candidates.items())
        ) not in self._query_caches:
            try:
                self._query_caches[key] = _RaceQueryCache(self._kernel, candidates)
            except UnsupportedKernel as error:
                self._query_caches[key] = _build_unchecked_item(self._kernel, str(error))
        return self._query_caches[key]

    def reads_memory(self, launch: Launch, arguments: Sequence[Any]) -> bool:
        """Return whether `check_launch` reads global memory."""
        extents = self._candidates.get_extents(arguments)
        query_cache = self._get_query_cache(overlaps := find_argument_overlaps(extents, arguments))
        return isinstance(query_cache, _RaceQueryCache) and query_cache.reads_memory(
            _RaceQuery(launch, arguments, extents, overlaps)
        )

    def check_launch(self, launch: Launch, arguments: Sequence[Any]) -> Diagnostics:
        extents = self._candidates.get_extents(arguments)
        query_cache = self._get_query_cache(overlaps := find_argument_overlaps(extents, arguments))
        if isinstance(query_cache, _RaceQueryCache):
            diagnostics = query_cache.get_diagnostics(_RaceQuery(launch, arguments, extents, overlaps))
            if query_cache.may_lack_fence and launch.program_count > 1:
                return [*diagnostics, UncheckedItem(self._kernel.name, _UNFENCED_RELEASE_MESSAGE)]
            return diagnostics
        return [query_cache] if query_cache else []
