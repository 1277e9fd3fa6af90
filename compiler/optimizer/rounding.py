"""Verifies in machine code that a variant contracts the same floating-point ops as the plain kernel.

Contraction cannot be predicted from the IR: it depends on layout conversions, on LLVM's vectorizer and on ptxas. So
each instruction is attributed to its op by a label, and the two listings are compared op by op.
"""

import enum
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Set
from typing import NamedTuple

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.ir.nodes import Module, Op
from tritonkit.compiler.isa.costs import Costs
from tritonkit.compiler.optimizer.evaluation_order import REDUCTIONS
from tritonkit.compiler.optimizer.fma_contraction import find_defining_ops, is_float, may_be_product
from tritonkit.compiler.optimizer.labels import get_label


class Arithmetic(enum.Enum):
    """A kind of floating-point instruction. The value matches its names in SASS and AMDGCN; the first match applies."""

    CONVERSION = r"v_cvt_(pk_)?f16_f32|HADD2\.F32"
    NARROWING_FMA = r"v_(fma|mad)_mix(lo|hi)"  # Includes the conversion of its result.
    HALF_FMA = r"HFMA2|v_(fma|mad)_mix|v_(pk_)?(fma|mad|mac)\w*_b?f16|v_dot2"  # Also used as a plain sum or product.
    FMA = r"[FD]FMA|v_(pk_|dual_)?(fma|mad|mac)\w*_f(32|64)"
    SUM = r"[FHD]ADD|v_(pk_|dual_)?(add|sub|subrev)_b?f\d"
    PRODUCT = r"[FHD]MUL|v_(pk_|dual_)?mul_b?f\d"
    DIVISION = r"v_div_fixup"  # The last instruction of a division, which therefore does not end in a product.
    APPROXIMATION = r"MUFU|v_(exp|log|rcp|rsq|sqrt|sin|cos)_f\d"


Profile = dict[int, Counter[Arithmetic]]
"""The number of scalar operations of each kind, by label. Those without one are under 0."""

_PACKED = re.compile(r"v_pk_|v_cvt_pk_|[FH](ADD|MUL|FMA)2")
_EXPANDED_OPS = re.compile(r"math\.(?!absf|fma|floor|ceil)\w+|arith\.(div|rem)f|tt\.(extern_|precise_|elementwise_)\w+")
_FMA_OPS = re.compile(r"arith\.(add|sub)f|math\.fma|tt\.(dot\w*|reduce|scan|fp_to_fp)")
_FUSED = {Arithmetic.FMA, Arithmetic.HALF_FMA, Arithmetic.NARROWING_FMA}


def compute_profile(labeled_costs: Costs) -> Profile:
    profile: Profile = defaultdict(Counter)
    for instruction, count in Counter(labeled_costs.instructions).items():
        kind = next((kind for kind in Arithmetic if re.match(kind.value, instruction.name)), None)
        if kind:
            profile[instruction.line.line if instruction.line else 0][kind] += count * (
                2 if _PACKED.match(instruction.name) else 1
            )
    return profile


def _get_kinds(profile: Profile, labels: tuple[int, ...]) -> set[Arithmetic]:
    return {kind for label in labels for kind in profile[label]} - {Arithmetic.CONVERSION}


class _Totals(NamedTuple):
    """The instructions of all labels except `excluded_labels`. ptxas may attribute an instruction to a nearby op."""

    excluded_labels: frozenset[int] = frozenset()

    def are_equal(self, plain: Profile, variant: Profile) -> bool:
        """Return whether the listings have equal counts. Each contraction turns a sum into an FMA."""
        kinds = (*_FUSED, Arithmetic.SUM, Arithmetic.APPROXIMATION)
        plain_counts, variant_counts = (
            [sum(counts[kind] for label, counts in each.items() if label not in self.excluded_labels) for kind in kinds]
            for each in (plain, variant)
        )
        return plain_counts == variant_counts and any(plain_counts)


class _Sum(NamedTuple):
    """An addition of which an operand may be a product."""

    op: Op
    labels: tuple[int, ...]
    product_count: int
    sources: tuple[int, ...]  # The labels that define those operands.
    multiplications: list[tuple[int, ...]]  # The labels that define each operand that is always an `arith.mulf`.
    scalar_totals: _Totals | None = None  # Set if this sum is scalar.

    def is_preserved(self, plain: Profile, variant: Profile) -> bool:
        """Return whether no element is contracted in either listing, or all are, with the same operand."""
        if self.sources and all(
            Arithmetic.DIVISION in each[label] for each in (plain, variant) for label in self.sources
        ):
            return True
        kinds = [_get_kinds(profile, self.labels) for profile in (plain, variant)]
        if not (kinds[0] and kinds[1]):
            return bool(self.product_count == 1 and self.scalar_totals and self.scalar_totals.are_equal(plain, variant))
        if kinds[0] != kinds[1]:
            # An FMA of another op was attributed to this one, if no sum is missing here or in total.
            sum_counts = {sum(each[label][Arithmetic.SUM] for label in self.labels) for each in (plain, variant)}
            return {Arithmetic.SUM} in kinds and len(sum_counts) == 1 and _Totals().are_equal(plain, variant)
        if kinds[0] == {Arithmetic.SUM} or (kinds[0] == {Arithmetic.FMA} and self.product_count == 1):
            return True
        # A multiplication without an instruction of its own is contracted into all of its users.
        return kinds[0] <= _FUSED and any(
            not _get_kinds(plain, labels) and not _get_kinds(variant, labels) for labels in self.multiplications
        )


