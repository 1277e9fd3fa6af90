"""Undefined elements: those of a masked load without `other`, and of an integer division by zero."""

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

import tritonkit
from tritonkit.compiler.compat.gluon import copy_async
from tritonkit.compiler.gsan.checks.values.undefined import UndefinedValueCheck
from tritonkit.compiler.gsan.launch_info import LaunchInfo
from tritonkit.compiler.gsan.options import Options
from tritonkit.tests.faults.harness import assert_named_fault
from tritonkit.tests.support.capturing import capture_launch


@triton.jit
def reduce_rows(x, out, row_count, width, FAULT: tl.constexpr):
    rows, columns = tl.arange(0, 4), tl.arange(0, 64)[None, :]
    mask = (rows[:, None] < row_count) & (columns < width)
    tile = tl.load(x + rows[:, None] * width + columns, mask)  # maximum, argmax, variance
    centered = tile - tl.sum(tile, 1)[:, None] / width
    if FAULT == "maximum":
        result = tl.max(tile, 1)  # maximum
    elif FAULT == "argmax":
        result = tl.argmax(tile, 1)  # argmax
    elif FAULT == "variance":
        result = tl.sum(centered * centered, 1)  # variance
    else:
        result = tl.max(tl.abs(tile), 1) + tl.min(tile, 1) + tl.sum(tl.exp(tile) * mask, 1)
        result += tl.sum(tl.where(columns < width, centered * centered, 0.0), 1)
    tl.store(out + rows, result, rows < row_count)


@pytest.mark.parametrize("fault", ["", "maximum", "argmax", "variance"])
def test_zeros_change_a_reduction(backend, fault):
    with backend.check() as report:
        reduce_rows[(1,)](-1 - backend.randn(3, 50).abs(), backend.zeros(3), 3, 50, fault)
    assert_named_fault(report, fault, "undefined-value", reduce_rows)
    if fault == "maximum":
        assert "it becomes the result of the reduction as 0" in report.findings[0].message


@triton.jit
def reduce_all(x, out, count, ROWS: tl.constexpr, FAULT: tl.constexpr):
    i = tl.arange(0, 64)
    if ROWS:
        i = i[None, :] + tl.arange(0, ROWS)[:, None] * 64
    values = tl.load(x + i, i < count)  # minimum, sum
    if FAULT == "minimum":
        tl.store(out, tl.min(values))  # minimum
    elif FAULT == "sum":
        tl.store(out, tl.sum(tl.exp(values)))  # sum
    else:
        tl.store(out, tl.sum(values * values) + tl.max(values))


@pytest.mark.parametrize("rows", [0, 4])
@pytest.mark.parametrize("fault", ["", "minimum", "sum"])
def test_a_reduction_without_an_axis(backend, rows, fault):
    with backend.check() as report:
        reduce_all[(1,)](1 + backend.randn(50).abs(), backend.zeros(1), 50, rows, fault)
    assert_named_fault(report, fault, "undefined-value", reduce_all)


@triton.jit
def accumulate(x, out, count, FAULT: tl.constexpr):
    total = tl.zeros([64], tl.float32)
    for start in range(0, count, 64):
        i = start + tl.arange(0, 64)
        values = tl.load(x + i, i < count)  # fault
        total += tl.exp(values) if FAULT else values * values  # fault
    tl.store(out, tl.sum(total, 0))


@pytest.mark.parametrize(
    ("is_exponential", "count", "fault"), [(True, 100, "fault"), (True, 128, ""), (False, 100, "")]
)
def test_zeros_change_an_accumulator(backend, is_exponential, count, fault):
    with backend.check() as report:
        accumulate[(1,)](backend.randn(count), backend.zeros(1), count, is_exponential)
    assert_named_fault(report, fault, "undefined-value", accumulate)


