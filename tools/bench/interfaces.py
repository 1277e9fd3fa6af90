"""Times whole processes that use each feature through each interface, at three sizes of an untuned kernel."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from absl import app, flags

from tritonkit.tools.bench.measure import PerformanceTargets, print_table
from tritonkit.tools.bench.workloads.edge_cases import EDGE_CASES

_KERNEL = flags.DEFINE_enum("kernel", "scatter", list(EDGE_CASES), "The kernel that the script launches.")
_SIZE = flags.DEFINE_integer("size", 10_000_000, "The largest size.")

_SCRIPT = """
import contextlib, os, sys, tritonkit
from tritonkit.tools.bench.workloads.edge_cases import EDGE_CASES

def test_kernel():
    EDGE_CASES[os.environ["KERNEL"]][0](int(os.environ["SIZE"]))()

if __name__ == "__main__":
    with getattr(tritonkit, sys.argv[1])() if sys.argv[1:] else contextlib.nullcontext():
        test_kernel()
"""
_SCRIPT_NAME = "kernel_test.py"
_PLUGIN_FLAGS = ["--disable-plugin-autoload", "-p", "tritonkit.tools.pytest_plugin", "--tritonkit-check"]
_COMMANDS = {
    "importing torch and Triton": ["-c", "import torch, triton"],
    "check, command line": ["-m", "tritonkit", "check", _SCRIPT_NAME],
    "check, context manager": [_SCRIPT_NAME, "check"],
    "check, pytest": ["-m", "pytest", *_PLUGIN_FLAGS, _SCRIPT_NAME],
    "isa, command line": ["-m", "tritonkit", "isa", "--target=gfx942", _SCRIPT_NAME],
}
_GPU_COMMANDS = {
    "plain": [_SCRIPT_NAME],
    "profile, command line": ["-m", "tritonkit", "profile", _SCRIPT_NAME],
    "profile, context manager": [_SCRIPT_NAME, "profile"],
    "optimize, context manager": [_SCRIPT_NAME, "optimize"],
}


def _measure_process(arguments: Sequence[str], size: int, directory: str) -> tuple[float, int]:
    """Return the wall time in seconds and the peak host memory in megabytes."""
    env, start = os.environ | {"KERNEL": _KERNEL.value, "SIZE": str(size)}, time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen([sys.executable, *arguments], cwd=directory, env=env, stdout=log, stderr=log)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            log.seek(0)
            raise AssertionError(f"{' '.join(arguments)} failed:\n{log.read()}")
    return time.perf_counter() - start, usage.ru_maxrss >> 10


def main(_: Sequence[str]) -> int:
    targets, rows = PerformanceTargets(), list[dict[str, Any]]()
    sizes = {"size 10": 10, "a tenth": _SIZE.value // 10, "full size": _SIZE.value}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, _SCRIPT_NAME).write_text(_SCRIPT)
        for name, arguments in (_COMMANDS | (_GPU_COMMANDS if torch.cuda.is_available() else {})).items():
            # The first of two runs fills Triton's cache.
            costs = {
                label: min(_measure_process(arguments, size, directory) for _ in range(2))
                for label, size in sizes.items()
            }
            rows.append({"interface": name} | {f"{label}, s": seconds for label, (seconds, _) in costs.items()})
            rows[-1] |= {f"{label}, MB": megabytes for label, (_, megabytes) in costs.items()}
            growth = max(full / tenth for full, tenth in zip(costs["full size"], costs["a tenth"], strict=True))
            targets.check_at_most(f"{name}: time or memory at 10 times the size", growth, 10)
    print_table(rows)
    return targets.report_results()


if __name__ == "__main__":
    app.run(main)
