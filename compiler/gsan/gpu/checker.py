"""GSan's GPU backend: runs an instrumented variant instead of each kernel. Launches remain asynchronous."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.errors import KernelFailed, UnsupportedKernel
from tritonkit.compiler.findings.records import Finding, Kind, UncheckedItem
from tritonkit.compiler.gsan.gpu.device import Device, get_current_device
from tritonkit.compiler.gsan.gpu.graph_allocations import GraphAllocations
from tritonkit.compiler.gsan.gpu.graph_state import GraphState, get_graph_state, graph_states
from tritonkit.compiler.gsan.gpu.launch_parameters import prepare_launch
from tritonkit.compiler.gsan.gpu.launch_queue import LaunchQueue
from tritonkit.compiler.gsan.gpu.pool import ShadowPool
from tritonkit.compiler.gsan.gpu.report_buffer import (
    MAX_PENDING_LAUNCHES,
)
from tritonkit.compiler.gsan.gpu.sync_log import SyncLog
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.options import Options
from tritonkit.compiler.gsan.shadow.cells import CELL_BYTES, EPOCH
from tritonkit.compiler.runtime.hooks.cuda_graphs import CapturedGraph, get_capturing_graph, open_captures

_MAX_PENDING_GRAPHS = 256  # A pending graph's buffers are retained, even if the graph is deleted.
_FULL_TABLE_REASON = "raw addresses: the number of allocations has grown too much since the capture: capture it again"


class _DeviceState:
    def __init__(self, device: Device) -> None:
        self.get_pool = functools.cache(functools.partial(ShadowPool, device))
        self._device, self.queue = device, LaunchQueue(device)
        self.streams: set[int] = set()  # Those of the launches in `queue`.
        self.previous_queue: LaunchQueue | None = None  # Its launches precede those of `queue`.
        self.retired_launches: deque[object] = deque()
        """Completed launches, of which each new one frees one. Freed all at once, they would leave Python's garbage
        collector to count 2,048 launches as growth, and to scan the program's whole heap again and again."""
        self._has_previous_completed: Callable[[], bool] = lambda: True
        self.replayed_graphs: dict[GraphState, None] = {}  # Those whose reports have not been read.
        self.pending_count = 0  # Launches and replays since the last flush.
        self.flush_threshold = 0
        """How many to enqueue before reports are read. It grows while a fault recurs, since each read waits."""

    def swap_queues(self, stream: int) -> bool:
        """Continue in the previous queue, if its launches have completed with no report. Return whether that is so."""
        previous = self.previous_queue or LaunchQueue(self._device)
        self.previous_queue = previous
        if self.streams != {stream} or self.queue.sync_logs or not self._has_previous_completed():
            return False
        if previous.report_buffer.has_records:
            return False
        self.retired_launches = deque(previous.launches)
        previous.discard_launches()
        self._has_previous_completed = self._device.record_event(stream)
        self.queue, self.previous_queue = previous, self.queue
        return True

    def discard_launches(self) -> None:
        for queue in filter(None, (self.previous_queue, self.queue)):
            queue.discard_launches()
        self.streams, self.replayed_graphs, self.pending_count = set(), {}, 0
        self.retired_launches.clear()


