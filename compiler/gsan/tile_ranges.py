"""Emits scalars that bound all elements of an integer or pointer tensor, so that one test covers a whole tile.

For `x + (row + arange(0, 64)[:, None]) * stride + arange(0, 32)[None, :]` and 4-byte elements, the base is
`x + 4 * row * stride` and the span is `4 * (63 * stride + 31)`, under the condition that nothing is negative or wraps.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tritonkit.compiler.ir.builder import Builder, replace_uses
from tritonkit.compiler.ir.nodes import Block, Op, Value
from tritonkit.compiler.ir.ops import ForOp, SourceOp, Trait
from tritonkit.compiler.ir.types import I64, Type

_MAX_DEPTH = 64
_MAX_FACTOR = 1 << 31  # A product of two smaller values fits in 64 bits.
_ADDITIONS = ("arith.addi", "tt.addptr")


class TileRange(NamedTuple):
    """If all `conditions` hold, each element is `base` plus an integer from 0 to `span`, wrapped to its width."""

    base: Value  # An i64 for a pointer.
    span: Value | None = None  # An i64. None if all elements are equal.
    conditions: tuple[Value, ...] = ()


def extend_range(builder: Builder, source: TileRange) -> TileRange:
    """Return the range of the elements of `source` after their sign extension to 64 bits."""
    base, bits = builder.cast("arith.extsi", source.base, I64), source.base.type.bits
    if not source.span or bits == 64:
        return source._replace(base=base)
    is_exact = builder.compare("slt", builder.arith("addi", base, source.span), 1 << bits - 1)
    return TileRange(base, source.span, (*source.conditions, is_exact))


def _add_ranges(builder: Builder, left: TileRange, right: TileRange) -> TileRange:
    span = builder.arith("addi", left.span, right.span) if left.span and right.span else left.span or right.span
    return TileRange(builder.arith("addi", left.base, right.base), span, left.conditions + right.conditions)


def _scale_range(builder: Builder, source: TileRange, factor: Value) -> TileRange:
    base = builder.arith("muli", source.base, factor)
    if not source.span:
        return source._replace(base=base)
    factor = builder.cast("arith.extsi", factor, I64)
    is_small = builder.compare("ult", builder.arith("ori", source.span, factor), _MAX_FACTOR)
    span = builder.arith("muli", source.span, factor)
    return TileRange(base, span, (*source.conditions, is_small, builder.compare("ult", span, _MAX_FACTOR)))


def _emit_addition(builder: Builder, type: Type, left: TileRange, right: TileRange) -> TileRange:
    if type.has_pointers:
        itemsize = builder.constant(type.pointee.itemsize, I64)
        right = _scale_range(builder, extend_range(builder, right), itemsize)
    return _add_ranges(builder, left, right)


class TileRanges:
    """The ranges of one module's values. Each is emitted once, where its value is defined."""

    def __init__(self) -> None:
        self._ranges: dict[Value, TileRange | None] = {}
        # A loop, the index of its variable, and the variable's distance in the loop and after it.
        self._carried: list[tuple[Op, int, Value, Value]] = []

    def emit_range(self, value: Value, depth: int = 0) -> TileRange | None:
        """Return the range of `value`, or None if it is not a sum of scalars and multiples of `tl.arange`."""
        if value not in self._ranges and depth < _MAX_DEPTH:
            owner = value.owner
            if not value.type.shape:
                builder = Builder(owner.ops[0]) if isinstance(owner, Block) else Builder(owner, after=True)
                base = builder.cast("tt.ptr_to_int", value, I64) if value.type.has_pointers else value
                self._ranges[value] = TileRange(base)
            elif isinstance(owner, Block):
                self._ranges[value] = self._emit_carried_range(value, owner, depth + 1)
            else:
                self._ranges[value] = self._emit_result_range(owner, depth + 1)
        return self._ranges.get(value)

    def _emit_result_range(self, op: Op, depth: int) -> TileRange | None:
        if "tt.contiguity" in op.attributes:  # If the hint is false, a vector access has other addresses.
            return None
        if op.has_trait(Trait.SHAPE_ONLY, Trait.LAYOUT_ONLY):
            return self.emit_range(SourceOp(op).source, depth)
        if op.name not in (*_ADDITIONS, "arith.constant", "tt.make_range", "arith.extsi", "arith.muli"):
            return None
        operands = list(filter(None, (self.emit_range(operand, depth) for operand in op.operands)))
        if len(operands) < len(op.operands):
            return None
        builder, element = Builder(op, after=True), op.result.type.element
        match op.name:
            case "arith.constant":
                return None if op.result.constant is None else TileRange(builder.constant(op.result.constant, element))
            case "tt.make_range":
                start, span = op.get_integer("start"), op.result.type.element_count - 1
                return TileRange(builder.constant(start, element), builder.constant(span, I64))
            case "arith.extsi":
                extended = extend_range(builder, *operands)
                return extended._replace(base=builder.cast("arith.trunci", extended.base, element))
            case "arith.muli":
                factor, source = sorted(operands, key=lambda each: bool(each.span))
                return None if factor.span else _scale_range(builder, source, factor.base)
        return _emit_addition(builder, op.result.type, *operands)

    def _emit_carried_range(self, variable: Value, body: Block, depth: int) -> TileRange | None:
        """Make the loop carry the distance of `variable` from its initial value, if all its elements have the same."""
        loop, index, terminator = body.parent, body.args.index(variable) - 1, body.ops[-1]
        if not loop.has_trait(Trait.FOR) or not (initial := self.emit_range(ForOp(loop).initial_values[index], depth)):
            return None
        self._ranges[variable] = None  # An increment must not depend on the variable.
        value, increments = terminator.operands[index], []
        while value is not variable:
            if not (op := value.producer) or op.name not in _ADDITIONS or op.attributes:  # A hint must stay.
                return None
            if not (increment := self.emit_range(op.operands[1], depth)) or increment.span:
                return None
            value = op.operands[0]
            increments.append(increment.base)
        type = initial.base.type
        loop.operands.append(Builder(loop).constant(0, type))
        updated = distance = body.add_arg(type)
        builder = Builder(terminator)
        for addend in increments:
            updated = builder.arith("addi", updated, builder.cast("arith.extsi", addend, type))
        terminator.operands.append(updated)
        self._carried.append((loop, index, distance, loop.add_result(type)))
        return _emit_addition(Builder(body.ops[0]), variable.type, initial, TileRange(distance))

    def replace_carried_tensors(self, detached_ops: Sequence[Op]) -> None:
        """Compute each carried tensor that has a range from its distance, also in `detached_ops`.

        LLVM does that itself only for a limited number of uses, and otherwise carries every element in a register.
        """
        for loop, index, *distances in self._carried:
            body, initial = loop.get_body(), ForOp(loop).initial_values[index]
            name = "tt.addptr" if initial.type.has_pointers else "arith.addi"
            for value, distance in zip((body.args[index + 1], loop.results[index]), distances, strict=True):
                builder = Builder(body.ops[0]) if value.owner is body else Builder(loop, after=True)
                replacement = builder.emit_value(name, [initial, builder.splat_like(distance, initial)], initial.type)
                for scope in (builder.block.parent, *detached_ops):
                    replace_uses(scope, value, replacement)
            body.ops[-1].operands[index] = body.args[index + 1]
