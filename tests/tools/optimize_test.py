"""End-to-end tests of `tritonkit optimize`, and of the alignment that `tritonkit isa` reports."""

import json
import re
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.compat.targets import get_target_by_name
from tritonkit.compiler.isa.report import IsaReport
from tritonkit.compiler.optimizer.gains import format_gains
from tritonkit.compiler.optimizer.options import Options
from tritonkit.tools.cli.isa import record_isa

SCRIPT = """
import sys, torch, triton, triton.language as tl

@triton.jit
def copy_rows(x, out, n):
    i = tl.arange(0, 2048)
    tl.store(out + tl.program_id(0) * n + i, tl.load(x + tl.program_id(0) * n + i, i < n), i < n)

x, out = torch.ones(2, 1000, device="cuda"), torch.zeros(2, 1000, device="cuda")
for _ in range(2):
    copy_rows[(2,)](x, out, 1000)
print("sum", out.sum().item())
sys.exit(3)
"""


@triton.jit
def copy_each_row(x, out, row_count, n):
    i = tl.arange(0, 4096)
    for row in range(row_count):
        tl.store(out + row * n + i, tl.load(x + row * n + i, i < n), i < n)


def run_command(directory, *args):
    (directory / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "tritonkit", *args, "script.py"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 3, result.stderr
    return result


@pytest.mark.parametrize("machine", ["any", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_optimize_runs_the_script_and_prints_static_gains(tmp_path, machine):
    result = run_command(tmp_path, "optimize")
    assert result.stdout == "sum 2000.0\n"
    plain, optimized = re.search(r"copy_rows +2 +(\d+) +(\d+) +\d+% +alignment\b", result.stderr).groups()
    assert int(optimized) < int(plain) and "are static counts" in result.stderr


def test_the_gains_name_invariant_offsets():
    listing = IsaReport(get_target_by_name("gfx942"))
    with record_isa(listing, Options(), should_run=False):
        copy_each_row[(1,)](torch.empty(3, 3001), torch.empty(3, 3001), 3, 3001)
    assert "invariant offsets" in format_gains(listing)


def test_isa_reports_the_alignment(tmp_path):
    result = run_command(tmp_path, "isa", "--target", "sm_90", "--report", "isa.json", "--no-interior-tiles")
    (entry,) = json.loads((tmp_path / "isa.json").read_text())["kernels"]
    assert "n is a multiple of 4" in result.stdout
    assert (entry["alignment"], entry["edge_masks"]) == ({"n": 4}, [])
    assert entry["hot_instructions"]["optimized"] < entry["hot_instructions"]["plain"]
