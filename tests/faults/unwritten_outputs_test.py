"""Torch operations that read what a launch left unwritten, and the asynchronous search for poison."""

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.gsan import poison
from tritonkit.compiler.gsan.gpu.device import get_current_device
from tritonkit.compiler.gsan.gpu.poison_search import PoisonSearcher
from tritonkit.compiler.runtime.reentrancy import reentrancy_guard
from tritonkit.compiler.runtime.tensor_extents import get_tensor_extent
from tritonkit.tests.faults.harness import find_marked_lines
from tritonkit.tests.faults.uninitialized_test import copy_prefix


@triton.jit
def fill_output(out, count):
    i = tl.arange(0, 512)
    tl.store(out + i, 1.0, i < count)  # fault


def create_output(written_count=256, dtype=torch.float32):
    out = torch.empty(320, dtype=dtype, device="cuda")
    fill_output[(1,)](out, written_count)
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_finding_names_the_launch_and_the_first_reader(backend, dtype):
    with backend.check() as report:
        create_output(320, dtype).sum()
        out = create_output(256, dtype)
        out.sum()
        out.max()
    (finding,) = report.findings
    assert (finding.kind, finding.severity, finding.count) == ("uninitialized-read", "warning", 64)
    assert "the first at index [256] " in finding.message
    store, reader = finding.accesses
    assert ({store.line}, store.argument) == (find_marked_lines(fill_output), "out")
    assert (reader.file, reader.op) == (__file__, "torch.sum")
    assert [(launch.number, launch.scalars["count"]) for launch in finding.launches] == [(2, 256)]


def test_a_grid_without_programs_leaves_its_output_unwritten(backend):
    with backend.check() as report:
        fill_output[(320 // 512,)](out := torch.empty(320, device="cuda"), 320)
        out.sum()
    assert [(finding.count, finding.launches[0].grid) for finding in report.findings] == [(320, (0, 1, 1))]
    assert report.unchecked == []


def is_written(out):
    return torch.arange(320, device=out.device) < 256


READS = {
    "in_place": lambda out: out.add_(1),
    "item": lambda out: out[300].item(),
    "transfer": lambda out: out.cpu(),
    "list": lambda out: out.tolist(),
    "conversion": lambda out: out.half(),
    "column": lambda out: out.view(20, 16)[:, 3].sum(),
    "clone": lambda out: out.clone().sum(),
    "concatenation": lambda out: torch.cat([torch.ones_like(out), out]).sum(),
    "selection": lambda out: torch.where(~is_written(out), out, 0).sum(),
    "partial_fill": lambda out: (out[300:].zero_(), out.sum()),
}
NON_READS = {
    "slice": lambda out: out[:256].sum(),
    "metadata": lambda out: torch.zeros_like(out).sum(),
    "clone": lambda out: out.clone()[:256].sum(),
    "where": lambda out: torch.where(is_written(out), out, 0).sum(),
    "masked_fill": lambda out: out.masked_fill_(~is_written(out), 0).sum(),
    "index": lambda out: out[is_written(out)].sum(),
    "fill": lambda out: (out[256:].zero_(), out.sum()),
    "out_argument": lambda out: torch.neg(torch.ones_like(out), out=out).sum(),
    "zero_beta": lambda out: out.view(20, 16).addmm_(out.new_ones(20, 2), out.new_ones(2, 16), beta=0),
    "no_launch": lambda out: torch.empty_like(out).sum(),
}


@pytest.mark.parametrize(
    ("use", "is_read"),
    [pytest.param(use, uses is READS, id=name) for uses in (READS, NON_READS) for name, use in uses.items()],
)
@pytest.mark.parametrize("backend_name", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_only_computation_on_unwritten_elements_is_reported(request, backend_name, use, is_read):
    backend = request.getfixturevalue(backend_name)
    with backend.check() as report:
        use(create_output())
    assert ([finding.kernel for finding in report.findings], report.unchecked) == (["fill_output"] * is_read, [])


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32, torch.int64])
@pytest.mark.parametrize("backend_name", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_device_search_agrees_with_the_host_search(request, backend_name, dtype):
    backend = request.getfixturevalue(backend_name)
    tensor = torch.empty(3, 3, 3, 3, 4, 32, dtype=dtype, device=backend.device)
    poison.fill_tensor(tensor)
    tensor[0] = tensor[..., 1, 8:24] = 1
    views = [tensor, tensor[0], tensor[1].transpose(0, 3), tensor[::2, ::2, ::2, ::2, :3, :16], tensor[..., 0]]
    views += [tensor[2, 0, 0, 0, 0, 8], tensor[:, 0, 0, 0, 1].expand(5, 3, 32)]
    with backend.check(), reentrancy_guard:
        searcher, actual = PoisonSearcher(backend.emulated_gpu or get_current_device()), {}
        for index, view in enumerate(views):
            searcher.search_view(get_tensor_extent(view), 0, lambda found, key=index: actual.update({key: found}))
        searcher.flush()
    expected = [poison.find_poisoned_elements(tensor.untyped_storage(), get_tensor_extent(view)) for view in views]
    assert [actual.get(index) for index in range(len(views))] == expected
    assert [bool(found) for found in expected] == [True, False, True, True, True, True, True]


def test_new_tensors_are_checked_without_waiting(emulator, monkeypatch):
    def run_step(written_count):
        x = torch.empty(1024)
        copy_prefix[(1,)](torch.ones(1024), x, written_count)
        copy_prefix[(1,)](x, out := torch.empty(1024), 1024)
        out.sum()

    with emulator.check() as report:
        run_step(1024)
        assert report.findings == []
        with monkeypatch.context() as patches:
            for name in ("synchronize", "synchronize_stream"):
                patches.setattr(emulator.emulated_gpu, name, pytest.fail)
            patches.setattr(poison, "_iterate_matches", pytest.fail)
            run_step(1024)
        run_step(1008)
    assert {finding.count for finding in report.findings} == {16}
    assert report.findings[0].accesses[0].op == "load"


@pytest.mark.parametrize(("size", "dtype"), [(320, torch.float16), (319, torch.bfloat16)])
def test_one_unwritten_element_in_a_written_word(backend, size, dtype):
    with backend.check() as report:
        for unwritten_count in (0, 1):
            out = torch.empty(size, dtype=dtype, device="cuda")
            triton.jit(fill_output.fn)[(1,)](out, size - unwritten_count)
            out.sum()
    (finding,) = report.findings
    assert (finding.count, finding.launches[0].number) == (1, 2)
    assert f"the first at index [{size - 1}] " in finding.message


def test_a_tiny_value_among_others_is_not_taken_for_poison(backend):
    with backend.check_clean():
        values = torch.arange(-0x7FFF, -0x7F7F, dtype=torch.int16, device="cuda").view(torch.float16)
        assert values.view(torch.int16)[52].item() & 0xFFFF == poison.PATTERN & 0xFFFF
        triton.jit(copy_prefix.fn)[(1,)](values, out := torch.empty(129, dtype=torch.float16, device="cuda"), 128)
        out[:128].sum()
