"""The launches whose reports have not been read, and the buffer that receives those reports."""

import functools
from collections.abc import Callable, Iterable, Iterator

from tritonkit.compiler.compat.launch_context import LaunchContext, attach_context
from tritonkit.compiler.errors import describe_error
from tritonkit.compiler.findings.records import Finding, UncheckedItem
from tritonkit.compiler.gsan.diagnostics import Diagnoser
from tritonkit.compiler.gsan.gpu.device import Device
from tritonkit.compiler.gsan.gpu.report_buffer import BUFFER_FULL_OFFSET, SHADOW_FULL_OFFSET, ReportBuffer
from tritonkit.compiler.gsan.gpu.sync_log import SyncLog
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.violations import Violation, ViolationKind

_SYNC_LOG_BUDGET = (512 << 20) // 8  # In words. It holds from 4 to 64 logs.
_MIN_CHARGED_WORDS, _MAX_CHARGED_WORDS = _SYNC_LOG_BUDGET // 64, _SYNC_LOG_BUDGET // 4
_OVERFLOW_REASONS = {
    BUFFER_FULL_OFFSET: "its distinct findings overflowed the report buffer: fix those reported and check again",
    SHADOW_FULL_OFFSET: "races: it accessed more memory than its shadow table holds: check a smaller problem",
}


def _diagnose_violation(violation: Violation, launch_info: LaunchInfo) -> Iterable[Finding | UncheckedItem]:
    return Diagnoser(launch_info).diagnose_violations([violation])


class LaunchQueue:
    """Eager launches, which leave the queue when their reports are read, or a graph's, which stay for every replay."""

    def __init__(self, device: Device, *, is_captured: bool = False) -> None:
        self.report_buffer, self._is_captured = ReportBuffer(device), is_captured
        self.launches: list[tuple[LaunchInfo, LaunchContext | None]] = []
        self.sync_logs: dict[int, SyncLog] = {}  # Keyed by index in `launches`.
        self.last_replay = 0
        self.timed_out_kernel: str | None = None  # As of the last `read_diagnostics`.

    def discard_launches(self) -> None:
        if not self._is_captured:
            self.launches, self.sync_logs = [], {}

    def add_sync_log(self, launch_index: int, sync_log: SyncLog) -> None:
        """Add the log of a launch that has just started, and enqueue its prefilter."""
        self.sync_logs[launch_index] = sync_log
        sync_log.launch_prefilter()
        if not (self._is_captured or self.launches[launch_index][0].kernel_info.maybe_unreleased_stores):
            sync_log.request_header()

    def release_sync_logs(self) -> bool:
        """Free the logs that need no check on the host. Return whether the others use too much memory."""
        self.sync_logs = logs = {index: log for index, log in self.sync_logs.items() if not log.is_known_race_free()}
        return (
            sum(min(max(log.word_count, _MIN_CHARGED_WORDS), _MAX_CHARGED_WORDS) for log in logs.values())
            >= _SYNC_LOG_BUDGET
        )

    def _diagnose(
        self, launch_index: int, replay: int, diagnose: Callable[[LaunchInfo], Iterable[Finding | UncheckedItem]]
    ) -> list[Finding | UncheckedItem]:
        """Return the results of `diagnose` for a launch. An internal error must not lose other launches' reports."""
        launch_info, context = self.launches[launch_index]
        context = context.with_replay(replay) if context and self._is_captured else context
        try:
            return [attach_context(diagnostic, context) for diagnostic in diagnose(launch_info)]
        except Exception as error:
            return [launch_info.build_unchecked_item(describe_error(error))]

    def read_diagnostics(self, *, is_device_usable: bool) -> Iterator[Finding | UncheckedItem]:
        """Yield the diagnostics of the launches, which must have ended, and clear the report buffer."""
        sync_logs, self.timed_out_kernel = dict(self.sync_logs) if is_device_usable else {}, None
        if self.report_buffer.has_records:
            for launch_index, replay, violation in self.report_buffer.read_violations():
                launch_info = self.launches[launch_index][0]
                yield from self._diagnose(launch_index, replay, functools.partial(_diagnose_violation, violation))
                if violation.kind is ViolationKind.SPIN_TIMEOUT:
                    self.timed_out_kernel = launch_info.kernel_info.kernel.name
                    sync_logs.pop(launch_index, None)
            for flags_offset, reason in _OVERFLOW_REASONS.items():
                for launch_index in self.report_buffer.list_flagged_launches(flags_offset):
                    yield self.launches[launch_index][0].build_unchecked_item(reason)
            self.report_buffer.clear()
        for launch_index, sync_log in sync_logs.items():
            yield from self._diagnose(launch_index, self.last_replay, sync_log.check_races)
