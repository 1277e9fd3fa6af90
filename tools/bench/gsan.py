"""Times GSan on a GPU against the plain kernel and upstream's GSan, which needs Triton 3.8 or later."""

import gc
import importlib.util
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from absl import app, flags

from tritonkit.compiler.findings.report import Report
from tritonkit.compiler.gsan import snapshots
from tritonkit.compiler.gsan.options import Options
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
from tritonkit.tools.bench.workloads import standard
from tritonkit.tools.bench.workloads.problems import PROBLEMS, Problem
from tritonkit.tools.checker.session import collect_report
from tritonkit.tools.checker.settings import Settings

_WORKLOADS = flags.DEFINE_list("workloads", list(PROBLEMS), "The workloads to time.")
_SIDE = flags.DEFINE_integer("side", 4096, "The size of each problem along one dimension; a multiple of 128.")
_UPSTREAM = flags.DEFINE_bool("upstream", True, "Time upstream's GSan too.")
_CACHE_GB = flags.DEFINE_integer("cache_gb", 40, "The size of the cache that is written sparsely.")

_MEMORY_BOUND = ("add", "scale_in_place", "softmax")
_LOCK_WORKLOAD = "locked_sum"
_SHADOWED = {"prove_disjointness": False}
_EPOCH_CYCLE = 62  # A launch count whose mean includes two clears of the shadow.
_REPORT_BUFFER_BYTES = (1 << 17) + 8 * snapshots.TABLE_WORDS


class _Timing(NamedTuple):
    kernel_us: float
    total_us: float
    extra_bytes: int = 0


def _measure_problem(name: str, problem: Problem, repeat_count: int, report: Report | None = None) -> _Timing:
    def launch_and_wait() -> None:
        problem.launch()
        torch.cuda.synchronize()
        if report:
            require_clean(report)

    gc.collect()
    allocated_before = torch.cuda.memory_allocated()
    launch_and_wait()
    extra_bytes = torch.cuda.memory_allocated() - allocated_before
    problem.launch_and_verify()
    return _Timing(
        measure_kernel_us(problem.launch, name, min(repeat_count, 15)),
        measure_wall_us(launch_and_wait, repeat_count),
        extra_bytes,
    )


def _measure_checked(name: str, problem: Problem, **overrides: bool) -> _Timing:
    with collect_report(Settings(gsan=Options(**overrides))) as report:
        return _measure_problem(name, problem, _EPOCH_CYCLE, report)


def _measure_upstream(names: Sequence[str]) -> dict[str, _Timing]:
    from triton.experimental.gsan import create_mem_pool

    _pools.append(create_mem_pool())
    with triton.knobs.compilation.scope(), torch.cuda.use_mem_pool(_pools[-1]):
        triton.knobs.compilation.instrumentation_mode = "gsan"
        return {name: _measure_problem(name, PROBLEMS[name]("cuda", _SIDE.value), 3) for name in names}


_pools: list[Any] = []  # Upstream's pool must outlive every tensor allocated from it.


