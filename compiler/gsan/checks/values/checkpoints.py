"""Chooses where a kernel tests its floats for NaN and infinity.

A *checkpoint* tests one value. Its *expression* is the elementwise ops that compute the value, and its *operands* are
the inputs of that expression. The device records only the operands of a non-finite element, and the host evaluates the
expression again to find the op that made it.

    exponential = tl.exp(x - tl.max(x))                # Upstream checkpoint. Operands: x and the maximum.
    tl.store(out, exponential / tl.sum(exponential))   # Reported checkpoint. Operands: exponential and the sum.

A *reported* checkpoint is at a store, or at an op that would hide an overflow. An *upstream* checkpoint is where a
value leaves its thread, its block of code or its shape. It is reported only through a checkpoint that it reaches.
"""

from __future__ import annotations

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.memory_accesses import AccessKind, TileAccess, get_access
from tritonkit.compiler.gsan import snapshots
from tritonkit.compiler.gsan.checks.values import float_flow
from tritonkit.compiler.gsan.checks.values.float_flow import (
    get_constant,
    is_dot,
    is_elementwise,
    is_float,
    is_nonfinite_constant,
    is_opaque_arithmetic,
    may_create_nonfinite,
    strip_ops,
)
from tritonkit.compiler.gsan.checks.values.padding_fill import find_padded_operands
from tritonkit.compiler.gsan.snapshots import FLOAT_FORMATS, NanPolicy, Tracing
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import ConditionalOp, MemoryOp, Trait
from tritonkit.compiler.ir.types import Kind

_MAX_SMALL_ELEMENTS = 8  # Per thread. Row statistics qualify, and large tiles do not.
_MAX_EXPRESSION_OPS = 64
_PARTIAL_FUNCTIONS = re.compile(
    r"div|exp(?!and)|log|sqrt|extern|asm"
)  # Ordinary operands can give a non-finite result.
_CLAMPS = re.compile(r"arith\.m(ax|in)\w+f|tt\.clampf")
_RECIPROCALS = re.compile(r"divf|__nv_(fast_)?f?div\w*|rsqrt|rcp|fpto[su]i")


@dataclass(eq=False)
class Checkpoint:
    tested: Value
    consumer: Op  # The test is inserted before this op or, for an upstream checkpoint, as early as possible.
    is_reported: bool
    mask: Value | None = None
    is_mask_negated: bool = False
    store: Op | None = None
    expression: set[Op] = field(default_factory=set)
    operands: list[Value] = field(default_factory=list)
    tracing: Tracing = field(default_factory=Tracing)


def may_overflow_narrow_type(op: Op) -> bool:
    """Return whether `op` does arithmetic in, or converts to, a float type of 16 bits."""
    values = [float_flow.get_accumulator(op)] if is_dot(op) else op.results
    is_narrow = any(value.type.element.text in ("f16", "bf16") for value in values)
    return is_narrow and (is_dot(op) or is_opaque_arithmetic(op) or (is_elementwise(op) and may_create_nonfinite(op)))


def _is_likely_origin(op: Op) -> bool:
    """Return whether `op` can give a non-finite result for operands of ordinary magnitude."""
    return bool(_PARTIAL_FUNCTIONS.search(op.name)) or any(each.type.element.text == "f16" for each in op.results)


def _is_exponential(op: Op) -> bool:
    return bool(re.search("exp(?!and|ect)", op.get_string("symbol") or op.name))


def _is_infinity_boundary(op: Op) -> bool:
    """Return whether an infinite constant in an operand of `op` is absorbed, or else makes the result a fault."""
    return is_dot(op) or _is_exponential(op)


def _has_nonfinite_result(op: Op) -> bool:
    return any(map(is_nonfinite_constant, op.results))


def _is_nan_constant(op: Op) -> bool:
    return op.name == "arith.constant" and bool(np.isnan(get_constant(op.result) or 0))


def _get_masked_choice(op: Op) -> Value | None:
    """Return the other choice of a select between a value and a non-finite constant."""
    if not op.has_trait(Trait.SELECT) or not any(map(is_nonfinite_constant, op.operands)):
        return None
    view = ConditionalOp(op)
    return view.false_value if is_nonfinite_constant(view.true_value) else view.true_value


def _is_sigmoid_denominator(value: Value) -> bool:
    """Return whether `value` is `1 + exp(x)`, whose reciprocal is zero or nearly so for any `x` that overflows."""
    op = value.producer
    if not op or op.name != "arith.addf" or 1 not in map(get_constant, op.operands):
        return False
    addends = (strip_ops(each, lambda cast: cast.name in ("arith.extf", "arith.truncf")) for each in op.operands)
    return any(each.producer and _is_exponential(each.producer) for each in addends)


