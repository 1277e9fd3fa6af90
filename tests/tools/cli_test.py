"""End-to-end tests of the command line, in a subprocess."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
import triton

from tritonkit.tests.support.data import get_data_path

KERNEL_SOURCE = """
import sys, torch, triton, triton.language as tl

@triton.jit
def store_one(x, i):
    tl.store(x + i, 1)

def launch_kernel(i):
    store_one[(1,)](torch.zeros(4, device="cuda"), i)
"""


@pytest.fixture
def run_check(tmp_path):
    def run_command(*args, script=None, name="script.py", **environment):
        if script is not None:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(script), encoding="utf-8")
        command = [sys.executable, "-m", "tritonkit", "check", "--report", "report.json", *args]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | environment)
        result.report = json.loads((tmp_path / "report.json").read_text()) if result.returncode != 2 else None
        return result

    return run_command


def test_the_readme_shows_the_examples_report(run_check):
    example = str(get_data_path("examples/faulty.py"))
    result = run_check(example, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 66
    output = result.stderr.replace(os.path.dirname(example), "examples")
    assert output[output.index("warning: ") :] in get_data_path("README.md").read_text()


def test_a_selection_that_matches_no_kernel_is_named(run_check):
    result = run_check("--kernels", "store_two", "script.py", script=KERNEL_SOURCE + "launch_kernel(0)")
    assert (result.returncode, "no launched kernel matches --kernels 'store_two'" in result.stderr) == (67, True)


def test_report_is_written_if_the_script_changes_directory_and_raises(run_check, tmp_path):
    name = "a b/cafe.py" if triton.__version__ < "3.9" else "a b/café.py"  # Triton < 3.9 needs ASCII paths.
    result = run_check(
        name,
        script=KERNEL_SOURCE + "import os; os.chdir('/')\nlaunch_kernel(4)\nraise ValueError('script failed')",
        name=name,
    )
    assert result.returncode == 66
    assert "ValueError: script failed" in result.stderr
    assert "tl.store(x + i, 1)" in result.stderr
    (finding,) = result.report.pop("findings")
    assert result.report == {"version": 1, "launches": 1, "suppressed": 0, "unchecked": []}
    assert "past the end of x" in finding.pop("message")
    access = {
        "file": str(tmp_path / name),
        "line": 6,
        "op": "store",
        "program": [0, 0, 0],
        "argument": "x",
        "index": [4],
    }
    assert finding.pop("growth_factor") is None
    assert [launch["kernel"] for launch in finding.pop("launches")] == ["store_one"]
    assert finding.pop("generated_code") == finding.pop("zero_inputs") == []
    assert finding == {
        "kind": "out-of-bounds",
        "severity": "error",
        "kernel": "store_one",
        "count": 1,
        "accesses": [access],
    }


@pytest.mark.parametrize(
    ("epilogue", "status"),
    [
        ("launch_kernel(3)", 0),
        ("launch_kernel(3); sys.exit(5)", 5),
        ("launch_kernel(3); raise KeyboardInterrupt", 130),
        ("pass", 67),
    ],
)
def test_exit_status(run_check, epilogue, status):
    result = run_check("script.py", script=KERNEL_SOURCE + epilogue)
    assert (result.returncode, result.report["findings"]) == (status, [])


def test_a_thread_that_outlives_the_script_is_checked(run_check):
    epilogue = (
        "import threading\nx = torch.zeros(4, device='cuda')\nthreading.Timer(1, store_one[(1,)], (x, 9)).start()"
    )
    assert run_check("script.py", script=KERNEL_SOURCE + epilogue).returncode == 66


@pytest.mark.parametrize(
    ("epilogue", "status", "unchecked_count"),
    [("os._exit(0)", 66, 0), ("os.kill(os.getpid(), signal.SIGKILL)", -9, 1), ("signal.raise_signal(15)", -15, 1)],
)
def test_findings_are_saved_if_the_process_terminates_abruptly(run_check, epilogue, status, unchecked_count):
    result = run_check(
        "script.py", script=f"{KERNEL_SOURCE}import os, signal\nlaunch_kernel(4)\n{epilogue}", CUDA_VISIBLE_DEVICES=""
    )
    assert (result.returncode, len(result.report["findings"]), len(result.report["unchecked"])) == (
        status,
        1,
        unchecked_count,
    )


def test_report_is_written_to_a_pipe_once(tmp_path):
    command = [sys.executable, "-m", "tritonkit", "check", "--report=/dev/stdout", get_data_path("examples/faulty.py")]
    assert json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True).stdout)["launches"] == 1


def test_only_the_parent_of_a_fork_writes_the_report(run_check):
    epilogue = """
import os
if not os.fork():
    launch_kernel(9)
    sys.exit(3)
print(os.wait()[1] >> 8)
launch_kernel(0)
"""
    result = run_check("script.py", script=KERNEL_SOURCE + epilogue, CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stdout, result.report["launches"]) == (66, "3\n", 2)
    assert result.stderr.count("tritonkit: ") == 1


def test_script_receives_its_arguments(run_check):
    args = ["--", "--help", "-m", "--report", "x", "--flagfile=y"]
    result = run_check("script.py", *args, script="import sys; print(__name__, sys.argv)")
    assert result.stdout == f"__main__ {['script.py', *args]}\n"


def test_module_with_a_relative_import(run_check, tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/kernel.py").write_text(KERNEL_SOURCE)
    script = "import sys; from .kernel import launch_kernel; launch_kernel(int(sys.argv[2]))"
    assert run_check("-m", "package.main", "--index", "7", script=script, name="package/main.py").returncode == 66


@pytest.mark.parametrize(
    ("args", "environment", "message"),
    [
        (["missing.py"], {}, "there is no script 'missing.py': give its path"),
        (["-m", "missing"], {}, "there is no module 'missing': install it"),
        (["--target", "sm_1", "script.py"], {}, "choose one of sm_80"),
        (["--report", "no/directory/r.json", "script.py"], {}, "choose another --report"),
        (["--report", "script.py", "script.py"], {}, "names the input itself"),
        (["--bogus", "script.py"], {}, "--help"),
        ([], {}, "--help"),
        (["script.py"], {"TRITON_INTERPRET": "1"}, "unset TRITON_INTERPRET"),
    ],
)
def test_invalid_input_prints_a_one_line_error(run_check, tmp_path, args, environment, message):
    result = run_check(*args, script="print('ran')", **environment)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert (tmp_path / "script.py").read_text() == "print('ran')"


@pytest.mark.parametrize("version", ["3.5.1", "3.10.0"])
def test_unsupported_triton_prints_a_one_line_error(run_check, tmp_path, version):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/triton.py").write_text(f"__version__ = {version!r}")
    result = run_check("script.py", script="", PYTHONPATH=f"{tmp_path / 'other'}:{os.environ.get('PYTHONPATH', '')}")
    assert result.stderr == f"tritonkit: Triton {version} is not supported: run `pip install 'triton>=3.6,<3.10'`\n"
