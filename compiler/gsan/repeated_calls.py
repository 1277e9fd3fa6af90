"""Checks repeated calls of a graph that Inductor generated with little host work.

Such a graph is straight-line code: inputs of the same geometry give the same launches and torch operations, on tensors
of the same geometry. One call is therefore *recorded*, and later ones are *repeated*: torch's operations are not
observed, and a launch whose addresses have been seen starts its instrumented variant at once. The device checks every
launch as usual. The stream checker gets the whole call as one item, which it expands only if it needs the accesses.
"""

from __future__ import annotations

import collections
import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import ref

import torch

from tritonkit.compiler.compat.kernel import Grid, Kernel, Launch
from tritonkit.compiler.compat.launch_context import ALLOCATION_SITE, LaunchContext
from tritonkit.compiler.findings.stacks import capture_stack
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.saved_tensors import may_overwrite_saved
from tritonkit.compiler.gsan.streams.stream_tracker import DeferredWork, TorchOperation, WorkItem
from tritonkit.compiler.gsan.streams.trackers import LaunchTracker
from tritonkit.compiler.runtime.dispatch.call_signature import TENSOR_TYPES
from tritonkit.compiler.runtime.hooks.compiled_graphs import graph_call_state
from tritonkit.compiler.runtime.hooks.streams import collect_recorded_stamps
from tritonkit.compiler.runtime.native_launcher import NO_HOOKS
from tritonkit.compiler.runtime.tensor_extents import move_geometry

_MAX_RECORDINGS = 256
_MAX_ADDRESS_SETS = 4  # The cached launches of a recording, as a multiple of the work items of one call.
_TENSOR_TYPES, _SCALAR_TYPES = frozenset(TENSOR_TYPES), frozenset((int, float, bool, type(None)))
_Tensor, _Storage = torch.Tensor, torch.UntypedStorage


class _CachedLaunch(NamedTuple):
    kernel: Kernel
    grid: Grid
    values: tuple[Any, ...]  # As in `Launch`, with an address for each tensor.
    tensor_indices: list[tuple[int, int]]  # The index of each tensor in `values`, and in the tuner's arguments.
    written_inputs: list[int]  # The indices, in the tuner's arguments, of the graph's inputs that it writes.
    launch_info: LaunchInfo
    context: LaunchContext | None


@dataclass(slots=True)
class _Recording:
    """The calls of one graph on one stream, from one Python stack, with inputs of one geometry."""

    stream: Hashable
    call_count: int = 0
    is_repeatable: bool = True
    work: list[tuple[int, WorkItem]] = field(default_factory=list)  # Each after the number of launches up to it.
    boundary_indices: dict[int, int] = field(default_factory=dict)
    """For the id of each weak storage in `work` that is an input or an output, its index among those."""
    unaddressed_operation: TorchOperation | None = None  # One with an operand that is neither input nor output.
    launches: dict[tuple[Any, ...], _CachedLaunch] = field(default_factory=dict)


class _FreedStorage:
    """Gives a dead weak reference, which stands for the storage of an intermediate result."""


def _list_tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    return [value for value in values if type(value) in _TENSOR_TYPES]


