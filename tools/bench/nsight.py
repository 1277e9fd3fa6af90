"""Compares the profiler's counts and wall time with those of Nsight Compute.

A workload is a name in `PROBLEMS`, `EAGER_WORKLOADS`, `SLOW_CASES`, `LIGER` or `FLA`, or a script followed by its
arguments. Run as a program under `ncu`, this module launches the workloads in its arguments and prints their counts.
"""

import contextlib
import csv
import functools
import io
import json
import random
import re
import runpy
import shlex
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from triton.runtime.autotuner import Autotuner

from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.performance.analyzer import KernelAnalyzer
from tritonkit.compiler.runtime.device import get_current_target
from tritonkit.compiler.runtime.hooks.launch import intercept_launches
from tritonkit.tools.api.profile import profile
from tritonkit.tools.bench.measure import PerformanceTargets, chain_actions, measure_wall_us, print_table
from tritonkit.tools.bench.operators import FLA, LIGER, InputFactory
from tritonkit.tools.bench.workloads.problems import PROBLEMS
from tritonkit.tools.bench.workloads.serving import EAGER_WORKLOADS
from tritonkit.tools.bench.workloads.slow_cases import SLOW_CASES

_OPERATIONS = ("ld", "st", "atom", "red")
METRICS = {
    "requests": [f"l1tex__t_requests_pipe_lsu_mem_global_op_{operation}.sum" for operation in _OPERATIONS],
    "sectors": [f"l1tex__t_sectors_pipe_lsu_mem_global_op_{operation}.sum" for operation in _OPERATIONS],
    "shared_wavefronts": ["memory_l1_wavefronts_shared"],
}
_TOLERANCE, _MIN_MATCHING_FRACTION, _MIN_WALL_TIME_RATIO = 0.05, 0.9, 50
_SIDE, _TIMED_RUN_COUNT = 4096, 100


def _run_script(path: str, *arguments: str) -> None:
    with mock.patch.object(sys, "argv", [path, *arguments]), contextlib.redirect_stdout(io.StringIO()):
        runpy.run_path(path, run_name="__main__")


def _build_workload(workload: str) -> Callable[[], Any]:
    torch.manual_seed(0)
    if workload in PROBLEMS:
        return PROBLEMS[workload]("cuda", _SIDE).launch
    if workload in EAGER_WORKLOADS:
        return EAGER_WORKLOADS[workload]("cuda")(random.Random(0))
    if workload in SLOW_CASES:
        return SLOW_CASES[workload].build_slow()
    if operator := (LIGER | FLA).get(workload):
        return lambda: operator(InputFactory())
    return lambda: _run_script(*shlex.split(workload))


