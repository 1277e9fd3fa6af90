"""Profiles of launches on a GPU."""

import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
import triton.profiler.language as pl

import tritonkit
from tritonkit.compiler.errors import UnbalancedScopes
from tritonkit.compiler.proton import preparation
from tritonkit.compiler.proton.device.buffer_layout import WORD_BYTES
from tritonkit.tests.compiler.proton.delays import delays
from tritonkit.tests.support.data import get_data_path
from tritonkit.tools.bench.workloads.problems import PROBLEMS

pytestmark = pytest.mark.gpu
MODES = {
    "default": {},
    "global": {"buffer": "global"},
    "serial": {"parallel_finalize": False},
    "sampled": {"every_program": 3, "warps": [0]},
}


def run_delays(program_count, iteration_count, cycles=20_000, num_warps=4, **options):
    out = torch.zeros(program_count, dtype=torch.int32, device="cuda")
    with tritonkit.profile(**options) as trace:
        delays[(program_count,)](out, iteration_count, cycles, 2, num_warps=num_warps)
    assert out.tolist() == [program != 2 for program in range(program_count)]
    assert trace.skipped == []
    return trace.kernels[0]


@pytest.mark.parametrize("warps", [1, 4, 32])
@pytest.mark.parametrize("mode", MODES)
def test_call_counts_and_timeline_match_the_launch(mode, warps):
    kernel = run_delays(7, 5, num_warps=warps, **MODES[mode])
    started_warps, completed_warps = (3, 3) if mode == "sampled" else (7 * warps, 6 * warps)  # Program 2 returns early.
    calls = {
        "delays": started_warps,
        "outer": started_warps,
        "short": 5 * completed_warps,
        "long": 5 * completed_warps,
        "empty": completed_warps,
    }
    assert {scope.name: scope.calls for scope in kernel.scopes} == calls
    assert (kernel.dropped, len(kernel.timeline)) == (0, sum(calls.values()) - completed_warps)
    assert set(kernel.timeline["program"]) == ({0, 3, 6} if mode == "sampled" else set(range(7)))


@pytest.mark.parametrize("cycles", [10_000, 1_000_000])
def test_a_known_delay_is_measured_within_three_percent(cycles):
    kernel = run_delays(4, 8, cycles)
    measured = [kernel.scope(name).cycles / kernel.scope(name).calls for name in ("short", "long")]
    print("delay", cycles, measured)
    assert measured == pytest.approx([cycles, 3 * cycles], rel=0.03)


