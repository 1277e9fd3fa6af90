"""Races between streams, which are emulated without a GPU, and under programmatic dependent launch."""

import functools

import pytest
import torch
import triton
import triton.language as tl

import tritonkit
from tritonkit.tests.faults.harness import assert_named_fault

KIND, N = "stream-race", 4096


@triton.jit
def produce_buffer(out, offset, stride):
    tl.extra.cuda.gdc_launch_dependents()
    tl.store(out + offset + (tl.program_id(0) * 1024 + tl.arange(0, 1024)) * stride, 1.0)  # race


@triton.jit
def consume_buffer(x, weights, out, FAULT: tl.constexpr):
    j = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    w = tl.load(weights + j)
    if FAULT != "race":
        tl.extra.cuda.gdc_wait()
    tl.store(out + j, tl.load(x + j) * w)  # race


@pytest.mark.parametrize(
    ("fault", "is_dependent", "synchronizes", "has_race"),
    [("", True, False, False), ("race", True, False, True), ("race", False, False, False), ("race", True, True, False)],
)
def test_a_load_before_gdc_wait(backend, fault, is_dependent, synchronizes, has_race):
    with backend.check() as report:
        x, weights, out = backend.zeros(N), backend.randn(N), backend.zeros(N)
        produce_buffer[(4,)](x, 0, 1)
        if synchronizes:
            torch.cuda.synchronize()
        consume_buffer[(4,)](x, weights, out, fault, launch_pdl=is_dependent)
    assert_named_fault(report, "race" * has_race, KIND, produce_buffer, consume_buffer)


@pytest.mark.parametrize(("producer", "has_race"), [("cast", True), ("copy", False), ("unrelated", False)])
def test_a_dependent_launch_after_a_torch_operation(backend, producer, has_race):
    with backend.check() as report:
        x, out, fp16_values = backend.zeros(N), backend.zeros(N), backend.randn(N, dtype=torch.half)
        weights = x.clone() if producer == "copy" else fp16_values.float()
        if producer == "unrelated":
            fp16_values.neg_()
        consume_buffer[(4,)](x, weights, out, "", launch_pdl=True)
    assert [(finding.kind, finding.accesses[0].op) for finding in report.findings] == [
        (KIND, "torch._to_copy")
    ] * has_race


@triton.jit
def wait_for_predecessor(out, TRIGGERS_EARLY: tl.constexpr):
    if TRIGGERS_EARLY:
        tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    tl.store(out + tl.program_id(0), 1.0)


@pytest.mark.parametrize("triggers_early", [False, True])
def test_dependent_launch_overlaps_work_that_its_predecessor_has_not_waited_for(backend, triggers_early):
    with backend.check() as report:
        x, weights, out, other = (backend.zeros(N) for _ in range(4))
        produce_buffer[(4,)](weights, 0, 1)
        wait_for_predecessor[(1,)](other, triggers_early, launch_pdl=True)
        consume_buffer[(4,)](x, weights, out, "", launch_pdl=True)
    assert [finding.kind for finding in report.findings] == [KIND] * triggers_early


@triton.jit
def wait_in_one_program(x, out):
    if tl.program_id(0) == 0:
        tl.extra.cuda.gdc_wait()
    j = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + j, tl.load(x + j))


def test_conditional_gdc_wait_is_unchecked(backend):
    with backend.check() as report:
        x, out = backend.zeros(N), backend.zeros(N)
        produce_buffer[(4,)](x, 0, 1)
        wait_in_one_program[(4,)](x, out, launch_pdl=True)
    assert ["may touch the same bytes" in entry.reason for entry in report.unchecked] == [True]


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [False, True])
def test_a_custom_operator_on_another_stream_is_unchecked(gpu, waits):
    def increment_without_dispatch(x):
        with torch._C._DisableTorchDispatch():  # As in an extension's own CUDA kernel, no operation is observed.
            x.add_(1)

    increment = torch.library.custom_op(
        f"tritonkit_test::increment_{waits}",
        increment_without_dispatch,
        mutates_args=["x"],
        schema="(Tensor(a!) x) -> ()",
    )
    x, side_stream = gpu.zeros(N), torch.cuda.Stream()
    torch.cuda.synchronize()
    with gpu.check() as report:
        with torch.cuda.stream(side_stream):
            increment(x)
        if waits:
            _wait_for_event(side_stream)
        produce_buffer[(4,)](x, 0, 1)
    assert (report.findings, len(report.unchecked)) == ([], int(not waits))


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda(request):
    """A backend on which a script can use CUDA streams."""
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("streams are emulated only without a GPU")
    return request.getfixturevalue(request.param)


def _wait_for_event(side_stream):
    torch.cuda.current_stream().wait_event(side_stream.record_event())


def _wait_through_third_stream(side_stream):
    third_stream = torch.cuda.Stream()
    third_stream.wait_stream(side_stream)
    torch.cuda.current_stream().wait_stream(third_stream)


def _poll_event(side_stream):
    event = side_stream.record_event()
    while not event.query():
        pass


