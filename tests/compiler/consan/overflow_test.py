"""The proof does not cover a launch in which a stage index or a predicate wraps, so the replay finds its fault."""

import contextlib

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritonkit.compiler.consan.checker import check_launch, get_checker_future
from tritonkit.compiler.consan.options import Options
from tritonkit.compiler.errors import KernelFailed
from tritonkit.tests.support.capturing import capture_launch


@gluon.jit(do_not_specialize=["count"])
def fill_stages(out, starts, count, COUNTER: gl.constexpr):
    """The stage index is in range unless `position` wraps."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    buffers = gl.allocate_shared_memory(gl.int32, [3, 128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    buffers.index(0).store(gl.arange(0, 128, layout))
    position = gl.to_tensor(1).to(gl.int8 if COUNTER == "int8" else gl.int16 if COUNTER == "int16" else gl.int32)
    for i in range(count):
        if COUNTER == "int8":
            position += 1
        elif COUNTER == "int16":
            position += 256
        elif COUNTER == "truncation":
            position = i.to(gl.int8).to(gl.int32)
        elif COUNTER == "sum":
            position += 1 << 24
        elif COUNTER == "product":
            position = i * (1 << 24) + 1
        elif COUNTER == "geometric":
            position = position * 7 + 1
        elif COUNTER == "program id":
            position = gl.program_id(0) * (3 << 23)
        else:
            position = gl.maximum(gl.load(starts + i), 0) * (3 << 23)
        buffers.index(position.to(gl.int32) % 3).store(gl.arange(0, 128, layout))
    gl.store(out + gl.arange(0, 128, layout), buffers.index(0).load(layout))


def capture_stages(counter, count):
    out, starts = torch.zeros(128, dtype=torch.int32), torch.arange(count, dtype=torch.int32)
    return capture_launch(lambda: fill_stages[(count,)](out, starts, count, counter))


def collect_kinds(launch):
    findings = []
    with contextlib.suppress(KernelFailed):
        check_launch(launch, get_checker_future(launch.kernel, Options()), findings.append)
    return {finding.kind for finding in findings}


@pytest.mark.parametrize(
    "counter", ["int8", "int16", "truncation", "sum", "product", "geometric", "program id", "loaded value"]
)
def test_stage_index_that_wraps_is_reported(counter):
    assert collect_kinds(capture_stages(counter, 5)) == set()
    assert collect_kinds(capture_stages(counter, 140)) == {"out-of-bounds"}


@pytest.mark.parametrize("counter", ["sum", "product", "program id"])
def test_launch_that_cannot_overflow_is_still_proved(counter):
    launch = capture_stages(counter, 50)
    checker = get_checker_future(launch.kernel, Options()).result()
    assert checker.is_proved(launch, launch.kernel.signature.flatten_arguments(launch.args))


@gluon.jit
def read_if_positive(out, values, OPERATOR: gl.constexpr):

    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    buffer = gl.allocate_shared_memory(gl.int32, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    value = gl.load(values)
    position = value + 2000 if OPERATOR == "+" else value - gl.load(values + 1) if OPERATOR == "-" else value * 1000
    buffer.store(gl.arange(0, 128, layout))
    if position > 0:
        gl.store(out + gl.arange(0, 128, layout), buffer.load(layout))


@pytest.mark.parametrize("backend_name", ["cpu", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("operator", "+-*")
def test_loaded_value_is_unchecked_only_if_its_arithmetic_overflows(backend_name, dtype, operator, request):
    backend, limits = request.getfixturevalue(backend_name), torch.iinfo(dtype)
    largest = limits.max // 1000 if operator == "*" else limits.max - 2000
    for value, overflows in [(largest, False), (-largest, False), (largest + 1, True)]:
        with backend.check() as report:
            values = backend.tensor([value, -2000], dtype)
            read_if_positive[(1,)](backend.zeros(128, dtype=torch.int32), values, operator)
        assert (report.findings, ["overflowed at" in item.reason for item in report.unchecked]) == (
            [],
            [True] * overflows,
        )
