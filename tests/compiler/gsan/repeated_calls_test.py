"""Repeated calls of a compiled graph skip the host's analysis, and keep the findings of a call that is observed."""

import contextlib
import inspect
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch._inductor.select_algorithm import extern_kernels

from tritonkit.compiler.gsan.gpu import checker
from tritonkit.compiler.gsan.launch_values import LaunchReader
from tritonkit.compiler.gsan.streams.trackers import LaunchTracker
from tritonkit.compiler.runtime.hooks.cuda_emulation import compilation
from tritonkit.compiler.runtime.reentrancy import reentrancy_guard

WARMUP_CALLS = 3  # Torch's own dispatch mode sees the first. The second is counted, and the third recorded.


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device_checker(request, monkeypatch):
    torch._dynamo.reset()
    if request.param == "emulator" and torch.cuda.is_available():
        pytest.skip("a GPU needs no emulation")
    allocate_strided = compilation._allocate_strided

    def allocate_unobserved(*args):  # As on a GPU, where Inductor's allocations bypass the dispatcher.
        with reentrancy_guard:
            return allocate_strided(*args)

    monkeypatch.setattr(compilation, "_allocate_strided", allocate_unobserved)
    return request.getfixturevalue(request.param)


def project(x, weight):
    return torch.log(x) @ weight


def compile_function(function, *inputs):
    """Return a function that calls the compiled `function` with its arguments, or else with `inputs`."""
    compiled = torch.compile(function, fullgraph=True, options={"compile_threads": 1, "deterministic": True})
    return lambda *arguments: compiled(*arguments or inputs)


def create_inputs():
    return torch.rand(8, 16, device="cuda") + 1, torch.rand(16, 4, device="cuda")


