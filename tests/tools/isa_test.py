"""End-to-end tests of `tritonkit isa`, in a subprocess."""

import json
import subprocess
import sys
import textwrap

import pytest

SCRIPT = """
import sys, torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 256}), triton.Config({"BLOCK": 512})], key=[])
@triton.jit
def sum_vector(x, out, n, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        sums += tl.load(x + i, i < n, other=0.0)
    tl.store(out, tl.sum(sums))

out = torch.zeros(1, device="cuda")
for n in (1024, 2048, -16):
    sum_vector[(1,)](torch.ones(2048, device="cuda"), out, n)
    print("sum", out.item())
sys.exit(int(sys.argv[1]))
"""


@pytest.fixture
def run_isa(tmp_path):
    def run_command(*args, script=SCRIPT):
        (tmp_path / "script.py").write_text(textwrap.dedent(script))
        command = [sys.executable, "-m", "tritonkit", "isa", "--report", "isa.json", *args]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        result.report = json.loads((tmp_path / "isa.json").read_text()) if result.returncode != 2 else None
        return result

    return run_command


def test_script_runs_and_each_specialization_is_reported(run_isa, tmp_path):
    result = run_isa("--target", "gfx942", "--no-interior-tiles", "script.py", "3")
    assert result.returncode == 3, result.stderr
    assert result.stdout.startswith("sum 1024.0\nsum 2048.0\nsum 0.0\n")
    for text in (
        "sum_vector(BLOCK=256, num_warps=4, num_stages=3) on gfx942, 3 launches",
        "VGPRs",
        "loop at script.py:8",
        "script.py:10: a comparison",
    ):
        assert text in result.stdout
    kernels = result.report["kernels"]
    assert [(kernel["constants"], kernel["launches"], bool(kernel["optimized"])) for kernel in kernels] == [
        ("BLOCK=256", 3, True),
        ("BLOCK=512", 1, True),
        ("BLOCK=256", 1, False),
    ]
    assert kernels[1]["configuration"] == "BLOCK=512, num_warps=4, num_stages=3"
    (plain,), (optimized,) = (kernels[0][variant]["loops"] for variant in ("plain", "optimized"))
    assert (plain["file"], plain["line"], plain["mix"]["global"]) == (str(tmp_path / "script.py"), 8, 1)
    assert optimized["instructions"] == sum(optimized["mix"].values()) < plain["instructions"]


def test_execution_and_optimization_can_be_disabled(run_isa):
    flags = "--compile-only", "--no-launch-facts", "--no-interior-tiles"
    result = run_isa("--target", "sm_90", *flags, "script.py", "0")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("sum 0.0\n" * 3) and "left as it is" in result.stdout
    assert [kernel["optimized"] for kernel in result.report["kernels"]] == [None, None]


@pytest.mark.parametrize(
    ("args", "status", "text"),
    [
        (["script.py"], 2, "--target"),
        (["--target", "gfx1", "script.py"], 2, "choose one of"),
        (["--target", "gfx942", "absent.py"], 2, "there is no script"),
        (["--target", "gfx942", "script.py"], 67, "launched no kernel"),
    ],
)
def test_invalid_input(run_isa, args, status, text):
    result = run_isa(*args, script="")
    assert result.returncode == status
    assert text in result.stdout + result.stderr and "Traceback" not in result.stderr