class _Narrowing(NamedTuple):
    """A conversion to half precision, which AMD GPUs can fuse with the op that computes its operand."""

    op: Op
    label: int

    def is_preserved(self, plain: Profile, variant: Profile) -> bool:
        kinds = {*plain[self.label], *variant[self.label]}
        return Arithmetic.NARROWING_FMA not in kinds or (
            len(kinds) == 1 and bool(plain[self.label] and variant[self.label])
        )


class _Expansion(NamedTuple):
    """An op, such as a division, that expands to several instructions, which may be contracted with each other."""

    op: Op
    label: int
    totals: _Totals

    def is_preserved(self, plain: Profile, variant: Profile) -> bool:
        def get_proportions(profile: Profile) -> list[int]:
            counts = [profile[self.label][kind] for kind in (*_FUSED, Arithmetic.SUM)]
            is_approximate = Arithmetic.APPROXIMATION in profile[self.label]  # Unless it was folded to a constant.
            return [is_approximate, *(count // (math.gcd(*counts) or 1) for count in counts)]

        return get_proportions(plain) == get_proportions(variant) or self.totals.are_equal(plain, variant)


class _Attribution(NamedTuple):
    """The requirement that each FMA belongs to an op that can have one.

    An instruction may lose its label, and a sum that is partly contracted could then appear not to be. That is
    tolerated in one listing, if the other confirms the total.
    """

    op: Op  # A sum that this would affect.
    labels: frozenset[int]
    totals: tuple[_Totals, ...]

    def is_preserved(self, plain: Profile, variant: Profile) -> bool:
        are_attributed = [
            all(label in self.labels for label, counts in each.items() if Arithmetic.FMA in counts)
            for each in (plain, variant)
        ]
        return all(are_attributed) or (
            any(are_attributed) and any(each.are_equal(plain, variant) for each in self.totals)
        )


RoundingSite = _Sum | _Narrowing | _Expansion | _Attribution


def is_site_preserved(site: RoundingSite, plain: Profile, variant: Profile, verified_labels: Set[int]) -> bool:
    """Return whether `site` rounds alike in both listings, given that the ops with `verified_labels` do."""
    if isinstance(site, _Attribution):  # LLVM's vectorizer may attribute an FMA to its product.
        site = site._replace(labels=site.labels | verified_labels)
    return (isinstance(site, _Sum) and verified_labels >= {*site.labels}) or site.is_preserved(plain, variant)


def _get_outermost_op(op: Op) -> Op:
    """Return the reduction, scan or map whose body contains `op`, or else `op`."""
    return next((each for each in op.iter_ancestors() if each.name in (*REDUCTIONS, "tt.map_elementwise")), op)


def _can_have_fma(op: Op) -> bool:
    return bool(_FMA_OPS.fullmatch(op.name) or _EXPANDED_OPS.fullmatch(op.name))


def _is_tensor_arithmetic(op: Op) -> bool:
    is_arithmetic = _can_have_fma(op) or op.name in ("arith.mulf", "arith.extf", "arith.truncf")
    return is_arithmetic and any(value.type.shape for value in _get_outermost_op(op).operands)


def _is_narrowing(op: Op) -> bool:
    return op.name == "arith.truncf" and op.result.type.element.text == "f16"


def _find_sensitive_ops(module: Module, scalar_totals: _Totals) -> Iterator[RoundingSite]:
    flow = Flow(module)

    def get_labels(*ops: Op) -> tuple[int, ...]:
        return tuple(label for op in ops if (label := get_label(module, op)))

    for op in (op for op in module.top.walk() if any(map(is_float, op.results))):
        parent = _get_outermost_op(op)
        if op.name in ("arith.addf", "arith.subf") and parent.name in REDUCTIONS:
            is_product_free = not any(may_be_product(flow, value) for value in parent.operands) and all(
                inner.name in ("arith.addf", "arith.subf") for inner in parent.get_body().ops[:-1]
            )
            if not is_product_free:
                yield _Sum(op, get_labels(op, parent), 2, (), [])
        elif op.name in ("arith.addf", "arith.subf"):
            products = [list(find_defining_ops(flow, value)) for value in op.operands if may_be_product(flow, value)]
            multiplications = [get_labels(*ops) for ops in products if all(each.name == "arith.mulf" for each in ops)]
            if products or parent.name == "tt.map_elementwise":
                sources = get_labels(*(each for ops in products for each in ops))
                conversions = filter(_is_narrowing, flow.users[op.result])  # They may absorb the sum.
                totals = None if _is_tensor_arithmetic(op) else scalar_totals
                yield _Sum(op, get_labels(op, *conversions), len(products) or 2, sources, multiplications, totals)
        elif _is_narrowing(op):
            if not all("dot" in source.name for source in find_defining_ops(flow, op.operands[0])):
                yield from (_Narrowing(op, label) for label in get_labels(op))
        elif _EXPANDED_OPS.fullmatch(op.name):
            totals = _Totals() if _is_tensor_arithmetic(op) else scalar_totals
            yield from (_Expansion(op, label, totals) for label in get_labels(op))


def find_rounding_sites(module: Module) -> list[RoundingSite]:
    """Return the ops of the labeled TTIR `module` whose result depends on what the backend contracts."""

    def collect_labels(predicate: Callable[[Op], bool]) -> frozenset[int]:
        return frozenset(filter(None, (get_label(module, op) for op in module.top.walk() if predicate(op))))

    scalar_totals = _Totals(collect_labels(_is_tensor_arithmetic))
    sites = list(_find_sensitive_ops(module, scalar_totals))
    if first_sum := next((site.op for site in sites if isinstance(site, _Sum)), None):
        sites.append(_Attribution(first_sum, collect_labels(_can_have_fma), (_Totals(), scalar_totals)))
    return sites
