"""Programs that run as a batch compute what they do one at a time, and give the same findings."""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tritonkit
from tritonkit.compiler.executor import executor
from tritonkit.compiler.gsan import barrier_clocks
from tritonkit.compiler.gsan.cpu import batch_observer


@pytest.fixture
def compare_with_serial(monkeypatch):
    """Return a function that runs `launch(*tensors)` both ways. It returns whether batches ran, and the findings."""
    monkeypatch.setattr(executor, "BATCH_ELEMENT_COUNT", 1 << 11)  # Most launches then have several batches.

    def run_both(launch, *tensors):
        outcomes, results = [], []

        def record_outcome(*args):
            outcomes.append(executor.execute_batched(*args))
            return outcomes[-1]

        for execute in record_outcome, lambda *_: False:
            monkeypatch.setattr(batch_observer, "execute_batched", execute)
            copies = [tensor.clone() for tensor in tensors]
            with tritonkit.check(quiet=True, predict_overflow=False) as report:
                launch(*copies)
            findings = [(finding.kind, finding.count, finding.accesses) for finding in report.findings]
            results.append((copies, findings, report.unchecked))
        torch.testing.assert_close(results[0][0], results[1][0], rtol=0, atol=0)
        assert results[0][1:] == results[1][1:]
        return outcomes[-1:] == [True], sorted({kind for kind, *_ in results[0][1]})

    torch.manual_seed(0)
    return run_both


@triton.jit(noinline=True)
def count_steps(n):
    steps = 0
    while n > 1:
        n = tl.where(n % 2 == 0, n // 2, 3 * n + 1)
        steps += 1
    return steps


@triton.jit
def diverge(x, lengths, out):
    row, j = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0), tl.arange(0, 64)
    length = tl.load(lengths + row)
    if length == 3:
        return
    total, pointers = tl.zeros([64], tl.float32), x + j
    for k in range(row % 3, length, 1 + row % 2):
        if k % 2 == row % 2:
            total += tl.load(pointers, j < 50 + k, other=1.0)
        else:
            total -= count_steps(k + row)
        pointers += 5
    tl.store(out + row * 64 + j, total)


def test_branches_loops_calls_and_early_returns(compare_with_serial):
    tensors = torch.randn(128), torch.randint(0, 9, (70,), dtype=torch.int32), torch.zeros(70, 64)
    assert compare_with_serial(diverge[(10, 7)], *tensors) == (True, [])


@triton.jit
def increment_some_rows(x, row_mask):
    if tl.load(row_mask + tl.program_id(0), tl.program_id(0) % 200 == 0, other=0):
        j = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(x + j, tl.load(x + j) + 1)


def test_idle_programs_run_in_larger_batches(compare_with_serial, monkeypatch):
    batch_sizes, run_kernel = [], executor.BatchInterpreter.run_kernel

    def record_size(interpreter, batch):
        batch_sizes.append(batch.whole_size)
        run_kernel(interpreter, batch)

    monkeypatch.setattr(executor.BatchInterpreter, "run_kernel", record_size)
    tensors = torch.zeros(240, 1024), torch.ones(240, dtype=torch.int32)
    assert compare_with_serial(increment_some_rows[(240,)], *tensors) == (True, [])
    assert batch_sizes == [2, 2, *[32] * 7, 2, 10]


@triton.jit
def rearrange(x, out, indices):
    i, j = tl.arange(0, 8)[:, None], tl.arange(0, 16)[None, :]
    tile, shared = tl.load(x + tl.program_id(0) * 128 + i * 16 + j), tl.load(x + 127 - i - 8 * j)
    left, right = tl.split(tl.reshape(tl.trans(tile), [8, 8, 2]))
    tile = tl.reshape(tl.join(right, left + tl.sum(shared, 1)[:, None]), [8, 16])
    tile = tl.gather(tl.cumsum(tile, 0, reverse=True), (i * j) % 16, 1) + tl.sort(tile, 1) + tl.max(tile)
    first = tl.reshape(tl.program_id(0) + tl.arange(0, 1), [])
    tl.store(out + tl.program_id(0) * 128 + i * 16 + j, tile + tl.rand(1, first + j))
    tl.store(indices + tl.program_id(0) * 16 + tl.arange(0, 16), tl.argmax(tile, 0))


def test_shape_ops_reductions_and_scans(compare_with_serial):
    tensors = torch.randn(20, 128), torch.zeros(20, 128), torch.zeros(20, 16, dtype=torch.int32)
    assert compare_with_serial(rearrange[(20,)], *tensors) == (True, [])


@triton.jit
def copy_rows(x, rows, out, stride, first, last, period):
    i, j = tl.program_id(0) * 4 + tl.arange(0, 4), tl.arange(0, 32)[None, :]
    mask = (j >= first) & (j < last) & (i < 78)[:, None]
    values = tl.load(x + tl.load(rows + i)[:, None] * 40 + j % period * stride, mask, other=-1.0)
    tl.store(out + i[:, None] * 32 + j, values, j < last + 1)


@pytest.mark.parametrize("scalars", [(1, 0, 32, 32), (1, 3, 29, 33), (0, 0, 20, 7), (-1, 5, 6, 32), (2, 9, 0, 32)])
def test_strided_and_masked_accesses(compare_with_serial, scalars):
    tensors = torch.randn(12, 40), torch.randint(1, 10, (80,), dtype=torch.int32), torch.zeros(80, 32)
    assert compare_with_serial(lambda *tensors: copy_rows[(20,)](*tensors, *scalars), *tensors) == (True, [])