@triton.jit
def scatter(indices, x, out, count, FAULT: tl.constexpr):
    i = tl.arange(0, 64)
    targets = tl.load(indices + i, i < count)  # address, store
    if FAULT == "address":
        tl.atomic_add(out + targets, 1.0)  # address
    elif FAULT == "store":
        tl.store(out + i, tl.load(x + targets))  # store
    else:
        tl.atomic_add(out + targets, tl.load(x + targets), i < count)
        tl.atomic_add(out + i, tl.load(x + i, i < count))
        tl.atomic_add(out + i, tl.load(x + i) + tl.load(x + i + 1, i < 63))


@pytest.mark.parametrize("fault", ["", "address", "store"])
def test_an_undefined_index(backend, fault):
    with backend.check() as report:
        scatter[(1,)](backend.randint(0, 64, 50), backend.randn(64), backend.zeros(64), 50, fault)
    assert_named_fault(report, fault, "undefined-value", scatter)


@triton.jit(do_not_specialize=["count"])
def divide(x, out, count, FAULT: tl.constexpr):
    i = tl.arange(0, 64)
    values = tl.load(x + i)
    if FAULT == "tensor":
        result = 100 // values  # tensor
    elif FAULT == "scalar":
        result = values % count  # scalar
    elif FAULT == "guard":
        result = tl.where(values != 0, 100 // values, 0)  # guard
    else:
        result = tl.where(values > 0, 100 // values, 0) + tl.where(i < count, values % count, 0)
        if count != 0:
            result += values // count
    tl.store(out + i, result)  # tensor, scalar, guard


@pytest.mark.parametrize("fault", ["", "tensor", "scalar", "guard"])
def test_integer_division_by_zero(backend, fault):
    x = backend.randint(1, 9, 64)
    x[7] = 0
    with backend.check() as report:
        divide[(1,)](x, backend.zeros(64, dtype=torch.int32), 0, fault)
    assert_named_fault(report, fault, "undefined-value", divide)
    assert fault != "tensor" or report.findings[0].message.startswith("element [7] comes from an integer division by 0")
    assert fault != "guard" or "the compiler removes a later comparison" in report.findings[0].message


def test_the_compiler_removes_a_comparison_of_a_divisor_with_zero():
    tensor = torch.zeros(64, dtype=torch.int32)
    launch = capture_launch(lambda: divide[(1,)](tensor, tensor, 0, "guard"))
    assert " select " not in launch.kernel.compiled.asm["llir"]


@triton.jit
def sum_weights(q, k, out, length, FAULT: tl.constexpr):
    i, d = tl.arange(0, 64), tl.arange(0, 16)
    queries, total = tl.load(q + i[:, None] * 16 + d[None, :]), tl.zeros([64], tl.float32)
    for tile in range(tl.cdiv(length, 64)):
        positions = tile * 64 + i
        keys = tl.load(k + positions[:, None] * 16 + d[None, :], positions[:, None] < length)  # fault
        scores = tl.dot(queries, keys.T) * 0.1
        if not FAULT:
            scores = tl.where(positions[None, :] < length, scores, float("-inf"))
        total += tl.sum(tl.exp(scores), 1)  # fault
    tl.store(out + i, total)


@pytest.mark.parametrize("stage_count", [1, 3])
@pytest.mark.parametrize(("is_masked", "length", "fault"), [(True, 208, ""), (False, 256, ""), (False, 208, "fault")])
def test_masked_keys_reach_a_softmax_through_a_dot(backend, stage_count, is_masked, length, fault):
    q, k = backend.randn(64, 16, dtype=torch.float16), backend.randn(length, 16, dtype=torch.float16)
    with backend.check() as report:
        sum_weights[(1,)](q, k, backend.zeros(64), length, not is_masked, num_stages=stage_count)
    assert_named_fault(report, fault, "undefined-value", sum_weights)


def test_a_pipelined_loop_that_masks_its_scores_has_no_test():
    q, out = torch.zeros(64, 16, dtype=torch.float16), torch.zeros(64)
    for is_faulty in (False, True):
        launch = capture_launch(lambda: sum_weights[(1,)](q, q, out, 208, is_faulty, num_stages=3))  # noqa: B023
        checks = [type(each.check) for each in LaunchInfo.from_launch(launch, Options()).checked_ops]
        assert (UndefinedValueCheck in checks) is is_faulty


@triton.jit
def sum_weights_in_reverse(q, k, out, length):
    i, d = tl.arange(0, 64), tl.arange(0, 16)
    queries, total = tl.load(q + i[:, None] * 16 + d[None, :]), tl.zeros([64], tl.float32)
    tile = tl.cdiv(length, 64) - 1
    for _ in range(tl.cdiv(length, 64)):
        positions = tile * 64 + i
        keys = tl.load(k + positions[:, None] * 16 + d[None, :], positions[:, None] < length)
        scores = tl.where(positions[None, :] < length, tl.dot(queries, keys.T), float("-inf"))
        total += tl.sum(tl.exp(scores * 0.1), 1)
        tile -= 1
    tl.store(out + i, total)


@pytest.mark.parametrize("stage_count", [2, 3])
def test_a_pipelined_mask_of_a_loop_carried_counter_limits_only_this_check(backend, stage_count):
    q, k = backend.randn(64, 16, dtype=torch.float16), backend.randn(208, 16, dtype=torch.float16)
    with backend.check() as report:
        sum_weights_in_reverse[(1,)](q, k, backend.zeros(128)[:63], 208, num_stages=stage_count)
    assert [finding.kind for finding in report.errors] == ["out-of-bounds"]
    assert ["their mask cannot be computed" in item.reason for item in report.unchecked] == [True]


@triton.jit
def reduce_tiles(x, out, count, FAULT: tl.constexpr):
    i = tl.arange(0, 512)
    values = tl.load(x + i, i < count - 1536)  # groups, scan, histogram
    if FAULT == "groups":
        groups = tl.arange(0, 4)
        maxima = tl.max(tl.max(tl.reshape(values, [4, 4, 32]), 2), 1)  # groups
        tl.store(out + groups, maxima, groups * 128 < count - 1536)
    elif FAULT == "scan":
        prefixes = tl.cumsum(tl.exp(values), 0)
        suffixes = tl.cumsum(tl.exp(values), 0, reverse=True)  # scan
        tl.store(out + i, prefixes + suffixes, i < 32)
    elif FAULT == "histogram":
        tl.store(out + tl.arange(0, 32), tl.histogram(tl.abs(values).to(tl.int32), 32))  # histogram
    elif FAULT == "pipelined":
        maximum = tl.full([512], float("-inf"), tl.float32)
        for start in tl.range(0, count, 512, num_stages=3):
            maximum = tl.maximum(maximum, tl.load(x + start + i, start + i < count))  # pipelined
        tl.store(out, tl.max(maximum))
    else:
        total, row = tl.zeros([512], tl.float32), 0
        while row < 3:
            total += tl.exp(tl.load(x + row * 400 + i, i < 400))  # carried
            row += 1
        tl.store(out, tl.sum(total))  # carried


@pytest.mark.parametrize("fault", ["", "groups", "scan", "histogram", "pipelined", "carried"])
def test_undefined_elements_are_followed_through_reshapes_and_loops(backend, fault):
    count = 1536 + (144 if fault else 256)
    with backend.check() as report:
        reduce_tiles[(1,)](-1 - backend.randn(count).abs(), backend.zeros(32), count, fault or "groups")
    assert_named_fault(report, fault, "undefined-value", reduce_tiles)


@triton.jit
def gather_rows(indices, x, out, FAULT: tl.constexpr):
    i = tl.arange(0, 64)
    rows = tl.load(indices + i)
    tile = tl.load(x + rows[:, None] * 64 + i[None, :], rows[:, None] >= 0)  # fault
    if FAULT == "reshape":
        tl.store(out + tl.arange(0, 4096), tl.reshape(tile, [4096]))
    else:
        tl.store(out + i[:, None] + i[None, :] * 64, tile, None if FAULT == "fault" else rows[:, None] >= 0)  # fault


@pytest.mark.parametrize("fault", ["", "fault", "reshape"])
def test_a_loaded_mask_is_followed_to_another_layout_or_else_listed(fault):
    with tritonkit.check(quiet=True, predict_overflow=False) as report:  # `backend` would reject the added barriers.
        x, out = torch.ones(2, 64, 64, device="cuda")
        gather_rows[(1,)](torch.arange(64, device="cuda") - 1, x, out, fault)
    if fault == "reshape":
        assert ["their mask cannot be computed" in item.reason for item in report.unchecked] == [True]
    else:
        assert_named_fault(report, fault, "undefined-value", gather_rows)


@triton.jit
def sum_causal_weights(q, k, out, length):
    i, d = tl.arange(0, 64), tl.arange(0, 16)
    queries = tl.load(q + i[:, None] * 16 + d[None, :], i[:, None] < length, other=0.0) * 0.5
    scores = tl.dot(queries, tl.load(k + i[None, :] * 16 + d[:, None], i[None, :] < length))
    tl.store(out + i, tl.sum(tl.exp(tl.where(i[:, None] >= i[None, :], scores, float("-inf"))), 1), i < length)


def test_a_causal_mask_removes_the_masked_keys_of_every_real_query(backend):
    with backend.check_clean():
        sum_causal_weights[(1,)](backend.randn(50, 16), backend.randn(50, 16), backend.zeros(50), 50)


@triton.jit
def divide_in_branch(out, count, divisor):
    index = tl.program_id(0)
    if count > 2:
        index %= count // divisor
    tl.store(out + tl.program_id(0), index)


@pytest.mark.parametrize(("divisor", "unchecked_count"), [(2, 0), (7, 1)])
def test_a_division_in_a_branch_is_listed_only_if_its_divisor_is_zero(backend, divisor, unchecked_count):
    with backend.check() as report:
        divide_in_branch[(2,)](backend.zeros(2), 5, divisor)
    assert (report.findings, len(report.unchecked)) == ([], unchecked_count)


@triton.jit
def permute(x, out, count, stored_start, IS_SORTED: tl.constexpr):
    i = tl.arange(0, 4)
    values = tl.load(x + i, i < count)  # fault
    tl.store(out + i, tl.sort(values) if IS_SORTED else tl.flip(values, 0), i >= stored_start)  # fault


@pytest.mark.parametrize(
    ("is_sorted", "count", "stored_start", "fault"),
    [(True, 4, 0, ""), (True, 3, 1, "fault"), (False, 3, 1, ""), (False, 2, 1, "fault")],
)
def test_undefined_elements_are_sorted_or_flipped(backend, is_sorted, count, stored_start, fault):
    with backend.check() as report:
        permute[(1,)](backend.randn(4), backend.zeros(4), count, stored_start, is_sorted)
    assert_named_fault(report, fault, "undefined-value", permute)


@triton.jit
def rearrange_elements(x, indices, out, count, stored_count, OPERATION: tl.constexpr):
    i = tl.arange(0, 64)
    values = tl.load(x + i, i < count)  # fault
    if OPERATION == "move":
        result = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [values], tl.float32, True, 1) + tl.load(x + i)
    elif OPERATION == "split":
        _, result = tl.split(tl.reshape(values, [32, 2]))
    elif OPERATION == "join":
        result = tl.interleave(tl.load(x + i), values)
    elif OPERATION == "gather":
        result = tl.gather(values, tl.load(indices + i), 0)
    elif OPERATION == "assembly":
        result = tl.inline_asm_elementwise("ex2.approx.f32 $0, $1;", "=f,f", [values], tl.float32, True, 1)
    else:
        result = tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $2, 0; selp.f32 $0, $1, 0f00000000, p; }",
            "=f,f,r",
            [values, (i < count).to(tl.int32)],
            tl.float32,
            True,
            1,
        )
    offsets = tl.arange(0, result.shape[0])
    tl.store(out + offsets, result, offsets < stored_count)  # fault


