"""The advice for the examples of docs/advice.md, for other causes of the same kinds, and for good kernels."""

import linecache
import re
import runpy

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.performance.advice.proposals import AdviceKind
from tritonkit.tests.compiler.performance.analysis import summarize_launches
from tritonkit.tests.support.data import get_data_path
from tritonkit.tools.bench.workloads import problems

PAGE = get_data_path("docs/advice.md").read_text()
PREAMBLE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
EXAMPLES = {
    kind: (script, diff)
    for kind, script, diff in re.findall(
        r"^## `([\w-]+)`.*?```python\n(.*?)```.*?```diff\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE
    )
}


def summarize_example(directory, kind, *, is_fixed, target="sm_90"):
    script, diff = EXAMPLES[kind]
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
    assert script.count(old) == 1
    path = directory / f"{'fixed' if is_fixed else 'slow'}.py"
    path.write_text(PREAMBLE + (script.replace(old, new) if is_fixed else script))
    return summarize_launches(lambda: runpy.run_path(str(path)), target)


def get_kinds(summary):
    return [advice.kind for advice in summary.advice]


def test_every_kind_has_an_example():
    assert set(EXAMPLES) == set(AdviceKind)


@pytest.mark.parametrize("kind", EXAMPLES)
def test_example(tmp_path, kind):
    slow, fixed = (summarize_example(tmp_path, kind, is_fixed=is_fixed) for is_fixed in (False, True))
    assert (get_kinds(slow)[:1], fixed.advice) == ([kind], [])
    advice = slow.advice[0]
    assert linecache.getline(advice.file, advice.line).endswith("# Slow\n")
    if kind != "launch-bound":  # Its gain is in the host's time.
        assert 1 / 2 < advice.estimated_speedup / (slow.microseconds / fixed.microseconds) < 2


@pytest.mark.parametrize("kind", ["uncoalesced-access", "unvectorized-access", "bank-conflict", "underfilled-grid"])
def test_example_on_another_target(tmp_path, kind):
    target = "sm_80" if kind == "bank-conflict" else "gfx942"  # That example's layouts have 32 lanes.
    slow, fixed = (summarize_example(tmp_path, kind, is_fixed=is_fixed, target=target) for is_fixed in (False, True))
    assert (get_kinds(slow)[:1], kind in get_kinds(fixed), slow.is_measured) == ([kind], False, False)


@pytest.mark.parametrize("name", problems.PROBLEMS)
def test_good_kernel_gets_no_advice(name, monkeypatch):
    monkeypatch.setattr(torch, "randn", torch.empty)
    summary = summarize_launches(problems.PROBLEMS[name]("cpu", 4096).launch)
    assert (summary.advice, summary.notes) == ([], [])
    if name.startswith("matmul"):
        assert (summary.bound, summary.memory_bytes) == ("tensor cores", 3 * 2 * 4096**2)
        assert summary.counts["flops"] == pytest.approx(2 * 4096**3, rel=0.01)


@triton.jit
def copy_rows(source, starts, target, row_stride, unrelated, WIDTH: tl.constexpr):
    first_index = tl.load(starts + tl.program_id(0))
    values = tl.load(source + first_index + tl.arange(0, WIDTH))
    tl.store(target + tl.program_id(0) * row_stride + tl.arange(0, WIDTH), values + unrelated)


@pytest.mark.parametrize(
    ("source_offset", "expected", "unexpected"),
    [(0, ["`first_index`"], ["`source` is", "row_stride"]), (1, ["`first_index`", "`source` is"], ["unrelated"])],
)
def test_alignment_advice_names_exactly_the_causes(source_offset, expected, unexpected):
    source, target = (torch.empty(4096 * 4096 + 1, dtype=torch.int8) for _ in range(2))
    starts = torch.arange(4096, dtype=torch.int32) * 4096
    summary = summarize_launches(lambda: copy_rows[(4096,)](source[source_offset:], starts, target, 4096, 3, 4096))
    (advice,) = summary.advice
    assert [text in advice.message for text in expected + unexpected] == [
        text in expected for text in expected + unexpected
    ]


