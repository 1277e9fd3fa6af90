"""Launches that a GPU rejects, and kernels that trap or hang. See harness.py for the fault markers."""

import contextlib

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonkit.compiler.errors import KernelFailed
from tritonkit.compiler.gsan import spin_timeout
from tritonkit.compiler.gsan.options import Options
from tritonkit.tests.faults.harness import assert_named_fault


@triton.jit
def write_one(out):
    tl.store(out, 1, tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0)


@pytest.mark.parametrize("grid", [(1, 65_536), (1, 1, 70_000), (2**31,)], ids=str)
def test_grid_over_the_limit_raises_as_in_triton(backend, grid):
    out = backend.zeros(1)
    with backend.check() as report, pytest.raises(RuntimeError, match="limit"):
        write_one[grid](out)
    (finding,) = report.findings
    assert (finding.kind, report.unchecked, out.item()) == ("invalid-launch", [], 0)
    assert [(access.op, access.file) for access in finding.accesses] == [("launch", __file__), ("kernel", __file__)]


@triton.jit
def copy_element(x, out):
    tl.store(out, tl.load(x))


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_host_tensor_must_be_pinned(backend, is_pinned):
    with backend.check() as report:
        x, out = torch.ones(1, pin_memory=is_pinned), torch.zeros(1, device="cuda")
        with contextlib.nullcontext() if is_pinned else pytest.raises(ValueError, match=r"(?i)cpu tensor"):
            copy_element[(1,)](x, out)
        assert out.item() == is_pinned
    findings = [(finding.kind, finding.accesses[0].argument) for finding in report.findings]
    assert (findings, report.unchecked) == ([] if is_pinned else [("invalid-launch", "x")], [])


def test_a_cooperative_grid_must_be_resident(backend):
    with backend.check() as report:
        write_one[(64,)](backend.zeros(1), launch_cooperative_grid=True)
        with pytest.raises(RuntimeError, match="can be resident"):
            write_one[(9000,)](backend.zeros(1), launch_cooperative_grid=True)
    assert [finding.kind for finding in report.findings] == ["invalid-launch"]


@triton.jit
def copy_words(buffer, out, offset, HINT: tl.constexpr):
    i = tl.arange(0, 512)
    start = tl.multiple_of(offset * 2, 16) if HINT else offset * 2  # hint
    tl.store(out + i, tl.load((buffer + start).to(tl.pointer_type(tl.int32)) + i))  # misaligned, hint


