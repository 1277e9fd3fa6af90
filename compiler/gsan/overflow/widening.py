"""Recomputes addresses in 64 bits, for the sites where a wrapped offset can stay inside a tensor."""

import functools
from collections import defaultdict

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.gsan.overflow.sites import OVERFLOW_MARK, can_wrap, is_narrow, is_slice_boundary
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import ConditionalOp, SourceOp, Trait
from tritonkit.compiler.ir.types import I64


class AddressWidener:
    """Emits a 64-bit copy of the address arithmetic that has 32 bits or fewer.

    8- and 16-bit arithmetic that feeds a zero extension is widened as unsigned.
    """

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._widened_values: dict[bool, dict[Value, list[Value]]] = defaultdict(dict)  # Keyed by `is_unsigned`.

    def emit_marked_addresses(self, before: Op, pointer: Value) -> Value:
        """Return `pointer` as i64, with `OVERFLOW_MARK` added to each address that differs from its widened value."""
        (widened,) = self._widen_value(False, pointer)
        builder = Builder(before)
        actual = builder.cast("tt.ptr_to_int", pointer, I64)
        return builder.select(
            builder.compare("eq", actual, widened), actual, builder.arith("addi", actual, OVERFLOW_MARK)
        )

    def _widen_value(self, is_unsigned: bool, value: Value) -> list[Value]:
        """Return the widened `value` in a one-element list, the form that `Flow.add_companion_values` takes."""
        if value not in (cache := self._widened_values[is_unsigned]):
            op = value.producer
            if not any(map(can_wrap, self._flow.find_data_dependencies([value], is_slice_boundary))):
                builder = Builder(op, after=True) if op else Builder(value.owner.ops[0])  # type: ignore[union-attr]
                cast_name = "tt.ptr_to_int" if value.type.has_pointers else f"arith.ext{'u' if is_unsigned else 's'}i"
                cache[value] = [builder.cast(cast_name, value, I64)]
            elif self._flow.get_sources(value) and not (op and op.has_trait(Trait.SELECT)):
                widen_source = functools.partial(self._widen_value, is_unsigned)
                self._flow.add_companion_values(value, [value.type.with_element(I64)], cache, widen_source)
            else:
                assert op
                cache[value] = [self._emit_widened_op(op, is_unsigned)]
        return cache[value]

    def _emit_widened_op(self, op: Op, is_unsigned: bool) -> Value:
        if op.name in ("arith.extsi", "arith.extui"):
            is_unsigned = op.name == "arith.extui" and is_narrow(SourceOp(op).source)
        condition = ConditionalOp(op).get_values("condition")
        operands = [
            self._widen_value(is_unsigned and is_narrow(operand) and not _may_be_negated(op, operand), operand)[0]
            for operand in op.operands[len(condition) :]
        ]
        builder = Builder(op, after=True)
        if op.name == "tt.addptr":
            return builder.arith(
                "addi", operands[0], builder.arith("muli", operands[1], op.result.type.pointee.itemsize)
            )
        if op.name == "arith.trunci" and is_unsigned:  # A cast to an unsigned byte is a mask.
            return builder.cast("arith.extui", op.result, I64)
        if op.name == "arith.extui":  # A negative widened operand represents a large unsigned value.
            return builder.select(
                builder.compare("slt", operands[0], 0),
                builder.cast("arith.extui", SourceOp(op).source, I64),
                operands[0],
            )
        if op.name in ("arith.extsi", "arith.trunci", "tt.bitcast"):
            return operands[0]
        return builder.emit_value(op.name, [*condition, *operands], op.result.type.with_element(I64), **op.properties)


def _may_be_negated(op: Op, operand: Value) -> bool:
    """Return whether `operand` may be a negated constant: the compiler folds `x - c` into `x + (-c)`."""
    return op.name == "arith.addi" and operand.constant is not None
