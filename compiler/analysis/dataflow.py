"""Models how values flow through control flow and calls, and solves forward dataflow problems on that model.

A channel connects the operands that branches, yields, calls and returns pass (its senders) to the block arguments and
results that take their values (its receivers).
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tritonkit.compiler.ir.builder import refresh_signature
from tritonkit.compiler.ir.nodes import Block, Module, Op, Value
from tritonkit.compiler.ir.ops import ForOp, OpView, Trait, WarpSpecializeOp
from tritonkit.compiler.ir.types import Type

_MAX_ITERATIONS = 256


def find_reachable[Node](starts: Iterable[Node], successors: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Return `starts` and the nodes reachable from them, each once, in breadth-first order."""
    found = list(seen := dict.fromkeys(starts))
    for node in found:
        discovered = {other: None for other in successors(node) if other not in seen}
        seen |= discovered
        found += discovered
    return found


def cache_reachable_bits[Node](
    get_bits: Callable[[Node], int], successors: Callable[[Node], Iterable[Node]]
) -> Callable[[Iterable[Node]], int]:
    """Return a function that gives the bitwise or of `get_bits` over `find_reachable`. Its calls share a traversal."""
    bits: dict[Node, int] = {}

    def get_reachable_bits(starts: Iterable[Node]) -> int:
        starts, predecessors = list(starts), defaultdict[Node, list[Node]](list)

        def visit_node(node: Node) -> list[Node]:
            if node in bits:
                return []
            bits[node], others = int(get_bits(node)), list(successors(node))
            for other in others:
                predecessors[other].append(node)
            return others

        worklist = find_reachable(starts, visit_node)
        while worklist:
            for predecessor in predecessors.get(node := worklist.pop(), ()):
                if bits[node] & ~bits[predecessor]:
                    bits[predecessor] |= bits[node]
                    worklist.append(predecessor)
        return functools.reduce(operator.or_, map(bits.__getitem__, starts), 0)

    return get_reachable_bits


@dataclass(frozen=True)
class Sender:
    """A range of an op's operands: those from index `start` on, or the operand segment `segment`."""

    op: Op
    start: int = 0
    segment: int | None = None

    @property
    def values(self) -> list[Value]:
        return self.op.operands[self.start :] if self.segment is None else self.op.get_segments()[self.segment]

    def append(self, value: Value) -> None:
        if self.segment is None:
            self.op.operands.append(value)
        else:
            segments = self.op.get_segments()
            segments[self.segment].append(value)
            self.op.set_segments(segments)


@dataclass(frozen=True)
class Receiver:
    """An op's results, or a block's arguments from index `start` on."""

    owner: Op | Block
    start: int = 0

    @property
    def values(self) -> list[Value]:
        return self.owner.results if isinstance(self.owner, Op) else self.owner.args[self.start :]

    def append(self, type: Type) -> Value:
        return self.owner.add_result(type) if isinstance(self.owner, Op) else self.owner.add_arg(type)


@dataclass(frozen=True, eq=False)
class Channel:
    """A set of control-flow edges: the n-th value of any sender may become the n-th value of every receiver."""

    senders: Sequence[Sender]
    receivers: Sequence[Receiver]


def _get_terminator(op: Op, region: int = 0) -> Op:
    return op.regions[region][-1].ops[-1]


def get_structured_channels(op: Op) -> Iterator[Channel]:
    """Yield the channels between `op` and its regions."""
    if op.has_trait(Trait.FOR):
        senders = [Sender(op, start=len(op.control_operands)), Sender(_get_terminator(op))]
        yield Channel(senders, [Receiver(op.get_body(), start=1), Receiver(op)])
    elif op.has_trait(Trait.IF) and op.results:
        yield Channel([Sender(_get_terminator(op, 0)), Sender(_get_terminator(op, 1))], [Receiver(op)])
    elif op.has_trait(Trait.WHILE):
        yield Channel([Sender(op), Sender(_get_terminator(op, 1))], [Receiver(op.get_body(0))])
        yield Channel([Sender(_get_terminator(op, 0), start=1)], [Receiver(op.get_body(1)), Receiver(op)])
    elif op.has_trait(Trait.WARP_SPECIALIZE):
        view = WarpSpecializeOp(op)
        yield Channel([Sender(_get_terminator(op))], [Receiver(op)])
        yield Channel([Sender(view.capturing_op)], [Receiver(block) for block in view.worker_blocks])


def get_branch_senders(op: Op) -> list[Sender]:
    """Return the operands that the branch `op` passes to each of its successors."""
    return [Sender(op)] if len(op.successors) == 1 else [Sender(op, segment=1), Sender(op, segment=2)]


def _find_channels(module: Module) -> Iterator[Channel]:
    branches: dict[Block, list[Sender]] = defaultdict(list)
    calls: dict[Op, list[Op]] = defaultdict(list)
    for op in module.top.walk():
        yield from get_structured_channels(op)
        if op.successors:
            for block, sender in zip(op.successors, get_branch_senders(op), strict=True):
                branches[block].append(sender)
        elif op.has_trait(Trait.CALL):
            calls[module.get_callee(op)].append(op)
    for block, senders in branches.items():
        yield Channel(senders, [Receiver(block)])
    for function, sites in calls.items():
        yield Channel([Sender(call) for call in sites], [Receiver(function.get_body())])
        yield Channel(
            [Sender(op) for op in function.walk() if op.has_trait(Trait.RETURN)], [Receiver(call) for call in sites]
        )


