"""`tritonkit.profile` and the commands `profile` and `diff`, on the CPU."""

import copy
import json
import linecache
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

import tritonkit
from tritonkit.compiler.performance import analyzer
from tritonkit.tools.cli.commands import main

TARGET = "sm_86" if torch.cuda.is_available() else None  # The tests assume that no GPU of that kind is present.
needs_emulation = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU needs no emulation")
SCRIPT = """
import sys, torch, triton, triton.language as tl

@triton.jit
def sum_rows(x, sums, row_stride, column_stride, WIDTH: tl.constexpr):
    values = tl.load(x + tl.program_id(0) * row_stride + tl.arange(0, WIDTH) * column_stride)
    tl.store(sums + tl.program_id(0), tl.sum(values))

x, sums = torch.ones(2048, 2048, device="cuda").T, torch.zeros(2048, device="cuda")
sum_rows[(2048,)](x, sums, *x.stride(), 2048)
print(sums.unique().tolist())
sys.exit(3)
"""


@triton.jit
def increment(x, BLOCK: tl.constexpr):
    block = x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(block, tl.load(block) + 1)


@pytest.fixture(scope="module")
def profile_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("profile")
    (directory / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "tritonkit", "profile", "--target", "sm_86", "--report", "old.json", "script.py"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    return directory, result, json.loads((directory / "old.json").read_text())


def test_command_runs_the_script_and_reports_advice(profile_run):
    directory, result, report = profile_run
    assert (result.returncode, result.stdout) == (3, "[2048.0]\n"), result.stderr
    assert "uncoalesced-access at script.py:6" in result.stderr and "Times marked ~ are estimates" in result.stderr
    (kernel,) = report["kernels"]
    advice = kernel["advice"][0]
    assert (report["version"], report["target"], kernel["kernel"], kernel["is_measured"]) == (
        1,
        "sm_86",
        "sum_rows",
        False,
    )
    assert set(advice) == {"kind", "file", "line", "message", "estimated_speedup"}
    assert (advice["kind"], advice["file"], advice["line"]) == ("uncoalesced-access", str(directory / "script.py"), 6)
    assert [path.name for path in (directory / "tritonkit-profile").iterdir()] == ["profile.html"]


@pytest.mark.parametrize("arguments", [["--target", "sm_1", "script.py"], ["absent.py"]])
def test_mistyped_argument_keeps_the_previous_report(profile_run, arguments):
    directory, _, report = profile_run
    command = [sys.executable, "-m", "tritonkit", "profile", "--report", "old.json", *arguments]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert json.loads((directory / "old.json").read_text()) == report


def double_sectors(report):
    (kernel,) = report["kernels"]
    (load_counts,) = (line["counts"] for line in kernel["lines"] if line["line"] == 6)
    kernel["counts"]["sectors"] += load_counts["sectors"]
    load_counts["sectors"] *= 2
    kernel["configuration"], kernel["advice"] = "num_warps=1", []
    for line in kernel["lines"]:
        line["line"] += 10


@pytest.mark.parametrize(
    ("edit_report", "options", "status", "texts"),
    [
        (lambda report: None, ["--max-increase", "0"], 0, ["no change", "0 regressions"]),
        (double_sectors, [], 0, ["line 16: sectors", "+100%", "-> num_warps=1", "resolved advice: uncoalesced-access"]),
        (double_sectors, ["--max-increase", "5%"], 66, ["1 regression above 5%"]),
        (double_sectors, ["--max-increase", "100"], 0, ["0 regressions"]),
        (lambda report: report["kernels"].clear(), ["--max-increase", "5"], 66, ["only in the old report: regression"]),
        (lambda report: report["kernels"][0].update(kernel="\x1b[2J"), [], 0, ["\\x1b[2J"]),
        (lambda report: report.update(version=2), [], 2, ["upgrade tritonkit"]),
        (lambda report: report["kernels"][0].update(counts=[1]), [], 2, ["is not a report"]),
        (lambda report: None, ["--max-increase", "nan"], 2, ["expected a percentage"]),
    ],
)
def test_diff(profile_run, tmp_path, capsys, edit_report, options, status, texts):
    directory, _, report = profile_run
    edit_report(report := copy.deepcopy(report))
    (tmp_path / "new.json").write_text(json.dumps(report))
    assert main(["diff", *options, str(directory / "old.json"), str(tmp_path / "new.json")]) == status
    output = "".join(capsys.readouterr())
    assert [text for text in texts if text not in output] == []
    assert "line 17" not in output  # It has only moved.


def test_variants_are_named_by_their_options():
    x = torch.zeros(1024)
    with tritonkit.profile(target=TARGET) as trace:
        for options in ({}, {"num_warps": 8}, {"num_stages": 1}):
            increment[(1,)](x, 1024, **options)
    report = trace.report
    assert {report.format_summary_cells(kernel)[0] for kernel in report.kernels} == {
        f"increment (num_warps={warps}, num_stages={stages})" for warps, stages in [(4, 3), (8, 3), (4, 1)]
    }
    assert (x.unique().tolist(), trace.kernels, trace.skipped) == ([3], [], [])


def test_failed_analysis_is_listed_and_the_kernel_runs(monkeypatch):
    monkeypatch.setattr(analyzer, "measure_workload", lambda *_: 1 / 0)
    x = torch.zeros(1024)
    with tritonkit.profile(target=TARGET) as trace:
        increment[(1,)](x, 1024)
    assert (x.unique().tolist(), trace.report.kernels) == ([1], [])
    assert "not profiled: increment: its counts and advice: tritonkit failed with ZeroDivisionError" in trace.table()


def test_autotuner_chooses_by_estimate_and_its_candidates_do_not_run():
    configs = [triton.Config({"BLOCK": size}) for size in (32, 1024, 64)]
    tuner, x = triton.autotune(configs, key=[])(increment), torch.zeros(1 << 19)
    with tritonkit.profile(target=TARGET) as trace:
        tuner[lambda options: (len(x) // options["BLOCK"],)](x)
    assert [(kernel.configuration[:10], kernel.launches) for kernel in trace.report.kernels] == [("BLOCK=1024", 1)]
    assert (x.unique().tolist(), tuner.cache) == ([1], {})


@needs_emulation
def test_graph_replays_are_counted_and_are_not_launch_bound():
    with tritonkit.profile() as trace:
        x, graph = torch.zeros(1024, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            increment[(1,)](x, 1024)
        for _ in range(30):
            graph.replay()
    assert [(kernel.launches, kernel.advice) for kernel in trace.report.kernels] == [(30, [])]


def test_compiled_function_is_profiled():
    with tritonkit.profile() as trace:
        x = torch.ones(64, 1024, device="cuda")
        result = torch.compile(lambda x: x * x + 1)(x)
        assert result.unique().tolist() == [2]
    (kernel,) = trace.report.kernels
    assert (kernel.kernel[:10], kernel.counts["requested_bytes"], trace.skipped) == ("triton_poi", 2 * x.nbytes, [])


def test_advice_for_a_compiled_function_names_its_line_and_variable():
    def compute(samples):
        doubled = samples * 2
        return doubled.exp()

    with tritonkit.profile() as trace:
        torch.compile(compute)(torch.ones(1 << 19, 16, device="cuda")[:, 0])
    advice = trace.report.kernels[0].advice[0]
    assert (advice.file, advice.line) == (__file__, compute.__code__.co_firstlineno + 1)
    assert "the load of `samples`" in advice.message


def test_accesses_outside_every_tensor_are_skipped_and_listed():
    x = torch.zeros(2000)
    with tritonkit.profile(target=TARGET) as trace:
        increment[(2,)](x, 1024)
    assert (x.unique().tolist(), len(trace.report.kernels)) == ([1], 1)
    (skipped,) = trace.skipped
    assert "outside every tensor at" in skipped.reason and "estimator_test.py:" in skipped.reason


def test_advice_for_a_kernel_that_inductor_copied_names_its_source():
    with tritonkit.profile() as trace:
        torch.compile(lambda x: increment[(len(x) // 32,)](x, 32), fullgraph=True)(torch.ones(1 << 20, device="cuda"))
    advice = trace.report.kernels[0].advice[0]
    assert linecache.getline(advice.file, advice.line).startswith("def increment(") and advice.file == __file__
