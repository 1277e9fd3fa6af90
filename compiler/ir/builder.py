"""IR editing: op insertion, use replacement and function signature updates."""

from __future__ import annotations

from collections.abc import Sequence

from tritonkit.compiler.ir.nodes import Block, Op, Value, get_argument_attributes
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.ir.printer import format_types
from tritonkit.compiler.ir.syntax import format_dictionary, quote
from tritonkit.compiler.ir.types import I1, Kind, Type, get_tensor_type

COMPARISONS = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")


class Builder:
    """Inserts ops in order before or after an anchor op. They take the anchor's source location."""

    def __init__(self, anchor: Op, *, after: bool = False) -> None:
        assert anchor.parent is not None
        self.block = anchor.parent
        self._location = anchor.location
        self._insertion_index = self.block.ops.index(anchor) + after

    def emit_value(self, name: str, operands: Sequence[Value], type: Type, **properties: str) -> Value:
        """Insert an op with one result of `type`, and return that result."""
        return self.emit_op(name, operands, **properties).add_result(type)

    def emit_op(self, name: str, operands: Sequence[Value] = (), /, **properties: str) -> Op:
        """Insert an op without results, and return it."""
        op = Op(name, list(operands), properties=properties, location=self._location, parent=self.block)
        self.block.ops.insert(self._insertion_index, op)
        self._insertion_index += 1
        return op

    def add_region(self, op: Op) -> Builder:
        """Append a region to `op`, and return a builder that inserts before the region's `scf.yield`."""
        block = Block(op)
        block.ops.append(Op("scf.yield", location=self._location, parent=block))
        op.regions.append([block])
        return Builder(block.ops[0])

    def emit_if(self, condition: Value) -> Builder:
        """Insert an `scf.if` without an else branch, and return a builder for its body."""
        if_op = self.emit_op("scf.if", [condition])
        body = self.add_region(if_op)
        if_op.regions.append([])
        return body

    def emit_for(self, start: Value, stop: Value, step: int) -> tuple[Builder, Value]:
        """Insert an `scf.for`, and return a builder for its body and the induction variable."""
        loop = self.emit_op("scf.for", [start, stop, self.splat_like(step, start)])
        return self.add_region(loop), loop.get_body().add_arg(start.type)

    def constant(self, value: int, type: Type) -> Value:
        literal = str(bool(value)).lower() if type.element == I1 else str(value)
        if type.element.kind is Kind.FLOAT:
            literal += ".0"
        if type.kind is Kind.TENSOR:
            return self.emit_value("arith.constant", [], type, value=f"dense<{literal}> : {type}")
        return self.emit_value("arith.constant", [], type, value=literal if type == I1 else f"{literal} : {type}")

    def splat_like(self, value: Value | int, reference: Value) -> Value:
        """Return `value` with the shape of `reference`. A Python integer also takes its element type."""
        if isinstance(value, int):
            return self.constant(value, reference.type)
        if reference.type.kind is Kind.TENSOR and value.type.kind is not Kind.TENSOR:
            return self.emit_value("tt.splat", [value], reference.type.with_element(value.type))
        return value

    def arith(self, name: str, left: Value, right: Value | int) -> Value:
        return self.emit_value(f"arith.{name}", [left, self.splat_like(right, left)], left.type)

    def compare(self, predicate: str, left: Value, right: Value | int) -> Value:
        code = f"{COMPARISONS.index(predicate)} : i64"
        return self.emit_value(
            "arith.cmpi", [left, self.splat_like(right, left)], left.type.with_element(I1), predicate=code
        )

    def and_optional(self, condition: Value, other: Value | None) -> Value:
        """Return `condition & other`, or `condition` if `other` is None."""
        return self.arith("andi", condition, other) if other else condition

    def select(self, condition: Value, true_value: Value, false_value: Value | int) -> Value:
        return self.emit_value(
            "arith.select", [condition, true_value, self.splat_like(false_value, true_value)], true_value.type
        )

    def cast(self, name: str, value: Value, element: Type) -> Value:
        """Convert `value` to the element type `element` with the op `name`, unless it has that type already."""
        return (
            value if value.type.element == element else self.emit_value(name, [value], value.type.with_element(element))
        )

    def emit_indices(self, type: Type, dim: int) -> Value:
        """Return a value of the i32 tensor `type` in which each element is its own index along `dim`."""
        slices = [(type.shape, type.encoding, -1)]
        for axis in reversed(range(len(type.shape))):
            if axis != dim:
                shape, encoding, _ = slices[-1]
                slice_encoding = f"#ttg.slice<{{dim = {axis}, parent = {encoding}}}>"
                slices.append((shape[:axis] + shape[axis + 1 :], slice_encoding, axis))
        shape, encoding, axis = slices.pop()
        value = self.emit_value(
            "tt.make_range",
            [],
            get_tensor_type(shape, type.element, encoding),
            start="0 : i32",
            end=f"{shape[0]} : i32",
        )
        for _, encoding, next_axis in reversed(slices):
            shape = (*shape[:axis], 1, *shape[axis:])
            value = self.emit_value(
                "tt.expand_dims", [value], get_tensor_type(shape, type.element, encoding), axis=f"{axis} : i32"
            )
            axis = next_axis
        return value if value.type == type else self.emit_value("tt.broadcast", [value], type)

    def inline_asm(
        self, text: str, constraints: str, operands: Sequence[Value], type: Type, pack: int = 1, *, pure: bool = False
    ) -> Value:
        """Insert inline assembly that each thread runs on `pack` of its elements at a time."""
        return self.emit_value(
            "tt.elementwise_inline_asm",
            operands,
            type,
            asm_string=quote(text),
            constraints=quote(constraints),
            packed_element=f"{pack} : i32",
            pure=str(pure).lower(),
        )


def refresh_signature(function: Op) -> None:
    """Update the declared type and `arg_attrs` of `function` to match its entry block and `tt.return`."""
    return_values = next((op.operands for op in function.walk() if op.has_trait(Trait.RETURN)), [])
    function.properties["function_type"] = f"{format_types(function.get_body().args)} -> {format_types(return_values)}"
    entries = (f"{{{format_dictionary(entry)}}}" for entry in get_argument_attributes(function))
    function.properties["arg_attrs"] = f"[{', '.join(entries)}]"


def replace_uses(scope: Op, old: Value, new: Value) -> None:
    """Replace the operand `old` with `new` in every op under `scope`, except in the op that defines `new`."""
    for op in scope.walk():
        if op is not new.owner and old in op.operands:
            op.operands = [new if operand is old else operand for operand in op.operands]
