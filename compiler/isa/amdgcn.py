"""Parses the AMDGCN assembly that LLVM emits."""

import os
import re

from tritonkit.compiler.errors import UnsupportedKernel
from tritonkit.compiler.ir.locations import SourceLine
from tritonkit.compiler.isa.costs import ControlFlowGraph, Costs, Instruction, LineLocator, Unit

SIMD_COUNT = 4  # Per compute unit; on gfx1250, per workgroup processor.
_UNITS = {
    Unit.MATRIX: re.compile(r"v_(s?mfma|s?wmma)"),
    Unit.VECTOR: re.compile(r"v_(?!nop)"),
    Unit.SHARED: re.compile(r"ds_"),
    Unit.GLOBAL: re.compile(r"(buffer|global|flat|scratch|tensor|cluster|s_(buffer_)?load)_"),
    Unit.SCALAR: re.compile(r"s_(?!wait|barrier|c?branch|nop|delay|clause|set|sleep|endpgm|sendmsg|swappc|code_end)"),
}
_FILE = re.compile(r'^\t\.file\t(\d+) (?:"(.*)" )?"(.*)"$', re.MULTILINE)
_LINE = re.compile(r"\t\.loc\t(\d+) (\d+)")
_CALLER = re.compile(r"@\[ (.+?):(\d+)")
_LABEL = re.compile(r"\.LBB\w+")


def _parse_metric(listing: str, name: str) -> list[int]:
    """Return every integer that follows `name` in `listing`."""
    if not (matches := re.findall(rf"{re.escape(name)} +(\d+)$", listing, re.MULTILINE)):
        raise UnsupportedKernel(f"its assembly does not report {name.strip('; .:=')}")
    return list(map(int, matches))


def _parse_instructions(listing: str, locate: LineLocator) -> ControlFlowGraph:
    files = {file_id: os.path.join(directory, name) for file_id, directory, name in _FILE.findall(listing)}
    paths_by_name = {os.path.basename(path): path for path in files.values()}
    spill_registers = set(re.findall(r"v_writelane_b32 (v\d+)", listing))  # Scalar registers spill into vector lanes.
    graph, line = ControlFlowGraph(), None
    for text in listing.partition("\t.amdgpu_metadata")[0].split("\n"):
        statement, _, comment = text.partition(";")
        # Line 0 marks compiler-generated code, which is attributed to the preceding line.
        if (location := _LINE.match(text)) and location[2] != "0":
            callers = (
                SourceLine(paths_by_name.get(name, name), int(line_number))
                for name, line_number in _CALLER.findall(comment)
            )
            line = locate((SourceLine(files[location[1]], int(location[2])), *callers))
        elif label := _LABEL.match(text):
            graph.add_label(label[0])
        elif re.match(r"\s+[a-z]", statement):
            name, *operands = statement.replace(",", " ").split()
            unit = next((unit for unit, pattern in _UNITS.items() if pattern.match(name)), Unit.CONTROL)
            is_lane_spill = name in ("v_writelane_b32", "v_readlane_b32") and not spill_registers.isdisjoint(operands)
            graph.add_instruction(
                Instruction(name, unit, line, is_lane_spill or "Spill" in comment or "Reload" in comment),
                _LABEL.findall(statement),
                falls_through=name not in ("s_branch", "s_endpgm", "s_setpc_b64", "s_set_pc_i64"),
            )
    return graph


def parse_costs(listing: str, locate: LineLocator, warp_count: int, shared_bytes: int, max_shared_bytes: int) -> Costs:
    """Return the costs of `listing`, for programs of `warp_count` warps that use `shared_bytes` of LDS."""
    graph = _parse_instructions(listing, locate)
    # LLVM reports waves per SIMD, and does not account for the LDS that Triton allocates.
    register_occupancy = _parse_metric(listing, "; Occupancy:")[-1] * SIMD_COUNT // warp_count
    return Costs(
        code_bytes=sum(_parse_metric(listing, "; codeLenInByte =")),
        vector_registers=_parse_metric(listing, ".vgpr_count:")[-1],
        scalar_registers=_parse_metric(listing, ".sgpr_count:")[-1],
        spilled_registers=_parse_metric(listing, ".vgpr_spill_count:")[-1]
        + _parse_metric(listing, ".sgpr_spill_count:")[-1],
        shared_bytes=shared_bytes,
        occupancy=min(register_occupancy, max_shared_bytes // max(shared_bytes, 1)),
        instructions=graph.get_instructions(),
        loops=graph.find_loops(),
    )
