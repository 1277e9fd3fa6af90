"""The streams of a script whose launches run in the CPU executor, and what the executor cannot check about them."""

import weakref
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tritonkit.compiler.findings.records import Access, Finding, Kind, Severity, UncheckedItem
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.launch_values import Storages
from tritonkit.compiler.gsan.streams.stream_tracker import REUSE_AFTER_FREE_MESSAGE
from tritonkit.compiler.happens_before.streams import StreamClocks
from tritonkit.compiler.happens_before.vector_clock import Timestamp
from tritonkit.compiler.runtime.hooks.cuda_emulation.graphs import is_capturing
from tritonkit.compiler.runtime.hooks.cuda_emulation.streams import (
    DEFAULT_STREAM_KEY,
    EmulatedStream,
    get_current_stream,
    is_backward_stream_wrong,
)
from tritonkit.compiler.runtime.hooks.torch_dispatch import get_caller_location

_REAL_STREAMS_REASON = "streams: the script uses several streams of a GPU, but the CPU runs its launches: omit --target"
_BACKWARD_REASON = "streams: a GPU runs each step of a backward pass on its forward step's stream: check it on a GPU"
_UNTAGGED_REASON = (
    "streams: a torch operation used its tensor as a host tensor, as happens after torch.compile: check it on a GPU"
)
_FREED_REASON = (
    "streams: a tensor was freed before its own stream waited for this launch, so a GPU may reuse its memory: "
    "wait, or call record_stream"
)

_MAX_FREED_LAUNCHES = 64  # Kept for each stream.

_Uses = weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, Timestamp]]
"""The latest use of each storage on each stream."""


class _SideLaunch(NamedTuple):
    """A launch that accessed the argument at `position` on another stream than the one that allocated it."""

    stamp: Timestamp
    launch_info: LaunchInfo
    position: int
    byte_count: int

    def describe_access(self) -> Access:
        kernel_info = self.launch_info.kernel_info
        access = next(
            site.access for site in kernel_info.sites + kernel_info.im2col_sites if self.position in site.origins
        )
        return self.launch_info.describe_access(access.op, str(access.kind), position=self.position)


@dataclass
class _Allocation:
    stream: Hashable  # The caching allocator gives freed memory to the next allocation on this stream.
    launches: dict[Hashable, _SideLaunch] = field(default_factory=dict)  # The latest on each other stream.
    is_free_deferred: bool = False


