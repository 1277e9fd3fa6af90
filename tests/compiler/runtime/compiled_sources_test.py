"""Under `torch.compile`, findings name the user's files and variables."""

import inspect

import pytest
import torch
import triton
import triton.language as tl
from torch.nn.attention.flex_attention import flex_attention

import tritonkit
from tritonkit.compiler.errors import KernelFailed
from tritonkit.compiler.findings.text import render_report


@pytest.fixture(autouse=True)
def reset_dynamo():
    torch._dynamo.reset()


def find_marked_lines(marker):
    with open(inspect.getfile(find_marked_lines)) as file:
        return [number for number, text in enumerate(file, 1) if text.endswith(f"  # {marker}\n")]


def assert_marked_location(report, marker):
    """Assert that `report` has one error, on the line that ends with `marker`, and names no generated code."""
    (line,) = find_marked_lines(marker)
    (finding,) = report.errors
    assert [(access.file, access.line) for access in finding.accesses] == [(__file__, line)]
    assert {frame.file for frame in finding.launches[0].stack} == {__file__}
    assert finding.generated_code[0].file not in (text := render_report(report))
    assert "in_ptr" not in text
    return finding


@triton.jit
def load_next(pointer):
    first = tl.load(pointer + 2)  # tritonkit: ignore
    return first + tl.load(pointer + 1)  # load


@triton.jit
def triton_shift(source, out):
    i = tl.arange(0, 64)
    tl.store(out + i, load_next(source + i))


def test_a_kernel_of_the_user_and_its_suppression_comments():
    def compute(x):
        triton_shift[(1,)](x.sin(), out := torch.empty_like(x))
        return out

    with tritonkit.check(quiet=True) as report:
        torch.compile(compute)(torch.ones(64, device="cuda"))
    finding = assert_marked_location(report, "load")
    assert (finding.accesses[0].argument, finding.launches[0].stack[0].function) == ("source", "compute")
    assert report.suppressed == 1


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.ones(8, 16, device="cuda"))

    def forward(self, ids):
        rows = self.table[2 * ids]  # index
        return rows.relu() + 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="the failed assertion would destroy the CUDA context")
def test_a_generated_kernel_names_the_torch_line_and_the_inputs():
    with tritonkit.check(quiet=True) as report, pytest.raises(KernelFailed):
        torch.compile(Lookup())(torch.tensor([1, 7], device="cuda"))
    assert assert_marked_location(report, "index").launches[0].tensors["self.table"].shape == (8, 16)


def test_the_origin_of_a_nan_is_each_line_that_calls_its_function():
    def compute(x):
        positive = (x * x).log()  # logarithm
        negative = torch.log(x)  # logarithm
        scaled = positive * negative
        return scaled + 1  # result

    with tritonkit.check(quiet=True) as report:
        torch.compile(compute)(torch.full((64,), -2.0, device="cuda"))
    (finding,) = report.findings
    assert [access.line for access in finding.accesses] == find_marked_lines("logarithm") + find_marked_lines("result")


def test_a_tensor_that_a_score_mod_captures():
    def add_bias(score, batch, head, query_index, key_index):
        half = score / 2
        return half + bias[key_index]  # score_mod

    with tritonkit.check(quiet=True) as report:
        bias, query = torch.zeros(100, device="cuda"), torch.zeros(1, 1, 128, 16, device="cuda")
        torch.compile(flex_attention)(query, query, query, score_mod=add_bias)
    finding = assert_marked_location(report, "score_mod")
    assert (finding.accesses[0].argument, finding.accesses[0].index) == ("bias", (100,))


@triton.jit
def add_block(x, total, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + i, tl.load(total + i) + tl.load(x + i))  # update


@pytest.mark.skipif(torch.cuda.is_available(), reason="Inductor would read a timed choice from its disk cache")
@pytest.mark.parametrize(("remedy", "count"), [(None, 256), ("restore_value", 384), ("reset_to_zero", 512)])
def test_an_update_that_inductor_autotunes(remedy, count):
    """The counts differ because torch 2.11 omits the remedy from the key of its graph cache."""
    configs = [triton.Config({"BLOCK": size}) for size in (64, 128)]
    tuner = triton.autotune(configs, key=[], **{remedy: ["total"]} if remedy else {})(add_block)

    def compute(x, total):
        tuner[lambda options: (count // options["BLOCK"],)](x, total)

    with tritonkit.check(quiet=True, predict_overflow=False) as report:
        torch.compile(compute)(torch.ones(count, device="cuda"), total := torch.zeros(count, device="cuda"))
    if remedy:
        assert (report.findings, report.unchecked, total.unique().tolist()) == ([], [], [1])
    else:
        assert assert_marked_location(report, "update").kind == "autotune-mutation"
