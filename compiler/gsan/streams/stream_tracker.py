"""Detects races between streams, and between a dependent launch and the kernels that it overlaps."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import ref

import torch

from tritonkit.compiler.analysis.memory_accesses import AccessKind
from tritonkit.compiler.analysis.paths import find_reachable_ops
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.launch_context import LaunchContext, attach_context
from tritonkit.compiler.findings.records import Access, Finding, Kind, Severity, UncheckedItem
from tritonkit.compiler.gsan.kernel_info import KernelInfo, Site
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.launch_values import Storages
from tritonkit.compiler.gsan.streams.footprints import LaunchUse, MergedUse, TorchUse, Use, check_conflict, merge_uses
from tritonkit.compiler.happens_before.streams import MAX_USES, AllocationHistories, StreamClocks
from tritonkit.compiler.happens_before.vector_clock import Timestamp
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.runtime.tensor_extents import compute_extent, get_tensor_geometry

_MAX_PENDING_WORK = 4096  # Older work has completed, because the driver's queue is shorter than this.
_MAX_CONCURRENT_KERNELS = 128  # The most kernels that can be resident on one GPU.
_STREAM_RACE_MESSAGE = (
    "these run on different streams, one writes bytes that the other accesses, and nothing orders them"
)
REUSE_AFTER_FREE_MESSAGE = (
    "a tensor was freed while one stream still used it, and another stream reuses its memory: call record_stream on it"
)
_USE_LIMIT_REASON = (
    f"streams: over {MAX_USES} uses of one tensor are not ordered with another stream: synchronize earlier"
)
_POSSIBLE_PREDECESSOR = "_tritonkit_possible_predecessor"
"""An attribute of a storage: the stamp and the operation of work whose operands may have had its memory."""
_DEPENDENT_LAUNCH_MESSAGE = "a dependent launch accesses bytes of the previous kernel before any gdc_wait"


def _is_dependency_wait(op: Op) -> bool:
    return op.name == "tt.grid_dependency_wait" or "griddepcontrol.wait" in op.get_string("asm_string")


def _is_launch_dependents(op: Op) -> bool:
    return op.name == "tt.grid_dependency_launch_dependents" or "launch_dependents" in op.get_string("asm_string")


def _group_by_argument(kernel_info: KernelInfo, sites: Sequence[Site]) -> list[tuple[int, bool, tuple[Site, ...]]]:
    """Return for each argument its position, whether any of `sites` writes it, and the sites that access it."""
    return [
        (position, any(site.access.kind is not AccessKind.LOAD for site in argument_sites), argument_sites)
        for position in kernel_info.accessed_arguments
        if (argument_sites := tuple(site for site in sites if position in site.origins))
    ]


class _KernelAccesses:
    """A kernel's sites by argument, and their order relative to `gdc_wait`."""

    def __init__(self, kernel_info: KernelInfo) -> None:
        self._sites = kernel_info.sites + kernel_info.im2col_sites
        self.all_sites = _group_by_argument(kernel_info, self._sites)
        self._kernel_info = kernel_info

    @functools.cached_property
    def _ops_before_wait(self) -> set[Op]:
        return find_reachable_ops(self._kernel_info.module, None, _is_dependency_wait)

    @functools.cached_property
    def has_release_before_wait(self) -> bool:
        """Whether the next launch may start before this one has waited for the previous one."""
        return any(map(_is_launch_dependents, self._ops_before_wait))

    @functools.cached_property
    def sites_before_wait(self) -> list[tuple[int, tuple[Site, ...], bool]]:
        """The sites that may run before `gdc_wait`, as (argument position, sites, is_certain).

        `is_certain` is False for sites that follow a conditional wait.
        """
        ops = self._kernel_info.module.top.walk()
        unconditional_ops = set(itertools.takewhile(lambda op: not _is_dependency_wait(op), ops))
        sites = [site for site in self._sites if site.access.op in self._ops_before_wait]
        return [
            (position, argument_sites, is_certain)
            for is_certain in (True, False)
            for position, _, argument_sites in _group_by_argument(
                self._kernel_info, [site for site in sites if (site.access.op in unconditional_ops) is is_certain]
            )
        ]


_get_kernel_accesses = cache_per_kernel(_KernelAccesses)


class TorchOperation(NamedTuple):
    file: str = ""
    line: int = 0
    name: str = ""
    is_opaque: bool = False
    is_memcpy: bool = False


class GraphReplay(NamedTuple):
    captured_work: list[WorkItem]
    number: int


class DeferredWork(NamedTuple):
    """Consecutive launches and torch operations on one stream, which are listed only if their uses are needed."""

    iterate_work: Callable[[], Iterator[WorkItem]]
    item_count: int
    unaddressed_operation: TorchOperation | None  # One whose operands include a tensor of unknown address.


