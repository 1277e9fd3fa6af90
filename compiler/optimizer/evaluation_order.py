"""Keeps the order in which reductions, scans and dots combine their elements when layouts change.

A reduction or scan combines within each thread, then each warp, then across warps, so its operand's layout determines
its order. That of a dot depends on its instruction and on the layouts of its operands. A reshape that may reorder,
as in `tl.sum` without an axis, leaves each element in its register, so its two layouts determine the permutation.
"""

import re
from collections import defaultdict
from typing import NamedTuple

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.ir.builder import Builder, replace_uses
from tritonkit.compiler.ir.nodes import Module, Op, Value
from tritonkit.compiler.ir.ops import OpView
from tritonkit.compiler.ir.types import Kind, Type, parse_type
from tritonkit.compiler.optimizer.labels import get_label

REDUCTIONS = ("tt.reduce", "tt.scan")
_CONVERSION = "ttg.convert_layout"
_DOT = re.compile(r"\w+\.(dot|dot_scaled|warp_group_dot|tc_gen5_mma\w*)")
_ORDER_INDEPENDENT_COMBINER = re.compile(r"arith\.((add|mul|and|or|xor|m(ax|in)[su])i|m(ax|in)(num|imum)f)")
_ALIAS = re.compile(r"#\w+(?![\w.])")


def _expand_aliases(module: Module, text: str) -> str:
    return _ALIAS.sub(lambda alias: _expand_aliases(module, module.aliases[alias[0]]), text)


class _Order(NamedTuple):
    """What determines the order of an op."""

    operation: tuple[object, ...]  # What a layout conversion cannot change.
    operand_types: tuple[Type, ...] = ()
    result_types: tuple[Type, ...] = ()


def _is_commutative_reduction(op: Op) -> bool:
    """Return whether `op` is a reduction or scan whose result is the same in any order."""
    if op.name not in REDUCTIONS:
        return False
    combiner, *other_ops = op.get_body().ops
    is_exact = len(other_ops) == 1 and _ORDER_INDEPENDENT_COMBINER.fullmatch(combiner.name)
    return bool(is_exact) and set(combiner.operands) == set(op.get_body().args)


def _describe_order(flow: Flow, op: Op) -> _Order | None:
    """Return the order of `op`, or None if its layouts cannot affect any result."""

    def get_types(values: list[Value]) -> tuple[Type, ...]:
        return tuple(parse_type(_expand_aliases(flow.module, value.type.text)) for value in values)

    if _DOT.fullmatch(op.name):
        modes = [op.get_attribute(key) for key in ("inputPrecision", "maxNumImpreciseAcc", "two_ctas")]
        flags = [flag.constant for flag in OpView(op).get_values("use_accumulator")]
        types = [
            (each.shape, each.element) if each.kind is Kind.MEMDESC else each for each in get_types(op.operands[:3])
        ]
        return _Order((op.name, *types, *modes, *flags))
    if op.get_flag("allow_reorder"):
        is_reduced = all(user.name == "tt.reduce" and _is_commutative_reduction(user) for user in flow.users[op.result])
        if get_types(op.operands) == get_types(op.results) or (is_reduced and len(op.result.type.shape) == 1):
            return None
    elif op.name not in REDUCTIONS or _is_commutative_reduction(op):
        return None
    shapes = [value.type.shape for value in (*op.operands, *op.results)]
    return _Order((op.name, op.get_integer("axis"), *shapes), get_types(op.operands), get_types(op.results))


def _describe_orders(module: Module) -> dict[int | None, list[_Order]]:
    """Return the distinct orders of the ops with each label. Pipelining duplicates ops, and some dots are split."""
    flow, orders = Flow(module), defaultdict[int | None, list[_Order]](list)
    for op in module.top.walk():
        if (order := _describe_order(flow, op)) and order not in orders[label := get_label(module, op)]:
            orders[label].append(order)
    return orders


def skip_conversions(value: Value) -> Value:
    while value.producer and value.producer.name == _CONVERSION:
        (value,) = value.producer.operands
    return value


def convert_layout(user: Op, value: Value, type: Type) -> Value:
    """Return `value` with the layout of `type`. Insert a conversion before `user` if that is necessary."""
    value = skip_conversions(value)
    if _expand_aliases(user.module, value.type.text) == _expand_aliases(user.module, type.text):
        return value
    return Builder(user).emit_value(_CONVERSION, [value], type)


def remove_unused_conversions(module: Module) -> None:
    users = Flow(module).users
    for op in [op for op in module.top.walk() if op.name == _CONVERSION and not users[op.result]]:
        assert op.parent is not None
        op.parent.ops.remove(op)


def _impose_order(module: Module, op: Op, order: _Order) -> None:
    """Make `op` compute in the layouts of `order`, and convert its results back."""
    for index, type in enumerate(order.operand_types):
        op.operands[index] = convert_layout(op, op.operands[index], type)
    for result, type in zip(op.results, order.result_types, strict=True):
        if _expand_aliases(module, result.type.text) != type.text:
            replace_uses(module.top, result, Builder(op, after=True).emit_value(_CONVERSION, [result], result.type))
            result.type = type


def restore_evaluation_order(module: Module, plain: Module) -> None:
    """Give the reductions and scans of `module` the layouts that they have in `plain`. Both are labeled TTGIR.

    Raise `UnsupportedKernel` if any order still differs.
    """
    flow, plain_orders = Flow(module), _describe_orders(plain)
    for op in list(module.top.walk()):
        order, candidates = _describe_order(flow, op), plain_orders.get(get_label(module, op), [])
        if order and len(candidates) == 1 and order != candidates[0] and order.operation == candidates[0].operation:
            _impose_order(module, op, candidates[0])
        elif order and not candidates and op.name == "tt.reshape" and op.operands[0].type.shape == op.result.type.shape:
            _impose_order(module, op, order._replace(operand_types=order.result_types))  # In `plain`, an identity.
    remove_unused_conversions(module)
    if _describe_orders(module) != plain_orders:
        raise UnsupportedKernel("a dot or a reduction would sum in another order")
