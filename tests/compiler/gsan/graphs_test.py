"""Tests of launches in CUDA graphs, on the GPU and on an emulated GPU whose graphs replay only device work."""

import contextlib
import dataclasses
import functools
import gc
import weakref
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.compat.kernel import Launch
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.gsan.gpu import graph_allocations, launch_parameters
from tritonkit.compiler.gsan.options import Options
from tritonkit.compiler.gsan.shadow.cells import EPOCH
from tritonkit.compiler.runtime.hooks.cuda_graphs import hook_graph_class
from tritonkit.compiler.runtime.reentrancy import reentrancy_guard
from tritonkit.compiler.runtime.tool import report_unchecked
from tritonkit.tests.support.backends import Backend
from tritonkit.tests.support.emulated_gpu import EmulatedGpu


class CapturingKernel:
    def __init__(self, device, kernel):
        self.launch = functools.partial(device.submit_launch, kernel.launch)


class CapturingGpu(EmulatedGpu):
    """While `steps` is a list, device work is appended to it instead of being run."""

    def __init__(self):
        super().__init__()
        self.steps, self.synchronize_count = None, 0

    def submit(self, function, *args):
        if self.steps is None:
            function(*args)
        else:
            self.steps.append(functools.partial(function, *args))

    def fill_words(self, *args):
        self.submit(super().fill_words, *args)

    def submit_launch(self, run, launch, *args):
        """A captured launch does not keep its tensors alive, and does nothing once they are freed."""
        views = {
            index: (weakref.ref(each.untyped_storage()), each.dtype, each.storage_offset(), each.shape, each.stride())
            for index, each in enumerate(launch.args)
            if torch.is_tensor(each)
        }
        template = dataclasses.replace(launch, args=[None if torch.is_tensor(each) else each for each in launch.args])

        def run_if_alive():
            arguments = list(template.args)
            for index, (storage, dtype, *view) in views.items():
                if storage() is None:
                    return
                arguments[index] = torch.empty(0, dtype=dtype).set_(storage(), *view)
            run(dataclasses.replace(template, args=tuple(arguments)), *args)

        self.submit(run_if_alive)

    def load_kernel(self, kernel, module):
        return CapturingKernel(self, super().load_kernel(kernel, module))

    def run_original(self, launch):
        self.submit_launch(super().run_original, launch)

    @contextlib.contextmanager
    def run_unchecked(self, stream):
        with super().run_unchecked(stream):
            run = Launch.run_original
            with mock.patch.object(Launch, "run_original", lambda launch: self.submit(run, launch)):
                yield

    @contextlib.contextmanager
    def suspend_capture(self):
        steps, self.steps = self.steps, None
        try:
            yield
        finally:
            self.steps = steps

    def allocate_words(self, count, *, is_zeroed):
        assert self.steps is None
        return super().allocate_words(count, is_zeroed=is_zeroed)

    def synchronize(self):
        assert self.steps is None
        self.synchronize_count += 1

    synchronize_stream = synchronize


class GraphBackend:
    """Captures functions as graphs."""

    def __init__(self, backend):
        self.backend, self.graph_class = backend, torch.cuda.CUDAGraph
        if device := backend.emulated_gpu:

            class NativeGraph:
                def capture_begin(self, pool=None):
                    device.steps = self.steps = []

                def capture_end(self):
                    device.steps = None

                def replay(self):
                    with reentrancy_guard:
                        for step in self.steps:
                            step()

            class Graph(NativeGraph):
                def reset(self):
                    self.steps = []

                def replay(self):
                    super().replay()

            self.graph_class = Graph

    @contextlib.contextmanager
    def check(self, options=None, **keywords):
        hooks = hook_graph_class(self.graph_class) if self.backend.emulated_gpu else contextlib.nullcontext()
        with self.backend.check(options=options, **keywords) as report, hooks:
            yield report

    def capture(self, function, pool=None, graph=None):
        graph = graph or self.graph_class()
        if self.backend.emulated_gpu:
            graph.capture_begin(pool)
            function()
            graph.capture_end()
        else:
            with torch.cuda.graph(graph, pool):
                function()
        return graph


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def graphs(request, monkeypatch):
    if request.param == "gpu":
        return GraphBackend(request.getfixturevalue("gpu"))
    device = CapturingGpu()
    monkeypatch.setattr(torch._C, "_cuda_isCurrentStreamCapturing", lambda: device.steps is not None)
    return GraphBackend(Backend("cpu", device))


@triton.jit
def scatter_rows(out, row_indices, WIDTH: tl.constexpr):
    row = tl.load(row_indices + tl.program_id(0))
    tl.store(out + row * WIDTH + tl.arange(0, WIDTH), tl.program_id(0) + 1)


