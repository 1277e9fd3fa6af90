"""Times `check` on kernels that it was not tuned for, at three sizes."""

import contextlib
import functools
import resource
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
import triton
from absl import app, flags

from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.compat.targets import DEFAULT_TARGET, TARGETS
from tritonkit.compiler.gsan.gpu.instrument import instrument_kernel
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.options import Options
from tritonkit.compiler.gsan.plan import plan_instrumentation
from tritonkit.compiler.runtime.hooks.cuda_emulation.device import emulate_cuda
from tritonkit.compiler.runtime.hooks.launch import intercept_launches
from tritonkit.compiler.runtime.variants import compile_variant
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver
from tritonkit.tools.api.check import check
from tritonkit.tools.bench.measure import PerformanceTargets, chain_actions, measure_wall_us, print_table, require_clean
from tritonkit.tools.bench.workloads.edge_cases import EDGE_CASES

_ONLY = flags.DEFINE_list("only", list(EDGE_CASES), "The kernels to time.")
_SCALE = flags.DEFINE_float("scale", 1, "The largest size, as a fraction of the full size.")
_LONG_KERNEL = "long kernel"
_VARIANTS = {
    "proved, s": Options(),
    "with a shadow, s": Options(prove_disjointness=False),
    "with every probe, s": Options(prove_disjointness=False, prove_bounds=False),
}
_STORE_KERNELS = "scatter", "unaligned", "unaligned bytes", "unaligned rows", "strided rows"
_MAX_STORE_SLOWDOWN = 3
_GROWTH_TOLERANCE = 1.3  # For noise, and for data that exceeds a cache.


def _measure_seconds(name: str, size: int, *, checked: bool) -> tuple[float, float]:
    """Return the time of the first run, and the minimum of the next two."""
    with check(quiet=True) if checked else contextlib.nullcontext() as report:
        run = chain_actions(
            EDGE_CASES[name][0](size),
            lambda: torch.cuda.synchronize(),
            lambda: require_clean(report) if report else None,
        )
        first, *later = (measure_wall_us(run, 1) / 1e6 for _ in range(3))
    return first, min(later)


def _benchmark_kernel(name: str, targets: PerformanceTargets) -> dict[str, Any]:
    full_size = int(EDGE_CASES[name][1] * _SCALE.value)
    plain_sizes = {"plain at a tenth, ms": full_size // 10, "plain, ms": full_size} if torch.cuda.is_available() else {}
    plain_ms = {label: _measure_seconds(name, size, checked=False)[1] * 1e3 for label, size in plain_sizes.items()}
    (_, tiny_seconds), (_, tenth_seconds), (first_seconds, full_seconds) = (
        _measure_seconds(name, size, checked=True) for size in (10, full_size // 10, full_size)
    )
    targets.check_at_most(f"{name}: time at 10 times the size", full_seconds / tenth_seconds, 10 * _GROWTH_TOLERANCE)
    if plain_ms and name in _STORE_KERNELS:
        targets.check_at_most(
            f"{name}: time over plain", 1e3 * full_seconds / plain_ms["plain, ms"], _MAX_STORE_SLOWDOWN
        )
    row = {
        "kernel": name,
        "size": full_size,
        "size 10, ms": tiny_seconds * 1e3,
        "a tenth, ms": tenth_seconds * 1e3,
        "full size, ms": full_seconds * 1e3,
    }
    return row | {
        **plain_ms,
        "first, s": first_seconds,
        "peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
    }


def _benchmark_compilation(line_count: int) -> dict[str, Any]:
    """Time the compilation that precedes the long kernel's first launch, from an empty cache. It needs no GPU."""
    target, launches = TARGETS[DEFAULT_TARGET], list[Launch]()
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        triton.knobs.cache.scope(),
        use_virtual_driver(target),
        emulate_cuda(target),
    ):
        triton.knobs.cache.dir = cache_directory
        with intercept_launches(launches.append):
            plain_us = measure_wall_us(EDGE_CASES[_LONG_KERNEL][0](line_count), 1)
        launch = launches[0]

        def build_variant(options: Options) -> None:
            launch_info = LaunchInfo.from_launch(launch, options)
            plan, _ = plan_instrumentation(launch_info, options)
            module, fields = instrument_kernel(launch_info.kernel_info, plan)
            if fields:
                compile_variant(launch.kernel, module)

        row = {"lines": line_count, "plain kernel, s": plain_us / 1e6}
        return row | {
            name: measure_wall_us(functools.partial(build_variant, options), 1) / 1e6
            for name, options in _VARIANTS.items()
        }


def main(_: Sequence[str]) -> int:
    targets = PerformanceTargets()
    print_table([_benchmark_kernel(name, targets) for name in _ONLY.value])
    if _LONG_KERNEL in _ONLY.value:
        full_size = int(EDGE_CASES[_LONG_KERNEL][1] * _SCALE.value)
        print_table(rows := [_benchmark_compilation(line_count) for line_count in (full_size // 10, full_size)])
        for name in _VARIANTS:
            targets.check_at_most(
                f"{name} at 10 times the lines", rows[1][name] / rows[0][name], 10 * _GROWTH_TOLERANCE
            )
    return targets.report_results()


if __name__ == "__main__":
    app.run(main)
