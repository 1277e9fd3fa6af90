"""Reports `undefined-value`: an undefined element changes a store, an address or a reduction."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from tritonkit.compiler.analysis.integer.elements import Element
from tritonkit.compiler.analysis.memory_accesses import AccessKind, PointerAccess, get_access
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.findings.records import Finding, Kind, Severity, UncheckedItem
from tritonkit.compiler.gsan.checks.interface import ModuleCopy, Selection, ValueTest
from tritonkit.compiler.gsan.checks.values import combiners, float_flow
from tritonkit.compiler.gsan.checks.values.descriptions import describe_op, format_access, format_number
from tritonkit.compiler.gsan.checks.values.flag_buffers import FlagEmitter
from tritonkit.compiler.gsan.checks.values.float_flow import get_constant, is_float, strip_ops
from tritonkit.compiler.gsan.checks.values.formulas import (
    Formula,
    FormulaEmitter,
    Literal,
    get_identity_dims,
    is_visible,
)
from tritonkit.compiler.gsan.checks.values.taints import (
    ADDITIONS,
    Taint,
    TaintAnalysis,
    is_invariant,
    is_load,
    restrict_taints,
)
from tritonkit.compiler.gsan.kernel_info import KernelInfo
from tritonkit.compiler.gsan.snapshots import Snapshot
from tritonkit.compiler.gsan.stored_analyses import store_per_kernel
from tritonkit.compiler.gsan.violations import Violation
from tritonkit.compiler.ir.builder import COMPARISONS, Builder
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import MemoryOp, Trait
from tritonkit.compiler.ir.types import I1, I32, Type

if TYPE_CHECKING:
    from tritonkit.compiler.gsan.launch_info import LaunchInfo

_MIN_GATED_ELEMENTS = 1024
_ATOMIC_ADDITIONS = (2, 3, 4, 5)  # The `atomic_rmw_op` values of or, xor, add and fadd.
_FLOAT_PREDICATES = {"eq": 1, "one": 6, "ne": 13}  # `oeq`, `one` and `une`. Only the last holds for a NaN.


class _Effect(enum.Enum):
    """When an undefined element changes the result of its consumer."""

    ADDRESS = enum.auto()  # Always. A loop's bound counts as one.
    STORE = enum.auto()  # Always.
    SUM = enum.auto()  # If it is not 0.
    PRODUCT = enum.auto()  # If it is not 1.
    EXTREMUM = enum.auto()  # If it is the result.
    COMBINATION = enum.auto()  # If it is not neutral for the combiner of a custom reduction.


class _Use(NamedTuple):
    consumer: Op
    value: Value
    effect: _Effect
    taint: Taint
    has_removed_guard: bool = (
        False  # Whether the compiler deletes a test of the divisor that would discard the element.
    )

    @property
    def is_uniform(self) -> bool:
        """Whether the test is the same for all elements."""
        literals = self.taint.literals
        return self.effect in (_Effect.ADDRESS, _Effect.STORE) and not any(each.formula.dims for each in literals)

    @property
    def type(self) -> Type:
        return I1 if self.is_uniform else self.value.type


def _is_nonnegative(value: Value) -> bool:
    op = strip_ops(
        value, lambda each: float_flow.is_rearrangement(each) or each.name in ("arith.extf", "arith.truncf")
    ).producer
    if not op:
        return False
    if op.name in ("arith.mulf", "arith.muli"):
        return op.operands[0] is op.operands[1]
    if op.name.startswith("arith.max"):
        return any(get_constant(operand) == 0 for operand in op.operands)
    return op.name in ("math.absf", "math.absi", "math.sqrt", "arith.extui", "arith.uitofp")


def _is_boolean(value: Value) -> bool:
    return strip_ops(value, lambda op: op.name in ("arith.extui", "arith.uitofp")).type.element == I1


def _classify_combiner(ops: list[Op], value: Value, taint: Taint) -> _Effect | None:
    """Return the effect of an undefined element of `value` on a reduction by `ops`, or None if it has none."""
    names, extremum = [op.name for op in ops], combiners.classify_extremum(ops)
    is_logical = len(ops) == 1 and _is_boolean(value)
    if (len(ops) == 1 and names[0] in ADDITIONS) or (is_logical and extremum == "max"):
        return None if taint.is_zero else _Effect.SUM
    if names in (["arith.mulf"], ["arith.muli"]) or (is_logical and (extremum or names == ["arith.andi"])):
        return _Effect.PRODUCT
    if extremum:
        has_zero_identity = names == ["arith.maxui"] or (extremum == "max" and _is_nonnegative(value))
        return None if has_zero_identity and taint.is_zero else _Effect.EXTREMUM
    return _Effect.COMBINATION


def _is_nonzero_test(literal: Literal, tested: Formula) -> bool:
    """Return whether `literal` is equivalent to `tested != 0`."""
    formula = literal.formula
    if formula.name != "arith.cmpi" or not isinstance(formula.detail, int) or tested not in formula.operands:
        return False
    is_swapped = formula.operands[1] is tested
    relations = ("ne", "ult" if is_swapped else "ugt") if literal.is_true else ("eq", "uge" if is_swapped else "ule")
    return formula.operands[not is_swapped].is_zero and COMPARISONS[formula.detail] in relations


def _drop_removed_guards(use: _Use) -> _Use:
    """LLVM infers from a division that its divisor is not 0, so `tl.where(b != 0, a // b, 0)` compiles to `a // b`."""
    taint = use.taint
    if is_load(taint.source) or not is_visible(taint.source.result, use.consumer):
        return use
    conditions = tuple(
        each for each in taint.conditions if not _is_nonzero_test(each, taint.origin.formula.operands[0])
    )
    return use._replace(taint=taint._replace(conditions=conditions), has_removed_guard=conditions != taint.conditions)


class _UseFinder:
    def __init__(self, kernel_info: KernelInfo) -> None:
        self.analysis = TaintAnalysis(kernel_info.flow, kernel_info.kernel)
        ops = [op for op in kernel_info.module.top.walk() if not float_flow.is_in_combiner(op)]
        self.untestable_uses: dict[Op, _Use] = {}  # By source. They are unchecked if it leaves an element undefined.
        uses_by_source: dict[object, list[_Use]] = {}
        for use in map(self._simplify_use, (_drop_removed_guards(use) for op in ops for use in self._find_uses(op))):
            if use.taint.is_from_dot and not self._is_changed_by_zero_product(use):
                continue
            formulas = self.analysis.formulas
            use = use._replace(
                taint=use.taint.map_formulas(functools.partial(formulas.hoist_formula, anchor=use.consumer))
            )
            can_emit = functools.partial(formulas.can_emit, type=use.type, anchor=use.consumer, may_convert=True)
            if all(can_emit(literal.formula) for literal in use.taint.literals):
                uses_by_source.setdefault(self._get_uniform_divisor(use.taint) or use.taint.source, []).append(use)
            else:
                self.untestable_uses.setdefault(use.taint.source, use)
        for op, taint in self.analysis.dropped_taints:
            self.untestable_uses.setdefault(taint.source, _Use(op, op.result, _Effect.STORE, taint))
        self.uses: list[_Use] = []
        for source, uses in uses_by_source.items():
            # A scalar divisor, as in `program_id // count`, reaches most accesses. One outside all loops is enough.
            outermost = min(uses, key=lambda use: sum(op.has_trait(Trait.LOOP) for op in use.consumer.iter_ancestors()))
            self.uses += uses if isinstance(source, Op) else [outermost]

    @functools.cached_property
    def _subtracted_values(self) -> set[Value]:
        flow = self.analysis.flow
        subtrahends = (op.operands[1] for op in flow.module.top.walk() if op.name == "arith.subf")
        return flow.find_data_dependencies(subtrahends)

    def _is_changed_by_zero_product(self, use: _Use) -> bool:
        """Kernels store the zeros of a masked dot on purpose, and the maximum that a softmax subtracts cancels out."""
        is_maximum_shift = use.effect is _Effect.EXTREMUM and use.consumer.result in self._subtracted_values
        return use.consumer.name == "tt.reduce" and use.effect is not _Effect.PRODUCT and not is_maximum_shift

    def build_gate(self, use: _Use) -> Literal | None:
        """Return a scalar condition that holds if any element is undefined, so that other tiles skip their test."""
        origin, formulas = use.taint.origin, self.analysis.formulas
        if not origin.formula.dims:
            return origin
        if not origin.formula.is_threshold or use.type.element_count < _MIN_GATED_ELEMENTS:
            return None
        endpoints = formulas.evaluate_at_endpoints(origin, dict(enumerate(use.type.shape)))
        return Literal(formulas.build_arithmetic("ori", *endpoints), True)

    @staticmethod
    def _get_uniform_divisor(taint: Taint) -> object | None:
        formula = taint.origin.formula
        return None if is_load(taint.source) or formula.dims else formula

    def _simplify_use(self, use: _Use) -> _Use:
        """For a scalar divisor, drop the masks that do not depend on it. They cannot be there to guard the division."""
        if not self._get_uniform_divisor(use.taint):
            return use
        divisor = use.taint.origin.formula.leaves
        conditions = (each for each in use.taint.conditions if not each.formula.dims or each.formula.leaves & divisor)
        return use._replace(taint=use.taint._replace(conditions=tuple(conditions)))

    def _find_uses(self, op: Op) -> Iterator[_Use]:
        if isinstance(access := get_access(op), PointerAccess):
            yield from self._find_access_uses(access)
        elif op.name == "tt.reduce" and not combiners.is_pairwise_xor(op):
            yield from self._find_reduction_uses(op)
        elif op.name == "tt.scan":
            yield from self._find_scan_uses(op)
        elif combiners.is_sort_input(self.analysis.flow, op):
            yield from self._find_sort_uses(op)
        elif op.name == "tt.histogram":
            values, mask = op.operands[0], next(iter(op.operands[1:]), None)
            yield from (_Use(op, values, _Effect.STORE, taint) for taint in self._get_active_taints(values, mask))
        elif op.has_trait(Trait.LOOP):
            yield from self._find_loop_uses(op)

    def _get_active_taints(self, value: Value, mask: Value | None) -> list[Taint]:
        taints = self.analysis.get_taints(Element.from_value(value))
        return taints and restrict_taints(taints, self.analysis.get_mask_conditions(mask))

    def _find_access_uses(self, access: PointerAccess) -> Iterator[_Use]:
        op = access.op
        for taint in self._get_active_taints(access.pointer, access.mask):
            if access.kind is not AccessKind.LOAD or not is_load(taint.source):
                yield _Use(op, access.pointer, _Effect.ADDRESS, taint)
        is_addition = op.get_integer("atomic_rmw_op") in _ATOMIC_ADDITIONS
        for value in MemoryOp(op).get_values("value"):
            for taint in self._get_active_taints(value, access.mask):
                if not (is_addition and taint.is_zero):
                    yield _Use(op, value, _Effect.SUM if is_addition else _Effect.STORE, taint)

    def _find_reduction_uses(self, op: Op) -> Iterator[_Use]:
        value = combiners.get_reduced_value(op)
        axis = op.get_integer("axis")
        dims = get_identity_dims(value.type) if op.result.type.shape else ()
        whole_rows, partial_rows = self.analysis.split_reduced_taints(
            op, Element(op.result, dims[:axis] + dims[axis + 1 :])
        )
        for taint in restrict_taints(partial_rows, (row.origin.negate() for row in whole_rows)):
            effect = _classify_combiner(op.get_body().ops[:-1], value, taint)
            if effect and (effect is not _Effect.COMBINATION or combiners.can_emit_combiner(op)):
                yield _Use(op, value, effect, taint)

    def _find_sort_uses(self, reshape: Op) -> Iterator[_Use]:
        """An undefined element displaces the others in its row. A row that is masked off as a whole is padding."""
        value = reshape.operands[0]
        taints, axis = self._get_active_taints(value, None), len(value.type.shape) - 1
        defined_rows = [taint.origin.negate() for taint in taints if axis not in taint.origin.formula.dims]
        yield from (_Use(reshape, value, _Effect.STORE, taint) for taint in restrict_taints(taints, defined_rows))

    def _find_scan_uses(self, op: Op) -> Iterator[_Use]:
        """An undefined element changes all later ones, which matters if the last one in the scan's order is defined."""
        value, axis = op.operands[0], op.get_integer("axis")
        for taint in self.analysis.get_taints(Element.from_value(value)):
            effect, formula = _classify_combiner(op.get_body().ops[:-1], value, taint), taint.origin.formula
            if effect in (_Effect.SUM, _Effect.PRODUCT) and axis in formula.dims and formula.is_index_arithmetic:
                is_reversed = op.get_flag("reverse")
                endpoints = self.analysis.formulas.evaluate_at_endpoints(taint.origin, {axis: value.type.shape[axis]})
                for restricted in restrict_taints([taint], [Literal(endpoints[not is_reversed], False)]):
                    yield _Use(op, value, effect, restricted)

    def _find_loop_uses(self, loop: Op) -> Iterator[_Use]:
        for bound in loop.control_operands:  # A masked length is 0 on purpose.
            taints = (taint for taint in self._get_active_taints(bound, None) if not is_load(taint.source))
            yield from (_Use(loop, bound, _Effect.ADDRESS, taint) for taint in taints)
        body, flow = loop.regions[-1][0], self.analysis.flow
        for accumulator, update, result in zip(
            *map(reversed, (body.args, body.ops[-1].operands, loop.results)), strict=False
        ):
            steps = flow.find_data_dependencies([update]) if flow.users.get(result) else {update}
            for op in flow.users.get(accumulator, ()):
                if float_flow.is_elementwise(op) and op.result in steps:
                    yield from self._find_accumulation_uses(loop, accumulator, op)

    def _find_accumulation_uses(self, loop: Op, accumulator: Value, op: Op) -> Iterator[_Use]:
        """Yield the uses in `op`, a step of the update of `accumulator`, which is a reduction over the iterations."""

        def varies_in_loop(taint: Taint) -> bool:
            return not is_invariant(taint.origin, loop)

        is_select = op.has_trait(Trait.SELECT)
        operands = op.operands[is_select:]
        if len(operands) != 2 or accumulator not in operands:
            return
        value = operands[operands[0] is accumulator]
        taints = self.analysis.get_taints(Element.from_value(value))
        conditions = [taint.origin.negate() for taint in taints if not varies_in_loop(taint)]
        if is_select and taints:
            conditions += self.analysis.formulas.get_conjuncts(Element.from_value(op.operands[0]), value is operands[0])
        for taint in restrict_taints(filter(varies_in_loop, taints), conditions):
            effect = _Effect.EXTREMUM if is_select else _classify_combiner([op], value, taint)
            if effect and effect is not _Effect.COMBINATION:
                yield _Use(op, value, effect, taint)


