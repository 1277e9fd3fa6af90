"""State that GSan keeps between launches: stream order, poisoned storages, and storages shared between processes."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from weakref import WeakKeyDictionary

import torch

from tritonkit.compiler.compat.arguments import get_base_tensor
from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.findings.records import Access, Finding, UncheckedItem
from tritonkit.compiler.findings.stacks import CallSite
from tritonkit.compiler.gsan.autotuning import get_trial, trial_state
from tritonkit.compiler.gsan.gpu.device import Device
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.launch_values import StorageAttributes, Storages
from tritonkit.compiler.gsan.saved_tensors import AUTOGRAD_ATTRIBUTES, SavedTensorTracker, may_read_overwritten
from tritonkit.compiler.gsan.streams.executor_streams import ExecutorStreams
from tritonkit.compiler.gsan.streams.process_sharing import ProcessSharing, process_groups
from tritonkit.compiler.gsan.streams.stream_tracker import (
    DeferredWork,
    GraphReplay,
    StreamChecker,
    TorchOperation,
    WorkItem,
)
from tritonkit.compiler.gsan.uninitialized import POISON_STATE, UninitializedTracker, record_writes, wait_for_fills
from tritonkit.compiler.happens_before.vector_clock import Timestamp
from tritonkit.compiler.runtime.hooks.cuda_emulation.streams import DEFAULT_STREAM_KEY
from tritonkit.compiler.runtime.hooks.cuda_graphs import CapturedGraph, get_capturing_graph, open_captures
from tritonkit.compiler.runtime.hooks.streams import get_current_stream_key, get_stream_key
from tritonkit.compiler.runtime.hooks.torch_dispatch import (
    Operation,
    get_caller_location,
    is_emulating_device,
    is_thread_observed,
)

_UNOBSERVED_THREAD_REASON = "torch's operations on the launching thread, which was started before the check"
_captured_work: WeakKeyDictionary[CapturedGraph, list[WorkItem]] = WeakKeyDictionary()
_get_storage, _is_cuda = torch.Tensor.untyped_storage, operator.attrgetter("is_cuda")


type WorkObserver = Callable[[WorkItem | None, Launch | None], None]
"""Receives each work item of a thread, with its launch if it is one. None stands for work that can differ each time."""


@functools.lru_cache(4096)
def _describe_operation(site: CallSite, name: str, is_opaque: bool, is_memcpy: bool) -> TorchOperation:
    return TorchOperation(*site[:2], name, is_opaque, is_memcpy)


class LaunchTracker:
    """Receives launches and, as a `DispatchListener`, torch's allocations and operations."""

    def __init__(
        self,
        publish: Callable[[Finding | UncheckedItem], None],
        *,
        on_gpu: bool,
        get_device: Callable[[], Device] | None = None,
    ) -> None:
        """`get_device` returns the GPU on which launches are checked, and is None for the CPU checker."""
        self._publish, self._on_gpu, self._lock = publish, on_gpu, threading.RLock()
        self._stream_checker = StreamChecker(publish, tracks_reuse=on_gpu)
        self.streams = self._stream_checker.streams
        self._capture_checkers: WeakKeyDictionary[CapturedGraph, StreamChecker] = WeakKeyDictionary()
        self._uninitialized = UninitializedTracker(publish, get_device)
        self.saved_tensors = SavedTensorTracker(publish)
        self._process_sharing = ProcessSharing(on_gpu=on_gpu)
        self._executor_streams = ExecutorStreams(self.streams, publish)
        self._observers: dict[int, WorkObserver] = {}  # Keyed by thread.

    @contextlib.contextmanager
    def notify_observer(self, observer: WorkObserver) -> Iterator[None]:
        self._observers[thread := threading.get_ident()] = observer
        try:
            yield
        finally:
            del self._observers[thread]

    def _notify(self, work: WorkItem | None, launch: Launch | None = None) -> None:
        if observer := self._observers.get(threading.get_ident()):
            observer(work, launch)

    def find_exclusive_stream(self, storages: Sequence[torch.UntypedStorage]) -> Hashable | None:
        """Return the current stream, unless work on `storages` can have a finding that involves earlier work."""
        attributes = set[str]().union(*map(vars, storages))
        if POISON_STATE in attributes or trial_state.trial or may_read_overwritten(storages, attributes):
            return None
        with self._lock:
            stream = self._get_current_stream()
            is_exclusive = self._stream_checker.follows_all_work(stream) and not self._process_sharing.may_share(
                storages
            )
        return stream if is_exclusive else None

    def record_deferred_work(self, work: DeferredWork, stream: Hashable) -> None:
        with self._lock:
            self._stream_checker.record_deferred_work(work, stream)

    def on_allocation(self, tensor: torch.Tensor) -> None:
        if self._observers:
            self._notify(None)
        if is_emulating_device():
            self._executor_streams.record_allocations(
                [tensor.untyped_storage()], self._executor_streams.resolve_stream()
            )
        if self._stream_checker.unaddressed_work and (tensor.is_cuda or not self._on_gpu):
            with self._lock:
                self._stream_checker.record_allocation(tensor.untyped_storage(), self._get_current_stream())
        is_checked = tensor.is_cuda or (tensor.is_cpu and not self._on_gpu)
        is_filled = torch.are_deterministic_algorithms_enabled() and torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
        if is_checked and not is_filled and tensor.untyped_storage().nbytes():
            self._uninitialized.poison_tensor(tensor)

    def on_host_read(self, tensor: torch.Tensor, name: str) -> None:
        with self._lock:
            self._uninitialized.check_read(tensor, Access(*get_caller_location(), name))

    def on_record_stream(self, tensor: torch.Tensor) -> None:
        self._notify(None)
        with self._lock:
            self._stream_checker.mark_reuse_deferred(tensor.untyped_storage())
            self._executor_streams.defer_free(tensor.untyped_storage())

    def mark_shared(self, storage: torch.UntypedStorage) -> None:
        self._process_sharing.mark_shared(storage)

    def before_operation(self, operation: Operation) -> None:
        if wait_for_fills(map(_get_storage, operation.read + operation.written)):
            operation.may_hold_poison = True
            with self._lock:
                self._uninitialized.before_operation(operation)
        if operation.schema.is_opaque:  # It may launch Triton kernels, which must be ordered after it.
            self._add_operation(operation)

    def after_operation(self, operation: Operation, side_stamps: Sequence[Timestamp]) -> None:
        if operation.may_hold_poison:
            with self._lock:
                self._uninitialized.after_operation(operation)
        if self._observers and operation.schema.is_variable():
            self._notify(None)
        self.saved_tensors.record_operation(operation)
        self._add_operation(operation, side_stamps, skip_if_launched=operation.schema.is_opaque)

    def _add_operation(
        self, operation: Operation, side_stamps: Sequence[Timestamp] = (), *, skip_if_launched: bool = False
    ) -> None:
        """Record a torch operation. `skip_if_launched` omits it from a stream whose latest work is a launch."""
        read, written, schema = operation.read, operation.written, operation.schema
        stream: Hashable = DEFAULT_STREAM_KEY
        if self._on_gpu:
            if not all(map(_is_cuda, read + written)):
                read, written = list(filter(_is_cuda, read)), list(filter(_is_cuda, written))
            if not (read or written):
                return
            handle = torch._C._cuda_getCurrentRawStream(device := (read or written)[0].get_device())
            if handle and torch._C._cuda_isCurrentStreamCapturing() and not get_capturing_graph():
                return
            stream = get_stream_key(device, handle)
        elif operation.is_on_device:
            stream = self._executor_streams.resolve_stream()
            self._executor_streams.record_allocations(map(_get_storage, operation.created), stream)
            self._executor_streams.check_reuse(map(_get_storage, written), stream, (*operation.site[:2], schema.name))
        elif self._executor_streams.handles:  # The script uses an emulated device, and this operation ran on the host.
            self._executor_streams.record_host_operation(list(map(_get_storage, read + written)))
            return
        is_memcpy = schema.is_copy and operation.is_memcpy
        description = _describe_operation(operation.site, schema.name, schema.is_opaque, is_memcpy)
        with self._lock:
            checker = self._get_stream_checker() if open_captures else self._stream_checker
            for stamp in side_stamps:
                if stamp.key != stream:
                    checker.record_operation(stamp, description, read, written)
            if not (skip_if_launched and checker.has_launch_as_latest(stream)):
                checker.record_operation(self.streams.enqueue_work(stream), description, read, written)
                if self._observers:
                    self._notify(checker.get_latest_work(stream))

    def _get_stream_checker(self) -> StreamChecker:
        """Return the checker of the graph that is capturing the current stream, or else that of eager work."""
        if not (open_captures and (graph := get_capturing_graph())):
            return self._stream_checker
        if graph not in self._capture_checkers:
            captured_work = _captured_work.setdefault(graph, [])
            self._capture_checkers[graph] = self._stream_checker.create_capture_checker(captured_work)
        return self._capture_checkers[graph]

    def record_replay(self, graph: CapturedGraph) -> None:
        self._uninitialized.record_replay(graph)
        if captured_work := _captured_work.get(graph):
            with self._lock:
                replay = GraphReplay(captured_work, graph.replay_count)
                self._stream_checker.record_replay(replay, self._get_current_stream())

    def _get_current_stream(self) -> Hashable:
        if self._on_gpu:
            return get_current_stream_key(torch._C._cuda_getDevice())
        return self._executor_streams.resolve_stream()

    def _resolve_stream(self, launch: Launch) -> Hashable:
        if self._on_gpu:
            return get_stream_key(None, launch.stream)
        return self._executor_streams.resolve_stream(launch.kernel.name)

    def record_unchecked_launch(self, launch: Launch) -> None:
        wait_for_fills(tensor.untyped_storage() for tensor in map(get_base_tensor, launch.args) if tensor is not None)
        with self._lock:
            self._get_stream_checker().record_operation(
                self.streams.enqueue_work(self._resolve_stream(launch)), TorchOperation()
            )

    def prepare_launch(
        self, launch: Launch, launch_info: LaunchInfo, storages: Storages, attributes: StorageAttributes
    ) -> LaunchInfo:
        """Do what must precede the start of `launch`, and return `launch_info` with its poison sites set."""
        has_poison = POISON_STATE in attributes and wait_for_fills(storages.values())
        if trial := trial_state.trial and get_trial(launch):
            trial.check.before_launch(trial, launch, launch_info, storages)
        if not has_poison:
            return launch_info
        with self._lock:
            return self._uninitialized.prepare_launch(launch, launch_info, storages)

    def record_launch(
        self, launch: Launch, launch_info: LaunchInfo, storages: Storages, attributes: StorageAttributes
    ) -> None:
        """Check `launch`, which has started, for stream races, and record what it writes."""
        if not is_thread_observed():
            self._publish(launch_info.build_unchecked_item(_UNOBSERVED_THREAD_REASON))
        with self._lock:
            stream = self._resolve_stream(launch)
            checker = self._get_stream_checker() if open_captures else self._stream_checker
            checker.record_launch(launch_info, storages, stream, launch.kernel.is_dependent, launch.context)
            if self._observers:
                self._notify(checker.get_latest_work(stream), launch)
            if not self._on_gpu:
                self._executor_streams.record_launch(launch_info, storages, stream)
            if POISON_STATE in attributes:
                record_writes(launch, launch_info, storages)
        if process_groups or self._process_sharing.may_have_shared_storage:
            for reason in self._process_sharing.iter_unchecked_reasons(launch_info, storages):
                self._publish(launch_info.build_unchecked_item(reason))
        if not AUTOGRAD_ATTRIBUTES.isdisjoint(attributes):
            self.saved_tensors.record_launch(launch, launch_info, storages)

    def flush(self) -> None:
        """Wait for the pending searches, and publish their findings."""
        with self._lock:
            self._uninitialized.flush()

    def discard_pending(self) -> None:
        self._uninitialized.discard_pending()
