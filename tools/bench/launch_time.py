"""Measures the host time of a launch, plain and under `optimize`, on problems so small that the GPU keeps up."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from absl import app

import tritonkit
from tritonkit.tools.bench.measure import PerformanceTargets, measure_wall_us, print_table, require_gpu
from tritonkit.tools.bench.workloads import masked, standard

_MAX_RATIO = 0.55
_ROUND_COUNT, _LAUNCHES_PER_ROUND = 9, 300
_SIZE, _BLOCK = 1 << 17, 1024


def _build_tuned_add() -> Any:
    """Return the addition kernel with `autotune` and `heuristics`, which both supply one argument."""
    kernel = triton.jit(standard.add.fn)
    size_name, block_name = kernel.arg_names[3:]
    configs = [triton.Config({block_name: block}) for block in (_BLOCK, 2 * _BLOCK)]
    inner = triton.heuristics({size_name: lambda named: named[kernel.arg_names[0]].numel()})(kernel)
    return triton.autotune(configs, key=[])(inner)


def build_workloads() -> dict[str, Callable[[], Any]]:
    x, y, out = (torch.randn(_SIZE, device="cuda") for _ in range(3))
    a, b, c = (torch.randn(256, 256, device="cuda", dtype=torch.float16) for _ in range(3))
    add, tuned_add, grid = standard.add, _build_tuned_add(), (_SIZE // _BLOCK,)
    get_next_size = itertools.cycle(range(16, _SIZE, 16)).__next__  # More sizes than `optimize` caches.
    return {
        "add": lambda: add[grid](x, y, out, _SIZE, _BLOCK),
        "add, unaligned": lambda: add[grid](x, y, out, _SIZE - 8, _BLOCK),
        "add, new size each time": lambda: add[grid](x, y, out, get_next_size(), _BLOCK),
        "add, autotune and heuristics": lambda: tuned_add[lambda named: (_SIZE // named["BLOCK"],)](x, y, out),
        "matmul": lambda: masked.masked_matmul[(1,)](a, b, c, 64, 64, 64, 256, 256, 256, 64, 64, 32, 8),
    }


def warm_up_workload(launch: Callable[[], Any]) -> None:
    """Launch until `optimize` has compiled and timed every variant."""
    with tritonkit.optimize(background=False):
        for _ in range(_SIZE // 16):
            launch()
    torch.cuda.synchronize()


def measure_workload(launch: Callable[[], Any]) -> dict[str, float]:
    plain_times, optimized_times = [], []
    for _ in range(_ROUND_COUNT):
        torch.cuda.synchronize()
        plain_times.append(measure_wall_us(launch, _LAUNCHES_PER_ROUND))
        torch.cuda.synchronize()
        with tritonkit.optimize(background=False):
            optimized_times.append(measure_wall_us(launch, _LAUNCHES_PER_ROUND))
    plain, optimized = statistics.median(plain_times), statistics.median(optimized_times)
    return {"plain, us": plain, "optimized, us": optimized, "ratio": optimized / plain}


def main(_: Sequence[str]) -> int:
    require_gpu()
    targets, rows = PerformanceTargets(), []
    for name, launch in build_workloads().items():
        warm_up_workload(launch)
        rows.append({"launch": name, **(times := measure_workload(launch))})
        targets.check_at_most(f"the ratio of host times for {name!r}", times["ratio"], _MAX_RATIO)
    print_table(rows)
    return targets.report_results()


if __name__ == "__main__":
    app.run(main)
