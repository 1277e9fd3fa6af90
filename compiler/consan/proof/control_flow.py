"""Static facts about a sliced kernel's control flow, by position.

A position is an op that is about to run, or the first block of a loop whose condition is about to be tested.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from typing import NamedTuple

from tritonkit.compiler.analysis.dataflow import Flow, find_reachable
from tritonkit.compiler.consan.event_lowering import EVENT_PREFIX
from tritonkit.compiler.consan.slicing import PLACEHOLDER_OP, Slice, get_control_operands
from tritonkit.compiler.happens_before.vector_clock import Engine
from tritonkit.compiler.ir.builder import COMPARISONS
from tritonkit.compiler.ir.nodes import Block, Op, Value
from tritonkit.compiler.ir.ops import ForOp, Trait
from tritonkit.compiler.ir.types import I1, Kind

type Position = Op | Block

_MAX_PERIOD = 64
_SYNCHRONOUS_EVENTS = {EVENT_PREFIX + name for name in ("read", "write", "scratch", "view", "index")}


def _list_defined_values(ops: list[Op]) -> list[Value]:
    return [
        value
        for op in ops
        for value in (*op.results, *(arg for region in op.regions for block in region for arg in block.args))
    ]


def _list_free_values(ops: list[Op]) -> list[Value]:
    """Return the operands of `ops` that none of them defines."""
    defined_values = set(_list_defined_values(ops))
    return [value for op in ops for value in op.operands if value not in defined_values]


def _walk_blocks(blocks: list[Block]) -> list[Op]:
    return [nested_op for block in blocks for op in block.ops for nested_op in op.walk()]


def get_carried_values(loop: Op) -> list[Value]:
    return loop.get_body().args[loop.has_trait(Trait.FOR) :]


def find_increments(loop: Op) -> dict[Value, tuple[int, Value]]:
    """Return the sign and the loop-invariant magnitude of the step of each carried value that has a fixed step."""
    carried_values, yielded_values = get_carried_values(loop), loop.regions[-1][0].ops[-1].operands
    aliases = {value: value for value in carried_values}
    if loop.has_trait(Trait.WHILE):
        aliases |= zip(loop.get_body(1).args, loop.get_body().ops[-1].operands[1:], strict=True)
    inner_values, increments = set(_list_defined_values(list(loop.walk()))), {}
    for value, yielded in zip(carried_values, yielded_values, strict=True):
        op = yielded.producer
        if op and op.name in ("arith.addi", "arith.subi") and value.type.bits >= 32:
            previous, increment = op.operands
            if aliases.get(previous) is value and (increment not in inner_values or increment.constant is not None):
                increments[value] = 1 if op.name == "arith.addi" else -1, increment
    return increments


def find_wrapping_counters(loop: Op) -> dict[Value, Value]:
    """Return the loop-invariant last value of each carried value that counts from 0 to it, and then starts again.

    An example is the inner index of a flattened loop nest.
    """
    inner_values, last_values = set(_list_defined_values(list(loop.walk()))), {}
    columns = get_carried_values(loop), ForOp(loop).initial_values, loop.get_body().ops[-1].operands
    for value, initial, yielded in zip(*columns, strict=True):
        if initial.constant != 0 or not yielded.producer or yielded.producer.name != "arith.select":
            continue
        condition, restart, successor = yielded.producer.operands
        comparison, addition = condition.producer, successor.producer
        if not (comparison and addition and (comparison.name, addition.name) == ("arith.cmpi", "arith.addi")):
            continue
        (compared, last), (previous, increment) = comparison.operands, addition.operands
        is_counter = compared is previous is value and (restart.constant, increment.constant) == (0, 1)
        if is_counter and COMPARISONS[comparison.get_integer("predicate")] == "eq" and last not in inner_values:
            last_values[value] = last
    return last_values


def _is_idempotent(loop: Op, slice: Slice) -> bool:
    """Return whether every iteration of `loop` makes the same synchronous accesses, so that one stands for all."""

    def is_repeatable(op: Op) -> bool:
        if op.name in _SYNCHRONOUS_EVENTS:
            has_live_result = any(
                each in slice.live_values for each in op.results if each.type.kind is not Kind.MEMDESC
            )
            return op.get_string("engine") in ("", Engine.THREADS) and not has_live_result
        return op.name.startswith("arith.") or op.name in (PLACEHOLDER_OP, "scf.yield")

    if not loop.has_trait(Trait.FOR) or loop.get_flag("unsignedCmp"):
        return False
    body = loop.get_body()
    return slice.live_values.isdisjoint([*body.args, *loop.results]) and all(map(is_repeatable, body.ops))


def _get_use_period(flow: Flow, op: Op) -> int:
    """Return the period with which the results of `op` repeat as its nonnegative first operand grows, or 0."""
    constant = op.operands[-1].constant or 0
    if op.name == "arith.trunci" and op.result.type == I1:
        return 2
    if constant <= 0 or op.name not in ("arith.remsi", "arith.andi", "arith.divsi"):
        return 0
    if op.name == "arith.divsi":
        return constant * math.lcm(*(_get_use_period(flow, user) for user in flow.users[op.result]))
    return constant if op.name == "arith.remsi" else 1 << constant.bit_length()


class RingCounter(NamedTuple):
    """A carried value that only grows by constants, and whose uses depend only on its residue modulo `period`."""

    period: int
    sums: list[Value]  # The additions that compute it, which must not overflow.


def _find_ring_counter(flow: Flow, carried: Value, receivers: dict[Value, list[Value]]) -> RingCounter | None:
    def list_sums(value: Value) -> list[Value]:
        additions = (op for op in flow.users[value] if op.name == "arith.addi")
        return [op.result for op in additions if (op.operands[1].constant or 0) > 0]

    values = find_reachable([carried], lambda value: [*receivers.get(value, ()), *list_sums(value)])
    sums, period = [each for value in values for each in list_sums(value)], 1
    for value in values:
        for op in flow.users[value]:
            if value in get_control_operands(op) and not any(result in sums for result in op.results):
                period = math.lcm(period, _get_use_period(flow, op))
    return RingCounter(period, sums) if 1 < period <= _MAX_PERIOD and carried.type.bits >= 32 else None


def _find_split_loops(loops: list[Op]) -> dict[Op, Op]:
    """Map each `for` loop to the last of `loops` before it that stops where it starts, with the same step."""
    previous_parts: dict[Op, Op] = {}
    for first, second in itertools.combinations([loop for loop in loops if loop.has_trait(Trait.FOR)], 2):
        (_, stop, step), (start, _, next_step) = first.control_operands, second.control_operands
        is_adjacent = first.parent is second.parent and stop is start and (step.constant or 0) > 0
        if is_adjacent and step.constant == next_step.constant and not find_wrapping_counters(second):
            previous_parts = {loop: part for loop, part in previous_parts.items() if part is not first}
            previous_parts[second] = first
    return previous_parts


class ControlFlow:
    def __init__(self, slice: Slice) -> None:
        self._slice = slice
        ops = list(slice.module.kernel.walk())
        blocks = [block for op in ops for region in op.regions for block in region]
        self.next_ops = {op: following for block in blocks for op, following in itertools.pairwise(block.ops)}
        self.constants = {value: value.constant for op in ops for value in op.results if value.constant is not None}
        loops = [
            op
            for op in ops
            if op.has_trait(Trait.LOOP) and any(nested_op.name.startswith(EVENT_PREFIX) for nested_op in op.walk())
        ]
        self.idempotent_loops = {loop for loop in loops if _is_idempotent(loop, slice)}
        self.loop_depths = {
            loop: sum(outer.has_trait(Trait.LOOP) for outer in loop.iter_ancestors())
            for loop in loops
            if loop not in self.idempotent_loops
        }
        """The nesting depth of each other loop that has events."""
        self.previous_parts = _find_split_loops(list(self.loop_depths))
        """For each loop that starts at the index at which an earlier one stops, that earlier loop."""
        self.ring_counters = self._find_ring_counters()
        self.find_live_values = functools.cache(self._find_live_values)
        self.find_increments = functools.cache(find_increments)
        self.find_wrapping_counters = functools.cache(find_wrapping_counters)

    def _find_ring_counters(self) -> dict[Value, RingCounter]:
        flow, receivers = Flow(self._slice.module), defaultdict(list)
        for value in self._slice.live_values:
            for source in flow.get_sources(value):
                receivers[source].append(value)
        carried_values = (value for loop in self.loop_depths for value in get_carried_values(loop))
        return {value: counter for value in carried_values if (counter := _find_ring_counter(flow, value, receivers))}

    def get_first_part(self, loop: Op) -> Op:
        return self.get_first_part(self.previous_parts[loop]) if loop in self.previous_parts else loop

    def remove_split(self, part: Op) -> None:
        """Treat `part` and its next part as separate loops."""
        self.previous_parts = {loop: other for loop, other in self.previous_parts.items() if other is not part}
        self.find_live_values.cache_clear()

    def list_interposed_loops(self) -> list[Op]:
        """Return the loops that run between two parts of a split loop."""
        return [
            op
            for loop, part in self.previous_parts.items()
            if loop.parent
            for sibling in loop.parent.ops[loop.parent.ops.index(part) + 1 : loop.parent.ops.index(loop)]
            for op in sibling.walk()
            if op in self.loop_depths
        ]

    def _find_live_values(self, position: Position) -> list[Value]:
        """Return the values, other than constants, that the partition at `position` has computed and may use."""
        if isinstance(position, Block):
            op, values, remaining_ops = position.parent, get_carried_values(position.parent), []
        else:
            op, values, remaining_ops = position, [], list(position.walk())
        for inner in [op, *op.iter_ancestors()]:
            if inner.has_trait(Trait.WORKER_PARTITIONS, Trait.FUNCTION) or not inner.parent:
                break
            if inner.has_trait(Trait.LOOP) and inner is not position:
                body_ops, loop_values = (
                    _walk_blocks([region[0] for region in inner.regions]),
                    _list_defined_values([inner]),
                )
                values += [
                    *inner.control_operands,
                    *(value for value in _list_free_values(body_ops) if value not in loop_values),
                ]
            siblings = inner.parent.ops
            for loop, part in self.previous_parts.items():
                if loop.parent is inner.parent and siblings.index(part) < siblings.index(inner) <= siblings.index(loop):
                    values += [ForOp(self.get_first_part(part)).start, *part.control_operands]
            remaining_ops += [nested for later in siblings[siblings.index(inner) + 1 :] for nested in later.walk()]
            if siblings[-1].successors:
                remaining_ops += _walk_blocks(
                    [block for block in inner.parent.parent.regions[0][1:] if block is not inner.parent]
                )
        values += _list_free_values(remaining_ops)
        return [
            value for value in dict.fromkeys(values) if value in self._slice.live_values and value not in self.constants
        ]

    def find_configuration_parameters(self) -> list[int]:
        """Return the indices of the parameters that select among a few behaviors, rather than give a size.

        Such a parameter is tested for equality with a constant and bounds no loop, or ends one loop and starts another.
        """
        flow, loops = self._slice.flow, [loop for loop in self.loop_depths if loop.has_trait(Trait.FOR)]
        starts, stops = (
            {root for loop in loops for root in flow.find_roots(loop.operands[index])} for index in range(2)
        )
        selectors = {
            root
            for op in self._slice.live_ops
            if op.name == "arith.cmpi" and COMPARISONS[op.get_integer("predicate")] in ("eq", "ne")
            if op.operands[1] in self.constants
            for root in flow.find_roots(op.operands[0])
        }
        bounds = (bound for loop in loops for bound in loop.control_operands)
        values = starts & stops | selectors - flow.find_data_dependencies(bounds)
        return [index for index, value in enumerate(self._slice.module.kernel.get_body().args) if value in values]

    def find_unbounded_values(self) -> set[Value]:
        """Return the carried values that count without a fixed step, and are compared with a variable.

        An example is the inner index of a flattened loop nest. It would take many iterations to see that it grows.
        """
        flow, values = self._slice.flow, set()
        for loop in self.loop_depths:
            for value in set(get_carried_values(loop)) - self.find_increments(loop).keys():
                users = flow.users[value]
                is_compared = any(
                    op.name == "arith.cmpi" and self.constants.keys().isdisjoint(op.operands) for op in users
                )
                if is_compared and any(op.name == "arith.addi" and op.result in flow.find_roots(value) for op in users):
                    values.add(value)
        return values
