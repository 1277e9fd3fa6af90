"""A check that is defined in one place runs on every backend."""

import enum

import pytest
import triton
import triton.language as tl

from tritonkit.compiler.findings.records import Finding, Kind, Severity
from tritonkit.compiler.gsan.checks import registry
from tritonkit.compiler.gsan.checks.interface import Condition, Selection
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.types import I64


class Rule(enum.IntEnum):
    NEGATIVE = 3


class NegativeDifferenceCheck:
    """Reads the result of each integer subtraction."""

    def select_ops(self, launch_info):
        return [Selection(op) for op in launch_info.kernel_info.module.top.walk() if op.name == "arith.subi"]

    def emit_conditions(self, selection, copy):
        op = copy.get_op(selection.op)
        after = Builder(op, after=True)
        magnitude = after.arith("muli", after.cast("arith.extsi", op.result, I64), -1)
        yield Condition(Rule.NEGATIVE, after, after.compare("slt", op.result, 0), magnitude)

    def diagnose_violation(self, launch_info, selection, rule, violation):
        access, message = (
            launch_info.describe_access(selection.op, "subtract", violation.program),
            f"{rule}: -{violation.address}",
        )
        return Finding(Kind.ASSERTION_FAILURE, Severity.WARNING, "", message, (access,), violation.occurrence_count)


@triton.jit
def subtract(x, y, out):
    offsets = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(out + offsets, tl.load(x + offsets) - tl.load(y + offsets))


@pytest.mark.parametrize("negative_count", [0, 2])
def test_a_check_sees_the_result_of_an_op(backend, monkeypatch, negative_count):
    monkeypatch.setattr(registry, "CHECKS", [*registry.CHECKS, NegativeDifferenceCheck()])
    x, y, out = (backend.randint(value, value + 1, 256) for value in (5, 1, 0))
    y[200 : 200 + negative_count] = 9
    with backend.check() as report:
        subtract[(2,)](x, y, out)
    summaries = [(finding.message, finding.count, finding.accesses[0].program) for finding in report.findings]
    assert (summaries, report.unchecked) == ([("3: -4", 2, (1, 0, 0))] * bool(negative_count), [])
    assert out.equal(x - y)