@pytest.mark.parametrize("fault", ["", "fault"])
@pytest.mark.parametrize(
    ("operation", "defined_count"),
    [("split", 20), ("join", 83), ("gather", 21), ("assembly", 41), ("conditional assembly", 41)],
)
def test_the_first_undefined_element_of_a_result_is_detected(backend, operation, defined_count, fault):
    x, indices = backend.randn(64), backend.tensor([2 * index % 64 for index in range(64)], torch.int32)
    with backend.check() as report:
        rearrange_elements[(1,)](x, indices, backend.zeros(128), 41, defined_count + bool(fault), operation)
    if operation == "conditional assembly":
        assert (report.findings, len(report.unchecked)) == ([], bool(fault))
    else:
        assert_named_fault(report, fault, "undefined-value", rearrange_elements)


def test_a_zero_that_assembly_preserves_may_be_added_to_data(backend):
    with backend.check_clean():
        rearrange_elements[(1,)](backend.randn(64), None, backend.zeros(64), 41, 64, "move")


@triton.jit
def add_pairs(x, out, count, stored_count):
    i, pairs = tl.arange(0, 64), tl.arange(0, 32)
    even, odd = tl.split(tl.reshape(tl.load(x + i, i < count), [32, 2]))  # fault
    tl.store(out + pairs, even + odd, pairs < stored_count)  # fault


