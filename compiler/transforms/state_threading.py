"""Threads a tool's state through a kernel's control flow, as extra loop-carried variables, results and arguments."""

from collections.abc import Callable, Collection

from tritonkit.compiler.analysis.dataflow import Receiver, Sender, get_branch_senders
from tritonkit.compiler.ir.builder import Builder, refresh_signature
from tritonkit.compiler.ir.nodes import Block, Module, Op, Value
from tritonkit.compiler.ir.ops import Trait

State = list[Value]


class StateThreader:
    """Calls `update` once for each of `update_ops`, in program order, to get the state after that op."""

    def __init__(self, module: Module, update_ops: Collection[Op], update: Callable[[Op, State], State]) -> None:
        self._module, self._update_ops, self._update = module, set(update_ops), update
        self._threaded_functions: set[Op] = set()
        self._affected_ops: set[Op] = set()
        calls = [op for op in module.top.walk() if op.has_trait(Trait.CALL)]
        worklist = list(update_ops)
        for op in worklist:
            discovered = {op, *op.iter_ancestors()} - self._affected_ops
            self._affected_ops |= discovered
            worklist += [call for call in calls if module.get_callee(call) in discovered]

    def thread_region(self, blocks: list[Block], state: State) -> list[tuple[Op, State]]:
        """Thread `state` through `blocks`. Return each terminator that exits the region, with the state at it."""
        entry_states = [state, *(_receive_state(Receiver(block), state) for block in blocks[1:])]
        exits = []
        for block, current in zip(blocks, entry_states, strict=True):
            for op in list(block.ops):
                current = self._thread_op(op, current) if op in self._affected_ops else current
            if block.ops[-1].successors:
                for sender in get_branch_senders(block.ops[-1]):
                    _send_state(sender, current)
            else:
                exits.append((block.ops[-1], current))
        return exits

    def _thread_and_yield(self, blocks: list[Block], state: State) -> None:
        for terminator, exit_state in self.thread_region(blocks, state):
            _send_state(Sender(terminator), exit_state)

    def _thread_op(self, op: Op, state: State) -> State:
        if op in self._update_ops:
            return self._update(op, state)
        if op.has_trait(Trait.CALL):
            _send_state(Sender(op), state)
            if (function := self._module.get_callee(op)) not in self._threaded_functions:
                self._threaded_functions.add(function)
                self._thread_and_yield(function.regions[0], _receive_state(Receiver(function.get_body()), state))
                refresh_signature(function)
        elif op.has_trait(Trait.LOOP):
            _send_state(Sender(op), state)
            for region in op.regions:
                self._thread_and_yield(region, _receive_state(Receiver(region[0]), state))
        elif op.has_trait(Trait.IF):
            if not op.regions[1]:
                op.regions.pop()
                Builder(op).add_region(op)
            for region in op.regions:
                self._thread_and_yield(region, state)
        else:
            assert op.has_trait(Trait.WARP_SPECIALIZE), f"cannot thread state through {op.name}"
            self._thread_and_yield(op.regions[0], state)
        return _receive_state(Receiver(op), state)


def _send_state(sender: Sender, state: State) -> None:
    for value in state:
        sender.append(value)


def _receive_state(receiver: Receiver, state: State) -> State:
    return [receiver.append(value.type) for value in state]
