"""Predicts from a small launch the tensor size at which each 32-bit offset will wrap."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.integer.elements import Element
from tritonkit.compiler.analysis.integer.intervals import UnreachableError
from tritonkit.compiler.analysis.memory_accesses import PointerAccess
from tritonkit.compiler.compat.kernel import Grid
from tritonkit.compiler.gsan.kernel_info import KernelInfo
from tritonkit.compiler.gsan.overflow.sites import (
    WRAP_PERIOD,
    OffsetIntervals,
    find_address_arithmetic,
    is_slice_boundary,
)
from tritonkit.compiler.ir.nodes import Block, Op, Value
from tritonkit.compiler.ir.types import I32, I64

_MAX_SPAN_RATIO = 4  # The maximum ratio of a tensor's element count to an offset that is said to span it.
_MAX_SIZE_RATIO = 8  # The maximum ratio of the launch's largest tensor to a tensor that gets predictions.


class Prediction(NamedTuple):
    element_count: float  # The size of the argument at which the offset wraps.
    op: Op
    argument: int  # The position of the tensor argument.


def _find_growth_sources(flow: Flow, value: Value) -> Iterator[str]:
    """Yield a name for each dependency of `value` that grows with the problem size."""
    for source in flow.find_data_dependencies([value]):
        if isinstance(source.owner, Block):
            yield "argument"
        elif source.owner.name in ("tt.get_program_id", "tt.get_num_programs", "tt.load"):
            yield source.owner.name


def _is_wide_product(op: Op | None) -> bool:
    return bool(op and op.name == "arith.muli" and op.result.type.element == I64)


def _is_offset_boundary(op: Op) -> bool:
    """Return whether the search for offsets stops at `op`: a slice boundary, or a 64-bit product with a block size.

    The other operand of such a product is a block index, which in a tiny tensor can be mistaken for an offset.
    """
    return is_slice_boundary(op) or (
        _is_wide_product(op) and any((operand.constant or 0) > _MAX_SPAN_RATIO for operand in op.operands)
    )


def _get_wide_stride(offsets: OffsetIntervals, flow: Flow, pointer: Value, value: Value) -> int:
    """Return the largest stride by which 64-bit arithmetic that does not depend on `value` advances `pointer`."""
    strides = [0]
    for op in (dependency.producer for dependency in flow.find_data_dependencies([pointer], is_slice_boundary)):
        if op and _is_wide_product(op) and value not in flow.find_data_dependencies(op.operands):
            try:
                intervals = [offsets.get_interval(Element.from_value(operand)) for operand in op.operands]
            except UnreachableError:
                continue
            strides += [low for low, high in intervals if low == high]
    return max(strides)


def _get_max_offset(offsets: OffsetIntervals, flow: Flow, value: Value, element_count: int) -> int:
    """Return the maximum of the offset `value` if it grows with the problem size, or else 0."""
    assert value.producer
    growth_sources, interval = set(_find_growth_sources(flow, value)), offsets.get_unwrapped_interval(value)
    if interval is None and "tt.load" in growth_sources and value.producer.name == "arith.muli":
        return element_count - 1  # A loaded index times a stride can address any row.
    return interval[1] if growth_sources and interval else 0


def predict_overflows(
    kernel_info: KernelInfo, scalar_arguments: tuple[int, ...], grid: Grid, element_counts: Mapping[int, int]
) -> list[Prediction]:
    """Return one prediction for each offset expression that spans a large tensor, at the first op that does.

    `element_counts` has the size of each tensor argument, by position.
    """
    flow, offsets = kernel_info.flow, OffsetIntervals(kernel_info.flow, scalar_arguments, grid)
    sites = [
        (element_counts[site.origins[0]], site.origins[0], site.access.pointer)
        for site in kernel_info.sites
        if isinstance(site.access, PointerAccess) and len(site.origins) == 1 and not site.has_unknown_provenance
    ]
    visited, max_element_count = set[Value](), max(element_counts.values(), default=0)
    predictions: dict[Value, Prediction] = {}
    for element_count, position, pointer in sorted(sites, key=lambda site: -site[0]):
        if not 0 < max_element_count <= _MAX_SIZE_RATIO * element_count < _MAX_SIZE_RATIO * WRAP_PERIOD // 2:
            continue
        # An expression is attributed to the largest tensor that it indexes.
        values = [
            each for each in find_address_arithmetic(flow, pointer, _is_offset_boundary) if each.type.element == I32
        ]
        for value in (value for value in values if value not in visited):
            assert value.producer
            max_offset = _get_max_offset(offsets, flow, value, element_count)
            if not element_count <= _MAX_SPAN_RATIO * max_offset < _MAX_SPAN_RATIO * WRAP_PERIOD // 2:
                continue
            # An inner offset stays within one stride of a 64-bit outer dimension, rounded up to whole blocks.
            if max_offset < 2 * _get_wide_stride(offsets, flow, pointer, value):
                continue
            overflow_count = WRAP_PERIOD / 2 * max(element_count // (max_offset + 1), 1)
            inputs = flow.find_data_dependencies([value])
            first_value = next((earlier for earlier in predictions if earlier in inputs), value)
            prediction = predictions.setdefault(first_value, Prediction(overflow_count, value.producer, position))
            if prediction.argument == position:
                predictions[first_value] = prediction._replace(
                    element_count=min(prediction.element_count, overflow_count)
                )
        visited.update(values)
    return list(predictions.values())
