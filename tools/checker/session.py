"""Connects Triton's launches to the sanitizers, and their diagnostics to reports."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from weakref import WeakKeyDictionary, WeakSet

import torch

from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.compat.launch_context import LaunchContext, attach_context
from tritonkit.compiler.compat.targets import DEFAULT_TARGET, get_target_by_name
from tritonkit.compiler.compat.versions import require_supported_version
from tritonkit.compiler.consan.checker import (
    find_assumed_ops,
)
from tritonkit.compiler.errors import TritonkitError
from tritonkit.compiler.executor.executor import execute_plain
from tritonkit.compiler.findings.records import Finding, Kind, Severity, UncheckedItem
from tritonkit.compiler.findings.report import Report
from tritonkit.compiler.findings.suppressions import is_suppressed
from tritonkit.compiler.gsan.autotuning import TuningCheck, get_trial, may_read_own_writes, trial_state
from tritonkit.compiler.gsan.checks.control_overflow import assumed_op_finders
from tritonkit.compiler.gsan.cpu.checker import CpuChecker
from tritonkit.compiler.gsan.gpu.device import Device, get_current_device
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.launch_limits import check_argument_devices
from tritonkit.compiler.gsan.repeated_calls import CallRepeater
from tritonkit.compiler.gsan.sanitizer import BackendFactory, Sanitizer
from tritonkit.compiler.gsan.streams.trackers import LaunchTracker
from tritonkit.compiler.runtime.compiled_sources import map_to_user_sources
from tritonkit.compiler.runtime.deferred_compilation import deferred_compilation
from tritonkit.compiler.runtime.device import has_matching_gpu
from tritonkit.compiler.runtime.hooks.activation import activate_tool
from tritonkit.compiler.runtime.hooks.autograd import observe_autograd
from tritonkit.compiler.runtime.hooks.autotuner import Candidate
from tritonkit.compiler.runtime.hooks.compiled_graphs import intercept_graph_calls
from tritonkit.compiler.runtime.hooks.cuda_emulation.device import emulate_cuda
from tritonkit.compiler.runtime.hooks.cuda_graphs import (
    CapturedGraph,
    get_capturing_graph,
    open_captures,
    record_if_captured,
    replay_handlers,
)
from tritonkit.compiler.runtime.hooks.dynamo_graphs import dynamo_graph_hooks
from tritonkit.compiler.runtime.hooks.launch import MAX_RETAINED_KERNELS, require_no_tool
from tritonkit.compiler.runtime.hooks.streams import track_streams
from tritonkit.compiler.runtime.hooks.torch_dispatch import observe_operations
from tritonkit.compiler.runtime.hooks.unobserved_threads import UnobservedThreads, has_side_stream
from tritonkit.compiler.runtime.patching import HandlerStack
from tritonkit.compiler.runtime.reentrancy import reentrancy_guard
from tritonkit.compiler.runtime.tool import run_with_fallback
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver
from tritonkit.tools.checker.children import (
    FAILED_FORK_ITEM,
    LAUNCH_MARKER,
    ChildProcessMonitor,
    Journal,
    join_parent_monitor,
    monitor_children,
    read_parent_settings,
)
from tritonkit.tools.checker.launch_runner import LaunchRunner
from tritonkit.tools.checker.process_exit import intercept_exit
from tritonkit.tools.checker.saving import LaunchSaver
from tritonkit.tools.checker.settings import Settings

_UNSAFE_KINDS = (
    Kind.OUT_OF_BOUNDS,
    Kind.OFFSET_OVERFLOW,
    Kind.DEADLOCK,
    Kind.MISALIGNED_ACCESS,
    Kind.ASSERTION_FAILURE,
)
_capture_diagnostics: WeakKeyDictionary[CapturedGraph, list[Finding | UncheckedItem]] = WeakKeyDictionary()
"""What was found on the host while each graph's launches were captured. It holds for every replay."""
_NO_VALUE_PROBES_REASON = "values: it was captured with check_values=False: capture it again"
_graphs_without_value_probes: WeakSet[CapturedGraph] = WeakSet()
_open_sessions = HandlerStack["CheckSession"]()
_count_dispatch_modes = torch._C._len_torch_dispatch_stack

