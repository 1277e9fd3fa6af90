"""Times checking on the CPU against Triton's interpreter and ttsem, and measures how its time and memory scale.

The interpreter checks nothing. ttsem, which checks bounds and races between programs, must be importable.
"""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
import triton.profiler.language as pl
from absl import app, flags

from tritonkit.tools.bench.measure import PerformanceTargets, print_table, require_clean
from tritonkit.tools.bench.workloads import standard
from tritonkit.tools.bench.workloads.problems import PROBLEMS
from tritonkit.tools.checker.session import collect_report
from tritonkit.tools.checker.settings import Settings

_MIN_SPEEDUPS = {"interpreter": 1, "ttsem": 15}  # Of the geometric mean, by baseline.
_SIDES = flags.DEFINE_list("sides", ["128", "512"], "The problem sizes along one dimension; multiples of 128.")
_BASELINES = flags.DEFINE_multi_enum("baseline", list(_MIN_SPEEDUPS), list(_MIN_SPEEDUPS), "What to compare with.")
_INTERPRETABLE = [name for name in PROBLEMS if name != "matmul_specialized"]  # The baselines have no Gluon.
_CUBIC_WORKLOADS = ("matmul_ptr", "matmul_tma", "attention")  # The others' work is quadratic in the side.
_SCALING_SIDES = {2: (1024, 3328), 3: (512, 1152)}  # By exponent. The second has about 10 times the work of the first.
_MAX_SCALING_RATIO = 15
_REPETITION_LIMIT_MS = 1000

_Times = dict[tuple[str, int], tuple[float, float]]
"""The milliseconds of the first launch and of a warm one, by workload name and side."""


def _measure_cpu_ms(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return (time.process_time() - start) * 1e3


def _measure_min_cpu_ms(action: Callable[[], object]) -> float:
    """Return the minimum time of five calls, or of as many as start within `_REPETITION_LIMIT_MS`."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < _REPETITION_LIMIT_MS:
        times.append(_measure_cpu_ms(action))
    return min(times)


def _read_peak_resident_mb() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _measure_peak_mb(action: Callable[[], object]) -> float:
    """Return the growth of resident memory during `action`. Unlike `tracemalloc`, it includes the mapped shadows."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the current size.
    initial_mb = _read_peak_resident_mb()
    action()
    return _read_peak_resident_mb() - initial_mb


@contextlib.contextmanager
def _check_on_cpu() -> Iterator[None]:
    with collect_report(Settings(use_gpu=False)) as report:
        yield
    require_clean(report)


def _measure_workloads(tool_name: str, sides: Sequence[int]) -> _Times:
    times = {}
    with contextlib.ExitStack() as stack:
        if tool_name == "tritonkit":
            stack.enter_context(_check_on_cpu())
        elif tool_name == "interpreter":  # It does not support profiler scopes.
            pl.enter_scope = pl.exit_scope = lambda _: None
        else:  # It reports the accesses under a lock as a race, which must not end the launch.
            stack.enter_context(importlib.import_module("ttsem.sanitize").session(races="record"))
        for name in _INTERPRETABLE:
            for side in sides:
                problem = PROBLEMS[name]("cpu", side)
                first_launch = _measure_cpu_ms(problem.launch)
                try:
                    problem.launch_and_verify()
                except AssertionError as error:
                    if tool_name == "tritonkit":
                        raise
                    print(f"{tool_name} is not timed on {name} at side {side}: {error}", flush=True)
                    continue
                times[name, side] = first_launch, _measure_min_cpu_ms(problem.launch)
    return times


def _measure_in_new_process(tool_name: str, sides: Sequence[int], **environment: str) -> _Times:
    """Run `_measure_workloads` in a new process, because Triton reads TRITON_INTERPRET when it is imported."""
    environment["TRITON_INTERPRET"] = str(int(tool_name == "interpreter"))
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_workloads, tool_name, sides).result()


def _compare_with_baselines(sides: Sequence[int], targets: PerformanceTargets) -> None:
    with tempfile.TemporaryDirectory() as cache_directory:
        checked_times = _measure_in_new_process("tritonkit", sides, TRITON_CACHE_DIR=cache_directory)
    rows: dict[tuple[str, int], dict[str, Any]] = {
        (name, side): {"workload": name, "side": side, "first launch ms": round(first_launch), "checked ms": checked}
        for (name, side), (first_launch, checked) in checked_times.items()
    }
    for baseline in _BASELINES.value:
        if baseline == "ttsem" and not importlib.util.find_spec(baseline):
            targets.record_unmeasured("ttsem is not installed")
            continue
        speedups = {}
        for key, (_, milliseconds) in _measure_in_new_process(baseline, sides).items():
            speedups[key] = milliseconds / checked_times[key][1]
            rows[key] |= {f"{baseline} ms": milliseconds, f"x faster than {baseline}": speedups[key]}
            targets.check_at_least(f"{key[0]} at {key[1]}: times faster than {baseline}", speedups[key], 1)
        for side in sides:
            mean = statistics.geometric_mean(speedup for key, speedup in speedups.items() if key[1] == side)
            print(f"Geometric mean at side {side}: {mean:.1f}x faster than {baseline}")
            targets.check_at_least(f"the mean at {side}: times faster than {baseline}", mean, _MIN_SPEEDUPS[baseline])
    print_table(list(rows.values()))


def _build_tiny_launch(program_count: int) -> Callable[[], object]:
    return functools.partial(
        standard.increment_element[(program_count,)], torch.ones(program_count), torch.ones(program_count)
    )


def _iter_scaled_launches() -> Iterator[tuple[str, float, list[Callable[[], object]]]]:
    """Yield each workload's name, the ratio of the work of its two sizes, and its launch at each size."""
    yield "tiny programs", 10, [_build_tiny_launch(10**6), _build_tiny_launch(10**7)]
    for name in _INTERPRETABLE:
        small, large = _SCALING_SIDES[exponent := 3 if name in _CUBIC_WORKLOADS else 2]
        yield name, (large / small) ** exponent, [PROBLEMS[name]("cpu", side).launch for side in (small, large)]


def _measure_scaling(targets: PerformanceTargets) -> None:
    rows = []
    with _check_on_cpu():
        for name, work_ratio, launches in _iter_scaled_launches():
            for launch in launches:
                launch()
            row: dict[str, Any] = {"workload": name, "x work": work_ratio}
            for unit, measure in ("ms", _measure_min_cpu_ms), ("MB", _measure_peak_mb):
                small, large = map(measure, launches)
                ratio = large / max(small, 1)
                row |= {f"small {unit}": small, f"large {unit}": large, f"x {unit}": ratio}
                targets.check_at_most(f"{name}: x {unit} at 10x the work", ratio * 10 / work_ratio, _MAX_SCALING_RATIO)
            rows.append(row)
    print_table(rows, ".1f")
    targets.check_at_most("a million tiny programs: ms", rows[0]["small ms"], 1400)


def main(_: Sequence[str]) -> int:
    targets = PerformanceTargets()
    print(f"Triton {triton.__version__}, {os.cpu_count()} cores\n")
    _compare_with_baselines([int(side) for side in _SIDES.value], targets)
    _measure_scaling(targets)
    return targets.report_results()


if __name__ == "__main__":
    app.run(main)
