"""Counts the host's work for launches whose sizes and addresses always change."""

import functools
import random
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.analysis.integer import intervals
from tritonkit.compiler.analysis.integer.guarded_cache import GeneralCache
from tritonkit.compiler.compat.kernel import Kernel, Launch
from tritonkit.compiler.gsan.gpu.checker import GpuChecker
from tritonkit.compiler.gsan.gpu.launch_parameters import prepare_launch
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.options import Options
from tritonkit.tests.support.capturing import capture_launch
from tritonkit.tests.support.emulated_gpu import EmulatedGpu
from tritonkit.tools.bench.workloads import serving
from tritonkit.tools.checker.session import open_session
from tritonkit.tools.checker.settings import Settings

STEP_COUNT = 60


class IdleGpu(EmulatedGpu):
    """Runs no kernel, and records the parameters that each would get."""

    def __init__(self):
        super().__init__()
        self.synchronize = self.synchronize_stream = mock.Mock()
        self.fill_words = self.run_original = mock.Mock()
        self.load_kernel = mock.Mock(side_effect=lambda *_: mock.Mock())

    def allocate_words(self, count, *, is_zeroed):
        return super().allocate_words(count if is_zeroed else 1, is_zeroed=is_zeroed)


@functools.cache
def capture_steps(name):
    with mock.patch.object(serving, "create_tensor", lambda _, *shape: torch.empty(shape, dtype=torch.float16)):
        prepare_step, generator = serving.WORKLOADS[name]("cpu"), random.Random(0)
    return [capture_launch(prepare_step(generator)) for _ in range(STEP_COUNT)]


def count_analyses(launches, device):
    """Return how many of `launches` evaluate the IR's integers. Each kernel is new, as it is in a new process."""
    kernels, analyzed_count = {launch.kernel: Kernel(launch.kernel.compiled) for launch in launches}, 0
    with open_session(
        Settings(use_gpu=False, predict_overflow=False),
        create_backend=lambda publish: GpuChecker(Options(), publish, lambda: device),
    ) as session:
        for launch in launches:
            with mock.patch.object(
                intervals, "get_expression_graph", wraps=intervals.get_expression_graph
            ) as get_graph:
                session.launch(Launch(kernels[launch.kernel], launch.grid, launch.stream, launch.hooks, launch.args))
            analyzed_count += get_graph.called
            if launch is launches[0]:  # It allocates the report buffer.
                device.synchronize.reset_mock()
        device.synchronize.assert_not_called()
    assert (session.report.findings, session.report.unchecked) == ([], [])
    return analyzed_count


@pytest.mark.parametrize("name", serving.EAGER_WORKLOADS)
def test_only_a_first_launch_is_analyzed_and_none_waits(name, monkeypatch):
    """The proofs of a swizzle have a few more cases, such as a size that is a multiple of the tile."""
    launches, device = capture_steps(name), IdleGpu()
    assert count_analyses(launches, device) <= (5 if name == "swizzled_matmul" else 1)
    assert device.load_kernel.call_count <= (2 if name == "swizzled_matmul" else 1)
    monkeypatch.setattr(GeneralCache, "_store_guard", mock.Mock(side_effect=AssertionError))
    monkeypatch.setattr(device, "load_variant", lambda *_: (None, []))
    assert count_analyses(launches, device) == 0


@pytest.mark.parametrize("name", ["rms_norm", "cache_write", "varlen_attention"])
def test_a_guard_gives_the_parameters_of_a_full_analysis(name):
    guarded_device = IdleGpu()
    for launch in capture_steps(name)[:12]:
        guarded = prepare_launch(guarded_device, LaunchInfo.from_launch(launch, Options()), Options(), 0)
        with mock.patch.object(GeneralCache, "get", lambda _, inputs, function: function(inputs)):
            full = prepare_launch(IdleGpu(), LaunchInfo.from_launch(launch, Options()), Options(), 0)
        assert (guarded.parameters.keys, *guarded[1:]) == (full.parameters.keys, *full[1:])


@triton.jit
def store_at(out, indices):
    tl.store(out + tl.load(indices), 1)


@pytest.mark.parametrize("faulty_index", [None, 3, 4, 7, 10])
@pytest.mark.parametrize("has_completed", [True, False])
def test_a_full_queue_waits_only_for_unfinished_launches_and_loses_no_report(faulty_index, has_completed):
    device = EmulatedGpu()
    device.synchronize, device.record_event = mock.Mock(), lambda _: lambda: has_completed
    with (
        mock.patch("tritonkit.compiler.gsan.gpu.checker.MAX_PENDING_LAUNCHES", 4),
        open_session(
            Settings(use_gpu=False, predict_overflow=False),
            create_backend=lambda publish: GpuChecker(Options(), publish, lambda: device),
        ) as session,
    ):
        for index in range(12):
            store_at[(1,)](torch.zeros(4), torch.tensor([4 * (index == faulty_index)]))
        assert device.synchronize.called == (faulty_index is not None or not has_completed)
    numbers = [finding.launches[0].number for finding in session.report.errors]
    assert numbers == ([] if faulty_index is None else [faulty_index + 1])