def create_scatter(backend):
    out, row_indices = backend.zeros(4, 16), backend.tensor([0, 1])
    return out, row_indices, lambda: scatter_rows[(2,)](out, row_indices, 16)


def summarize(report):
    assert report.unchecked == []
    return [(finding.kind, finding.launches[0].replay) for finding in report.findings]


def test_each_replay_is_checked_with_its_own_data(graphs):
    out, row_indices, scatter = create_scatter(graphs.backend)
    with graphs.check() as report:
        graph = graphs.capture(scatter)
        assert not out.any()
        for rows in [0, 1], [1, 0], [2, 2], [0, 3], [4, 1]:
            row_indices.copy_(torch.tensor(rows))
            graph.replay()
    assert sorted(summarize(report)) == [("global-race", 3), ("out-of-bounds", 5)]
    assert out[[0, 1, 3], 0].tolist() == [1, 2, 2]


def test_no_garbage_collection_destroys_another_graph_during_a_capture(graphs):
    _, _, scatter = create_scatter(graphs.backend)
    with graphs.check() as report:
        cycle = [graphs.capture(scatter)]
        cycle.append(cycle)
        old_graph, lifetimes = weakref.ref(cycle[0]), []

        def launch_with_garbage():
            nonlocal cycle
            cycle = None
            scatter()
            lifetimes.append((old_graph() is not None, gc.isenabled()))

        graphs.capture(launch_with_garbage).replay()
        assert (lifetimes, gc.isenabled()) == ([(True, False)], True)
    assert summarize(report) == []


@triton.jit
def store_through_table(addresses):
    row = tl.load(addresses + tl.program_id(0)).to(tl.pointer_type(tl.int32))
    tl.store(row + tl.arange(0, 16), tl.program_id(0) + 1)


def test_raw_addresses_are_checked_against_the_allocations_of_each_replay(graphs):
    addresses = graphs.backend.tensor([0, 0])

    def replay_into(*rows):
        addresses.copy_(torch.tensor([row if isinstance(row, int) else row.data_ptr() for row in rows]))
        graph.replay()

    with graphs.check() as report:
        graph = graphs.capture(lambda: store_through_table[(2,)](addresses))
        first, second = (graphs.backend.zeros(16, dtype=torch.int32) for _ in range(2))
        replay_into(first, second)
        assert summarize(report) == []
        replay_into(first, first)
        replay_into(1 << 20, second)
    assert sorted(summarize(report)) == [("global-race", 2), ("out-of-bounds", 3)]
    later = graphs.backend.zeros(16, dtype=torch.int32)
    replay_into(first, later)
    assert (first[0], later[0]) == (1, 2)


def test_a_graph_with_too_many_allocations_is_unchecked_and_loses_no_store(graphs, monkeypatch):
    monkeypatch.setattr(graph_allocations, "_MIN_CAPACITY", 1)
    monkeypatch.setattr(graph_allocations, "_GROWTH_LIMIT", 0)
    row = graphs.backend.zeros(16, dtype=torch.int32)
    addresses = graphs.backend.tensor([row.data_ptr()])
    with graphs.check() as report:
        graphs.capture(lambda: store_through_table[(1,)](addresses)).replay()
    assert (report.findings, [item.kernel for item in report.unchecked], row[0]) == ([], ["store_through_table"], 1)


@triton.jit
def sum_logarithms(x, out):
    tl.store(out, tl.sum(tl.log(tl.load(x + tl.arange(0, 64))), 0))


def test_a_nan_in_a_replay_is_explained_after_its_input_has_changed(graphs):
    x, out = graphs.backend.zeros(64) + 1, graphs.backend.zeros(1)
    with graphs.check() as report:
        graph = graphs.capture(lambda: sum_logarithms[(1,)](x, out))
        for value in 2, -3, 4:
            x[40] = value
            graph.replay()
    assert summarize(report) == [("nan-origin", 2)]
    assert report.findings[0].message.startswith("log(-3) is NaN")


def test_launches_and_replays_do_not_race_with_each_other(graphs):
    """The graph has more launches than there are epochs, and its shadow grows."""
    out, forward, backward = graphs.backend.zeros(64, 16), graphs.backend.tensor([0, 1]), graphs.backend.tensor([1, 0])

    def run_steps():
        for step in range(EPOCH.max_value + 3):
            scatter_rows[(2,)](out[: step + 2], backward if step % 3 else forward, 16)

    with graphs.check() as report:
        pool = torch.cuda.graph_pool_handle() if graphs.backend.device == "cuda" else (0, 1)
        first, second = graphs.capture(run_steps, pool), graphs.capture(run_steps, pool)
        for graph in first, first, second, first:
            graph.replay()
            scatter_rows[(2,)](out, backward, 16)
    assert summarize(report) == []


