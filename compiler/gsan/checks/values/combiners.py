"""Recognizes what the combiner of a reduction computes, and the reductions that implement `tl.sort` and `tl.flip`."""

from __future__ import annotations

import re

from tritonkit.compiler.analysis.dataflow import Flow, find_reachable
from tritonkit.compiler.analysis.integer.elements import Element
from tritonkit.compiler.gsan.checks.values.float_flow import is_elementwise, may_create_nonfinite, strip_ops
from tritonkit.compiler.ir.builder import COMPARISONS, Builder
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.ir.types import get_tensor_type

_EXTREMA = re.compile(r"arith\.(max|min)\w+")
_COMPARISON_OPS = ("arith.cmpf", "arith.cmpi")
# The `predicate` values of `>` and `>=` for each comparison op. The float ones are ordered and unordered.
_GREATER_PREDICATES = {
    "arith.cmpf": (2, 3, 9, 10),
    "arith.cmpi": tuple(map(COMPARISONS.index, ("sgt", "sge", "ugt", "uge"))),
}


def get_reduced_value(reduction: Op, index: int = 0) -> Value:
    """Return operand `index` of `reduction`. For one without an axis, return it as it was before it was flattened."""
    value = reduction.operands[index]
    source = strip_ops(value, lambda op: op.has_trait(Trait.LAYOUT_ONLY) or op.name == "tt.reshape")
    return value if reduction.result.type.shape else source


def classify_extremum(ops: list[Op]) -> str | None:
    """Return "max" or "min" if the combiner `ops` selects one of its operands, possibly together with an index."""
    if len(ops) == 1 and (match := _EXTREMA.fullmatch(ops[0].name)):
        return match[1]
    orderings = [op for op in ops if op.name in _COMPARISON_OPS and op.operands[0] is not op.operands[1]]
    selects = [op for op in ops if op.has_trait(Trait.SELECT)]
    if not (orderings and selects) or any(map(may_create_nonfinite, ops)):
        return None
    compared = selects[0].operands[1:]
    is_maximum = any(
        op.operands == compared and op.get_integer("predicate") in _GREATER_PREDICATES[op.name] for op in orderings
    )
    return "max" if is_maximum else "min"


def can_emit_combiner(reduction: Op) -> bool:
    """Return whether `emit_combiner` supports `reduction`."""
    types = (get_reduced_value(reduction, index).type for index in range(len(reduction.operands)))
    is_supported = all(is_elementwise(op) or op.name == "arith.constant" for op in reduction.get_body().ops[:-1])
    return is_supported and len({(type.shape, type.encoding) for type in types}) == 1


def emit_broadcast_result(builder: Builder, consumer: Op, result: Value, operand: Value) -> Value:
    """Return `result` of `consumer` with the shape of `operand`, which `consumer` may have reduced."""
    shape, encoding, element = operand.type.shape, operand.type.encoding, result.type.element
    if not 0 < len(result.type.shape) < len(shape):
        return builder.splat_like(result, operand)
    axis = consumer.get_integer("axis")
    row_type = get_tensor_type((*shape[:axis], 1, *shape[axis + 1 :]), element, encoding)
    rows = builder.emit_value("tt.expand_dims", [result], row_type, axis=f"{axis} : i32")
    return builder.emit_value("tt.broadcast", [rows], operand.type.with_element(element))


def emit_combiner(builder: Builder, reduction: Op, arguments: list[Value]) -> list[Value]:
    """Apply the combiner of `reduction` to each element of the tensors `arguments`, and return its results."""
    *ops, terminator = (body := reduction.get_body()).ops
    values = dict(zip(body.args, arguments, strict=True))

    def get_tensor(value: Value) -> Value:
        return builder.splat_like(values.get(value, value), arguments[0])

    for op in ops:
        type = arguments[0].type.with_element(op.result.type) if op.operands else op.result.type
        values[op.result] = builder.emit_value(op.name, list(map(get_tensor, op.operands)), type, **op.properties)
    return list(map(get_tensor, terminator.operands))


def is_pairwise_xor(op: Op) -> bool:
    """Return whether `op` reduces an axis of size 2 by XOR. The XOR of the result and its operand swaps each pair."""
    is_xor = op.name == "tt.reduce" and [each.name for each in op.get_body().ops[:-1]] == ["arith.xori"]
    return is_xor and op.operands[0].type.shape[op.get_integer("axis")] == 2


def find_swapped_axis(op: Op) -> int | None:
    """If `op` is one step of `tl.flip`, return the axis along which it swaps the pairs of its first operand."""
    if op.name != "arith.xori":
        return None
    source, reduced = (Element.from_value(operand).value for operand in op.operands)
    reduction = reduced.producer
    if reduction and is_pairwise_xor(reduction) and Element.from_value(reduction.operands[0]).value is source:
        return reduction.get_integer("axis")
    return None


def is_sort_input(flow: Flow, op: Op) -> bool:
    """Return whether `op` is the reshape that starts `tl.sort` or `tl.topk`, which compare and swap pairs."""
    if op.name != "tt.reshape" or op.result.type.shape.count(2) < 2:
        return False

    def get_users(each: Op) -> list[Op]:
        return flow.users[each.result] if each is op or each.has_trait(Trait.BITCAST, Trait.LAYOUT_ONLY) else []

    users = find_reachable([op], get_users)
    return any(map(is_pairwise_xor, users)) and any(each.name in _COMPARISON_OPS for each in users)