@contextlib.contextmanager
def count_calls(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as function:
        yield function


@triton.jit
def fill(out, COUNT: tl.constexpr):
    tl.store(out + tl.arange(0, COUNT), 1.0)


def double(x, out):
    out.copy_(2 * x)


def test_a_repeated_call_reads_no_argument_and_observes_no_operation(device_checker):
    with device_checker.check_clean() as report:
        (x, weight), out = create_inputs(), torch.zeros(8, 16, device="cuda")
        run_double, run_project, observations = (
            compile_function(double, x, out),
            compile_function(project, x, weight),
            [],
        )
        for _ in range(WARMUP_CALLS + 2):
            x += 1
            with (
                count_calls(LaunchReader, "read_launch") as read,
                count_calls(LaunchTracker, "after_operation") as after,
            ):
                run_double()
                has_read, product = read.called, run_project()
            observations.append((has_read, after.called))
            torch.testing.assert_close((out, product), (2 * x, project(x, weight)))
    assert observations == [(True, True)] * WARMUP_CALLS + [(False, False)] * 2
    assert report.launches == 2 * (WARMUP_CALLS + 2)


def test_launch_parameters_are_cached_once_a_launch_repeats(device_checker):
    with device_checker.check_clean():
        x, out, is_prepared = create_inputs()[0], torch.zeros(8, 16, device="cuda"), []
        run = compile_function(double, x, out)
        for _ in range(WARMUP_CALLS + 2):
            with count_calls(checker, "prepare_launch") as prepare:
                run()
            is_prepared.append(prepare.called)
    assert is_prepared == [True] * 2 + [False] * WARMUP_CALLS


def take_logarithm(x, out):
    out.copy_(torch.log(x))


def test_a_finding_of_a_repeated_call_names_its_launch(device_checker):
    with device_checker.check() as report:
        x, out = create_inputs()[0], torch.zeros(8, 16, device="cuda")
        run = compile_function(take_logarithm, x, out)
        for index in range(WARMUP_CALLS + 2):
            x[2, 3] = -1 if index == WARMUP_CALLS else 1
            run()
            line = inspect.currentframe().f_lineno - 1
    ((finding,), (launch,)) = report.findings, report.findings[0].launches
    assert (finding.kind, launch.number) == ("nan-origin", WARMUP_CALLS + 1)
    assert line in [frame.line for frame in launch.stack]


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("target", ["kernel input", "product input", "output"])
def test_a_repeated_call_races_with_later_work_on_its_own_tensors(device_checker, target, waits):
    with device_checker.check() as report:
        side_stream, input_sets = torch.cuda.Stream(), [create_inputs() for _ in range(WARMUP_CALLS + 1)]
        run, outputs = compile_function(project), []
        for x, weight in input_sets:
            torch.cuda.synchronize()
            with count_calls(LaunchTracker, "after_operation") as after:
                outputs.append(run(x, weight))
        assert not after.called
        if waits:
            side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            if target == "kernel input":
                x.fill_(1)
            else:
                fill[(1,)](weight if target == "product input" else outputs[-1], 32)
        torch.cuda.synchronize()
    assert ([finding.kind for finding in report.findings], report.unchecked) == ([] if waits else ["stream-race"], [])


def project_twice(x, weight):
    return torch.log(x @ weight @ weight.T)


@pytest.mark.parametrize("waits", [False, True])
def test_possible_reuse_of_an_intermediate_that_no_kernel_accesses_is_unchecked(device_checker, waits):
    with device_checker.check() as report:
        side_stream, run = torch.cuda.Stream(), compile_function(project_twice, *create_inputs())
        for _ in range(WARMUP_CALLS + 1):
            torch.cuda.synchronize()
            with count_calls(LaunchTracker, "after_operation") as after:
                result = run()
        assert not after.called
        out = torch.empty(8, 4, device="cuda")
        if waits:
            side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            fill[(1,)](out, 32)
        torch.cuda.synchronize()
        del result
    assert ["may reuse memory that torch.mm" in item.reason for item in report.unchecked] == ([] if waits else [True])


@pytest.mark.parametrize("target", ["kernel input", "product input"])
def test_a_repeated_call_that_raises_is_compared_with_later_work(device_checker, target):
    with device_checker.check() as report:
        side_stream, (x, weight) = torch.cuda.Stream(), create_inputs()
        run = compile_function(project, x, weight)
        for product in [torch.mm] * WARMUP_CALLS + [mock.Mock(side_effect=MemoryError)]:
            torch.cuda.synchronize()
            with mock.patch.object(extern_kernels, "mm", product), contextlib.suppress(MemoryError):
                run()
        with torch.cuda.stream(side_stream):
            fill[(1,)](x if target == "kernel input" else weight, 32)
        torch.cuda.synchronize()
    expected = (["stream-race"], 0) if target == "kernel input" else ([], 1)  # The product may not have started.
    assert ([finding.kind for finding in report.findings], len(report.unchecked)) == expected


def test_a_repeated_call_that_overwrites_a_saved_tensor_is_reported(device_checker):
    with device_checker.check() as report:
        x, weight = create_inputs()[0], torch.ones(8, 16, device="cuda", requires_grad=True)
        run = compile_function(double, x, weight.data)  # That alias has a version counter of its own.
        for index in range(WARMUP_CALLS + 2):
            loss = weight.square().sum() if index > WARMUP_CALLS else None
            with count_calls(LaunchTracker, "record_deferred_work") as record:
                run()
        loss.backward()
    assert (record.call_count, [finding.kind for finding in report.findings]) == (1, ["saved-tensor-overwrite"])


def test_a_repeated_call_that_overwrites_a_shared_gradient_is_reported(device_checker):
    run = compile_function(lambda gradient: gradient.mul_(2))

    class ScaleGradient(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.clone()

        @staticmethod
        def backward(_, gradient):
            return run(gradient)

    with device_checker.check() as report:
        x, memory = create_inputs()[0].requires_grad_(), torch.ones(8, 16, device="cuda")
        for index in range(WARMUP_CALLS + 2):
            branch, gradient = x * 3, torch.from_dlpack(memory)  # A new storage at the same address.
            result = ScaleGradient.apply(x)
            with count_calls(LaunchTracker, "record_deferred_work") as record:
                torch.autograd.grad(result + branch if index > WARMUP_CALLS else result, x, gradient)
    assert (record.call_count, [finding.kind for finding in report.findings]) == (1, ["saved-tensor-overwrite"])


def test_a_repeated_compiled_backward_that_overwrites_a_saved_tensor_is_reported(device_checker):
    class CountSteps(torch.autograd.Function):
        @staticmethod
        def forward(context, x, step_counts):
            context.save_for_backward(step_counts)
            return 2 * x

        @staticmethod
        def backward(context, gradient):
            context.saved_tensors[0].add_(1)
            return 2 * gradient, None

    with device_checker.check() as report:
        x, gradient = create_inputs()[0].requires_grad_(), torch.ones(8, 16, device="cuda")
        step_counts = torch.ones(16, device="cuda")
        run = compile_function(lambda x, counts: CountSteps.apply(x.sin(), counts), x, step_counts)
        for index in range(WARMUP_CALLS + 3):
            branch = x * step_counts.data if index == WARMUP_CALLS + 2 else None
            result = run()
            with count_calls(LaunchTracker, "record_deferred_work") as record:
                torch.autograd.grad(result, x, gradient)
        torch.autograd.grad(branch, x, gradient)
    assert (record.call_count, [finding.kind for finding in report.findings]) == (1, ["saved-tensor-overwrite"])


def test_a_call_is_observed_while_another_stream_has_unordered_work(device_checker):
    with device_checker.check() as report:
        side_stream, (x, weight) = torch.cuda.Stream(), create_inputs()
        run = compile_function(project, x, weight)
        for index in range(WARMUP_CALLS + 1):
            torch.cuda.synchronize()
            if index == WARMUP_CALLS:
                with torch.cuda.stream(side_stream):
                    fill[(1,)](weight, 64)
            run()
    assert [finding.kind for finding in report.findings] == ["stream-race"]


def test_an_input_with_unwritten_elements_is_reported(device_checker):
    with device_checker.check() as report:
        x, out = create_inputs()[0], torch.zeros(8, 16, device="cuda")
        run = compile_function(double)
        for index in range(WARMUP_CALLS + 1):
            source = torch.empty(8, 16, device="cuda")
            source.copy_(x) if index < WARMUP_CALLS else None
            run(source, out)
    assert [finding.kind for finding in report.findings] == ["uninitialized-read"]


@torch.library.custom_op("repeated_calls_test::fill_part", mutates_args=())
def fill_part(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    fill[(1,)](out, fill_part.element_count)
    return out


fill_part.register_fake(torch.empty_like)


def test_a_graph_with_a_custom_operator_is_always_observed(device_checker):
    with device_checker.check() as report:
        run = compile_function(lambda x: fill_part(x) + 1, create_inputs()[0])
        for index in range(WARMUP_CALLS + 1):
            fill_part.element_count = 128 if index < WARMUP_CALLS else 64
            run()
    assert [finding.kind for finding in report.findings] == ["uninitialized-read"]


def test_gradients_of_repeated_calls_are_right(device_checker):
    def compute_loss(x, weight):
        return torch.tanh(x @ weight).square().sum()

    with device_checker.check_clean():
        x, weight = (tensor.requires_grad_() for tensor in create_inputs())
        run = compile_function(compute_loss, x, weight)
        for _ in range(WARMUP_CALLS + 3):
            with torch.no_grad():
                weight -= 0.1
            with count_calls(LaunchTracker, "record_deferred_work") as record:
                gradients = torch.autograd.grad(run(), (x, weight))
            torch.testing.assert_close(gradients, torch.autograd.grad(compute_loss(x, weight), (x, weight)))
    assert record.call_count == 2