@pytest.mark.parametrize("fault", ["", "fault"])
def test_a_sum_is_undefined_where_both_addends_are(backend, fault):
    with backend.check() as report:
        add_pairs[(1,)](backend.randn(41), backend.zeros(32), 41, 21 + bool(fault))
    assert_named_fault(report, fault, "undefined-value", add_pairs)


@triton.jit
def copy_with_prefetch(x, out, count, stored_count):
    i = tl.arange(0, 64)
    values = tl.load(x + i, i < count)  # first
    for start in range(0, count, 64):
        offsets = start + i
        prefetched = tl.load(x + offsets + 64, offsets + 64 < count)  # later
        tl.store(out + offsets, values, offsets < stored_count)  # first, later
        values = prefetched


@pytest.mark.parametrize(("count", "fault"), [(41, ""), (41, "first"), (141, ""), (141, "later")])
def test_a_value_that_a_loop_prefetches(backend, count, fault):
    with backend.check() as report:
        copy_with_prefetch[(1,)](backend.randn(count), backend.zeros(192), count, count + bool(fault))
    assert_named_fault(report, fault, "undefined-value", copy_with_prefetch)


@triton.jit
def store_repeatedly(x, out, count, stored_count):
    i = tl.arange(0, 64)
    values = tl.load(x + i, i < count)  # fault
    for row in tl.static_range(5):
        tl.store(out + row * 64 + i, values, i < count - 1)
    tl.store(out + 5 * 64 + i, values, i < stored_count)  # fault


