"""Integer offsets that overflow, or are predicted to on larger tensors. See harness.py for the fault markers."""

import json

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.findings.report import Report
from tritonkit.compiler.findings.text import render_report
from tritonkit.compiler.gsan.diagnostics import Diagnoser
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.options import Options
from tritonkit.tests.faults.harness import assert_named_fault, find_marked_lines
from tritonkit.tests.support.capturing import capture_launch

KIND = "offset-overflow"


@triton.jit
def gather_rows(table, rows, out, stride, base_offset, FAULT: tl.constexpr):
    row = tl.load(rows + tl.program_id(0))
    if FAULT != "narrow":
        row = row.to(tl.int64)
    start = row * stride  # narrow
    j = tl.arange(0, 64)
    tl.store(out + tl.program_id(0) * 64 + j, tl.load(table + (start.to(tl.int64) - base_offset) + j))  # narrow


@pytest.mark.parametrize("fault", ["", "narrow"])
def test_overflow_to_an_address_outside_the_tensor(backend, fault):
    first = 2**25 - 2
    rows = backend.tensor(range(first, first + 4), torch.int32)
    with backend.check() as report:
        gather_rows[(4,)](backend.randn(4, 64), rows, backend.zeros(4, 64), 64, first * 64, fault)
    assert_named_fault(report, fault, KIND, gather_rows)


def test_out_of_bounds_index_is_not_an_overflow(backend):
    with backend.check() as report:
        gather_rows[(2,)](
            backend.randn(4, 64), backend.tensor([0, -1], torch.int32), backend.zeros(2, 64), 64, 0, "narrow"
        )
    assert [finding.kind for finding in report.findings] == ["out-of-bounds"]


@pytest.mark.parametrize(("row", "overflows"), [(2**25 - 1, False), (2**25, True), (2**26 + 1, True)])
def test_overflow_to_an_address_inside_a_large_tensor(backend, row, overflows):
    table = torch.empty(2**26 + 2, 64, dtype=torch.int8, device=backend.device)
    table[row] = 7
    out = backend.zeros(64, dtype=torch.int8)
    with backend.check() as report:
        gather_rows[(1,)](table, backend.tensor([row], torch.int32), out, 64, 0, "narrow")
    assert_named_fault(report, "narrow" * overflows, KIND, gather_rows)
    assert overflows or (out == 7).all()


@triton.jit
def load_strided(x, out, step, step_count, FAULT: tl.constexpr):
    offsets = tl.arange(0, 128) if FAULT == "loop-carried" else tl.arange(0, 128).to(tl.int64)
    for i in range(step_count):
        tl.store(out + i * 128 + tl.arange(0, 128), tl.load(x + offsets, i % 4 == 0, 0))  # loop-carried
        offsets += step  # loop-carried


@pytest.mark.parametrize("fault", ["", "loop-carried"])
def test_loop_carried_offset(backend, fault):
    x = torch.empty(2**32 + 128, dtype=torch.int8, device=backend.device)
    with backend.check() as report:
        load_strided[(1,)](x, backend.zeros(5, 128, dtype=torch.int8), 2**30, 5, fault)
    assert_named_fault(report, fault, KIND, load_strided)


@triton.jit
def load_through_table(table, out, row, stride):
    base = tl.load(table).to(tl.pointer_type(tl.int8))
    tl.store(out, tl.load(base + row * stride))  # loaded pointer


def test_offset_from_a_loaded_pointer(cpu):
    with cpu.check() as report:
        load_through_table[(1,)](cpu.tensor([2**32]), cpu.zeros(1), 2, 2**30)
    assert_named_fault(report, "loaded pointer", KIND, load_through_table)


def test_overflow_from_a_loaded_pointer_into_an_allocation(backend):
    target = backend.zeros(8, dtype=torch.int8)
    with backend.check() as report:
        load_through_table[(1,)](backend.tensor([target.data_ptr()]), backend.zeros(1), 2**16, 2**16)
    assert_named_fault(report, "loaded pointer", KIND, load_through_table)


@triton.jit
def gather_narrow(x, indices, out, WIDTH: tl.constexpr):
    start = tl.load(indices + tl.arange(0, 2)) * WIDTH  # narrow
    tl.store(out + tl.arange(0, 2), tl.load(x + start))  # narrow


@pytest.mark.parametrize(
    ("dtype", "index", "width", "overflows"),
    [
        (torch.int16, 63, 512, False),
        (torch.int16, 130, 512, True),
        (torch.int8, 33, 8, True),
        (torch.uint8, 31, 8, False),
        (torch.uint8, 200, 2, True),
        (torch.uint16, 40_000, 2, True),
    ],
)
def test_arithmetic_of_8_and_16_bits(backend, dtype, index, width, overflows):
    x, out = backend.randn(1 << 17), backend.zeros(2)
    with backend.check() as report:
        gather_narrow[(1,)](x, backend.tensor([1, index]).to(dtype), out, width)
    assert_named_fault(report, "narrow" * overflows, KIND, gather_narrow)
    assert all(finding.message.startswith(f"{8 * dtype.itemsize}-bit") for finding in report.findings)
    assert overflows or out[1] == x[index * width]


