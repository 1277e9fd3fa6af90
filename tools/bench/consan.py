"""Times `check` on kernels that use shared memory, against the plain kernel and upstream's ConSan in Triton 3.9."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence

import torch
import triton
from absl import app, flags

from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.compat.versions import require_supported_version
from tritonkit.compiler.consan.options import Options
from tritonkit.compiler.consan.replay_checker import ReplayChecker
from tritonkit.compiler.runtime.hooks.launch import intercept_launches
from tritonkit.tools.api.check import check
from tritonkit.tools.bench.measure import (
    PerformanceTargets,
    chain_actions,
    measure_kernel_us,
    measure_wall_us,
    print_table,
    require_clean,
    require_gpu,
)
from tritonkit.tools.bench.workloads.problems import PROBLEMS

_WORKLOADS = flags.DEFINE_list("workloads", ["matmul_specialized", "matmul_tma", "attention"], "The workloads to time.")
_SIDE = flags.DEFINE_integer("side", 4096, "The size of each problem along one dimension; a multiple of 128.")
_TOOLS = ("plain", "tritonkit", "upstream")
_ONLY = flags.DEFINE_enum("only", None, _TOOLS, "Time one tool in this process, and print JSON.")

_LOOP_BOUND_PARAMETERS = ("K", "L")  # These determine the trip count of the inner loop.


@contextlib.contextmanager
def _enable_tool(tool: str) -> Iterator[Callable[[], object]]:
    """Enable `tool`, and yield a function that waits for a launch and for its check to finish."""
    if tool == "tritonkit":
        with check() as report:
            yield chain_actions(torch.cuda.synchronize, lambda: require_clean(report))
        return
    if tool == "upstream":
        triton.knobs.compilation.instrumentation_mode = "consan"
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    yield torch.cuda.synchronize


def _measure_tool(tool: str, name: str) -> dict[str, float]:
    """Return times in microseconds. Another kernel runs first, to exclude CUDA start-up and the launcher's build."""
    PROBLEMS["add"]("cuda", 32).launch_and_verify()
    problem, resized = (PROBLEMS[name]("cuda", side) for side in (_SIDE.value, _SIDE.value + 128))
    with _enable_tool(tool) as synchronize:
        launch_and_wait = chain_actions(problem.launch, synchronize)
        times = {
            "cold": measure_wall_us(launch_and_wait, 1),
            "new size": measure_wall_us(chain_actions(resized.launch, synchronize), 1),
        }
        problem.launch_and_verify()
        resized.launch_and_verify()
        return times | {
            "kernel": measure_kernel_us(problem.launch, name, 15),
            "whole": measure_wall_us(launch_and_wait, 62),
        }


def _measure_in_new_process(tool: str, name: str) -> dict[str, float]:
    command = [sys.executable, "-m", "tritonkit.tools.bench.consan", f"--only={tool}", f"--workloads={name}"]
    with tempfile.TemporaryDirectory() as cache_directory:
        env = os.environ | {"TRITON_CACHE_DIR": cache_directory, "PYTHONPATH": os.pathsep.join(sys.path)}
        output = subprocess.check_output([*command, f"--side={_SIDE.value}"], env=env, timeout=300)
    times: dict[str, float] = json.loads(output)
    return times


def _benchmark_workloads(targets: PerformanceTargets) -> None:
    rows, cold_start_speedups = [], []
    for name in _WORKLOADS.value:
        plain, checked, upstream = times = [_measure_in_new_process(tool, name) for tool in _TOOLS]
        for tool, tool_times in zip(_TOOLS, times, strict=True):
            row = {"workload": name, "tool": tool, "kernel us": round(tool_times["kernel"])}
            row |= {"kernel x": tool_times["kernel"] / plain["kernel"], "whole us": round(tool_times["whole"])}
            rows.append(row | {"new size us": round(tool_times["new size"]), "cold s": tool_times["cold"] / 1e6})
        targets.check_at_most(f"{name}: kernel time over plain", checked["kernel"] / plain["kernel"], 1.5)
        targets.check_at_least(
            f"{name}: whole launch, times faster than upstream", upstream["whole"] / checked["whole"], 5
        )
        cold_start_speedups.append(upstream["cold"] / checked["cold"])
    print_table(rows)
    print_table(
        [{"cold start, times shorter than upstream's (geometric mean)": statistics.geometric_mean(cold_start_speedups)}]
    )
    targets.check_at_least(
        "cold start, times shorter than upstream's", statistics.geometric_mean(cold_start_speedups), 2
    )


def _measure_check_cost(name: str, scale: int) -> tuple[int, float, int]:
    """Return the access count, the minimum seconds of five runs, and the peak bytes, uncached. No kernel runs."""
    launches: list[Launch] = []
    with intercept_launches(launches.append):
        PROBLEMS[name]("cuda", _SIDE.value).launch()
    kernel, grid = launches[0].kernel, launches[0].grid
    named_arguments = zip(
        kernel.get_parameter_names(launches[0].args), kernel.signature.flatten_arguments(launches[0].args), strict=True
    )
    arguments = [value * scale if name in _LOOP_BOUND_PARAMETERS else value for name, value in named_arguments]
    seconds = []
    *timed_checkers, traced_checker = (ReplayChecker(kernel, Options()) for _ in range(6))
    for checker in timed_checkers:
        start = time.perf_counter()
        checker.check_shared_memory(arguments, grid)
        seconds.append(time.perf_counter() - start)
    tracemalloc.start()
    traced_checker.check_shared_memory(arguments, grid)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return traced_checker.total_cost.access_count, min(seconds), peak


def _benchmark_scaling(targets: PerformanceTargets) -> None:
    rows = []
    for name in _WORKLOADS.value:
        small, large = _measure_check_cost(name, 1), _measure_check_cost(name, 10)
        accesses, seconds, memory = (after / before for before, after in zip(small, large, strict=True))
        row = {"10x the K": name, "accesses x": accesses, "time x": seconds, "memory x": memory}
        rows.append(row | {"ms": large[1] * 1e3, "KB": large[2] / 1e3})
        targets.check_at_most(
            f"{name}: growth of time or memory over that of events", max(seconds, memory) / accesses, 1
        )
    print_table(rows)


def main(_: Sequence[str]) -> int:
    if _ONLY.value:
        print(json.dumps(_measure_tool(_ONLY.value, *_WORKLOADS.value)))
        return 0
    require_gpu()
    if require_supported_version() < (3, 9):
        sys.exit("this benchmark needs Triton 3.9, whose ConSan is the baseline")
    targets = PerformanceTargets()
    _benchmark_workloads(targets)
    _benchmark_scaling(targets)
    return targets.report_results()


if __name__ == "__main__":
    app.run(main)