def test_a_graph_outlives_its_check(graphs):
    out, row_indices, scatter = create_scatter(graphs.backend)
    with graphs.check():
        graph = graphs.capture(scatter)
    gc.collect()
    graph.replay()
    assert out.sum() == 48
    row_indices.fill_(1)
    with graphs.check() as report:
        graph.replay()
    assert summarize(report) == [("global-race", 1)]
    assert report.launches == 1


def test_a_graph_that_is_captured_again_outside_a_check_is_unchecked(graphs):
    _, _, scatter = create_scatter(graphs.backend)
    with graphs.check():
        graph = graphs.capture(scatter)
    graph.reset()
    graphs.capture(lambda: None if graphs.backend.emulated_gpu else scatter(), graph=graph)
    with graphs.check() as report:
        graph.replay()
    assert (report.launches, [item.kernel for item in report.unchecked]) == (0, ["a CUDA graph"])
    with graphs.check() as report:
        graph.reset()
        graphs.capture(scatter, graph=graph).replay()
    assert summarize(report) == []


def test_a_replay_method_that_was_bound_before_the_check_is_intercepted(graphs):
    _, row_indices, scatter = create_scatter(graphs.backend)
    with graphs.check():
        graph = graphs.capture(scatter)
    replay = graph.replay
    row_indices.fill_(1)
    with graphs.check() as report:
        replay()
    assert summarize(report) == [("global-race", 1)]


def test_a_captured_launch_that_bypassed_the_check_is_listed_by_a_later_check(graphs):
    _, _, scatter = create_scatter(graphs.backend)
    with graphs.check():
        graph = graphs.capture(lambda: (scatter(), report_unchecked("a compiled graph", "it launches from C++")))
    with graphs.check() as report:
        graph.replay()
    assert [item.kernel for item in report.unchecked] == ["a compiled graph"]


@triton.jit
def clear_rows(out, row_stride):
    tl.store(out + tl.program_id(0) * row_stride + tl.arange(0, 16), 0)


def test_a_later_check_does_not_inherit_the_predictions_of_a_capture(graphs):
    out = graphs.backend.zeros(8, 16)
    with graphs.check(predict_overflow=True) as first_report:
        graph = graphs.capture(lambda: clear_rows[(8,)](out, 16))
    with graphs.check(predict_overflow=False) as second_report:
        graph.replay()
    assert ([finding.is_prediction for finding in first_report.findings], second_report.findings) == ([True], [])


def test_a_graph_without_value_probes_is_listed_by_a_check_of_values(graphs):
    _, _, scatter = create_scatter(graphs.backend)
    with graphs.check(Options(check_values=False)) as first_report:
        graph = graphs.capture(scatter)
        graph.replay()
    with graphs.check() as second_report:
        graph.replay()
    assert (first_report.unchecked, [item.kernel for item in second_report.unchecked]) == ([], ["a CUDA graph"])


def test_a_freed_argument_is_out_of_bounds(graphs):
    row_indices, outputs = graphs.backend.tensor([0, 1]), [graphs.backend.zeros(4, 16)]
    with graphs.check() as report:
        graph = graphs.capture(lambda: scatter_rows[(2,)](outputs[0], row_indices, 16))
        graph.replay()
        outputs.clear()
        graph.replay()
    assert summarize(report) == [("out-of-bounds", 2)]
    assert [(access.op, access.argument) for access in report.findings[0].accesses] == [("store", "out")]


@triton.jit
def increment_under_lock(counter, locks, lock_indices):
    lock = locks + tl.load(lock_indices + tl.program_id(0))
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(counter, tl.load(counter) + 1)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_locks_are_checked_in_every_replay(graphs):
    counter, locks, lock_indices = (graphs.backend.zeros(2, dtype=torch.int32) for _ in range(3))
    with graphs.check() as report:
        graph = graphs.capture(lambda: increment_under_lock[(2,)](counter, locks, lock_indices))
        for indices in [0, 0], [1, 1], [0, 1], [0, 0]:
            lock_indices.copy_(torch.tensor(indices))
            graph.replay()
    assert set(summarize(report)) == {("global-race", 3)}


def test_a_finding_names_the_replay_without_a_gpu(cpu):
    with cpu.check() as report:
        graph, (_, row_indices, scatter) = torch.cuda.CUDAGraph(), create_scatter(cpu)
        with torch.cuda.graph(graph):
            scatter()
        graph.replay()
        row_indices.fill_(1)
        graph.replay()
    assert summarize(report) == [("global-race", 2)]


@pytest.mark.parametrize("is_ordered", [True, False])
def test_a_replay_is_ordered_like_a_launch(graphs, is_ordered):
    out = graphs.backend.zeros(2, 16)
    with graphs.check() as report:
        side_stream, out = torch.cuda.Stream(), out.cuda()
        graph = graphs.capture(lambda: fill_rows[(2,)](out, 16))
        torch.cuda.synchronize()
        graph.replay()
        if is_ordered:
            side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            out.sum()
    assert summarize(report) == [("stream-race", 1)] * (not is_ordered)


