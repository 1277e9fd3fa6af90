"""The probes of a large kernel are outlined into functions, and report the same findings."""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.gsan.gpu import instrument
from tritonkit.compiler.gsan.options import Options
from tritonkit.compiler.runtime.variants import compile_variant
from tritonkit.tests.faults.harness import assert_named_fault
from tritonkit.tests.support.backends import instrument_launch
from tritonkit.tools.bench.workloads.problems import PROBLEMS

_NO_ELISION = Options(prove_bounds=False, prove_disjointness=False)


@triton.jit
def fill_rows(out, last, starts, ROWS: tl.constexpr):
    columns = tl.load(starts + tl.program_id(0)) + tl.arange(0, 128)
    for row in tl.static_range(ROWS):
        tl.store(out + row * 256 + tl.program_id(0) * 128 + tl.arange(0, 128), row)
    tl.store(last + columns, tl.program_id(0))  # overlap, overrun


def _compile_to_ptx(launch):
    return compile_variant(launch.kernel, instrument_launch(launch, _NO_ELISION)[0]).asm["ptx"]


@pytest.mark.parametrize(
    ("fault", "kind", "second_start"),
    [(None, None, 128), ("overlap", "global-race", 100), ("overrun", "out-of-bounds", 130)],
)
def test_outlined_probes_report_the_faulty_line(backend, fault, kind, second_start):
    out = backend.zeros(60, 256)
    with backend.check(options=_NO_ELISION) as report:
        fill_rows[(2,)](out, backend.zeros(256), backend.tensor([0, second_start]), 60)
    assert_named_fault(report, fault, kind, fill_rows)
    assert torch.equal(out.cpu(), torch.arange(60.0)[:, None].expand(60, 256))


def test_loop_count_does_not_grow_with_the_probe_count(cpu):
    with cpu.check_clean():
        for row_count in (2, 60, 120):
            fill_rows[(2,)](cpu.zeros(row_count, 256), cpu.zeros(256), cpu.tensor([0, 128]), row_count)
    short, long, longer = map(_compile_to_ptx, cpu.launches)
    assert "tritonkit_probe" not in short
    assert longer.count("call (results)") >= long.count("call (results)") + 2 * 60
    assert longer.count("nounroll") == long.count("nounroll")


@pytest.mark.parametrize("name", PROBLEMS)
def test_only_warp_specialization_prevents_outlining(cpu, name):
    with cpu.check_clean():
        PROBLEMS[name]("cpu", 256).launch_and_verify()
    with mock.patch.object(instrument, "_MAX_INLINED_PROBES", 0):
        ptx = _compile_to_ptx(cpu.launches[0])
    assert ("tritonkit_probe" in ptx) == (name != "matmul_specialized")
