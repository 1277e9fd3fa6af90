"""Finds assumptions about a kernel that hold in some launches, and rewrites the kernel to exploit them.

An assumption states that a comparison always has one result, that a loop runs at least once, or that the offsets of an
AMD buffer access are in range. Its preconditions are inequalities on the scalar arguments and the grid that imply it.
The options and the reports call an assumption a fact.
"""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from tritonkit.compiler.amd.buffer_offsets import AdvancingAccess, match_advancing_access
from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.integer.elements import (
    Element,
    Inequality,
    get_branch_inequalities,
    get_implied_inequalities,
)
from tritonkit.compiler.analysis.integer.expressions import MAX_SIZE, LaunchConstantPool
from tritonkit.compiler.analysis.integer.proofs import GuardConditions, derive_guard, is_launch_constant
from tritonkit.compiler.ir.builder import Builder, replace_uses
from tritonkit.compiler.ir.nodes import Module, Op, Value
from tritonkit.compiler.ir.ops import ForOp, Trait
from tritonkit.compiler.ir.types import I32
from tritonkit.compiler.optimizer.fma_contraction import can_fold

MAX_ASSUMPTIONS = 64  # Each one lengthens the guard that runs before every launch.
ASSUME_OP = "llvm.intr.assume"
_MASK_FORWARDING_OPS = "arith.andi arith.ori tt.broadcast tt.expand_dims tt.trans ttg.convert_layout".split()


class AssumptionKind(enum.Enum):
    ALWAYS_TRUE = "a comparison is always true"
    ALWAYS_FALSE = "a comparison is always false"
    LOOP_RUNS = "the loop runs at least once"
    OFFSETS_IN_RANGE = "a buffer access's offsets are in range"


_COMPARISON_KINDS = (AssumptionKind.ALWAYS_TRUE, AssumptionKind.ALWAYS_FALSE)
_Goals = tuple[AssumptionKind, list[Inequality], list[Inequality]]
"""The kind of an assumption, the inequalities to prove, and the additional premises."""


class Assumption(NamedTuple):
    kind: AssumptionKind
    op_index: int  # The index of the comparison, loop or access in `module.top.walk()`.
    preconditions: GuardConditions
    bounded_parameters: frozenset[int]  # Indices of the parameters that must be in [0, MAX_SIZE].


class _AssumptionFinder:
    def __init__(self, module: Module, allows_contraction: bool, argument_indices: Sequence[int] | None) -> None:
        self.allows_contraction = allows_contraction
        self.flow, self.launch_constants = Flow(module), LaunchConstantPool(argument_indices)
        self.get_mask_guards = functools.cache(self._find_mask_guards)

    def find_all(self, kinds: Container[AssumptionKind]) -> Iterator[Assumption]:
        ops = enumerate(self.flow.module.top.walk())
        for op_index, op in sorted(
            ops, key=lambda pair: -sum(outer.has_trait(Trait.FOR) for outer in pair[1].iter_ancestors())
        ):
            kind, goals, premises = self._get_goals(op)
            preconditions = (
                derive_guard(self.flow, self.launch_constants, goals, [*get_branch_inequalities(op), *premises])
                if goals and kind in kinds
                else None
            )
            # An assumption without preconditions depends only on constants, so the compiler has already used it.
            if preconditions and (
                kind not in _COMPARISON_KINDS or not self.allows_contraction or can_fold(self.flow, op.result)
            ):
                bounded_parameters = frozenset(
                    self.launch_constants.parameter_indices[precondition]
                    for precondition in preconditions & self.launch_constants.parameter_indices.keys()
                )
                yield Assumption(kind, op_index, preconditions, bounded_parameters)

    def _get_goals(self, op: Op) -> _Goals:
        if access := match_advancing_access(op):
            return self._get_offset_goals(access)
        return self._get_loop_goals(op) if op.has_trait(Trait.FOR) else self._get_comparison_goals(op)

    def _get_offset_goals(self, access: AdvancingAccess) -> _Goals:
        low, high = (
            Element(Op("arith.constant", properties={"value": f"{limit} : i32"}).add_result(I32), ())
            for limit in (0, access.max_offset)
        )
        offsets = Element.from_value(access.offsets)
        return AssumptionKind.OFFSETS_IN_RANGE, [Inequality(low, offsets, 0), Inequality(offsets, high, 0)], []

    def _get_loop_goals(self, op: Op) -> _Goals:
        start, stop = Element.from_value(ForOp(op).start), Element.from_value(ForOp(op).stop)
        return AssumptionKind.LOOP_RUNS, [] if op.get_flag("unsignedCmp") else [Inequality(start, stop, 1)], []

    def _get_comparison_goals(self, op: Op) -> _Goals:
        """Return no goals unless `op` is a comparison with a user other than `llvm.assume`."""
        if op.name != "arith.cmpi" or all(user.name == ASSUME_OP for user in self.flow.users[op.result]):
            return AssumptionKind.ALWAYS_TRUE, [], []
        condition = Element.from_value(op.result)
        goals = list(get_implied_inequalities(condition, True))
        # A comparison of the form `index >= size` is proven false; any other is proven true.
        expected_result = len(goals) == 2 or (
            len(goals) == 1
            and (not is_launch_constant(self.flow, goals[0].lesser) or is_launch_constant(self.flow, goals[0].greater))
        )
        guards = self.get_mask_guards(op.result) if op.result.type.shape else []
        premises = [
            inequality for guard in guards for inequality in get_implied_inequalities(Element.from_value(guard), True)
        ]
        return (
            AssumptionKind.ALWAYS_TRUE if expected_result else AssumptionKind.ALWAYS_FALSE,
            list(get_implied_inequalities(condition, expected_result)),
            premises,
        )

    def _find_mask_guards(self, mask: Value) -> list[Value]:
        """Return the scalar conditions that must be true for `mask` to have any effect.

        A pipelined loop has such a condition on each prefetched load.
        """
        common: list[Value] | None = None
        for user in self.flow.users[mask]:
            guards = [*self.get_mask_guards(user.result)] if user.name in _MASK_FORWARDING_OPS else []
            if user.name == "arith.andi":
                guards += [
                    operand.value for operand in map(Element.from_value, user.operands) if not operand.value.type.shape
                ]
            common = guards if common is None else [guard for guard in common if guard in guards]
        return common or []