@triton.jit
def fill_rows(out, WIDTH: tl.constexpr):
    tl.store(out + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), 1)


@triton.jit
def fill_prefix(out, length):
    tl.store(out + tl.arange(0, 64), 1, tl.arange(0, 64) < tl.load(length))


@triton.jit
def sum_row(x, total):
    tl.store(total, tl.sum(tl.load(x + tl.arange(0, 64))))


@pytest.mark.gpu
@pytest.mark.parametrize("reader", ["launch", "operation", "launch after a copy"])
def test_a_temporary_is_poisoned_again_in_every_replay(gpu, reader):
    length, total = gpu.tensor([64]), gpu.zeros(1)

    def run_step():
        fill_prefix[(1,)](row := torch.empty(64, device="cuda"), length)
        if reader == "operation":
            total.copy_(row.sum())
        else:
            sum_row[(1,)](row if reader == "launch" else row.clone(), total)

    with gpu.check() as report:
        graph = GraphBackend(gpu).capture(run_step)
        graph.replay()
        assert (summarize(report), total.item()) == ([], 64)
        length.fill_(60)
        graph.replay()
    assert [finding.kind for finding in report.findings] == ["uninitialized-read"]


@pytest.mark.parametrize("is_initialized", [False, True])
def test_a_tensor_that_outlives_its_capture_keeps_its_data_between_replays(graphs, is_initialized):
    length, total, rows = graphs.backend.tensor([60]), graphs.backend.zeros(1), []

    def run_step():
        rows.append(torch.empty(64, device=graphs.backend.device))
        fill_prefix[(1,)](rows[0], length)
        sum_row[(1,)](rows[0], total)

    with graphs.check() as report:
        graph = graphs.capture(run_step)
        if is_initialized:
            rows[0].fill_(2)
        graph.replay()
    assert summarize(report) == ([] if is_initialized else [("uninitialized-read", 1)])
    assert total.item() == (68 if is_initialized else 60)


@triton.jit
def store_unsupported(out):
    tl.store(out + tl.load(out).to(tl.int32), 1)


def test_a_launch_that_cannot_be_instrumented_is_listed_by_every_check(graphs):
    out, failure = graphs.backend.zeros(1), mock.Mock(side_effect=UnsupportedKernel("it is a test"))
    with graphs.check() as first_report, mock.patch.object(launch_parameters, "format_plan_key", failure):
        graph = graphs.capture(lambda: store_unsupported[(1,)](out))
    with graphs.check() as second_report:
        graph.replay()
    assert [item.kernel for item in first_report.unchecked + second_report.unchecked] == ["store_unsupported"] * 2
    assert out.item() == 1


@pytest.mark.parametrize("graphs", ["emulator"], indirect=True)
@pytest.mark.parametrize(("rows", "max_wait_count"), [([0, 1], 0), ([1, 1], 6)])
def test_replays_rarely_wait(graphs, rows, max_wait_count):
    (_, row_indices, scatter), device = create_scatter(graphs.backend), graphs.backend.emulated_gpu
    row_indices.copy_(torch.tensor(rows))
    with graphs.check():
        graph, device.synchronize_count = graphs.capture(scatter), 0
        for _ in range(40):
            graph.replay()
        assert device.synchronize_count <= 2 * max_wait_count  # Clearing the report buffer waits again.


@pytest.mark.gpu
def test_temporaries_in_the_graphs_pool_are_not_freed_arguments(gpu):
    graphs, (out, row_indices, _) = GraphBackend(gpu), create_scatter(gpu)

    def scatter_through_temporary():
        temporary = torch.zeros_like(out)
        scatter_rows[(2,)](temporary, row_indices, 16)
        out.copy_(temporary)

    with graphs.check() as report:
        for pool in None, torch.cuda.graph_pool_handle():
            graphs.capture(scatter_through_temporary, pool).replay()
    assert (summarize(report), out.sum()) == ([], 48)


@pytest.mark.gpu
def test_graphed_callables_are_checked_forward_and_backward(gpu):
    class Scatter(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x + 1

        @staticmethod
        def backward(context, gradient):
            scatter_rows[(2,)](result := torch.zeros_like(gradient), row_indices, 16)
            return result

    x, row_indices = gpu.zeros(4, 16).requires_grad_(), gpu.tensor([0, 1])
    with gpu.check() as report:
        graphed = torch.cuda.make_graphed_callables(Scatter.apply, (x,))
        graphed(x).sum().backward()
        row_indices.fill_(2)
        graphed(x).sum().backward()
    assert summarize(report) == [("global-race", 2)]
