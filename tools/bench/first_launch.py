"""Times what `check` adds on the host to a kernel's first launch and to new sizes, when the disk cache is warm."""

import functools
import importlib
import itertools
import random
import subprocess
import sys
from collections.abc import Callable, Sequence

import torch
import triton
from absl import app, flags

import tritonkit
from tritonkit.tools.api.check import check
from tritonkit.tools.bench.measure import PerformanceTargets, measure_wall_us, print_table, require_gpu
from tritonkit.tools.bench.workloads.problems import PROBLEMS
from tritonkit.tools.bench.workloads.serving import (
    EAGER_WORKLOADS,
    HEAD_DIM,
    HEADS,
    StepFactory,
    create_tensor,
    varlen_attention_kernel,
)
from tritonkit.tools.bench.workloads.third_party import THIRD_PARTY_WORKLOADS

_LARGE_SIDE, _LONG_SEQUENCE = 16384, 128 * 1024
_MAX_FIRST_MS, _MAX_NEW_SIZE_MS = 50, 5
_NEW_SIZE_COUNT = 3


def _build_large_matmul(device: str) -> StepFactory:
    a, b = (create_tensor(device, _LARGE_SIDE, _LARGE_SIDE) for _ in range(2))
    row_counts = itertools.count(_LARGE_SIDE, -16)
    return lambda _: functools.partial(tritonkit.matmul, a[: next(row_counts)], b.T)


def _build_long_attention(device: str) -> StepFactory:
    tensors, lengths = (
        [create_tensor(device, _LONG_SEQUENCE, HEADS, HEAD_DIM) for _ in range(4)],
        itertools.count(_LONG_SEQUENCE, -100),
    )

    def prepare_step(_: random.Random) -> Callable[[], object]:
        starts = torch.tensor([0, length := next(lengths)], dtype=torch.int32, device=device)
        views, grid = [tensor[:length] for tensor in tensors], (triton.cdiv(length, 64), HEADS, 1)
        return lambda: varlen_attention_kernel[grid](*views, starts, HEADS, HEAD_DIM, 64)

    return prepare_step


_LARGE_WORKLOADS = {"large_matmul": _build_large_matmul, "long_attention": _build_long_attention}
_WORKLOADS = flags.DEFINE_list(
    "workloads",
    [*EAGER_WORKLOADS, *_LARGE_WORKLOADS],
    "The workloads to time: these, or others of the serving benchmark.",
)
_WARM_CACHE = flags.DEFINE_bool("warm_cache", True, "Run the workloads in another process first.")


def _measure_host_ms(step: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    return measure_wall_us(step, 1) / 1e3


def main(_: Sequence[str]) -> int:
    require_gpu()
    if _WARM_CACHE.value:
        options = "--nowarm_cache", f"--workloads={','.join(_WORKLOADS.value)}"
        command = [sys.executable, "-m", "tritonkit.tools.bench.first_launch", *options]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    targets, rows = PerformanceTargets(), []
    importlib.import_module("torch._dynamo")  # The first call of any custom operator does, and `check` makes one.
    with check(quiet=True):  # The first launch of any kernel also pays for imports.
        PROBLEMS["add"]("cuda", 32).launch()
    for name in _WORKLOADS.value:
        prepare_step, generator = (
            (EAGER_WORKLOADS | THIRD_PARTY_WORKLOADS | _LARGE_WORKLOADS)[name]("cuda"),
            random.Random(0),
        )
        steps = [prepare_step(generator) for _ in range(1 + _NEW_SIZE_COUNT)]
        first_plain_ms, plain_ms = (list(map(_measure_host_ms, steps)) for _ in range(2))
        with check(quiet=True) as report:
            checked_ms = list(map(_measure_host_ms, steps))
        first_ms, *new_size_ms = (checked - plain for checked, plain in zip(checked_ms, plain_ms, strict=True))
        first_ms /= round(report.launches / len(steps))
        targets.check_at_most(f"{name}: ms added to a first launch", first_ms, _MAX_FIRST_MS)
        if name in _LARGE_WORKLOADS:
            targets.check_at_most(f"{name}: ms added at a new size", max(new_size_ms), _MAX_NEW_SIZE_MS)
        added = {"added for each kernel, ms": first_ms} | {f"size {n}": ms for n, ms in enumerate(new_size_ms, 2)}
        rows.append({"workload": name, "plain first step, ms": first_plain_ms[0]} | added)
    print_table(rows)
    return targets.report_results()


if __name__ == "__main__":
    app.run(main)