ReportFinalizer = Callable[[Report, int], int]
"""Outputs the report of a process that is about to exit abruptly. Maps the script's exit status to the final one."""


@dataclasses.dataclass(slots=True)
class _KernelState:
    is_selected: bool
    needs_consan: bool = True  # Until its proof is known to cover all launches.


class CheckSession:
    """The tool that checks launches. A nested session also reports to the sessions that enclose it."""

    def __init__(
        self,
        settings: Settings,
        on_gpu: bool,
        child_monitor: ChildProcessMonitor,
        finalizer: ReportFinalizer | None,
        create_backend: BackendFactory | None,
        get_device: Callable[[], Device] | None,
    ) -> None:
        self._settings, self._on_gpu, self._child_monitor, self._finalizer = settings, on_gpu, child_monitor, finalizer
        self._lock = threading.RLock()
        outer = _open_sessions.current
        self.trackers: LaunchTracker = (
            outer.trackers
            if outer and outer._on_gpu == on_gpu
            else LaunchTracker(_publish_to_innermost, on_gpu=on_gpu, get_device=get_device)
        )
        self._gsan = Sanitizer(
            settings.gsan,
            self.trackers,
            self.publish_diagnostic,
            on_gpu=on_gpu,
            predict_overflow=settings.predict_overflow,
            create_backend=create_backend,
        )
        self._runner = LaunchRunner(self._gsan, settings.consan, self.publish_diagnostic)
        self._saver = LaunchSaver(settings.save) if settings.save else None
        self._is_selected = functools.cache(lambda name: any(fnmatchcase(name, glob) for glob in settings.kernels))
        self._get_kernel_state: Callable[[Kernel], _KernelState] = functools.lru_cache(MAX_RETAINED_KERNELS)(
            lambda kernel: _KernelState(self._is_selected(kernel.name))
        )
        self._uses_executor = isinstance(self._gsan.backend, CpuChecker)
        self._run_plain = Launch.run_original if on_gpu else execute_plain
        self._error_count = self._unsafe_finding_count = self._launch_count = 0
        self._current_context: LaunchContext | None = None
        self._capture_diagnostics: list[Finding | UncheckedItem] | None = None  # Set while a launch is captured.
        self._published_graphs: WeakSet[CapturedGraph] = WeakSet()  # Their `capture_diagnostics` are in the sinks.
        self._emulated_replay: int | None = None
        self._unobserved_threads = UnobservedThreads()
        self._is_closed, self.owns_report = False, True
        self.report = Report(self.flush_diagnostics)
        self.sinks: list[Report | Journal] = [*(outer.sinks if outer else ()), self.report]

    def publish_diagnostic(self, diagnostic: Finding | UncheckedItem) -> None:
        """Add `diagnostic` to the sinks. A finding without a launch record belongs to the launch in progress."""
        if self._runner.absorb_diagnostic(diagnostic):
            return
        is_prediction = isinstance(diagnostic, Finding) and diagnostic.is_prediction
        if self._capture_diagnostics is not None and not is_prediction:  # A later check may have disabled those.
            self._capture_diagnostics.append(diagnostic)
        if isinstance(diagnostic, Finding):
            if diagnostic.severity is Severity.ERROR:
                self._error_count += 1
                self._unsafe_finding_count += diagnostic.kind in _UNSAFE_KINDS
            if not self._is_selected(diagnostic.kernel):
                return
            context = self._current_context
            if not diagnostic.launches and context and context.compiled.name == diagnostic.kernel:
                diagnostic = attach_context(diagnostic, context)
            diagnostic = map_to_user_sources(diagnostic)
            if is_suppressed(diagnostic, self._settings.suppressions):
                for sink in self.sinks:
                    sink.add_suppressed()
                return
            if self._saver:
                self._saver.record_finding(diagnostic)
            if diagnostic.kind in self._settings.error_kinds:
                diagnostic = dataclasses.replace(diagnostic, severity=Severity.ERROR)
        for sink in self.sinks:
            sink.add(diagnostic)

    def launch(self, launch: Launch) -> None:
        # The GPU checker seldom runs a torch operation, and the session's own dispatch mode ignores it. So the depth of
        # the guard suffices, and costs much less than entering it.
        if not (depth := reentrancy_guard.depth) and (self._uses_executor or _count_dispatch_modes() > 1):
            with reentrancy_guard:
                return self.launch(launch)
        reentrancy_guard.depth = depth + 1
        try:
            with self._lock:
                self._check_launch(launch)
        finally:
            reentrancy_guard.depth = depth

    def _check_launch(self, launch: Launch) -> None:
        kernel, trial = launch.kernel, trial_state.trial and get_trial(launch)
        if trial and trial.is_repetition:
            trial.check.repeat_launch(trial, functools.partial(self._run_plain, launch))
            return
        if trial and self._settings.one_candidate and not self._on_gpu and not may_read_own_writes(launch):
            return  # Nothing is timed or compared, and the autotuner launches this candidate next.
        if (state := self._get_kernel_state(kernel)).is_selected:
            self._count_launch()
        elif self._on_gpu:
            record_if_captured(kernel.name, None)  # For a later check that selects the kernel.
            self.trackers.record_unchecked_launch(launch)
            launch.run_original()
            return
        launch.context = self._current_context = context = launch.context or LaunchContext(
            kernel.compiled, launch.grid, self._launch_count, [], launch.args, sys._getframe(4)
        )
        if self._emulated_replay:
            context.number, context.replay = self._launch_count, self._emulated_replay
        if open_captures and (graph := get_capturing_graph()):
            self._published_graphs.add(graph)
            self._capture_diagnostics = _capture_diagnostics.setdefault(graph, [])
            if not self._settings.gsan.check_values:
                _graphs_without_value_probes.add(graph)
        run = self._run_and_save if self._saver else self._run_checked if state.needs_consan else self._gsan.run_launch
        try:
            if not self._on_gpu and (finding := check_argument_devices(launch, on_gpu=False)):
                raise ValueError(finding.message)  # Triton's launcher raises this type on a GPU.
            run_with_fallback(launch, run, self._run_plain)
            if trial:
                trial.check.after_launch(trial)
        except BaseException as error:
            # The script may catch the error and continue.
            if launch.has_started and not isinstance(error, TritonkitError):
                reason = f"the launch was interrupted by {type(error).__name__}"
                self.publish_diagnostic(UncheckedItem(kernel.name, reason))
            elif isinstance(error, ValueError) and (finding := check_argument_devices(launch, on_gpu=self._on_gpu)):
                self.publish_diagnostic(finding)
            raise
        finally:
            context.detach()
            self._current_context = self._capture_diagnostics = None
            if not self._on_gpu:
                self._mark_launches_checked()

    def _repeat_launch(self, launch: Launch, launch_info: LaunchInfo) -> None:
        """Check `launch` on the device. The host has checked the equal launch of its context and `launch_info`."""

        def run_checked(launch: Launch) -> None:
            self._gsan.backend.launch(launch, launch_info, launch.kernel.signature.flatten_arguments(launch.args), None)

        reentrancy_guard.depth += 1
        try:
            with self._lock:
                self._count_launch()
                launch.context = launch.context and launch.context.with_number(self._launch_count)
                run_with_fallback(launch, run_checked, self._run_plain)
        finally:
            reentrancy_guard.depth -= 1

    def repeat_graph_calls(self) -> contextlib.AbstractContextManager[None]:
        if self._uses_executor or self._saver:
            return intercept_graph_calls(lambda _, __, run_graph: run_graph())
        repeater = CallRepeater(
            self.trackers, self._repeat_launch, lambda kernel: not self._get_kernel_state(kernel).needs_consan
        )
        return intercept_graph_calls(repeater.call_graph)

    def _count_launch(self) -> None:
        self._launch_count += 1
        for sink in self.sinks:
            sink.add_launch()

    @contextlib.contextmanager
    def check_replay(self, graph: CapturedGraph) -> Iterator[None]:
        """Check the replay of `graph` that the block starts. An emulated graph passes its launches to `launch`."""
        with self._lock:
            with reentrancy_guard:
                self._gsan.backend.before_replay(graph)
            self._emulated_replay = graph.replay_count
            try:
                yield
            finally:
                self._emulated_replay = None
            with reentrancy_guard:
                self._gsan.backend.after_replay(graph)
                self.trackers.record_replay(graph)
                if self._settings.gsan.check_values and graph in _graphs_without_value_probes:
                    self.publish_diagnostic(UncheckedItem("a CUDA graph", _NO_VALUE_PROBES_REASON))
                if graph in _capture_diagnostics:
                    self._count_launch()
                    if graph not in self._published_graphs:
                        self._published_graphs.add(graph)
                        for diagnostic in _capture_diagnostics[graph]:
                            self.publish_diagnostic(diagnostic)

    def _run_and_save(self, launch: Launch) -> None:
        assert self._saver
        is_captured = self._on_gpu and torch.cuda.is_current_stream_capturing()
        with (
            contextlib.nullcontext()
            if is_captured
            else self._saver.save_on_new_finding(launch, self._gsan.backend.flush)
        ):
            self._run_checked(launch)

    def _run_checked(self, launch: Launch) -> None:
        self._get_kernel_state(launch.kernel).needs_consan = self._runner.needs_consan(launch.kernel)
        self._runner.run_launch(launch, is_captured=self._capture_diagnostics is not None)

    def _mark_launches_checked(self) -> None:
        for sink in self.sinks:
            if isinstance(sink, Journal):
                sink.mark_launches_checked()

    def report_unchecked(self, kernel_name: str, reason: str) -> None:
        if self._is_selected(kernel_name) or not kernel_name.isidentifier():
            self._publish_locked(item := UncheckedItem(kernel_name, reason))
            if self._capture_diagnostics is None and open_captures and (graph := get_capturing_graph()):
                _capture_diagnostics.setdefault(graph, []).append(item)  # A launch that bypassed `launch`.

    def _publish_locked(self, diagnostic: Finding | UncheckedItem) -> None:
        with self._lock:
            self.publish_diagnostic(diagnostic)

    def flush_diagnostics(self) -> None:
        """Wait for pending launches, and add their diagnostics and those of child processes to the sinks."""
        with self._lock, reentrancy_guard:
            if self._is_closed:
                return
            self._gsan.flush()
            self.trackers.flush()
            for entry in self._child_monitor.read_new_entries() if self.owns_report else ():
                for sink in self.sinks:
                    if not isinstance(entry, str):
                        sink.add(entry)
                    elif entry == LAUNCH_MARKER:
                        sink.add_launch()
                    else:
                        sink.add_suppressed()
            self._mark_launches_checked()

    def close(self) -> None:
        with self._lock, reentrancy_guard:
            is_final = self.owns_report and not self._is_closed
            # The scan precedes the last read of the journals: a child may write a finding and exit in between.
            had_running_child = is_final and self._child_monitor.has_running_child()
            self.flush_diagnostics()
            self._gsan.backend.close()
            if is_final:
                child_items = self._child_monitor.find_unchecked_items(had_running_child=had_running_child)
                for unchecked_item in (*child_items, *self._find_unobserved_threads()):
                    self.publish_diagnostic(unchecked_item)
            self._is_closed = True

    def _find_unobserved_threads(self) -> list[UncheckedItem]:
        """List the threads whose torch operations could have raced with a launch. That takes a second stream."""
        names = self._unobserved_threads.list_active_names()
        if not (names and self.report.launches and (self.trackers.streams.stream_count > 1 or has_side_stream())):
            return []
        reason = "streams: it was started before the check, so its torch operations were not compared with any launch"
        return [UncheckedItem(f"thread {name!r}", reason) for name in names]

    def finalize_report(self, status: int) -> int:
        if status and self._on_gpu and not self.owns_report and torch.cuda._is_in_bad_fork():
            self._publish_locked(FAILED_FORK_ITEM)
        if not (self.owns_report and self._finalizer):
            self.flush_diagnostics()
            return status
        self.close()
        return self._finalizer(self.report, status)

    def run_trial(self, candidate: Callable[[], None]) -> bool:
        """Check one autotuning `candidate`, and return whether it can be timed on the GPU without instrumentation.

        An uninstrumented candidate that accesses out of bounds or never terminates would make the CUDA context
        unusable.
        """

        def run_candidate() -> bool:
            previous_error_count = self._error_count
            candidate()
            self.flush_diagnostics()
            return self._error_count == previous_error_count

        self.flush_diagnostics()
        previous_count = self._unsafe_finding_count
        if isinstance(candidate, Candidate) and self._is_selected(candidate.kernel_name):
            if self._on_gpu:
                with reentrancy_guard:
                    torch.cuda.synchronize()  # Restoring an output must not undo another stream's writes.
            run = candidate.run
            run.tool_state = run.tool_state or TuningCheck(candidate.kernel_name, self._publish_locked)
            run.tool_state.check_candidate(candidate, run_candidate)
        else:
            run_candidate()
        if isinstance(candidate, Candidate) and self._settings.one_candidate:
            candidate.run.is_finished = True
        self.trackers.streams.synchronize_all()  # Timing a candidate synchronizes the device too.
        return self._on_gpu and self._unsafe_finding_count == previous_count

    def switch_to_child_mode(self) -> None:
        """Report to the parent's journal directory, after a fork or in a process that a check started.

        The lock is replaced because a thread that held it does not exist after a fork.
        """
        self._lock, self.owns_report = threading.RLock(), False
        self._gsan.backend.discard_pending()
        self.trackers.discard_pending()
        self.sinks = [self._child_monitor.create_journal(), self.report]
        atexit.register(self.flush_diagnostics)


