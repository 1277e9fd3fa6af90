"""Reports `index-out-of-range`: a loaded index leaves its dimension, but the address stays in the tensor.

An index that a loaded length bounds counts as loaded.
An index has a dimension of its own if its factor is a stride of the tensor, and another term of the offset selects an
outer dimension. Its range then ends at that outer stride. Without such a term, the tensor is addressed as flat.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tritonkit.compiler.analysis.integer.elements import Element
from tritonkit.compiler.analysis.memory_accesses import PointerAccess
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.findings.records import Finding, Kind, Severity
from tritonkit.compiler.gsan.checks.interface import ModuleCopy, Selection, ValueTest
from tritonkit.compiler.gsan.checks.values.descriptions import describe_op
from tritonkit.compiler.gsan.checks.values.formulas import Formula, FormulaEmitter, FormulaPool, is_visible
from tritonkit.compiler.gsan.checks.values.offsets import Factor, Term, get_offsets
from tritonkit.compiler.gsan.checks.values.used_elements import emit_used_mask
from tritonkit.compiler.gsan.kernel_info import KernelInfo, Site
from tritonkit.compiler.gsan.snapshots import Snapshot
from tritonkit.compiler.gsan.stored_analyses import store_per_kernel
from tritonkit.compiler.gsan.tile_ranges import TileRange, extend_range
from tritonkit.compiler.gsan.violations import Violation
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import ForOp, Trait, WhileOp
from tritonkit.compiler.ir.types import I1, I64, Type

if TYPE_CHECKING:
    from tritonkit.compiler.gsan.launch_info import LaunchInfo


class _LoadedIndex(NamedTuple):
    """A loaded index with `factor` in the offset of one access."""

    site: Site
    load: Op
    factor: Factor
    terms: list[Term]  # Those of the offset that can be computed at the access.
    other_terms: list[Term]  # The others, and those that loops add to the pointer.
    outer_strides: list[Factor]  # The factors of terms that may be the stride of an outer dimension.
    is_length: bool  # Whether `load` only bounds the index, through a loop or a mask.


class _IndexFactors(NamedTuple):
    """The part of a `_LoadedIndex` that selects its dimension in a launch. It refers to no IR."""

    site_index: int
    factor: Factor
    term_factors: list[Factor]  # Those of `terms`, and then those of `other_terms`.
    known_term_count: int
    constant_terms: list[int]
    outer_strides: list[Factor]


def _find_source_load(kernel_info: KernelInfo, values: Iterable[Value]) -> Op | None:
    dependencies = kernel_info.flow.find_data_dependencies(values, lambda op: op.has_trait(Trait.LOAD))
    loads = {value.producer for value in dependencies}
    return next((site.access.op for site in kernel_info.sites if site.access.op in loads), None)


def _find_load(kernel_info: KernelInfo, term: Term) -> Op | None:
    """Return a load from which the index of `term` derives, unless the index is a product with an unknown stride."""
    if not term.element or ((op := term.element.value.producer) and op.name == "arith.muli"):
        return None
    return _find_source_load(kernel_info, [term.element.value])


def _find_length_load(kernel_info: KernelInfo, bounds: Sequence[Value]) -> Op | None:
    """Return a load from which `bounds` derive. A multiple of one, such as `row_count * width`, is a flat length."""
    dependencies = kernel_info.flow.find_data_dependencies(bounds, lambda op: op.has_trait(Trait.LOAD))
    products = [value for value in dependencies if value.producer and value.producer.name == "arith.muli"]
    return None if _find_source_load(kernel_info, products) else _find_source_load(kernel_info, bounds)


def _find_lengths(kernel_info: KernelInfo, access: PointerAccess) -> dict[Formula | Value, Op]:
    """Return the load that bounds each loop variable around `access`, and each leaf of a formula in its mask."""
    lengths: dict[Formula | Value, Op] = {}
    for loop in (op for op in access.op.iter_ancestors() if op.has_trait(Trait.LOOP)):
        is_counted, body = loop.has_trait(Trait.FOR), loop.regions[-1][0]
        if load := _find_length_load(kernel_info, [ForOp(loop).stop if is_counted else WhileOp(loop).condition]):
            lengths |= dict.fromkeys(body.args[:1] if is_counted else body.args, load)
    pool = get_offsets(kernel_info).formulas
    for literal in pool.get_conjuncts(Element.from_value(access.mask)) if access.mask else ():
        if literal.formula.is_ordering:
            index, bound = literal.formula.operands[:: 1 if literal.is_true else -1]
            if load := _find_length_load(kernel_info, bound.values):
                lengths |= {leaf: load for leaf in index.leaves if not isinstance(leaf.detail, int) or leaf.is_index}
    return lengths


def _find_bounding_load(kernel_info: KernelInfo, term: Term, lengths: dict[Formula | Value, Op]) -> Op | None:
    if not (lengths and term.formula):
        return None
    inputs = kernel_info.flow.find_data_dependencies(term.formula.values, lambda op: op.has_trait(Trait.LOAD))
    return next((load for key, load in lengths.items() if key in inputs or key in term.formula.leaves), None)


def _list_stride_candidates(term: Term) -> list[Factor]:
    """In a term such as `layer * layer_stride`, with no index, any argument may be the stride."""
    constant, positions = term.factor
    if term.formula or not positions:
        return [term.factor]
    scaled = [Factor(constant, (position,)) for position in positions]
    return [term.factor, *scaled, *(Factor(1, (position,)) for position in positions), Factor(constant)]


@cache_per_kernel
def _find_loaded_indices(kernel_info: KernelInfo) -> list[_LoadedIndex]:
    offsets, indices = get_offsets(kernel_info), []
    parameters, find_load = kernel_info.module.kernel.get_body().args, functools.cache(_find_load)
    for site, terms in offsets.terms.items():
        assert isinstance(site.access, PointerAccess)
        op, type, increments = site.access.op, site.access.pointer.type, offsets.increments.get(site, [])
        if increments is None or not all(
            is_visible(parameters[n], op) for term in terms + increments for n in term.factor.positions
        ):
            continue
        loads = {term.factor: load for term in terms if (load := find_load(kernel_info, term))}
        lengths, loaded_factors = _find_lengths(kernel_info, site.access), set(loads)
        counted = [term for term in increments if term.loop and term.loop.get_body().args[0] in lengths]
        counted = [term for term in counted if not term.formula and term.factor not in loads]
        terms = terms + list(map(offsets.scale_by_iteration, counted))
        increments = [term for term in increments if term not in counted]
        for term in terms:
            if term.factor not in loads and (load := _find_bounding_load(kernel_info, term, lengths)):
                loads[term.factor] = load
        for factor, load in ((factor, load) for factor, load in loads.items() if factor.constant > 0):
            known = [term for term in terms if not term.formula or offsets.formulas.can_emit(term.formula, type, op)]
            other_terms = [term for term in terms if term not in known] + increments
            outer_terms = (term for term in terms + increments if term.factor != factor)
            if strides := list(dict.fromkeys(each for term in outer_terms for each in _list_stride_candidates(term))):
                indices.append(
                    _LoadedIndex(site, load, factor, known, other_terms, strides, factor not in loaded_factors)
                )
    return indices


@store_per_kernel
def _list_index_factors(kernel_info: KernelInfo) -> list[_IndexFactors]:
    results = []
    for index in _find_loaded_indices(kernel_info):
        terms = index.terms + index.other_terms
        constants = [
            term.factor.constant for term in terms if not (term.formula or term.factor.positions or index.is_length)
        ]
        factors = [term.factor for term in terms]
        results.append(
            _IndexFactors(index.site.index, index.factor, factors, len(index.terms), constants, index.outer_strides)
        )
    return results


def _select_dimension(index: _IndexFactors, launch_info: LaunchInfo) -> tuple[Factor, int] | None:
    """Return the stride at which the range of `index` ends in this launch, and the mask of the terms in that range.

    Return None if it is a flat index.
    """
    site = launch_info.kernel_info.sites[index.site_index]
    extent, arguments = launch_info.extents[site.origins[0]], launch_info.scalar_arguments
    if len(extent.shape) < 2:
        return None
    stride = index.factor.evaluate(arguments)
    outer_strides = [each for each in extent.strides if each > stride]
    if not outer_strides or stride <= 0 or not any(each == stride for each in extent.strides):
        return None
    candidates = [each for each in index.outer_strides if any(each.evaluate(arguments) == n for n in outer_strides)]
    for constant in index.constant_terms:  # It may be a constant index of an outer dimension, times its stride.
        multiples = [each for each in outer_strides if constant % each == 0]
        candidates += [Factor(int(max(multiples)))] if multiples else []
    if not candidates:
        return None
    outer = min(candidates, key=lambda each: each.evaluate(arguments))
    outer_stride, term_mask = outer.evaluate(arguments), 0
    # Another term in the same dimension may compensate for the index, as a base does for a negative displacement.
    for number, term_factor in enumerate(index.term_factors):
        factor = term_factor.evaluate(arguments)
        if term_factor != index.factor and (-stride < factor < stride or factor % outer_stride == 0):
            continue
        is_multiple = (
            term_factor.positions == index.factor.positions and term_factor.constant % index.factor.constant == 0
        )
        if number >= index.known_term_count or not (is_multiple and -outer_stride < factor < outer_stride):
            return None
        term_mask |= 1 << number
    return outer, term_mask


def _list_endpoints(pool: FormulaPool, terms: list[Term], access: PointerAccess) -> list[list[Term]]:
    """Return scalar terms whose sums are a lower and an upper bound of the sum of `terms`, if those are known."""
    shape, varying = access.pointer.type.shape, [term.formula for term in terms if term.formula and term.formula.dims]
    if not all(formula.is_monotonic for formula in varying):
        return []

    def evaluate_term(term: Term, is_upper: bool) -> Term:
        is_last = is_upper == (term.factor.constant > 0)
        indices = {dim: (size - 1) * is_last for dim, size in enumerate(shape)}
        return term._replace(formula=term.formula and pool.replace_indices(term.formula, indices))

    endpoints = [[evaluate_term(term, is_upper) for term in terms] for is_upper in (False, True)[: 1 + bool(varying)]]
    return endpoints if all(pool.can_emit(term.formula, I1, access.op) for term in endpoints[0] if term.formula) else []


def _emit_carried_ranges(copy: ModuleCopy, terms: list[Term], op: Op) -> dict[Term, TileRange]:
    """Return the ranges of those positive `terms` whose index is a tensor that a loop around `op` advances."""
    ranges = {}
    for term in terms:
        if term.factor.constant > 0 and term.formula and isinstance(element := term.formula.detail, Element):
            is_carried = element.value.type.shape and not element.value.producer and is_visible(element.value, op)
            if is_carried and (tile_range := copy.tile_ranges.emit_range(copy.get_value(element.value))):
                ranges[term] = tile_range
    return ranges


class IndexRangeCheck:
    """The detail of a selection is the number of its `_LoadedIndex`, its mask of terms and its outer stride."""

    def select_ops(self, launch_info: LaunchInfo) -> Iterator[Selection]:
        for number, index in enumerate(_list_index_factors(launch_info.kernel_info)):
            if dimension := _select_dimension(index, launch_info):
                outer, term_mask = dimension
                op = launch_info.kernel_info.sites[index.site_index].access.op
                yield Selection(op, (number, term_mask, outer.constant, *outer.positions))

    def emit_conditions(self, selection: Selection, copy: ModuleCopy) -> Iterator[ValueTest]:
        number, term_mask, outer_constant, *outer_positions = selection.detail
        index = _find_loaded_indices(copy.kernel_info)[number]
        access, parameters = index.site.access, copy.kernel_info.module.kernel.get_body().args
        assert isinstance(access, PointerAccess)

        terms = [term for n, term in enumerate(index.terms) if term_mask >> n & 1]
        ranges_by_term = _emit_carried_ranges(copy, terms, selection.op)
        builder = Builder(copy.get_op(selection.op))

        def emit_factor(factor: Factor) -> Value:
            arguments = (builder.cast("arith.extsi", copy.get_value(parameters[n]), I64) for n in factor.positions)
            return functools.reduce(
                functools.partial(builder.arith, "muli"), arguments, builder.constant(factor.constant, I64)
            )

        def emit_index(type: Type, terms: Sequence[Term] = terms) -> Value:
            emitter = FormulaEmitter(get_offsets(copy.kernel_info).formulas, copy, builder, type, selection.op)
            multipliers = [(term.formula, term.factor.constant // index.factor.constant) for term in terms]
            total = builder.constant(sum(n for formula, n in multipliers if not formula), type.with_element(I64))
            for formula, multiplier in multipliers:
                if formula:
                    addend = builder.cast("arith.extsi", emitter.emit_formula(formula), I64)
                    total = builder.arith("addi", total, builder.arith("muli", addend, multiplier))
            return total

        size = builder.arith(
            "divsi", emit_factor(Factor(outer_constant, tuple(outer_positions))), emit_factor(index.factor)
        )
        pool = get_offsets(copy.kernel_info).formulas
        # One test of the tile's least and greatest index skips that of each element.
        if endpoints := _list_endpoints(pool, [term for term in terms if term not in ranges_by_term], access):
            low, high, gates = emit_index(I1, endpoints[0]), emit_index(I1, endpoints[-1]), list[Value]()
            for term in filter(ranges_by_term.__contains__, terms):
                base, span, conditions = extend_range(builder, ranges_by_term[term])
                multiplier = term.factor.constant // index.factor.constant
                low = builder.arith("addi", low, builder.arith("muli", base, multiplier))
                high = builder.arith(
                    "addi", high, builder.arith("muli", builder.arith("addi", base, span or 0), multiplier)
                )
                gates += (builder.arith("xori", condition, 1) for condition in conditions)
            gates += (builder.compare("uge", each, size) for each in (low, high))
            may_fail = functools.reduce(functools.partial(builder.arith, "ori"), gates)
            emitter = FormulaEmitter(pool, copy, builder, I1, selection.op)
            for literal in pool.get_conjuncts(Element.from_value(access.mask)) if access.mask else ():
                if not literal.formula.dims and pool.can_emit(literal.formula, I1, selection.op):
                    may_fail = builder.arith("andi", may_fail, emitter.emit_literal(literal))
            builder = builder.emit_if(may_fail)
        value = emit_index(access.pointer.type)
        operands = [value, size, copy.get_value(access.pointer)]
        is_outside = builder.compare("uge", value, size)
        # A loaded multiple of the size, plus a range over the whole dimension, is the flat offset of a row.
        ranges = [term for term in terms if term.formula and term.formula.dims and term.formula.is_index_arithmetic]
        if ranges := [term for term in ranges if not (index.is_length or _find_load(copy.kernel_info, term))]:
            length = max(term.element.value.type.element_count for term in ranges if term.element)
            bases = [term for term in terms if term not in ranges]
            base_type = access.pointer.type if any(term.formula.dims for term in bases if term.formula) else I1
            base = emit_index(base_type, bases)
            is_inside_row = builder.compare("ne", builder.arith("remsi", base, size), 0)
            is_index = builder.arith("ori", is_inside_row, builder.compare("sgt", size, length))
            is_outside = builder.arith("andi", is_outside, is_index)
        mask = emit_used_mask(builder, copy, index.site.index, access.mask and copy.get_value(access.mask))
        yield ValueTest(0, builder, is_outside, operands, mask)

    def diagnose_violation(
        self, launch_info: LaunchInfo, selection: Selection, rule: int, violation: Violation
    ) -> Finding | None:
        index = _find_loaded_indices(launch_info.kernel_info)[selection.detail[0]]
        value, size, address = map(int, Snapshot.from_violation(violation).unpack_values([I64] * 3))
        position, action = index.site.origins[0], str(index.site.access.kind)
        if not (extent := launch_info.extents[position]).contains(address, 1):
            return None  # It is reported as `out-of-bounds`.
        access = launch_info.describe_access(selection.op, action, violation.program, position, address)
        load = describe_op(launch_info, index.load, violation.program)
        source = "bounded by a length from" if index.is_length else "from"
        message = (
            f"the index {value}, {source} {load.argument or 'memory'}, is outside its dimension of size {size} in "
            f"{access.argument}, which has shape {list(extent.shape)}, so the {action} reaches other elements"
        )
        kernel_name = launch_info.kernel_info.kernel.name
        return Finding(
            Kind.INDEX_OUT_OF_RANGE, Severity.WARNING, kernel_name, message, (load, access), violation.occurrence_count
        )
