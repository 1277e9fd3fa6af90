"""Kernel selection, suppressions, saved launches, child processes and the pytest plugin."""

import json
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tritonkit
from tritonkit.tools.cli.commands import main

KERNEL_SOURCE = """
import os, sys, torch, triton, triton.language as tl

@triton.jit
def store_one(x, i):
    tl.store(x + i, 1)

def launch_kernel(i):
    store_one[(1,)](torch.zeros(4, device="cuda"), i)
"""


@triton.jit
def store_one(x, i):
    tl.store(x + i, 1)


@triton.jit
def store_with_suppressions(x, i):
    tl.store(x + i, 1)  # tritonkit: ignore[global-race, out-of-bounds]
    tl.store(x + i + 1, 1)  # tritonkit: ignore[deadlock]
    tl.store(x + i + 2, 1)  # tritonkit: ignore


def test_comments_suppress_the_kinds_that_they_name(backend):
    with backend.check() as report:
        store_with_suppressions[(1,)](backend.zeros(4), 4)
    assert ([finding.accesses[0].index for finding in report.findings], report.suppressed) == ([(5,)], 2)


@pytest.mark.parametrize(
    ("rule", "finding_count"),
    [
        ("out-of-bounds", 0),
        ("* store_on?  # Known.", 0),
        ("out-of-bounds * tools/workflow_test.py", 0),
        (f"* store_one workflow_test.py:{store_one.fn.__code__.co_firstlineno + 2}", 0),
        ("* store_one workflow_test.py:1", 1),
        ("* * flow_test.py", 1),
        ("deadlock", 1),
    ],
)
def test_suppression_file(tmp_path, rule, finding_count):
    (tmp_path / "suppressions").write_bytes(f"\ufeff# A BOM and CRLF, as Notepad writes.\r\n\r\n{rule}\r\n".encode())
    with tritonkit.check(suppressions=tmp_path / "suppressions", quiet=True) as report:
        store_one[(1,)](torch.zeros(4, device="cuda"), 4)
    assert len(report.findings) == finding_count


@pytest.mark.parametrize(
    ("content", "message"), [(b"\nraces store_one", "suppressions:2: 'races' is no kind"), (b"\xff\xfe", "not UTF-8")]
)
def test_invalid_suppression_file(tmp_path, content, message):
    (tmp_path / "suppressions").write_bytes(content)
    with (
        pytest.raises(tritonkit.TritonkitError, match=message),
        tritonkit.check(suppressions=tmp_path / "suppressions"),
    ):
        pass


def test_kernels_that_are_not_selected_still_run(backend):
    x = backend.zeros(8)
    with backend.check(kernels=("*suppressions",)) as report:
        store_one[(1,)](x[:4], 7)
        store_with_suppressions[(1,)](x, 0)
    assert (report.launches, report.findings, x.tolist()) == (1, [], [1, 1, 1, 0, 0, 0, 0, 1])


@triton.jit
def store_and_reset_index(descriptor, index, out, scale):
    offset = tl.load(index)
    tl.debug_barrier()
    tl.store(index, 0)
    tl.store(out + offset, tl.sum(descriptor.load([0, 0])) * scale)


def test_saved_launch_replays_with_its_original_inputs(backend, tmp_path, capsys):
    with backend.check(save=str(tmp_path / "saved")) as report:
        x, out = torch.empty(16, 32, device=backend.device), backend.zeros(3, 8)
        for _ in range(2):
            store_and_reset_index[(1,)](TensorDescriptor.from_tensor(x, [16, 32]), backend.tensor([9]), out[1], 0.5)
    (saved,) = (tmp_path / "saved").iterdir()
    assert str(saved) in capsys.readouterr().err
    assert main(["replay", str(saved), "--report", str(tmp_path / "replay.json")]) == 66
    original, replayed = json.loads(report.to_json()), json.loads((tmp_path / "replay.json").read_text())
    assert [finding["kind"] for finding in replayed["findings"]] == ["out-of-bounds", "uninitialized-read"]
    assert original["findings"][0] == replayed["findings"][0] | {"count": 2}
    assert replayed["findings"][0]["launches"][0]["scalars"] == {"scale": 0.5}


class _PicklePayload:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("content", ["pickle", "text", "empty", "newer", "missing"])
def test_replay_rejects_an_invalid_file(tmp_path, monkeypatch, capsys, content):
    monkeypatch.chdir(tmp_path)
    if content == "pickle":
        np.savez("launch.npz", manifest=np.array([_PicklePayload()], object))
    elif content == "newer":
        np.savez("launch.npz", manifest=np.frombuffer(b'{"version": 2}', np.uint8))
    elif content != "missing":
        (tmp_path / "launch.npz").write_text("hello" * (content == "text"))
    assert main(["replay", "launch.npz"]) == 2
    assert {"newer": "upgrade", "missing": "cannot read"}.get(content, "is damaged") in capsys.readouterr().err
    assert not (tmp_path / "unpickled").exists()


def run_python(directory, *command, **files):
    for name, text in files.items():
        (directory / f"{name}.py").write_text(KERNEL_SOURCE + textwrap.dedent(text))
    return subprocess.run([sys.executable, *command], cwd=directory, capture_output=True, text=True, timeout=300)


def run_check(directory, *command, **files):
    result = run_python(directory, "-m", "tritonkit", "check", "--report", "report.json", *command, **files)
    return result, json.loads((directory / "report.json").read_text())


