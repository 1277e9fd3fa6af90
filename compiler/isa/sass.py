"""Parses SASS, the disassembly of a kernel for an NVIDIA GPU."""

import re

from tritonkit.compiler.compat.targets import RESERVED_SHARED_BYTES, compute_programs_per_sm
from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.ir.locations import SourceLine
from tritonkit.compiler.isa.costs import ControlFlowGraph, Costs, Instruction, LineLocator, Unit

_INSTRUCTION_BYTES = 16
_UNITS = {
    Unit.MATRIX: re.compile(r"\w+MMA\b"),
    Unit.GLOBAL: re.compile(r"(LDG|LDGSTS|STG|LD|ST|LDL|STL|ATOMG?|REDG?|UTMA(LDG|STG|REDG))\b"),
    Unit.SHARED: re.compile(r"(LDSM?|STSM?|ATOMS|LDTM|STTM)\b"),
    Unit.CONTROL: re.compile(r"BRA|BRX|\w*BAR\b|BSSY|BSYNC|CALL|EXIT|FENCE|NANOSLEEP|NOP|RET|SYNCS|WARP|YIELD"),
    Unit.SCALAR: re.compile(r"U|S2UR|R2UR|LDCU"),
}
_STATEMENT = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(@\S+ )?([\w.]+)(.*);")
_CONSTANT_FMA = re.compile(r"HFMA2\S* R\d+, -RZ, RZ, ")  # ptxas loads constants with it, as 0 * 0 + c.
_LINE = re.compile(r'\s*//## File "(.*?)", line (\d+)')
_LABEL = re.compile(r"\.L_\w+")
_STACK_SLOT = re.compile(r"\[R1(?:\+(0x\w+))?\]")  # R1 is the stack pointer.
_INDEXED_STACK_ACCESS = re.compile(r"\b(?:LDL|STL)\b[^\[]*\[(?!R1[]+])")


def _get_stack_array_bytes(listing: str, ptx: str) -> int:
    """Return the size of the arrays that precede the spill slots in the stack frame. `sin` and `printf` have one.

    ptxas may move an array to registers, and then no access to the stack has a computed address.
    """
    if "vprintf" not in ptx and not _INDEXED_STACK_ACCESS.search(listing):
        return 0
    return max(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", ptx)), default=0)


def _is_spill(name: str, operands: str, array_bytes: int) -> bool:
    slot = name.startswith(("LDL", "STL")) and _STACK_SLOT.search(operands)
    return bool(slot and int(slot[1] or "0", 16) >= array_bytes)


def _parse_instructions(listing: str, locate: LineLocator, array_bytes: int) -> ControlFlowGraph:
    graph, line = ControlFlowGraph(), None
    call_stack: list[SourceLine] = []
    for text in listing.split("\n"):
        if location := _LINE.match(text):
            call_stack.append(SourceLine(location[1], int(location[2])))
        elif label := _LABEL.match(text):
            graph.add_label(label[0])
        elif (statement := _STATEMENT.match(text)) and statement[2] != "NOP":  # NOPs pad the end of the code.
            predicate, name, operands = statement.groups()
            name = "MOV" if _CONSTANT_FMA.match(name + operands) else name
            # If the callers of a library function are not listed, fall back to the preceding line.
            line, call_stack = locate((*call_stack, *filter(None, [line]))) if call_stack else line, []
            unit = next((unit for unit, pattern in _UNITS.items() if pattern.match(name)), Unit.VECTOR)
            is_branch = name.startswith(("BRA", "BRX"))
            is_conditional = predicate or (name.startswith("BRA") and "," in operands)
            graph.add_instruction(
                Instruction(name, unit, line, _is_spill(name, operands, array_bytes)),
                _LABEL.findall(operands) if is_branch or name.startswith("CALL") else (),  # A far branch is a CALL.
                falls_through=bool(is_conditional) or not (is_branch or name.startswith(("EXIT", "RET"))),
            )
    return graph


def parse_costs(
    listing: str,
    ptx: str,
    locate: LineLocator,
    thread_count: int,
    shared_bytes: int,
    threads_per_sm: int,
    max_shared_bytes: int,
) -> Costs:
    """Return the costs of `listing`, compiled from `ptx`, for programs of `thread_count` threads."""
    if not (usage := re.findall(r"REG:(\d+) STACK:(\d+)", listing)):
        raise UnsupportedKernel("its disassembly does not report a register count")
    register_count, stack_bytes = (max(map(int, column)) for column in zip(*usage, strict=True))
    array_bytes = _get_stack_array_bytes(listing, ptx)
    graph = _parse_instructions(listing, locate, array_bytes)
    has_spills = any(instruction.is_spill for instruction in graph.get_instructions())
    return Costs(
        code_bytes=len(graph.get_instructions()) * _INSTRUCTION_BYTES,
        vector_registers=register_count,
        scalar_registers=None,
        spilled_registers=(stack_bytes - array_bytes) // 4 if has_spills else 0,
        shared_bytes=shared_bytes,
        occupancy=compute_programs_per_sm(
            register_count, thread_count, shared_bytes, threads_per_sm, max_shared_bytes + RESERVED_SHARED_BYTES
        ),
        instructions=graph.get_instructions(),
        loops=graph.find_loops(),
    )
