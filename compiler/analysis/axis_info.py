"""Contiguity, divisibility and constancy of integer and pointer tensors, along each dimension.

The terms are those of Triton's `AxisInfo`, as are the hints (`tl.multiple_of`, `tl.max_contiguous`) that override the
inferred values. A run is an aligned group of adjacent elements along one dimension. For example:

    [8, 9, 10, 11, 16, 17, 18, 19]    contiguity 4, divisibility 8, constancy 1
    [4, 4, 4, 4, 12, 12, 12, 12]      contiguity 1, divisibility 4, constancy 4
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.ir.builder import COMPARISONS
from tritonkit.compiler.ir.nodes import Block, Op, Value, get_argument_attributes, parse_integers
from tritonkit.compiler.ir.ops import ConditionalOp, SourceOp, Trait
from tritonkit.compiler.ir.types import Kind, Type

MAX_DIVISIBILITY = 1 << 40
"""The divisibility of zero."""


class Axis(NamedTuple):
    """The properties of one dimension. All three are powers of two, so the GCD of two values is their minimum."""

    contiguity: int = 1  # The dimension consists of runs of this many consecutive values.
    divisibility: int = 1  # Divides the first value of each such run; in bytes for pointers.
    constancy: int = 1  # The dimension consists of runs of this many equal values.

    def get_divisor(self, run_length: int = 1, stride: int = 1) -> int:
        """Return a divisor of every `run_length`-th value, given that consecutive values differ by `stride`."""
        return self.divisibility if run_length >= self.contiguity else min(self.divisibility, run_length * stride)


@dataclass(frozen=True)
class AxisInfo:
    axes: tuple[Axis, ...]  # One for each dimension; a scalar has a single axis.
    constant: int | None = None

    def get_divisor(self, stride: int = 1) -> int:
        """Return a divisor of every element, given that consecutive values differ by `stride`."""
        return max(axis.get_divisor(1, stride) for axis in self.axes)


Rule = Callable[[Op, list[AxisInfo]], AxisInfo]


def get_power_of_two_divisor(value: int) -> int:
    """Return the largest power of two that divides `value`, up to `MAX_DIVISIBILITY`."""
    return min(value & -value, MAX_DIVISIBILITY) if value else MAX_DIVISIBILITY


def _get_element_stride(type: Type) -> int:
    """Return the difference between consecutive values: the pointee size in bytes for pointers, otherwise 1."""
    return type.pointee.itemsize if type.has_pointers else 1


def _build_unknown_info(type: Type) -> AxisInfo:
    return AxisInfo((Axis(1, _get_element_stride(type)),) * max(len(type.shape), 1))


def _build_uniform_info(type: Type, divisibility: int, constant: int | None) -> AxisInfo:
    return AxisInfo(tuple(Axis(1, divisibility, size) for size in type.shape or (1,)), constant)


def _join_infos(left: AxisInfo, right: AxisInfo, stride: int = 1) -> AxisInfo:
    """Return the properties that hold for both `left` and `right`."""

    def join_axes(a: Axis, b: Axis) -> Axis:
        run_length = min(a.contiguity, b.contiguity)
        return Axis(
            run_length,
            min(a.get_divisor(run_length, stride), b.get_divisor(run_length, stride)),
            min(a.constancy, b.constancy),
        )

    return AxisInfo(
        tuple(map(join_axes, left.axes, right.axes)), left.constant if left.constant == right.constant else None
    )


def _infer_constant(op: Op, _: list[AxisInfo]) -> AxisInfo:
    text, type = op.properties["value"], op.result.type
    if text.startswith(("dense<[", 'dense<"')):
        return _build_unknown_info(type)
    constant = op.result.constant
    return _build_uniform_info(type, 1 if constant is None else get_power_of_two_divisor(constant), constant)


def _infer_make_range(op: Op, _: list[AxisInfo]) -> AxisInfo:
    return AxisInfo((Axis(op.result.type.element_count, get_power_of_two_divisor(op.get_integer("start"))),))


def _infer_splat(op: Op, operands: list[AxisInfo]) -> AxisInfo:
    return _build_uniform_info(op.result.type, operands[0].get_divisor(), operands[0].constant)


def _infer_expand_dims(op: Op, operands: list[AxisInfo]) -> AxisInfo:
    source, new_dim = operands[0], op.get_integer("axis")
    return replace(
        source,
        axes=(
            *source.axes[:new_dim],
            Axis(1, source.get_divisor(_get_element_stride(op.result.type))),
            *source.axes[new_dim:],
        ),
    )


def _infer_broadcast(op: Op, operands: list[AxisInfo]) -> AxisInfo:
    sizes = zip(operands[0].axes, SourceOp(op).source.type.shape, op.result.type.shape, strict=True)
    axes = (
        Axis(1, axis.divisibility, result_size) if source_size == 1 else axis
        for axis, source_size, result_size in sizes
    )
    return replace(operands[0], axes=tuple(axes))


def _infer_transpose(op: Op, operands: list[AxisInfo]) -> AxisInfo:
    return replace(operands[0], axes=tuple(operands[0].axes[dim] for dim in op.get_integers("order")))


def _infer_reshape(op: Op, operands: list[AxisInfo]) -> AxisInfo:
    """Keep the runs along the last dimension as far as they fit, since a reshape preserves row-major order."""
    source, type = operands[0], op.result.type
    conservative_axis = Axis(1, source.get_divisor(_get_element_stride(type)))
    if op.get_flag("allow_reorder") or not type.shape:
        return AxisInfo((conservative_axis,) * max(len(type.shape), 1))
    last = source.axes[-1]
    run_length = min(last.contiguity, type.shape[-1])
    innermost = Axis(
        run_length, last.get_divisor(run_length, _get_element_stride(type)), min(last.constancy, type.shape[-1])
    )
    return AxisInfo((*[conservative_axis] * (len(type.shape) - 1), innermost), source.constant)


def _infer_identity(_: Op, operands: list[AxisInfo]) -> AxisInfo:
    return operands[0]


def _infer_integer_cast(_: Op, operands: list[AxisInfo]) -> AxisInfo:
    """Keep a constant only if it is in [0, 128), where it has the same value at every width and signedness."""
    return operands[0] if 0 <= (operands[0].constant or 0) < 128 else replace(operands[0], constant=None)


def _infer_bitcast(op: Op, operands: list[AxisInfo]) -> AxisInfo:
    source, result = SourceOp(op).source.type, op.result.type
    if Kind.FLOAT in (source.element.kind, result.element.kind):
        return _infer_elementwise(op, operands)
    if _get_element_stride(source) == _get_element_stride(result):
        return operands[0]
    return AxisInfo(
        tuple(Axis(1, axis.get_divisor(1, _get_element_stride(source)), axis.constancy) for axis in operands[0].axes)
    )


def _infer_elementwise(op: Op, operands: list[AxisInfo]) -> AxisInfo:
    """Keep only constancy: equal inputs give equal outputs."""
    axes_by_dim = zip(*(operand.axes for operand in operands), strict=True)
    return AxisInfo(
        tuple(
            Axis(1, _get_element_stride(op.result.type), min(axis.constancy for axis in axes)) for axes in axes_by_dim
        )
    )


def _build_binary_rule(rule: Callable[[Op, Axis, Axis], tuple[int, int, int]]) -> Rule:
    """Turn `rule`, which combines one dimension of two operands, into a rule for all dimensions."""

    def apply_rule(op: Op, operands: list[AxisInfo]) -> AxisInfo:
        return AxisInfo(tuple(Axis(*rule(op, a, b)) for a, b in zip(operands[0].axes, operands[1].axes, strict=True)))

    return apply_rule


@_build_binary_rule
def _infer_add(op: Op, a: Axis, b: Axis) -> tuple[int, int, int]:
    stride = _get_element_stride(op.result.type)
    run_length = max(min(a.contiguity, b.constancy), 1 if op.name == "arith.subi" else min(a.constancy, b.contiguity))
    return (
        run_length,
        min(a.get_divisor(run_length, stride), b.get_divisor(run_length) * stride),
        min(a.constancy, b.constancy),
    )


@_build_binary_rule
def _infer_general_product(_: Op, a: Axis, b: Axis) -> tuple[int, int, int]:
    return 1, min(a.get_divisor() * b.get_divisor(), MAX_DIVISIBILITY), min(a.constancy, b.constancy)


def _infer_multiply(op: Op, operands: list[AxisInfo]) -> AxisInfo:
    left, right = operands
    return right if left.constant == 1 else left if right.constant == 1 else _infer_general_product(op, operands)


def _infer_shift_factor(op: Op, shift: AxisInfo) -> AxisInfo:
    """Return the axis info of `2 ** shift`."""
    if shift.constant is not None and 0 <= shift.constant < 31:
        return _build_uniform_info(op.result.type, 1 << shift.constant, 1 << shift.constant)
    return _infer_elementwise(op, [shift])


def _get_constant_quotient_length(a: Axis, b: Axis) -> int:
    """Return the length of the runs in which the consecutive values of `a` cross no multiple of the constant `b`."""
    return min(a.contiguity, a.divisibility, b.constancy, b.get_divisor())


@_build_binary_rule
def _infer_general_quotient(_: Op, a: Axis, b: Axis) -> tuple[int, int, int]:
    return 1, 1, max(min(a.constancy, b.constancy), _get_constant_quotient_length(a, b))


def _infer_divide(op: Op, operands: list[AxisInfo]) -> AxisInfo:
    left, right = operands
    if right.constant == 1:
        return left
    result = _infer_general_quotient(op, operands)
    if not right.constant or get_power_of_two_divisor(right.constant) != right.constant:
        return result
    divisibility = max(left.get_divisor() // right.constant, 1)
    return AxisInfo(tuple(axis._replace(divisibility=divisibility) for axis in result.axes))


@_build_binary_rule
def _infer_remainder(_: Op, a: Axis, b: Axis) -> tuple[int, int, int]:
    run_length = _get_constant_quotient_length(a, b)
    return run_length, min(a.get_divisor(run_length), b.get_divisor()), min(a.constancy, b.constancy)


@_build_binary_rule
def _infer_compare(op: Op, a: Axis, b: Axis) -> tuple[int, int, int]:
    relation = COMPARISONS[op.get_integer("predicate")][-2:]
    run_length = (
        _get_constant_quotient_length(a, b)
        if relation in ("lt", "ge")
        else _get_constant_quotient_length(b, a)
        if relation in ("gt", "le")
        else 1
    )
    return 1, 1, max(min(a.constancy, b.constancy), run_length)


def _infer_select(op: Op, operands: list[AxisInfo]) -> AxisInfo:
    """Infer a choice between the last two operands: by a scalar or tensor condition, or by a minimum or maximum."""
    stride = _get_element_stride(op.result.type)
    joined = _join_infos(operands[-2], operands[-1], stride)
    if op.has_trait(Trait.SELECT) and ConditionalOp(op).condition.type.kind is not Kind.TENSOR:
        return joined
    selector = operands[0] if op.has_trait(Trait.SELECT) else joined

    def select_axis(value_axis: Axis, selector_axis: Axis) -> Axis:
        run_length = min(value_axis.contiguity, selector_axis.constancy)
        return Axis(
            run_length, value_axis.get_divisor(run_length, stride), min(value_axis.constancy, selector_axis.constancy)
        )

    return AxisInfo(tuple(map(select_axis, joined.axes, selector.axes)), joined.constant)


def _infer_poison(op: Op, _: list[AxisInfo]) -> AxisInfo:
    return AxisInfo(tuple(Axis(size, MAX_DIVISIBILITY, size) for size in op.result.type.shape or (1,)))


_RULES: dict[str, Rule] = {
    name: rule
    for names, rule in {
        "arith.constant": _infer_constant,
        "tt.make_range": _infer_make_range,
        "tt.splat": _infer_splat,
        "tt.expand_dims": _infer_expand_dims,
        "tt.broadcast": _infer_broadcast,
        "tt.trans": _infer_transpose,
        "tt.reshape": _infer_reshape,
        "ttg.convert_layout": _infer_identity,
        "arith.extsi arith.extui arith.trunci": _infer_integer_cast,
        "tt.bitcast tt.int_to_ptr tt.ptr_to_int": _infer_bitcast,
        "arith.addi arith.subi tt.addptr": _infer_add,
        "arith.muli": _infer_multiply,
        "arith.shli": lambda op, operands: _infer_multiply(op, [operands[0], _infer_shift_factor(op, operands[1])]),
        "arith.divsi arith.divui": _infer_divide,
        "arith.shrsi arith.shrui": lambda op, operands: _infer_divide(
            op, [operands[0], _infer_shift_factor(op, operands[1])]
        ),
        "arith.remsi arith.remui": _infer_remainder,
        "arith.cmpi": _infer_compare,
        "arith.select arith.maxsi arith.maxui arith.minsi arith.minui": _infer_select,
        "arith.andi arith.ori arith.xori arith.cmpf tt.load": _infer_elementwise,
        "ub.poison": _infer_poison,
    }.items()
    for name in names.split()
}


def _apply_hints(info: AxisInfo, attributes: dict[str, str]) -> AxisInfo:
    for field in Axis._fields if attributes else ():
        if hints := parse_integers(attributes.get(f"tt.{field}", "")):
            hints *= len(info.axes) // len(hints)
            powers = map(get_power_of_two_divisor, hints)
            info = replace(info, axes=tuple(a._replace(**{field: p}) for a, p in zip(info.axes, powers, strict=False)))
    return info


def _infer_block_argument(value: Value, block: Block, operands: list[AxisInfo]) -> AxisInfo:
    if block.parent.has_trait(Trait.FOR):
        start, _, step, *_ = operands
        return _build_uniform_info(value.type, min(start.get_divisor(), step.get_divisor()), None)
    if block.parent.has_trait(Trait.FUNCTION):
        return _apply_hints(
            _build_unknown_info(value.type), get_argument_attributes(block.parent)[block.args.index(value)]
        )
    return _build_unknown_info(value.type)


def _infer_value(trust_hints: bool, divisors: Mapping[Value, int], value: Value, operands: list[AxisInfo]) -> AxisInfo:
    if value in divisors:
        return AxisInfo((Axis(1, divisors[value]),))
    if isinstance(value.owner, Block):
        return _infer_block_argument(value, value.owner, operands)
    rule = _RULES.get(value.owner.name) if value.type.kind not in (Kind.MEMDESC, Kind.DESCRIPTOR) else None
    info = rule(value.owner, operands) if rule else _build_unknown_info(value.type)
    return _apply_hints(info, value.owner.attributes) if trust_hints else info


def compute_axis_info(
    flow: Flow, *, trust_hints: bool = True, divisors: Mapping[Value, int] | None = None
) -> dict[Value, AxisInfo]:
    """Return the axis info of every value of `flow.module`.

    With `trust_hints=False`, hints on ops are ignored. The divisibility of the kernel's parameters always applies,
    unless `divisors` has another for a parameter.
    """
    compute = functools.partial(_infer_value, trust_hints, divisors or {})
    return flow.solve(compute, lambda value, left, right: _join_infos(left, right, _get_element_stride(value.type)))


@cache_per_kernel
def get_axis_info(flow: Flow, *, trust_hints: bool) -> Mapping[Value, AxisInfo]:
    """Return a shared result of `compute_axis_info`, for a module that has not changed since the first call."""
    hint_names = {f"tt.{field}" for field in Axis._fields}
    if trust_hints and all(hint_names.isdisjoint(op.attributes) for op in flow.module.top.walk()):
        return get_axis_info(flow, trust_hints=False)
    return compute_axis_info(flow, trust_hints=trust_hints)