def test_child_processes_report_to_their_parent(tmp_path):
    script = """
        import multiprocessing, subprocess
        if sys.argv[1:]:
            launch_kernel(4)
        elif __name__ == "__main__":
            for method in ("fork", "spawn"):
                process = multiprocessing.get_context(method).Process(target=launch_kernel, args=[4])
                process.start()
                process.join()
            subprocess.run([sys.executable, __file__, "child"], check=True)
            launch_kernel(3)
    """
    result, report = run_check(tmp_path, "script.py", script=script)
    assert result.returncode == 66, result.stderr
    assert (report["launches"], [finding["count"] for finding in report["findings"]], report["unchecked"]) == (
        4,
        [3],
        [],
    )


def test_children_with_a_custom_environment(tmp_path):
    script = """
        import multiprocessing, subprocess
        if sys.argv[1:]:
            launch_kernel(4)
        elif __name__ == "__main__":
            os.environ["PYTHONPATH"] = os.pathsep.join(path for path in sys.path if "child_site" not in path)
            filtered = {name: value for name, value in os.environ.items() if "TRITONKIT" not in name}
            for env in (None, filtered):
                subprocess.run([sys.executable, __file__, "child"], env=env, check=True)
            process = multiprocessing.get_context("spawn").Process(target=launch_kernel, args=[4])
            process.start()
            process.join()
    """
    result, report = run_check(tmp_path, "script.py", script=script)
    assert ([finding["count"] for finding in report["findings"]], report["unchecked"]) == ([3], []), result.stderr


@pytest.mark.parametrize(
    ("options", "is_unchecked"),
    [(["-I"], True), (["-u", "-sE"], True), (["-Wignore", "-X", "utf8", "-I"], True), (["-B"], False)],
)
def test_child_in_isolated_mode_is_unchecked(options, is_unchecked):
    with tritonkit.check(quiet=True) as report:
        subprocess.run([sys.executable, *options, "-c", "pass", "-I"], check=True)
    assert ["disables the start-up hook" in item.reason for item in report.unchecked] == [True] * is_unchecked


@pytest.mark.parametrize(
    "run_shell",
    [lambda command: os.system(command), lambda command: subprocess.call(["sh", "-c", command])],
    ids=["system", "sh"],
)
@pytest.mark.parametrize(
    ("command", "is_unchecked"),
    [
        ("PYTHONPATH=src {python} -c pass", True),
        ("cd . && SEED=1 {python} -u -I -c pass", True),
        ('PYTHONPATH="src:${{PYTHONPATH}}" {python} -c pass', False),
        ("true -I/include/python3.12 -I/include", False),
    ],
)
def test_child_isolated_by_a_shell_command_is_unchecked(run_shell, command, is_unchecked):
    with tritonkit.check(quiet=True) as report:
        assert run_shell(command.format(python=sys.executable)) == 0
    assert ["disables the start-up hook" in item.reason for item in report.unchecked] == [True] * is_unchecked


def test_torchrun(tmp_path):
    command = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=0",
        "script.py",
    ]
    result, report = run_check(tmp_path, *command, script='launch_kernel(3 + int(os.environ["RANK"]))')
    assert (result.returncode, report["launches"], len(report["findings"])) == (66, 2, 1), result.stderr


def test_killed_child_is_never_reported_as_clean(tmp_path):
    script = """
        import subprocess
        if sys.argv[1:]:
            launch_kernel(4)
            os._exit(0)
        subprocess.run([sys.executable, __file__, "child"])
    """
    _, report = run_check(tmp_path, "script.py", script=script)
    assert len(report["findings"]) + len(report["unchecked"]) == 1


def test_a_childs_own_sitecustomize_still_runs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('customized')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with tritonkit.check():
        assert run_python(tmp_path, "-c", "pass").stdout == "customized\n"
    assert os.environ["PYTHONPATH"] == str(tmp_path)


TEST_SOURCE = """
    import pytest

    @pytest.fixture
    def faulty_setup():
        launch_kernel(5)

    def test_clean():
        launch_kernel(3)

    def test_faulty():
        launch_kernel(4)

    def test_clean_again():
        launch_kernel(3)

    def test_faulty_again():
        launch_kernel(4)

    def test_fixture(faulty_setup):
        pass
"""


@pytest.mark.parametrize("workers", [[], ["-n", "2"]], ids=["serial", "xdist"])
def test_pytest_fails_the_tests_that_have_an_error(tmp_path, workers):
    plugins = ["-p", "tritonkit.tools.pytest_plugin", "-p", "xdist.plugin", "--disable-plugin-autoload"]
    result = run_python(
        tmp_path, "-m", "pytest", *plugins, "--tritonkit-check", *workers, "-rfE", some_test=TEST_SOURCE
    )
    outcomes = {
        " ".join(line.split()[:2]) for line in result.stdout.splitlines() if line.startswith(("FAILED", "ERROR"))
    }
    assert outcomes == {
        "FAILED some_test.py::test_faulty",
        "FAILED some_test.py::test_faulty_again",
        "ERROR some_test.py::test_fixture",
    }, result.stdout + result.stderr
    assert "tritonkit: 1 error in 5 launches" in result.stdout


@pytest.mark.parametrize("is_loaded_by_conftest", [False, True])
def test_pytest_opens_the_check_however_the_plugin_is_loaded(tmp_path, monkeypatch, is_loaded_by_conftest):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    plugin = "tritonkit.tools.pytest_plugin"
    conftest = (
        f"pytest_plugins = [{plugin!r}]" if is_loaded_by_conftest else "import torch\nassert torch.cuda.is_available()"
    )
    arguments = ["--disable-plugin-autoload", "--tritonkit-check", *["-p", plugin] * (not is_loaded_by_conftest)]
    result = run_python(tmp_path, "-m", "pytest", *arguments, some_test=TEST_SOURCE, conftest=conftest)
    assert "tritonkit: 1 error in 5 launches" in result.stdout, result.stdout + result.stderr
