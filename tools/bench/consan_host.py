"""Times ConSan's host work for each kernel: its proof, a stored result, and a launch at a new size. No kernel runs."""

import functools
import tempfile
import time
from collections.abc import Callable, Sequence

import torch
import triton
from absl import app

from tritonkit.compiler.compat.caching import compute_source_digest
from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.consan.checker import check_launch, get_checker_future
from tritonkit.compiler.consan.options import Options
from tritonkit.compiler.runtime.hooks.launch import intercept_launches
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver
from tritonkit.kernels.matmul.config_selection import Options as MatmulOptions
from tritonkit.kernels.matmul.execution import multiply
from tritonkit.tools.bench.measure import print_table
from tritonkit.tools.bench.workloads.problems import PROBLEMS


def _launch_matmul(row_count: int, *, limits_kernel_count: bool = False) -> None:
    a, b = torch.empty(row_count, 16384, dtype=torch.bfloat16), torch.empty(16384, 16384, dtype=torch.bfloat16)
    multiply(a, b.T, None, None, options=MatmulOptions(limits_kernel_count=limits_kernel_count))


def _launch_scaled_matmul(row_count: int) -> None:
    a, b = (torch.empty(rows, 16384, dtype=torch.float8_e4m3fn) for rows in (row_count, 16384))
    multiply(a, b.T, scale_a=torch.empty(row_count, 128), scale_b=torch.empty(128, 128))


def _bind_problem(name: str) -> Callable[[int], object]:
    return lambda side: PROBLEMS[name]("cpu", side).launch()


_WORKLOADS: dict[str, tuple[Callable[[int], object], int, int]] = {
    **{name: (_bind_problem(name), 4096, 4224) for name in ("attention", "matmul_specialized", "matmul_tma")},
    "tritonkit.matmul": (_launch_matmul, 16384, 16376),
    "tritonkit.matmul, variable width": (functools.partial(_launch_matmul, limits_kernel_count=True), 16384, 16376),
    "tritonkit.matmul, scaled fp8": (_launch_scaled_matmul, 16384, 16376),
}
"""For each workload: the function that launches it at a size, its first size and its new size."""


def _capture_launch(launch_kernel: Callable[[int], object], side: int) -> Launch:
    launches: list[Launch] = []
    with use_virtual_driver(TARGETS["sm_90"]), intercept_launches(launches.append):
        launch_kernel(side)
    return launches[0]


def _measure_check_ms(launch: Launch, kernel: Kernel, options: Options, repetitions: int = 1) -> float:
    """Return the mean CPU time of checking `launch` as one of `kernel`, which holds the caches."""
    launch, diagnostics = Launch(kernel, launch.grid, 0, (), launch.args), list[object]()
    start = time.process_time()
    future = get_checker_future(kernel, options)
    for _ in range(repetitions):
        check_launch(launch, future, diagnostics.append)
    elapsed_ms = (time.process_time() - start) * 1e3
    if diagnostics:
        raise AssertionError(f"{kernel.name} has diagnostics: {diagnostics}")
    return elapsed_ms / repetitions


def main(_: Sequence[str]) -> None:
    compute_source_digest()
    rows = []
    for name, (launch_kernel, *sides) in _WORKLOADS.items():
        first, resized = (_capture_launch(launch_kernel, side) for side in sides)
        if resized.kernel is not first.kernel:
            raise AssertionError(f"{name} has another kernel at its new size")
        with tempfile.TemporaryDirectory() as directory, triton.knobs.cache.scope():
            triton.knobs.cache.dir = directory
            row: dict[str, object] = {"workload": name}
            row["empty cache, ms"] = _measure_check_ms(first, first.kernel, Options())
            row["stored result, ms"] = _measure_check_ms(first, kernel := Kernel(first.kernel.compiled), Options())
            row["new size, ms"] = _measure_check_ms(resized, kernel, Options())
            rows.append(row | {"repeated, us": _measure_check_ms(resized, kernel, Options(), 1000) * 1e3})
    print_table(rows)


if __name__ == "__main__":
    app.run(main)
