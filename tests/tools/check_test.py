"""`tritonkit.check()`, and scripts that use the `cuda` device on a machine that may have no GPU."""

import queue
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tritonkit
from tritonkit.compiler.consan import checker
from tritonkit.compiler.executor import executor
from tritonkit.compiler.gsan import sanitizer
from tritonkit.compiler.gsan.diagnostics import Diagnoser


@triton.jit
def double_vector(x, out, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i) * 2)


def test_findings_are_readable_in_the_block_and_printed_on_exit(capsys):
    with tritonkit.check() as report:
        x = torch.ones(7, device="cuda")
        double_vector[(1,)](x, torch.empty(8, device="cuda"), 8)
        assert len(report.errors) == 1
    assert "load of x[7]" in capsys.readouterr().err


def test_inner_check_reports_to_the_outer_too():
    with tritonkit.check(quiet=True) as outer:
        x = torch.ones(8, device="cuda")
        double_vector[(1,)](x, x, 8)
        with tritonkit.check(quiet=True) as inner:
            double_vector[(1,)](x, x[:7], 8)
        double_vector[(1,)](x, x, 8)
        assert x.tolist() == [8] * 8
    assert (inner.launches, outer.launches) == (1, 3)
    assert inner.findings == outer.findings != []


def test_device_transfers_copy_the_tensor():
    with tritonkit.check():
        host = torch.ones(8)
        for x in (host.cuda(), host.to("cuda:0"), host.to(device=torch.device("cuda"), dtype=torch.float32)):
            before = x.cpu()
            double_vector[(1,)](x, x, 8)
            assert (host.sum(), before.sum(), x.sum()) == (8, 8, 16)
            assert (x.is_cuda, (x + 1).device.type, before.is_cuda, host.is_cuda) == (True, "cuda", False, False)
            assert torch.empty(1, device=x.device).device == x.device


def test_common_cuda_calls():
    with tritonkit.check() as report:
        torch.cuda.manual_seed(0)
        x = torch.randn(8, device="cuda", generator=torch.Generator(device="cuda").manual_seed(1))
        with torch.cuda.device(x.device):
            assert triton.testing.do_bench(lambda: double_vector[(1,)](x, torch.empty_like(x), 8), warmup=1, rep=1) > 0
        torch.cuda.synchronize()
        assert torch.cuda.get_device_properties("cuda").multi_processor_count > 0
        with torch.device("cuda"):
            assert torch.zeros(1).is_cuda
    assert report.launches > 1


