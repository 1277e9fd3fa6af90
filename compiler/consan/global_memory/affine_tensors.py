"""Integer tensors that are affine in their indices, and masks that select a box, for many executions at once.

Every number here is a constant, or a variable of `array_code` with one 64-bit element for each execution.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tritonkit.compiler.consan.global_memory.array_code import ArrayWriter, Operand, Variable
from tritonkit.compiler.ir.builder import COMPARISONS
from tritonkit.compiler.ir.nodes import Op
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.ir.types import I1, Type


class AffineTensor(NamedTuple):
    """The tensor whose element at `index` is `base` plus the sum of `strides[dim] * index[dim]`, before wrapping."""

    base: Operand
    strides: dict[int, Operand]
    may_overflow: bool = False

    def add(self, other: AffineTensor) -> AffineTensor:
        dims = sorted(self.strides | other.strides)
        strides = {dim: self.strides.get(dim, 0) + other.strides.get(dim, 0) for dim in dims}
        return AffineTensor(self.base + other.base, strides, may_overflow=True)

    def scale(self, factor: Operand) -> AffineTensor:
        strides = {dim: stride * factor for dim, stride in self.strides.items()}
        return AffineTensor(self.base * factor, strides, may_overflow=True)


class BoxMask(NamedTuple):
    """A superset of a mask's true elements: `index[dim]` is at least each lower bound, and below each upper bound."""

    lower_bounds: tuple[tuple[int, Operand], ...] = ()
    upper_bounds: tuple[tuple[int, Operand], ...] = ()
    is_enabled: Operand = True


def widen_scalar(scalar: Variable) -> Variable:
    return scalar.writer.emit_value("int64({})", scalar)


def _require_no_overflow(writer: ArrayWriter, tensor: AffineTensor, type: Type) -> AffineTensor:
    """Emit the test that no element of `tensor` wraps in the width of `type`."""
    if tensor.may_overflow and type.element.bits < 64:
        extents = (writer.emit_value("abs({})", stride * type.shape[dim]) for dim, stride in tensor.strides.items())
        writer.emit_value("require_no_overflow({}, {}, {})", tensor.base, sum(extents), type.element.bits)
    return tensor._replace(may_overflow=False)


def _renumber_dimensions(tensor: AffineTensor | BoxMask, new_dims: Sequence[int]) -> AffineTensor | BoxMask:
    if isinstance(tensor, BoxMask):
        lower_bounds, upper_bounds = (tuple((new_dims[dim], bound) for dim, bound in bounds) for bounds in tensor[:2])
        return BoxMask(lower_bounds, upper_bounds, tensor.is_enabled)
    return tensor._replace(strides={new_dims[dim]: stride for dim, stride in tensor.strides.items()})


def _compare_tensors(writer: ArrayWriter, op: Op, left: AffineTensor, right: AffineTensor) -> BoxMask | None:
    predicate = COMPARISONS[op.get_integer("predicate")]
    greater, lesser = (left, right) if predicate[1] == "g" else (right, left)
    is_strict = int(predicate.endswith("t"))
    match predicate[0], list(greater.strides.items()), list(lesser.strides.items()):
        case "s", [], []:
            mask = BoxMask(is_enabled=writer.emit_value("{} >= {}", greater.base, lesser.base + is_strict))
        case "s", [(dim, 1)], []:
            mask = BoxMask(lower_bounds=((dim, lesser.base - greater.base + is_strict),))
        case "s", [], [(dim, 1)]:
            mask = BoxMask(upper_bounds=((dim, greater.base - lesser.base + (1 - is_strict)),))
        case _:
            return None
    for tensor in (left, right):
        _require_no_overflow(writer, tensor, op.operands[0].type)
    return mask


def evaluate_tensor_op(writer: ArrayWriter, op: Op, operands: Sequence[Any]) -> AffineTensor | BoxMask | None:
    """Return the result of `op`, or None if it is not affine. An operand is None if it is not."""
    rank, is_mask = len(op.result.type.shape), op.result.type.element == I1
    if op.name == "arith.andi" and is_mask:
        first, second = (operand or BoxMask() for operand in operands)
        return BoxMask(first[0] + second[0], first[1] + second[1], first.is_enabled & second.is_enabled)
    if any(operand is None for operand in operands):
        return None
    if op.has_trait(Trait.LAYOUT_ONLY) or op.name == "tt.broadcast":
        return operands[0]
    match op.name, operands:
        case "arith.constant", _ if (constant := op.result.constant) is not None:
            return BoxMask(is_enabled=bool(constant)) if is_mask else AffineTensor(constant, {})
        case "tt.make_range", _:
            return AffineTensor(op.get_integer("start"), {0: 1} if op.result.type.shape[0] > 1 else {})
        case "tt.splat", [scalar]:
            return BoxMask(is_enabled=scalar) if is_mask else AffineTensor(widen_scalar(scalar), {})
        case "tt.expand_dims", [tensor]:
            return _renumber_dimensions(tensor, [dim for dim in range(rank) if dim != op.get_integer("axis")])
        case "tt.trans", [tensor]:
            return _renumber_dimensions(tensor, np.argsort(op.get_integers("order")).tolist())
        case "arith.extsi", [AffineTensor() as tensor]:
            return _require_no_overflow(writer, tensor, op.operands[0].type)
        case "arith.addi", [AffineTensor() as left, right]:
            return left.add(right)
        case "arith.subi", [AffineTensor() as left, right]:
            return left.add(right.scale(-1))
        case "arith.muli", [AffineTensor() as left, right] if not (left.strides and right.strides):
            return left.scale(right.base) if left.strides else right.scale(left.base)
        case "tt.addptr", [pointer, AffineTensor() as offset]:
            offset = _require_no_overflow(writer, offset, op.operands[1].type)
            return pointer.add(offset.scale(op.result.type.pointee.itemsize))
        case "arith.cmpi", [AffineTensor() as left, right]:
            return _compare_tensors(writer, op, left, right)
    return None