class _Call:
    """One recorded or repeated call. It keeps no tensor alive after that tensor's launch."""

    def __init__(self, owner: CallRepeater, recording: _Recording, storages: Sequence[torch.UntypedStorage]) -> None:
        self._owner, self.recording, self._launch_count = owner, recording, 0
        self._boundary: list[ref[torch.UntypedStorage]] = []  # The storages of the inputs, and then of the outputs.
        self._boundary_addresses: list[int] = []
        self._add_boundary(storages)
        self._has_returned = False
        self._observed_work: list[tuple[int, WorkItem]] = []
        self._launches: dict[int, tuple[LaunchInfo, LaunchContext | None]] = {}  # Numbered from 1.
        self._pending_launch: tuple[tuple[Any, ...] | None, tuple[Any, ...]] | None = None  # Its key and arguments.

    def _add_boundary(self, storages: Sequence[torch.UntypedStorage]) -> None:
        self._boundary += map(ref, storages)
        self._boundary_addresses += map(_Storage.data_ptr, storages)

    @functools.cached_property
    def _input_ids(self) -> set[int]:
        return {id(storage()) for storage in self._boundary}

    def run(self, run_graph: Callable[[], Any]) -> Any:
        graph_call_state.interceptor = self
        try:
            with self._owner.tracker.notify_observer(self._observe_work):
                outputs = run_graph()
        finally:
            graph_call_state.interceptor = self._pending_launch = None
        with torch._C.DisableTorchFunction():
            self._add_boundary(list(map(_Tensor.untyped_storage, _list_tensors(outputs))))
        self._has_returned = True
        return outputs

    def try_launch(self, tuner: Any, args: tuple[Any, ...], stream: int) -> bool:
        self._launch_count = number = self._launch_count + 1
        addresses = [value.data_ptr() if type(value) in _TENSOR_TYPES else value for value in args]
        key = (number, tuner, *addresses) if _SCALAR_TYPES.issuperset(map(type, addresses)) else None
        cached = self.recording.launches.get(key) if key else None
        if not cached or (cached.written_inputs and may_overwrite_saved(args[each] for each in cached.written_inputs)):
            self._pending_launch = key, args
            return False
        kernel, grid, values, tensor_indices, _, launch_info, context = cached
        launch_args = [*values]
        for index, tuner_index in tensor_indices:
            launch_args[index] = args[tuner_index]
        launch = Launch(kernel, grid, stream, NO_HOOKS, tuple(launch_args), False, context)
        launch.values, self._pending_launch = values, None
        self._owner.repeat_launch(launch, launch_info)
        self._launches[number] = launch_info, launch.context
        return True

    def _observe_work(self, work: WorkItem | None, launch: Launch | None) -> None:
        pending_launch, self._pending_launch = self._pending_launch, None
        if not work or (launch and (launch.kernel.is_dependent or not pending_launch)):
            self.recording.is_repeatable = False
            return
        self._observed_work.append((self._launch_count, work))
        if launch and pending_launch and isinstance(work.operation, LaunchInfo):
            self._launches[self._launch_count] = work.operation, work.context
            key, args = pending_launch
            if key and self._owner.is_repeatable(launch.kernel):
                self._cache_launch(key, args, launch, work)

    def _cache_launch(self, key: tuple[Any, ...], args: tuple[Any, ...], launch: Launch, work: WorkItem) -> None:
        launch_info, storages = work.operation, work.operands
        assert isinstance(launch_info, LaunchInfo)
        tuner_indices = {id(value): index for index, value in enumerate(args) if type(value) in _TENSOR_TYPES}
        values, tensor_indices, recording = list(launch.args), [], self.recording
        for index, value in enumerate(values):
            if id(value) in tuner_indices:
                values[index] = value.data_ptr()
                tensor_indices.append((index, tuner_indices[id(value)]))
            elif isinstance(value, _Tensor | tuple) or (type(value) is float and not value):  # -0.0 equals 0.0.
                return
        if 0 < _MAX_ADDRESS_SETS * len(recording.work) <= len(recording.launches):
            recording.launches.clear()
        written_ids = self._input_ids.intersection(
            id(storages[each]()) for each in launch_info.kernel_info.writing_sites
        )
        written_inputs = [
            each for _, each in tensor_indices if written_ids and id(args[each].untyped_storage()) in written_ids
        ]
        launch_info.prepared_launches = launch_info.prepared_launches or {}
        fields = launch.kernel, launch.grid, tuple(values), tensor_indices, written_inputs, launch_info, launch.context
        recording.launches[key] = _CachedLaunch(*fields)

    def complete_recording(self, has_recorded_event: bool) -> None:
        """Store the observed work, if it can count as one item: nothing waited for a part of it."""
        recording, stamps = self.recording, [work.stamp for _, work in self._observed_work]
        is_on_one_stream = {stamp.key for stamp in stamps} == {recording.stream}
        if has_recorded_event or not is_on_one_stream or self._owner.tracker.streams.has_completed(stamps[0]):
            recording.is_repeatable = False
        else:
            recording.boundary_indices = {id(storage): index for index, storage in enumerate(self._boundary)}
            recording.work = self._observed_work
            recording.unaddressed_operation = self._find_unaddressed_operation()

    def _get_known_indices(self) -> dict[int, int]:
        """Return the recording's `boundary_indices`, without the outputs if this call raised an exception."""
        return {key: index for key, index in self.recording.boundary_indices.items() if index < len(self._boundary)}

    def _find_unaddressed_operation(self) -> TorchOperation | None:
        indices = self._get_known_indices()
        for _, work in reversed(self.recording.work):
            if isinstance(work.operation, TorchOperation) and any(id(each[0]) not in indices for each in work.operands):
                return work.operation
        return None

    def build_deferred_work(self) -> DeferredWork:
        operation = self.recording.unaddressed_operation if self._has_returned else self._find_unaddressed_operation()
        return DeferredWork(self._iterate_work, len(self.recording.work), operation)

    def _iterate_work(self) -> Iterator[WorkItem]:
        """Yield the work of this repeated call: that of the recorded one, with its own storages and addresses.

        A torch operation's intermediate operands are omitted, since only launches reveal their addresses. If the call
        raised an exception, the operations between its last launch and the next one may not have run.
        """
        indices = self._get_known_indices()
        storages = collections.defaultdict[int, Any](lambda: ref(_FreedStorage()))
        storages.update((key, self._boundary[index]) for key, index in indices.items())
        for number, work in self.recording.work:
            if number > self._launch_count:
                return
            if isinstance(operation := work.operation, TorchOperation):
                if number == self._launch_count and not self._has_returned:
                    operation = operation._replace(is_opaque=True)
                operands = [
                    (storages[key], is_write, move_geometry(geometry, self._boundary_addresses[indices[key]]))
                    for storage, is_write, geometry in work.operands
                    if (key := id(storage)) in indices
                ]
                yield work._replace(operation=operation, operands=operands)
            elif launch := self._launches.get(number):
                arguments = {position: storages[id(storage)] for position, storage in work.operands.items()}
                yield WorkItem(work.stamp, launch[0], arguments, launch[1])


