"""Checks torch's operators after flag-gems has replaced them with Triton kernels. flag-gems is not a dependency."""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from absl import app, flags
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from tritonkit.compiler.findings.text import render_report
from tritonkit.tools.api.check import check
from tritonkit.tools.bench.measure import PerformanceTargets, print_table, require_gpu

# Each takes a float matrix and a vector of row indices.
_OPERATORS: dict[str, Callable[[torch.Tensor, torch.Tensor], Any]] = {
    "abs": lambda x, _: x.abs(),
    "add": lambda x, _: x + x[0],
    "amax": lambda x, _: x.amax(1),
    "any": lambda x, _: (x > 3).any(),
    "arange": lambda x, _: torch.arange(1003, device=x.device),
    "argmax": lambda x, _: x.argmax(1),
    "cat": lambda x, _: torch.cat([x, x[:5]]),
    "clamp": lambda x, _: x.clamp(-1, 1),
    "contiguous": lambda x, _: x.T.contiguous(),
    "cumsum": lambda x, _: x.cumsum(1),
    "div": lambda x, _: x / x[1],
    "embedding": lambda x, indices: functional.embedding(indices, x),
    "eq": lambda x, _: x == x[0],
    "exp": lambda x, _: x.exp(),
    "fill": lambda x, _: torch.empty_like(x).fill_(2.0),
    "flip": lambda x, _: x.flip(1),
    "gather": lambda x, indices: x.gather(0, indices[:, None].repeat(1, 7)),
    "gelu": lambda x, _: functional.gelu(x),
    "index_select": lambda x, indices: x.index_select(0, indices),
    "layer_norm": lambda x, _: functional.layer_norm(x, x.shape[1:], x[0], x[1]),
    "log_softmax": lambda x, _: x.log_softmax(1),
    "masked_fill": lambda x, _: x.masked_fill(x > 0, 0.5),
    "max": lambda x, _: x.max(1),
    "mean": lambda x, _: x.mean(1),
    "mul": lambda x, _: x * x,
    "mv": lambda x, _: x.mv(x[0]),
    "pad": lambda x, _: functional.pad(x, (3, 2)),
    "pow": lambda x, _: x.pow(3),
    "rand": lambda x, _: torch.rand_like(x),
    "relu": lambda x, _: x.relu(),
    "sigmoid": lambda x, _: x.sigmoid(),
    "silu": lambda x, _: functional.silu(x),
    "softmax": lambda x, _: x.softmax(1),
    "stack": lambda x, _: torch.stack([x, x]),
    "sum": lambda x, _: x.sum(),
    "tanh": lambda x, _: x.tanh(),
    "triu": lambda x, _: x.triu(1),
    "var_mean": lambda x, _: torch.var_mean(x, 1),
    "where": lambda x, _: torch.where(x > 0, x, -x),
    "zeros": lambda x, _: torch.zeros(x.shape, device=x.device),
}
_ONLY = flags.DEFINE_list("only", list(_OPERATORS), "The operators to run.")


def _run_operator(name: str, matrix: torch.Tensor, indices: torch.Tensor) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return [output.cpu() for output in tree_leaves(_OPERATORS[name](matrix, indices))]


def _compare_runs(name: str, matrix: torch.Tensor, indices: torch.Tensor) -> dict[str, Any]:
    """Compare a checked and a plain run. The checked run is first, so that it includes compilation and autotuning."""
    with check(quiet=True) as report:
        actual = _run_operator(name, matrix, indices)
    expected = _run_operator(name, matrix, indices)
    findings = [finding for finding in report.findings if not finding.is_prediction]
    if findings or report.unchecked:
        print(f"{name}:\n{render_report(report)}\n", file=sys.stderr)
    return {
        "operator": name,
        "launches": report.launches,
        "errors": len(report.errors),
        "warnings": len(findings) - len(report.errors),
        "unchecked": len(report.unchecked),
        "identical": all(torch.equal(*pair) for pair in zip(actual, expected, strict=True)),
    }


def main(_: Sequence[str]) -> int:
    require_gpu()
    torch.manual_seed(0)
    matrix, indices = torch.randn(371, 300, device="cuda"), torch.randint(371, (53,), device="cuda")
    importlib.import_module("flag_gems").enable()
    rows = [_compare_runs(name, matrix, indices) for name in _ONLY.value]
    print_table(rows)
    targets = PerformanceTargets()
    targets.check_at_most("operators that launched no Triton kernel", sum(not row["launches"] for row in rows), 0)
    targets.check_at_most("unchecked items", sum(row["unchecked"] for row in rows), 0)
    targets.check_at_most("results that checking changed", sum(not row["identical"] for row in rows), 0)
    return targets.report_results()


if __name__ == "__main__":
    app.run(main)
