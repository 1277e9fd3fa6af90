"""The executor's implementation of a `ValueTest`. It selects the same snapshots as `gpu/probes/snapshot.py`."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tritonkit.compiler.executor.machine import Program
from tritonkit.compiler.executor.registry import CallKind, Function, implements
from tritonkit.compiler.executor.values import Array, to_bits
from tritonkit.compiler.gsan import snapshots
from tritonkit.compiler.gsan.checks.interface import ValueTest
from tritonkit.compiler.gsan.snapshots import FLOAT_FORMATS, OWN_TEST, RANKS_PER_CAUSE, Cause, NanPolicy, Tracing
from tritonkit.compiler.gsan.violations import Violation, ViolationKind
from tritonkit.compiler.ir.nodes import Op

TEST_VALUES_OP = "gsan.test_values"
_tracings = weakref.WeakKeyDictionary[Op, Tracing]()


class _Slot(NamedTuple):
    words: list[int]
    links: int


type SnapshotTable = dict[tuple[int, int, Cause], _Slot]  # Keyed by program, site index and cause.


class _FaultyElements(NamedTuple):
    """One entry for each element that needs a snapshot."""

    causes: Array
    nonfinite_operands: Array  # Masks of the NaN operands or, without any, of the infinite ones.
    operands: list[Array]


def emit_value_test(site_index: int, test: ValueTest) -> None:
    values = (test.tested, *test.operands, *filter(None, [test.mask]))
    operands = [test.builder.splat_like(value, test.tested) for value in values]
    op = test.builder.emit_op(
        TEST_VALUES_OP, operands, site=str(site_index), rule=str(int(test.rule)), operand_count=str(len(test.operands))
    )
    _tracings[op] = test.tracing


def _build_fault_finder(op: Op) -> Function:
    """Return a function that maps the tested value to the mask of its faulty elements."""
    element = op.operands[0].type.element
    if element.text not in FLOAT_FORMATS:
        return lambda tested: tested
    if element.bits >= 32:
        return lambda tested: ~np.isfinite(tested)
    exponent_bits = FLOAT_FORMATS[element.text].min_nonfinite
    return lambda tested: to_bits(tested) & exponent_bits == exponent_bits


def _classify_elements(tested: Any, float_operands: dict[int, Any], tracing: Tracing) -> tuple[Any, Any, Any]:
    """Return the cause of each faulty element, the mask of its non-finite operands, and whether it needs a snapshot."""
    nonfinite, nan_operands = np.zeros((2, len(tested)), np.int64)
    for index, operand in float_operands.items():
        nonfinite |= (~np.isfinite(operand)).astype(np.int64) << index
        nan_operands |= np.isnan(operand).astype(np.int64) << index
    is_nan = np.isnan(tested)
    has_nan_operand = is_nan & (nan_operands != 0)
    causes = np.select(
        [
            is_nan & (nonfinite == 0),
            nonfinite == 0,
            has_nan_operand,
            is_nan,
            nonfinite & tracing.recorded_operands != 0,
        ],
        [Cause.COMPUTED, Cause.COMPUTED_INFINITY, Cause.NAN_FROM_NAN, Cause.NAN_FROM_INFINITY, Cause.PROPAGATED],
        Cause.LINKED,
    )
    is_recorded = (causes != Cause.LINKED) | (nonfinite & tracing.linked_operands != 0)
    nonfinite = np.where(has_nan_operand, nan_operands, nonfinite)
    return causes, nonfinite, is_recorded & ~is_nan if tracing.nan_policy is NanPolicy.IGNORE else is_recorded


def build_element_finder(op: Op) -> Function:
    """Return a function from the operands of the test `op` to its `_FaultyElements`, or to None if there are none."""
    operand_count, tracing, find_faults = op.get_integer("operand_count"), _tracings[op], _build_fault_finder(op)
    is_float = [operand.type.element.text in FLOAT_FORMATS for operand in op.operands]

    def find_elements(tested: Any, *others: Any) -> _FaultyElements | None:
        if not np.count_nonzero(is_faulty := find_faults(tested)):
            return None
        is_faulty = is_faulty & others[-1] if len(others) > operand_count else is_faulty
        is_faulty, *values = np.broadcast_arrays(is_faulty, tested, *others[:operand_count])
        tested, *operands = (value[is_faulty] for value in values)
        if is_float[0]:
            float_operands = {index: operand for index, operand in enumerate(operands) if is_float[1 + index]}
            causes, nonfinite, is_recorded = _classify_elements(tested, float_operands, tracing)
        else:
            causes, nonfinite, is_recorded = np.zeros(len(tested), int), np.zeros(len(tested), int), tested
        if not is_recorded.any():
            return None
        return _FaultyElements(causes[is_recorded], nonfinite[is_recorded], [each[is_recorded] for each in operands])

    return find_elements


def _get_links(tracing: Tracing, operand_mask: int) -> int:
    masks = (tests for index, tests in enumerate(tracing.upstream_tests) if operand_mask >> index & 1)
    return functools.reduce(operator.or_, masks, 0)


def _search_snapshots(
    get_slot: Callable[[int, Cause], _Slot | None], cause: Cause, links: int, tracing: Tracing
) -> int:
    """Return the lowest rank among a reported snapshot, which has `cause` and `links`, and those that it links to."""
    rank = cause * RANKS_PER_CAUSE + OWN_TEST
    for causes in [snapshots.NAN_CAUSES] * (cause is Cause.NAN_FROM_NAN) + [snapshots.INFINITY_CAUSES]:
        visited = infinity_links = 0
        while pending := links & ~visited:
            visited |= 1 << (index := pending.bit_length() - 1)
            for upstream_cause in causes:
                if slot := get_slot(index, upstream_cause):
                    rank = min(rank, upstream_cause * RANKS_PER_CAUSE + index)
                    if upstream_cause is Cause.NAN_FROM_INFINITY:
                        infinity_links |= slot.links
                    else:
                        links |= slot.links
        links = visited & tracing.opaque_inputs if rank // RANKS_PER_CAUSE == Cause.NAN_FROM_NAN else infinity_links
    return rank


def _is_harmless(cause: Any, is_own: bool, operand_mask: Any, tracing: Tracing) -> Any:
    """Return whether a value is a constant or an infinite input, if a snapshot with `cause` explains it."""
    is_constant = (cause == Cause.NAN_FROM_NAN) & (tracing.nan_policy is NanPolicy.MAY_BE_CONSTANT)
    return is_constant | ((cause == Cause.PROPAGATED) & is_own & (operand_mask & tracing.suspect_operands == 0))


@implements(TEST_VALUES_OP, call_kind=CallKind.PROGRAM)
def _build_value_test(op: Op) -> Function:
    site_index, rule, tracing = op.get_integer("site"), op.get_integer("rule"), _tracings[op]
    find_elements = build_element_finder(op)

    def report_snapshot(observer: Any, program: int, cause: Cause, operand_mask: int) -> None:
        table: SnapshotTable = observer.snapshots

        def get_slot(index: int, cause: Cause) -> _Slot | None:
            return table.get((program, site_index if index == OWN_TEST else site_index - rule + index, cause))

        rank = _search_snapshots(get_slot, cause, _get_links(tracing, operand_mask), tracing)
        found_cause, index = divmod(rank, RANKS_PER_CAUSE)
        if _is_harmless(found_cause, index == OWN_TEST, operand_mask, tracing):
            del table[program, site_index, cause]  # A later element may have an origin.
        elif slot := get_slot(index, Cause(found_cause)):
            entries = (*slot.words[1:], snapshots.RANK.encode(rank))
            observer.add_violation(Violation(ViolationKind.CONDITION, site_index, program, slot.words[0], entries, 1))

    def test_values(program: Program, *values: Any) -> None:
        if not (elements := find_elements(*values)):
            return
        observer: Any = program.machine.observer
        causes, first_indices = np.unique(elements.causes, return_index=True)
        for cause, first in zip(map(Cause, causes.tolist()), first_indices, strict=True):
            if (key := (program.index, site_index, cause)) not in observer.snapshots:
                operand_mask = int(elements.nonfinite_operands[first])
                words = snapshots.pack_values([operand[first] for operand in elements.operands])
                links = _get_links(tracing, -1 if cause >= Cause.PROPAGATED else operand_mask)
                observer.snapshots[key] = _Slot(words, links)
                if tracing.is_reported:
                    report_snapshot(observer, program.index, cause, operand_mask)

    return test_values


def may_report(op: Op, elements: _FaultyElements, has_snapshots: bool) -> bool:
    """Return whether the test `op` may report `elements`. `has_snapshots` is whether any upstream test had some."""
    tracing = _tracings[op]
    is_harmless = _is_harmless(elements.causes, True, elements.nonfinite_operands, tracing)
    return tracing.is_reported and (has_snapshots or not is_harmless.all())


def is_upstream_test(op: Op) -> bool:
    return not _tracings[op].is_reported