@triton.jit
def compare_wrapped(out, start):
    j = tl.arange(0, 16)
    wrapped = start + tl.program_id(0) + j * 2
    tl.store(out + tl.program_id(0) * 16 + j, wrapped.to(tl.int64) + (wrapped > 5))


def test_a_range_that_wraps(compare_with_serial):
    out = torch.zeros(4, 16, dtype=torch.int64)
    assert compare_with_serial(lambda out: compare_wrapped[(4,)](out, 2**31 - 15), out) == (True, [])


@triton.jit
def multiply_tiles(a, b, c, tile_count, depth):
    for tile in range(tl.program_id(0), tile_count, tl.num_programs(0)):
        total = tl.zeros([64, 16], tl.float32)
        for k in range(0, depth, 16):
            total = tl.dot(a.load([tile * 64, k]), b.load([k, 0]), total)
        c.store([tile * 64, 0], total)


def test_a_pipelined_persistent_matmul_with_tma(compare_with_serial):
    def launch(*tensors):
        descriptors = map(TensorDescriptor.from_tensor, tensors, ([64, 16], [16, 16], [64, 16]))
        multiply_tiles[(4,)](*descriptors, 5, 72, num_stages=3)

    tensors = torch.randint(0, 4, (300, 72)).half(), torch.randint(0, 4, (72, 16)).half(), torch.zeros(300, 16)
    assert compare_with_serial(launch, *tensors) == (True, [])


@triton.jit
def scatter_rows(x, rows, totals, SHIFT: tl.constexpr, BARRIER: tl.constexpr):
    j = tl.arange(0, 128)
    tl.atomic_add(totals + j % 3, j + tl.program_id(0), sem="relaxed")
    row = x + tl.load(rows + tl.program_id(0)) * 128
    tl.store(row + j, tl.load(row + j) + 1)
    if BARRIER:
        tl.debug_barrier()
    tl.atomic_max(totals + 3 + j, tl.load(row + (j + SHIFT) % 128), sem="relaxed")


@pytest.mark.parametrize(
    ("last_row", "shift", "has_barrier", "expected_kinds"),
    [
        (39, 0, False, []),
        (39, 64, True, []),
        (39, 64, False, ["global-race"]),
        (38, 0, False, ["global-race"]),
        (0, 0, False, ["global-race"]),
        (40, 0, False, ["out-of-bounds"]),
    ],
)
def test_a_fault_rolls_the_launch_back(compare_with_serial, last_row, shift, has_barrier, expected_kinds):
    x, totals = torch.arange(40 * 128, dtype=torch.int32), torch.zeros(131, dtype=torch.int32)
    rows = torch.tensor([*range(39), last_row], dtype=torch.int32)
    actual = compare_with_serial(lambda *tensors: scatter_rows[(40,)](*tensors, shift, has_barrier), x, rows, totals)
    assert actual == (not expected_kinds, expected_kinds)


@triton.jit
def add_and_subtract_pairs(x, out):
    j = tl.arange(0, 256)
    operands = [tl.load(x + tl.program_id(0) * 256 + j), tl.load(x + j)]
    text: tl.constexpr = "add.f16x2 $0, $2, $3; sub.f16x2 $1, $2, $3;"
    total, difference = tl.inline_asm_elementwise(text, "=r,=r,r,r", operands, (tl.float16, tl.float16), True, 2)
    tl.store(out + tl.program_id(0) * 256 + j, total * difference)


def test_inline_assembly(compare_with_serial):
    tensors = torch.randn(12, 256).half(), torch.zeros(12, 256).half()
    assert compare_with_serial(add_and_subtract_pairs[(12,)], *tensors) == (True, [])


@triton.jit
def take_tickets(counter, out):
    tl.store(out + tl.atomic_add(counter, 1, sem="relaxed"), tl.program_id(0))


def test_programs_whose_order_matters_run_serially(compare_with_serial):
    tensors = torch.zeros(1, dtype=torch.int32), torch.zeros(9, dtype=torch.int32)
    assert compare_with_serial(take_tickets[(9,)], *tensors) == (False, [])


@pytest.mark.parametrize(("offset", "has_conflicts"), [(128, False), (64, True)])
def test_barriers_are_searched_only_if_threads_conflict_without_them(monkeypatch, offset, has_conflicts):
    @triton.jit
    def store_twice(out, offsets):
        tl.store(out + tl.arange(0, 128), 1.0)
        tl.debug_barrier()
        tl.store(out + tl.load(offsets) + tl.arange(0, 128), 2.0)

    find_barriers = mock.Mock(wraps=barrier_clocks.find_implicit_barriers)
    monkeypatch.setattr(barrier_clocks, "find_implicit_barriers", find_barriers)
    with tritonkit.check(quiet=True, predict_overflow=False) as report:
        store_twice[(1,)](out := torch.zeros(offset + 128), torch.tensor([offset]))
    assert (report.findings, out.tolist()) == ([], [1] * offset + [2] * 128)
    assert find_barriers.called == has_conflicts


@triton.jit
def sum_transposed_tile(x, out):
    j = tl.arange(0, 32)
    tile = tl.load(x + tl.program_id(0) * 1024 + j[:, None] + j[None, :] * 32)
    tl.store(out + tl.program_id(0) * 32 + j, tl.sum(tile, 1) + tl.sum(tl.dot(tile, tile, input_precision="ieee"), 0))


def test_sums_of_a_transposed_load_have_the_same_bits(compare_with_serial):
    assert compare_with_serial(sum_transposed_tile[(4,)], torch.randn(4096), torch.zeros(128)) == (True, [])