class DoubleFunction(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        assert x.is_cuda
        out = torch.empty(8, device="cuda")
        double_vector[(1,)](x.contiguous(), out, 8)
        return out

    @staticmethod
    def backward(context, gradient):
        return DoubleFunction.forward(context, gradient)


def test_modules_and_autograd():
    with tritonkit.check() as report:
        layer = torch.nn.Linear(3, 8).cuda().to("cuda", torch.float32)
        DoubleFunction.apply(layer(torch.ones(3, device="cuda"))).sum().backward()
        assert layer.bias.is_cuda
        assert layer.bias.grad.tolist() == [2] * 8
        torch.optim.AdamW(layer.parameters()).step()
    assert (report.launches, report.findings, report.unchecked) == (2, [], [])


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_launch_shows_progress_on_a_terminal(cpu, monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(executor, "PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(executor, "BATCH_ELEMENT_COUNT", 1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with cpu.check():
        double_vector[(3,)](cpu.zeros(8), cpu.zeros(8), 8)
    assert ("double_vector: program 2 of 3\r" in capsys.readouterr().err) is is_terminal


def test_generators_and_deterministic_fills_behave_as_without_a_check():
    with tritonkit.check():
        assert isinstance(torch.Generator(), torch.Generator)
        torch.use_deterministic_algorithms(True)
        try:
            assert torch.empty(4, device="cuda").isnan().all()
        finally:
            torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (sanitizer, "get_launch_reader"),
        (checker.KernelChecker, "check_launch"),
        (Diagnoser, "predict_overflows"),
    ],
)
def test_after_an_internal_error_the_launch_runs_once_and_is_unchecked(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    with tritonkit.check(quiet=True) as report:
        x = torch.ones(16, 32, device="cuda")
        double_tile[(1,)](TensorDescriptor.from_tensor(x, [16, 32]))
        assert x.unique().tolist() == [2]
    assert ["ZeroDivisionError" in item.reason for item in report.unchecked] == [True]


def test_an_internal_error_is_listed_when_the_original_launch_fails_too(monkeypatch):
    monkeypatch.setattr(sanitizer, "LaunchInfo", lambda *_: 1 / 0)
    with tritonkit.check(quiet=True) as report, pytest.raises(tritonkit.TritonkitError, match="outside every tensor"):
        double_vector[(1,)](torch.ones(1, device="cuda"), torch.ones(1, device="cuda"), 8)
    assert ["ZeroDivisionError" in item.reason for item in report.unchecked] == [True]


@triton.jit
def double_tile(descriptor):
    descriptor.store([0, 0], descriptor.load([0, 0]) * 2)


def test_launch_in_the_triton_interpreter_is_unchecked(monkeypatch):
    from triton.runtime.interpreter import GridExecutor

    monkeypatch.setattr(GridExecutor, "__call__", lambda *_: None)
    with tritonkit.check(quiet=True) as report:
        GridExecutor(double_vector.fn, double_vector.arg_names, (1,))()
    assert [(item.kernel, "interpreter" in item.reason) for item in report.unchecked] == [("double_vector", True)]


@pytest.mark.parametrize("uses_side_stream", [False, True])
def test_streams_on_the_executor_are_checked_if_emulated_and_listed_if_real(uses_side_stream):
    with tritonkit.check("sm_80", quiet=True) as report:
        x = torch.ones(8, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream() if uses_side_stream else torch.cuda.current_stream()):
            double_vector[(1,)](x, x, 8)
    actual = [*{finding.kind for finding in report.errors}, *(item.reason[:7] for item in report.unchecked)]
    assert actual == ["streams" if torch.cuda.is_available() else "stream-race"] * uses_side_stream


def test_write_to_memory_shared_between_processes_is_unchecked(cpu):
    shared = torch.ones(8).share_memory_()
    with cpu.check() as report:
        double_vector[(1,)](shared, torch.ones(8), 8)
        assert report.unchecked == []
        double_vector[(1,)](torch.ones(8), shared, 8)
    assert ["between processes" in item.reason for item in report.unchecked] == [True]


@pytest.mark.parametrize("tool", [tritonkit.check, pytest.param(tritonkit.profile, marks=pytest.mark.gpu)])
def test_torch_operators_that_are_overridden_with_triton_kernels(tool):
    def fill_with_kernel(tensor, value=0):
        double_vector[(1,)](torch.ones(8, device=tensor.device), torch.ones(8, device=tensor.device), 8)
        return tensor.copy_(torch.tensor(value, device="cpu"))

    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings(action="ignore"):
        library.impl("zero_", fill_with_kernel, "CUDA" if torch.cuda.is_available() else "CPU")
        with tool():
            assert torch.empty(8, device="cuda").zero_().tolist() == [0] * 8


@pytest.mark.parametrize("overridden_key", ["CPU", "CUDA"])
def test_an_overridden_operator_takes_a_number_for_a_tensor(overridden_key):
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings(action="ignore"):
        library.impl("sub.Tensor", lambda tensor, other: tensor.add(-other), overridden_key)
        with tritonkit.check(quiet=True):
            assert [(torch.ones(2, device=device) - 3).tolist() for device in ("cpu", "cuda")] == [[-2, -2]] * 2


@pytest.mark.parametrize("tool", [tritonkit.check, pytest.param(tritonkit.profile, marks=pytest.mark.gpu)])
def test_cuda_as_the_default_device(tool):
    with tool() as result, torch.device("cuda"):
        double_vector[(1,)](x := torch.ones(8), x, 8)
        assert x.tolist() == [2] * 8
        assert "double_vector" in result.table() if tool is tritonkit.profile else result.unchecked == []


def test_launch_from_a_preexisting_thread_is_checked_and_adds_an_unchecked_item():
    arguments = queue.SimpleQueue()
    thread = threading.Thread(target=lambda: double_vector[(1,)](*arguments.get()), daemon=True)
    thread.start()
    with tritonkit.check(quiet=True) as report:
        arguments.put((torch.ones(7, device="cuda"), torch.empty(8, device="cuda"), 8))
        thread.join()
    assert [finding.kind for finding in report.errors] == ["out-of-bounds"]
    assert ["started before the check" in item.reason for item in report.unchecked] == [True]


def test_launch_from_a_preexisting_thread_pool_is_fully_checked():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with tritonkit.check(quiet=True) as report:
            pool.submit(double_vector[(1,)], torch.ones(7, device="cuda"), torch.empty(8, device="cuda"), 8).result()
    assert [finding.kind for finding in report.errors] == ["out-of-bounds"]
    assert report.unchecked == []