def _describe_inputs(inputs: Sequence[Any], storages: Sequence[torch.UntypedStorage]) -> tuple[Any, ...]:
    """Return all that a graph's work and its findings depend on, apart from the addresses of `storages`."""
    tensors, addresses = _list_tensors(inputs), list(map(_Storage.data_ptr, storages))
    return (
        *(tuple(map(get, tensors)) for get in (_Tensor.size, _Tensor.stride, _Tensor.storage_offset)),
        tuple(map(_Storage.nbytes, storages)),
        tuple(map(dict(zip(addresses, itertools.count())).get, addresses)),  # Which inputs share a storage.
        tuple([storage.__dict__.get(ALLOCATION_SITE) for storage in storages]),
        tuple([value if type(value) in _SCALAR_TYPES else type(value) for value in inputs]),
    )


class CallRepeater:
    """Runs the graph calls of one check.

    `repeat_launch` starts a launch that equals the earlier one with the given `LaunchInfo`, and replaces its context.
    `is_repeatable` tells whether that is all which a kernel's launches need.
    """

    def __init__(
        self,
        tracker: LaunchTracker,
        repeat_launch: Callable[[Launch, LaunchInfo], None],
        is_repeatable: Callable[[Kernel], bool],
    ) -> None:
        self.tracker, self.repeat_launch, self.is_repeatable = tracker, repeat_launch, is_repeatable
        self._get_recording: Callable[..., _Recording] = functools.lru_cache(_MAX_RECORDINGS)(
            lambda stream, *_: _Recording(stream)
        )

    def _create_call(self, graph: Hashable, inputs: Sequence[Any]) -> _Call | None:
        """Return the call of `graph`, or None if it can be neither recorded nor repeated."""
        with torch._C.DisableTorchFunction():
            tensors = [value for value in inputs if isinstance(value, _Tensor)]
            if not all(type(each) in _TENSOR_TYPES and each.layout is torch.strided for each in tensors):
                return None
            storages = list(map(_Tensor.untyped_storage, tensors))
            if (stream := self.tracker.find_exclusive_stream(storages)) is None:
                return None
            stack, description = capture_stack(sys._getframe()), _describe_inputs(inputs, storages)
        recording = self._get_recording(stream, graph, *map(id, stack[::2]), *stack[1::2], *description)
        recording.call_count += 1
        is_first = recording.call_count == 1  # It may autotune, and with dynamic shapes it is often the only one.
        return _Call(self, recording, storages) if recording.is_repeatable and not is_first else None

    def call_graph(self, graph: Hashable, inputs: Sequence[Any], run_graph: Callable[[], Any]) -> Any:
        if not (call := self._create_call(graph, inputs)):
            return run_graph()
        if call.recording.work:
            try:
                with torch._C._DisableTorchDispatch():
                    return call.run(run_graph)
            finally:
                self.tracker.record_deferred_work(call.build_deferred_work(), call.recording.stream)
        with collect_recorded_stamps() as event_stamps:
            outputs = call.run(run_graph)
        call.complete_recording(bool(event_stamps))
        return outputs