@triton.jit
def look_up_bytes(table, words, out):
    i = tl.arange(0, 128)
    word = tl.load(words + i)
    fields = tl.load(table + word.to(tl.uint8)) + tl.load(table + 128 + (word >> 8).to(tl.int8))
    tl.store(out + i, fields + tl.load(table + (i * 7).to(tl.uint8)))


def test_casts_that_unpack_bytes_are_not_overflows(backend):
    with backend.check_clean():
        look_up_bytes[(1,)](backend.zeros(256), backend.randint(0, 1 << 30, 128), backend.zeros(128))


@triton.jit
def load_with_benign_overflow(x, keys, out, large_offset):
    j = tl.arange(0, 128)
    bucket = (tl.load(keys + j) * 1640531527) & 1023
    tl.store(out + j, tl.load(x + bucket) + tl.load(x + ((j + large_offset) * 2 - large_offset * 2)))


@pytest.mark.parametrize("size", [1024, 2**32])
def test_hashes_and_overflows_that_cancel_are_not_reported(backend, size):
    x = torch.empty(size, dtype=torch.int8, device=backend.device)
    with backend.check_clean():
        load_with_benign_overflow[(1,)](
            x, backend.randint(0, 1 << 30, 128), backend.zeros(128, dtype=torch.int8), 2**31 - 1
        )


@triton.jit
def scale_rows(x, stride, USE_INT64: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) if USE_INT64 else tl.program_id(0)
    pointers = x + row * stride + tl.arange(0, 64)  # predicted
    tl.store(pointers, tl.load(pointers) * 2)


@pytest.mark.parametrize("use_int64", [False, True])
def test_prediction(backend, use_int64):
    with backend.check(predict_overflow=True) as report:
        for row_count in (1, 100, 200):
            scale_rows[(row_count,)](backend.randn(row_count, 64, dtype=torch.half), 64, use_int64)
    assert [(finding.kind, finding.severity, finding.count) for finding in report.findings] == [
        (KIND, "warning", 1)
    ] * (not use_int64)
    for finding in report.findings:
        assert {finding.accesses[0].line} == find_marked_lines(scale_rows, fault="predicted")
        assert finding.message == "a 32-bit offset wraps when x has about 2.1 billion elements (4.3 GB)"


@triton.jit
def clear_next_block(x, n):
    offsets = (tl.program_id(0) + 2).to(tl.int64) * 64 + tl.arange(0, 64)
    tl.store(x + offsets, 0, offsets < n)


def test_widened_block_index_in_a_small_tensor_has_no_prediction(backend):
    with backend.check(predict_overflow=True) as report:
        clear_next_block[(1,)](backend.zeros(8), 8)
    assert report.findings == []


def test_predictions_are_grouped_and_precede_errors(cpu):
    with cpu.check(predict_overflow=True) as report:
        scale_rows[(9,)](cpu.randn(8, 64), 64, False)
        gather_rows[(2,)](cpu.randn(4, 64), cpu.tensor([0, 3], torch.int32), cpu.zeros(2, 64), 64, 0, "narrow")
    header, first, second, _, _, error, *_ = render_report(report, show_predictions=True).splitlines()
    assert header.startswith("warning: offset-overflow in 2 kernels")
    assert (first.split(",")[0], second.split(",")[0], error[:6]) == ("  scale_rows", "  gather_rows", "error:")


@pytest.mark.parametrize(("row_count", "is_listed"), [(16, False), (1 << 15, True)])
def test_only_predictions_with_a_small_growth_factor_are_listed_by_default(row_count, is_listed):
    launch = capture_launch(lambda: scale_rows[(row_count,)](torch.zeros(row_count, 64), 64, False))
    report = Report()
    for finding in Diagnoser(LaunchInfo.from_launch(launch, Options())).predict_overflows():
        report.add(finding)
    assert [finding["growth_factor"] for finding in json.loads(report.to_json())["findings"]] == [2**25 / row_count]
    assert ("overflow_test.py" in render_report(report), "--show-predictions" in render_report(report)) == (
        is_listed,
        not is_listed,
    )
    assert ("--other lists" in render_report(report, predictions_option="--other")) != is_listed


@triton.jit
def add_bias(x, bias, out, x_stride, out_stride, USE_INT64: tl.constexpr):
    column = tl.program_id(1) * 32 + tl.arange(0, 32)
    row = tl.program_id(0).to(tl.int64) if USE_INT64 else tl.program_id(0)
    values = tl.load(bias + column) + tl.load(x + row * x_stride + column)  # predicted
    tl.store(out + row * out_stride + column, values)  # predicted


@pytest.mark.parametrize("row_count", [2, 32])
@pytest.mark.parametrize("use_int64", [False, True])
def test_each_expression_of_a_large_tensor_is_predicted(cpu, use_int64, row_count):
    x = cpu.zeros(row_count, 64)
    with cpu.check(predict_overflow=True) as report:
        add_bias[(row_count, 2)](x, cpu.zeros(64), x.clone(), 64, 64, use_int64)
    lines = {finding.accesses[0].line for finding in report.findings}
    assert lines == set() if use_int64 else lines >= find_marked_lines(add_bias, fault="predicted")
    assert "bias" not in {finding.accesses[0].argument for finding in report.findings}