class WorkItem(NamedTuple):
    """A launch, a torch operation or a graph replay, in the form that is cheapest to record."""

    stamp: Timestamp
    operation: LaunchInfo | TorchOperation | GraphReplay | DeferredWork
    operands: Any
    """For a launch, weak storages by position. For a torch operation, a list of (weak storage, is_write, geometry)."""
    context: LaunchContext | None

    def get_uses(self) -> Iterator[tuple[ref[torch.UntypedStorage], bool, LaunchUse | TorchUse]]:
        """Yield (storage, is_write, use) for each operand."""
        if isinstance(self.operation, DeferredWork):
            for work in self.operation.iterate_work():
                yield from work.get_uses()
            return
        if isinstance(self.operation, GraphReplay):
            for work in self.operation.captured_work:
                context = work.context and work.context.with_replay(self.operation.number)
                yield from work._replace(context=context).get_uses()
            return
        if isinstance(self.operation, LaunchInfo):
            for position, is_write, sites in _get_kernel_accesses(self.operation.kernel_info).all_sites:
                yield self.operands[position], is_write, LaunchUse(self.operation, position, sites, True, self.context)
            return
        for storage, is_write, geometry in self.operands:
            action = AccessKind.STORE if is_write else AccessKind.LOAD
            use = TorchUse(compute_extent(geometry), action, Access(*self.operation[:3]), self.operation.is_opaque)
            yield storage, action is AccessKind.STORE, use


