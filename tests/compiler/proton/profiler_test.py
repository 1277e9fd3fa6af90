"""The profiler's host code, with a recorded buffer in place of the GPU's."""

import contextlib
import gc
import weakref

import pytest
import torch

from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.executor.executor import execute_plain
from tritonkit.compiler.performance.hardware import get_nominal_hardware
from tritonkit.compiler.proton import profiler as profiler_module
from tritonkit.compiler.proton.options import Options
from tritonkit.compiler.proton.recording import Recording
from tritonkit.compiler.runtime.hooks.cuda_graphs import hook_graph_class
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver
from tritonkit.tests.compiler.proton.offline import load_recording
from tritonkit.tests.compiler.proton.record import CASES


class FakeGraph:
    """Records the launches that reach the driver during its capture."""

    capturing = None

    def capture_begin(self):
        FakeGraph.capturing, self.launches = self, []

    def capture_end(self):
        FakeGraph.capturing = None

    def replay(self):
        for launch in self.launches:
            execute_plain(launch)


def launch_kernel():
    CASES["specialized"][0]("cpu")


def capture_kernel():
    graph = FakeGraph()
    graph.capture_begin()
    launch_kernel()
    graph.capture_end()
    return graph


@pytest.fixture
def open_profile(monkeypatch):
    accumulator, (shape, rows) = load_recording("specialized")

    def run_original(launch):
        if launch.kernel.name == "tritonkit_add_rows":
            (FakeGraph.capturing.launches.append if FakeGraph.capturing else execute_plain)(launch)

    monkeypatch.setattr(Launch, "run_original", run_original)
    monkeypatch.setattr(profiler_module, "record_launch", lambda *_: Recording(shape, rows.clone()))
    monkeypatch.setattr(profiler_module, "measure_probe_cost", lambda _: accumulator._cost)
    monkeypatch.setattr(profiler_module, "measure_hardware", lambda _: get_nominal_hardware(TARGETS["sm_90"]))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_isCurrentStreamCapturing", lambda: bool(FakeGraph.capturing))

    @contextlib.contextmanager
    def activate_profiler():
        profiler = profiler_module.Profiler(Options())
        with use_virtual_driver(TARGETS["sm_90"]), hook_graph_class(FakeGraph), profiler.activate():
            yield profiler

    return activate_profiler


def test_replays_are_timed_and_counted_until_the_profile_ends(open_profile):
    with open_profile() as profiler:
        launch_kernel()
        graph, unused_graph = capture_kernel(), capture_kernel()
        for _ in range(3):
            graph.replay()
    graph.replay()
    (profile,), report = profiler.collect_profiles(), profiler.build_report()
    (summary,) = report.kernels
    assert (profile.launches, summary.launches, profile.scope("mma").calls, report.skipped) == (4, 4, 4 * 128, [])
    assert (summary.is_measured, summary.hash, len(unused_graph.launches)) == (True, profile.hash, 1)
    assert summary.microseconds * 1e3 == pytest.approx(profile.nanoseconds / 4)


def test_kernel_that_is_only_captured_gets_an_estimate(open_profile):
    with open_profile() as profiler:
        graph = capture_kernel()
        graph.replay()
    report = profiler.build_report()
    assert [(summary.launches, summary.is_measured) for summary in report.kernels] == [(1, False)]
    assert (graph.launches, "launch it once before" in report.skipped[0].reason) == ([], True)


def test_graph_of_an_earlier_profile_keeps_its_totals_alive_and_is_listed(open_profile):
    with open_profile() as profiler:
        launch_kernel()
        graph = capture_kernel()
        totals = weakref.ref(next(iter(profiler._accumulators.values())).totals)
    del profiler
    gc.collect()
    with open_profile() as profiler:
        graph.replay()
    assert totals() is not None
    assert ["earlier profile" in entry.reason for entry in profiler.build_report().skipped] == [True]
