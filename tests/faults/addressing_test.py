"""Accesses that stay in their tensor, but reach the wrong element."""

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.tests.faults.harness import assert_named_fault


@triton.jit
def write_slot(cache, slots, layer, layer_stride):
    slot = tl.load(slots)  # fault
    tl.store(cache + layer * layer_stride + slot * 32 + tl.arange(0, 32), 1.0)  # fault


@pytest.mark.parametrize(("layer", "slot", "fault"), [(1, 7, ""), (1, -1, "fault"), (0, 8, "fault"), (2, -3, "fault")])
def test_a_slot_leaves_its_layer(backend, layer, slot, fault):
    cache = backend.zeros(3, 8, 32)
    with backend.check() as report:
        write_slot[(1,)](cache, backend.tensor([slot]), layer, cache.stride(0))
    assert_named_fault(report, fault, "index-out-of-range", write_slot)
    assert (
        not fault or f"the index {slot}, from slots, is outside its dimension of size 8" in report.findings[0].message
    )


def test_an_index_that_leaves_the_tensor_is_only_out_of_bounds(backend):
    with backend.check() as report:
        write_slot[(1,)](backend.zeros(3, 8, 32), backend.tensor([-1]), 0, 256)
    assert [finding.kind for finding in report.findings] == ["out-of-bounds"]


@triton.jit
def gather_labels(logits, labels, out, stride, FAULT: tl.constexpr):
    rows = tl.arange(0, 16)
    columns = tl.load(labels + rows)  # fault
    tl.store(out + rows, tl.load(logits + rows * stride + columns, FAULT | (columns >= 0), other=0.0))  # fault


@pytest.mark.parametrize("fault", ["", "fault"])
def test_an_ignored_label_is_used_as_a_column(backend, fault):
    labels = backend.randint(0, 50, 16)
    labels[9] = -100
    with backend.check() as report:
        gather_labels[(1,)](backend.randn(16, 50), labels, backend.zeros(16), 50, bool(fault))
    assert_named_fault(report, fault, "index-out-of-range", gather_labels)


@triton.jit
def gather_one_label(logits, labels, out, stride):
    j = tl.arange(0, 1)
    column = tl.load(labels + j)  # fault
    tl.store(out + j, tl.load(logits + tl.program_id(0) * stride + column))  # fault


@pytest.mark.parametrize(("label", "fault"), [(49, ""), (50, "fault")])
def test_an_index_in_a_tensor_of_one_element(backend, label, fault):
    with backend.check() as report:
        gather_one_label[(1,)](backend.randn(2, 50), backend.tensor([label]), backend.zeros(1), 50)
    assert_named_fault(report, fault, "index-out-of-range", gather_one_label)


@triton.jit
def read_flat(x, slots, out):
    batch, columns = tl.program_id(0), tl.arange(0, 32)
    slot = tl.load(slots)
    values = tl.load(x + slot * 32 + columns) + tl.load(x + batch * 512 + slot * 32 + columns)
    neighbors = tl.load(x + batch * 512 + (slot + tl.load(slots + 1)) * 32 + columns)
    tl.store(out + batch * 32 + columns, values + neighbors)


def test_flat_indices_and_displacements_may_cross_dimensions(backend):
    with backend.check_clean():
        read_flat[(2,)](backend.randn(2, 4, 4, 32), backend.tensor([13, -2]), backend.zeros(2, 32))


@triton.jit
def sum_rows(x, offsets, out, row_count):
    columns = tl.arange(0, 32)
    pointers, total = x + tl.load(offsets) + columns, tl.zeros([32], tl.float32)  # fault
    for _ in range(row_count):
        total += tl.load(pointers)  # fault
        pointers += 32
    tl.store(out + columns, total)


@pytest.mark.parametrize(("offset", "fault"), [(96, ""), (3, "fault")])
def test_a_loaded_offset_of_a_whole_row_is_flat(backend, offset, fault):
    with backend.check() as report:
        sum_rows[(1,)](backend.randn(8, 32), backend.tensor([offset]), backend.zeros(32), 2)
    assert_named_fault(report, fault, "index-out-of-range", sum_rows)


@triton.jit
def append_tokens(table, lengths, stride, SIGN: tl.constexpr):
    length = tl.load(lengths)  # fault
    tl.store(table + (tl.program_id(0) + 1) * stride + length + SIGN * tl.arange(0, 4), 1.0)  # fault


@pytest.mark.parametrize(
    ("sign", "length", "fault"),
    [(1, 0, ""), (1, 6, ""), (1, -1, "fault"), (1, 7, "fault"), (-1, 3, ""), (-1, 2, "fault"), (-1, 10, "fault")],
)
def test_only_one_end_of_a_range_leaves_its_row(backend, sign, length, fault):
    with backend.check() as report:
        append_tokens[(1,)](backend.zeros(3, 10), backend.tensor([length]), 10, sign)
    assert_named_fault(report, fault, "index-out-of-range", append_tokens)


@triton.jit
def sum_prefix(x, lengths, out, stride, FORM: tl.constexpr):
    row, i, total = x + tl.program_id(0) * stride, tl.arange(0, 64), 0.0
    length = tl.load(lengths)  # mask, blocks, pointer, while
    if FORM == "mask":
        total = tl.sum(tl.load(row + i, i < length, other=0.0))  # mask
    elif FORM == "blocks":
        for block in tl.range(tl.cdiv(length, 16), num_stages=2):
            j = block * 16 + tl.arange(0, 16)
            total += tl.sum(tl.load(row + j, j < length, other=0.0))  # blocks
    elif FORM == "pointer":
        for _ in range(length):
            total += tl.load(row)  # pointer
            row += 1
    else:
        position = 0
        while position < length:
            total += tl.load(row + position)  # while
            position += 1
    tl.store(out, total)