def measure_duration_ratios():
    """Return the total and the timeline's span of one launch, each relative to the time between CUDA events."""
    out = torch.zeros(1000, dtype=torch.int32, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with tritonkit.profile() as trace, triton.knobs.runtime.scope():
        torch.cuda._sleep(20_000_000)  # So that the events do not wait for the host.
        triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook = (
            lambda _: start.record(),
            lambda _: end.record(),
        )
        delays[(1000,)](out, 4, 200_000, 2)
    (kernel,) = trace.kernels
    slices = kernel.timeline
    spans = [kernel.nanoseconds, (slices["start"] + slices["duration"]).max() - slices["start"].min()]
    return [span / (start.elapsed_time(end) * 1e6) for span in spans]


def test_kernel_duration_matches_cuda_events():
    run_delays(1000, 4)  # Calibrates the probes, whose launches would record the events too.
    # The events also include the host's delays and other processes' time slices, which only lower a ratio.
    assert max(measure_duration_ratios() for _ in range(10)) == pytest.approx([1, 1], rel=0.03)


@pytest.mark.parametrize("mode", ["default", "global"])
def test_totals_are_exact_when_records_are_dropped(mode, monkeypatch):
    monkeypatch.setattr(preparation, "_MAX_RECORD_BYTES", 8 * 12 * WORD_BYTES)  # 12 records for each of 8 warps.
    kernel = run_delays(2, 500, 10_000, **MODES[mode])
    assert (kernel.records, kernel.dropped) == (8 * 1500, 8 * 1488)
    assert kernel.scope("long").cycles == pytest.approx(8 * 500 * 30_000, rel=0.03)


def test_cycle_counts_above_32_bits_are_exact():
    kernel = run_delays(1, 1, 1_500_000_000, num_warps=1)
    assert kernel.scope("long").cycles == pytest.approx(4.5e9, rel=1e-3)


@pytest.mark.parametrize(
    "options", [{}, {"automatic_scopes": True, "every_program": 3}], ids=["user scopes", "automatic"]
)
@pytest.mark.parametrize("name", PROBLEMS)
def test_results_are_unchanged(name, options):
    problem = PROBLEMS[name]("cuda", 512)
    with tritonkit.profile(**options) as trace:
        problem.launch_and_verify()
    assert trace.skipped == []
    assert all(0 <= scope.share <= 1 for scope in trace.kernels[0].scopes)
    assert trace.kernels[0].dropped == 0


def test_memory_is_bounded_over_a_thousand_launches():
    problem = PROBLEMS["matmul_ptr"]("cuda", 256)
    with tritonkit.profile() as trace:
        problem.launch()
        allocated_bytes, slice_count = torch.cuda.memory_allocated(), len(trace.kernels[0].timeline)
        for _ in range(999):
            problem.launch()
        assert torch.cuda.memory_allocated() <= allocated_bytes
    (kernel,) = trace.kernels
    assert (kernel.launches, kernel.scope("step").calls, len(kernel.timeline)) == (1000, 1000 * 4 * 8 * 4, slice_count)


@triton.jit
def missing_exit_scope(out):
    pl.enter_scope("unclosed")
    tl.store(out, 1)


def test_earlier_launches_are_saved_after_unbalanced_scopes(tmp_path):
    out = torch.zeros(1, device="cuda")
    with pytest.raises(UnbalancedScopes, match="'unclosed' is never left"), tritonkit.profile(tmp_path):
        PROBLEMS["add"]("cuda", 32).launch()
        missing_exit_scope[(1,)](out)
    assert not out
    assert '"load"' in (tmp_path / "trace.json").read_text()


def test_profile_command_writes_its_files_or_rejects_the_output_path(tmp_path):
    command = [sys.executable, "-m", "tritonkit", "profile", "--output", tmp_path, get_data_path("examples/matmul.py")]
    result = subprocess.run(command, capture_output=True, text=True)
    print(result.stderr)
    assert result.returncode == 0
    assert "dot wait@" in result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"profile.html", "trace.json", "profile.hatchet"}
    command[5] = tmp_path / "trace.json"
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


def test_graph_replays_are_timed_and_counted():
    problem, graph = PROBLEMS["matmul_ptr"]("cuda", 256), torch.cuda.CUDAGraph()
    with tritonkit.profile() as trace:
        problem.launch()
        with torch.cuda.graph(graph):
            problem.launch()
        for _ in range(9):
            graph.replay()
    problem.output.zero_()
    graph.replay()
    torch.testing.assert_close(problem.output.float(), problem.expected(), atol=0.1, rtol=0.01)
    (kernel,), (summary,) = trace.kernels, trace.report.kernels
    assert (kernel.launches, summary.launches, kernel.scope("step").calls) == (10, 10, 10 * 4 * 8 * 4)
    assert (summary.is_measured, trace.report.hardware.is_measured, trace.skipped) == (True, True, [])


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_function_is_profiled(mode):
    torch._dynamo.reset()
    function, x = torch.compile(lambda x: x * x + 1, mode=mode), torch.ones(1 << 16, device="cuda")
    with tritonkit.profile() as trace:
        results = [function(x).unique().tolist() for _ in range(5)]
    assert (results, trace.skipped) == ([[2]] * 5, [])
    assert [(kernel.launches, kernel.is_measured) for kernel in trace.report.kernels] == [(5, True)]