class StreamChecker:
    """Checks each launch and torch operation against the unordered work on other streams.

    Work that is ordered after all earlier work cannot race with it. It is only queued in `_pending_work`, and its uses
    are computed when unordered work arrives.
    """

    def __init__(self, publish: Callable[[Finding | UncheckedItem], None], *, tracks_reuse: bool = True) -> None:
        self.streams, self._publish = StreamClocks(), publish
        self._captured_work: list[WorkItem] | None = None
        self._allocations = AllocationHistories[Use](tracks_reuse=tracks_reuse)
        self._latest_work: dict[Hashable, WorkItem] = {}  # Keyed by stream.
        # Per stream, the kernels before the latest that the next dependent launch can still overlap.
        self._overlapped_work: dict[Hashable, list[WorkItem]] = {}
        self._pending_work: deque[WorkItem | None] = deque(maxlen=_MAX_PENDING_WORK)
        self.unaddressed_work: dict[Hashable, tuple[Timestamp, TorchOperation]] = {}  # The latest on each stream.

    def record_launch(
        self,
        launch_info: LaunchInfo,
        storages: Storages,
        stream: Hashable,
        is_dependent: bool,
        context: LaunchContext | None = None,
    ) -> None:
        """Record and check a launch on `stream`. `is_dependent` is its `launch_pdl` option."""
        operands = {position: ref(storage) for position, storage in storages.items()}
        work = tuple.__new__(WorkItem, (self.streams.enqueue_work(stream), launch_info, operands, context))
        if not (is_dependent and (running := self._find_running_kernels(stream))):
            self._add_work(work)
            return
        accesses = _get_kernel_accesses(launch_info.kernel_info)
        overlapped = [use for item in running for _, _, use in item.get_uses()]
        for position, sites, is_certain in accesses.sites_before_wait:
            use = LaunchUse(launch_info, position, sites, is_certain, context)
            self._check_uses(overlapped, use, _DEPENDENT_LAUNCH_MESSAGE)
        self._add_work(work)
        if accesses.has_release_before_wait:
            self._overlapped_work[stream] = running[:_MAX_CONCURRENT_KERNELS]

    def _find_running_kernels(self, stream: Hashable) -> list[WorkItem]:
        """Return the kernels that a dependent launch on `stream` can overlap, the latest first."""
        last = self._latest_work.get(stream)
        if last and isinstance(last.operation, DeferredWork):
            last = [last, *last.operation.iterate_work()][-1]._replace(stamp=last.stamp)
        if not last or isinstance(last.operation, GraphReplay) or getattr(last.operation, "is_memcpy", False):
            return []
        return [
            item
            for item in (last, *self._overlapped_work.get(stream, ()))
            if not self.streams.has_completed(item.stamp)
        ]

    def get_latest_work(self, stream: Hashable) -> WorkItem:
        return self._latest_work[stream]

    def follows_all_work(self, stream: Hashable) -> bool:
        """Return whether all recorded work happens before the next work on `stream`."""
        return all(self.streams.is_ordered_before(work.stamp, stream) for work in self._latest_work.values())

    def has_launch_as_latest(self, stream: Hashable) -> bool:
        return stream in self._latest_work and isinstance(self._latest_work[stream].operation, LaunchInfo)

    def record_operation(
        self,
        stamp: Timestamp,
        operation: TorchOperation,
        read: Sequence[torch.Tensor] = (),
        written: Sequence[torch.Tensor] = (),
    ) -> None:
        operands = [
            (ref(storage := tensor.untyped_storage()), is_write, get_tensor_geometry(tensor, storage))
            for is_write, tensors in ((False, read), (True, written))
            for tensor in tensors
        ]
        self._add_work(tuple.__new__(WorkItem, (stamp, operation, operands, None)))  # Twice as fast as the constructor.

    def create_capture_checker(self, captured_work: list[WorkItem]) -> StreamChecker:
        """Return a checker of the branches of one graph, which appends their work to `captured_work`.

        That work is not compared with any outside the graph until it is replayed.
        """
        checker = StreamChecker(self._publish)
        checker.streams, checker._captured_work = self.streams, captured_work
        return checker

    def record_replay(self, replay: GraphReplay, stream: Hashable) -> None:
        self._add_work(WorkItem(self.streams.enqueue_work(stream), replay, [], None))

    def record_deferred_work(self, work: DeferredWork, stream: Hashable) -> None:
        self._pending_work.extend([None] * (work.item_count - 1))  # Each of its items displaces an older one.
        self._add_work(WorkItem(stamp := self.streams.enqueue_work(stream), work, [], None))
        if work.unaddressed_operation:
            self.unaddressed_work[stream] = stamp, work.unaddressed_operation

    def record_allocation(self, storage: torch.UntypedStorage, stream: Hashable) -> None:
        """Record that `storage` may reuse the memory of a tensor of unknown address, which `stream` may still use."""
        if (work := self.unaddressed_work.get(stream)) and not self.streams.has_completed(work[0]):
            setattr(storage, _POSSIBLE_PREDECESSOR, work)

    def _add_work(self, work: WorkItem) -> None:
        if self._captured_work is not None:
            self._captured_work.append(work)
        stream = work.stamp.key
        self._latest_work[stream] = work
        self._overlapped_work.pop(stream, None)
        self._pending_work.append(work)
        if len(self._latest_work) > 1 and not self.follows_all_work(stream):
            self._flush_pending_work(work)

    def _flush_pending_work(self, newest: WorkItem | None = None) -> None:
        """Move the pending work into the allocation histories, and check `newest` against them."""
        while self._pending_work:
            if not (work := self._pending_work.popleft()) or self.streams.has_completed(work.stamp):
                continue
            for storage, is_write, use in work.get_uses():
                history = self._allocations.get_history(storage, use.view.storage_start, use.view.storage_end)
                for candidate in (history, *history.predecessors) if work is newest else ():
                    for unordered_uses in candidate.find_unordered_uses(self.streams, work.stamp.key, is_write):
                        self._check_uses(
                            unordered_uses,
                            use,
                            _STREAM_RACE_MESSAGE if candidate is history else REUSE_AFTER_FREE_MESSAGE,
                        )
                if work is newest and (predecessor := getattr(storage(), _POSSIBLE_PREDECESSOR, None)):
                    self._check_possible_reuse(predecessor, use, work.stamp.key)
                history.add_use(self.streams, work.stamp, is_write, use, merge_uses)

    def _check_possible_reuse(
        self, predecessor: tuple[Timestamp, TorchOperation], use: LaunchUse | TorchUse, stream: Hashable
    ) -> None:
        stamp, operation = predecessor
        if use.launch_info and not self.streams.is_ordered_before(stamp, stream):
            reason = (
                f"streams: a tensor may reuse memory that {operation.name} at {operation.file}:{operation.line} "
                "still uses: wait for the stream on which the tensor was allocated"
            )
            self._publish(use.launch_info.build_unchecked_item(reason))

    def mark_reuse_deferred(self, storage: torch.UntypedStorage) -> None:
        """Record a `record_stream` call: the allocator will not reuse `storage` until its uses have completed."""
        self._flush_pending_work()
        start = storage.data_ptr()
        self._allocations.get_history(ref(storage), start, start + storage.nbytes()).is_free_deferred = True

    def _check_uses(self, earlier_uses: Iterable[Use], later: LaunchUse | TorchUse, message: str) -> None:
        """Publish the first conflict of `later` with `earlier_uses`, or an unchecked item if a pair is inconclusive.

        Pairs of two torch operations are ignored.
        """
        unchecked_item = None
        for earlier in earlier_uses:
            launches = [use.launch_info for use in (earlier, later) if use.launch_info]
            if not launches or earlier.view.end <= later.view.start or later.view.end <= earlier.view.start:
                continue
            if isinstance(earlier, MergedUse):
                unchecked_item = launches[-1].build_unchecked_item(_USE_LIMIT_REASON)
                continue
            for first, second in itertools.product(earlier.get_footprints(), later.get_footprints()):
                if is_conflict := check_conflict(first, second):
                    name, accesses = launches[-1].kernel_info.kernel.name, (first.access, second.access)
                    contexts = (use.context for use in (later, earlier) if isinstance(use, LaunchUse))
                    finding = Finding(Kind.STREAM_RACE, Severity.ERROR, name, message, accesses)
                    self._publish(attach_context(finding, *contexts))
                    return
                if is_conflict is None:
                    locations = " and ".join(
                        f"{footprint.access.file}:{footprint.access.line}" for footprint in (first, second)
                    )
                    unchecked_item = launches[-1].build_unchecked_item(
                        f"streams: nothing orders {locations}, which may touch the same bytes"
                    )
        if unchecked_item:
            self._publish(unchecked_item)