@triton.jit
def gather(x, indices, out, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(x + tl.load(indices + offsets)))


@pytest.mark.parametrize("multiplier", [1, 4099])
def test_coalescing_depends_on_the_loaded_indices(multiplier):
    x, indices = torch.empty(1 << 21), (torch.arange(1 << 21) * multiplier % (1 << 21)).int()
    summary = summarize_launches(lambda: gather[(2048,)](x, indices, torch.empty_like(x), 1024))
    assert ("uncoalesced-access" in get_kinds(summary)) == (multiplier > 1)


@triton.jit
def sum_products(a, b, c, SIDE: tl.constexpr, FORM: tl.constexpr):
    rows, columns = tl.program_id(0) * 32 + tl.arange(0, 32), tl.program_id(1) * 32 + tl.arange(0, 32)
    state, total = tl.zeros((32, 32), tl.float32), tl.zeros((32,), tl.float32)
    for k in range(0, SIDE, 16 if FORM == "broadcast" else 1):
        if FORM == "broadcast":
            left = tl.load(a + rows[:, None] * SIDE + k + tl.arange(0, 16)[None, :])
            right = tl.load(b + columns[:, None] * SIDE + k + tl.arange(0, 16)[None, :])
            state += tl.sum(left[:, None, :] * right[None, :, :], 2)
        else:
            state += tl.load(a + k * SIDE + rows)[:, None] * tl.load(b + k * SIDE + columns)[None, :]
        if FORM == "recurrence":
            total += tl.sum(state, 0)
    tl.store(c + rows[:, None] * SIDE + columns[None, :], state + total[None, :])


@pytest.mark.parametrize("form", ["broadcast", "outer", "recurrence"])
def test_matrix_product_is_recognized_without_a_dot(form):
    summary = summarize_launches(lambda: sum_products[(32, 32)](*torch.empty(3, 1024, 1024), 1024, form))
    assert ("tensor-cores-unused" in get_kinds(summary)) == (form != "recurrence")


@triton.jit
def multiply_vectors(a, b, c, row_count, SIDE: tl.constexpr, FORM: tl.constexpr):
    index, k = tl.program_id(0), tl.arange(0, SIDE)
    row, column = (index // row_count, index % row_count) if FORM == "flat" else (index, tl.program_id(1))
    if FORM == "batched":
        row = row * tl.num_programs(1) + column
    tl.store(c + index, tl.sum(tl.load(a + row * SIDE + k) * tl.load(b + column * SIDE + k)))


@pytest.mark.parametrize(
    ("form", "grid", "is_product"),
    [
        ("grid", (256, 256), True),
        ("flat", (65536,), True),
        ("grid", (65536, 2), False),
        ("batched", (256, 256), False),
    ],
)
def test_matrix_product_is_recognized_across_programs(form, grid, is_product):
    a, b = (torch.empty(256 if is_product else 65536, 256) for _ in range(2))
    summary = summarize_launches(lambda: multiply_vectors[grid](a, b, torch.empty(65536), 256, 256, form))
    assert ("tensor-cores-unused" in get_kinds(summary)) == is_product


@triton.jit
def multiply_in_while_loop(a, b, c, side):
    rows, columns, k = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 128), tl.arange(0, 64)
    left, right = a + rows[:, None] * side + k[None, :], b + k[:, None] * 128 + columns[None, :]
    accumulator, start = tl.zeros((128, 128), tl.float32), 0
    while start < side:
        accumulator = tl.dot(tl.load(left), tl.load(right), accumulator)
        left, right, start = left + 64, right + 64 * 128, start + 64
    tl.store(c + rows[:, None] * 128 + columns[None, :], accumulator)


def test_while_loop_with_a_dot_is_unpipelined():
    a, b, c = (torch.empty(shape, dtype=torch.float16) for shape in [(16384, 1024), (1024, 128), (16384, 128)])
    advice = summarize_launches(lambda: multiply_in_while_loop[(128,)](a, b, c, 1024, num_warps=8)).advice[0]
    assert (advice.kind, "`while` loop" in advice.message) == ("unpipelined-loop", True)


