"""Computes TDM predicates with integer arithmetic, so that they stay in scalar registers.

A predicate is a field of the TDM descriptor, which must be in scalar registers. LLVM extends a comparison result to 32
bits with a vector instruction. That moves the whole descriptor into vector registers, and each of its words must then
be copied back with a `v_readfirstlane`.
"""

from collections.abc import Iterator

from tritonkit.compiler.analysis.dataflow import Flow, find_reachable
from tritonkit.compiler.ir.builder import COMPARISONS, Builder, replace_uses
from tritonkit.compiler.ir.nodes import Module, Op, Value
from tritonkit.compiler.ir.ops import SourceOp
from tritonkit.compiler.ir.types import I1, I32

_BITWISE_OPS = {"arith.andi": "andi", "arith.ori": "ori", "arith.xori": "xori"}


def _find_predicates(module: Module) -> Iterator[Value]:
    for op in module.top.walk():
        if op.name in ("amdg.update_tensor_descriptor", "amdg.async_tdm_copy_global_to_local"):
            yield from (value for segment in op.get_segments()[3:4] for value in segment if value.type == I32)


def _find_predicate_extensions(flow: Flow) -> list[Op]:
    """Return the `arith.extui` ops that extend an i1 condition into an input of a predicate."""

    def get_inputs(value: Value) -> list[Value]:
        return (
            value.producer.operands
            if value.producer and value.producer.name in _BITWISE_OPS
            else flow.get_sources(value)
        )

    values = find_reachable(_find_predicates(flow.module), get_inputs)
    ops = (value.producer for value in values if value.producer)
    return [op for op in ops if op.name == "arith.extui" and SourceOp(op).source.type == I1]


def _can_rewrite_condition(condition: Value, *, allow_constant: bool = True) -> bool:
    """Return whether `condition` consists of bitwise ops on constants and on comparisons of at least 32 bits."""
    op = condition.producer
    if op and op.name in _BITWISE_OPS:
        return all(map(_can_rewrite_condition, op.operands))
    if op and op.name == "arith.cmpi":
        return op.operands[0].type.bits >= 32
    return bool(op and op.name == "arith.constant" and allow_constant)


def _emit_less_than(builder: Builder, a: Value, b: Value, *, signed: bool) -> Value:
    """Emit `a < b` as an i32 that is 0 or 1, without a comparison.

    The result is the sign bit of `a - b`, unless the subtraction overflows. Overflow requires operands whose top bits
    differ, and then those bits determine the result.
    """
    difference = builder.arith("subi", a, b)
    overflow = builder.arith("andi", builder.arith("xori", a, b), builder.arith("xori", difference, a if signed else b))
    # If LLVM can rule out overflow, it folds a shift by the constant 31 back into a comparison. The empty inline
    # assembly hides the constant.
    shift_amount = builder.inline_asm("", "=s,0", [builder.constant(a.type.bits - 1, a.type)], a.type, pure=True)
    sign = builder.arith("shrui", builder.arith("xori", difference, overflow), shift_amount)
    return builder.cast("arith.trunci", sign, I32)


def _emit_integer_condition(builder: Builder, condition: Value) -> Value:
    """Emit the i1 `condition` as an i32 that is 0 or 1."""
    op = condition.producer
    assert op is not None
    if op.name == "arith.constant":
        return builder.constant(int(op.get_flag("value")), I32)
    if op.name in _BITWISE_OPS:
        return builder.arith(
            _BITWISE_OPS[op.name], *(_emit_integer_condition(builder, operand) for operand in op.operands)
        )
    predicate, (a, b) = COMPARISONS[op.get_integer("predicate")], op.operands
    if predicate in ("eq", "ne"):
        result = builder.arith(
            "ori", _emit_less_than(builder, a, b, signed=True), _emit_less_than(builder, b, a, signed=True)
        )
    else:
        result = _emit_less_than(
            builder, *((a, b) if predicate[1:] in ("lt", "ge") else (b, a)), signed=predicate[0] == "s"
        )
    return builder.arith("xori", result, 1) if predicate[-2:] in ("eq", "ge", "le") else result


def make_predicates_scalar(module: Module) -> int:
    """Rewrite the conditions of the TDM predicates of `module`, and return how many were rewritten."""
    extensions = [
        op
        for op in _find_predicate_extensions(Flow(module))
        if _can_rewrite_condition(SourceOp(op).source, allow_constant=False)
    ]
    for op in extensions:
        replace_uses(module.top, op.result, _emit_integer_condition(Builder(op), SourceOp(op).source))
        assert op.parent is not None
        op.parent.ops.remove(op)
    return len(extensions)
