"""Accesses in the gaps and padding of strided views, and through resized storage. See harness.py for the markers."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonkit.compiler.gsan.options import Options
from tritonkit.tests.faults.harness import assert_named_fault
from tritonkit.tests.support.backends import instrument_launch
from tritonkit.tests.support.capturing import capture_launch

KIND = "out-of-bounds"


def get_severities(report):
    assert report.unchecked == []
    return [(finding.kind, finding.severity) for finding in report.findings]


@triton.jit
def sum_rows(x, out, batch_stride, row_stride, width, BLOCK: tl.constexpr):
    batch, row, columns = tl.program_id(1), tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + batch * batch_stride + row * row_stride + columns, columns < width, 0)  # gap
    tl.store(out + batch * tl.num_programs(0) + row, tl.sum(values))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
@pytest.mark.parametrize(
    ("strides", "width", "out_of_bounds_count"),
    [((800, 80), 64, 0), ((800, 80), 65, 24), ((800, 64), 64, 3 * 96), ((640, 80), 64, 4 * 64)],
    ids=["exact", "wide rows", "dense rows", "dense batches"],
)
def test_loads_from_a_view_with_two_levels_of_gaps(backend, dtype, strides, width, out_of_bounds_count):
    x, out = backend.randint(0, 2, 3, 10, 80, dtype=dtype)[:, :8, :64], backend.zeros(3, 8)
    with backend.check() as report:
        sum_rows[(8, 3)](x, out, *strides, width, 128)
    assert_named_fault(report, "gap" * bool(out_of_bounds_count), KIND, sum_rows)
    assert sum(finding.count for finding in report.errors) == out_of_bounds_count
    assert out_of_bounds_count or torch.equal(out, x.float().sum(2))


def test_message_names_the_strides_of_an_expanded_tensor(backend):
    with backend.check() as report:
        sum_rows[(2, 1)](backend.zeros(1, 64).expand(2, 64), backend.zeros(2), 0, 64, 64, 64)
    (finding,) = report.errors
    assert "strides [0, 1]: use its strides, or call .contiguous()" in finding.message


def test_message_names_the_strides_and_the_fix(backend):
    with backend.check() as report:
        sum_rows[(2, 1)](backend.zeros(2, 80)[:, :64], backend.zeros(2), 0, 64, 64, 64)
    (finding,) = report.errors
    assert "shape [2, 64] and strides [80, 1]" in finding.message
    assert ".contiguous()" in finding.message
    assert finding.accesses[0].index[0] == 0 and 64 <= finding.accesses[0].index[1] < 80


@triton.jit
def sum_rows_in_loop(x, out, row_stride, width, BLOCK: tl.constexpr):
    rows, columns = tl.program_id(0) * 16 + tl.arange(0, 16), tl.arange(0, BLOCK)
    pointers, total = x + rows[:, None] * row_stride + columns[None, :], tl.zeros((16, BLOCK), tl.float32)
    for _ in range(0, width, BLOCK):
        total += tl.load(pointers)
        pointers += BLOCK
    tl.store(out + rows, tl.sum(total, 1))


@pytest.mark.parametrize(("width", "is_proven"), [(128, True), (160, False)])
def test_a_launch_that_respects_the_strides_needs_no_probe(width, is_proven):
    x, out = torch.zeros(65, 384)[:64, 128:256], torch.zeros(64)
    row_launch = capture_launch(lambda: sum_rows[(48, 1)](x, out, 0, 384, width, 256))
    loop_launch = capture_launch(lambda: sum_rows_in_loop[(3,)](x, out, 384, width, 32))
    for launch in (row_launch, loop_launch):
        assert (0 in instrument_launch(launch, Options())[1].in_bounds_sites) is is_proven


def test_interleaved_dimensions_are_unchecked(backend):
    with backend.check() as report:
        sum_rows[(1, 1)](backend.zeros(64).as_strided((3, 3), (3, 2)), backend.zeros(1), 0, 0, 1, 16)
    assert ["interleave" in item.reason for item in report.unchecked] == [True]


@triton.jit
def write_rows(out, row_stride, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0) * row_stride + tl.arange(0, BLOCK), tl.program_id(0))


@pytest.mark.parametrize(
    ("get_other_tensor", "severity"),
    [
        (lambda view: None, "warning"),
        (lambda view: view[1:].T, "warning"),
        (lambda view: view._base, "error"),
        (lambda view: view._base[:, 100:], "error"),
    ],
    ids=["no other tensor", "narrower view", "parent", "sibling"],
)
def test_store_to_padding_is_an_error_if_another_tensor_covers_it(backend, get_other_tensor, severity):
    with backend.check() as report:
        out = torch.zeros(3, 128, device=backend.device)[:, :99]
        other = get_other_tensor(out)
        write_rows[(3,)](out, 128, 128)
        del other
    assert get_severities(report) == [(KIND, severity)]
    assert (report.findings[0].count, out[:, 98].tolist()) == (3 * 29, [0, 1, 2])


def test_private_padding_does_not_hide_a_later_launch_or_a_store_past_the_storage(backend):
    with backend.check() as report:
        write_rows[(3,)](torch.zeros(3, 128, device=backend.device)[:, :99], 128, 128)
        parent = torch.zeros(3, 128, device=backend.device)
        write_rows[(3,)](parent[:, :99], 128, 128)
    assert get_severities(report) == [(KIND, "error"), (KIND, "warning")]
    with backend.check() as report:
        write_rows[(4,)](torch.zeros(3, 128, device=backend.device)[:, :99], 128, 128)
    assert get_severities(report) == [(KIND, "error"), (KIND, "warning")]


def test_reads_of_private_padding_and_tails_of_contiguous_slices_are_errors(backend):
    with backend.check() as report:
        sum_rows[(3, 1)](torch.zeros(3, 128, device=backend.device)[:, :99], backend.zeros(3), 0, 128, 128, 128)
        write_rows[(1,)](torch.zeros(128, device=backend.device)[:99], 0, 128)
    assert get_severities(report) == [(KIND, "error")] * 2


@pytest.mark.parametrize("byte_count", [0, 512])
def test_storage_resized_below_its_tensor(backend, byte_count):
    out = backend.zeros(256)
    with backend.check(options=Options()) as report:
        write_rows[(4,)](out, 64, 64)
        out.untyped_storage().resize_(byte_count)
        write_rows[(4,)](out, 64, 64)
    (finding,) = report.errors
    assert (finding.count, f"a storage of only {byte_count} bytes" in finding.message) == (256 - byte_count // 4, True)


@triton.jit
def sum_tile(x, descriptor, out, width, IS_DEVICE_SIDE: tl.constexpr):
    if IS_DEVICE_SIDE:
        descriptor = tl.make_tensor_descriptor(x, [15, width], [64, 1], [16, 64])
    tl.store(out, tl.sum(descriptor.load([0, 0])))  # gap


@pytest.mark.parametrize("is_device_side", [False, True])
@pytest.mark.parametrize("width", [41, 42, 64])
def test_a_descriptor_that_is_wider_than_its_view(backend, width, is_device_side):
    x = backend.zeros(16, 64)[:, :41]
    with backend.check() as report:
        sum_tile[(1,)](x, TensorDescriptor(x, [15, width], [64, 1], [16, 64]), backend.zeros(1), width, is_device_side)
    assert_named_fault(report, "gap" * (width > 41), KIND, sum_tile)
