"""Moves elementwise arithmetic across value probes, so that fewer registers are live across them.

In straight-line code, ptxas computes each element just before its use. It moves nothing out of a basic block, and every
probe ends one. A mask that precedes a probe and is used after it would therefore hold one register for each element.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence

from tritonkit.compiler.ir.nodes import Block, Op, Value
from tritonkit.compiler.ir.ops import Trait

_MOVABLE_OPS = re.compile(r"(arith|math)\.(?!constant).*|tt\.(addptr|bitcast|ptr_to_int)")
_REGISTER_BITS = 32


def _count_bits(value: Value) -> int:
    """Return the size of `value` in registers. A predicate is saved in a register of its own."""
    return value.type.element_count * (_REGISTER_BITS if value.type.element.bits == 1 else value.type.element.bits)


def _is_replicated(value: Value) -> bool:
    op = value.producer
    return not value.type.shape or bool(op and (op.has_trait(Trait.BROADCAST) or op.name == "arith.constant"))


def _list_used_values(op: Op) -> list[Value]:
    return [operand for inner in op.walk() for operand in inner.operands]


def _find_sinkable_ops(ops: Iterable[Op]) -> set[Op]:
    """Return the tensor ops whose inputs take no more registers than their result."""
    sinkable_ops = set()
    inputs: dict[Value, set[Value]] = {}  # For a movable value, the tensors that are live if it is computed later.
    for op in ops:
        if _MOVABLE_OPS.fullmatch(op.name) and len(op.results) == 1 and op.result.type.shape:
            roots = {root for each in op.operands if not _is_replicated(each) for root in inputs.get(each, [each])}
            if sum(map(_count_bits, roots)) <= _count_bits(op.result):
                inputs[op.result] = roots
                sinkable_ops.add(op)
    return sinkable_ops


def _select_ops_before_probe(ops: Sequence[Op], sinkable_ops: Container[Op]) -> list[Op]:
    """Return `ops`, of which the last is a probe, without the `sinkable_ops` that only later ops use."""
    selected, used_values = [], set[Value]()
    for op in reversed(ops):
        if op not in sinkable_ops or op.result in used_values:
            selected.append(op)
            used_values.update(_list_used_values(op))
    return selected[::-1]


def _reorder_block(block: Block, probes: Container[Op]) -> None:
    """Sink ops past each probe, and hoist each narrowing conversion that is the only later use of an earlier tensor."""
    sinkable_ops, conversions = _find_sinkable_ops(block.ops), [op for op in block.ops if op.name == "arith.truncf"]
    later_use_counts = Counter(value for op in block.ops for value in _list_used_values(op))
    scheduled, pending = dict[Op, None](), list[Op]()

    def schedule_ops(ops: Iterable[Op]) -> None:
        for op in ops:
            scheduled[op] = None
            later_use_counts.subtract(_list_used_values(op))

    for op in block.ops:
        pending.append(op)
        if op in probes:
            schedule_ops(
                _select_ops_before_probe([each for each in pending if each not in scheduled], sinkable_ops)[:-1]
            )
            conversions = [each for each in conversions if each not in scheduled]
            sources = ((each, each.operands[0]) for each in conversions)
            hoisted = [
                each for each, source in sources if source.producer in scheduled and later_use_counts[source] == 1
            ]
            schedule_ops([*hoisted, op])
            pending = [each for each in pending if each not in scheduled]
    block.ops[:] = scheduled | dict.fromkeys(pending)


def shorten_live_ranges(probes: Iterable[Op]) -> None:
    """Reorder the blocks of the value probes `probes`."""
    probe_set = set(probes)
    for block in filter(None, {probe.parent for probe in probe_set}):
        _reorder_block(block, probe_set)
