"""The `sarif` and `error` options, and the GitHub Actions job of docs/workflow.md."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import tritonkit
from tritonkit.compiler.findings.records import Access, Finding, Frame, Kind, LaunchRecord, Severity, UncheckedItem
from tritonkit.compiler.findings.report import Report
from tritonkit.compiler.findings.sarif import render_sarif
from tritonkit.tests.support.data import get_data_path
from tritonkit.tools.cli.commands import main

TEST_SOURCE = """import torch, triton, triton.language as tl

@triton.jit
def copy_one(x, out):
    tl.store(out, tl.load(x))

def test_copy():
    copy_one[(1,)](torch.empty(1, device="cuda"), torch.zeros(1, device="cuda"))
"""


def get_location(result):
    (location,) = (each["physicalLocation"] for each in result["locations"])
    return location["artifactLocation"]["uri"], location["region"]["startLine"]


def test_the_documented_job_fails_and_writes_the_file_that_it_uploads(tmp_path):
    job = re.search(r"```yaml\n(.*?)```", get_data_path("docs/workflow.md").read_text(), re.DOTALL)[1]
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/copy_test.py").write_text(TEST_SOURCE)
    plugin = ["-p", "tritonkit.tools.pytest_plugin", "--disable-plugin-autoload"]
    command = [sys.executable, "-m", *shlex.split(re.search(r"run: (pytest .*)", job)[1]), *plugin]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == pytest.ExitCode.TESTS_FAILED, process.stdout + process.stderr
    (run,) = json.loads((tmp_path / re.search(r"sarif_file: (.*)", job)[1]).read_text())["runs"]
    (result,) = run["results"]
    assert (result["ruleId"], result["level"]) == ("uninitialized-read", "error")
    assert get_location(result) == ("tests/copy_test.py", 5)


def test_a_finding_in_a_library_is_located_at_its_caller():
    library_file, report = "/project/.venv/site-packages/library.py", Report()
    stack = Frame(library_file, 9, "wrapper"), Frame("/project/my model.py", 4, "forward")
    launches = (LaunchRecord("kernel", 1, None, (1, 1, 1), stack, {}, {}),)
    accesses = (Access(library_file, 3, "store"),)
    report.add(Finding(Kind.OUT_OF_BOUNDS, Severity.ERROR, "kernel", "x[0](1) {0}", accesses, launches=launches))
    report.add(Finding(Kind.OFFSET_OVERFLOW, Severity.WARNING, "kernel", "", accesses, growth_factor=1e6))
    report.add(UncheckedItem("other", "a reason"))
    (run,) = json.loads(render_sarif(report, Path("/project")))["runs"]
    (result,) = run["results"]
    assert (get_location(result), result["message"]["text"]) == (("my%20model.py", 4), "kernel: x[0] (1) {{0}}")
    assert result["relatedLocations"][0]["physicalLocation"]["artifactLocation"] == {"uri": f"file://{library_file}"}
    (notification,) = run["invocations"][0]["toolExecutionNotifications"]
    assert notification["message"]["text"] == "unchecked: other: a reason"


@triton.jit
def copy_one(x, out):
    tl.store(out, tl.load(x))


@pytest.mark.parametrize(
    ("kinds", "level"), [("deadlock, uninit*", "error"), (["*"], "error"), ("deadlock", "warning"), (None, "warning")]
)
def test_the_keywords_promote_warnings_and_write_sarif(tmp_path, kinds, level):
    with tritonkit.check(error=kinds, sarif=tmp_path / "log.sarif", quiet=True) as report:
        copy_one[(1,)](torch.empty(1, device="cuda"), torch.zeros(1, device="cuda"))
    assert [finding.severity for finding in report.findings] == [level]
    assert [result["level"] for result in json.loads((tmp_path / "log.sarif").read_text())["runs"][0]["results"]] == [
        level
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--error", "races"], "--error: 'races' is no kind"),
        (["--sarif", "no/directory/log"], "choose another --sarif"),
        (["--sarif", "script.py"], "--sarif names the input itself"),
        (["--sarif", "log", "--report", "log"], "the same file"),
    ],
)
def test_invalid_flags_stop_the_command_before_the_script(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    (tmp_path / "script.py").write_text("raise SystemExit(5)")
    assert main(["check", *flags, "script.py"]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "script.py").read_text() == "raise SystemExit(5)"
