"""Control flow, atomics, and programs that wait for each other."""

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.compat.targets import TARGETS
from tritonkit.compiler.errors import KernelFailed, UnsupportedKernel
from tritonkit.compiler.executor.executor import execute_plain
from tritonkit.compiler.runtime.hooks.launch import intercept_launches
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver


@triton.jit(noinline=True)
def collatz_step(n):
    if n % 2 == 0:
        return n // 2, 0
    return 3 * n + 1, 1


@triton.jit
def collatz(out, skipped_value):
    n = tl.program_id(0) + 1
    if n == skipped_value:
        return
    step_count, odd_count = 0, 0
    while n != 1:
        n, was_odd = collatz_step(n)
        step_count, odd_count = step_count + 1, odd_count + was_odd
    for countdown in range(odd_count, 0, -2):
        step_count += 1000 * countdown
    tl.store(out + tl.program_id(0), step_count)


def test_loops_branches_calls_and_returns(backend):
    out = backend.zeros(7, dtype=torch.int32)
    with backend.check_clean():
        collatz[(7,)](out, 4)
    assert out.tolist() == [0, 1, 2007, 0, 1005, 2008, 9016]


@triton.jit
def sum_scalars(out, flag, large_integer, float_value, none_argument, pair):
    tl.static_assert(none_argument is None)
    pointer = out + ((tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0))
    tl.store(pointer, flag + (large_integer >> 60) + float_value + pair[0] * pair[1] + tl.program_id(1))


def test_scalar_arguments_and_the_grid(backend):
    out = backend.zeros(2, 3, 4)
    with backend.check_clean():
        sum_scalars[(4, 3, 2)](out, True, 2**64 - 1, 0.5, None, (1, -7))
        sum_scalars[(0, 3, 2)](out, True, 2**64 - 1, 9.5, None, (1, -7))
    assert torch.equal(out.cpu(), 9.5 + torch.arange(3.0).view(1, 3, 1).expand(2, 3, 4))


@triton.jit
def apply_atomics(slots, values, out, old_values):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    slot, v = tl.load(slots + i), tl.load(values + i)
    tl.atomic_add(out + slot, v, i != 5)
    tl.atomic_max(out + 8 + slot, v)
    tl.atomic_min(out + 16 + slot, v)
    tl.store(old_values + i, tl.atomic_add(out + 24 + slot, 1, sem="relaxed"))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32], ids=str)
def test_atomics_with_repeated_addresses(backend, dtype):
    slots, values = backend.randint(0, 8, 192, dtype=torch.int64), backend.randint(-50, 50, 192, dtype=dtype)
    out, old_values = backend.zeros(4, 8, dtype=dtype), backend.zeros(192, dtype=dtype)
    with backend.check_clean():
        apply_atomics[(3,)](slots, values, out, old_values)
    zeros = torch.zeros_like(out[0])
    assert torch.equal(out[0], zeros.index_add(0, slots, values.index_fill(0, backend.tensor([5]), 0)))
    assert torch.equal(out[1], zeros.scatter_reduce(0, slots, values, "amax"))
    assert torch.equal(out[2], zeros.scatter_reduce(0, slots, values, "amin"))
    assert all(sorted(old_values[slots == slot].tolist()) == list(range(int(out[3, slot]))) for slot in range(8))


@triton.jit
def apply_bitwise_atomics(words, old_values):
    i = tl.arange(0, 4)
    tl.atomic_or(words + i * 0, 1 << i)
    tl.atomic_and(words + 1 + i * 0, ~(1 << i))
    tl.atomic_xor(words + 2 + i * 0, 3 << i)
    tl.store(old_values, tl.atomic_xchg(words + 3, 9))
    tl.store(old_values + 1 + i, tl.atomic_cas(words + 4 + i, 254 + i % 2, i))


def test_bitwise_atomics_and_swaps(backend):
    words, old_values = backend.tensor([0] + [255] * 7, torch.int32), backend.zeros(5, dtype=torch.int32)
    with backend.check_clean():
        apply_bitwise_atomics[(1,)](words, old_values)
    assert (words.tolist(), old_values.tolist()) == ([15, 240, 238, 9, 255, 1, 255, 3], [255] * 5)


@triton.jit
def wait_for_successor(flags, last_program):
    if tl.program_id(0) < last_program:
        while tl.atomic_add(flags + tl.program_id(0) + 1, 0) == 0:  # waits
            pass
    tl.atomic_xchg(flags + tl.program_id(0), 1)


def test_waiting_program_yields(cpu):
    flags = cpu.zeros(21, dtype=torch.int32)
    with cpu.check_clean():
        wait_for_successor[(20,)](flags, 19)
    assert flags.sum() == 20


def test_unsatisfiable_wait_is_a_deadlock(cpu):
    with cpu.check() as report, pytest.raises(KernelFailed, match="can never finish"):
        wait_for_successor[(20,)](cpu.zeros(21, dtype=torch.int32), 20)
    (finding,) = report.findings
    with open(finding.accesses[0].file) as source:
        assert source.readlines()[finding.accesses[0].line - 1].endswith("# waits\n")
    assert finding.kind == "deadlock"


@triton.jit
def wait_at_grid_barrier(arrival_count):
    tl.atomic_add(arrival_count, 1)
    while tl.atomic_add(arrival_count, 0) < tl.num_programs(0):
        pass


def test_grid_barrier_completes_with_many_programs(cpu):
    arrival_count = cpu.zeros(1, dtype=torch.int32)
    with cpu.check_clean():
        wait_at_grid_barrier[(2000,)](arrival_count)
    assert arrival_count == 2000


@triton.jit(debug=True)
def print_and_assert(x):
    v = tl.load(x + tl.arange(0, 2))
    tl.device_print("v", v)
    tl.device_assert(v >= 0, "negative")


def test_print_and_assert(cpu, capsys):
    with cpu.check() as report, pytest.raises(KernelFailed, match="negative"):
        print_and_assert[(1,)](cpu.tensor([3, -1]))
    assert "pid (0, 0, 0) idx (1) v: -1\n" in capsys.readouterr().out
    assert ([finding.kind for finding in report.findings], report.unchecked) == (["assertion-failure"], [])


@triton.jit
def shuffle(x):
    v = tl.load(x + tl.arange(0, 128))
    tl.store(
        x, tl.sum(tl.inline_asm_elementwise("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "=r,r", [v], tl.int32, True, 1))
    )


def test_unsupported_op_stops_the_launch_and_is_unchecked(cpu):
    with cpu.check() as report, pytest.raises(UnsupportedKernel, match=r"shfl\.sync"):
        shuffle[(1,)](cpu.zeros(128, dtype=torch.int32))
    assert [entry.kernel for entry in report.unchecked] == ["shuffle"]


@triton.jit
def store_past_the_end(out):
    tl.store(out + tl.arange(0, 64), 1)


def test_a_failure_of_an_unchecked_launch_names_its_kernel_and_line():
    line = store_past_the_end.fn.__code__.co_firstlineno + 2
    message = rf"in store_past_the_end at .*programs_test.py:{line}, .* outside every tensor: run `tritonkit check`"
    with (
        use_virtual_driver(TARGETS["sm_90"]),
        intercept_launches(execute_plain),
        pytest.raises(KernelFailed, match=message),
    ):
        store_past_the_end[(2,)](torch.zeros(4))
