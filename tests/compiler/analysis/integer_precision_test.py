"""The integer queries give exact answers for common index arithmetic, and conservative ones where it may wrap."""

import functools
import gc
import math
import weakref

import pytest
import torch
import triton
import triton.language as tl

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.integer.elements import Element, Inequality
from tritonkit.compiler.analysis.integer.expressions import LaunchConstantPool
from tritonkit.compiler.analysis.integer.intervals import IntervalAnalysis, UnreachableError
from tritonkit.compiler.analysis.integer.proofs import derive_guard
from tritonkit.compiler.analysis.integer.strides import Digit, ProgramAxis, prove_injection
from tritonkit.compiler.analysis.integer.translation import get_expression_graph
from tritonkit.compiler.analysis.memory_accesses import AccessKind, PointerAccess, find_accesses
from tritonkit.compiler.compat.kernel import Kernel
from tritonkit.compiler.compat.lattices import get_lattice
from tritonkit.compiler.compat.targets import get_target_by_name
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.parser import parse_module
from tritonkit.compiler.ir.types import I32, I64, get_integer_type
from tritonkit.compiler.optimizer.guard_codegen import compile_launch_guard
from tritonkit.compiler.runtime.virtual_driver import use_virtual_driver
from tritonkit.tests.compiler.analysis.random_kernels import EMPTY_KERNEL, get_strides

I32_RANGE = (-(2**31), 2**31 - 1)


class TinyKernel:
    """A kernel with the i32 parameters `a`, `b` and `limit` and an i16 pointer. Add ops before the first query."""

    def __init__(self):
        self.module = parse_module(EMPTY_KERNEL)
        self.builder = Builder(self.module.kernel.get_body().ops[0])
        self.a, self.b, self.limit, _, self.pointer = self.module.kernel.get_body().args
        self.pid = self.builder.emit_value("tt.get_program_id", [], I32, axis="0 : i32")
        self.arith = self.builder.arith

    @functools.cached_property
    def flow(self):
        return Flow(self.module)

    def extend(self, name, value, source_bits):
        return self.builder.cast(name, self.builder.cast("arith.trunci", value, get_integer_type(source_bits)), I32)

    def emit_loop(self, initial, emit_update):
        """Emit `for index in range(0, a)` with one carried variable. Return the loop and the variable."""
        body, index = self.builder.emit_for(self.builder.constant(0, I32), self.a, 1)
        loop = index.owner.parent
        loop.operands.append(initial)
        loop.add_result(initial.type)
        variable = loop.get_body().add_arg(initial.type)
        loop.get_body().ops[-1].operands.append(emit_update(body, variable))
        return loop, variable

    def create_analysis(self, a=0, b=0, program_count=10):
        return IntervalAnalysis(self.flow, [a, b, None, None, None], (program_count, 1, 1))

    def get_interval(self, value, **launch):
        return self.create_analysis(**launch).get_interval(Element.from_value(value))

    def get_strides(self, value, program_count=10, **arguments):
        analysis = self.create_analysis(program_count=program_count, **arguments)
        return get_strides(self.flow, analysis, Element.from_value(value), (program_count, 1, 1))

    def is_guard_accepted(self, value, limit, a=0, b=0, program_count=10):
        """Return whether the guard for `value < limit` accepts the launch."""
        goal = Inequality(Element.from_value(value), Element.from_value(self.limit), 1)
        guard = compile_launch_guard([derive_guard(self.flow, LaunchConstantPool(), [goal], [])])
        return guard([a, b, limit], (program_count, 1, 1)) == 1


@pytest.fixture
def kernel():
    return TinyKernel()


