"""Integer and boolean tensors as formulas of an element's index, which can be computed again in any layout.

Moving a tensor to another layout needs shared memory and barriers. Masks and offsets are usually index arithmetic, so
a probe recomputes them in the layout that it needs instead. Equal formulas are the same object, in whichever layouts
Triton computed them.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tritonkit.compiler.analysis.dataflow import Flow, find_reachable
from tritonkit.compiler.analysis.integer.elements import Element
from tritonkit.compiler.gsan.checks.interface import ModuleCopy
from tritonkit.compiler.gsan.checks.values.pipelining import Delay, Pipelines
from tritonkit.compiler.ir.builder import COMPARISONS, Builder
from tritonkit.compiler.ir.nodes import Block, Op, Value
from tritonkit.compiler.ir.ops import ForOp, Trait
from tritonkit.compiler.ir.types import I1, I32, Kind, Type, get_tensor_type

type Dims = tuple[int | None, ...]

_MAX_DEPTH = 24
_INTEGER_OPS = re.compile(r"arith\.(\w+[^f]i|select)")
_SLICE = re.compile(r"#ttg\.slice<\{dim = (\d+), parent = (.*)\}>")
_CONSTANT, _INDEX, _VALUE, _IS_ZERO = "constant", "index", "value", "is_zero"
_UNAVAILABLE = "unavailable"  # Its operand, at another index or in an earlier iteration. It cannot be emitted.
# Each signed comparison as `left < right`: whether it swaps the operands, and whether it negates the result.
_AS_LESS_THAN = {"slt": (False, False), "sgt": (True, False), "sge": (False, True), "sle": (True, True)}


@dataclass(frozen=True, eq=False)
class Formula:
    name: str  # That of an op, or one of the five above.
    type: Type  # Of an element.
    operands: tuple[Formula, ...]
    detail: int | Element | None  # A constant, a dimension, a comparison's predicate, or an uninterpreted value.
    dims: frozenset[int]  # The consumer's dimensions along which it may vary.

    @functools.cached_property
    def leaves(self) -> frozenset[Formula]:
        return frozenset().union(*(operand.leaves for operand in self.operands)) or frozenset([self])

    @property
    def values(self) -> list[Value]:
        """The values that it reads."""
        return [leaf.detail.value for leaf in self.leaves if isinstance(leaf.detail, Element)]

    @functools.cached_property
    def is_available(self) -> bool:
        return self.name != _UNAVAILABLE and all(operand.is_available for operand in self.operands)

    @property
    def is_ordering(self) -> bool:
        """Whether it is `left < right`, to which `get_conjuncts` converts all signed orderings."""
        return self.name == "arith.cmpi" and self.detail == COMPARISONS.index("slt")

    @property
    def is_monotonic(self) -> bool:
        """Whether it is an index, offset or divided by scalars, so that it never decreases along its dimension."""
        varying = [operand for operand in self.operands if operand.dims]
        is_shift = self.name in ("arith.addi", "arith.extsi") and len(varying) == 1
        is_left_varying = self.name in ("arith.subi", "arith.divsi") and varying == [self.operands[0]]
        return self.is_index or ((is_shift or is_left_varying) and varying[0].is_monotonic)

    @property
    def is_threshold(self) -> bool:
        """Whether it orders a monotonic index against a bound, so that it changes at most once along an axis."""
        varying = [operand for operand in self.operands if operand.dims]
        return self.is_ordering and len(varying) == 1 and varying[0].is_monotonic

    @property
    def is_index(self) -> bool:
        return self.name == _INDEX

    @property
    def is_zero(self) -> bool:
        return self.name == _CONSTANT and self.detail == 0

    @property
    def is_index_arithmetic(self) -> bool:
        """Whether it reads no tensor apart from the index."""
        return all(leaf.name != _VALUE or not leaf.dims for leaf in self.leaves)


class Literal(NamedTuple):
    """The statement that the boolean `formula` has the value `is_true`."""

    formula: Formula
    is_true: bool

    def negate(self) -> Literal:
        return Literal(self.formula, not self.is_true)


def is_visible(value: Value, anchor: Op) -> bool:
    """Return whether an op that is inserted before `anchor` may use `value`."""
    block = value.owner if isinstance(value.owner, Block) else value.owner.parent
    assert block
    for op in (anchor, *anchor.iter_ancestors()):
        if op.parent is block:
            return not value.producer or block.ops.index(value.producer) < block.ops.index(op)
        if op.has_trait(Trait.FUNCTION):
            return block is op.get_body()
        if op.has_trait(Trait.WORKER_PARTITIONS):
            break
    return False


def _is_integer_op(op: Op) -> bool:
    return bool(_INTEGER_OPS.fullmatch(op.name)) and all(each.type.element.kind is Kind.INT for each in op.operands)


def get_identity_dims(type: Type) -> Dims:
    return tuple(dim if size > 1 else None for dim, size in enumerate(type.shape))


def _get_converted_type(element: Element, type: Type) -> Type | None:
    """Return the type in which the value of `element` becomes a tensor of `type` within each thread, if it has one."""
    rank, shape = len(type.shape), element.value.type.shape
    for missing_dim in [None] if len(shape) == rank else range(rank):
        dims = [dim for dim in range(rank) if dim != missing_dim]
        if len(dims) == len(shape) and all(
            each is None or (each, size) == (dim, type.shape[dim])
            for each, size, dim in zip(element.dims, shape, dims, strict=True)
        ):
            sliced = f"#ttg.slice<{{dim = {missing_dim}, parent = {type.encoding}}}>"
            return get_tensor_type(shape, element.value.type.element, type.encoding if missing_dim is None else sliced)
    return None


class FormulaPool:
    """Builds and interns the formulas of `flow.module`."""

    def __init__(self, flow: Flow) -> None:
        self.flow, self.pipelines = flow, Pipelines(flow)
        self._interned: dict[tuple[object, ...], Formula] = {}
        self._formulas: dict[Element, Formula] = {}

    def _intern(self, name: str, type: Type, *operands: Formula, detail: int | Element | None = None) -> Formula:
        if (key := (name, type, operands, detail)) not in self._interned:
            own_dims = detail.dims if isinstance(detail, Element) else [detail] * (name == _INDEX)
            dims = frozenset(dim for dim in own_dims if dim is not None).union(*(each.dims for each in operands))
            self._interned[key] = Formula(name, type, operands, detail, dims)
        return self._interned[key]

    def get_formula(self, element: Element, depth: int = 0) -> Formula:
        if element not in self._formulas:
            self._formulas[element] = self._build_formula(element, depth)
        return self._formulas[element]

    def _build_formula(self, element: Element, depth: int) -> Formula:
        value, op, type = element.value, element.value.producer, element.value.type.element
        if value.constant is not None:
            return self._intern(_CONSTANT, type, detail=value.constant)
        if op and op.name == "tt.make_range":
            start = self._intern(_CONSTANT, type, detail=op.get_integer("start"))
            if element.dims[0] is None:
                return start
            index = self.get_index(element.dims[0])
            return self._intern("arith.addi", type, index, start) if start.detail else index
        if depth < _MAX_DEPTH and (delayed := self.pipelines.find_delayed_value(value)):
            source, delay = delayed
            self._formulas[element] = self._intern(_VALUE, type, detail=element)  # A counter is its own source.
            formula = self.delay_formula(self.get_formula(Element.from_value(source, element.dims), depth + 1), delay)
            if formula.is_available or type == I1:
                return formula
        # A scalar is the same in every layout, but a condition is split into its terms.
        if op and _is_integer_op(op) and depth < _MAX_DEPTH and (value.type.shape or type == I1):
            operands = (self.get_formula(operand, depth + 1) for operand in element.get_operands(op))
            return self._intern(op.name, type, *operands, detail=op.get_integer("predicate"))
        return self._intern(_VALUE, type, detail=element._replace(value=self._list_duplicates(value)[0]))

    def _list_duplicates(self, value: Value) -> list[Value]:
        """Return the results of the loads into which Triton copied that of `value`, one for each layout."""
        op = value.producer
        if not (op and op.parent and op.has_trait(Trait.LOAD) and value.type.shape):
            return [value]
        loads = [each for each in op.parent.ops if (each.name, each.location) == (op.name, op.location)]
        if len({each.result.type for each in loads}) == 1:
            return [value]
        operands = self._describe_operands(op)
        return [
            each.result
            for each in loads
            if each.result.type.shape == value.type.shape and self._describe_operands(each) == operands
        ]

    def _describe_operands(self, load: Op) -> list[Formula]:
        pointer, *elements = map(Element.from_value, load.operands)
        while (op := pointer.value.producer) and op.name == "tt.addptr":
            pointer, offset = pointer.get_operands(op)
            elements.append(offset)
        return [
            self.get_formula(each) for each in (pointer, *elements) if each.value.type.element.kind is not Kind.FLOAT
        ]

    def build_arithmetic(self, name: str, left: Formula, right: Formula | int) -> Formula:
        right = self._intern(_CONSTANT, left.type, detail=right) if isinstance(right, int) else right
        return self._intern(f"arith.{name}", left.type, left, right, detail=0)

    def get_index(self, dim: int) -> Formula:
        return self._intern(_INDEX, I32, detail=dim)

    def build_index(self, element: Element) -> Formula:
        """Return the integer `element` as an i32, for use in `replace_indices`."""
        formula = self.get_formula(element)
        name = "arith.trunci" if formula.type.bits > I32.bits else "arith.extui"
        return formula if formula.type == I32 else self._intern(name, I32, formula, detail=0)

    def build_first_index_test(self, dim: int) -> Literal:
        """Return the statement that the index along `dim` is 0."""
        operands = self.get_index(dim), self._intern(_CONSTANT, I32, detail=0)
        return Literal(self._intern("arith.cmpi", I1, *operands, detail=COMPARISONS.index("eq")), True)

    def build_first_iteration_test(self, loop: Op) -> Literal:
        operands = (self.get_formula(Element.from_value(each)) for each in (loop.get_body().args[0], ForOp(loop).start))
        return Literal(self._intern("arith.cmpi", I1, *operands, detail=COMPARISONS.index("eq")), True)

    def build_unavailable(self, number: int, dims: Dims) -> Formula:
        """Return an unknown boolean that may vary along `dims`, identified by `number`. It cannot be emitted."""
        indices = (self.get_index(dim) for dim in dims if dim is not None)
        return self._intern(_UNAVAILABLE, I1, self._intern(_CONSTANT, I32, detail=number), *indices)

    def _replace_leaves(self, formula: Formula, replace_leaf: Callable[[Formula], Formula]) -> Formula:
        @functools.cache
        def replace(node: Formula) -> Formula:
            operands = map(replace, node.operands)
            return (
                self._intern(node.name, node.type, *operands, detail=node.detail)
                if node.operands
                else replace_leaf(node)
            )

        return replace(formula)

    def replace_indices(self, formula: Formula, indices: Mapping[int, Formula | int]) -> Formula:
        """Return `formula` at the element whose index along each dimension in `indices` is the given one."""
        renamed_dims = {dim: dim for dim in formula.dims if dim not in indices} | {
            dim: min(index.dims)
            for dim, index in indices.items()
            if isinstance(index, Formula) and index.name == _INDEX
        }

        def replace_leaf(leaf: Formula) -> Formula:
            if leaf.dims.isdisjoint(indices):
                return leaf
            if isinstance(leaf.detail, Element) and leaf.dims <= renamed_dims.keys():
                dims = tuple(None if dim is None else renamed_dims[dim] for dim in leaf.detail.dims)
                return self._intern(leaf.name, leaf.type, detail=leaf.detail._replace(dims=dims))
            if leaf.name != _INDEX:
                varying = (index for index in indices.values() if isinstance(index, Formula))
                return self._intern(_UNAVAILABLE, leaf.type, leaf, *varying)
            index = indices[min(leaf.dims)]
            return self._intern(_CONSTANT, I32, detail=index) if isinstance(index, int) else index

        return self._replace_leaves(formula, replace_leaf)

    def evaluate_at_endpoints(self, literal: Literal, sizes: Mapping[int, int]) -> list[Formula]:
        """Return `literal` as a formula at the first and at the last index of each dimension in `sizes`."""
        formula = literal.formula if literal.is_true else self.build_arithmetic("xori", literal.formula, 1)
        last_indices = {dim: size - 1 for dim, size in sizes.items()}
        return [self.replace_indices(formula, each) for each in (dict.fromkeys(last_indices, 0), last_indices)]

    def build_source_indices(self, reshape: Op, dims: Dims) -> dict[int, Formula | int]:
        """Return the indices in the operand of `reshape` of its result's element with `dims`."""
        source_shape, shape = reshape.operands[0].type.shape, reshape.result.type.shape
        indices: dict[int, Formula | int] = {}
        for source_axis, source_size in enumerate(source_shape):
            source_stride, terms = math.prod(source_shape[source_axis + 1 :]), []
            for axis, (dim, size) in enumerate(zip(dims, shape, strict=True)):
                stride = math.prod(shape[axis + 1 :])
                low, high = max(stride, source_stride), min(stride * size, source_stride * source_size)
                if low < high and dim is not None:  # Sizes are powers of two, so the two axes share a range of bits.
                    term = self.get_index(dim)
                    term = self.build_arithmetic("divui", term, low // stride) if low > stride else term
                    term = self.build_arithmetic("remui", term, high // low) if high < stride * size else term
                    terms.append(
                        self.build_arithmetic("muli", term, low // source_stride) if low > source_stride else term
                    )
            indices[source_axis] = (
                functools.reduce(functools.partial(self.build_arithmetic, "addi"), terms) if terms else 0
            )
        return indices

    def _get_scalar_operands(self, leaf: Formula) -> tuple[Op, list[Formula]] | None:
        """Return the op of the scalar `leaf` and its operands, if the op is safe to compute anywhere."""
        op = leaf.detail.value.producer if isinstance(leaf.detail, Element) and not leaf.detail.dims else None
        if not op or not _is_integer_op(op) or (re.search("div|rem", op.name) and (op.operands[1].constant or 0) < 1):
            return None
        return op, [self.get_formula(Element.from_value(operand)) for operand in op.operands]

    def hoist_formula(self, formula: Formula, anchor: Op) -> Formula:
        """Return `formula` with the scalar arithmetic that follows `anchor` expanded, to be emitted there."""

        @functools.cache
        def hoist_leaf(leaf: Formula) -> Formula:
            is_later = isinstance(leaf.detail, Element) and not is_visible(leaf.detail.value, anchor)
            if not (is_later and (definition := self._get_scalar_operands(leaf))):
                return leaf
            op, operands = definition
            hoisted = (self._replace_leaves(operand, hoist_leaf) for operand in operands)
            return self._intern(op.name, leaf.type, *hoisted, detail=op.get_integer("predicate"))

        return self._replace_leaves(formula, hoist_leaf)

    def delay_formula(self, formula: Formula, delay: Delay) -> Formula:
        """Return what `formula` was `delay.distance` iterations ago, from the values of the present iteration."""
        index = self.get_formula(Element.from_value(delay.loop.get_body().args[0]))
        step = self.get_formula(Element.from_value(ForOp(delay.loop).step))

        @functools.cache
        def delay_leaf(leaf: Formula) -> Formula:
            if not isinstance(leaf.detail, Element) or is_visible(leaf.detail.value, delay.loop):
                return leaf
            if leaf is index:
                return self.build_arithmetic("subi", index, self.build_arithmetic("muli", step, delay.distance))
            if not (definition := self._get_scalar_operands(leaf)):
                return self._intern(_UNAVAILABLE, leaf.type, leaf)
            op, operands = definition
            is_constant_step = isinstance(step.detail, int) and operands[-1].detail == step.detail * delay.distance
            if op.name == "arith.addi" and operands[0] is index and is_constant_step:
                return index
            return self._find_scalar(op, [self._replace_leaves(operand, delay_leaf) for operand in operands])

        return self._replace_leaves(formula, delay_leaf)

    def _find_scalar(self, op: Op, operands: list[Formula]) -> Formula:
        """Return the formula of `op` with other `operands`. An existing op is preferred, so that it is interned."""
        elements = (operand.detail for operand in operands if isinstance(operand.detail, Element))
        for user in (user for element in elements for user in self.flow.users.get(element.value, ())):
            is_same_operation = (user.name, user.properties) == (
                op.name,
                op.properties,
            ) and user.result.type == op.result.type
            if is_same_operation and [self.get_formula(Element.from_value(each)) for each in user.operands] == operands:
                return self.get_formula(Element.from_value(user.result))
        return self._intern(op.name, op.result.type.element, *operands, detail=op.get_integer("predicate"))

    def get_zero_test(self, element: Element) -> Literal:
        return Literal(self._intern(_IS_ZERO, I1, self.get_formula(element)), True)

    def get_conjuncts(self, condition: Element, is_true: bool = True) -> list[Literal]:
        """Return literals that all hold exactly if `condition` has the value `is_true`."""
        return list(dict.fromkeys(self._split_literal(Literal(self.get_formula(condition), is_true))))

    def _split_literal(self, literal: Literal) -> Iterator[Literal]:
        formula, is_true = literal
        if formula.name == ("arith.andi" if is_true else "arith.ori"):
            for operand in formula.operands:
                yield from self._split_literal(Literal(operand, is_true))
        elif formula.name == "arith.xori" and formula.operands[1].name == _CONSTANT:
            yield from self._split_literal(Literal(formula.operands[0], is_true != bool(formula.operands[1].detail)))
        elif (
            formula.name == "arith.cmpi"
            and isinstance(formula.detail, int)
            and COMPARISONS[formula.detail] in _AS_LESS_THAN
        ):
            is_swapped, is_negated = _AS_LESS_THAN[COMPARISONS[formula.detail]]
            operands = formula.operands[::-1] if is_swapped else formula.operands
            yield Literal(
                self._intern(formula.name, I1, *operands, detail=COMPARISONS.index("slt")), is_true != is_negated
            )
        elif formula.name != _CONSTANT or bool(formula.detail) != is_true:
            yield literal

    def find_layout_copy(self, element: Element, type: Type, anchor: Op) -> Value | None:
        """Return a value that holds `element` at `anchor`, and that becomes a tensor of `type` within each thread."""

        def get_copies(value: Value) -> list[Value]:
            users = self.flow.users.get(value, ())
            return [
                op.result
                for op in users
                if op.has_trait(Trait.LAYOUT_ONLY, Trait.BROADCAST) or op.name == "tt.expand_dims"
            ]

        for value in find_reachable(
            self._list_duplicates(element.value), get_copies if element.value.type.shape else lambda _: []
        ):
            dims, shape, encoding = list(range(len(type.shape))), value.type.shape, value.type.encoding
            if len(shape) == len(dims) - 1 and (match := _SLICE.fullmatch(encoding)):
                dims, encoding = dims[: int(match[1])] + dims[int(match[1]) + 1 :], match[2]
            has_layout = encoding == type.encoding and len(shape) == len(dims)
            fits = has_layout and all(size in (1, type.shape[dim]) for size, dim in zip(shape, dims, strict=True))
            if (
                not shape or (fits and self.get_formula(Element.from_value(value, dims)).detail == element)
            ) and is_visible(value, anchor):
                return value
        return None

    def can_emit(self, formula: Formula, type: Type, anchor: Op, *, may_convert: bool = False) -> bool:
        """Return whether `FormulaEmitter` can compute `formula` before `anchor`, in the layout of `type`.

        With `may_convert`, it may convert the layout of a tensor, which takes shared memory and barriers.
        """
        elements = (leaf.detail for leaf in formula.leaves if isinstance(leaf.detail, Element))
        return formula.is_available and all(
            self.find_layout_copy(element, type, anchor)
            or (may_convert and _get_converted_type(element, type) and is_visible(element.value, anchor))
            for element in elements
        )


class FormulaEmitter:
    """Emits formulas with the shape and layout of `type`. `anchor` is the original op for which `can_emit` holds."""

    def __init__(self, pool: FormulaPool, copy: ModuleCopy, builder: Builder, type: Type, anchor: Op) -> None:
        self._pool, self._copy, self._builder, self._type, self._anchor = pool, copy, builder, type, anchor
        self.emit_formula = functools.cache(self._emit_formula)
        self.emit_index: Callable[[int], Value] = functools.partial(builder.emit_indices, type.with_element(I32))

    def emit_literal(self, literal: Literal) -> Value:
        value = self.emit_formula(literal.formula)
        return value if literal.is_true else self._builder.arith("xori", value, 1)

    def _emit_formula(self, formula: Formula) -> Value:
        builder, type, detail = self._builder, self._type.with_element(formula.type), formula.detail
        if isinstance(detail, Element):
            if source := self._pool.find_layout_copy(detail, self._type, self._anchor):
                return self._emit_broadcast(self._copy.get_value(source), type)
            converted_type = _get_converted_type(detail, self._type)
            assert converted_type
            converted = builder.emit_value("ttg.convert_layout", [self._copy.get_value(detail.value)], converted_type)
            return self._emit_broadcast(converted, type)
        operands = list(map(self.emit_formula, formula.operands))
        if detail is None:  # LLVM assumes that a divisor is not zero.
            return builder.compare("eq", self._copy.emit_opaque_integer(builder, operands[0]), 0)
        if formula.name == _CONSTANT:
            return builder.constant(detail, type)
        if formula.name == _INDEX:
            return self.emit_index(detail)
        if formula.name == "arith.cmpi":
            return builder.compare(COMPARISONS[detail], *operands)
        return builder.emit_value(formula.name, operands, type)

    def _emit_broadcast(self, value: Value, type: Type) -> Value:
        if value.type.shape and len(value.type.shape) < len(type.shape):
            match = _SLICE.fullmatch(value.type.encoding)
            assert match
            axis, shape = int(match[1]), value.type.shape
            expanded_type = get_tensor_type((*shape[:axis], 1, *shape[axis:]), type.element, type.encoding)
            value = self._builder.emit_value("tt.expand_dims", [value], expanded_type, axis=f"{axis} : i32")
        name = "tt.broadcast" if value.type.shape else "tt.splat"
        return value if value.type == type else self._builder.emit_value(name, [value], type)