def _iter_warm_workloads(workloads: Iterable[str]) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Yield each workload after one run. Autotuners get one configuration, so that every process chooses the same."""
    prune = Autotuner.prune_configs
    with mock.patch.object(Autotuner, "prune_configs", lambda *args: prune(*args)[:1]):
        for workload in workloads:
            (run := _build_workload(workload))()
            yield workload, run


def _print_launch(workload: str, launch: Launch) -> None:
    """Run `launch` with `ncu` enabled. Print its counts, and its wall time, as a line of JSON."""
    group = KernelAnalyzer(launch.kernel, get_current_target()).select_group(launch)
    assert group
    start = time.perf_counter()
    with torch.cuda.profiler.profile():
        launch.run_original()
        torch.cuda.synchronize()
    record = {"workload": workload, "kernel": launch.kernel.name, "seconds": time.perf_counter() - start}
    print(
        json.dumps(record | {name: getattr(group.workload.totals, name) for name in METRICS}),
        file=sys.__stdout__,
        flush=True,
    )


def print_launches(workloads: Iterable[str]) -> None:
    for workload, run in _iter_warm_workloads(workloads):
        with intercept_launches(functools.partial(_print_launch, workload)):
            run()


def parse_counters(text: str) -> list[dict[str, float]]:
    """Return the counts of each launch in the output of `ncu --csv --page raw`."""
    _, *rows = csv.DictReader(line for line in text.splitlines() if line.startswith('"'))  # The first row has units.

    def sum_columns(row: dict[str, str], names: Sequence[str]) -> float:
        numbers = (re.match(r"[\d,.]+", row.get(name, "")) for name in names)
        return sum(float(number[0].replace(",", "")) for number in numbers if number)

    return [{count: sum_columns(row, names) for count, names in METRICS.items()} for row in rows]


def _run_nsight(workloads: Sequence[str], *options: str) -> tuple[list[dict[str, Any]], str]:
    """Return the records of `_print_launch`, and the whole output of `ncu`."""
    command = shlex.split("ncu --clock-control none --profile-from-start off --csv --page raw --print-units base")
    command += [*options, sys.executable, "-m", __name__, *workloads]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode or '"Kernel Name"' not in result.stdout:
        raise RuntimeError(f"ncu failed: {(result.stdout + result.stderr).strip()[-400:]}")
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith('{"workload"')], result.stdout


def compare_counts(workloads: Sequence[str], targets: PerformanceTargets) -> None:
    """Print each kernel's counts beside the counters of `ncu`, both summed over its launches in one workload."""
    records, output = _run_nsight(
        workloads, "--metrics", ",".join(name for names in METRICS.values() for name in names)
    )
    totals = defaultdict[tuple[str, str], Counter[str]](Counter)
    for record, counters in zip(records, parse_counters(output), strict=True):
        for count in METRICS:
            totals[record["workload"].rpartition("/")[2], record["kernel"]].update(
                {count: round(record[count]), f"ncu {count}": round(counters[count])}
            )
    rows = [
        {"workload": workload, "kernel": kernel, **counts}
        | {"matches": all(abs(counts[n] - counts[f"ncu {n}"]) <= _TOLERANCE * counts[f"ncu {n}"] for n in METRICS)}
        for (workload, kernel), counts in totals.items()
    ]
    print_table(rows)
    match_count = sum(bool(row["matches"]) for row in rows)
    print(f"{match_count} of {len(rows)} kernels are within {_TOLERANCE:.0%} in all counts")
    targets.check_at_least("the fraction of kernels that match ncu", match_count / len(rows), _MIN_MATCHING_FRACTION)


def compare_wall_times(workloads: Sequence[str], targets: PerformanceTargets) -> None:
    """Print the wall time of a launch under `ncu --set full`, and under `profile` with and without its analysis."""
    records, _ = _run_nsight([*workloads[:1], *workloads], "--set", "full")
    rows = []
    for workload, run in _iter_warm_workloads(workloads):
        seconds = [
            record["seconds"] for record in records[1:] if record["workload"] == workload
        ]  # The first loads ncu.
        run_and_wait = chain_actions(run, torch.cuda.synchronize)
        with profile():
            first_us = measure_wall_us(run_and_wait, 1)
        with profile() as trace:
            analyzed_us, later_us = (measure_wall_us(run_and_wait, count) for count in (1, _TIMED_RUN_COUNT))
        launch_count = sum(kernel.launches for kernel in trace.report.kernels) / (1 + _TIMED_RUN_COUNT)
        times = {"ncu ms": statistics.mean(seconds) * 1e3, "first ms": first_us / launch_count / 1e3}
        times |= {"analyzed ms": analyzed_us / launch_count / 1e3, "later ms": later_us / launch_count / 1e3}
        rows.append({"workload": workload.rpartition("/")[2], **times})
        ratio = times["ncu ms"] / times["analyzed ms"]
        targets.check_at_least(f"{workload}: ncu's wall time over an analyzed launch's", ratio, _MIN_WALL_TIME_RATIO)
    print_table(rows)


if __name__ == "__main__":
    print_launches(sys.argv[1:])
