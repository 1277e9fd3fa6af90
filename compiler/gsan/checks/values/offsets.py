"""Splits the offset of an access into terms: an index times a factor that is the same for the whole launch.

    cache + layer * layer_stride + slot * 32 + tl.arange(0, 32)     # `layer` and `layer_stride` are arguments.

has the terms `layer * layer_stride` without an index, `slot` with the factor 32, and the range with the factor 1.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tritonkit.compiler.analysis.integer.elements import Element
from tritonkit.compiler.analysis.memory_accesses import PointerAccess
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.gsan.checks.values.formulas import Formula, FormulaPool
from tritonkit.compiler.gsan.checks.values.pipelining import Delay
from tritonkit.compiler.gsan.kernel_info import KernelInfo, Site
from tritonkit.compiler.ir.nodes import Block, Op
from tritonkit.compiler.ir.ops import ForOp, Trait

_MAX_DEPTH = 32
_MAX_TERMS = 32


class Factor(NamedTuple):
    """`constant` times the integer arguments at `positions`."""

    constant: int = 1
    positions: tuple[int, ...] = ()

    def multiply(self, other: Factor) -> Factor:
        return Factor(self.constant * other.constant, tuple(sorted(self.positions + other.positions)))

    def evaluate(self, scalar_arguments: Sequence[int]) -> int:
        return math.prod((scalar_arguments[position] for position in self.positions), start=self.constant)


class Term(NamedTuple):
    factor: Factor
    formula: Formula | None = None  # That of the index.
    element: Element | None = None  # The value of the index.
    loop: Op | None = None  # The loop that adds the term to a pointer in each iteration.


def _preserves_offsets(op: Op) -> bool:
    """Return whether `op` adds an offset to a pointer, or casts it to a type of the same size."""
    if op.has_trait(Trait.BITCAST) and op.operands[0].type.has_pointers:
        return op.operands[0].type.pointee.itemsize == op.result.type.pointee.itemsize
    return op.name == "tt.addptr"


class Offsets:
    """The terms of each access that adds an offset to one pointer argument, in elements."""

    def __init__(self, kernel_info: KernelInfo) -> None:
        self.formulas, self._flow = FormulaPool(kernel_info.flow), kernel_info.flow
        self._parameters = {value: position for position, value in enumerate(kernel_info.module.kernel.get_body().args)}
        self._get_terms = functools.cache(self._split_element)
        self.terms: dict[Site, list[Term]] = {}
        self.increments: dict[Site, list[Term] | None] = {}
        """For a pointer that loops advance, the terms that they add, if known. `terms` are those of its first value."""
        for site in kernel_info.sites:
            if isinstance(site.access, PointerAccess) and len(site.origins) == 1 and not site.has_unknown_provenance:
                self._split_pointer(site, Element.from_value(site.access.pointer))

    def _strip_offsets(self, pointer: Element) -> tuple[Element, list[Term]]:
        """Return the pointer to which a chain of `tt.addptr` ops adds offsets, and the terms of those offsets."""
        terms: list[Term] = []
        while (op := pointer.value.producer) and _preserves_offsets(op) and len(terms) < _MAX_TERMS:
            pointer, *offsets = pointer.get_operands(op)
            terms += (term for offset in offsets for term in self._get_terms(offset, 0))
        return pointer, [term for term in terms if term.factor.constant]

    def _split_pointer(self, site: Site, pointer: Element) -> None:
        pointer, terms = self._strip_offsets(pointer)
        while pointer.value not in self._parameters:
            owner = pointer.value.owner
            if not (isinstance(owner, Block) and owner.parent.has_trait(Trait.FOR)):
                return
            sources = (Element.from_value(each, pointer.dims) for each in self._flow.get_sources(pointer.value))
            if len(parts := list(map(self._strip_offsets, sources))) != 2:
                return
            (start, start_terms), (advanced, increments) = parts
            increments = [term._replace(loop=owner.parent) for term in increments]
            known = self.increments.get(site, [])
            self.increments[site] = known + increments if known is not None and advanced == pointer else None
            pointer, terms = start, terms + start_terms
        self.terms[site] = terms

    def scale_by_iteration(self, increment: Term) -> Term:
        """Return what the earlier iterations of its loop have added by `increment`, which has no index."""
        assert increment.loop
        loop = ForOp(increment.loop)
        variable, start, step = (
            self.formulas.get_formula(Element.from_value(value))
            for value in (loop.op.get_body().args[0], loop.start, loop.step)
        )
        distance = self.formulas.build_arithmetic("subi", variable, start)
        return Term(increment.factor, self.formulas.build_arithmetic("divsi", distance, step))

    def _delay_term(self, term: Term, delay: Delay) -> list[Term]:
        step = ForOp(delay.loop).step.constant
        if step and term.element and term.element.value is delay.loop.get_body().args[0]:
            return [term, Term(term.factor.multiply(Factor(-step * delay.distance)))]
        return [term._replace(formula=term.formula and self.formulas.delay_formula(term.formula, delay))]

    def _split_element(self, element: Element, depth: int) -> list[Term]:
        value, op = element.value, element.value.producer
        if value.constant is not None:
            return [Term(Factor(value.constant))]
        if value in self._parameters:
            return [Term(Factor(1, (self._parameters[value],)))]
        if depth < _MAX_DEPTH and (delayed := self.formulas.pipelines.find_delayed_value(value)):
            source_terms = self._get_terms(Element.from_value(delayed[0], element.dims), depth + 1)
            terms = [each for term in source_terms for each in self._delay_term(term, delayed[1])]
            if all(term.formula.is_available for term in terms if term.formula):
                return terms
        name = op.name.removeprefix("arith.") if op and depth < _MAX_DEPTH else ""
        if op and name in ("extsi", "trunci", "addi", "subi", "muli"):
            left, *others = (self._get_terms(operand, depth + 1) for operand in element.get_operands(op))
            right = others[0] if others else []
            if name != "muli" and len(left) + len(right) <= _MAX_TERMS:
                sign = Factor(-1 if name == "subi" else 1)
                return left + [term._replace(factor=term.factor.multiply(sign)) for term in right]
            for terms, scale in ((left, right), (right, left)):
                if name == "muli" and len(scale) == 1 and not scale[0].formula:
                    return [term._replace(factor=term.factor.multiply(scale[0].factor)) for term in terms]
        return [Term(Factor(), self.formulas.get_formula(element), element)]


get_offsets = cache_per_kernel(Offsets)