PID, LOWER_DIGIT, UPPER_DIGIT = ProgramAxis(0), Digit(0, 0), Digit(0, 1)
# The expression, and its interval and strides for 10 programs, a=3 and b=7.
FORMS = {
    "shli": (lambda k: k.arith("shli", k.pid, 2), (0, 36), {PID: 4}),
    "extui of i8": (lambda k: k.extend("arith.extui", k.pid, 8), (0, 9), {PID: 1}),
    "extsi of i16": (lambda k: k.extend("arith.extsi", k.pid, 16), (0, 9), {PID: 1}),
    "extui to i64": (lambda k: k.builder.cast("arith.extui", k.pid, I64), (0, 9), {PID: 1}),
    "divui": (lambda k: k.arith("divui", k.pid, k.a), (0, 3), {UPPER_DIGIT: 1}),
    "remui": (lambda k: k.arith("remui", k.pid, k.a), (0, 2), {LOWER_DIGIT: 1}),
    "shrsi": (lambda k: k.arith("shrsi", k.pid, 2), (0, 2), {UPPER_DIGIT: 1}),
    "shrui": (lambda k: k.arith("shrui", k.pid, 1), (0, 4), {UPPER_DIGIT: 1}),
    "andi": (lambda k: k.arith("andi", k.pid, 3), (0, 3), {LOWER_DIGIT: 1}),
    "minui": (lambda k: k.arith("minui", k.pid, k.b), (0, 7), None),
    "select": (lambda k: k.builder.select(k.builder.compare("eq", k.pid, 2), k.a, k.b), (3, 7), None),
    "select that clamps": (lambda k: k.builder.select(k.builder.compare("slt", k.pid, k.b), k.pid, 0), (0, 6), None),
    "select of one alternative": (
        lambda k: k.builder.select(k.builder.compare("slt", k.a, k.b), k.pid, 0),
        (0, 9),
        {PID: 1},
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_all_queries_are_exact(kernel, name):
    emit, (low, high), strides = FORMS[name]
    value = emit(kernel)
    assert kernel.get_interval(value, a=3, b=7) == (low, high)
    assert kernel.get_strides(value, a=3, b=7) == strides
    assert [kernel.is_guard_accepted(value, limit, a=3, b=7) for limit in (high, high + 1)] == [False, True]


@pytest.mark.parametrize(
    ("emit_update", "interval", "stride"),
    [
        (lambda body, i: body.arith("subi", i, 4), (84, 100), -4),
        (lambda body, i: body.arith("addi", body.constant(4, I32), i), (100, 116), 4),
        (lambda body, i: body.arith("subi", body.arith("addi", i, 5), 2), (100, 112), 3),
    ],
)
def test_all_queries_are_exact_for_loop_carried_variables(kernel, emit_update, interval, stride):
    loop, variable = kernel.emit_loop(kernel.b, emit_update)
    negated = Builder(loop.get_body().ops[-1]).arith("muli", variable, -1)
    assert kernel.get_interval(variable, a=5, b=100) == interval
    assert kernel.create_analysis(a=5).get_trip_count(loop) == 5
    axis = get_expression_graph(kernel.flow).get_induction_variable(loop)
    assert kernel.get_strides(variable, a=5, b=100) == {axis: stride}
    limits = (interval[1], interval[1] + 1)
    assert [kernel.is_guard_accepted(variable, limit, a=5, b=100) for limit in limits] == [False, True]
    # With `b=0`, the negated variable is positive only if the variable decreases.
    assert kernel.is_guard_accepted(negated, 1, a=5, b=0) is (stride > 0)


@pytest.mark.parametrize(
    "emit_update",
    [
        lambda body, i: body.arith("addi", i, i),
        lambda body, i: body.arith("subi", body.constant(4, I32), i),
        lambda body, i: body.arith("addi", i, body.arith("muli", i, i)),
        lambda body, i: body.cast(
            "arith.extsi", body.cast("arith.trunci", body.arith("addi", i, 50), get_integer_type(8)), I32
        ),
    ],
)
def test_other_updates_are_unbounded(kernel, emit_update):
    _, variable = kernel.emit_loop(kernel.b, emit_update)
    assert kernel.get_interval(variable, a=5, b=100) == I32_RANGE
    assert kernel.get_strides(variable, a=5, b=100) is None


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_a_sum_that_may_wrap_has_the_full_range_of_its_width(kernel, bits):
    limit, value_type = 1 << bits - 1, get_integer_type(bits)
    pid = kernel.builder.cast("arith.trunci" if bits < 32 else "arith.extsi", kernel.pid, value_type)
    value = kernel.arith("addi", pid, limit - 10)
    assert kernel.get_interval(value, program_count=10) == (limit - 10, limit - 1)
    assert kernel.get_interval(value, program_count=11) == (-limit, limit - 1)
    analysis = kernel.create_analysis(program_count=11)
    assert analysis.get_interval_before_wrap(Element.from_value(value)) == (limit - 10, limit)
    # Strides are exact modulo 2**32, so only narrower arithmetic breaks them.
    assert (kernel.get_strides(value, program_count=11) is None) is (bits < 32)


@pytest.mark.parametrize(
    ("name", "operand", "expected"),
    [
        ("divsi", 2, (-3, 1)),
        ("divsi", -2, (-1, 3)),
        ("divsi", 0, I32_RANGE),
        ("remsi", 4, (-3, 2)),
        ("shrsi", 1, (-4, 1)),
        ("andi", 3, (0, 3)),
        ("divui", 2, I32_RANGE),
        ("remui", 5, (0, 4)),
        ("minui", 5, (0, 5)),
        ("shli", 32, I32_RANGE),
    ],
)
def test_intervals_of_operands_from_minus_7_to_2(kernel, name, operand, expected):
    assert kernel.get_interval(kernel.arith(name, kernel.arith("subi", kernel.pid, 7), operand)) == expected


def test_zero_extension_of_negative_values(kernel):
    value = kernel.extend("arith.extui", kernel.arith("addi", kernel.pid, kernel.a), 8)
    assert [kernel.get_interval(value, a=a) for a in (-10, -9)] == [(246, 255), (0, 255)]
    assert kernel.get_strides(value, a=-9) is None


def test_a_guard_requires_that_an_extended_value_has_not_wrapped(kernel):
    value = kernel.arith("muli", kernel.extend("arith.extsi", kernel.pid, 8), -1)  # 128 for program 128.
    assert [kernel.is_guard_accepted(value, 1, program_count=count) for count in (128, 129)] == [True, False]


def test_a_mask_does_not_constrain_the_increments_of_earlier_iterations(kernel):
    loop, pointer = kernel.emit_loop(kernel.pointer, lambda _, pointer: pointer)
    terminator, index = loop.get_body().ops[-1], loop.get_body().args[0]
    body = Builder(terminator)
    increment = body.arith("subi", kernel.a, index)
    terminator.operands[0] = body.emit_value("tt.addptr", [pointer, increment], pointer.type)
    access = PointerAccess(terminator, AccessKind.LOAD, pointer, body.compare("sle", increment, 1))
    # Only the last iteration is active, at 5 + 4 + 3 + 2 elements. Each increment is at most 5.
    assert kernel.create_analysis(a=5).get_offset_range(access) == (0, 2 * 4 * 5)


@pytest.mark.parametrize(("increment", "is_in_view"), [(8, True), (6, False)])
def test_a_carried_pointer_is_in_a_view_only_if_it_steps_over_the_gaps(kernel, increment, is_in_view):
    loop, pointer = kernel.emit_loop(
        kernel.pointer,
        lambda body, pointer: body.emit_value("tt.addptr", [pointer, body.constant(increment, I32)], pointer.type),
    )
    access = PointerAccess(loop.get_body().ops[-1], AccessKind.LOAD, pointer)
    assert kernel.create_analysis(a=4).is_in_bounds(access, 56, get_lattice((4, 4), (8, 1), 2)) is is_in_view


@pytest.mark.parametrize("stop", [0, -5])
def test_an_empty_loop_has_no_iteration(kernel, stop):
    loop, variable = kernel.emit_loop(kernel.b, lambda body, i: body.arith("addi", i, 1))
    analysis = kernel.create_analysis(a=stop)
    assert (analysis.get_trip_count(loop), analysis.get_execution_count(loop.get_body().ops[0])) == (0, 1)
    with pytest.raises(UnreachableError):
        analysis.get_interval(Element.from_value(variable))


@pytest.mark.parametrize(
    ("stop", "step", "is_unsigned", "expected"),
    [
        (10, 4, False, 3),
        (10, 0, False, math.inf),
        (10, -1, False, math.inf),
        (2**31 - 1, 4, False, math.inf),  # The index wraps before it reaches `stop`.
        (2**31 - 1, 4, True, 2**29),
        (-8, 4, True, 2**30 - 2),
        (-1, 4, True, math.inf),
    ],
)
def test_trip_counts(kernel, stop, step, is_unsigned, expected):
    loop = kernel.builder.emit_for(kernel.builder.constant(0, I32), kernel.a, kernel.b)[1].owner.parent
    loop.properties |= {"unsignedCmp": ""} if is_unsigned else {}
    assert kernel.create_analysis(a=stop, b=step).get_trip_count(loop) == expected


def test_a_long_chain_of_ops_is_unbounded_without_overflowing_the_stack(kernel):
    value = functools.reduce(lambda total, _: kernel.arith("addi", total, 1), range(3000), kernel.pid)
    assert kernel.get_interval(value) == I32_RANGE
    assert kernel.get_strides(value) is None
    goal = Inequality(Element.from_value(value), Element.from_value(kernel.limit), 1)
    assert derive_guard(kernel.flow, LaunchConstantPool(), [goal], []) is None


def test_the_graph_is_freed_with_its_flow(kernel):
    flow = Flow(kernel.module)
    graph = weakref.ref(get_expression_graph(flow))
    assert graph() is get_expression_graph(flow)
    del flow
    gc.collect()
    assert graph() is None


@triton.jit(do_not_specialize=["columns", "steps"])
def fill_backward(x, columns, steps):
    pid = tl.program_id(0).to(tl.uint32)
    row, column = pid // columns.to(tl.uint32), pid % columns.to(tl.uint32)
    offset = 1000
    for _ in range(steps):
        tl.store(x + row.to(tl.int64) * 16 + (column.to(tl.int32) << 2) + offset * 16 + tl.arange(0, 4), 1)
        offset -= 4


def test_queries_on_a_compiled_kernel_read_no_op_for_new_arguments(monkeypatch):
    with use_virtual_driver(get_target_by_name("sm_90")):
        module = Kernel(fill_backward.warmup(torch.zeros(1, dtype=torch.int8), 4, 3, grid=(1,))).module
    flow, (access,) = Flow(module), find_accesses(module)

    def run_queries(columns, steps, grid):
        analysis = IntervalAnalysis(flow, [None, columns, steps], grid)
        is_disjoint = bool(prove_injection(flow, analysis, [access], grid))
        return analysis.get_offset_range(access), analysis.get_execution_count(access.op), is_disjoint

    assert run_queries(4, 3, (16, 1, 1)) == ((992 * 16, 1000 * 16 + 63), 3, True)
    with monkeypatch.context() as patch:
        for owner, attribute in [(Op, "name"), (Op, "operands"), (Op, "parent"), (Value, "owner")]:
            patch.setattr(owner, attribute, property(lambda _: pytest.fail("a query read the IR")), raising=False)
        answers = [run_queries(4, 2, (8, 1, 1)), run_queries(5, 1, (10, 1, 1))]
    assert answers == [((996 * 16, 1000 * 16 + 31), 2, True), ((1000 * 16, 1000 * 16 + 35), 1, False)]


@pytest.mark.parametrize(("name", "function"), [("minsi", min), ("maxsi", max)])
@pytest.mark.parametrize("limit", [-5, 100, 1000])
def test_the_distance_that_a_clamp_moves_a_value_is_exact(kernel, name, function, limit):
    start = kernel.arith("muli", kernel.pid, 16)
    distance = kernel.arith("subi", kernel.arith(name, start, kernel.a), start)
    actual = [function(16 * pid, limit) - 16 * pid for pid in range(10)]
    assert kernel.get_interval(distance, a=limit) == (min(actual), max(actual))
