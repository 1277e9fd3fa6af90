"""Checks third-party kernels: the operators of liger-kernel and fla-core, and steps that Inductor compiles."""

import gc
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from absl import app, flags
from torch.utils._pytree import tree_leaves
from triton.runtime.autotuner import Autotuner

from tritonkit.compiler.findings.report import Report
from tritonkit.compiler.findings.text import render_report
from tritonkit.tools.api.check import check
from tritonkit.tools.bench.measure import (
    PerformanceTargets,
    chain_actions,
    measure_device_us,
    measure_wall_us,
    print_table,
)
from tritonkit.tools.bench.operators import FLA, LIGER, InputFactory, Operator
from tritonkit.tools.bench.workloads.compiled import COMPILED_STEPS

_MAX_STEP_SLOWDOWN = 1.3
_COMPARED_STEPS, _WARMUP_STEPS, _TIMED_STEPS = 8, 8, 200
_ONLY = flags.DEFINE_list(
    "only", [*LIGER, *FLA, *COMPILED_STEPS], "The operators to run. Without a GPU they are only checked."
)
_CONFIGS = flags.DEFINE_integer("configs", 1, "How many of each autotuned kernel's configurations to try.")


def _run_forward_and_backward(operator: Operator) -> list[torch.Tensor]:
    inputs = InputFactory()
    outputs = [output for output in tree_leaves(operator(inputs)) if isinstance(output, torch.Tensor)]
    copies = [output.detach().clone() for output in outputs]
    sum((output.float() * torch.randn_like(output.float())).sum() for output in outputs).backward()  # type: ignore[union-attr]
    return copies + [leaf.grad for leaf in inputs.leaves if leaf.grad is not None]


def _compute_max_relative_difference(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> float:
    """Return the maximum difference of any pair of tensors, relative to the largest element of the first."""
    pairs = ((a.double(), b.double()) for a, b in zip(first, second, strict=True) if not torch.equal(a, b))
    return max((float(((a - b).abs().max() / a.abs().max()).nan_to_num(math.inf)) for a, b in pairs), default=0)


def _format_row(
    name: str, report: Report, plain: Sequence[torch.Tensor] | None, checked: Sequence[torch.Tensor]
) -> dict[str, Any]:
    findings = [finding for finding in report.findings if not finding.is_prediction]
    if findings or report.unchecked:
        print(f"{name}:\n{render_report(report)}\n", file=sys.stderr)
    row = {"operator": name, "launches": report.launches, "errors": len(report.errors)}
    row |= {"warnings": len(findings) - len(report.errors), "predictions": len(report.findings) - len(findings)}
    return row | {
        "unchecked": len(report.unchecked),
        "difference": plain and _compute_max_relative_difference(plain, checked),
    }


def _check_operator(name: str) -> dict[str, Any]:
    operator = (LIGER | FLA)[name]
    plain = _run_forward_and_backward(operator) if torch.cuda.is_available() else None
    with check(quiet=True) as report:
        checked = _run_forward_and_backward(operator)
    return _format_row(name, report, plain, checked) | {
        "between plain runs": plain and _compute_max_relative_difference(plain, _run_forward_and_backward(operator))
    }


def _measure_step_ms(run_step: Callable[[], None], report: Report) -> float:
    for _ in range(_WARMUP_STEPS):
        run_step()
    gc.collect()  # Compilation leaves a full collection due.
    torch.cuda.synchronize()
    run_steps = chain_actions(*[run_step] * _TIMED_STEPS, torch.cuda.synchronize, lambda: report.findings)
    return measure_wall_us(run_steps, 1) / _TIMED_STEPS / 1e3


def _build_compiled_step(name: str) -> tuple[Callable[[], None], list[torch.Tensor]]:
    """Return a newly compiled step, and its results after `_COMPARED_STEPS` steps."""
    torch.manual_seed(0)
    torch.compiler.reset()
    run_step, tensors = COMPILED_STEPS[name]()
    for _ in range(_COMPARED_STEPS):
        run_step()
    return run_step, [tensor.detach().clone() for tensor in tensors]


def _benchmark_compiled_step(name: str, targets: PerformanceTargets) -> dict[str, Any]:
    """Device times come last, because torch's profiler slows every later launch of the process."""
    run_step, plain_results = _build_compiled_step(name)
    plain_ms = _measure_step_ms(run_step, Report())
    with check(quiet=True) as report:
        run_step, checked_results = _build_compiled_step(name)
        checked_ms = _measure_step_ms(run_step, report)
        checked_device_us = measure_device_us(run_step, 5)
    times = {"plain ms": plain_ms, "checked ms": checked_ms, "x": checked_ms / plain_ms}
    times |= {"plain device ms": measure_device_us(run_step, 5) / 1e3, "checked device ms": checked_device_us / 1e3}
    print_table([{"step": name, **times}])
    targets.check_at_most(f"{name}: step time over plain", times["x"], _MAX_STEP_SLOWDOWN)
    return _format_row(name, report, plain_results, checked_results)


def main(_: Sequence[str]) -> int:
    targets, prune = PerformanceTargets(), Autotuner.prune_configs
    with mock.patch.object(Autotuner, "prune_configs", lambda *args: prune(*args)[: _CONFIGS.value]):
        rows = [_check_operator(name) for name in _ONLY.value if name not in COMPILED_STEPS]
    if torch.cuda.is_available():
        rows += [_benchmark_compiled_step(name, targets) for name in _ONLY.value if name in COMPILED_STEPS]
    print_table(rows, ".1g")
    targets.check_at_most("unchecked items", sum(row["unchecked"] for row in rows), 0)
    targets.check_at_most(
        "results that checking changed",
        sum(bool(row["difference"]) and not row.get("between plain runs") for row in rows),
        0,
    )
    return targets.report_results()


if __name__ == "__main__":
    app.run(main)
