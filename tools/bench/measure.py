"""Timers, table output and performance targets for the benchmarks."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from absl import flags
from tabulate import tabulate

from tritonkit.compiler.findings.report import Report

_CHECK = flags.DEFINE_bool("check", False, "Exit non-zero if a target is missed.")


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU and a CUDA build of torch")
    print(f"{torch.cuda.get_device_name()}, Triton {triton.__version__}, torch {torch.__version__}\n", flush=True)


def require_clean(report: Report) -> None:
    if not all(finding.is_prediction for finding in report.findings) or report.unchecked or not report.launches:
        raise AssertionError(f"expected a checked launch with no findings and no unchecked items: {report.to_json()}")


def chain_actions(*actions: Callable[[], Any]) -> Callable[[], Any]:
    """Return a function that calls `actions` in order."""
    return lambda: [action() for action in actions]


def _profile_kernel_times(launch: Callable[[], Any], kernel_name: str | None, repeat_count: int) -> list[float]:
    """Return the device time of each kernel named `kernel_name`, or of every kernel, copy and fill if it is None."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(repeat_count):
            launch()
        torch.cuda.synchronize()
    events = sorted(profile.events() or [], key=lambda event: event.time_range.start)
    return [event.device_time for event in events if kernel_name in (None, event.name)]


def measure_device_us(action: Callable[[], Any], repeat_count: int) -> float:
    """Return the mean time for which `action` keeps the GPU busy."""
    return sum(_profile_kernel_times(action, None, repeat_count)) / repeat_count


def measure_kernel_us(launch: Callable[[], Any], kernel_name: str, repeat_count: int) -> float:
    """Return the median device time of the kernel `kernel_name`."""
    return statistics.median(_profile_kernel_times(launch, kernel_name, repeat_count))


def measure_interleaved_us(
    launches: dict[str, Callable[[], Any]], kernel_name: str, round_count: int
) -> dict[str, float]:
    """Like `measure_kernel_us`, but interleave `launches` so that all run at the same clock frequencies.

    Each must launch `kernel_name` once. An untimed run of the first precedes each, so that all start with the same data
    in the L2 cache.
    """
    sequence = [action for launch in launches.values() for action in (next(iter(launches.values())), launch)]
    times = _profile_kernel_times(chain_actions(*sequence), kernel_name, round_count)
    if len(times) != round_count * len(sequence):
        raise AssertionError(f"expected {round_count * len(sequence)} launches of {kernel_name}, but saw {len(times)}")
    return {label: statistics.median(times[2 * index + 1 :: len(sequence)]) for index, label in enumerate(launches)}


def measure_wall_us(action: Callable[[], Any], repeat_count: int) -> float:
    """Return the mean wall time of `action`. Unlike the median, it includes work that is done only periodically."""
    start = time.perf_counter()
    for _ in range(repeat_count):
        action()
    return (time.perf_counter() - start) / repeat_count * 1e6


def print_table(rows: Sequence[dict[str, Any]], float_format: str = ".2f") -> None:
    print(tabulate(rows, headers="keys", tablefmt="github", floatfmt=float_format, intfmt=","), end="\n\n", flush=True)


class PerformanceTargets:
    """Records the performance targets that a benchmark misses."""

    def __init__(self) -> None:
        self._missed: list[str] = []

    def check_at_most(self, metric: str, value: float, limit: float) -> None:
        if not value <= limit:
            self._missed.append(f"{metric} is {value:.4g}, above {limit:g}")

    def check_at_least(self, metric: str, value: float, limit: float) -> None:
        if not value >= limit:
            self._missed.append(f"{metric} is {value:.4g}, below {limit:g}")

    def record_unmeasured(self, reason: str) -> None:
        self._missed.append(reason)

    def report_results(self) -> int:
        """Print the missed targets and return the exit status, which is 1 for a miss under --check."""
        print("\n".join(f"missed: {miss}" for miss in self._missed) or "every target is met")
        return int(bool(self._missed) and _CHECK.value)