_get_use_finder = cache_per_kernel(_UseFinder)


def _emit_comparison(builder: Builder, relation: str, left: Value, right: Value | int) -> Value:
    if not is_float(left):
        return builder.compare(relation.removeprefix("o"), left, right)
    predicate = f"{_FLOAT_PREDICATES[relation]} : i64"
    return builder.emit_value(
        "arith.cmpf", [left, builder.splat_like(right, left)], left.type.with_element(I1), predicate=predicate
    )


def _emit_combination_effect(builder: Builder, reduction: Op) -> Value:
    """Return the mask of the elements that are not neutral: combined with the results, they change one of them."""
    operands = [combiners.get_reduced_value(reduction, index) for index in range(len(reduction.operands))]
    results = [combiners.emit_broadcast_result(builder, reduction, each, operands[0]) for each in reduction.results]
    combined = combiners.emit_combiner(builder, reduction, results + operands)
    changes = [_emit_comparison(builder, "one", *pair) for pair in zip(combined, results, strict=True)]
    return functools.reduce(functools.partial(builder.arith, "ori"), changes)


def _emit_effect(builder: Builder, effect: _Effect, value: Value, consumer: Op) -> Value | None:
    """Return the mask of the elements of `value` that change the result of `consumer`, or None for all."""
    if effect in (_Effect.SUM, _Effect.PRODUCT):
        return _emit_comparison(builder, "ne", value, int(effect is _Effect.PRODUCT))
    if effect is _Effect.EXTREMUM:
        result = combiners.emit_broadcast_result(builder, consumer, consumer.result, value)
        return _emit_comparison(builder, "eq", value, result)
    return _emit_combination_effect(builder, consumer) if effect is _Effect.COMBINATION else None


