"""Reports `layout-mismatch`: one offset addresses tensors of the same shape whose strides differ.

The host decides this from the strides. The report still comes from the device, so it appears only if the access runs,
and also when a CUDA graph is replayed.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from tritonkit.compiler.analysis.dataflow import find_reachable
from tritonkit.compiler.findings.records import Finding, Kind, Severity
from tritonkit.compiler.gsan.checks.interface import ModuleCopy, Selection, ValueTest
from tritonkit.compiler.gsan.checks.values.descriptions import describe_op
from tritonkit.compiler.gsan.checks.values.float_flow import is_elementwise
from tritonkit.compiler.gsan.checks.values.offsets import Factor, get_offsets
from tritonkit.compiler.gsan.kernel_info import KernelInfo
from tritonkit.compiler.gsan.stored_analyses import store_per_kernel
from tritonkit.compiler.gsan.violations import Violation
from tritonkit.compiler.ir.builder import Builder
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import Trait
from tritonkit.compiler.ir.types import I1
from tritonkit.compiler.runtime.tensor_extents import Extent

if TYPE_CHECKING:
    from tritonkit.compiler.gsan.launch_info import LaunchInfo

_ONE_TO_ONE_OPS = ("tt.scan", "tt.reshape", "tt.elementwise_inline_asm")


class _SharedIndex(NamedTuple):
    """An index in the offsets of two sites. Its coefficient in each is the sum of some factors."""

    factors: tuple[list[Factor], list[Factor]]
    is_range: bool  # Whether it is a `tl.arange`.


class _SitePair(NamedTuple):
    """Two sites of different arguments, whose elements are combined one to one. It refers to no IR."""

    site_indices: tuple[int, int]
    indices: list[_SharedIndex]


def _find_combining_ops(kernel_info: KernelInfo, access: Op) -> set[Op]:
    """Return `access` and the ops that its elements reach without being replicated, reduced or reordered."""
    flow, pipelines = kernel_info.flow, get_offsets(kernel_info).formulas.pipelines

    def get_successors(value: Value) -> Iterator[Value]:
        for op in flow.users.get(value, ()):
            if op.has_trait(Trait.CONTAINER):
                owner = op.parent.parent if op.parent and not op.regions else op
                arguments = (argument for region in owner.regions for block in region for argument in block.args)
                yield from (each for each in (*arguments, *owner.results) if value in flow.get_sources(each))
            elif op.has_trait(Trait.LAYOUT_ONLY, Trait.BITCAST) or op.name in _ONE_TO_ONE_OPS or is_elementwise(op):
                yield from op.results

    readers = pipelines.find_readers(access) if access in pipelines.delays else [access] * access.has_trait(Trait.LOAD)
    values = find_reachable((reader.result for reader in readers), get_successors)
    users = (op for value in values for op in flow.users.get(value, ()))
    return {access, *(op for op in users if not (op.regions or op.has_trait(Trait.CONTAINER)))}


@store_per_kernel
def _find_site_pairs(kernel_info: KernelInfo) -> list[_SitePair]:
    """Return one pair of sites for each pair of arguments whose offsets have the same indices."""
    if kernel_info.kernel.is_from_inductor:  # It folds views into its offsets, so shapes do not tell what it computes.
        return []
    sites_by_indices = defaultdict(list)
    for site, terms in get_offsets(kernel_info).terms.items():
        factors = defaultdict(list)
        for term in terms:
            if term.formula:  # A constant term is ignored, because a pipelined load runs ahead of its store.
                factors[term.formula].append(term.factor)
        if factors:
            sites_by_indices[frozenset(factors)].append((site, factors))
    find_combining_ops = functools.cache(lambda site: _find_combining_ops(kernel_info, site.access.op))
    pairs: dict[frozenset[int], _SitePair] = {}
    for sites in sites_by_indices.values():
        for (first, factors), (second, other_factors) in itertools.combinations(sites, 2):
            if first.origins == second.origins or (key := frozenset(first.origins + second.origins)) in pairs:
                continue
            if not find_combining_ops(first).isdisjoint(find_combining_ops(second)):
                indices = [_SharedIndex((factors[each], other_factors[each]), each.is_index) for each in factors]
                pairs[key] = _SitePair((first.index, second.index), indices)
    return list(pairs.values())


def _is_dense(extent: Extent) -> bool:
    """Return whether the elements fill the span exactly. A flat offset into any other view is out of bounds."""
    span = 1
    for stride, size in sorted(zip(extent.strides, extent.shape, strict=True)):
        if size != 1 and stride != span:
            return False
        span *= size
    return True


def _have_different_layouts(first: Extent, second: Extent) -> bool:
    if len(first.shape) < 2 or first.strides == second.strides or first.shape != second.shape:
        return False
    dims = zip(first.shape, first.strides, second.strides, strict=True)
    return any(size > 1 and left != right for size, left, right in dims) and _is_dense(first) and _is_dense(second)


def _find_dimension(extent: Extent, stride: int) -> int | None:
    return next((dim for dim, size in enumerate(extent.shape) if size > 1 and extent.strides[dim] == stride), None)


def _may_transpose(launch_info: LaunchInfo, first: Extent, second: Extent) -> bool:
    """Return whether the tensors are square, and the launch passes the strides of each.

    A kernel that transposes such a tensor by swapping its indices computes equal offsets for both.
    """
    if sorted(first.strides) != sorted(second.strides):
        return False
    source, rank = launch_info.kernel_info.kernel.compiled.src, len(first.strides)
    values = dict(zip(launch_info.parameter_names, launch_info.scalar_arguments, strict=True))
    constants = getattr(source, "constants", {})
    arguments = [constants.get((index,), values.get(name)) for index, name in enumerate(source.signature)]
    starts = (
        [index for index in range(len(arguments)) if tuple(arguments[index : index + rank]) == extent.strides]
        for extent in (first, second)
    )
    return any(abs(left - right) >= rank for left, right in itertools.product(*starts))


def _is_mismatch(launch_info: LaunchInfo, pair: _SitePair, first: Extent, second: Extent) -> bool:
    """Return whether the offsets are equal, or one range steps along different dimensions by the same stride."""
    if not _have_different_layouts(first, second):
        return False
    if all(sorted(index.factors[0]) == sorted(index.factors[1]) for index in pair.indices):
        return True
    coefficients = [
        [sum(factor.evaluate(launch_info.scalar_arguments) for factor in factors) for factors in index.factors]
        for index in pair.indices
    ]
    range_dims = (
        (_find_dimension(first, left), _find_dimension(second, right))
        for index, (left, right) in zip(pair.indices, coefficients, strict=True)
        if index.is_range and left == right
    )
    is_mismatch = all(left == right for left, right in coefficients) or any(
        None not in dims and dims[0] != dims[1] for dims in range_dims
    )
    return is_mismatch and not _may_transpose(launch_info, first, second)


class LayoutCheck:
    """The detail of a selection is the indices of its two sites."""

    def select_ops(self, launch_info: LaunchInfo) -> Iterator[Selection]:
        mismatched_positions: set[int] = set()
        for pair in _find_site_pairs(launch_info.kernel_info):
            sites = [launch_info.kernel_info.sites[index] for index in pair.site_indices]
            positions = [site.origins[0] for site in sites]
            first, second = (launch_info.extents[position] for position in positions)
            # With three tensors, the one that differs is in two pairs.
            if mismatched_positions.isdisjoint(positions) and _is_mismatch(launch_info, pair, first, second):
                mismatched_positions.update(positions)
                yield Selection(sites[1].access.op, pair.site_indices)

    def emit_conditions(self, selection: Selection, copy: ModuleCopy) -> Iterator[ValueTest]:
        builder = Builder(copy.get_op(selection.op))
        yield ValueTest(0, builder, builder.constant(1, I1))

    def diagnose_violation(
        self, launch_info: LaunchInfo, selection: Selection, rule: int, violation: Violation
    ) -> Finding:
        sites = [launch_info.kernel_info.sites[index] for index in selection.detail]
        accesses = tuple(describe_op(launch_info, site.access.op, violation.program) for site in sites)
        first, second = (launch_info.extents[site.origins[0]] for site in sites)
        message = (
            f"one offset addresses {accesses[0].argument} and {accesses[1].argument}, which both have shape "
            f"{list(first.shape)}, but strides {list(first.strides)} and {list(second.strides)}: use each tensor's "
            "strides, or call .contiguous()"
        )
        kernel_name = launch_info.kernel_info.kernel.name
        return Finding(
            Kind.LAYOUT_MISMATCH, Severity.WARNING, kernel_name, message, accesses, violation.occurrence_count
        )
