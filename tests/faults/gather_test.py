"""TMA gathers and scatters, which need sm_100, and im2col loads. See harness.py for the fault markers."""

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia import hopper
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonkit.compiler.consan.checker import check_launch, get_checker_future
from tritonkit.compiler.consan.options import Options
from tritonkit.tests.faults.harness import assert_named_fault
from tritonkit.tests.support.capturing import capture_launch


@triton.jit
def move_rows(source, target, source_rows, target_rows, row_count):
    if not isinstance(source, tl.tensor_descriptor):
        source = tl.make_tensor_descriptor(source, [row_count, 64], [64, 1], [1, 64])
    offsets = tl.program_id(0) * 32 + tl.arange(0, 32)
    tile = source.gather(tl.load(source_rows + offsets), 0)  # past the tensor
    target.scatter(tile, tl.load(target_rows + offsets), 0)  # repeated row, negative row


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("", ""),
        ("past the tensor", "out-of-bounds"),
        ("repeated row", "global-race"),
        ("negative row", "out-of-bounds"),
    ],
)
def test_rows_are_checked_one_by_one(backend, fault, kind):
    if backend.device == "cuda" and torch.cuda.get_device_capability()[0] != 10:
        pytest.skip("needs sm_100")
    source, target = backend.randn(64, 64, dtype=torch.half), backend.zeros(64, 64, dtype=torch.half)
    source_rows, target_rows = (list(range(64))[::-1], [5 * row % 64 for row in range(64)])
    source_rows[9] = 64 if fault == "past the tensor" else 99  # The descriptor has 80 rows, so row 99 is padding.
    target_rows[40] = {"repeated row": target_rows[3], "negative row": -1}.get(fault, target_rows[40])
    row_tensors = [backend.tensor(rows, torch.int32) for rows in (source_rows, target_rows)]
    with backend.check("sm_100") as report:
        move_rows[(2,)](source, TensorDescriptor.from_tensor(target, [1, 64]), *row_tensors, 80)
    assert_named_fault(report, fault, kind, move_rows)
    if not fault:
        assert torch.equal(target[target_rows], torch.cat([source, source * 0])[source_rows])


@triton.jit
def scatter_square_roots(x, target, rows):
    i = tl.arange(0, 32)
    roots = tl.sqrt(tl.load(x + i[:, None] * 64 + tl.arange(0, 64)[None, :]))  # fault
    target.scatter(roots, tl.load(rows + i), 0)  # fault


@pytest.mark.parametrize(("row", "column", "fault"), [(8, 47, "fault"), (9, 47, ""), (8, 48, "")])
def test_a_scattered_nan_is_reported_unless_it_is_clipped(backend, row, column, fault):
    if backend.device == "cuda" and torch.cuda.get_device_capability()[0] != 10:
        pytest.skip("needs sm_100")
    x, rows = backend.zeros(32, 64), backend.tensor(range(31, -1, -1), torch.int32)
    x[row, column], rows[9] = -1, 99
    with backend.check("sm_100") as report:
        scatter_square_roots[(1,)](x, TensorDescriptor.from_tensor(backend.zeros(32, 48), [1, 64]), rows)
    assert_named_fault(report, fault, "nan-origin", scatter_square_roots)


@triton.jit
def scatter_in_steps(target, rows, step_count):
    for step in range(step_count):
        target.scatter(tl.full((32, 64), step, tl.float16), tl.load(rows + step * 32 + tl.arange(0, 32)), 0)  # overlap


@pytest.mark.parametrize("fault", ["", "overlap"])
def test_scatters_of_one_program_must_not_overlap(cpu, fault):
    target, rows = cpu.zeros(96, 64, dtype=torch.half), list(range(96))[::-1]
    rows[70] = rows[3 if fault else 70]
    with cpu.check("sm_100") as report:
        scatter_in_steps[(1,)](TensorDescriptor.from_tensor(target, [1, 64]), cpu.tensor(rows, torch.int32), 3)
    assert_named_fault(report, fault, "global-race", scatter_in_steps)


