"""Static costs of a kernel's machine code: registers, occupancy, instructions and loops."""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tritonkit.compiler.ir.locations import SourceLine

LineLocator = Callable[[tuple[SourceLine, ...]], SourceLine | None]
"""Selects the line of user code from a stack of inlined calls, innermost first."""


class Unit(enum.Enum):
    """The execution unit that an instruction uses."""

    MATRIX = "matrix"
    VECTOR = "vector"
    SCALAR = "scalar"
    GLOBAL = "global"
    SHARED = "shared"
    CONTROL = "control"  # Waits, barriers, branches and padding.


class Instruction(NamedTuple):
    name: str
    unit: Unit
    line: SourceLine | None
    is_spill: bool = False

    @property
    def is_readfirstlane(self) -> bool:
        return self.name.startswith("v_readfirstlane")


@dataclass(eq=False)
class BasicBlock:
    labels: list[str] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    falls_through: bool = True


class ControlFlowGraph:
    """The basic blocks of a listing, built one label or instruction at a time."""

    def __init__(self) -> None:
        self.blocks = [BasicBlock()]

    def add_label(self, name: str) -> None:
        if self.blocks[-1].instructions:
            self.blocks.append(BasicBlock())
        self.blocks[-1].labels.append(name)

    def add_instruction(
        self, instruction: Instruction, targets: Sequence[str] = (), *, falls_through: bool = True
    ) -> None:
        block = self.blocks[-1]
        block.instructions.append(instruction)
        if targets or not falls_through:
            block.targets, block.falls_through = list(targets), falls_through
            self.blocks.append(BasicBlock())

    def get_instructions(self) -> tuple[Instruction, ...]:
        return tuple(instruction for block in self.blocks for instruction in block.instructions)

    def find_loops(self) -> tuple[Loop, ...]:
        """Return the natural loops.

        A backward branch does not imply a loop: compilers move cold blocks to the end of a function and branch back.
        """
        index_by_label = {label: index for index, block in enumerate(self.blocks) for label in block.labels}
        successors = [
            [index_by_label[label] for label in block.targets if label in index_by_label]
            + [index + 1] * (block.falls_through and index + 1 < len(self.blocks))
            for index, block in enumerate(self.blocks)
        ]
        predecessors, latches = _find_predecessors_and_latches(successors)
        bodies = {}
        for header, worklist in sorted(latches.items()):
            body = bodies[header] = {header}
            while worklist:
                if (index := worklist.pop()) not in body:
                    body.add(index)
                    worklist += predecessors[index]
        loops = []
        for header, body in bodies.items():
            own_blocks = body.difference(*(inner for inner in bodies.values() if inner < body))
            depth = sum(body <= outer for outer in bodies.values())
            exits = [block_index for block_index in sorted(own_blocks) if not body.issuperset(successors[block_index])]
            # Exclude the branch to itself with which SASS pads the end of a function.
            if exits or len(body) > 1 or len(self.blocks[header].instructions) > 1:
                line = self.blocks[(exits or sorted(own_blocks))[-1]].instructions[-1].line
                loops.append(
                    Loop(
                        line,
                        depth,
                        tuple(
                            instruction
                            for block_index in sorted(own_blocks)
                            for instruction in self.blocks[block_index].instructions
                        ),
                    )
                )
        return tuple(loops)


def _find_predecessors_and_latches(successors: list[list[int]]) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
    """Return the predecessors and the latches of each block, by depth-first search from each function's entry.

    A latch is a predecessor whose edge to the block is a back edge.
    """
    predecessors: dict[int, list[int]] = defaultdict(list)
    latches: dict[int, list[int]] = defaultdict(list)
    seen: set[int] = set()
    for entry in (index for index in range(len(successors)) if index not in seen):
        seen.add(entry)
        path = {entry: iter(successors[entry])}
        while path:
            current = next(reversed(path))
            if (successor := next(path[current], None)) is None:
                del path[current]
                continue
            predecessors[successor].append(current)
            if successor in path:
                latches[successor].append(current)
            elif successor not in seen:
                seen.add(successor)
                path[successor] = iter(successors[successor])
    return predecessors, latches


class Loop(NamedTuple):
    line: SourceLine | None
    depth: int
    instructions: tuple[Instruction, ...]  # Excludes the instructions of nested loops.

    @property
    def instruction_mix(self) -> dict[Unit, int]:
        counts = Counter(instruction.unit for instruction in self.instructions)
        return {unit: counts[unit] for unit in Unit}


@dataclass(frozen=True)
class Costs:
    code_bytes: int
    vector_registers: int
    scalar_registers: int | None
    spilled_registers: int
    shared_bytes: int
    occupancy: int  # The number of programs that fit on one compute unit or multiprocessor.
    instructions: tuple[Instruction, ...]
    loops: tuple[Loop, ...]

    @property
    def loop_instructions(self) -> list[Instruction]:
        return [instruction for loop in self.loops for instruction in loop.instructions]
