"""Autotuning that repeats an in-place update, and configurations whose results differ."""

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.tests.faults.harness import assert_named_fault

MUTATION, MISMATCH = "autotune-mutation", "autotune-mismatch"


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)


def tune(kernel, *blocks, **keywords):
    return triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], [], **keywords)(kernel)


def cover(count):
    return lambda meta: (triton.cdiv(count, meta["BLOCK"]),)


@triton.jit
def scale_and_clamp(x, out, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.minimum(factor * tl.load(x + i), 0.5))  # mutation


@pytest.mark.parametrize(
    ("factor", "is_in_place", "restored_names", "fault"),
    [(0.9999, True, [], "mutation"), (0.9999, True, ["out"], ""), (1.0, True, [], ""), (0.9999, False, [], "")],
    ids=["aliased", "restored", "idempotent", "separate"],
)
def test_in_place_update(device, factor, is_in_place, restored_names, fault):
    x = device.randn(128)
    out, expected = x if is_in_place else device.zeros(128), (factor * x).clamp(max=0.5)
    with device.check() as report:
        tune(scale_and_clamp, 64, 128, restore_value=restored_names)[cover(128)](x, out, factor)
    assert_named_fault(report, fault, MUTATION, scale_and_clamp)
    assert report.launches == 3
    if fault:
        assert "restore_value=['out']" in report.errors[0].message
    else:
        assert torch.equal(out, expected)


@triton.jit
def sum_split(x, total, BLOCK: tl.constexpr):
    partial = tl.sum(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)))
    if BLOCK == 256:
        tl.store(total, partial)
    else:
        tl.atomic_add(total, partial)  # mutation


@pytest.mark.parametrize("is_reset", [False, True])
def test_only_a_later_configuration_accumulates(device, is_reset):
    with device.check() as report:
        kernel = tune(sum_split, 256, 64, reset_to_zero=["total"] * is_reset)
        kernel[cover(256)](device.randn(256), device.zeros(1))
    assert_named_fault(report, "mutation" * (not is_reset), MUTATION, sum_split)


@triton.jit
def sum_blocks(x, sums, BLOCK: tl.constexpr):
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))))


@triton.jit
def sum_row(x, total, width, BLOCK: tl.constexpr):
    partials = tl.zeros([BLOCK], x.dtype.element_ty)
    for start in range(0, width // BLOCK * BLOCK, BLOCK):
        partials += tl.load(x + start + tl.arange(0, BLOCK))
    tl.store(total, tl.sum(partials))  # mismatch


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [1024, 1024 - 32])
def test_a_dropped_tail_is_a_mismatch_and_rounding_is_not(device, dtype, width):
    with device.check() as report:
        tune(sum_row, 32, 256)[(1,)](device.randn(1024, dtype=dtype).abs(), device.zeros(1, dtype=dtype), width)
    assert_named_fault(report, "mismatch" * (width < 1024), MISMATCH, sum_row)
    for finding in report.findings:
        assert "with BLOCK=32, and " in finding.message
        assert finding.message.endswith("with BLOCK=256")
        assert [launch.scalars["BLOCK"] for launch in finding.launches] == [32, 256]


def test_terms_that_cancel_and_partial_sums_are_no_mismatch(device):
    x = device.randn(1024)
    with device.check_clean():
        tune(sum_row, 32, 256)[(1,)](x - x.mean(), device.zeros(1), 1024)
        tune(sum_blocks, 64, 256)[cover(1024)](x, device.zeros(16))


@triton.jit
def copy_block(x, out, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i))  # mismatch


def test_an_earlier_configuration_does_not_hide_unwritten_elements(device):
    with device.check() as report:
        tune(copy_block, 128, 64)[(1,)](device.randint(1, 9, 128), device.zeros(128, dtype=torch.int32))
    assert_named_fault(report, "mismatch", MISMATCH, copy_block)
    assert "in 64 elements: out[64] is " in report.findings[0].message


@triton.jit
def sum_through_scratch(x, scratch, total, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(scratch + i, tl.sum(tl.load(x + tl.arange(0, 256)).reshape(BLOCK, 256 // BLOCK), 1))
    tl.debug_barrier()
    tl.store(total, tl.sum(tl.load(scratch + i) * 2))


def test_a_scratch_buffer_is_neither_an_update_nor_a_result(device):
    with device.check_clean():
        tune(sum_through_scratch, 128, 256)[(1,)](device.randn(256), device.randn(256), device.zeros(1))
