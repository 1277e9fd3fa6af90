"""Finds the integer arithmetic of 32 bits or fewer that feeds an address, and the op at which it wrapped.

A 32-bit wrap moves an address by a multiple of 2**32 elements. That leaves any smaller tensor, so the wrap is
recognized from the out-of-bounds address alone. The address is recomputed in 64 bits (see `widening.py`) only where a
wrap can go undetected: in larger tensors, from a pointer of unknown provenance, and after 8- or 16-bit arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.integer.elements import Element
from tritonkit.compiler.analysis.integer.intervals import Interval, IntervalAnalysis, UnreachableError, get_signed_range
from tritonkit.compiler.analysis.memory_accesses import PointerAccess
from tritonkit.compiler.compat.caching import cache_per_kernel
from tritonkit.compiler.compat.kernel import Grid
from tritonkit.compiler.gsan.kernel_info import KernelInfo
from tritonkit.compiler.ir.nodes import Op, Value
from tritonkit.compiler.ir.ops import SourceOp, Trait
from tritonkit.compiler.ir.types import I32
from tritonkit.compiler.runtime.tensor_extents import Extent

WRAP_PERIOD = 1 << 32
OVERFLOW_MARK = 1 << 60
"""Added to an address that differs from its widened value, so that it is outside every tensor."""

_WRAPPING_OPS = ("arith.addi", "arith.subi", "arith.muli", "arith.shli", "arith.trunci")
_OFFSET_PROPAGATING_OPS = ("tt.addptr", "arith.extsi", "arith.extui", "arith.divsi")
_MIN_OVERFLOW_DISTANCE = 1 << 24
"""An address closer to its tensor than this many bytes is not attributed to arithmetic that only may wrap."""


def is_slice_boundary(op: Op) -> bool:
    """Return whether the backward slice of an address stops at `op`.

    Hashes wrap by design, and always pass through a boundary op, such as `&`, `%` or a right shift, before an address.
    """
    if op.name == "arith.trunci" and is_narrow(op.result):
        return _is_bit_extraction(op)
    if op.has_trait(Trait.BITCAST):
        return not op.result.type.has_pointers
    is_view = op.has_trait(Trait.SHAPE_ONLY, Trait.LAYOUT_ONLY)
    return not is_view and op.name not in (*_WRAPPING_OPS, *_OFFSET_PROPAGATING_OPS)


def is_narrow(value: Value) -> bool:
    return value.type.element.bits < I32.bits


def _is_bit_extraction(truncation: Op) -> bool:
    """Return whether `truncation` extracts a field of a packed word or a hash, as opposed to narrowing an offset."""
    source = Element.from_value(SourceOp(truncation).source).value.producer
    if truncation.result.type.element.bits < 8:
        return True
    return not source or source.name not in ("tt.make_range", "tt.get_program_id", *_WRAPPING_OPS[:3])


def can_wrap(value: Value) -> bool:
    op = value.producer
    return bool(
        op and op.name in _WRAPPING_OPS and 8 <= value.type.element.bits <= I32.bits and not is_slice_boundary(op)
    )


@cache_per_kernel
def _get_program_order(flow: Flow) -> dict[Value, int]:
    return {op.result: index for index, op in enumerate(flow.module.top.walk()) if op.results}


@cache_per_kernel
def find_address_arithmetic(flow: Flow, pointer: Value, stop: Callable[[Op], bool] = is_slice_boundary) -> list[Value]:
    """Return the values of 32 bits or fewer that feed `pointer` and can wrap, in program order."""
    return sorted(
        filter(can_wrap, flow.find_data_dependencies([pointer], stop)), key=_get_program_order(flow).__getitem__
    )


class OffsetIntervals(IntervalAnalysis):
    """An interval analysis that tells a wrapping op from one with an unbounded operand."""

    def get_unwrapped_interval(self, value: Value) -> Interval | None:
        """Return the interval of `value` if its op did not wrap, or None if an operand is unbounded."""
        assert value.producer
        element = Element.from_value(value)
        try:
            if any(
                self.get_interval(operand) == get_signed_range(operand.value.type)
                for operand in element.get_operands(value.producer)
            ):
                return None
            return self.get_interval_before_wrap(element)
        except UnreachableError:
            return 0, 0


def find_overflowing_op(
    kernel_info: KernelInfo,
    access: PointerAccess,
    scalar_arguments: Sequence[int],
    grid: Grid,
    program_id: Grid,
    extent: Extent | None,
    address: int,
    is_widened: bool,
) -> Op | None:
    """Return the op whose wrap explains the out-of-bounds `address`, or None.

    `extent` is None for a pointer of unknown provenance. `is_widened` tells whether `address` may have `OVERFLOW_MARK`.
    """
    offsets = OffsetIntervals(kernel_info.flow, scalar_arguments, grid, program_id)
    unwrapped = {
        value: offsets.get_unwrapped_interval(value)
        for value in find_address_arithmetic(kernel_info.flow, access.pointer)
    }

    def exceeds_type(value: Value, interval: Interval) -> bool:
        low, high = get_signed_range(value.type)
        return not low <= min(interval) <= max(interval) <= high

    overflowing = [value for value, interval in unwrapped.items() if interval and exceeds_type(value, interval)]
    unbounded = sorted((value for value, interval in unwrapped.items() if not interval), key=lambda v: not is_narrow(v))
    if is_widened and OVERFLOW_MARK // 2 < address < OVERFLOW_MARK * 2:
        is_explained = True
    elif not extent:  # The pointer came from memory, so require an interval that exceeds its type.
        is_explained = bool(overflowing)
    else:
        span, distance = extent.end - extent.start, (address - extent.start + (1 << 63)) % (1 << 64) - (1 << 63)
        # The offset may have been in bytes rather than elements.
        period = WRAP_PERIOD * (access.element_type.itemsize if span > WRAP_PERIOD // 2 else 1)
        is_one_period_away = span < period and not 0 <= distance < span and distance % period < span
        is_explained = is_one_period_away or (
            bool(overflowing) and not -_MIN_OVERFLOW_DISTANCE < distance < span + _MIN_OVERFLOW_DISTANCE
        )
    candidates = overflowing or [value for value in unbounded if value.producer and value.producer.name != "arith.addi"]
    return next((value.producer for value in candidates or unbounded), None) if is_explained else None