def _strip_widening(value: Value) -> Value:
    return strip_ops(value, lambda op: op.has_trait(Trait.SHAPE_ONLY) or op.name == "arith.extf")


def _find_scaled_values(value: Value) -> list[Value]:
    """Return the values that a product, a quotient or a square root may have scaled down to `value`."""
    op = strip_ops(value, lambda each: each.name in ("arith.extf", "arith.truncf")).producer
    if op and "sqrt" in (op.get_string("symbol") or op.name):
        return op.operands
    if not op or op.name not in ("arith.mulf", "arith.divf"):
        return []
    if (factor := get_constant(op.operands[1])) is not None:
        return op.operands[:1] if (abs(factor) < 1) == (op.name == "arith.mulf") else []
    return op.operands[: 2 if op.name == "arith.mulf" else 1]


def _is_testable(value: Value) -> bool:
    return is_float(value) and value.type.element.text in FLOAT_FORMATS


class Checkpoints:
    """The checkpoints of `flow.module`. The index of one in `checkpoints` is its rule; the upstream ones are first."""

    def __init__(self, flow: Flow) -> None:
        self.float_flow, self._flow = float_flow.FloatFlow(flow), flow
        self._ops = [op for op in flow.module.top.walk() if not float_flow.is_in_combiner(op)]
        self._elementwise_ops = {op for op in self._ops if is_elementwise(op) and not _get_masked_choice(op)}
        self._opaque_ops = set(filter(is_opaque_arithmetic, self._ops))
        self._dot_loops = {float_flow.get_innermost_loop(op) for op in self._ops if is_dot(op)} - {None}
        self.padded_operands = find_padded_operands(self.float_flow)
        reported = [*self._find_stores()]
        self._stored_ops = self.float_flow.find_upstream_ops(
            (checkpoint.tested for checkpoint in reported),
            lambda op: is_elementwise(op) or is_dot(op) or bool(op.regions),
        )
        self._upstream = [*self._find_upstream_candidates()]
        self._boundaries = {checkpoint.tested for checkpoint in self._upstream if not checkpoint.mask}
        reported += self._find_absorbed_overflows()
        for checkpoint in reported:
            self._build_expression(checkpoint)
        for checkpoint in self._upstream:  # This list grows while expressions are split.
            self._build_expression(checkpoint)
        reaching_ops = set(self.float_flow.find_upstream_ops(checkpoint.tested for checkpoint in reported))
        positions = {op: position for position, op in enumerate(self._ops)}
        candidates = [each for each in self._upstream if self._get_node(each) in reaching_ops]
        candidates.sort(key=lambda checkpoint: positions[self._get_node(checkpoint)])
        required = self._find_required_checkpoints(reported, candidates)
        needed = [each for each in candidates if self._is_needed(each) or each in required]
        upstream = [each for each in needed if self._is_affordable(each) or each in required]
        upstream = upstream[: snapshots.MAX_UPSTREAM_TESTS]
        omitted = set(needed).difference(upstream)
        self._untested_ops = {op for checkpoint in omitted for op in checkpoint.expression}
        self._untested_consumers = {checkpoint.consumer for checkpoint in omitted}
        self._tested_ops = {self._get_node(checkpoint) for checkpoint in upstream}
        self._rule_masks: dict[Op, int] = defaultdict(int)
        for rule, checkpoint in enumerate(upstream):
            self._rule_masks[self._get_node(checkpoint)] |= 1 << rule
        self.checkpoints = [*upstream, *reported] if reported else []
        # The mask of the upstream checkpoints whose values reach a value without passing another.
        self._find_direct_tests = self.float_flow.cache_upstream_bits(
            lambda op: self._rule_masks.get(op, 0), self._tested_ops.__contains__
        )
        unobserved_ops = (op for op in self._ops if is_dot(op) or op in self._opaque_ops or self.is_untested(op))
        inputs = (each for op in unobserved_ops for each in op.operands if each.type.element.kind is Kind.FLOAT)
        self._opaque_inputs = functools.reduce(operator.or_, map(self._find_direct_tests, inputs), 0)
        self._opaque_inputs |= sum(self._rule_masks.get(op, 0) for op in self._opaque_ops)
        trace_operand = self._create_operand_tracer()
        for checkpoint in self.checkpoints:
            checkpoint.tracing = self._build_tracing(checkpoint, list(map(trace_operand, checkpoint.operands)))

    def _find_stores(self) -> Iterator[Checkpoint]:
        """Yield a checkpoint for each store or atomic of floats that are not a constant."""
        for op in self._ops:
            access = get_access(op)
            if not access or access.kind is AccessKind.LOAD:
                continue
            if isinstance(access, TileAccess):
                yield from self._find_tile_stores(access)
                continue
            for value in MemoryOp(op).get_values("value"):
                stored = strip_ops(value, lambda cast: cast.has_trait(Trait.BITCAST) and not is_float(cast.result))
                if _is_testable(stored) and get_constant(stored) is None:
                    yield Checkpoint(stored, op, True, access.mask, store=op)

    def _find_tile_stores(self, access: TileAccess) -> Iterator[Checkpoint]:
        """Test a value that the same block writes to the tile at the TMA store, and any other where it is written."""
        assert access.op.parent
        preceding = access.op.parent.ops[: access.op.parent.ops.index(access.op)]
        writers = self.float_flow.find_writers(access.tile)
        last_writer = next((op for op in reversed(preceding) if op in writers), None)
        for writer in [last_writer] if last_writer else writers:
            for value in filter(_is_testable, writer.operands):
                if get_constant(value) is None and not is_dot(writer):
                    yield Checkpoint(value, access.op if last_writer else writer, True, store=access.op)

    def _find_overflow_sensitive_values(self, op: Op) -> list[Value]:
        """Return the inputs of `op` whose infinity it would turn into a wrong finite value."""
        if op.name == "tt.reduce" and len(op.results) == 2 and not is_float(op.results[1]):
            return op.operands[:1] if self._flow.users.get(op.results[1]) else []
        if op not in self._elementwise_ops:
            return []
        if _RECIPROCALS.search(op.get_string("symbol") or op.name):
            return op.operands[-1:]
        if "pow" in op.get_string("symbol"):  # With a negative exponent, it is a reciprocal.
            return op.operands[:1]
        is_saturating = op.name == "tt.fp_to_fp" and op.result.type.element.bits <= 8
        if op.name == "arith.cmpf":  # A test for NaN or infinity handles the overflow.
            is_saturating = op.operands[0] is not op.operands[1] and not any(map(is_nonfinite_constant, op.operands))
        is_clamp = is_saturating or (_CLAMPS.fullmatch(op.name) and any(map(get_constant, op.operands)))
        return [each for operand in op.operands for each in _find_scaled_values(operand)] if is_clamp else []

    def _find_absorbed_overflows(self) -> Iterator[Checkpoint]:
        """Yield a checkpoint for each op that would turn the result of a 16-bit overflow into a wrong finite value."""
        narrow_ops, tested_values = set(filter(may_overflow_narrow_type, self._ops)), set()
        for op in self._ops if narrow_ops else ():
            for tested in map(_strip_widening, self._find_overflow_sensitive_values(op)):
                if _is_sigmoid_denominator(tested) or tested in tested_values or not _is_testable(tested):
                    continue
                checkpoint = Checkpoint(tested, op, True)
                if self._is_affordable(checkpoint) and not narrow_ops.isdisjoint(
                    self.float_flow.find_upstream_ops([tested])
                ):
                    if tested.type.shape != op.result.type.shape:  # Otherwise each op may discard other elements.
                        tested_values.add(tested)
                    yield checkpoint

    def _find_upstream_candidates(self) -> Iterator[Checkpoint]:
        seen: set[Value] = set()
        for op in self._ops:
            if (choice := _get_masked_choice(op)) and _is_testable(choice):
                view = ConditionalOp(op)
                yield Checkpoint(choice, op, False, view.condition, choice is view.false_value)
                continue
            if op.name == "tt.reshape" and self._is_reduced(op.result):
                continue
            for value in filter(_is_testable, op.operands):
                if op.name == "tt.reduce" and op in self._opaque_ops:
                    value = self._choose_reduced_value(value, op)
                producer = value.producer
                stays_in_expression = op in self._elementwise_ops or get_access(op) or self._is_stored_bitcast(op)
                leaves_expression = producer and (not stays_in_expression or producer.parent is not op.parent)
                is_new = value not in seen and self._opaque_ops.isdisjoint(self._flow.users[value])
                # The operand of an opaque op is tested even if it was only loaded, to tell which of them made a NaN.
                is_computed = producer in self._elementwise_ops and leaves_expression and is_new
                if (
                    op in self._opaque_ops
                    or is_computed
                    or (op.name == "tt.reduce" and is_new and self._is_dot_result(value))
                ):
                    seen.add(value)
                    yield Checkpoint(value, op, False)

    def _is_stored_bitcast(self, op: Op) -> bool:
        return op.has_trait(Trait.BITCAST) and any(map(get_access, self._flow.users[op.result]))

    def _is_dot_result(self, value: Value) -> bool:
        return any(map(is_dot, self.float_flow.find_writers(value)))

    def _is_reduced(self, value: Value) -> bool:
        return all(user.name == "tt.reduce" and user in self._opaque_ops for user in self._flow.users[value])

    def _choose_reduced_value(self, operand: Value, reduction: Op) -> Value:
        """Return the value to test for an `operand` of `reduction`.

        A large tile of float32 squares, as in a norm, counts as part of the reduction. A test of the squares would keep
        them and their inputs in registers together.
        """
        value = strip_ops(operand, lambda op: op.name == "tt.reshape" and self._is_reduced(op.result))
        op = value.producer
        is_square = op and op.name == "arith.mulf" and op.operands[0] is op.operands[1]
        if op and is_square and value.type.element.bits >= 32 and not self._is_small(value, reduction):
            root = strip_ops(op.operands[0], lambda each: each.name == "arith.extf")
            return root if _is_testable(root) else value
        return value

    def _is_small(self, value: Value, op: Op) -> bool:
        return value.type.element_count <= _MAX_SMALL_ELEMENTS * 32 * self._flow.module.get_warp_count(op)

    def _build_expression(self, checkpoint: Checkpoint) -> None:
        """Extend the expression of `checkpoint` breadth first, as far as a snapshot can hold its operands."""
        operands = checkpoint.operands = [checkpoint.tested]
        worklist, is_own_boundary = [checkpoint.tested], not (checkpoint.is_reported or checkpoint.mask)
        for value in worklist:
            op = value.producer
            if not op or op not in self._elementwise_ops or not (is_float(value) or op.name == "arith.cmpf"):
                continue
            if value in self._boundaries and not (is_own_boundary and value is checkpoint.tested):
                continue
            inputs = [
                each
                for each in dict.fromkeys(op.operands)
                if each not in worklist and (get_constant(each) is None or is_nonfinite_constant(each))
            ]
            word_count = sum(snapshots.count_words(each.type) for each in (*operands, *inputs) if each is not value)
            if word_count <= snapshots.MAX_WORDS and len(checkpoint.expression) < _MAX_EXPRESSION_OPS:
                checkpoint.expression.add(op)
                operands.remove(value)
                operands += inputs
                worklist += inputs
            elif _is_testable(value) and value not in self._boundaries:
                self._boundaries.add(value)
                self._upstream.append(Checkpoint(value, op, False))

    def _get_node(self, checkpoint: Checkpoint) -> Op:
        """Return the op through which the value of the upstream `checkpoint` flows."""
        producer = checkpoint.tested.producer
        return (
            producer if producer in checkpoint.expression and not checkpoint.mask and producer else checkpoint.consumer
        )

    def _is_needed(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.consumer in self._opaque_ops or any(map(may_create_nonfinite, checkpoint.expression))

    def _is_affordable(self, checkpoint: Checkpoint) -> bool:
        """Return whether the test is small, leads directly to a store, or is not in the body of a loop with a dot."""
        op = checkpoint.consumer if checkpoint.is_reported else self._get_node(checkpoint)
        assert op.parent
        return (
            self._is_small(checkpoint.tested, op) or op.parent.parent not in self._dot_loops or op in self._stored_ops
        )

    def _find_required_checkpoints(self, reported: list[Checkpoint], candidates: list[Checkpoint]) -> set[Checkpoint]:
        """Return the `candidates` without which a computed infinity would be taken for an infinite constant.

        The scores of a softmax are exempt unless they come from a partial function: if they overflow, the subtraction
        of their maximum makes a NaN, or the exponential absorbs the infinity.
        """
        find_upstream_ops = self.float_flow.find_upstream_ops
        tested = {
            self._get_node(each): each for each in candidates if self._is_needed(each) and self._is_affordable(each)
        }
        reaching_ops = find_upstream_ops((each.tested for each in reported), _is_infinity_boundary)
        may_hold_constant = self.float_flow.cache_upstream_bits(_has_nonfinite_result, _is_infinity_boundary)
        checkpoints = (*reported, *filter(None, map(tested.get, reaching_ops)))
        operands = filter(is_float, (operand for checkpoint in checkpoints for operand in checkpoint.operands))
        ambiguous_ops = set(
            find_upstream_ops(filter(may_hold_constant, operands), lambda op: _is_infinity_boundary(op) or op in tested)
        )
        exponents = (op.operands[0] for op in self._ops if _is_exponential(op) and not self._is_small(op.result, op))
        score_ops = set(
            find_upstream_ops(exponents, lambda op: is_dot(op) or bool(op.regions)) if ambiguous_ops else ()
        )
        return {
            each
            for each in candidates
            if self._get_node(each) in ambiguous_ops
            and (self._is_needed(each) or not self._is_affordable(each))
            and (
                any(map(_is_likely_origin, (*each.expression, each.consumer)))
                or score_ops.isdisjoint(self.float_flow.find_writers(each.tested))
            )
        }

    def _is_suspect_boundary(self, op: Op) -> bool:
        return op in self._tested_ops or (op in self._opaque_ops and op not in self._untested_consumers)

    def _is_suspect(self, op: Op) -> bool:
        if op in self._untested_ops and op not in self._tested_ops:
            return _is_likely_origin(op)
        return is_dot(op) or op in self._opaque_ops

    def find_suspects(self, operand: Value) -> list[Op]:
        """Return the ops that may have made a non-finite `operand` without leaving a snapshot, nearest first."""
        return list(filter(self._is_suspect, self.float_flow.find_upstream_ops([operand], self._is_suspect_boundary)))

    def is_untested(self, op: Op) -> bool:
        """Return whether the checkpoint of `op`, or that of its operands, was omitted."""
        return op in self._untested_ops or (op in self._untested_consumers and op in self._opaque_ops)

    def _has_tested_opaque_operands(self, op: Op) -> bool:
        return op in self._opaque_ops and not self.is_untested(op)

    def _create_operand_tracer(self) -> Callable[[Value], tuple[int, bool, bool]]:
        """Return a function that gives an operand's direct tests, and whether it has suspects or a NaN constant."""
        cache_bits = self.float_flow.cache_upstream_bits

        def cache_suspects(predicate: Callable[[Op], bool]) -> Callable[[Value], int]:
            return cache_bits(lambda op: self._is_suspect(op) and predicate(op), self._is_suspect_boundary)

        def absorbs_infinity(op: Op) -> bool:
            return _is_infinity_boundary(op) or self._has_tested_opaque_operands(op)

        has_suspect, has_untested_suspect = cache_suspects(lambda _: True), cache_suspects(self.is_untested)
        has_opaque_suspect = cache_suspects(self._has_tested_opaque_operands)
        may_hold_constant = cache_bits(_has_nonfinite_result, absorbs_infinity)
        may_hold_input = cache_bits(float_flow.is_global_read, absorbs_infinity)
        may_hold_nan_constant = cache_bits(_is_nan_constant)

        def may_hold_intended_infinity(operand: Value) -> bool:
            return bool(may_hold_constant(operand) or (not has_untested_suspect(operand) and may_hold_input(operand)))

        def trace_operand(operand: Value) -> tuple[int, bool, bool]:
            if not is_float(operand):
                return 0, False, False
            is_suspect = has_suspect(operand) and (
                has_opaque_suspect(operand) or not may_hold_intended_infinity(operand)
            )
            return self._find_direct_tests(operand), bool(is_suspect), bool(may_hold_nan_constant(operand))

        return trace_operand

    def _build_tracing(self, checkpoint: Checkpoint, traces: list[tuple[int, bool, bool]]) -> Tracing:
        suspect_operands = sum(trace[1] << index for index, trace in enumerate(traces))
        tracing = Tracing(checkpoint.is_reported, tuple(trace[0] for trace in traces), 0, suspect_operands)
        recorded_operands = suspect_operands | tracing.linked_operands * checkpoint.is_reported
        if checkpoint.consumer in self._opaque_ops:
            recorded_operands = (1 << len(traces)) - 1
        nan_policy = NanPolicy.MAY_BE_CONSTANT if any(trace[2] for trace in traces) else NanPolicy.RECORD
        if checkpoint.is_reported and not checkpoint.store:
            nan_policy = NanPolicy.IGNORE
        return tracing._replace(
            recorded_operands=recorded_operands, nan_policy=nan_policy, opaque_inputs=self._opaque_inputs
        )
