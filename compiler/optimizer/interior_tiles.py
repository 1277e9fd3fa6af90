"""Runs the tiles that lie wholly inside a tensor without masks, and only the edge tiles with them.

A mask such as `start + arange(0, 64) < n` is true for a whole tile if one scalar inequality holds: `start + 63 < n`. A
loop is split at the first iteration that violates such an inequality. A kernel without loops branches on it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.integer.elements import Element, get_implied_inequalities
from tritonkit.compiler.analysis.integer.intervals import get_range_of_width
from tritonkit.compiler.ir.builder import Builder, replace_uses
from tritonkit.compiler.ir.nodes import Block, Module, Op, Value
from tritonkit.compiler.ir.ops import ForOp, Trait
from tritonkit.compiler.ir.types import I1, I64
from tritonkit.compiler.optimizer.assumptions import replace_with_constant
from tritonkit.compiler.optimizer.fma_contraction import can_fold, fence_products
from tritonkit.compiler.optimizer.labels import mark_as_edge

# With these limits, no inequality overflows 64 bits.
_MAX_MAGNITUDE, _MAX_FACTOR_SUM, _MAX_CONSTANT = 1 << 36, 1 << 24, 1 << 40
_MAX_DEPTH = 16
_PROGRAM_ID = "tt.get_program_id"


class _NotAffineError(Exception):
    pass


class _Affine(NamedTuple):
    """The elements of a tensor: the sum of `scalar * factor` over `factors`, plus an offset from `low` to `high`."""

    factors: dict[Value, int]
    low: int = 0
    high: int = 0

    def add(self, other: _Affine, scale: int = 1) -> _Affine:
        """Return `self + other * scale`."""
        factors = self.factors | {key: self.factors.get(key, 0) + each * scale for key, each in other.factors.items()}
        low, high = sorted((other.low * scale, other.high * scale))
        return _Affine({key: each for key, each in factors.items() if each}, self.low + low, self.high + high)


def _make_constant(value: int) -> _Affine:
    return _Affine({}, value, value)


class _Mask(NamedTuple):
    comparison: Op
    result: bool
    slacks: list[_Affine]  # `comparison` has `result` in every element if none of these is negative.


def _get_scalar_range(scalar: Value) -> tuple[int, int]:
    low, high = get_range_of_width(scalar.type.bits)
    is_program_id = scalar.producer and scalar.producer.name == _PROGRAM_ID
    return 0 if is_program_id else max(low, -_MAX_MAGNITUDE), min(high, _MAX_MAGNITUDE)


class _MaskFinder:
    """Finds the masks in `scope`, which is a loop or a kernel, in terms of scalars that are known on entry to it."""

    def __init__(self, flow: Flow, scope: Op) -> None:
        self._flow, self._scope, self._inner_ops = flow, scope, set(scope.walk())
        self._induction_variable = scope.get_body().args[0] if scope.has_trait(Trait.FOR) else None
        self._slacks: list[_Affine] = []

    def find_masks(self) -> Iterator[_Mask]:
        for op in self._scope.walk():
            if op.name == "arith.cmpi" and op.result.type.shape:
                yield from list(filter(None, (self._match_mask(op, result) for result in (True, False))))[:1]

    def _match_mask(self, op: Op, result: bool) -> _Mask | None:
        """Return the mask if `op` has `result` in the first tiles: it bounds an index from above, or by zero."""
        inequalities = list(get_implied_inequalities(Element.from_value(op.result), result))
        if len(inequalities) != 1:
            return None
        self._slacks, inequality = [], inequalities[0]
        try:
            lesser, greater = (self._linearize(each.value) for each in (inequality.lesser, inequality.greater))
        except _NotAffineError:
            return None
        slack = greater.add(lesser, -1).add(_make_constant(-inequality.margin))
        factors = [factor for scalar, factor in slack.factors.items() if self._varies_between_tiles(scalar)]
        is_upper_bound = min(factors, default=0) < 0 and (result or (greater.factors and greater.low == greater.high))
        if not is_upper_bound and not (result and factors and lesser == _make_constant(0)):
            return None
        # Neither side wraps, since minimum <= lesser <= greater <= maximum.
        minimum, maximum = self._get_safe_range(op.operands[0])
        slacks = [slack, lesser.add(_make_constant(-minimum)), _make_constant(maximum).add(greater, -1), *self._slacks]
        if any(sum(map(abs, each.factors.values())) > _MAX_FACTOR_SUM for each in slacks):
            return None
        return _Mask(op, result, slacks)

    @staticmethod
    def _get_safe_range(value: Value) -> tuple[int, int]:
        return get_range_of_width(min(value.type.element.bits, 62))

    def _varies_between_tiles(self, scalar: Value) -> bool:
        if self._induction_variable:
            return scalar is self._induction_variable
        inputs = self._flow.find_data_dependencies([scalar])
        return any(value.producer and value.producer.name == _PROGRAM_ID for value in inputs)

    def _is_known_on_entry(self, scalar: Value) -> bool:
        if self._induction_variable:
            owner = scalar.owner if isinstance(scalar.owner, Op) else scalar.owner.parent
            return scalar is self._induction_variable or owner not in self._inner_ops
        if not (op := scalar.producer):
            return scalar.owner is self._scope.get_body()
        is_pure = op.name.startswith("arith.") or op.name in (_PROGRAM_ID, "tt.get_num_programs")
        return is_pure and op.parent is self._scope.get_body() and all(map(self._is_known_on_entry, op.operands))

    def _linearize(self, value: Value, depth: int = 0) -> _Affine:
        """Return a form that is congruent to `value` modulo 2**bits, if none of `self._slacks` is negative."""
        value = Element.from_value(value).value
        if depth > _MAX_DEPTH or value.type.element.bits < 32:
            raise _NotAffineError
        if value.constant is not None and abs(value.constant) <= _MAX_CONSTANT:
            return _make_constant(value.constant)
        if (op := value.producer) and op.name == "tt.make_range":
            return _Affine({}, op.get_integer("start"), op.get_integer("end") - 1)
        if op and op.name in ("arith.addi", "arith.subi", "arith.muli", "arith.extsi"):
            with contextlib.suppress(_NotAffineError):
                return self._linearize_arithmetic(op, [self._linearize(each, depth + 1) for each in op.operands])
        if value.type.shape or not self._is_known_on_entry(value):
            raise _NotAffineError
        return _Affine({value: 1})

    def _linearize_arithmetic(self, op: Op, operands: list[_Affine]) -> _Affine:
        if op.name == "arith.extsi":
            (result,), (minimum, maximum) = operands, self._get_safe_range(op.operands[0])
            self._slacks += [result.add(_make_constant(-minimum)), _make_constant(maximum).add(result, -1)]
        elif op.name == "arith.muli":
            scale, other = sorted(operands, key=lambda each: bool(each.factors) or each.low != each.high)
            if scale.factors or scale.low != scale.high:
                raise _NotAffineError
            result = _make_constant(0).add(other, scale.low)
        else:
            result = operands[0].add(operands[1], 1 if op.name == "arith.addi" else -1)
        if max(-result.low, result.high) > _MAX_CONSTANT:
            raise _NotAffineError
        return result


def _clone_op(op: Op, parent: Block, clones: dict[Value, Value]) -> Op:
    """Return a copy of `op` for the block `parent`. `clones` maps values to their copies, and is extended."""
    operands = [clones.get(value, value) for value in op.operands]
    clone = Op(op.name, operands, [], dict(op.properties), dict(op.attributes), location=op.location, parent=parent)
    for region in op.regions:
        clone.regions.append([Block(clone) for _ in region])
        for block, copy in zip(region, clone.regions[-1], strict=True):
            clones |= {value: copy.add_arg(value.type, value.location) for value in block.args}
            copy.ops = [_clone_op(inner, copy, clones) for inner in block.ops]
    clones |= {value: clone.add_result(value.type) for value in op.results}
    return clone


class _PredicateWriter:
    """Emits the slacks of `masks` in 64 bits. `get_scalar` returns the value to use for each of their scalars."""

    def __init__(self, builder: Builder, masks: list[_Mask], get_scalar: Callable[[Value], Value]) -> None:
        self._builder = builder
        strictest: dict[frozenset[tuple[Value, int]], _Affine] = {}
        for slack in sorted((slack for mask in masks for slack in mask.slacks), key=lambda slack: slack.low):
            strictest.setdefault(frozenset(slack.factors.items()), slack)
        scalars = dict.fromkeys(scalar for slack in strictest.values() for scalar in slack.factors)
        self._scalars = {scalar: builder.cast("arith.extsi", get_scalar(scalar), I64) for scalar in scalars}
        self.slacks = [slack for slack in strictest.values() if self._compute_minimum(slack) < 0]

    @staticmethod
    def _compute_minimum(slack: _Affine) -> int:
        terms = (min(limit * factor for limit in _get_scalar_range(key)) for key, factor in slack.factors.items())
        return slack.low + sum(terms)

    def emit_slack(self, slack: _Affine) -> Value:
        total = self._builder.constant(slack.low, I64)
        for scalar, factor in slack.factors.items():
            total = self._builder.arith("addi", total, self._builder.arith("muli", self._scalars[scalar], factor))
        return total

    def emit_predicate(self) -> Value:
        """Return whether no slack is negative, and every 64-bit scalar is small enough that no slack overflows."""
        builder, predicate = self._builder, self._builder.constant(True, I1)
        for value in (value for scalar, value in self._scalars.items() if scalar.type == I64):
            is_small = builder.compare("ule", builder.arith("addi", value, _MAX_MAGNITUDE), 2 * _MAX_MAGNITUDE)
            predicate = builder.arith("andi", predicate, is_small)
        for slack in self.slacks:
            predicate = builder.arith("andi", predicate, builder.compare("sge", self.emit_slack(slack), 0))
        return predicate


def _split_loop(loop: Op, masks: list[_Mask]) -> list[Op]:
    """Stop `loop` after its interior iterations. Return the ops that run the other iterations."""
    builder, view, index = Builder(loop), ForOp(loop), loop.get_body().args[0]
    step = view.step.constant
    assert step is not None and loop.parent is not None
    writer = _PredicateWriter(builder, masks, lambda scalar: view.start if scalar is index else scalar)
    start, split = (builder.cast("arith.extsi", value, I64) for value in (view.start, view.stop))
    for slack in (slack for slack in writer.slacks if slack.factors.get(index, 0) < 0):
        last_iteration = builder.arith("divui", writer.emit_slack(slack), -slack.factors[index] * step)
        end = builder.arith("addi", start, builder.arith("muli", builder.arith("addi", last_iteration, 1), step))
        split = builder.arith("minsi", split, end)
    if index.type == I64:  # Slacks that are omitted as always true assume that the index stays in this range.
        split = builder.select(builder.compare("sle", split, _MAX_MAGNITUDE), split, start)
    split = builder.cast("arith.trunci", builder.select(writer.emit_predicate(), split, start), index.type)
    edge_loop = _clone_op(loop, loop.parent, {})
    for result, edge_result in zip(loop.results, edge_loop.results, strict=True):
        replace_uses(loop.module.top, result, edge_result)
    edge_loop.operands = [split, view.stop, view.step, *loop.results]
    view.stop = split
    loop.parent.ops.insert(loop.parent.ops.index(loop) + 1, edge_loop)
    return [edge_loop]


def _split_program(kernel: Op, masks: list[_Mask]) -> list[Op]:
    """Move the body of `kernel` into a branch for interior programs. Return the ops that the other programs run."""
    body = kernel.get_body()
    ops, body.ops = body.ops[:-1], body.ops[-1:]
    builder = Builder(body.ops[0])

    @functools.cache
    def recompute_scalar(scalar: Value) -> Value:
        if not (op := scalar.producer):
            return scalar
        return builder.emit_value(op.name, list(map(recompute_scalar, op.operands)), scalar.type, **op.properties)

    branch = builder.emit_op("scf.if", [_PredicateWriter(builder, masks, recompute_scalar).emit_predicate()])
    builder.add_region(branch)
    builder.add_region(branch)
    interior, edge, clones = branch.get_body(0), branch.get_body(1), dict[Value, Value]()
    edge.ops[:0] = [_clone_op(op, edge, clones) for op in ops]
    interior.ops[:0] = ops
    for op in ops:
        op.parent = interior
    return edge.ops


def _can_split_loop(loop: Op) -> bool:
    """Return whether `loop` is an innermost `scf.for` with a constant step.

    A loop with NVIDIA's asynchronous MMA ops is excluded: ptxas serializes those that stay in flight between loops.
    """
    return (
        loop.has_trait(Trait.FOR)
        and 0 < (ForOp(loop).step.constant or 0) <= _MAX_FACTOR_SUM
        and not loop.get_flag("unsignedCmp")
        and not any(op is not loop and (op.has_trait(Trait.LOOP) or op.name.startswith("ttng.")) for op in loop.walk())
    )


def _find_scopes(module: Module) -> Iterable[Op]:
    if module.has_partitions or len(module.functions) > 1:
        return []
    if loops := [op for op in module.top.walk() if op.has_trait(Trait.LOOP)]:
        return filter(_can_split_loop, loops)
    return [module.kernel] if len(module.kernel.regions[0]) == 1 else []


def split_interior_tiles(module: Module, *, allows_contraction: bool) -> list[Op]:
    """Give the interior tiles of the labeled TTGIR `module` code without masks. Return the removed comparisons."""
    comparisons, constants = [], []
    for scope in _find_scopes(module):
        flow = Flow(module)
        masks = [
            mask
            for mask in _MaskFinder(flow, scope).find_masks()
            if not allows_contraction or can_fold(flow, mask.comparison.result)
        ]
        if not masks:
            continue
        edge_ops = (_split_loop if scope.has_trait(Trait.FOR) else _split_program)(scope, masks)
        for op in (inner for outer in edge_ops for inner in outer.walk()):
            mark_as_edge(module, op)
        comparisons += [mask.comparison for mask in masks]
        constants += [replace_with_constant(module, mask.comparison, mask.result) for mask in masks]
    if allows_contraction:
        fence_products(module, constants)
    return comparisons