def _read_back(read, side_stream):
    with torch.cuda.stream(side_stream):
        read(torch.ones(1, device="cuda"))


ORDERINGS = {
    "wait_stream": lambda side_stream: torch.cuda.current_stream().wait_stream(side_stream),
    "event": _wait_for_event,
    "third stream": _wait_through_third_stream,
    "polling": _poll_event,
    "item": functools.partial(_read_back, lambda x: x.item()),
    "float": functools.partial(_read_back, float),
    "equal": functools.partial(_read_back, lambda x: torch.equal(x, x + 1)),
    "copy to the host": functools.partial(_read_back, lambda x: torch.zeros(1).copy_(x)),
    "stream": lambda side_stream: side_stream.synchronize(),
    "device": lambda _: torch.cuda.synchronize(),
    "none": lambda _: None,
    "reversed": lambda side_stream: side_stream.wait_stream(torch.cuda.current_stream()),
}


@pytest.mark.parametrize("ordering", ORDERINGS)
def test_launches_on_two_streams(cuda, ordering):
    with cuda.check() as report:
        x, weights, out = (torch.zeros(N, device="cuda") for _ in range(3))
        side_stream = torch.cuda.Stream()
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            produce_buffer[(4,)](x, 0, 1)
        assert report.errors == []  # The checker's own synchronization adds no ordering.
        ORDERINGS[ordering](side_stream)
        consume_buffer[(4,)](x, weights, out, "")
    assert_named_fault(report, "race" * (ordering in ("none", "reversed")), KIND, produce_buffer, consume_buffer)


@pytest.mark.parametrize(
    ("waits_before", "waits_after", "ops"), [(1, 1, []), (0, 1, ["torch.zeros"]), (1, 0, ["torch.sum"])]
)
def test_torch_operations_on_another_stream(cuda, waits_before, waits_after, ops):
    with cuda.check() as report:
        x = torch.zeros(N, device="cuda")
        side_stream, main_stream = torch.cuda.Stream(), torch.cuda.current_stream()
        if waits_before:
            side_stream.wait_stream(main_stream)
        with torch.cuda.stream(side_stream):
            produce_buffer[(4,)](x, 0, 1)
        if waits_after:
            main_stream.wait_stream(side_stream)
        x.sum()
    torch_accesses = [access for finding in report.findings for access in finding.accesses if access.op != "store"]
    assert [(access.op, access.file) for access in torch_accesses] == [(op, __file__) for op in ops]


@pytest.mark.gpu
def test_a_new_tensor_may_first_be_used_on_another_stream(gpu):
    matrix, product = gpu.randn(2, 4096, 4096)
    with gpu.check_clean():
        produce_buffer[(4,)](gpu.zeros(N), 0, 1)
        torch.cuda.synchronize()
        for _ in range(20):
            torch.mm(matrix, matrix, out=product)
        x = torch.empty(N, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            produce_buffer[(4,)](x, 0, 1)
        torch.cuda.synchronize()
    assert (x == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("mitigation", ["", "record_stream", "wait"])
def test_memory_that_is_freed_while_another_stream_uses_it(gpu, mitigation):
    with gpu.check() as report:
        x, side_stream, main_stream = (
            torch.zeros(7 << 20, device="cuda"),
            torch.cuda.Stream(),
            torch.cuda.current_stream(),
        )
        side_stream.wait_stream(main_stream)
        with torch.cuda.stream(side_stream):
            produce_buffer[(4,)](x, 0, 1)
        side_stream.synchronize() if mitigation == "wait" else x.record_stream(side_stream) if mitigation else None
        address = x.data_ptr()
        del x
        is_reused = torch.ones(7 << 20, device="cuda").data_ptr() == address
    assert is_reused or mitigation
    assert ["record_stream" in finding.message for finding in report.findings] == [True] * (not mitigation)


class ConsumeFunction(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        consume_buffer[(4,)](x, x, out := torch.empty_like(x), "")
        return out

    @staticmethod
    def backward(_, gradient):
        return ConsumeFunction.forward(None, gradient.contiguous())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the emulated device")
@pytest.mark.parametrize("is_forward_on_side_stream", [False, True])
def test_emulated_backward_is_unchecked_only_if_its_forward_may_have_used_a_side_stream(is_forward_on_side_stream):
    with tritonkit.check(quiet=True) as report:
        x, side_stream = torch.ones(N, device="cuda", requires_grad=True), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(side_stream):
            y = ConsumeFunction.apply(x) if is_forward_on_side_stream else x.detach().clone().requires_grad_()
        torch.cuda.synchronize()
        ConsumeFunction.apply(y * 2).sum().backward()
    assert any("backward pass" in item.reason for item in report.unchecked) == is_forward_on_side_stream


@pytest.mark.gpu
def test_autograd_synchronizes_its_streams(gpu):
    with gpu.check_clean() as report:
        x, side_stream = gpu.randn(N).requires_grad_(), torch.cuda.Stream()
        y = x * 2
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            y = ConsumeFunction.apply(y)
        torch.cuda.current_stream().wait_stream(side_stream)
        (y * y).sum().backward()
    assert report.launches == 2