def _has_value_operand(use: _Use) -> bool:
    return use.effect is not _Effect.ADDRESS and use.type.shape == use.value.type.shape


@store_per_kernel
def _has_uses(kernel_info: KernelInfo) -> bool:
    finder = _get_use_finder(kernel_info)
    return bool(finder.uses or finder.untestable_uses)


class UndefinedValueCheck:
    def select_ops(self, launch_info: LaunchInfo) -> list[Selection]:
        kernel_info = launch_info.kernel_info
        return [Selection(kernel_info.module.top)] if _has_uses(kernel_info) else []

    def emit_conditions(self, selection: Selection, copy: ModuleCopy) -> Iterator[ValueTest]:
        finder = _get_use_finder(copy.kernel_info)
        analysis = finder.analysis
        flag_emitter = FlagEmitter(copy, analysis.formulas, analysis.flag_reads, analysis.list_flag_conditions)
        for rule, use in enumerate(finder.uses):
            flag_emitter.define_values(use.taint.literals)
            value = float_flow.emit_uncontracted_copy(copy.get_value(use.value), use.value, copy.kernel_info.flow)
            consumer, origin = copy.get_op(use.consumer), use.taint.origin
            builder = Builder(consumer, after=use.effect in (_Effect.EXTREMUM, _Effect.COMBINATION))
            create_emitter = functools.partial(FormulaEmitter, analysis.formulas, copy, anchor=use.consumer)
            if use.type.shape and (gate := finder.build_gate(use)):
                scalars = (each for each in use.taint.conditions if not each.formula.dims)
                literals = [
                    gate,
                    *(each for each in scalars if analysis.formulas.can_emit(each.formula, I1, use.consumer)),
                ]
                conditions = list(map(create_emitter(builder, I1).emit_literal, literals))
                builder = builder.emit_if(functools.reduce(builder.and_optional, conditions))
            emitter = create_emitter(builder, use.type)
            is_violated = _emit_effect(builder, use.effect, value, consumer)
            for literal in (origin, *use.taint.conditions):
                is_violated = builder.and_optional(emitter.emit_literal(literal), is_violated)
            assert is_violated
            indices = [emitter.emit_index(dim) for dim in range(len(use.type.shape))]
            yield ValueTest(rule, builder, is_violated, [*indices, *[value] * _has_value_operand(use)])
        for rule, use in enumerate(finder.untestable_uses.values(), len(finder.uses)):
            builder = Builder(source := copy.get_op(use.taint.source))
            if is_load(source) and (mask := MemoryOp(source).mask):
                yield ValueTest(rule, builder, builder.arith("xori", mask, 1))
            else:
                yield ValueTest(
                    rule, builder, builder.compare("eq", copy.emit_opaque_integer(builder, source.operands[1]), 0)
                )

    def diagnose_violation(
        self, launch_info: LaunchInfo, selection: Selection, rule: int, violation: Violation
    ) -> Finding | UncheckedItem:
        finder = _get_use_finder(launch_info.kernel_info)
        use = [*finder.uses, *finder.untestable_uses.values()][rule]
        if rule >= len(finder.uses) or use.taint.may_be_discarded:
            origin, location = map(launch_info.kernel_info.format_location, (use.taint.source, use.consumer))
            return launch_info.build_unchecked_item(
                f"values: undefined elements from {origin} may reach {location}, where their mask cannot be computed: "
                "give the load an `other` value, or the division a nonzero divisor"
            )
        source, consumer = (describe_op(launch_info, op, violation.program) for op in (use.taint.source, use.consumer))
        consumer = replace(consumer, op="sort") if use.consumer.name == "tt.reshape" else consumer
        rank = len(use.type.shape)
        values = Snapshot.from_violation(violation).unpack_values(
            [I32] * rank + [use.value.type.element] * _has_value_operand(use)
        )
        element = f"element {[int(index) for index in values[:rank]]}" if rank else "a value"
        if is_load(use.taint.source):
            cause, remedy = (
                f"{format_access(source)} masks off {element} and has no `other`",
                "mask it again, or set `other` (for a block pointer, `padding_option`)",
            )
            if not use.taint.is_zero and use.effect is _Effect.SUM:  # `other=0` would compute the same wrong sum.
                remedy = "mask it again before the sum"
            if use.taint.is_from_dot:
                cause = f"{format_access(source)} has no `other`, and masks off the inputs of {element} of a dot"
                remedy = "mask the result of the dot"
        else:
            cause, remedy = f"{element} comes from an integer division by 0", "replace that divisor before the division"
            remedy += ", because the compiler removes a later comparison of it with 0" * use.has_removed_guard
        target = "the address of " * (use.effect is _Effect.ADDRESS) + format_access(consumer)
        target = "a bound of the loop" if use.consumer.has_trait(Trait.LOOP) else target
        outcome = "becomes the result of" if use.effect is _Effect.EXTREMUM else "reaches"
        value = f" as {format_number(values[-1])}" if _has_value_operand(use) else ""
        message = f"{cause}, so it is undefined, and it {outcome} {target}{value}: {remedy}"
        kernel_name = launch_info.kernel_info.kernel.name
        return Finding(
            Kind.UNDEFINED_VALUE, Severity.WARNING, kernel_name, message, (source, consumer), violation.occurrence_count
        )
