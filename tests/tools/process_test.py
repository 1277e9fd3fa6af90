"""Findings are reported however the process terminates, and whatever it does to its environment and files."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

KERNEL_SOURCE = """
import os, subprocess, sys, torch, triton, triton.language as tl

@triton.jit
def store_one(x, i):
    tl.store(x + i, 1)  # \x1b[8m

def launch_kernel(i):
    store_one[(1,)](torch.zeros(4, device="cuda"), i)
"""
CHECK_COMMAND = ["-m", "tritonkit", "check"]
PYTEST_COMMAND = (
    "-m pytest -p tritonkit.tools.pytest_plugin -p xdist.plugin --disable-plugin-autoload --tritonkit-check".split()
)


@pytest.fixture
def run_script(tmp_path):
    def run_command(command, script, *, use_gpu=False):
        (tmp_path / "script_test.py").write_text(KERNEL_SOURCE + textwrap.dedent(script))
        environment = os.environ | {"PYTHONUNBUFFERED": ""} | ({} if use_gpu else {"CUDA_VISIBLE_DEVICES": ""})
        output_options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [sys.executable, *command, "script_test.py"]
        return subprocess.run(command, cwd=tmp_path, env=environment, timeout=300, **output_options)

    return run_command


FAULTY_SCRIPTS = {
    "unjoined child and atexit": """
        import atexit, multiprocessing, time
        atexit.register(launch_kernel, 4)
        multiprocessing.get_context("fork").Process(target=lambda: time.sleep(1) or launch_kernel(4)).start()
    """,
    "exec": """
        launch_kernel(4)
        if not sys.argv[1:]:
            os.environ["PYTHONPATH"] = os.pathsep.join(path for path in sys.path if "child_site" not in path)
            os.execv(sys.executable, [sys.executable, *sys.argv, "restarted"])
    """,
    "deleted directory and closed pipe": """
        os.mkdir("deleted"); os.chdir("deleted"); os.rmdir("../deleted")
        reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 1)
        launch_kernel(4); launch_kernel(4); print("lost")
    """,
}


@pytest.mark.parametrize("name", FAULTY_SCRIPTS)
def test_findings_are_reported(run_script, tmp_path, name):
    result = run_script([*CHECK_COMMAND, "--report", "report.json"], FAULTY_SCRIPTS[name])
    report = json.loads((tmp_path / "report.json").read_text())
    assert (result.returncode, [finding["count"] for finding in report["findings"]], report["unchecked"]) == (
        66,
        [2],
        [],
    )
    assert "tl.store(x + i, 1)  # \\x1b[8m" in result.stdout
    assert "\x1b" not in result.stdout


def test_a_full_disk_loses_no_finding(run_script, tmp_path):
    script = """
        import resource, signal
        launch_kernel(3)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        if not os.fork():
            launch_kernel(3)
            os._exit(0)
        os.wait()
        launch_kernel(5)
    """
    result = run_script([*CHECK_COMMAND, "--report", "report.json"], script)
    assert result.returncode == 66
    assert all(text in result.stdout for text in ("store of x[5]", "cannot write", "could not be sent to the parent"))
    assert json.loads((tmp_path / "report.json").read_text())["version"] == 1


def test_check_block_prints_its_findings_before_os_exit(run_script):
    result = run_script(
        [], "import tritonkit\nwith tritonkit.check(quiet=True):\n    launch_kernel(4)\n    os._exit(3)"
    )
    assert (result.returncode, "error: out-of-bounds" in result.stdout) == (3, True)


def test_untracked_children_are_unchecked(run_script, tmp_path):
    (tmp_path / "inner.sh").write_text(f"PYTHONPATH=src {sys.executable} -c pass\n")
    (tmp_path / "outer.sh").write_text("sh ./inner.sh\n")
    script = """
        launch_kernel(3)
        subprocess.run(["sh", "outer.sh"], check=True)
        child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)
    """
    result = run_script(CHECK_COMMAND, script)
    assert (result.returncode, "still running" in result.stdout, "disables the start-up hook" in result.stdout) == (
        67,
        True,
        True,
    )


def test_a_child_that_exits_during_the_last_read_of_the_journals_is_unchecked(run_script):
    script = """
        from tritonkit.tools.checker.children import ChildProcessMonitor

        launch_kernel(3)
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            os.read(reader, 1); launch_kernel(4); os._exit(0)

        def finish_child_after_read(monitor, read_entries=ChildProcessMonitor.read_new_entries):
            yield from read_entries(monitor)
            ChildProcessMonitor.read_new_entries = read_entries
            os.write(writer, b"1"); os.waitpid(pid, 0)

        ChildProcessMonitor.read_new_entries = finish_child_after_read
    """
    result = run_script(CHECK_COMMAND, script)
    assert (result.returncode, "still running" in result.stdout) == (67, True)


@pytest.mark.gpu
def test_a_forked_child_that_cannot_use_the_gpu_is_unchecked(run_script):
    script = """
        import multiprocessing
        launch_kernel(3)
        multiprocessing.get_context("fork").Process(target=launch_kernel, args=(4,)).start()
    """
    result = run_script(CHECK_COMMAND, script, use_gpu=True)
    assert (result.returncode, "use the spawn method" in result.stdout) == (67, True)


def test_pytest_fails_the_subtest_that_has_an_error(run_script):
    script = """
        def test_each(subtests):
            for i in (3, 4):
                with subtests.test(i=i):
                    launch_kernel(i)
            launch_kernel(5)
    """
    result = run_script(PYTEST_COMMAND, script)
    assert (result.returncode, "SUBFAILED(i=4)" in result.stdout, "SUBFAILED(i=3)" in result.stdout) == (1, True, False)
    assert "store of x[5]" in result.stdout
    assert "1 error in 3 launches" in result.stdout


ISOLATED_CHILD_TEST = (
    "def test_child():\n    launch_kernel(3)\n    subprocess.run([sys.executable, '-I', '-c', 'pass'])"
)


@pytest.mark.parametrize(
    ("options", "script", "status"),
    [
        ([], "def test_nothing(): pass", 67),
        (["-n", "1"], ISOLATED_CHILD_TEST, 67),
        (["--tritonkit-allow-unchecked"], ISOLATED_CHILD_TEST, 0),
    ],
    ids=["no launch", "unchecked under xdist", "allowed"],
)
def test_pytest_fails_an_incomplete_run(run_script, options, script, status):
    result = run_script([*PYTEST_COMMAND, *options], script)
    assert (result.returncode, "1 passed" in result.stdout) == (status, True), result.stdout