@gluon.jit(do_not_specialize=["should_wait"])
def sum_patches(image, out, should_wait):
    tile = gl.allocate_shared_memory(image.dtype, image.block_shape, image.layout)
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=1)
    mbarrier.expect(barrier, image.block_type.nbytes)
    tma.async_load_im2col(image, [0, 0, 0, 0], [0, 0], barrier, tile)
    mbarrier.wait(barrier, 0, pred=should_wait != 0)
    patches = tile.load(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
    mbarrier.wait(barrier, 0)
    gl.store(out, gl.sum(patches))


@pytest.mark.skipif(not hasattr(tma, "async_load_im2col"), reason="Gluon has no im2col load")
@pytest.mark.parametrize("should_wait", [1, 0])
def test_shared_memory_of_an_im2col_load(should_wait):
    image, layout = torch.zeros(1, 4, 4, 32), gl.NVMMASharedLayout.get_default_for([16, 32], gl.float32)
    corners = {"pixel_box_lower_corner": [0, 0], "pixel_box_upper_corner": [0, 0], "element_strides": [1] * 4}
    descriptor = hopper.TensorDescriptorIm2Col(image, [*image.shape], [*image.stride()], [16, 32], layout, **corners)
    launch, findings = capture_launch(lambda: sum_patches[(1,)](descriptor, torch.zeros(1), should_wait)), []
    check_launch(launch, get_checker_future(launch.kernel, Options()), findings.append)
    assert [finding.kind for finding in findings] == ["shared-race"] * (not should_wait)


@gluon.jit
def copy_patch_column(image, out, start, ROW_OFFSET: gl.constexpr, COLUMN_OFFSET: gl.constexpr):
    tile = gl.allocate_shared_memory(image.dtype, image.block_shape, image.layout)
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=1)
    mbarrier.expect(barrier, image.block_type.nbytes)
    tma.async_load_im2col(image, [0, start, -1, 0], [ROW_OFFSET, COLUMN_OFFSET], barrier, tile)
    mbarrier.wait(barrier, 0)
    mbarrier.invalidate(barrier)
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])
    rows, columns = gl.arange(0, 32, gl.SliceLayout(1, layout)), gl.arange(0, 32, gl.SliceLayout(0, layout))
    gl.store(out + rows[:, None] * 32 + columns[None, :], tile.load(layout))


def make_patch_descriptor(image, shape, stride=1):
    """Return the descriptor of a 3x3 convolution that pads the image's columns by 1, and its rows by 0."""
    box = {"pixel_box_lower_corner": [0, -1], "pixel_box_upper_corner": [-2, -1]}
    layout = gl.NVMMASharedLayout.get_default_for([32, 32], gl.float32)
    return hopper.TensorDescriptorIm2Col(
        image, [*shape], [*image.stride()], [32, 32], layout, element_strides=[1, 1, stride, 1], **box
    )


@pytest.mark.skipif(not hasattr(tma, "async_load_im2col"), reason="Gluon has no im2col load")
class TestIm2col:
    @pytest.mark.parametrize("stride", [1, 2])
    def test_a_load_reads_one_column_of_the_patches(self, backend, stride):
        image, out = backend.randn(3, 6, 7, 32), backend.zeros(32, 32)
        with backend.check_clean():
            copy_patch_column[(1,)](make_patch_descriptor(image, image.shape, stride), out, 2, 1, 2)
        pixels = torch.nn.functional.pad(image, (0, 0, 1, 1))[:, 1:5, 2:9:stride]
        assert torch.equal(out, pixels.reshape(-1, 32)[2 * pixels.shape[2] :][:32])

    @pytest.mark.parametrize("reason", ["bounds", "races"])
    def test_a_load_that_is_not_proved_correct_is_unchecked(self, backend, reason):
        image = backend.zeros(3, 6, 7, 32)
        descriptor = make_patch_descriptor(image[:2] if reason == "bounds" else image, image.shape)
        with backend.check() as report:
            copy_patch_column[(1,)](descriptor, image if reason == "races" else backend.zeros(32, 32), 2, 1, 2)
        assert (report.findings, [item.reason.partition(":")[0] for item in report.unchecked]) == ([], [reason])

    @pytest.mark.parametrize("written_count", [2, 3])
    def test_a_load_of_a_partly_written_tensor_is_unchecked(self, backend, written_count):
        out = backend.zeros(32, 32)
        with backend.check() as report:
            (image := out.new_empty(3, 6, 7, 32))[:written_count].zero_()
            copy_patch_column[(1,)](make_patch_descriptor(image, image.shape), out, 2, 1, 2)
        assert ["unwritten" in item.reason for item in report.unchecked] == [True] * (written_count < 3)

    def test_a_load_races_with_another_stream(self, cpu):
        with cpu.check() as report:
            image, out = torch.zeros(3, 6, 7, 32, device="cuda"), torch.zeros(32, 32, device="cuda")
            with torch.cuda.stream(torch.cuda.Stream()):
                copy_patch_column[(1,)](make_patch_descriptor(image[:1, :4, :4], (1, 4, 4, 32)), out, 0, 1, 2)
        assert "stream-race" in {finding.kind for finding in report.findings if finding.accesses[1].argument == "image"}
