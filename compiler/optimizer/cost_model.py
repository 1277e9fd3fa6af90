"""Decides from static costs whether a variant is an improvement.

LLVM unrolls a loop according to its size, so one iteration of two variants may process different numbers of elements.
Loops are therefore compared for equal amounts of global memory traffic.
"""

import dataclasses
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence

from tritonkit.compiler.isa.costs import Costs, Instruction, Unit
from tritonkit.compiler.optimizer.labels import EDGE_FILE

_NOMINAL_TRIP_COUNT = 32
_GLOBAL_ACCESS = re.compile(r"(LDG|LDGSTS|STG|LD|ST)\b|(buffer|global|flat)_(load|store)")
_WIDTH_SUFFIXES = {
    1: r"\.[US]8|byte|_[uib]8",
    2: r"\.[US]16|short|_[uib]16",
    8: r"\.64|dwordx2|_b64",
    12: r"dwordx3|_b96",
    16: r"\.128|dwordx4|_b128",
    32: r"\.256",
}


def get_access_widths(instructions: Iterable[Instruction]) -> list[int]:
    """Return the bytes per thread of each global load and store in `instructions`."""
    return [
        next((width for width, suffix in _WIDTH_SUFFIXES.items() if re.search(rf"({suffix})(\b|_)", each.name)), 4)
        for each in instructions
        if each.unit is Unit.GLOBAL and _GLOBAL_ACCESS.match(each.name)
    ]


def _get_hot_instructions(costs: Costs) -> Sequence[Instruction]:
    return costs.loop_instructions or costs.instructions


def count_hot_instructions(costs: Costs, plain: Costs) -> float:
    """Return the loop instructions of `costs` for as many elements as one iteration of the loops of `plain`.

    In a kernel without loops, all instructions count.
    """
    byte_count, plain_byte_count = (sum(get_access_widths(_get_hot_instructions(each))) for each in (costs, plain))
    is_scaled = (costs.loops or plain.loops) and byte_count and plain_byte_count
    return len(_get_hot_instructions(costs)) * (plain_byte_count / byte_count if is_scaled else 1)


def estimate_dynamic_instruction_count(costs: Costs, plain: Costs) -> float:
    """Return how many instructions one warp would execute if each loop of `plain` ran `_NOMINAL_TRIP_COUNT` times."""
    hot_count = count_hot_instructions(costs, plain) * (_NOMINAL_TRIP_COUNT if plain.loops else 1)
    if not costs.loops:
        return min(hot_count, len(costs.instructions))
    return hot_count + len(costs.instructions) - len(costs.loop_instructions)


def remove_edge_code(labeled_costs: Costs) -> Costs:
    """Return `labeled_costs` without the instructions and loops that only edge tiles run."""

    def is_interior(instruction: Instruction) -> bool:
        return not instruction.line or instruction.line.file != EDGE_FILE

    loops, instructions = [], Counter(labeled_costs.instructions) - Counter(labeled_costs.loop_instructions)
    for loop in labeled_costs.loops:
        if 2 * sum(map(is_interior, loop.instructions)) > len(loop.instructions):
            loops.append(loop)
    kept = (*filter(is_interior, instructions.elements()), *(each for loop in loops for each in loop.instructions))
    return dataclasses.replace(labeled_costs, instructions=kept, loops=tuple(loops))


def get_mean_access_width(costs: Costs) -> float:
    return statistics.fmean(get_access_widths(_get_hot_instructions(costs)) or [1])


def get_rejection_reason(plain: Costs, variant: Costs, *, has_new_layouts: bool = False) -> str | None:
    """Return why `variant` is not an improvement on `plain`, or None if it is one.

    Occupancy hides latency by keeping bytes in flight, and so do wider accesses. With `has_new_layouts`, it may fall by
    the factor by which accesses widen.
    """
    widening = get_mean_access_width(variant) / get_mean_access_width(plain) if has_new_layouts else 1
    if variant.occupancy * max(widening, 1) < plain.occupancy:
        return f"occupancy would fall from {plain.occupancy} to {variant.occupancy}"
    if variant.spilled_registers > plain.spilled_registers:
        return f"spilled registers would rise from {plain.spilled_registers} to {variant.spilled_registers}"
    plain_count, variant_count = (count_hot_instructions(each, plain) for each in (plain, variant))
    if variant.loops and variant_count > plain_count:
        return f"loops would grow from {plain_count:.0f} instructions to {variant_count:.0f}"
    if estimate_dynamic_instruction_count(variant, plain) >= estimate_dynamic_instruction_count(plain, plain):
        return "it would run no fewer instructions"
    return None