def find_assumptions(
    module: Module,
    *,
    allows_contraction: bool,
    argument_indices: Sequence[int] | None = None,
    kinds: Container[AssumptionKind] = AssumptionKind,
) -> list[Assumption]:
    """Return up to `MAX_ASSUMPTIONS` assumptions of `kinds` about `module`, those in the deepest loops first.

    `allows_contraction` says whether the compiler may fuse multiplications with additions. `argument_indices` maps each
    kernel parameter to its index in the arguments that the guard receives.
    """
    return list(
        itertools.islice(
            _AssumptionFinder(module, allows_contraction, argument_indices).find_all(kinds), MAX_ASSUMPTIONS
        )
    )


def replace_with_constant(module: Module, comparison: Op, result: bool) -> Value:
    """Remove `comparison`, and return the constant `result` that replaces it."""
    constant = Builder(comparison).constant(result, comparison.result.type)
    replace_uses(module.top, comparison.result, constant)
    assert comparison.parent is not None
    comparison.parent.ops.remove(comparison)
    return constant


def fold_comparisons(module: Module, ops: list[Op], assumptions: Iterable[Assumption]) -> list[Value]:
    """Replace the comparisons of `assumptions` with constants, and return those. The backend then drops the masks.

    `ops` is `module.top.walk()` from before any rewrite.
    """
    return [
        replace_with_constant(module, ops[assumption.op_index], assumption.kind is AssumptionKind.ALWAYS_TRUE)
        for assumption in assumptions
        if assumption.kind in _COMPARISON_KINDS
    ]


def advance_base_pointers(ops: list[Op], assumptions: Iterable[Assumption]) -> None:
    """Give loop-invariant offsets to the buffer accesses of `assumptions`. `ops` is as for `fold_comparisons`."""
    for assumption in assumptions:
        if assumption.kind is AssumptionKind.OFFSETS_IN_RANGE:
            access = match_advancing_access(ops[assumption.op_index])
            assert access is not None
            access.advance_base_pointer()


def insert_llvm_assumptions(module: Module, ops: list[Op], assumptions: Sequence[Assumption]) -> None:
    """Insert `llvm.assume` calls which state that the size parameters are bounded and that the loops run."""
    builder, parameters = Builder(module.kernel.get_body().ops[0]), module.kernel.get_body().args
    for index in sorted({index for assumption in assumptions for index in assumption.bounded_parameters}):
        if parameters[index].type.bits >= 32:
            _emit_assume(builder, builder.compare("sge", parameters[index], 0))
            _emit_assume(builder, builder.compare("sle", parameters[index], MAX_SIZE))
    for loop in (ops[assumption.op_index] for assumption in assumptions if assumption.kind is AssumptionKind.LOOP_RUNS):
        builder = Builder(loop)
        _emit_assume(builder, builder.compare("slt", ForOp(loop).start, ForOp(loop).stop))


def _emit_assume(builder: Builder, condition: Value) -> None:
    builder.emit_op(ASSUME_OP, [condition], op_bundle_sizes="array<i32>")