def _benchmark_workloads(targets: PerformanceTargets) -> None:
    timings = {}
    for name in _WORKLOADS.value:
        problem = PROBLEMS[name]("cuda", _SIDE.value)
        written_bytes = problem.output.untyped_storage().nbytes()
        plain = _measure_problem(name, problem, _EPOCH_CYCLE)
        option_sets: list[dict[str, bool]] = [
            {},
            _SHADOWED,
            _SHADOWED | {"merge_shadow_updates": False},
            {"prove_bounds": False},
        ]
        timings[name] = (
            plain,
            [_measure_checked(name, problem, **overrides) for overrides in option_sets],
            written_bytes,
        )
    upstream = {}
    if _UPSTREAM.value and importlib.util.find_spec("triton.experimental.gsan"):
        upstream = _measure_upstream(_WORKLOADS.value)
    else:
        targets.record_unmeasured("upstream's GSan was not timed")
    rows = []
    for name, (plain, (default, shadowed, unmerged, unproven), written_bytes) in timings.items():
        slowdown = default.kernel_us / plain.kernel_us
        shadow_ratio = max(shadowed.extra_bytes - _REPORT_BUFFER_BYTES, 0) / written_bytes
        row = {"workload": name, "plain us": round(plain.kernel_us), "kernel x": slowdown}
        row["shadowed x"] = shadowed.kernel_us / plain.kernel_us
        row |= {"unmerged x": unmerged.kernel_us / plain.kernel_us, "unproven x": unproven.kernel_us / plain.kernel_us}
        row |= {"whole us": round(default.total_us), "shadow x": shadow_ratio}
        if name == _LOCK_WORKLOAD:
            targets.check_at_most(f"{name}: kernel time over plain", slowdown, 2)
        else:
            targets.check_at_most(f"{name}: kernel time over plain", slowdown, 2.5 if name in _MEMORY_BOUND else 1.15)
            targets.check_at_most(f"{name}: shadow over written tensor", shadow_ratio, 1)
        if baseline := upstream.get(name):
            row |= {
                "upstream kernel x": round(baseline.kernel_us / plain.kernel_us),
                "upstream whole us": round(baseline.total_us),
            }
            row["whole, x faster"] = round(baseline.total_us / default.total_us)
            min_speedup = 5 if name == _LOCK_WORKLOAD else 20
            targets.check_at_least(
                f"{name}: whole launch, times faster than upstream", baseline.total_us / default.total_us, min_speedup
            )
        rows.append(row)
    print_table(rows)


def _benchmark_small_launch(targets: PerformanceTargets) -> None:
    problem = PROBLEMS["add"]("cuda", 32)
    problem.launch_and_verify()
    plain = measure_wall_us(problem.launch, 5000)
    with check() as report:
        problem.launch_and_verify()
        queued = measure_wall_us(problem.launch, 5000)
        synchronized = measure_wall_us(chain_actions(problem.launch, lambda: require_clean(report)), 5000)
    print_table([{"small launch: plain us": plain, "checked us": queued, "checked and synchronized us": synchronized}])
    targets.check_at_most("host time of a small clean launch, us", max(queued, synchronized), 150)


def _benchmark_sparse_write(targets: PerformanceTargets) -> None:
    token_count, dim = 4096, 1024
    cache = torch.empty(_CACHE_GB.value * 10**9 // (2 * dim), dim, dtype=torch.float16, device="cuda")
    new_rows = torch.randn(token_count, dim, dtype=torch.float16, device="cuda")
    slots = torch.randperm(len(cache), device="cuda")[:token_count].clone()
    name = standard.append_to_cache.__name__

    def launch() -> None:
        standard.append_to_cache[(token_count,)](cache, new_rows, slots, dim)

    problem = Problem(launch, new_rows, lambda: new_rows)
    plain = _measure_problem(name, problem, _EPOCH_CYCLE)
    cache[slots] = 0
    checked = _measure_checked(name, problem)
    if not torch.equal(cache[slots], new_rows):
        raise AssertionError("the checked kernel did not fill the cache")
    slots[-1] = slots[0]
    with check(quiet=True) as report:
        launch()
    if not report.errors:
        raise AssertionError("two tokens in one slot were not reported")
    row = {"sparse write: cache GB": _CACHE_GB.value, "written MB": new_rows.nbytes / 1e6}
    row |= {"shadow MB": checked.extra_bytes / 1e6, "plain us": plain.kernel_us, "checked us": checked.kernel_us}
    print_table([row | {"whole us": checked.total_us}])
    targets.check_at_most("shadow of a sparse write over its cache", checked.extra_bytes / cache.nbytes, 0.01)


def main(_: Sequence[str]) -> int:
    require_gpu()
    targets = PerformanceTargets()
    _benchmark_small_launch(targets)
    _benchmark_sparse_write(targets)
    torch.cuda.empty_cache()
    _benchmark_workloads(targets)
    return targets.report_results()


if __name__ == "__main__":
    app.run(main)
