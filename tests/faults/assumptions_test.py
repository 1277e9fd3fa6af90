"""False hints to the compiler."""

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.tests.faults.harness import assert_named_fault


@triton.jit
def copy_rows(x, out, stride):
    row, columns = tl.program_id(0), tl.arange(0, 512)
    tl.assume(stride > 500)  # assume
    start = row * stride
    start = tl.multiple_of(start, 4)  # multiple
    values = tl.load(x + start + columns)  # multiple
    tl.store(out + row * 512 + columns, values)


@pytest.mark.parametrize(
    ("stride", "fault", "message"),
    [
        (516, "", ""),
        (513, "multiple", "tl.multiple_of(..., 4) is false: the value is 513, which leaves the remainder 1"),
        (20, "assume", "the condition of tl.assume is false: 20 > 500"),
    ],
)
def test_scalar_assumptions(backend, stride, fault, message):
    with backend.check() as report:
        copy_rows[(2,)](backend.randn(2048), backend.zeros(2, 512), stride)
    assert_named_fault(report, fault, "invalid-assumption", copy_rows)
    assert [finding.message for finding in report.errors] == [message] * bool(fault)


@triton.jit(do_not_specialize=["size"])
def gather(x, indices, out, size, HINT: tl.constexpr):
    i = tl.arange(0, 512)
    if HINT == "ring":
        offsets = tl.max_contiguous(tl.multiple_of(i % size, 512), 512)
    elif HINT == "loaded":
        offsets = tl.max_contiguous(tl.load(indices + i), 16)
    else:
        offsets = tl.max_constancy(i // size, 8)
    tl.store(out + i, tl.load(x + offsets))


@pytest.mark.parametrize(
    ("hint", "size", "message"),
    [
        ("ring", 512, ""),
        ("ring", 511, "tl.max_contiguous(..., 512) is false: element 511 is 0, not 511"),
        ("loaded", 96, ""),
        ("loaded", 508, "tl.max_contiguous(..., 16) is false: element 508 is 0, not 508"),
        ("loaded", 511, "tl.max_contiguous(..., 16) is false: element 511 is 0, not 511"),
        ("groups", 24, ""),
        ("groups", 511, "tl.max_constancy(..., 8) is false: element 511 is 1, not 0"),
    ],
)
def test_tensor_hints(backend, hint, size, message):
    indices = backend.tensor([index % size for index in range(512)]).int()
    with backend.check() as report:
        gather[(1,)](backend.randn(1024), indices, backend.zeros(512), size, hint)
    assert [finding.kind for finding in report.findings] == ["invalid-assumption"] * bool(message)
    assert all(finding.message == message for finding in report.findings)


@triton.jit
def gather_contiguous_elements(x, indices, out):
    i = tl.arange(0, 512)
    tl.store(out + i, tl.load(x + tl.max_contiguous(tl.load(indices + i), 512)))


@pytest.mark.parametrize("run_length", [512, 256, 128])
def test_a_loaded_run_is_compared_across_warps(backend, run_length):
    indices = backend.tensor([index % run_length for index in range(512)]).int()
    with backend.check(allows_added_barriers=True) as report:
        gather_contiguous_elements[(1,)](backend.randn(1024), indices, backend.zeros(512))
    assert [finding.kind for finding in report.findings] == ["invalid-assumption"] * (run_length < 512)


@triton.jit
def multiply_gathered_rows(x, indices, out, step_count):
    i, d = tl.arange(0, 128), tl.arange(0, 16)
    total = tl.zeros([128, 16], tl.float32)
    for step in range(step_count):
        rows = tl.max_contiguous(tl.load(indices + step * 128 + i), 128)
        total += tl.dot(tl.load(x + rows[:, None] * 16 + d[None, :]), tl.load(x + d[:, None] * 16 + d[None, :]))
    tl.store(out + i[:, None] * 16 + d[None, :], total)


@pytest.mark.parametrize("run_length", [128, 64])
def test_a_loaded_run_is_compared_across_warps_in_a_loop_with_a_dot(backend, run_length):
    indices = backend.tensor([*range(128), *(index % run_length for index in range(128))]).int()
    with backend.check(allows_added_barriers=True) as report:
        multiply_gathered_rows[(1,)](backend.randn(128, 16).half(), indices, backend.zeros(128, 16), 2, num_stages=1)
    assert [finding.kind for finding in report.findings] == ["invalid-assumption"] * (run_length < 128)
    assert report.unchecked == []


def test_a_loaded_run_that_spans_the_blocks_of_a_cluster_is_listed(cpu):
    with cpu.check() as report:
        gather_contiguous_elements[(1,)](cpu.randn(1024), cpu.tensor(range(512)).int(), cpu.zeros(512), num_ctas=2)
    assert (report.findings, ["tested only in runs of" in item.reason for item in report.unchecked]) == ([], [True])


@triton.jit
def multiply_tiles(a, b, out, width):
    i = tl.arange(0, 32)
    columns = tl.max_contiguous(tl.multiple_of(i % width, 32), 32)
    product = tl.dot(tl.load(a + i[:, None] * 32 + i[None, :]), tl.load(b + i[:, None] * 32 + columns[None, :]))
    tl.store(out + i[:, None] * 32 + i[None, :], product, i[None, :] < width)


@pytest.mark.parametrize(("width", "is_inside_vector"), [(20, False), (22, True)])
def test_the_edge_of_a_matmul_is_reported_only_inside_a_vector(backend, width, is_inside_vector):
    with backend.check() as report:
        multiply_tiles[(1,)](backend.randn(32, 32), backend.randn(32, 32), backend.zeros(32, 32), width)
    assert {finding.kind for finding in report.findings} == ({"invalid-assumption"} if is_inside_vector else set())


@triton.jit
def copy_hinted_tile(x, out, stride):
    rows, columns = tl.arange(0, 4)[:, None], tl.arange(0, 16)[None, :]
    tl.store(out + rows * 16 + columns, tl.load(tl.multiple_of(x + rows * stride + columns, [16, 16])))  # hint


@pytest.mark.parametrize(("stride", "fault"), [(20, ""), (18, "hint")])
def test_a_tile_hint_applies_to_the_start_of_each_row(backend, stride, fault):
    with backend.check() as report:
        copy_hinted_tile[(1,)](backend.zeros(80), backend.zeros(64), stride)
    assert ("invalid-assumption" in {finding.kind for finding in report.errors}) is bool(fault)
    assert bool(report.findings) is bool(fault)


@triton.jit
def copy_with_argument_hints(x, out, start, count, ALIGNMENT: tl.constexpr):
    x = tl.multiple_of(x, 16)  # pointer
    if ALIGNMENT > 1:
        start = tl.multiple_of(start, 2 * ALIGNMENT)  # integer
    if count % 8 == 0:
        tl.multiple_of(count, 8)
    count += 3
    tl.multiple_of(count, 8)
    i = tl.arange(0, 32)
    tl.store(out + i, tl.load(x + start + i), i < count)


@pytest.mark.parametrize(
    ("offset", "start", "alignment", "fault"),
    [(4, 8, 4, ""), (4, 3, 1, ""), (4, 12, 4, "integer"), (1, 8, 4, "pointer")],
)
def test_a_hint_on_an_argument(backend, offset, start, alignment, fault):
    with backend.check() as report:
        copy_with_argument_hints[(1,)](backend.randn(64)[offset:], backend.zeros(32), start, 13, alignment)
    assert_named_fault(report, fault, "invalid-assumption", copy_with_argument_hints)


@triton.jit
def copy_with_wide_hints(x, out, start):
    x = tl.multiple_of(x, 128)
    i = tl.arange(0, 32)
    tl.store(out + i, tl.load(tl.multiple_of(x + start, 128) + i))  # hint


@pytest.mark.parametrize(("start", "fault"), [(32, ""), (8, "hint")])
def test_a_hint_may_exceed_the_alignment_of_host_allocations(cpu, start, fault):
    memory = cpu.randn(128)
    offset = (64 - memory.data_ptr()) % 128 // memory.itemsize
    x = torch.from_dlpack(memory[offset:])  # A storage whose address is an odd multiple of 64.
    with cpu.check() as report:
        copy_with_wide_hints[(1,)](x, cpu.zeros(32), start)
    assert_named_fault(report, fault, "invalid-assumption", copy_with_wide_hints)
