"""Times the profiler on a GPU against the plain kernel and upstream's Proton, with the same scopes.

The targets are for the default mode, which samples programs in kernels with hot loops. Proton instruments every
program, as the `unsampled` modes do.
"""

import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton.profiler as proton
import triton.profiler.language as pl
from absl import app, flags

from tritonkit.compiler.proton.options import Options
from tritonkit.compiler.proton.profiler import Profiler
from tritonkit.compiler.runtime.hooks.launch import intercept_launches
from tritonkit.tools.api.profile import profile
from tritonkit.tools.bench.measure import (
    PerformanceTargets,
    chain_actions,
    measure_interleaved_us,
    measure_kernel_us,
    measure_wall_us,
    print_table,
    require_gpu,
)
from tritonkit.tools.bench.nsight import compare_counts, compare_wall_times
from tritonkit.tools.bench.workloads.problems import PROBLEMS, Problem

_WORKLOADS_WITH_SCOPES = ["add", "softmax", "matmul_ptr", "attention", "matmul_specialized"]
_WORKLOADS = flags.DEFINE_list("workloads", _WORKLOADS_WITH_SCOPES, "The workloads to time.")
_SIDE = flags.DEFINE_integer("side", 4096, "The size of each problem along one dimension; a multiple of 128.")
_UPSTREAM = flags.DEFINE_bool("upstream", True, "Time upstream's Proton too.")
_NSIGHT = flags.DEFINE_multi_string(
    "nsight", [], "Instead, compare this workload's counts with those of `ncu`. See nsight.py. May be repeated."
)
_NSIGHT_TIME = flags.DEFINE_multi_string(
    "nsight_time", [], "Instead, compare this workload's wall time with that of `ncu --set full`. May be repeated."
)

_MODES = {
    "default": Options(),
    "automatic": Options(automatic_scopes=True),
    "unsampled": Options(every_program=1),
    "unsampled global": Options(every_program=1, buffer="global"),
    "unsampled serial": Options(every_program=1, parallel_finalize=False),
    "unsampled automatic": Options(every_program=1, automatic_scopes=True),
}


def _run_profiled(profiler: Profiler, action: Callable[[], Any]) -> None:
    with intercept_launches(profiler.launch):
        action()


def _measure_total_us(problem: Problem, repeat_count: int) -> float:
    return measure_wall_us(chain_actions(problem.launch, torch.cuda.synchronize), repeat_count)


def _measure_profiler(name: str, problem: Problem) -> dict[str, float]:
    """Return kernel times by mode. `host` is a launch's time minus its kernel's, and `save` the seconds to save."""
    profilers = {mode: Profiler(options) for mode, options in _MODES.items()}
    problem.launch_and_verify()
    for profiler in profilers.values():
        problem.output.zero_()
        _run_profiled(profiler, problem.launch_and_verify)
    launches = {
        mode: functools.partial(_run_profiled, profiler, problem.launch) for mode, profiler in profilers.items()
    }
    times = measure_interleaved_us({"plain": problem.launch, **launches}, name, 21)
    for profiler in profilers.values():
        (kernel,), skipped = profiler.collect_profiles(), profiler.build_report().skipped
        if skipped or kernel.launches != 22 or not all(scope.calls for scope in kernel.scopes if scope.parent is None):
            raise AssertionError(f"{name} was not profiled: {skipped}")
    with profile() as trace:
        problem.launch()
        times["host"] = _measure_total_us(problem, 100) - times["default"]
    times["period"] = trace.kernels[0].every_program
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as directory:
        trace.save(directory)
    return times | {"save": time.perf_counter() - start}


def _measure_upstream(problems: dict[str, Problem]) -> dict[str, tuple[float, float, float]]:
    """Return the plain kernel time, Proton's kernel time and Proton's host time, by workload.

    The plain kernel is timed again with pauses between launches, because Proton leaves the GPU similarly idle.
    """
    times = {}
    pl.enable_semantic("triton")
    session = proton.start(os.path.join(tempfile.mkdtemp(), "profile"), backend="instrumentation")
    for name, problem in problems.items():
        problem.launch_and_verify()
        kernel = measure_kernel_us(problem.launch, name, 5)
        times[name] = kernel, _measure_total_us(problem, 1) - kernel
    proton.deactivate(session)
    pause = functools.partial(time.sleep, 0.05)
    return {
        name: (measure_kernel_us(chain_actions(pause, problems[name].launch), name, 5), *times[name])
        for name in problems
    }


def main(_: Sequence[str]) -> None:
    require_gpu()
    targets, rows = PerformanceTargets(), []
    if _NSIGHT.value:
        compare_counts(_NSIGHT.value, targets)
    if _NSIGHT_TIME.value:
        compare_wall_times(_NSIGHT_TIME.value, targets)
    if _NSIGHT.value or _NSIGHT_TIME.value:
        sys.exit(targets.report_results())
    problems = {name: PROBLEMS[name]("cuda", _SIDE.value) for name in _WORKLOADS.value}
    profiler_times = {name: _measure_profiler(name, problem) for name, problem in problems.items()}
    upstream = _measure_upstream(problems) if _UPSTREAM.value else {}
    if not upstream:
        targets.record_unmeasured("upstream's Proton was not timed")
    for name, times in profiler_times.items():
        row: dict[str, Any] = {"workload": name, "plain us": round(times["plain"]), "one program in": times["period"]}
        row |= {f"{mode} x": times[mode] / times["plain"] for mode in _MODES}
        row |= {"host us": round(times["host"]), "save s": times["save"]}
        targets.check_at_most(f"{name}: kernel time with automatic scopes over plain", row["automatic x"], 1.10)
        targets.check_at_most(f"{name}: host time of a launch in us", row["host us"], 100)
        if name in upstream:
            plain, kernel, host = upstream[name]
            row |= {"Proton x": kernel / plain, "Proton host us": round(host)}
            targets.check_at_most(
                f"{name}: added time over Proton's", (row["default x"] - 1) / (row["Proton x"] - 1), 0.5
            )
            targets.check_at_least(f"{name}: Proton's host time over tritonkit's", host / times["host"], 50)
        rows.append(row)
    print_table(rows, ".3f")
    mean = statistics.geometric_mean(row["default x"] for row in rows)
    print(f"geometric mean: {mean:.3f}x plain")
    targets.check_at_most("the geometric mean of kernel time over plain", mean, 1.05)
    status = targets.report_results()
    sys.stdout.flush()
    os._exit(status)  # Skips Proton's exit hook, which takes minutes to write an unused profile.


if __name__ == "__main__":
    app.run(main)