class GpuChecker:
    """Checks launches on the GPU. A launch is pending until its reports are flushed. Not thread-safe."""

    def __init__(
        self,
        options: Options,
        publish: Callable[[Finding | UncheckedItem], None],
        get_device: Callable[[], Device] = get_current_device,
    ) -> None:
        self._options, self._publish, self._get_device = options, publish, get_device
        self._states: dict[Device, _DeviceState] = {}
        self._shared_sites: set[Hashable] = set()

    def launch(
        self,
        launch: Launch,
        launch_info: LaunchInfo,
        arguments: Sequence[Any],
        before_launch: Callable[[], None] | None,
    ) -> None:
        """Start `launch`, instrumented if possible. `before_launch` runs just before, and raises to cancel it."""
        device = self._get_device()
        try:
            if open_captures and (graph := get_capturing_graph()):
                self._capture_launch(device, graph, launch, launch_info, arguments, before_launch)
                return
            state = self._states.get(device) or self._get_state(device)
            is_full = len(state.queue.launches) == MAX_PENDING_LAUNCHES and not state.swap_queues(launch.stream)
            queue, previous = state.queue, state.previous_queue
            is_full = is_full or bool(queue.sync_logs and not open_captures and queue.release_sync_logs())
            if is_full or queue.report_buffer.has_records or (previous and previous.report_buffer.has_records):
                self._flush_before_launch(device, state, is_required=is_full)
            state.streams.add(launch.stream)
            state.pending_count += 1
            if launch_info.kernel_info.may_time_out:
                state.flush_threshold = 0
            pool = state.get_pool(launch.stream)
            self._launch_checked(device, queue, pool, launch, launch_info, arguments, before_launch)
            if state.retired_launches:
                state.retired_launches.popleft()
        except UnsupportedKernel as error:
            self._publish(UncheckedItem(launch.kernel.name, str(error)))
            if before_launch:
                before_launch()
            device.run_original(launch)

    def _get_state(self, device: Device) -> _DeviceState:
        return self._states.get(device) or self._states.setdefault(device, _DeviceState(device))

    def _capture_launch(
        self,
        device: Device,
        graph: CapturedGraph,
        launch: Launch,
        launch_info: LaunchInfo,
        arguments: Sequence[Any],
        before_launch: Callable[[], None] | None,
    ) -> None:
        state, allocations = get_graph_state(graph, device), None
        with device.suspend_capture():  # A new variant is loaded, and its buffers allocated, outside the capture.
            self._get_state(device)
            if launch_info.kernel_info.has_unknown_provenance:
                state.allocations = allocations = state.allocations or GraphAllocations(device)
                allocations.record_launch(launch.kernel.name, arguments)
            live_bytes = allocations.live_bytes if allocations else 0
            variant = prepare_launch(device, launch_info, self._options, live_bytes).parameters.variant
        state.variants.add(variant)
        state.may_time_out |= launch_info.kernel_info.may_time_out
        if not graph.is_from_inductor:  # Inductor compares the addresses itself before a replay.
            state.arguments.record_launch(launch_info, launch.context, arguments)
        queue, pool = state.get_queue(), state.get_pool(launch.stream)
        self._launch_checked(device, queue, pool, launch, launch_info, arguments, before_launch, allocations)

    def _launch_checked(
        self,
        device: Device,
        queue: LaunchQueue,
        pool: ShadowPool,
        launch: Launch,
        launch_info: LaunchInfo,
        arguments: Sequence[Any],
        before_launch: Callable[[], None] | None,
        graph_allocations: GraphAllocations | None = None,
    ) -> None:
        buffer_values, live_bytes = dict(queue.report_buffer.parameter_values), 0
        if graph_allocations:
            buffer_values |= graph_allocations.parameter_values
            live_bytes = graph_allocations.live_bytes
        elif launch_info.kernel_info.has_unknown_provenance:
            with device.use_stream(launch.stream):
                ranges = device.list_allocations(arguments)
                table = device.allocate_words(ranges.size, is_zeroed=False).copy_(torch.from_numpy(ranges).flatten())
            buffer_values |= {("allocations", 0): table.data_ptr(), ("allocation_count", 0): len(ranges)}
            live_bytes = int((ranges[:, 1] - ranges[:, 0]).sum())
        if (cache := launch_info.prepared_launches) is None or live_bytes:
            prepared_launch = prepare_launch(device, launch_info, self._options, live_bytes)
        else:
            prepared_launch = cache.get(device) or cache.setdefault(
                device, prepare_launch(device, launch_info, self._options, 0)
            )
        parameters, values, word_count, slot_count = prepared_launch
        shadow_address, sync_log = 0, None
        try:
            if slot_count:
                sync_log = SyncLog(pool, slot_count, word_count)
                shadow_address = sync_log.shadow_address
                buffer_values |= sync_log.parameter_values | {("epoch", 0): EPOCH.encode(1)}
            elif word_count:
                shadow_address, buffer_values["epoch", 0] = pool.begin_epoch(word_count)
        except torch.OutOfMemoryError:  # Bounds are still checked.
            size = f"{word_count * CELL_BYTES / 2**20:,.0f} MiB"
            reason = f"races: cannot allocate {size} of shadow: free GPU memory or check a smaller problem"
            self._publish(launch_info.build_unchecked_item(reason))
            parameters, values, *_ = prepare_launch(device, launch_info, self._options, live_bytes, has_shadows=False)
        if before_launch:
            before_launch()
        if parameters.padded_outputs:
            launch_info = launch_info.with_private_padding(parameters.padded_outputs, arguments, self._shared_sites)
        launch_index = len(queue.launches)
        parameters.launch_kernel(
            launch, values, buffer_values, shadow_address, launch_index, launch_info.private_padding
        )
        queue.launches.append((launch_info, launch.context))
        if sync_log:
            queue.add_sync_log(launch_index, sync_log)
        if word_count:
            pool.release_if_oversized()
        for unchecked_item in launch_info.unchecked_items:
            self._publish(unchecked_item)

    def before_replay(self, graph: CapturedGraph) -> None:
        for device, graph_state in graph_states.get(graph, {}).items():
            state = self._get_state(device)
            # A replay overwrites the sync logs of the previous one.
            is_required = len(state.replayed_graphs) == _MAX_PENDING_GRAPHS or (
                graph_state in state.replayed_graphs and any(queue.sync_logs for queue in graph_state.queues)
            )
            if is_required or any(queue.report_buffer.has_records for queue in graph_state.queues):
                self._flush_before_launch(device, state, is_required=is_required)
            for queue in graph_state.queues:
                queue.last_replay = graph.replay_count
                queue.report_buffer.set_replay_number(graph.replay_count, device.get_current_stream())
            if (allocations := graph_state.allocations) and not allocations.upload_table():
                for kernel_name in allocations.kernel_names:
                    self._publish(UncheckedItem(kernel_name, _FULL_TABLE_REASON))

    def after_replay(self, graph: CapturedGraph) -> None:
        for device, graph_state in graph_states.get(graph, {}).items():
            state = self._states[device]
            state.replayed_graphs[graph_state] = None
            state.pending_count += 1
            if graph_state.may_time_out:
                state.flush_threshold = 0
            if graph_state.allocations:
                graph_state.allocations.clear_table()
            for finding in graph_state.arguments.find_freed(graph.replay_count, device.list_graph_pool_ranges):
                self._publish(finding)

    def flush(self) -> None:
        """Wait for the pending launches, and publish their diagnostics."""
        for device, state in self._states.items():
            self._flush_reports(device, state)

    def close(self) -> None:
        """Flush, and return the shadow memory to torch even if the report keeps this checker alive."""
        self.flush()
        self._states.clear()

    def discard_pending(self) -> None:
        """Drop the pending launches after a fork: they belong to the parent process."""
        for state in self._states.values():
            state.discard_launches()

    def _flush_before_launch(self, device: Device, state: _DeviceState, *, is_required: bool) -> None:
        """Flush, if that is required or due. Raise `KernelFailed` if a pending launch timed out."""
        if not is_required:
            if state.pending_count <= state.flush_threshold or open_captures:  # A wait would invalidate a capture.
                return
            state.flush_threshold = min(2 * state.flush_threshold + 1, MAX_PENDING_LAUNCHES)
        if timed_out_kernel := self._flush_reports(device, state):
            raise KernelFailed(f"{timed_out_kernel} timed out in a spin-wait, so its outputs are invalid")

    def _flush_reports(self, device: Device, state: _DeviceState) -> str | None:
        """Publish the diagnostics of the launches pending on `device`. Return the name of a kernel that timed out."""
        graph_queues = (queue for graph_state in state.replayed_graphs for queue in graph_state.queues)
        queues = [queue for queue in (*graph_queues, state.previous_queue, state.queue) if queue and queue.launches]
        if not queues:
            return None
        device_failure = None
        try:
            device.synchronize()
        except RuntimeError as error:
            reason = f"the GPU failed around this launch: {str(error).splitlines()[0]}"
            device_failure = queues[-1].launches[-1][0].build_unchecked_item(reason)
        try:
            diagnostics = [
                diagnostic
                for queue in queues
                for diagnostic in queue.read_diagnostics(is_device_usable=not device_failure)
            ]
        finally:
            state.discard_launches()
        if any(isinstance(each, Finding) and each.kind is Kind.ASSERTION_FAILURE for each in diagnostics):
            device_failure = None  # That finding explains the failure.
        for diagnostic in (*diagnostics, *filter(None, [device_failure])):
            self._publish(diagnostic)
        return next((queue.timed_out_kernel for queue in queues if queue.timed_out_kernel), None)