class Flow:
    """The def-use graph of `module`, extended through its channels."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._slots: dict[Value, tuple[Channel, int]] = {
            value: (channel, index)
            for channel in _find_channels(module)
            for receiver in channel.receivers
            for index, value in enumerate(receiver.values)
        }

    @functools.cached_property
    def users(self) -> dict[Value, list[Op]]:
        users = defaultdict(list)
        for op in self.module.top.walk():
            for operand in op.operands:
                users[operand].append(op)
        return users

    def get_sources(self, value: Value) -> list[Value]:
        """Return the values that a channel or a select may forward as `value`. Empty if `value` is computed."""
        if value in self._slots:
            channel, index = self._slots[value]
            return [sender.values[index] for sender in channel.senders]
        op = value.producer
        return OpView(op).get_values("true_value", "false_value") if op and op.has_trait(Trait.SELECT) else []

    def find_roots(self, value: Value) -> list[Value]:
        """Return the computed values and kernel arguments that may be forwarded as `value`."""
        return [candidate for candidate in find_reachable([value], self.get_sources) if not self.get_sources(candidate)]

    def find_data_dependencies(
        self, values: Iterable[Value], is_boundary: Callable[[Op], bool] = lambda _: False
    ) -> set[Value]:
        """Return `values` and their transitive inputs, without following the operands of an op that `is_boundary`."""

        def get_inputs(value: Value) -> list[Value]:
            op = value.producer
            return [
                *self.get_sources(value),
                *(op.operands if op and not is_boundary(op) and value not in self._slots else ()),
            ]

        return set(find_reachable(values, get_inputs))

    @staticmethod
    def get_control_operands(op: Op) -> list[Value]:
        """Return the conditions and loop bounds that determine whether and how often `op` runs in its function."""
        operands = []
        for outer in op.iter_ancestors():
            terminators = [block.ops[-1] for region in outer.regions for block in region]
            operands += [value for branch in (*terminators, outer) for value in branch.control_operands]
        return operands

    def find_dependencies(self, values: Iterable[Value]) -> set[Value]:
        """Return the data dependencies of `values`, plus the control operands that select among a value's sources."""

        def get_inputs(value: Value) -> list[Value]:
            if value in self._slots:
                senders = [sender.op for sender in self._slots[value][0].senders]
                return [
                    *self.get_sources(value),
                    *(operand for op in senders for operand in self.get_control_operands(op)),
                ]
            if op := value.producer:
                return op.operands
            assert isinstance(value.owner, Block)
            if (parent := value.owner.parent).name == "scf.for":
                return [(loop := ForOp(parent)).start, loop.stop, loop.step]
            return parent.operands  # The arguments of a combiner are elements of all of them.

        return set(find_reachable(values, get_inputs))

    def add_companion_values(
        self,
        value: Value,
        types: Sequence[Type],
        companions_by_value: dict[Value, list[Value]],
        get_companions: Callable[[Value], list[Value]],
    ) -> None:
        """Extend the channel that delivers `value` with one companion value of each of `types`.

        `get_companions` returns the companions of each value that is sent. The companions of each value that is
        received are stored in `companions_by_value`.
        """
        channel, index = self._slots[value]
        for receiver in channel.receivers:
            companions_by_value[receiver.values[index]] = [receiver.append(type) for type in types]
        # `get_companions` may extend this same channel, so the operand slots are reserved before it is called.
        reserved_slots = [(sender, len(sender.values)) for sender in channel.senders]
        for sender in channel.senders:
            for placeholder in companions_by_value[value]:
                sender.append(placeholder)
        for sender, offset in reserved_slots:
            companions = get_companions(sender.values[index])
            base = sender.start if sender.segment is None else sum(map(len, sender.op.get_segments()[: sender.segment]))
            sender.op.operands[base + offset : base + offset + len(types)] = companions
        for function in self.module.functions.values():
            refresh_signature(function)

    def solve[State](
        self,
        transfer: Callable[[Value, list[State]], State],
        join: Callable[[Value, State, State], State],
    ) -> dict[Value, State]:
        """Return the state of every value at the least fixpoint.

        A value that a channel delivers has the `join` of its sources' states. `transfer` computes the state of any
        other value from the states of its op's operands; for a block argument, from those of the block's parent op.
        """
        inputs_by_value: dict[Value, list[Value]] = {}
        dependents: dict[Value, list[Value]] = defaultdict(list)
        for op in self.module.top.walk():
            for value in (*(arg for region in op.regions for block in region for arg in block.args), *op.results):
                inputs_by_value[value] = [value, *self.get_sources(value)] if value in self._slots else op.operands
                for input_value in inputs_by_value[value]:
                    dependents[input_value].append(value)
        states: dict[Value, State] = {}
        stale_values = set(inputs_by_value)
        for _ in range(_MAX_ITERATIONS):
            for value in filter(stale_values.__contains__, inputs_by_value):
                stale_values.remove(value)
                inputs = [states[input_value] for input_value in inputs_by_value[value] if input_value in states]
                if value in self._slots and inputs:
                    state = functools.reduce(functools.partial(join, value), inputs)
                elif len(inputs) == len(inputs_by_value[value]):
                    state = transfer(value, inputs)
                else:
                    continue
                if value not in states or states[value] != state:
                    states[value] = state
                    stale_values.update(dependents[value])
            if not stale_values:
                return states
        raise AssertionError(f"dataflow analysis did not converge in {_MAX_ITERATIONS} iterations")
