"""Finds the elements that a kernel discards at once, so that they may be uninitialized or wrong.

In `tl.where(rows >= columns, tl.load(pointers), 0)`, only the lower triangle of the tile is used.
"""

from __future__ import annotations

import functools

from tritonkit.compiler.analysis.integer.elements import Element
from tritonkit.compiler.analysis.memory_accesses import PointerAccess
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.gsan.checks.interface import ModuleCopy
from tritonkit.compiler.gsan.checks.values.float_flow import is_elementwise
from tritonkit.compiler.gsan.checks.values.formulas import Dims, FormulaEmitter, FormulaPool, Literal, get_identity_dims
from tritonkit.compiler.gsan.kernel_info import KernelInfo
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import ConditionalOp, MemoryOp, Trait
from tritonkit.compiler.ir.types import Type

_MAX_DEPTH = 8  # Ops between a load and a mask.


def _intersect(alternatives: list[list[Literal]]) -> list[Literal]:
    first, *others = alternatives or [[]]
    return [literal for literal in first if all(literal in other for other in others)]


class _UsedElements:
    def __init__(self, kernel_info: KernelInfo) -> None:
        self._kernel_info, self.formulas = kernel_info, FormulaPool(kernel_info.flow)
        self.get_conditions = functools.cache(self._find_site_conditions)
        self._get_value_conditions = functools.cache(self._find_value_conditions)

    def _find_value_conditions(self, value: Value, dims: Dims, depth: int) -> list[Literal]:
        """Return conditions that hold for each element of `value` that has an effect."""
        users = self._kernel_info.flow.users.get(value, []) if depth < _MAX_DEPTH else []
        return _intersect([self._find_operand_conditions(user, value, dims, depth + 1) for user in users])

    def _find_operand_conditions(self, user: Op, value: Value, dims: Dims, depth: int) -> list[Literal]:
        if user.has_trait(Trait.STORE) and (mask := MemoryOp(user).mask) and mask is not value:
            return self.formulas.get_conjuncts(Element.from_value(mask, dims))
        if user.name == "tt.trans":
            return self._get_value_conditions(user.result, tuple(dims[n] for n in user.get_integers("order")), depth)
        if not (is_elementwise(user) or user.has_trait(Trait.LAYOUT_ONLY, Trait.BITCAST)):
            return []
        conditions = self._get_value_conditions(user.result, dims, depth)
        if not user.has_trait(Trait.SELECT) or user.operands.count(value) > 1 or value is ConditionalOp(user).condition:
            return conditions
        view = ConditionalOp(user)
        return conditions + self.formulas.get_conjuncts(
            Element.from_value(view.condition, dims), value is view.true_value
        )

    def _find_site_conditions(self, site_index: int) -> list[Literal]:
        """Return conditions that hold for the used elements of a load, and that can be computed before it."""
        access, pipelines = self._kernel_info.sites[site_index].access, self.formulas.pipelines
        if not isinstance(access, PointerAccess):
            return []
        op, type = access.op, access.pointer.type
        readers = [op] if op.has_trait(Trait.LOAD) else pipelines.find_readers(op)
        conditions = _intersect(
            [self._get_value_conditions(each.result, get_identity_dims(type), 0) for each in readers]
        )
        anchor = pipelines.delays[op].loop if op in pipelines.delays else op  # A copy runs ahead of its readers.
        mask = self.formulas.get_conjuncts(Element.from_value(access.mask)) if access.mask else []
        return [each for each in self._select_available(conditions, type, anchor) if each not in mask]

    def _select_available(self, conditions: list[Literal], type: Type, anchor: Op) -> list[Literal]:
        hoisted = (Literal(self.formulas.hoist_formula(each.formula, anchor), each.is_true) for each in conditions)
        return [each for each in hoisted if self.formulas.can_emit(each.formula, type, anchor)]

    def find_result_conditions(self, op: Op) -> list[Literal]:
        """Return conditions that hold for the used elements of the result of `op`, and can be computed before it."""
        type = op.result.type
        return self._select_available(self._get_value_conditions(op.result, get_identity_dims(type), 0), type, op)


_get_used_elements = cache_per_kernel(_UsedElements)


def discards_elements(kernel_info: KernelInfo, site_index: int) -> bool:
    return bool(_get_used_elements(kernel_info).get_conditions(site_index))


def _emit_conjunction(
    builder: Builder, copy: ModuleCopy, conditions: list[Literal], type: Type, anchor: Op, mask: Value | None = None
) -> Value | None:
    emitter = FormulaEmitter(_get_used_elements(copy.kernel_info).formulas, copy, builder, type, anchor)
    for literal in conditions:
        mask = builder.and_optional(emitter.emit_literal(literal), mask)
    return mask


def emit_used_mask(builder: Builder, copy: ModuleCopy, site_index: int, mask: Value | None) -> Value | None:
    """Return `mask` without the elements of a load that the kernel discards."""
    if not (conditions := _get_used_elements(copy.kernel_info).get_conditions(site_index)):
        return mask
    access = copy.kernel_info.sites[site_index].access
    assert isinstance(access, PointerAccess)
    return _emit_conjunction(builder, copy, conditions, access.pointer.type, access.op, mask)


def emit_used_result_mask(builder: Builder, copy: ModuleCopy, op: Op) -> Value | None:
    """Return the mask of the elements of the result of `op` that the kernel may use, or None for all."""
    conditions = _get_used_elements(copy.kernel_info).find_result_conditions(op)
    return _emit_conjunction(builder, copy, conditions, op.result.type, op)