@triton.jit
def accumulate_rows(x, out, row_count, WIDTH: tl.constexpr, IS_IN_PLACE: tl.constexpr):
    columns = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    for row in tl.range(row_count, num_stages=1):
        offsets = row * tl.num_programs(0) * WIDTH + columns
        tl.store((x if IS_IN_PLACE else out) + offsets + tl.num_programs(0) * WIDTH, tl.load(x + offsets) + 1)


@pytest.mark.parametrize("is_in_place", [False, True])
def test_pipelining_is_not_advised_across_a_store_to_the_same_tensor(is_in_place):
    x, out = torch.empty(2, 65, 132 * 512)
    summary = summarize_launches(lambda: accumulate_rows[(132,)](x, out, 64, 512, is_in_place))
    assert ("unpipelined-loop" in get_kinds(summary)) != is_in_place


@triton.jit
def accumulate_steps(x, out, step_count, IS_SCAN: tl.constexpr):
    columns, state = tl.program_id(0) * 128 + tl.arange(0, 128), tl.zeros((128,), tl.float32)
    for step in range(step_count):
        values = tl.load(x + step * 1024 + columns)
        state += values
        tl.store(out + step * 1024 + columns, state if IS_SCAN else values)
    tl.store(out + columns, state)


@pytest.mark.parametrize("is_scan", [False, True])
def test_splitting_a_recurrent_loop_is_not_advised(is_scan):
    summary = summarize_launches(lambda: accumulate_steps[(8,)](*torch.empty(2, 256, 1024), 256, is_scan))
    assert get_kinds(summary)[0] == ("unpipelined-loop" if is_scan else "underfilled-grid")


@pytest.mark.parametrize(("warp_count", "kind"), [(1, "low-occupancy"), (4, "launch-bound")])
def test_tiny_programs(warp_count, kind):
    x, indices = torch.empty(1 << 22), torch.arange(1 << 22, dtype=torch.int32)
    summary = summarize_launches(lambda: gather[(1 << 17,)](x, indices, x, 32, num_warps=warp_count))
    assert get_kinds(summary) == [kind]


@triton.jit
def sum_wrapped_columns(x, out, column_count):
    rows, columns = tl.arange(0, 64), (tl.program_id(0) * 128 + tl.arange(0, 128)) % column_count
    values = tl.load(x + (tl.program_id(1) * 64 + rows[:, None]) * column_count + columns[None, :])
    tl.store(out + (tl.program_id(1) * 32 + tl.program_id(0)), tl.max(values))


def test_a_remainder_by_an_unaligned_size_is_named_as_the_cause():
    x = torch.empty(16384, 4095, dtype=torch.int8)
    advice = summarize_launches(lambda: sum_wrapped_columns[(32, 256)](x, torch.empty(8192), 4095)).advice[0]
    assert (advice.kind, "`column_count` is 4095" in advice.message) == ("unvectorized-access", True)


@triton.jit
def sum_row_blocks(x, out, width, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        total += tl.load(x + tl.program_id(0) * width + start + tl.arange(0, BLOCK))
    tl.store(out + tl.program_id(0), tl.sum(total))


@pytest.mark.parametrize(("block", "kinds"), [(1, ["unvectorized-access"]), (16, ["unvectorized-access"]), (1024, [])])
def test_blocks_with_fewer_elements_than_threads(block, kinds):
    x = torch.empty(4096, 4096, dtype=torch.float16)
    summary = summarize_launches(lambda: sum_row_blocks[(4096,)](x, torch.empty(4096), 4096, block))
    assert get_kinds(summary)[:1] == kinds
    assert all("for 128 threads" in advice.message for advice in summary.advice[:1])


def test_the_loads_of_an_unrolled_loop_overlap():
    x = torch.empty(1 << 20)
    summary = summarize_launches(lambda: sum_row_blocks[(1,)](x, torch.empty(1), len(x), 128))
    assert summary.microseconds / (len(x) // 128) < 0.15  # One round trip to the cache takes 0.3 us.
