"""Reports `nan-origin`, `float-overflow` and `nan-input`. `checkpoints.py` chooses what is tested."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tritonkit.compiler.analysis.memory_accesses import TileAccess, get_access
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.findings.records import Finding, Kind, Severity
from tritonkit.compiler.gsan import tiles
from tritonkit.compiler.gsan.checks.interface import ModuleCopy, Selection, ValueTest
from tritonkit.compiler.gsan.checks.values import float_flow
from tritonkit.compiler.gsan.checks.values.checkpoints import Checkpoint, Checkpoints, may_overflow_narrow_type
from tritonkit.compiler.gsan.checks.values.descriptions import (
    describe_op,
    format_access,
    format_number,
    format_operation,
    format_overflow,
    get_op_description,
)
from tritonkit.compiler.gsan.checks.values.float_flow import get_constant, is_dot, is_float, is_global_read
from tritonkit.compiler.gsan.checks.values.padding_fill import emit_nan_fill
from tritonkit.compiler.gsan.checks.values.used_elements import emit_used_result_mask
from tritonkit.compiler.gsan.kernel_info import KernelInfo
from tritonkit.compiler.gsan.snapshots import OWN_TEST, Snapshot
from tritonkit.compiler.gsan.stored_analyses import store_per_kernel
from tritonkit.compiler.gsan.violations import Violation
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import MemoryOp, Trait
from tritonkit.compiler.ir.types import I1

if TYPE_CHECKING:
    from tritonkit.compiler.gsan.launch_info import LaunchInfo

_MAX_LISTED_SUSPECTS = 4
_MAX_MASKED_SCORE = -1e4  # Its exponential is 0.
_MAX_FILL_MAGNITUDE = 1e-5  # Of the zero that a masked or suppressed load gives, and of poison in any format.


@cache_per_kernel
def _get_checkpoints(kernel_info: KernelInfo) -> Checkpoints:
    return Checkpoints(kernel_info.flow)


def _emit_test(rule: int, checkpoint: Checkpoint, copy: ModuleCopy) -> ValueTest:
    flow, consumer = copy.kernel_info.flow, copy.get_op(checkpoint.consumer)
    tested, *operands = (
        float_flow.emit_uncontracted_copy(copy.get_value(value), value, flow)
        for value in (checkpoint.tested, *checkpoint.operands)
    )
    mask = checkpoint.mask and copy.get_value(checkpoint.mask)
    if isinstance(access := get_access(consumer), TileAccess) and access.coordinates:
        geometry, type = copy.descriptors.emit_geometry(access), tested.type
        if type.shape == access.block_type.shape[-len(type.shape) :]:  # Clipped elements are not stored.
            mask = tiles.emit_clipping_mask(Builder(consumer), access, geometry, type)
    elif (
        checkpoint.is_reported
        and not checkpoint.store
        and tested.type.with_element(I1) == consumer.result.type.with_element(I1)
    ):
        mask = emit_used_result_mask(Builder(consumer), copy, checkpoint.consumer)
    # A test that directly follows the expression does not lengthen the live ranges of its operands.
    is_early = not (checkpoint.is_reported or mask) and checkpoint.expression and tested.producer
    builder = Builder(tested.producer, after=True) if is_early and tested.producer else Builder(consumer)
    if mask and checkpoint.is_mask_negated:
        mask = builder.arith("xori", mask, 1)
    return ValueTest(rule, builder, tested, operands, mask, checkpoint.tracing)


class _Trace(NamedTuple):
    """The history of a non-finite value within one expression."""

    steps: tuple[Op, ...] = ()  # The op that made an infinity or a NaN, and one that turned an infinity into a NaN.
    operand: Value | None = None  # The operand of the expression that was already non-finite, if any.
    zero_product: Op | None = None  # A multiplication of that operand's NaN by zero.


class _Replay:
    """Evaluates the expression of a checkpoint for the operands in a snapshot."""

    def __init__(self, checkpoint: Checkpoint, snapshot: Snapshot) -> None:
        self._checkpoint = checkpoint
        operands = snapshot.unpack_values([operand.type.element for operand in checkpoint.operands])
        self._values = dict(zip(checkpoint.operands, operands, strict=True))
        self.get_trace = functools.cache(self._build_trace)

    def evaluate(self, value: Value) -> Any:
        if value not in self._values:
            op = value.producer
            is_computed = op and op in self._checkpoint.expression
            self._values[value] = (
                float_flow.evaluate_op(op, *map(self.evaluate, op.operands))
                if op and is_computed
                else get_constant(value)
            )
        return self._values[value]

    def _build_trace(self, value: Value) -> _Trace:
        if value in self._checkpoint.operands or not (op := value.producer):
            return _Trace(operand=value)
        inputs = list(filter(is_float, op.operands))
        if op.has_trait(Trait.SELECT):
            inputs = [inputs[not self.evaluate(op.operands[0])]]
        is_nan = np.isnan(self.evaluate(value))
        nan_inputs = [each for each in inputs if is_nan and np.isnan(self.evaluate(each))]
        if not (causes := nan_inputs or [each for each in inputs if np.isinf(self.evaluate(each))]):
            return _Trace((op,))
        trace = max(map(self.get_trace, causes), key=lambda each: (bool(each.steps), bool(each.zero_product)))
        if is_nan and not nan_inputs:
            return trace._replace(steps=(*trace.steps, op))
        is_zero_product = op.name in ("arith.mulf", "math.fma") and any(self.evaluate(each) == 0 for each in inputs[:2])
        return trace._replace(zero_product=trace.zero_product or op) if is_zero_product else trace

    def format_step(self, op: Op) -> str:
        return format_operation(op, list(map(self.evaluate, op.operands)))

    def format_steps(self, steps: Sequence[Op]) -> str:
        return ", then ".join(f"{self.format_step(op)} is {format_number(self.evaluate(op.result))}" for op in steps)


class _Diagnosis:
    """Builds the finding for one violation. The first of a finding's accesses is its cause."""

    def __init__(self, launch_info: LaunchInfo, rule: int, violation: Violation) -> None:
        self._launch_info, self._violation = launch_info, violation
        self._checkpoints, self._snapshot = (
            _get_checkpoints(launch_info.kernel_info),
            Snapshot.from_violation(violation),
        )
        self._reported = self._checkpoints.checkpoints[rule]
        index = self._snapshot.test_index
        self._checkpoint = self._checkpoints.checkpoints[rule if index == OWN_TEST else index]
        self._replay = _Replay(self._checkpoint, self._snapshot)
        self._consumer = describe_op(launch_info, self._reported.store or self._reported.consumer, violation.program)

    def _build_finding(self, kind: Kind, cause: str, ops: Sequence[Op], remedy: str = "") -> Finding | None:
        if kind is not Kind.FLOAT_OVERFLOW and not self._reported.store:
            return None
        accesses = [describe_op(self._launch_info, op, self._violation.program) for op in ops]
        consumer = format_access(self._consumer) + ", whose result is finite but wrong" * (not self._reported.store)
        message = f"{cause}, and that reaches {consumer}" + f": {remedy}" * bool(remedy)
        kernel_name, count = self._launch_info.kernel_info.kernel.name, self._violation.occurrence_count
        accesses = list(dict.fromkeys([*accesses, self._consumer]))
        return Finding(
            kind, Severity.WARNING, kernel_name, message, tuple(accesses), count, zero_inputs=self._list_zero_inputs()
        )

    def _list_zero_inputs(self) -> tuple[str, ...]:
        operands = filter(is_float, self._checkpoint.operands)
        zeros = (operand for operand in operands if abs(self._replay.evaluate(operand)) <= _MAX_FILL_MAGNITUDE)
        loads = (
            describe_op(self._launch_info, op, self._violation.program)
            for zero in zeros
            for op in self._find_loads(zero)
        )
        return tuple(dict.fromkeys(load.argument for load in loads if load.argument))

    def _find_loads(self, operand: Value) -> list[Op]:
        return list(filter(is_global_read, self._checkpoints.float_flow.find_upstream_ops([operand])))

    def _format_inputs(self, loads: Sequence[Op]) -> str:
        names = (describe_op(self._launch_info, op, self._violation.program).argument or "memory" for op in loads)
        return " or ".join(dict.fromkeys(names))

    def diagnose(self) -> Finding | None:
        replay, tested = self._replay, self._checkpoint.tested
        result = replay.evaluate(tested)
        if np.isfinite(result):  # The GPU approximates some functions, and flushes subnormal numbers to zero.
            assert tested.producer
            cause = f"{replay.format_step(tested.producer)} is not finite with the GPU's rounding"
            return self._build_finding(Kind.NAN_ORIGIN, cause, [tested.producer])
        trace = replay.get_trace(tested)
        if trace.operand:
            return self._diagnose_operand(trace.operand, trace)
        origin, *later_steps = trace.steps
        is_overflow = np.isinf(replay.evaluate(origin.result)) and replay.evaluate(origin.operands[-1]) != 0
        if is_overflow and may_overflow_narrow_type(origin):
            causes = [
                format_overflow(replay.format_step(origin), origin.result.type),
                replay.format_steps(later_steps),
            ]
            return self._build_finding(Kind.FLOAT_OVERFLOW, ", then ".join(filter(None, causes)), trace.steps)
        return self._build_finding(Kind.NAN_ORIGIN, replay.format_steps(trace.steps), trace.steps)

    def _diagnose_operand(self, operand: Value, trace: _Trace) -> Finding | None:
        """Diagnose a non-finite `operand` that no upstream snapshot explains."""
        checkpoints, value = self._checkpoints, self._replay.evaluate(operand)
        is_suspect = self._checkpoint.tracing.suspect_operands >> self._checkpoint.operands.index(operand) & 1
        suspects = checkpoints.find_suspects(operand) if is_suspect or np.isnan(value) else []
        untested, loads = list(filter(checkpoints.is_untested, suspects)), self._find_loads(operand)
        if suspects and np.isinf(value) and all(map(may_overflow_narrow_type, untested or suspects[:1])):
            op = (untested or suspects)[0]
            type = (float_flow.get_accumulator(op) if is_dot(op) else op.result).type
            cause = format_overflow(f"the {get_op_description(op)}", type)
            return self._build_finding(Kind.FLOAT_OVERFLOW, cause, [op, *trace.steps], "compute it in float32")
        if trace.steps:
            is_loaded = len(loads) == 1 and not suspects and operand.producer in loads
            return self._build_finding(
                Kind.NAN_ORIGIN, self._replay.format_steps(trace.steps), [*loads * is_loaded, *trace.steps]
            )
        if np.isinf(value) and not suspects:
            return None
        if opaque_ops := [op for op in suspects if not is_dot(op) and op not in untested]:
            cause = (
                f"the {get_op_description(opaque_ops[0])} computes {format_number(value)} from operands that hold none"
            )
            return self._build_finding(Kind.NAN_ORIGIN, cause, opaque_ops[:1])
        zero_product = (
            self._find_masked_dot(suspects) if suspects else trace.zero_product and (trace.zero_product, loads)
        )
        if untested:
            cause = f"one of these operations makes {format_number(value)}"
            cause += f", or it is read from {self._format_inputs(loads)}" * bool(loads)
            return self._build_finding(Kind.NAN_ORIGIN, cause, untested[:_MAX_LISTED_SUSPECTS])
        if np.isnan(value) and (padded_dots := [op for op in suspects if op in checkpoints.padded_operands]):
            cause = "the dot reads elements of a shared tile that nothing has written"
            cause += f", or {self._format_inputs(loads)} holds NaN" * bool(loads)
            return self._build_finding(Kind.UNINITIALIZED_READ, cause, padded_dots[:1])
        if not loads:
            return None
        if zero_product and np.isnan(value):
            op, loads = zero_product
            product = "enters a dot whose other operand is masked with zeros" if is_dot(op) else "is multiplied by zero"
            cause = f"a NaN from {self._format_inputs(loads)} {product}, which leaves NaN"
            return self._build_finding(Kind.NAN_ORIGIN, cause, [loads[0], op], "mask the load, or use tl.where")
        cause = f"{self._format_inputs(loads)} already holds {format_number(value)} at this launch"
        cause += ", unless a dot made it" * bool(suspects)  # The operands of a dot are not tested.
        return self._build_finding(Kind.NAN_INPUT, cause, loads[:_MAX_LISTED_SUSPECTS])

    def _find_masked_dot(self, suspects: Sequence[Op]) -> tuple[Op, list[Op]] | None:
        """Return a dot of loaded values and weights that a mask sets to zero, and the loads of those values."""
        flow = self._checkpoints.float_flow

        def is_mask(op: Op) -> bool:
            if op.has_trait(Trait.SELECT):
                constants = (each for each in map(get_constant, op.operands[1:]) if each is not None)
                return any(constant == 0 or constant <= _MAX_MASKED_SCORE for constant in constants)
            return op.name == "arith.uitofp" and op.operands[0].type.element.bits == 1

        def is_masked_load(op: Op) -> bool:
            return op.has_trait(Trait.LOAD) and MemoryOp(op).mask is not None

        for dot in filter(is_dot, suspects):
            left, right = (flow.find_upstream_ops([operand], is_dot) for operand in dot.operands[:2])
            for weights, values in ((left, right), (right, left)):
                loads = list(filter(is_global_read, values))
                is_padded = any(map(is_masked_load, weights)) and not any(map(is_masked_load, loads))
                if loads and (is_padded or any(map(is_mask, weights))) and not any(map(is_mask, values)):
                    return dot, loads
        return None


@store_per_kernel
def _has_checkpoints(kernel_info: KernelInfo) -> bool:
    return bool(_get_checkpoints(kernel_info).checkpoints)


class NonFiniteCheck:
    def select_ops(self, launch_info: LaunchInfo) -> list[Selection]:
        kernel_info = launch_info.kernel_info
        return [Selection(kernel_info.module.top)] if _has_checkpoints(kernel_info) else []

    def emit_conditions(self, selection: Selection, copy: ModuleCopy) -> Iterator[ValueTest]:
        checkpoints = _get_checkpoints(copy.kernel_info)
        for allocation in dict.fromkeys(op for ops in checkpoints.padded_operands.values() for op in ops):
            emit_nan_fill(copy.get_op(allocation))
        for rule, checkpoint in enumerate(checkpoints.checkpoints):
            yield _emit_test(rule, checkpoint, copy)

    def diagnose_violation(
        self, launch_info: LaunchInfo, selection: Selection, rule: int, violation: Violation
    ) -> Finding | None:
        return _Diagnosis(launch_info, rule, violation).diagnose()
