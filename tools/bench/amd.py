"""Counts the instructions that `optimize` removes from unmodified kernels. With a GPU, it also times them."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from absl import app, flags

import tritonkit
from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.compat.targets import get_target_by_name
from tritonkit.compiler.isa.costs import Costs
from tritonkit.compiler.optimizer.options import Options
from tritonkit.compiler.optimizer.variant_selector import VariantSelector
from tritonkit.compiler.runtime.hooks.launch import intercept_launches
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver
from tritonkit.kernels import amd_gemm
from tritonkit.tools.bench.measure import (
    PerformanceTargets,
    measure_interleaved_us,
    measure_wall_us,
    print_table,
    require_gpu,
)
from tritonkit.tools.bench.workloads import masked
from tritonkit.tools.bench.workloads.problems import Problem

_COUNT = flags.DEFINE_bool("count", True, "Compile for the AMD targets and count instructions.")

_SIDE = 4096
_PROBLEMS: dict[str, Callable[[str], Problem]] = {
    "masked_matmul": lambda device: masked.build_matmul_problem(device, _SIDE, _SIDE, _SIDE),
    "masked_attention": lambda device: masked.build_attention_problem(device, 32, _SIDE, _SIDE),
    "masked_layer_norm": lambda device: masked.build_layer_norm_problem(device, 2 * _SIDE, _SIDE),
}
_MIN_INSTRUCTION_REDUCTION, _MAX_GUARD_US = 0.10, 5
_MIN_CODE_SIZE_REDUCTION = {"3.8.0": 0.25, "3.9.0": 0.20}


def _measure_guard_us(selector: VariantSelector, launch: Launch) -> float:
    """Time variant selection, with new sizes in every launch. Constexpr arguments come last and are not scaled."""
    argument_count = len(selector.kernel.signature.flatten_arguments(launch.args))

    def scale_launch(factor: int) -> Launch:
        sizes = (arg * factor if isinstance(arg, int) else arg for arg in launch.args[:argument_count])
        return dataclasses.replace(launch, args=(*sizes, *launch.args[argument_count:]))

    launches = map(selector.select_variant, list(map(scale_launch, range(1, 10_001))))
    return statistics.median(measure_wall_us(launches.__next__, 1000) for _ in range(10))


def _compile_variants(target: str, run: Callable[[], Any]) -> tuple[Costs, Costs, float]:
    """Return the costs of the plain and of the optimized kernel, and the time of the launch guard."""
    launches: list[Launch] = []
    with use_virtual_driver(get_target_by_name(target)), intercept_launches(launches.append):
        run()
        selector = VariantSelector(launches[0].kernel, Options(interior_tiles=False, invariant_offsets=False))
        return (
            selector.plain.costs,
            selector.select_variant(launches[0]).costs,
            _measure_guard_us(selector, launches[0]),
        )


def _format_row(target: str, name: str, plain: Costs, optimized: Costs, guard_us: float) -> dict[str, Any]:
    def format_change(get_metric: Callable[[Costs], int]) -> str:
        return f"{get_metric(plain):,} > {get_metric(optimized):,}"

    return {
        "target": target,
        "kernel": name,
        "loop instructions": format_change(lambda costs: len(costs.loop_instructions)),
        "v_readfirstlane": format_change(lambda costs: sum(i.is_readfirstlane for i in costs.loop_instructions)),
        "code bytes": format_change(lambda costs: costs.code_bytes),
        "VGPRs": format_change(lambda costs: costs.vector_registers),
        "occupancy": format_change(lambda costs: costs.occupancy),
        "check, us": guard_us,
    }


def _count_instructions(targets: PerformanceTargets) -> None:
    rows, ratios = [], []
    for target, (name, build_problem) in itertools.product(["gfx942", "gfx950"], _PROBLEMS.items()):
        plain, optimized, guard_us = _compile_variants(target, build_problem("cpu").launch)
        rows.append(_format_row(target, name, plain, optimized, guard_us))
        ratios.append(len(optimized.loop_instructions) / len(plain.loop_instructions))
        targets.check_at_most(f"the ratio of loop instructions of {name} on {target}", ratios[-1], 1)
        targets.check_at_least(f"the occupancy of {name} on {target}", optimized.occupancy, plain.occupancy)
    matrix = torch.empty(_SIDE, _SIDE, dtype=torch.float16)
    plain, optimized, guard_us = _compile_variants("gfx1250", lambda: amd_gemm.gemm(matrix, matrix))
    rows.append(_format_row("gfx1250", "tdm_gemm", plain, optimized, guard_us))
    print_table(rows)
    instruction_reduction = 1 - statistics.geometric_mean(ratios)
    code_size_reduction = 1 - optimized.code_bytes / plain.code_bytes
    print(
        f"masked kernels: {instruction_reduction:.1%} fewer loop instructions (geometric mean); "
        f"tdm_gemm: {code_size_reduction:.1%} less code\n"
    )
    targets.check_at_least(
        "the fraction of loop instructions removed", instruction_reduction, _MIN_INSTRUCTION_REDUCTION
    )
    targets.check_at_least(
        "the fraction of tdm_gemm's code removed",
        code_size_reduction,
        _MIN_CODE_SIZE_REDUCTION.get(triton.__version__, 0),
    )
    targets.check_at_most("the slowest launch check in us", max(row["check, us"] for row in rows), _MAX_GUARD_US)


def _wrap_in_optimize(launch: Callable[[], Any]) -> Callable[[], Any]:
    return tritonkit.optimize(background=False, measure=False)(launch)


def _benchmark_on_gpu(targets: PerformanceTargets) -> None:
    require_gpu()
    rows = []
    for name, build_problem in _PROBLEMS.items():
        problem = build_problem("cuda")
        problem.launch()
        expected = problem.output.clone()
        problem.output.fill_(torch.nan)
        _wrap_in_optimize(problem.launch)()
        if not torch.equal(problem.output, expected):
            raise AssertionError(f"the optimized {name} is not bitwise equal to the plain kernel")
        variants = {"plain": problem.launch, "again": problem.launch, "optimized": _wrap_in_optimize(problem.launch)}
        times = measure_interleaved_us(variants, name, 25)
        rows.append({"kernel": name, **{f"{label}, us": us for label, us in times.items()}})
        rows[-1]["speed-up"] = times["plain"] / times["optimized"]
    print_table(rows)


def main(_: Sequence[str]) -> int:
    targets = PerformanceTargets()
    if _COUNT.value:
        print(f"Triton {triton.__version__}, plain > optimized\n")
        _count_instructions(targets)
    if torch.cuda.is_available() or not _COUNT.value:
        _benchmark_on_gpu(targets)
    else:
        print("nothing was timed: there is no GPU\n")
    return targets.report_results()


if __name__ == "__main__":
    app.run(main)
