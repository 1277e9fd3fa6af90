"""Compares the profiler's advice on slow kernels with what following it gains on a GPU."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from absl import app, flags

from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.performance.advice.ranking import MIN_SPEEDUP
from tritonkit.compiler.performance.collector import WorkloadCollector
from tritonkit.compiler.performance.hardware import Hardware
from tritonkit.compiler.performance.summary import KernelSummary
from tritonkit.compiler.proton.calibration import measure_hardware
from tritonkit.compiler.runtime.device import get_current_target
from tritonkit.compiler.runtime.hooks.launch import intercept_launches
from tritonkit.compiler.runtime.variants import get_device_index
from tritonkit.tools.bench.measure import PerformanceTargets, print_table, require_gpu
from tritonkit.tools.bench.workloads.edited_liger import LIGER_CASES
from tritonkit.tools.bench.workloads.slow_cases import SLOW_CASES, Launcher

_CASES = flags.DEFINE_list("cases", [*SLOW_CASES, *LIGER_CASES], "The cases. Those named liger_* need liger-kernel.")
_MAX_SPEEDUP_ERROR = 2
_LAUNCH_COUNT, _ROUND_COUNT = 8, 3
_QUEUEING_CYCLES = 600_000  # The GPU spins for this long while the host enqueues `_LAUNCH_COUNT` launches.


def measure_launch_us(launch: Launcher) -> float:
    """Return the time of one of several consecutive calls of `launch`. A much slower host adds to it."""

    def measure_round() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        launch()
        torch.cuda._sleep(_QUEUEING_CYCLES)
        start.record()
        for _ in range(_LAUNCH_COUNT):
            launch()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / _LAUNCH_COUNT

    return statistics.median(measure_round() for _ in range(_ROUND_COUNT))


class AnalyzedCall:
    """A function that launches one kernel, and the analysis that `profile` would make of it."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher, self._collector = launcher, WorkloadCollector(get_current_target)
        with intercept_launches(self._analyze_launch):
            launcher()

    def _analyze_launch(self, launch: Launch) -> None:
        if group := self._collector.select_group(launch):
            group.add_launches(launch.program_count, is_eager=True)

    def build_summary(self, hardware: Hardware) -> KernelSummary:
        report = self._collector.build_report(hardware, {}, [])
        if len(report.kernels) != 1:
            raise AssertionError(f"expected one analyzed kernel, but got {len(report.kernels)}: {report.skipped}")
        return report.kernels[0]


def measure_case(name: str, kind: str, calls: Sequence[AnalyzedCall]) -> dict[str, Any]:
    """Return the row of a case. `calls` has its slow and its fixed call."""
    slow, fixed = (call.build_summary(measure_hardware(get_device_index())) for call in calls)
    slow_us, fixed_us = (measure_launch_us(call.launcher) for call in calls)
    row = {"case": name, "kind": kind, "slow us": slow_us, "slow estimate": slow.estimated_microseconds}
    row |= {"fixed us": fixed_us, "fixed estimate": fixed.estimated_microseconds, "measured x": slow_us / fixed_us}
    return row | {
        "estimated x": next((advice.estimated_speedup for advice in slow.advice if advice.kind == kind), None),
        "first advice": slow.advice[0].kind if slow.advice else None,
        "advice when fixed": " ".join(advice.kind for advice in fixed.advice),
    }


def report_rows(rows: Sequence[Mapping[str, Any]]) -> int:
    """Print `rows` and the targets that they miss, and return the exit status."""
    print_table(list(map(dict, rows)))
    targets, errors = PerformanceTargets(), []
    for row in rows:
        name, ratio = row["case"], (row["estimated x"] or 1) / row["measured x"]
        errors.append(max(ratio, 1 / ratio))
        targets.check_at_most(f"{name}: error of the estimated speed-up", errors[-1], _MAX_SPEEDUP_ERROR)
        if not row["estimated x"]:
            targets.check_at_most(f"{name}: gain that was not advised", row["measured x"], MIN_SPEEDUP)
    print(f"error of the estimated speed-up: median {statistics.median(errors):.2f}, maximum {max(errors):.2f}")
    return targets.report_results()


def main(_: Sequence[str]) -> int:
    require_gpu()
    rows = []
    for name in _CASES.value:
        kind, *builders = (SLOW_CASES | LIGER_CASES)[name]
        rows.append(measure_case(name, kind, [AnalyzedCall(build()) for build in builders]))
    return report_rows(rows)


if __name__ == "__main__":
    app.run(main)
