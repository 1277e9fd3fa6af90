"""Relates the stages of a loop that Triton has pipelined.

The pipeliner replaces a load with an async copy that runs `distance` iterations before the op that reads its buffer.
Any other value that both stages need passes through a chain of `distance` loop-carried arguments.
"""

from __future__ import annotations

from typing import NamedTuple

from tritonkit.compiler.analysis.dataflow import Flow
from tritonkit.compiler.analysis.integer.elements import Element
from tritonkit.compiler.gsan.checks.values.float_flow import FloatFlow, get_innermost_loop
from tritonkit.compiler.ir.nodes import Block, Op, Value
from tritonkit.compiler.ir.ops import MemoryOp, Trait


class Delay(NamedTuple):
    loop: Op
    distance: int  # In iterations.


def _find_stage_predicate(copy: Op, loop: Op) -> Value | None:
    """Return the comparison of the loop's index with which the pipeliner disables `copy` in the last iterations."""
    mask = MemoryOp(copy).mask
    if mask and mask.producer and mask.producer.name == "arith.andi":
        mask = mask.producer.operands[0]
    op = mask and (predicate := Element.from_value(mask).value).producer
    return predicate if op and op.name == "arith.cmpi" and op.operands[0] is loop.get_body().args[0] else None


class Pipelines:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self.delays: dict[Op, Delay] = {}  # For each async copy in a pipelined loop.
        self.stage_predicates: set[Value] = set()
        if copies := [op for op in flow.module.top.walk() if op.has_trait(Trait.ASYNC_COPY)]:
            self._find_writers = FloatFlow(flow).find_writers
        for copy in copies:
            loop = get_innermost_loop(copy)
            if loop and loop.has_trait(Trait.FOR) and (predicate := _find_stage_predicate(copy, loop)):
                self.stage_predicates.add(predicate)
                self.delays[copy] = Delay(loop, self._count_prefetched_tiles(copy, loop))

    def _count_prefetched_tiles(self, copy: Op, loop: Op) -> int:
        assert loop.parent
        prologue = loop.parent.ops[: loop.parent.ops.index(loop)]
        reads = [op for op in prologue if op.name == "ttg.local_load" and copy in self._find_writers(op.operands[0])]
        return len(set(prologue).intersection(self._find_writers(copy.operands[1]))) - len(reads)

    def find_copy(self, buffer: Value, reader: Op) -> Op | None:
        """Return the pipelined copy that fills `buffer` for `reader`."""
        copies = (op for op in (self._find_writers(buffer) if self.delays else ()) if op in self.delays)
        return next((op for op in copies if self.delays[op].loop in reader.iter_ancestors()), None)

    def find_readers(self, copy: Op) -> list[Op]:
        """Return the ops that load the buffer of `copy`, which is in a pipelined loop or its prologue, to registers."""
        loads = (op for op in self._flow.module.top.walk() if op.name == "ttg.local_load") if self.delays else ()
        return [
            op
            for op in loads
            if copy in (writers := self._find_writers(op.operands[0])) and not self.delays.keys().isdisjoint(writers)
        ]

    def find_delayed_value(self, argument: Value) -> tuple[Value, Delay] | None:
        """Return the value of an earlier stage that the loop-carried `argument` delivers."""
        block, value, distance = argument.owner, argument, 0
        if not isinstance(block, Block):
            return None
        while value.owner is block and distance < len(block.args) and (sources := self._flow.get_sources(value)):
            value, distance = sources[-1], distance + 1
        delay = Delay(block.parent, distance)
        return (value, delay) if value.producer and delay in self.delays.values() else None
