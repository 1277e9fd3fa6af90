"""The tool behind `tritonkit.profile` without a GPU: it analyzes launches, and runs them on the executor."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner

from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.compat.targets import Target
from tritonkit.compiler.executor.executor import execute_plain
from tritonkit.compiler.executor.memory import Memory
from tritonkit.compiler.executor.values import Array
from tritonkit.compiler.findings.text import format_location
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.performance.collector import WorkloadCollector
from tritonkit.compiler.performance.hardware import get_nominal_hardware
from tritonkit.compiler.performance.report import PerformanceReport, Skipped
from tritonkit.compiler.runtime.hooks.activation import activate_tool
from tritonkit.compiler.runtime.hooks.autotuner import UNTIMED_DURATION
from tritonkit.compiler.runtime.hooks.cuda_emulation.device import emulate_cuda
from tritonkit.compiler.runtime.hooks.cuda_emulation.graphs import EmulatedGraph
from tritonkit.compiler.runtime.patching import hook_function
from tritonkit.compiler.runtime.reentrancy import reentrancy_guard
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver


class _ThreadState(threading.local):
    is_replaying = False
    is_in_trial = False
    trial_seconds = math.inf  # The estimate for the last autotuning candidate.


@dataclass
class _OutOfBoundsFilter:
    """An observer that suppresses accesses outside every tensor, which a GPU's allocator padding usually absorbs."""

    suppressed_ops: list[Op]
    memory: Memory

    def observe_access(
        self, op: Op, program_index: int, addresses: Array, low: int, high: int, stored: Array | None
    ) -> Array | None:
        if self.memory.find_region(low, high + 1):
            return None
        is_inside = self.memory.find_region_indices(addresses, 1) >= 0
        if not is_inside.all() and op not in self.suppressed_ops:
            self.suppressed_ops.append(op)
        return is_inside


class Estimator:
    def __init__(self, target: Target) -> None:
        self._hardware, self._collector = get_nominal_hardware(target), WorkloadCollector(lambda: target)
        self._lock, self._state = threading.RLock(), _ThreadState()
        self._skipped: dict[Skipped, None] = {}

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Compile every launch inside the context for the target, analyze it, and run it on the CPU."""
        target = self._hardware.target
        with (
            use_virtual_driver(target),
            contextlib.nullcontext() if torch.cuda.is_available() else emulate_cuda(target),
            activate_tool(self),
            hook_function(EmulatedGraph, "replay", self._replay_graph),
            hook_function(Autotuner, "_bench", self._estimate_candidate),
        ):
            yield

    def _replay_graph(self, original: Callable[[EmulatedGraph], None], graph: EmulatedGraph) -> None:
        self._state.is_replaying = True
        try:
            original(graph)
        finally:
            self._state.is_replaying = False

    def _estimate_candidate(self, original: Callable[..., list[float]], /, *args: Any, **kwargs: Any) -> list[float]:
        """Return the estimated milliseconds of an autotuning candidate in place of its timings."""
        self._state.trial_seconds = math.inf
        timings = original(*args, **kwargs)
        return [
            min(self._state.trial_seconds * 1e3, timing) if timing == UNTIMED_DURATION else timing for timing in timings
        ]

    def launch(self, launch: Launch) -> None:
        if not launch.program_count:
            return
        with self._lock, reentrancy_guard:
            if self._state.is_in_trial:
                self._state.trial_seconds = self._collector.estimate_seconds(launch, self._hardware)
                return
            if group := self._collector.select_group(launch):
                group.add_launches(launch.program_count, is_eager=not self._state.is_replaying)
            suppressed_ops: list[Op] = []
            execute_plain(launch, functools.partial(_OutOfBoundsFilter, suppressed_ops))
            for op in suppressed_ops:
                location = format_location(*launch.kernel.get_source_line(op, op.module) or (None, None))
                reason = f"its accesses outside every tensor at {location}, which were skipped: run `tritonkit check`"
                self.report_unchecked(launch.kernel.name, reason)

    def run_trial(self, candidate: Callable[[], None]) -> bool:
        """Compile and analyze `candidate` without executing it. Return False, since the executor's time is useless."""
        self._state.is_in_trial = True
        try:
            candidate()
        finally:
            self._state.is_in_trial = False
        return False

    def report_unchecked(self, kernel_name: str, reason: str) -> None:
        self._skipped[Skipped(kernel_name, reason)] = None

    def build_report(self) -> PerformanceReport:
        with self._lock:
            return self._collector.build_report(self._hardware, {}, list(self._skipped))
