"""Times steps whose sizes and indices always change, beside the plain run, compute-sanitizer and upstream's sanitizers.

Each mode runs in a process of its own. A step is timed from its launch until the GPU is idle. Untimed steps follow,
whose checked outputs must equal the plain ones bit for bit.
"""

import contextlib
import functools
import importlib.util
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from absl import app, flags
from torch.utils._pytree import tree_leaves

from tritonkit.tools.api.check import check
from tritonkit.tools.bench.measure import (
    PerformanceTargets,
    chain_actions,
    measure_wall_us,
    print_table,
    require_clean,
    require_gpu,
)
from tritonkit.tools.bench.workloads.serving import EAGER_WORKLOADS, WORKLOADS
from tritonkit.tools.bench.workloads.third_party import THIRD_PARTY_WORKLOADS

_GLOBAL_MEMORY_PEERS = ("memcheck", "gsan")
_WORKLOADS = flags.DEFINE_list(
    "workloads",
    list(WORKLOADS),
    f"The workloads to time. With their libraries installed, also: {', '.join(THIRD_PARTY_WORKLOADS)}.",
)
_PEERS = flags.DEFINE_list("peers", [*_GLOBAL_MEMORY_PEERS, "consan"], "The peers to time.")
_SEED = flags.DEFINE_integer("seed", 0, "The seed from which each step's sizes are drawn.")
_STEPS = flags.DEFINE_integer("steps", 100, "How many steps to time.")
_MODE = flags.DEFINE_string(
    "mode", None, "Time only this mode in this process, and print one JSON object per workload."
)
_WARMUP_STEPS, _COMPARED_STEPS = 8, 2
_MAX_SLOWDOWNS = dict.fromkeys(EAGER_WORKLOADS, 2.5) | dict.fromkeys(THIRD_PARTY_WORKLOADS, 2.0) | {"decode_graph": 1.3}


class _Measurement(NamedTuple):
    mean_us: float
    checksums: list[int]  # Of the outputs of each compared step.


def _enable_upstream_sanitizer(mode: str, stack: contextlib.ExitStack) -> None:
    if mode == "gsan":
        from triton.experimental.gsan import create_mem_pool

        stack.enter_context(torch.cuda.use_mem_pool(create_mem_pool()))
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    triton.knobs.compilation.instrumentation_mode = mode


def _compute_checksum(results: object) -> int:
    """Return a checksum of the bits of all tensors in `results`."""
    tensors = [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]
    if not tensors:
        raise AssertionError(f"expected a step to return its output tensors, but it returned {results!r}")
    arrays = (tensor.contiguous().view(torch.uint8).cpu().numpy() for tensor in tensors)
    return functools.reduce(lambda checksum, array: zlib.crc32(array.data, checksum), arrays, 0)


def _measure_workload(name: str) -> _Measurement:
    torch.manual_seed(_SEED.value)
    prepare_step = (WORKLOADS | THIRD_PARTY_WORKLOADS)[name]("cuda")
    generator, times_us = random.Random(_SEED.value), []
    for _ in range(_WARMUP_STEPS + _STEPS.value):
        step = chain_actions(prepare_step(generator), torch.cuda.synchronize)
        torch.cuda.synchronize()
        times_us.append(measure_wall_us(step, 1))
    checksums = [_compute_checksum(prepare_step(generator)()) for _ in range(_COMPARED_STEPS)]
    return _Measurement(statistics.mean(times_us[_WARMUP_STEPS:]), checksums)


def _time_workloads(mode: str) -> None:
    with contextlib.ExitStack() as stack:
        report = stack.enter_context(check(quiet=True)) if mode == "check" else None
        if mode in ("gsan", "consan"):
            _enable_upstream_sanitizer(mode, stack)
        for name in _WORKLOADS.value:
            measurement = _measure_workload(name)
            if report:
                require_clean(report)
            print(json.dumps({name: measurement}), flush=True)


def _run_mode(mode: str) -> dict[str, _Measurement]:
    """Return the measurement of each workload that `mode` completes."""
    prefix = ["compute-sanitizer", "--tool", "memcheck"] if mode == "memcheck" else []
    if (prefix and not shutil.which(prefix[0])) or (
        mode == "gsan" and not importlib.util.find_spec("triton.experimental.gsan")
    ):
        return {}
    options = (
        f"--mode={mode}",
        f"--seed={_SEED.value}",
        f"--steps={_STEPS.value}",
        f"--workloads={','.join(_WORKLOADS.value)}",
    )
    command = [*prefix, sys.executable, "-m", "tritonkit.tools.bench.serving", *options]
    environment = os.environ | {"TRITON_CACHE_AUTOTUNING": "1"}  # All modes must use the same configurations.
    process = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=mode in ("plain", "check"), env=environment
    )
    documents = (json.loads(line) for line in process.stdout.splitlines() if line.startswith("{"))
    return {name: _Measurement(*fields) for document in documents for name, fields in document.items()}


def main(_: Sequence[str]) -> int:
    if _MODE.value:
        _time_workloads(_MODE.value)
        return 0
    require_gpu()
    targets, results = PerformanceTargets(), {mode: _run_mode(mode) for mode in ("plain", "check", *_PEERS.value)}
    times_us = {mode: {name: each.mean_us for name, each in result.items()} for mode, result in results.items()}
    rows, slowdowns = [], {name: times_us["check"][name] / times_us["plain"][name] for name in _WORKLOADS.value}
    for name, slowdown in slowdowns.items():
        row = {f"{mode} us": round(times[name]) if name in times else None for mode, times in times_us.items()}
        is_identical = results["check"][name].checksums == results["plain"][name].checksums
        rows.append({"workload": name, **row, "check x": slowdown, "identical": is_identical})
        targets.check_at_most(f"{name}: results that checking changed", not is_identical, 0)
        targets.check_at_most(f"{name}: step time over plain", slowdown, _MAX_SLOWDOWNS[name])
        for peer in _GLOBAL_MEMORY_PEERS if name in EAGER_WORKLOADS else ():
            if peer_us := times_us.get(peer, {}).get(name):
                targets.check_at_least(f"{name}: times faster than {peer}", peer_us / times_us["check"][name], 2)
            else:
                targets.record_unmeasured(f"{name}: {peer} was not timed")
    print_table(rows)
    if eager_slowdowns := [slowdowns[name] for name in EAGER_WORKLOADS if name in slowdowns]:
        targets.check_at_most("geometric mean of step time over plain", statistics.geometric_mean(eager_slowdowns), 1.7)
    return targets.report_results()


if __name__ == "__main__":
    app.run(main)
