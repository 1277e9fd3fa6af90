"""Counts against their definitions, and the sampling that produces them."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.performance import sampling
from tritonkit.compiler.performance.transactions import INACTIVE, count_global_transactions, count_wavefronts
from tritonkit.tests.compiler.performance.analysis import find_line, summarize_launches
from tritonkit.tools.bench.workloads import standard


def test_sectors_match_a_count_of_sets():
    generator = np.random.default_rng(0)
    for vector_bytes in (1, 4, 16):
        addresses = generator.integers(0, 200, (6, 32)) * vector_bytes
        addresses[generator.random(addresses.shape) < 0.3] = addresses[0] = INACTIVE
        rows = [{address // 32 for address in row if address != INACTIVE} for row in addresses.tolist()]
        load, store = (count_global_transactions(addresses, vector_bytes, is_load=flag) for flag in (True, False))
        assert (load.requests, load.sectors) == (5, sum(map(len, rows)))
        assert (load.transferred_bytes, store.transferred_bytes) == (32 * len(set.union(*rows)), 32 * load.sectors)


@pytest.mark.parametrize(
    ("stride", "vector_bytes", "expected"),
    [(0, 4, (1, 1)), (1, 1, (1, 1)), (4, 4, (1, 1)), (8, 4, (2, 1)), (128, 4, (32, 1)), (132, 4, (1, 1)),
     (8, 8, (2, 2)), (16, 16, (4, 4)), (128, 16, (32, 4)), (144, 16, (4, 4)), (0, 16, (2, 2))],
)  # fmt: skip
def test_wavefronts_of_a_strided_load(stride, vector_bytes, expected):
    assert count_wavefronts(np.arange(32)[None] * stride, vector_bytes, 32, can_broadcast=True) == expected


@triton.jit
def copy_strided(x, out, stride, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets * stride, offsets < count)
    tl.store(out + offsets, values * values, offsets < count)


@pytest.mark.parametrize(
    ("target", "stride", "count", "vector_bytes", "requests", "sectors"),
    [
        ("sm_90", 1, 8192, 16, 64, 1024),
        ("sm_90", 1, 1024 + 128, 16, 9, 144),
        ("sm_90", 16, 8192, 4, 256, 8192),
        ("gfx942", 1, 8192, 16, 32, 1024),
    ],
)
def test_requests_and_sectors_of_a_load(target, stride, count, vector_bytes, requests, sectors):
    x = torch.empty(8192 * stride)
    summary = summarize_launches(lambda: copy_strided[(8,)](x, torch.empty(8192), stride, count, 1024), target)
    line = find_line(summary, "tl.load")
    assert (line.vector_bytes, line.counts["requests"], line.counts["sectors"]) == (vector_bytes, requests, sectors)
    assert (line.counts["requested_bytes"], summary.counts["flops"]) == (4 * count, 8192)


@triton.jit
def transpose_exp(x, out, SIDE: tl.constexpr):
    offsets = tl.program_id(0) * SIDE * SIDE + tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    values = tl.load(x + offsets)
    weights = tl.exp(tl.sin(values))
    tl.store(out + offsets, tl.trans(weights))


def test_layout_conversion_and_arithmetic_are_attributed_to_their_lines():
    summary = summarize_launches(lambda: transpose_exp[(4096,)](*torch.empty(2, 4096, 32, 32), 32))
    # Each tile of 4,096 bytes is written and read once, 128 bytes at a time.
    assert (summary.counts["layout_conversions"], summary.counts["shared_wavefronts"]) == (4096, 4096 * 64)
    assert [find_line(summary, text).bound for text in ("tl.load", "tl.exp")] == ["memory", "arithmetic"]
    assert summary.spilled_registers == 0  # The stack frame holds only an array of `sin`.
    assert sum(line.microseconds for line in summary.lines) == pytest.approx(summary.microseconds)


@triton.jit
def count_down(lengths, x, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for _ in range(3):
        for step in range(tl.load(lengths + tl.program_id(0))):
            total += tl.load(x + step % 4 * BLOCK + tl.arange(0, BLOCK))
    if tl.program_id(0) == 777:
        tl.store(x + tl.arange(0, BLOCK), total)


def test_long_loops_and_rare_branches_are_counted_exactly():
    lengths = torch.full((1000,), 2, dtype=torch.int32)
    lengths[123] = 1_000_000_000
    summary = summarize_launches(lambda: count_down[(1000,)](lengths, torch.empty(512), 128))
    assert find_line(summary, "total +=").counts["requested_bytes"] == 3 * int(lengths.sum()) * 512
    assert find_line(summary, "tl.store").counts["requested_bytes"] == 512
    assert summary.imbalance == pytest.approx(1000, rel=0.01)


def test_analysis_of_a_lock_writes_nothing_and_terminates():
    x, sums, locks = torch.ones(64, 128), torch.zeros(4, 128), torch.tensor([0, 1, 0, 0], dtype=torch.int32)
    summary = summarize_launches(lambda: standard.locked_sum[(64,)](x, sums, locks, 128, 4, 128))
    assert (sums.any(), locks.tolist(), summary.notes) == (False, [0, 1, 0, 0], [])
    assert find_line(summary, "tl.store").counts["requested_bytes"] == 2 * x.nbytes


@triton.jit
def drain_queue(counter, x, tile_count, IS_ATOMIC: tl.constexpr):
    tile = tl.program_id(0)
    while tile < tile_count:
        tl.store(x + tile % 4 * 128 + tl.arange(0, 128), 1.0)
        tile = tl.atomic_add(counter, 1) if IS_ATOMIC else tile + 1


@pytest.mark.parametrize(("is_atomic", "note"), [(True, "depends on other programs"), (False, "only up to")])
def test_unknown_trip_count_is_reported_and_draws_no_advice(is_atomic, note, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_WHILE_ITERATIONS", 100)
    counter = torch.zeros(1, dtype=torch.int32)
    summary = summarize_launches(lambda: drain_queue[(2,)](counter, torch.empty(512), 1 << 30, is_atomic))
    assert (summary.advice, int(counter), len(summary.notes)) == ([], 0, 1)
    assert note in summary.notes[0]


@triton.jit
def sum_pages(table, pages, out, page_count):
    total, lanes = tl.zeros((128,), tl.float32), tl.arange(0, 128)
    for step in tl.range(page_count, num_stages=4):
        total += tl.load(pages + tl.load(table + step * 128 + lanes))
    tl.store(out + lanes, total)


@pytest.mark.parametrize(("stride", "sectors_per_page"), [(1, 16), (8, 128)])
def test_indices_that_are_pipelined_through_shared_memory_are_real(stride, sectors_per_page):
    table = torch.arange(8 * 128, dtype=torch.int32) * stride
    summary = summarize_launches(lambda: sum_pages[(1,)](table, torch.empty(8192), torch.empty(128), 8))
    assert summary.shared_bytes
    assert summary.counts["sectors"] == 8 * (16 + sectors_per_page) + 16


def test_launches_with_new_sizes_are_analyzed_logarithmically_often():
    x, counts = torch.empty(1 << 20), range(1 << 19, 1 << 20, 1024)
    summary = summarize_launches(lambda: [copy_strided[(count // 1024,)](x, x, 1, count, 1024) for count in counts])
    assert (summary.launches, summary.analyzed_launches) == (512, 8 + 6)
    assert summary.counts["requested_bytes"] == 8 * np.mean(counts)


@triton.jit
def multiply_tile(a, b, c):
    rows, k = tl.arange(0, 128), tl.arange(0, 64)
    left, right = tl.load(a + rows[:, None] * 64 + k[None, :]), tl.load(b + k[:, None] * 128 + rows[None, :])
    product = tl.dot(left, right)
    tl.store(c + rows[:, None] * 128 + rows[None, :], product)


def test_wavefronts_include_the_operands_of_wgmma():
    a, b = torch.empty(2, 128 * 64, dtype=torch.float16)
    summary = summarize_launches(lambda: multiply_tile[(1,)](a, b, torch.empty(128, 128), num_warps=8))
    # Each of two warp groups reads its half of `a` and all of `b`.
    assert find_line(summary, "tl.dot").counts["shared_wavefronts"] == (a.nbytes + 2 * b.nbytes) // 128