def _publish_to_innermost(diagnostic: Finding | UncheckedItem) -> None:
    if session := _open_sessions.current:
        session.publish_diagnostic(diagnostic)


def _reset_sessions_after_fork() -> None:
    for session in _open_sessions:
        session.switch_to_child_mode()


os.register_at_fork(after_in_child=_reset_sessions_after_fork)


@contextlib.contextmanager
def open_session(
    settings: Settings,
    finalizer: ReportFinalizer | None = None,
    *,
    is_child: bool = False,
    create_backend: BackendFactory | None = None,
    get_device: Callable[[], Device] | None = None,
) -> Iterator[CheckSession]:
    """Check the launches of the block.

    `create_backend` replaces GSan's choice of the GPU or the CPU checker, and `get_device` replaces the current GPU.
    """
    if not _open_sessions.current:
        require_no_tool("check")
    on_gpu = settings.use_gpu and has_matching_gpu(settings.target)
    with contextlib.ExitStack() as stack:
        child_monitor = stack.enter_context(join_parent_monitor() if is_child else monitor_children(settings))
        get_device = get_device or (get_current_device if on_gpu else None)
        session = CheckSession(settings, on_gpu, child_monitor, finalizer, create_backend, get_device)
        if not on_gpu:
            target = get_target_by_name(settings.target or DEFAULT_TARGET)
            stack.enter_context(use_virtual_driver(target))
            stack.enter_context(deferred_compilation)
            if not torch.cuda.is_available():
                stack.enter_context(emulate_cuda(target))
        stack.enter_context(track_streams(session.trackers.streams, on_gpu=on_gpu))
        stack.enter_context(observe_operations(session.trackers))
        stack.enter_context(observe_autograd(session.trackers.saved_tensors))
        stack.enter_context(dynamo_graph_hooks)
        stack.enter_context(activate_tool(session))
        stack.enter_context(session.repeat_graph_calls())
        stack.enter_context(replay_handlers.register(session.check_replay))
        stack.enter_context(assumed_op_finders.register(lambda kernel: find_assumed_ops(kernel, settings.consan)))
        stack.enter_context(intercept_exit(session))
        stack.enter_context(_open_sessions.register(session))
        stack.callback(session.close)
        yield session


@contextlib.contextmanager
def collect_report(settings: Settings) -> Iterator[Report]:
    with open_session(settings) as session:
        yield session.report


_child_session_stack = contextlib.ExitStack()


def join_parent() -> None:
    """Check all remaining launches of this child process, and report them to its parent."""
    require_supported_version()
    _child_session_stack.enter_context(open_session(read_parent_settings(), is_child=True)).switch_to_child_mode()