@pytest.mark.parametrize(
    ("offset", "has_hint", "fault"), [(2, False, ""), (3, False, "misaligned"), (8, True, ""), (2, True, "hint")]
)
def test_a_misaligned_load(backend, offset, has_hint, fault):
    words, out = backend.randint(0, 99, 600), backend.zeros(512, dtype=torch.int32)
    with backend.check(options=Options()) as report:
        copy_words[(1,)](words.view(torch.uint8), out, offset, has_hint)
    assert_named_fault(report, fault, "invalid-assumption" if has_hint else "misaligned-access", copy_words)
    assert fault or torch.equal(out, words[offset // 2 :][:512])


@triton.jit(do_not_specialize=["stride"])
def fill_blocks(out, stride):
    tl.store(out + tl.program_id(0) * stride + tl.arange(0, 512), tl.program_id(0))  # overlap


@triton.jit
def fill_vectors(out):
    tl.store(out + tl.arange(0, 512), 1.0)  # misaligned


def test_compiled_kernel_with_a_pointer_that_violates_its_specialization(backend):
    out = backend.zeros(1024)
    with backend.check(options=Options()) as report:
        fill_vectors[(1,)](out)[1, 1, 1](out[1:])
    assert_named_fault(report, "misaligned", "misaligned-access", fill_vectors)


@pytest.mark.parametrize("convert", [np.int64, np.int32, torch.tensor])
def test_scalars_that_are_not_python_integers(backend, convert):
    out = backend.zeros(1024)
    with backend.check(options=Options()) as report:
        compiled = fill_blocks.warmup(out, 0, grid=(2,))
        compiled[2, 1, 1](out, convert(512))
        assert report.findings == []
        compiled[2, 1, 1](out, convert(500))
    assert_named_fault(report, "overlap", "global-race", fill_blocks)


@triton.jit
def copy_tile(source, target, load_coordinates, store_coordinates):
    tile = source.load([load_coordinates[0], load_coordinates[1]])  # load
    target.store([store_coordinates[0], store_coordinates[1]], tile)  # store


@pytest.mark.parametrize(
    ("load_coordinates", "store_coordinates", "fault", "kind"),
    [
        ((-3, -8), (3, 8), "", ""),
        ((0, 3), (0, 0), "load", "misaligned-access"),
        ((0, 0), (0, 4), "store", "misaligned-access"),
        ((0, 0), (-2, 0), "store", "out-of-bounds"),
        ((0, 0), (0, -8), "store", "out-of-bounds"),
    ],
)
def test_tma_coordinates(backend, load_coordinates, store_coordinates, fault, kind):
    source, target = (backend.randn(32, 64, dtype=torch.half) for _ in range(2))
    with backend.check(options=Options()) as report:
        copy_tile[(1,)](
            *(TensorDescriptor.from_tensor(x, [8, 32]) for x in (source, target)), load_coordinates, store_coordinates
        )
    assert_named_fault(report, fault, kind, copy_tile)
    assert fault or torch.equal(target[6:11, 16:40], source[:5, :24])
    assert backend.zeros(1).sum() == 0  # The CUDA context is still usable.


@triton.jit
def store_ones(out, descriptor, width, column, IS_DEVICE_SIDE: tl.constexpr, IS_ATOMIC: tl.constexpr):
    if IS_DEVICE_SIDE:
        descriptor = tl.make_tensor_descriptor(out, [8, width], [64, 1], [8, 16])
    if IS_ATOMIC:
        descriptor.atomic_add([0, column], tl.full([8, 16], 1, tl.float16))  # add
    else:
        descriptor.store([0, column], tl.full([8, 16], 1, tl.float16))  # store


@pytest.mark.parametrize("operation", ["store", "add"])
@pytest.mark.parametrize("is_device_side", [False, True])
@pytest.mark.parametrize(("width", "column", "written_end"), [(19, 16, 24), (19, 0, 16), (24, 16, 24)])
def test_tma_store_is_rounded_up_to_16_bytes(backend, width, column, written_end, is_device_side, operation):
    parent = backend.zeros(8, 64, dtype=torch.half)
    descriptor = TensorDescriptor(parent, [8, width], [64, 1], [8, 16])
    with backend.check(options=Options()) as report:
        store_ones[(1,)](parent, descriptor, width, column, is_device_side, operation == "add")
    assert_named_fault(report, operation * (written_end > width), "out-of-bounds", store_ones)
    assert parent[0].nonzero().flatten().tolist() == list(range(column, written_end))


def test_a_tma_store_into_private_padding_is_a_warning(backend):
    with backend.check() as report:
        view = torch.zeros(8, 64, dtype=torch.half, device=backend.device)[:, :19]
        store_ones[(1,)](view, TensorDescriptor.from_tensor(view, [8, 16]), 19, 16, False, False)
    assert [finding.severity for finding in report.findings] == ["warning"]


@triton.jit
def copy_3d_tile(source, target):
    target.store([tl.program_id(0) * 2, 0, 0], source.load([tl.program_id(0) * 2, 0, 0]))


def test_descriptors_of_rank_three_in_a_cluster(backend):
    source, target = backend.randn(4, 64, 64), backend.zeros(4, 64, 64)
    with backend.check_clean():
        copy_3d_tile[(2,)](*(TensorDescriptor.from_tensor(x, [2, 64, 64]) for x in (source, target)), num_ctas=2)
    assert torch.equal(source, target)


@triton.jit(debug=True)
def require_positive(x):
    tl.device_assert(tl.load(x + tl.program_id(0) * 4 + tl.arange(0, 4)) > 0, "x must be positive")  # negative


@pytest.mark.parametrize("fault", ["", "negative"])
def test_a_failed_assertion_is_a_finding(cpu, fault):
    with cpu.check() as report, contextlib.suppress(*[KernelFailed] * bool(fault)):
        require_positive[(2,)](cpu.tensor([1, 2, 3, 4, 5, -6 if fault else 6, 7, 8]))
    assert_named_fault(report, fault, "assertion-failure", require_positive)
    for finding in report.findings:
        assert ("x must be positive" in finding.message, finding.accesses[0].program) == (True, (1, 0, 0))


@triton.jit
def wait_for_grid(counter):
    tl.atomic_add(counter, 1)
    while tl.atomic_add(counter, 0, sem="acquire") < tl.num_programs(0):  # not resident
        pass


@pytest.mark.parametrize(("program_count", "fault"), [(200, ""), (600, "not resident")])
def test_a_grid_barrier_needs_every_program_resident(backend, program_count, fault, monkeypatch):
    monkeypatch.setattr(spin_timeout, "TIMEOUT_SECONDS", 0.5)
    with backend.check() as report, contextlib.suppress(*[KernelFailed] * bool(fault)):
        wait_for_grid[(program_count,)](backend.zeros(1, dtype=torch.int32), num_warps=32)
    assert_named_fault(report, fault, "deadlock", wait_for_grid)


@triton.jit
def count_spins(flag, counts, COUNTER_KIND: tl.constexpr):
    count, delay = 0, 1
    while tl.atomic_cas(flag, 1, 1) != 1:  # never set
        count += 1
        delay = tl.minimum(delay * 2, 64)
        if COUNTER_KIND == "stored":
            tl.store(counts, count)
        if COUNTER_KIND == "atomic":
            tl.atomic_add(counts, 1, sem="relaxed")
    tl.store(counts + 1, count + delay)


@pytest.mark.parametrize("counter_kind", ["register", "stored", "atomic"])
def test_spin_wait_that_counts_its_iterations_is_a_deadlock(backend, counter_kind, monkeypatch):
    monkeypatch.setattr(spin_timeout, "TIMEOUT_SECONDS", 0.5)
    with backend.check() as report, contextlib.suppress(KernelFailed):
        count_spins[(1,)](backend.zeros(1, dtype=torch.int32), backend.zeros(2, dtype=torch.int32), counter_kind)
    assert_named_fault(report, "never set", "deadlock", count_spins)


@triton.jit
def signal_after_count(flags, out):
    """Spin for 300 iterations in program 0, and in program 1 until program 2 has counted 600 iterations."""
    count = 0
    if tl.program_id(0) == 0:
        while (tl.atomic_add(flags, 0) == 0) & (count < 300):
            count += 1
        tl.store(out, count)
    elif tl.program_id(0) == 1:
        while tl.atomic_add(flags + 1, 0) == 0:
            pass
        tl.atomic_xchg(flags + 2, 1)
    else:
        while tl.atomic_add(flags + 2, 0) == 0:
            count += 1
            if count == 600:
                tl.atomic_xchg(flags + 1, 1)


def test_spin_wait_that_a_counter_terminates_is_not_a_deadlock(backend):
    out = backend.zeros(1)
    with backend.check_clean():
        signal_after_count[(3,)](backend.zeros(3, dtype=torch.int32), out)
    assert out.item() == 300