def test_every_use_of_a_load_is_tested(backend):
    with backend.check() as report:
        store_repeatedly[(1,)](backend.randn(41), backend.zeros(6, 64), 41, 42)
    assert_named_fault(report, "fault", "undefined-value", store_repeatedly)


@triton.jit
def swap_pairs(indices, x, out):
    rows = tl.load(indices + tl.arange(0, 8))[:, None]
    offsets = rows * 64 + tl.arange(0, 64)[None, :]
    even, odd = tl.split(tl.reshape(tl.load(x + offsets, rows >= 0), [8, 32, 2]))
    tl.store(out + offsets, tl.interleave(odd, even), rows >= 0)


def test_a_loaded_row_mask_applies_after_split_and_join(backend):
    with backend.check_clean():
        swap_pairs[(1,)](backend.tensor(range(-1, 7)), backend.randn(8, 64), backend.zeros(8, 64))


@gluon.jit
def copy_through_shared_memory(x, out, count, stored_count, MODE: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    i = gl.arange(0, 128, layout)
    buffer = gl.allocate_shared_memory(gl.float32, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    if MODE == "async":
        copy_async(buffer, x + i, i < count)
        async_copy.commit_group()
        async_copy.wait_group(0)
    else:
        buffer.store(gl.load(x + i, i < count))
    if MODE == "slice":
        i = gl.arange(0, 64, layout)
        buffer = buffer.slice(64, 64)
    gl.store(out + i, buffer.load(layout), i < stored_count)


@pytest.mark.parametrize(
    ("mode", "count", "stored_count", "finding_count"),
    [
        ("store", 100, 100, 0),
        ("store", 100, 101, 1),
        ("async", 100, 101, 0),
        ("slice", 128, 64, 0),
        ("slice", 100, 36, 0),
        ("slice", 100, 37, 1),
    ],
)
def test_undefined_elements_in_shared_memory(backend, mode, count, stored_count, finding_count):
    with backend.check(allows_added_barriers=mode == "slice") as report:
        copy_through_shared_memory[(1,)](backend.randn(128), backend.zeros(128), count, stored_count, mode)
    assert [finding.kind for finding in report.findings] == ["undefined-value"] * finding_count
    assert report.unchecked == []


@triton.jit
def reduce_after_long_chain(x, out, count, FAULT: tl.constexpr):
    i = tl.arange(0, 64)
    values = tl.load(x + i, i < count)  # chain
    for _ in tl.static_range(400):
        values *= 1.001
    tl.store(out, tl.max(values if FAULT == "chain" else tl.where(i < count, values, -9.0)))  # chain


@pytest.mark.parametrize("fault", ["", "chain"])
def test_an_undefined_element_is_followed_through_hundreds_of_ops(backend, fault):
    with backend.check() as report:
        reduce_after_long_chain[(1,)](backend.zeros(50) - 1, backend.zeros(1), 50, fault)
    assert_named_fault(report, fault, "undefined-value", reduce_after_long_chain)


@triton.jit
def add_logarithms(left, right):
    return tl.log(tl.exp(left) + tl.exp(right))


@triton.jit
def select_greater(left, right):
    return tl.where(left > right, left, right)


@triton.jit
def reduce_negative_values(x, out, count, FAULT: tl.constexpr):
    i = tl.arange(0, 32)
    values = tl.load(x + i, i < count)  # logarithm, greater, magnitude, selection, conjunction
    if FAULT == "logarithm":
        tl.store(out, tl.reduce(values, 0, add_logarithms))  # logarithm
    elif FAULT == "greater":
        tl.store(out, tl.reduce(values, 0, select_greater))  # greater
    elif FAULT == "magnitude":
        tl.store(out, tl.argmin(tl.abs(values), 0))  # magnitude
    elif FAULT == "selection":
        tl.store(out, tl.sum(tl.where(values >= 0, 1.0, 0.0), 0))  # selection
    elif FAULT == "conjunction":
        tl.store(out, tl.min((values != 0).to(tl.int32), 0))  # conjunction
    else:
        tl.store(out, tl.reduce(tl.where(values < 0, values, -1e4), 0, add_logarithms))
        tl.store(out + 1, tl.argmax(tl.abs(values), 0))
        tl.store(out + 2, tl.sum(tl.where(values < 0, values, 0.0), 0))
        tl.store(out + 3, tl.min(((values != 0) | (i >= count)).to(tl.int32), 0))
        tl.store(out + 4, tl.max((values < -1e4).to(tl.int32), 0))


@pytest.mark.parametrize("fault", ["", "logarithm", "greater", "magnitude", "selection", "conjunction"])
def test_a_zero_is_not_neutral_for_a_reduction(backend, fault):
    with backend.check() as report:
        reduce_negative_values[(1,)](-1 - backend.randn(20).abs(), backend.zeros(5), 20, fault)
    assert_named_fault(report, fault, "undefined-value", reduce_negative_values)


@triton.jit
def convolve(x, weights, out, count):
    i, total = tl.arange(0, 16), tl.zeros([16], tl.float32)
    for tap in tl.static_range(3):
        j = i + tap - 1
        total += tl.load(x + j, (j >= 0) & (j < count)) * tl.load(weights + tap)
    tl.store(out + i, total, i < count)


def test_zeros_may_pad_a_convolution(backend):
    with backend.check_clean():
        convolve[(1,)](backend.randn(12), backend.randn(3), backend.zeros(12), 12)


@triton.jit
def run_recurrences(x, out, count, FAULT: tl.constexpr):
    i, state = tl.arange(0, 16), tl.full([16], -1e9, tl.float32)
    for start in range(0, count, 16):
        values = tl.load(x + start + i, start + i < count)  # selection, decay
        if FAULT == "selection":
            state = tl.where(values > state, values, state)  # selection
        elif FAULT == "decay":
            state = state * values + 1  # decay
        else:
            state = tl.where((values > state) & (start + i < count), values, state)
    tl.store(out + i, state)


@pytest.mark.parametrize("fault", ["", "selection", "decay"])
def test_zeros_change_a_recurrence(backend, fault):
    with backend.check() as report:
        run_recurrences[(1,)](-1 - backend.randn(20).abs(), backend.zeros(16), 20, fault)
    assert_named_fault(report, fault, "undefined-value", run_recurrences)


@triton.jit
def count_groups(out, count, group_size):
    for group in range(tl.minimum(count // group_size, 4)):  # fault
        tl.store(out + group, 1.0)


@pytest.mark.parametrize(("group_size", "fault"), [(2, ""), (0, "fault")])
def test_a_division_by_zero_bounds_a_loop(backend, group_size, fault):
    with backend.check() as report:
        count_groups[(1,)](backend.zeros(4), 6, group_size)
    assert_named_fault(report, fault, "undefined-value", count_groups)


@triton.jit
def find_best_match(queries, keys, out, count):
    i = tl.arange(0, 16)
    key_tile = tl.load(keys + i[None, :] * 16 + i[:, None], i[None, :] < count)  # fault
    tl.store(out + i, tl.max(tl.dot(tl.load(queries + i[:, None] * 16 + i[None, :]), key_tile), 1))  # fault


@pytest.mark.parametrize(("sign", "fault"), [(1, ""), (-1, "fault")])
def test_the_score_of_a_masked_key_is_the_maximum(backend, sign, fault):
    with backend.check() as report:
        find_best_match[(1,)](backend.zeros(16, 16) + 1, backend.zeros(10, 16) + sign, backend.zeros(16), 10)
    assert_named_fault(report, fault, "undefined-value", find_best_match)


@triton.jit
def find_maximum_index(x, out, count, FAULT: tl.constexpr):
    """The comparisons are those that Inductor generates for `max_pool2d`."""
    i = tl.arange(0, 64)
    best, best_index = tl.load(x + i, i < count), tl.zeros([64], tl.int32)  # fault
    for index in tl.static_range(1, 6):
        value = tl.load(x + index * 64 + i, i < count)
        is_greater = (best > value) | ((best != best) > (value != value))
        is_equal = (best == value) | ((best != best) & (value != value))
        is_kept = is_greater | (is_equal & (best_index < index))
        best, best_index = tl.where(is_kept, best, value), tl.where(is_kept, best_index, index)
    tl.store(out + i, best_index, None if FAULT == "fault" else i < count)  # fault


@pytest.mark.parametrize("fault", ["", "fault"])
def test_a_chain_of_selects_on_masked_values_is_checked(fault):
    with tritonkit.check(quiet=True, predict_overflow=False) as report:
        x, out = torch.randn(6, 64, device="cuda"), torch.zeros(64, dtype=torch.int32, device="cuda")
        find_maximum_index[(1,)](x, out, 50, fault)
    assert ({finding.kind for finding in report.findings}, report.unchecked) == (
        {"undefined-value"} if fault else set(),
        [],
    )
