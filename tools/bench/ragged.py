"""Measures `optimize` on unmodified kernels, at sizes that are even but not multiples of 16.

It counts the instructions of compiled code. With a GPU, it also times the kernels and compares their results. Half of
the kernels are from liger-kernel and fla-core, which must be installed.
"""

import functools
import importlib
import random
import statistics
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
import triton
from absl import app, flags
from triton.runtime.autotuner import Autotuner

import tritonkit
from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.compat.targets import get_target_by_name
from tritonkit.compiler.isa.report import IsaReport
from tritonkit.compiler.optimizer.gains import format_gains
from tritonkit.compiler.optimizer.options import Options
from tritonkit.compiler.runtime.hooks.launch import intercept_launches
from tritonkit.tools.bench.measure import PerformanceTargets, measure_interleaved_us, print_table, require_gpu
from tritonkit.tools.bench.workloads import masked, problems, standard
from tritonkit.tools.cli.isa import record_isa

_MIN_INSTRUCTION_REDUCTION, _MIN_MEAN_SPEEDUP, _MIN_SPEEDUP = 0.30, 1.5, 0.99
_SETTLING_LAUNCHES = 60  # `optimize` has then decided whether to keep the variant.

Workload = Callable[[], torch.Tensor]
"""Launches one kernel and returns its output."""


def _get_workload(problem: problems.Problem) -> Workload:
    return lambda: (problem.launch(), problem.output)[1]


def _make_tensor(*shape: int) -> torch.Tensor:
    return problems.make_random_tensor("cuda", *shape, dtype=torch.bfloat16)


def _build_add(rows: int, columns: int) -> Workload:
    x, y, out = (
        _make_tensor(rows | 1, columns) for _ in range(3)
    )  # An odd factor keeps the divisibility of `columns`.
    kernel = standard.add[(triton.cdiv(x.numel(), 1024),)]
    return lambda: (kernel(x, y, out, x.numel(), 1024), out)[1]


def _bind_function(path: str, *args: Any) -> Workload:
    module, _, name = path.rpartition(".")
    return functools.partial(getattr(importlib.import_module(module), name), *args)


def _bind_liger(name: str, *args: Any) -> Workload:
    return _bind_function(f"liger_kernel.transformers.functional.liger_{name}", *args)


# The builder of each kernel's workload, which takes three sizes.
_BUILDERS: dict[str, Callable[[int, int, int], Workload]] = {
    "matmul": lambda m, n, k: _get_workload(masked.build_matmul_problem("cuda", m, n, k)),
    "attention": lambda m, n, _: _get_workload(masked.build_attention_problem("cuda", 16, m, n)),
    "layer_norm": lambda m, n, _: _get_workload(masked.build_layer_norm_problem("cuda", m, n)),
    "softmax": lambda _, n, __: _get_workload(problems.build_softmax_problem("cuda", n)),
    "add": lambda m, n, _: _build_add(m, n),
    "liger_swiglu": lambda m, n, _: _bind_liger("swiglu", _make_tensor(m, n), _make_tensor(m, n)),
    "liger_geglu": lambda m, n, _: _bind_liger("geglu", _make_tensor(m, n), _make_tensor(m, n)),
    "liger_rms_norm": lambda m, n, _: _bind_liger("rms_norm", _make_tensor(m, n), _make_tensor(n), 1e-6),
    "liger_kl_div": lambda m, n, _: _bind_liger("kl_div", _make_tensor(m, n), _make_tensor(m, n).abs()),
    "fla_matmul": lambda m, n, k: _bind_function("fla.ops.utils.matmul.matmul", _make_tensor(m, k), _make_tensor(k, n)),
}
_SEED = flags.DEFINE_integer("seed", 0, "Selects the sizes.")
_ONLY = flags.DEFINE_list("only", list(_BUILDERS), "The kernels to measure.")
_TARGETS = flags.DEFINE_list("targets", ["gfx942", "gfx950"], "The targets whose instructions are counted.")
_ALIGNED = flags.DEFINE_bool("aligned", True, "Also time each kernel at sizes rounded down to multiples of 16.")


def _choose_sizes(name: str) -> list[int]:
    return random.Random(f"{_SEED.value} {name}").choices([size for size in range(2050, 4096, 2) if size % 16], k=3)


def _count_instructions(target: str, targets: PerformanceTargets) -> None:
    report = IsaReport(get_target_by_name(target))
    with record_isa(report, Options(), should_run=False):
        for name in _ONLY.value:
            _BUILDERS[name](*_choose_sizes(name))()
    if report.unread or len(report.entries) != len(_ONLY.value):
        raise AssertionError(f"expected one kernel for each of {_ONLY.value}, but got:\n{format_gains(report)}")
    ratios = [optimized / plain for plain, optimized in (entry.hot_instructions for entry in report.entries)]
    reduction = 1 - statistics.geometric_mean(ratios)
    print(f"{format_gains(report)}\n{target}: {reduction:.1%} fewer instructions (geometric mean)\n", flush=True)
    targets.check_at_least(f"the fraction of instructions removed on {target}", reduction, _MIN_INSTRUCTION_REDUCTION)


def _time_workload(name: str, sizes: list[int]) -> dict[str, Any]:
    run_plain = _BUILDERS[name](*sizes)
    run_optimized, launches = tritonkit.optimize(background=False)(run_plain), list[Launch]()
    with intercept_launches(launches.append):
        run_plain()
    output = run_plain()
    expected = output.clone()
    for _ in range(_SETTLING_LAUNCHES):
        run_optimized()
        torch.cuda.synchronize()
    output.fill_(torch.nan)
    if not torch.equal(run_optimized().reshape(-1).view(torch.uint8), expected.reshape(-1).view(torch.uint8)):
        raise AssertionError(f"the optimized {name} is not bitwise equal to the plain kernel at sizes {sizes}")
    times = measure_interleaved_us(
        {"plain, us": run_plain, "optimized, us": run_optimized}, launches[-1].kernel.name, 15
    )
    return {"kernel": name, "sizes": sizes, **times, "speed-up": times["plain, us"] / times["optimized, us"]}


def _time_kernels(targets: PerformanceTargets) -> None:
    require_gpu()
    rows = [_time_workload(name, _choose_sizes(name)) for name in _ONLY.value]
    mean_speedup = statistics.geometric_mean(row["speed-up"] for row in rows)
    if _ALIGNED.value:
        rows += [_time_workload(name, [size // 16 * 16 for size in _choose_sizes(name)]) for name in _ONLY.value]
    print_table(rows)
    print(f"{mean_speedup:.2f} times faster at the unaligned sizes (geometric mean)\n")
    targets.check_at_least("the mean speed-up", mean_speedup, _MIN_MEAN_SPEEDUP)
    targets.check_at_least("the lowest speed-up", min(row["speed-up"] for row in rows), _MIN_SPEEDUP)


def _select_middle_config(autotuner: Autotuner, _: Any) -> list[Any]:
    return [autotuner.configs[len(autotuner.configs) // 2]]


def main(_: Sequence[str]) -> int:
    targets = PerformanceTargets()
    print(f"Triton {triton.__version__}, sizes: { ({name: _choose_sizes(name) for name in _ONLY.value}) }\n")
    with mock.patch.object(Autotuner, "prune_configs", _select_middle_config):
        for target in _TARGETS.value:
            _count_instructions(target, targets)
        if torch.cuda.is_available():
            _time_kernels(targets)
        else:
            print("nothing was timed: there is no GPU\n")
    return targets.report_results()


if __name__ == "__main__":
    app.run(main)
