"""The tool behind `tritonkit.profile`.

Memory use is bounded: totals are accumulated after each launch, and only each kernel's last buffer is retained.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch

from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.compat.targets import DEFAULT_TARGET, TARGETS
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.performance.collector import WorkloadCollector
from tritonkit.compiler.performance.hardware import get_nominal_hardware
from tritonkit.compiler.performance.report import PerformanceReport, Skipped
from tritonkit.compiler.proton.calibration import measure_hardware, measure_probe_cost
from tritonkit.compiler.proton.graph_replays import ReplayCounter, retain_for_graph
from tritonkit.compiler.proton.options import Options
from tritonkit.compiler.proton.preparation import PreparedKernel, prepare_kernel
from tritonkit.compiler.proton.recording import Recording, record_launch
from tritonkit.compiler.proton.results import MAX_SLICES, KernelProfile
from tritonkit.compiler.proton.timeline import Timeline, decode_timeline
from tritonkit.compiler.proton.totals import ProbeCost, Totals
from tritonkit.compiler.runtime.device import get_current_target
from tritonkit.compiler.runtime.hooks.activation import activate_tool
from tritonkit.compiler.runtime.hooks.cuda_graphs import get_capturing_graph, replay_handlers
from tritonkit.compiler.runtime.reentrancy import reentrancy_guard
from tritonkit.compiler.runtime.tool import run_with_fallback
from tritonkit.compiler.runtime.variants import get_device_index, use_stream

_MIN_SLICES = 2_000  # Per kernel, however many kernels share MAX_SLICES.
_MAX_RETAINED_BYTES = 512 << 20  # Of device memory. Above it, the oldest buffers are decoded and evicted.
_DISCARDED_SCOPES_REASON = (
    "its user-defined scopes, which are unbalanced after Triton's pipeliner: automatic scopes are shown"
)


class ProfileAccumulator:
    """The totals of all launches of one kernel, and the recording of its last launch outside a CUDA graph."""

    def __init__(self, prepared_kernel: PreparedKernel, cost: ProbeCost, device: torch.device) -> None:
        self._prepared_kernel, self._cost = prepared_kernel, cost
        self.totals = Totals(prepared_kernel.schema, cost, device)
        self._every_program = 0
        self.last_recording: Recording | None = None

    def add_recording(self, recording: Recording, stream: int = 0, *, is_captured: bool = False) -> None:
        self.totals.add_rows(recording.rows, stream)
        self._every_program = max(self._every_program, recording.shape.every_program)
        self._format = recording.shape.format
        if not is_captured:  # A captured buffer returns to the graph's pool, where Inductor tolerates no live tensor.
            self.last_recording = recording

    def decode_and_evict(self, max_slices: int) -> Timeline:
        """Return the timeline of the last launch, and release its buffer. Waits for the device if it has to decode."""
        if self.last_recording:
            shape, rows = self.last_recording
            if rows.is_cuda:
                torch.cuda.synchronize(rows.device)
            self._timeline = decode_timeline(
                self._prepared_kernel.schema, shape, rows, max_slices, self._cost.cycles_per_ns
            )
            self.last_recording = None
        return self._timeline

    def build_profile(self, max_slices: int) -> KernelProfile:
        timeline = self.decode_and_evict(max_slices)
        scopes, counts = self.totals.read_results()
        kernel = self._prepared_kernel.kernel
        return KernelProfile(
            kernel.name,
            kernel.constants,
            kernel.configuration,
            kernel.compiled.hash,
            every_program=self._every_program,
            buffer="shared" if self._format.in_shared else "global" if self._format.has_records else "registers",
            scopes=scopes,
            timeline=timeline.slices,
            block_spans=timeline.spans,
            timeline_warps=timeline.warp_counts,
            **counts,
        )


class Profiler:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._lock = threading.RLock()
        self._accumulators: dict[Kernel, ProfileAccumulator] = {}
        self._retained_bytes: dict[ProfileAccumulator, int] = {}
        self._skipped: dict[Skipped, None] = {}
        self._collector = WorkloadCollector(get_current_target)
        self._replay_counter = ReplayCounter(self.report_unchecked)
        self._captured_accumulators: set[ProfileAccumulator] = set()
        self._device_index: int | None = None

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Profile every launch and every graph replay inside the context."""
        try:
            with activate_tool(self), replay_handlers.register(self._replay_counter.count_replay):
                yield
        finally:
            with self._lock, reentrancy_guard:
                for accumulator in self._captured_accumulators:  # Later replays still add to the originals.
                    accumulator.totals = accumulator.totals.copy_to_host()

    def launch(self, launch: Launch) -> None:
        if not launch.program_count:
            return
        with self._lock, reentrancy_guard:
            self._device_index = device_index = get_device_index()
            is_current = launch.stream == torch._C._cuda_getCurrentRawStream(device_index)
            try:
                with contextlib.nullcontext() if is_current else use_stream(device_index, launch.stream):
                    is_captured = torch._C._cuda_isCurrentStreamCapturing()
                    run = self._launch_captured if is_captured else self._launch_eager
                    run_with_fallback(launch, run, Launch.run_original)
            except UnsupportedKernel as error:
                self.report_unchecked(launch.kernel.name, str(error))
                if not launch.has_started:
                    launch.run_original()

    def run_trial(self, candidate: Callable[[], None]) -> bool:
        """Return True: autotuning candidates are timed without instrumentation, and are not profiled."""
        return True

    def report_unchecked(self, kernel_name: str, reason: str) -> None:
        self._skipped[Skipped(kernel_name, reason)] = None

    def _launch_captured(self, launch: Launch) -> None:
        """Capture the instrumented kernel and the addition of its totals. Nothing here may wait for the device."""
        if not (graph := get_capturing_graph()):
            raise UnsupportedKernel("it was captured in an unknown CUDA graph: launch it outside the graph too")
        group = self._collector.select_group(launch, can_read_memory=False)
        self._replay_counter.add_captured_launch(graph, group, launch.program_count)
        if not (accumulator := self._accumulators.get(launch.kernel)):
            raise UnsupportedKernel("its time: launch it once before capturing it in a CUDA graph")
        prepared_kernel = prepare_kernel(launch.kernel, self._options.automatic_scopes)
        retain_for_graph(graph, prepared_kernel)
        retain_for_graph(graph, accumulator.totals)
        self._captured_accumulators.add(accumulator)
        recording = record_launch(launch, prepared_kernel, self._options)
        accumulator.add_recording(recording, launch.stream, is_captured=True)

    def _launch_eager(self, launch: Launch) -> None:
        if group := self._collector.select_group(launch):
            group.add_launches(launch.program_count, is_eager=True)
        prepared_kernel = prepare_kernel(launch.kernel, self._options.automatic_scopes)
        recording = record_launch(launch, prepared_kernel, self._options)
        if not (accumulator := self._accumulators.get(launch.kernel)):
            accumulator = ProfileAccumulator(
                prepared_kernel, measure_probe_cost(get_device_index()), recording.rows.device
            )
            if prepared_kernel.has_discarded_user_scopes:
                self.report_unchecked(launch.kernel.name, _DISCARDED_SCOPES_REASON)
        accumulator.add_recording(recording, launch.stream)
        self._accumulators[launch.kernel] = accumulator
        self._retained_bytes.pop(accumulator, None)
        self._retained_bytes[accumulator] = recording.rows.nbytes
        while sum(self._retained_bytes.values()) > _MAX_RETAINED_BYTES:
            oldest = next(iter(self._retained_bytes))
            oldest.decode_and_evict(_MIN_SLICES)
            del self._retained_bytes[oldest]

    def collect_profiles(self) -> list[KernelProfile]:
        """Return the kernel profiles, in descending order of total time."""
        with self._lock, reentrancy_guard:
            max_slices = max(MAX_SLICES // max(len(self._accumulators), 1), _MIN_SLICES)
            kernels = [accumulator.build_profile(max_slices) for accumulator in self._accumulators.values()]
            self._retained_bytes.clear()
            return sorted(kernels, key=lambda kernel: -kernel.nanoseconds)

    def build_report(self) -> PerformanceReport:
        with self._lock, reentrancy_guard:
            self._replay_counter.flush_counts()
            totals = {kernel: entry.totals.read_results()[1] for kernel, entry in self._accumulators.items()}
            microseconds = {kernel: entry["nanoseconds"] / entry["launches"] / 1e3 for kernel, entry in totals.items()}
            if self._device_index is None:
                hardware = get_nominal_hardware(TARGETS[DEFAULT_TARGET])
            else:
                hardware = measure_hardware(self._device_index)
            return self._collector.build_report(hardware, microseconds, list(self._skipped))
