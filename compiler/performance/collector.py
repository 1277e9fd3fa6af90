"""Collects the analyzed launches of all kernels. A kernel whose analysis fails is listed, and still runs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence

from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.compat.launch_context import LaunchContext
from tritonkit.compiler.compat.targets import Target
from tritonkit.compiler.errors import describe_error
from tritonkit.compiler.findings.records import Access
from tritonkit.compiler.findings.text import format_location
from tritonkit.compiler.performance.advice.ranking import Advice
from tritonkit.compiler.performance.analyzer import KernelAnalyzer, LaunchGroup
from tritonkit.compiler.performance.hardware import Hardware
from tritonkit.compiler.performance.report import PerformanceReport, Skipped
from tritonkit.compiler.performance.summary import summarize_kernel
from tritonkit.compiler.performance.time_model import estimate_time
from tritonkit.compiler.runtime.compiled_sources import map_access_to_user_source

_MAX_CACHED_SUMMARIES = 4096  # The text, the JSON and the page each build the report.


def _map_to_user_source(advice: Advice, context: LaunchContext) -> Advice:
    """Return `advice` with the user's line and variables, if Inductor generated or copied its kernel."""
    launch = context.build_record()
    argument = next((name for name in re.findall(r"`(\w+)`", advice.message) if name in launch.tensors), None)
    access = Access(advice.file, advice.line, advice.kind, argument=argument)
    mapped, message = map_access_to_user_source(launch, access, advice.message)
    if mapped.file == advice.file:
        return advice
    message += f" The generated code is at {format_location(advice.file, advice.line)}."
    return dataclasses.replace(advice, file=mapped.file, line=mapped.line, message=message)


class WorkloadCollector:
    def __init__(self, get_target: Callable[[], Target]) -> None:
        self._get_target = get_target
        self._analyzers: dict[Kernel, KernelAnalyzer] = {}
        self._failures: dict[Kernel, str] = {}
        self._contexts: dict[Kernel, LaunchContext] = {}  # The first launch of each kernel.
        self._summarize_kernel = functools.lru_cache(_MAX_CACHED_SUMMARIES)(summarize_kernel)

    def select_group(self, launch: Launch, *, can_read_memory: bool = True) -> LaunchGroup | None:
        """Return the group of `launch`, as `KernelAnalyzer.select_group` does, or None if its analysis fails."""
        if (kernel := launch.kernel) in self._failures:
            return None
        try:
            if kernel not in self._analyzers:
                self._analyzers[kernel] = KernelAnalyzer(kernel, self._get_target())
                self._contexts[kernel] = LaunchContext(
                    kernel.compiled, launch.grid, 1, [], launch.args, sys._getframe()
                )
                self._contexts[kernel].detach()
            return self._analyzers[kernel].select_group(launch, can_read_memory=can_read_memory)
        except Exception as error:
            self._failures[kernel] = describe_error(error)
            return None

    def estimate_seconds(self, launch: Launch, hardware: Hardware) -> float:
        """Return the estimated time of `launch`, or infinity if its analysis fails. The launch is not counted."""
        with contextlib.suppress(Exception):
            if group := self.select_group(launch):
                return estimate_time(group.workload, hardware).seconds * launch.program_count / group.program_count
        return math.inf

    def build_report(
        self, hardware: Hardware, microseconds: Mapping[Kernel, float], skipped: Sequence[Skipped]
    ) -> PerformanceReport:
        """Return the report. `microseconds` has the mean time of a launch of each kernel that was timed."""
        summaries, failures = [], dict(self._failures)
        for kernel, analyzer in self._analyzers.items():
            if kernel not in failures and (workloads := analyzer.get_workloads()):
                try:
                    summary = self._summarize_kernel(tuple(workloads), hardware, microseconds.get(kernel))
                    advice = [_map_to_user_source(each, self._contexts[kernel]) for each in summary.advice]
                    summaries.append(dataclasses.replace(summary, advice=advice))
                except Exception as error:
                    failures[kernel] = describe_error(error)
        summaries.sort(key=lambda summary: (-summary.savable_microseconds, -summary.total_microseconds))
        reasons = (Skipped(kernel.name, f"its counts and advice: {reason}") for kernel, reason in failures.items())
        return PerformanceReport(hardware, summaries, list(dict.fromkeys([*skipped, *reasons])))