@pytest.mark.parametrize("form", ["mask", "blocks", "pointer", "while"])
@pytest.mark.parametrize("length", [40, 41])
def test_a_loaded_length_exceeds_its_row(backend, form, length):
    with backend.check() as report:
        sum_prefix[(1,)](backend.randn(2, 40), backend.tensor([length], torch.int32), backend.zeros(1), 40, form)
    assert_named_fault(report, form * (length > 40), "index-out-of-range", sum_prefix)
    assert length == 40 or "the index 40, bounded by a length from lengths," in report.findings[0].message


@triton.jit
def read_rows_and_discard(x, rows, out, width):
    first_row, row_count, i = tl.load(rows), tl.load(rows + 1), tl.arange(0, 32)
    tl.store(out + i, tl.load(x + first_row * width + i, i < row_count * width, other=0.0))
    column = tl.load(rows + 2)
    tl.store(out + 32, tl.where(column >= 0, tl.load(x + first_row * width + column), 0.0))


def test_a_length_of_whole_rows_is_flat_and_a_discarded_element_is_exempt(backend):
    with backend.check_clean():
        read_rows_and_discard[(1,)](backend.randn(8, 10), backend.tensor([2, 3, -1]), backend.zeros(33), 10)


@triton.jit
def add(x, y, out, count):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    left = tl.load(x + i, i < count)  # fault
    right = tl.load(y + i, i < count)  # fault
    tl.store(out + i, left + right, i < count)


@pytest.mark.parametrize(("transposed_count", "fault"), [(0, ""), (1, "fault"), (3, "")])
def test_one_offset_for_different_strides(backend, transposed_count, fault):
    tensors = [backend.randn(24, 10).t() if n < transposed_count else backend.randn(10, 24) for n in range(3)]
    with backend.check() as report:
        add[(2,)](*tensors, 240)
    assert_named_fault(report, fault, "layout-mismatch", add)
    assert not fault or "strides [1, 10] and [24, 1]" in report.findings[0].message


@triton.jit
def scan_rows(x, out, count):
    for start in tl.range(0, count, 512, num_stages=3):
        i = start + tl.arange(0, 512)
        tl.store(out + i, tl.cumsum(tl.load(x + i), 0))  # fault


@pytest.mark.parametrize("fault", ["", "fault"])
def test_a_pipelined_scan_of_a_transposed_tensor(backend, fault):
    with backend.check() as report:
        scan_rows[(1,)](backend.randn(512, 4).t() if fault else backend.randn(4, 512), backend.zeros(4, 512), 2048)
    assert_named_fault(report, fault, "layout-mismatch", scan_rows)


@triton.jit
def read_last_tokens(x, lengths, out, row_count, stride):
    for row in range(row_count):
        tl.store(out + row, tl.load(x + tl.load(lengths + row) - 1))  # fault
        x += stride


@pytest.mark.parametrize(("length", "fault"), [(1, ""), (10, ""), (0, "fault"), (11, "fault")])
def test_a_displaced_index_into_rows_that_a_loop_advances(backend, length, fault):
    with backend.check() as report:
        read_last_tokens[(1,)](backend.randn(3, 10), backend.tensor([4, length, 10]), backend.zeros(3), 3, 10)
    assert_named_fault(report, fault, "index-out-of-range", read_last_tokens)


@triton.jit
def scale_rows(x, out, x_stride, out_stride, step_count):
    row, columns = tl.program_id(0), tl.arange(0, 32)
    values = tl.load(x + row * x_stride + columns)  # fault
    for _ in range(step_count):
        values *= 2
    tl.store(out + row * out_stride + columns, values)  # fault


@pytest.mark.parametrize(("x_stride", "fault"), [(32, ""), (32, "fault"), (1, "fault")])
def test_a_kernel_assumes_that_the_last_stride_is_one(backend, x_stride, fault):
    x = backend.randn(32, 16).t() if fault else backend.randn(16, 32)
    with backend.check() as report:
        scale_rows[(16,)](x, backend.zeros(16, 32), x_stride, 32, 2)
    assert_named_fault(report, fault, "layout-mismatch", scale_rows)


@triton.jit
def copy_tile(x, out, x_row_stride, x_column_stride, out_row_stride, out_column_stride, TRANSPOSES: tl.constexpr):
    i, j = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    values = tl.load(x + i * x_row_stride + j * x_column_stride)  # fault
    rows, columns = (j, i) if TRANSPOSES else (i, j)
    tl.store(out + rows * out_row_stride + columns * out_column_stride, values)  # fault


@pytest.mark.parametrize(("transposes", "fault"), [(False, ""), (True, ""), (False, "fault")])
def test_strides_that_are_equal_only_at_run_time(backend, transposes, fault):
    x, out = backend.randn(16, 16).t(), backend.zeros(16, 16)
    with backend.check() as report:
        copy_tile[(1,)](x, out, *(out if fault else x).stride(), *out.stride(), transposes)
    assert_named_fault(report, fault, "layout-mismatch", copy_tile)