class ExecutorStreams:
    def __init__(self, clocks: StreamClocks, publish: Callable[[Finding | UncheckedItem], None]) -> None:
        self._clocks, self._publish = clocks, publish
        self.handles: set[int] = set()  # Of the streams that the script has used. Empty if it names no CUDA device.
        self._kernel_name = ""
        self._allocations: weakref.WeakKeyDictionary[torch.UntypedStorage, _Allocation] = weakref.WeakKeyDictionary()
        self._host_uses, self._launch_uses = _Uses(), _Uses()
        self._freed_launches: dict[Hashable, list[_SideLaunch]] = {}  # By the stream that may reuse their memory.
        self._previous_users = weakref.WeakKeyDictionary[torch.UntypedStorage, _SideLaunch]()

    def resolve_stream(self, kernel_name: str = "") -> Hashable:
        """Return the key of the current stream, for a launch of `kernel_name` or else for a device operation."""
        self._kernel_name = kernel_name or self._kernel_name
        stream: Any = torch.cuda.current_stream()
        if self.handles or stream.cuda_stream or not kernel_name:
            self.handles.add(stream.cuda_stream)
        if len(self.handles) > 1 and self._kernel_name:
            if not isinstance(stream, EmulatedStream):
                self._publish(UncheckedItem(self._kernel_name, _REAL_STREAMS_REASON))
            elif is_backward_stream_wrong():
                self._publish(UncheckedItem(self._kernel_name, _BACKWARD_REASON))
        return stream.key if isinstance(stream, EmulatedStream) else DEFAULT_STREAM_KEY

    def record_allocations(self, storages: Iterable[torch.UntypedStorage], stream: Hashable) -> None:
        """Record that `storages` were allocated on `stream`. Any other is assumed to belong to the default stream."""
        for storage in storages if stream != DEFAULT_STREAM_KEY or self._freed_launches else ():
            self._allocations[storage] = _Allocation(stream, is_free_deferred=is_capturing())  # A graph's pool.
            if storage.nbytes():
                self._reuse_memory(storage, stream)

    def _reuse_memory(self, storage: torch.UntypedStorage, stream: Hashable) -> None:
        """Give `storage` a freed block of its size. Whether it gets part of another depends on the whole cache."""
        freed = self._freed_launches.pop(stream, [])
        freed = [launch for launch in freed if not self._clocks.is_ordered_before(launch.stamp, stream)]
        if previous := next((launch for launch in freed if launch.byte_count == storage.nbytes()), None):
            self._previous_users[storage] = previous
            freed = [launch for launch in freed if launch is not previous]
        else:
            for launch in freed:
                self._publish(launch.launch_info.build_unchecked_item(_FREED_REASON))
        if freed:
            self._freed_launches[stream] = freed[-_MAX_FREED_LAUNCHES:]

    def check_reuse(
        self, storages: Iterable[torch.UntypedStorage], stream: Hashable, writer: tuple[str, int, str]
    ) -> None:
        """Check a write of `storages` on `stream`. `writer` has the file, the line and the name of its operation."""
        for storage in storages if self._previous_users else ():
            previous = self._previous_users.pop(storage, None)
            if previous and not self._clocks.is_ordered_before(previous.stamp, stream):
                name, accesses = (
                    previous.launch_info.kernel_info.kernel.name,
                    (previous.describe_access(), Access(*writer)),
                )
                self._publish(Finding(Kind.STREAM_RACE, Severity.ERROR, name, REUSE_AFTER_FREE_MESSAGE, accesses))

    def _get_allocation(self, storage: torch.UntypedStorage) -> _Allocation:
        return self._allocations.setdefault(storage, _Allocation(DEFAULT_STREAM_KEY))

    def defer_free(self, storage: torch.UntypedStorage) -> None:
        self._get_allocation(storage).is_free_deferred = True

    def record_host_operation(self, storages: Collection[torch.UntypedStorage]) -> None:
        """Record an operation on tensors without the CUDA tag, which a GPU may run on the current stream."""
        stream = get_current_stream().key
        self._record_use(storages, stream, self._clocks.enqueue_work(stream), self._host_uses, self._launch_uses)

    def _record_use(
        self, storages: Iterable[torch.UntypedStorage], stream: Hashable, stamp: Timestamp, uses: _Uses, others: _Uses
    ) -> None:
        """Add a use of `storages` to `uses`, and list the kernel if one in `others` may be concurrent with it."""
        for storage in storages:
            uses.setdefault(storage, {})[stream] = stamp
            if not all(self._clocks.is_ordered_before(other, stream) for other in others.get(storage, {}).values()):
                self._publish(UncheckedItem(self._kernel_name, _UNTAGGED_REASON))

    def record_launch(self, launch_info: LaunchInfo, storages: Storages, stream: Hashable) -> None:
        """Record the latest launch on `stream`, which accesses `storages`."""
        stamp = self._clocks.get_latest_work(stream)
        self._record_use(storages.values(), stream, stamp, self._launch_uses, self._host_uses)
        if self._previous_users:
            self.check_reuse(storages.values(), stream, (*get_caller_location(), f"launch of {self._kernel_name}"))
        for position, storage in storages.items() if any(self.handles) else ():
            if (allocation := self._get_allocation(storage)).stream != stream and position in launch_info.extents:
                if not allocation.launches:
                    weakref.finalize(storage, self._record_free, allocation).atexit = False
                allocation.launches[stream] = _SideLaunch(stamp, launch_info, position, storage.nbytes())

    def _record_free(self, allocation: _Allocation) -> None:
        for launch in () if allocation.is_free_deferred else allocation.launches.values():
            if not self._clocks.is_ordered_before(launch.stamp, allocation.stream):
                self._freed_launches.setdefault(allocation.stream, []).append(launch)
